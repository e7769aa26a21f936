"""Work on cells, block by block. Blocks depend on the molecules alone, so no setting changes a result."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from spotfield._core.cells.counts import Tally, assemble
from spotfield._core.geometry.hulls import N_DIRECTIONS, bounds_of, centres_of, empty_hulls, hulls_of, merge_hulls
from spotfield._core.geometry.stars import N_RAYS, extents_of
from spotfield._core.model.counting import count_matrix
from spotfield._core.molecules.shards import TICKS_PER_MICRON, Box, Molecules, Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.sorting import counting_order
from spotfield._core.runtime.spool import Spool, unspool
from spotfield._core.runtime.tasks import run, task

#: For molecules, the segment that holds each, or -1.
Finder = Callable[[Molecules], np.ndarray]

#: The stored probability of a segmented molecule. The others are stored as ``probability * (SEGMENTED - 1)``,
#: rounded up. Steps of a power of two leave a float's last bytes empty, which halves the column in a store.
SEGMENTED = 2**10 + 1

_MOLECULES_PER_BLOCK = 250_000
_SIDES = 450.0, 2000.0
#: What the blocks' results may hold in memory.
OUTCOME_BYTES = 100_000_000
_ROW_BYTES = 6  # an input row's cell and stored probability


def sub_ticks(coords: np.ndarray) -> np.ndarray:
    """What tiling rounds off x and y. Carried as the column ``fine``, it settles on which side of an edge they lie."""
    fine = np.zeros((len(coords), 2), np.uint16)
    _fill_sub_ticks(coords, fine)
    return fine.reshape(-1).view(np.uint32)


@kernel
def _fill_sub_ticks(coords: np.ndarray, fine: np.ndarray) -> None:
    for row in range(len(coords)):
        for axis in range(2):
            ticks = coords[row, axis] * TICKS_PER_MICRON
            if np.isfinite(ticks):
                fine[row, axis] = min((ticks - np.floor(ticks)) * 2**16, 2**16 - 1.0)


def exact_coords(molecules: Molecules) -> np.ndarray:
    """Rows of x and y, never below the input's, so that a whole pixel coordinate stays in its pixel."""
    fine = np.ascontiguousarray(molecules["fine"]).view(np.uint16).reshape(-1, 2)
    return molecules.coords[:, :2] + (fine + 1.5) / (TICKS_PER_MICRON * 2**16)


@dataclass
class Segmentation:
    """Cells, each made of any number of segments."""

    cell: np.ndarray  #: by segment
    hulls: np.ndarray  #: by segment, in µm
    found: np.ndarray  #: by cell: whether it is an extra one
    #: For a box and the segments near it, finders in order of precedence.
    finders: Callable[[Box, np.ndarray], list[Finder]]
    #: By segment: whether it holds only its nuclear molecules.
    nuclear_only: np.ndarray


@dataclass
class CellBlock:
    """One block with its halo: the molecules, and the segments that reach into it."""

    box: Box
    molecules: Molecules
    core: np.ndarray  #: by molecule: whether this block answers for it
    segment: np.ndarray  #: by molecule: a row of the arrays below, or -1
    segments: np.ndarray  #: rows of the whole segmentation
    cell: np.ndarray
    hulls: np.ndarray
    found: np.ndarray
    n_genes: int

    def whole_cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each cell in view, its first segment and the hull of them all; and by molecule, its cell or -1."""
        _, first, local = np.unique(self.cell, return_index=True, return_inverse=True)
        return first, merge_hulls(self.hulls, local, len(first)), np.append(local, -1).astype(np.int32)[self.segment]

    def holds(self, places: np.ndarray) -> np.ndarray:
        """Which places lie in the block itself."""
        return ((places[:, :2] >= self.box[:2]) & (places[:, :2] < self.box[2:])).all(axis=1)

    def cells_of(self, segment: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells in view; and for each of these segments, its cell's position among them, or -1."""
        cells, local = np.unique(self.cell, return_inverse=True)
        return cells, np.append(local, -1).astype(np.int32)[segment]


class Outcome(NamedTuple):
    """What one block adds to the counts."""

    counts: Tally
    segmented: Tally
    extents: np.ndarray  #: by cell of the tallies: the star of its reassigned molecules
    heights: np.ndarray  #: by cell of the tallies: the sum of z
    assigned: np.ndarray  #: molecules with a cell at the start and after each iteration
    #: For each molecule with a cell, sorted by batch: its input row, the cell and the stored probability.
    rows: tuple[np.ndarray, np.ndarray, np.ndarray]
    batch_starts: np.ndarray


