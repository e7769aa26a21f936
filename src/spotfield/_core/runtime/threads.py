"""State that belongs to the whole process: the number of BLAS threads, and libraries' random generators."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

PROCESS_STATE = threading.RLock()
_counting, _limits, _n_users = threading.Lock(), ExitStack(), 0
_thread_pools = cache(ThreadpoolController)
_ACCELERATE, _SINGLE_THREADED = "/System/Library/Frameworks/Accelerate.framework/Accelerate", 1


@cache
def _accelerate() -> Any:
    """Apple's BLAS, which threadpoolctl does not know, if it has the switch that came with macOS 15."""
    library = ctypes.CDLL(_ACCELERATE) if sys.platform == "darwin" else None
    return library if hasattr(library, "BLASSetThreading") else None


@contextmanager
def serial_accelerate() -> Iterator[None]:
    """On a Mac, run this thread's matrix products on it alone. Each thread has its own switch."""
    if (library := _accelerate()) is None:
        yield
        return
    before = library.BLASGetThreading()
    library.BLASSetThreading(_SINGLE_THREADED)
    try:
        yield
    finally:
        library.BLASSetThreading(before)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Run matrix products on one thread: their rounding, and so any near tie, depends on the number."""
    global _n_users
    # The limit is the whole process's, so the first thread to come sets it and the last to leave lifts it.
    with _counting:
        if not _n_users:
            _limits.enter_context(_thread_pools().limit(limits=1))
        _n_users += 1
    try:
        with serial_accelerate():
            yield
    finally:
        with _counting:
            _n_users -= 1
            if not _n_users:
                _limits.close()
