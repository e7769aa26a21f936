"""Cells that the segmentation lacks: seeds where molecules have no cell, scored like segments and then judged."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree
from scipy.special import expit

from spotfield._core.cells import reassign
from spotfield._core.cells.assignment import Assignment
from spotfield._core.cells.blocks import CellBlock, Segmentation, views
from spotfield._core.cells.network import fitted, log_odds
from spotfield._core.cells.slide_model import SlideModel
from spotfield._core.geometry.hulls import reach_of
from spotfield._core.geometry.stars import extents_of, outlines_of
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.tasks import run, share, task
from spotfield._core.vectors.groups import label_sums

#: The network that judges seeds, by its name in the file of weights.
JUDGE = "found cells"
_USUAL_RADIUS = 6.0  # µm, where no cell is known
_RADIUS_IN_UNITS = 1.4  # half of a disc lies within its radius over √2
# In radii of the usual cell: a pixel, the blur that makes a cell one peak, the least gap between seeds, and a seed.
_PIXEL, _BLUR, _SPACING, _SEED = 0.2, 0.45, 1.4, 0.45
_FEWEST_MOLECULES = 3.0  # under the blur, with no cell
_LEAST_DENSITY = 0.1  # of that around the average molecule; fainter seeds would only cost time


class Seeds(NamedTuple):
    """The cells that one block proposes."""

    centres: np.ndarray  #: µm
    radius: float  #: of the usual cell, in µm
    extents: np.ndarray  #: the star of each one's molecules
    features: np.ndarray


@kernel
def _keep_apart(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Which pixels have no earlier one that was kept within the spacing."""
    taken, kept, span = np.zeros(shape, np.bool_), np.zeros(len(rows), np.bool_), int(_SPACING / _PIXEL + 0.5)
    for index, (row, column) in enumerate(zip(rows, columns)):  # noqa: B905 (numba has no `strict`)
        if not taken[row, column]:
            kept[index] = True
            for r in range(max(row - span, 0), min(row + span + 1, shape[0])):
                for c in range(max(column - span, 0), min(column + span + 1, shape[1])):
                    taken[r, c] |= (r - row) ** 2 + (c - column) ** 2 < span**2
    return kept


def _peaks(places: np.ndarray, weights: np.ndarray, radius: float, crowding: float) -> np.ndarray:
    corner, side = places.min(axis=0), _PIXEL * radius
    pixels = ((places - corner) / side).astype(int).T
    shape = tuple(pixels.max(axis=1) + 1)
    raster = np.bincount(np.ravel_multi_index(pixels, shape), weights, np.prod(shape)).reshape(shape)
    density = ndimage.gaussian_filter(raster.astype(np.float32), _BLUR / _PIXEL, mode="constant") / side**2
    least = max(_LEAST_DENSITY * crowding, _FEWEST_MOLECULES / (2 * np.pi * (_BLUR * radius) ** 2))
    dense = np.argwhere(density > least)[np.argsort(-density[density > least], kind="stable")]
    return corner + side * (dense[_keep_apart(dense[:, 0], dense[:, 1], shape)] + 0.5)


def _scored(view: CellBlock, model: SlideModel) -> Assignment:
    assignment = reassign.start(view, model)
    assignment.score()
    return assignment


def _with_seeds(view: CellBlock, centres: np.ndarray, radius: float) -> CellBlock:
    """Seeds are discs, and come after all other cells. Their numbers lie past any given type."""
    seed = cKDTree(centres).query(view.molecules.coords[:, :2], distance_upper_bound=radius)[1]
    segment = np.where((view.segment < 0) & (seed < len(centres)), len(view.cell) + seed, view.segment)
    cell = np.append(view.cell, 2**30 + np.arange(len(centres)))
    found = np.append(view.found, np.zeros(len(centres), bool))
    return replace(
        view, segment=segment, cell=cell, found=found, hulls=np.vstack([view.hulls, reach_of(centres) + radius])
    )


