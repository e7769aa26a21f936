"""From a fitted block to each molecule's likeliest cell."""

from typing import NamedTuple

import numpy as np

from spotfield._core.cells.ellipses import XX, XY, YY, Bodies, add_up
from spotfield._core.cells.posterior import Posterior
from spotfield._core.cells.segment_margins import fit_rims
from spotfield._core.runtime.kernels import kernel

# A cell's outline is drawn around its molecules within this many radii; the others have drifted from it.
_BODY = 1.1
# Cells were fitted to the molecules that they are now asked about, which makes their odds a little too high.
_TEMPER = 0.92
# The ranges across which the three signs of distrust set in.
_SHARPNESS, _MISFIT, _UNSEGMENTED = (4.6, 5.8), (0.06, 0.1), (0.05, 0.12)
# With full distrust, the weight that distance takes from the ellipse and from the gene; and how steeply the odds
# fall with distance, being even at `_EVEN_RIMS` times the median distance of dangling molecules.
_FROM_SHAPE, _FROM_GENE, _STEEPNESS, _EVEN_RIMS = 0.7, 0.65, 4.2, 0.8
# Segments that cover less of their cells are nuclei. For others, rims take over across this range of their advantage.
_LEAST_COVERED, _ADVANTAGE = 0.29, (-0.04, 0.0)
# The range of sharpness across which cells are taken to have borders.
_BORDERED = 7.0, 9.0
# Log odds that a cell loses for each radius by which a place lies deeper in another, and the most radii that count.
_EXCLUSION, _LONGEST_LAG = 3.5, 0.3


class Decision(NamedTuple):
    """By molecule of the block."""

    cell: np.ndarray  #: a row of the cells that were chosen among, or -1
    probability: np.ndarray
    shaping: np.ndarray  #: whether it lies in that cell's body


def distrust(model: Posterior) -> float:
    """From 0 to 1, how little the molecules show where cells end.

    It takes three signs together: density fades with no rim, the cells' fitted sizes have little to do with their
    segments and types, and much that looks like cells has no segment.
    """
    points, cells = model.points, model.cells
    unsegmented = np.zeros(len(model.total), np.float32)
    add_up(model.missed.point, model.missed.rate, unsegmented)
    if model.block.found.any():
        add_up(cells.point, cells.rate * np.repeat(model.block.found, np.diff(cells.starts)), unsegmented)
    share = (points.weight * unsegmented / model.total).sum(dtype=float) / max(points.weight.sum(dtype=float), 1)
    no_rim = np.interp(model.shapes.sharpness, _SHARPNESS, (1, 0))
    return float(no_rim * np.interp(model.shapes.misfit, _MISFIT, (0, 1)) * np.interp(share, _UNSEGMENTED, (0, 1)))


def choose_segments(model: Posterior) -> Decision:
    """The likeliest of the block's segments. Segmented molecules keep theirs, with certainty."""
    cells, odds = model.cells, _odds_by_ellipses(model)
    if model.shapes.covered > _LEAST_COVERED:
        rims = fit_rims(model)
        weight = np.float32(max(model.shapes.abrupt, np.interp(rims.advantage, _ADVANTAGE, (0, 1))))
        odds = odds ** (1 - weight) * (rims.rate / rims.others[cells.point]) ** (weight * np.float32(_TEMPER))
    total = np.ones(len(model.total), np.float32)
    add_up(cells.point, odds, total)
    decision = _decide(model, cells, model.block.cell, odds, total)
    fixed = model.fixed >= 0
    np.copyto(decision.cell, model.fixed, where=fixed)
    decision.probability[fixed] = 1
    return decision


