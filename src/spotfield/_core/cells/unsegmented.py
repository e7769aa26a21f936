"""Which of the proposed cells are real."""

import numpy as np
from scipy.spatial import cKDTree
from scipy.special import expit

from spotfield._core.cells.ellipses import AREA, TOTAL
from spotfield._core.cells.posterior import Posterior
from spotfield._core.runtime.kernels import kernel

# A logistic regression on the columns of `evidence`, which have no unit. It was fitted to 60 tissues from two
# simulators, with from none to a third of the segments removed.
_WEIGHTS, _INTERCEPT = np.array([2.44, 1.24, 3.82, 5.54, 1.72]), -5.81
# The odds rise with the share of the block's cells that seem to be missing.
_SHARE_WEIGHT, _EVEN_SHARE = 3.0, 0.145


def evidence(model: Posterior) -> np.ndarray:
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


@kernel(error_model="numpy")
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


def chances(model: Posterior) -> np.ndarray:
    """For each living proposal, the probability that it is a cell."""
    score = (evidence(model) * _WEIGHTS).sum(axis=1) + _INTERCEPT
    expected = expit(score).sum()
    share = expected / (expected + len(model.cells) + 1e-9)
    return expit(score + _SHARE_WEIGHT * np.log((min(share, 0.3) + 0.02) / _EVEN_SHARE))


def weed(model: Posterior, least: float, *, last: bool) -> None:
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
