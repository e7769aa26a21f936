"""Cell-by-gene counts, from tiles to one matrix."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.sorting import counting_order


class Tally(NamedTuple):
    """The counts of some cells in one tile."""

    cells: np.ndarray  #: distinct rows of the whole matrix
    counts: sparse.csr_matrix


def count_matrix(cell: np.ndarray, genes: np.ndarray, weights: np.ndarray, shape: tuple[int, int]) -> sparse.csr_matrix:
    """Sum the weights by cell and gene, in float32. Negative cells are left out, and genes come in no order."""
    order, starts = counting_order(cell.astype(np.int32, copy=False), shape[0])
    arrays = _tally(
        order, starts, genes.astype(np.uint16, copy=False), weights.astype(np.float32, copy=False), shape[1]
    )
    return sparse.csr_matrix(arrays, shape=shape)


@kernel
def _tally(
    order: np.ndarray, starts: np.ndarray, genes: np.ndarray, weights: np.ndarray, n_genes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    data, indices = np.zeros(len(order), np.float32), np.empty(len(order), np.int32)
    indptr, slot = np.zeros(len(starts), np.int32), np.full(n_genes, -1)
    n = 0
    for cell in range(len(starts) - 1):
        for row in order[starts[cell] : starts[cell + 1]]:
            if slot[genes[row]] < indptr[cell]:
                slot[genes[row]], indices[n] = n, genes[row]
                n += 1
            data[slot[genes[row]]] += weights[row]
        indptr[cell + 1] = n
    return data[:n].copy(), indices[:n].copy(), indptr


def assemble(tallies: Callable[[], Iterable[Tally]], shape: tuple[int, int]) -> sparse.csr_matrix:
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
    matrix = sparse.csr_matrix((data, indices, indptr), shape=shape)
    matrix.sum_duplicates()
    return matrix
