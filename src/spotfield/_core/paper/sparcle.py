"""Sparcle as published: a Gaussian for each cluster of cells, and a mock cell around each dangling molecule."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse

from spotfield._core.paper.gaussian_clusters import MAX_RANK, cluster_scores, fit_gaussians
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.vectors.neighbors import principal_axes

#: Radius of a mock cell, and the farthest that a molecule may lie from its cell's centre, in µm.
RADIUS, REACH = 8.0, 16.0

_MAX_CELLS = 4000
# Closer molecules weigh as much as one at this distance (µm), so that a distance of 0 is harmless.
_NEAREST = 0.25
# Weights and loadings are whole numbers held in float64. Their sums are exact, so they are the same in any order.
_WEIGHT_STEPS = 2.0**8
_LOADING_STEPS = 2.0**20
_BANDS_PER_RADIUS = 4


@dataclass(frozen=True)
class ClusterModel:
    """One Gaussian for each cluster, on the leading principal axes of the z-scored counts.

    Cells and mock cells are scaled to one total first, so that depth alone never decides a cluster.
    Off those axes all clusters share one distribution, which cancels from every comparison between them.
    """

    #: Genes by axes, with the division by each gene's standard deviation folded in.
    loadings: np.ndarray
    #: The mean cell on the axes.
    offset: np.ndarray
    #: Clusters by axes.
    means: np.ndarray
    #: Clusters by axes by axes.
    covariances: np.ndarray
    #: The cluster of each cell, from 0; -1 for a cell with no molecules.
    clusters: np.ndarray

    def project(self, counts: sparse.csr_array | np.ndarray) -> np.ndarray:
        """Scale cells to a total of 1, z-score them and place them on the axes."""
        return counts @ self.loadings / np.asarray(counts.sum(axis=1)).reshape(-1, 1) - self.offset


def fit_clusters(
    counts: sparse.csr_array,
    *,
    clustering: Literal["phenograph", "dpmm"] = "phenograph",
    labels: np.ndarray | None = None,
    rng: int | np.random.Generator = 0,
) -> ClusterModel:
    """Cluster the cells (rows), unless ``labels`` (from 0; -1 if unknown) are given, and fit each cluster's Gaussian.

    A bounded sample is clustered. Other cells take the cluster under which they are most likely.
    """
    if clustering not in ("phenograph", "dpmm"):
        raise ValueError(f"clustering must be 'phenograph' or 'dpmm', not {clustering!r}.")
    rng = np.random.default_rng(rng)
    filled = np.asarray(counts.sum(axis=1)).ravel() > 0
    clusters = np.full(len(filled), -1, np.int32) if labels is None else np.array(labels, np.int32)
    usable = filled if labels is None else filled & (clusters >= 0)
    if not usable.any():
        raise ValueError("No cell with a type holds a molecule. Check that the cells lie on the transcripts.")
    sample = _sample_evenly(np.flatnonzero(usable), clusters[usable], rng)

    with serial_blas():
        cells = counts[sample].astype(np.float32).toarray()
        cells /= cells.sum(axis=1, keepdims=True)
        mean, deviation = cells.mean(axis=0, dtype=float), cells.std(axis=0, dtype=float)
        deviation[deviation < 1e-9] = np.inf
        cells -= mean
        cells /= deviation
        axes = principal_axes(cells, MAX_RANK, rng)
        scores = (cells @ axes).astype(float)
        if labels is None:
            clusters[sample] = cluster_scores(scores, cells.shape[1], clustering, rng)
        means, covariances = fit_gaussians(scores, clusters[sample], clusters.max() + 1)
        loadings = axes / deviation[:, None]
        model = ClusterModel(loadings, mean @ loadings, means, covariances, clusters)
        rest = np.flatnonzero(filled & (clusters < 0))
        if len(rest):
            clusters[rest] = _most_likely(model, model.project(counts[rest]))[0]
    return model


def assign_molecules(
    coordinates: np.ndarray,
    genes: np.ndarray,
    dangling: np.ndarray,
    centroids: np.ndarray,
    clusters: np.ndarray,
    model: ClusterModel,
    *,
    weights: np.ndarray | None = None,
    radius: float = RADIUS,
    reach: float = REACH,
    weighted: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Give each dangling molecule to the nearest cell, within reach, of its mock cell's most likely cluster.

    ``coordinates`` (molecules by 2 or 3 axes, in µm) cover the tile and a halo of ``radius``; ``dangling`` is a mask
    or indices of those to decide. ``centroids`` and ``clusters`` cover the tile and a halo of ``reach``, in the
    slide's order, which settles ties. Returns, for each molecule decided, a row of ``centroids`` or -1, and the
    posterior probability of the cluster under equal priors.
    """
    molecules = _as_3d(coordinates)
    queries = molecules[dangling]
    if not len(queries) or not len(centroids):
        return np.full(len(queries), -1, np.int64), np.zeros(len(queries), np.float32)
    counts = np.ones(len(molecules)) if weights is None else np.asarray(weights, float)
    order, bands = _sort_into_bands(molecules, radius)
    unit = (np.abs(model.loadings).max() or 1.0) / _LOADING_STEPS
    mock = _mock_cells(
        queries,
        bands,
        np.asarray(genes, np.uint32)[order],
        counts[order],
        np.ascontiguousarray(np.rint(model.loadings / unit)),
        float(radius),
        bool(weighted),
    )
    best, probability = _most_likely(model, mock * unit - model.offset)
    order, bands = _sort_into_bands(_as_3d(centroids), reach)
    return _nearest_of_cluster(queries, best, bands, order, np.asarray(clusters, np.int32), float(reach)), probability


