"""How dense molecules lie where there is no cell."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from spotfield._core.geometry.grid import Grid, Raster
from spotfield._core.molecules.shards import BIN_MICRONS, BINS_PER_SIDE, SHARD_MICRONS, Box
from spotfield._core.molecules.tiles import Tiles

# Shares of the density around the average molecule.
_ALL_TISSUE, _MOST_BACKGROUND, _LEAST_TISSUE = 0.6, 0.2, 0.04
_VOID_BINS = 9
_LOCAL_SIDE = 128  # µm


def background_density(tiles: Tiles) -> float:
    """Molecules per µm² in the emptiest kind of place that was imaged."""
    keys = np.array(list(tiles.bin_counts))
    corner = keys.min(axis=0)
    counts = np.zeros((np.ptp(keys, axis=0) + 1) * BINS_PER_SIDE, np.float32)
    for (row, column), bins in zip((keys - corner) * BINS_PER_SIDE, tiles.bin_counts.values(), strict=True):
        counts[row : row + BINS_PER_SIDE, column : column + BINS_PER_SIDE] = bins
    # What was not imaged has no molecule at all, and the bins at its edge are only partly filled.
    first = np.floor(tiles.low[1::-1] / BIN_MICRONS).astype(int) - corner * BINS_PER_SIDE
    last = np.floor(tiles.high[1::-1] / BIN_MICRONS).astype(int) - corner * BINS_PER_SIDE
    counts = counts[first[0] + 1 : last[0], first[1] + 1 : last[1]]
    void = ~ndimage.maximum_filter(counts > 0, _VOID_BINS)
    counts = counts[~ndimage.maximum_filter(void, _VOID_BINS + 2)]
    if not counts.size:
        return 0.0
    # Climb from the lowest bins to the mean of their Poisson distribution.
    counts = np.sort(counts)
    means = np.cumsum(counts, dtype=np.float64) / np.arange(1, len(counts) + 1)
    rate = float(counts[len(counts) // 500])
    for _ in range(6):
        rate = float(means[np.searchsorted(counts, rate + 1.5 * np.sqrt(rate) + 1, side="right") - 1])
    return rate / BIN_MICRONS**2


def _local_crowding(tiles: Tiles) -> tuple[Raster, np.ndarray]:
    """`Tiles.crowding` around each of some large squares, at most the slide's, and the highest on each one's island.

    An island is a stretch of squares that hold molecules. An empty square takes after the nearest that does.
    """
    keys, per_shard = np.array(list(tiles.bin_counts)), SHARD_MICRONS // _LOCAL_SIDE
    corner, n_bins = keys.min(axis=0), _LOCAL_SIDE // BIN_MICRONS
    counts = np.minimum(np.array(list(tiles.bin_counts.values())), tiles.bin_cap)
    counts = counts.reshape(-1, per_shard, n_bins, per_shard, n_bins)
    moments = np.zeros((2, *(np.ptp(keys, axis=0) + 1), per_shard, per_shard))
    moments[:, *(keys - corner).T] = counts.sum(axis=(2, 4)), (counts**2).sum(axis=(2, 4))
    moments = moments.transpose(0, 1, 3, 2, 4).reshape(2, moments.shape[1] * per_shard, -1)
    first, second = ndimage.gaussian_filter(moments, 1.0, axes=(1, 2), mode="constant")
    nearest = tuple(ndimage.distance_transform_edt(moments[0] == 0, return_distances=False, return_indices=True))
    crowding = np.minimum(second[nearest] / first[nearest] / BIN_MICRONS**2, tiles.crowding())
    islands, n_islands = ndimage.label(moments[0] > 0, np.ones((3, 3)))
    highest = np.asarray(ndimage.maximum(crowding, islands, np.arange(1, n_islands + 1)))
    grid = Grid(tuple(corner[::-1] * float(SHARD_MICRONS)), _LOCAL_SIDE, crowding.shape)
    return Raster(grid, crowding), highest[islands[nearest] - 1]


@dataclass(frozen=True)
class Thresholds:
    """Which densities are tissue. They follow the tissue nearby, so that a faint one beside a deep one is kept."""

    crowding: Raster  # molecules per µm²
    to_pixels: float  # from that to molecules a pixel
    # These two are molecules a pixel: what one molecule alone reaches, and by square what background rarely does.
    lone: float
    background: np.ndarray

    @classmethod
    def of(cls, tiles: Tiles, grid: Grid, kernel_size: float) -> Thresholds:
        """`kernel_size` is the effective number of pixels of the kernel that measures the density."""
        to_pixels = grid.pixel_size**2 / grid.planes
        crowding, of_island = _local_crowding(tiles)
        rate = background_density(tiles)
        # An island that is hardly denser than the emptiest place is all tissue, and shows no background.
        rates = np.where(rate > _ALL_TISSUE * of_island, 0, np.minimum(rate, _MOST_BACKGROUND * of_island))
        expected = rates * to_pixels * kernel_size
        lone, background = 1.05 * 2 ** (tiles.ndim / 2), expected + 2.8 * np.sqrt(expected) + 1
        return cls(crowding, to_pixels, lone / kernel_size, background / kernel_size)

    def in_box(self, box: Box) -> tuple[float, float, float]:
        """Molecules a pixel: around the usual molecule, under which nothing is tissue, and over which all is."""
        grid = self.crowding.grid
        corners = ((np.reshape(box, (2, 2)) - grid.origin) // grid.pixel_size)[:, ::-1]
        (top, left), (bottom, right) = corners.clip(0, np.subtract(grid.shape, 1)).astype(int)
        squares = np.s_[top : bottom + 1, left : right + 1]
        usual = float(self.crowding.data[squares].max() * self.to_pixels)
        least = max(_LEAST_TISSUE * usual, self.lone)
        return usual, least, max(least, float(self.background[squares].max()))
