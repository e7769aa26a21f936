"""The separate pieces of tissue on one slide: the cores of a microarray, or sections."""

from collections.abc import Sequence
from string import ascii_uppercase

import numpy as np
import shapely
from scipy import ndimage
from scipy.spatial import KDTree

_FAINT = 0.06  # of the usual density of tissue, under which it is glass
_SPECK = 0.03  # of a usual core's area: a smaller piece is no sample by itself
_FITS = 1.15  # pieces are one torn core if together they are at most this many usual cores wide
_CLOSED = 100.0  # µm: narrower bays and tears lie within the outline


def _pieces(counts: np.ndarray, corner: np.ndarray, side: float) -> np.ndarray:
    """Polygons around the connected tissue in a raster of molecules, the largest first."""
    density = ndimage.gaussian_filter(counts, 0.7)
    usual = np.quantile(density, 0.5, weights=np.sqrt(counts), method="inverted_cdf")
    is_tissue = ndimage.binary_fill_holes(density > _FAINT * usual)
    rows, edges = np.nonzero(np.diff(is_tissue, prepend=False, append=False))
    runs = shapely.box(edges[::2], rows[::2], edges[1::2], rows[::2] + 1)
    pieces = shapely.transform(shapely.get_parts(shapely.union_all(runs)), lambda places: corner + side * places)
    return pieces[np.argsort(-shapely.area(pieces), kind="stable")]


def outline_cores(counts: np.ndarray, corner: np.ndarray, side: float) -> list[shapely.Geometry]:
    """From a raster (y, x) of molecules, whose pixels have this `side` in µm and begin at this `corner`."""
    pieces = _pieces(counts, corner, side)
    areas, hulls = shapely.area(pieces), shapely.convex_hull(pieces)
    measures = [areas, shapely.minimum_bounding_radius(hulls)]
    usual_area, usual_radius = np.quantile(measures, 0.5, 1, weights=areas, method="inverted_cdf")
    cores: list[shapely.Geometry] = []
    for piece in pieces[areas > _SPECK / 10 * usual_area]:
        radii = shapely.minimum_bounding_radius(shapely.union(shapely.convex_hull(cores), piece))
        if len(cores) and radii.min() < _FITS * usual_radius:
            cores[radii.argmin()] |= piece
        else:
            cores.append(piece)
    cores = [core for core in cores if core.area > _SPECK * usual_area]
    return [core.buffer(_CLOSED).buffer(side / 2 - _CLOSED).simplify(side / 4) for core in cores]


def rows_and_columns(cores: Sequence[shapely.Geometry]) -> np.ndarray:
    """Each core's row and column from 0, on a grid that may lie askew."""
    circles = shapely.minimum_bounding_circle(cores)
    middles, radius = shapely.get_coordinates(shapely.centroid(circles)), np.median(shapely.length(circles)) / 2 / np.pi
    places = middles @ [1, 1j]
    if len(cores) > 3:
        steps = places[KDTree(middles).query(middles, 2)[1][:, 1]] - places
        places = places * np.exp(-1j * np.angle(((steps / np.abs(steps)) ** 4).sum()) / 4)
    numbers = np.zeros((len(cores), 2), int)
    for axis, along in enumerate([places.imag, places.real]):
        order = np.argsort(along)
        numbers[order[1:], axis] = np.cumsum(np.diff(along[order]) > radius)
    return numbers


def name_of(row: int, column: int) -> str:
    """Such as "B3". After row Z comes AA."""
    return f"{ascii_uppercase[row % 26] * (1 + row // 26)}{column + 1}"
