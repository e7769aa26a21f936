"""Changing an object all or nothing, and what `io.save` must know of those changes."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spatialdata import SpatialData

from spotfield._elements.store.lookup import KINDS, makers
from spotfield._elements.store.versions import attr_entries, is_lazy, stamp_of, version_of


class Journal:
    """What an object has held since it came to its store. Only `io.save` reads it, and checks it against the disk."""

    def __init__(self, home: Path | None) -> None:
        self.home = home
        #: By name and the stamp that the stored element had then: the object's version, or the lazy element itself.
        #: None marks a stored element that the object never read.
        self.held: dict[tuple[str, str], Any] = {}
        #: Parts of earlier results that a step has removed.
        self.retired: set[str] = set()


_journals: weakref.WeakKeyDictionary[SpatialData, Journal] = weakref.WeakKeyDictionary()


def journal_of(sdata: SpatialData) -> Journal:
    """The journal of the store that the object was read from or last written to."""
    home = sdata.path and Path(str(sdata.path)).resolve()
    if sdata not in _journals or _journals[sdata].home != home:
        _journals[sdata] = Journal(home)
    return _journals[sdata]


def retire(sdata: SpatialData, names: Iterable[str]) -> None:
    """Remove parts of an earlier result from the object, and from its store at the next save."""
    for name in names:
        journal_of(sdata).retired.add(name)
        if name in sdata:
            del sdata[name]


def _note_held(sdata: SpatialData) -> None:
    """Before a step changes anything, so that a save may replace what the step has replaced."""
    if (journal := journal_of(sdata)).home is None:
        return
    changeable = {*makers(sdata), *sdata.tables}
    for kind in KINDS:
        elements = getattr(sdata, kind)
        for folder in (journal.home / kind).glob("[!.]*/"):
            # `read_zarr` selects by kind, so an object with one element of a kind has read all that were there.
            if (folder.name in changeable or not elements) and (
                key := (folder.name, stamp_of(folder))
            ) not in journal.held:
                element = elements.get(folder.name)
                journal.held[key] = element if element is None or is_lazy(element) else version_of(element)
    for name, value in attr_entries(sdata.attrs).items():
        version = version_of(value)
        journal.held[name, version] = version


@contextmanager
def transaction(sdata: SpatialData) -> Iterator[None]:
    """If the block fails or is interrupted, put back the object's elements and attrs, and its tables' columns."""
    _note_held(sdata)
    before = {kind: dict(getattr(sdata, kind)) for kind in KINDS}
    # Steps assign whole columns and entries, so shallow copies keep the old ones.
    parts = [(table, table.obs.copy(deep=False), table.var_names, dict(table.uns)) for table in sdata.tables.values()]
    attrs, retired = sdata.attrs, set(journal_of(sdata).retired)
    try:
        yield
    except BaseException:
        for table, *old in parts:
            table.obs, table.var_names, table.uns = old
        for kind, elements in before.items():
            now = getattr(sdata, kind)
            for name in now.keys() - elements.keys():
                del now[name]
            now.update({name: element for name, element in elements.items() if now.get(name) is not element})
        sdata.attrs, journal_of(sdata).retired = attrs, retired
        raise
