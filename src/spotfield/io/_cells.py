"""Segmentation files: outlines or a label image."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
import shapely
import xarray as xr
from spatialdata import SpatialData
from spatialdata.models import Labels2DModel, Labels3DModel, ShapesModel
from spatialdata.transformations import Affine

from spotfield._core.molecules.scales import check_scale
from spotfield._core.molecules.vendors import find_column
from spotfield._elements.store.notes import notes, write_note
from spotfield._settings import logger
from spotfield.io._pieces import parquet_files
from spotfield.io._text import find_table, narrowest, to_numbers

_IDS = ("cell_id", "EntityID", "cell", "poly_ID", "polygon_id", "id", "label_id", "label", "name")
_VERTICES = {axis: (f"vertex_{axis}", f"{axis}_global_px", f"global_{axis}", axis) for axis in "xy"}


def read_cells(
    sdata: SpatialData,
    path: str | os.PathLike[str],
    *,
    microns_per_unit: float | Sequence[float] | None = None,
    points_key: str | None = None,
    key_added: str = "cells",
) -> None:
    """Add a segmentation to an object made by :func:`read_transcripts`.

    Parameters
    ----------
    sdata
        The object.
    path
        Outlines as GeoParquet, GeoJSON, or a table with a row for each vertex (parquet or text); or a label image,
        with rows along y, as TIFF, ``.npy`` or SciPy's sparse ``.npz``.
    microns_per_unit
        µm in one unit or pixel of this file. By default the file is in the units of the transcript file. If those are
        whole numbers, a molecule at (x, y) lies in the middle of the pixel in row y and column x.
    points_key
        The points that the cells belong to, if several files were read.
    key_added
        Name of the new element.

    Returns
    -------
    Adds ``shapes[key_added]``, in µm and indexed by the file's cell ids, or ``labels[key_added]``.

    Examples
    --------
    >>> sf.io.read_cells(sdata, "nucleus_boundaries.parquet")
    >>> sf.tl.sparcle(sdata, cells_key="cells")
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file.")
    if key_added in sdata:
        raise ValueError(f"The object already has an element {key_added!r}. Choose another key_added.")
    files = notes(sdata, "files")
    source = files.get(points_key or (next(iter(files)) if len(files) == 1 else ""))
    if source is None:
        raise ValueError(f"points_key must name points made by read_transcripts; the object has {list(files)}.")
    scale = source["microns_per_unit"] if microns_per_unit is None else check_scale(microns_per_unit)
    scale = scale * 3 if len(scale) == 1 else scale

    if path.suffix.lower() in (".tif", ".tiff", ".npy", ".npz"):
        is_index = source["whole_numbers"] and np.allclose(scale[:2], source["microns_per_unit"][:2])
        sdata[key_added] = _labels(_read_label_image(path), scale, -0.5 if is_index else 0.0)
    else:
        outlines = _one_for_each_cell(_read_outlines(path), path).scale(*scale[:2], origin=(0, 0))
        sdata[key_added] = ShapesModel.parse(gpd.GeoDataFrame(geometry=_upright(outlines, source["extent"]["y"], path)))
    write_note(sdata, "cell_files", key_added, {"name": path.name, "microns_per_unit": scale})
    logger.info(f"Read {path.name} into {'labels' if key_added in sdata.labels else 'shapes'} {key_added!r}")


def _upright(outlines: gpd.GeoSeries, y_range: Sequence[float], path: Path) -> gpd.GeoSeries:
    """Giotto and others save outlines with y negated."""
    low, high = y_range
    _, bottom, _, top = outlines.total_bounds
    if (top < low or bottom > high) and -top < high and -bottom > low:
        logger.warning(f"The outlines in {path.name} meet the molecules only with y negated, so y was negated.")
        return outlines.scale(1, -1, origin=(0, 0))
    return outlines


def _read_label_image(path: Path) -> np.ndarray:
    import tifffile

    try:
        if path.suffix.lower() == ".npz":
            image = scipy.sparse.load_npz(path).toarray()
        else:
            image = np.load(path) if path.suffix.lower() == ".npy" else tifffile.imread(path)
    except (ValueError, OSError, EOFError) as error:
        raise ValueError(f"{path} is not a label image as TIFF, .npy or SciPy's sparse .npz: {error}") from None
    image = image.squeeze()
    if image.ndim not in (2, 3) or (image.ndim == 3 and image.shape[-1] in (3, 4)):
        raise ValueError(f"{path} has the shape {image.shape}; a label image is (y, x) or (z, y, x), without colours.")
    if image.min() < 0 or (image.dtype.kind == "f" and (image != np.rint(image)).any()):
        raise ValueError(f"{path} is not a label image: its values must be whole numbers, with 0 for background.")
    if image.max() == 0:
        raise ValueError(f"{path} holds no cells: every pixel is 0.")
    if not image[(image > 0) & (image < image.max())].size and image.max() in (1, 255):
        raise ValueError(f"{path} is a two-valued mask. Give each cell its own number, as skimage.measure.label does.")
    return image.astype(np.uint32 if image.max() < 2**32 else np.uint64) if image.dtype.kind == "f" else image


