"""Elements into a new store. spatialdata lays it out, and the rows of points and shapes are compressed better here."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import dask.dataframe as dd
from geopandas import GeoDataFrame
from pandas.api.types import is_float_dtype, is_integer_dtype
from spatialdata import SpatialData
from spatialdata._io.format import SpatialDataContainerFormatV01

from spotfield.io._column_types import with_known_types
from spotfield.io._pieces import ROW_NUMBERS
from spotfield.io._stored import quietly


def write_elements(elements: dict[str, Any], attrs: dict, path: Path, zarr_format: int) -> None:
    """`path` is in a folder of its own, where the rows wait until the store is there to take them."""
    stand_ins, jobs = dict(elements), {}
    for name, element in elements.items():
        if isinstance(element, dd.DataFrame):
            points = with_known_types(element)
            stand_ins[name], jobs[f"points/{name}/points.parquet"] = _without_rows(points), _points_writer(points)
        elif isinstance(element, GeoDataFrame) and zarr_format == 3:
            stand_ins[name], jobs[f"shapes/{name}/shapes.parquet"] = element.iloc[:1].copy(), _shapes_writer(element)
    formats = SpatialDataContainerFormatV01() if zarr_format == 2 else None
    waiting = {location: path.with_name(f"{path.name}-rows") / str(number) for number, location in enumerate(jobs)}
    # spatialdata's part is mostly Python and the rows' is not, so they overlap well.
    with quietly(), ThreadPoolExecutor(1) as beside:
        started = [beside.submit(_write_rows, job, waiting[location]) for location, job in jobs.items()]
        try:
            part = SpatialData.init_from_elements(stand_ins, attrs=attrs)
            part.write(path, consolidate_metadata=False, sdata_formats=formats)
            for job in started:
                job.result()
        finally:
            beside.shutdown(cancel_futures=True)
    for location, rows in waiting.items():
        if (path / location).is_dir():
            shutil.rmtree(path / location)
        rows.replace(path / location)


def _write_rows(job: Callable[[Path], Any], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    job(path)


def _without_rows(points: dd.DataFrame) -> dd.DataFrame:
    empty = dd.from_pandas(dd.utils.make_meta(points), npartitions=1)
    empty.attrs.update(points.attrs)
    return empty


def _points_writer(points: dd.DataFrame) -> Callable[[Path], Any]:
    encodings = {name: "BYTE_STREAM_SPLIT" for name, dtype in points.dtypes.items() if is_float_dtype(dtype)}
    if is_integer_dtype(points.index.dtype):
        encodings[points.index.name or ROW_NUMBERS] = "DELTA_BINARY_PACKED"
    repeating = [name for name in points.columns if name not in encodings]
    points = points.copy()
    del points.attrs["transform"]
    return partial(points.to_parquet, compression="zstd", use_dictionary=repeating, column_encoding=encodings)


def _shapes_writer(shapes: GeoDataFrame) -> Callable[[Path], Any]:
    shapes = shapes.copy(deep=False)
    shapes.attrs = {name: value for name, value in shapes.attrs.items() if name != "transform"}
    return partial(shapes.to_parquet, compression="zstd")
