"""How much leaked, and how much of that is left: a source's genes should no longer rise where it is near."""

import numpy as np
from scipy import sparse

from spotfield._core.cells.cleaning.model import Model
from spotfield._core.model.counting import depths
from spotfield._core.model.evidence import neighbors_of
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.vectors.groups import label_sums

_MOST_CELLS = 20_000  # a type of 1 cell in 500 then has 40


def _rises(counts: sparse.csr_array, contrasts: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """By source, the covariance over molecules of its share of the neighbours with how typical of it the gene is."""
    weights = depths(counts)
    centred = exposure - weights @ exposure / max(weights.sum(), 1e-9)
    return ((counts @ contrasts.T) * centred).sum(axis=0)


def audit(
    before: sparse.csr_array, after: sparse.csr_array, by_source: sparse.csr_array, model: Model
) -> tuple[np.ndarray, np.ndarray]:
    """Targets by sources: the share of molecules that the model finds foreign, and the part that the counts retain."""
    lineages, sizes, profiles = model.lineages, model.summary.sizes, model.leaks.profiles
    n = len(profiles)
    shares = label_sums(by_source, lineages, n) / np.maximum(np.bincount(lineages, sizes, n), 1e-9)[:, None]
    filled = np.flatnonzero(sizes > 0)
    rows = filled[np.argsort(model.summary.draws(0)[filled], kind="stable")[:_MOST_CELLS]]
    nearest = filled[neighbors_of(model.summary.centres[filled], model.summary.centres[rows])]
    exposure, left = np.zeros((len(rows), n)), np.zeros_like(shares)
    np.add.at(exposure, (np.arange(len(rows))[:, None], lineages[nearest]), sizes[nearest])
    for target in np.unique(lineages[rows]):
        members = lineages[rows] == target
        contrasts = (profiles - profiles[target]) / (profiles + profiles[target])
        rises = [_rises(counts[rows[members]], contrasts, frequencies(exposure[members])) for counts in (before, after)]
        left[target] = np.clip(rises[1] / np.maximum(rises[0], 1e-9), 0, 1)
    return shares, shares * left
