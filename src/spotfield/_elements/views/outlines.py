"""The outlines of the cells in a view."""

from typing import NamedTuple

import numpy as np
import shapely
from spatialdata import SpatialData

from spotfield._elements.store.frame import Frame, apply
from spotfield._elements.store.keys import resolve
from spotfield._elements.views.images import Backdrop
from spotfield._elements.views.view import View


class Outlines(NamedTuple):
    """Closed rings."""

    vertices: np.ndarray  #: in µm
    rings: np.ndarray  #: by vertex
    shapes: np.ndarray  #: by ring: its row of the shapes
    n_in_view: int


def outlines_in(sdata: SpatialData, key: str, frame: Frame, view: View, most: int) -> Outlines:
    """The shapes in view. Of more than `most`, those nearest the middle of them all."""
    shapes = sdata.shapes[resolve(key, list(sdata.shapes), [], "cells_key")[0]]
    to_microns, geometry = frame.to_microns(shapes, key), shapes.geometry.to_numpy()
    boxes = shapely.bounds(geometry)
    centres = apply(to_microns, (boxes[:, :2] + boxes[:, 2:]) / 2)
    radii = shapes["radius"].to_numpy() if "radius" in shapes else np.hypot(*(boxes[:, 2:] - boxes[:, :2]).T) / 2
    reach = radii[:, None] * np.linalg.norm(to_microns[:2, :2], 2)
    rows = np.flatnonzero(((centres + reach >= view.box[:2]) & (centres - reach <= view.box[2:])).all(axis=1))
    if (n_in_view := len(rows)) > most:
        distances = np.abs(centres[rows] - np.median(centres[rows], axis=0)).max(axis=1)
        rows = np.sort(rows[np.argpartition(distances, most)[:most]])
    chosen = geometry[rows]
    is_circle = shapely.get_type_id(chosen) == shapely.GeometryType.POINT
    chosen[is_circle] = shapely.buffer(chosen[is_circle], radii[rows][is_circle], quad_segs=4)
    parts, owners = shapely.get_parts(chosen, return_index=True)
    vertices, rings = shapely.get_coordinates(shapely.get_exterior_ring(parts), return_index=True)
    return Outlines(apply(to_microns, vertices), rings, rows[owners], n_in_view)


def edges_in(sdata: SpatialData, key: str, frame: Frame, view: View, pixel_size: float) -> np.ndarray:
    """The view in pixels of this size, true where one of the labels `key` ends."""
    pixels = Backdrop.of_labels(sdata, key, frame).read(view, pixel_size)
    ids = np.zeros((1, 1)) if pixels is None else np.nan_to_num(pixels[..., 0])
    return (np.diff(ids, axis=0, append=ids[-1:]) != 0) | (np.diff(ids, axis=1, append=ids[:, -1:]) != 0)
