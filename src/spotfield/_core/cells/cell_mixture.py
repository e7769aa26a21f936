"""Types of whole cells, as a mixture of multinomials. A cell is always judged by the other cells' counts."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from spotfield._core.runtime.kernels import kernel

_MAX_CELLS = 6000
_CELLS_PER_TYPE = 8
_MOST_TYPES = 40


@dataclass(frozen=True)
class Mixture:
    """Gene frequencies of types, relative to the overall ones."""

    overall: np.ndarray  #: by gene
    ratios: np.ndarray  #: genes by types
    log_shares: np.ndarray  #: by type

    @classmethod
    def of(cls, counts: np.ndarray, sizes: np.ndarray) -> "Mixture":
        """From the summed counts (genes by types) and the number of cells of each type."""
        overall = counts.sum(axis=1) + 0.5
        overall /= overall.sum()
        prior = _prior_count(len(counts))
        ratios = (counts / overall[:, None] + prior) / (counts.sum(axis=0) + prior)
        return cls(overall.astype(np.float32), ratios.astype(np.float32), np.log(sizes + 0.01).astype(np.float32))

    def scores(self, counts: sparse.csr_matrix) -> np.ndarray:
        """Cells by types: log posterior, up to a constant for each cell."""
        return counts.astype(np.float32, copy=False) @ np.log(self.ratios) + self.log_shares


def _prior_count(n_genes: int) -> float:
    return 2.0 * n_genes + 50


def summed_by_type(counts: sparse.csr_matrix, labels: np.ndarray, n_types: int) -> np.ndarray:
    """Genes by types. Cells with a negative label are left out."""
    label = np.repeat(labels, np.diff(counts.indptr))
    flat = counts.indices * np.int64(n_types + 1) + label + 1
    return np.bincount(flat, counts.data, counts.shape[1] * (n_types + 1)).reshape(-1, n_types + 1)[:, 1:]


def fit_mixture(counts: sparse.csr_matrix, *, n_rounds: int, distinct: float, rng: np.random.Generator) -> np.ndarray:
    """Cells by types: the log posterior of each.

    A round splits every cluster (the first starts from single cells), iterates, and merges those that are alike.
    `distinct` is the least difference that keeps two apart; splitting one type by chance gives about 0.7.
    """
    if not counts.nnz:
        return np.zeros((counts.shape[0], 1), np.float32)
    totals = np.asarray(counts.sum(axis=1)).ravel()
    overall = np.asarray(counts.sum(axis=0), np.float64).ravel() + 0.5
    overall = (overall / overall.sum()).astype(np.float32)
    arrays = counts.indptr.astype(np.int64), counts.indices.astype(np.int32), counts.data.astype(np.float32)
    prior = np.float32(_prior_count(len(overall)))
    n_types = int(np.clip(np.count_nonzero(totals) // _CELLS_PER_TYPE, 1, _MOST_TYPES))
    shares = np.zeros((len(totals), n_types), np.float32)
    shares[_seed_cells(*arrays, overall, rng.random((n_types, 4))), np.arange(n_types)] = 1
    for index in range(n_rounds):
        if index:
            half = rng.random((len(totals), 1)) < 0.5
            shares = np.hstack([shares * half, shares * ~half])
        labels = _iterate(*arrays, shares, overall, prior, 4).argmax(axis=1)
        summed = np.ascontiguousarray(summed_by_type(counts, labels, shares.shape[1]).T)
        sizes = np.bincount(labels[totals > 0], minlength=len(summed)).astype(np.float64)
        merged = _merge_alike(summed, sizes, _variability(counts, totals, summed, labels, overall), distinct)
        labels = np.unique(merged[labels], return_inverse=True)[1]
        shares = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    return _iterate(*arrays, shares, overall, prior, 2)


def cluster_cells(counts: sparse.csr_matrix, rng: np.random.Generator) -> np.ndarray:
    """A cluster for each cell, numbered by size; -1 for a cell with no molecule."""
    filled = np.flatnonzero(np.diff(counts.indptr))
    labels = np.full(counts.shape[0], -1, np.int32)
    if not len(filled):
        return labels
    sample = filled if len(filled) <= _MAX_CELLS else np.sort(rng.choice(filled, _MAX_CELLS, replace=False))
    cells = counts[sample]
    labels[sample] = fit_mixture(cells, n_rounds=2, distinct=0.85, rng=rng).argmax(axis=1)
    if len(sample) < len(filled):
        sizes = np.bincount(labels[sample])
        mixture = Mixture.of(summed_by_type(cells, labels[sample], len(sizes)), sizes)
        for rows in np.array_split(filled, len(filled) // 10_000 + 1):
            labels[rows] = mixture.scores(counts[rows]).argmax(axis=1)
    rank = np.argsort(np.argsort(-np.bincount(labels[filled]), kind="stable"))
    labels[filled] = rank[labels[filled]]
    return labels


def _variability(
    counts: sparse.csr_matrix, totals: np.ndarray, summed: np.ndarray, labels: np.ndarray, overall: np.ndarray
) -> float:
    """How much more often two molecules share a gene within a cell than between cells of a cluster."""
    totals, weights = totals.astype(float), 1 / overall.astype(float)
    squares = (counts.data.astype(float) ** 2 * weights[counts.indices]).sum()
    within = (squares - (summed * weights).sum()) / max((totals**2 - totals).sum(), 1)
    between = ((summed**2 * weights).sum() - squares) / max(
        (np.bincount(labels, totals) ** 2).sum() - (totals**2).sum(), 1
    )
    return float(np.clip((within - between) / len(overall), 1e-4, 0.02))


@kernel(fastmath=True)
def _distinctness(
    summed: np.ndarray, sizes: np.ndarray, totals: np.ndarray, a: int, b: int, variability: float
) -> float:
    """Pearson's χ² between two clusters, over the most that splitting as many cells of one type could give."""
    if min(sizes[a], sizes[b]) == 0:
        return 0.0 if sizes[a] == sizes[b] else 1e9
    part = totals[a] / (totals[a] + totals[b])
    statistic = freedom = 0.0
    for gene in range(summed.shape[1]):
        both = summed[a, gene] + summed[b, gene]
        statistic += (summed[a, gene] - part * both) ** 2 / (both + 1)
        freedom += both / (both + 1)
    dispersion = 1 + (totals[a] + totals[b]) / (sizes[a] + sizes[b]) * variability
    # The edge of the Marchenko-Pastur spectrum.
    return statistic / (part * (1 - part) * dispersion * (np.sqrt(freedom) + np.sqrt(sizes[a] + sizes[b])) ** 2 + 1e-9)


