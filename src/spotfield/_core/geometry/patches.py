"""Rasters of which only the parts with any value are kept, so that empty area costs nothing."""

import itertools
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from spotfield._core.geometry.grid import Window
from spotfield._core.runtime.sorting import counting_order
from spotfield._core.runtime.spool import Spool, unspool
from spotfield._settings import settings

CHUNK_PIXELS = 1024
#: How the dask names of `Patches` begin.
FIXED = "raster-"


def filled_windows(array: np.ndarray, side: int = CHUNK_PIXELS) -> list[Window]:
    """The squares of an array's last two axes that hold any value but 0."""
    return [one for one in Window(0, array.shape[-2], 0, array.shape[-1]).split(side) if array[one.slices].any()]


def islands(array: np.ndarray) -> Iterator[Window]:
    """Windows that hold all values but 0, and that bands of zeros keep apart."""

    def cut(window: Window) -> Iterator[Window]:
        part = array[window.slices].reshape(-1, *window.shape)
        rows, columns = _runs(part.any(axis=(0, 2)), window.top), _runs(part.any(axis=(0, 1)), window.left)
        found = [Window(*along_y, *along_x) for along_y, along_x in itertools.product(rows, columns)]
        yield from found if len(found) < 2 else itertools.chain.from_iterable(map(cut, found))

    return cut(Window(0, array.shape[-2], 0, array.shape[-1]))


def _runs(filled: np.ndarray, first: int) -> list[tuple[int, int]]:
    """The stretches between wide gaps, each with an empty pixel at its ends where there is one."""
    places = np.flatnonzero(filled)
    runs = np.split(places, np.flatnonzero(np.diff(places) > 64) + 1) if len(places) else []
    return [(first + max(int(run[0]) - 1, 0), first + min(int(run[-1]) + 2, len(filled))) for run in runs]


class _Patch(NamedTuple):
    window: Window  # within its chunk
    held: Any  # by a spool


class Patches:
    """An array in chunks along its last two axes, each trimmed to its values. A large one waits on disk."""

    def __init__(self, array: np.ndarray | da.Array) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._side = CHUNK_PIXELS if np.prod(array.shape[:-2]) == 1 else CHUNK_PIXELS // 2
        self._n_columns = -(-array.shape[-1] // self._side)
        self._patches: dict[int, _Patch] = {}
        self._spool, self._highest = Spool(settings.memory_budget // 5, total=array.nbytes), [0]
        if isinstance(array, np.ndarray):
            for index in da.core.slices_from_chunks(self._chunks):
                self[index] = array[index]
        else:
            da.store(array.rechunk(self._chunks, method="tasks"), self, lock=False, scheduler="threads")

    @property
    def _chunks(self) -> tuple:
        return da.core.normalize_chunks((*self.shape[:-2], self._side, self._side), self.shape)

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex

    def __setitem__(self, index: tuple[slice, ...], chunk: np.ndarray) -> None:
        """Take one whole chunk."""
        planes = chunk.reshape(-1, *chunk.shape[-2:])
        if len(rows := np.flatnonzero(planes.any(axis=(0, 2)))):
            columns = np.flatnonzero(planes.any(axis=(0, 1)))
            window = Window(int(rows[0]), int(rows[-1]) + 1, int(columns[0]), int(columns[-1]) + 1)
            values = chunk[window.slices].copy()
            self._highest.append(values.max())
            number = index[-2].start // self._side * self._n_columns + index[-1].start // self._side
            self._patches[number] = _Patch(window, self._spool.put(values, values.nbytes))

    def max(self) -> Any:
        """The highest value, and at least 0."""
        return max(self._highest)

    def take(self, pixels: np.ndarray) -> np.ndarray:
        """The values at positions in the flattened array."""
        *planes, y, x = np.unravel_index(pixels, self.shape)
        numbers = (y // self._side * self._n_columns + x // self._side).astype(np.int32)
        order, starts = counting_order(numbers, int(numbers.max(initial=0)) + 1)
        found = np.zeros(len(pixels), self.dtype)
        for number in self._patches.keys() & np.flatnonzero(np.diff(starts)).tolist():
            (window, held), rows = self._patches[number], order[starts[number] : starts[number + 1]]
            down, across = y[rows] % self._side - window.top, x[rows] % self._side - window.left
            inside = (down >= 0) & (down < window.shape[0]) & (across >= 0) & (across < window.shape[1])
            rows = rows[inside]
            found[rows] = unspool(held)[(*(one[rows] for one in planes), down[inside], across[inside])]
        return found

    def lazy(self, dtype: Any = None) -> da.Array:
        """The whole array, in its own type or a wider one."""
        name, chunks, dtype = FIXED + uuid.uuid4().hex, self._chunks, dtype or self.dtype
        keys = itertools.product([name], *(range(len(sizes)) for sizes in chunks))
        shapes = enumerate(itertools.product(*chunks))
        tasks = [(partial(_chunk, self._patches.get(number), shape, dtype),) for number, shape in shapes]
        return da.Array(dict(zip(keys, tasks, strict=True)), name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _chunk(patch: _Patch | None, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    chunk = np.zeros(shape, dtype)
    if patch is not None:
        chunk[patch.window.slices] = unspool(patch.held)
    return chunk
