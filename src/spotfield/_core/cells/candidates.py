"""Which cells each dangling molecule of a block is weighed against."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spotfield._core.geometry.hulls import distance_to
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.sorting import bins_of, sort_into_bins

BIN = 3.0
_BINS_PER_PATCH = 7
_MOLECULES_PER_PROBE, _FEWEST_PROBES = 8, 6000
# Steps of a low-discrepancy sequence in three dimensions.
_PROBE_STEPS = np.array([0.8191725133961645, 0.6710436067037893, 0.5497004779019703])


@dataclass(frozen=True)
class Points:
    """Dangling molecules and probes, sorted by bin, in float32 µm from the block's corner.

    Probes are weightless points spread evenly over the tissue. Summing a density over them integrates it.
    """

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    gene: np.ndarray
    weight: np.ndarray
    row: np.ndarray  #: among the block's molecules; -1 for a probe
    starts: np.ndarray  #: of each bin
    shape: tuple[int, int]  #: rows and columns of bins
    probe_area: float
    thickness: float  #: 0 in 2D

    @classmethod
    def of(cls, coords: np.ndarray, genes: np.ndarray, weights: np.ndarray, dangling: np.ndarray) -> "Points":
        """`coords` are three rows (x, y, z) that start at 0, and `dangling` holds indices."""
        extent = np.maximum(coords.max(axis=1), np.array([1, 1, 0], np.float32))
        n_columns, n_rows = (int(side / BIN) + 1 for side in extent[:2])
        n_probes = max(len(dangling) // _MOLECULES_PER_PROBE, _FEWEST_PROBES)
        probes = _PROBE_STEPS[:, None] * np.arange(n_probes)
        probes = ((probes - np.floor(probes)) * extent[:, None]).astype(np.float32)
        shape = n_rows, n_columns
        # Bare glass is no evidence that the background is low.
        occupied = np.zeros(n_rows * n_columns, bool)
        occupied[bins_of(coords[0], coords[1], BIN * _BINS_PER_PATCH, shape)] = True
        probes = probes[:, occupied[bins_of(probes[0], probes[1], BIN * _BINS_PER_PATCH, shape)]]
        places = np.concatenate([coords.take(dangling, axis=1), probes], axis=1)
        order, starts = sort_into_bins(places[0], places[1], BIN, shape)
        row = np.append(dangling, np.full(probes.shape[1], -1))[order]
        x, y, z = places.take(order, axis=1)
        area, thickness = float(extent[0] * extent[1]) / n_probes, float(extent[2])
        return cls(x, y, z, genes[row], weights[row] * (row >= 0), row, starts, shape, area, thickness)


class Pairs(NamedTuple):
    """For each cell, a run of the points that it may own."""

    starts: np.ndarray
    point: np.ndarray
    distance: np.ndarray  #: from the cell's outline


def pair_up(
    points: Points, hulls: np.ndarray, z_ranges: np.ndarray, n_nearest: int, reach: float
) -> tuple[Pairs, np.ndarray]:
    """Pair the points of each bin with its nearest hulls. Also returns each point's distance from the nearest."""
    hulls, z_ranges = np.ascontiguousarray(hulls, np.float32), np.ascontiguousarray(z_ranges, np.float32)
    nearest = _nearest_to_bins(hulls, *points.shape, n_nearest, float(reach + BIN * 0.71))
    *pairs, gap = _expand(hulls, z_ranges, nearest, points.starts, points.x, points.y, points.z, float(reach))
    return Pairs(*pairs), gap


@kernel(fastmath=True)
def _nearest_to_bins(hulls: np.ndarray, n_rows: int, n_columns: int, n_nearest: int, reach: float) -> np.ndarray:
    distances = np.full((n_rows * n_columns, n_nearest), reach, np.float32)
    cells = np.full((n_rows * n_columns, n_nearest), -1, np.int32)
    for cell in range(len(hulls)):
        left, right = (
            max(0, int((-hulls[cell, 8] - reach) / BIN)),
            min(n_columns, int((hulls[cell, 0] + reach) / BIN) + 1),
        )
        top, bottom = (
            max(0, int((-hulls[cell, 12] - reach) / BIN)),
            min(n_rows, int((hulls[cell, 4] + reach) / BIN) + 1),
        )
        for row in range(top, bottom):
            for column in range(left, right):
                distance = distance_to(hulls, cell, np.float32((column + 0.5) * BIN), np.float32((row + 0.5) * BIN))
                index, rank = row * n_columns + column, n_nearest - 1
                if distance < distances[index, rank]:
                    while rank > 0 and distance < distances[index, rank - 1]:
                        distances[index, rank], cells[index, rank] = distances[index, rank - 1], cells[index, rank - 1]
                        rank -= 1
                    distances[index, rank], cells[index, rank] = distance, cell
    return cells


@kernel(fastmath=True)
def _expand(
    hulls: np.ndarray,
    z_ranges: np.ndarray,
    nearest: np.ndarray,
    bin_starts: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    z: np.ndarray,
    reach: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    starts = np.zeros(len(hulls) + 1, np.int64)
    for index in range(len(nearest)):
        for cell in nearest[index]:
            if cell >= 0:
                starts[cell + 1] += bin_starts[index + 1] - bin_starts[index]
    for cell in range(len(hulls)):
        starts[cell + 1] += starts[cell]
    free = starts.copy()
    point, distance = np.empty(starts[-1], np.uint32), np.empty(starts[-1], np.float32)
    for index in range(len(nearest)):
        for cell in nearest[index]:
            if cell >= 0:
                for i in range(bin_starts[index], bin_starts[index + 1]):
                    point[free[cell]] = i
                    free[cell] += 1
    gap = np.full(len(x), reach, np.float32)
    zero = np.float32(0)
    for cell in range(len(hulls)):
        for j in range(starts[cell], starts[cell + 1]):
            i = point[j]
            across = max(distance_to(hulls, cell, x[i], y[i]), zero)
            above = max(z_ranges[cell, 0] - z[i], z[i] - z_ranges[cell, 1], zero)
            distance[j] = np.sqrt(across * across + above * above)
            gap[i] = min(gap[i], distance[j])
    return starts, point, distance, gap
