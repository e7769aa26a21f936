"""What a save must change: a merge of the object, the store, and the store as the object read it."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.cores import on_cores
from spotfield._elements.store.changes import home_of, journal_of
from spotfield._elements.store.lookup import results
from spotfield._elements.store.versions import Versions, check_readable
from spotfield.io._stored import LAZY_KINDS, Stored, attr_entries, attr_name, same_content, stored_as, version_of


@dataclass
class Plan:
    """Names are of elements and of `attr_entries`."""

    #: What to write, with its new version.
    write: dict[str, str] = field(default_factory=dict)
    drop: set[str] = field(default_factory=set)
    #: What the object takes from the store afterwards, as another save has changed it or the store has the same.
    reread: set[str] = field(default_factory=set)
    #: Stored elements that the object has still not read.
    unread: set[str] = field(default_factory=set)
    #: Lazy elements that read from the store.
    backed: set[str] = field(default_factory=set)


class _Comparison:
    """The three versions of each name."""

    def __init__(self, sdata: SpatialData, stored: Stored, left_out: Collection[str]) -> None:
        self.stored, self.listed = stored, Versions.in_attrs(sdata.attrs)
        self.kinds = {name: kind for kind, name, _ in sdata.gen_elements()}
        self.values: dict[str, Any] = {name: sdata[name] for name in self.kinds} | attr_entries(sdata.attrs)
        ids = self.listed.store_id, stored.versions.store_id
        # A crop has the list of its parent, but no path.
        self.is_home = home_of(sdata) == stored.path and (ids[0] == ids[1] or None in ids)
        self.is_related = self.is_home or (ids[0] is not None and ids[0] == ids[1])
        self.unread = set(journal_of(sdata).unread) if self.is_home else set()
        lazy = [name for name, kind in self.kinds.items() if kind in LAZY_KINDS]
        noted = journal_of(sdata).backed if self.is_home else {}
        self.backed = {
            name
            for name in lazy
            if name in stored.kinds
            and (noted.get(name) == stored_as(sdata[name], stored.versions, name) or stored.backs(name, sdata[name]))
        }
        self.ours = {name: uuid.uuid4().hex[:16] for name in lazy}
        self.ours |= {name: self.as_read(name) or stored.version(name) or "" for name in self.backed}
        held = {name: value for name, value in self.values.items() if name not in lazy}
        self.ours |= zip(held, on_cores(version_of, held.values()), strict=True)
        for name in set(left_out) - self.backed:
            del self.ours[name]
        self._note_unread_kinds()

    def as_read(self, name: str) -> str | None:
        """The version that the object read; None if it read none."""
        if name in self.unread or not self.is_related:
            return None
        if name in self.listed.entries or name in self.stored.versions.entries:
            return self.listed.as_read(name, self.stored.versions)
        return self.stored.version(name)

    def is_changed(self, name: str) -> bool:
        return self.ours[name] != self.as_read(name)

    def may_replace(self, name: str) -> bool:
        """Whether the store's element is what the object read."""
        return self.is_home and self.stored.version(name) == self.as_read(name)

    def _note_unread_kinds(self) -> None:
        """An object that lacks some elements of a kind and has none as stored was read without that kind."""
        for kind in set(self.kinds.values()):
            stored = [name for name, its_kind in self.stored.kinds.items() if its_kind == kind]
            lacks_some = any(name not in self.kinds and self.as_read(name) for name in stored)
            if lacks_some and all(self.is_changed(name) for name in stored if name in self.ours):
                self.unread.update(stored)


def make_plan(
    sdata: SpatialData, stored: Stored, *, left_out: Collection[str], remove: Collection[str], overwrite: bool
) -> Plan:
    """Refuses to replace what the object never read, unless told to `overwrite`. `left_out` is not written."""
    compared, plan, conflicts = _Comparison(sdata, stored, left_out), Plan(), set()
    changed = _with_whole_results(sdata, set(filter(compared.is_changed, compared.ours))) & set(compared.ours)
    for name, version in compared.ours.items():
        now = stored.version(name)
        if name not in changed and (now is not None or stored.was_dropped(name)):
            if now != version:
                plan.reread.add(name)
            continue
        if compared.kinds.get(name) in LAZY_KINDS:
            check_readable(sdata, name)
        if now == version:
            continue
        if now is not None and not compared.may_replace(name):
            if name in compared.kinds and name in stored.kinds and same_content(sdata[name], stored.element(name)):
                plan.reread.add(name)
                continue
            conflicts.add(name)
        plan.write[name] = version

    spelled = {name.lower(): name for name in plan.write}
    twins = {name for name in stored.kinds if spelled.get(name.lower(), name) != name}
    retired = journal_of(sdata).retired if compared.is_home else ()
    plan.drop = {*retired, *remove, *left_out}.intersection(stored.kinds).difference(compared.ours) | twins
    conflicts |= twins | {name for name in plan.drop if not compared.may_replace(name)}
    deleted_attrs = set(stored.attrs).intersection(compared.listed.entries).difference(compared.ours)
    plan.drop |= set(filter(compared.may_replace, deleted_attrs))
    plan.backed = compared.backed
    plan.unread = {name for name in stored.kinds if name not in compared.kinds and not compared.may_replace(name)}
    if conflicts and not overwrite:
        why = "has changed since this object was read, or was left out in reading"
        raise ValueError(
            f"Saving would overwrite {listed(sorted(conflicts))} in {stored.path}, which "
            f"{why if compared.is_home else 'this object was not read from'}. Read the store again and repeat the "
            "change there, save to another path, or pass `overwrite=True` to replace what is stored."
        )
    return plan


def _with_whole_results(sdata: SpatialData, changed: set[str]) -> set[str]:
    """A map and its table only fit each other, so they are never taken from two saves."""
    parts = [{*record.names, attr_name("spotfield", "records", record.key)} for record in results(sdata)]
    return changed.union(*(names for names in parts if names & changed))
