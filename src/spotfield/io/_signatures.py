"""Reference files for the guided mode."""

import os
import unicodedata
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa

from spotfield._core.runtime.checks import listed
from spotfield._settings import logger
from spotfield.io._text import find_table, is_number, narrowest, to_numbers, to_text

_TOTALS = ("total", "totals", "grand total", "sum")


def read_signatures(path: str | os.PathLike[str]) -> pd.DataFrame | anndata.AnnData:
    """Read a reference for ``signatures=``.

    Unlike with :func:`pandas.read_csv`, names such as ``NA`` or ``1`` stay text, and a value that is no number is an
    error.

    Parameters
    ----------
    path
        An ``.h5ad`` file, or a delimited text table of types by genes, or genes by types, with names in its first
        column.

    Returns
    -------
    The AnnData object, or the table as it is laid out in the file.

    Examples
    --------
    >>> sf.tl.ssam(sdata, signatures=sf.io.read_signatures("means.csv"))
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file.")
    if path.suffix.lower() == ".h5ad":
        try:
            return anndata.read_h5ad(path)
        except OSError as error:
            raise ValueError(f"{path} is cut short or is not an h5ad file: {error}") from None
    table = find_table(path).read()
    table = table.select(
        [name for name in table.column_names if table[name].null_count < len(table) or _is_named(name)]
    )
    first, notes = _text_columns(table, path)
    labels = to_text(table[first]).to_pylist()
    if None in labels:
        raise ValueError(f"{path}: data row {labels.index(None) + 1} has no name. Name or remove that row.")
    names = [name for name in table.column_names if name != first and name not in notes and _is_named(name)]
    if not names:
        raise ValueError(f"{path} has no named column of numbers.")
    values = np.column_stack([to_numbers(table[name], name, path).to_numpy() for name in names])
    frame = pd.DataFrame(values, index=list(map(_clean, labels)), columns=list(map(_clean, names)))
    totals = [name for name in (*frame.index, *frame.columns) if name.casefold() in _TOTALS]
    frame = frame.drop(index=totals, columns=totals, errors="ignore")
    if notes or totals:
        logger.warning(f"Left out {listed([*notes, *totals])} of {path.name}: text or totals, not signatures.")
    if len(gaps := np.argwhere(~np.isfinite(frame.to_numpy()))):
        row, column = gaps[0]
        raise ValueError(f"{path}: row {frame.index[row]!r} has no finite number in column {frame.columns[column]!r}.")
    return frame


def _text_columns(table: pa.Table, path: Path) -> tuple[str, list[str]]:
    """The column that names the rows, and any others that hold words."""
    words = [name for name in table.column_names if _holds_words(table[name])]
    distinct = [name for name in words if len(table[name].unique()) == len(table)]
    first = (distinct or table.column_names)[0]
    if pa.types.is_floating(narrowest(table[first]).type):
        raise ValueError(f"{path} has no column with the names of the types or genes. Put them in the first.")
    return first, [name for name in words if name != first]


def _holds_words(column: pa.ChunkedArray) -> bool:
    """Whether the first values are words, as opposed to numbers, however badly written."""
    values = [value.strip() for value in column.drop_null()[:50].to_pylist()]
    if not values or any(map(is_number, values)):
        return False
    return any(value[:1].isalpha() and value.casefold() not in ("na", "nan", "n/a", "inf") for value in values)


def _is_named(column: str) -> bool:
    return not column.startswith("Unnamed: ")


def _clean(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")
