"""Storing results, and finding them again while they are still valid."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData
from spatialdata.models import TableModel

from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.memory import release_freed
from spotfield._elements.store.changes import retire, transaction
from spotfield._elements.store.fingerprints import fingerprint_of, schema_of, size_of
from spotfield._elements.store.freshness import check_fresh
from spotfield._elements.store.keys import claim
from spotfield._elements.store.lookup import lookup, made_by, results
from spotfield._elements.store.notes import notes, write_note
from spotfield._elements.store.record import Record
from spotfield._elements.store.sample_outlines import add_sample_column
from spotfield._settings import logger


def annotating(table: AnnData, region: str | Sequence[str], instance_key: str) -> AnnData:
    """Make a table annotate one element, or with a name for each row several, through an `obs` column."""
    table.obs["region"] = pd.Categorical([region] * table.n_obs if isinstance(region, str) else region)
    regions = list(table.obs["region"].cat.categories)
    return TableModel.parse(
        table, region=regions if len(regions) > 1 else regions[0], region_key="region", instance_key=instance_key
    )


def store(
    sdata: SpatialData,
    key: str,
    record: Record,
    table: AnnData | None,
    elements: Mapping[str, Any],
    content: Any = None,
) -> Record:
    """Add `elements` and any table, as ``{key}_table``, all or nothing, in place of an earlier result under `key`.

    `content` is whatever decides the outcome besides the record's parameters and inputs.
    """
    record.key, record.elements, record.table = key, list(elements), table
    record.table_key = "" if table is None else f"{key}_table"
    record.schemas = [schema_of(element) for element in elements.values()] if table is None else []
    sources = {name: source["content"] for name, source in record.sources.items()}
    record.fingerprint = fingerprint_of(record.step, record.params, record.inputs, sources, record.contents, content)
    return put(sdata, record, {**elements, **({} if table is None else {record.table_key: table})})


def put(sdata: SpatialData, record: Record, elements: Mapping[str, Any]) -> Record:
    """Add some or all elements of a record that is complete."""
    claim(sdata, elements, record.step, record.points, dict(zip(record.elements, record.schemas, strict=False)))
    if record.names and (first := elements.get(record.names[0])) is not None and not hasattr(first, "npartitions"):
        record.size = size_of(first)
    old = next((one for one in results(sdata, record.key) if (one.step, one.key) == (record.step, record.key)), None)
    if old is not None and record.table is None:
        record.run = old.run + (old.fingerprint != record.fingerprint)
    with transaction(sdata):
        retire(sdata, _left_over(sdata, record, old) if old else ())
        if record.table is not None:
            _use_matrices(record.table)
            add_sample_column(sdata, record)
            record.table.uns["spotfield"] = record.to_uns()
        if record.table is None or record.key in notes(sdata, "records"):
            write_note(sdata, "records", record.key, record.to_dict() if record.table is None else None)
        for name, element in elements.items():
            sdata[name] = element
    release_freed()
    if elements:
        logger.info(f"{record.step}: added {listed(list(elements))}")
    return record


def _use_matrices(table: AnnData) -> None:
    """As anndata reads them from a store, for as long as it does."""
    table.X = sparse.csr_matrix(table.X) if sparse.issparse(table.X) else table.X
    table.layers.update(
        {name: sparse.csr_matrix(one) for name, one in table.layers.items() if name and sparse.issparse(one)}
    )


def _left_over(sdata: SpatialData, record: Record, old: Record) -> list[str]:
    """What an earlier run has that this one neither replaces nor reads; and its table, which fits nothing now."""
    staying = {*record.elements, *record.points, *record.inputs, *record.sources}
    return [name for name in old.names if name not in staying and (name not in sdata or name in made_by(sdata, old))]


def find(sdata: SpatialData, key: str, step: str, *, strict: bool = True) -> Record:
    """The up-to-date result of `step` that has this key or element, or an error that says what to run."""
    record = lookup(sdata, key)
    if record is None or record.step != step or record.table is None:
        others = [one.key for one in results(sdata) if one.step == step and one.table is not None]
        choose = f", or name one of {listed(others)}" if others else ""
        raise ValueError(f"The object has no result {key!r} with its table. Run `{step}` first{choose}.")
    check_fresh(sdata, record, strict=strict)
    return record
