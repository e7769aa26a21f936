"""Cell-by-gene counts, from tiles to one matrix."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse


class Tally(NamedTuple):
    """The counts of some cells in one tile."""

    cells: np.ndarray  #: distinct rows of the whole matrix
    counts: sparse.csr_array


def assemble(tallies: Callable[[], Iterable[Tally]], shape: tuple[int, int]) -> sparse.csr_array:
    """Add up tallies, which are read twice and never held together. Whole counts come out as integers."""
    lengths, whole = np.zeros(shape[0], np.int64), True
    for cells, counts in tallies():
        lengths[cells] += np.diff(counts.indptr)
        whole = whole and np.array_equal(counts.data, np.rint(counts.data))
    indptr = np.append(0, np.cumsum(lengths))
    data, indices = np.empty(indptr[-1], np.int32 if whole else np.float32), np.empty(indptr[-1], np.int32)
    free = indptr[:-1].copy()
    for cells, counts in tallies():
        lengths = np.diff(counts.indptr)
        slots = np.repeat(free[cells] - counts.indptr[:-1], lengths) + np.arange(counts.nnz)
        data[slots], indices[slots] = counts.data, counts.indices
        free[cells] += lengths
    matrix = sparse.csr_array((data, indices, indptr), shape=shape)
    matrix.sum_duplicates()
    return matrix
