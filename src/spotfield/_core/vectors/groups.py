"""Rows in groups: their sums and means, k-means, and greedy merging."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import row_blocks, standardize
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.threads import serial_blas

NOISE = -1
_K_MEANS_ROUNDS = 10


def label_sums(vectors: np.ndarray | sparse.csr_array, labels: np.ndarray, n_labels: int | None = None) -> np.ndarray:
    """The sum of the dense or sparse rows with each label from 0 up."""
    sums = np.zeros((max(n_labels or 0, labels.max(initial=NOISE) + 1), vectors.shape[1]))
    if sparse.issparse(vectors):
        rows = vectors.tocsr()
        _add_rows(rows.indptr, rows.indices, rows.data, labels.astype(np.int64, copy=False), sums)
    else:
        kept = np.flatnonzero(labels >= 0)
        sums += (
            sparse.csr_array((np.ones(len(kept), np.float32), (labels[kept], kept)), (len(sums), len(labels))) @ vectors
        )
    return sums


@kernel
def _add_rows(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, labels: np.ndarray, sums: np.ndarray
) -> None:
    for row, label in enumerate(labels):
        for at in range(starts[row], starts[row + 1] if label >= 0 else 0):
            sums[label, columns[at]] += values[at]


def centroids(vectors: np.ndarray | sparse.csr_array, labels: np.ndarray, n_labels: int | None = None) -> np.ndarray:
    """The mean of those rows; zero where there is none."""
    sums = label_sums(vectors, labels, n_labels)
    sizes = np.bincount(labels[labels >= 0], minlength=len(sums))
    return (sums / np.maximum(sizes, 1)[:, None]).astype(np.result_type(vectors.dtype, np.float32))


def number_by_size(labels: np.ndarray, min_size: int = 0, weights: np.ndarray | None = None) -> np.ndarray:
    """Renumber clusters from the largest down; those under ``min_size`` become noise, unless all are."""
    sizes = np.bincount(labels + 1, weights, 2)[1:]
    order = np.argsort(-sizes, kind="stable")
    order = order[np.isin(order, labels) & (sizes[order] >= min_size * (sizes.max() >= min_size))]
    numbers = np.full(len(sizes) + 1, NOISE, np.int32)
    numbers[order] = np.arange(len(order))
    return numbers[labels]


def correlations(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Pearson's correlation of every row of one matrix with every row of another; 0 for a constant row."""
    with serial_blas():
        return (standardize(np.asarray(rows, float)) @ standardize(np.asarray(columns, float)).T).clip(-1, 1)


def nearest_centroid(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """The row of `centers` nearest to each point."""
    if not len(centers):
        return np.full(len(points), NOISE)
    half_norms = (centers**2).sum(axis=1) / 2
    with serial_blas():
        blocks = row_blocks(len(points), len(centers))
        return np.concatenate([(points[rows] @ centers.T - half_norms).argmax(axis=1) for rows in blocks])


def k_means(points: np.ndarray, k: int, rng: np.random.Generator, *, spread: int = 1) -> np.ndarray:
    """At most `k` centres. Seeds are drawn by squared distance to the power `spread`; a high one favours rare kinds."""
    seeds: list[np.ndarray] = []
    distances = np.ones(len(points))
    while len(seeds) < k and distances.max() > 1e-6:
        weights = distances**spread
        seeds.append(points[rng.choice(len(points), p=weights / weights.sum())])
        to_seed = ((points - seeds[-1]) ** 2).sum(axis=1, dtype=float)
        distances = to_seed if len(seeds) == 1 else np.minimum(distances, to_seed)
    centres = np.array(seeds)
    for _ in range(_K_MEANS_ROUNDS):
        centres = centroids(points, np.unique(nearest_centroid(points, centres), return_inverse=True)[1])
    return centres


def group_correlations(sums: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The correlations between the groups' summed rows."""
    pooled = label_sums(sums, groups)
    return correlations(pooled, pooled)


def merge_greedily(groups: np.ndarray, likeness: Callable[[np.ndarray], np.ndarray], threshold: float) -> np.ndarray:
    """Join the two groups that are most alike, again and again, while their likeness is above `threshold`.

    Groups are numbered from 0 with no gaps, and `likeness` gives the matrix of groups by groups for such numbers.
    """
    while groups.max(initial=0):
        first, second = np.triu_indices(groups.max() + 1, 1)
        alike = likeness(groups)[first, second]
        pair = alike.argmax()
        if alike[pair] <= threshold:
            break
        groups = np.where(groups == second[pair], first[pair], groups - (groups > second[pair]))
    return groups
