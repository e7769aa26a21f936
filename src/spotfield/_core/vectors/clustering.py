"""Clusters of normalised expression vectors, by the methods of the SSAM paper."""

from typing import Literal

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import row_blocks, standardize
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.vectors.groups import (
    NOISE,
    centroids,
    group_correlations,
    k_means,
    label_sums,
    merge_greedily,
    nearest_centroid,
    number_by_size,
)
from spotfield._core.vectors.neighbors import (
    Metric,
    communities,
    embed,
    nearest_neighbors,
    neighbor_matrix,
    shared_neighbor_graph,
)

Method = Literal["louvain", "leiden", "dbscan", "hdbscan", "optics"]

_SKETCH_CELLS = 128
_SKETCH_POOL = 30_000
# Radii that DBSCAN tries, as multiples of the median distance at which a point becomes a core point.
_RADII = (3.0, 2.0, 1.5, 1.3, 1.2, 1.1, 1.0)
_MAX_NOISE = 0.3


def cluster_vectors(
    normalized: np.ndarray,
    *,
    method: Method = "louvain",
    resolution: float = 1.0,
    n_neighbors: int = 20,
    subcluster: bool = False,
    merge_above: float | None = None,
    metric: Metric = "correlation",
    eps: float | None = None,
    min_samples: int = 10,
    min_cluster_size: int = 5,
    n_components: int = 50,
    max_vectors: int = 10_000,
    rng: int | np.random.Generator = 0,
) -> tuple[np.ndarray, dict[str, float]]:
    """Label rows 0, 1, ... from the largest cluster down, and -1 for noise. Also gives the graph's options as used.

    ``resolution`` and ``n_neighbors`` belong to Louvain and Leiden; ``min_samples`` to the density methods and
    ``subcluster``. ``eps`` is their radius (one minus the correlation, under that metric), chosen from the data
    if None. Clusters whose centroids correlate above ``merge_above`` are merged. Of more than ``max_vectors`` rows
    a sample is clustered, and each other row joins the nearest centroid.
    """
    if not len(normalized):
        return np.empty(0, np.int32), {}
    rng = np.random.default_rng(rng)
    radius = np.sqrt(2 * eps) if eps is not None and metric == "correlation" else eps
    points = embed(normalized, metric=metric, n_components=n_components, rng=rng)
    chosen = diverse_sample(points, max_vectors, rng)
    sample = points[chosen]
    if method in ("louvain", "leiden"):
        # Neighbourhoods that span most of a small data set would join everything.
        n_neighbors = min(n_neighbors, max(3, len(sample) // 3))
        graph = shared_neighbor_graph(sample, n_neighbors)
        found = communities(graph, method=method, resolution=resolution, rng=rng)
        # On a few vectors a high resolution leaves nothing but clusters too small to keep.
        while resolution > 1 and np.mean(np.bincount(found)[found] < min_cluster_size) > 0.5:
            resolution /= 2
            found = communities(graph, method=method, resolution=resolution, rng=rng)
        used = {"resolution": resolution, "n_neighbors": n_neighbors}
    else:
        found, used = _density_clusters(sample, method, radius, min_samples), {}
    if subcluster:
        found = _subcluster(sample, number_by_size(found), radius, min_samples)
    found = number_by_size(found, min_cluster_size)

    labels = found if len(chosen) == len(points) else nearest_centroid(points, centroids(sample, found))
    labels[chosen] = found
    if merge_above is not None:
        labels = merge_correlated(normalized, labels, merge_above)
    return number_by_size(labels), used


def phenograph(vectors: np.ndarray, *, n_neighbors: int = 30, rng: int | np.random.Generator = 0) -> np.ndarray:
    """Louvain on the Euclidean shared-neighbour graph, in the manner of Phenograph. No row is noise."""
    return cluster_vectors(vectors, metric="euclidean", n_neighbors=max(2, n_neighbors), min_cluster_size=1, rng=rng)[0]


def merge_correlated(normalized: np.ndarray, labels: np.ndarray, threshold: float) -> np.ndarray:
    """Keep joining the two clusters whose centroids correlate best, while that is above ``threshold``."""
    sums = label_sums(normalized, labels)
    groups = merge_greedily(np.arange(len(sums)), lambda groups: group_correlations(sums, groups), threshold)
    return np.append(groups, NOISE)[labels]


def medoid_outliers(normalized: np.ndarray, labels: np.ndarray, min_correlation: float) -> np.ndarray:
    """Rows that correlate under ``min_correlation`` with their cluster's medoid. Noise rows count as outliers.

    No cluster loses more than half of its rows: on a large panel every correlation is low.
    """
    outliers = labels < 0
    for label in np.unique(labels[~outliers]):
        members = np.flatnonzero(labels == label)
        blocks = [members[rows] for rows in row_blocks(len(members), normalized.shape[1])]
        # The row most correlated with all others is the one most aligned with their sum.
        total = np.sum([standardize(normalized[block]).sum(axis=0) for block in blocks], axis=0)
        medoid = members[_project(normalized, blocks, total).argmax()]
        correlation = _project(normalized, blocks, standardize(normalized[[medoid]])[0])
        outliers[members] = correlation < min(min_correlation, np.median(correlation))
        outliers[medoid] = False
    return outliers


def _project(normalized: np.ndarray, blocks: list[np.ndarray], direction: np.ndarray) -> np.ndarray:
    return np.concatenate([np.einsum("ij,j->i", standardize(normalized[block]), direction) for block in blocks])


def diverse_sample(points: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted positions of at most ``size`` points, drawn evenly from k-means cells so that rare kinds stay."""
    if len(points) <= size:
        return np.arange(len(points))
    pool = points[rng.choice(len(points), min(len(points), _SKETCH_POOL), replace=False)]
    centers = k_means(pool, min(_SKETCH_CELLS, size), rng)
    return balanced_sample(nearest_centroid(points, centers), size, rng)


def balanced_sample(groups: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted positions of at most ``size`` rows, taken from each group in turn while it has any."""
    shuffled = rng.permutation(len(groups))
    order = shuffled[np.argsort(groups[shuffled], kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return np.sort(order[np.argsort(turn, kind="stable")[:size]])


def _density_clusters(points: np.ndarray, method: str, radius: float | None, min_samples: int) -> np.ndarray:
    from sklearn.cluster import DBSCAN, HDBSCAN

    if len(points) <= min_samples:
        return np.full(len(points), NOISE)
    with serial_blas():
        if method == "hdbscan":
            return HDBSCAN(min_cluster_size=min_samples, copy=True).fit_predict(points).clip(NOISE)
        if method == "optics":
            return _optics(points, radius, min_samples)
        if radius is not None:
            return DBSCAN(eps=radius, min_samples=min_samples).fit_predict(points)
    return _tuned_dbscan(points, min_samples)


def _tuned_dbscan(points: np.ndarray, min_samples: int) -> np.ndarray:
    """DBSCAN at the best of several radii, on the nearest-neighbour graph so that memory stays linear."""
    from sklearn.cluster import DBSCAN

    nearest = nearest_neighbors(points, 3 * min_samples)
    distances = np.column_stack([np.linalg.norm(points - points[column], axis=1) for column in nearest.T]) + 1e-9
    graph = neighbor_matrix(nearest, distances)
    graph = sparse.csr_array(graph.maximum(graph.T))
    typical = float(np.median(distances[:, min_samples - 1]))
    trials = [
        DBSCAN(eps=factor * typical, min_samples=min_samples, metric="precomputed").fit_predict(graph)
        for factor in _RADII
    ]
    return _most_clusters(trials)


def _optics(points: np.ndarray, radius: float | None, min_samples: int) -> np.ndarray:
    """The valleys of the reachability plot or, where they leave mostly noise, a level cut through it."""
    from sklearn.cluster import OPTICS, cluster_optics_dbscan

    # Identical vectors have a reachability of zero, by which OPTICS divides.
    with np.errstate(divide="ignore", invalid="ignore"):
        fit = OPTICS(min_samples=min_samples, metric="euclidean").fit(points.astype(float))
    plot = {"reachability": fit.reachability_, "core_distances": fit.core_distances_, "ordering": fit.ordering_}
    if radius is not None:
        return cluster_optics_dbscan(**plot, eps=radius)
    typical = np.median(fit.core_distances_)
    return _most_clusters([fit.labels_, *(cluster_optics_dbscan(**plot, eps=factor * typical) for factor in _RADII)])


def _most_clusters(trials: list[np.ndarray]) -> np.ndarray:
    """The first labelling with the most clusters, of those that do not call much of the data noise."""
    return max(trials, key=lambda labels: labels.max() if np.mean(labels < 0) <= _MAX_NOISE else NOISE)


def _subcluster(points: np.ndarray, labels: np.ndarray, radius: float | None, min_samples: int) -> np.ndarray:
    """Split each cluster in which DBSCAN finds several; what it calls noise joins the nearest part."""
    split = labels.copy()
    for label in range(labels.max() + 1):
        members = np.flatnonzero(labels == label)
        parts = _density_clusters(points[members], "dbscan", radius, min_samples)
        if parts.max() > 0:
            parts = np.where(parts < 0, nearest_centroid(points[members], centroids(points[members], parts)), parts)
            split[members] = split.max() + 1 + parts
    return split
