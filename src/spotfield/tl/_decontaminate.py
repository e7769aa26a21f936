"""Taking the neighbours' molecules out of segmented cells."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.cells.blocks import SEGMENTED, Ledger, Totals
from spotfield._core.cells.cleaning.audit import audit
from spotfield._core.cells.cleaning.census import take_census
from spotfield._core.cells.cleaning.exposure import HALO
from spotfield._core.cells.cleaning.lineages import CellSample
from spotfield._core.cells.cleaning.slide import Model, clean, enter_own_chances, fit_model
from spotfield._core.runtime.checks import as_seed, listed
from spotfield._core.runtime.memory import release_freed
from spotfield._core.runtime.spool import unspool
from spotfield._core.runtime.tasks import share, task
from spotfield._core.signatures.counting import depths
from spotfield._core.vectors.markers import marker_texts
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.extended import extended, with_columns
from spotfield._elements.segmentation.counted import Counted, counts_record, read_counted
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._elements.store.keys import claim
from spotfield._elements.store.lookup import OUR_COLUMNS
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import store
from spotfield._settings import logger

_STEP = "tl.decontaminate"
_MOST_GROUPS = 1000
_NAMES_SHOWN = 3


def decontaminate(
    sdata: SpatialData,
    *,
    table_key: str | None = None,
    groupby: str | None = None,
    transcripts: bool = False,
    key_added: str = "decontaminated",
    rng: int | np.random.Generator | None = 0,
) -> None:
    """Remove from each cell the molecules that leaked in from neighbours of other lineages.

    Each molecule is weighed by its gene and its place in the cell, with z if the points have one. Near relatives are
    one lineage, and nothing is removed between them. It needs no reference and no map.

    Parameters
    ----------
    sdata
        The object, which is changed in place.
    table_key
        A table from :func:`sparcle` or :func:`~spotfield.pp.count_transcripts`; by default the former, if there is
        one. Its molecules are counted again, so it may have been normalised or filtered.
    groupby
        An ``obs`` column of that table with cell types, such as ``"cell_type"`` from :func:`label_cells`. They are
        trusted: a cell with the wrong type loses its own markers. By default the cells are clustered.
    transcripts
        Also add a copy of the points with each transcript's probability of being its cell's own.
    key_added
        Stem of the names of the outputs.
    rng
        Seed or generator.

    Returns
    -------
    Nothing. It adds

    ``tables["decontaminated_table"]``
        The input's cells, genes and ``obs``, with clean whole counts in ``X`` and the others in ``layers["before"]``.
        ``obs["contamination"]`` is the share that was removed, ``obs["contamination_source"]`` the lineage that most
        of it came from, and ``obs["contamination_target"]`` the cell's own lineage.
    ``points["decontaminated_transcripts"]``
        With `transcripts`: every row, with ``own_probability``, which is missing outside cells.

    Examples
    --------
    >>> sf.pp.count_transcripts(sdata, cells_key="cell_boundaries")
    >>> sf.tl.decontaminate(sdata)
    >>> sf.metrics.contamination(sdata).head()
    """
    seed, source = as_seed(rng), counts_record(sdata, table_key)
    given = None if groupby is None else _groups(source, groupby)
    points_key = f"{key_added}_transcripts"
    claim(sdata, [f"{key_added}_table", *[points_key] * bool(transcripts)], _STEP, source.points)

    counted = read_counted(sdata, source)
    counts, census = take_census(counted.views(0), (len(counted.names), len(counted.tiles.genes)))
    rows, columns = _positions(source, counted, counts)
    groups = None
    if given is not None:
        groups = np.full(len(counted.names), -1)
        groups[rows] = given.codes
    blocks, sample = counted.views(HALO), CellSample(census, seed)
    if (model := fit_model(blocks, counts, census, sample, groups, seed)) is None:
        raise ValueError(
            f"{source.table_key!r} has no two {'types' if groupby is None else f'groups in {groupby!r}'} that can be "
            "told apart by their molecules, so a leak cannot be told from a cell's own, and nothing was changed. Use "
            "the counts as they are, or a larger region."
        )
    after, by_source = clean(blocks, counts, model)
    elements = {points_key: _weighed_points(counted, blocks, model)} if transcripts else {}
    names = _lineage_names(model, counted.tiles.genes, given, model.lineages[rows])
    del counted, blocks
    release_freed()

    params = {"table_key": source.table_key, "groupby": groupby, "transcripts": bool(transcripts), "rng": seed}
    record = Record(_STEP, params, source.points, {source.key: source.latest}, dict(source.sources))
    record.contents["groups"] = fingerprint_of(given)
    shares, left = audit(counts, after, by_source, model, sample)
    record.model = {"lineages": np.array(names), "before": shares, "after": left}
    table = _like(source.table, _part(after, rows, columns))
    table.layers["before"] = _part(counts, rows, columns)
    removed = 1 - depths(after) / np.maximum(depths(counts), 1e-9)
    removed[census.sizes == 0] = 0
    main = np.where(removed > 0, np.asarray(by_source.argmax(axis=1)).ravel(), -1)
    own = np.where(census.sizes > 0, model.lineages, -1)
    table.obs["contamination"] = removed[rows].astype(np.float32)
    table.obs["contamination_source"] = pd.Categorical.from_codes(main[rows], names).remove_unused_categories()
    table.obs["contamination_target"] = pd.Categorical.from_codes(own[rows], names).remove_unused_categories()
    store(sdata, key_added, record, table, elements, content=table.obs["contamination"].to_numpy())
    logger.info(f"{_STEP}: removed {1 - after.sum() / counts.sum():.0%} of the molecules, among {len(names)} lineages")


def _groups(source: Record, groupby: str) -> pd.Categorical:
    obs = source.table.obs
    if groupby not in obs:
        raise ValueError(f"`groupby`: {source.table_key!r} has no {groupby!r}. It has {listed(list(obs), 30)}.")
    groups = pd.Categorical(obs[groupby]).remove_unused_categories()
    if not 1 < len(groups.categories) <= min(_MOST_GROUPS, len(obs) / 2):
        raise ValueError(
            f"{groupby!r} has {len(groups.categories):,} values for {len(obs):,} cells, so it holds no types to tell "
            "apart. Name a column of cell types, or leave `groupby` out."
        )
    return groups


def _positions(source: Record, counted: Counted, counts: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """Where the table's cells and genes are in `counts`, which must be what it was made from."""
    table = source.table
    rows = counted.names.get_indexer(table.obs.get("cell_id", table.obs_names).astype(str))
    columns = pd.Index(counted.tiles.genes).get_indexer(table.var_names)
    fits = (rows >= 0).all() and (columns >= 0).all()
    if fits and table.X is not None and table.X.dtype.kind in "iu":
        fits = np.array_equal(depths(table.X), depths(_part(counts, rows, columns)))
    if not fits:
        raise ValueError(
            f"{source.table_key!r} has cells, genes or counts that its molecules do not, as after a crop or a change "
            f"of names. Run `{source.step}` again."
        )
    return rows, columns


