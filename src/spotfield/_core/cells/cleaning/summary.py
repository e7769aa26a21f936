"""What and where each cell's molecules are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from spotfield._core.cells.blocks import OUTCOME_BYTES, CellBlock
from spotfield._core.cells.counts import Tally, assemble
from spotfield._core.model.counting import count_matrix
from spotfield._core.runtime.draws import draws_at
from spotfield._core.runtime.spool import Spool, unspool
from spotfield._core.runtime.tasks import run, task

_FEW_MOLECULES = 5.0  # a cell with this many is taken to be half-way between its own width and the usual one


class CellSummary(NamedTuple):
    """By cell. Empty cells lie at the origin."""

    sizes: np.ndarray  #: molecules
    centres: np.ndarray  #: their mean place, in µm
    variances: np.ndarray  #: of their places along one axis, in µm²

    def draws(self, seed: int) -> np.ndarray:
        """For each cell a number in [0, 1) that depends on its place, and not on the cells' order."""
        return draws_at((self.centres * 16).astype(np.int64), seed)


def _survey(view: CellBlock, *, spool: Spool) -> tuple[Any, np.ndarray]:
    cells, cell = view.cells_of(np.where(view.core, view.segment, -1))
    molecules = view.molecules
    counts = count_matrix(cell, molecules.genes, molecules.counts, (len(cells), view.n_genes))
    powers = 1, *molecules.coords.T, np.einsum("ij,ij->i", molecules.coords, molecules.coords)
    moments = [np.bincount(cell + 1, molecules.counts * power, len(cells) + 1)[1:] for power in powers]
    return spool.put(Tally(cells, counts), 8 * counts.nnz), np.column_stack(moments)


def summarise_cells(blocks: Sequence[Delayed], shape: tuple[int, int]) -> tuple[sparse.csr_array, CellSummary]:
    """The counts, cells by genes, and their summary."""
    spool = Spool(OUTCOME_BYTES)
    parts = list(run([task(_survey, view, spool=spool) for view in blocks], "Counting molecules"))
    moments = np.zeros((shape[0], parts[0][1].shape[1]))
    for held, part in parts:
        moments[unspool(held).cells] += part
    sizes = moments[:, 0]
    means = moments[:, 1:] / np.maximum(sizes, 1e-9)[:, None]
    centres = means[:, :-1]
    variances = np.maximum(means[:, -1] - (centres**2).sum(axis=1), 0) / centres.shape[1]
    usual = sizes @ variances / max(sizes.sum(), 1e-9)
    variances = (sizes * variances + _FEW_MOLECULES * usual) / (sizes + _FEW_MOLECULES)
    return assemble(lambda: (unspool(held) for held, _ in parts), shape), CellSummary(sizes, centres, variances)
