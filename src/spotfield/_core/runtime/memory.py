"""Taking memory only where it is written, and handing freed memory back to the system."""

import ctypes
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow

_LARGE_BYTES = 2**25
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def blank(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros for a slide's raster. NumPy's take huge pages, so that one written pixel would cost many whole rows."""
    n_bytes = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
    if n_bytes < _LARGE_BYTES or not hasattr(mmap, "MADV_NOHUGEPAGE"):
        return np.zeros(shape, dtype)
    release_freed()  # these pages cannot reuse what earlier work has left in the heap
    try:
        pages = mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(
            f"A map of this extent reserves {n_bytes / 1e9:.1f} GB of addresses, though it fills only those under "
            "tissue, and the system refused. Raise the limit on virtual memory (`ulimit -v`), or use a larger "
            "`pixel_size`, or analyse distant pieces as samples."
        ) from error
    with suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def write_filled(array: np.ndarray, index: Any, part: np.ndarray) -> None:
    """Write a part of a `blank`, but leave the memory of its empty rows untouched."""
    if len(rows := np.flatnonzero(part.any(axis=-1).reshape(-1, part.shape[-2]).any(axis=0))):
        span = ..., slice(rows[0], rows[-1] + 1), slice(None)
        array[index][span] = part[span]


def release_freed() -> None:
    """Arrow's pool and glibc's heap keep what threads have freed: after reading a slide, most of a gigabyte."""
    pyarrow.default_memory_pool().release_unused()
    if _trim_heap is not None:
        _trim_heap(0)
