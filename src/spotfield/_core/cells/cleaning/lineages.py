"""Lineages: the finest groups of cells that a cell's own molecules tell apart."""

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage

from spotfield._core.cells.cleaning.cell_sample import CellSample
from spotfield._core.runtime.arrays import frequencies, row_blocks
from spotfield._core.runtime.cores import on_cores
from spotfield._core.signatures.admixture import anchored_shares
from spotfield._core.signatures.candidates import directions
from spotfield._core.signatures.counting import one_hot
from spotfield._core.vectors.groups import k_means, label_sums, nearest_centroid

_CELLS_A_CLUSTER, _MOST_CLUSTERS = 25, 30
_ROUNDS = 8
_MOST_PAIRS = 60
_COMMON_GENE = 1 / 30  # of all molecules. Such a gene's count half, as they come in bursts and leak most
_LEAST_CELLS = 6  # a group with fewer has no profile of its own
# A cluster's surroundings include its own kind, so half of their molecules serve as anchors, and some must be left.
_ANCHOR_SHARE, _MOST_FOREIGN = 0.5, 0.7
# Lineages are so many nats a molecule apart, within these shares of the usual distance in the tissue. A user's groups
# need less than clusters, among which are one type in other surroundings, and stretches of a gradient.
_APART, _CLUSTERS_APART, _GROUPS_APART = 0.3, (0.45, 0.75), (0.25, 0.25)
# They also differ by this many nats in a usual cell of the shallower, which bounds the chance of mistaking them,
_NATS_A_CELL = 4.0
# and this many a molecule before cleaning. Nearer ones are relatives however deep their cells are.
_NATS_A_MOLECULE = 0.03
# A group is double-positive if this share of its molecules lie beyond so many times what can be explained.
_DOUBLE_SHARE, _FAR_MORE = 0.08, 3.0


def _likeliest(counts: sparse.csr_matrix, known: sparse.csr_matrix, labels: np.ndarray) -> np.ndarray:
    """For each row of `counts`, the likeliest of the groups of `known` rows that are large enough."""
    sizes = np.bincount(labels[labels >= 0])
    priors = np.where(sizes >= min(_LEAST_CELLS, sizes.max()), np.log(sizes + 1e-9), -np.inf)
    pooled = label_sums(known, labels)
    overall = frequencies(pooled.sum(axis=0) + 0.5)
    weights = 1 / (1 + overall / _COMMON_GENE)
    table = np.log(frequencies((pooled + 0.5 * len(overall) * overall) * weights)) * weights
    table = table.T.astype(np.float32, order="C")

    def choose(rows: slice) -> np.ndarray:
        return (counts[rows].astype(np.float32) @ table + priors).argmax(axis=1)

    width = len(sizes) + counts.nnz // counts.shape[0]
    return np.concatenate(on_cores(choose, row_blocks(counts.shape[0], width)))


