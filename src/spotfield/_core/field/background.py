"""How dense molecules lie where there is no cell."""

import numpy as np
from scipy import ndimage

from spotfield._core.molecules.shards import BIN_MICRONS, BINS_PER_SIDE
from spotfield._core.molecules.tiles import Tiles

# Shares of the density around the average molecule.
_MOST_BACKGROUND, _LEAST_TISSUE = 0.2, 0.04
_VOID_BINS = 9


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
    most = _MOST_BACKGROUND * tiles.crowding() * BIN_MICRONS**2
    counts = np.sort(counts)
    means = np.cumsum(counts, dtype=np.float64) / np.arange(1, len(counts) + 1)
    rate = float(counts[len(counts) // 500])
    for _ in range(6):
        rate = float(means[np.searchsorted(counts, rate + 1.5 * np.sqrt(rate) + 1, side="right") - 1])
    return min(rate, most) / BIN_MICRONS**2


def tissue_thresholds(tiles: Tiles, kernel_size: float) -> tuple[float, float]:
    """Densities, per µm² or µm³, under which nothing is tissue, and which background rarely reaches.

    `kernel_size` is the effective area or volume of the kernel that measures the density.
    """
    thickness = max(tiles.high[2] - tiles.low[2], 1.0) if tiles.ndim == 3 else 1.0
    expected = background_density(tiles) / thickness * kernel_size
    # One molecule alone reaches 2 to the power of half the dimension.
    least = max(_LEAST_TISSUE * tiles.crowding() / thickness, 1.05 * 2 ** (tiles.ndim / 2) / kernel_size)
    return least, max(least, (expected + 2.8 * np.sqrt(expected) + 1) / kernel_size)
