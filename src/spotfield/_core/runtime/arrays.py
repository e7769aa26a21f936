"""Small operations on rows and names that every room uses."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

_BLOCK_VALUES = 1 << 20


def row_blocks(n_rows: int, n_columns: int) -> Iterator[slice]:
    """Runs of rows that hold about a million values."""
    step = max(16, _BLOCK_VALUES // max(1, n_columns))
    return (slice(start, start + step) for start in range(0, n_rows, step))


def largest_columns(matrix: sparse.csr_array) -> np.ndarray:
    """Each row's `argmax`. SciPy's own loops over the rows in Python."""
    return np.concatenate([matrix[rows].toarray().argmax(axis=1) for rows in row_blocks(*matrix.shape)])


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Rows scaled to length one; zero rows stay zero."""
    return vectors / np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-20)[:, None]


def standardize(vectors: np.ndarray) -> np.ndarray:
    """Rows whose dot products are their Pearson correlations."""
    return unit_rows(vectors - vectors.mean(axis=1, keepdims=True))


def frequencies(counts: np.ndarray) -> np.ndarray:
    """Counts over their sum along the last axis; zeros stay zeros."""
    return counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-30)


def positions_in(names: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Where each of `wanted` stands among `names`, or -1."""
    position = {name: index for index, name in enumerate(names)}
    return np.array([position.get(name, -1) for name in wanted], np.int32)
