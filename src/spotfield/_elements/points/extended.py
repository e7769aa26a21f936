"""Lazy copies of a slide's points with more columns."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from spatialdata.models import PointsModel
from spatialdata.transformations import get_transformation

from spotfield._core.runtime.memory import release_freed
from spotfield._core.runtime.tasks import task
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.slide import Slide
from spotfield._elements.store.frame import apply

_MANY_ROWS = 500_000


class _Graph(UserDict):
    """Tasks that never change, and whose results by row are too large to hash or copy."""

    def __init__(self, tasks: Sequence[Delayed]) -> None:
        super().__init__(HighLevelGraph.merge(*(one.dask for one in tasks)))
        self._token = tasks[0].key

    def __dask_tokenize__(self) -> Any:
        return self._token

    def __deepcopy__(self, _: dict) -> _Graph:
        return self


def extended(slide: Slide, frames: Sequence[Delayed], added: Mapping[str, Any]) -> dd.DataFrame:
    """A new points element: the input's rows and columns, with more columns.

    `frames` has a task for each of ``slide.batches(None)`` that returns ``with_columns(batch, {...})``, and `added`
    gives the new columns' dtypes. Several pieces come out in the coordinates of the first.
    """
    first = slide.keys[0]
    meta = slide.empty_frame.assign(**{name: pd.Series(dtype=dtype) for name, dtype in added.items()})
    meta.attrs = {}
    divisions = slide.points[first].divisions
    if len(slide.keys) > 1:
        divisions = (None,) * (len(frames) + 1)
        axes, to_first = slide.axes[first][: slide.ndim], np.linalg.inv(slide.placements[first])
        moves = [to_first @ slide.placements[key] for key, one in slide.points.items() for _ in range(one.npartitions)]
        frames = [task(_moved, one, matrix=move, axes=axes) for one, move in zip(frames, moves, strict=True)]
        meta = meta.astype(dict.fromkeys(axes, np.float64))
    meta = dd.utils.clear_known_categories(meta)
    # A frame from `from_delayed` cannot be copied, and loses its keys when spatialdata transforms it. One from
    # `from_map` would hide its input's files, which spatialdata would then let a user delete.
    points = dd.from_graph(_Graph(frames), meta, divisions, [one.key for one in frames], "extended")
    # `PointsModel.parse` would compute the frame to learn its categories, and may reorder rows.
    declared = slide.points[first].attrs.get("spatialdata_attrs", {})
    points.attrs["spatialdata_attrs"] = {**declared, "feature_key": slide.gene_columns[first]}
    placed = get_transformation(slide.points[first], get_all=True)
    points.attrs["transform"] = {system: one for system, one in placed.items() if system in slide.frame.to_systems}
    PointsModel.validate(points)
    return points


def with_columns(batch: Batch, columns: Mapping[str, Any]) -> pd.DataFrame:
    """A batch's frame with more columns, given as arrays so that no index is aligned."""
    if len(batch.frame) > _MANY_ROWS:
        # This runs while a slide is written, when freed partitions would otherwise pile up.
        release_freed()
    frame = batch.frame.assign(**columns)
    frame.attrs = {}
    return frame


def _moved(frame: pd.DataFrame, matrix: np.ndarray, axes: list[str]) -> pd.DataFrame:
    coords = apply(matrix, frame[axes].to_numpy(np.float64))
    return frame.assign(**dict(zip(axes, coords.T, strict=True)))
