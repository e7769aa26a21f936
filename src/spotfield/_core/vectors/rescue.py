"""A cell type that clustering missed, found again from its marker genes."""

import numpy as np

from spotfield._core.runtime.arrays import row_blocks
from spotfield._core.vectors.groups import centroids, correlations

_SEEDS = 5
_ROUNDS = 3


def marker_rows(normalized: np.ndarray, labels: np.ndarray, markers: np.ndarray, expressed: np.ndarray) -> np.ndarray:
    """Which rows belong to the type that the columns `markers` describe.

    Of the rows in which they are `expressed`, the highest in the markers start the type. It then takes each row that is
    at least half as high in them as those and resembles it more than the rest of the row's own cluster.
    """
    values = normalized[:, markers]
    score = ((values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-12)).mean(axis=1)
    candidates = np.flatnonzero(expressed & (score > 0))
    if not len(candidates):
        return np.zeros(len(labels), bool)
    seeds = candidates[np.argsort(-score[candidates], kind="stable")[:_SEEDS]]
    members = seeds = seeds[score[seeds] >= score[seeds[0]] / 2]
    for _ in range(_ROUNDS):
        high = candidates[score[candidates] >= score[seeds].mean() / 2]
        # Without the high rows, a cluster that is mostly this type cannot hold on to them.
        others = labels.copy()
        others[high] = -1
        profiles = np.vstack([centroids(normalized, others, labels.max() + 1), normalized[members].mean(axis=0)])
        blocks = row_blocks(len(high), normalized.shape[1])
        similarity = np.concatenate([correlations(normalized[high[rows]], profiles) for rows in blocks])
        own = np.where(labels[high] < 0, 0, similarity[np.arange(len(high)), labels[high]])
        members = np.union1d(seeds, high[similarity[:, -1] > own])
    return np.isin(np.arange(len(labels)), members)
