"""Storing results, and finding them again while they are still valid."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData
from spatialdata.models import TableModel

from spotfield._core.runtime.checks import listed
from spotfield._elements.store.keys import claim
from spotfield._elements.store.records import Record, Result, fingerprint_of, notes, results, write_note
from spotfield._elements.store.stamps import stamp_of
from spotfield._settings import logger

_KINDS = ("images", "labels", "points", "shapes", "tables")


@contextmanager
def transaction(sdata: SpatialData) -> Iterator[None]:
    """If the block fails or is interrupted, put back the elements and attrs that the object had."""
    before = {kind: dict(getattr(sdata, kind)) for kind in _KINDS}
    attrs = sdata.attrs
    try:
        yield
    except BaseException:
        for kind, elements in before.items():
            now = getattr(sdata, kind)
            for name in [name for name in now if name not in elements]:
                del now[name]
            now.update({name: element for name, element in elements.items() if now.get(name) is not element})
        sdata.attrs = attrs
        raise


def annotating(table: AnnData, region: str | Sequence[str], instance_key: str) -> AnnData:
    """Make a table annotate one element, or with a name for each row several, through an `obs` column."""
    table.obs["region"] = pd.Categorical([region] * table.n_obs if isinstance(region, str) else region)
    regions = list(table.obs["region"].cat.categories)
    return TableModel.parse(
        table, region=regions if len(regions) > 1 else regions[0], region_key="region", instance_key=instance_key
    )


def store(
    sdata: SpatialData, key: str, record: Record, table: AnnData, elements: Mapping[str, Any], content: Any = None
) -> Result:
    """Add `elements` and the table ``{key}_table``, all or nothing, in place of an earlier result under `key`.

    `content` is whatever decides the outcome besides the record's parameters and inputs.
    """
    record.key, record.table, record.elements = key, f"{key}_table", list(elements)
    record.fingerprint = fingerprint_of(record.step, record.params, record.inputs, content)
    replaced = _replaced(sdata, key, record)
    claim(sdata, [*elements, record.table, *replaced], record.step, record.points)
    table.uns["spotfield"] = record.to_uns()
    with transaction(sdata):
        for name in replaced:
            del sdata[name]
        for name, element in {**elements, record.table: table}.items():
            sdata[name] = element
    logger.info(f"{record.step}: added {listed([*elements, record.table])}")
    return Result(record.table, table, record)


def _replaced(sdata: SpatialData, key: str, record: Record) -> list[str]:
    """What an earlier run left under other names, as after `concatenate`; and its table, which fits nothing now."""
    old = lookup(sdata, key)
    if old is None or old.key != key or old.record.step != record.step:
        return []
    read = {*record.points, *record.inputs, *record.params.get("cells_key", ())}
    names = [name for name in map(old.current, old.record.elements) if name not in {*record.elements, *read}]
    return [old.table_key, *(name for name in names if name in sdata)]


def store_alone(sdata: SpatialData, key: str, record: Record, element: Any) -> None:
    """Add an element that has no table."""
    claim(sdata, [key], record.step, record.points)
    with transaction(sdata):
        sdata[key] = element
        note = {"step": record.step, "points": record.points, "params": record.params, "inputs": record.inputs}
        write_note(sdata, "elements", key, note)
    logger.info(f"{record.step}: added {key!r}")


def lookup(sdata: SpatialData, key: str) -> Result | None:
    """The result that has this key, or whose table has."""
    return next((result for result in results(sdata) if key in (result.key, result.table_key)), None)


def _outdated(sdata: SpatialData, result: Result) -> tuple[Result, str] | None:
    """The earliest result in a chain whose input has been replaced, and that input."""
    for name, used in result.record.inputs.items():
        key = result.current(name)
        stamp, note = stamp_of(sdata, key), notes(sdata, "fields").get(key)
        if stamp is not None:
            if stamp.fingerprint != used:
                return result, key
        elif (source := lookup(sdata, key)) is not None and source.table_key != result.table_key:
            # Curation supersedes the clusters, but neither the vectors nor their normalisation.
            normalized = source.record.stages.get("normalize", {}).get("fingerprint")
            if used not in (source.record.fingerprint, normalized, source.record.latest):
                return result, key
            if (earlier := _outdated(sdata, source)) is not None:
                return earlier
        elif note is not None and note["fingerprint"] != used:
            return result, key
    return None


def check_fresh(sdata: SpatialData, result: Result, *, strict: bool = True) -> None:
    """Refuse a result whose inputs were made anew since. Plots pass ``strict=False`` and only warn."""
    if (found := _outdated(sdata, result)) is not None:
        stale, changed = found
        message = (
            f"{stale.key!r} is out of date, as {changed!r} has changed since it was made. "
            f"Run `{stale.record.step}` and the steps after it again."
        )
        if strict:
            raise ValueError(message)
        logger.warning(message)


def find(sdata: SpatialData, key: str, step: str, *, strict: bool = True) -> Result:
    """The up-to-date result of `step` under `key`, or an error that says what to run."""
    result = lookup(sdata, key)
    if result is None or result.record.step != step:
        others = [one.key for one in results(sdata) if one.record.step == step]
        choose = f", or name one of {listed(others)}" if others else ""
        raise ValueError(f"The object has no result {key!r} with its table. Run `{step}` first{choose}.")
    check_fresh(sdata, result, strict=strict)
    return result
