"""A segmentation file, placed on the molecules."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import xarray as xr
from anndata import AnnData
from spatialdata import SpatialData
from spatialdata.models import Labels2DModel, Labels3DModel, ShapesModel, TableModel

from spotfield._core.molecules.scales import USUAL_SCALES, check_scale
from spotfield._core.runtime.checks import check_positive
from spotfield._elements.points.slide import Slide
from spotfield._elements.store.frame import Frame
from spotfield._elements.store.notes import notes, write_note
from spotfield._settings import logger
from spotfield.io._files import existing
from spotfield.io._label_images import CHUNK, SUFFIXES, read_label_image
from spotfield.io._outlines import read_outlines

# All in µm. A centre that comes with no size gets that of a nucleus, and few tissues have wider cells than this.
_NUCLEUS_RADIUS, _WIDEST_USUAL_CELL = 3.0, 50.0
_SAMPLED_PIXELS = 4_000_000


def read_cells(
    sdata: SpatialData,
    path: str | os.PathLike[str],
    *,
    microns_per_unit: float | Sequence[float] | None = None,
    id_column: str | None = None,
    x_column: str | None = None,
    y_column: str | None = None,
    geometry_column: str | None = None,
    radius: float | None = None,
    mask: str | int | None = None,
    points_key: str | None = None,
    key_added: str = "cells",
) -> None:
    """Add a segmentation to an object with molecules.

    Parameters
    ----------
    sdata
        The object.
    path
        Outlines as GeoParquet, GeoJSON, WKT or MERSCOPE's HDF5 files; a table (parquet or text) with a row for each
        vertex or each centre; or a label image, with rows along y, as TIFF, PNG, ``.npy``, ``.npz`` or Xenium's
        ``cells.zarr.zip``.
    microns_per_unit
        µm in one unit or pixel of this file. By default the file is in the units of the transcript file. If those are
        whole numbers, a molecule at (x, y) lies in the middle of the pixel in row y and column x. One number does not
        scale the planes of a stack if the molecules' z is a plane index.
    id_column, x_column, y_column, geometry_column
        Column names, where they are not the usual ones.
    radius
        For a table of centres, the radius of every cell in µm. By default it comes from a column ``radius`` or
        ``area``, and without one it is 3.
    mask
        Which of a file's label images to take: ``"cells"`` or ``"nuclei"`` for Xenium, the name of an array in an
        ``.npz``, or the number of a TIFF's channel.
    points_key
        The points that the cells belong to, if the object has several.
    key_added
        Name of the new element.

    Returns
    -------
    Adds ``shapes[key_added]``, in µm and indexed by the file's cell ids, or ``labels[key_added]``. For Xenium's masks,
    ``tables[key_added + "_ids"]`` has the cell id of each label.

    Examples
    --------
    >>> sf.io.read_cells(sdata, "nucleus_boundaries.parquet")
    >>> sf.tl.sparcle(sdata, cells_key="cells")
    """
    path = existing(path)
    check_positive(radius=radius)
    given = None if microns_per_unit is None else check_scale(microns_per_unit)
    files = notes(sdata, "files")
    read = [key for key in files if key in sdata.points]
    slide = Slide(sdata, points_key or (read if len(read) == 1 else None))
    source = files.get(slide.keys[0], {})
    # µm in one unit of the transcript file, or of points that came from no file.
    theirs = np.multiply([*source.get("microns_per_unit", [1, 1]), 1][:3], slide.units.scale).tolist()
    columns = {"id": id_column, "x": x_column, "y": y_column, "geometry": geometry_column}
    named = {role: name for role, name in columns.items() if name is not None}
    is_image = path.suffix.lower() in SUFFIXES
    if (named or radius is not None) if is_image else mask is not None:
        raise ValueError("`mask` is for label images; column names and `radius` are for outlines and centres.")

    if is_image:
        image = read_label_image(path, mask)
        given = given or image.microns_per_pixel
        scale = _scale(given, theirs, source)
        if given is None:
            _check_size(_label_area(image.pixels) * scale[0] * scale[1], path)
        is_index = source.get("whole_numbers") and np.allclose(scale[:2], theirs[:2])
        # A Stereo-seq mask lies on the file's own x and y, to which the chip's offsets have been added.
        corner = np.multiply(scale, [-0.5 * bool(is_index)] * 2 + [-0.5]) + np.append(source.get("origin", [0, 0]), 0)
        added = {key_added: _labels(image.pixels, scale, corner, slide.frame)}
        if image.cell_ids:
            added[f"{key_added}_ids"] = _id_table(image.cell_ids, key_added)
    else:
        if given is None and path.name.startswith("cell-polygons"):
            given = [1.0]  # proseg writes µm, whatever units it read
        scale = _scale(given, theirs, source)
        shapes = _in_microns(read_outlines(path, named, as_centres=radius is not None), scale, radius, path)
        if given is None and radius is None:
            _check_size(np.median(np.pi * shapes["radius"] ** 2 if "radius" in shapes else shapes.area), path)
        if "extent" in source:
            shapes.geometry = _upright(shapes.geometry, source["extent"]["y"], path)
        added = {key_added: ShapesModel.parse(shapes, transformations=slide.frame.transformations(2))}
    if taken := [key for key in added if key in sdata]:
        raise ValueError(f"The object already has an element {taken[0]!r}. Choose another `key_added`.")
    for key, element in added.items():
        sdata[key] = element
    write_note(sdata, "cell_files", key_added, {"name": path.name, "microns_per_unit": scale})
    logger.info(f"Read {path.name} into {'labels' if is_image else 'shapes'} {key_added!r}")


def _scale(given: list[float] | None, theirs: list[float], source: dict[str, Any]) -> list[float]:
    """µm a unit on x, y and z. A plane is one unit of the molecules' z, unless that is a length like x and y."""
    if given is None or len(given) == 3:
        return given or theirs
    is_length = len(source.get("microns_per_unit", ())) == 3 and not source.get("z_is_plane")
    return [given[0], given[-1], given[0] if len(given) == 1 and is_length else theirs[2]]


