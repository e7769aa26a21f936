"""The likelihood map of a slide. Its blocks lie at the same places whatever the tile size, and so do its results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spotfield._core.field.background import Thresholds
from spotfield._core.field.kde import kernel_size
from spotfield._core.geometry.grid import Grid, Window
from spotfield._core.model.evidence import weighted_log_ratios
from spotfield._core.model.units import SPACING
from spotfield._core.molecules.shards import Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.arrays import positions_in
from spotfield._core.runtime.memory import blank
from spotfield._core.runtime.simd import lanes_of, padded
from spotfield._core.runtime.tasks import share
from spotfield._core.type_map.block_likelihood import TISSUE_WIDTH, BlockMapper, Recipe
from spotfield._core.type_map.calibration import Calibration, state_signs
from spotfield._settings import settings

_BLOCK_VALUES = 2**19  # cells times channels
# The most that the molecules of a cell's area count for. It is above a cell's, as a pixel hears only those near it.
_INDEPENDENT_MOLECULES = 80.0


class Signatures(NamedTuple):
    """What a likelihood map is made from."""

    genes: Sequence[str]
    ratios: np.ndarray  #: states by genes, as in `TissueModel`
    types: np.ndarray  #: by state
    fits: np.ndarray | float = 1.0  #: by state: how well the reference's type fits it
    drift: float = 0.0
    dispersion: float = 1.0


def block_side(grid: Grid, recipe: Recipe) -> int:
    """Pixels along a block that is small enough for the cache, unless its halo would then be most of it."""
    cells = np.sqrt(_BLOCK_VALUES / padded(len(recipe.types)) / grid.planes)
    return recipe.factor * 2 ** int(np.log2(max(cells, 5 * recipe.halo)))


def _on_cells(window: Window, factor: int) -> Window:
    return Window(*(-(-edge // factor) * factor for edge in window))


def prepare(
    tiles: Tiles, grid: Grid, bandwidth: float, signatures: Signatures, *, sharpen: bool
) -> tuple[Recipe, np.ndarray]:
    """The recipe, and the evidence of the tiles' genes."""
    sigma, positions = bandwidth / grid.pixel_size, positions_in(signatures.genes, tiles.genes)
    thresholds = Thresholds.of(tiles, grid, kernel_size(TISSUE_WIDTH * sigma, grid.ndim))
    totals = np.bincount(positions + 1, tiles.gene_totals, len(signatures.genes) + 1)[1:]
    signs = state_signs(
        signatures.ratios * totals, signatures.types, tiles.crowding(), signatures.drift, signatures.dispersion
    )
    calibration = Calibration.of(signs, signatures.fits, sharpen=sharpen)
    trust = min(_INDEPENDENT_MOLECULES / (tiles.crowding() * (SPACING * bandwidth) ** 2), 1)
    # A gene that the signatures lack is no evidence for any state.
    evidence = weighted_log_ratios(signatures.ratios, totals, signatures.dispersion)
    table = lanes_of(evidence[positions] * (trust * (positions >= 0))[:, None])
    return Recipe(sigma, signatures.types, sharpen, calibration, thresholds), table


def _label_window(
    near: Neighborhood, table: np.ndarray, recipe: Recipe, window: Window, grid: Grid, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    whole, mapper = _on_cells(window, recipe.factor), BlockMapper(grid, recipe, table)
    labels, scores = (np.empty((grid.planes, *whole.shape), one) for one in (dtype, np.float32))
    for block in whole.split(block_side(grid, recipe)):
        labels[block.within(whole).slices], scores[block.within(whole).slices] = mapper.label(near, block)
    return labels[window.within(whole).slices], scores[window.within(whole).slices]


def likelihood_map(
    tiles: Tiles, grid: Grid, bandwidth: float, signatures: Signatures, *, sharpen: bool, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    """States from 1, with 0 for background, and the probability of each one's type. The types move no border."""
    recipe, table = prepare(tiles, grid, bandwidth, signatures, sharpen=sharpen)
    labels, scores = blank(grid.shape, dtype), blank(grid.shape, np.float32)
    side = block_side(grid, recipe)
    windows = list(grid.whole.split(max(round(settings.tile_size / side), 1) * side))
    options: dict = {"description": "Cell-type map", "windows": windows, "dtype": dtype}
    inputs = share(table), share(recipe)
    tiles.fill([labels, scores], _label_window, grid, *inputs, halo=recipe.margin * recipe.factor, **options)
    return labels, scores
