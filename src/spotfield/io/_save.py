"""Writing to a new or an existing store without ever damaging it."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import zarr
from spatialdata import SpatialData
from spatialdata._io.format import SpatialDataContainerFormatV01

from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.fields import known_fields
from spotfield._elements.maps.rasters import finest
from spotfield._elements.store.keys import owners
from spotfield._elements.store.records import notes
from spotfield._settings import logger
from spotfield.io._column_types import with_known_types
from spotfield.io._stored import KINDS, LAZY_KINDS, METADATA_FILES, Stored, quietly, read_lazy_elements, same_files
from spotfield.io._swap import flush, link, swap_in, workspace

_LARGE_FIELD_BYTES = 1_000_000_000


def save(
    sdata: SpatialData,
    path: str | os.PathLike[str] | None = None,
    *,
    vector_field: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Write the object to a new zarr store, or update an existing one.

    The new state is built beside the store and then takes its place in one step, so that after a crash or a full disk
    the store holds the old state or the new one. Unchanged elements keep their files, and elements that are only in
    the store stay there.

    Parameters
    ----------
    sdata
        The object.
    path
        The store. By default, the one that the object was read from or last saved to.
    vector_field
        Whether to write the pixels of vector fields. By default a field of more than 1 GB is stored as its parameters
        alone, from which :func:`~spotfield.pp.vector_field` brings it back.
    overwrite
        Let an object that does not come from this store replace the store's own input elements of the same name, such
        as its transcripts. What spotfield had added to the store and the object lacks is then removed.

    Returns
    -------
    Sets ``sdata.path``. Images, labels and points are read from the store from then on.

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
    if outer := next((up for up in target.parents if (up / "zarr.json").exists() or (up / ".zgroup").exists()), None):
        raise ValueError(f"{target} lies inside the zarr store {outer}. Choose another path.")
    is_home = sdata.path is not None and Path(sdata.path).resolve() == target

    with workspace(target) as new:
        is_free = not target.exists() or (target.is_dir() and not any(target.iterdir()))
        stored = None if is_free else Stored(target, sdata.path if is_home else target)
        elements = {name: element for _, name, element in sdata.gen_elements()}
        pending = {name: one for name, one in elements.items() if not (stored and stored.backs(name, one))}
        if stored is not None:
            stored.check_not_overtaken(sdata, set(elements) - set(pending))
        unwritten = _fields_to_leave_out(sdata, vector_field) & set(pending)
        pending = {name: one for name, one in pending.items() if name not in unwritten}
        _write(pending, sdata.attrs, new, stored.zarr_format if stored else 3)
        changed = set(pending)
        if stored is not None:
            changed = _carry_over(sdata, stored, new, set(pending), is_home=is_home, overwrite=overwrite)
        with quietly():
            zarr.consolidate_metadata(new)
        flush(new)
        swap_in(new, target)
        _rebind(sdata, target, set(pending))
    logger.info(f"Saved to {target}: " + (f"wrote {listed(sorted(changed), 30)}" if changed else "no element changed"))
    for name in sorted(unwritten):
        logger.info(f"{name!r} is stored as its parameters; `sf.pp.vector_field(sdata)` brings it back after reading")


def _fields_to_leave_out(sdata: SpatialData, write_pixels: bool | None) -> set[str]:
    names = set(sdata.images).intersection(field.vector_field for field in known_fields(sdata).values())
    if write_pixels is None:
        return {name for name in names if finest(sdata.images[name]).nbytes > _LARGE_FIELD_BYTES}
    return set() if write_pixels else names


def _write(elements: dict[str, Any], attrs: dict, path: Path, zarr_format: int) -> None:
    ready = {name: with_known_types(one) if isinstance(one, dd.DataFrame) else one for name, one in elements.items()}
    with quietly():
        part = SpatialData.init_from_elements(ready, attrs=attrs)
        formats = SpatialDataContainerFormatV01() if zarr_format == 2 else None
        part.write(path, consolidate_metadata=False, sdata_formats=formats)


def _carry_over(
    sdata: SpatialData, stored: Stored, new: Path, written: set[str], *, is_home: bool, overwrite: bool
) -> set[str]:
    """Link into the new store all that stays from the old one. Returns the elements that really differ."""
    kinds = {name: kind for kind, name, _ in sdata.gen_elements()}
    same = {name for name in written & set(stored.kinds) if same_files(new / kinds[name] / name, stored.location(name))}
    taken = {name.lower(): name for name in written - same}
    replaced = {name for name in stored.kinds if name.lower() in taken}
    if not overwrite:
        ours = owners(sdata)
        # Only the attrs tell whose points are, and `write_element` does not save them.
        mistaken = {name for name in replaced if taken[name.lower()] in ours and kinds.get(name) != "points"}
        if lost := sorted((mistaken if is_home else replaced) - stored.ours):
            raise ValueError(
                f"{stored.path} holds {listed(lost)}, which spotfield did not make, and the object has other data "
                "under that name. Save to another path, or pass `overwrite=True` to replace what is stored."
            )
    only_stored = set(stored.kinds) - set(kinds) - replaced
    from_the_last_run = stored.ours | set(notes(stored.outline, "cell_files"))
    dropped = only_stored & (from_the_last_run if overwrite else stored.superseded(sdata))
    left_out = {name for name in kinds if name not in written and not stored.backs(name, sdata[name])}
    dropped |= left_out & stored.ours
    for name in same:
        shutil.rmtree(new / kinds[name] / name)
    _link_rest(stored.path, new, skip={*map(stored.location, replaced | dropped), *stored.debris})
    for partial in stored.debris:
        hidden = new / partial.parent.name / f".{partial.name}-{uuid.uuid4().hex[:8]}"
        link(partial, hidden)
        logger.warning(f"{partial} was never written to its end; it is now hidden as {hidden.name}.")
    if not is_home:
        _keep_attrs(stored.outline.attrs, new, only_stored - dropped)
    if dropped:
        logger.info(f"Removed the earlier results {listed(sorted(dropped))} from the store")
    return written - same


def _link_rest(old: Path, new: Path, skip: set[Path]) -> None:
    root = zarr.open_group(new, mode="r+", use_consolidated=False)
    for entry in old.iterdir():
        if entry.name in KINDS:
            root.require_group(entry.name)
            for element in entry.iterdir():
                if element not in skip and element.name not in METADATA_FILES:
                    link(element, new / entry.name / element.name)
        elif entry.name not in METADATA_FILES:
            link(entry, new / entry.name)
    if "labels" in root:
        listing = {"labels": sorted(name for name in root["labels"].group_keys() if not name.startswith("."))}
        root["labels"].attrs.update({"ome": listing} if root.metadata.zarr_format == 3 else listing)
    shutil.copymode(old, new)


def _keep_attrs(old: dict[str, Any], store: Path, staying: set[str]) -> None:
    """Keep the attrs that only the store has, and our notes on the elements that only it has."""
    attrs = zarr.open_group(store, mode="r+", use_consolidated=False).attrs
    merged = {**old, **attrs}
    if "spotfield" in old:
        ours = merged["spotfield"] = dict(attrs.get("spotfield", {}))
        for section, entries in old["spotfield"].items():
            if isinstance(entries, dict):
                ours[section] = {key: note for key, note in entries.items() if key in staying} | ours.get(section, {})
            else:
                ours.setdefault(section, entries)
    attrs.put(merged)


def _rebind(sdata: SpatialData, path: Path, names: set[str]) -> None:
    sdata.path = path
    fresh = read_lazy_elements(path)
    for kind in LAZY_KINDS:
        elements = getattr(sdata, kind)
        elements.update({name: getattr(fresh, kind)[name] for name in names & set(elements)})
