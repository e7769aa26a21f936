"""The probability that a molecule leaked in, given its gene and the other molecules of its cell."""

import numpy as np

from spotfield._core.cells.cleaning.exposure import SOURCES, Exposed
from spotfield._core.cells.cleaning.leaks import Leaks, count_sources, height_bin
from spotfield._core.runtime.kernels import kernel

# How far one cell's log odds of a source may differ from its pair's, and change with each unit of height.
_LEVEL_SPREAD, _TILT_SPREAD = 1.0, 1.5
_NEWTON_STEPS = 3
#: A cell has a programme of its own if it holds this many times the usual leak of a source, plus these molecules.
_PROGRAMME_FOLD, _PROGRAMME_MOLECULES = 4.0, 10.0
_CELL_RESPONSE = 3.0  # in one cell, a gene at this many times its part of the leak is the cell's own
_MARKER_FOLD = 2.0  # nor is a gene taken for a leak if the cell's lineage has it this many times as often as the source


@kernel(fastmath=True)
def _adapt(odds: np.ndarray, ratios: np.ndarray, weights: np.ndarray, heights: np.ndarray) -> None:
    """Fit one cell's `odds` (molecules by sources) to its genes: each source gets a level, and a tilt along z.

    So its markers tell how much of a source this cell holds and on which side, and the shared genes follow.
    """
    n_sources = odds.shape[1]
    level, tilt, sums = np.zeros(n_sources), np.zeros(n_sources), np.zeros((n_sources, 5), np.float32)
    for _ in range(_NEWTON_STEPS):
        sums[:] = 0
        for row, height in enumerate(heights):
            before, after = np.float32(1), np.float32(1)
            for slot in range(n_sources):
                before += odds[row, slot]
                after += odds[row, slot] * ratios[row, slot]
            before, after = np.float32(1) / before, np.float32(1) / after
            for slot in range(n_sources):
                share = odds[row, slot] * before
                surprise = odds[row, slot] * ratios[row, slot] * after - share
                # Between the observed and the greatest curvature, so that no step overshoots.
                curvature = weights[row] * (np.float32(0.5) * surprise**2 + np.float32(0.25) * share * (1 - share))
                sums[slot, 0] += weights[row] * surprise
                sums[slot, 1] += weights[row] * surprise * height
                sums[slot, 2] += curvature
                sums[slot, 3] += curvature * height
                sums[slot, 4] += curvature * height**2
        for slot in range(n_sources):
            up, over = sums[slot, 0] - level[slot] / _LEVEL_SPREAD**2, sums[slot, 1] - tilt[slot] / _TILT_SPREAD**2
            a, b, c = sums[slot, 2] + _LEVEL_SPREAD**-2, sums[slot, 3], sums[slot, 4] + _TILT_SPREAD**-2
            raised, tilted = (c * up - b * over) / (a * c - b * b), (a * over - b * up) / (a * c - b * b)
            level[slot] += raised
            tilt[slot] += tilted
            factor = np.float32(np.exp(raised))
            for row, height in enumerate(heights):
                odds[row, slot] *= factor * np.exp(np.float32(tilted) * height) if height else factor


@kernel(fastmath=True)
def _expected_molecules(odds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By source, those that leaked into one cell, before a look at their genes."""
    expected = np.zeros(SOURCES, np.float32)
    for row, weight in enumerate(weights):
        total = np.float32(1)
        for slot in range(odds.shape[1]):
            total += odds[row, slot]
        for slot in range(odds.shape[1]):
            expected[slot] += weight * odds[row, slot] / total
    return expected


@kernel(fastmath=True)
def _spare_programmes(foreign: np.ndarray, weights: np.ndarray, usual: np.ndarray) -> None:
    """A cell with far more of a source than `usual` at its distance has that programme itself, and loses the usual."""
    for slot in range(SOURCES):
        found = np.float32(0)
        for row, weight in enumerate(weights):
            found += weight * foreign[row, slot]
        if found > _PROGRAMME_FOLD * usual[slot] + _PROGRAMME_MOLECULES:
            for row in range(len(weights)):
                foreign[row, slot] *= usual[slot] / found


@kernel(fastmath=True)
def _spare_excess(
    foreign: np.ndarray,
    genes: np.ndarray,
    weights: np.ndarray,
    expected: np.ndarray,
    sources: np.ndarray,
    leaking: np.ndarray,
    found: np.ndarray,
) -> None:
    """Of a gene far above its proportion in one cell, only that proportion is foreign. `found` is zeros to work in."""
    for row, gene in enumerate(genes):
        for slot in range(SOURCES):
            found[gene] += weights[row] * foreign[row, slot]
    for row, gene in enumerate(genes):
        if found[gene] > _CELL_RESPONSE:
            due = np.float32(0)
            for slot in range(SOURCES):
                due += expected[slot] * leaking[sources[slot], gene]
            if found[gene] > _CELL_RESPONSE * (1 + due):
                for slot in range(SOURCES):
                    foreign[row, slot] *= due / found[gene]
    for gene in genes:
        found[gene] = 0


@kernel(fastmath=True)
def weigh(exposed: Exposed, leaks: Leaks) -> np.ndarray:
    """By molecule and source, the probability that it leaked in from there."""
    lengths, lineages, sources, far, genes, weights, heights, near = exposed
    raw, profiles, leaking, responses, local_excess, rates, by_height = leaks
    foreign, at = np.zeros(near.shape, np.float32), 0
    found = np.zeros(profiles.shape[1], np.float32)
    for cell, target in enumerate(lineages):
        first, at, n_sources = at, at + lengths[cell], count_sources(far, cell)
        odds, ratios = np.empty((at - first, n_sources), np.float32), np.empty((at - first, n_sources), np.float32)
        for slot, source in enumerate(sources[cell, :n_sources]):
            for row in range(first, at):
                exposure = rates[target, source, 0] * near[row, slot] + rates[target, source, 1] * far[cell, slot]
                odds[row - first, slot] = exposure * by_height[height_bin(heights[row])]
                arriving = leaking[source, genes[row]] * (1 + responses[target, genes[row]])
                ratios[row - first, slot] = arriving * local_excess[target, genes[row]] / profiles[target, genes[row]]
        usual = _expected_molecules(odds, weights[first:at])
        _adapt(odds, ratios, weights[first:at], heights[first:at])

        for row in range(first, at):
            gene, after = genes[row], np.float32(1)
            for slot in range(n_sources):
                after += odds[row - first, slot] * ratios[row - first, slot]
            for slot, source in enumerate(sources[cell, :n_sources]):
                if raw[target, gene] <= _MARKER_FOLD * raw[source, gene]:
                    ratio = leaking[source, gene] * local_excess[target, gene] / profiles[target, gene]
                    foreign[row, slot] = odds[row - first, slot] * ratio / after

        _spare_programmes(foreign[first:at], weights[first:at], usual)
        expected = _expected_molecules(odds, weights[first:at])
        _spare_excess(foreign[first:at], genes[first:at], weights[first:at], expected, sources[cell], leaking, found)
    return foreign
