"""Running work through dask: on threads, or on the workers of an active `distributed` client."""

import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.base
import dask.local
import dask.threaded
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from tqdm.auto import tqdm

from spotfield._settings import settings


def task(function: Callable[..., Any], *inputs: Any, **constants: Any) -> Delayed:
    """One call of `function`. Each of `inputs` is a value or another task; dask looks inside none of them."""
    # Built directly, as `dask.delayed` takes as long to search its arguments as a small tile takes to compute.
    name = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    arguments = [TaskRef(one.key) if isinstance(one, Delayed) else DataNode(None, one) for one in inputs]
    layers: dict = {name: MaterializedLayer({name: Task(name, partial(function, **constants), *arguments)})}
    needs: dict = {name: set()}
    for one in (one for one in inputs if isinstance(one, Delayed)):
        (layer,), graph = one.__dask_layers__(), one.dask
        graph = graph if isinstance(graph, HighLevelGraph) else HighLevelGraph.from_collections(layer, graph)
        layers.update(graph.layers)
        needs.update(graph.dependencies)
        needs[name].add(layer)
    return Delayed(name, HighLevelGraph(layers, needs))


def share(value: Any) -> Delayed:
    """A value as a task, so that a worker receives it once however many tasks read it."""
    return task(_identity, value=value)


def _identity(value: Any) -> Any:
    return value


def active_client() -> Any:
    """The `distributed` client that dask would use, or None."""
    return getattr(dask.base.get_scheduler(), "__self__", None)


def progress_bar(total: int, description: str | None) -> tqdm:
    """A bar that appears once the work has taken a second. No description, no bar."""
    return tqdm(total=total, desc=description, delay=1, leave=False, disable=not (settings.progress and description))


def run(tasks: Sequence[Delayed], description: str | None = None) -> Iterator[Any]:
    """Yield the tasks' results in order, holding only a few of them at a time."""
    with progress_bar(len(tasks), description) as bar:
        if (client := active_client()) is not None:
            futures = client.compute(list(tasks), optimize_graph=False)[::-1]
            while futures:
                yield futures.pop().result()
                bar.update()
            return
        keys = {one.key for one in tasks}
        after_each = (None, None, None, lambda key, *_: key in keys and bar.update(), None)
        batch = 16 * CPU_COUNT
        for start in range(0, len(tasks), batch):
            yield from dask.compute(*tasks[start : start + batch], optimize_graph=False, callbacks=[after_each])


def keep(tasks: Sequence[Delayed], description: str | None = None) -> list[Delayed]:
    """Compute tasks once for later tasks to read. On a cluster the results stay with the workers."""
    if (client := active_client()) is not None:
        return client.persist(list(tasks), optimize_graph=False)
    return [share(result) for result in run(tasks, description)]


def keep_and_report(tasks: Sequence[Delayed], description: str) -> tuple[list[Delayed], list]:
    """`keep` tasks that return a pair, and fetch the second of each, which is small."""
    if active_client() is not None:
        kept = keep(tasks)
        return kept, list(run([task(_second, one) for one in kept], description))
    pairs = list(run(tasks, description))
    return [share(pair) for pair in pairs], [report for _, report in pairs]


def _second(pair: tuple) -> Any:
    return pair[1]


class Spool:
    """Holds values in memory up to a budget and in temporary files beyond it.

    A task returns ``spool.put(value, nbytes)`` and its reader calls `load`. Workers in other processes manage
    their own memory, so there `put` changes nothing.
    """

    def __init__(self, budget: int | None = None) -> None:
        in_process = dask.base.get_scheduler() in (None, dask.threaded.get, dask.local.get_sync)
        self._room = (settings.memory_budget if budget is None else budget) if in_process else None
        self._lock = threading.Lock()
        self._folder: Path | None = None

    def __reduce__(self) -> tuple:
        return _PassThrough, ()

    def put(self, value: Any, nbytes: int) -> Any:
        """The value itself, or a handle for `load`."""
        with self._lock:
            if self._room is None:
                return value
            self._room -= nbytes
            if self._room >= 0:
                return value
            if self._folder is None:
                parent = dask.config.get("temporary-directory", None)
                self._folder = Path(tempfile.mkdtemp(prefix="spotfield-", dir=parent))
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        return _OnDisk(value, self._folder / uuid.uuid4().hex, self)


class _PassThrough:
    """A spool in another process."""

    def put(self, value: Any, nbytes: int) -> Any:
        return value


class _OnDisk:
    def __init__(self, value: Any, path: Path, spool: Spool) -> None:
        import joblib

        joblib.dump(value, path)
        self.path = path
        self._spool = spool  # the folder lives as long as the spool
        weakref.finalize(self, path.unlink, missing_ok=True)

    def __reduce__(self) -> tuple:
        # Another machine cannot see the file, and a copy must not outlive it.
        return _identity, (load(self, mapped=False),)


def load(value: Any, *, mapped: bool = True) -> Any:
    """What `Spool.put` was given. Arrays are mapped, so reading a part costs only that part."""
    if not isinstance(value, _OnDisk):
        return value
    import joblib

    return joblib.load(value.path, mmap_mode="c" if mapped else None)
