"""The probability of each state for some counts. Pixels, cells, heaps and maxima are all judged by this."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import softmax

from spotfield._core.model.counting import depths, one_hot, without_gaps
from spotfield._core.runtime.arrays import frequencies, row_blocks
from spotfield._core.runtime.cores import n_cores, on_cores
from spotfield._core.runtime.kernels import kernel
from spotfield._core.vectors.groups import label_sums

#: The share of the tissue's overall gene frequencies in every state, for strays from other cells.
STRAY_SHARE = 0.15
#: Cells of one state differ, so however many molecules a cell has, they count for at most this many independent ones.
INDEPENDENT_MOLECULES = 20.0
_RATIO_PRIOR = 2.0  # the shape of a gamma prior around 1 on a gene's ratio
_DOUBT = 2.0  # nats against a difference. Without it, the noise of a large panel's many genes drowns the markers
_LEAST_WIDTH = 256  # so that a block has at most 4,096 rows, and few states still use all cores
_NEIGHBORS = 10  # the cells that touch one, and those above and below it that the section cut away
_ELSEWHERE = 6.0  # in a cell's prior, the weight of the whole tissue's types beside that of its neighbours'


@kernel(fastmath=True, error_model="numpy")
def _shrunk_ratio(seen: Any, expected: Any) -> Any:
    """Counts over those that the tissue's frequencies would give, shrunk to 1 as far as they may differ by chance."""
    nats = 2 * (np.sqrt(seen + 3 / 8) - np.sqrt(expected + 3 / 8)) ** 2
    return 1 + (seen - expected) / (expected + _RATIO_PRIOR) / (1 + np.exp(_DOUBT - nats))


def ratios_of(pooled: np.ndarray, overall: np.ndarray) -> np.ndarray:
    """Each state's gene frequencies over the tissue's."""
    ratios = _shrunk_ratio.py_func(pooled, pooled.sum(axis=1, keepdims=True) * overall)
    return ratios / (ratios @ overall)[:, None]


def log_ratios(ratios: np.ndarray) -> np.ndarray:
    """Genes by states: the log-likelihood ratio of one molecule under each state, against the tissue."""
    return np.log(ratios.T.astype(np.float32, order="C") * np.float32(1 - STRAY_SHARE) + np.float32(STRAY_SHARE))


def weighted_log_ratios(ratios: np.ndarray, totals: np.ndarray, dispersion: float) -> np.ndarray:
    """`log_ratios` in which a molecule counts for less the commoner its gene is, by the tissue's `totals`.

    As in a negative binomial, a gene's variance over that of counting rises with its frequency. `dispersion` is that of
    the usual molecule's gene.
    """
    overall = frequencies(totals + 0.5)
    weights = 1 / (1 + (dispersion - 1) * overall / (overall @ overall))
    weights /= overall @ weights
    weighted_share = (ratios @ (overall * weights)) / (ratios @ overall)
    return log_ratios(ratios / weighted_share[:, None]) * weights[:, None].astype(np.float32)


@kernel(fastmath=True)
def _add_evidence(
    starts: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    table: np.ndarray,
    folds: np.ndarray,
    evidence: np.ndarray,
) -> None:
    for unit in range(len(evidence)):
        for at in range(starts[unit], starts[unit + 1]):
            gene, count = genes[at], np.float32(counts[at])
            total, row = evidence[unit, folds[gene]], table[gene]
            for state in range(len(row)):
                total[state] += count * row[state]


