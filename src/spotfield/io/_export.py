"""Results in the files that other tools read."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import shapely
from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.class_maps import colors_for, read_class_map, stored_colors
from spotfield._elements.points.batches import as_text
from spotfield._elements.store.frame import matrices
from spotfield._elements.store.freshness import check_fresh
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import column_records, lookup
from spotfield._elements.store.rasters import computed
from spotfield._settings import logger

_CELL_TABLES = ("sparcle_table", "counts_table", "found_cells_table")
_GROUP_COLUMNS = ("cell_type", "cluster")


def export_h5ad(sdata: SpatialData, path: str | os.PathLike[str], *, table_key: str | None = None) -> None:
    """Write a table as an h5ad file, for scanpy or for conversion to Seurat.

    Parameters
    ----------
    sdata
        The object.
    path
        The file.
    table_key
        The table. By default the first of ``sparcle_table``, ``counts_table`` and ``found_cells_table`` that exists.

    Returns
    -------
    Nothing; the object is not changed.

    Examples
    --------
    >>> sf.io.export_h5ad(sdata, "cells.h5ad")
    >>> sf.io.export_h5ad(sdata, "maxima.h5ad", table_key="maxima_table")
    """
    table = _table(sdata, table_key)
    with _replacing(path) as file, anndata.settings.override(allow_write_nullable_strings=True):
        table.write_h5ad(file, convert_strings_to_categoricals=False)


def export_geojson(
    sdata: SpatialData,
    path: str | os.PathLike[str],
    *,
    key: str = "domains",
    coordinate_system: str = "global",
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
    coordinate_system
        The system to write in. QuPath expects the pixels of its image, which is what ``"global"`` is after
        spatialdata-io's readers.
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
    if coordinate_system not in systems:
        raise ValueError(
            f"{key!r} is not in the coordinate system {coordinate_system!r} but in {listed(list(systems))}."
        )
    (a, b, _, x0), (c, d, _, y0) = systems[coordinate_system][:2]
    features = _map_features(sdata, key, plane) if key in sdata.labels else _shape_features(sdata, key)
    with _replacing(path) as file, file.open("w", encoding="utf-8") as stream:
        stream.write('{"type": "FeatureCollection", "features": [')
        for i, (geometry, properties) in enumerate(features):
            placed = shapely.transform(geometry, lambda xy: (xy @ [[a, c], [b, d]] + [x0, y0]).round(6))
            stream.write(f'{"," if i else ""}\n{{"type": "Feature", "geometry": {shapely.to_geojson(placed)}, ')
            stream.write(f'"properties": {json.dumps(properties)}}}')
        stream.write("\n]}\n")


def export_cell_groups(
    sdata: SpatialData, path: str | os.PathLike[str], *, table_key: str | None = None, column: str | None = None
) -> None:
    """Write the cell-groups CSV that Xenium Explorer imports: ``cell_id`` and ``group``.

    Cells without a group are left out, as are cells that spotfield found, which the vendor's data lack. A name that a
    spreadsheet would run as a formula gets an apostrophe in front.

    Parameters
    ----------
    sdata
        The object.
    path
        The file.
    table_key
        A table of cells; the default is as in :func:`export_h5ad`. The ids are its column ``cell_id``, else its index.
    column
        The ``obs`` column of groups. By default ``cell_type``, else ``cluster``.

    Returns
    -------
    Nothing; the object is not changed.

    Examples
    --------
    >>> sf.tl.label_cells(sdata, table_key="sparcle_table")
    >>> sf.io.export_cell_groups(sdata, "groups.csv")
    """
    obs = _table(sdata, table_key).obs
    chosen = next((name for name in ([column] if column else _GROUP_COLUMNS) if name in obs), None)
    if chosen is None:
        raise ValueError(
            f"The table has no column {column or 'cell_type'!r}. Run `tl.label_cells` on it, or choose `column` from "
            f"{listed(list(obs.columns))}."
        )
    obs = obs[obs[chosen].notna() & ~obs.get("found", pd.Series(False, obs.index)).astype(bool)]
    ids = obs.get("cell_id", obs.index)
    groups = pd.DataFrame({"cell_id": map(_inert, ids), "group": map(_inert, obs[chosen])})
    with _replacing(path) as file:
        groups.to_csv(file, index=False)


def _inert(value: Any) -> str:
    text = as_text(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _table(sdata: SpatialData, table_key: str | None) -> anndata.AnnData:
    usual = [name for name in _CELL_TABLES if name in sdata.tables][:1]
    (key,) = resolve(table_key, list(sdata.tables), usual or list(sdata.tables), "table_key")
    table = sdata.tables[key]
    labelled = {one.fingerprint: one for column, one in column_records(table).items() if column in table.obs}
    for record in filter(None, [lookup(sdata, key), *labelled.values()]):
        check_fresh(sdata, record)
    return table


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is complete."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name the file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    logger.info(f"Wrote {path}")


def _classification(name: str, color: str) -> dict[str, Any]:
    from matplotlib.colors import to_rgb

    return {"classification": {"name": name, "color": [round(255 * part) for part in to_rgb(color)]}}


def _map_features(sdata: SpatialData, key: str, plane: int | None) -> Iterator[tuple[shapely.Geometry, dict]]:
    import contourpy
    from scipy.ndimage import find_objects

    table = sdata.tables.get(f"{key}_table") if (result := lookup(sdata, key)) is None else result.table
    is_domains = table is not None and "domain" in table.obs and "cell_type" not in table.obs
    classes = read_class_map(sdata, key, "domain" if is_domains else "cell_type")
    pixels = classes.array.data
    if pixels.ndim == 3:
        if plane is not None and not 0 <= plane < len(pixels):
            raise ValueError(f"`plane` must be from 0 to {len(pixels) - 1}, not {plane}.")
        pixels = pixels[len(pixels) // 2 if plane is None else plane]
    pixels = computed(pixels)
    for label, box in enumerate(find_objects(pixels), 1):
        if box is None or label not in classes.names:
            continue
        # The contour runs midway between pixel centres, so neighbouring classes share their border.
        y, x = (np.arange(side.start - 1, side.stop + 1) + 0.5 for side in box)
        contours = contourpy.contour_generator(x, y, np.pad(pixels[box] == label, 1), fill_type="OuterOffset")
        rings = (np.split(points, offsets[1:-1]) for points, offsets in zip(*contours.filled(0.5, 2), strict=True))
        region = shapely.MultiPolygon([(outer, holes) for outer, *holes in rings]).simplify(0)
        name = classes.names[label]
        yield region, {"objectType": "annotation", "name": name, **_classification(name, classes.colors[name])}


def _shape_features(sdata: SpatialData, key: str) -> Iterator[tuple[shapely.Geometry, dict]]:
    shapes = sdata.shapes[key]
    outlines = shapes.geometry.buffer(shapes["radius"]) if (shapes.geom_type == "Point").all() else shapes.geometry
    if (result := lookup(sdata, key)) is not None:
        check_fresh(sdata, result)
    names, classes = _cell_notes(sdata, key)
    for index, outline in outlines.items():
        if outline is not None and not outline.is_empty:
            name = names.get(index, as_text(index))
            yield shapely.force_2d(outline), {"objectType": "detection", "name": name, **classes.get(index, {})}


def _cell_notes(sdata: SpatialData, key: str) -> tuple[dict[Any, str], dict[Any, dict]]:
    """By the index of the shapes, each cell's id and class in the first table that has classes for them."""
    for table in sdata.tables.values():
        link = table.uns.get("spatialdata_attrs", {})
        column = next((name for name in _GROUP_COLUMNS if name in table.obs), None)
        if column and key in np.atleast_1d(link.get("region", [])):
            obs = table.obs[table.obs[link["region_key"]] == key]
            groups = obs.set_index(link["instance_key"], drop=False)[column].dropna().astype(str)
            found = list(groups.unique())
            colors = dict(zip(found, colors_for(sdata, found), strict=True)) | stored_colors(table, column)
            classes = {name: _classification(name, colors[name]) for name in found}
            names = dict(zip(obs[link["instance_key"]], obs.index, strict=True)) if lookup(sdata, key) else {}
            return names, {index: classes[name] for index, name in groups.items()}
    return {}, {}
