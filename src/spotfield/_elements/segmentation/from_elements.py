"""Segmentations that are shapes or label images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd
import shapely
from geopandas import GeoDataFrame
from spatialdata import SpatialData

from spotfield._core.cells.blocks import Finder, exact_coords
from spotfield._core.geometry.hulls import bounds_of, hulls_of, merge_hulls
from spotfield._core.geometry.polygons import holders, rings_of
from spotfield._core.molecules.shards import Box, Molecules
from spotfield._core.runtime.tasks import run, task
from spotfield._elements.segmentation import cell_ids
from spotfield._elements.store.frame import Frame, apply
from spotfield._elements.store.rasters import finest, values_at

_SHAPES_AT_ONCE = 50_000
_PIXELS_AT_ONCE = 2048


@dataclass
class ElementSource:
    """The segments of one element."""

    key: str
    names: pd.Index  #: by segment: its cell's id
    instances: np.ndarray  #: by segment: the index of its shape, or its label
    hulls: np.ndarray
    #: For a box, segments near it and the number of the element's first segment: a finder.
    finder: Callable[[Box, np.ndarray, int], Finder]
    #: Of labels: how many pixels of each plane are in a cell.
    plane_areas: np.ndarray | None = None


def annotations(sdata: SpatialData, key: str) -> list[tuple[pd.DataFrame, str]]:
    """The rows of the user's tables that annotate an element, each with the name of its instance column."""
    found = []
    for table in sdata.tables.values():
        attrs = table.uns.get("spatialdata_attrs", {})
        if "spotfield" not in table.uns and key in np.atleast_1d(attrs.get("region", [])):
            found.append((table.obs[table.obs[attrs["region_key"]] == key], attrs["instance_key"]))
    return found


def _named(ids: Any, fallback: pd.Index, key: str) -> pd.Index:
    """Segments with no cell id are cells of their own."""
    ids = cell_ids.as_ids(ids)
    lacking = cell_ids.means_no_cell(ids)
    return ids.where(~lacking, f"{key}_" + fallback) if lacking.any() else ids


class _InShapes:
    """A finder that can also give its outlines."""

    def __init__(self, geometries: np.ndarray, radii: np.ndarray, segments: np.ndarray, matrix: np.ndarray) -> None:
        self._geometries, self._radii, self.segments, self._matrix = geometries, radii, segments, matrix

    def rings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        vertices, ring_starts, first_rings = rings_of(self._geometries)
        return apply(self._matrix, vertices), ring_starts, first_rings

    def __call__(self, molecules: Molecules) -> np.ndarray:
        return np.append(self.segments, -1)[holders(exact_coords(molecules), self.rings(), self._radii)]


def read_shapes(shapes: GeoDataFrame, key: str, matrix: np.ndarray) -> ElementSource:
    """Polygons or circles that `matrix` takes to µm. Each part of a multipolygon is a segment."""
    geometries, row = shapes.geometry.to_numpy(), np.arange(len(shapes))
    radii = np.zeros(len(shapes))
    kinds = shapely.get_type_id(geometries)
    if len(shapes) and (kinds == shapely.GeometryType.POINT).all():
        stretches = np.linalg.svd(matrix[:2, :2], compute_uv=False)
        if np.isclose(*stretches):
            radii = shapes["radius"].to_numpy(float) * stretches[0]
        else:
            geometries = shapely.buffer(geometries, shapes["radius"].to_numpy(float), quad_segs=16)
    elif (kinds != shapely.GeometryType.POLYGON).any():
        geometries, row = shapely.get_parts(geometries, return_index=True)
        # A row with no polygon stays, as an empty one.
        polygonal = shapely.get_type_id(geometries) == shapely.GeometryType.POLYGON
        lost = np.setdiff1d(np.arange(len(shapes)), row[polygonal])
        row = np.append(row[polygonal], lost)
        geometries = np.append(geometries[polygonal], [shapely.Polygon()] * len(lost))[np.argsort(row, kind="stable")]
        row, radii = np.sort(row), np.zeros(len(row))

    def hulls_from(start: int) -> np.ndarray:
        some = geometries[start : start + _SHAPES_AT_ONCE]
        vertices, owner = shapely.get_coordinates(some, return_index=True)
        return hulls_of(apply(matrix, vertices), owner, len(some))

    def finder(box: Box, near: np.ndarray, first: int) -> Finder:
        return _InShapes(geometries[near], radii[near], near + first, matrix)

    hulls = np.concatenate([hulls_from(start) for start in range(0, len(row) + 1, _SHAPES_AT_ONCE)]) + radii[:, None]
    names = cell_ids.as_ids(shapes.index)
    if "cell_id" in shapes.columns:
        names = _named(shapes["cell_id"], names, key)
    return ElementSource(key, names[row], shapes.index.to_numpy()[row], hulls, finder)


