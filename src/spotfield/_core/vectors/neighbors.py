"""Exact nearest neighbours of expression vectors, their shared-neighbour graph and its communities."""

import random
from typing import Literal

import numpy as np
from scipy import linalg, sparse

from spotfield._core.runtime.arrays import row_blocks, standardize, unit_rows
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.threads import PROCESS_STATE, serial_blas

Metric = Literal["correlation", "euclidean"]

_PCA_ROWS = 5_000
_EXACT_COLUMNS = 480  # beyond which a random projection is faster
_SPARE_AXES, _POWER_STEPS = 8, 4


def principal_axes(
    matrix: np.ndarray | sparse.csr_array, n_axes: int, rng: np.random.Generator, centre: np.ndarray | None = None
) -> np.ndarray:
    """Columns by axes, the strongest first, of the rows less any `centre`. A wide matrix stays sparse."""
    centre = np.zeros(matrix.shape[1], np.float32) if centre is None else centre
    with serial_blas():
        if matrix.shape[1] <= _EXACT_COLUMNS:
            rows = (matrix.toarray() if sparse.issparse(matrix) else matrix) - centre
            return linalg.eigh(rows.T @ rows)[1][:, ::-1][:, :n_axes].copy()
        axes = rng.standard_normal((matrix.shape[1], min(n_axes + _SPARE_AXES, *matrix.shape)), np.float32)
        for _ in range(_POWER_STEPS):
            scores = matrix @ axes - centre @ axes
            axes = np.linalg.qr(matrix.T @ scores - np.outer(centre, scores.sum(axis=0)))[0]
        scores = matrix @ axes - centre @ axes
        return axes @ linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :n_axes]


def embed(vectors: np.ndarray, *, metric: Metric, n_components: int = 50, rng: np.random.Generator) -> np.ndarray:
    """Points, in at most ``n_components`` dimensions, whose Euclidean distances rank pairs as ``metric`` does."""
    vectors = np.asarray(vectors, np.float32)
    n_rows, n_genes = vectors.shape
    # Two genes always correlate at ±1, which would say nothing.
    correlate = metric == "correlation" and n_genes > 2
    center = 0 if correlate else vectors.mean(axis=0)

    def prepare(rows: slice | np.ndarray) -> np.ndarray:
        return standardize(vectors[rows]) if correlate else vectors[rows] - center

    if n_genes <= n_components:
        return prepare(slice(None))
    sample = np.sort(rng.choice(n_rows, min(n_rows, max(_PCA_ROWS, 20_000_000 // n_genes)), replace=False))
    axes = principal_axes(prepare(sample), n_components, rng)
    with serial_blas():
        points = np.concatenate([prepare(rows) @ axes for rows in row_blocks(n_rows, n_genes)])
    return unit_rows(points) if correlate else points


@kernel
def _keep_nearest(products: np.ndarray, half_norms: np.ndarray, first_row: int, nearest: np.ndarray) -> None:
    k = nearest.shape[1]
    best = np.empty(k, np.float32)
    for row in range(products.shape[0]):
        for slot in range(k):
            best[slot] = np.inf
        best[0] = -np.inf
        nearest[row, 0] = first_row + row
        worst = best[k - 1]
        for column in range(products.shape[1]):
            distance = half_norms[column] - products[row, column]
            if distance < worst and column != first_row + row:
                slot = k - 1
                while best[slot - 1] > distance:
                    best[slot] = best[slot - 1]
                    nearest[row, slot] = nearest[row, slot - 1]
                    slot -= 1
                best[slot] = distance
                nearest[row, slot] = column
                worst = best[k - 1]


def nearest_neighbors(points: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Each point's nearest points by Euclidean distance, in order and starting with itself."""
    points = np.ascontiguousarray(points, np.float32)
    half_norms = np.einsum("ij,ij->i", points, points) / 2
    nearest = np.zeros((len(points), min(n_neighbors, len(points))), np.int32)
    columns = points.T.copy()
    with serial_blas():
        for rows in row_blocks(len(points), len(points)):
            _keep_nearest(points[rows] @ columns, half_norms, rows.start, nearest[rows])
    return nearest


def neighbor_matrix(nearest: np.ndarray, values: np.ndarray) -> sparse.csr_array:
    """A square matrix with ``values`` at each row's ``nearest`` columns."""
    n, k = nearest.shape
    return sparse.csr_array((values.ravel(), nearest.ravel(), np.arange(0, n * k + 1, k, np.int32)), (n, n))


def shared_neighbor_graph(points: np.ndarray, n_neighbors: int = 20, prune: float = 1 / 15) -> sparse.coo_array:
    """Jaccard similarities of the points' neighbourhoods, each pair once, without those under ``prune``.

    ``points`` come from :func:`embed`, which sets the metric.
    """
    nearest = nearest_neighbors(points, n_neighbors)
    adjacency = neighbor_matrix(nearest, np.ones(nearest.shape, np.float32))
    shared = (adjacency @ adjacency.T).tocoo()
    jaccard = shared.data / (2 * nearest.shape[1] - shared.data)
    keep = (shared.row < shared.col) & (jaccard >= prune)
    return sparse.coo_array((jaccard[keep], (shared.row[keep], shared.col[keep])), shared.shape)


def communities(
    graph: sparse.coo_array, *, method: str = "louvain", resolution: float = 1.0, rng: np.random.Generator
) -> np.ndarray:
    """The community of each node by ``"louvain"`` or ``"leiden"``; a higher resolution gives more of them."""
    import igraph

    network = igraph.Graph(graph.shape[0])
    network.add_edges(zip(graph.row.tolist(), graph.col.tolist(), strict=True))
    weights = graph.data.tolist()
    with PROCESS_STATE:
        igraph.set_random_number_generator(random.Random(int(rng.integers(2**31))))
        try:
            if method == "leiden":
                found = network.community_leiden("modularity", weights=weights, resolution=resolution)
            else:
                found = network.community_multilevel(weights=weights, resolution=resolution)
        finally:
            igraph.set_random_number_generator(random)  # igraph's default; it has no getter
    return np.asarray(found.membership)
