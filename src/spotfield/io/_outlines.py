"""A table of geometries, vertices or centres as one shape for each cell."""

from collections.abc import Sequence
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from spotfield._core.molecules.vendors import as_text, find_column
from spotfield._settings import logger
from spotfield.io._files import read_as
from spotfield.io._formats import named_columns
from spotfield.io._outline_files import read_geometries
from spotfield.io._pieces import SAVED_INDEX, parquet_files
from spotfield.io._tables import read_frame
from spotfield.io._values import TOTALS, to_numbers

_CELL_IDS = ("cell_id", "EntityID", "cell", "poly_ID", "polygon_id", "instance_id")
_ANY_IDS = ("id", "label_id")
# These may as well be a class that many cells share.
_NAMES = ("label", "name")
_SAVED_INDEXES = (SAVED_INDEX, "index", "Unnamed: 0")
#: What tells the rings of one cell apart: its nuclei, or its outline in each plane.
_RINGS = ("label_id", "ZIndex", "z", "global_z", "layer", "plane", "part", "fov")
# An id that more geometries share than a cell has planes is a class.
_MOST_PLANES = 40

_GEOMETRIES = ("geometry", "wkt", "wkb", "polygon", "boundary")
_CENTRES = ("{}_centroid", "centroid_{}", "center_{}", "centre_{}", "Center{}_global_px", "{}_center", "Centroid {} µm")
_PLACES = ("vertex_{}", *_CENTRES, "{}_global_px", "global_{}", "{}")


def read_outlines(path: Path, named: dict[str, str], *, as_centres: bool) -> gpd.GeoDataFrame:
    """Polygons, or points with a `radius` that may be NaN, indexed by cell id and in the file's units."""
    frame = read_geometries(path)
    if frame is None:
        if path.is_dir() and not parquet_files(path):
            raise ValueError(f"{path} is a folder, and not MERSCOPE's cell_boundaries. Name the file of the cells.")
        frame = read_frame(path, lambda names: len(_find_places(names, named)) == 2)
    frame, index_name = _with_index_as_column(frame)
    roles = named_columns(list(frame.columns), named, path)
    if (geometry := None if "x" in roles else _geometries(frame, roles, path)) is not None:
        ids = roles.get("id") or _id_column(frame, index_name, one_row_each=True)
    else:
        places = _find_places(list(frame.columns), roles)
        if len(places) < 2:
            raise ValueError(
                f"{path} has no geometries, vertices or centres under a usual name. Its columns are "
                f"{list(frame.columns)}; say which to use with `x_column` and `y_column`, or `geometry_column`."
            )
        xy = np.column_stack([_numbers(frame, name, path) for name in places])
        if (incomplete := ~np.isfinite(xy).all(axis=1)).any():
            raise ValueError(f"{path}: data row {incomplete.argmax() + 1} lacks a coordinate.")
        as_centres = as_centres or find_column(places, [name.format("x") for name in _CENTRES]) is not None
        ids = roles.get("id") or _id_column(frame, index_name, one_row_each=as_centres)
        if not as_centres and ids and _cell_ids(frame, ids, path).has_duplicates:
            frame, geometry = _join_vertices(frame, xy, ids, path)
        elif as_centres or ids not in (None, *_SAVED_INDEXES) or set(frame.columns) <= {*places, ids}:
            geometry = shapely.points(xy)
        else:
            raise ValueError(
                f"{path} has no cell ids under a usual name. Its columns are {list(frame.columns)}; name the one "
                "with `id_column`, or if each row is a cell's centre, give a `radius`."
            )
    index = _cell_ids(frame, ids, path) if ids else pd.RangeIndex(len(frame))
    shapes = gpd.GeoSeries(geometry, index=index).force_2d()
    if len(shapes) and (shapes.geom_type == "Point").all():
        return _circles(shapes, frame, path)
    return gpd.GeoDataFrame(geometry=_one_for_each_cell(shapes, path))


def _with_index_as_column(frame: pd.DataFrame) -> tuple[pd.DataFrame, str | None]:
    """Writers of parquet keep ids in the index, with a name or without."""
    index, frame = frame.index, frame.reset_index(drop=True).rename(columns=str)
    if index.nlevels > 1:
        return frame.assign(**index.to_frame(index=False).rename(columns=str)), None
    name = None if index.name is None else str(index.name)
    if name is not None or not index.equals(frame.index):
        frame = frame if name in frame else frame.assign(**{name or SAVED_INDEX: index})
    return frame, name


def _find_places(names: Sequence[str], named: dict[str, str]) -> list[str]:
    usual = {axis: [named[axis]] if axis in named else [name.format(axis) for name in _PLACES] for axis in "xy"}
    return [found for axis in "xy" if (found := find_column(names, usual[axis]))]


def _numbers(frame: pd.DataFrame, name: str, path: Path) -> np.ndarray:
    return to_numbers(pa.chunked_array([pa.array(frame[name], from_pandas=True)]), name, path).to_numpy()


def _geometries(frame: pd.DataFrame, roles: dict[str, str], path: Path) -> np.ndarray | None:
    own = getattr(frame, "active_geometry_name", None)
    if (name := roles.get("geometry") or own or find_column(frame.columns, _GEOMETRIES)) is None:
        return None
    if frame[name].dtype.name == "geometry":
        return frame[name].to_numpy()
    values = frame[name].to_numpy(object, na_value=None)
    if "geometry" not in roles and not any(isinstance(value, str | bytes) for value in values[:100]):
        return None
    with read_as(path, f"a table with WKT or WKB in its column {name!r}"):
        is_wkt = any(isinstance(value, str) and "(" in value for value in values[:100])
        return (shapely.from_wkt if is_wkt else shapely.from_wkb)(values, on_invalid="fix")


