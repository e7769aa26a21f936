"""Writing to a new or an existing store without ever damaging it."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import zarr
from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.fields import known_fields
from spotfield._elements.store.backing import entries_of
from spotfield._elements.store.changes import journal_of
from spotfield._elements.store.lookup import KINDS, made_by
from spotfield._elements.store.rasters import finest
from spotfield._elements.store.record import FORMAT_VERSION
from spotfield._elements.store.versions import attr_entries, is_lazy, stamp_of, version_of
from spotfield._settings import logger
from spotfield.io._plan import Plan, make_plan
from spotfield.io._stored import METADATA_FILES, Stored, is_zarr_group, open_root, quietly
from spotfield.io._swap import flush, link, swap_in, workspace
from spotfield.io._writing import write_elements

_LARGE_FIELD_BYTES = 1_000_000_000
_PART_OF_AN_ELEMENT = re.compile(
    r"s?\d+|X|raw|layers|uns|(obs|var)[mp]?|(points|shapes)\.parquet|coords|radius|Index|offset\d+"
)


def save(
    sdata: SpatialData,
    path: str | os.PathLike[str] | None = None,
    *,
    vector_field: bool | None = None,
    remove: str | Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Write the object to a new zarr store, or update an existing one.

    A save writes only what this object has changed, and is refused where that would overwrite something that the
    object may never have read. The new state is built beside the store and then takes its place in one step, so
    that after a crash or a full disk the store holds the old state or the new one.

    Parameters
    ----------
    sdata
        The object.
    path
        The store. By default, the one that the object was read from or last saved to.
    vector_field
        Whether to write the pixels of vector fields. By default a field of more than 1 GB is stored as its parameters
        alone, from which :func:`~spotfield.pp.vector_field` brings it back.
    remove
        Elements to remove from the store, which the object no longer has. Otherwise they stay there.
    overwrite
        Replace stored elements even if the object has not read them, or they may have changed since.

    Returns
    -------
    Sets ``sdata.path``. Images, labels and points are read from the store from then on, and elements that another
    save has changed are brought up to date.

    Examples
    --------
    >>> sf.io.save(sdata, "slide.zarr")
    >>> sf.tl.domains(sdata, n_domains=8)
    >>> sf.io.save(sdata)
    """
    if not isinstance(sdata, SpatialData):
        raise TypeError(f"Expected a SpatialData, not {type(sdata).__name__}. The call is `save(sdata, path)`.")
    if (path := path or sdata.path) is None:
        raise ValueError("The object has no store yet. Pass `path`.")
    if "://" in str(path):
        raise ValueError(f"{path} is not on a mounted disk. Save there first and then upload the store.")
    target = Path(path).expanduser().resolve()
    if outer := next(filter(is_zarr_group, target.parents), None):
        raise ValueError(f"{target} lies inside the zarr store {outer}. Choose another path.")
    remove = [remove] if isinstance(remove, str) else list(remove)
    if held := [name for name in remove if name in sdata]:
        raise ValueError(f"The object still has {listed(held)}. Delete that from the object too, or from `remove`.")

    left_out = _fields_to_leave_out(sdata, vector_field)
    open_root(target)  # so that no lock is left beside what is no store
    with workspace(target) as new:
        stored = Stored(target, sdata.path if journal_of(sdata).home == target else target)
        plan = make_plan(sdata, stored, left_out=left_out, remove=remove, overwrite=overwrite)
        written = {name: sdata[name] for name in plan.write if name in sdata}
        if plan.write or plan.drop or stored.debris or stored.root is None:
            write_elements(written, new, 3 if stored.root is None else stored.root.metadata.zarr_format)
            if stored.root is not None:
                _carry_over(stored, new, list(written), plan.drop)
            with quietly():
                zarr.open_group(new, mode="r+", use_consolidated=False).update_attributes(
                    _attrs(sdata, stored, plan, new)
                )
                zarr.consolidate_metadata(new)
            flush(new)
            swap_in(new, target)
        _catch_up(sdata, Stored(target, target), plan)
    logger.info(f"Saved to {target}: " + (f"wrote {listed(sorted(written), 30)}" if written else "no element changed"))
    if plan.drop:
        logger.info(f"Removed {listed(sorted(plan.drop))} from the store")
    for name in sorted(left_out - (stored.kinds.keys() - plan.drop)):
        logger.info(f"{name!r} is stored as its parameters; `sf.pp.vector_field(sdata)` brings it back after reading")


def _fields_to_leave_out(sdata: SpatialData, write_pixels: bool | None) -> set[str]:
    fields = known_fields(sdata).values()
    names = {name for field in fields for name in made_by(sdata, field.record) if name == field.vector_field}
    if write_pixels is None:
        return {name for name in names if finest(sdata.images[name]).nbytes > _LARGE_FIELD_BYTES}
    return set() if write_pixels else names


