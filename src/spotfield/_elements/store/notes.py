"""``sdata.attrs["spotfield"]``: records that have no table, and what the readers learnt of their files."""

import json
from collections.abc import Mapping
from typing import Any

from spatialdata import SpatialData

from spotfield._elements.store import migration
from spotfield._elements.store.fingerprints import to_json
from spotfield._elements.store.record import FORMAT_VERSION


def our_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Our part of some attrs, in today's format."""
    stored = attrs.get("spotfield", {})
    return migration.upgraded_attrs(stored) if migration.is_old(stored) else stored


def notes(sdata: SpatialData, section: str) -> dict[str, Any]:
    """One section, by element name."""
    return our_attrs(sdata.attrs).get(section, {})


def write_note(sdata: SpatialData, section: str, key: str, value: Any) -> None:
    """Set one entry of a section, or with None remove it. Queries share their parent's attrs, so they are copied."""
    entries = {**notes(sdata, section), key: json.loads(to_json(value))}
    entries = {name: entry for name, entry in entries.items() if entry is not None}
    ours = {**our_attrs(sdata.attrs), "format_version": FORMAT_VERSION, section: entries}
    sdata.attrs = {**sdata.attrs, "spotfield": ours}
