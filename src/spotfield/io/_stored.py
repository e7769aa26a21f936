"""What a store holds, and how it compares with an object."""

import filecmp
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata
import dask.dataframe as dd
import zarr
from spatialdata import SpatialData, read_zarr
from xarray import DataArray, DataTree

from spotfield._elements.points.frame import matrices
from spotfield._elements.store.keys import owners
from spotfield._elements.store.records import notes, results

KINDS = ("images", "labels", "points", "shapes", "tables")
LAZY_KINDS = KINDS[:3]
METADATA_FILES = ("zarr.json", ".zgroup", ".zattrs", ".zmetadata", "zmetadata")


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


def read_lazy_elements(path: Path | str) -> SpatialData:
    with quietly():
        return read_zarr(path, selection=LAZY_KINDS, on_bad_files="warn")


class Stored:
    """An existing store. Of its tables only our records are read."""

    def __init__(self, path: Path, spelled: Path | str) -> None:
        """`spelled` is the path as the object's elements know it, which is part of their dask names."""
        self.path = path
        with quietly():
            root = _open_root(path)
            self.zarr_format = root.metadata.zarr_format
            #: The kind of each element, by name.
            self.kinds: dict[str, str] = {}
            #: What a failed ``write_element`` left. Listing it in the metadata would make the store unreadable.
            self.debris: set[Path] = set()
            self.outline = read_lazy_elements(spelled)
            for kind in filter(root.__contains__, KINDS):
                for name, group in root[kind].groups():
                    if name.startswith("."):
                        continue
                    if not any(key.startswith(("spatialdata", "multiscales", "ome")) for key in group.attrs):
                        self.debris.add(path / kind / name)
                        continue
                    self.kinds[name] = kind
                    if kind == "tables" and "uns/spotfield" in group:
                        record = anndata.io.read_elem(group["uns/spotfield"])
                        self.outline.tables[name] = anndata.AnnData(uns={"spotfield": record})
        self.ours = set(owners(self.outline)) & set(self.kinds)

    def location(self, name: str) -> Path:
        return self.path / self.kinds[name] / name

    def backs(self, name: str, element: Any) -> bool:
        """Whether a lazy element is the stored one, with the same pixels or rows and the same metadata."""
        if self.kinds.get(name) not in LAZY_KINDS or type(stored := self.outline.get(name)) is not type(element):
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
        return same and _placement(element) == _placement(stored)

    def check_not_overtaken(self, sdata: SpatialData, backed: set[str]) -> None:
        """Refuse an object whose tables are older than the stored maps or points that it reads lazily."""
        stored = {result.table_key: result.record.fingerprint for result in results(self.outline)}
        for result in results(sdata):
            differs = stored.get(result.table_key, result.record.fingerprint) != result.record.fingerprint
            if differs and backed.intersection(map(result.current, result.record.elements)):
                raise ValueError(
                    f"{result.key!r} in {self.path} has been replaced since this object was read, so the object's "
                    f"table no longer fits it. Read the store again, or run `{result.record.step}` again."
                )

    def superseded(self, sdata: SpatialData) -> set[str]:
        """Stored elements that belong to an earlier run of a step whose result the object holds anew."""
        now = {result.key: (result.table_key, result.record.fingerprint) for result in results(sdata)}
        names: set[str] = set()
        for result in results(self.outline):
            stored = result.table_key, result.record.fingerprint
            if now.get(result.key, stored) != stored:
                names.update([result.table_key, *map(result.current, result.record.elements)])
        for key, field in notes(self.outline, "fields").items():
            if notes(sdata, "fields").get(key, field) != field:
                names.add(field["vector_field"])
        return names & self.ours


def _open_root(path: Path) -> zarr.Group:
    refusal = f"{path} exists and is not a SpatialData store. Choose another path."
    if not any((path / name).is_file() for name in METADATA_FILES[:2]):
        raise ValueError(refusal)
    try:
        root = zarr.open_group(path, mode="r", use_consolidated=False)
    except ValueError:
        raise ValueError(refusal) from None
    members = {entry.name for entry in path.iterdir()} - set(METADATA_FILES)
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


def _placement(element: Any) -> dict[str, list]:
    return {system: matrix.tolist() for system, matrix in matrices(element).items()}


def same_files(first: Path, second: Path) -> bool:
    """Whether two folders hold the same files, byte for byte."""
    files = [{file.relative_to(folder) for file in folder.rglob("*") if file.is_file()} for folder in (first, second)]
    return files[0] == files[1] and all(filecmp.cmp(first / file, second / file, shallow=False) for file in files[0])
