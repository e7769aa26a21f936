"""Writing to a new or an existing store without ever damaging it."""

import os
import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import zarr
from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.fields import known_fields
from spotfield._elements.store.backing import entries_of
from spotfield._elements.store.changes import KINDS, home_of, start_journal
from spotfield._elements.store.lookup import made_by
from spotfield._elements.store.rasters import finest
from spotfield._elements.store.versions import is_zarr_group
from spotfield._settings import logger
from spotfield.io._plan import make_plan
from spotfield.io._stored import METADATA_FILES, Stored, attr_entries, joined_attrs, quietly, stored_as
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
    object never read. The new state is built beside the store and then takes its place in one step, so that after a
    crash or a full disk the store holds the old state or the new one.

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
        Replace stored elements even if the object has not read them, or another save has changed them since.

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
    with workspace(target) as new:
        stored = Stored(target, sdata.path if home_of(sdata) == target else target)
        plan = make_plan(sdata, stored, left_out=left_out, remove=remove, overwrite=overwrite)
        ours = attr_entries(sdata.attrs)
        entries = {name: value for name, value in stored.attrs.items() if name not in plan.drop}
        entries |= {name: value for name, value in ours.items() if name in plan.write}
        written, versions = [name for name in plan.write if name not in ours], stored.versions
        if plan.write or plan.drop or stored.debris or not stored.exists:
            versions = stored.versions_after(dict.fromkeys(plan.drop) | plan.write)
            elements = {name: sdata[name] for name in written}
            write_elements(elements, joined_attrs(entries, versions), new, stored.zarr_format)
            if stored.exists:
                _carry_over(stored, new, written, plan.drop)
            with quietly():
                zarr.consolidate_metadata(new)
            flush(new)
            swap_in(new, target)
        sdata.path, sdata.attrs = target, joined_attrs(entries, versions)
        _reread(
            sdata, {name for name in written if name not in sdata.tables and name not in sdata.shapes} | plan.reread
        )
        backed = (plan.backed | plan.reread | set(written)).intersection(name for _, name, _ in sdata.gen_elements())
        lazy = [name for name in backed if name not in sdata.tables and name not in sdata.shapes]
        start_journal(sdata, plan.unread, {name: stored_as(sdata[name], versions, name) for name in lazy})
    logger.info(f"Saved to {target}: " + (f"wrote {listed(sorted(written), 30)}" if written else "no element changed"))
    if dropped := sorted(plan.drop.intersection(stored.kinds)):
        logger.info(f"Removed {listed(dropped)} from the store")
    for name in sorted(left_out.intersection(plan.drop) | left_out.difference(stored.kinds)):
        logger.info(f"{name!r} is stored as its parameters; `sf.pp.vector_field(sdata)` brings it back after reading")


def _fields_to_leave_out(sdata: SpatialData, write_pixels: bool | None) -> set[str]:
    fields = known_fields(sdata).values()
    names = {name for field in fields for name in made_by(sdata, field.record) if name == field.vector_field}
    if write_pixels is None:
        return {name for name in names if finest(sdata.images[name]).nbytes > _LARGE_FIELD_BYTES}
    return set() if write_pixels else names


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
        if entry.name in KINDS:
            root.require_group(entry.name)
            if is_zarr_group(entry):
                _keep_attrs(entry, new / entry.name)
            for element in entries_of(entry):
                if element not in skip and element.name not in METADATA_FILES:
                    link(element, new / entry.name / element.name)
        elif entry.name not in METADATA_FILES:
            link(entry, new / entry.name)
    if "labels" in root:
        listing = {"labels": sorted(name for name in root["labels"].group_keys() if not name.startswith("."))}
        root["labels"].attrs.update({"ome": listing} if root.metadata.zarr_format == 3 else listing)
    shutil.copymode(old, new)


def _reread(sdata: SpatialData, names: set[str]) -> None:
    """Take these elements from the object's store, or remove them if it has them no more."""
    if names := set(filter(sdata.__contains__, names)):
        stored = Stored(sdata.path, sdata.path)
        for name in names:
            del sdata[name]
        # Tables last, as they look for the elements that they annotate.
        for name in sorted(names.intersection(stored.kinds), key=lambda name: KINDS.index(stored.kinds[name])):
            sdata[name] = stored.element(name)
