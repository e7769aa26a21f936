"""The Sparcle paper's comparisons with matched scRNA-seq, before and after reassignment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, stats
from spatialdata import SpatialData

from spotfield._core.model.reference import likeliest_reference_types
from spotfield._core.runtime.checks import check_positive, listed
from spotfield._core.vectors.groups import centroids, correlations
from spotfield._elements.maps.edits import as_names
from spotfield._elements.references.matching import Reference, match_reference
from spotfield._elements.store.freshness import check_fresh
from spotfield._elements.store.lookup import lookup

_STAGES = ("before", "after")


@dataclass(frozen=True)
class _Matched:
    """The slide's cells at each stage, over the genes that they share with the reference."""

    reference: Reference
    counts: dict[str, sparse.csr_array]
    #: Each cell's position in `reference.names`; -1 if it has none.
    types: dict[str, np.ndarray]


def compare_proportions(
    sdata: SpatialData,
    *,
    reference: AnnData,
    groupby: str,
    table_key: str = "sparcle_table",
    type_column: str | None = None,
) -> pd.DataFrame:
    """The share of each cell type in scRNA-seq, and on the slide before and after reassignment.

    Parameters
    ----------
    sdata
        An object with a result of :func:`~spotfield.tl.sparcle`.
    reference
        Single cells from the same tissue.
    groupby
        The reference's column of cell types.
    table_key
        A table with the counts after reassignment in ``X`` and those before in ``layers["segmented"]``.
    type_column
        A column of that table with the reference's type names. By default each cell takes, at each stage, the
        reference type under which its counts are likeliest.

    Returns
    -------
    A DataFrame with a row for each type and the columns ``reference``, ``before`` and ``after``, which sum to 1.

    Examples
    --------
    >>> sf.metrics.compare_proportions(sdata, reference=adata, groupby="cell_type").plot.bar()
    """
    matched = _match(sdata, reference, groupby, table_key, type_column)
    names = matched.reference.names
    own = reference.obs[groupby].dropna().map(lambda name: str(name).strip()).value_counts()
    sizes = {stage: np.bincount(types[types >= 0], minlength=len(names)) for stage, types in matched.types.items()}
    frame = pd.DataFrame({"reference": own[names].to_numpy(), **sizes}, pd.Index(names, name="cell_type"))
    return frame / frame.sum()


def compare_covariances(
    sdata: SpatialData,
    *,
    reference: AnnData,
    groupby: str,
    table_key: str = "sparcle_table",
    type_column: str | None = None,
) -> dict[str, pd.DataFrame]:
    """How the covariances between the types' profiles on the slide resemble those in scRNA-seq.

    Parameters
    ----------
    sdata, reference, groupby, table_key, type_column
        As in :func:`~spotfield.metrics.compare_proportions`.

    Returns
    -------
    DataFrames by name. ``gramian_reference``, ``gramian_before`` and ``gramian_after`` are covariances between types,
    over genes. ``cross_before`` and ``cross_after`` have the slide's types in rows and the reference's in columns.
    ``summary`` has a row for each stage: the ``frobenius`` norm of its Gramian less the reference's, Box's test that
    the two are equal (``box_m``, ``p_value``; missing unless there are more genes than types), and the
    ``diagonal_excess`` of the cross-covariance. Types that have no cell at either stage are left out.

    Examples
    --------
    >>> sf.metrics.compare_covariances(sdata, reference=adata, groupby="cell_type")["summary"]
    """
    matched = _match(sdata, reference, groupby, table_key, type_column)
    n_types, n_genes = matched.reference.profiles.shape
    common = np.intersect1d(*(types[types >= 0] for types in matched.types.values()))
    if len(common) < 2:
        raise ValueError("Covariances need at least two types on the slide. Check `reference` and `groupby`.")
    names = pd.Index(matched.reference.names, name="cell_type")[common]
    theirs = _log_shares(matched.reference.profiles[common]).toarray()
    expected = np.cov(theirs)
    matrices, summary = {"gramian_reference": expected}, {}
    for stage in _STAGES:
        ours = _log_shares(centroids(matched.counts[stage], matched.types[stage], n_types)[common]).toarray()
        gramian, cross = np.hsplit(np.cov(ours, theirs)[: len(common)], 2)
        matrices |= {f"gramian_{stage}": gramian, f"cross_{stage}": cross}
        excess = np.diag(cross).mean() - cross[~np.eye(len(common), dtype=bool)].mean()
        summary[stage] = (np.linalg.norm(gramian - expected), *box_m(gramian, expected, n_genes), excess)
    columns = ["frobenius", "box_m", "p_value", "diagonal_excess"]
    frames = {name: pd.DataFrame(matrix, names, names) for name, matrix in matrices.items()}
    return {"summary": pd.DataFrame.from_dict(summary, orient="index", columns=columns), **frames}


