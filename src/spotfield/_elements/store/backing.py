"""The files that a lazy element reads."""

import os
import re
from pathlib import Path

import dask.dataframe as dd

_HOUSEKEEPING = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")


def entries_of(folder: Path) -> list[Path]:
    """What a folder holds, in order, without the files that macOS and Windows leave everywhere."""
    return sorted(entry for entry in folder.iterdir() if not _HOUSEKEEPING.fullmatch(entry.name))


def is_remote(path: str | Path) -> bool:
    """Whether it is a URL, also once `Path` has mangled its slashes. A drive's single letter is no scheme."""
    return re.search(r"\w\w:[/\\]", str(path)) is not None


def file_state(path: str | Path) -> tuple[int, int] | None:
    """The bytes of a file, or of all in a folder, and when one was last written. None if it is gone."""
    try:
        if not os.path.isdir(path):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns
        states = [file_state(entry.path) for entry in os.scandir(path) if not _HOUSEKEEPING.fullmatch(entry.name)]
    except FileNotFoundError:
        return None
    sizes, times = zip((0, 0), *filter(None, states), strict=True)
    return sum(sizes), max(times)


def points_files(points: dd.DataFrame) -> list[Path] | None:
    """The files behind a points element; None if its rows may also come from somewhere that cannot be watched."""
    files: list = []
    for source in (expression for expression in points.expr.walk() if not expression.dependencies()):
        kind = type(source).__name__
        if kind.startswith("ReadParquet"):
            files += [source.path] if isinstance(source.path, str | os.PathLike) else source.path
        elif kind.startswith("FromMap") and hasattr(source.func, "files"):
            files += source.func.files
        elif not kind.startswith("FromPandas"):
            return None
    paths = [Path(file) for file in files]
    return None if any(is_remote(file) or "*" in str(file) for file in files) else paths
