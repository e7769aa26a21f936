"""Reference signatures, from the forms in which users hold them, matched to a slide's genes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from spotfield._core.model.reference import corrected_for
from spotfield._core.molecules.vendors import clean_name
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.checks import listed
from spotfield._core.vectors.clustering import balanced_sample
from spotfield._core.vectors.groups import centroids, label_sums
from spotfield._core.vectors.normalization import Normalization, fit_normalization
from spotfield._elements.references.gene_names import match_genes as match_genes
from spotfield._elements.references.gene_names import n_shared, no_shared_genes
from spotfield._elements.references.tables import from_table
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._settings import logger

# Cells kept for normalising, as a number of dense values; the means use every cell.
_MAX_CELL_VALUES = 50_000_000
_MAX_LOG_VALUE = 25
_PROBE_ROWS, _PIECE_ROWS = 50, 1000

#: One reference, or several.
type References = pd.DataFrame | AnnData | Sequence[pd.DataFrame | AnnData]


@dataclass(frozen=True, eq=False)
class Reference:
    """Expression of named cell types over the genes that they share with a slide."""

    names: list[str]
    #: The shared genes, in the slide's order and spelling.
    genes: list[str]
    #: Where each of ``genes`` stands among the slide's.
    positions: np.ndarray
    #: Types by genes: means on a linear scale, or scaled values if any is negative.
    profiles: np.ndarray
    scaled: bool
    #: Raw counts of single cells and the type of each, if the reference has them.
    cells: tuple[sparse.csr_array, np.ndarray] | None = None

    @property
    def means(self) -> np.ndarray | None:
        """Non-negative mean expression, types by genes; None for scaled signatures."""
        return None if self.scaled else self.profiles

    @property
    def fingerprint(self) -> str:
        """A hash of the names, genes and values."""
        return fingerprint_of(self.names, self.genes, self.profiles.astype(np.float32))

    def normalized(self, model: Normalization, vectors: sparse.csr_array) -> np.ndarray:
        """Types by shared genes, comparable with ``vectors`` under ``model``. Those have all the slide's genes."""
        if self.scaled:
            return self.profiles.astype(np.float32)
        if self.cells is not None and model.method == "sctransform":
            counts, types = self.cells
            return centroids(fit_normalization(counts).apply(counts), types, len(self.names))
        profiles = corrected_for(self.profiles, sparse.csr_array(vectors)[:, self.positions])[0]
        return model.apply_to_profiles(profiles, self.positions)