@kernel
def _merge_alike(summed: np.ndarray, sizes: np.ndarray, variability: float, least: float) -> np.ndarray:
    n = len(sizes)
    totals, into, apart = np.zeros(n), np.arange(n), np.full((n, n), 1e9)
    for a in range(n):
        for count in summed[a]:
            totals[a] += count
        for b in range(a):
            apart[a, b] = _distinctness(summed, sizes, totals, a, b, variability)
    while True:
        a = b = 0
        for i in range(n):
            for j in range(i):
                if into[i] == i and into[j] == j and apart[i, j] < apart[a, b]:
                    a, b = i, j
        if apart[a, b] >= least:
            return into
        for gene in range(summed.shape[1]):
            summed[b, gene] += summed[a, gene]
        sizes[b] += sizes[a]
        totals[b] += totals[a]
        for other in range(n):
            if into[other] == a:
                into[other] = b
            elif into[other] == other and other != b:
                apart[max(other, b), min(other, b)] = _distinctness(summed, sizes, totals, other, b, variability)


@kernel(fastmath=True)
def _seed_cells(
    starts: np.ndarray, genes: np.ndarray, counts: np.ndarray, overall: np.ndarray, uniform: np.ndarray
) -> np.ndarray:
    """Each seed is, of a few cells drawn in proportion to their genes, the least like any earlier seed."""
    seeds = np.zeros(len(uniform), np.int64)
    profiles = np.zeros((len(overall), len(uniform)), np.float32)
    for seed in range(len(uniform)):
        least = np.inf
        for draw in uniform[seed]:
            cell = 0
            while cell + 2 < len(starts) and starts[cell + 1] <= draw * starts[-1]:
                cell += 1
            likeness = 0.0
            for earlier in range(seed):
                dot = total = 0.0
                for j in range(starts[cell], starts[cell + 1]):
                    dot += counts[j] * profiles[genes[j], earlier]
                    total += counts[j]
                likeness = max(likeness, dot / max(total, 1.0))
            if likeness < least:
                least, seeds[seed] = likeness, cell
        total = 0.0
        for j in range(starts[seeds[seed]], starts[seeds[seed] + 1]):
            total += counts[j]
        for j in range(starts[seeds[seed]], starts[seeds[seed] + 1]):
            profiles[genes[j], seed] = np.log1p(counts[j] / total / overall[genes[j]])
    return seeds


@kernel(fastmath=True, error_model="numpy")
def _iterate(
    starts: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    shares: np.ndarray,
    overall: np.ndarray,
    prior: float,
    n_iterations: int,
) -> np.ndarray:
    n_cells, n_types = shares.shape
    least = np.float32(0.05)
    scores = np.zeros((n_cells, n_types), np.float32)
    logs = np.empty((len(overall), n_types), np.float32)
    for _ in range(n_iterations):
        summed = np.zeros((len(overall), n_types), np.float32)
        totals, sizes = np.zeros(n_types, np.float32), np.zeros(n_types, np.float32)
        for cell in range(n_cells):
            for k in range(n_types):
                share = shares[cell, k]
                if share > least:
                    sizes[k] += share
                    for j in range(starts[cell], starts[cell + 1]):
                        summed[genes[j], k] += share * counts[j]
                        totals[k] += share * counts[j]
        for gene in range(len(overall)):
            for k in range(n_types):
                logs[gene, k] = np.log((summed[gene, k] / overall[gene] + prior) / (totals[k] + prior))
        log_sizes = np.log(sizes + np.float32(0.01))
        for cell in range(n_cells):
            score, depth = scores[cell], np.float32(0)
            for k in range(n_types):
                score[k] = log_sizes[k]
            for j in range(starts[cell], starts[cell + 1]):
                count, row = counts[j], logs[genes[j]]
                depth += count
                for k in range(n_types):
                    score[k] += count * row[k]
            best = np.float32(-1e30)
            for k in range(n_types):
                share = shares[cell, k]
                if share > least:
                    own = np.log(max(sizes[k] - share, np.float32(0)) + np.float32(0.01))
                    for j in range(starts[cell], starts[cell + 1]):
                        others = max(summed[genes[j], k] - share * counts[j], np.float32(0))
                        own += counts[j] * np.log(others / overall[genes[j]] + prior)
                    score[k] = own - depth * np.log(totals[k] - share * depth + prior)
                best = max(best, score[k])
            total = np.float32(0)
            for k in range(n_types):
                shares[cell, k] = np.exp(score[k] - best) if score[k] > best - 8 else np.float32(0)
                total += shares[cell, k]
            for k in range(n_types):
                shares[cell, k] /= total
    return scores
