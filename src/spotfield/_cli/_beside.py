"""A job that runs beside the main thread."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import dask
from dask.system import CPU_COUNT

_jobs: list[Callable[[], None]] = []  # A forked process inherits these, so they need no pickling.


def _run_inherited() -> None:
    # The threads of dask's own pool did not come along.
    with ThreadPoolExecutor(1) as pool, dask.config.set(pool=pool):
        _jobs[-1]()


def can_fork() -> bool:
    """Whether a copy of this process is safe, and would have a core. On a Mac, system libraries may crash in one."""
    return sys.platform == "linux" and CPU_COUNT > 1


@contextmanager
def beside(job: Callable[[], None], *, fork: bool) -> Iterator[None]:
    """Run a job during the block, and raise its error afterwards.

    Drawing and writing text hold Python's lock, so only a forked process gives them a core of their own.
    """
    _jobs.append(job)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) if fork else ThreadPoolExecutor(1) as pool:
            done = pool.submit(_run_inherited if fork else job)
            yield
            done.result()
    finally:
        _jobs.pop()