def _attrs(sdata: SpatialData, stored: Stored, plan: Plan, new: Path) -> dict[str, Any]:
    """Those of the `new` store, with the version and stamp of each element."""
    stamps = {name: stamp for name, stamp in stored.stamps.items() if name in stored.versions}
    versions: dict[str, str | None] = {**stored.versions, **dict.fromkeys(plan.drop), **plan.write}
    for kind, name, element in sdata.gen_elements():
        if name in plan.write:
            stamps[name] = stamp_of(new / kind / name)
            versions[name] = stamps[name] if is_lazy(element) else plan.write[name]
    history = {name: [stored.listed.get(name, [stored.version(name)])[0], now] for name, now in versions.items()}
    saved = {"store_id": stored.store_id or uuid.uuid4().hex, "versions": stored.listed | history, "stamps": stamps}
    entries = {name: value for name, value in stored.attrs.items() if name not in plan.drop}
    entries |= {name: value for name, value in attr_entries(sdata.attrs).items() if name in plan.write}
    attrs: dict[str, Any] = {"spotfield": {"format_version": FORMAT_VERSION, "saved": saved}}
    for name, value in entries.items():
        *outer, key = json.loads(name.removeprefix("attrs"))
        reduce(lambda inner, step: inner.setdefault(step, {}), outer, attrs)[key] = value
    return attrs


def _carry_over(stored: Stored, new: Path, written: list[str], dropped: set[str]) -> None:
    """Link into the new store all that stays from the old one."""
    gone = {stored.location(name) for name in (*written, *dropped) if name in stored.kinds}
    _link_rest(stored.path, new, skip=gone | stored.debris)
    for name in written:
        if name in stored.kinds and (element := new / stored.kinds[name] / name).exists():
            _keep_extras(stored.location(name), element)
    for partial in stored.debris:
        hidden = new / partial.parent.name / f".{partial.name}-{uuid.uuid4().hex[:8]}"
        link(partial, hidden)
        logger.warning(f"{partial} was never written to its end; it is now hidden as {hidden.name}.")


def _keep_attrs(old: Path, new: Path) -> None:
    """Give a group the attrs that only its predecessor has."""
    before = dict(zarr.open_group(old, mode="r", use_consolidated=False).attrs)
    attrs = zarr.open_group(new, mode="r+", use_consolidated=False).attrs
    if before.keys() - attrs.keys():
        attrs.put({**before, **attrs})


def _keep_extras(old: Path, new: Path) -> None:
    """Keep what users and other tools have put into the folder of an element that is replaced."""
    _keep_attrs(old, new)
    for entry in entries_of(old):
        is_extra = entry.name not in METADATA_FILES and not _PART_OF_AN_ELEMENT.fullmatch(entry.name)
        if is_extra and not (new / entry.name).exists():
            link(entry, new / entry.name)


def _link_rest(old: Path, new: Path, skip: set[Path]) -> None:
    root = zarr.open_group(new, mode="r+", use_consolidated=False)
    for entry in entries_of(old):
        is_touched = (new / entry.name).exists() or any(path.parent == entry for path in skip)
        if entry.name in KINDS and (is_touched or not entry.is_symlink()):
            root.require_group(entry.name)
            if is_zarr_group(entry):
                _keep_attrs(entry, new / entry.name)
            for element in entries_of(entry):
                if element not in skip and element.name not in METADATA_FILES:
                    link(element, new / entry.name / element.name, shared=entry.is_symlink())
        elif entry.name not in METADATA_FILES:
            link(entry, new / entry.name)
    if "labels" in root and not (new / "labels").is_symlink():
        listing = {"labels": sorted(name for name in root["labels"].group_keys() if not name.startswith("."))}
        root["labels"].attrs.update({"ome": listing} if root.metadata.zarr_format == 3 else listing)
    shutil.copymode(old, new)


def _catch_up(sdata: SpatialData, stored: Stored, plan: Plan) -> None:
    """Make the object one that was just read from the store, as far as it has the same elements."""
    assert stored.root is not None
    sdata.path = stored.path
    sdata.attrs = {key: value for key, value in stored.root.attrs.items() if key != "spatialdata_attrs"}
    names = [name for name in {*plan.reread, *filter(stored.is_lazy, plan.write)} if name in sdata]
    for name in names:
        del sdata[name]
    # Tables last, as they look for the elements that they annotate.
    for name in sorted(stored.kinds.keys() & names, key=lambda name: KINDS.index(stored.kinds[name])):
        sdata[name] = stored.value(name)
    journal = journal_of(sdata)
    journal.retired, journal.held = set(), {}
    for name, stamp in stored.stamps.items():
        if name in sdata:
            journal.held[name, stamp] = version_of(sdata[name]) if stored.is_lazy(name) else stored.version(name)
        elif name in plan.unread:
            journal.held[name, stamp] = None
