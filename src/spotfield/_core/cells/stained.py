"""Reassignment from nuclei, scored against the whole cells of the same slide, on a sample of its squares."""

import numpy as np
import pandas as pd

from spotfield._core.cells.blocks import Segmentation, View, views
from spotfield._core.cells.nearest import nearest_segments
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.tasks import run, task

_MOST_MOLECULES = 3_000_000  # F1 is then known to the third decimal


def _nearest_cells(view: View, *, cutoff: float) -> pd.DataFrame:
    segment = nearest_segments(view, cutoff)[0] if cutoff else view.segment
    columns = {"cell": np.append(view.cell, -1)[segment], "segmented": view.segment >= 0}
    return pd.DataFrame(columns, index=view.molecules["row"].astype(np.int64))[view.core]


def sample_cells(tiles: Tiles, cells: Segmentation, cutoff: float) -> pd.DataFrame:
    """By input row, sorted: the nearest `cell` within `cutoff` or -1, and whether the molecule is `segmented`.

    The sample depends on the molecules alone.
    """
    boxes = tiles.boxes()[:: 1 + tiles.n_molecules // _MOST_MOLECULES]
    tasks = [task(_nearest_cells, view, cutoff=cutoff) for view in views(tiles, cells, cutoff, boxes)]
    return pd.concat(run(tasks, "Comparing with whole cells")).sort_index()


def f1_score(given: np.ndarray, segmented: np.ndarray, whole_cell: np.ndarray) -> float:
    """Of the nuclei `given` to the dangling molecules. A nucleus belongs to the whole cell that holds most of it."""
    tally = pd.DataFrame({"nucleus": given[segmented], "cell": whole_cell[segmented]}).value_counts().reset_index()
    in_cell = tally.drop_duplicates("nucleus").set_index("nucleus")["cell"]
    given, whole_cell = given[~segmented], whole_cell[~segmented]
    findable = np.isin(whole_cell, in_cell[in_cell >= 0])
    right = findable & (in_cell.reindex(given).to_numpy() == whole_cell)
    return 2 * right.sum() / max((given >= 0).sum() + findable.sum(), 1)
