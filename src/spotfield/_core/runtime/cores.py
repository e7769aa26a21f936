"""Work that stays in this process, such as fitting a model, spread over its cores."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import dask
from dask.system import CPU_COUNT


def n_cores() -> int:
    """As many as dask may use here."""
    is_serial = dask.config.get("scheduler", None) in ("synchronous", "sync", "single-threaded")
    return 1 if is_serial else dask.config.get("num_workers", None) or CPU_COUNT


def on_cores[Part, Result](function: Callable[[Part], Result], parts: Iterable[Part]) -> list[Result]:
    """`map` on threads. The results must not depend on which runs first."""
    parts = list(parts)
    if (n_threads := min(n_cores(), len(parts))) < 2:
        return list(map(function, parts))
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(function, parts))


def shares_of(n_rows: int, least: int) -> list[slice]:
    """A run of at least `least` rows for each core, for work whose rows are independent."""
    n_parts = max(min(n_cores(), n_rows // least), 1)
    return list(itertools.starmap(slice, itertools.pairwise(n_rows * part // n_parts for part in range(n_parts + 1))))
