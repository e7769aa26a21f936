"""Cell types, and their number, from the data: too many clusters, refined on molecules and pruned."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies, unit_rows
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.signatures.learning import Learner, Signatures, likeliest
from spotfield._core.signatures.pruning import prune
from spotfield._core.signatures.training_sample import Patches
from spotfield._core.vectors.groups import centroids, label_sums

_MOST_CLUSTERS = 96
_VECTORS_A_CLUSTER = 20
_MOST_VECTORS = 40_000
_MOST_SPLITS = 3
_VECTORS_A_SPLIT = 2_000
# The more the cells of one type differ, the more two types must: by the square of their dispersion, in bits.
_MOST_DISPERSION = 0.2
_DIMENSIONS = 48
_LEAST_MOLECULES = 100


def usual_min_bits(n_genes: int, crowding: float) -> float:
    """The least that a molecule must say for its type to stay.

    The more genes, the more ways in which cells of one type differ by chance. And where cells have few molecules, a
    small difference tells no single cell's type, and would only cut a gradient into stretches.
    """
    return round(max(0.0015 * n_genes**0.3, min(0.0013 / crowding**2, 0.1)), 4)


def _principal_components(vectors: sparse.csr_matrix, n: int, rng: np.random.Generator) -> np.ndarray:
    """Of Pearson residuals under a multinomial, by subspace iteration that keeps the counts sparse."""
    totals = np.asarray(vectors.sum(axis=1)).ravel()
    overall = frequencies(np.asarray(vectors.sum(axis=0)).ravel())
    # The offset keeps single molecules of rare genes from making components of their own.
    gene_scale = (1 / np.sqrt(overall + 5 / totals.sum())).astype(np.float32)
    scaled = sparse.diags(totals**-0.5) @ vectors @ sparse.diags(gene_scale)
    rows, columns = np.sqrt(totals), overall * gene_scale
    n = min(n, *vectors.shape)
    axes = rng.standard_normal((vectors.shape[1], n), np.float32)
    with serial_blas():
        for _ in range(4):
            scores = scaled @ axes - np.outer(rows, columns @ axes)
            axes = np.linalg.qr(scaled.T @ scores - np.outer(columns, rows @ scores))[0].astype(np.float32)
        scores = scaled @ axes - np.outer(rows, columns @ axes)
        return scores @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1]


def _k_means(points: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """By angle. Seeds are drawn far from one another, which favours rare types."""
    points = unit_rows(points).astype(np.float32)
    centres, distance = [], np.ones(len(points))
    with serial_blas():
        for _ in range(k):
            weights = distance**4 + 1e-12
            centres.append(points[rng.choice(len(points), p=weights / weights.sum())])
            distance = np.minimum(distance, np.maximum(1 - points @ centres[-1], 0))
        labels = (points @ np.transpose(centres)).argmax(axis=1)
        for _ in range(8):
            labels = (points @ unit_rows(centroids(points, labels)).T).argmax(axis=1)
    return np.unique(labels, return_inverse=True)[1]


def _settle(learner: Learner, ratios: np.ndarray, min_bits: float, free_rounds: int) -> np.ndarray:
    """Relabel and prune until nothing goes, and return the ratios of the types that are left."""
    patches, n, calm = learner.patches, len(ratios), -free_rounds
    labels, _ = learner.label(ratios)
    while True:
        counts = patches.count(labels, n)
        if calm >= 0:
            fate = prune(counts, patches.contacts(labels, n), learner.overall, min_bits, _LEAST_MOLECULES)
            if len(kept := np.flatnonzero(fate == np.arange(n))) < n:
                numbers = np.append(np.where(fate < 0, -1, np.searchsorted(kept, fate)), -1).astype(np.int32)
                labels, n, calm = numbers[labels], len(kept), -1
                counts = patches.count(labels, n)
        calm += 1
        if calm > 1:
            return learner.estimate(counts.sum(axis=0))
        labels = learner.relabel(labels, counts)


def _split(vectors: sparse.csr_matrix, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cut each cluster across its first principal component and, if it is large, its second."""
    parts = 4 * labels
    for label in np.flatnonzero(np.bincount(labels) >= _VECTORS_A_CLUSTER):
        members = np.flatnonzero(labels == label)
        sides = _principal_components(vectors[members[:_VECTORS_A_SPLIT]], 4, rng)[:, :2] > 0
        parts[members[:_VECTORS_A_SPLIT]] += sides @ (1, 2 * (len(members) >= 5 * _VECTORS_A_CLUSTER))[: sides.shape[1]]
        parts[members[_VECTORS_A_SPLIT:]] = -1
    return np.unique(np.append(parts, -1), return_inverse=True)[1][:-1] - 1


def discover_types(
    vectors: sparse.csr_matrix, sample: Callable[[np.ndarray], Patches], min_bits: float, rng: np.random.Generator
) -> tuple[Signatures, float]:
    """Signatures from vectors on the scale of counts, and `min_bits` as it was raised where cells of a type vary.

    `sample` gives patches that include the places of the vectors whose positions it is given.
    """
    totals = np.asarray(vectors.sum(axis=1)).ravel()
    # Most faint maxima are a few background molecules.
    typical = np.sum(totals**2) / totals.sum()
    rows = np.flatnonzero(totals >= 0.25 * typical)
    rows = rng.permutation(rows)[:_MOST_VECTORS]
    vectors = vectors[rows]
    k = int(np.clip(len(rows) // _VECTORS_A_CLUSTER, 2, _MOST_CLUSTERS))
    labels = _k_means(_principal_components(vectors, _DIMENSIONS, rng), k, rng)
    examples = np.concatenate([np.flatnonzero(labels == label)[:4] for label in range(labels.max() + 1)])
    learner = Learner(sample(rows[examples]))

    learner.weigh_genes(learner.label(learner.estimate(label_sums(vectors, labels)))[0])
    weighted = vectors @ sparse.diags(learner.weights)
    min_bits = max(min_bits, min(max(learner.dispersion, 0), _MOST_DISPERSION) ** 2)
    ratios = _settle(learner, learner.estimate(label_sums(weighted, labels)), min_bits, 2)
    # Related types that started in one cluster come apart once the others are out of the way.
    for _ in range(_MOST_SPLITS if len(ratios) <= _MOST_CLUSTERS // 2 else 0):
        labels = _split(weighted, likeliest(vectors, Signatures(ratios, learner.weights))[0], rng)
        again = _settle(learner, learner.estimate(label_sums(weighted, labels)), min_bits, 4)
        gained = len(again) - len(ratios)
        ratios = again if gained >= 0 else ratios
        if gained <= 0 or len(ratios) > _MOST_CLUSTERS // 2:
            break
    return Signatures(ratios, learner.weights), min_bits