def _odds_by_ellipses(model: Posterior) -> np.ndarray:
    """By pair, against the background and the unsegmented cells."""
    cells, doubt = model.cells, distrust(model)
    others = model.background.copy()
    add_up(model.missed.point, model.missed.rate, others)
    rate = cells.rate / others[cells.point]
    if doubt:
        spatial = np.maximum(cells.spatial, np.float32(1e-20))
        nearness = np.float32(_EVEN_RIMS * model.shapes.rim + 1) / (cells.distance + 1)
        rate = (spatial / others[cells.point]) ** np.float32(1 - doubt * _FROM_SHAPE)
        rate *= (cells.rate / spatial) ** np.float32(1 - doubt * _FROM_GENE) * nearness ** np.float32(
            doubt * _STEEPNESS
        )
    rate **= np.float32(_TEMPER)
    if bordered := np.interp(model.shapes.sharpness, _BORDERED, (0, 1)):
        # Rates add as if cells could overlap. Settling that moves odds between cells and leaves their sum alone.
        lag = _lags(cells.starts, cells.point, model.points.x, model.points.y, cells.centres, cells.state)
        farther = np.log((cells.distance + 1) / (model.gap[cells.point] + 1))
        penalty = np.float32(_EXCLUSION) * lag + farther / 2 + np.log(cells.spatial + np.float32(1e-20)) / 8
        settled = rate * np.exp(np.float32(-bordered) * penalty)
        before, after = np.full((2, len(others)), 1e-30, np.float32)
        add_up(cells.point, rate, before)
        add_up(cells.point, settled, after)
        return settled * (before / after)[cells.point]
    return rate


@kernel(fastmath=True, error_model="numpy")
def _lags(
    starts: np.ndarray, point: np.ndarray, x: np.ndarray, y: np.ndarray, centres: np.ndarray, state: np.ndarray
) -> np.ndarray:
    """By pair, how many radii deeper the place lies in another cell. It fades to 0 where only leaks arrive."""
    radii, least = np.empty(len(point), np.float32), np.full(len(x), 1e9, np.float32)
    for cell in range(len(state)):
        xx, xy, yy = state[cell, XX], state[cell, XY], state[cell, YY]
        scale = 0.25 / max(xx * yy - xy * xy, 1e-4)
        for j in range(starts[cell], starts[cell + 1]):
            u, v = x[point[j]] - centres[cell, 0], y[point[j]] - centres[cell, 1]
            radii[j] = np.sqrt(max(yy * u * u - 2 * xy * u * v + xx * v * v, 0.0) * scale)
            least[point[j]] = min(least[point[j]], radii[j])
    for j in range(len(point)):
        radii[j] = min(radii[j] - least[point[j]], _LONGEST_LAG) * min(max(3 - 2 * radii[j], 0.0), 1.0)
    return radii


def choose_missed(model: Posterior) -> Decision:
    """The likeliest of the unsegmented cells."""
    return _decide(model, model.missed, np.arange(len(model.missed)), model.missed.rate, model.total)


def _decide(model: Posterior, bodies: Bodies, names: np.ndarray, rate: np.ndarray, total: np.ndarray) -> Decision:
    n, points = len(model.fixed), model.points
    decision = Decision(np.full(n, -1, np.int32), np.zeros(n, np.float32), np.zeros(n, bool))
    _choose(
        (bodies.starts, bodies.point, rate),
        (points.x, points.y, points.row, total),
        (np.argsort(names, kind="stable"), names.astype(np.int64), bodies.centres, bodies.state),
        tuple(decision),
    )
    return decision


@kernel(error_model="numpy")
def _choose(pairs: tuple, points: tuple, bodies: tuple, decision: tuple) -> None:
    """Parts of one cell have one name and are visited in a row, so that their rates add."""
    starts, point, rate = pairs
    x, y, rows, total = points
    order, names, centres, state = bodies
    best, probability, shaping = decision
    summed, summed_for = np.zeros(len(x), np.float32), np.full(len(x), -1)
    for cell in order:
        xx, xy, yy = state[cell, XX], state[cell, XY], state[cell, YY]
        rim = 4 * _BODY**2 * (xx * yy - xy * xy)
        for j in range(starts[cell], starts[cell + 1]):
            i = point[j]
            summed[i] = rate[j] / total[i] + summed[i] * (summed_for[i] == names[cell])
            summed_for[i] = names[cell]
            if rows[i] >= 0 and summed[i] > probability[rows[i]]:
                u, v = x[i] - centres[cell, 0], y[i] - centres[cell, 1]
                best[rows[i]], probability[rows[i]] = cell, min(summed[i], 1)
                shaping[rows[i]] = yy * u * u - 2 * xy * u * v + xx * v * v < rim
