"""A reference that is a table, in any layout, as rows of types by columns of genes."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from spotfield._core.molecules.vendors import find_column
from spotfield._core.runtime.checks import listed
from spotfield._elements.references.gene_names import n_shared, no_shared_genes
from spotfield._settings import logger

_TYPE_COLUMNS = ("cell_type", "type", "cluster", "class", "subclass", "label", "group", "annotation")
_GENE_NUMBERS = re.compile(r"(?i)entrez|ncbi|hgnc|^(gene[\W_]?)?id$")  # columns beside the symbols that are no types
_VALUE_COLUMNS = ("mean", "mean_expression", "avg_exp", "average", "expression", "expr", "value", "count", "counts")


def from_table(frame: pd.DataFrame, groupby: str | None, genes: Sequence[str]) -> tuple[np.ndarray, pd.Index, pd.Index]:
    """The values, the type of each row and the gene of each column."""
    if groupby is not None and groupby not in [*frame.columns, *frame.index.names]:
        if groupby not in [*frame.index, *frame.columns.names]:
            raise ValueError(f"The signatures have no column {groupby!r}. A table of mean profiles needs no groupby.")
        frame = frame.T  # Genes by cells, with a row of types.
    frame = frame.dropna(how="all").dropna(how="all", axis=1)
    if frame.empty:
        raise ValueError("The table of signatures is empty.")
    frame = _with_labels_as_index(frame, groupby, genes)
    (n_rows, row_genes), (n_columns, column_genes) = (_best_level(axis, genes) for axis in frame.axes)
    if not n_rows and not n_columns:
        raise no_shared_genes(f"columns {listed(column_genes, 4)} and rows {listed(row_genes, 4)}", genes)
    # If as many names match on both sides, the longer side is the genes.
    if n_rows + (groupby is None and len(frame.index) > len(frame.columns)) <= n_columns:
        return _numbers(frame), _type_level(frame.index, groupby), column_genes
    if groupby is not None or _is_long(frame, row_genes):
        frame = _widened(frame, row_genes, groupby)
        return _numbers(frame), frame.index, frame.columns
    frame = frame.loc[:, [not _GENE_NUMBERS.search(str(name)) for name in frame.columns]]
    return _numbers(frame).T, _type_level(frame.columns, None), row_genes


def _with_labels_as_index(frame: pd.DataFrame, groupby: str | None, genes: Sequence[str]) -> pd.DataFrame:
    """Columns of words name the rows, as when a file was read without `index_col`. A gene's column never does."""
    words = [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biuf"]
    labels = [name for name in words if name == groupby or (_holds_words(frame[name]) and not n_shared([name], genes))]
    if groupby is not None and groupby not in labels and groupby in list(frame.columns):
        labels.append(groupby)
    if not labels:
        return frame
    has_names = frame.index.names != [None] or not pd.api.types.is_integer_dtype(frame.index)
    return frame.set_index(labels, append=has_names).dropna(how="all")


def _holds_words(column: pd.Series) -> bool:
    values = np.ravel(column.dropna().iloc[:1000])
    return np.mean(pd.isna(pd.to_numeric(values.astype(object), errors="coerce"))) > 0.5


def _levels(labels: pd.Index) -> list[pd.Index]:
    return [labels.get_level_values(level) for level in range(labels.nlevels)]


def _best_level(labels: pd.Index, genes: Sequence[str]) -> tuple[int, pd.Index]:
    """Of ids, symbols and other labels, those that name the most genes of the slide."""
    return max(((n_shared(level.unique(), genes), level) for level in _levels(labels)), key=lambda one: one[0])


def _type_level(labels: pd.Index, groupby: str | None) -> pd.Index:
    if groupby is not None:
        return labels.get_level_values(groupby)
    types = (
        _without_numbering(labels)
        if labels.nlevels == 1
        else next((one for one in _levels(labels) if one.is_unique), None)
    )
    if types is None:
        raise ValueError(f"The signatures have the labels {listed(labels.names)}. Name that of the types in `groupby`.")
    if types.has_duplicates:
        logger.info(f"Averaging repeated types: {listed(types[types.duplicated()].unique())}.")
    return types


def _without_numbering(names: pd.Index) -> pd.Index:
    """Of single cells under their types' names, pandas and R make T, T.1, T.2 and so on."""
    seen: Counter = Counter()
    stems = []
    for name in map(str, names):
        stem = re.sub(r"\.\d+$", "", name)
        stems.append(stem if seen[stem] and name == f"{stem}.{seen[stem]}" else name)
        seen[stems[-1]] += 1
    return pd.Index(stems) if 4 * len(seen) <= len(names) and names.is_unique else names


def _is_long(frame: pd.DataFrame, row_genes: pd.Index) -> bool:
    """Whether a row is one gene in one type."""
    beside = [level for level in _levels(frame.index) if not level.equals(row_genes)]
    has_types = bool(beside) or find_column(map(str, frame.columns), _TYPE_COLUMNS) is not None
    return has_types and row_genes.dropna().duplicated(keep=False).sum() > len(frame) / 2


def _widened(frame: pd.DataFrame, row_genes: pd.Index, groupby: str | None) -> pd.DataFrame:
    """From long form. A pair of a type and a gene that has no row is 0."""
    # Ids beside the symbols are no types.
    beside = {
        str(one.name): one
        for one in _levels(frame.index)
        if row_genes.nunique() < len(set(zip(one, row_genes, strict=True)))
    }
    numbers = {str(name): pd.Index(column) for name, column in frame.items()}
    types = groupby or find_column([*beside, *numbers], _TYPE_COLUMNS) or _only(list(beside))
    if types is None or types not in beside | numbers:
        raise ValueError("The signatures have a row for each type and gene. Name the column of types in `groupby`.")
    others = [name for name in numbers if name != types and not name.startswith("Unnamed: ")]
    if (value := _only(others) or find_column(others, _VALUE_COLUMNS)) is None:
        raise ValueError(
            f"The signatures have a row for each type and gene, and the values {listed(others)}. Keep only the "
            "column of mean expression."
        )
    pairs = pd.Series(_numbers(numbers[value]), [(beside | numbers)[types].astype(object), row_genes.astype(object)])
    if pairs.index.has_duplicates:
        raise ValueError(
            f"The signatures have several rows for {pairs.index[pairs.index.duplicated()][0]}. Average them, so that "
            "each type and gene has one."
        )
    wide = pairs.unstack(fill_value=0).loc[pairs.index.unique(0)]
    if n_absent := wide.size - len(pairs):
        logger.warning(f"{n_absent:,} of {wide.size:,} pairs of a type and a gene have no row, and are taken as 0.")
    return wide


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _numbers(values: pd.DataFrame | pd.Index) -> np.ndarray:
    try:
        return values.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The signatures must hold only numbers ({error}). Remove rows and columns of text, "
            "and check the file's decimal mark."
        ) from error
