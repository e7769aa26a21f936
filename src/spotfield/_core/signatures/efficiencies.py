"""How well each sample, or each part of one, detects each gene."""

import numpy as np
from scipy import sparse

from spotfield._core.signatures.counting import depths
from spotfield._core.vectors.groups import label_sums


def fit_efficiencies(counts: sparse.csr_matrix, groups: np.ndarray, labels: np.ndarray, variance: float) -> np.ndarray:
    """Groups by genes, under a gamma prior of this `variance` around 1.

    A count is depth(group, state) × profile(state, gene) × efficiency(group, gene), so only shared states tell.
    """
    by_group, by_state = label_sums(counts, groups), label_sums(counts, labels)
    depth = totals = sparse.coo_matrix((depths(counts), (groups, labels))).toarray()
    efficiencies = np.ones_like(by_group)
    for _ in range(10):
        profiles = (by_state + 1e-9) / (depth.T @ efficiencies + 1e-9)
        depth = totals / (efficiencies @ profiles.T)
        efficiencies = (by_group * variance + 1) / (depth @ profiles * variance + 1)
    return efficiencies
