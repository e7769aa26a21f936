"""Maps and outlines as GeoJSON."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import shapely
from spatialdata import SpatialData

from spotfield._core.geometry.grid import Window
from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.class_maps import colors_for, read_class_map, stored_colors
from spotfield._elements.maps.masks import mended, outlines
from spotfield._elements.points.batches import as_text
from spotfield._elements.store.frame import apply, matrices, shared_system
from spotfield._elements.store.freshness import check_fresh
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import lookup
from spotfield._elements.store.rasters import computed
from spotfield._settings import logger
from spotfield.io._export import GROUP_COLUMNS, _replacing

#: Maps are traced in squares of this many pixels a side, so that empty ones cost nothing.
_SQUARE = 512
_SHAPES_AT_ONCE = 10_000

#: Geometries, each with its properties.
Features = tuple[np.ndarray, list[dict[str, Any]]]


def export_geojson(
    sdata: SpatialData,
    path: str | os.PathLike[str],
    *,
    key: str = "domains",
    coordinate_system: str | None = None,
    plane: int | None = None,
) -> None:
    """Write domains, cell-type regions or cell outlines as GeoJSON, which QuPath imports.

    Parameters
    ----------
    sdata
        The object.
    path
        The file.
    key
        A map such as ``domains`` or ``cell_types``, which gives an annotation for each class; or shapes such as
        ``sparcle_cells``, which give a detection for each cell, named by its id and classified by its type or cluster.
        Shapes that cross themselves are mended, and those with no area are left out.
    coordinate_system
        The system to write in: by default ``"global"``. QuPath expects the pixels of its image, which is what that is
        after most of spatialdata-io's readers. With no such system, as for seqFISH, the default is the pixels of your
        image in the element's first system by name, or that system itself if it has no image.
    plane
        Index of the z plane of a 3D map. By default the middle one.

    Returns
    -------
    Nothing; the object is not changed.

    Examples
    --------
    >>> sf.io.export_geojson(sdata, "domains.geojson")
    >>> sf.io.export_geojson(sdata, "cells.geojson", key="sparcle_cells")
    """
    resolve(key, [*sdata.labels, *sdata.shapes], [], "key")
    systems = matrices(sdata[key])
    if coordinate_system is None and (coordinate_system := shared_system(systems)) != "global":
        logger.info(f"Writing {key!r} in the coordinate system {coordinate_system!r}, or in the pixels of its image")
        systems = {name: _to_pixels(sdata, name) @ systems[name] for name in systems.keys() & {coordinate_system}}
    if coordinate_system not in systems:
        raise ValueError(
            f"{key!r} is not in the coordinate system {coordinate_system!r} but in {listed(list(systems))}."
        )
    parts = _map_features(sdata, key, plane) if key in sdata.labels else _shape_features(sdata, key)
    features = itertools.chain.from_iterable(_as_json(part, systems[coordinate_system]) for part in parts)
    with _replacing(path) as file:
        write_collection(file, "FeatureCollection", features)


def _to_pixels(sdata: SpatialData, system: str) -> np.ndarray:
    """From a coordinate system to the pixels of the user's first image in it, if there is one."""
    placements = [matrices(image) for name, image in sdata.images.items() if lookup(sdata, name) is None]
    return np.linalg.inv(next((one[system] for one in placements if system in one), np.eye(4)))


def write_collection(file: Path, kind: str, members: Iterable[str]) -> None:
    """Write a FeatureCollection or a GeometryCollection, with each member's JSON on a line."""
    name = {"FeatureCollection": "features", "GeometryCollection": "geometries"}[kind]
    with file.open("w", encoding="utf-8") as stream:
        stream.write(f'{{"type": "{kind}", "{name}": [')
        for number, member in enumerate(members):
            stream.write(f"{',' if number else ''}\n{member}")
        stream.write("\n]}\n")


def valid_polygons(geometries: np.ndarray, matrix: np.ndarray, decimals: int) -> np.ndarray:
    """Flat geometries, moved and rounded. One that crosses itself is mended, and one with no area comes out empty."""
    return mended(shapely.transform(geometries, lambda coords: apply(matrix, coords).round(decimals)))


def _as_json(features: Features, matrix: np.ndarray) -> Iterator[str]:
    geometries, properties = features
    placed = valid_polygons(geometries, matrix, decimals=6)
    kept = shapely.area(placed) > 0
    for geometry, notes in zip(shapely.to_geojson(placed[kept]), itertools.compress(properties, kept), strict=True):
        yield f'{{"type": "Feature", "geometry": {geometry}, "properties": {json.dumps(notes)}}}'


def _classification(name: str, color: str) -> dict[str, Any]:
    from matplotlib.colors import to_rgb

    return {"classification": {"name": name, "color": [round(255 * part) for part in to_rgb(color)]}}


