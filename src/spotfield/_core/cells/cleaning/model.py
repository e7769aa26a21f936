"""One model of the leaks between lineages, for one slide or several."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from spotfield._core.cells.blocks import View
from spotfield._core.cells.cleaning.census import Census
from spotfield._core.cells.cleaning.exposure import Exposed, expose, joined
from spotfield._core.cells.cleaning.leaks import Leaks, fit_leaks
from spotfield._core.runtime.tasks import run, share, task
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.vectors.groups import label_sums

_FITTED_MOLECULES = 250_000


class Cells(NamedTuple):
    """Those of one slide."""

    blocks: Sequence[Delayed]  #: views with the halo of `exposure`
    counts: sparse.csr_array
    census: Census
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


def fit_models(slides: Sequence[Cells], lineages: Sequence[np.ndarray], n_lineages: int, seed: int) -> list[Model]:
    """One for each slide, whose cells have these `lineages`."""
    pooled = np.zeros((n_lineages, max(slide.genes.max() for slide in slides) + 1))
    for slide, own in zip(slides, lineages, strict=True):
        pooled[:, slide.genes] += label_sums(slide.counts, own, n_lineages)
    # Each lineage is sampled by the root of its molecules, so that a rare one has enough.
    roots = np.sqrt(pooled.sum(axis=1)) + 1e-9
    chances, tasks = _FITTED_MOLECULES / roots.sum() / roots, []
    for slide, own in zip(slides, lineages, strict=True):
        known = share((slide.census, own, slide.census.draws(seed + 1) < chances[own]))
        tasks += [task(_sampled, view, known, recoding=slide.genes.astype(np.uint16)) for view in slide.blocks]
    with serial_blas():
        leaks = fit_leaks(joined(list(run(tasks, "Measuring leaks"))), pooled)
    return [Model(slide.census, own, leaks.of(slide.genes)) for slide, own in zip(slides, lineages, strict=True)]
