"""Delimited text as people save it: any usual separator, notes above the header, empty rows."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

_SEPARATORS = ("\t", ";", ",", "|", " ")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_BLOCK_BYTES = 1 << 22
_HEAD_LINES = 200
_NO_NUMBER = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"])


@dataclass(frozen=True)
class TextTable:
    """Where a table starts in a text file, and its column names."""

    path: Path
    separator: str
    offset: int
    names: tuple[str, ...]
    #: Set only if the table has no header.
    first_row: list[str] | None = None

    def batches(self) -> Iterator[pa.Table]:
        """The rows as text, with empty fields null and empty rows left out."""

        def skip_notes(row: pyarrow.csv.InvalidRow) -> str:
            text = row.text.strip().strip(self.separator)
            return "skip" if not text or text.startswith(("#", "```")) else "error"

        with _open(self.path) as stream:
            stream.read(self.offset)
            try:
                for batch in pyarrow.csv.open_csv(
                    stream,
                    pyarrow.csv.ReadOptions(column_names=self.names, block_size=_BLOCK_BYTES, use_threads=False),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.separator, newlines_in_values=True, invalid_row_handler=skip_notes
                    ),
                    pyarrow.csv.ConvertOptions(
                        column_types=dict.fromkeys(self.names, pa.string()), null_values=[""], strings_can_be_null=True
                    ),
                ):
                    yield _without_empty_rows(pa.Table.from_batches([batch]))
            except (pa.ArrowInvalid, OSError) as error:
                raise ValueError(
                    f"{self.path} is damaged or is not one table of UTF-8 text (rows count from the header): {error}"
                ) from None

    def read(self) -> pa.Table:
        return pa.concat_tables(self.batches())


def find_table(
    path: Path, is_header: Callable[[list[str]], bool] | None = None, *, headless: bool = False
) -> TextTable:
    """Find the separator and the header: the first line that `is_header` accepts, else the first full line.

    With `headless`, a first full line that holds numbers is data, and the columns are numbered.
    """
    lines, ends = _head(path)
    separator, width = _separator(lines, path)
    rows = [_fields(line, separator) for line in lines]
    at = next((i for i, row in enumerate(rows) if is_header and is_header(row) and len(row) >= width - 1), None)
    if at is None:
        body = [(i, row) for i, row in enumerate(rows) if len(row) == width and any(row)]
        used = max((j + 1 for _, row in body for j, field in enumerate(row) if field), default=0)
        if headless and body and sum(map(is_number, body[0][1])) > 1:
            at, row = body[0]
            if not at or len(rows[at - 1]) != width - 1:
                return TextTable(path, separator, ends[at - 1] if at else 0, _unique([""] * width, path), row)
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
    return TextTable(path, separator, ends[at], _unique(names, path))


def _is_full(row: list[str]) -> bool:
    """Whether every field is filled, but for the one over the row names."""
    return all(row[1:]) or (all(row[:-1]) and len(row) > 3)


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) is not None


def to_numbers(column: pa.ChunkedArray, name: str, path: Path, first_row: int = 0) -> pa.ChunkedArray:
    """A column that must hold numbers, as floats. The usual spellings of a missing value become null."""
    if pa.types.is_floating(column.type):
        return column
    if pa.types.is_integer(column.type):
        return column.cast(pa.float64(), safe=False)
    if (numbers := _try_cast(column, pa.float64())) is not None:
        return numbers
    text = _without_missing(to_text(column))
    if (numbers := _try_cast(text, pa.float64())) is not None:
        return numbers
    row = pc.index(
        pc.match_substring_regex(text, r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)$", ignore_case=True), False
    )
    value = text[row.as_py()].as_py()
    remedy = "Correct or remove it."
    if re.fullmatch(r"[-+]?\d[\d.,\s']*", value, flags=re.UNICODE) and re.search(r"[,\s']", value):
        remedy = "Save the numbers with a decimal point and no thousands separator."
    raise ValueError(
        f"{path}: column {name!r} must hold numbers, but data row {first_row + row.as_py() + 1} has {value!r}. {remedy}"
    )


def to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Any column as text without the spaces, or the spaced-off quotes, around it."""
    text = pc.utf8_trim(column.cast(pa.string()), ' \t\r\n\0\N{NO-BREAK SPACE}"')
    return pc.if_else(pc.equal(text, ""), None, text)


