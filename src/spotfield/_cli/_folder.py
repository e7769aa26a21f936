"""The folder that the command leaves. It replaces or removes only what its receipt shows that it wrote."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spatialdata import SpatialData

import spotfield as sf
from spotfield._cli._inputs import STORE, is_store

REPORT = "report.html"
_RECEIPT = ".spotfield-run.json"
_RUN_MAKES = "transcripts|cells|density|vector_field|maxima|cell_types|domains|sparcle|decontaminated"


def check_folder(folder: Path) -> None:
    """Refuse a folder in which the results cannot be saved."""
    existing = next(one for one in (folder, *folder.absolute().parents) if one.exists() or one.is_symlink())
    if not existing.is_dir():
        raise ValueError(f"{existing} is not a folder. Choose another `out`.")
    if store := next(filter(is_store, (folder.resolve(), *folder.resolve().parents)), None):
        raise ValueError(f"{store} is a store, and results cannot go inside one. Choose another `out`.")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"Cannot write in {existing}: {error.strerror}. Choose another `out`.") from None
    if (folder / STORE).exists() and not is_store(folder / STORE):
        raise ValueError(f"{folder / STORE} exists and is not a SpatialData store. Choose another `out`.")


def check_free(folder: Path, files: Iterable[Path], elements: Iterable[str]) -> None:
    """Refuse to go on if one of these files, or elements of the store, is there and not as a run left it."""
    ours, stored = _ours(folder), _elements(folder)
    for path in [*(folder / file for file in files), *(stored[name] for name in elements if name in stored)]:
        if path.parent.is_file() or (path.exists() and path not in ours):
            raise ValueError(
                f"{path.parent if path.parent.is_file() else path} is in the way: no run wrote it, or it has been "
                "changed since. Choose another `out`, or move it away."
            )


def save(sdata: SpatialData, folder: Path) -> None:
    """Save in place of the last run. What that made and this one has not goes, unless someone has changed any of it."""
    ours, stored, receipt = _ours(folder), _elements(folder), _receipt(folder)
    before = {name: _state(path) for name, path in stored.items()}
    names = {name for _, name, _ in sdata.gen_elements()}
    # The object knows what it may replace in a store that it was read from.
    is_read = sdata.path is not None and Path(sdata.path).resolve() == (folder / STORE).resolve()
    check_free(folder, [], () if is_read else names)
    left_over = [name for name, path in stored.items() if name not in names and path in receipt]
    is_untouched = all(stored[name] in ours for name in left_over)
    sf.io.save(sdata, folder / STORE, remove=left_over if is_untouched else (), overwrite=not is_read)
    after = {path: _state(path) for path in _elements(folder).values()}
    _note(folder, {path: state for path, state in after.items() if state != before.get(path.name)})


@contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """A folder to write in, whose files then take the place of the last run's."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".spotfield-", dir=folder) as name:
        yield (staged := Path(name))
        files = [file.relative_to(staged) for file in staged.rglob("*") if file.is_file()]
        check_free(folder, files, [])
        for old in filter(Path.is_file, _ours(folder)):
            old.unlink()
            for parent in old.relative_to(folder).parents[:-1]:
                with suppress(OSError):  # it holds other files
                    (folder / parent).rmdir()
        # First, so that an interruption leaves no file without its receipt.
        _note(folder, {folder / file: _state(staged / file) for file in files})
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged / file, folder / file)


def _elements(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in (folder / STORE).glob("*/*/")}


def _state(path: Path) -> list[int]:
    """The bytes of a file or an element, and when it was last written."""
    files = [file.stat() for file in (path, *path.rglob("[!.]*")) if file.is_file()]
    return [sum(file.st_size for file in files), max((file.st_mtime_ns for file in files), default=0)]


def _receipt(folder: Path) -> dict[Path, list[int]]:
    """The state in which the runs left each of their files and elements."""
    try:
        notes = json.loads((folder / _RECEIPT).read_text("utf-8"))
    except FileNotFoundError, ValueError:
        return {}
    receipt = {folder / name: state for name, state in notes.get("files", {}).items() if ".." not in name}
    if "elements" in notes:
        # Release 0.2.0 noted no states of its report and elements, but wrote this file after them.
        # It also listed the user's own elements, which have other names.
        samples = "|".join(re.escape(path.name) for path in folder.glob("*/"))
        usual = f"(({samples})_)?({_RUN_MAKES})(_(table|score|states|pyramid|cells|transcripts))*(-({samples}))?"
        listed = [
            path for name, path in _elements(folder).items() if name in notes["elements"] and re.fullmatch(usual, name)
        ]
        written = _state(folder / _RECEIPT)[1]
        receipt |= {path: _state(path) if _state(path)[1] <= written else [] for path in (*listed, folder / REPORT)}
    return {path: state for path, state in receipt.items() if path.is_relative_to(folder) and path.exists()}


def _ours(folder: Path) -> set[Path]:
    return {path for path, state in _receipt(folder).items() if _state(path) == state}


def _note(folder: Path, states: dict[Path, list[int]]) -> None:
    files = {path.relative_to(folder).as_posix(): state for path, state in (_receipt(folder) | states).items()}
    (folder / _RECEIPT).write_text(json.dumps({"files": files}), "utf-8")
