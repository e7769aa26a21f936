"""How far places lie from the edge of a region of pixels."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from spotfield._core.geometry.blobs import remove_blobs
from spotfield._core.geometry.grid import Grid

_GAP = 2.0  # µm on either side: cells that lie this near each other are one region


def without_specks(mask: np.ndarray, pixel_size: float, min_area: float) -> np.ndarray:
    """A region with its cracks closed, and without islands and holes of less than `min_area` µm²."""
    width = 1 + 2 * round(_GAP / pixel_size)
    closed = ndimage.minimum_filter(ndimage.maximum_filter(mask, width), width)
    least = min_area / pixel_size**2
    if mask.ndim == 3:
        least *= min(np.sqrt(least), len(mask))
    sides = closed.astype(np.uint8)
    remove_blobs(sides, round(least))
    sides = 1 - sides
    remove_blobs(sides, min(round(least), np.count_nonzero(sides)))
    return sides == 0


def edge_of(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """The middles, in µm, of the faces between the region and the rest. The border of the grid is no edge."""
    halfway = np.eye(mask.ndim) / 2
    return np.vstack([grid.centres(np.argwhere(np.diff(mask, axis=axis)) + halfway[axis]) for axis in range(mask.ndim)])


def signed_distances(places: np.ndarray, edge: np.ndarray, mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Negative inside the region, and NaN if it has no `edge`."""
    if not len(edge):
        return np.full(len(places), np.nan)
    on_grid, indices = grid.indices(places)
    signs = np.ones(len(places))
    signs[on_grid] -= 2 * mask[tuple(indices.T)]
    return signs * KDTree(edge).query(places)[0]
