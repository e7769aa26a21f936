"""How much leaked, and how much of that is left: a source's genes should no longer rise where it is near."""

import numpy as np
from scipy import sparse

from spotfield._core.cells.cleaning.cell_sample import CellSample
from spotfield._core.cells.cleaning.model import Model
from spotfield._core.signatures.counting import depths
from spotfield._core.vectors.groups import label_sums


def _rises(counts: sparse.csr_matrix, contrasts: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """By source, the covariance over molecules of its share of the neighbours with how typical of it the gene is."""
    weights = depths(counts)
    centred = exposure - weights @ exposure / max(weights.sum(), 1e-9)
    return ((counts @ contrasts.T) * centred).sum(axis=0)


def audit(
    before: sparse.csr_matrix, after: sparse.csr_matrix, by_source: sparse.csr_matrix, model: Model, sample: CellSample
) -> tuple[np.ndarray, np.ndarray]:
    """Targets by sources: the share of molecules that the model finds foreign, and the part that the counts retain."""
    lineages, sizes, profiles = model.lineages, model.census.sizes, model.leaks.profiles
    n = len(profiles)
    shares = label_sums(by_source, lineages, n) / np.maximum(np.bincount(lineages, sizes, n), 1e-9)[:, None]
    exposure = sample.exposure(lineages, n)
    left = np.zeros_like(shares)
    for target in np.unique(lineages[sample.rows]):
        members = lineages[sample.rows] == target
        contrasts = (profiles - profiles[target]) / (profiles + profiles[target])
        rises = [_rises(counts[sample.rows[members]], contrasts, exposure[members]) for counts in (before, after)]
        left[target] = np.clip(rises[1] / np.maximum(rises[0], 1e-9), 0, 1)
    return shares, shares * left
