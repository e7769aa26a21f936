"""A bounded draw of the cells that have molecules, with their neighbours. It ignores the cells' order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import cKDTree

from spotfield._core.cells.cleaning.census import Census
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.draws import lottery
from spotfield._core.signatures.counting import one_hot

_MOST_CELLS = 20_000  # a type of 1 cell in 500 then has 40
_NEIGHBORS = 10  # the cells that touch one, and those above and below it that the section cut away


class CellSample(NamedTuple):
    """Of one slide or of several, whose cells then follow each other."""

    rows: np.ndarray
    around: sparse.csr_matrix  #: sampled cells by all cells: 1 for a neighbour
    sizes: np.ndarray  #: the molecules of all cells

    def exposure(self, lineages: np.ndarray, n_lineages: int) -> np.ndarray:
        """Sampled cells by lineages: the shares of their neighbours' molecules."""
        return frequencies((self.around @ (sparse.diags(self.sizes) @ one_hot(lineages, n_lineages))).toarray())


def draws_of(census: Census, seed: int) -> np.ndarray:
    """For each cell a number in [0, 1) that depends on its place."""
    return lottery((census.centres * 16).astype(np.int64), seed)


def sample_cells(census: Census, seed: int, share: float) -> CellSample:
    """`share` scales the most that are drawn."""
    filled = np.flatnonzero(census.sizes > 0)
    rows = filled[np.argsort(draws_of(census, seed)[filled], kind="stable")[: int(share * _MOST_CELLS)]]
    ranks = np.arange(min(_NEIGHBORS + 1, len(filled))) + 1
    nearest = filled[cKDTree(census.centres[filled], balanced_tree=False).query(census.centres[rows], ranks)[1][:, 1:]]
    entries = np.ones(nearest.size, np.float32), nearest.ravel(), np.arange(len(rows) + 1) * nearest.shape[1]
    return CellSample(rows, sparse.csr_matrix(entries, (len(rows), len(census.sizes))), census.sizes)


def joined_samples(samples: Sequence[CellSample]) -> CellSample:
    """One for all their slides."""
    starts = np.cumsum([0, *(len(one.sizes) for one in samples)])
    return CellSample(
        np.concatenate([one.rows + start for one, start in zip(samples, starts, strict=False)]),
        sparse.block_diag([one.around for one in samples], "csr"),
        np.concatenate([one.sizes for one in samples]),
    )
