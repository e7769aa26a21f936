"""The files that a lazy element reads."""

import os
from pathlib import Path

import dask.dataframe as dd


def file_state(path: str | Path) -> tuple | None:
    """What changes when a file, or any file in a folder, is rewritten. None if it is gone."""
    try:
        if Path(path).is_dir():
            return tuple((entry.name, file_state(entry)) for entry in sorted(Path(path).iterdir()))
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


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
    return None if any(":/" in str(file) or "*" in str(file) for file in files) else paths
