"""What a store holds. The list of versions in its attrs is believed only where the files are as that save left them."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import psutil
import zarr
from spatialdata import get_dask_backing_files, read_zarr

from spotfield._elements.store.backing import entries_of, file_state
from spotfield._elements.store.fingerprints import content_of, placement_of, schema_of
from spotfield._elements.store.lookup import KINDS
from spotfield._elements.store.notes import our_attrs
from spotfield._elements.store.versions import attr_entries, stamp_of, version_of

METADATA_FILES = ("zarr.json", ".zgroup", ".zattrs", ".zmetadata", "zmetadata")
_CLOCK_SLACK = 2.0  # seconds, to which a process knows its start and some file systems their times


@contextmanager
def quietly() -> Iterator[None]:
    """Without the warnings that spatialdata has for a part of an object, such as a table without its element."""
    reader = logging.getLogger("ome_zarr.reader")
    level = reader.level
    reader.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        reader.setLevel(level)


def is_zarr_group(folder: Path) -> bool:
    """Whether a folder is one, in either version of zarr."""
    return (folder / "zarr.json").is_file() or (folder / ".zgroup").is_file()


def open_root(path: Path) -> zarr.Group | None:
    """None if the path is free."""
    if not path.exists() or (path.is_dir() and not entries_of(path)):
        return None
    if is_zarr_group(path):
        root = zarr.open(path, mode="r", use_consolidated=False)
        members = {entry.name for entry in entries_of(path)} - set(METADATA_FILES)
        # The earliest stores have no version, but nothing besides the element folders either.
        if "spatialdata_attrs" in root.attrs or (members and members <= set(KINDS)):
            return root
    raise ValueError(f"{path} exists and is not a SpatialData store. Choose another path.")


class Stored:
    """A store, or a free path for one. Its elements are read when they are asked for, a kind at a time."""

    def __init__(self, path: Path, spelled: Path | str) -> None:
        """`spelled` is the path as the object's elements know it, which is part of their dask names."""
        self.path, self._spelled = path, spelled
        #: The kind of each element, by name.
        self.kinds: dict[str, str] = {}
        #: What a failed ``write_element`` left. Listing it in the metadata would make the store unreadable.
        self.debris: set[Path] = set()
        self._read: dict[str, Any] = {}
        with quietly():
            self.root = root = open_root(path)
            for kind in KINDS:
                if root is not None and kind in root:
                    self._list_elements(kind, root[kind])
        attrs = {} if root is None else dict(root.attrs)
        self.attrs, saved = attr_entries(attrs), our_attrs(attrs).get("saved", {})
        self.store_id: str | None = saved.get("store_id")
        #: By name: the version that a save first found in the store, and the last. None means no such element.
        self.listed: dict[str, list] = saved.get("versions", {})
        self.stamps = {name: stamp_of(self.location(name)) for name in self.kinds}
        #: The true versions that are known so far. That of a lazy element is its stamp.
        self.versions = {name: version_of(value) for name, value in self.attrs.items()}
        for name, stamp in self.stamps.items():
            if self.is_lazy(name) or saved.get("stamps", {}).get(name) == stamp:
                self.versions[name] = stamp if self.is_lazy(name) else self.listed[name][1]

    def _list_elements(self, kind: str, parent: zarr.Group) -> None:
        for name, group in parent.groups():
            if name.startswith("."):
                continue
            if any(key.startswith(("spatialdata", "multiscales", "ome")) for key in group.attrs):
                self.kinds[name] = kind
            else:
                self.debris.add(self.path / kind / name)

    def location(self, name: str) -> Path:
        return self.path / self.kinds[name] / name

    def is_lazy(self, name: str) -> bool:
        return self.kinds.get(name) in KINDS[:3]

    def value(self, name: str) -> Any:
        """An element or an entry of the attrs; None if it cannot be read."""
        if (kind := self.kinds.get(name)) is None:
            return self.attrs.get(name)
        if kind not in self._read:
            with quietly():
                self._read[kind] = read_zarr(self._spelled, selection=(kind,), on_bad_files="warn")
        return self._read[kind].get(name)

    def version(self, name: str) -> str | None:
        """None if the store has nothing of this name."""
        if name in self.kinds and name not in self.versions:
            self.versions[name] = version_of(self.value(name))
        return self.versions.get(name)

    def stamp(self, name: str) -> str:
        """As in `Journal.held`."""
        return self.stamps.get(name) or self.versions.get(name, "")

    def predates_process(self, name: str) -> bool:
        """Whether it was written before any object of this process can have been read."""
        files = [self.location(name)] if name in self.kinds else [self.path / file for file in METADATA_FILES]
        newest = max(state[1] for state in map(file_state, files) if state)
        return newest / 1e9 < psutil.Process().create_time() - _CLOCK_SLACK

    def has_content(self, name: str, element: Any) -> bool:
        """Whether a lazy element holds the same as the stored one, in the same place. It reads both."""
        tests = type, schema_of, placement_of, content_of
        return self.is_lazy(name) and all(test(element) == test(self.value(name)) for test in tests)

    def is_source_of(self, name: str, element: Any) -> bool:
        """Whether a lazy element is computed from the stored one, or is what was written there."""
        folder = self.location(name).resolve()
        reads_it = any(Path(file).is_relative_to(folder) for file in get_dask_backing_files(element))
        return reads_it or self.has_content(name, element)

    def backs(self, name: str, element: Any) -> bool:
        """Whether a lazy element is the stored one, with the same pixels or rows and the same metadata."""
        if not self.is_lazy(name) or not get_dask_backing_files(element):
            return False
        if type(stored := self.value(name)) is not type(element):
            return False
        if not isinstance(element, dd.DataFrame):
            return version_of(element) == version_of(stored)
        source = element.expr
        return (
            type(source) is type(stored.expr)
            and isinstance(source.path, str | Path)
            and Path(source.path).resolve() == Path(stored.expr.path).resolve()
            and not source.filters
            and list(element.columns) == list(stored.columns)
            and element.attrs.get("spatialdata_attrs") == stored.attrs.get("spatialdata_attrs")
            and placement_of(element) == placement_of(stored)
        )
