"""The one test of staleness: a result holds for as long as what it read has the fingerprints that it recorded."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from spatialdata import SpatialData, get_dask_backing_files

from spotfield._elements.store.backing import is_remote
from spotfield._elements.store.fingerprints import content_of, placement_of, size_of
from spotfield._elements.store.frame import matrices, shared_system
from spotfield._elements.store.lookup import lookup, remembered, results
from spotfield._elements.store.notes import notes
from spotfield._elements.store.record import Record
from spotfield._settings import logger

# Other columns of shapes bear on no result.
_SHAPE_COLUMNS = ("geometry", "radius", "cell_id")
_MANY_INPUTS = 4  # from which it is quicker to read all records once


def sources_of(sdata: SpatialData, keys: Iterable[str | None], points: str | None = None) -> dict[str, dict[str, Any]]:
    """`Record.sources` of shapes and rasters: what they hold and, given some `points`, where they lie on those."""
    return {key: _source(sdata, key, points) for key in keys if key is not None}


def _source(sdata: SpatialData, key: str, points: str | None) -> dict[str, Any]:
    element = sdata[key]
    held = element.filter(_SHAPE_COLUMNS) if key in sdata.shapes else element
    content = remembered(sdata, ("content", key), lambda: content_of(held))
    source: dict[str, Any] = {"content": content, "placement": placement_of(element)}
    if points in sdata.points and (system := shared_system(matrices(element), matrices(sdata[points]))):
        source["on_points"] = np.linalg.solve(matrices(sdata[points])[system], matrices(element)[system]).tolist()
    return source


def _is_same(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    placed = "on_points" in before and "on_points" in now
    moved = placed and not np.allclose(before["on_points"], now["on_points"], rtol=1e-9, atol=1e-6)
    return before["content"] == now["content"] and not moved


def _has_changed(sdata: SpatialData, record: Record, key: str) -> bool:
    before, now = record.sources[key], _source(sdata, key, next(iter(record.points), None))
    # `spatialdata.transform` moves the coordinates by what it takes out of the transformation.
    is_plain = any(np.allclose(matrix, np.eye(4)) for matrix in matrices(sdata[key]).values())
    was_placed_anew = before.get("placement", now["placement"]) != now["placement"]
    was_converted = is_plain and was_placed_anew and before["content"] != now["content"]
    return not _is_same(before, now) and not was_converted


def is_cropped(sdata: SpatialData, record: Record) -> bool:
    """Whether a query has cut the result, or a transformation has resampled it."""
    return bool(record.size) and record.names[0] in sdata and size_of(sdata[record.names[0]]) != record.size


def _outdated(sdata: SpatialData, record: Record, read: bool) -> str | None:
    """What to say of the first result up a chain whose input has changed."""
    asked = record.inputs if len(record.inputs) < _MANY_INPUTS else [""]
    by_key = {one.key: one for key in asked for one in results(sdata, key) if key in (one.key, "")}
    for key, used in record.inputs.items():
        if (earlier := by_key.get(key)) is None or earlier.key == record.key:
            continue
        # Curation supersedes the clusters, but neither the vectors nor their normalisation.
        normalized = earlier.stages.get("normalize", {}).get("fingerprint")
        if used not in (earlier.fingerprint, normalized, earlier.latest):
            return _message(record, repr(key))
        is_density = key in earlier.sources
        # Steps read a density's record. Its pixels only tell whether a record that went with the attrs was replaced.
        is_copy = is_density and key not in notes(sdata, "records") and key in sdata
        if read and is_copy and not is_cropped(sdata, record) and _has_changed(sdata, earlier, key):
            return _message(record, repr(key))
        if message := _outdated(sdata, earlier, read and not is_density):
            return message
    # A query changes a result along with its sources, and they can then no longer be compared.
    for key in record.sources if read and not is_cropped(sdata, record) else ():
        if key in sdata and _has_changed(sdata, record, key):
            return _message(record, repr(key))
    return None


def _message(record: Record, changed: str) -> str:
    return (
        f"{record.key!r} is out of date, as {changed} has changed since it was made. "
        f"Run `{record.step}` and the steps after it again."
    )


def staleness(sdata: SpatialData, record: Record, *, read: bool = True) -> str | None:
    """Why a result is out of date, if it is. Without `read`, shapes and pixels are not looked at."""
    return _outdated(sdata, record, read)


def check_fresh(sdata: SpatialData, record: Record, *, strict: bool = True) -> None:
    """Refuse a result whose inputs have changed. Views pass ``strict=False``: they read no input, and only warn."""
    if message := staleness(sdata, record, read=strict):
        if strict:
            raise ValueError(message)
        logger.warning(message)


def check_same_inputs(record: Record, anew: Record) -> None:
    """For a step that joins a result with its inputs, read `anew`: refuse any difference, a crop included."""
    for key in anew.sources.keys() & record.sources.keys():
        if not _is_same(record.sources[key], anew.sources[key]):
            raise ValueError(_message(record, repr(key)))
    for name in anew.contents.keys() & record.contents.keys():
        if anew.contents[name] != record.contents[name]:
            raise ValueError(_message(record, f"the content of its {name}"))


def check_readable(sdata: SpatialData, name: str) -> None:
    """Refuse a lazy element whose files are gone, which zarr would read as zeros, or are another run's by now."""
    record = lookup(sdata, name)
    for file in map(Path, get_dask_backing_files(sdata[name])):
        if not is_remote(file) and not file.exists():
            raise ValueError(
                f"{name!r} is read from {file}, which has been moved or deleted. Move it back, or read the store again."
            )
        if record is not None and file.name in record.elements:
            stored = file.parents[1] / "tables" / record.table_key / "uns/spotfield/fingerprint"
            if stored.exists() and zarr.open_array(stored, mode="r")[()] != record.fingerprint:
                raise ValueError(
                    f"{file} has been replaced since this object was read, so {name!r} no longer fits the rest of "
                    "the object. Read the store again."
                )
