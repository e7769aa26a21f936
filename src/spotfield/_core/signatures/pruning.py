"""Which clusters are only duplicates, mixtures or parts of others.

Distances are products of two halves of the counts, so sampling noise adds nothing to them on average, and one
threshold serves any cluster size.
"""

from typing import NamedTuple

import numpy as np

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.threads import serial_blas

_MIXING_STEPS = 5
_ROUND_SHARE = 4  # a round removes one cluster in this many, so that the rest can grow before they are judged
_FEW_MOLECULES = 5  # genes with fewer than this in a cluster are mostly noise, and weigh less
# Cells of one type differ, and a cluster can collect cells whose quirks agree. Its distance is then small beside its
# noise. The usable distance, which is what the best shrunken estimate would gain, must reach this share of the least.
_USABLE_SHARE = 0.4
# Two clusters are the inside and the rim of the same cells if they swap this freely within a few µm and are this close.
_SAME_CELL_AGREEMENT, _SAME_CELL_BITS = 0.35, 0.15


class Distinctness(NamedTuple):
    bits: np.ndarray  # what a molecule of each cluster says that the nearest mixture of the candidates does not
    error: np.ndarray  # its standard error
    usable: np.ndarray  # how much of it these counts can deliver
    mixtures: np.ndarray  # clusters by candidates


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)


def _nearest_mixtures(
    own: np.ndarray, candidates: np.ndarray, precision: np.ndarray, allowed: np.ndarray
) -> np.ndarray:
    """A few Frank-Wolfe steps for all clusters at once, each under its own `precision` of the genes."""

    def with_candidates(halves: np.ndarray) -> np.ndarray:
        return ((halves[0] * precision) @ candidates[1].T + (halves[1] * precision) @ candidates[0].T) / 2

    rows = np.arange(len(precision))
    squares, with_own = precision @ (candidates[0] * candidates[1]).T, with_candidates(own)
    best = np.where(allowed, squares - 2 * with_own, np.inf).argmin(axis=1)
    weights = np.zeros(allowed.shape, np.float32)
    weights[rows, best] = 1
    with_mixture = with_candidates(candidates[:, best])
    for _ in range(_MIXING_STEPS):
        mixture_square = _dots(with_mixture, weights)[:, None]
        pull = with_own - with_mixture - _dots(with_own, weights)[:, None] + mixture_square
        length = np.maximum(squares - 2 * with_mixture + mixture_square, 1e-3)
        # A negative step takes weight away from a candidate that has some.
        steps = np.clip(pull / length, -weights / np.maximum(1 - weights, 1e-6), 1) * (allowed & (weights < 1))
        best = (steps * (2 * pull - steps * length)).argmax(axis=1)
        step = steps[rows, best, None]
        weights *= 1 - step
        weights[rows, best] += step[:, 0]
        with_mixture += step * (with_candidates(candidates[:, best]) - with_mixture)
    return weights.clip(0)


def distinctness(
    clusters: np.ndarray, candidates: np.ndarray, overall: np.ndarray, allowed: np.ndarray
) -> Distinctness:
    """How far each cluster is from mixtures of its `allowed` candidates. Both are counts by half, row and gene."""
    own, others, pooled = frequencies(clusters), frequencies(candidates), clusters.sum(axis=0)
    floor = 0.1 * overall.astype(np.float32) + _FEW_MOLECULES / np.maximum(pooled.sum(axis=1, keepdims=True), 1)
    with serial_blas():
        mixtures = _nearest_mixtures(own, others, 1 / (frequencies(pooled) + floor), allowed)
        a, b = own - mixtures @ others
        # Pooling by size keeps the variance independent of the difference.
        variance = 0.9 * frequencies(pooled + mixtures @ candidates.sum(axis=0)) + floor
    precision = np.float32(0.5 / np.log(2)) / variance
    terms = a * b * precision
    bits, with_noise = terms.sum(axis=1), _dots(a * a + b * b, precision) / 2
    # A few strong markers are signal; the negative terms show the noise.
    noise = np.minimum(terms, 0)
    usable = np.maximum(bits, 0) ** 2 / np.maximum(with_noise, 1e-9)
    return Distinctness(bits, np.sqrt(2 * _dots(noise, noise)), usable, mixtures)


def prune(
    counts: np.ndarray, contacts: np.ndarray, overall: np.ndarray, min_bits: float, min_size: float
) -> np.ndarray:
    """For each cluster, itself if it stays, the cluster that it joins, or -1 if it is a mixture.

    `contacts` counts the pairs of labels a few µm apart. A cluster that explains another is not judged in the same
    round, or both twins would go.
    """
    n, sizes = counts.shape[1], counts.sum(axis=(0, 2))
    fate = np.where(sizes >= min(min_size, sizes.max()), np.arange(n), -1)
    # Background has the overall frequencies, and dilutes the edges of every cell.
    background = np.broadcast_to(overall.astype(np.float32) * sizes.mean() / 2, (2, 1, len(overall)))
    allowed = np.append(fate >= 0, True) & ~np.eye(n, n + 1, dtype=bool)
    # Among many small, noisy clusters some would seem to explain anything.
    allowed[:, :n] &= sizes >= np.minimum(sizes[:, None] / 2, 10 * len(overall))
    found = distinctness(counts, np.concatenate([counts, background], axis=1), overall, allowed)
    strength = np.minimum(found.bits - found.error, found.usable / _USABLE_SHARE) / min_bits
    # The overall frequencies are mostly those of a dominant type, which they must not explain away.
    strength[(sizes == sizes.max()) & (found.mixtures[:, n] > 0.3)] = np.inf

    nearest, rows = found.mixtures[:, :n].argmax(axis=1), np.arange(n)
    own, theirs, across = np.diag(contacts), np.diag(contacts)[nearest], contacts[rows, nearest]
    agreement = (own * theirs - across**2) / np.maximum((own + across) * (theirs + across), 1)
    same_cells = (agreement < _SAME_CELL_AGREEMENT) & (found.bits < _SAME_CELL_BITS) & (nearest != rows)

    settled = fate < 0
    doubtful = np.flatnonzero((strength < 1) | same_cells)
    for cluster in doubtful[np.argsort((strength + sizes / sizes.max())[doubtful], kind="stable")]:
        if np.count_nonzero(fate != rows) > n // _ROUND_SHARE:
            break
        parts = np.flatnonzero(found.mixtures[cluster, :n] > 0.15)
        if not settled[cluster] and (fate[parts] == parts).all():
            fate[cluster] = parts[0] if len(parts) == 1 and found.mixtures[cluster, parts[0]] > 0.6 else -1
            settled[parts] = True
    return fate
