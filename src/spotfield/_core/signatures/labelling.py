"""Giving units their likeliest states. A unit is always judged by the other units.

`counts` are units by genes, times the genes' weights, so that one weighted molecule is one piece of evidence.
"""

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.kernels import kernel
from spotfield._core.signatures.counting import without_gaps
from spotfield._core.signatures.evidence import STRAY_SHARE
from spotfield._core.vectors.groups import label_sums

_RATIO_PRIOR = 2.0  # the shape of a gamma prior around 1 on a gene's ratio
# The power of a state's size in its prior. At 0 rare states fill up with doubtful units; at 1 they starve.
_SIZE_POWER = 0.5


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
    blind: np.ndarray,
) -> None:
    evidence, without, own = np.empty_like(priors), np.empty_like(priors), np.zeros(len(table), np.float32)
    for unit, old in enumerate(labels):
        evidence[:], depth = priors, np.float32(0)
        for at in range(starts[unit], starts[unit + 1]):
            gene, count = genes[at], counts[at]
            depth += count
            for state in range(len(priors)):
                evidence[state] += count * table[gene, state]
            if old >= 0:  # the table as it would be without this unit
                own[gene] = count * np.log(1 - count * slopes[gene, old])
                evidence[old] += own[gene]
        chosen[unit] = evidence.argmax()
        for at in range(starts[unit], starts[unit + 1] if len(blind) else 0):
            gene, count = genes[at], counts[at]
            for state in range(len(priors)):
                without[state] = evidence[state] - count * table[gene, state] - (depth - count) * rest[gene, state]
            without[old] -= own[gene]
            best, winner = without[0], 0
            for state in range(1, len(priors)):
                if without[state] > best:
                    best, winner = without[state], state
            blind[winner, gene] += count


def _round(counts: sparse.csr_matrix, labels: np.ndarray, blinded: bool) -> tuple[np.ndarray, np.ndarray]:
    everything = label_sums(counts, labels + 1)
    pooled, overall = everything[1:], frequencies(everything.sum(axis=0) + 0.5)
    ratios = ratios_of(pooled, overall) * (1 - STRAY_SHARE) + STRAY_SHARE
    slopes = (1 - STRAY_SHARE / ratios) / (pooled + _RATIO_PRIOR)  # of the table, in the state's count of the gene
    rest = np.log1p(-np.minimum(ratios * overall, 0.999))  # the log share of all other genes
    priors = _SIZE_POWER * np.log(np.bincount(labels + 1)[1:] + 1e-9)
    tables = (np.ascontiguousarray(one.T, np.float32) for one in (priors, np.log(ratios), slopes, rest))
    chosen, blind = np.empty_like(labels), np.zeros((len(pooled) * blinded, len(overall)))
    _choose(counts.indptr, counts.indices, counts.data, labels, *tables, chosen, blind)
    return chosen, blind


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
    return _round(counts, labels, True)[1]
