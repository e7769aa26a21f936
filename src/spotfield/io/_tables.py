"""A table that fits in memory, from parquet or text."""

from collections.abc import Callable
from pathlib import Path

import geopandas as gpd
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from spotfield.io._files import read_as
from spotfield.io._pieces import parquet_files
from spotfield.io._text import find_table
from spotfield.io._values import narrowest


def read_parquet(path: Path) -> pd.DataFrame:
    """With its index, and from GeoParquet with its geometry."""
    with read_as(path, "parquet"):
        if b"geo" in (pq.read_schema(parquet_files(path)[0]).metadata or {}):
            return gpd.read_parquet(path)
        table = pq.read_table(path)
        table.validate(full=True)
        return table.to_pandas()


def read_frame(path: Path, is_header: Callable[[list[str]], bool]) -> pd.DataFrame:
    """Columns of text that hold numbers become numbers."""
    if parquet_files(path):
        return read_parquet(path)
    table = find_table(path, is_header).read()
    return pa.table(
        list(map(narrowest, table.columns, table.column_names, strict=True)), table.column_names
    ).to_pandas()