def _check_size(area: float, path: Path) -> None:
    """Refuse cells, of this typical area, whose units were assumed."""
    if (width := 2 * np.sqrt(area / np.pi)) > _WIDEST_USUAL_CELL:
        raise ValueError(
            f"In the units of the molecules, the cells of {path} are typically {width:,.0f} µm across, so they look "
            f"like pixels. Pass this file's own `microns_per_unit`. {USUAL_SCALES}"
        )


def _label_area(pixels: np.ndarray) -> float:
    """The median over labels, in the middle plane."""
    plane = pixels[len(pixels) // 2] if pixels.ndim == 3 else pixels
    step = 1 + int(np.sqrt(plane.size / _SAMPLED_PIXELS))
    sample = plane[::step, ::step]
    sizes = np.unique(sample[sample > 0], return_counts=True)[1]
    return float(np.median(sizes)) * step**2 if len(sizes) else 0.0


def _in_microns(shapes: gpd.GeoDataFrame, scale: list[float], radius: float | None, path: Path) -> gpd.GeoDataFrame:
    shapes = gpd.GeoDataFrame(shapes.drop(columns="geometry"), geometry=_scaled(shapes.geometry, *scale[:2]))
    if "radius" in shapes:
        own = shapes["radius"] * np.sqrt(scale[0] * scale[1])
        shapes["radius"] = own.fillna(_NUCLEUS_RADIUS) if radius is None else float(radius)
    elif radius is not None:
        raise ValueError(f"{path} holds outlines, and `radius` is for centres. Leave it out.")
    return shapes


def _scaled(outlines: gpd.GeoSeries, x: float, y: float) -> gpd.GeoSeries:
    """`GeoSeries.scale` goes shape by shape."""
    return outlines if x == y == 1 else outlines.transform(lambda coords: coords * (x, y))


def _upright(outlines: gpd.GeoSeries, y_range: Sequence[float], path: Path) -> gpd.GeoSeries:
    """Giotto and others save outlines with y negated."""
    low, high = y_range
    _, bottom, _, top = outlines.total_bounds
    if (top < low or bottom > high) and -top < high and -bottom > low:
        logger.warning(f"The outlines in {path.name} meet the molecules only with y negated, so y was negated.")
        return _scaled(outlines, 1, -1)
    return outlines


def _labels(pixels: Any, scale: Sequence[float], corner: np.ndarray, frame: Frame) -> xr.DataArray:
    ndim = pixels.ndim
    matrix = np.diag([*scale, 1.0])
    matrix[:3, 3] = corner
    model = Labels2DModel if ndim == 2 else Labels3DModel
    chunks = (1, CHUNK, CHUNK)[-ndim:] if isinstance(pixels, np.ndarray) else None
    placed = frame.transformations(ndim, matrix)
    return model.parse(pixels, dims=("z", "y", "x")[-ndim:], transformations=placed, chunks=chunks)


def _id_table(cell_ids: dict[int, str], key: str) -> AnnData:
    columns = {"instance_id": list(cell_ids), "cell_id": np.array(list(cell_ids.values()), object), "region": key}
    obs = pd.DataFrame(columns, index=pd.Index(map(str, cell_ids), dtype=object)).astype({"region": "category"})
    return TableModel.parse(AnnData(obs=obs), region=key, region_key="region", instance_key="instance_id")
