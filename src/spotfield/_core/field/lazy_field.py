"""The vector field as a dask array, each chunk of which reads only the molecules near it."""

import uuid
from functools import partial

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from spotfield._core.field.kde import genes_window, halo_of
from spotfield._core.geometry.grid import Grid
from spotfield._core.molecules.tiles import Tiles

_CHUNK_VALUES = 2**23  # 32 MB


def field_bytes(n_genes: int, grid: Grid) -> int:
    """The size of the field if it were computed whole."""
    return 4 * n_genes * int(np.prod(grid.shape))


def lazy_field(tiles: Tiles, grid: Grid, bandwidth: float) -> da.Array:
    """A (gene, [z,] y, x) array in chunks of a block of genes by a tile."""
    side = 512 if grid.planes == 1 else 256 if grid.planes <= 32 else 64
    n_genes, block = len(tiles.genes), max(_CHUNK_VALUES // (grid.planes * side**2), 1)
    name, graph, neighborhoods = f"vector-field-{uuid.uuid4().hex}", {}, []
    for window in grid.whole.split(side):
        near = tiles.around(grid.box(window.grown(halo_of(bandwidth, grid))), lasting=True)
        neighborhoods += [] if near is None else [near]
        place = (0,) * (grid.ndim - 2) + (window.top // side, window.left // side)
        for index, first in enumerate(range(0, n_genes, block)):
            genes = range(first, min(first + block, n_genes))
            chunk = partial(genes_window, window=window, genes=genes, grid=grid, bandwidth=bandwidth)
            graph[name, index, *place] = (chunk, None if near is None else near.key)
    chunks = da.core.normalize_chunks((block, *grid.shape[:-2], side, side), (n_genes, *grid.shape))
    layers = HighLevelGraph.from_collections(name, graph, neighborhoods)
    return da.Array(layers, name, chunks, meta=np.empty((0,) * (grid.ndim + 1), np.float32))
