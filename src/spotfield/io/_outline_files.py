"""The files in which segmenters save outlines or centres, each as a table."""

import json
from pathlib import Path
from typing import Any

import geopandas as gpd
import h5py
import numpy as np
import pandas as pd
import shapely

from spotfield.io._files import entries, read_as
from spotfield.io._text import open_bytes

_HDF5 = (".hdf5", ".h5")
_QUPATH_KINDS = ("cell", "PathCellObject"), ("detection", "PathDetectionObject")


def read_geometries(path: Path) -> gpd.GeoDataFrame | None:
    """The features of a file that is no table; None for any other."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".geojson", ".json"):
        return _read_geojson(path)
    if suffix == ".wkt":
        with read_as(path, "WKT, with one geometry a line"), open_bytes(path) as stream:
            lines = [line for line in stream.read().decode("utf-8-sig").splitlines() if line.strip()]
            return gpd.GeoDataFrame(geometry=shapely.from_wkt(lines, on_invalid="fix"))
    files = [file for file in (entries(path, "*") if path.is_dir() else [path]) if file.suffix.lower() in _HDF5]
    if not files:
        return None
    rows = [row for file in files for row in _read_merscope(file)]
    return gpd.GeoDataFrame(pd.DataFrame(rows, columns=["cell_id", "geometry"]))


def _read_geojson(path: Path) -> gpd.GeoDataFrame:
    # Not with GDAL, which reads neither QuPath's bare lists nor the ids in Baysor's collections.
    with read_as(path, "GeoJSON"), open_bytes(path) as stream:
        content = json.loads(stream.read())
        features = _features(content)
        # QuPath exports the regions that a person drew beside the cells in them.
        # Beside cells, its detections are the spots within them.
        by_kind = ([one for one in features if _qupath_kind(one) in names] for names in _QUPATH_KINDS)
        features = next(filter(None, by_kind), features)
        rows = pd.DataFrame([{"id": one.get("id"), **(one.get("properties") or {})} for one in features])
        return gpd.GeoDataFrame(rows, geometry=[_shape(one["geometry"]) for one in features])


def _features(content: Any) -> list[dict[str, Any]]:
    """Of a collection, a list or one feature; or of Baysor's collections, one for each slab of a volume."""
    if isinstance(content, list):
        return [feature for part in content for feature in _features(part)]
    if "geometry" in content:
        return [content]
    if "coordinates" in content:
        return [{"geometry": content, "properties": {key: content[key] for key in content.keys() - {"coordinates"}}}]
    return _features(content.get("features", content.get("geometries", list(content.values()))))


def _qupath_kind(feature: dict[str, Any]) -> Any:
    properties = feature.get("properties") or {}
    return properties.get("objectType") or properties.get("object_type") or feature.get("id")


def _shape(geometry: dict[str, Any] | None) -> shapely.Geometry | None:
    """None for an outline of too few vertices, as Baysor writes for its smallest cells."""
    if not geometry or (geometry["type"] == "Polygon" and len((geometry["coordinates"] or [[]])[0]) < 3):
        return None
    return shapely.geometry.shape(geometry)


def _read_merscope(path: Path) -> list[tuple[str, shapely.Polygon]]:
    """Early MERSCOPE runs have a file for each field of view, with each cell's outlines in each plane."""
    with read_as(path, "MERSCOPE's cell boundaries (feature_data_*.hdf5)"), h5py.File(path) as file:
        rings = [
            (cell, np.reshape(part["coordinates"], (-1, 2)))
            for cell, planes in file["featuredata"].items()
            for name, plane in planes.items()
            if name.startswith("zIndex")
            for part in plane.values()
        ]
        return [(cell, shapely.Polygon(ring)) for cell, ring in rings if len(ring) >= 3]
