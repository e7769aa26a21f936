"""Candidates for new states. They are made freely, since `pruning` removes those that the genes do not confirm."""

import numpy as np
from scipy import sparse

from spotfield._core.model.counting import depths, without_gaps
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.cores import on_cores
from spotfield._core.vectors.groups import k_means, label_sums, nearest_centroid
from spotfield._core.vectors.neighbors import principal_axes

_UNITS_PER_PART, _MOST_PARTS = 40, 8
_MOST_UNITS, _MOST_GENES = 1500, 1500  # of one state that are looked at
_LARGEST_RESIDUAL = 4.0  # so that one burst of one gene sets no direction
_MEMBER_NATS = 2.0  # of evidence from a known type's markers that make a unit a candidate for it


def look_inside(counts: sparse.csr_array, labels: np.ndarray, seed: int) -> np.ndarray:
    """Each state cut into parts, by the ways in which its own units differ. Units that were not looked at get -1.

    What tells subtypes apart is drowned when all units are compared at once.
    """
    profiles = frequencies(label_sums(counts, labels))
    scale = 2 if len(profiles) == 1 else 1  # the whole tissue has more kinds than any state

    def cut(state: int) -> tuple[np.ndarray, np.ndarray]:
        rng, rows = np.random.default_rng([seed, state]), np.flatnonzero(labels == state)
        n_parts = min(2 + len(rows) // _UNITS_PER_PART, scale * _MOST_PARTS)
        rows = rows[:: 1 + len(rows) // (scale**2 * _MOST_UNITS)]
        residuals = _residuals(counts[rows], profiles, profiles[state])
        points = residuals @ principal_axes(residuals, n_parts, rng)
        return rows, nearest_centroid(points, k_means(points, n_parts, rng))

    parts = np.full(len(labels), -1)
    for state, (rows, part) in enumerate(on_cores(cut, range(len(profiles)))):
        parts[rows] = state * _MOST_PARTS + part
    return without_gaps(parts)


def _residuals(counts: sparse.csr_array, profiles: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Pearson's, of the units of one state, less what a mixture of the states explains."""
    totals = depths(counts)[:, None]
    variance = own + 0.1 * profiles.mean(axis=0) + 3 / totals.sum()
    genes = np.argsort(-own / variance, kind="stable")[:_MOST_GENES]
    scale = (variance[genes] ** -0.5).astype(np.float32)
    residuals = (counts[:, genes].toarray() - totals * own[genes].astype(np.float32)) * scale / np.sqrt(totals)
    residuals = residuals.clip(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
    if len(genes) > 3 * len(profiles):  # on a small panel the states span everything
        basis = np.linalg.qr((profiles[:, genes] * scale).T)[0].astype(np.float32)
        residuals -= residuals @ basis @ basis.T
    return residuals - residuals.mean(axis=0)


def look_for(counts: sparse.csr_array, labels: np.ndarray, markers: np.ndarray) -> np.ndarray:
    """Labels with a further state for each set of `markers`: the units that have far more of them than their state."""
    profiles, sets = frequencies(label_sums(counts, labels)), sparse.csr_array(markers.T.astype(np.float32))
    seen = (counts @ sets).tocoo()
    expected = depths(counts)[seen.row] * (profiles @ sets)[labels[seen.row], seen.col]
    nats = seen.data * (np.log(seen.data / expected) - 1) + expected
    nats *= seen.data > np.maximum(expected, 1.5)  # or each stray molecule would make a candidate
    order, proposed = np.argsort(nats, kind="stable")[np.count_nonzero(nats <= _MEMBER_NATS) :], labels.copy()
    proposed[seen.row[order]] = len(profiles) + seen.col[order]  # the most surprising comes last, and stays
    return without_gaps(proposed)
