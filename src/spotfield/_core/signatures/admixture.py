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
    np.fill_diagonal(met, 0)
    raw, rows = frequencies(pooled), np.arange(len(pooled))
    own, shares = raw, np.zeros_like(met)
    for source in np.argsort(-met, axis=1, kind="stable")[:, :_SOURCES].T:
        order = np.argsort(own / raw[source], axis=1, kind="stable")
        have, could = (np.take_along_axis(one, order, axis=1).cumsum(axis=1) for one in (own, raw[source]))
        last = rows, (could < _ANCHOR_SHARE).sum(axis=1)
        shares[rows, source] = np.minimum(have[last] / could[last], _MOST_LEAK * met[rows, source])
        own = np.maximum(own - shares[rows, source][:, None] * raw[source], _LEAST_OWN * raw)
    return own * pooled.sum(axis=1, keepdims=True), shares
