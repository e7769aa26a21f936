"""What a save must change. It compares the object with what is on disk, and replaces only what the object has seen."""

from collections.abc import Collection
from typing import Any, NamedTuple

from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.cores import on_cores
from spotfield._elements.store.changes import Journal, journal_of
from spotfield._elements.store.fingerprints import holds_all
from spotfield._elements.store.freshness import check_readable
from spotfield._elements.store.lookup import results
from spotfield._elements.store.notes import notes
from spotfield._elements.store.versions import attr_entries, attr_name, is_lazy, version_of
from spotfield.io._stored import Stored


class Plan(NamedTuple):
    """Names are of elements and of `attr_entries`."""

    #: What to write, with the object's version of it.
    write: dict[str, str]
    drop: set[str]
    #: What the object takes from the store afterwards, as another save has changed it or the store has the same.
    reread: set[str]
    #: Stored elements that the object has still not read.
    unread: set[str]


class _History:
    """What can be shown of how an object and a store came to differ."""

    def __init__(self, sdata: SpatialData, stored: Stored) -> None:
        self.stored = stored
        self.values = {name: element for _, name, element in sdata.gen_elements()} | attr_entries(sdata.attrs)
        self.versions = dict(zip(self.values, on_cores(version_of, self.values.values()), strict=True))
        saved, journal = notes(sdata, "saved"), journal_of(sdata)
        ids = {saved.get("store_id"), stored.store_id} - {None}
        # A crop has the attrs of its parent, but no path.
        self.is_home = journal.home == stored.path and len(ids) < 2
        self.journal = journal if self.is_home else Journal(None)
        #: What the store had at the last save before the object was read. Other writers may have come between.
        self.listed = {name: version for name, (_, version) in saved.get("versions", {}).items()}
        self.unread = {name for name in stored.kinds if self._held(name) is None}
        for kind in set(stored.kinds.values()):
            names = {name for name, its_kind in stored.kinds.items() if its_kind == kind}
            # An object that lacks some elements of a kind, and never had any as stored, was read without that kind.
            if any(map(self.may_replace, names.difference(self.values))) and not any(map(self._had_stored, names)):
                self.unread |= names

    def _held(self, name: str) -> Any:
        return self.journal.held.get((name, self.stored.stamp(name)), "")

    def is_stored(self, name: str) -> bool:
        """Whether the store has what the object has."""
        if not is_lazy(self.values[name]):
            return self.versions[name] == self.stored.version(name)
        held = self._held(name)
        return (not is_lazy(held) and held == self.versions[name]) or self.stored.backs(name, self.values[name])

    def _had_stored(self, name: str) -> bool:
        """Whether the object has, or had before some step, all that the store has."""
        held, value = self._held(name), self.values.get(name)
        if self.stored.is_lazy(name):
            return any(self.stored.is_source_of(name, one) if is_lazy(one) else bool(one) for one in (held, value))
        return held == self.stored.version(name) or holds_all(value, self.stored.value(name))

    def as_read(self, name: str) -> str | None:
        """The version that the object read, if only saves have written to the store."""
        return self.listed.get(name, self.stored.listed.get(name, [None])[0])

    def was_overtaken(self, name: str) -> bool:
        """Whether what the store has comes from a save after the object was read."""
        entry = self.stored.listed.get(name)
        return self.is_home and entry is not None and self.as_read(name) != entry[1] == self.stored.version(name)

    def may_replace(self, name: str) -> bool:
        """Whether the object has surely seen what the store has."""
        if not self.is_home or name in self.unread or self.was_overtaken(name):
            return False
        stored = self.stored
        return self.listed.get(name) == stored.version(name) or stored.predates_process(name) or self._had_stored(name)


def make_plan(
    sdata: SpatialData, stored: Stored, *, left_out: Collection[str], remove: Collection[str], overwrite: bool
) -> Plan:
    """Refuses to replace what the object may never have read, unless told to `overwrite`. `left_out` is not written."""
    history = _History(sdata, stored)
    differing = {name for name in history.values if not history.is_stored(name)}
    kept = history.values.keys() - differing.intersection(left_out)
    overtaken = set(filter(history.was_overtaken, kept))
    changed = {
        name for name in differing & kept if name not in overtaken or history.versions[name] != history.as_read(name)
    }
    # A map and its table only fit each other, so they are never taken from two saves.
    parts = [{*record.names, attr_name("spotfield", "records", record.key)} for record in results(sdata)]
    changed = changed.union(*(names & kept for names in parts if names & changed))
    for name in changed:
        if is_lazy(history.values[name]):
            check_readable(sdata, name)

    doubtful = {name for name in changed & differing if stored.version(name) and not history.may_replace(name)}
    alike = {name for name in doubtful if stored.has_content(name, history.values[name])}
    write = {name: history.versions[name] for name in changed & differing - alike}
    spelled = {name.lower(): name for name in write}
    twins = {name for name in stored.kinds if spelled.get(name.lower(), name) != name}
    drop = {*history.journal.retired, *remove, *left_out}.intersection(stored.kinds) - kept
    doubtful |= {name for name in drop if not history.may_replace(name)}
    if not overwrite and (conflicts := doubtful - alike | twins):
        why = "may have changed since this object was read, or was left out in reading"
        raise ValueError(
            f"Saving would overwrite {listed(sorted(conflicts))} in {stored.path}, which "
            f"{why if history.is_home else 'this object was not read from'}. Read the store again and repeat the "
            "change there, save to another path, or pass `overwrite=True` to replace what is stored. To keep a stored "
            "element as it is, delete it from the object."
        )
    deleted_attrs = (stored.attrs.keys() & history.listed.keys()) - kept
    drop |= twins | set(filter(history.may_replace, deleted_attrs))
    unread = {name for name in stored.kinds.keys() - kept if not history.may_replace(name)}
    return Plan(write, drop, overtaken - changed | alike, unread)
