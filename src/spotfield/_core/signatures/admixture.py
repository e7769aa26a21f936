"""A place holds its own type's molecules and a share of its neighbours'."""

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.counting import depths, one_hot
from spotfield._core.vectors.groups import label_sums

_SOURCES = 4  # the labels that a label meets most are the only ones it is cleaned of
_ANCHOR_SHARE = 0.2  # of a source's molecules: enough genes that chance zeros do not decide
# A label holds at most this many times a source's share among its neighbours. It is above 1 because a small cell
# among large ones holds more of them than their number says.
_MOST_LEAK = 2.0
_LEAST_OWN = 0.01  # of any gene's count


def fit_admixture(
    counts: sparse.csr_matrix, labels: np.ndarray, exposure: sparse.csr_matrix
) -> tuple[np.ndarray, np.ndarray]:
    """Each label's own counts (labels by genes), and the share of its molecules from each source (labels by labels).

    `counts` is units by genes. `exposure` is units by labels: how much of each lies around the unit, on any scale.
    A label's profile is its own plus shares of those it meets. Where all its units have the same neighbours no
    likelihood can tell the two apart, so a share is the most that can be taken out: the genes in which the label is
    poorest beside the source (the anchors) are taken to be all foreign.
    """
    pooled = label_sums(counts, labels, exposure.shape[1]) + 1e-3
    met = frequencies(
        (one_hot(labels, len(pooled)).T @ sparse.diags(depths(counts) / (depths(exposure) + 1e-9)) @ exposure).toarray()
    )
    own, shares = cleaned(frequencies(pooled), met)
    return own * pooled.sum(axis=1, keepdims=True), shares


def cleaned(raw: np.ndarray, met: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`fit_admixture` from each label's gene frequencies, and the share of each label in its surroundings."""
    met, rows = met * (1 - np.eye(len(met))), np.arange(len(raw))
    own, shares = raw, np.zeros_like(met)
    for source in np.argsort(-met, axis=1, kind="stable")[:, :_SOURCES].T:
        most = anchored_shares(own, raw[source], _ANCHOR_SHARE)
        shares[rows, source] = np.minimum(most, _MOST_LEAK * met[rows, source])
        own = np.maximum(own - shares[rows, source][:, None] * raw[source], _LEAST_OWN * raw)
    return own, shares


def anchored_shares(targets: np.ndarray, sources: np.ndarray, anchor_share: float) -> np.ndarray:
    """Row by row, how much of a source a target holds if the anchors, this share of the source, are all foreign."""
    order = np.argsort(targets / sources, axis=1, kind="stable")
    have, could = (np.take_along_axis(one, order, axis=1).cumsum(axis=1) for one in (targets, sources))
    last = np.arange(len(order)), (could < anchor_share).sum(axis=1)
    return have[last] / could[last]
