"""Versions of elements and attrs, by which `io.save` tells what an object has changed and what it never saw."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dask.dataframe as dd
from anndata import AnnData
from dask.base import tokenize
from geopandas import GeoDataFrame
from xarray import DataArray, DataTree

from spotfield._elements.store.backing import file_state
from spotfield._elements.store.fingerprints import fingerprint_of, placement_of, schema_of, to_json
from spotfield._elements.store.notes import our_attrs
from spotfield._elements.store.rasters import finest


def attr_name(*keys: str) -> str:
    """The name of an entry of the attrs. No element has such a name."""
    return "attrs" + json.dumps(keys, ensure_ascii=False)


def attr_entries(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of attrs that change independently: each of the user's keys, and each entry of our sections."""
    entries = {attr_name(key): value for key, value in attrs.items() if key not in ("spotfield", "spatialdata_attrs")}
    for section, notes in our_attrs(attrs).items():
        if isinstance(notes, dict) and section != "saved":
            entries |= {attr_name("spotfield", section, key): note for key, note in notes.items()}
    return entries


def is_lazy(value: Any) -> bool:
    """Whether it is an image, labels or points."""
    return isinstance(value, DataArray | DataTree | dd.DataFrame)


def version_of(value: Any) -> str:
    """The content of a table, of shapes or of an entry of the attrs. For a lazy element, what it would compute."""
    if isinstance(value, AnnData | GeoDataFrame):
        return fingerprint_of(value, placement_of(value))
    if isinstance(value, dd.DataFrame):
        return fingerprint_of(tokenize(value.expr), to_json(value.attrs.get("spatialdata_attrs")), placement_of(value))
    if is_lazy(value):
        pixels = finest(value).data
        return fingerprint_of(getattr(pixels, "name", id(pixels)), len(value), schema_of(value), placement_of(value))
    return fingerprint_of(json.dumps(json.loads(to_json(value)), sort_keys=True))


def stamp_of(folder: Path) -> str:
    """Changes whenever anyone writes to a stored element."""
    return fingerprint_of(file_state(folder))
