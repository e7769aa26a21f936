"""A place holds its own state's molecules and a share of its neighbours'."""

import numpy as np
from scipy import sparse

from spotfield._core.model.counting import depths, one_hot
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.vectors.groups import label_sums

_SOURCES = 4  # the labels that a label meets most are the only ones it is cleaned of
_ANCHOR_SHARE = 0.5  # of a source's molecules: enough genes that chance zeros do not decide
# A label holds at most this many times a source's share among its neighbours. It is above 1 because a small cell
# among large ones holds more of them than their number says.
_MOST_LEAK = 2.0
# Of `_leakiness`: the slope is 0.2 to 0.5 in most real tissue. Neighbours above and below leak with no slope at all.
_FULL_SLOPE, _LEAST_SLOPE = 0.25, 0.1
_LEAST_OWN = 0.01  # of any gene's count


def clean_profiles(counts: sparse.csr_array, labels: np.ndarray, touching: sparse.csr_array) -> np.ndarray:
    """Labels by genes: each label's own gene frequencies. `touching` is units by units."""
    members, depth = one_hot(labels), depths(counts)
    around = touching @ (members * depth[:, None])
    exposure = (around * (1 / (depths(around) + 1e-9))[:, None]).tocsr()
    met = frequencies((members.T @ (exposure * depth[:, None])).toarray())
    np.fill_diagonal(met, 0)
    raw = frequencies(label_sums(counts, labels) + 1e-3)
    return without_admixture(raw, met * _leakiness(counts, labels, exposure, raw, met)).astype(np.float32)


def _leakiness(
    counts: sparse.csr_array, labels: np.ndarray, exposure: sparse.csr_array, raw: np.ndarray, met: np.ndarray
) -> float:
    """Up to 1: how far units take on the genes of their label's main neighbour as they have more such around them.

    Types that share genes look admixed too, but do not show this.
    """
    source, depth = met.argmax(axis=1), depths(counts)
    contrasts = (raw[source] - raw) / (raw[source] + raw)
    rows = np.repeat(np.arange(len(labels)), np.diff(counts.indptr))
    likeness = np.bincount(rows, counts.data * contrasts[labels[rows], counts.indices], len(labels))
    likeness -= depth * (raw * contrasts).sum(axis=1)[labels]
    excess = exposure[np.arange(len(labels)), source[labels]] - met.max(axis=1)[labels]
    if_all_leaked = ((raw[source] - raw) * contrasts).sum(axis=1)[labels] * depth * excess
    slope = likeness @ excess / (if_all_leaked @ excess + 1e-9)
    return float((np.clip(slope, _LEAST_SLOPE, _FULL_SLOPE) / _FULL_SLOPE) ** 2)


def without_admixture(raw: np.ndarray, met: np.ndarray) -> np.ndarray:
    """Profiles without their neighbours' shares. `met` is labels by labels: the share of the other among neighbours.

    Where all of a label's units have the same neighbours, no likelihood can tell its own from theirs. So a share is the
    most that can be taken out: the genes in which the label is poorest beside the source (the anchors) are all foreign.
    """
    own, rows = raw, np.arange(len(raw))
    for source in np.argsort(-met, axis=1, kind="stable")[:, :_SOURCES].T:
        shares = np.minimum(anchored_shares(own, raw[source]), _MOST_LEAK * met[rows, source])
        own = np.maximum(own - shares[:, None] * raw[source], _LEAST_OWN * raw)
    return frequencies(own)


def anchored_shares(targets: np.ndarray, sources: np.ndarray, anchor_share: float = _ANCHOR_SHARE) -> np.ndarray:
    """Row by row, how much of a source a target holds if the anchors, this share of the source, are all foreign."""
    order = np.argsort(targets / sources, axis=1, kind="stable")
    have, could = (np.take_along_axis(one, order, axis=1).cumsum(axis=1) for one in (targets, sources))
    last = np.arange(len(order)), (could < anchor_share).sum(axis=1)
    return have[last] / could[last]
