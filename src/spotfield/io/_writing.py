"""Elements into a new store. spatialdata lays it out, and the bulk is written here: sooner, and compressed better."""

import shutil
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, get_args

import anndata
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely
import zarr
from geopandas import GeoDataFrame
from geopandas.array import from_shapely
from pandas.api.types import is_float_dtype, is_integer_dtype
from spatialdata import SpatialData, SpatialDataFormatType
from spatialdata.models import TableModel
from xarray import DataArray
from zarr.codecs import BloscCodec

from spotfield._core.runtime.cores import on_cores
from spotfield._core.runtime.memory import release_freed
from spotfield.io._column_types import with_known_types
from spotfield.io._pieces import ROW_NUMBERS
from spotfield.io._stored import quietly

_TABLE_CODEC = BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
# A table is dozens of tiny arrays, each rewritten several times. Up to this many rows, that happens in memory.
_MOST_ROWS_STAGED = 200_000
_SHAPES_AT_ONCE = 10_000
_TABLE_FORMAT = "0.2"  # spatialdata's number for the layout that `_write_table` writes
_ZARR_2 = next(one for one in get_args(SpatialDataFormatType) if one.__name__ == "SpatialDataContainerFormatV01")


def write_elements(elements: dict[str, Any], path: Path, zarr_format: int) -> None:
    """Stand-ins of one row or pixel are written first, and the bulk then takes their place."""
    stand_ins, jobs = dict(elements), {}
    for name, element in elements.items():
        if isinstance(element, dd.DataFrame):
            points = with_known_types(element)
            stand_ins[name], jobs[f"points/{name}/points.parquet"] = (
                _without_rows(points),
                partial(_write_points, points),
            )
        elif zarr_format == 2:
            continue
        elif isinstance(element, GeoDataFrame):
            stand_ins[name] = element.iloc[:1].copy()
            jobs[f"shapes/{name}/shapes.parquet"] = partial(_write_shapes, element)
        elif isinstance(element, DataArray):
            kind = "images" if "c" in element.dims else "labels"
            # The one level of a raster is "0" or "s0", by the version of ome-zarr.
            stand_ins[name], jobs[f"{kind}/{name}/*0"] = _one_pixel(element), partial(_write_pixels, element)
        elif isinstance(element, anndata.AnnData):
            jobs[f"tables/{name}"] = partial(_write_table, stand_ins.pop(name))

    def write_bulk(pattern: str) -> None:
        place = next(path.glob(pattern), path / pattern)
        shutil.rmtree(place, ignore_errors=True)
        jobs[pattern](place)
        release_freed()

    with quietly():
        formats = _ZARR_2() if zarr_format == 2 else None
        SpatialData.init_from_elements(stand_ins).write(path, consolidate_metadata=False, sdata_formats=formats)
        if len(stand_ins) < len(elements):
            zarr.create_group(path / "tables")
        # The tables are mostly Python and the rest is not. That takes turns beside them, for memory.
        tables = [pattern for pattern in jobs if pattern.startswith("tables")]
        on_cores(lambda some: list(map(write_bulk, some)), [tables, sorted(jobs.keys() - tables)])


def _without_rows(points: dd.DataFrame) -> dd.DataFrame:
    empty = dd.from_pandas(dd.utils.make_meta(points), npartitions=1)
    empty.attrs.update(points.attrs)
    return empty


def _write_points(points: dd.DataFrame, path: Path) -> None:
    encodings = {name: "BYTE_STREAM_SPLIT" for name, dtype in points.dtypes.items() if is_float_dtype(dtype)}
    if is_integer_dtype(points.index.dtype):
        encodings[points.index.name or ROW_NUMBERS] = "DELTA_BINARY_PACKED"
    repeating = [name for name in points.columns if name not in encodings]
    points = points.copy()
    del points.attrs["transform"]
    points.to_parquet(
        path, compression="zstd", use_dictionary=repeating, column_encoding=encodings, write_statistics=list(encodings)
    )


def _write_shapes(shapes: GeoDataFrame, path: Path) -> None:
    """GeoPandas would hold the geometries four times over. So it writes the rest, and they are encoded in parts."""
    name, geometries, buffer = shapes.geometry.name, shapes.geometry.to_numpy(), BytesIO()
    rest = shapes.assign(**{name: from_shapely(np.full(len(shapes), None), shapes.crs)})
    rest.attrs = {key: value for key, value in shapes.attrs.items() if key != "transform"}
    rest.to_parquet(buffer)
    table = pq.read_table(buffer)
    parts = np.array_split(geometries, 1 + len(shapes) // _SHAPES_AT_ONCE)
    encoded = pa.chunked_array((shapely.to_wkb(part, flavor="iso") for part in parts), pa.binary())
    table = table.set_column(table.column_names.index(name), table.field(name), encoded)
    pq.write_table(table, path, compression="zstd")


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
    SpatialData(tables={"table": table})  # which checks it
    staged: dict = {}
    group = zarr.create_group(staged if table.n_obs <= _MOST_ROWS_STAGED else path, zarr_format=3)
    # A shard would be in memory as a whole.
    anndata.io.write_elem(group, "/", table, dataset_kwargs={"compressors": _TABLE_CODEC, "shards": None})
    annotated = table.uns.get(TableModel.ATTRS_KEY, {})
    zarr.open_group(group.store, mode="r+").attrs.update(
        {key: annotated.get(key) for key in ("region", "region_key", "instance_key")},
        **{"spatialdata-encoding-type": "ngff:regions_table"},
        version=_TABLE_FORMAT,
    )
    for key, content in staged.items():
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        (path / key).write_bytes(content.as_numpy_array())
