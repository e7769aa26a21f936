"""The likelihood map.

A type's log-likelihood at a pixel is the kernel-weighted sum of its log gene frequencies over the molecules nearby.
That is a blur of one channel a type, so the cost does not depend on the number of genes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed

from spotfield._core.background import tissue_thresholds
from spotfield._core.canvas import Canvas, gaussian_weights
from spotfield._core.channels import believe, channel_offsets, deposit, tally, winners
from spotfield._core.grid import Grid, Window
from spotfield._core.profiles import Signatures
from spotfield._core.shards import Molecules, Neighborhood
from spotfield._core.simd import lanes_of, padded
from spotfield._core.tasks import run, share, task
from spotfield._core.tiles import Tiles, positions_in


class _Round(NamedTuple):
    """One update of the beliefs."""

    width: float  # of the blur of the last beliefs, in bandwidths
    evidence_power: float
    around_power: float
    damping: float


# Fitted on simulated tissues of several makes, panels and packings.
_ROUNDS = (_Round(1.5, 1.4, 2.1, 1.7), _Round(1.05, 1.2, 2.6, 1.7), _Round(0.75, 1.05, 3.0, 2.2))
_FIRST_POWER, _LAST_WIDTH = 0.6, 0.34
_CROWDING_WIDTH, _TISSUE_WIDTH = 0.8, 1.4
# A molecule counts for its crowding to the power of minus this, or deep cells would swallow their faint neighbours.
_EVIDENCE_DAMPING = 0.6
_CONVINCING = 5.0  # nats of evidence for a type, which make even a faint place tissue
# From the log-odds of the wide and the sharp kernel to those of being right: logistic fits on the same tissues.
_ONE_PASS_SLOPE, _SHARP_SLOPES = 1.3, (0.18, 0.41)
_REACH = 2.6
_BLOCK_VALUES = 2**21


@dataclass(frozen=True)
class _Recipe:
    bandwidth: float  # in pixels
    n_types: int
    n_channels: int  # channels past `n_types` are types that the reference lacks
    sharpen: bool
    crowding: float  # these three are molecules a pixel
    least_tissue: float
    surely_tissue: float

    def weights(self, width: float) -> np.ndarray:
        # Putting molecules at their pixels' centres has blurred them already.
        return gaussian_weights(float(np.sqrt(max((width * self.bandwidth) ** 2 - 1 / 12, 0))), _REACH)

    def radius(self, width: float) -> int:
        return len(self.weights(width)) // 2

    @property
    def halo(self) -> int:
        later = [one.width for one in _ROUNDS] + [_LAST_WIDTH] if self.sharpen else []
        return max(sum(map(self.radius, [_CROWDING_WIDTH, 1, *later])), self.radius(_TISSUE_WIDTH))


def _kernel_size(weights: np.ndarray, ndim: int) -> float:
    return float((weights**2).sum()) ** -ndim


def _density(canvas: Canvas, name: str, weights: np.ndarray) -> np.ndarray:
    density = canvas.blur(canvas.layer("molecules"), canvas.layer(name), weights, len(weights) // 2)
    if canvas.grid.ndim == 3:
        # Near the section's faces part of the kernel lies outside it.
        inside = np.convolve(np.ones(len(density), np.float32), weights)[len(weights) // 2 :][: len(density)]
        density /= inside[:, None, None, None]
    return density.ravel()


def _inner_pixels(canvas: Canvas, chosen: np.ndarray, margin: int) -> np.ndarray:
    """The flat positions of the chosen pixels that lie at least `margin` from the edges."""
    chosen = chosen.reshape(canvas.shape)
    chosen[:, :margin] = chosen[:, chosen.shape[1] - margin :] = False
    chosen[:, :, :margin] = chosen[:, :, chosen.shape[2] - margin :] = False
    return np.flatnonzero(chosen)


def _certainty(odds_against: np.ndarray) -> np.ndarray:
    return -np.log(np.abs(odds_against) + np.float32(1e-6))


def _label_block(canvas: Canvas, molecules: Molecules, table: np.ndarray, recipe: _Recipe) -> tuple[np.ndarray, ...]:
    """The canvas's labelled pixels, with their labels from 1 and their scores."""
    offsets, ndim = channel_offsets(recipe.n_channels), canvas.grid.ndim
    pixels = canvas.pixels(molecules.coords)
    in_pixel = canvas.layer("molecules", clear=True).ravel()
    tally(in_pixel, pixels, molecules.counts)
    crowding = _density(canvas, "crowding", recipe.weights(_CROWDING_WIDTH))
    tissue = _density(canvas, "tissue", recipe.weights(_TISSUE_WIDTH))
    log_crowding = np.log(np.abs(crowding) * np.float32(1 / recipe.crowding) + np.float32(0.13))

    wide, margin = canvas.layer("wide", len(offsets), clear=True), recipe.radius(_CROWDING_WIDTH) + recipe.radius(1)
    damping = np.exp(log_crowding * np.float32(-_EVIDENCE_DAMPING))
    deposit(wide, pixels, molecules.genes, molecules.counts * damping.take(pixels, mode="clip"), table)
    canvas.blur(wide, wide, recipe.weights(1), margin)
    kernel_size = _kernel_size(recipe.weights(1), ndim)

    chosen = _inner_pixels(canvas, (tissue > recipe.least_tissue) & (crowding > 0.5 * recipe.least_tissue), recipe.halo)
    labels, evidence, odds = winners(wide, chosen, offsets, _FIRST_POWER * kernel_size)
    evidence *= np.float32(kernel_size) / damping.take(chosen, mode="clip")
    kept = (tissue.take(chosen, mode="clip") > recipe.surely_tissue) | (evidence > _CONVINCING)
    certainty = _certainty(odds)
    if recipe.sharpen:
        own = canvas.layer("own", len(offsets), clear=True)
        deposit(own, pixels, molecules.genes, molecules.counts, table)
        beliefs = _sharpened(canvas, wide, own, log_crowding, margin, recipe)
        sharp, top, odds = winners(beliefs, chosen, offsets, 0.0)
        # Between molecules the narrow kernel sees nothing, and the wide one's label stands.
        sharp = np.where(top > 1e-3 * recipe.crowding, sharp, labels)
        certainty = np.where(sharp == labels, certainty, np.float32(-1))
        labels, log_odds = sharp, _SHARP_SLOPES[0] * certainty + _SHARP_SLOPES[1] * _certainty(odds)
    else:
        log_odds = _ONE_PASS_SLOPE * np.arcsinh(certainty)
    kept &= labels < recipe.n_types
    return chosen, np.where(kept, labels + 1, 0), kept / (1 + np.exp(-log_odds))


