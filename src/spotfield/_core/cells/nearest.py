"""Each dangling molecule's nearest segment."""

import numpy as np

from spotfield._core.cells.blocks import CellBlock
from spotfield._core.cells.candidates import pair_up
from spotfield._core.geometry.hulls import reach_of


def nearest_segments(view: CellBlock, reach: float) -> tuple[np.ndarray, np.ndarray]:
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
