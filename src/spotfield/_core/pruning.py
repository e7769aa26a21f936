"""Which clusters are only duplicates or mixtures of others.

Distances are products of two halves of the counts, so sampling noise adds nothing to them on average, and one
threshold serves any panel and any cluster size.
"""

from typing import NamedTuple

import numpy as np

from spotfield._core.neighbors import serial_blas

_MIXING_STEPS = 3


class Distinctness(NamedTuple):
    bits: np.ndarray  # what a molecule of each cluster says that the nearest mixture of the candidates does not
    error: np.ndarray  # its standard error
    mixtures: np.ndarray  # clusters by candidates


def frequencies(counts: np.ndarray) -> np.ndarray:
    """Counts over their sum along the last axis; zeros stay zeros."""
    return counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-30)


def _nearest_mixtures(own: np.ndarray, cross: np.ndarray, gram: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """A few Frank-Wolfe steps, from inner products: cluster with itself, with candidates, and among candidates."""
    rows, squares = np.arange(len(own)), np.diag(gram)
    weights = np.zeros(cross.shape)
    weights[rows, np.where(allowed, squares - 2 * cross, np.inf).argmin(axis=1)] = 1
    for _ in range(_MIXING_STEPS):
        with_mixture = weights @ gram
        mixture_square = (with_mixture * weights).sum(axis=1, keepdims=True)
        pull = cross - with_mixture - (cross * weights).sum(axis=1, keepdims=True) + mixture_square
        length = np.maximum(squares - 2 * with_mixture + mixture_square, 1e-3)
        steps = np.where(allowed, np.clip(pull / length, 0, 1), 0)
        best = (steps * (2 * pull - steps * length)).argmax(axis=1)
        weights *= 1 - steps[rows, best, None]
        weights[rows, best] += steps[rows, best]
    return weights


def distinctness(
    clusters: np.ndarray, candidates: np.ndarray, overall: np.ndarray, allowed: np.ndarray
) -> Distinctness:
    """How far each cluster is from mixtures of its `allowed` candidates. Both are counts by half, row and gene."""
    (a, b), (candidate_a, candidate_b) = frequencies(clusters), frequencies(candidates)
    scale = (1 / overall).astype(np.float32)
    with serial_blas():
        gram = (candidate_a * scale) @ candidate_b.T
        cross = ((a * scale) @ candidate_b.T + (b * scale) @ candidate_a.T) / 2
        mixtures = _nearest_mixtures((a * scale * b).sum(axis=1), cross, (gram + gram.T) / 2, allowed)
        weights = mixtures.astype(np.float32)
        # Pooling by size keeps the variance independent of the difference.
        variance = 0.9 * frequencies(clusters.sum(axis=0) + weights @ candidates.sum(axis=0)) + 0.1 / scale
        terms = (a - weights @ candidate_a) * (b - weights @ candidate_b) / variance / np.float32(2 * np.log(2))
    # A few strong markers are signal; the negative terms show the noise.
    noise = np.minimum(terms, 0)
    return Distinctness(terms.sum(axis=1), np.sqrt(2 * (noise**2).sum(axis=1)), mixtures)


def prune(counts: np.ndarray, overall: np.ndarray, min_bits: float, min_size: float) -> np.ndarray:
    """For each cluster, itself if it stays, the cluster that it duplicates, or -1 if it is a mixture.

    A cluster that explains another is not judged in the same round, or both twins would go.
    """
    n, sizes = counts.shape[1], counts.sum(axis=(0, 2))
    fate = np.where(sizes >= min(min_size, sizes.max()), np.arange(n), -1)
    # Background has the overall frequencies, and dilutes the edges of every cell.
    background = np.broadcast_to(overall.astype(np.float32) * sizes.mean() / 2, (2, 1, len(overall)))
    allowed = np.append(fate >= 0, True) & ~np.eye(n, n + 1, dtype=bool)
    found = distinctness(counts, np.concatenate([counts, background], axis=1), overall, allowed)
    margin = found.bits - 2 * found.error - min_bits
    # The overall frequencies are mostly those of a dominant type, which they must not explain away.
    margin[(sizes > 0.5 * sizes.sum()) | (sizes == sizes.max()) & (found.mixtures[:, n] > 0.3)] = 1
    settled = fate < 0
    for cluster in sorted(
        np.flatnonzero(margin < 0), key=lambda one: margin[one] + min_bits * sizes[one] / sizes.max()
    ):
        parts = np.flatnonzero(found.mixtures[cluster, :n] > 0.15)
        if not settled[cluster] and (fate[parts] == parts).all():
            fate[cluster] = parts[0] if len(parts) == 1 and found.mixtures[cluster, parts[0]] > 0.6 else -1
            settled[parts] = True
    return fate
