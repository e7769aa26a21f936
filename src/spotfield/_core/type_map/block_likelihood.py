"""The likelihood map of one block of pixels.

A type's log-likelihood at a pixel is the kernel-weighted sum of its log gene frequencies over the molecules nearby.
That is a blur of one channel a type, so the cost does not depend on the number of genes. Sharpening then lets each
pixel that holds molecules choose again, from its own genes and its neighbours' choices.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from spotfield._core.field.background import Thresholds
from spotfield._core.field.canvas import Canvas, gaussian_weights
from spotfield._core.field.kde import kernel_size
from spotfield._core.field.type_channels import (
    add_to_pixels,
    channel_offsets,
    deposit,
    exponentiate,
    highest,
    share_out,
)
from spotfield._core.geometry.grid import Grid, Window
from spotfield._core.molecules.shards import Molecules, Neighborhood
from spotfield._core.type_map.calibration import Calibration, one_pass_signs, sharpened_signs
from spotfield._core.type_map.sharpening import BlockLayout, Kin, Occupied, believe, decide, find_occupied
from spotfield._core.type_map.surroundings import apply_prior, state_shares


class _Round(NamedTuple):
    width: float  # of the blur of the last beliefs, in bandwidths
    cubed: bool
    damping: float


# These were fitted on simulated tissues of several makes, panels and packings. Widths are in bandwidths.
_ROUNDS = (_Round(1.42, False, 1.55), _Round(0.85, True, 2.3), _Round(0.8, True, 2.15))
_FIRST_POWER, _OWN_POWER, _FLOOR = 0.6, 1.3, 1.3e-3
_FIRST_WIDTH, _LAST_WIDTH, _LAST_WEIGHT = 0.92, 0.28, 12.0
_CROWDING_WIDTH, TISSUE_WIDTH = 0.8, 1.25
# A molecule counts for its crowding to the power of minus a damping, or deep cells would swallow faint neighbours.
_ONE_PASS_DAMPING, _FIRST_DAMPING, _LEAST_CROWDING = 0.6, 0.42, 0.17
# The prior from the surroundings: their width, the power of a state's share in them, and the share that any state has.
_SURROUNDINGS, _PRIOR_POWER, _LEAST_SHARE = 8.0, 2.0, 0.08

_CONVINCING = 5.0  # nats of evidence for a type, which make even a faint place tissue
_REACH = 2.6


@dataclass(frozen=True)
class Recipe:
    bandwidth: float  # in pixels
    types: np.ndarray  # by state
    sharpen: bool
    calibration: Calibration
    thresholds: Thresholds

    @property
    def factor(self) -> int:
        """Pixels along the side of a cell."""
        return max(int(0.85 * self.bandwidth + 0.3), 1)

    @property
    def halo(self) -> int:
        """How far, in cells, molecules are read beyond a block. What lies further changes next to nothing."""
        return int(np.ceil((4.5 if self.sharpen else 3.2) * self.bandwidth / self.factor))

    @property
    def margin(self) -> int:
        """Cells around a block: the halo, and empty ones for the blurs to read."""
        return self.halo + len(_kernel(_ROUNDS[0].width * self.bandwidth, self.factor).flat) // 2 + 1


class _Kernel(NamedTuple):
    flat: np.ndarray  # in cells
    deep: np.ndarray  # in planes


@cache
def _kernel(sigma: float, factor: int) -> _Kernel:
    # Binning into cells and reading between them blur a little already.
    blurred = factor**2 / 12 + (factor**2 / 6 if factor > 1 else 0)
    flat = gaussian_weights(float(np.sqrt(max(sigma**2 - blurred, 0))) / factor, _REACH)
    return _Kernel(flat, gaussian_weights(sigma, _REACH))


class BlockMapper:
    """Labels one block after another, in the same buffers. Blocks start and end on the edges of cells."""

    def __init__(self, grid: Grid, recipe: Recipe, table: np.ndarray) -> None:
        self.grid, self.recipe, self.table = grid, recipe, table
        self.offsets = channel_offsets(len(recipe.types))
        self.kin = Kin.of(recipe.types)
        self.pixels, self.cells = Canvas(grid), Canvas(grid, recipe.factor)

    def _blur(self, source: np.ndarray, target: np.ndarray, width: float) -> np.ndarray:
        kernel = _kernel(width * self.recipe.bandwidth, self.recipe.factor)
        self.cells.blur(source, target, kernel.flat, self.recipe.margin - self.recipe.halo - 1, kernel.deep)
        return target.reshape(-1, target.shape[-1])

    def _density(self, in_cell: np.ndarray, name: str, width: float) -> np.ndarray:
        """Molecules a pixel."""
        density = self._blur(in_cell, self.cells.layer(name), width).reshape(self.grid.planes, -1)
        inside = np.ones(1, np.float32)
        if self.grid.ndim == 3:
            # Near the section's faces part of the kernel lies outside it.
            deep = _kernel(width * self.recipe.bandwidth, self.recipe.factor).deep
            inside = np.convolve(np.ones(len(density), np.float32), deep)[len(deep) // 2 :][: len(density)]
        return (density / (inside[:, None] * self.recipe.factor**2)).ravel()

    def label(self, near: Neighborhood, block: Window) -> tuple[np.ndarray, np.ndarray]:
        """States from 1, as (z, y, x), and the probability that the type of each is right."""
        labels, signs = self.label_with_signs(near, block)
        return labels, self.recipe.calibration.probability(labels, signs)

    def label_with_signs(self, near: Neighborhood, block: Window) -> tuple[np.ndarray, np.ndarray]:
        """States from 1, and the signs by which `Calibration` judges them."""
        recipe, cells, n_lanes = self.recipe, self.cells, len(self.offsets)
        molecules = near.gather(self.grid.box(block.grown(recipe.halo * recipe.factor)))
        labels = np.zeros((self.grid.planes, *block.shape), np.uint16)
        found = np.zeros((3 if recipe.sharpen else 2, *labels.shape), np.float32)
        if not len(molecules):
            return labels, found[1:]
        self.pixels.move(block.grown(recipe.margin * recipe.factor))
        cells.move(Window(*(edge // recipe.factor for edge in self.pixels.window)))
        layout, places = BlockLayout.of(cells.shape, recipe.factor), cells.pixels(molecules.coords)
        in_cell = cells.layer("molecules", clear=True)
        add_to_pixels(in_cell.ravel(), places, molecules.counts)
        crowding = self._density(in_cell, "crowding", _CROWDING_WIDTH)
        density = self._density(in_cell, "tissue", TISSUE_WIDTH)
        usual, least_tissue, surely_tissue = recipe.thresholds.in_box(self.grid.box(block))

        log_crowding = _log_relative(crowding, usual)
        damping = np.exp(log_crowding * -(_FIRST_DAMPING if recipe.sharpen else _ONE_PASS_DAMPING))
        evidence = cells.layer("wide", n_lanes, clear=True)
        weights = molecules.counts * damping.take(places, mode="clip")
        deposit(evidence.reshape(-1, n_lanes), places, molecules.genes, weights, self.table)
        width = _FIRST_WIDTH if recipe.sharpen else 1
        wide = self._blur(evidence, evidence, width)
        to_nats = kernel_size(width * recipe.bandwidth, self.grid.ndim) / recipe.factor**2
        tops = highest(wide, self.offsets)
        tissue = np.maximum(density / surely_tissue, tops * (to_nats / _CONVINCING) / damping)
        tissue = np.minimum(tissue, np.minimum(density, 2 * crowding) / least_tissue)

        place = (tissue, layout, recipe.margin * recipe.factor, self.offsets, self.kin)
        if not recipe.sharpen:
            decide(wide, *place, wide, places[:0], tops[:0], wide, labels, found)
            return labels, one_pass_signs(found, to_nats)
        sums = exponentiate(wide, tops, self.offsets, _FIRST_POWER * to_nats)
        first, pooled = in_cell.ravel() * np.exp(log_crowding * -_ROUNDS[0].damping), cells.layer("pooled", n_lanes)
        share_out(wide, sums, first, pooled)
        shares = state_shares(pooled, _SURROUNDINGS * recipe.bandwidth / recipe.factor)
        apply_prior(wide, (shares + np.float32(_LEAST_SHARE)) ** np.float32(_PRIOR_POWER), first, pooled)
        around, beliefs, occupied = self._sharpened(molecules, crowding, usual, layout)
        decide(around, *place, beliefs, occupied.numbers, self._stencil(), wide, labels, found)
        return labels, sharpened_signs(found, usual)

    def _stencil(self) -> np.ndarray:
        """The weights of a pixel's own, side and corner beliefs, against the blurred beliefs of a cell."""
        sigma = _LAST_WIDTH * self.recipe.bandwidth
        height = _LAST_WEIGHT * self.recipe.factor**2 / (2 * np.pi * max(sigma, 0.4) ** 2) / max(sigma, 1) ** 2
        return (height * np.exp(-np.arange(3) / (2 * sigma**2))).astype(np.float32)

    def _sharpened(
        self, molecules: Molecules, crowding: np.ndarray, usual: float, layout: BlockLayout
    ) -> tuple[np.ndarray, np.ndarray, Occupied]:
        """The beliefs around the occupied pixels and their own, from the cells' first ones in the layer "pooled"."""
        recipe, n_lanes = self.recipe, len(self.offsets)
        places, in_pixel = self.pixels.pixels(molecules.coords), self.pixels.layer("molecules", clear=True).ravel()
        add_to_pixels(in_pixel, places, molecules.counts)
        occupied = find_occupied(in_pixel, crowding, layout)
        own = self.pixels.rows("own", len(occupied.molecules), n_lanes)
        beliefs = self.pixels.rows("beliefs", len(own), n_lanes, clear=False)  # row 0 is never written
        deposit(own, occupied.numbers.take(places, mode="clip"), molecules.genes, molecules.counts, self.table)
        exponentiate(own, highest(own, self.offsets), self.offsets, _OWN_POWER)

        pooled = self.cells.layer("pooled", n_lanes)
        log_crowding = _log_relative(occupied.crowding, usual)
        floor = _FLOOR * usual * recipe.factor**2
        for step in _ROUNDS:
            around = self._blur(pooled, self.cells.layer("around", n_lanes), step.width)
            pooled = self.cells.layer("pooled", n_lanes, clear=step is not _ROUNDS[-1])
            sigma = step.width * recipe.bandwidth
            own_share = recipe.factor**2 * (2 * np.pi * sigma**2) ** (-self.grid.ndim / 2) * (step is not _ROUNDS[0])
            weights = occupied.molecules * np.exp(log_crowding * -step.damping)
            believe(beliefs, own, weights, occupied, around, layout.width, own_share, floor, step.cubed, pooled)
        return around, beliefs, occupied


def _log_relative(crowding: np.ndarray, usual: float) -> np.ndarray:
    return np.log(np.abs(crowding) * np.float32(1 / usual) + np.float32(_LEAST_CROWDING))
