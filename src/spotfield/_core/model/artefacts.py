"""States that are no cells: free RNA, and what ends at the border of a field of view."""

import numpy as np

from spotfield._core.model.counting import depths
from spotfield._core.model.units import Units

#: Free RNA has under these shares of the tissue's nuclear molecules: in its own units, and in those that touch them.
#: The cytoplasm of a large cell fails the second.
_OWN_NUCLEAR, _NEARBY_NUCLEAR = 0.15, 0.35
_ABRUPT = 0.25  # a state that goes on across borders under this share as often as within fields belongs to a field
_LEAST_CHANCES = 10  # pairs across borders, or molecules that would be nuclear, without which nothing is concluded


def are_free_rna(units: Units, labels: np.ndarray) -> np.ndarray:
    """By state: whether it is fainter than the tissue and has next to no nuclei."""
    marked, nuclear = units.marks[:, 0], units.marks[:, 1]
    usual = nuclear.sum() / max(marked.sum(), 1)
    expected = usual * np.bincount(labels, marked)
    lacks_nuclei = (np.bincount(labels, nuclear) < _OWN_NUCLEAR * expected) & (expected > _LEAST_CHANCES)
    around = [np.bincount(labels, units.touching @ one) for one in (nuclear, marked)]
    is_faint = np.bincount(labels, depths(units.counts) - depths(units.counts).mean()) < 0
    return lacks_nuclei & (around[0] < _NEARBY_NUCLEAR * usual * around[1]) & is_faint


def are_of_fields(units: Units, labels: np.ndarray) -> np.ndarray:
    """By state: whether it ends where its fields of view do, as noise and a failed cycle make it and no tissue."""
    first, second = units.touching.nonzero()
    crosses, goes_on = units.marks[first, 2] != units.marks[second, 2], labels[first] == labels[second]
    n_within, on_within, n_across, on_across = (
        np.bincount(labels[first], one, labels.max() + 1)
        for one in (~crosses, ~crosses & goes_on, crosses, crosses & goes_on)
    )
    expected = n_across * on_within / n_within.clip(1)
    return (expected > _LEAST_CHANCES) & (on_across < _ABRUPT * expected)