def _gathered(near: Neighborhood, box: Box, halo: float) -> tuple[Molecules, np.ndarray]:
    molecules = near.gather((box[0] - halo, box[1] - halo, box[2] + halo, box[3] + halo))
    x, y = molecules.coords[:, 0], molecules.coords[:, 1]
    return molecules, (x >= box[0]) & (x < box[2]) & (y >= box[1]) & (y < box[3])


def _view(
    near: Neighborhood, *, box: Box, halo: float, finders: list[Finder], nuclear_only: np.ndarray, **rest: Any
) -> CellBlock:
    molecules, core = _gathered(near, box, halo)
    segment = np.full(len(molecules), -1, np.int32)
    local = np.full(rest["segments"].max(initial=0) + 2, -1, np.int32)
    local[rest["segments"]] = np.arange(len(rest["segments"]))
    for finder in finders:
        np.copyto(segment, local[np.minimum(finder(molecules), len(local) - 1)], where=segment < 0)
        if nuclear_only.any():
            segment[np.append(nuclear_only, False)[segment] & ~molecules["nuclear"]] = -1
    return CellBlock(box, molecules, core, segment, **rest)


def _carried_view(near: Neighborhood, *, box: Box, halo: float, n_genes: int) -> CellBlock:
    molecules, core = _gathered(near, box, halo)
    held = np.bincount(molecules["cell"] + 1, minlength=1)[1:] > 0
    cells = np.flatnonzero(held)
    segment = np.append(np.cumsum(held, dtype=np.int32) - 1, np.int32(-1))[molecules["cell"]]
    hulls = np.zeros((len(cells), N_DIRECTIONS))
    return CellBlock(box, molecules, core, segment, cells, cells, hulls, np.zeros(len(cells), bool), n_genes)


def _boxes(tiles: Tiles) -> Iterator[Box]:
    low, high = tiles.low[:2], tiles.high[:2] + 0.001
    side = np.clip(np.sqrt(_MOLECULES_PER_BLOCK / tiles.crowding()), *_SIDES)
    xs, ys = (np.linspace(a, b, max(round((b - a) / side), 1) + 1).tolist() for a, b in zip(low, high, strict=True))
    for (top, bottom), (left, right) in itertools.product(itertools.pairwise(ys), itertools.pairwise(xs)):
        yield left, top, right, bottom


def views(tiles: Tiles, cells: Segmentation, halo: float, boxes: Sequence[Box] | None = None) -> list[Delayed]:
    """A task that gives the `CellBlock`, for each block, or else each of the `boxes`, that may hold molecules."""
    bounds = bounds_of(cells.hulls).T.copy()
    tasks = []
    for box in _boxes(tiles) if boxes is None else boxes:
        if tiles.around(box) is None:
            continue
        wide = box[0] - halo - 1, box[1] - halo - 1, box[2] + halo + 1, box[3] + halo + 1
        near = np.flatnonzero(
            (bounds[0] < wide[2]) & (bounds[1] < wide[3]) & (bounds[2] > wide[0]) & (bounds[3] > wide[1])
        )
        tasks.append(
            task(
                _view,
                tiles.around(box, halo),
                box=box,
                halo=halo,
                finders=cells.finders(wide, near),
                nuclear_only=cells.nuclear_only[near],
                segments=near,
                cell=cells.cell[near],
                hulls=cells.hulls[near],
                found=cells.found[cells.cell[near]],
                n_genes=len(tiles.genes),
            )
        )
    return tasks


def carried_views(tiles: Tiles, halo: float) -> list[Delayed]:
    """`views` of molecules that carry their cell, or -1, as the column ``cell``. They have no outlines."""
    boxes = [box for box in _boxes(tiles) if tiles.around(box) is not None]
    return [task(_carried_view, tiles.around(box, halo), box=box, halo=halo, n_genes=len(tiles.genes)) for box in boxes]


def _segment_hulls(view: CellBlock) -> tuple[np.ndarray, np.ndarray]:
    return view.segments, hulls_of(view.molecules.coords, view.segment, len(view.segments))


def measure_hulls(tiles: Tiles, cells: Segmentation) -> np.ndarray:
    """By segment, the hull of its molecules."""
    hulls = empty_hulls(len(cells.cell))
    for segments, part in run([task(_segment_hulls, view) for view in views(tiles, cells, 0)], "Outlining cells"):
        hulls[segments] = np.maximum(hulls[segments], part)
    return hulls


