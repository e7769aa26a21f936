"""Cleaning the cells of a whole slide, block by block."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from spotfield._core.cells.blocks import OUTCOME_BYTES, CellBlock, RowResults
from spotfield._core.cells.cleaning.exposure import Exposed, expose
from spotfield._core.cells.cleaning.model import Model
from spotfield._core.cells.cleaning.weighing import weigh
from spotfield._core.cells.counts import Tally, assemble
from spotfield._core.model.counting import count_matrix
from spotfield._core.runtime.memory import release_freed
from spotfield._core.runtime.spool import Spool, unspool
from spotfield._core.runtime.tasks import run, share, task


def _weighed(view: CellBlock, model: Model) -> tuple[Exposed, np.ndarray, np.ndarray, np.ndarray]:
    exposed, cells, rows = expose(view, model.summary, model.lineages, np.broadcast_to(True, len(model.lineages)))
    return exposed, cells, rows, weigh(exposed, model.leaks)


def _leaked(view: CellBlock, model: Model, *, spool: Spool) -> Any:
    exposed, cells, rows, foreign = _weighed(view, model)
    foreign *= (exposed.weight * view.core[rows])[:, None]
    cell = np.repeat(np.arange(len(cells), dtype=np.int32), exposed.lengths)
    by_gene = count_matrix(cell, exposed.gene, foreign.sum(axis=1), (len(cells), view.n_genes))
    # Only a cell that lies in several blocks could reach half a molecule from less, and it hardly matters.
    by_gene.data[by_gene.data < 0.1] = 0
    by_gene.eliminate_zeros()
    by_slot = np.add.reduceat(foreign, np.cumsum(exposed.lengths) - exposed.lengths) if len(cells) else foreign
    places = np.repeat(np.arange(len(cells)), by_slot.shape[1]), exposed.sources.ravel()
    by_source = sparse.csr_array((by_slot.ravel(), places), (len(cells), len(model.leaks.profiles)))
    return spool.put((Tally(cells, by_gene), Tally(cells, by_source)), 8 * (by_gene.nnz + by_source.nnz))


def expected_leaks(
    blocks: Sequence[Delayed], shape: tuple[int, int], model: Model
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """What leaked into each cell: by gene, in whole molecules; and by source."""
    spool, shared = Spool(OUTCOME_BYTES), share(model)
    parts = list(run([task(_leaked, view, shared, spool=spool) for view in blocks], "Cleaning cells"))
    release_freed()
    by_gene = assemble(lambda: (unspool(held)[0] for held in parts), shape)
    by_gene.data = np.rint(by_gene.data)
    by_gene.eliminate_zeros()
    return by_gene, assemble(lambda: (unspool(held)[1] for held in parts), (shape[0], len(model.leaks.profiles)))


def without_leaks(counts: sparse.csr_array, leaked: sparse.csr_array) -> sparse.csr_array:
    """In the counts' own dtype."""
    after = counts - leaked.astype(counts.dtype)
    # Rounding can overshoot a count that is no whole number.
    np.maximum(after.data, 0, out=after.data)
    after.eliminate_zeros()
    return after


def enter_own_chances(view: CellBlock, model: Model, *, row_results: RowResults) -> Any:
    """Enter each molecule's cell, with the probability that it is that cell's own."""
    _, _, rows, foreign = _weighed(view, model)
    chances = np.ones(len(view.segment), np.float32)
    chances[rows] = np.clip(1 - foreign.sum(axis=1), 0, 1)
    return row_results.enter(view, view.segment, fixed=np.zeros(len(chances), bool), probability=chances)
