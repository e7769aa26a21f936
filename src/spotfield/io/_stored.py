"""What a store holds, and how it compares with an object."""

import json
import logging
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import anndata
import dask.dataframe as dd
import zarr
from dask.base import tokenize
from geopandas import GeoDataFrame
from spatialdata import SpatialData, get_dask_backing_files, read_zarr
from xarray import DataArray, DataTree

from spotfield._elements.store.backing import entries_of
from spotfield._elements.store.changes import KINDS
from spotfield._elements.store.fingerprints import content_of, fingerprint_of, placement_of, schema_of, to_json
from spotfield._elements.store.notes import our_attrs
from spotfield._elements.store.record import FORMAT_VERSION
from spotfield._elements.store.versions import Versions, is_zarr_group

LAZY_KINDS = KINDS[:3]
METADATA_FILES = ("zarr.json", ".zgroup", ".zattrs", ".zmetadata", "zmetadata")
# The version of lazy elements that no save has written, as their content is too large to read for that.
_AS_FOUND = "as found"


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


def joined_attrs(entries: Mapping[str, Any], versions: Versions) -> dict[str, Any]:
    """The attrs that have these `attr_entries`."""
    attrs: dict[str, Any] = {"spotfield": {"format_version": FORMAT_VERSION, "saved": versions.to_dict()}}
    for name, value in entries.items():
        *outer, key = json.loads(name.removeprefix("attrs"))
        reduce(lambda inner, step: inner.setdefault(step, {}), outer, attrs)[key] = value
    return attrs


def version_of(value: Any) -> str:
    """The version of a table, of shapes or of an entry of the attrs, which is its content."""
    if isinstance(value, anndata.AnnData | GeoDataFrame):
        return fingerprint_of(value, placement_of(value))
    return fingerprint_of(json.dumps(json.loads(to_json(value)), sort_keys=True))


def same_content(first: Any, second: Any) -> bool:
    """Whether two elements hold the same, in the same place. It reads both."""
    tests = (lambda one: type(one).__name__, schema_of, placement_of, content_of)
    return all(test(first) == test(second) for test in tests)


class Stored:
    """A store, or a free path for one. Its elements are read when they are asked for, a kind at a time."""

    def __init__(self, path: Path, spelled: Path | str) -> None:
        """`spelled` is the path as the object's elements know it, which is part of their dask names."""
        self.path, self._spelled, self.zarr_format = path, spelled, 3
        self.exists = path.exists() and not (path.is_dir() and not entries_of(path))
        #: The kind of each element, by name.
        self.kinds: dict[str, str] = {}
        #: What a failed ``write_element`` left. Listing it in the metadata would make the store unreadable.
        self.debris: set[Path] = set()
        self._read: dict[str, SpatialData] = {}
        self._found: dict[str, str] = {}
        attrs: dict[str, Any] = {}
        if self.exists:
            with quietly():
                root = _open_root(path)
                self.zarr_format, attrs = root.metadata.zarr_format, dict(root.attrs)
                self._list_elements(root)
        self.attrs, self.versions = attr_entries(attrs), Versions.in_attrs(attrs)

    def _list_elements(self, root: zarr.Group) -> None:
        for kind in filter(root.__contains__, KINDS):
            for name, group in root[kind].groups():
                if name.startswith("."):
                    continue
                if any(key.startswith(("spatialdata", "multiscales", "ome")) for key in group.attrs):
                    self.kinds[name] = kind
                else:
                    self.debris.add(self.path / kind / name)

    def location(self, name: str) -> Path:
        return self.path / self.kinds[name] / name

    def element(self, name: str) -> Any:
        """None if it cannot be read."""
        if (kind := self.kinds[name]) not in self._read:
            with quietly():
                self._read[kind] = read_zarr(self._spelled, selection=(kind,), on_bad_files="warn")
        return self._read[kind].get(name)

    def version(self, name: str) -> str | None:
        """Of an element or an entry of the attrs; None if the store has none."""
        if name not in self.kinds and name not in self.attrs:
            return None
        if listed := self.versions.entries.get(name, (None, None))[1]:
            return listed
        if self.kinds.get(name) in LAZY_KINDS:
            return _AS_FOUND
        self._found[name] = self._found.get(name) or version_of(
            self.attrs[name] if name in self.attrs else self.element(name)
        )
        return self._found[name]

    def was_dropped(self, name: str) -> bool:
        """Whether a save has removed it."""
        return name in self.versions.entries and self.versions.entries[name][1] is None

    def versions_after(self, written: Mapping[str, str | None]) -> Versions:
        """The list once these versions are written, and those that are None removed."""
        entries = dict(self.versions.entries)
        for name, found in self._found.items():
            entries[name] = [found, found]
        for name, version in written.items():
            entries[name] = [entries[name][0] if name in entries else self.version(name), version]
        return Versions(self.versions.store_id or uuid.uuid4().hex, entries)

    def backs(self, name: str, element: Any) -> bool:
        """Whether a lazy element is the stored one, with the same pixels or rows and the same metadata."""
        if self.kinds.get(name) not in LAZY_KINDS or not get_dask_backing_files(element):
            return False
        if type(stored := self.element(name)) is not type(element):
            return False
        if isinstance(element, dd.DataFrame):
            source = element.expr
            same = (
                type(source) is type(stored.expr)
                and isinstance(source.path, str | Path)
                and Path(source.path).resolve() == Path(stored.expr.path).resolve()
                and not source.filters
                and list(element.columns) == list(stored.columns)
                and element.attrs.get("spatialdata_attrs") == stored.attrs.get("spatialdata_attrs")
            )
        else:
            same = _describe(element) == _describe(stored)
        return same and placement_of(element) == placement_of(stored)


def stored_as(element: Any, versions: Versions, name: str) -> tuple:
    """Equal for a lazy element as long as neither it nor the store's version of it has changed."""
    is_points = isinstance(element, dd.DataFrame)
    own = [tokenize(element.expr), to_json(element.attrs.get("spatialdata_attrs"))] if is_points else _describe(element)
    return own, placement_of(element), versions.store_id, versions.entries.get(name, (None, None))[1]


def _open_root(path: Path) -> zarr.Group:
    refusal = f"{path} exists and is not a SpatialData store. Choose another path."
    if not is_zarr_group(path):
        raise ValueError(refusal)
    try:
        root = zarr.open_group(path, mode="r", use_consolidated=False)
    except ValueError:
        raise ValueError(refusal) from None
    members = {entry.name for entry in entries_of(path)} - set(METADATA_FILES)
    # The earliest stores have no version, but nothing besides the element folders either.
    if "spatialdata_attrs" not in root.attrs and not (members and members <= set(KINDS)):
        raise ValueError(refusal)
    return root


def _describe(raster: DataArray | DataTree) -> list:
    levels = [raster] if isinstance(raster, DataArray) else [next(iter(level.values())) for level in raster.values()]
    return [
        (getattr(level.data, "name", id(level)), level.dims, level["c"].values.tolist() if "c" in level.dims else None)
        for level in levels
    ]
