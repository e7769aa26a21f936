"""Values that wait in temporary files when memory is short."""

import shutil
import tempfile
import threading
import uuid
import weakref
from pathlib import Path
from typing import Any

import dask
import dask.base
import dask.local
import dask.threaded

from spotfield._settings import settings


class TemporaryFolder:
    """A folder in dask's temporary directory, made on first use and removed when nothing refers to it any more."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._lock = threading.Lock()

    def new_file(self) -> Path:
        """A free name in the folder."""
        with self._lock:
            if self._path is None:
                parent = dask.config.get("temporary-directory", None)
                self._path = Path(tempfile.mkdtemp(prefix="spotfield-", dir=parent))
                weakref.finalize(self, shutil.rmtree, self._path, ignore_errors=True)
        return self._path / uuid.uuid4().hex

    def __reduce__(self) -> tuple:
        # A copy in another process only borrows the folder.
        return TemporaryFolder, (self._path,)

    def __deepcopy__(self, _: dict) -> "TemporaryFolder":
        return self


class Spool:
    """Holds values in memory up to a budget and in temporary files beyond it.

    A task returns ``spool.put(value, nbytes)`` and its reader calls `unspool`. Workers in other processes manage
    their own memory, so there `put` changes nothing.
    """

    def __init__(self, budget: int | None = None) -> None:
        in_process = dask.base.get_scheduler() in (None, dask.threaded.get, dask.local.get_sync)
        self._room = (settings.memory_budget if budget is None else budget) if in_process else None
        self._lock = threading.Lock()
        self._folder = TemporaryFolder()

    def __reduce__(self) -> tuple:
        return _PassThrough, ()

    def put(self, value: Any, nbytes: int) -> Any:
        """The value itself, or a handle for `unspool`."""
        with self._lock:
            if self._room is None:
                return value
            self._room -= nbytes
            if self._room >= 0:
                return value
        return _OnDisk(value, self._folder)


class _PassThrough:
    """A spool in another process."""

    def put(self, value: Any, nbytes: int) -> Any:
        return value


class _OnDisk:
    def __init__(self, value: Any, folder: TemporaryFolder) -> None:
        import joblib

        self.path, self._folder = folder.new_file(), folder
        joblib.dump(value, self.path)
        weakref.finalize(self, self.path.unlink, missing_ok=True)

    def __reduce__(self) -> tuple:
        # Another machine cannot see the file, and a copy must not outlive it.
        return unspool, (unspool(self, mapped=False),)


def unspool(value: Any, *, mapped: bool = True) -> Any:
    """What `Spool.put` was given. Arrays are mapped, so reading a part costs only that part."""
    if not isinstance(value, _OnDisk):
        return value
    import joblib

    return joblib.load(value.path, mmap_mode="c" if mapped else None)
