"""The likelihood map of a slide. Its blocks lie at the same places whatever the tile size, and so do its results."""

import numpy as np
from dask.delayed import Delayed

from spotfield._core.field.background import tissue_thresholds
from spotfield._core.field.kde import kernel_size
from spotfield._core.geometry.grid import Grid, Raster, Window
from spotfield._core.molecules.shards import Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.arrays import frequencies, positions_in
from spotfield._core.runtime.simd import lanes_of, padded
from spotfield._core.runtime.tasks import run, share, task
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.signatures.learning import CELL_AREA, Signatures
from spotfield._core.type_map.block_likelihood import TISSUE_WIDTH, BlockMapper, Recipe
from spotfield._settings import settings

_BLOCK_VALUES = 2**19  # cells times channels
_BLOCKS_A_TASK = 4
# A rare type would otherwise collect the doubtful edges of other cells, and then fit those ever better.
_SURE = 0.8


def _block_side(grid: Grid, recipe: Recipe) -> int:
    """Pixels along a block that is small enough for the cache, unless its halo would then be most of it."""
    cells = np.sqrt(_BLOCK_VALUES / padded(recipe.n_channels) / grid.planes)
    return recipe.factor * 2 ** int(np.log2(max(cells, 5 * recipe.halo)))


def _on_cells(window: Window, factor: int) -> Window:
    return Window(*(-(-edge // factor) * factor for edge in window))


def _separation(signatures: Signatures, totals: np.ndarray, crowding: float) -> float:
    roots = np.sqrt(frequencies(signatures.ratios * (totals * signatures.weights).astype(np.float32)))
    with serial_blas():
        nats = 4 * (1 - roots @ roots.T) * crowding * CELL_AREA
    np.fill_diagonal(nats, np.inf)
    return float(np.log(np.clip(np.median(nats.min(axis=1)), np.e, np.exp(2.5))))


def _prepare(
    tiles: Tiles, grid: Grid, bandwidth: float, signatures: Signatures, genes: list[str], n_types: int, sharpen: bool
) -> tuple[Recipe, Delayed, np.ndarray]:
    """The recipe, the evidence of the tiles' genes, and where those stand among the signatures' `genes`."""
    sigma, pixel = bandwidth / grid.pixel_size, grid.pixel_size**grid.ndim
    least, surely = tissue_thresholds(tiles, kernel_size(TISSUE_WIDTH * sigma, grid.ndim) * pixel)
    crowding = tiles.crowding() * grid.pixel_size**2 / grid.planes
    positions = positions_in(genes, tiles.genes)
    separation = _separation(
        signatures, np.bincount(positions + 1, tiles.gene_totals, len(genes) + 1)[1:], tiles.crowding()
    )
    densities = crowding, float(least * pixel), float(surely * pixel)
    recipe = Recipe(sigma, n_types, len(signatures.ratios), sharpen, separation, *densities)
    # A gene that the signatures lack is no evidence for any type.
    return recipe, share(lanes_of(signatures.table()[positions] * (positions >= 0)[:, None])), positions


def _label_window(
    near: Neighborhood, table: np.ndarray, window: Window, grid: Grid, recipe: Recipe, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    whole, mapper = _on_cells(window, recipe.factor), BlockMapper(grid, recipe, table)
    labels, scores = (np.empty((grid.planes, *whole.shape), one) for one in (dtype, np.float32))
    for block in whole.split(_block_side(grid, recipe)):
        labels[block.within(whole).slices], scores[block.within(whole).slices], _ = mapper.label(near, block)
    return labels[window.within(whole).slices], scores[window.within(whole).slices]


def likelihood_map(
    tiles: Tiles,
    grid: Grid,
    bandwidth: float,
    signatures: Signatures,
    genes: list[str],
    n_types: int,
    *,
    sharpen: bool,
    dtype: type,
) -> tuple[np.ndarray, np.ndarray]:
    """Labels from 1, with 0 for background and for signatures past `n_types`, and each label's probability."""
    recipe, table, _ = _prepare(tiles, grid, bandwidth, signatures, genes, n_types, sharpen)
    labels, scores = np.zeros(grid.shape, dtype), np.zeros(grid.shape, np.float32)
    side = _block_side(grid, recipe)
    windows = list(grid.whole.split(max(round(settings.tile_size / side), 1) * side))
    options: dict = {"description": "Cell-type map", "windows": windows, "recipe": recipe, "dtype": dtype}
    tiles.fill([labels, scores], _label_window, grid, table, halo=recipe.margin * recipe.factor, **options)
    return labels, scores


def _genes_by_label(
    table: np.ndarray, *nears: Neighborhood, blocks: list[Window], grid: Grid, recipe: Recipe
) -> np.ndarray:
    counts, mapper = np.zeros((recipe.n_types + 1) * len(table)), BlockMapper(grid, recipe, table)
    for near, block in zip(nears, blocks, strict=True):
        labels, scores, molecules = mapper.label(near, block)
        labels[scores < _SURE] = 0
        shape = labels.shape[-grid.ndim :]
        here = Grid((*grid.box(block)[:2], *grid.origin[2:]), grid.pixel_size, shape)
        won = Raster(here, labels.reshape(shape)).at(molecules.coords).astype(np.intp)
        np.add.at(counts, won * len(table) + molecules.genes, molecules.counts.astype(float))
    return counts.reshape(-1, len(table))[1:]


def count_genes(
    tiles: Tiles, grid: Grid, bandwidth: float, signatures: Signatures, genes: list[str], corners: np.ndarray, side: int
) -> np.ndarray:
    """Molecules by type and gene under the sharpened map, in squares of `side` µm with these (y, x) corners."""
    recipe, table, positions = _prepare(tiles, grid, bandwidth, signatures, genes, len(signatures.ratios), True)
    pixels = round(side / grid.pixel_size)
    firsts = np.floor((corners - np.array(grid.origin[1::-1])) / grid.pixel_size).astype(int).tolist()
    squares = [_on_cells(Window(top, top + pixels, left, left + pixels), recipe.factor) for top, left in firsts]
    blocks = [block for square in squares for block in square.split(_block_side(grid, recipe))]
    reach = recipe.margin * recipe.factor
    found = {block: near for block in blocks if (near := tiles.around(grid.box(block.grown(reach)))) is not None}
    groups = [list(found)[start : start + _BLOCKS_A_TASK] for start in range(0, len(found), _BLOCKS_A_TASK)]
    options = {"grid": grid, "recipe": recipe}
    tasks = [task(_genes_by_label, table, *map(found.get, group), blocks=group, **options) for group in groups]
    counts = np.zeros((recipe.n_types, len(genes)), np.float32)
    counts[:, positions[positions >= 0]] = np.asarray(sum(run(tasks, "Signatures")))[:, positions >= 0]
    return counts
