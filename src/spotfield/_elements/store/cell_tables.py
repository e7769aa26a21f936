"""The table of cells that a user means."""

from dataclasses import replace

from anndata import AnnData
from spatialdata import SpatialData

from spotfield._elements.store.freshness import check_fresh
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import column_records, lookup

#: The best first.
CELL_TABLES = ("decontaminated_table", "sparcle_table", "counts_table", "found_cells_table")


def cell_table_key(sdata: SpatialData, table_key: str | None) -> str:
    """The table of this name, or else the best that the object has."""
    usual = [name for name in CELL_TABLES if name in sdata.tables][:1]
    (key,) = resolve(table_key, list(sdata.tables), usual or list(sdata.tables), "table_key")
    return key


def cell_table(sdata: SpatialData, table_key: str | None) -> AnnData:
    """That table, if its counts and its labels are up to date."""
    key = cell_table_key(sdata, table_key)
    table = sdata.tables[key]
    labelled = [replace(one, key=key) for column, one in column_records(table).items() if column in table.obs]
    for record in filter(None, [lookup(sdata, key), *labelled]):
        check_fresh(sdata, record)
    return table
