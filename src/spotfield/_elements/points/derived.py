"""Points that a step makes for itself: from tables of bins, or one for each sample of a column."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from natsort import natsorted
from spatialdata import SpatialData
from spatialdata.models import PointsModel

from spotfield._core.molecules.vendors import as_text
from spotfield._core.runtime.checks import listed
from spotfield._elements.store.cell_tables import whole_counts
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.frame import Frame
from spotfield._elements.store.keys import resolve_points
from spotfield._elements.store.lookup import regions_of
from spotfield._elements.store.notes import notes, write_note
from spotfield._settings import logger

_BINS = re.compile(r"square_(\d+)um")  # the tables of `spatialdata_io.visium_hd`
_PARTITION_ROWS = 2_000_000
_MOST_SAMPLES = 1000


def reading_bins[**Options](step: Callable[Options, None]) -> Callable[Options, None]:
    """Let a step take an object that has bins and no points. The points stay only if the step succeeds."""

    @wraps(step)
    def with_points(*arguments: Options.args, **options: Options.kwargs) -> None:
        sdata = arguments[0] if arguments else options.get("sdata")
        if not isinstance(sdata, SpatialData) or sdata.points:
            return step(*arguments, **options)
        with transaction(sdata):
            add_points_of_bins(sdata)
            return step(*arguments, **options)

    return with_points


def add_points_of_bins(sdata: SpatialData) -> None:
    """Add "transcripts", in µm, from the finest bins if there are any."""
    sizes = {name: int(found[1]) for name in sdata.tables if (found := _BINS.match(name))}
    if not sizes:
        return
    name = min(sizes, key=sizes.__getitem__)
    table = sdata.tables[name]
    counts, pixels = whole_counts(table, name), np.asarray(table.obsm["spatial"], float)
    steps = np.column_stack([table.obs[["array_col", "array_row"]], np.ones(table.n_obs)])
    microns = sizes[name] / np.sqrt(abs(np.linalg.det(np.linalg.lstsq(steps, pixels)[0][:2])))
    places, genes = pixels * microns, pd.Categorical(table.var_names)

    def rows(first: int) -> pd.DataFrame:
        entries = pd.RangeIndex(first, min(first + _PARTITION_ROWS, counts.nnz))
        x, y = places[np.searchsorted(counts.indptr, entries, "right") - 1].T
        columns = {"x": x, "y": y, "gene": genes[counts.indices[entries]], "UMICount": counts.data[entries]}
        return pd.DataFrame(columns, entries)

    points = dd.from_map(rows, range(0, counts.nnz, _PARTITION_ROWS), meta=rows(counts.nnz))
    shapes = sdata[regions_of(table)[0]]
    points.attrs[PointsModel.ATTRS_KEY] = {PointsModel.FEATURE_KEY: "gene"}
    points.attrs[PointsModel.TRANSFORM_KEY] = Frame.of(shapes, np.diag([microns, microns, 1, 1])).transformations(2)
    sdata["transcripts"] = points
    write_note(sdata, "microns", "transcripts", ["x", "y"])
    write_note(sdata, "files", "transcripts", {"name": name, "microns_per_unit": [microns] * 2})
    logger.info(f"Added the points 'transcripts' from the bins {name!r}")


def split_by_column(sdata: SpatialData, points_key: Any, column: str) -> dict[str, str]:
    """Add ``{sample}_{points}`` for each value of a column, and return their names by sample."""
    if points_key is None and len(sdata.points) > 1:  # those of an earlier call have a longer name
        points_key = [key for key in sdata.points if not any(key.endswith(f"_{other}") for other in sdata.points)]
    key, *others = resolve_points(sdata, points_key)
    points = sdata.points[key]
    if others or column not in points.columns:
        raise ValueError(f"`samples` must be a column of one points element. {key!r} has {listed(list(points), 30)}.")
    values = natsorted(points[column].dropna().unique().compute())
    names = {re.sub(r"[^\w.-]+", "_", as_text(value)).strip("_."): value for value in values}
    if not 0 < len({name.lower() for name in names if name}) == len(values) <= _MOST_SAMPLES:
        raise ValueError(f"{column!r} must hold 1 to {_MOST_SAMPLES:,} plainly distinct names, not {listed(values)}.")
    for name, value in names.items():
        if (part_key := f"{name}_{key}") not in sdata.points:
            part = points[points[column] == value]
            part.attrs.update({entry: dict(content) for entry, content in points.attrs.items()})
            sdata[part_key] = part
            for section in ("microns", "files"):
                write_note(sdata, section, part_key, notes(sdata, section).get(key))
    return {name: f"{name}_{key}" for name in names}
