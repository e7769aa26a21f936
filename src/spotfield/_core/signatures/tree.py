"""The tree over the states, whose branches under a height of 1 are the types."""

import numpy as np
from scipy.cluster.hierarchy import linkage

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.branches import level
from spotfield._core.vectors.groups import label_sums

# States of one type lie at most this far apart: so many times the drift from place to place within a state, plus so
# many times the scatter from cell to cell.
_DRIFTS_A_TYPE, _SCATTERS_A_TYPE = 7.0, 0.35
# In a tissue with little of either, they may still differ as the nucleus and the cytoplasm of a large cell do.
_WITHIN_A_CELL = 0.14
# And either they are a continuum, with this many times the look-alikes between them that chance would give,
_LINKED = 1.7
# or cleaning leaves at most this share of their distance, which was then their surroundings.
_LEFT_BY_CLEANING = 0.6
_CHANCE_LINKS = 0.3  # added to all, so that unlinked branches join in the order of their distance
_LARGE = 0.2  # of all links. Larger branches count as this, or chance alone would keep an abundant type in pieces
# Where cells vary much, a few of them differ from the rest by chance. Two branches count as half as far apart if the
# smaller has this many units for each square of the scatter.
_UNITS_A_SCATTER = 16.0
_FEW_LINKS = 15  # one unit's: added to chance, so that one unit cannot join two rare states


def _distances(counts: np.ndarray) -> np.ndarray:
    """Hellinger's, on the scale of chi² a molecule."""
    roots = np.sqrt(frequencies(counts))
    return np.maximum(8 * (1 - roots @ roots.T), 1e-9)


def build_tree(
    raw: np.ndarray, clean: np.ndarray, sizes: np.ndarray, links: np.ndarray, drift: float, scatter: float
) -> np.ndarray:
    """A SciPy linkage in which the branches under a height of 1 are the types.

    `raw` and `clean` are counts by state and gene, before and after cleaning; `links` counts look-alikes by pair.
    """
    n, width = len(raw), _DRIFTS_A_TYPE * drift + _SCATTERS_A_TYPE * scatter + 1e-3
    before, after, links = _distances(raw), _distances(clean), links + links.T + 1e-6
    masses, units, leaves = np.sqrt(clean.sum(axis=1)), sizes.astype(float), np.ones(n)
    alive, nodes, merges = np.ones(n, bool), np.arange(n), np.zeros((n - 1, 4))
    for step in range(n - 1):
        # Cleaning pushes neighbours in a gradient apart, so their distance is taken half-way.
        span = np.minimum(np.sqrt(before * after) / width, before / _WITHIN_A_CELL)
        continuum = np.maximum(span, _gaps(links, alive))
        surroundings = np.maximum(after / width, after / before / _LEFT_BY_CLEANING)
        doubt = _UNITS_A_SCATTER * scatter**2 / units
        heights = np.minimum(continuum, surroundings) / (1 + doubt[:, None] + doubt)
        heights[~np.outer(alive, alive) | np.eye(n, dtype=bool)] = np.inf
        kept, gone = np.unravel_index(heights.argmin(), heights.shape)
        height = max(heights[kept, gone], merges[:, 2].max())
        merges[step] = nodes[kept], nodes[gone], height, leaves[kept] + leaves[gone]
        for distances in before, after:
            distances[kept] = distances[:, kept] = np.average(distances[[kept, gone]], 0, masses[[kept, gone]])
        links[:, kept] += links[:, gone]
        for totals in links, masses, units, leaves:
            totals[kept] += totals[gone]
        alive[gone], nodes[kept] = False, n + step
    return merges


def _gaps(links: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """Branches by branches: under 1 where they have enough look-alikes to be a continuum."""
    degrees = links[:, alive].sum(axis=1)
    total = degrees[alive].sum()
    counted = np.minimum(degrees, _LARGE * total)
    by_chance = np.outer(counted, counted) / total + _FEW_LINKS
    return (_LINKED + _CHANCE_LINKS) / (links / by_chance + _CHANCE_LINKS)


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
