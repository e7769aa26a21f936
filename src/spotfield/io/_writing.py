"""Elements into a new store. spatialdata lays it out, and the bulk is written here: sooner, and compressed better."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import dask.array as da
import dask.dataframe as dd
import zarr
from geopandas import GeoDataFrame
from pandas.api.types import is_float_dtype, is_integer_dtype
from spatialdata import SpatialData
from spatialdata._io.format import CurrentTablesFormat, SpatialDataContainerFormatV01
from spatialdata.models import TableModel
from xarray import DataArray
from zarr.codecs import BloscCodec

from spotfield.io._column_types import with_known_types
from spotfield.io._pieces import ROW_NUMBERS
from spotfield.io._stored import quietly

#: Writes a file or folder at the path that it is given.
Job = Callable[[Path], Any]

_TABLE_CODEC = BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
# A table is dozens of tiny arrays, each rewritten several times. Up to this many rows, that happens in memory.
_MOST_ROWS_STAGED = 200_000


def write_elements(elements: dict[str, Any], attrs: dict, path: Path, zarr_format: int) -> None:
    """`path` is in a folder of its own, where the bulk waits until the store is there to take it."""
    stand_ins, jobs, tables = dict(elements), {}, {}
    for name, element in elements.items():
        if isinstance(element, dd.DataFrame):
            points = with_known_types(element)
            stand_ins[name], jobs[f"points/{name}/points.parquet"] = _without_rows(points), _points_writer(points)
        elif zarr_format == 2:
            continue
        elif isinstance(element, GeoDataFrame):
            stand_ins[name], jobs[f"shapes/{name}/shapes.parquet"] = element.iloc[:1].copy(), _shapes_writer(element)
        elif isinstance(element, DataArray):
            kind = "images" if "c" in element.dims else "labels"
            # The one level of a raster is "0" or "s0", by the version of ome-zarr.
            stand_ins[name], jobs[f"{kind}/{name}/*0"] = _one_pixel(element), partial(_write_pixels, element)
        elif isinstance(element, anndata.AnnData):
            tables[name] = stand_ins.pop(name)
    formats = SpatialDataContainerFormatV01() if zarr_format == 2 else None
    waiting = {location: path.with_name(f"{path.name}-bulk") / str(number) for number, location in enumerate(jobs)}
    # The layout and the tables are mostly Python and the bulk is not, so they overlap well.
    with quietly(), ThreadPoolExecutor(1) as beside:
        started = [beside.submit(_write_bulk, job, waiting[location]) for location, job in jobs.items()]
        try:
            part = SpatialData.init_from_elements(stand_ins, attrs=attrs)
            part.write(path, consolidate_metadata=False, sdata_formats=formats)
            for name, table in SpatialData(tables=tables).tables.items():  # which checks them
                zarr.open_group(path, mode="r+", use_consolidated=False).require_group("tables")
                _write_table(table, path / "tables" / name)
            for job in started:
                job.result()
        finally:
            beside.shutdown(cancel_futures=True)
    for location, bulk in waiting.items():
        folder, _, pattern = location.rpartition("/")
        (stand_in,) = (path / folder).glob(pattern)
        if stand_in.is_dir():
            shutil.rmtree(stand_in)
        bulk.replace(stand_in)


def _write_bulk(job: Job, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    job(path)


def _without_rows(points: dd.DataFrame) -> dd.DataFrame:
    empty = dd.from_pandas(dd.utils.make_meta(points), npartitions=1)
    empty.attrs.update(points.attrs)
    return empty


def _points_writer(points: dd.DataFrame) -> Job:
    encodings = {name: "BYTE_STREAM_SPLIT" for name, dtype in points.dtypes.items() if is_float_dtype(dtype)}
    if is_integer_dtype(points.index.dtype):
        encodings[points.index.name or ROW_NUMBERS] = "DELTA_BINARY_PACKED"
    repeating = [name for name in points.columns if name not in encodings]
    points = points.copy()
    del points.attrs["transform"]
    return partial(points.to_parquet, compression="zstd", use_dictionary=repeating, column_encoding=encodings)


def _shapes_writer(shapes: GeoDataFrame) -> Job:
    shapes = shapes.copy(deep=False)
    shapes.attrs = {name: value for name, value in shapes.attrs.items() if name != "transform"}
    return partial(shapes.to_parquet, compression="zstd")


def _one_pixel(raster: DataArray) -> DataArray:
    corner = raster.isel({axis: slice(1) for axis in raster.dims if axis != "c"})
    return corner.copy(data=da.zeros(corner.shape, dtype=corner.dtype))


def _write_pixels(raster: DataArray, path: Path) -> None:
    pixels = da.asarray(raster.data)
    layout = {"shape": pixels.shape, "chunks": pixels.chunksize, "dimension_names": raster.dims}
    # With spatialdata's codec, or an object that had read a raster could not tell the next version for its own.
    array = zarr.create_array(path, dtype=pixels.dtype, **layout)
    da.store(pixels.rechunk(pixels.chunksize, method="tasks"), array, lock=False)


def _write_table(table: anndata.AnnData, path: Path) -> None:
    staged: dict = {}
    group = zarr.create_group(staged if table.n_obs <= _MOST_ROWS_STAGED else path, zarr_format=3)
    # A shard would be in memory as a whole.
    anndata.io.write_elem(group, "/", table, dataset_kwargs={"compressors": _TABLE_CODEC, "shards": None})
    annotated = table.uns.get(TableModel.ATTRS_KEY, {})
    zarr.open_group(group.store, mode="r+").attrs.update(
        {key: annotated.get(key) for key in ("region", "region_key", "instance_key")},
        **{"spatialdata-encoding-type": "ngff:regions_table"},
        version=CurrentTablesFormat().spatialdata_format_version,
    )
    for key, content in staged.items():
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        (path / key).write_bytes(content.as_numpy_array())
