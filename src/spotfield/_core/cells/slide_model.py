"""What is learnt from a whole slide before its blocks are scored: the types' profiles, and the reach."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.cells.blocks import Segmentation, View, views
from spotfield._core.signatures.counting import count_matrix
from spotfield._core.cells.nearest import nearest_segments
from spotfield._core.cells.profiles import DANGLING_WEIGHT, Profiles, fit_profiles
from spotfield._core.cells.scene import reaches_of
from spotfield._core.geometry.hulls import centres_of, merge_hulls, radii_of
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.draws import lottery
from spotfield._core.runtime.tasks import run, task

_MOST_CELLS = 8_000  # a type of 1 cell in 500 then has 16
_SQUARE = 100.0  # µm: cells are sampled by squares, so that each has its neighbours
_RIM = 2.0  # µm around a segment that count towards its type, since a nucleus may be empty
_LONGEST_OWN_REACH = 50.0  # µm: no cell body extends further from its nucleus


class SlideModel(NamedTuple):
    """What all blocks of a slide share."""

    profiles: Profiles
    types: np.ndarray  #: by cell: the user's, from 0; -1 where unknown, and for all cells past the end
    reach: float  #: the farthest that any molecule may lie from its cell's segment, in µm
    same_reach: bool  #: whether all cells have that reach, rather than one that follows their size


def _count_cores(view: View) -> tuple[np.ndarray, sparse.csr_matrix]:
    """The cells whose middle lies in the view's box, and their counts."""
    first, hulls, _ = view.whole_cells()
    cells, centres = view.cell[first], centres_of(hulls)
    owner = np.append(np.searchsorted(cells, view.cell), -1)[nearest_segments(view, _RIM)[0]]
    weights = view.molecules.counts * np.where(view.segment >= 0, 1, DANGLING_WEIGHT)
    counts = count_matrix(owner, view.molecules.genes, weights, (len(cells), view.n_genes))
    inside = ((centres >= view.box[:2]) & (centres < view.box[2:])).all(axis=1)
    return cells[inside], counts[inside].sorted_indices()


def fit_slide(tiles: Tiles, cells: Segmentation, types: np.ndarray | None, reach: float | None, seed: int) -> SlideModel:
    """`types` are by cell, and `reach` is in µm. Either is learnt if it is not given."""
    hulls = merge_hulls(cells.hulls, cells.cell, len(cells.found))
    hulls[~np.isfinite(hulls)] = np.nan
    centres, radii = centres_of(hulls), radii_of(hulls)
    on_slide = ((centres > tiles.low[:2] - _SQUARE) & (centres < tiles.high[:2] + _SQUARE)).all(axis=1)
    squares, sizes = np.unique((centres[on_slide] // _SQUARE).astype(int), axis=0, return_counts=True)
    order = np.argsort(lottery(squares, seed))
    chosen = squares[order[np.cumsum(sizes[order]) - sizes[order] < _MOST_CELLS]] * _SQUARE
    boxes = [(x, y, x + _SQUARE, y + _SQUARE) for x, y in chosen.tolist()]
    parts = list(run([task(_count_cores, view) for view in views(tiles, cells, 10.0, boxes)], "Typing cells"))
    rows = np.concatenate([np.zeros(0, int), *(rows for rows, _ in parts)])
    counts = sparse.vstack([sparse.csr_matrix((0, len(tiles.genes))), *(counts for _, counts in parts)], "csr")
    types = np.append(np.zeros(0, int) if types is None else types, -1)
    profiles = fit_profiles(counts, centres[rows], types.take(rows, mode="clip"), types.max() + 1, seed)
    own_reach = np.quantile(reaches_of(radii[on_slide], _LONGEST_OWN_REACH), 0.995) if on_slide.any() else _RIM
    return SlideModel(profiles, types, reach or own_reach, bool(reach))
