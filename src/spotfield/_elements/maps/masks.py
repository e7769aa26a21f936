"""Regions that a user drew, as shapes or labels."""

from collections.abc import Callable

import numpy as np
import shapely
from geopandas import GeoDataFrame
from spatialdata import SpatialData

from spotfield._elements.store.frame import Frame, apply
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.rasters import finest, values_at


def outlines(shapes: GeoDataFrame) -> np.ndarray:
    """Valid geometries in the shapes' own coordinates, with circles as polygons."""
    geometries = shapes.geometry.to_numpy()
    if "radius" in shapes and (shapely.get_type_id(geometries) == shapely.GeometryType.POINT).all():
        return shapely.buffer(geometries, shapes["radius"].to_numpy())
    return mended(geometries)


def mended(geometries: np.ndarray) -> np.ndarray:
    """A copy in which those that crossed themselves are valid, and those with no area are empty."""
    valid, invalid = geometries.copy(), ~shapely.is_valid(geometries)
    valid[invalid] = shapely.make_valid(geometries[invalid], method="structure", keep_collapsed=False)
    return valid


def read_mask(sdata: SpatialData, mask_key: str, frame: Frame) -> Callable[[np.ndarray], np.ndarray]:
    """A function that says which rows of µm coordinates lie in any shape, or on any label but 0."""
    resolve(mask_key, [*sdata.shapes, *sdata.labels], [], "mask_key")
    element = sdata[mask_key]
    if mask_key in sdata.shapes:
        from_microns = np.linalg.inv(frame.to_microns(element, mask_key))
        region = shapely.union_all(outlines(element))
        shapely.prepare(region)
        return lambda coords: shapely.intersects_xy(region, apply(from_microns, coords[:, :2]))
    labels = finest(element).data

    def contains(coords: np.ndarray) -> np.ndarray:
        array = (labels != 0).any(axis=0) if labels.ndim > coords.shape[1] else labels
        to_pixels = np.linalg.inv(frame.to_microns(element, mask_key, array.ndim))
        return values_at(array, apply(to_pixels, coords[:, : array.ndim])) != 0

    return contains
