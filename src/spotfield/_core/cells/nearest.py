"""The baseline for reassignment: each dangling molecule goes to the nearest segment, up to a distance."""

from typing import Any

import numpy as np
from scipy import sparse

from spotfield._core.cells.blocks import Ledger, Segmentation, Totals, View, views
from spotfield._core.cells.candidates import pair_up
from spotfield._core.geometry.hulls import reach_of
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.tasks import run, task

_STEP = 0.002


def nearest_segments(view: View, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """By molecule: its segment or else the nearest in x and y, and the distance; -1 and infinity beyond `reach`."""
    coords, n_segments = view.molecules.coords[:, :2], len(view.hulls)
    corner = np.array([axis.min(initial=view.box[2 + k]) for k, axis in enumerate(coords.T)])
    places = np.zeros((len(coords), 3), np.float32)
    places[:, :2] = coords - corner
    hulls = view.hulls - reach_of(corner)
    pairs, nearest = pair_up(places, view.segment, hulls, np.zeros((n_segments, 2)), np.full(n_segments, reach))
    distance = np.full(len(coords), np.inf, np.float32)
    np.minimum.at(distance, pairs.molecule, pairs.gap)
    return nearest, np.where(view.segment >= 0, -1, distance)


def _histogram(view: View, *, reach: float) -> np.ndarray:
    distance = nearest_segments(view, reach)[1]
    near = view.core & (distance <= reach)
    steps = np.ceil(distance[near] / _STEP).clip(min=-1).astype(int) + 1
    return np.bincount(steps, view.molecules.counts[near], int(reach / _STEP) + 3)


def cutoff_for(tiles: Tiles, cells: Segmentation, n_molecules: float, reach: float) -> float:
    """The least distance within which this many molecules have a cell, the segmented ones included."""
    tasks = [task(_histogram, view, reach=reach) for view in views(tiles, cells, reach)]
    within = np.cumsum(sum(run(tasks, "Measuring distances")))
    return float(min((np.searchsorted(within, n_molecules) - 1) * _STEP, reach))


def _expand(view: View, *, ledger: Ledger, cutoff: float) -> Any:
    segment, distance = nearest_segments(view, cutoff + 1)
    return ledger.enter(view, np.where(distance <= cutoff, segment, -1), fixed=view.segment >= 0)


def expanded_counts(tiles: Tiles, cells: Segmentation, cutoff: float) -> sparse.csr_matrix:
    """The counts when cells take the molecules that are nearest to them and within `cutoff`."""
    ledger = Ledger(tiles)
    tasks = [task(_expand, view, ledger=ledger, cutoff=cutoff) for view in views(tiles, cells, cutoff + 1)]
    return Totals(ledger, tasks, (len(cells.found), len(tiles.genes)), "Expanding cells").counts()
