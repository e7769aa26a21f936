"""Sparcle as published, block by block over a whole slide."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from spotfield._core.cells.blocks import CellBlock, RowResults, Segmentation, Totals, views
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.paper import sparcle
from spotfield._core.runtime.tasks import keep, share, task


def _paper_step(view: CellBlock, state: tuple | None, model: tuple, *, min_probability: float, **options: Any) -> tuple:
    """Try the molecules that are still dangling. The state is their rows, and how many have been assigned so far."""
    gaussians, clusters, centroids = model
    molecules = view.molecules
    rows, segment, probability, history = state or (
        np.zeros(0, np.int32),
        np.zeros(0, np.int32),
        np.zeros(0, np.float32),
        [],
    )
    dangling = view.core & (view.segment < 0)
    dangling[rows] = False
    cells, first = np.unique(view.cell, return_index=True)
    chosen, chance = sparcle.assign_molecules(
        molecules.coords,
        molecules.genes,
        dangling,
        centroids[cells],
        clusters[cells],
        gaussians,
        weights=molecules.counts,
        **options,
    )
    taken = (chosen >= 0) & (chance >= np.float64(min_probability))
    rows = np.append(rows, np.flatnonzero(dangling)[taken].astype(np.int32))
    segment, probability = (
        np.append(segment, first[chosen[taken]].astype(np.int32)),
        np.append(probability, chance[taken]),
    )
    return rows, segment, probability, [*history, molecules.counts[rows].sum(dtype=float)]


def _enter_paper(view: CellBlock, state: tuple, *, row_results: RowResults) -> Any:
    rows, chosen, chance, history = state
    segment, probability = view.segment.copy(), np.ones(len(view.segment), np.float32)
    segment[rows], probability[rows] = chosen, chance
    fixed = view.segment >= 0
    return row_results.enter(view, segment, fixed=fixed, probability=probability, earlier=history[:-1])


def published(
    tiles: Tiles,
    cells: Segmentation,
    types: np.ndarray | None,
    counts: sparse.csr_array,
    centroids: np.ndarray,
    *,
    clustering: Literal["phenograph", "dpmm"],
    n_iterations: int,
    seed: int,
    **options: Any,
) -> Totals:
    """Sparcle as published, from the segmented `counts`. `options` are ``assign_molecules``' and `min_probability`."""
    blocks = views(tiles, cells, max(options["radius"], options["reach"]))
    states: list = [None] * len(blocks)
    for iteration in range(n_iterations):
        gaussians = sparcle.fit_clusters(counts, clustering=clustering, labels=types, rng=seed)
        model = share((replace(gaussians, clusters=np.zeros(0)), gaussians.clusters, centroids))
        steps = [task(_paper_step, view, state, model, **options) for view, state in zip(blocks, states, strict=True)]
        states, row_results = keep(steps, f"Reassigning molecules, round {iteration + 1}"), RowResults(tiles)
        entries = [
            task(_enter_paper, view, state, row_results=row_results) for view, state in zip(blocks, states, strict=True)
        ]
        totals = Totals(row_results, entries, counts.shape, "Counting molecules")
        if iteration + 1 < n_iterations:
            counts = totals.counts()
    return totals
