"""The pixels whose centres lie in polygons."""

from collections.abc import Callable

import numpy as np
import shapely

from spotfield._core.geometry.polygons import rings_of


def pixels_in(
    polygons: np.ndarray, to_pixels: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Polygon, row and column of each pixel of a grid in each polygon. Polygons may overlap.

    One that is too small to hold a pixel's centre gets the pixel under it.
    """
    parts, polygon_of_part = polygons, np.arange(len(polygons))
    if (shapely.get_type_id(polygons) != shapely.GeometryType.POLYGON).any():
        parts, polygon_of_part = shapely.get_parts(polygons, return_index=True)
        is_flat = shapely.get_type_id(parts) == shapely.GeometryType.POLYGON
        parts, polygon_of_part = parts[is_flat], polygon_of_part[is_flat]
    vertices, ring_starts, first_rings = rings_of(parts)
    vertices = to_pixels(vertices)
    ring, first = _expand(ring_starts[:-1], np.maximum(ring_starts[1:] - 1, ring_starts[:-1]))
    owner = np.repeat(polygon_of_part, np.diff(first_rings))[ring]
    (x0, y0), (x1, y1) = vertices[first].T, vertices[first + 1].T

    # Each edge crosses the centre lines of some rows; sorted along a row, crossings pair up into runs.
    low, high = (np.ceil(y - 0.5).clip(0, shape[0]).astype(np.int64) for y in (np.minimum(y0, y1), np.maximum(y0, y1)))
    edge, row = _expand(low, high)
    x = x0[edge] + (row + 0.5 - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    column = np.ceil(x - 0.5).clip(0, shape[1]).astype(np.int64)
    crossings = np.sort((owner[edge] * shape[0] + row) * (shape[1] + 1) + column)
    line, column = np.divmod(crossings, shape[1] + 1)
    run, columns = _expand(column[::2], column[1::2])
    owners, rows = (values[run] for values in np.divmod(line[::2], shape[0]))

    missed = np.flatnonzero(np.bincount(owners, minlength=len(polygons)) == 0)
    places, index = shapely.get_coordinates(shapely.point_on_surface(polygons[missed]), return_index=True)
    places = to_pixels(places)
    on_grid = ((places >= 0) & (places < shape[::-1])).all(axis=1)
    x, y = places[on_grid].astype(np.int64).T
    return np.append(owners, missed[index[on_grid]]), np.append(rows, y), np.append(columns, x)


def _expand(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every value of some ranges, with the number of its range."""
    lengths = stops - starts
    index = np.repeat(np.arange(len(starts)), lengths)
    return index, np.arange(len(index)) + (stops - np.cumsum(lengths))[index]
