"""Convex outlines as 16 numbers: how far the shape reaches in each of 16 directions.

The hull of a union is the maximum of the parts' hulls, so hulls from tiles merge exactly and in any order, and the
distance to one is a few multiplications. A hull of nothing is minus infinity.
"""

import numpy as np
import shapely

from spotfield._core.runtime.kernels import kernel

N_DIRECTIONS = 16
_ANGLES = np.arange(N_DIRECTIONS) * 2 * np.pi / N_DIRECTIONS
DIRECTIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)]).round(15)
_SHORT_DIRECTIONS = DIRECTIONS.astype(np.float32)


def empty_hulls(n: int) -> np.ndarray:
    """`n` hulls of nothing."""
    return np.full((n, N_DIRECTIONS), -np.inf)


def hulls_of(coords: np.ndarray, owner: np.ndarray, n: int) -> np.ndarray:
    """The hull of each owner's rows of x, y. Rows with a negative owner are left out."""
    hulls = empty_hulls(n)
    _stretch(hulls, np.require(coords, np.float64, "CW"), np.require(owner, np.int32, "CW"))
    return hulls


def merge_hulls(hulls: np.ndarray, owner: np.ndarray, n: int) -> np.ndarray:
    """The hull of each owner's hulls."""
    merged = empty_hulls(n)
    merged[owner] = hulls
    shared = np.flatnonzero(np.bincount(owner)[owner] > 1)  # few, and `at` is slow
    np.maximum.at(merged, owner[shared], hulls[shared])
    return merged


@kernel
def _stretch(hulls: np.ndarray, coords: np.ndarray, owner: np.ndarray) -> None:
    for row in range(len(owner)):
        if owner[row] >= 0:
            hull, x, y = hulls[owner[row]], coords[row, 0], coords[row, 1]
            for k in range(N_DIRECTIONS):
                hull[k] = max(hull[k], x * DIRECTIONS[0, k] + y * DIRECTIONS[1, k])


@kernel(fastmath=True, forceinline=True)
def distance_to(hulls: np.ndarray, index: int, x: float, y: float) -> float:
    """From a place to a float32 hull, to within 2%; negative inside."""
    distance = np.float32(-1e9)
    for k in range(N_DIRECTIONS):
        distance = max(distance, x * _SHORT_DIRECTIONS[0, k] + y * _SHORT_DIRECTIONS[1, k] - hulls[index, k])
    return distance


def reach_of(places: np.ndarray) -> np.ndarray:
    """The hulls of single places. Adding one to a hull moves it there."""
    return places[..., :1] * DIRECTIONS[0] + places[..., 1:2] * DIRECTIONS[1]


def centres_of(hulls: np.ndarray) -> np.ndarray:
    """The Steiner points, which lie inside."""
    return np.einsum("nk,ak->na", hulls, DIRECTIONS) * (2 / N_DIRECTIONS)


def bounds_of(hulls: np.ndarray) -> np.ndarray:
    """Rows of min x, min y, max x, max y."""
    return hulls[:, [8, 12, 0, 4]] * [-1, -1, 1, 1]


def radii_of(hulls: np.ndarray) -> np.ndarray:
    """Half the mean width."""
    return hulls.mean(axis=1)


def as_polygons(hulls: np.ndarray, margin: float = 0.05) -> np.ndarray:
    """Shapely polygons. The margin gives an area even to the hull of one place."""
    (x, y), (next_x, next_y) = DIRECTIONS, np.roll(DIRECTIONS, -1, axis=1)
    polygons = np.empty(len(hulls), object)
    for start in range(0, len(hulls), 50_000):
        reach = (hulls[start : start + 50_000] + margin) / np.sin(_ANGLES[1])
        following = np.roll(reach, -1, axis=1)
        corners = np.stack([reach * next_y - following * y, following * x - reach * next_x], axis=-1)
        polygons[start : start + 50_000] = shapely.polygons(corners)
    return polygons
