"""Sparse counts of units, or of cells, by genes."""

import numpy as np
from scipy import sparse

from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.sorting import counting_order


def count_matrix(cell: np.ndarray, genes: np.ndarray, weights: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Sum the weights by cell and gene, in float32. Negative cells are left out, and genes come in no order."""
    order, starts = counting_order(cell.astype(np.int32, copy=False), shape[0])
    arrays = _add_by_cell(
        order, starts, genes.astype(np.uint16, copy=False), weights.astype(np.float32, copy=False), shape[1]
    )
    return sparse.csr_array(arrays, shape=shape)


@kernel
def _add_by_cell(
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


def depths(counts: sparse.csr_array) -> np.ndarray:
    """The molecules of each row."""
    return counts @ np.ones(counts.shape[1], counts.dtype)  # SciPy's sum would first widen all of them


def totals_by_gene(counts: sparse.csr_array) -> np.ndarray:
    """The molecules of each column."""
    return np.asarray(counts.sum(axis=0)).ravel()


def one_hot(labels: np.ndarray, n: int | None = None) -> sparse.csr_array:
    """Rows by labels."""
    shape = len(labels), n or labels.max() + 1
    return sparse.csr_array((np.ones(len(labels), np.float32), labels, np.arange(len(labels) + 1)), shape)


def without_gaps(labels: np.ndarray) -> np.ndarray:
    """Labels from 0, none of them unused; -1 stays."""
    return np.append(np.cumsum(np.bincount(labels + 1)[1:] > 0) - 1, -1)[labels]


def with_columns(counts: sparse.csr_array, positions: np.ndarray, n_columns: int) -> sparse.csr_array:
    """Counts whose columns have moved to these positions. Those at -1 are left out."""
    kept = np.flatnonzero(positions >= 0)
    moves = sparse.csr_array((np.ones(len(kept), counts.dtype), (kept, positions[kept])), (len(positions), n_columns))
    return counts if np.array_equal(positions, np.arange(n_columns)) else counts @ moves


def scaled(counts: sparse.csr_array, groups: np.ndarray, factors: np.ndarray) -> sparse.csr_array:
    """Counts times a factor by the unit's group and the gene."""
    data = counts.data * factors.astype(np.float32)[np.repeat(groups, np.diff(counts.indptr)), counts.indices]
    return sparse.csr_array((data, counts.indices.copy(), counts.indptr), counts.shape)  # SciPy sorts them in place
