"""Reference files for the guided mode."""

import os
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import zarr

from spotfield._core.molecules.vendors import clean_name
from spotfield._core.runtime.checks import listed
from spotfield._settings import logger
from spotfield.io._files import existing, read_as
from spotfield.io._pieces import parquet_files
from spotfield.io._tables import read_parquet
from spotfield.io._text import find_table
from spotfield.io._values import TOTALS, is_number, narrowest, to_numbers, to_text

_REMARKS = r"(?i)remark|note|comment|description"


def read_signatures(path: str | os.PathLike[str]) -> pd.DataFrame | anndata.AnnData:
    """Read a reference for ``signatures=``.

    Unlike with :func:`pandas.read_csv`, names such as ``NA`` or ``1`` stay text, and a value that is no number is an
    error.

    Parameters
    ----------
    path
        AnnData as ``.h5ad`` or zarr, or a table as text or parquet: types or cells by genes, genes by types or cells,
        or a row for each type and gene.

    Returns
    -------
    The AnnData object, whose counts stay in the file until a step reads the genes that it needs. Or the table as it is
    laid out in the file: its columns of words are the index, and a first row of words is a second level of the columns.

    Examples
    --------
    >>> sf.tl.ssam(sdata, signatures=sf.io.read_signatures("means.csv"))
    """
    path = existing(path)
    if path.suffix.lower() == ".h5ad" or any((path / name).exists() for name in ("zarr.json", ".zgroup")):
        with read_as(path, "an AnnData store" if path.is_dir() else "an h5ad file"), ExitStack() as stack:
            return _unread_cells(
                zarr.open_group(path, mode="r") if path.is_dir() else stack.enter_context(h5py.File(path))
            )
    if parquet_files(path):
        return read_parquet(path)
    layout = find_table(path)
    # Single cells may each stand under their type's name.
    table = replace(layout, names=tuple(map(str, range(len(layout.names))))).read()
    columns = list(zip(map(clean_name, layout.names), table.columns, strict=True))
    words = [i for i, (_, column) in enumerate(columns) if _holds_words(column)]
    numbers = [i for i, (name, _) in enumerate(columns) if i not in words and _is_named(name)]
    labels, remarks = _label_columns(columns, words, path)
    if not (numbers := [i for i in numbers if i not in labels]):
        raise ValueError(f"{path} has no named column of numbers.")

    header = pd.Index([columns[i][0] for i in numbers])
    second = pa.chunked_array([chunk for i in numbers[:50] for chunk in columns[i][1][:1].chunks])
    if n_skipped := int(len(numbers) > 1 and _holds_words(second)):
        name = _names(columns[labels[0]][1][:1])[0]
        types = [_names(columns[i][1][:1])[0] for i in numbers]
        header = pd.MultiIndex.from_arrays([header, types], names=[None, name])
    levels = [_names(columns[i][1][n_skipped:]) for i in labels]
    if unnamed := [row for row, names in enumerate(zip(*levels, strict=True)) if not any(names)]:
        raise ValueError(f"{path}: data row {unnamed[0] + n_skipped + 1} has no name. Name or remove that row.")
    index = pd.MultiIndex.from_arrays(levels, names=[columns[i][0] for i in labels])
    values = [to_numbers(columns[i][1][n_skipped:], columns[i][0], path, n_skipped).to_numpy() for i in numbers]
    frame = pd.DataFrame(np.column_stack(values), index if len(labels) > 1 else _plain(index), header)

    is_total = [axis.get_level_values(0).str.casefold().isin(TOTALS) for axis in frame.axes]
    if left_out := [*remarks, *frame.index[is_total[0]], *frame.columns[is_total[1]]]:
        logger.warning(f"Left out {listed(left_out)} of {path.name}: text or totals, not signatures.")
    frame = frame.loc[~is_total[0], ~is_total[1]]
    if len(gaps := np.argwhere(~np.isfinite(frame.to_numpy()))):
        row, column = gaps[0]
        raise ValueError(f"{path}: row {frame.index[row]!r} has no finite number in column {frame.columns[column]!r}.")
    return frame


def _unread_cells(root: h5py.Group | zarr.Group) -> anndata.AnnData:
    """With dask arrays for all that may hold expression, which in an atlas would not fit in memory."""
    read, lazy = anndata.io.read_elem, anndata.experimental.read_elem_lazy
    cells = anndata.AnnData(lazy(root["X"]) if "X" in root else None, read(root["obs"]), read(root["var"]))
    cells.layers.update({name: lazy(root["layers"][name]) for name in root.get("layers", ())})
    if "raw/X" in root:
        cells.raw = anndata.AnnData(lazy(root["raw/X"]), var=read(root["raw/var"]))
    if "uns/log1p" in root:
        cells.uns["log1p"] = read(root["uns/log1p"])
    return cells


def _label_columns(
    columns: list[tuple[str, pa.ChunkedArray]], words: list[int], path: Path
) -> tuple[list[int], list[str]]:
    """Of the columns that hold `words`, those that name the rows, and the names of the rest."""
    filled = [i for i in words if 2 * columns[i][1].null_count < len(columns[i][1])]
    labels = [i for i in filled if not re.match(_REMARKS, columns[i][0])]
    if not labels:
        labels = [next((i for i, (_, column) in enumerate(columns) if column.null_count < len(column)), 0)]
        if pa.types.is_floating(narrowest(columns[labels[0]][1]).type):
            raise ValueError(f"{path} has no column with the names of the types or genes. Put them in the first.")
    return labels, [columns[i][0] for i in words if i not in labels]


def _plain(index: pd.MultiIndex) -> pd.Index:
    """The one level, with its name only if names repeat, when `groupby` may ask for it."""
    names = index.get_level_values(0)
    return names if names.has_duplicates else names.rename(None)


def _holds_words(column: pa.ChunkedArray) -> bool:
    """Whether the first values are mostly words, as opposed to numbers, however badly written."""
    values = [value.strip() for value in column.drop_null()[:50].to_pylist()]
    words = [one for one in values if re.search(r"[^\W\d]", one) and not is_number(one) and one[0] != "#"]
    return any(one.casefold() not in ("na", "nan", "n/a", "inf") for one in words) and 2 * len(words) > len(values)


def _is_named(column: str) -> bool:
    return not column.startswith("Unnamed: ")


def _names(column: pa.ChunkedArray) -> list[str | None]:
    return [name and clean_name(name) for name in to_text(column).to_pylist()]
