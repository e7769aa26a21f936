"""Whether a result still is what its inputs would give."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from spatialdata import SpatialData

from spotfield._elements.store.fingerprints import content_of, fingerprint_of, placement_of, size_of
from spotfield._elements.store.frame import matrices, shared_system
from spotfield._elements.store.lookup import describes_its_image, results
from spotfield._elements.store.record import Record
from spotfield._elements.store.versions import check_readable
from spotfield._settings import logger

# Other columns of shapes bear on no result.
_SHAPE_COLUMNS = ("geometry", "radius", "cell_id")


def sources_of(sdata: SpatialData, keys: Iterable[str | None], points: str | None = None) -> dict[str, dict[str, Any]]:
    """`Record.sources` of shapes and rasters: what they hold and, given some `points`, where they lie on those."""
    return {key: _source(sdata, key, points) for key in keys if key is not None}


def _source(sdata: SpatialData, key: str, points: str | None) -> dict[str, Any]:
    element = sdata[key]
    is_shapes = key in sdata.shapes
    content = fingerprint_of(element.filter(_SHAPE_COLUMNS)) if is_shapes else content_of(element)
    source: dict[str, Any] = {"content": content, "placement": placement_of(element)}
    if points in sdata.points and (system := shared_system(matrices(element), matrices(sdata[points]))):
        source["on_points"] = np.linalg.solve(matrices(sdata[points])[system], matrices(element)[system]).tolist()
    return source


def _is_same(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    placed = "on_points" in before and "on_points" in now
    moved = placed and not np.allclose(before["on_points"], now["on_points"], rtol=1e-9, atol=1e-6)
    return before["content"] == now["content"] and not moved


def _was_converted(sdata: SpatialData, key: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """`spatialdata.transform` moves the coordinates by what it takes out of the transformation."""
    is_plain = any(np.allclose(matrix, np.eye(4)) for matrix in matrices(sdata[key]).values())
    return is_plain and before["content"] != now["content"] and before["placement"] != now["placement"]


def is_cropped(sdata: SpatialData, record: Record) -> bool:
    """Whether a query has cut the result, or a transformation has resampled it."""
    return bool(record.size) and record.names[0] in sdata and size_of(sdata[record.names[0]]) != record.size


def _changed_source(sdata: SpatialData, record: Record) -> str | None:
    """A query or a conversion changes a result along with its sources, and they can then no longer be compared."""
    for key, before in () if is_cropped(sdata, record) else record.sources.items():
        if key in sdata:
            now = _source(sdata, key, next(iter(record.points), None))
            if not _is_same(before, now) and not _was_converted(sdata, key, before, now):
                return key
    return None


def _outdated(
    sdata: SpatialData, record: Record, by_key: Mapping[str, Record], read: bool
) -> tuple[Record, str] | None:
    """The first result up a chain whose input has changed, and that input."""
    for key, used in record.inputs.items():
        if (earlier := by_key.get(key)) is None or earlier.key == record.key:
            continue
        # Curation supersedes the clusters, but neither the vectors nor their normalisation.
        normalized = earlier.stages.get("normalize", {}).get("fingerprint")
        if used not in (earlier.fingerprint, normalized, earlier.latest):
            return record, key
        if read and record.geometry and not is_cropped(sdata, record) and not describes_its_image(sdata, earlier):
            check_readable(sdata, key)
            return record, key
        if (found := _outdated(sdata, earlier, by_key, read)) is not None:
            return found
    changed = _changed_source(sdata, record) if read else None
    return None if changed is None else (record, changed)


def _message(record: Record, changed: str) -> str:
    return (
        f"{record.key!r} is out of date, as {changed} has changed since it was made. "
        f"Run `{record.step}` and the steps after it again."
    )


def check_fresh(sdata: SpatialData, record: Record, *, strict: bool = True) -> None:
    """Refuse a result whose inputs have changed. Views pass ``strict=False``: they read no input, and only warn."""
    by_key = {one.key: one for one in results(sdata)}
    if (found := _outdated(sdata, record, by_key, strict)) is not None:
        message = _message(found[0], repr(found[1]))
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
