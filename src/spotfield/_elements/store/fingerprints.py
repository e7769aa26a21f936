"""Short hashes of content, which a write to zarr and a read from it leave as they are."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import shapely
from anndata import AnnData
from geopandas import GeoSeries
from scipy import sparse
from xarray import DataArray, DataTree

from spotfield._core.geometry.patches import FIXED
from spotfield._elements.store.frame import matrices
from spotfield._elements.store.rasters import finest

_PIXELS_AT_ONCE = 2048
# By dask name. The pixels of `Patches` cannot change, so they are read once.
_contents: dict[str, str] = {}


def to_json(value: Any) -> str:
    """JSON that accepts NumPy's numbers and arrays."""
    return json.dumps(value, default=lambda one: one.tolist() if hasattr(one, "tolist") else list(one))


def fingerprint_of(*parts: Any) -> str:
    """A hash of arrays, tables, and whatever a table's `uns` may hold."""
    digest = hashlib.sha1()
    _feed(digest, parts)
    return digest.hexdigest()[:16]


def _feed(digest: Any, value: Any) -> None:
    """Lists and arrays, and the several types of text, all count alike, since zarr turns one into another."""
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        digest.update(f"[{len(value)}".encode())
        for part in value:
            _feed(digest, part)
    elif (parts := _parts_of(value)) is not None:
        _feed(digest, parts)
    else:
        array = np.asarray(value)
        digest.update(repr(array.shape).encode())
        if array.dtype.kind not in "biuf":
            # The texts of the values would hide the names of a record's fields, and take "nan" for a missing value.
            if array.dtype.names or (array.ndim and pd.isna(array).any()):
                _feed(digest, array.dtype.names or pd.isna(array))
            array = pd.util.hash_array(np.array([str(one) for one in array.ravel().tolist()], object), categorize=False)
        if array.size:
            digest.update(array.dtype.str.encode())
            digest.update(np.ascontiguousarray(array).data)


def _slots(table: AnnData) -> list:
    raw = table.raw and [table.raw.X, table.raw.var, table.raw.varm]
    return [
        *(getattr(table, name) for name in ("X", "obs", "var", "uns", "layers", "obsm", "varm", "obsp", "varp")),
        raw,
    ]


def _parts_of(value: Any) -> list | None:
    """What makes up a container; None for an array or a single value."""
    if isinstance(value, Mapping):
        return [[str(key), value[key], None] for key in sorted(value, key=str) if key is not None]
    if isinstance(value, AnnData):
        slots = _slots(value)
        return [*slots[:4], slots[4:-1], slots[-1]]
    if isinstance(value, pd.DataFrame):
        return [value.index, str(value.index.name), [[str(name), column] for name, column in value.items()]]
    if isinstance(value, GeoSeries):
        shapes = value.to_numpy()
        return [shapely.get_type_id(shapes), shapely.get_num_coordinates(shapes), shapely.get_coordinates(shapes)]
    if isinstance(getattr(value, "dtype", None), pd.CategoricalDtype):
        values = pd.Categorical(value)
        return [values.categories, values.codes.astype(np.int32), values.ordered]
    if sparse.issparse(value):
        rows = value.tocsr()
        return [rows.shape, rows.data, rows.indices.astype(np.int32, copy=False), rows.indptr.astype(np.int64)]
    if isinstance(value, da.Array):
        return [value.name]
    return None


def holds_all(whole: Any, part: Any) -> bool:
    """Whether a table, shapes or a dict differ from another only by further columns or entries."""
    if isinstance(part, AnnData) and isinstance(whole, AnnData):
        return all(holds_all(*pair) for pair in zip(_slots(whole), _slots(part), strict=True))
    if isinstance(part, pd.DataFrame) and isinstance(whole, pd.DataFrame):
        is_placed_alike = whole.attrs.get("transform") is None or placement_of(whole) == placement_of(part)
        return is_placed_alike and whole.index.equals(part.index) and holds_all(dict(whole), dict(part))
    if isinstance(part, Mapping) and isinstance(whole, Mapping):
        return all(key in whole and holds_all(whole[key], part[key]) for key in part)
    return fingerprint_of(whole) == fingerprint_of(part)


def content_of(element: Any) -> str:
    """The fingerprint of an element's pixels or rows, however they are chunked. A lazy element is read whole."""
    if isinstance(element, DataArray | DataTree):
        array = da.asarray(finest(element).data)
        if array.name not in _contents or not array.name.startswith(FIXED):
            chunks = (*(1,) * (array.ndim - 2), _PIXELS_AT_ONCE, _PIXELS_AT_ONCE)
            blocks = array.rechunk(chunks, method="tasks").to_delayed().ravel()
            parts = dask.compute(*map(dask.delayed(_fingerprint_of_block), blocks), scheduler="threads")
            _contents[array.name] = fingerprint_of(array.shape, parts)
        return _contents[array.name]
    if isinstance(element, dd.DataFrame):
        digest = hashlib.sha1()
        for partition in element[sorted(element.columns)].to_delayed():
            digest.update(pd.util.hash_pandas_object(partition.compute(), index=False).to_numpy().data)
        return digest.hexdigest()[:16]
    return fingerprint_of(element)


def _fingerprint_of_block(block: np.ndarray) -> str:
    return fingerprint_of(block) if block.any() else _fingerprint_of_zeros(block.shape, block.dtype)


@cache
def _fingerprint_of_zeros(shape: tuple[int, ...], dtype: np.dtype) -> str:
    return fingerprint_of(np.zeros(shape, dtype))


def schema_of(element: Any) -> str:
    """The fingerprint of an image's channels or of the columns of points, which a crop leaves as they are."""
    if isinstance(element, dd.DataFrame):
        return fingerprint_of(sorted(map(str, element.columns)))
    is_image = isinstance(element, DataArray | DataTree) and "c" in finest(element).dims
    return fingerprint_of(finest(element)["c"].values.astype(str) if is_image else type(element).__name__)


def placement_of(element: Any) -> str:
    """The fingerprint of an element's transformations."""
    to_systems = {} if isinstance(element, AnnData) else matrices(element)
    return fingerprint_of({system: matrix + 0.0 for system, matrix in to_systems.items()})  # without -0.0


def size_of(element: Any) -> list[int]:
    """The rows of a table or of shapes, or the shape of a raster."""
    return list(finest(element).shape) if isinstance(element, DataArray | DataTree) else [len(element)]
