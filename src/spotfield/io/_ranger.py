"""Reassigned cells as the input of ``xeniumranger import-segmentation``."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import shapely
from anndata import AnnData
from geopandas import GeoDataFrame
from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.tasks import progress_bar, run, share, task
from spotfield._elements.points.slide import partitions
from spotfield._elements.store.freshness import check_readable
from spotfield._elements.store.results import find
from spotfield._settings import logger
from spotfield.io._export import RANGER_NAMES, _replacing, inert
from spotfield.io._geojson import valid_polygons, write_collection

_FILES = ("transcript_assignment.csv", "polygons.geojson", "polygons_ranger3.geojson", RANGER_NAMES)
#: Ranger's own cut-off, whichever one the analysis used.
_MIN_QV = 20
_PARTITIONS_AT_ONCE = 2
_ROWS_AT_ONCE = 500_000
_CELLS_AT_ONCE = 10_000
_FARTHEST_CENTRE = 20.0
_NOT_XENIUM = "Ranger takes only cells made from the transcripts file of a Xenium bundle, with all of its columns."


def export_xenium_ranger(sdata: SpatialData, folder: str | os.PathLike[str], *, key: str = "sparcle") -> None:
    """Write reassigned cells for ``xeniumranger import-segmentation``, whose bundle Xenium Explorer opens.

    Ranger counts only transcripts of qv 20 or more and refuses a cell that has none, so such cells are left out.

    Parameters
    ----------
    sdata
        An object with Xenium transcripts on which :func:`~spotfield.tl.sparcle` has run.
    folder
        Where to write ``transcript_assignment.csv``; the outlines in µm, as ``polygons.geojson`` for Ranger 4 and as
        ``polygons_ranger3.geojson`` for earlier versions; and ``cell_ids.csv``, which gives each cell's id here.
    key
        The `key_added` of :func:`~spotfield.tl.sparcle`.

    Returns
    -------
    Nothing; the object is not changed.

    Examples
    --------
    >>> sf.tl.sparcle(sdata, cell_column="cell_id", nuclear_only=True)
    >>> sf.io.export_xenium_ranger(sdata, "ranger")
    """
    record, folder = find(sdata, key, "tl.sparcle"), Path(folder).expanduser()
    if missing := [name for name in record.elements if name not in sdata]:
        raise ValueError(f"The object no longer has {listed(missing)}. Run `tl.sparcle` again.")
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Name a folder to write into.")
    shapes_key, points_key = record.elements
    check_readable(sdata, points_key)
    points, shapes = sdata.points[points_key], sdata.shapes[shapes_key]
    if "transcript_id" not in points.columns:
        raise ValueError(f"{points_key!r} has no column 'transcript_id'. {_NOT_XENIUM}")
    _check_in_microns(shapes, record.table, shapes_key)

    batches = np.array_split(shapes.geometry.to_numpy(), len(shapes) // _CELLS_AT_ONCE + 1)
    rings = np.concatenate([_single_rings(batch) for batch in batches])
    has_area = shapely.area(rings) > 0
    rings, ids = rings[has_area], shapes.index[has_area]
    names = np.array([f"cell-{number}" for number in range(1, len(ids) + 1)], object)
    with ExitStack() as stack:
        assignment, features, geometries, our_ids = (stack.enter_context(_replacing(folder / one)) for one in _FILES)
        kept = np.flatnonzero(_write_assignment(assignment, points, ids, names))
        if not len(kept):
            raise ValueError(f"No cell of {shapes_key!r} has a transcript of qv {_MIN_QV} or more, as Ranger demands.")
        write_collection(features, "FeatureCollection", (_feature(*one) for one in _as_json(rings, kept)))
        write_collection(geometries, "GeometryCollection", (_geometry(*one) for one in _as_json(rings, kept)))
        pd.DataFrame({"cell": names[kept], "cell_id": map(inert, ids[kept])}).to_csv(our_ids, index=False)
    if n_left_out := len(shapes) - len(kept):
        logger.info(f"Left out {n_left_out:,} cells with no area or no transcript of qv {_MIN_QV}, as Ranger demands")


def _check_in_microns(shapes: GeoDataFrame, table: AnnData, key: str) -> None:
    """`spatialdata.transform` puts shapes in other units, and leaves the table's centres in the bundle's µm."""
    rows = table.obs_names.get_indexer(shapes.index)
    middles = shapes.geometry.bounds.to_numpy().reshape(-1, 2, 2).mean(axis=1)
    offsets = middles[rows >= 0] - table.obsm["spatial"][rows[rows >= 0], :2]
    if len(offsets) and np.nanmedian(np.hypot(*offsets.T)) > _FARTHEST_CENTRE:
        raise ValueError(
            f"{key!r} has been transformed, and is no longer in the bundle's µm. Export the object as it was before."
        )


def _single_rings(geometries: np.ndarray) -> np.ndarray:
    """Each outline's largest part, without holes; None where there is no area."""
    parts, owners = shapely.get_parts(valid_polygons(geometries, np.eye(4), decimals=3), return_index=True)
    areas = shapely.area(parts)
    largest = pd.Series(areas)[areas > 0].groupby(owners[areas > 0]).idxmax().to_numpy(int)
    rings = np.full(len(geometries), None)
    rings[owners[largest]] = shapely.polygons(shapely.get_exterior_ring(parts[largest]))
    return rings


