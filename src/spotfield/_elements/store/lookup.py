"""The one look-up: which results an object holds, and who made an element."""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from anndata import AnnData
from spatialdata import SpatialData

from spotfield._elements.store import migration
from spotfield._elements.store.fingerprints import schema_of, to_json
from spotfield._elements.store.notes import notes
from spotfield._elements.store.record import Record, entries_in_uns

KINDS = ("images", "labels", "points", "shapes", "tables")
#: The key in a table's `uns` that has, by column that we added to a table, its record as JSON text.
OUR_COLUMNS = "spotfield_columns"


_held: ContextVar[tuple[SpatialData, dict] | None] = ContextVar("results", default=None)


@contextmanager
def only_reading(sdata: SpatialData) -> Iterator[None]:
    """For a block that changes nothing in the object, so that its records are unpacked and its pixels hashed once."""
    token = _held.set((sdata, {}))
    try:
        yield
    finally:
        _held.reset(token)


def remembered[Value](sdata: SpatialData, name: Hashable, work_out: Callable[[], Value]) -> Value:
    """Something about the object, which `only_reading` need not work out twice."""
    held = _held.get()
    if held is None or held[0] is not sdata:
        return work_out()
    if name not in held[1]:
        held[1][name] = work_out()
    return held[1][name]


def results(sdata: SpatialData, about: str = "") -> list[Record]:
    """The results in force, with the names that their elements have now.

    With many samples it saves time to say which element or key they are `about`. Some others may still come along.
    """
    return list(remembered(sdata, about, lambda: _unpacked(sdata, about)))


def _unpacked(sdata: SpatialData, about: str) -> list[Record]:
    # A store may hold ``x_table-A`` from `concatenate` beside a later ``x-A_table``.
    tabled = sorted(_in_tables(sdata, about), key=lambda one: one.table_key == f"{one.key}_table")
    found = {(one.step, one.key): one for one in tabled}
    copies = [density for one in tabled for density in one.densities]
    in_attrs = notes(sdata, "records").items()
    noted = [one for key, one in in_attrs if not about or about in (key, *one["elements"], *one["points"])]
    for record in [*copies, *map(Record.from_dict, noted)]:
        rival = found.get((record.step, record.key))
        # Attrs, tables and images can each be written on their own, so the attrs may be the older.
        if rival is None or record.run >= rival.run:
            found[record.step, record.key] = record
    return list(found.values())


def results_of_points(sdata: SpatialData, points: Sequence[str], step: str) -> list[Record]:
    """Those that a step made from just these points."""
    found = results(sdata, next(iter(points), ""))
    return [one for one in found if one.step == step and set(one.points) == set(points)]


def regions_of(table: AnnData) -> list[str]:
    """The elements that a table annotates."""
    return np.atleast_1d(table.uns.get("spatialdata_attrs", {}).get("region", [])).tolist()


def lookup(sdata: SpatialData, name: str) -> Record | None:
    """The result that made the element of this name, or else the one that has it as its key."""
    found = results(sdata, name)
    made = (one for one in found if name in one.names and name in made_by(sdata, one))
    return next(made, None) or next((one for one in found if one.key == name), None)


def makers(sdata: SpatialData) -> dict[str, Record]:
    """`lookup` of every element that we made."""
    return {name: one for one in results(sdata) for name in made_by(sdata, one)}


def made_by(sdata: SpatialData, record: Record) -> list[str]:
    """Those of a result's elements that the object has. Attrs outlive an element, whose name a user may have taken."""
    schemas = dict(zip(record.elements, record.schemas, strict=False))
    present = [name for name in record.names if any(name in getattr(sdata, kind) for kind in KINDS)]
    return [name for name in present if not schemas.get(name) or schemas[name] == schema_of(sdata[name])]


def column_records(table: AnnData) -> dict[str, Record]:
    """By column that was read from a map, its record."""
    stored = migration.upgraded_columns(table.uns.get(OUR_COLUMNS, {}))
    return {name: Record.from_dict(entries) for name, entries in stored.items()}


def note_columns(table: AnnData, records: Mapping[str, Record | None]) -> None:
    """Set the records of some columns, or with None remove them."""
    records = {**column_records(table), **records}
    table.uns[OUR_COLUMNS] = {name: json.dumps(one.to_dict()) for name, one in records.items() if one is not None}


def _in_tables(sdata: SpatialData, about: str) -> Iterator[Record]:
    quoted = to_json(about)
    for name, table in sdata.tables.items():
        stored: Any = table.uns.get("spotfield")
        if not isinstance(stored, Mapping) or "provenance" not in stored:
            continue
        is_old = migration.is_old(stored)
        if about and not is_old and name.endswith("_table") and quoted not in stored["provenance"]:
            continue
        entries = entries_in_uns(stored)
        record = Record.from_dict(migration.upgraded_record(entries) if is_old else entries)
        if name != record.table_key:
            # `concatenate` renames a table with its elements. Any other copy is the user's own.
            suffix = name.removeprefix(record.table_key)
            if suffix == name or not all(region.endswith(suffix) for region in regions_of(table) or [""]):
                continue
            record = record.suffixed(suffix)
        record.table = table
        yield record
