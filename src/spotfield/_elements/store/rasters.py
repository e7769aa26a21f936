"""Rasters in and out of images and labels."""

import itertools
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from spatialdata.models import Image2DModel, Image3DModel, Labels2DModel, Labels3DModel
from xarray import DataArray, DataTree

from spotfield._core.geometry.grid import Grid, Raster
from spotfield._core.runtime.spool import Spool, unspool
from spotfield._elements.store.frame import Frame
from spotfield._settings import settings

_CHUNK_PIXELS = 1024


def _chunked(array: np.ndarray) -> da.Array:
    """Chunks that are views of the array, where `from_array` would copy and hash it. A large array waits on disk."""
    side = _CHUNK_PIXELS if array[..., 0, 0].size == 1 else _CHUNK_PIXELS // 2
    chunks = da.core.normalize_chunks((*array.shape[:-2], side, side), array.shape)
    name = f"raster-{uuid.uuid4().hex}"
    keys = itertools.product([name], *(range(len(sizes)) for sizes in chunks))
    blocks: list = [array[index] for index in da.core.slices_from_chunks(chunks)]
    if array.nbytes > settings.memory_budget / 5:
        spool = Spool(0)
        blocks = [(partial(unspool, spool.put(block, block.nbytes), mapped=False),) for block in blocks]
    return da.Array(dict(zip(keys, blocks, strict=True)), name, chunks, meta=array[(slice(0),) * array.ndim])


def as_image(data: np.ndarray | da.Array, channels: Sequence[str], grid: Grid, frame: Frame) -> DataArray:
    """An image element from an array with channels first."""
    model = Image2DModel if grid.ndim == 2 else Image3DModel
    return model.parse(
        _chunked(data) if isinstance(data, np.ndarray) else data,
        dims=("c", *"zyx"[-grid.ndim :]),
        c_coords=list(channels),
        transformations=frame.transformations(grid.ndim, grid.matrix),
    )


def as_labels(raster: Raster, frame: Frame) -> DataArray:
    """A labels element."""
    grid = raster.grid
    model = Labels2DModel if grid.ndim == 2 else Labels3DModel
    transformations = frame.transformations(grid.ndim, grid.matrix)
    return model.parse(_chunked(raster.data), dims=tuple("zyx"[-grid.ndim :]), transformations=transformations)


def finest(element: DataArray | DataTree) -> DataArray:
    """The full-resolution level of an image or labels."""
    return next(iter(element["scale0"].data_vars.values())) if isinstance(element, DataTree) else element


def computed(array: Any) -> np.ndarray:
    """A lazy array in memory, chunk by chunk and in this process, where our own rasters already are."""
    result = np.zeros(array.shape, array.dtype)
    da.store(da.asarray(array), result, lock=False, scheduler="threads")
    return result


def values_at(array: Any, positions: np.ndarray) -> np.ndarray:
    """The values of a lazy (z,) y, x array at positions x, y(, z) in its pixels; 0 outside. Reads only chunks hit."""
    array = da.asarray(array)
    inside, indices = Grid((0.0,) * array.ndim, 1.0, array.shape).indices(positions)
    edges = [np.cumsum((0, *sizes)) for sizes in array.chunks]
    blocks = [np.searchsorted(edge, column, side="right") - 1 for edge, column in zip(edges, indices.T, strict=True)]
    flat = np.ravel_multi_index(blocks, array.numblocks)
    order = np.argsort(flat, kind="stable")
    found = np.zeros(len(indices), array.dtype)
    for rows in np.split(order, np.flatnonzero(np.diff(flat[order])) + 1) if len(order) else ():
        block = tuple(int(column[rows[0]]) for column in blocks)
        corner = [edge[index] for edge, index in zip(edges, block, strict=True)]
        found[rows] = array.blocks[block].compute(scheduler="synchronous")[tuple((indices[rows] - corner).T)]
    values = np.zeros(len(positions), array.dtype)
    values[inside] = found
    return values
