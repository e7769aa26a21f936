"""Scores of how well each gene marks each group."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from spotfield._core.vectors.groups import centroids

_MARKERS_SHOWN = 3


def cell_scores(vectors: np.ndarray | sparse.csr_array, labels: np.ndarray, n_groups: int) -> np.ndarray:
    """Welch's t of each group's rows against those of all other groups; rows labelled -1 are left out."""
    sizes = np.bincount(labels[labels >= 0], minlength=n_groups)[:, None]
    means, squares = (centroids(values, labels, n_groups).astype(float) for values in (vectors, vectors**2))
    n_rest = np.maximum(sizes.sum() - sizes, 1)
    rest_means, rest_squares = (((one * sizes).sum(axis=0) - one * sizes) / n_rest for one in (means, squares))
    error = (squares - means**2) / np.maximum(sizes - 1, 1) + (rest_squares - rest_means**2) / np.maximum(n_rest - 1, 1)
    return (means - rest_means) / np.sqrt(np.maximum(error, 1e-12))


def profile_scores(profiles: np.ndarray) -> np.ndarray:
    """Each gene's term in the divergence of a mean profile from the others, in bits; scaled profiles as they are."""
    if profiles.min(initial=0) < 0:
        return profiles
    shares = profiles / np.maximum(profiles.sum(axis=1, keepdims=True), 1e-300)
    floor = 0.1 / shares.shape[1]
    return shares * np.log2((shares + floor) / ((shares.sum(axis=0) - shares) / max(len(shares) - 1, 1) + floor))


def top_markers(scores: np.ndarray, n_genes: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of each row's highest positive scores, in order."""
    genes = np.argsort(-scores, axis=1, kind="stable")[:, : int(n_genes)]
    rows, ranks = np.nonzero(np.take_along_axis(scores, genes, axis=1) > 0)
    return rows, genes[rows, ranks]


def marker_texts(profiles: np.ndarray, genes: Sequence[str]) -> list[str]:
    """Each profile's best few markers, for a legend. A lone profile has its commonest genes."""
    rows, columns = top_markers(profile_scores(profiles), _MARKERS_SHOWN)
    return [", ".join(genes[column] for column in columns[rows == row]) for row in range(len(profiles))]
