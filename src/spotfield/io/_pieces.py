"""A table of any size, from parquet or text, as pieces that each fit in memory."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from spotfield._core.runtime.spool import TemporaryFolder
from spotfield._core.runtime.tasks import progress_bar
from spotfield._elements.store.backing import file_state
from spotfield.io._files import check_unchanged, entries, read_as
from spotfield.io._text import TextTable
from spotfield.io._values import narrowest, to_numbers

PIECE_ROWS = 2_000_000
ROW_NUMBERS = "__null_dask_index__"
#: The column in which pandas keeps an index that has no name.
SAVED_INDEX = "__index_level_0__"


@dataclass(frozen=True)
class Piece:
    """Consecutive rows: a table in memory, or row groups of a parquet file."""

    source: pa.Table | str
    n_rows: int
    schema: pa.Schema
    #: The columns that may hold nulls.
    gaps: frozenset[str]
    row_groups: tuple[int, ...] = ()
    #: Of the file when it was opened.
    state: tuple | None = None
    #: Keeps a temporary file in being.
    folder: TemporaryFolder | None = None

    def read(self, columns: Sequence[str]) -> pa.Table:
        if not isinstance(self.source, str):
            return self.source.select(columns)
        check_unchanged(self.source, self.state)
        with read_as(self.source, "parquet"), pq.ParquetFile(self.source, page_checksum_verification=True) as file:
            table = file.read_row_groups(self.row_groups, columns, use_threads=False)
            table.validate(full=True)
            if len(table) != self.n_rows and columns:
                raise EOFError(f"{len(table):,} of {self.n_rows:,} rows could be read")
            return table


def parquet_files(path: Path) -> list[Path]:
    """The file if it is parquet, or the parts of a parquet folder as dask and Spark write them."""
    if path.is_dir():
        return entries(path, "*.parquet" if path.suffix.lower() == ".parquet" else "part[.-]*.parquet")
    with path.open("rb") as file:
        return [path] if file.read(4) == b"PAR1" else []


def parquet_names(file: Path) -> list[str]:
    with read_as(file, "parquet"):
        return [name for name in pq.read_schema(file).names if name != ROW_NUMBERS]


def parquet_pieces(file: Path) -> list[Piece]:
    """Pieces that read the file in place, unless its row groups are too large for that."""
    state = file_state(file)
    with read_as(file, "parquet"), pq.ParquetFile(file) as parquet:
        groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
        schema = parquet.schema_arrow
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        gaps = frozenset(
            chunk.path_in_schema for chunk in chunks if not chunk.is_stats_set or chunk.statistics.null_count != 0
        )
    if any(group.num_rows > 2 * PIECE_ROWS for group in groups):
        return pieces_of(_parquet_batches(file))
    pieces, run, n_rows = [], [], 0
    for i, group in enumerate(groups):
        run.append(i)
        n_rows += group.num_rows
        if n_rows and (i + 1 == len(groups) or n_rows + groups[i + 1].num_rows > 1.1 * PIECE_ROWS):
            pieces.append(Piece(str(file.resolve()), n_rows, schema, gaps, tuple(run), state))
            run, n_rows = [], 0
    return pieces


def _parquet_batches(file: Path) -> Iterator[pa.Table]:
    with read_as(file, "parquet"), pq.ParquetFile(file) as parquet:
        for batch in parquet.iter_batches(PIECE_ROWS, use_threads=False):
            yield pa.Table.from_batches([batch])


def text_pieces(table: TextTable, *, numbers: Collection[str], text: Collection[str]) -> list[Piece]:
    """Parse the file once."""

    def typed() -> Iterator[pa.Table]:
        first_row = 0
        for rows in _regroup(table.batches()):
            columns = dict(zip(rows.column_names, rows.columns, strict=True))
            for name, column in columns.items():
                if name not in text:
                    columns[name] = narrowest(column, name)
                if name in numbers and not pa.types.is_integer(columns[name].type):
                    columns[name] = to_numbers(columns[name], name, table.path, first_row)
            first_row += len(rows)
            yield pa.table(columns)

    return pieces_of(typed())


def pieces_of(tables: Iterator[pa.Table]) -> list[Piece]:
    """Of tables of `PIECE_ROWS` rows. What exceeds one piece waits as parquet, since every step reads it again."""
    first = next(tables, None)
    if first is None:
        return []
    if (second := next(tables, None)) is None:
        return [Piece(first, len(first), first.schema, _gaps(first))]
    tables = chain(iter([first, second]), tables)
    del first, second
    return _set_aside(tables)


def common_type(pieces: Sequence[Piece], name: str) -> pa.DataType:
    """The type that holds a column of every piece; bytes become text."""
    types = {piece.schema.field(name).type for piece in pieces} - {pa.null()}
    types = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in types}
    if not types:
        return pa.null()
    if types == {pa.int64(), pa.float64()}:
        return pa.float64()
    kind = types.pop()
    is_text = pa.types.is_large_string(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return pa.string() if types or is_text else kind


def _regroup(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held = None
    for batch in batches:
        held = batch if held is None else pa.concat_tables([held, batch])
        while len(held) >= PIECE_ROWS:
            yield held.slice(0, PIECE_ROWS)
            held = held.slice(PIECE_ROWS)
    if held is not None and len(held):
        yield held


def _gaps(table: pa.Table) -> frozenset[str]:
    return frozenset(name for name in table.column_names if table[name].null_count)


def _set_aside(tables: Iterable[pa.Table]) -> list[Piece]:
    folder = TemporaryFolder()
    pieces = []
    with progress_bar(0, "Reading rows") as bar:
        for table in tables:
            file = str(folder.new_file())
            words = [field.name for field in table.schema if not pa.types.is_primitive(field.type)]
            pq.write_table(table, file, row_group_size=len(table), compression="lz4", use_dictionary=words)
            pieces.append(Piece(file, len(table), table.schema, _gaps(table), (0,), file_state(file), folder))
            bar.update(len(table))
    return pieces
