"""The tree over the states. Its branches under a height of 1 are the types, and lineages are groups of types."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from spotfield._core.model.branches import level
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.vectors.groups import label_sums, number_by_size

#: Types differ more than one state does from place to place: by this share of the drift or by this much at most,
#: weighed as in `build_tree`.
_TYPE_GAP_IN_DRIFTS, _SURE_TYPE_GAP = 0.28, 0.05
#: And they differ by this chi² a molecule, which the nucleus and the cytoplasm of one cell do not.
_WITHIN_A_CELL = 0.1
#: Lineages are this far apart in chi² a molecule or, in a tissue of near relatives, this share of its usual distance.
_LINEAGES_APART, _USUAL_SHARE = 3.0, 0.75
_DOUBT_OF_KIN = 1.25  # a type that shows no family's markers is this much further from those that do


def _distances(profiles: np.ndarray) -> np.ndarray:
    """Hellinger's, on the scale of chi² a molecule."""
    roots = np.sqrt(frequencies(profiles.astype(float)))
    return np.maximum(8 * (1 - roots @ roots.T), 1e-9)


def build_tree(
    profiles: np.ndarray, sizes: np.ndarray, drift: float, names: np.ndarray, is_cell: np.ndarray
) -> np.ndarray:
    """A SciPy linkage by Ward's rule, with the roots of the sizes so that a rare state can be a type.

    States with different `names` are different types.
    """
    n = len(sizes)
    means, shares, names = np.sqrt(frequencies(profiles.astype(float))), frequencies(sizes + 1e-9), names.copy()
    products, alive, nodes, n_leaves = means @ means.T, np.ones(n, bool), np.arange(n), np.ones(n)
    merges = np.zeros((n - 1, 4))
    for step in range(n - 1):
        distances = 4 * (np.diag(products) + np.diag(products)[:, None] - 2 * products)
        heights = distances * np.sqrt(np.outer(shares, shares) / (shares + shares[:, None]))
        heights /= min(_TYPE_GAP_IN_DRIFTS * drift + 1e-3, _SURE_TYPE_GAP)
        heights = np.minimum(heights, distances / _WITHIN_A_CELL)
        by_name = np.where(names == names[:, None], heights, np.maximum(heights, 1 + heights / 1000))
        heights = np.where(np.outer(names != "", names != ""), by_name, heights)
        heights = np.where(np.outer(is_cell, is_cell), heights, np.inf)
        heights[~np.outer(alive, alive) | np.eye(n, dtype=bool)] = np.inf
        if np.isinf(heights.min()):  # what is no cell joins last
            heights[np.outer(alive, alive) & ~np.eye(n, dtype=bool)] = 1.05 * merges[:, 2].max(initial=1)
        kept, gone = np.unravel_index(heights.argmin(), heights.shape)
        n_leaves[kept] += n_leaves[gone]
        merges[step] = nodes[kept], nodes[gone], max(heights[kept, gone], merges[:, 2].max()), n_leaves[kept]
        weights = frequencies(shares[[kept, gone]])
        products[kept] = weights @ products[[kept, gone]]
        products[:, kept] = products[:, [kept, gone]] @ weights
        names[kept] = names[kept] or names[gone]
        shares[kept] += shares[gone]
        alive[gone], nodes[kept] = False, n + step
    return merges


def tree_of_profiles(profiles: np.ndarray) -> np.ndarray:
    """A SciPy linkage for states that were not found here, such as a reference's types: average linkage."""
    if len(profiles) < 2:
        return np.zeros((0, 4))
    return linkage(_distances(profiles)[np.triu_indices(len(profiles), 1)], "average")


def lineages_of(profiles: np.ndarray, sizes: np.ndarray, families: np.ndarray, spread: float) -> np.ndarray:
    """Each type's lineage, from their clean profiles. Lineages differ enough to tell one's molecules in another.

    Types of different known `families` are never one lineage, though what they are left with of the same neighbours
    may make them alike.
    """
    if len(profiles) < 2:
        return np.zeros(len(profiles), int)
    pairs = first, second = np.triu_indices(len(sizes), 1)
    distances = _distances(profiles)[pairs]
    usual = np.average(distances, weights=np.sqrt(np.outer(sizes, sizes))[pairs] + 1e-9)
    distances[(families[first] != families[second]) & (np.minimum(families[first], families[second]) >= 0)] = 1e6
    distances[(families[first] < 0) != (families[second] < 0)] *= _DOUBT_OF_KIN
    apart = spread * min(_LINEAGES_APART, _USUAL_SHARE * usual)
    return number_by_size(fcluster(linkage(distances, "average"), apart, "distance") - 1, weights=sizes + 1e-9)


def types_apart(merges: np.ndarray, profiles: np.ndarray, sizes: np.ndarray, min_bits: float) -> int:
    """The most types, along the tree, of which any two are `min_bits` a molecule apart."""
    for n_types in range(len(sizes), 1, -1):
        distances = _distances(label_sums(profiles * sizes[:, None], level(merges, n_types, sizes)))
        if distances[np.triu_indices(n_types, 1)].min() / (2 * np.log(2)) >= min_bits:
            return n_types
    return 1
