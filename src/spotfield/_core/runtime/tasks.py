"""Running work through dask: on threads, or on the workers of an active `distributed` client."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import dask
import dask.base
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef
from tqdm.auto import tqdm

from spotfield._core.runtime.threads import serial_accelerate
from spotfield._settings import settings


def task(function: Callable[..., Any], *inputs: Any, **constants: Any) -> Delayed:
    """One call of `function`. Each of `inputs` is a value or another task; dask looks inside none of them."""
    # Built directly, as `dask.delayed` takes as long to search its arguments as a small tile takes to compute.
    name = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    arguments = [TaskRef(one.key) if isinstance(one, Delayed) else DataNode(None, one) for one in inputs]
    layers: dict = {name: MaterializedLayer({name: Task(name, partial(_call, function, **constants), *arguments)})}
    needs: dict = {name: set()}
    for one in (one for one in inputs if isinstance(one, Delayed)):
        (layer,), graph = one.__dask_layers__(), one.dask
        graph = graph if isinstance(graph, HighLevelGraph) else HighLevelGraph.from_collections(layer, graph)
        layers.update(graph.layers)
        needs.update(graph.dependencies)
        needs[name].add(layer)
    return Delayed(name, HighLevelGraph(layers, needs))


def _call(function: Callable[..., Any], /, *inputs: Any, **constants: Any) -> Any:
    with serial_accelerate():
        return function(*inputs, **constants)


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
