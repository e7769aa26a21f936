"""Columns of text as numbers, flags or clean text."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from spotfield._core.molecules.vendors import PRINTED_BYTES

#: What spreadsheets call a row or column of sums.
TOTALS = ("total", "totals", "grand total", "sum")
_IDS = re.compile(r"(?i)id$|^cell$|label")
_NO_NUMBER = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"])
#: By decimal mark, what may stand between thousands.
_GROUP_MARKS = {".": "[,' \u00a0\u202f\u2019]", ",": "[.' \u00a0\u202f\u2019]"}
_NUMBERS = {
    mark: rf"^[-+]?(\d+|[1-9]\d?\d?({between}\d\d\d)+)([{mark}]\d*)?([eE][-+]?\d+)?$"
    for mark, between in _GROUP_MARKS.items()
}


def is_number(text: str) -> bool:
    """With either decimal mark."""
    return any(re.match(pattern, text) for pattern in _NUMBERS.values())


def to_numbers(column: pa.ChunkedArray, name: str, path: Path, first_row: int = 0) -> pa.ChunkedArray:
    """A column that must hold numbers, as floats. The usual spellings of a missing value become null."""
    if pa.types.is_floating(column.type):
        return column
    if pa.types.is_integer(column.type):
        return column.cast(pa.float64(), safe=False)
    if (numbers := _try_cast(column, pa.float64())) is not None:
        return numbers
    if (text := _try_cast(column, pa.string())) is None:
        raise ValueError(f"{path}: column {name!r} must hold numbers, but holds {column.type}.")
    text = _without_missing(to_text(text))
    if (numbers := _try_cast(text, pa.float64())) is not None:
        return numbers
    # Only a column that is not plain numbers is read in another way, and only if there is just one.
    fits = {mark: pc.match_substring_regex(text, pattern) for mark, pattern in _NUMBERS.items()}
    marks = [mark for mark in fits if pc.all(fits[mark]).as_py()]
    if len(marks) == 1:
        plain = pc.replace_substring_regex(text, _GROUP_MARKS[marks[0]], "")
        return pc.replace_substring(plain, marks[0], ".").cast(pa.float64())
    row, remedy = pc.index(pc.or_(*fits.values()), False).as_py(), "Correct or remove it."
    if row < 0:
        row = pc.index(pc.match_substring_regex(text, r"[^-+.\deE]"), True).as_py()
        remedy = "That can be read in two ways. Save the numbers with a decimal point and no thousands separator."
    value = text[row].as_py()
    raise ValueError(
        f"{path}: column {name!r} must hold numbers, but data row {first_row + row + 1} has {value!r}. {remedy}"
    )


def to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Any column as text without the spaces, or the spaced-off quotes, around it."""
    text = pc.utf8_trim(column.cast(pa.string()), ' \t\r\n\0\N{NO-BREAK SPACE}"')
    if pc.any(pc.starts_with(text, "b'")).as_py():
        text = pc.replace_substring_regex(text, PRINTED_BYTES, r"\1")
    return pc.if_else(pc.equal(text, ""), None, text)


def narrowest(column: pa.ChunkedArray, name: str = "") -> pa.ChunkedArray:
    """A text column as whole numbers, numbers or flags where that loses nothing; ids such as 007 and 1.10 stay text."""
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column))])
    text = to_text(column)
    if _IDS.search(name) and pc.any(pc.match_substring_regex(text, r"\.\d*[1-9]")).as_py():
        return text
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
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


def _without_missing(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _NO_NUMBER), None, text)
