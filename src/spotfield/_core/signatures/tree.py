"""The tree over the states, whose branches under a height of 1 are the types."""

import numpy as np
from scipy.cluster.hierarchy import linkage

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.branches import level
from spotfield._core.vectors.groups import label_sums

# States of one type lie at most this far apart: so many times the drift from place to place within a state, plus so
# many times the scatter from cell to cell. In a tissue without either, every state is a type.
_DRIFTS_A_TYPE, _SCATTERS_A_TYPE = 7.0, 0.45
# And either they are a continuum, with this many times the look-alikes between them that chance would give,
_LINKED = 1.7
# or cleaning leaves at most this share of their distance, which was then their surroundings.
_LEFT_BY_CLEANING = 0.6
_CHANCE_LINKS = 0.3  # added to all, so that unlinked branches join in the order of their distance
_LARGE = 0.1  # of all links. Larger branches count as this, or chance alone would keep an abundant type in pieces
_FEW_LINKS = 15  # one unit's: added to chance, so that one unit cannot join two rare states


def _distances(counts: np.ndarray) -> np.ndarray:
    """Hellinger's, on the scale of chi² a molecule."""
    roots = np.sqrt(frequencies(counts))
    return np.maximum(8 * (1 - roots @ roots.T), 1e-9)


def build_tree(raw: np.ndarray, clean: np.ndarray, links: np.ndarray, drift: float, scatter: float) -> np.ndarray:
    """A SciPy linkage in which the branches under a height of 1 are the types.

    `raw` and `clean` are counts by state and gene, before and after cleaning; `links` counts look-alikes by pair.
    """
    n, width = len(raw), _DRIFTS_A_TYPE * drift + _SCATTERS_A_TYPE * scatter + 1e-3
    before, after, links = _distances(raw), _distances(clean), links + links.T + 1e-6
    degrees, total, masses = links.sum(axis=1), links.sum(), np.sqrt(clean.sum(axis=1))
    alive, nodes, leaves, merges = np.ones(n, bool), np.arange(n), np.ones(n), np.zeros((n - 1, 4))
    for step in range(n - 1):
        gap = (_LINKED + _CHANCE_LINKS) / (
            links / (np.outer(*[np.minimum(degrees, _LARGE * total)] * 2) / total + _FEW_LINKS) + _CHANCE_LINKS
        )
        # Cleaning pushes neighbours in a gradient apart, so their distance is taken half-way.
        continuum = np.maximum(np.sqrt(before * after) / width, gap)
        surroundings = np.maximum(after / width, after / before / _LEFT_BY_CLEANING)
        heights = np.where(np.outer(alive, alive) & ~np.eye(n, dtype=bool), np.minimum(continuum, surroundings), np.inf)
        a, b = np.unravel_index(heights.argmin(), heights.shape)
        merges[step] = nodes[a], nodes[b], max(heights[a, b], merges[:, 2].max()), leaves[a] + leaves[b]
        for one in before, after:  # average linkage
            one[a] = one[:, a] = (masses[a] * one[a] + masses[b] * one[b]) / (masses[a] + masses[b])
        links[:, a] += links[:, b]
        for one in links, degrees, masses, leaves:
            one[a] += one[b]
        alive[b], nodes[a] = False, n + step
    return merges


def tree_of_profiles(profiles: np.ndarray) -> np.ndarray:
    """A SciPy linkage for states that were not found here, such as a reference's types: average linkage."""
    if len(profiles) < 2:
        return np.zeros((0, 4))
    return linkage(_distances(profiles.astype(float))[np.triu_indices(len(profiles), 1)], "average")


def types_apart(merges: np.ndarray, profiles: np.ndarray, sizes: np.ndarray, min_bits: float) -> int:
    """The most types, along the tree, of which any two are `min_bits` a molecule apart."""
    for n_types in range(len(sizes), 1, -1):
        distances = _distances(label_sums(profiles * sizes[:, None], level(merges, n_types, sizes)))
        if distances[np.triu_indices(n_types, 1)].min() / (2 * np.log(2)) >= min_bits:
            return n_types
    return 1
