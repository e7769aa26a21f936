"""Which version of a stored element an object has read.

`io.save` lists the versions in the store's attrs, so an object carries the list as it was when the object was read.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zarr
from spatialdata import SpatialData, get_dask_backing_files

from spotfield._elements.store.backing import is_remote
from spotfield._elements.store.changes import KINDS, home_of
from spotfield._elements.store.notes import our_attrs


@dataclass(frozen=True)
class Versions:
    """The list of one store. A version of None means that there is no such element."""

    store_id: str | None
    #: By name: the version that `io.save` first found in the store, and the present one.
    entries: dict[str, list[str | None]]

    @classmethod
    def in_attrs(cls, attrs: Mapping[str, Any]) -> "Versions":
        saved = our_attrs(attrs).get("saved", {})
        return cls(saved.get("store_id"), saved.get("versions", {}))

    def to_dict(self) -> dict[str, Any]:
        return {"store_id": self.store_id, "versions": self.entries}

    def as_read(self, name: str, stored: "Versions") -> str | None:
        """The version that an object with this list has read from a store, one of whose two lists has the name."""
        return self.entries[name][1] if name in self.entries else stored.entries[name][0]


def is_zarr_group(folder: Path) -> bool:
    """Whether a folder is one, in either version of zarr."""
    return (folder / "zarr.json").is_file() or (folder / ".zgroup").is_file()


def check_readable(sdata: SpatialData, name: str) -> None:
    """Refuse a lazy element whose files are gone, which zarr would read as zeros, or are another version by now."""
    for file in map(Path, get_dask_backing_files(sdata[name])):
        if not is_remote(file) and not file.exists():
            raise ValueError(
                f"{name!r} is read from {file}, which has been moved or deleted. Move it back, or read the store again."
            )
        element = next((folder for folder in (file, *file.parents) if folder.parent.name in KINDS), None)
        if (
            element is not None
            and is_zarr_group(store := element.parents[1])
            and _is_replaced(sdata, store, element.name)
        ):
            raise ValueError(
                f"{element.name!r} in {store} has been replaced since this object was read, so {name!r} no longer "
                "fits the rest of the object. Read the store again."
            )


def _is_replaced(sdata: SpatialData, store: Path, name: str) -> bool:
    ours = Versions.in_attrs(sdata.attrs)
    theirs = Versions.in_attrs(zarr.open_group(store, mode="r", use_consolidated=False).attrs)
    is_home = store == home_of(sdata)
    if ours.store_id != theirs.store_id and not (is_home and ours.store_id is None):
        return is_home and theirs.store_id is not None
    return name in theirs.entries and theirs.entries[name][1] != ours.as_read(name, theirs)