def _as_json(rings: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, str]]:
    """The number and the polygon of some cells."""
    for start in range(0, len(rows), _CELLS_AT_ONCE):
        some = rows[start : start + _CELLS_AT_ONCE]
        yield from zip((some + 1).tolist(), shapely.to_geojson(rings[some]), strict=True)


def _feature(number: int, polygon: str) -> str:
    name = f'"cell-{number}"'
    return f'{{"type": "Feature", "id": {name}, "geometry": {polygon}, "properties": {{"cell": {name}}}}}'


def _geometry(number: int, polygon: str) -> str:
    return f'{polygon.removesuffix("}")},"cell":{number}}}'


def _write_assignment(file: Path, points: dd.DataFrame, ids: pd.Index, names: np.ndarray) -> np.ndarray:
    """Write a row for every transcript, and say which cells got one."""
    has_transcript, texts = np.zeros(len(ids), bool), pa.array(names, pa.string())
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none", batch_size=50_000)
    with file.open("wb") as stream:
        stream.write(b"transcript_id,cell,is_noise\n")
        for rows in _assignments(points, ids):
            has_transcript[rows["cell"].drop_null().to_numpy()] = True
            columns = [rows["transcript_id"], texts.take(rows["cell"]), rows["cell"].is_null()]
            pyarrow.csv.write_csv(pa.table(columns, ["transcript_id", "cell", "is_noise"]), stream, options)
    return has_transcript


def _assignments(points: dd.DataFrame, ids: pd.Index) -> Iterator[pa.RecordBatch]:
    """Transcripts with their cells' positions in `ids`. Only a few partitions are in memory at a time."""
    columns = [name for name in points.columns if name in ("transcript_id", "qv", "sparcle_cell")]
    known = share(pa.array(ids.astype(str), pa.large_string()))
    tasks = [task(_assignment, frame, known) for frame in partitions(points, columns)]
    with progress_bar(len(tasks), "Writing transcripts") as bar:
        for start in range(0, len(tasks), _PARTITIONS_AT_ONCE):
            for rows in run(tasks[start : start + _PARTITIONS_AT_ONCE]):
                yield from rows.to_batches(_ROWS_AT_ONCE)
                bar.update()


def _assignment(frame: pd.DataFrame, ids: pa.Array) -> pa.Table:
    cells = pc.index_in(pa.array(frame["sparcle_cell"]).cast(ids.type), ids)
    if "qv" in frame:
        cells = pc.if_else(pc.greater_equal(pa.array(frame["qv"]), _MIN_QV), cells, None)
    return pa.table({"transcript_id": _transcript_ids(frame["transcript_id"]), "cell": cells})


def _transcript_ids(column: pd.Series) -> pa.Array:
    try:
        ids = pa.array(column).cast(pa.uint64())
    except pa.ArrowException:
        ids = None
    # Ids that have been through a spreadsheet or single precision are rounded, so that neighbours share one.
    if ids is None or ids.null_count or not column.iloc[:10_000].is_unique:
        raise ValueError(f"The column 'transcript_id' does not give each transcript a number of its own. {_NOT_XENIUM}")
    return ids
