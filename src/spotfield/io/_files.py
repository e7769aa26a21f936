"""What all readers ask of the file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from natsort import natsorted

from spotfield._elements.store.backing import file_state

# Made by macOS, Jupyter, Office and Spark beside the files that count.
_HOUSEKEEPING = (".", "~$", "__MACOSX", "_temporary")


def existing(path: str | os.PathLike[str]) -> Path:
    """The path that a user gave."""
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    return path


def entries(folder: Path, pattern: str) -> list[Path]:
    """What matches a glob pattern, in natural order and without housekeeping files."""
    found = natsorted(folder.glob(pattern))
    return [
        path for path in found if not any(part.startswith(_HOUSEKEEPING) for part in path.relative_to(folder).parts)
    ]


def check_unchanged(path: str | Path, state: tuple | None) -> None:
    """Before a later read of a file that had this `file_state` when it was opened."""
    if file_state(path) != state:
        raise ValueError(f"{path} has changed or is gone since it was read. Read it again.")


@contextmanager
def read_as(path: str | Path, kind: str) -> Iterator[None]:
    """Around a library's reading of a file. Each library has its own exceptions for damaged bytes, and many."""
    try:
        yield
    except PermissionError:
        raise
    except MemoryError as error:
        raise ValueError(f"{path} does not fit in memory, or is damaged. ({error})") from None
    except Exception as error:
        detail = ascii(str(error)[:300])[1:-1]
        raise ValueError(f"{path} is cut short, damaged or not {kind}. Copy or save it again. ({detail})") from None
