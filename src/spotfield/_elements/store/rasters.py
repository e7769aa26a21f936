"""Rasters in and out of images and labels."""

import uuid
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from spatialdata.models import Image2DModel, Image3DModel, Labels2DModel, Labels3DModel
from spatialdata.transformations import Identity
from spatialdata.transformations import Sequence as Chain
from xarray import DataArray, DataTree

from spotfield._core.geometry.grid import Grid, Raster
from spotfield._core.geometry.patches import Patches
from spotfield._core.runtime.memory import blank, write_filled
from spotfield._elements.store.frame import Frame

#: The ending of a pyramid's name.
PYRAMID = "_pyramid"
# A viewer draws a raster as one texture, which graphics cards limit to this side or twice it.
_WIDEST_PLAIN, _WIDEST_TOP, _PYRAMID_FACTOR = 8192, 2048, 4


def as_image(data: np.ndarray | da.Array, channels: Sequence[str], grid: Grid, frame: Frame) -> DataArray:
    """An image element from an array with channels first."""
    model = Image2DModel if grid.ndim == 2 else Image3DModel
    return model.parse(
        Patches(data).lazy() if isinstance(data, np.ndarray) else data,
        dims=("c", *"zyx"[-grid.ndim :]),
        c_coords=list(channels),
        transformations=frame.transformations(grid.ndim, grid.matrix),
    )


def as_labels(raster: Raster, frame: Frame) -> DataArray:
    """A labels element."""
    grid = raster.grid
    model = Labels2DModel if grid.ndim == 2 else Labels3DModel
    # A stored image's Affine gains an axis, and `aggregate` then fails to compare it with another Affine.
    transformations = {
        system: one if isinstance(one, Identity) else Chain([one])
        for system, one in frame.transformations(grid.ndim, grid.matrix).items()
    }
    # spatialdata's tables, and so `aggregate`, refuse ids of one byte.
    data = Patches(raster.data).lazy(np.promote_types(raster.data.dtype, np.uint16))
    return model.parse(data, dims=tuple("zyx"[-grid.ndim :]), transformations=transformations)


def needs_pyramid(grid: Grid) -> bool:
    """Whether viewers cannot show a raster on this grid as it is."""
    return grid.ndim == 2 and max(grid.shape) > _WIDEST_PLAIN


def as_pyramid(element: DataArray, pixels: np.ndarray) -> DataTree:
    """A 2D image or labels, which hold these `pixels`, at several scales."""
    sides = element.shape[-2:]
    n_levels = int(np.ceil(np.emath.logn(_PYRAMID_FACTOR, max(sides) / _WIDEST_TOP)))
    steps = [_PYRAMID_FACTOR**level for level in range(1, n_levels + 1)]
    # Levels are every few pixels: resampling would mix labels, and would work through the empty area.
    levels = [pixels[..., step // 2 :: step, step // 2 :: step] for step in steps if step <= min(sides)]
    model = Image2DModel if "c" in element.dims else Labels2DModel
    tree = model.parse(element.copy(), scale_factors=[_PYRAMID_FACTOR] * len(levels), chunks=element.data.chunksize)
    for node, level in zip(tree.values(), [None, *levels], strict=True):
        (array,) = node.data_vars.values()
        array.data = (
            element.data if level is None else Patches(level[tuple(map(slice, array.shape))]).lazy(element.dtype)
        )
    return tree


def finest(element: DataArray | DataTree) -> DataArray:
    """The full-resolution level of an image or labels."""
    return next(iter(element["scale0"].data_vars.values())) if isinstance(element, DataTree) else element


def computed(array: Any) -> np.ndarray:
    """A lazy array in memory, chunk by chunk and in this process, where our own rasters already are."""
    target = _WhereFilled(blank(array.shape, array.dtype))
    da.store(da.asarray(array), target, lock=False, scheduler="threads")
    return target.array


class _WhereFilled:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex  # or dask would hash the pixels

    def __setitem__(self, index: Any, chunk: np.ndarray) -> None:
        write_filled(self.array, index, chunk)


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
