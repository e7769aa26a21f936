"""Giving units their likeliest states. A unit is always judged by the other units.

`counts` are units by genes, times the genes' weights, so that one weighted molecule is one piece of evidence.
"""

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.cores import on_cores, shares_of
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import (
    LANES,
    NEVER,
    lane_max,
    lanes_of,
    load,
    log,
    maximum,
    multiply_add,
    splat,
    store,
)
from spotfield._core.signatures.counting import without_gaps
from spotfield._core.signatures.evidence import STRAY_SHARE
from spotfield._core.vectors.groups import label_sums

_RATIO_PRIOR = 2.0  # the shape of a gamma prior around 1 on a gene's ratio
# The power of a state's size in its prior. At 0 rare states fill up with doubtful units; at 1 they starve.
_SIZE_POWER = 0.5
_UNITS_A_THREAD = 2000


def ratios_of(pooled: np.ndarray, overall: np.ndarray) -> np.ndarray:
    """Each state's gene frequencies over the tissue's, shrunk towards 1."""
    ratios = (pooled + _RATIO_PRIOR) / (pooled.sum(axis=1, keepdims=True) * overall + _RATIO_PRIOR)
    return ratios / (ratios @ overall)[:, None]


@kernel(forceinline=True)
def _best_of(values: np.ndarray, likely: int) -> int:
    """The position of the highest of whole vectors of values, which is `likely` if that is one."""
    best = load(values, 0)
    for lane in range(LANES, len(values), LANES):
        best = maximum(best, load(values, lane))
    top, position = lane_max(best), 0
    if values[likely] == top:
        return likely
    while position < len(values) - 1 and values[position] != top:
        position += 1
    return position


@kernel
def _choose(
    starts: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    labels: np.ndarray,
    priors: np.ndarray,
    table: np.ndarray,
    rest: np.ndarray,
    slopes: np.ndarray,
    chosen: np.ndarray,
    winners: np.ndarray,
) -> None:
    width = len(priors)
    evidence, without, own = (
        np.zeros(width, np.float32),
        np.zeros(width, np.float32),
        np.zeros(len(table) + LANES, np.float32),
    )
    for unit in range(len(labels)):
        first, end, old = starts[unit], starts[unit + 1], max(labels[unit], 0)
        # What the table's entries for the unit's own state would lose without this unit.
        for at in range(first, end):
            own[at - first] = 1 - counts[at] * slopes[labels[unit] + 1, genes[at]]
        for at in range(0, end - first, LANES):
            store(own, at, log(load(own, at)))
        depth = lost = np.float32(0)
        for at in range(first, end):
            own[at - first] *= counts[at]
            depth, lost = depth + counts[at], lost + own[at - first]
        for lane in range(0, width, 2 * LANES):
            low, high = load(priors, lane), load(priors, lane + LANES)
            for at in range(first, end):
                low = multiply_add(splat(counts[at]), load(table, genes[at] * width + lane), low)
                high = multiply_add(splat(counts[at]), load(table, genes[at] * width + lane + LANES), high)
            store(evidence, lane, low)
            store(evidence, lane + LANES, high)
        evidence[old] += lost
        chosen[unit] = _best_of(evidence, old)
        for at in range(first, end if len(winners) else 0):
            row, count, others = genes[at] * width, splat(counts[at]), splat(depth - counts[at])
            for lane in range(0, width, LANES):
                store(
                    without,
                    lane,
                    load(evidence, lane) - count * load(table, row + lane) - others * load(rest, row + lane),
                )
            without[old] -= own[at - first]
            winners[at] = _best_of(without, chosen[unit])


def _round(counts: sparse.csr_matrix, labels: np.ndarray, blinded: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's state and, if `blinded`, each entry's by the other genes of its unit."""
    everything = label_sums(counts, labels + 1)
    pooled, overall = everything[1:], frequencies(everything.sum(axis=0) + 0.5)
    ratios = ratios_of(pooled, overall) * (1 - STRAY_SHARE) + STRAY_SHARE
    slopes = (1 - STRAY_SHARE / ratios) / (pooled + _RATIO_PRIOR)  # of the table, in the state's count of the gene
    rest = np.log1p(-np.minimum(ratios * overall, 0.999))  # the log share of all other genes
    priors = _SIZE_POWER * np.log(np.bincount(labels + 1)[1:] + 1e-9)
    tables = lanes_of(priors[None], NEVER, 2)[0], lanes_of(np.log(ratios).T, 0, 2), lanes_of(rest.T, 0, 2)
    slopes = np.vstack([np.zeros_like(overall), slopes], dtype=np.float32)  # from label -1
    chosen, winners = np.empty_like(labels), np.empty(counts.nnz * blinded, np.int32)

    def choose(rows: slice) -> None:
        starts = counts.indptr[rows.start : rows.stop + 1]
        _choose(starts, counts.indices, counts.data, labels[rows], *tables, slopes, chosen[rows], winners)

    on_cores(choose, shares_of(len(labels), _UNITS_A_THREAD))
    return chosen, winners


def likeliest(counts: sparse.csr_matrix, labels: np.ndarray) -> np.ndarray:
    """Each unit's likeliest state, going by the other units. Units labelled -1 shape no state."""
    return _round(counts, labels, False)[0]


def relabel(counts: sparse.csr_matrix, labels: np.ndarray, rounds: int) -> np.ndarray:
    """Hard EM. Units labelled -1 are placed first."""
    if (labels < 0).any():
        labels = np.where(labels < 0, likeliest(counts, labels), labels)
    for _ in range(rounds):
        labels = without_gaps(likeliest(counts, labels))
    return labels


def blind_counts(counts: sparse.csr_matrix, labels: np.ndarray) -> np.ndarray:
    """States by genes, where each gene of a unit goes to the state that the unit's other genes choose."""
    winners, shape = _round(counts, labels, True)[1], (labels.max() + 1, counts.shape[1])
    return np.bincount(winners * shape[1] + counts.indices, counts.data, shape[0] * shape[1]).reshape(shape)