def _labels(image: np.ndarray, scale: Sequence[float], shift: float) -> xr.DataArray:
    axes = ("x", "y", "z")[: image.ndim]
    factors = np.array([*scale, 1.0][: image.ndim])
    matrix = np.diag([*factors, 1.0])
    matrix[:-1, -1] = factors * [shift, shift, -0.5][: image.ndim]
    model = Labels2DModel if image.ndim == 2 else Labels3DModel
    placed = {"global": Affine(matrix, input_axes=axes, output_axes=axes)}
    return model.parse(image, dims=axes[::-1], transformations=placed, chunks=(1, 2048, 2048)[-image.ndim :])


def _read_outlines(path: Path) -> gpd.GeoSeries:
    """Geometries indexed by cell id, which may repeat."""
    if path.suffix.lower() in (".geojson", ".json"):
        frame = _read_geojson(path)
    elif not parquet_files(path):
        table = find_table(path, lambda names: all(find_column(names, usual) for usual in _VERTICES.values())).read()
        return _join_vertices(table, path, is_text=True)
    elif b"geo" in (pq.read_schema(path).metadata or {}):
        frame = gpd.read_parquet(path)
        frame = frame.reset_index() if frame.index.name and frame.index.name not in frame else frame
    else:
        return _join_vertices(pq.read_table(path), path, is_text=False)
    complete = [name for name in frame.columns if isinstance(name, str) and frame[name].notna().all()]
    # A name can be a class that many cells share.
    ids = find_column(complete, _IDS[:-2]) or find_column([name for name in complete if frame[name].is_unique], _IDS)
    return gpd.GeoSeries(frame.geometry.to_numpy(), index=_cell_ids(frame, ids) if ids else frame.index)


def _read_geojson(path: Path) -> gpd.GeoDataFrame:
    try:
        content = json.loads(path.read_bytes())
        features = content if isinstance(content, list) else content.get("features", [content])
        # QuPath exports the regions that a person drew beside the cells in them.
        cells = [f for f in features if (f.get("properties") or {}).get("objectType") in ("cell", "detection")]
        features = cells or features
        rows = [{"id": feature.get("id"), **(feature.get("properties") or {})} for feature in features]
        geometry = [feature["geometry"] and shapely.geometry.shape(feature["geometry"]) for feature in features]
    except (ValueError, KeyError, AttributeError, TypeError, shapely.errors.ShapelyError) as error:
        raise ValueError(f"{path} is not a GeoJSON collection of features: {error!r}") from None
    return gpd.GeoDataFrame(pd.DataFrame(rows), geometry=geometry)


def _join_vertices(table: pa.Table, path: Path, *, is_text: bool) -> gpd.GeoSeries:
    names = table.column_names
    x, y, ids = (find_column(names, usual) for usual in (*_VERTICES.values(), _IDS))
    if x is None or y is None or ids is None:
        raise ValueError(f"{path} needs the columns cell_id, vertex_x and vertex_y, or id, x and y. It has {names}.")
    # One cell can have several rings: its nuclei, or its outline in each plane.
    rings = [name for usual in ("label_id", "ZIndex", "fov") if (name := find_column(names, [usual]))]
    keys = list(dict.fromkeys([ids, *rings]))
    frame = pd.DataFrame({key: (narrowest(table[key]) if is_text else table[key]).to_pandas() for key in keys})
    vertices = np.column_stack([to_numbers(table[name], name, path).to_numpy() for name in (x, y)])
    if (incomplete := frame[ids].isna().to_numpy() | ~np.isfinite(vertices).all(axis=1)).any():
        raise ValueError(f"{path}: data row {incomplete.argmax() + 1} lacks a cell id or a coordinate.")
    ring = frame.groupby(keys, sort=False, observed=True, dropna=False).ngroup().to_numpy()
    order = np.argsort(ring, kind="stable")
    order = order[np.bincount(ring)[ring[order]] >= 3]
    _, first, ring = np.unique(ring[order], return_index=True, return_inverse=True)
    polygons = shapely.polygons(shapely.linearrings(vertices[order], indices=ring)) if len(order) else []
    return gpd.GeoSeries(polygons, index=_cell_ids(frame.iloc[order[first]], ids))


def _cell_ids(frame: pd.DataFrame, name: str) -> pd.Index:
    ids = pd.Series([value.decode() if isinstance(value, bytes) else value for value in frame[name]])
    fov = find_column(map(str, frame.columns), ["fov"])
    if fov and (pd.Series(frame[fov].to_numpy()).groupby(ids).nunique() > 1).any():
        ids = ids.astype(str) + "_" + frame[fov].astype(str).to_numpy()  # CosMx counts anew in each field of view.
    return pd.Index(ids if ids.dtype.kind in "iu" else ids.astype(str))


def _one_for_each_cell(outlines: gpd.GeoSeries, path: Path) -> gpd.GeoSeries:
    has_area = outlines.geom_type.isin(["Polygon", "MultiPolygon"]) & ~outlines.is_empty
    if not has_area.any():
        raise ValueError(f"{path} holds no polygons.")
    if not has_area.all():
        logger.warning(f"Left out {(~has_area).sum():,} entries of {path.name} that are not polygons.")
    outlines = outlines[has_area.to_numpy()].force_2d()
    repeated = outlines.index.duplicated(keep=False)
    if not repeated.any():
        return outlines
    parts = outlines[repeated].make_valid(method="structure", keep_collapsed=False)
    joined = gpd.GeoDataFrame(geometry=parts).dissolve(level=0).geometry
    outlines = pd.concat([outlines[~repeated], joined]).loc[outlines.index.unique()]
    return outlines[~outlines.is_empty]