def match_reference(signatures: References, groupby: str | None, genes: Sequence[str]) -> Reference:
    """Match a table of profiles, in any layout, or cells grouped by ``groupby``, to a slide's ``genes``."""
    genes = [str(gene) for gene in genes]
    if isinstance(signatures, list | tuple) and signatures:
        columns_used = [groupby if isinstance(one, AnnData) or groupby in one else None for one in signatures]
        return _joined([match_reference(*pair, genes) for pair in zip(signatures, columns_used, strict=True)], genes)
    if isinstance(signatures, AnnData):
        values, row_types, columns = _from_anndata(signatures, groupby, genes)
    elif isinstance(signatures, pd.DataFrame):
        values, labels, columns = from_table(signatures, groupby, genes)
        row_types = _types(labels)
    else:
        raise ValueError(
            f"signatures must be a DataFrame or an AnnData, not {type(signatures).__name__}. "
            "Read a file first, with `io.read_signatures` or pandas.read_csv(path, index_col=0)."
        )
    matches = match_genes(columns, genes)
    positions = np.flatnonzero(np.bincount(matches + 1)[1:])
    _report_overlap(columns, matches, genes, positions)

    base = _log_base(values, signatures.uns.get("log1p") if isinstance(signatures, AnnData) else None)
    if base:
        logger.info("The signatures are log-normalised; using them on the linear scale.")
    if n_repeated := np.count_nonzero(np.bincount(matches + 1)[1:] > 1):
        logger.info(f"Joining {n_repeated:,} genes that the signatures list more than once.")
    codes, n_types = row_types.codes, len(row_types.categories)
    typed, is_drawn = np.flatnonzero(codes >= 0), np.zeros(len(codes), bool)
    is_drawn[typed[balanced_sample(codes[typed], _MAX_CELL_VALUES // len(positions), np.random.default_rng(0))]] = True
    profiles, drawn, scaled = np.zeros((n_types, len(positions))), [], False
    used = np.flatnonzero(matches >= 0)
    used_genes, shared_numbers = [genes[at] for at in matches[used]], np.searchsorted(positions, matches[used])
    for rows, part in _in_pieces(values, used):
        _check_finite(part, used_genes)
        scaled |= bool(part.data.min(initial=0) < 0)
        part.data = np.expm1(part.data * np.log(base)) if base and not scaled else part.data
        part = _join_repeated_genes(part, shared_numbers, scaled)
        profiles += label_sums(part, codes[rows], n_types)
        drawn.append(part[is_drawn[rows]])
    profiles /= np.bincount(codes[typed], minlength=n_types).clip(1)[:, None]
    names = np.array(row_types.categories, object)
    expressed = profiles.any(axis=1)
    if not expressed.any():
        raise ValueError("The signatures are zero for every gene that they share with the slide.")
    if not expressed.all():
        logger.warning(f"Leaving out types that express none of the shared genes: {listed(names[~expressed])}.")
    types = row_types.set_categories(names[expressed]).codes
    cells = None if scaled else _single_cells(sparse.vstack(drawn, "csr"), types[is_drawn])
    shared = [genes[i] for i in positions.tolist()]
    return Reference(names[expressed].tolist(), shared, positions, profiles[expressed], scaled, cells)


def _in_pieces(values: Any, columns: np.ndarray) -> Iterator[tuple[slice, sparse.csr_array]]:
    """Some columns of a matrix that may lie in a file, a few rows at a time."""
    if isinstance(values, da.Array) and values.numblocks[0] == 1:  # stored by gene
        values, columns = values[:, columns].compute(), np.arange(len(columns))
    for rows in (np.s_[first : first + _PIECE_ROWS] for first in range(0, values.shape[0], _PIECE_ROWS)):
        yield rows, sparse.csr_array(_read(values[rows])[:, columns], dtype=float)


def _read(values: Any) -> Any:
    return values.compute(scheduler="synchronous") if isinstance(values, da.Array) else values


def _check_finite(values: sparse.csr_array, genes: list[str]) -> None:
    if len(broken := np.unique(values.indices[~np.isfinite(values.data)])):
        raise ValueError(
            f"The signatures have missing or infinite values for {listed([genes[i] for i in broken])}. "
            "Fill them in (with fillna(0) if they mean no expression) or remove those genes."
        )


def _joined(references: list[Reference], genes: list[str]) -> Reference:
    """The types of all, over the genes that all have. A type that several have gets their mean."""
    positions = reduce(np.intersect1d, [one.positions for one in references])
    if len(references) == 1:
        return references[0]
    if len(positions) < 2 or any(one.scaled for one in references):
        raise ValueError("Several references must share genes and hold counts or means, not scaled values. Give one.")
    types, names = pd.factorize(np.concatenate([one.names for one in references]))
    profiles = np.vstack([frequencies(one.profiles[:, np.isin(one.positions, positions)]) for one in references])
    shared = [genes[at] for at in positions]
    return Reference(names.tolist(), shared, positions, centroids(profiles, types, len(names)), scaled=False)


def gene_positions(names: Sequence[Any], genes: Sequence[str]) -> np.ndarray:
    """The positions of genes that a user named, all of which must exist."""
    positions = match_genes(names, genes)
    if unknown := [clean_name(name) for name, position in zip(names, positions, strict=True) if position < 0]:
        similar = get_close_matches(unknown[0], genes)
        hint = f"Did you mean {listed(similar)}?" if similar else f"Its genes are {listed(genes)}."
        raise ValueError(f"The slide has no gene {listed(unknown)}. {hint}")
    return positions


def _types(labels: pd.Series | pd.Index) -> pd.Categorical:
    """Type names as text, in the order of their categories or else of their first appearance."""
    named = pd.Categorical(labels) if labels.dtype == "category" else pd.Categorical(labels, labels.dropna().unique())
    named = named.remove_unused_categories()
    codes, names = pd.factorize(pd.Index([clean_name(name) or None for name in named.categories], dtype=object))
    if not len(names):
        raise ValueError("The signatures name no cell type: every label is missing.")
    if unnamed := int((np.append(codes, -1)[named.codes] < 0).sum()):
        logger.info(f"Leaving out {unnamed:,} rows of the signatures that have no type.")
    return pd.Categorical.from_codes(np.append(codes, -1)[named.codes], names)


def _from_anndata(adata: AnnData, groupby: str | None, genes: list[str]) -> tuple[Any, pd.Categorical, pd.Index]:
    if groupby not in adata.obs:
        raise ValueError(
            f"groupby must name the column of the signatures' obs that holds the cell types, not {groupby!r}. "
            f"Its columns are: {listed(adata.obs.columns, 30) or 'none'}."
        )
    symbols = _symbols(adata.var, genes)
    sources = [(adata.X, symbols), (adata.layers.get("counts"), symbols)]
    if adata.raw is not None:
        # `raw` may have only the ids, which `var` has beside the symbols.
        ids = _symbols(adata.var, list(adata.raw.var_names))
        known = dict(zip(ids, symbols, strict=True))
        by_id = [known.get(name, name) for name in adata.raw.var_names]
        sources.append((adata.raw.X, _symbols(adata.raw.var.assign(_symbol=by_id), genes)))
    sources = [(sparse.csr_array(x) if sparse.issparse(x) else x, names) for x, names in sources if x is not None]
    if not sources:
        raise ValueError("The signatures hold no expression: put counts in X or in layers['counts'].")
    # Counts serve every method, other non-negative values most, and scaled ones only the correlation.
    values, names = min(
        sources, key=lambda one: (_probe(one[0]).min(initial=0) < 0, not _is_counts(one[0]), -len(one[1]))
    )
    return values, _types(adata.obs[groupby]), names


def _symbols(var: pd.DataFrame, genes: list[str]) -> pd.Index:
    """Of the index and the columns, that which names most of these genes. Symbols often lie beside Ensembl ids."""
    columns = [var.index, *(pd.Index(var[column]) for column in var.select_dtypes(exclude=["number", "bool"]))]
    return max(columns, key=lambda names: n_shared(names, genes))


def _report_overlap(columns: pd.Index, matches: np.ndarray, genes: list[str], positions: np.ndarray) -> None:
    if not len(positions):
        raise no_shared_genes(listed(columns, 4), genes)
    if len(positions) == 1 < len(genes):
        raise ValueError(
            f"The signatures share only the gene {genes[positions[0]]!r} with the slide, and one gene cannot tell "
            "types apart. Use the same kind of gene name in both."
        )
    if missing := [genes[i] for i in np.delete(np.arange(len(genes)), positions)]:
        logger.warning(f"{len(missing):,} of {len(genes):,} genes are not in the signatures: {listed(missing)}.")
    if len(extra := columns[np.flatnonzero(matches < 0)]):
        logger.info(f"{len(extra):,} genes of the signatures are not on the slide: {listed(extra)}.")


def _probe(values: Any) -> np.ndarray:
    """Some rows, from which to tell what kind of values a matrix holds. Of a file, only the first are read."""
    in_memory = sparse.issparse(values) or isinstance(values, np.ndarray)
    rows = values[:: max(1, values.shape[0] // (4 * _PROBE_ROWS))] if in_memory else _read(values[:_PROBE_ROWS])
    return np.nan_to_num(np.asarray(rows.toarray() if sparse.issparse(rows) else rows, float), posinf=0, neginf=0)


def _is_counts(values: Any) -> bool:
    probe = _probe(values)
    return bool(np.all(probe == np.round(probe)))


def _log_base(values: Any, mark: Any) -> float | None:
    """The base of ``log(1 + x)`` if scanpy marked it, or if undoing it gives equal totals or multiples of a unit."""
    probe = _probe(values)
    probe = probe[probe.any(axis=1)]
    if _is_counts(probe) or probe.min() < 0 or probe.max() > _MAX_LOG_VALUE or _is_regular(probe):
        return None
    for base in (np.e, 2.0, 10.0):
        if _is_regular(np.expm1(probe * np.log(base))):
            return base
    return None if mark is None else float(dict(mark).get("base") or np.e)


def _is_regular(rows: np.ndarray) -> bool:
    """Whether rows look like counts after scaling: they have one total, or each is whole multiples of its least."""
    totals = rows.sum(axis=1)
    if len(rows) > 2 and np.ptp(totals) < 1e-3 * totals.mean() and np.ptp(np.sort(rows), axis=0).max() > 1e-3:
        return True
    multiples = rows / np.where(rows > 0, rows, np.inf).min(axis=1, keepdims=True)
    telling = multiples[(multiples > 1.01) & (multiples < 100)]
    return len(telling) >= 20 and bool(np.mean(np.abs(telling - np.round(telling)) < 0.01) > 0.7)


def _join_repeated_genes(values: sparse.csr_array, gene: np.ndarray, scaled: bool) -> sparse.csr_array:
    """One column a gene, in order: copies count once, and different ones add up (or average, if scaled)."""
    if np.array_equal(gene, np.arange(len(gene))):
        return values
    weights = np.ones(len(gene))
    repeated = np.flatnonzero(np.bincount(gene) > 1)
    for columns in (np.flatnonzero(gene == index) for index in repeated):
        copies = values[:, columns].toarray()
        if scaled or (copies == copies[:, :1]).all():
            weights[columns] = 1 / len(columns)
    return values @ sparse.csr_array((weights, (np.arange(len(gene)), gene)))


def _single_cells(values: sparse.csr_array, types: np.ndarray) -> tuple[sparse.csr_array, np.ndarray] | None:
    """The typed rows, if they are raw counts of several cells a type."""
    rows = np.flatnonzero((types >= 0) & (values.sum(axis=1) > 0))
    if len(rows) < 5 * (int(types.max()) + 1) or not _is_counts(values):
        return None
    return values[rows], types[rows]