def _sharpened(
    canvas: Canvas, wide: np.ndarray, own: np.ndarray, log_crowding: np.ndarray, margin: int, recipe: _Recipe
) -> np.ndarray:
    """Let each pixel that holds molecules choose again, from its own genes and its neighbours' choices."""
    offsets, in_pixel = channel_offsets(recipe.n_channels), canvas.layer("molecules").ravel()
    beliefs, around = canvas.layer("beliefs", len(offsets), clear=True), wide

    def update(evidence: np.ndarray, margin: int, damping: float, *powers: float) -> None:
        pixels = _inner_pixels(canvas, in_pixel > 0, margin)
        weights = in_pixel.take(pixels) * np.exp(log_crowding.take(pixels) * np.float32(-damping))
        believe(beliefs, evidence, around, pixels, weights, offsets, *powers)

    update(wide, margin, _ROUNDS[0].damping, _FIRST_POWER * _kernel_size(recipe.weights(1), canvas.grid.ndim), 0.0, 0.0)
    for step in _ROUNDS:
        kernel, margin = recipe.weights(step.width), margin + recipe.radius(step.width)
        canvas.blur(beliefs, around, kernel, margin)
        update(
            own, margin, step.damping, step.evidence_power, step.around_power, float(kernel.max()) ** canvas.grid.ndim
        )
    return canvas.blur(beliefs, around, recipe.weights(_LAST_WIDTH), margin + recipe.radius(_LAST_WIDTH))


def _block_side(grid: Grid, recipe: _Recipe) -> int:
    """Blocks small enough for the cache, unless their halo would then be most of them."""
    side = np.sqrt(_BLOCK_VALUES / padded(recipe.n_channels) / grid.planes)
    return 2 ** int(np.log2(max(side, 4 * recipe.halo, 32)))