def _scan(chunk: np.ndarray, *, top: int, left: int, matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    """The label and the hull of each patch of each label, from the ends of its runs of pixels; each plane's area."""
    lines = chunk.reshape(-1, chunk.shape[-1])
    begins = np.ones(lines.shape, bool)
    np.not_equal(lines[:, 1:], lines[:, :-1], out=begins[:, 1:])
    starts = np.flatnonzero(begins)
    lengths, labels = np.diff(starts, append=lines.size), lines.ravel()[starts]
    starts, lengths, labels = starts[labels > 0], lengths[labels > 0], labels[labels > 0]
    x, y = starts % lines.shape[1] + left, starts // lines.shape[1] % chunk.shape[-2] + top
    corners = [apply(matrix, np.column_stack([x + dx, y + dy])) for dx in (0, lengths) for dy in (0, 1)]
    patch = (np.floor(corners[0] / cell_ids.PATCH) % 2**12).astype(np.int64) @ [2**12, 1]
    codes, values = pd.factorize(labels)
    group, keys = pd.factorize(codes * 2**24 + patch)
    hulls = np.maximum.reduce([hulls_of(corner, group, len(keys)) for corner in corners])
    plane_size = chunk.shape[-2] * chunk.shape[-1]
    return values[keys >> 24], hulls, np.bincount(starts // plane_size, lengths, chunk.size // plane_size)


def _in_labels(
    molecules: Molecules, *, window: Any, matrix: np.ndarray, labels: np.ndarray, segments: np.ndarray
) -> np.ndarray:
    positions = apply(matrix, exact_coords(molecules))
    if window.ndim == 3:
        positions = np.column_stack([positions, molecules["plane"]])
    values = values_at(window, positions)
    index = np.searchsorted(labels, values).clip(max=len(labels) - 1)
    return np.where(labels[index] == values, segments[index], -1)


def _label_names(sdata: SpatialData, key: str, labels: np.ndarray, several: bool) -> pd.Index:
    """Label values are not always cell ids. Vendors' readers leave the link in a table or in the matching shapes."""
    links = [(obs[instance], obs["cell_id"]) for obs, instance in annotations(sdata, key) if "cell_id" in obs]
    if several:
        links += [(obs[instance], obs.index) for obs, instance in annotations(sdata, key)]
    twin = sdata.shapes.get(key.replace("_labels", "_boundaries"))
    if twin is not None and "cell_id" in twin.columns and twin.index.dtype.kind in "iu":
        links.append((twin.index, twin["cell_id"]))
    elif twin is not None and "nucleus_labels" in key:
        # Before Xenium 2.0, a nucleus has the label of its cell.
        cells = annotations(sdata, key.replace("nucleus_labels", "cell_labels"))
        links += [(obs[instance], obs["cell_id"]) for obs, instance in cells if "cell_id" in obs]
    own = cell_ids.as_ids(labels)
    for values, ids in links:
        link = pd.Series(cell_ids.as_ids(ids), cell_ids.as_ids(values))
        if not (link.index == link).all():
            return _named(link[~link.index.duplicated()].reindex(own, fill_value=""), own, key)
    return own


def read_labels(sdata: SpatialData, key: str, frame: Frame, *, several: bool) -> ElementSource:
    """A label image at its finest scale. Each positive label is a segment."""
    array, matrix = finest(sdata.labels[key]).data, frame.to_microns(sdata.labels[key], key)
    if array.dtype == bool:
        raise ValueError(f"{key!r} is a mask. Give each cell its own label, for example with `skimage.measure.label`.")
    tiled = array.rechunk({array.ndim - 2: _PIXELS_AT_ONCE, array.ndim - 1: _PIXELS_AT_ONCE}, method="tasks")
    tops, lefts = (np.cumsum((0, *sizes)).tolist() for sizes in tiled.chunks[-2:])
    tasks = [
        task(_scan, chunk, top=tops[index[-2]], left=lefts[index[-1]], matrix=matrix)
        for index, chunk in np.ndenumerate(tiled.to_delayed())
    ]
    values, patches, areas = (np.concatenate(parts) for parts in zip(*run(tasks, "Reading labels"), strict=True))
    planes = np.split(np.arange(array[..., 0, 0].size), np.cumsum(tiled.chunks[0])[:-1] if array.ndim == 3 else [])
    plane_areas = np.bincount(np.concatenate([np.tile(some, len(tasks) // len(planes)) for some in planes]), areas)
    labels, segment = np.unique(values, return_inverse=True)
    places = pd.DataFrame(bounds_of(patches), columns=["x0", "y0", "x1", "y1"]).assign(id=values)
    cell_ids.refuse_scattered(cell_ids.scattered(places, ["id"]), f"the labels {key!r}")
    to_pixels = np.linalg.inv(matrix)

    def finder(box: Box, near: np.ndarray, first: int) -> Finder:
        corners = apply(to_pixels, np.array([[x, y] for x in box[::2] for y in box[1::2]]))
        (left, top), (right, bottom) = np.maximum([corners.min(axis=0), corners.max(axis=0) + 1], 0).astype(int)
        # Optimising drops the rest of the image from the graph that travels with the task.
        (window,) = dask.optimize(array[..., top:bottom, left:right])
        shifted = to_pixels.copy()
        shifted[:2, 3] -= left, top
        return partial(_in_labels, window=window, matrix=shifted, labels=labels[near], segments=near + first)

    names = _label_names(sdata, key, labels, several)
    hulls = merge_hulls(patches, segment, len(labels))
    return ElementSource(key, names, labels.astype(np.int64), hulls, finder, plane_areas)
