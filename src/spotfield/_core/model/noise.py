"""How far units of one state differ for reasons that make no new state."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from spotfield._core.model.counting import depths
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.vectors.groups import label_sums

_DRIFT_PAIRS = 10_000
#: In spacings: units this far apart are in one place, but too far apart to be one cell.
_DRIFT_GAPS = 2.5, 8.0
_SAMPLE_VARIANCE = 0.25  # the prior's, of a gene's efficiency from sample to sample


def measure_dispersion(counts: sparse.csr_array, labels: np.ndarray) -> np.ndarray:
    """By gene, its variance among the units of a state over that of counting, and at least 1."""
    pooled = label_sums(counts, labels)
    profiles = frequencies(pooled)
    squares = counts.power(2).T @ (1 / depths(counts)) - (pooled * profiles).sum(axis=0)
    expected = (np.bincount(labels) - 1) @ (profiles * (1 - profiles))
    return np.maximum((squares + 1e-9) / (expected + 1e-9), 1)


def measure_drift(counts: sparse.csr_array, labels: np.ndarray, places: np.ndarray, spacing: float) -> float:
    """How far a state's profile in one place lies from its mean, in chi² a molecule.

    Fields of view, gradients and surroundings cause it. It is the covariance of two nearby units of one state.
    """
    rows = np.arange(0, len(labels), 1 + len(labels) // _DRIFT_PAIRS)
    gaps, near = KDTree(places).query(places[rows], 40, distance_upper_bound=_DRIFT_GAPS[1] * spacing)
    fits = (np.append(labels, -1)[near] == labels[rows, None]) & (gaps > _DRIFT_GAPS[0] * spacing)
    partners = near[np.arange(len(rows)), fits.argmax(axis=1)][fits.any(axis=1)]
    rows = rows[fits.any(axis=1)]
    pooled, states = label_sums(counts, labels), labels[rows]
    profiles, a, b = frequencies(pooled), counts[rows], counts[partners]
    m, n = depths(a), depths(b)
    # The sum of (a - m p)(b - n p) by state and gene, multiplied out so that it stays sparse.
    products = label_sums(a * b, states, len(pooled))
    products -= label_sums(a * n[:, None] + b * m[:, None], states, len(pooled)) * profiles
    # The second term makes up for a mean that was taken from these very units.
    squares = profiles**2 + profiles / pooled.sum(axis=1, keepdims=True).clip(1)
    products += np.bincount(states, m * n, len(pooled))[:, None] * squares
    total = (products / (profiles + 0.1 * frequencies(pooled.sum(axis=0) + 0.5))).sum()
    return max(float(total / max(m @ n, 1e-9)), 0.0)


def fit_efficiencies(counts: sparse.csr_array, samples: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Samples by genes: how well each sample detects each gene, under a gamma prior around 1.

    A count is depth(sample, state) × profile(state, gene) × efficiency(sample, gene), so only shared states tell.
    """
    by_sample, by_state = label_sums(counts, samples), label_sums(counts, labels)
    depth = totals = sparse.coo_array((depths(counts), (samples, labels))).toarray()
    efficiencies = np.ones_like(by_sample)
    for _ in range(10):
        profiles = (by_state + 1e-9) / (depth.T @ efficiencies + 1e-9)
        depth = totals / (efficiencies @ profiles.T)
        efficiencies = (by_sample * _SAMPLE_VARIANCE + 1) / (depth @ profiles * _SAMPLE_VARIANCE + 1)
    return efficiencies
