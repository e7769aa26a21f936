"""Kernels on polygons that are held as arrays of vertices."""

import numba
import numpy as np


@numba.njit(nogil=True, cache=True, inline="always")
def ring_holds(ring: np.ndarray, x: float, y: float) -> bool:
    """Whether the open ring of (x, y) vertices holds the place, by the even-odd rule."""
    inside = False
    ax, ay = ring[-1, 0], ring[-1, 1]
    for k in range(len(ring)):
        bx, by = ring[k, 0], ring[k, 1]
        if (ay > y) != (by > y) and x < ax + (y - ay) * (bx - ax) / (by - ay):
            inside = not inside
        ax, ay = bx, by
    return inside