def propose(view: CellBlock, model: SlideModel, *, radius: float | None, crowding: float) -> Seeds | None:
    """None if the block has no seed."""
    if not view.core.any():
        return None
    # By molecule: its chance of no cell, its gap from the known cells, and how much its gene keeps to them.
    before = np.tile(np.array([1, 1, 0], np.float32), (len(view.core), 1))
    if len(view.cell):
        known = _scored(view, model)
        scaled, radius = known.scaled, radius or _RADIUS_IN_UNITS * known.scaled.unit
        inwardness = known.guess.inwardness[known.guess.lineages[scaled.nearest], scaled.gene]
        before[scaled.rows] = np.column_stack([known.guess.free, np.tanh(scaled.least_gaps[:, 0]), inwardness])
    radius = radius or _USUAL_RADIUS
    centres = _peaks(view.molecules.coords[:, :2], before[:, 0] ** 2 * view.molecules.counts, radius, crowding)
    if not len(centres):
        return None
    assignment = _scored(_with_seeds(view, centres, _SEED * radius), model)
    scaled, pairs = assignment.scaled, assignment.pairs
    n_known = len(scaled.radii) - len(centres)
    ours = slice(pairs.starts[n_known], None)
    molecule, seed = pairs.molecule[ours], pairs.cells()[ours] - n_known
    weights, held = assignment.guess.chance[ours] * scaled.weight[molecule], scaled.holder[molecule] >= 0

    # A seed is described by the means of its pairs' features, in its disc and outside it.
    features = np.concatenate(list(assignment.features(np.ones(len(before), bool), n_known)))
    described = np.column_stack([features, before[scaled.rows[molecule]]])
    columns = [np.full(len(centres), len(centres) / len(scaled.radii))]
    for part in (weights * held, weights * ~held):
        total = np.bincount(seed, part, len(centres))
        sums = label_sums(part[:, None] * described, seed, len(centres))
        columns += [np.log1p(total), sums / (total[:, None] + 0.1)]
    owner = np.where(assignment.guess.chance[ours] > reassign.MIN_PROBABILITY, seed, -1)
    extents = extents_of(view.molecules.coords[scaled.rows[molecule]], owner, centres)
    return Seeds(centres, radius, extents, np.column_stack(columns).astype(np.float32))


def _find(
    view: CellBlock, model: SlideModel, *, radius: float | None, crowding: float, min_probability: float
) -> tuple | None:
    seeds = propose(view, model, radius=radius, crowding=crowding)
    if seeds is None:
        return None
    probability = expit(log_odds(seeds.features, fitted(JUDGE)))
    # Neighbouring blocks place one cell slightly differently, so both report those near their border.
    low, high = np.add(view.box[:2], -seeds.radius / 3), np.add(view.box[2:], seeds.radius / 3)
    kept = ((seeds.centres >= low) & (seeds.centres < high)).all(axis=1) & (probability >= min_probability)
    return seeds.centres[kept], np.full(kept.sum(), seeds.radius), seeds.extents[kept], probability[kept]


def find_missed(
    tiles: Tiles, cells: Segmentation, model: SlideModel, *, radius: float | None, min_probability: float
) -> tuple[np.ndarray, np.ndarray]:
    """The outlines of the cells that the segmentation lacks, and the probability that each is a cell."""
    if not len(cells.cell):
        model = model._replace(reach=2 * (radius or _USUAL_RADIUS))
    blocks, shared = (
        views(tiles, cells, max(model.reach, 4 * (radius or _USUAL_RADIUS)) + reassign.MARGIN),
        share(model),
    )
    options = {"radius": radius, "crowding": tiles.crowding(), "min_probability": min_probability}
    parts = [
        part
        for part in run([task(_find, view, shared, **options) for view in blocks], "Finding cells")
        if part and len(part[0])
    ]
    if not parts:
        return np.empty(0, object), np.zeros(0, np.float32)
    centres, radii, extents, probability = (np.concatenate(one) for one in zip(*parts, strict=True))
    first, second = cKDTree(centres).query_pairs(0.8 * np.median(radii), output_type="ndarray").T
    kept = np.setdiff1d(np.arange(len(centres)), np.where(probability[first] < probability[second], first, second))
    return outlines_of(reach_of(centres[kept]) + _SEED * radii[kept, None], extents[kept]), probability[kept]
