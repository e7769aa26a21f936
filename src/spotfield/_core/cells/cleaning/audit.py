"""How much of a leak is left, judged on counts alone: a source's genes should not rise where it is near."""

import numpy as np
from scipy import sparse

from spotfield._core.cells.cleaning.census import Census
from spotfield._core.cells.cleaning.lineages import CellSample
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.counting import depths, one_hot


def shares_left(
    before: sparse.csr_matrix,
    after: sparse.csr_matrix,
    census: Census,
    lineages: np.ndarray,
    profiles: np.ndarray,
    sample: CellSample,
) -> np.ndarray:
    """Targets by sources: the rise of the source's genes with its share of the neighbours, after over before."""
    n = len(profiles)
    exposure = frequencies((sample.around @ (sparse.diags(census.sizes) @ one_hot(lineages, n))).toarray())
    left = np.zeros((n, n))
    for target in np.unique(lineages[sample.rows]):
        members = np.flatnonzero(lineages[sample.rows] == target)
        contrasts = (profiles - profiles[target]) / (profiles + profiles[target])
        rises = []
        for counts in before[sample.rows[members]], after[sample.rows[members]]:
            weights = depths(counts)
            centred = exposure[members] - weights @ exposure[members] / max(weights.sum(), 1e-9)
            rises.append(((counts @ contrasts.T) * centred).sum(axis=0))
        left[target] = np.clip(rises[1] / np.maximum(rises[0], 1e-9), 0, 1)
    return left
