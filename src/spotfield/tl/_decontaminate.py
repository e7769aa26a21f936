"""Taking the neighbours' molecules out of segmented cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.cells.blocks import SEGMENTED, Ledger, Totals
from spotfield._core.cells.cleaning.audit import audit
from spotfield._core.cells.cleaning.cell_sample import sample_cells
from spotfield._core.cells.cleaning.census import take_census
from spotfield._core.cells.cleaning.exposure import HALO
from spotfield._core.cells.cleaning.model import Cells, Model, fit_models
from spotfield._core.cells.cleaning.slide import enter_own_chances, expected_leaks, without_leaks
from spotfield._core.runtime.arrays import largest_columns, positions_in
from spotfield._core.runtime.checks import as_seed, listed
from spotfield._core.runtime.memory import release_freed
from spotfield._core.runtime.spool import unspool
from spotfield._core.runtime.tasks import share, task
from spotfield._core.signatures.counting import depths
from spotfield._core.vectors.markers import marker_texts
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.extended import extended, with_columns
from spotfield._elements.segmentation.choice import Keys
from spotfield._elements.segmentation.counted import Counted, TablePart, counts_record, read_counted
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._elements.store.keys import claim
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import store
from spotfield._errors import NothingToCleanError
from spotfield._settings import logger

_STEP = "tl.decontaminate"
_MOST_GROUPS = 1000
_NAMES_SHOWN = 3


def decontaminate(
    sdata: SpatialData,
    *,
    table_key: str | Sequence[str] | None = None,
    groupby: str | None = None,
    transcripts: bool = False,
    key_added: str | Sequence[str] = "decontaminated",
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
        one. Its molecules are counted again, so it may have been normalised or filtered. A list is several
        samples, which share one model, as they should if they are to be compared.
    groupby
        An ``obs`` column of that table with cell types, such as ``"cell_type"`` from :func:`label_cells`. They are
        trusted: a cell with the wrong type loses its own markers. By default the cells are clustered.
    transcripts
        Also add a copy of the points with each transcript's probability of being its cell's own.
    key_added
        Stem of the names of the outputs; for several samples, one for each.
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
    seed = as_seed(rng)
    sources, keys = _sources_and_keys(sdata, table_key, key_added)
    given = None if groupby is None else _groups(sources, groupby)
    for source, key in zip(sources, keys, strict=True):
        claim(sdata, [f"{key}_table", *[f"{key}_transcripts"] * bool(transcripts)], _STEP, source.points)

    read = [read_counted(sdata, source) for source in sources]
    genes = list(dict.fromkeys(gene for counted in read for gene in counted.tiles.genes))
    slides = [_cells(counted, genes, seed, 1 / len(read)) for counted in read]
    parts = [TablePart.of(*three) for three in zip(sources, read, (one.counts for one in slides), strict=True)]
    groups = None if given is None else _by_cell(given.codes, parts, slides)
    if not (models := fit_models(slides, groups, seed)):
        raise NothingToCleanError(
            f"{listed([source.table_key for source in sources])} has no two {'groups' if groupby else 'types'} that "
            "can be told apart by their molecules, so a leak cannot be told from a cell's own, and nothing was "
            "changed. Use the counts as they are, or a larger region."
        )
    lineages = np.concatenate([model.lineages[part.rows] for model, part in zip(models, parts, strict=True)])
    names = _lineage_names(marker_texts(models[0].leaks.profiles, read[0].tiles.genes), given, lineages)
    params = {"groupby": groupby, "transcripts": bool(transcripts), "rng": seed}
    inputs, contents = {source.key: source.latest for source in sources}, {"groups": fingerprint_of(given)}

    with transaction(sdata):
        for source, key, part, model in zip(sources, keys, parts, models, strict=True):
            counted, cells = read.pop(0), slides.pop(0)
            leaked, by_source = expected_leaks(cells.blocks, cells.counts.shape, model)
            elements = {f"{key}_transcripts": _weighed_points(counted, cells.blocks, model)} if transcripts else {}
            before, sample = cells.counts, cells.sample
            del counted, cells  # the sorted molecules
            release_freed()
            after = without_leaks(before, leaked)
            record = Record(_STEP, {"table_key": source.table_key, **params}, source.points, inputs, source.sources)
            shares, left = audit(before, after, by_source, model, sample)
            record.contents, record.model = contents, {"lineages": np.array(names), "before": shares, "after": left}
            table = _clean_table(part, before, after, by_source, model.lineages, names)
            store(sdata, key, record, table, elements, content=table.obs["contamination"].to_numpy())
            logger.info(f"{_STEP}: removed {1 - after.data.sum() / before.data.sum():.0%}, among {len(names)} lineages")


def _sources_and_keys(sdata: SpatialData, table_key: Keys, key_added: str | Sequence[str]) -> tuple[list, list[str]]:
    tables = [table_key] if table_key is None or isinstance(table_key, str) else list(table_key)
    keys = [key_added] if isinstance(key_added, str) else list(key_added)
    if not len(tables) == len(set(tables)) == len(keys) == len(set(keys)) > 0:
        raise ValueError("Name each table once in `table_key`, and give each a name of its own in `key_added`.")
    return [counts_record(sdata, name) for name in tables], keys


def _groups(sources: list[Record], groupby: str) -> pd.Categorical:
    """For the rows of all tables."""
    for source in sources:
        if groupby not in (obs := source.table.obs):
            raise ValueError(f"`groupby`: {source.table_key!r} has no {groupby!r}. It has {listed(list(obs), 30)}.")
    groups = pd.Categorical(pd.concat([source.table.obs[groupby].astype("string") for source in sources]))
    if not 1 < len(groups.categories) <= min(_MOST_GROUPS, len(groups) / 2):
        raise ValueError(
            f"{groupby!r} has {len(groups.categories):,} values for {len(groups):,} cells, so it holds no types to "
            "tell apart. Name a column of cell types, or leave `groupby` out."
        )
    return groups


def _cells(counted: Counted, genes: list[str], seed: int, share: float) -> Cells:
    counts, census = take_census(counted.views(0), (len(counted.names), len(counted.tiles.genes)))
    release_freed()
    sample = sample_cells(census, seed, share)
    return Cells(counted.views(HALO), counts, census, sample, positions_in(genes, counted.tiles.genes))


def _by_cell(codes: np.ndarray, parts: list[TablePart], slides: list[Cells]) -> np.ndarray:
    """From the rows of all tables to all cells, with -1 for those that are in none."""
    starts = np.cumsum([0, *(one.counts.shape[0] for one in slides)])
    groups = np.full(starts[-1], -1)
    groups[np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=False)])] = codes
    return groups


def _clean_table(
    part: TablePart,
    before: sparse.csr_matrix,
    after: sparse.csr_matrix,
    by_source: sparse.csr_matrix,
    lineages: np.ndarray,
    names: list[str],
) -> AnnData:
    table, sizes = part.table_of(after), depths(before)
    table.layers["before"] = part.taken(before)
    removed = (sizes - depths(after)) / np.maximum(sizes, 1e-9)
    table.obs["contamination"] = removed[part.rows].astype(np.float32)
    sides = {
        "source": np.where(removed > 0, largest_columns(by_source), -1),
        "target": np.where(sizes > 0, lineages, -1),
    }
    for side, codes in sides.items():
        named = pd.Categorical.from_codes(codes[part.rows], names)
        table.obs[f"contamination_{side}"] = named.remove_unused_categories()
    return table


def _lineage_names(names: list[str], given: pd.Categorical | None, lineages: np.ndarray) -> list[str]:
    """Distinct, and after the user's groups if they hold any. `lineages` is by row of `given`."""
    if given is not None:
        sizes = pd.crosstab(lineages, given).rename(columns=str)
        for lineage, groups in sizes.where(sizes == sizes.max()).iterrows():
            held = list(groups.dropna().sort_values(ascending=False, kind="stable").index)
            more = f" + {len(held) - _NAMES_SHOWN} more" if len(held) > _NAMES_SHOWN else ""
            names[lineage] = " + ".join(held[:_NAMES_SHOWN]) + more or names[lineage]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def _weighed_points(counted: Counted, blocks: Sequence, model: Model) -> Any:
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
