"""Giving units their likeliest states. A unit is always judged by the other units.

`counts` are units by genes, times the genes' weights, so that one weighted molecule is one piece of evidence.
"""

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.cores import on_cores, shares_of
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, lane_max, load, maximum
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


@kernel(fastmath=True)
def _choose(
    starts: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    labels: np.ndarray,
    priors: np.ndarray,
    table: np.ndarray,
    slopes: np.ndarray,
    rest: np.ndarray,
    chosen: np.ndarray,
    winners: np.ndarray,
) -> None:
    evidence, own = np.empty_like(priors), np.zeros(len(table), np.float32)
    without = np.full(len(priors) + LANES, -3e38, np.float32)
    for unit, old in enumerate(labels):
        depth = np.float32(0)
        for state in range(len(priors)):
            evidence[state] = priors[state]
        for at in range(starts[unit], starts[unit + 1]):
            gene, count = genes[at], counts[at]
            depth += count
            for state in range(len(priors)):
                evidence[state] += count * table[gene, state]
            if old >= 0:  # the table as it would be without this unit
                own[gene] = count * np.log(1 - count * slopes[gene, old])
                evidence[old] += own[gene]
        chosen[unit] = evidence.argmax()
        for at in range(starts[unit], starts[unit + 1] if len(winners) else 0):
            gene, count = genes[at], counts[at]
            for state in range(len(priors)):
                without[state] = evidence[state] - count * table[gene, state] - (depth - count) * rest[gene, state]
            without[old] -= own[gene]
            best = load(without, 0)
            for lane in range(LANES, len(priors), LANES):
                best = maximum(best, load(without, lane))
            winners[at] = chosen[unit] if without[chosen[unit]] == lane_max(best) else without.argmax()


def _round(counts: sparse.csr_matrix, labels: np.ndarray, blinded: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's state and, if `blinded`, each entry's by the other genes of its unit."""
    everything = label_sums(counts, labels + 1)
    pooled, overall = everything[1:], frequencies(everything.sum(axis=0) + 0.5)
    ratios = ratios_of(pooled, overall) * (1 - STRAY_SHARE) + STRAY_SHARE
    slopes = (1 - STRAY_SHARE / ratios) / (pooled + _RATIO_PRIOR)  # of the table, in the state's count of the gene
    rest = np.log1p(-np.minimum(ratios * overall, 0.999))  # the log share of all other genes
    priors = _SIZE_POWER * np.log(np.bincount(labels + 1)[1:] + 1e-9)
    tables = [np.ascontiguousarray(one.T, np.float32) for one in (priors, np.log(ratios), slopes, rest)]
    chosen, winners = np.empty_like(labels), np.empty(counts.nnz * blinded, np.int32)

    def choose(rows: slice) -> None:
        starts = counts.indptr[rows.start : rows.stop + 1]
        _choose(starts, counts.indices, counts.data, labels[rows], *tables, chosen[rows], winners)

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