def evidence_by_fold(counts: sparse.csr_array, rows: slice, table: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Some rows by folds by states: the sum of `log_ratios` over the molecules whose genes are in each fold."""
    starts = counts.indptr[rows.start : rows.stop + 1]
    evidence = np.zeros((len(starts) - 1, folds.max() + 1, table.shape[1]), np.float32)
    _add_evidence(starts, counts.indices, counts.data, table, folds, evidence)
    return evidence


def by_blocks(function: Callable[[slice], np.ndarray], n_rows: int, width: int) -> np.ndarray:
    """A function's results for all rows, a few at a time and on all cores."""
    return np.concatenate(on_cores(function, row_blocks(max(n_rows, 1), max(2 * width, _LEAST_WIDTH))))


class Typing(NamedTuple):
    """By cell. A cell with no molecule has -1 and a probability of NaN."""

    states: np.ndarray  #: the likeliest within its type
    types: np.ndarray
    probability: np.ndarray  #: of its type
    runner_up: np.ndarray  #: the next likeliest type
    its_probability: np.ndarray


def neighbors_of(places: np.ndarray, some: np.ndarray | None = None) -> np.ndarray:
    """For each cell, or those at `some` of the places, the nearest others. Among too few, it fills in itself."""
    tree = KDTree(places, balanced_tree=False)
    nearest = tree.query(places if some is None else some, _NEIGHBORS + 1, workers=n_cores())[1]
    return np.where(nearest < len(places), nearest, nearest[:, :1])[:, 1:]


def type_cells(
    counts: sparse.csr_array, table: np.ndarray, types: np.ndarray, neighbors: np.ndarray | None = None
) -> Typing:
    """Each cell's likeliest type, from its own molecules and, as a prior, its neighbours' states.

    The `table` of log ratios is that of the states as they lie in tissue, and so allows for what their usual
    neighbours leak. `types` is by state, with -1 for a state that is none.
    """
    one_fold, depth = np.zeros(counts.shape[1], np.uint8), depths(counts)
    trust = (1 / (1 + depth / INDEPENDENT_MOLECULES)).astype(np.float32)
    membership = one_hot(types + 1).toarray()
    # A type's prior is shared out over its states, so that it gains nothing by having many.
    kin = membership @ (membership / membership.sum(axis=0).clip(1)).T

    def evidence(rows: slice) -> np.ndarray:
        return evidence_by_fold(counts, rows, table, one_fold)[:, 0] * trust[rows, None]

    def decide(rows: slice) -> np.ndarray:
        scores = evidence(rows)
        if neighbors is not None:
            around = np.where(depth[neighbors[rows]] > 0, first[neighbors[rows]], len(kin))
            shares = np.vstack([kin, np.zeros_like(kin[0])])[around].mean(axis=1)
            scores += np.log(shares + _ELSEWHERE * overall)
        of_states = softmax(scores, axis=1)
        of_types = of_states @ membership
        chosen = of_types.argmax(axis=1)
        states = np.where(types + 1 == chosen[:, None], of_states, -1).argmax(axis=1)
        others = np.where(np.arange(of_types.shape[1]) == chosen[:, None], 0, of_types)
        return np.column_stack(
            [states, chosen - 1, others.argmax(axis=1) - 1, of_types.max(axis=1), others.max(axis=1)]
        )

    if neighbors is not None:
        first = by_blocks(lambda rows: evidence(rows).argmax(axis=1), len(depth), len(types))
        overall = frequencies(kin @ (np.bincount(first[depth > 0], minlength=len(kin)) + 1))
    decided = by_blocks(decide, len(depth), 4 * len(types))
    decided[depth == 0] = -1, -1, -1, np.nan, np.nan
    (states, best, second), probabilities = decided.T[:3].astype(int), decided.T[3:].astype(np.float32)
    return Typing(states, best, probabilities[0], second, probabilities[1])


class Labelled:
    """States that are made of labelled units, by which each unit is judged as if it were not among them."""

    def __init__(self, counts: sparse.csr_array, labels: np.ndarray) -> None:
        """Units labelled -1 shape no state."""
        self.counts, self.labels = counts, labels
        everything = label_sums(counts, labels + 1)
        self.pooled, self.overall = everything[1:], frequencies(everything.sum(axis=0) + 0.5)
        self._totals = self.pooled.sum(axis=1)
        self._ratios = _shrunk_ratio.py_func(self.pooled, self._totals[:, None] * self.overall)
        self.table = log_ratios(self._ratios / (self._ratios @ self.overall)[:, None])
        # By the root of its size: with no prior a rare state fills up with doubtful units, and by its size it starves.
        self.priors = np.log(np.bincount(labels + 1)[1:] + 1e-9, dtype=np.float32) / 2

    def evidence(self, rows: slice, folds: np.ndarray) -> np.ndarray:
        """As `evidence_by_fold`."""
        evidence, counts = evidence_by_fold(self.counts, rows, self.table, folds), self.counts
        starts = counts.indptr[rows.start : rows.stop + 1]
        states = self.pooled, self._totals, self._ratios, self.overall
        _leave_out(starts, counts.indices, counts.data, self.labels[rows], *states, folds, evidence)
        return evidence

    def likeliest(self) -> np.ndarray:
        """Each unit's state."""
        one_fold = np.zeros(self.counts.shape[1], np.uint8)

        def choose(rows: slice) -> np.ndarray:
            return (self.evidence(rows, one_fold)[:, 0] + self.priors).argmax(axis=1)

        return by_blocks(choose, len(self.labels), len(self.priors))


@kernel(fastmath=True, error_model="numpy")
def _leave_out(
    starts: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    labels: np.ndarray,
    pooled: np.ndarray,
    totals: np.ndarray,
    ratios: np.ndarray,
    overall: np.ndarray,
    folds: np.ndarray,
    evidence: np.ndarray,
) -> None:
    """Take from each unit's evidence for its own state what its own molecules added to that state."""
    strays = STRAY_SHARE / (1 - STRAY_SHARE)
    for unit, state in enumerate(labels):
        depth = counts[starts[unit] : starts[unit + 1]].sum()
        for at in range(starts[unit], starts[unit + 1] if state >= 0 else 0):
            seen, frequency = pooled[state, genes[at]], overall[genes[at]]
            with_it = ratios[state, genes[at]]
            without = _shrunk_ratio(max(seen - counts[at], 0.0), max(totals[state] - depth, 0.0) * frequency)
            evidence[unit, folds[genes[at]], state] += counts[at] * np.log((without + strays) / (with_it + strays))


def relabel(counts: sparse.csr_array, labels: np.ndarray, rounds: int) -> np.ndarray:
    """Hard EM. Units labelled -1 are placed first."""
    if (labels < 0).any():
        labels = np.where(labels < 0, Labelled(counts, labels).likeliest(), labels)
    for _ in range(rounds):
        labels = without_gaps(Labelled(counts, labels).likeliest())
    return labels
