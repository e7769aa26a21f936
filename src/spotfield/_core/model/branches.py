"""Reading a tree of states, which is a SciPy linkage: its levels, its branches and the order of its leaves."""

import numpy as np
from scipy.cluster.hierarchy import leaves_list

from spotfield._core.vectors.groups import number_by_size


def level(merges: np.ndarray, n_types: int, sizes: np.ndarray) -> np.ndarray:
    """Each state's type where the tree has `n_types` branches, numbered from the largest."""
    n = len(merges) + 1
    nodes = np.arange(n)
    for step in range(n - n_types):
        nodes[np.isin(nodes, merges[step, :2])] = n + step
    return number_by_size(np.unique(nodes, return_inverse=True)[1], weights=sizes)


def halves(merges: np.ndarray, members: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For some states, the branch in which each lies at the highest fork between them, from 0 for the larger."""
    for n_types in range(2, len(merges) + 2):
        branches = np.unique(level(merges, n_types, sizes)[members], return_inverse=True)[1]
        if branches.any():
            return number_by_size(branches, weights=sizes[members])
    return np.zeros(len(members), int)


def leaf_order(merges: np.ndarray) -> np.ndarray:
    """The states, with relatives side by side."""
    return leaves_list(merges) if len(merges) else np.zeros(1, int)


def type_order(merges: np.ndarray, types: np.ndarray) -> np.ndarray:
    """The types in the order of their states' leaves. A type of -1 is left out."""
    positions, kept = np.argsort(leaf_order(merges)), types >= 0
    return np.argsort(np.bincount(types[kept], positions[kept]) / np.bincount(types[kept]), kind="stable")


def with_leaves(merges: np.ndarray, n_more: int) -> np.ndarray:
    """The tree with more states, which are related to no other."""
    n = len(merges) + 1
    grown = merges.copy()
    grown[:, :2] += n_more * (grown[:, :2] >= n)
    root, top = (2 * n - 2 + n_more if len(merges) else 0), merges[:, 2].max(initial=1)
    for leaf in range(n, n + n_more):
        grown = np.vstack([grown, [root, leaf, top, leaf + 1]])
        root = n + n_more + len(grown) - 1
    return grown
