"""The baseline for reassignment, on a sample: each molecule goes to the nearest segment, up to a distance."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from spotfield._core.cells.blocks import CellBlock, Segmentation, views
from spotfield._core.cells.nearest import nearest_segments
from spotfield._core.geometry.hulls import centres_of
from spotfield._core.model.counting import count_matrix
from spotfield._core.molecules.shards import SHARD_MICRONS, Box
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.tasks import run, task

_MOST_MOLECULES = 1_500_000  # F1 is then known to the third decimal
_CELL_RADIUS = 20.0  # µm of halo beyond the reach, so that a cell is seen whole from its middle


def _nearest_cells(view: CellBlock, *, reach: float) -> tuple[pd.DataFrame, np.ndarray]:
    molecules = view.molecules
    segment, distance = nearest_segments(view, reach) if reach else (view.segment, np.zeros(len(molecules)))
    first, hulls, _ = view.whole_cells()
    counted = view.cell[first][view.holds(centres_of(hulls))]
    columns = {
        "row": molecules["row"].astype(np.int64),
        "gene": molecules.genes,
        "count": molecules.counts,
        "cell": np.append(view.cell, np.int32(-1))[segment],
        "distance": distance,
        "in_square": view.core,
        "counted": np.append(np.isin(view.cell, counted), False)[segment],
    }
    return pd.DataFrame(columns)[view.core | columns["counted"]], counted


def sample_squares(tiles: Tiles, centres: np.ndarray) -> list[Box]:
    """Some of the squares that hold molecules and any of these middles of cells."""
    with_cells = set(map(tuple, np.unique(centres[:, :2] // SHARD_MICRONS * SHARD_MICRONS, axis=0).tolist()))
    boxes = [box for box in tiles.boxes() if box[:2] in with_cells] or tiles.boxes()
    return boxes[:: 1 + tiles.n_molecules * len(boxes) // len(tiles.boxes()) // _MOST_MOLECULES]


class Baseline:
    """The molecules of some squares, and those of the cells whose middle lies in one."""

    def __init__(self, tiles: Tiles, cells: Segmentation, boxes: Sequence[Box], reach: float) -> None:
        blocks = views(tiles, cells, reach and reach + _CELL_RADIUS, boxes)
        frames, counted = zip(
            *run([task(_nearest_cells, view, reach=reach) for view in blocks], "Comparing"), strict=True
        )
        self._molecules, self._n_genes = pd.concat(frames, ignore_index=True), len(tiles.genes)
        self._of_cells = self._molecules[self._molecules["counted"]]
        self.cells = np.unique(np.concatenate(counted))

    def cutoff_for(self, n_molecules: float) -> float:
        """The least distance within which the cells have this many molecules, the segmented ones included."""
        distances, counts = (self._of_cells[column].to_numpy() for column in ("distance", "count"))
        share = min(n_molecules / counts.sum(dtype=float), 1)
        return max(float(np.quantile(distances, share, weights=counts, method="inverted_cdf")), 0.0)

    def counts(self, cutoff: float) -> sparse.csr_array:
        """The cells' counts, when they take the molecules that are nearest to them and within `cutoff`."""
        near = self._of_cells[self._of_cells["distance"] <= cutoff]
        rows, shape = np.searchsorted(self.cells, near["cell"]), (len(self.cells), self._n_genes)
        return count_matrix(rows, near["gene"].to_numpy(copy=True), near["count"].to_numpy(copy=True), shape)

    def by_row(self, cutoff: float) -> pd.DataFrame:
        """For the squares' input rows, sorted: the `cell` within `cutoff` or -1, and whether it is `segmented`."""
        rows = self._molecules[self._molecules["in_square"]].set_index("row").sort_index()
        columns = {"cell": rows["cell"].where(rows["distance"] <= cutoff, -1), "segmented": rows["distance"] < 0}
        return pd.DataFrame(columns)


def f1_score(given: np.ndarray, segmented: np.ndarray, whole_cell: np.ndarray) -> float:
    """Of the nuclei `given` to the dangling molecules. A nucleus belongs to the whole cell that holds most of it."""
    tally = pd.DataFrame({"nucleus": given[segmented], "cell": whole_cell[segmented]}).value_counts().reset_index()
    in_cell = tally.drop_duplicates("nucleus").set_index("nucleus")["cell"]
    given, whole_cell = given[~segmented], whole_cell[~segmented]
    findable = np.isin(whole_cell, in_cell[in_cell >= 0])
    right = findable & (in_cell.reindex(given).to_numpy() == whole_cell)
    return 2 * right.sum() / max((given >= 0).sum() + findable.sum(), 1)
