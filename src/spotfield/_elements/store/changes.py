"""Changing an object all or nothing, and what `io.save` must know of those changes."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from spatialdata import SpatialData

from spotfield._elements.store.notes import notes

KINDS = ("images", "labels", "points", "shapes", "tables")


class Journal(NamedTuple):
    """What the object's own content cannot say about the store at `path`. No step reads it."""

    path: Path | None
    #: Stored elements that the object has never held.
    unread: frozenset[str] = frozenset()
    #: Parts of earlier results that a step has removed.
    retired: frozenset[str] = frozenset()
    #: What the last save noted of each lazy element that reads from the store, so that the next need not look.
    backed: Mapping[str, Any] = MappingProxyType({})


_journals: "weakref.WeakKeyDictionary[SpatialData, Journal]" = weakref.WeakKeyDictionary()


def home_of(sdata: SpatialData) -> Path | None:
    """The store that the object was read from or last written to."""
    return None if sdata.path is None else Path(str(sdata.path)).resolve()


def journal_of(sdata: SpatialData) -> Journal:
    """The journal of the object's present store."""
    journal, home = _journals.get(sdata), home_of(sdata)
    return journal if journal is not None and journal.path == home else Journal(home)


def start_journal(sdata: SpatialData, unread: Iterable[str], backed: Mapping[str, Any]) -> None:
    """Begin anew, after a save."""
    _journals[sdata] = Journal(home_of(sdata), frozenset(unread), backed=backed)


def retire(sdata: SpatialData, names: Iterable[str]) -> None:
    """Remove parts of an earlier result from the object, and from its store at the next save."""
    journal, names = journal_of(sdata), set(names)
    _journals[sdata] = journal._replace(retired=journal.retired | names)
    for name in filter(sdata.__contains__, names):
        del sdata[name]


def _note_unread(sdata: SpatialData) -> None:
    """Before a step adds anything, what the store has and the object lacks was left out in reading, or deleted."""
    journal, saved = journal_of(sdata), notes(sdata, "saved").get("versions", {})
    unread = set(journal.unread)
    for kind in KINDS if journal.path is not None else ():
        held = getattr(sdata, kind)
        lacking = {entry.name for entry in Path(str(journal.path), kind).glob("[!.]*")} - set(held) - journal.retired
        # `read_zarr` selects by kind, so an object with one element of a kind has read all that were there.
        unread |= lacking - set(saved) if held else lacking
    _journals[sdata] = journal._replace(unread=frozenset(unread))


@contextmanager
def transaction(sdata: SpatialData) -> Iterator[None]:
    """If the block fails or is interrupted, put back the elements and attrs that the object had."""
    _note_unread(sdata)
    before = {kind: dict(getattr(sdata, kind)) for kind in KINDS}
    attrs, journal = sdata.attrs, journal_of(sdata)
    try:
        yield
    except BaseException:
        for kind, elements in before.items():
            now = getattr(sdata, kind)
            for name in [name for name in now if name not in elements]:
                del now[name]
            now.update({name: element for name, element in elements.items() if now.get(name) is not element})
        sdata.attrs, _journals[sdata] = attrs, journal
        raise
