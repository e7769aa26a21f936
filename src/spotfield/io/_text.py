"""Delimited text as people save it: any usual separator and encoding, with notes and empty rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from bs4 import UnicodeDammit

from spotfield.io._files import read_as
from spotfield.io._values import is_number

_SEPARATORS = ["\t", ";", "|", ",", " "]
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
#: Of a file without a byte-order mark. The second is what Excel on Windows writes as plain "CSV".
_ENCODINGS = ["utf-8", "windows-1252"]
_BLOCK_BYTES = 1 << 22
_HEAD_LINES, _SNIFFED_ROWS = 200, 30
# Binary formats have a zero byte this early.
_FIRST_CHARACTERS = 16


@dataclass(frozen=True)
class TextTable:
    """Where a table starts in a text file, its column names, and how it is written."""

    path: Path
    encoding: str
    separator: str
    #: The lines above the first row.
    preamble: tuple[str, ...]
    names: tuple[str, ...]
    #: Set only if the table has no header.
    first_row: list[str] | None = None

    def batches(self) -> Iterator[pa.Table]:
        """The rows as text, with empty fields null and empty rows left out."""

        def skip_notes(row: pyarrow.csv.InvalidRow) -> str:
            text = row.text.strip().strip(self.separator)
            return "skip" if not text or text.startswith(("#", "```")) else "error"

        if twice := [name for name, n in Counter(self.names).items() if n > 1]:
            raise ValueError(f"{self.path} has more than one column named {twice[0]!r}. Rename or remove one.")
        reading = pyarrow.csv.ReadOptions(
            column_names=self.names,
            skip_rows=len(self.preamble),
            encoding=self.encoding,
            block_size=_BLOCK_BYTES,
            use_threads=False,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.separator, newlines_in_values=True, invalid_row_handler=skip_notes
        )
        as_text = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(self.names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        with read_as(self.path, f"one table of text in {self.encoding}"), open_bytes(self.path) as stream:
            for batch in pyarrow.csv.open_csv(stream, reading, parsing, as_text):
                yield _without_empty_rows(pa.Table.from_batches([batch]))

    def read(self) -> pa.Table:
        if not (batches := list(self.batches())):
            raise ValueError(f"{self.path} has no rows.")
        return pa.concat_tables(batches)


def open_bytes(path: Path) -> pa.NativeFile:
    """A file, unpacked if its name says that it is compressed."""
    return pa.input_stream(path, compression=_COMPRESSIONS.get(path.suffix.lower()))


def find_table(
    path: Path, is_header: Callable[[list[str]], bool] | None = None, *, headless: bool = False
) -> TextTable:
    """Find the separator and the header: the first line that `is_header` accepts, else the first full line.

    With `headless`, a first full line that holds numbers is data, and the columns are numbered.
    """
    lines, encoding = _head(path)
    separator, width = _separator(lines, path)
    rows = [_fields(line, separator) for line in lines]

    def table(first: int, names: list[str], first_row: list[str] | None = None) -> TextTable:
        filled = tuple(name or f"Unnamed: {i}" for i, name in enumerate(names))
        return TextTable(path, encoding, separator, tuple(lines[:first]), filled, first_row)

    at = next((i for i, row in enumerate(rows) if is_header and is_header(row) and len(row) >= width - 1), None)
    if at is None:
        body = [(i, row) for i, row in enumerate(rows) if len(row) == width and any(row)]
        used = max((j + 1 for _, row in body for j, field in enumerate(row) if field), default=0)
        if headless and body and sum(map(is_number, body[0][1])) > 1:
            at, row = body[0]
            if not at or len(rows[at - 1]) != width - 1:
                return table(at, [""] * width, row)
        at = next((i for i, row in body if _is_full(row[:used])), None)
        if at is None:
            raise ValueError(f"{path} has no header: no line near its top has a name for every column.")
        # R's write.table has no header field over the row names.
        if at and len(rows[at - 1]) == width - 1 and all(rows[at - 1]) and any(map(is_number, rows[at][1:])):
            at -= 1
    if not any(map(any, rows[at + 1 :])):
        raise ValueError(f"{path} has a header but no rows.")
    names = rows[at]
    if len(names) == width - 1:
        ends_in_separator = not any(row[-1] for row in rows[at + 1 :] if len(row) == width)
        names = [*names, ""] if ends_in_separator else ["", *names]
    return table(at + 1, names)


def _is_full(row: list[str]) -> bool:
    """Whether every field is filled, but for the one over the row names."""
    return all(row[1:]) or (all(row[:-1]) and len(row) > 3)


def _without_empty_rows(table: pa.Table) -> pa.Table:
    if not all(column.null_count for column in table.columns):
        return table
    return table.filter(pc.is_valid(pc.coalesce(*table.columns)))


def _head(path: Path) -> tuple[list[str], str]:
    """The first lines, and the encoding."""
    with read_as(path, "a file of text"), open_bytes(path) as stream:
        head = stream.read(_BLOCK_BYTES)
    if len(head) == _BLOCK_BYTES:
        # At the end of a line, and so within no character of one, two or more bytes.
        head = head[: (max(map(head.rfind, b"\r\n")) + 1) // 2 * 2] or head
    decoded = UnicodeDammit(head, user_encodings=_ENCODINGS)
    text = decoded.unicode_markup or ""
    if (head and decoded.contains_replacement_characters) or "\0" in text[:_FIRST_CHARACTERS]:
        raise ValueError(f"{path} is damaged or is not a table of text. Save it as parquet, or as CSV in UTF-8.")
    lines = re.split(r"\r\n|\r|\n", text, maxsplit=_HEAD_LINES)[:_HEAD_LINES]
    if not any(line.strip() for line in lines):
        raise ValueError(f"{path} is empty." if not text.strip() else f"{path} has no table near its top.")
    return lines, decoded.original_encoding


def _fields(line: str, separator: str) -> list[str]:
    try:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "), [])
    except csv.Error:  # A very long field: this is not the line's separator.
        return [line]
    return [field.strip() for field in fields]


def _separator(lines: list[str], path: Path) -> tuple[str, int]:
    """The separator of the last rows, which lie below any title, and their number of fields."""
    rows = [line for line in lines if re.search(r"\w", line) and not line.startswith(("#", "```"))]
    rows = rows[len(rows) // 2 :][-_SNIFFED_ROWS:]
    sniffer = csv.Sniffer()
    sniffer.preferred = _SEPARATORS
    try:
        separator = sniffer.sniff("\n".join(rows), "".join(_SEPARATORS)).delimiter
    except csv.Error:
        raise ValueError(
            f"{path} is not a table, or is cut short: commas, tabs, semicolons or spaces do not split its lines evenly."
        ) from None
    return separator, mode(len(_fields(row, separator)) for row in reversed(rows))