def _map_features(sdata: SpatialData, key: str, plane: int | None) -> Iterator[Features]:
    table = sdata.tables.get(f"{key}_table") if (result := lookup(sdata, key)) is None else result.table
    is_domains = "domain" in key if table is None else "domain" in table.obs and "cell_type" not in table.obs
    classes = read_class_map(sdata, key, "domain" if is_domains else "cell_type")
    pixels = da.asarray(classes.array.data)
    if pixels.ndim == 3:
        if plane is not None and not 0 <= plane < len(pixels):
            raise ValueError(f"`plane` must be from 0 to {len(pixels) - 1}, not {plane}.")
        pixels = pixels[len(pixels) // 2 if plane is None else plane]
    inner, cut = defaultdict(list), defaultdict(list)
    for square, top, left in _squares(pixels):
        interior = shapely.box(left + 0.5, top + 0.5, left + square.shape[1] - 0.5, top + square.shape[0] - 0.5)
        for label, polygons in _traced(square, top, left):
            is_whole = shapely.contains_properly(interior, shapely.envelope(polygons))
            inner[label].extend(polygons[is_whole])
            cut[label].extend(polygons[~is_whole])
    for label in sorted(inner.keys() & classes.names.keys()):
        joined = shapely.get_parts(shapely.union_all(cut[label]))
        region = shapely.multipolygons(shapely.simplify([*inner[label], *joined], 0))
        name = classes.names[label]
        properties = {"objectType": "annotation", "name": name, **_classification(name, classes.colors[name])}
        yield np.array([region]), [properties]


def _squares(pixels: da.Array) -> Iterator[tuple[np.ndarray, int, int]]:
    """The parts of a map that hold a class, with their first row and column.

    Each shares one row or column with its neighbours, and background surrounds the whole map.
    """
    height, width = pixels.shape
    last_row = np.zeros((1, width + 2), pixels.dtype)
    for top, bottom in itertools.pairwise(np.cumsum((0, *pixels.chunks[0])).tolist()):
        band = np.pad(computed(pixels[top:bottom]), ((1, int(bottom == height)), (1, 1)))
        band[0] = last_row
        last_row = band[-1].copy()
        for window in Window(0, len(band) - 1, 0, width + 1).split(_SQUARE):
            square = band[window.top : window.bottom + 1, window.left : window.right + 1]
            if square.any():
                yield square, top - 1 + window.top, window.left - 1


def _traced(square: np.ndarray, top: int, left: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each label with its polygons, which end at the centres of the square's outer pixels."""
    import contourpy

    y, x = (start + np.arange(side) + 0.5 for start, side in zip((top, left), square.shape, strict=True))
    for label in pd.unique(square[square > 0]).tolist():
        # The contour runs midway between pixel centres, so neighbouring classes share their border.
        contours = contourpy.contour_generator(x, y, square == label, fill_type="ChunkCombinedOffsetOffset")
        (points,), (ring_starts,), (polygon_starts,) = contours.filled(0.5, 2)
        yield label, shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, (ring_starts, polygon_starts))


def _shape_features(sdata: SpatialData, key: str) -> Iterator[Features]:
    if (result := lookup(sdata, key)) is not None:
        check_fresh(sdata, result)
    shapes = sdata.shapes[key]
    names, classes = _cell_notes(sdata, key)
    for start in range(0, len(shapes), _SHAPES_AT_ONCE):
        some = shapes.iloc[start : start + _SHAPES_AT_ONCE]
        properties = [
            {"objectType": "detection", "name": names.get(index, as_text(index)), **classes.get(index, {})}
            for index in some.index.tolist()
        ]
        yield outlines(some), properties


def _cell_notes(sdata: SpatialData, key: str) -> tuple[dict[Any, str], dict[Any, dict]]:
    """By the index of the shapes, each cell's id and class in the first table that has classes for them."""
    for table in sdata.tables.values():
        link = table.uns.get("spatialdata_attrs", {})
        column = next((name for name in GROUP_COLUMNS if name in table.obs), None)
        if column and key in np.atleast_1d(link.get("region", [])):
            obs = table.obs[table.obs[link["region_key"]] == key]
            instances = obs[link["instance_key"]]
            groups = obs[column].set_axis(instances).dropna().astype(str)
            found = list(groups.unique())
            colors = dict(zip(found, colors_for(sdata, found), strict=True)) | stored_colors(table, column)
            classes = {name: _classification(name, colors[name]) for name in found}
            names = dict(zip(instances.tolist(), obs.index.tolist(), strict=True)) if lookup(sdata, key) else {}
            grouped = zip(groups.index.tolist(), groups.tolist(), strict=True)
            return names, {index: classes[name] for index, name in grouped}
    return {}, {}