def _fine_clusters(counts: sparse.csr_matrix, sample: CellSample, rng: np.random.Generator) -> np.ndarray:
    """Each cell's cluster of raw counts. A type among one kind of neighbours is often a cluster of its own."""
    some = counts[sample.rows].astype(np.float32)
    points = directions(some, rng)
    n_clusters = min(2 + len(points) // _CELLS_A_CLUSTER, _MOST_CLUSTERS)
    labels = nearest_centroid(points, k_means(points, n_clusters, rng))
    for _ in range(_ROUNDS):
        labels = _likeliest(some, some, labels)
    return _likeliest(counts, some, labels)


def _completed(counts: sparse.csr_matrix, groups: np.ndarray) -> np.ndarray:
    """The groups, with the likeliest one for each cell that has -1."""
    groups, missing = groups.copy(), np.flatnonzero(groups < 0)
    if len(missing):
        groups[missing] = _likeliest(counts[missing], counts, groups)
    return groups


def _nats(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Bhattacharyya's distances between groups, from two independent profiles of each, so that noise adds nothing."""
    overlaps = np.sqrt(frequencies(first)) @ np.sqrt(frequencies(second)).T + 1e-6
    overlaps = (overlaps + overlaps.T) / 2
    alike = np.sqrt(np.diag(overlaps))
    return -np.log(np.minimum(overlaps / np.outer(alike, alike), 1))


def _joined(clean: np.ndarray, raw: np.ndarray, cells: np.ndarray, depths: np.ndarray, apart: tuple) -> np.ndarray:
    """Each group's branch, from the distances between groups, their cells and those cells' mean molecules."""
    pairs = np.triu_indices(len(cells), 1)
    usual = np.average(clean[pairs], weights=np.sqrt(np.outer(cells, cells)[pairs]))
    least = np.maximum(np.clip(_APART, *usual * np.array(apart)), _NATS_A_CELL / np.minimum.outer(depths, depths))
    heights = np.minimum(clean / least, raw / _NATS_A_MOLECULE)
    return fcluster(linkage(heights[pairs], "average"), 1, "distance") - 1


def _is_double(pooled: np.ndarray, around: np.ndarray, branch: np.ndarray) -> np.ndarray:
    """By group, whether it has far more of other branches' genes than its own branch and its surroundings explain."""
    by_branch = label_sums(pooled, branch)
    kin, their_around = (frequencies(label_sums(one, branch)[branch] - one + 0.01) for one in (pooled, around))
    explained = _FAR_MORE * kin * np.maximum(frequencies(around + 0.01) / their_around, 1)
    foreign = frequencies(by_branch).max(axis=0) > _FAR_MORE * kin
    excess = (np.maximum(frequencies(pooled) - explained, 0) * foreign).sum(axis=1)
    # The largest group stands for its branch, whatever the others hold.
    sizes = pooled.sum(axis=1)
    return (excess > _DOUBLE_SHARE) & (sizes < (sizes * (branch[:, None] == branch)).max(axis=1))


def _lineages_of(
    counts: sparse.csr_matrix, sample: CellSample, groups: np.ndarray, apart: tuple
) -> tuple[np.ndarray, np.ndarray]:
    """Groups are joined unless, without their surroundings, they are far enough `apart`."""
    large = np.bincount(groups[sample.rows], minlength=groups.max() + 1) >= _LEAST_CELLS
    if (n := large.sum()) < 2:
        return np.zeros_like(groups), np.zeros(1, int)
    groups = np.where(large, np.cumsum(large) - 1, -1)[groups]
    used = np.flatnonzero(groups[sample.rows] >= 0)
    used = used[np.argsort(groups[sample.rows[used]], kind="stable")]
    labels = groups[sample.rows[used]]
    halves = labels + n * (np.arange(len(used)) % 2)
    pooled = label_sums(counts[sample.rows[used]], halves)
    # In the type of the counts, or SciPy would convert a copy of them all.
    neighbors = (one_hot(halves).T @ sample.around[used]).tocsr().astype(counts.dtype)
    around = (neighbors @ counts).toarray().astype(float)

    raw, met = frequencies(pooled + 0.01), frequencies(around + 0.01)
    shares = np.minimum(anchored_shares(raw, met, _ANCHOR_SHARE), _MOST_FOREIGN)
    clean = np.maximum(raw - shares[:, None] * met, 0)
    pooled, around, cells = pooled[:n] + pooled[n:], around[:n] + around[n:], np.bincount(labels)
    branch = _joined(_nats(clean[:n], clean[n:]), _nats(raw[:n], raw[n:]), cells, pooled.sum(axis=1) / cells, apart)
    doubles = np.flatnonzero(_is_double(pooled, around, branch))
    parents = np.append(np.arange(branch.max() + 1), branch[doubles])
    branch[doubles] = len(parents) - len(doubles) + np.arange(len(doubles))
    return _completed(counts, np.append(branch, -1)[groups]), parents


def find_lineages(
    counts: sparse.csr_matrix, sample: CellSample, groups: np.ndarray | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's lineage; and each lineage's parent, which is itself unless it seems double-positive.

    The user's `groups` are by cell, with -1 where unknown.
    """
    if len(sample.rows) < 2 * _LEAST_CELLS:
        return np.zeros(counts.shape[0], int), np.zeros(1, int)
    if groups is not None:
        return _lineages_of(counts, sample, _completed(counts, groups), _GROUPS_APART)
    clusters = _fine_clusters(counts, sample, np.random.default_rng(seed))
    lineages, parents = _lineages_of(counts, sample, clusters, _CLUSTERS_APART)
    return _retyped(counts, sample, lineages), parents


def _retyped(counts: sparse.csr_matrix, sample: CellSample, lineages: np.ndarray) -> np.ndarray:
    """Lineages chosen anew, with a profile for each among each main neighbour. Clusters cut across lineages."""
    own, n = lineages[sample.rows], lineages.max() + 1
    pairs = own * n + sample.exposure(lineages, n).argmax(axis=1)
    sizes = np.bincount(pairs)
    common = (sizes >= _CELLS_A_CLUSTER) & (sizes >= np.sort(sizes)[-_MOST_PAIRS:][0])
    pairs, labels = np.unique(np.where(common[pairs], pairs, own * n + own), return_inverse=True)
    retyped = pairs[_likeliest(counts, counts[sample.rows], labels)] // n
    return retyped if np.bincount(retyped[sample.rows], minlength=n).all() else lineages
