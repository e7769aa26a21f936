"""Reassignment of a whole slide in either flavor."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from spotfield._core.cells import sparcle_paper
from spotfield._core.cells.assignment import Assignment
from spotfield._core.cells.blocks import Ledger, Segmentation, Totals, View, views
from spotfield._core.cells.scene import reaches_of, set_scene
from spotfield._core.cells.slide_model import SlideModel
from spotfield._core.geometry.hulls import centres_of, radii_of, reach_of
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.tasks import keep, share, task

#: The most that a user may ask for, in µm, as a block's halo grows with it.
LONGEST_REACH = 100.0
#: F1 is highest where a molecule is assigned at about half the F1 that can be had, which is 0.65 in real tissue.
MIN_PROBABILITY = 0.33
#: µm of halo beyond the reach, so that a cell which can own a molecule of the block is seen nearly whole.
MARGIN = 5.0


def start(view: View, model: SlideModel) -> Assignment:
    """A view's pairs, not yet scored. Its cells are those of `View.whole_cells`."""
    first, hulls, holder = view.whole_cells()
    # An extra cell's outline is a guess, so it holds nothing for sure, and its inner half stands for its segment.
    extra = view.found[first]
    hulls[extra] = (hulls[extra] + reach_of(centres_of(hulls[extra]))) / 2
    holder[np.append(extra, False)[holder]] = -1
    reaches = np.full(len(hulls), model.reach) if model.same_reach else reaches_of(radii_of(hulls), model.reach)
    scene, pairs = set_scene(view.molecules, holder, hulls, reaches)
    return Assignment(scene, pairs, model, model.given.take(view.cell[first], mode="clip"))


def _refine(view: View, model: SlideModel, *, ledger: Ledger, min_probability: float) -> Any:
    fixed = ~np.append(view.found, True)[view.segment]
    if not view.core.any() or not len(view.cell):
        return ledger.enter(view, view.segment, fixed=fixed)
    assignment = start(view, model)
    rows = assignment.scene.rows
    assignment.score(view.core[rows])
    cells, chances = assignment.likeliest()
    cells[chances < np.float64(min_probability)] = -1
    segment, probability = np.empty_like(cells), np.empty_like(chances)
    segment[rows], probability[rows] = np.append(np.unique(view.cell, return_index=True)[1], -1)[cells], chances
    return ledger.enter(view, segment, fixed=fixed, probability=probability)


def refined(tiles: Tiles, cells: Segmentation, model: SlideModel, *, min_probability: float) -> Totals:
    """Give each dangling molecule to its likeliest cell."""
    ledger, shared = Ledger(tiles), share(model)
    blocks = views(tiles, cells, model.reach + MARGIN)
    tasks = [task(_refine, view, shared, ledger=ledger, min_probability=min_probability) for view in blocks]
    return Totals(ledger, tasks, (len(cells.found), len(tiles.genes)), "Reassigning molecules")


def _paper_step(view: View, state: tuple | None, model: tuple, *, min_probability: float, **options: Any) -> tuple:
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
    chosen, chance = sparcle_paper.assign_molecules(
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


def _enter_paper(view: View, state: tuple, *, ledger: Ledger) -> Any:
    rows, chosen, chance, history = state
    segment, probability = view.segment.copy(), np.ones(len(view.segment), np.float32)
    segment[rows], probability[rows] = chosen, chance
    fixed = view.segment >= 0
    return ledger.enter(view, segment, fixed=fixed, probability=probability, earlier=history[:-1])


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
        gaussians = sparcle_paper.fit_clusters(counts, clustering=clustering, labels=types, rng=seed)
        model = share((replace(gaussians, clusters=np.zeros(0)), gaussians.clusters, centroids))
        steps = [task(_paper_step, view, state, model, **options) for view, state in zip(blocks, states, strict=True)]
        states, ledger = keep(steps, f"Reassigning molecules, round {iteration + 1}"), Ledger(tiles)
        entries = [task(_enter_paper, view, state, ledger=ledger) for view, state in zip(blocks, states, strict=True)]
        totals = Totals(ledger, entries, counts.shape, "Counting molecules")
        if iteration + 1 < n_iterations:
            counts = totals.counts()
    return totals
