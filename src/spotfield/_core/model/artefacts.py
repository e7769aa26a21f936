"""States that are no cells: free RNA, false calls, and what ends at the border of a field of view."""

import numpy as np

from spotfield._core.model.admixture import anchored_shares
from spotfield._core.model.counting import depths, one_hot
from spotfield._core.model.units import Units
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.vectors.groups import label_sums

#: Free RNA has under these shares of the tissue's nuclear molecules: in its own units, and in those that touch them.
#: The cytoplasm of a large cell fails the second.
_OWN_NUCLEAR, _NEARBY_NUCLEAR = 0.15, 0.35
_ABRUPT = 0.25  # a state that goes on across borders under this share as often as within fields belongs to a field
_LEAST_CHANCES = 15  # units at borders, or molecules that would be nuclear, without which nothing is concluded
_BORDER_RINGS = 4  # of neighbours, on either side of a border
#: A state is noise if this share of it falls on all genes alike, and if that is this many times the usual share.
_MOSTLY_FLAT, _FLAT_FOLD = 0.6, 2.5
_SAME_STATE = 0.88  # the overlap of two profiles, by Bhattacharyya, that a failed cycle does not bring lower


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
    return (expected > 2 * _LEAST_CHANCES) & (on_across < _ABRUPT * expected)  # each pair is counted twice


def are_distorted(units: Units, labels: np.ndarray) -> np.ndarray:
    """By state: whether it is another, deeper state as some fields show it, such as those in which a cycle failed.

    Such a state is common just inside those fields and rare just outside. A rare state's cells seldom touch, so this
    looks further than `are_of_fields`.
    """
    members, fields = one_hot(labels).toarray(), np.unique(units.marks[:, 2], return_inverse=True)[1]
    shares = frequencies(label_sums(members, fields))
    is_inside = (shares > shares.max(axis=0) / 2)[fields]
    counted = []
    for side in is_inside, ~is_inside:
        reached = (~side).astype(np.float32)
        for _ in range(_BORDER_RINGS):
            reached += units.touching @ reached
        counted += [(members * side * (reached > 0)).sum(axis=0), (side & (reached > 0)).sum(axis=0)]
    inside, n_inside, outside, n_outside = counted
    expected = inside * n_outside / n_inside.clip(1)
    pooled = label_sums(units.counts, labels)
    roots, depth = np.sqrt(frequencies(pooled)), pooled.sum(axis=1) / np.bincount(labels)
    is_abrupt = (expected > _LEAST_CHANCES) & (outside < _ABRUPT * expected)
    # Where there are two fields, neither's states go on. The deeper ones are taken as sound.
    return is_abrupt & ((roots @ roots.T > _SAME_STATE) & (~is_abrupt | (depth > depth[:, None]))).any(axis=1)


def are_false_calls(pooled: np.ndarray) -> np.ndarray:
    """By state: whether most of it falls on all genes alike, as in a field that is full of noise."""
    flat_shares = anchored_shares(frequencies(pooled), np.full(pooled.shape, 1 / pooled.shape[1]))
    is_noise = flat_shares > max(_MOSTLY_FLAT, _FLAT_FOLD * np.median(flat_shares))
    if not is_noise.any():
        return is_noise
    # False calls favour some genes. Once their profile is known, it shows in fields where they are mixed with cells.
    noise = np.broadcast_to(frequencies(pooled[is_noise].sum(axis=0) + 1e-9), pooled.shape)
    noise_shares = anchored_shares(frequencies(pooled), noise)
    return is_noise | (noise_shares > max(_MOSTLY_FLAT / 2, 2 * np.median(noise_shares)))
