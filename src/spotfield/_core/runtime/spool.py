"""Values that wait in temporary files when memory is short."""

import pickle
import shutil
import tempfile
import threading
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask
import dask.base
import dask.local
import dask.threaded
import numpy as np
import pyarrow

from spotfield._settings import settings

_ALIGNMENT = 64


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

    def __deepcopy__(self, _: dict) -> TemporaryFolder:
        return self


class Spool:
    """Holds values in memory up to a budget and in temporary files beyond it.

    A task returns ``spool.put(value, nbytes)`` and its reader calls `unspool`. Workers in other processes manage
    their own memory, so there `put` changes nothing. If the `total` to come is known to be over twice the budget,
    none is held, as that would gain little.
    """

    def __init__(self, budget: int | None = None, *, total: int = 0) -> None:
        in_process = dask.base.get_scheduler() in (None, dask.threaded.get, dask.local.get_sync)
        budget = settings.memory_budget if budget is None else budget
        self._room = (budget if total <= 2 * budget else 0) if in_process else None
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
    """A value whose arrays lie one after another in a file."""

    def __init__(self, value: Any, folder: TemporaryFolder) -> None:
        self._path, self._folder, buffers = folder.new_file(), folder, []
        self._pickled = pickle.dumps(value, protocol=5, buffer_callback=lambda one: buffers.append(one.raw()))
        self._places = []
        weakref.finalize(self, _remove, self._path)
        with self._path.open("wb") as file:
            for buffer in buffers:
                self._places.append(slice(file.tell(), file.tell() + len(buffer)))
                file.write(buffer)
                file.write(bytes(_ALIGNMENT - len(buffer) % _ALIGNMENT))

    def load(self, *, mapped: bool) -> Any:
        if mapped and self._places:
            # Arrow's maps outlive their file handle. Python's each keep one open, and a Mac allows only 256.
            with pyarrow.memory_map(str(self._path)) as file:
                content = memoryview(file.read_buffer())
        else:
            content = np.fromfile(self._path, np.uint8).data
        return pickle.loads(self._pickled, buffers=[content[place] for place in self._places])

    def __reduce__(self) -> tuple:
        # Another machine cannot see the file, and a copy must not outlive it.
        return unspool, (self.load(mapped=False),)

    def __deepcopy__(self, _: dict) -> _OnDisk:
        return self


def _remove(path: Path) -> None:
    # Windows keeps a file that is still mapped; it goes with its folder.
    with suppress(OSError):
        path.unlink()


def unspool(value: Any, *, mapped: bool = True) -> Any:
    """What `Spool.put` was given. Arrays are mapped and read-only, so reading a part costs only that part."""
    return value.load(mapped=mapped) if isinstance(value, _OnDisk) else value
