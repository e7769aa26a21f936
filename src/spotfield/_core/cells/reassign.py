"""Reassignment of a whole slide in either flavor, and the search for unsegmented cells."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy import sparse
from scipy.spatial import cKDTree

from spotfield._core.cells import sparcle_paper, unsegmented
from spotfield._core.cells.blocks import Ledger, Segmentation, Totals, View, views
from spotfield._core.cells.decision import choose_missed, choose_segments
from spotfield._core.cells.posterior import N_ITERATIONS, Block, Posterior
from spotfield._core.geometry.hulls import N_DIRECTIONS, centres_of, hulls_of
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.tasks import keep, run, share, task

#: The farthest that a molecule may lie from its cell's segment, in µm: by default, and at most.
REACH, LONGEST_REACH = 15.0, 100.0

# Cells that the edge of a block's halo cuts lie this far beyond those that can own a molecule of the block.
_MARGIN = 15.0
# A found cell is reported if it has this chance of being one, and this many molecules.
_LEAST_CHANCE, _FEWEST_MOLECULES = 0.8, 4
# Nats a proposed cell by which a block must beat an even scatter of molecules to be tissue at all.
_LEAST_GAIN = 3.0


def _fit(view: View, types: np.ndarray | None, **options: Any) -> Posterior:
    molecules = view.molecules
    given = np.full(len(view.cell), -1) if types is None else types[view.cell]
    block = Block(
        molecules.coords,
        molecules.genes,
        molecules.counts,
        view.n_genes,
        view.segment,
        view.hulls,
        view.cell,
        given,
        view.found,
        view.outlines,
    )
    return Posterior(block, **options).fit(unsegmented.weed)


def _refine(view: View, types: np.ndarray | None, *, ledger: Ledger, min_probability: float, **options: Any) -> Any:
    if not view.core.any() or not len(view.cell):
        nothing = np.zeros(len(view.core), bool)
        return ledger.enter(view, view.segment, fixed=nothing, earlier=np.zeros(N_ITERATIONS - 1))
    model = _fit(view, types, **options)
    segment, probability, shaping = choose_segments(model)
    segment[probability < np.float64(min_probability)] = -1
    by_marks = np.bincount(model.claimed, model.points.weight * view.core[model.points.row], 1 << N_ITERATIONS)
    earlier = [by_marks[np.arange(len(by_marks)) >> bit & 1 == 1].sum() for bit in range(N_ITERATIONS - 1)]
    return ledger.enter(
        view, segment, fixed=model.fixed >= 0, probability=probability, shaping=shaping, earlier=earlier
    )


def refined(
    tiles: Tiles, cells: Segmentation, types: np.ndarray | None, *, reach: float, min_probability: float, seed: int
) -> Totals:
    """Give each dangling molecule to its likeliest cell. `types` are by cell, from 0; -1 where unknown."""
    ledger, shared = Ledger(tiles), share(types)
    options = {"min_probability": min_probability, "reach": reach, "crowding": tiles.crowding(), "seed": seed}
    tasks = [
        task(_refine, view, shared, ledger=ledger, radius=None, **options)
        for view in views(tiles, cells, reach + _MARGIN)
    ]
    return Totals(ledger, tasks, (len(cells.found), len(tiles.genes)), "Reassigning molecules")


def _find(view: View, types: np.ndarray | None, **options: Any) -> np.ndarray:
    nothing = np.zeros((0, N_DIRECTIONS))
    if not view.core.any():
        return nothing
    model = _fit(view, types, **options)
    missed, points = model.missed, model.points
    if not missed.alive.any():
        return nothing
    even = points.weight.sum(dtype=float) / max(model.exposure.sum(dtype=float), 1)
    if (points.weight * np.log(model.total / even)).sum() < _LEAST_GAIN * missed.alive.sum():
        return nothing
    cell, probability, shaping = choose_missed(model)
    cell[(probability < 0.5) | ~shaping] = -1
    hulls = hulls_of(view.molecules.coords, cell, len(missed))
    sound = missed.alive.copy()
    sound[missed.alive] = unsegmented.chances(model) >= _LEAST_CHANCE
    hulls = hulls[sound & (np.bincount(cell + 1, minlength=len(missed) + 1)[1:] >= _FEWEST_MOLECULES)]
    # Neighbouring blocks place one cell slightly differently, so both report those near their border.
    centres, margin = centres_of(hulls), model.shapes.radius / 3
    return hulls[
        ((centres >= np.array(view.box[:2]) - margin) & (centres < np.array(view.box[2:]) + margin)).all(axis=1)
    ]


def find_missed(
    tiles: Tiles, cells: Segmentation, types: np.ndarray | None, *, radius: float | None, seed: int
) -> np.ndarray:
    """The hulls of the cells that the segmentation lacks."""
    options, shared = {"reach": REACH, "radius": radius, "crowding": tiles.crowding(), "seed": seed}, share(types)
    halo = max(REACH + _MARGIN, 5 * (radius or 0))
    parts = list(run([task(_find, view, shared, **options) for view in views(tiles, cells, halo)], "Finding cells"))
    hulls = np.concatenate(parts)
    if not len(hulls):
        return hulls
    # Of two finds in nearly one place, the smaller goes.
    radii = hulls.mean(axis=1)
    first, second = cKDTree(centres_of(hulls)).query_pairs(0.85 * np.median(radii), output_type="ndarray").T
    return np.delete(hulls, np.where(radii[first] < radii[second], first, second), axis=0)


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
    return ledger.enter(view, segment, fixed=fixed, probability=probability, shaping=~fixed, earlier=history[:-1])


def published(
    tiles: Tiles,
    cells: Segmentation,
    types: np.ndarray | None,
    counts: sparse.csr_matrix,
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
