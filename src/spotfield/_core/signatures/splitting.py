"""Close relatives that the graph left in one state."""

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.counting import depths, without_gaps
from spotfield._core.vectors.groups import label_sums

_LEAST_UNITS, _MOST_UNITS, _MOST_GENES = 100, 1500, 1500
_LARGEST_RESIDUAL = 4.0  # so that one burst of one gene sets no direction
_POWER_STEPS = 25


def halved(counts: sparse.csr_matrix, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each state cut across the way in which its units differ most, other states' molecules aside.

    Of a large state only some units are cut, and the others get -1.
    """
    profiles, halves = frequencies(label_sums(counts, labels)), 2 * labels
    for state in np.flatnonzero(np.bincount(labels) >= _LEAST_UNITS):
        rows = np.flatnonzero(labels == state)
        halves[rows] = -1
        rows = rows[:: -(-len(rows) // _MOST_UNITS)]
        residuals = _residuals(counts[rows], profiles, state)
        direction = rng.standard_normal(residuals.shape[1], np.float32)
        for _ in range(_POWER_STEPS):
            direction = residuals.T @ (residuals @ direction)
            direction /= np.linalg.norm(direction) + np.float32(1e-20)
        halves[rows] = 2 * state + (residuals @ direction > 0)
    return without_gaps(halves)


def _residuals(counts: sparse.csr_matrix, profiles: np.ndarray, state: int) -> np.ndarray:
    """Pearson's, of the units of one state, less what a mixture of the states explains."""
    own, totals = profiles[state], depths(counts)[:, None]
    variance = own + 0.1 * profiles.mean(axis=0) + 3 / totals.sum()
    genes = np.argsort(-own / variance, kind="stable")[:_MOST_GENES]
    scale = variance[genes] ** -0.5
    residuals = (counts[:, genes].toarray() - totals * own[genes]) * scale / np.sqrt(totals)
    residuals = residuals.clip(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL).astype(np.float32)
    if len(genes) > 3 * len(profiles):  # on a small panel the states span everything
        basis = np.linalg.qr((profiles[:, genes] * scale).T)[0].astype(np.float32)
        residuals -= residuals @ basis @ basis.T
    return residuals - residuals.mean(axis=0)