def _id_column(frame: pd.DataFrame, index_name: str | None, *, one_row_each: bool) -> str | None:
    """The first usual column that can hold ids. With `one_row_each`, a cell has one row in each plane at most."""
    for usual in (*_CELL_IDS, index_name, *_ANY_IDS, *_NAMES, *_SAVED_INDEXES):
        if usual is None or (name := find_column(frame.columns, [usual])) is None:
            continue
        if not one_row_each:
            return name
        values = frame[name]
        if values.isna().any() or isinstance(next(iter(values), None), dict | list):
            continue
        most = 1 if usual in _NAMES else _MOST_PLANES if usual == "id" else len(values)
        if values.nunique() * most >= len(values) and (usual != "id" or values.nunique() > 1 or len(values) == 1):
            return name
    return None


def _cell_ids(frame: pd.DataFrame, name: str, path: Path) -> pd.Index:
    codes, values = pd.factorize(frame[name])
    if (codes < 0).any():
        raise ValueError(f"{path}: data row {codes.argmin() + 1} lacks a cell id in the column {name!r}.")
    values = pd.Index(np.asarray(values))
    ids = (values if values.dtype.kind in "iu" else pd.Index(list(map(as_text, values)), dtype=str))[codes]
    fov = find_column(frame.columns, ["fov"])
    if fov and (frame[fov].groupby(codes).nunique() > 1).any():
        return ids.astype(str) + "_" + frame[fov].astype(str).to_numpy()  # CosMx counts anew in each field of view.
    return ids


def _join_vertices(frame: pd.DataFrame, xy: np.ndarray, ids: str, path: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """The first row and the polygon of each ring."""
    keys = list(dict.fromkeys([ids, *filter(None, (find_column(frame.columns, [usual]) for usual in _RINGS))]))
    ring = frame.groupby(keys, sort=False, observed=True, dropna=False).ngroup().to_numpy()
    # Tables of several planes may simply follow each other.
    runs = np.cumsum(np.diff(ring, prepend=ring[0]) != 0)
    ring = _split_where_closed(runs, xy) if np.bincount(runs).min() >= 3 else ring
    order = np.argsort(ring, kind="stable")
    order = order[np.bincount(ring)[ring[order]] >= 3]
    _, first, ring = np.unique(ring[order], return_index=True, return_inverse=True)
    polygons = shapely.polygons(shapely.linearrings(xy[order], indices=ring)) if len(order) else np.empty(0, object)
    # Real outlines may cross themselves here and there, and shuffled ones do so everywhere.
    some = polygons[:: 1 + len(polygons) // 1000]
    if (
        np.mean(shapely.length(some) > 1.5 * shapely.length(shapely.convex_hull(some)))
        > 0.5
        > shapely.is_valid(some).mean()
    ):
        raise ValueError(f"The vertices in {path} are not in order around their cells. Save them again unsorted.")
    return frame.iloc[order[first]], polygons


def _split_where_closed(runs: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Number the rings in runs of rows. One ends where it is back at its start, apart from repeats of that vertex."""
    rows, begins = np.arange(len(runs)), np.diff(runs, prepend=-1) != 0
    moves_on = (xy[1:] != xy[:-1]).any(axis=1)
    for _ in range(_MOST_PLANES):
        first = np.maximum.accumulate(np.where(begins, rows, 0))
        is_closed = (xy == xy[first]).all(axis=1) & (rows - first >= 3)
        if not (following := is_closed[:-1] & moves_on & ~begins[1:]).any():
            break
        begins[1:] |= following
    return np.cumsum(begins)


def _circles(centres: gpd.GeoSeries, frame: pd.DataFrame, path: Path) -> gpd.GeoDataFrame:
    if centres.index.has_duplicates:
        raise ValueError(f"{path} has several centres for one cell id. Name the column of ids with `id_column`.")
    radii = np.full(len(frame), np.nan)
    if name := find_column(frame.columns, ["radius"]):
        radii = _numbers(frame, name, path)
    elif name := find_column(frame.columns, ["area", "cell_area"]):
        radii = np.sqrt(_numbers(frame, name, path).clip(0) / np.pi)
    circles = gpd.GeoDataFrame({"radius": np.where(radii > 0, radii, np.nan)}, centres.index, geometry=centres.array)
    return circles[~circles.index.astype(str).str.casefold().isin(TOTALS)]


def _one_for_each_cell(outlines: gpd.GeoSeries, path: Path) -> gpd.GeoSeries:
    has_area = outlines.geom_type.isin(["Polygon", "MultiPolygon"]) & ~outlines.is_empty
    if not has_area.any():
        raise ValueError(f"{path} holds no polygons.")
    if not has_area.all():
        logger.warning(f"Left out {(~has_area).sum():,} entries of {path.name} that are not polygons.")
    outlines = outlines[has_area.to_numpy()]
    if not np.isfinite(shapely.get_coordinates(outlines)).all():
        raise ValueError(f"{path} has a vertex that is not a finite number. Correct or remove its outline.")
    repeated = outlines.index.duplicated(keep=False)
    if not repeated.any():
        return outlines
    parts = outlines[repeated].make_valid(method="structure", keep_collapsed=False)
    joined = gpd.GeoDataFrame(geometry=parts).dissolve(level=0).geometry
    outlines = pd.concat([outlines[~repeated], joined]).loc[outlines.index.unique()]
    return outlines[~outlines.is_empty]
