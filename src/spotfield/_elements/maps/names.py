"""Carrying new names of a map's classes to all that was made from its pixels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData

from spotfield._elements.store.fingerprints import content_of
from spotfield._elements.store.lookup import column_records, lookup, note_columns, results
from spotfield._elements.store.notes import write_note
from spotfield._elements.store.record import Record

#: By the column that names a map's classes, the option by which a step is given that map.
_OPTIONS = {"cell_type": "labels_key", "domain": "domains_key"}


def legend_of(table: AnnData, column: str) -> dict[str, str]:
    """`Record.legends` of a map with this table."""
    legend = dict(zip(map(str, table.obs["label"]), map(str, table.obs[column]), strict=True))
    lineages = table.obs["lineage"] if "name_evidence" in table.obs else ()
    return {f"lineage of {label}": str(name) for label, name in zip(legend, lineages, strict=False)} | legend


def lineage_names(names: Sequence[str], lineages: np.ndarray) -> list[str]:
    """Each lineage is named after its first few types."""
    members = [[names[one] for one in np.flatnonzero(lineages == number)] for number in range(lineages.max() + 1)]
    return [" + ".join(some if len(some) < 5 else [*some[:3], f"{len(some) - 3} more"]) for some in members]


def suggest_domain_names(domains: AnnData, types: AnnData | None) -> None:
    """Name each domain after its main types: by their names or, where those are numbers, their suggested ones."""
    names = {name: f"type {name}" for name in domains.var_names if name.isdecimal()}
    if types is not None and "suggested_name" in types.obs:
        suggested = types.obs.set_index("cell_type")["suggested_name"].dropna()
        names |= {name: suggestion for name, suggestion in suggested.items() if name in names}
    shares = domains.to_df().rename(columns=names).T.groupby(level=0).sum()
    main = (shares[domain].nlargest(2) for domain in shares)
    domains.obs["suggested_name"] = [" + ".join(one.index[one >= one.max() / 2]) for one in main]


def renamed_since(reader: Record, key: str, legend: Mapping[str, str]) -> dict[str, str]:
    """The new name for each that a result has from the map `key`, whose `legend_of` this is now."""
    return {old: legend.get(label, old) for label, old in reader.legends.get(key, {}).items()}


def rename_map(sdata: SpatialData, record: Record, column: str, names: Mapping[str, str], colors: Mapping) -> None:
    """Give the classes of one of our maps new names, and by those, colours. Its fingerprint stays."""
    with keeping_readers(sdata, record.key, column):
        for key in filter(sdata.tables.__contains__, record.names):
            _rename_column(sdata.tables[key], column, names, colors)
        if "name_evidence" in (obs := record.table.obs):
            lineages = pd.factorize(obs["lineage"])[0]
            obs["lineage"] = pd.Categorical.from_codes(lineages, lineage_names(list(obs[column]), lineages))


@contextmanager
def keeping_readers(sdata: SpatialData, key: str, column: str) -> Iterator[None]:
    """Around a change of a map. What read the pixels that it has afterwards stays valid, and takes its new names."""
    old = lookup(sdata, key)
    readers = [] if old is None or old.table is None else list(_readers(sdata, old, column))
    yield
    if not readers or (new := lookup(sdata, key)) is None:
        return
    legend = legend_of(new.table, column)
    colors = dict(zip(new.table.obs[column].cat.categories, new.table.uns[f"{column}_colors"], strict=True))
    for reader, table, its_column in readers:
        content = reader.sources.get(key, {}).get("content")
        if key in reader.legends and (reader.inputs[key] == new.fingerprint or content == content_of(sdata[key])):
            names = renamed_since(reader, key, legend)
            reader.inputs[key], reader.legends[key] = new.fingerprint, legend
            if table is None:
                _follow(sdata, reader, column, names, colors)
            elif not its_column.endswith("cell_state"):
                _rename_column(table, its_column, names, colors)
        if table is not None:
            note_columns(table, {its_column: reader})


def _readers(sdata: SpatialData, source: Record, column: str) -> Iterator[tuple[Record, AnnData | None, str]]:
    """The records of the results that read a map, and of the columns, with their tables. Older ones get its legend."""
    key, legend = source.key, legend_of(source.table, column)
    readers: list = [(one, None, "") for one in results(sdata)]
    for name, table in sdata.tables.items():
        maker = lookup(sdata, name)
        for its_column, record in column_records(table).items():
            # Format 1 did not say which map a column came from.
            is_unknown = its_column == column and not record.params and key.endswith(f"{column}s")
            if is_unknown and (maker is None or maker.points == source.points):
                record.key, record.params, record.inputs = name, {_OPTIONS[column]: key}, {key: source.fingerprint}
            readers += [(record, table, its_column)] if its_column in table.obs else []
    for record, table, its_column in readers:
        if record.params.get(_OPTIONS[column]) == key and key in record.inputs:
            if record.inputs[key] == source.fingerprint:
                record.legends.setdefault(key, legend)
            yield record, table, its_column


def _follow(sdata: SpatialData, reader: Record, column: str, names: Mapping[str, str], colors: Mapping) -> None:
    if reader.table is None:
        if reader.key in sdata.points and any(old != new for old, new in names.items()):
            points = sdata.points[reader.key]
            sdata[reader.key] = points.map_partitions(partial(_renamed, column=column, names=names), meta=points._meta)
        write_note(sdata, "records", reader.key, reader.to_dict())
        return
    if reader.step == "tl.decontaminate":
        reader.model["lineages"] = np.array([names.get(name, name) for name in reader.model["lineages"]])
        for side in "target", "source":
            _rename_column(reader.table, f"contamination_{side}", names, colors)
    reader.table.uns["spotfield"] = reader.to_uns()
    if reader.step == "tl.domains":
        reader.table.var_names = [names.get(name, name) for name in reader.table.var_names]
        suggest_domain_names(reader.table, sdata.tables.get(f"{reader.params['labels_key']}_table"))
    elif reader.step == "tl.filter_map":
        rename_map(sdata, reader, column, names, colors)
    elif reader.step == "tl.sparcle" and "cluster" not in column_records(reader.table):
        for table in (one.table for one in results(sdata) if reader.key in (one.key, *one.inputs)):
            _rename_column(table, "cluster", names, colors)


def _renamed(frame: pd.DataFrame, column: str, names: Mapping[str, str]) -> pd.DataFrame:
    return frame.assign(**{column: frame[column].cat.rename_categories(names)})


def _rename_column(table: AnnData, column: str, names: Mapping[str, str], colors: Mapping[str, str]) -> None:
    if column in table.obs and isinstance(table.obs[column].dtype, pd.CategoricalDtype):
        table.obs[column] = renamed = table.obs[column].cat.rename_categories(names)
        if len(old := table.uns.get(f"{column}_colors", ())) == len(renamed.cat.categories):
            pairs = zip(renamed.cat.categories, old, strict=True)
            table.uns[f"{column}_colors"] = np.array([colors.get(name, color) for name, color in pairs])