def _spread(canvas: Canvas, pixels: np.ndarray, values: np.ndarray, dtype: type) -> np.ndarray:
    image = np.zeros(canvas.shape, dtype)
    image.ravel()[pixels] = values
    return image


def _label_window(
    near: Neighborhood, table: np.ndarray, window: Window, grid: Grid, recipe: _Recipe, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    labels = np.zeros((grid.planes, *window.shape), dtype)
    scores = np.zeros(labels.shape, np.float32)
    canvas = Canvas(grid)
    for block in window.split(_block_side(grid, recipe)):
        canvas.move(block.grown(recipe.halo))
        molecules = near.gather(grid.box(canvas.window))
        if not len(molecules):
            continue
        pixels, *found = _label_block(canvas, molecules, table, recipe)
        for result, values in zip((labels, scores), found, strict=True):
            whole = _spread(canvas, pixels, values, result.dtype)
            result[block.within(window).index] = whole[block.within(canvas.window).index]
    return labels, scores


def _prepare(
    tiles: Tiles, grid: Grid, bandwidth: float, signatures: Signatures, genes: list[str], n_types: int, sharpen: bool
) -> tuple[_Recipe, Delayed, np.ndarray]:
    """The recipe, the evidence of the tiles' genes, and where those stand among the signatures' `genes`."""
    sigma, pixel = bandwidth / grid.pixel_size, grid.pixel_size**grid.ndim
    tissue_kernel = _kernel_size(gaussian_weights(_TISSUE_WIDTH * sigma, _REACH), grid.ndim) * pixel
    least, surely = tissue_thresholds(tiles, tissue_kernel)
    crowding = tiles.crowding() * grid.pixel_size**2 / grid.planes
    recipe = _Recipe(sigma, n_types, len(signatures.ratios), sharpen, crowding, least * pixel, surely * pixel)
    positions = positions_in(genes, tiles.genes)
    # A gene that the signatures lack is no evidence for any type.
    return recipe, share(lanes_of(signatures.table()[positions] * (positions >= 0)[:, None])), positions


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
    options = {"halo": recipe.halo, "description": "Cell-type map", "recipe": recipe, "dtype": dtype}
    for window, found in tiles.map_windows(_label_window, grid, table, **options):
        labels[window.index], scores[window.index] = found
    return labels, scores


def _genes_by_label(nears: list, table: np.ndarray, windows: list[Window], grid: Grid, recipe: _Recipe) -> np.ndarray:
    counts = np.zeros((recipe.n_types + 1) * len(table))
    canvas = Canvas(grid)
    for near, window in zip(nears, windows, strict=True):
        canvas.move(window.grown(recipe.halo))
        molecules = near.gather(grid.box(canvas.window))
        pixels, labels, _ = _label_block(canvas, molecules, table, recipe)
        won = _spread(canvas, pixels, labels, np.int32).ravel()[canvas.pixels(molecules.coords)]
        np.add.at(counts, won * len(table) + molecules.genes, molecules.counts.astype(float))
    return counts.reshape(-1, len(table))[1:]


def count_genes(
    tiles: Tiles, grid: Grid, bandwidth: float, signatures: Signatures, genes: list[str], corners: np.ndarray, side: int
) -> np.ndarray:
    """Molecules by type and gene under the sharpened map, in squares of `side` µm with these (y, x) corners."""
    recipe, table, positions = _prepare(tiles, grid, bandwidth, signatures, genes, len(signatures.ratios), True)
    pixels = round(side / grid.pixel_size)
    firsts = np.floor((corners - np.array(grid.origin[1::-1])) / grid.pixel_size).astype(int).tolist()
    squares = [Window(top, top + pixels, left, left + pixels) for top, left in firsts]
    blocks = [block for square in squares for block in square.split(_block_side(grid, recipe))]
    found = {block: near for block in blocks if (near := tiles.around(grid.box(block.grown(recipe.halo)))) is not None}
    groups = [list(found)[start : start + 8] for start in range(0, len(found), 8)]
    tasks = [
        task(_genes_by_label, [found[block] for block in group], table, windows=group, grid=grid, recipe=recipe)
        for group in groups
    ]
    counts = np.zeros((recipe.n_types, len(genes)), np.float32)
    counts[:, positions[positions >= 0]] = np.asarray(sum(run(tasks, "Signatures")))[:, positions >= 0]
    return counts
