"""What is learnt from a whole slide before its blocks are scored: the tissue model on its genes, and the reach."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.cells.blocks import CellBlock, Segmentation, views
from spotfield._core.cells.nearest import nearest_segments
from spotfield._core.cells.scaled import reaches_of
from spotfield._core.geometry.hulls import centres_of, merge_hulls, radii_of
from spotfield._core.model.counting import count_matrix, with_columns
from spotfield._core.model.tissue import Typed
from spotfield._core.model.units import SQUARE, choose_squares
from spotfield._core.molecules.shards import SHARD_MICRONS, Box
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.arrays import frequencies, positions_in
from spotfield._core.runtime.tasks import run, task

_RIM = 2.0  # µm around a segment that count towards its type, since a nucleus may be empty
_LONGEST_OWN_REACH = 50.0  # µm: no cell body extends further from its nucleus


class SlideModel(NamedTuple):
    """What all blocks of a slide share. Ratios are gene frequencies over `overall`."""

    typed: Typed
    overall: np.ndarray  #: by gene
    type_ratios: np.ndarray  #: cleaned of admixture
    lineage_ratios: np.ndarray
    given: np.ndarray  #: by cell: the user's type, from 0; -1 where unknown, and for all cells past the end
    reach: float  #: the farthest that any molecule may lie from its cell's segment, in µm
    same_reach: bool  #: whether all cells have that reach, rather than one that follows their size


def _count_cores(view: CellBlock) -> tuple[np.ndarray, sparse.csr_array, np.ndarray]:
    """The cells whose middle lies in the view's box, the counts in their segments and rims, and those middles."""
    first, hulls, _ = view.whole_cells()
    cells, centres, molecules = view.cell[first], centres_of(hulls), view.molecules
    segment = np.where(view.segment < 0, nearest_segments(view, _RIM)[0], view.segment)
    counts = count_matrix(view.cells_of(segment)[1], molecules.genes, molecules.counts, (len(cells), view.n_genes))
    inside = view.holds(centres)
    return cells[inside], counts[inside].sorted_indices(), centres[inside]


def _strips(corners: np.ndarray) -> list[Box]:
    """The same squares in fewer boxes, since each read of a label image is slow."""
    corners = corners[np.lexsort(corners.T)]
    x, y = corners.T
    breaks = np.flatnonzero((np.diff(x) != SQUARE) | (np.diff(y) != 0) | (x[1:] % (2 * SHARD_MICRONS) == 0)) + 1
    return [tuple(np.append(rows[0], rows[-1] + SQUARE).tolist()) for rows in np.split(corners, breaks)]


def sample_cells(
    tiles: Tiles, cells: Segmentation, genes: Sequence[str], spacing: float, share: float
) -> tuple[np.ndarray, sparse.csr_array, np.ndarray]:
    """The numbers, the counts with `genes` as columns, and the places of the cells in the sampled squares."""
    blocks = views(tiles, cells, 10.0, _strips(choose_squares(tiles, spacing, share)))
    numbers, counts, places = zip(*run([task(_count_cores, view) for view in blocks], "Sampling cells"), strict=True)
    recoded = with_columns(sparse.vstack(counts, "csr"), positions_in(genes, tiles.genes), len(genes))
    return np.concatenate(numbers), recoded, np.vstack(places)


def slide_model(
    tiles: Tiles, cells: Segmentation, typed: Typed, given: np.ndarray | None, reach: float | None
) -> SlideModel:
    """`typed` has the tiles' genes, and `given` types are by cell. A `reach` in µm is learnt if it is not given."""
    hulls = merge_hulls(cells.hulls, cells.cell, len(cells.found))
    hulls[~np.isfinite(hulls)] = np.nan
    centres, radii = centres_of(hulls), radii_of(hulls)
    on_slide = ((centres > tiles.low[:2] - SQUARE) & (centres < tiles.high[:2] + SQUARE)).all(axis=1)
    own_reach = np.quantile(reaches_of(radii[on_slide], _LONGEST_OWN_REACH), 0.995) if on_slide.any() else _RIM
    overall = frequencies(tiles.gene_totals + 0.5)
    ratios = [typed.clean_ratios(groups, overall) for groups in (typed.types, typed.state_lineages)]
    given = np.append(np.zeros(0, int) if given is None else given, -1)
    return SlideModel(typed, overall, ratios[0], ratios[1], given, reach or own_reach, bool(reach))
