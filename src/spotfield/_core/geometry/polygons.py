"""Which polygon or circle holds each molecule."""

import numpy as np
import shapely

from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.sorting import sort_into_bins

_BIN = 4.0


@kernel(forceinline=True)
def ring_holds(ring: np.ndarray, x: float, y: float) -> bool:
    """Whether the ring of (x, y) vertices, open or closed, holds the place, by the even-odd rule."""
    inside = False
    ax, ay = ring[-1, 0], ring[-1, 1]
    for k in range(len(ring)):
        bx, by = ring[k, 0], ring[k, 1]
        if (ay > y) != (by > y) and x < ax + (y - ay) * (bx - ax) / (by - ay):
            inside = not inside
        ax, ay = bx, by
    return inside


def rings_of(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The vertices of polygons, where each ring starts among them, and where each polygon's rings start.

    A point is a ring of one vertex.
    """
    rings, n_rings = geometries, np.ones(len(geometries), int)
    if shapely.get_num_interior_rings(geometries).any():
        rings, owner = shapely.get_rings(geometries, return_index=True)
        n_rings = np.bincount(owner, minlength=len(geometries))
    ring_starts = np.append(0, np.cumsum(shapely.get_num_coordinates(rings)))
    return shapely.get_coordinates(rings), ring_starts, np.append(0, np.cumsum(n_rings))


def holders(coords: np.ndarray, rings: tuple[np.ndarray, np.ndarray, np.ndarray], radii: np.ndarray) -> np.ndarray:
    """For each place, the polygon of `rings_of` that holds it, or -1. Those with a radius are circles.

    Where several do, it is the one whose middle is nearest.
    """
    holder = np.full(len(coords), -1, np.int32)
    if len(coords):
        x, y = coords[:, 0] - coords[:, 0].min(), coords[:, 1] - coords[:, 1].min()
        n_columns, n_rows = int(x.max() / _BIN) + 1, int(y.max() / _BIN) + 1
        order, starts = sort_into_bins(x, y, _BIN, (n_rows, n_columns))
        grid = (order, starts, coords[0, 0] - x[0], coords[0, 1] - y[0], n_columns, n_rows)
        _hold(np.ascontiguousarray(coords), grid, *rings, np.array(radii, np.float64), holder)
    return holder


@kernel(error_model="numpy")
def _hold(
    coords: np.ndarray,
    grid: tuple,
    vertices: np.ndarray,
    ring_starts: np.ndarray,
    first_rings: np.ndarray,
    radii: np.ndarray,
    holder: np.ndarray,
) -> None:
    order, starts, origin_x, origin_y, n_columns, n_rows = grid
    nearest = np.full(len(coords), np.inf)
    for shape in range(len(radii)):
        left, top, right, bottom = np.inf, np.inf, -np.inf, -np.inf
        for vertex in range(ring_starts[first_rings[shape]], ring_starts[first_rings[shape] + 1]):
            left, right = min(left, vertices[vertex, 0] - radii[shape]), max(right, vertices[vertex, 0] + radii[shape])
            top, bottom = min(top, vertices[vertex, 1] - radii[shape]), max(bottom, vertices[vertex, 1] + radii[shape])
        first = min(max(int((left - origin_x) / _BIN), 0), n_columns)
        end = min(max(int((right - origin_x) / _BIN) + 1, first), n_columns)
        for line in range(max(int((top - origin_y) / _BIN), 0), min(int((bottom - origin_y) / _BIN) + 1, n_rows)):
            for row in order[starts[line * n_columns + first] : starts[line * n_columns + end]]:
                x, y = coords[row, 0], coords[row, 1]
                if (x < left) | (x > right) | (y < top) | (y > bottom):
                    continue
                squared = (x - (left + right) / 2) ** 2 + (y - (top + bottom) / 2) ** 2
                inside = squared < radii[shape] ** 2
                for ring in range(first_rings[shape], first_rings[shape + 1]):
                    inside ^= ring_holds(vertices[ring_starts[ring] : ring_starts[ring + 1]], x, y)
                if inside and squared < nearest[row]:
                    holder[row], nearest[row] = shape, squared