def _sample_evenly(rows: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random sample, plus a few rows of each group so that none is lost."""
    if len(rows) <= _MAX_CELLS:
        return rows
    order = rng.permutation(len(rows))
    firsts = [order[groups[order] == group][:MAX_RANK] for group in np.unique(groups)]
    return rows[np.unique(np.concatenate([order[:_MAX_CELLS], *firsts]))]


def _most_likely(model: ClusterModel, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    fitted = np.flatnonzero(~np.isnan(model.means[:, 0])).astype(np.int32)
    factors = np.linalg.cholesky(model.covariances[fitted])
    whitening = np.ascontiguousarray(np.linalg.inv(factors).transpose(0, 2, 1), np.float32)
    log_scales = np.log(np.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)
    best, probability = _best_gaussian(
        np.ascontiguousarray(scores, np.float32), model.means[fitted].astype(np.float32), whitening, log_scales
    )
    return fitted[best], probability


def _as_3d(coordinates: np.ndarray) -> np.ndarray:
    padded = np.zeros((len(coordinates), 3))
    padded[:, : coordinates.shape[1]] = coordinates
    return padded


def _sort_into_bands(points: np.ndarray, radius: float) -> tuple[np.ndarray, tuple]:
    """Cut the second axis into bands and sort each along the first, so that a disc is a few runs of points."""
    low, height = points[:, 1].min(), radius / _BANDS_PER_RADIUS
    band = ((points[:, 1] - low) / height).astype(np.int64)
    along = points[:, 0] - points[:, 0].min()
    order = np.argsort(band * (2 * along.max() + 1) + along)
    starts = np.concatenate([[0], np.cumsum(np.bincount(band))])
    return order, (np.ascontiguousarray(points[order].T), starts, float(low), float(height))


@kernel
def _runs_near(query: np.ndarray, bands: tuple, radius: float, runs: np.ndarray) -> int:
    """Fill ``runs`` with the start and stop of the sorted points that may lie within the radius."""
    points, starts, low, height = bands
    margin = radius * 1.0001
    first = max(int((query[1] - margin - low) / height), 0)
    last = min(int((query[1] + margin - low) / height), len(starts) - 2)
    for band in range(first, last + 1):
        gap = max(abs(query[1] - low - (band + 0.5) * height) - height / 2, 0.0)
        chord = np.sqrt(max(margin**2 - gap**2, 0.0))
        for side in range(2):
            bound, start, stop = query[0] + (2 * side - 1) * chord, starts[band], starts[band + 1]
            while start < stop:
                middle = (start + stop) >> 1
                if points[0, middle] < bound:
                    start = middle + 1
                else:
                    stop = middle
            runs[band - first, side] = start
    return last + 1 - first


@kernel(error_model="numpy")
def _mock_cells(
    queries: np.ndarray,
    bands: tuple,
    genes: np.ndarray,
    counts: np.ndarray,
    loadings: np.ndarray,
    radius: float,
    weighted: bool,
) -> np.ndarray:
    """The weighted mean of the loadings of the genes around each query."""
    points = bands[0]
    mock = np.zeros((len(queries), loadings.shape[1]))
    runs = np.empty((2 * _BANDS_PER_RADIUS + 3, 2), np.int64)
    tally, present, weights = np.zeros(len(loadings)), np.empty(len(loadings) + 1, np.uint32), np.empty(len(genes))
    flat_within = np.float32(_NEAREST if weighted else radius) ** 2
    top = np.float32(_WEIGHT_STEPS * radius)
    for q in range(len(queries)):
        qx, qy, qz = queries[q, 0], queries[q, 1], queries[q, 2]
        n_present = 0
        for run in range(_runs_near(queries[q], bands, radius, runs)):
            near = slice(runs[run, 0], runs[run, 1])
            x, y, z, gene, count = points[0, near], points[1, near], points[2, near], genes[near], counts[near]
            for i in range(len(x)):
                squared = (x[i] - qx) ** 2 + (y[i] - qy) ** 2 + (z[i] - qz) ** 2
                weight = top / np.sqrt(max(np.float32(squared), flat_within))
                weights[i] = np.rint(weight * count[i]) * (squared <= radius * radius)
            for i in range(len(x)):
                present[n_present] = gene[i]
                n_present += (tally[gene[i]] == 0) & (weights[i] > 0)
                tally[gene[i]] += weights[i]
        total = 0.0
        for g in present[:n_present]:
            amount = tally[g]
            tally[g] = 0
            total += amount
            for axis in range(loadings.shape[1]):
                mock[q, axis] += amount * loadings[g, axis]
        for axis in range(loadings.shape[1]):
            mock[q, axis] /= max(total, 1.0)
    return mock


@kernel
def _best_gaussian(
    scores: np.ndarray, means: np.ndarray, whitening: np.ndarray, log_scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rows go through in blocks, along which the loops vectorise; a matrix product's rounding varies by row."""
    block, rank = 256, scores.shape[1]
    best, probability = np.zeros(len(scores), np.int32), np.empty(len(scores), np.float32)
    columns, centred = np.zeros((rank, block), np.float32), np.empty((rank, block), np.float32)
    white, energy = np.empty(block, np.float32), np.empty((len(means), block))
    for start in range(0, len(scores), block):
        n_rows = min(block, len(scores) - start)
        for i in range(n_rows):
            for a in range(rank):
                columns[a, i] = scores[start + i, a]
        for k in range(len(means)):
            energy[k] = log_scales[k]
            for a in range(rank):
                mean = means[k, a]
                for i in range(block):
                    centred[a, i] = columns[a, i] - mean
                    white[i] = 0
                for b in range(a + 1):
                    factor = whitening[k, b, a]
                    for i in range(block):
                        white[i] += factor * centred[b, i]
                for i in range(block):
                    energy[k, i] += 0.5 * white[i] * white[i]
        for i in range(n_rows):
            lowest, odds = 0, 0.0
            for k in range(len(means)):
                if energy[k, i] < energy[lowest, i]:
                    lowest = k
            for k in range(len(means)):
                odds += np.exp(energy[lowest, i] - energy[k, i])
            best[start + i], probability[start + i] = lowest, 1 / odds
    return best, probability


@kernel
def _nearest_of_cluster(
    queries: np.ndarray, wanted: np.ndarray, bands: tuple, rows: np.ndarray, clusters: np.ndarray, reach: float
) -> np.ndarray:
    points = bands[0]
    chosen = np.empty(len(queries), np.int64)
    runs = np.empty((2 * _BANDS_PER_RADIUS + 3, 2), np.int64)
    for q in range(len(queries)):
        nearest, least = -1, reach * reach
        for run in range(_runs_near(queries[q], bands, reach, runs)):
            for i in range(runs[run, 0], runs[run, 1]):
                if clusters[rows[i]] != wanted[q]:
                    continue
                squared = 0.0
                for axis in range(3):
                    squared += (points[axis, i] - queries[q, axis]) ** 2
                if squared < least or (squared == least and (nearest < 0 or rows[i] < nearest)):
                    nearest, least = rows[i], squared
        chosen[q] = nearest
    return chosen
