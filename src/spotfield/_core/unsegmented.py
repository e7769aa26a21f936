"""Cells that the segmentation missed: proposed wherever molecules crowd far from any segment, then weeded out."""

from typing import TYPE_CHECKING

import numpy as np
from numba import njit
from scipy import ndimage, sparse
from scipy.spatial import cKDTree
from scipy.special import expit

from spotfield._core.bodies import AREA, TOTAL, Bodies
from spotfield._core.candidates import BIN, Points, pair_up
from spotfield._core.counts import tally
from spotfield._core.hulls import reach_of
from spotfield._core.morphology import Morphology

if TYPE_CHECKING:
    from spotfield._core.posterior import Posterior

# In radii of the usual cell.
_KERNEL, _SPACING, _SPACING_ALONE, _CORE, _REACH = 0.45, 1.6, 1.45, 0.6, 2.2
# A proposal needs this share of the usual density, and this many molecules under the kernel.
_LEAST_DENSITY, _FEWEST_MOLECULES = 0.35, 2.5

# A logistic regression on the columns of `evidence`, which have no unit. It was fitted to 60 tissues from two
# simulators, with from none to a third of the segments removed.
_WEIGHTS, _INTERCEPT = np.array([2.44, 1.24, 3.82, 5.54, 1.72]), -5.81
# The odds rise with the share of the block's cells that seem to be missing.
_SHARE_WEIGHT, _EVEN_SHARE = 3.0, 0.145


def propose(
    points: Points, gap: np.ndarray, shapes: Morphology, crowding: float, n_genes: int
) -> tuple[Bodies, sparse.csr_matrix]:
    """Proposed cells, and the counts in the middle of each. `gap` is each point's distance from any segment."""
    radius, rim = shapes.radius, np.float32(shapes.rim)
    sigma = _KERNEL * radius / BIN
    remote = np.append(0, np.cumsum(points.weight * np.clip(gap / rim - 1, 0, 1), dtype=float))
    per_bin = np.diff(remote[points.starts]).reshape(points.shape)
    density = ndimage.gaussian_filter(per_bin, sigma, mode="constant", truncate=2.5).ravel() / BIN**2
    least = max(_LEAST_DENSITY * crowding, _FEWEST_MOLECULES / (2 * np.pi * (sigma * BIN) ** 2))
    ranked = np.flatnonzero(density > least)
    ranked = ranked[np.argsort(-density[ranked], kind="stable")]
    spacing = _SPACING if len(shapes.priors.spreads) else _SPACING_ALONE
    rows, columns = np.divmod(ranked[_keep_apart(ranked, *points.shape, spacing * radius / BIN)], points.shape[1])
    anchors = np.column_stack([(columns + 0.5) * BIN, (rows + 0.5) * BIN, np.full(len(rows), points.thickness / 2)])

    pairs, _ = pair_up(points, reach_of(anchors), np.tile([0, points.thickness], (len(rows), 1)), 4, _REACH * radius)
    beyond_nucleus = np.maximum(pairs.distance - np.float32(max(radius - 1.25 * rim, 0.4 * radius)), 0)
    access = np.minimum((gap[pairs.point] + 1) / (rim + 1), 1)
    nothing = sparse.csr_matrix((len(rows), n_genes), dtype=np.float32)
    missed = Bodies.of(pairs, access, shapes.first_rates(beyond_nucleus) / 2, anchors, nothing)
    core = np.flatnonzero(pairs.distance < _CORE * radius)
    core = core[points.row[pairs.point[core]] >= 0]
    point, owner = pairs.point[core], np.searchsorted(pairs.starts, core, side="right") - 1
    return missed, tally(owner, points.gene[point], points.weight[point], nothing.shape)


@njit(nogil=True, cache=True)
def _keep_apart(ranked: np.ndarray, n_rows: int, n_columns: int, distance: float) -> np.ndarray:
    taken, kept = np.zeros(n_rows * n_columns, np.bool_), np.zeros(len(ranked), np.bool_)
    span = int(distance)
    for position, index in enumerate(ranked):
        if not taken[index]:
            kept[position] = True
            row, column = index // n_columns, index % n_columns
            for r in range(max(row - span, 0), min(row + span + 1, n_rows)):
                for c in range(max(column - span, 0), min(column + span + 1, n_columns)):
                    taken[r * n_columns + c] |= (r - row) ** 2 + (c - column) ** 2 <= distance**2
    return kept


def evidence(model: "Posterior") -> np.ndarray:
    """Five measures of each living proposal.

    They are its molecules against the usual cell's, its molecules, its area against the usual cell's, how
    undisputed its molecules are, and how much better it explains their genes than all else does.
    """
    missed, cells = model.missed, model.cells
    pairs = missed.starts, missed.point, missed.spatial, missed.rate
    sums = _sum_evidence(pairs, model.points.weight, model.spatial_total(), model.total, model.background, model.level)
    count, undisputed, genes = sums[missed.alive].T
    state = missed.state[missed.alive]
    usual = np.median(cells.state[:, TOTAL] if len(cells) > 10 else np.append(cells.state[:, TOTAL], count))
    return np.column_stack(
        [
            np.log((count + 1) / (usual + 1)),
            np.log(np.minimum(count, 200) + 1),
            np.log(state[:, AREA] / (np.pi * model.shapes.radius**2)),
            undisputed / (count + 1e-3),
            genes / (count + 1e-3),
        ]
    )


@njit(nogil=True, cache=True, error_model="numpy")
def _sum_evidence(
    pairs: tuple, weight: np.ndarray, all_spatial: np.ndarray, total: np.ndarray, background: np.ndarray, level: float
) -> np.ndarray:
    starts, point, spatial, rate = pairs
    sums = np.zeros((len(starts) - 1, 3))
    for cell in range(len(sums)):
        for j in range(starts[cell], starts[cell + 1]):
            i = point[j]
            share = weight[i] * rate[j] / total[i]
            if share > 0.02:
                others = max(total[i] - rate[j], background[i]) / max(all_spatial[i] - spatial[j], level)
                sums[cell, 0] += share
                sums[cell, 1] += share * rate[j] / total[i]
                sums[cell, 2] += share * np.log(rate[j] / spatial[j] / others)
    return sums


def chances(model: "Posterior") -> np.ndarray:
    """For each living proposal, the probability that it is a cell."""
    score = (evidence(model) * _WEIGHTS).sum(axis=1) + _INTERCEPT
    expected = expit(score).sum()
    share = expected / (expected + len(model.cells) + 1e-9)
    return expit(score + _SHARE_WEIGHT * np.log((min(share, 0.3) + 0.02) / _EVEN_SHARE))


def weed(model: "Posterior", least: float, *, last: bool) -> None:
    """Drop the proposals whose chance is under `least`."""
    missed = model.missed
    living = np.flatnonzero(missed.alive)
    if not len(living):
        return
    chance = chances(model)
    doomed = chance < least
    if not last and doomed.any():
        # Two halves of one cell both look poor, so only the poorer goes.
        centres = np.concatenate([missed.centres[living], model.cells.centres])
        neighbor = cKDTree(centres).query(centres[: len(living)], [2])[1][:, 0]
        doomed &= (np.append(chance, np.ones(len(model.cells) + 1))[neighbor] >= chance) | (chance < least / 5)
    missed.alive[living[doomed]] = False