def compare_correlation_blocks(
    sdata: SpatialData,
    *,
    reference: AnnData,
    groupby: str,
    table_key: str = "sparcle_table",
    type_column: str | None = None,
    groups: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    n_cells: int = 100,
    rng: int | np.random.Generator = 0,
) -> dict[str, pd.DataFrame]:
    """Correlate single cells of the slide with single cells of scRNA-seq, type by type.

    Parameters
    ----------
    sdata, reference, groupby, table_key, type_column
        As in :func:`~spotfield.metrics.compare_proportions`. The reference must have raw counts.
    groups
        The types that form a block each, or lists of types by the name of their block. By default, every type.
    n_cells
        The most cells to draw for a block from each side. The slide's are the same cells at both stages.
    rng
        Seed or generator.

    Returns
    -------
    DataFrames by name. ``before`` and ``after`` hold Pearson correlations, with the slide's cells in rows and the
    reference's in columns, each labelled by its block. ``summary`` has a row for each diagonal block: its ``n_cells``,
    its mean correlation ``before`` and ``after``, the ``loewner`` order of the two (``"after"`` or ``"before"`` for
    the greater, ``"equal"`` or ``"neither"``) and the ``positive_share`` of their difference's eigenvalues.

    Examples
    --------
    >>> sf.metrics.compare_correlation_blocks(sdata, reference=adata, groupby="cell_type")["summary"]
    """
    check_positive(n_cells=n_cells)
    matched, rng = _match(sdata, reference, groupby, table_key, type_column), np.random.default_rng(rng)
    if matched.reference.cells is None:
        raise ValueError("`reference` must hold raw counts of several cells a type, in X, layers['counts'] or raw.")
    names, (their_counts, their_types) = pd.Index(matched.reference.names), matched.reference.cells
    if not isinstance(groups, Mapping):
        groups = {name: [name] for name in as_names(names if groups is None else groups)}
    our_types = np.where(matched.counts["before"].sum(axis=1) > 0, matched.types["after"], -1)
    ours, theirs, blocks = [], [], []
    for block, members in groups.items():
        if unknown := [name for name in as_names(members) if name not in names]:
            raise ValueError(f"The reference has no type {listed(unknown)}. It has: {listed(names, 100)}.")
        pools = [
            np.flatnonzero(np.isin(types, names.get_indexer(as_names(members)))) for types in (our_types, their_types)
        ]
        size = min(int(n_cells), *map(len, pools))
        ours.append(rng.choice(pools[0], size, replace=False))
        theirs.append(rng.choice(pools[1], size, replace=False))
        blocks += [block] * size
    if not blocks:
        raise ValueError("The slide has no cell of those types. Choose other `groups`.")

    index, targets = pd.Index(blocks, name="block"), _log_shares(their_counts[np.concatenate(theirs)]).toarray()
    matrices = {
        stage: correlations(_log_shares(counts[np.concatenate(ours)]).toarray(), targets)
        for stage, counts in matched.counts.items()
    }
    summary = {}
    for block in index.unique():
        before, after = (matrices[stage][np.ix_(index == block, index == block)] for stage in _STAGES)
        summary[block] = (len(before), before.mean(), after.mean(), *loewner(before @ before.T, after @ after.T))
    columns = ["n_cells", "before", "after", "loewner", "positive_share"]
    frames = {stage: pd.DataFrame(matrix, index, index) for stage, matrix in matrices.items()}
    return {"summary": pd.DataFrame.from_dict(summary, orient="index", columns=columns), **frames}


def box_m(first: np.ndarray, second: np.ndarray, n: int) -> tuple[float, float]:
    """Box's M for two covariance matrices of `n` observations each, and its chi-squared p-value."""
    size = len(first)
    if min(np.linalg.matrix_rank(first), np.linalg.matrix_rank(second)) < size:
        return np.nan, np.nan
    pooled, one, other = (np.linalg.slogdet(matrix)[1] for matrix in ((first + second) / 2, first, second))
    statistic = (n - 1) * (2 * pooled - one - other)
    correction = (2 * size**2 + 3 * size - 1) / (4 * (size + 1) * (n - 1))
    return statistic, stats.chi2.sf(statistic * (1 - correction), size * (size + 1) / 2)


def loewner(before: np.ndarray, after: np.ndarray) -> tuple[str, float]:
    """Which symmetric matrix is greater in the Loewner order, and the positive share of ``after - before``."""
    values = np.linalg.eigvalsh(after - before)
    values = values[np.abs(values) > 1e-9 * np.abs(after).max()]
    if not len(values):
        return "equal", np.nan
    order = "after" if (values > 0).all() else "before" if (values < 0).all() else "neither"
    return order, values[values > 0].sum() / np.abs(values).sum()


def _log_shares(counts: np.ndarray | sparse.csr_array) -> sparse.csr_array:
    """``log(1 + x)`` of rows scaled to a mean of 1."""
    rows = sparse.csr_array(counts, dtype=float)
    return (sparse.diags_array(rows.shape[1] / np.maximum(rows.sum(axis=1), 1e-12)) @ rows).log1p()


def _match(sdata: SpatialData, reference: AnnData, groupby: str, table_key: str, type_column: str | None) -> _Matched:
    table = sdata.tables.get(table_key)
    if table is None or "segmented" not in table.layers:
        raise ValueError(f"The object has no table {table_key!r} with a layer 'segmented'. Run `tl.sparcle` first.")
    if (result := lookup(sdata, table_key)) is not None:
        check_fresh(sdata, result)
    if not isinstance(reference, AnnData):
        raise ValueError(f"`reference` must be an AnnData of single cells, not {type(reference).__name__}.")
    shared = match_reference(reference, groupby, list(table.var_names))
    if shared.scaled:
        raise ValueError("`reference` has negative values. Put its counts in X, layers['counts'] or raw.")
    layers = zip(_STAGES, (table.layers["segmented"], table.X), strict=True)
    counts = {stage: sparse.csr_array(values)[:, shared.positions] for stage, values in layers}
    if type_column is None:
        types = {stage: likeliest_reference_types(values, shared.profiles) for stage, values in counts.items()}
    elif type_column in table.obs:
        given = pd.Index(shared.names).get_indexer([str(name).strip() for name in table.obs[type_column]])
        if (given < 0).all():
            raise ValueError(f"No name in {type_column!r} is a type of the reference: {listed(shared.names)}.")
        types = dict.fromkeys(_STAGES, given)
    else:
        raise ValueError(f"{table_key!r} has no column {type_column!r}. Its columns are: {listed(table.obs.columns)}.")
    return _Matched(shared, counts, {s: np.where(counts[s].sum(axis=1) > 0, types[s], -1) for s in _STAGES})
