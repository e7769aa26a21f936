"""One model of lineages and their leaks, for one slide or several."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from spotfield._core.cells.blocks import View
from spotfield._core.cells.cleaning.cell_sample import CellSample, draws_of, joined_samples
from spotfield._core.cells.cleaning.census import Census
from spotfield._core.cells.cleaning.exposure import Exposed, expose, joined
from spotfield._core.cells.cleaning.leaks import Leaks, fit_leaks
from spotfield._core.cells.cleaning.lineages import find_lineages
from spotfield._core.runtime.tasks import run, share, task
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.signatures.counting import without_gaps
from spotfield._core.vectors.groups import label_sums

_FITTED_MOLECULES = 250_000
_FALSE_DOUBLE = 0.06  # of its molecules, that one source leaks into a lineage beyond what it does into the parent


class Cells(NamedTuple):
    """Those of one slide."""

    blocks: Sequence[Delayed]  #: views with the halo of `exposure`
    counts: sparse.csr_matrix
    census: Census
    sample: CellSample
    genes: np.ndarray  #: where its genes stand among those of all slides


class Model(NamedTuple):
    """What all blocks of one slide share."""

    census: Census
    lineages: np.ndarray  #: by cell
    leaks: Leaks


def _sampled(view: View, known: tuple[Census, np.ndarray, np.ndarray], *, recoding: np.ndarray) -> Exposed:
    census, lineages, wanted = known
    cells, here = view.cell[wanted[view.cell]], np.zeros(len(wanted), bool)
    here[cells] = view.holds(census.centres[cells])
    exposed = expose(view, census, lineages, here)[0]
    return exposed._replace(gene=recoding[exposed.gene])


def _fitted(slides: Sequence[Cells], lineages: Sequence[np.ndarray], pooled: np.ndarray, seed: int) -> Leaks:
    # Each lineage is sampled by the root of its molecules, so that a rare one has enough.
    roots = np.sqrt(pooled.sum(axis=1)) + 1e-9
    chances, tasks = _FITTED_MOLECULES / roots.sum() / roots, []
    for slide, own in zip(slides, lineages, strict=True):
        known = share((slide.census, own, draws_of(slide.census, seed + 1) < chances[own]))
        tasks += [task(_sampled, view, known, recoding=slide.genes.astype(np.uint16)) for view in slide.blocks]
    return fit_leaks(joined(list(run(tasks, "Measuring leaks"))), pooled)


def _stacked(slides: Sequence[Cells]) -> sparse.csr_matrix:
    if len(slides) == 1:
        return slides[0].counts
    n_genes = max(one.genes.max() for one in slides) + 1
    parts = [(one.counts.data, one.genes[one.counts.indices], one.counts.indptr) for one in slides]
    return sparse.vstack([sparse.csr_matrix(part, (len(part[2]) - 1, n_genes)) for part in parts], "csr")


def fit_models(slides: Sequence[Cells], groups: np.ndarray | None, seed: int) -> list[Model]:
    """One for each slide, or none if no two lineages can be told apart. `groups` are those of `find_lineages`."""
    counts, ends = _stacked(slides), np.cumsum([one.counts.shape[0] for one in slides])
    with serial_blas():
        lineages, parents = find_lineages(counts, joined_samples([one.sample for one in slides]), groups, seed)
        while lineages.any():
            by_slide = np.split(lineages, ends[:-1])
            leaks = _fitted(slides, by_slide, label_sums(counts, lineages), seed)
            # If a second programme lies towards the neighbours that have it, the fit takes it for the leak that it is.
            gained = (leaks.shares - leaks.shares[parents]) * (np.arange(len(parents)) != parents[:, None])
            is_leak = gained.max(axis=1) > _FALSE_DOUBLE
            if not is_leak.any():
                return [Model(one.census, own, leaks.of(one.genes)) for one, own in zip(slides, by_slide, strict=True)]
            numbers = without_gaps(np.where(is_leak, parents, np.arange(len(parents))))
            lineages, parents = numbers[lineages], parents[~is_leak]
    return []
