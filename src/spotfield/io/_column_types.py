"""Column types that parquet needs to know before the first partition is written."""

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa

from spotfield._core.runtime.tasks import run, task
from spotfield._elements.points.slide import partitions

Types = dict[str, pd.Index | pa.DataType]


def with_known_types(points: dd.DataFrame) -> dd.DataFrame:
    """The points with known categories and no column of Python objects, at the cost of one pass.

    spatialdata makes a pass for each categorical column, and cannot write the bytes ids of older Xenium files.
    """
    unknown = [
        name
        for name, dtype in points.dtypes.items()
        if pd.api.types.is_object_dtype(dtype) or (dtype == "category" and not points[name].cat.known)
    ]
    if not unknown:
        return points
    objects = [name for name in unknown if points[name].dtype != "category"]
    types: Types = {}
    for found in run(
        [task(_types_of, part, objects=objects) for part in partitions(points, unknown)], "Listing categories"
    ):
        for name, kind in found.items():
            types[name] = _merged(types.get(name, kind), kind)
    parts = [task(_with_types, part, types=types) for part in partitions(points)]
    with dask.config.set({"dataframe.convert-string": False}):
        known = dd.from_delayed(parts, meta=_with_types(dd.utils.make_meta(points), types), verify_meta=False)
    known.attrs.update(points.attrs)
    return known


def _types_of(frame: pd.DataFrame, objects: list[str]) -> Types:
    return {
        name: pa.array(column.dropna()[:1000]).type if name in objects else column.astype("category").cat.categories
        for name, column in frame.reset_index(drop=True).items()
    }


def _merged(first: pd.Index | pa.DataType, second: pd.Index | pa.DataType) -> pd.Index | pa.DataType:
    if isinstance(first, pa.DataType):
        return second if pa.types.is_null(first) else first
    if first.empty:
        return second
    return first if second.empty or first.equals(second) else first.union(second, sort=False)


def _with_types(frame: pd.DataFrame, types: Types) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    frame.attrs = {}
    for name, kind in types.items():
        if isinstance(kind, pd.Index):
            frame[name] = frame[name].astype("category").array.set_categories(kind)
        else:
            stored = pa.string() if pa.types.is_null(kind) else kind
            frame[name] = pd.arrays.ArrowExtensionArray(pa.array(frame[name], stored, from_pandas=True))
    return frame
