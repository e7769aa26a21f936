"""Which cells each molecule of a block is weighed against."""

from typing import NamedTuple

import numpy as np

from spotfield._core.geometry.hulls import distance_to
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.sorting import counting_order

#: Molecules in one cube of this side, in µm, share their candidates. It is under the radius of most nuclei.
BIN = 2.5
# A place seldom borders on more cells than this. Depth adds those above and below.
_CANDIDATES_IN_2D, _CANDIDATES_IN_3D = 4, 6


class Pairs(NamedTuple):
    """For each cell, a run of the molecules that it holds or may own."""

    starts: np.ndarray
    molecule: np.ndarray
    gap: np.ndarray  #: µm from the cell's segment; 0 inside it

    def cells(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.starts) - 1, dtype=np.int32), np.diff(self.starts))

    def subset(self, kept: np.ndarray) -> Pairs:
        """The pairs at these sorted positions."""
        return Pairs(np.searchsorted(kept, self.starts), self.molecule[kept], self.gap[kept])


def pair_up(
    places: np.ndarray, holder: np.ndarray, hulls: np.ndarray, z_ranges: np.ndarray, reaches: np.ndarray
) -> tuple[Pairs, np.ndarray]:
    """Pair each molecule with its holder, or else with the cells that are nearest for their `reaches`.

    `places` are float32 rows of x, y, z from 0. Also returns each molecule's nearest cell, or -1.
    """
    shape = tuple(int(float(places[:, axis].max(initial=0)) / BIN + 1e-6) + 1 for axis in range(3))
    n_candidates = _CANDIDATES_IN_3D if shape[2] > 1 else _CANDIDATES_IN_2D
    hulls, z_ranges, reaches = (np.ascontiguousarray(one, np.float32) for one in (hulls, z_ranges, reaches))
    by_bin = np.full((*shape, n_candidates), -1, np.int32)
    _rank_cells(by_bin, hulls, z_ranges, reaches)
    cells, gaps, nearest = _measure_gaps(places, holder, by_bin, hulls, z_ranges, reaches)
    order, starts = counting_order(cells.ravel(), len(hulls))
    return Pairs(starts, (order // n_candidates).astype(np.uint32), gaps.ravel()[order]), nearest


@kernel(fastmath=True, forceinline=True)
def _gap(across: float, z_ranges: np.ndarray, cell: int, z: float) -> float:
    above = max(z_ranges[cell, 0] - z, z - z_ranges[cell, 1], 0)
    return np.sqrt(max(across, 0) ** 2 + above**2)


@kernel(forceinline=True)
def _bins_between(low: float, high: float, reach: float, n_bins: int) -> range:
    return range(max(int((low - reach) / BIN), 0), min(int((high + reach) / BIN) + 1, n_bins))


@kernel(fastmath=True)
def _rank_cells(cells: np.ndarray, hulls: np.ndarray, z_ranges: np.ndarray, reaches: np.ndarray) -> None:
    costs = np.full(cells.shape, 1e9, np.float32)
    for cell, reach in enumerate(reaches):
        layers = _bins_between(z_ranges[cell, 0], z_ranges[cell, 1], reach, cells.shape[2])
        for i in _bins_between(-hulls[cell, 8], hulls[cell, 0], reach, cells.shape[0]):
            for j in _bins_between(-hulls[cell, 12], hulls[cell, 4], reach, cells.shape[1]):
                across = distance_to(hulls, cell, np.float32((i + 0.5) * BIN), np.float32((j + 0.5) * BIN))
                for k in layers:
                    cost = _gap(across, z_ranges, cell, (k + 0.5) * BIN) / reach
                    rank = cells.shape[3] - 1
                    if cost < costs[i, j, k, rank]:
                        while rank > 0 and cost < costs[i, j, k, rank - 1]:
                            costs[i, j, k, rank] = costs[i, j, k, rank - 1]
                            cells[i, j, k, rank] = cells[i, j, k, rank - 1]
                            rank -= 1
                        costs[i, j, k, rank], cells[i, j, k, rank] = cost, cell


@kernel(fastmath=True)
def _measure_gaps(
    places: np.ndarray,
    holder: np.ndarray,
    by_bin: np.ndarray,
    hulls: np.ndarray,
    z_ranges: np.ndarray,
    reaches: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    cells = np.full((len(places), by_bin.shape[3]), -1, np.int32)
    gaps, nearest = np.zeros(cells.shape, np.float32), holder.copy()
    for row in range(len(places)):
        x, y, z = places[row, 0], places[row, 1], places[row, 2]
        cells[row, 0], least = holder[row], 1e9
        for rank in range(cells.shape[1] if holder[row] < 0 else 0):
            cell = by_bin[int(x / BIN), int(y / BIN), int(z / BIN), rank]
            if cell < 0:
                break
            gap = _gap(distance_to(hulls, cell, x, y), z_ranges, cell, z)
            if gap <= reaches[cell]:
                cells[row, rank], gaps[row, rank] = cell, gap
                if gap < least:
                    nearest[row], least = cell, gap
    return cells, gaps, nearest
