"""Reassignment of a whole slide."""

from typing import Any

import numpy as np

from spotfield._core.cells.assignment import Assignment
from spotfield._core.cells.blocks import CellBlock, RowResults, Segmentation, Totals, views
from spotfield._core.cells.scaled import reaches_of, scale_block
from spotfield._core.cells.slide_model import SlideModel
from spotfield._core.geometry.hulls import centres_of, radii_of, reach_of
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.tasks import share, task

#: The most that a user may ask for, in µm, as a block's halo grows with it.
LONGEST_REACH = 100.0
#: F1 is highest where a molecule is assigned at about half the F1 that can be had, which is 0.65 in real tissue.
MIN_PROBABILITY = 0.33
#: µm of halo beyond the reach, so that a cell which can own a molecule of the block is seen nearly whole.
MARGIN = 5.0


def start(view: CellBlock, model: SlideModel) -> Assignment:
    """A view's pairs, not yet scored. Its cells are those of `CellBlock.whole_cells`."""
    first, hulls, holder = view.whole_cells()
    # An extra cell's outline is a guess, so it holds nothing for sure, and its inner half stands for its segment.
    extra = view.found[first]
    hulls[extra] = (hulls[extra] + reach_of(centres_of(hulls[extra]))) / 2
    holder[np.append(extra, False)[holder]] = -1
    reaches = np.full(len(hulls), model.reach) if model.same_reach else reaches_of(radii_of(hulls), model.reach)
    scaled, pairs = scale_block(view.molecules, holder, hulls, reaches)
    return Assignment(scaled, pairs, model, model.given.take(view.cell[first], mode="clip"))


def _refine(view: CellBlock, model: SlideModel, *, row_results: RowResults, min_probability: float) -> Any:
    fixed = ~np.append(view.found, True)[view.segment]
    if not view.core.any() or not len(view.cell):
        return row_results.enter(view, view.segment, fixed=fixed)
    assignment = start(view, model)
    rows = assignment.scaled.rows
    assignment.score(view.core[rows])
    cells, chances = assignment.likeliest()
    cells[chances < np.float64(min_probability)] = -1
    segment, probability = np.empty_like(cells), np.empty_like(chances)
    segment[rows], probability[rows] = np.append(np.unique(view.cell, return_index=True)[1], -1)[cells], chances
    return row_results.enter(view, segment, fixed=fixed, probability=probability)


def refined(tiles: Tiles, cells: Segmentation, model: SlideModel, *, min_probability: float) -> Totals:
    """Give each dangling molecule to its likeliest cell."""
    row_results, shared = RowResults(tiles), share(model)
    blocks = views(tiles, cells, model.reach + MARGIN)
    tasks = [task(_refine, view, shared, row_results=row_results, min_probability=min_probability) for view in blocks]
    return Totals(row_results, tasks, (len(cells.found), len(tiles.genes)), "Reassigning molecules")
