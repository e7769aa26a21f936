"""State that belongs to the whole process: the number of BLAS threads, and libraries' random generators."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

PROCESS_STATE = threading.RLock()
_thread_pools = cache(ThreadpoolController)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Run matrix products on one thread: their rounding, and so any near tie, depends on the number."""
    with PROCESS_STATE, _thread_pools().limit(limits=1):
        yield
