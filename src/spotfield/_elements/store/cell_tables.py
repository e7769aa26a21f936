"""The table of cells that a user means."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

from spotfield._elements.store.freshness import check_fresh
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import column_records, lookup, results

#: The best first.
CELL_TABLES = ("decontaminated_table", "sparcle_table", "counts_table", "found_cells_table")
CELL_STEPS = ("tl.decontaminate", "tl.sparcle", "pp.count_transcripts", "tl.find_cells")


def cell_table_key(sdata: SpatialData, table_key: str | None) -> str:
    """The table of this name, or else the best that the object has."""
    usual = [name for name in CELL_TABLES if name in sdata.tables][:1]
    (key,) = resolve(table_key, list(sdata.tables), usual or list(sdata.tables), "table_key")
    return key


def cell_table_keys(sdata: SpatialData, table_key: str | Sequence[str] | None) -> list[str]:
    """The tables of these names or with this ending, or else the best of each sample."""
    if table_key is not None:
        ending = [name for name in sdata.tables if isinstance(table_key, str) and name.endswith(f"_{table_key}")]
        is_ending = ending and table_key not in list(sdata.tables)
        return ending if is_ending else resolve(table_key, list(sdata.tables), [], "table_key")
    ours = [one for one in results(sdata) if one.step in CELL_STEPS and one.table is not None]
    ours.sort(key=lambda one: (one.table_key.endswith(CELL_TABLES), -CELL_STEPS.index(one.step)))  # the best last
    return list({tuple(one.points): one.table_key for one in ours}.values()) or [cell_table_key(sdata, None)]


def whole_counts(table: AnnData, key: str) -> sparse.csr_array:
    """X of the table `key`, unless it has been normalised."""
    counts = sparse.csr_array(table.X)
    if counts.data.min(initial=0) < 0 or not np.array_equal(counts.data, np.rint(counts.data)):
        raise ValueError(f"X of {key!r} is not whole counts. Put the counts back, and normalise a copy of the table.")
    return counts


def cell_table(sdata: SpatialData, table_key: str | None) -> AnnData:
    """That table, if its counts and its labels are up to date."""
    key = cell_table_key(sdata, table_key)
    table = sdata.tables[key]
    labelled = [replace(one, key=key) for column, one in column_records(table).items() if column in table.obs]
    for record in filter(None, [lookup(sdata, key), *labelled]):
        check_fresh(sdata, record)
    return table
