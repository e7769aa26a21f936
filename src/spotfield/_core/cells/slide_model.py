"""What is learnt from a whole slide before its blocks are scored: the types' profiles, and the reach."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.cells.blocks import Segmentation, View, views
from spotfield._core.cells.nearest import nearest_segments
from spotfield._core.cells.profiles import Profiles, fit_profiles
from spotfield._core.cells.scene import reaches_of
from spotfield._core.geometry.hulls import centres_of, merge_hulls, radii_of
from spotfield._core.molecules.shards import Box
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.draws import lottery
from spotfield._core.runtime.tasks import run, task
from spotfield._core.signatures.counting import count_matrix

_MOST_CELLS = 8_000  # a type of 1 cell in 500 then has 16
_SQUARE = 100.0  # µm: cells are sampled by squares, so that each has its neighbours
_LONGEST_STRIP = 8  # squares in a row that are read at once, since each read of a label image is slow
_RIM = 2.0  # µm around a segment that count towards its type, since a nucleus may be empty
_LONGEST_OWN_REACH = 50.0  # µm: no cell body extends further from its nucleus


class SlideModel(NamedTuple):
    """What all blocks of a slide share."""

    profiles: Profiles  #: of the types, which the score sees
    lineages: Profiles  #: coarser ones, which tell admixed genes
    types: np.ndarray  #: by cell: the user's, from 0; -1 where unknown, and for all cells past the end
    reach: float  #: the farthest that any molecule may lie from its cell's segment, in µm
    same_reach: bool  #: whether all cells have that reach, rather than one that follows their size


def _count_cores(view: View) -> tuple[np.ndarray, sparse.csr_matrix, sparse.csr_matrix]:
    """The cells whose middle lies in the view's box, and the counts in their segments and in the rims of those."""
    first, hulls, holder = view.whole_cells()
    cells, centres = view.cell[first], centres_of(hulls)
    owner = np.append(np.searchsorted(cells, view.cell), -1)[nearest_segments(view, _RIM)[0]]
    inside = view.holds(centres)
    molecules, shape = view.molecules, (len(cells), view.n_genes)
    segmented = count_matrix(holder, molecules.genes, molecules.counts, shape)
    rims = count_matrix(np.where(holder < 0, owner, -1), molecules.genes, molecules.counts, shape)
    return cells[inside], segmented[inside].sorted_indices(), rims[inside].sorted_indices()


def _strips(squares: np.ndarray) -> list[Box]:
    """The same area, in fewer boxes."""
    squares = squares[np.lexsort(squares.T)]
    x, y = squares.T
    breaks = np.flatnonzero((np.diff(x) != 1) | (np.diff(y) != 0) | (x[1:] % _LONGEST_STRIP == 0)) + 1
    strips = (rows for rows in np.split(squares, breaks) if len(rows))
    return [tuple((np.append(rows[0], rows[-1] + 1) * _SQUARE).tolist()) for rows in strips]


def fit_slide(
    tiles: Tiles, cells: Segmentation, types: np.ndarray | None, reach: float | None, seed: int
) -> SlideModel:
    """`types` are by cell, and `reach` is in µm. Either is learnt if it is not given."""
    hulls = merge_hulls(cells.hulls, cells.cell, len(cells.found))
    hulls[~np.isfinite(hulls)] = np.nan
    centres, radii = centres_of(hulls), radii_of(hulls)
    on_slide = ((centres > tiles.low[:2] - _SQUARE) & (centres < tiles.high[:2] + _SQUARE)).all(axis=1)
    squares, sizes = np.unique((centres[on_slide] // _SQUARE).astype(int), axis=0, return_counts=True)
    order = np.argsort(lottery(squares, seed))
    boxes = _strips(squares[order[np.cumsum(sizes[order]) - sizes[order] < _MOST_CELLS]])
    parts = list(run([task(_count_cores, view) for view in views(tiles, cells, 10.0, boxes)], "Typing cells"))
    nothing = sparse.csr_matrix((0, len(tiles.genes)), dtype=np.float32)
    sampled, segmented, rims = zip((np.zeros(0, int), nothing, nothing), *parts, strict=True)
    rows = np.concatenate(sampled)
    # The fit depends on the cells' order, which is that of the draw however the squares were read.
    order = np.lexsort([rows, lottery((centres[rows] // _SQUARE).astype(int), seed)])
    rows, counts = rows[order], (sparse.vstack(segmented, "csr")[order], sparse.vstack(rims, "csr")[order])
    types = np.append(np.zeros(0, int) if types is None else types, -1)
    profiles, lineages = fit_profiles(*counts, centres[rows], types.take(rows, mode="clip"), types.max() + 1, seed)
    own_reach = np.quantile(reaches_of(radii[on_slide], _LONGEST_OWN_REACH), 0.995) if on_slide.any() else _RIM
    return SlideModel(profiles, lineages, types, reach or own_reach, bool(reach))
