"""One model of the leaks between lineages, for one slide or several."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from spotfield._core.cells.blocks import CellBlock
from spotfield._core.cells.cleaning.exposure import Exposed, expose, joined
from spotfield._core.cells.cleaning.leaks import Leaks, fit_leaks
from spotfield._core.cells.cleaning.summary import CellSummary
from spotfield._core.model.evidence import neighbors_of
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.tasks import run, share, task
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.vectors.groups import label_sums

_FITTED_MOLECULES = 250_000
_PRIOR_COUNT = 30.0  # that a gene's count among a lineage's neighbours must outweigh


class Cells(NamedTuple):
    """Those of one slide."""

    blocks: Sequence[Delayed]  #: views with the halo of `exposure`
    counts: sparse.csr_array
    summary: CellSummary
    genes: np.ndarray  #: where its genes stand among those of all slides


class Model(NamedTuple):
    """What all blocks of one slide share."""

    summary: CellSummary
    lineages: np.ndarray  #: by cell
    leaks: Leaks


def _sampled(view: CellBlock, known: tuple[CellSummary, np.ndarray, np.ndarray], *, recoding: np.ndarray) -> Exposed:
    summary, lineages, wanted = known
    cells, here = view.cell[wanted[view.cell]], np.zeros(len(wanted), bool)
    here[cells] = view.holds(summary.centres[cells])
    exposed = expose(view, summary, lineages, here)[0]
    return exposed._replace(gene=recoding[exposed.gene])


def _neighbors_counts(slide: Cells, lineages: np.ndarray, sampled: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Lineages by genes, for the foreign neighbours of the `sampled` cells: [their counts, those of average ones]."""
    summary, n_lineages = slide.summary, len(pooled)
    filled = np.flatnonzero(summary.sizes > 0)
    neighbors = filled[neighbors_of(summary.centres[filled], summary.centres[sampled])]
    targets = np.broadcast_to(lineages[sampled, None], neighbors.shape)
    is_foreign = lineages[neighbors] != targets
    pairs = targets[is_foreign], neighbors[is_foreign]
    met = sparse.csr_array((np.ones(is_foreign.sum()), pairs), (n_lineages, len(lineages)))
    by_source = label_sums((met.T * summary.sizes[:, None]).tocsr(), lineages, n_lineages).T
    return np.array([(met @ slide.counts).toarray(), by_source @ frequencies(pooled[:, slide.genes])])


def _local_excess(found: np.ndarray, average: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """`Leaks.local_excess`, where it is past a tenth and no chance."""
    is_excess = found > 1.1 * average + 3 * np.sqrt(found)
    # A gene that the lineage has more often than its neighbours may have leaked into them.
    return np.where(is_excess & (frequencies(found) > frequencies(pooled)), found / average, 1)


def fit_models(slides: Sequence[Cells], lineages: Sequence[np.ndarray], n_lineages: int, seed: int) -> list[Model]:
    """One for each slide, whose cells have these `lineages`."""
    pooled = np.zeros((n_lineages, max(slide.genes.max() for slide in slides) + 1))
    for slide, own in zip(slides, lineages, strict=True):
        pooled[:, slide.genes] += label_sums(slide.counts, own, n_lineages)
    # Each lineage is sampled by the root of its molecules, so that a rare one has enough.
    roots = np.sqrt(pooled.sum(axis=1)) + 1e-9
    chances, tasks = _FITTED_MOLECULES / roots.sum() / roots, []
    around = np.full((2, *pooled.shape), _PRIOR_COUNT)
    for slide, own in zip(slides, lineages, strict=True):
        sampled = slide.summary.draws(seed + 1) < chances[own]
        around[..., slide.genes] += _neighbors_counts(slide, own, sampled & (slide.summary.sizes > 0), pooled)
        known = share((slide.summary, own, sampled))
        tasks += [task(_sampled, view, known, recoding=slide.genes.astype(np.uint16)) for view in slide.blocks]
    with serial_blas():
        leaks = fit_leaks(
            joined(list(run(tasks, "Measuring leaks"))), pooled, _local_excess(around[0], around[1], pooled)
        )
    return [Model(slide.summary, own, leaks.of(slide.genes)) for slide, own in zip(slides, lineages, strict=True)]