def _part(counts: sparse.csr_matrix, rows: np.ndarray, columns: np.ndarray) -> sparse.csr_matrix:
    """Not a copy, if it is the whole."""
    if not np.array_equal(rows, np.arange(counts.shape[0])):
        counts = counts[rows]
    return counts if np.array_equal(columns, np.arange(counts.shape[1])) else counts[:, columns]


def _like(table: AnnData, counts: sparse.csr_matrix) -> AnnData:
    """With the table's labels, places and link to its cells, but nothing that was computed from its matrix."""
    uns = {name: one for name, one in table.uns.items() if name.endswith("_colors")}
    uns |= {name: table.uns[name] for name in ("spatialdata_attrs", OUR_COLUMNS) if name in table.uns}
    obsm = {"spatial": np.array(table.obsm["spatial"])} if "spatial" in table.obsm else {}
    return AnnData(counts, obs=table.obs.copy(), var=table.var[[]].copy(), uns=deepcopy(uns), obsm=obsm)


def _lineage_names(model: Model, genes: Sequence[str], given: pd.Categorical | None, lineages: np.ndarray) -> list[str]:
    """After the user's groups that they hold, or else their markers. `lineages` is by row of `given`."""
    names = marker_texts(model.leaks.profiles, genes)
    if given is not None:
        sizes = pd.crosstab(lineages, given).rename(columns=str)
        for lineage, groups in sizes.where(sizes == sizes.max()).iterrows():
            held = list(groups.dropna().sort_values(ascending=False, kind="stable").index)
            more = f" + {len(held) - _NAMES_SHOWN} more" if len(held) > _NAMES_SHOWN else ""
            names[lineage] = " + ".join(held[:_NAMES_SHOWN]) + more or names[lineage]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _weighed_points(counted: Counted, blocks: list, model: Model) -> Any:
    ledger, shared, tiles = Ledger(counted.tiles), share(model), counted.tiles
    entries = [task(enter_own_chances, view, shared, ledger=ledger) for view in blocks]
    totals = Totals(ledger, entries, (len(counted.names), len(tiles.genes)), "Weighing molecules")
    batches = zip(counted.slide.batches(None), totals.by_batch(), tiles.batches, strict=True)
    frames = [task(_weighed, batch, held=held, checksum=read.notes["checksum"]) for batch, held, read in batches]
    return extended(counted.slide, frames, {"own_probability": np.float32})


def _weighed(batch: Batch, *, held: Any, checksum: int) -> pd.DataFrame:
    if batch.checksum() != checksum:
        raise ValueError(f"The rows of {batch.key!r} have changed since they were weighed. Run `{_STEP}` again.")
    cell, stored = (np.asarray(values) for values in unspool(held, mapped=False))
    probability = np.where(cell >= 0, stored / np.float32(SEGMENTED - 1), np.float32(np.nan))
    return with_columns(batch, {"own_probability": probability})