class RowResults:
    """Turns each block's assignments into an `Outcome`. It travels with the tasks."""

    def __init__(self, tiles: Tiles) -> None:
        self.offsets = np.cumsum([0] + [batch.n_rows for batch in tiles.batches])
        self._spool = Spool(OUTCOME_BYTES)

    def enter(
        self,
        view: CellBlock,
        segment: np.ndarray,
        *,
        fixed: np.ndarray,
        probability: np.ndarray | None = None,
        earlier: Sequence[float] = (),
    ) -> Any:
        """Enter each molecule's segment. Without a `probability`, nothing is kept of single molecules.

        `fixed` marks the segmented molecules. `earlier` gives the molecules that had been reassigned after each
        iteration but the last.
        """
        molecules = view.molecules
        cells, cell = view.cells_of(np.where(view.core, segment, -1))
        shape = len(cells), view.n_genes
        counts = count_matrix(cell, molecules.genes, molecules.counts, shape)
        segmented = count_matrix(np.where(fixed, cell, -1), molecules.genes, molecules.counts, shape)
        heights = np.zeros(len(cells))
        if molecules.coords.shape[1] == 3:
            heights = np.bincount(cell + 1, molecules.coords[:, 2] * molecules.counts, len(cells) + 1)[1:]
        extents = np.zeros((len(cells), N_RAYS), np.float32)
        if probability is not None:
            centres = centres_of(view.whole_cells()[1])
            extents = extents_of(molecules.coords, np.where(fixed, -1, cell), centres)
        start = segmented.data.sum(dtype=float)
        assigned = np.array([start, *(start + np.array(earlier)), counts.data.sum(dtype=float)])

        kept = np.flatnonzero((cell >= 0) & (probability is not None))
        batch = np.searchsorted(self.offsets[1:], molecules["row"][kept], side="right").astype(np.int32)
        order, batch_starts = counting_order(batch, len(self.offsets) - 1)
        kept = kept[order]
        stored = np.ceil((np.zeros(0) if probability is None else probability[kept]) * (SEGMENTED - 1.0))
        rows = molecules["row"][kept], cells[cell[kept]], np.where(fixed[kept], SEGMENTED, stored).astype(np.uint16)
        outcome = Outcome(Tally(cells, counts), Tally(cells, segmented), extents, heights, assigned, rows, batch_starts)
        return self._spool.put(outcome, 10 * len(kept) + 8 * (counts.nnz + segmented.nnz))


class Totals:
    """The outcomes of all blocks."""

    def __init__(
        self, row_results: RowResults, tasks: Sequence[Delayed], shape: tuple[int, int], description: str
    ) -> None:
        self._held, self._shape, self.offsets = list(run(tasks, description)), shape, row_results.offsets
        #: By cell, the star of its reassigned molecules and the sum of z over its molecules.
        self.extents, self.heights = np.zeros((shape[0], N_RAYS), np.float32), np.zeros(shape[0])
        assigned = []
        for outcome in self._outcomes():
            cells = outcome.counts.cells
            self.extents[cells] = np.maximum(self.extents[cells], outcome.extents)
            self.heights[cells] += outcome.heights
            assigned.append(np.array(outcome.assigned))
        self.assigned = np.sum(assigned, axis=0)

    def _outcomes(self) -> Iterator[Outcome]:
        return (unspool(held) for held in self._held)

    def counts(self) -> sparse.csr_array:
        return assemble(lambda: (outcome.counts for outcome in self._outcomes()), self._shape)

    def segmented(self) -> sparse.csr_array:
        return assemble(lambda: (outcome.segmented for outcome in self._outcomes()), self._shape)

    def by_batch(self) -> list[Any]:
        """For each batch of input rows, held by a spool: each row's cell or -1, and its stored probability."""
        spool, batches = Spool(OUTCOME_BYTES, total=_ROW_BYTES * self.offsets[-1]), []
        # Several batches at a time, as each pass opens every outcome.
        groups = itertools.groupby(range(len(self.offsets) - 1), lambda batch: self.offsets[batch] // 20_000_000)
        for members in (list(group) for _, group in groups):
            first, end = members[0], members[-1] + 1
            n_rows = self.offsets[end] - self.offsets[first]
            cell, probability = np.full(n_rows, -1, np.int32), np.zeros(n_rows, np.uint16)
            for outcome in self._outcomes():
                rows, cells, stored = (
                    one[outcome.batch_starts[first] : outcome.batch_starts[end]] for one in outcome.rows
                )
                rows = rows - self.offsets[first]
                cell[rows], probability[rows] = cells, stored
            for low, high in itertools.pairwise(self.offsets[first : end + 1] - self.offsets[first]):
                batches.append(spool.put((cell[low:high], probability[low:high]), _ROW_BYTES * (high - low)))
        return batches


def _count(view: CellBlock, *, row_results: RowResults) -> Any:
    return row_results.enter(view, view.segment, fixed=view.segment >= 0)


def count_segmented(tiles: Tiles, cells: Segmentation) -> Totals:
    """The segmentation as it stands."""
    row_results = RowResults(tiles)
    tasks = [task(_count, view, row_results=row_results) for view in views(tiles, cells, 0)]
    return Totals(row_results, tasks, (len(cells.found), len(tiles.genes)), "Counting molecules")