def narrowest(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A text column as whole numbers, numbers or flags where that loses nothing; ids such as 007 stay text."""
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column))])
    if (numbers := _as_numbers(column)) is not None:
        return numbers
    text = to_text(column)
    present = _without_missing(text)
    if present.null_count == len(present):
        return text
    for converted in (_as_numbers(present), _try_cast(present, pa.bool_())):
        if converted is not None:
            return converted
    return text


def _as_numbers(text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    for whole in (pa.int64(), pa.uint64()):
        if (numbers := _try_cast(text, whole)) is not None:
            padded = pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 1))
            return None if pc.any(padded).as_py() else numbers
    numbers = _try_cast(text, pa.float64())
    if numbers is None:
        return None
    too_long = pc.and_(pc.is_finite(numbers), pc.greater_equal(pc.abs(numbers), 2.0**53))
    return None if pc.any(too_long).as_py() else numbers


def _try_cast(column: pa.ChunkedArray, to: pa.DataType) -> pa.ChunkedArray | None:
    try:
        column[:100].cast(to)  # Arrow is slow to fail on a long column.
        return column.cast(to)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _without_missing(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _NO_NUMBER), None, text)


def _without_empty_rows(table: pa.Table) -> pa.Table:
    if not all(column.null_count for column in table.columns):
        return table
    return table.filter(pc.is_valid(pc.coalesce(*table.columns)))


def _open(path: Path) -> pa.NativeFile:
    return pa.input_stream(path, compression=_COMPRESSIONS.get(path.suffix.lower()))


def _head(path: Path) -> tuple[list[str], list[int]]:
    """The first lines, and the byte at which each ends."""
    try:
        with _open(path) as stream:
            head = stream.read(_BLOCK_BYTES)
        raw = head.splitlines(keepends=True)
        raw = (raw[:-1] if len(head) == _BLOCK_BYTES else raw)[:_HEAD_LINES]
        lines = [line.removeprefix(codecs.BOM_UTF8).decode().rstrip("\r\n") for line in raw]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as parquet, or as CSV in UTF-8.") from None
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    if not any(line.strip() for line in lines):
        raise ValueError(f"{path} is empty.")
    return lines, list(accumulate(map(len, raw)))


def _fields(line: str, separator: str) -> list[str]:
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "), [])
    return [field.strip() for field in fields]


def _separator(lines: list[str], path: Path) -> tuple[str, int]:
    """The separator that splits most lines into one number of fields, and that number."""
    lines = [line for line in lines if line.strip() and not line.startswith("#")] or lines
    agreement: dict[tuple[str, int], int] = {}
    for separator in _SEPARATORS:
        widths = Counter(len(_fields(line, separator)) for line in reversed(lines))
        width, n_lines = widths.most_common(1)[0]
        # Spaces also occur inside names and after other separators, so they are the last resort.
        if width > 1 and not (separator == " " and agreement):
            agreement[separator, width] = n_lines
    if not agreement:
        raise ValueError(f"{path} is not a table: its lines are not split by commas, tabs, semicolons or spaces.")
    return max(agreement, key=agreement.__getitem__)


def _unique(names: list[str], path: Path) -> tuple[str, ...]:
    if twice := [name for name, n in Counter(names).items() if name and n > 1]:
        raise ValueError(f"{path} has more than one column named {twice[0]!r} in its header. Rename or remove one.")
    return tuple(name or f"Unnamed: {i}" for i, name in enumerate(names))
