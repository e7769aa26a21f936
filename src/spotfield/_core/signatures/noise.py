"""How far units of one state differ for reasons that make no new state."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.counting import depths
from spotfield._core.vectors.groups import label_sums

_DRIFT_PAIRS, _DRIFT_GAP, _DRIFT_REACH = 10_000, 2.5, 8.0  # the gap and reach are in spacings


def gene_weights(counts: sparse.csr_matrix, labels: np.ndarray) -> np.ndarray:
    """Counting noise over each gene's variance among units of one label (quasi-Poisson). Takes plain counts."""
    pooled = label_sums(counts, labels)
    profiles = frequencies(pooled)
    squares = counts.power(2).T @ (1 / depths(counts)) - (pooled * profiles).sum(axis=0)
    expected = (np.bincount(labels) - 1) @ (profiles * (1 - profiles))
    return np.minimum((expected + 1e-9) / (np.maximum(squares, 0) + 1e-9), 1).astype(np.float32)


def weights_by_abundance(weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """As much weight in all, shared out as under a negative binomial: the commoner a gene, the less it gets.

    These suit types from elsewhere. Clusters of the slide itself take up much of the common genes' variance.
    """
    overall = frequencies(totals + 0.5)
    dispersion = np.quantile((1 / weights - 1) / overall, 0.5, weights=overall, method="inverted_cdf")
    shape = 1 / (1 + dispersion * overall)
    return np.minimum(shape * (weights @ overall) / (shape @ overall), 1).astype(np.float32)


def measure_drift(counts: sparse.csr_matrix, labels: np.ndarray, places: np.ndarray, spacing: float) -> float:
    """How far a state's profile in one place lies from its mean: fields of view, gradients and surroundings.

    It is the covariance of two units of one state that are near, but too far apart to be one cell.
    """
    rows = np.arange(0, len(labels), 1 + len(labels) // _DRIFT_PAIRS)
    gaps, near = KDTree(places).query(places[rows], 40, distance_upper_bound=_DRIFT_REACH * spacing)
    fits = (np.append(labels, -1)[near] == labels[rows, None]) & (gaps > _DRIFT_GAP * spacing)
    rows, partners = rows[fits.any(axis=1)], near[np.arange(len(rows)), fits.argmax(axis=1)][fits.any(axis=1)]
    pooled, states, a, b = label_sums(counts, labels), labels[rows], counts[rows], counts[partners]
    profiles, m, n = frequencies(pooled), depths(a), depths(b)
    # The sum of (a - m p)(b - n p) by state and gene, multiplied out so that it stays sparse.
    products = label_sums(a.multiply(b).tocsr(), states, len(pooled))
    products -= label_sums((sparse.diags(n) @ a + sparse.diags(m) @ b).tocsr(), states, len(pooled)) * profiles
    products += np.bincount(states, m * n, len(pooled))[:, None] * profiles**2
    total = (products / (profiles + 0.1 * frequencies(pooled.sum(axis=0) + 0.5))).sum()
    return max(float(total / max(m @ n, 1e-9)), 0.0)


def measure_scatter(weights: np.ndarray, overall: np.ndarray, depth: float) -> float:
    """A unit's variance beyond counting noise, over the genes that it is likely to show, in chi² a molecule."""
    return float((1 - weights) @ -np.expm1(-overall * depth / weights) / depth)
