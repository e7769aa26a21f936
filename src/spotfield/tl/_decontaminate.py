"""Taking the neighbours' molecules out of segmented cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.cells.blocks import SEGMENTED, RowResults, Totals
from spotfield._core.cells.cleaning.audit import audit
from spotfield._core.cells.cleaning.exposure import HALO
from spotfield._core.cells.cleaning.model import Cells, Model, fit_models
from spotfield._core.cells.cleaning.slide import enter_own_chances, expected_leaks, without_leaks
from spotfield._core.cells.cleaning.summary import summarise_cells
from spotfield._core.model.counting import depths
from spotfield._core.runtime.arrays import largest_columns, positions_in
from spotfield._core.runtime.checks import as_seed, listed
from spotfield._core.runtime.memory import release_freed
from spotfield._core.runtime.spool import unspool
from spotfield._core.runtime.tasks import share, task
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.extended import extended, with_columns
from spotfield._elements.segmentation import cleaned_types
from spotfield._elements.segmentation.choice import Keys
from spotfield._elements.segmentation.counted import Counted, TablePart, counts_record, read_counted
from spotfield._elements.segmentation.typed_columns import add_types
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._elements.store.keys import claim
from spotfield._elements.store.lookup import column_records
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import store
from spotfield._errors import NothingToCleanError
from spotfield._settings import logger

_STEP = "tl.decontaminate"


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
    one lineage, and nothing is removed between them. The types and lineages are those of the map, as curated. With
    no map they are found from the cells.

    Parameters
    ----------
    sdata
        The object, which is changed in place.
    table_key
        A table from :func:`sparcle` or :func:`~spotfield.pp.count_transcripts`; by default the former, if there is
        one. Its molecules are counted again, so it may have been normalised or filtered. A list is several
        samples, which share one model, as they should if they are to be compared.
    groupby
        An ``obs`` column of that table with your own cell types. They are trusted: a cell with the wrong type loses
        its own markers. Cells with no label, or one such as ``"unknown"``, are typed by their molecules.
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
        of it came from, and ``obs["contamination_target"]`` the cell's own lineage. Without `groupby`,
        ``obs["cell_type"]`` is the type that it was cleaned as, unless you have a column of that name.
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
    named = cleaned_types.stored_models(sdata, sources)
    is_ours = cleaned_types.is_our_typing(sources, named, groupby or "cell_type")
    given = None if groupby is None or is_ours else cleaned_types.given_groups(sources, groupby)
    for source, key in zip(sources, keys, strict=True):
        claim(sdata, [f"{key}_table", *[f"{key}_transcripts"] * bool(transcripts)], _STEP, source.points)

    read = [read_counted(sdata, source) for source in sources]
    genes = list(dict.fromkeys(gene for counted in read for gene in counted.tiles.genes))
    samples = [_sample(source, counted, genes) for source, counted in zip(sources, read, strict=True)]
    if given is not None or not named:
        named = cleaned_types.fitted_models(samples, genes, given, seed)
    column = groupby or ("cell_type" if is_ours else None)
    # No variable may keep a sample, or its sorted molecules could not be freed below.
    typed = [cleaned_types.type_sample(samples[at], one, read[at].tiles.genes, column) for at, one in enumerate(named)]
    typings, lineages = zip(*typed, strict=True)
    names = named[0].lineage_names
    if len(np.unique(np.concatenate(lineages))) < 2:
        raise NothingToCleanError(
            f"{listed([source.table_key for source in sources])} has no two {'groups' if groupby else 'types'} that "
            "can be told apart by their molecules, so a leak cannot be told from a cell's own, and nothing was "
            "changed. Use the counts as they are, or a larger region."
        )
    models = fit_models([sample.cells for sample in samples], lineages, len(names), seed)
    params = {"groupby": groupby, "transcripts": bool(transcripts), "rng": seed}
    inputs = {source.key: source.latest for source in sources}

    with transaction(sdata):
        for key, tissue, typing, model in zip(keys, named, typings, models, strict=True):
            counted, (source, part, cells) = read.pop(0), samples.pop(0)
            leaked, by_source = expected_leaks(cells.blocks, cells.counts.shape, model)
            elements = {f"{key}_transcripts": _weighed_points(counted, cells.blocks, model)} if transcripts else {}
            before = cells.counts
            del counted, cells  # the sorted molecules
            release_freed()
            after = without_leaks(before, leaked)
            shares, left = audit(before, after, by_source, model)
            record = tissue.record(sdata, _STEP)
            record.params |= {"table_key": source.table_key, **params}
            record.points, record.contents = source.points, {"groups": fingerprint_of(given)}
            record.inputs |= inputs
            record.sources |= source.sources
            record.model = {"lineages": np.array(names), "before": shares, "after": left}
            table = _clean_table(part, before, after, by_source, model.lineages, names)
            if given is None:
                record.model |= tissue.stored()
                if not is_ours and ("cell_type" in column_records(table) or "cell_type" not in table.obs):
                    add_types(sdata, table, f"{key}_table", tissue, typing, ["cell_type"])
            store(sdata, key, record, table, elements, content=table.obs["contamination"].to_numpy())
            logger.info(f"{_STEP}: removed {1 - after.data.sum() / before.data.sum():.0%}, among {len(names)} lineages")


def _sources_and_keys(sdata: SpatialData, table_key: Keys, key_added: str | Sequence[str]) -> tuple[list, list[str]]:
    tables = [table_key] if table_key is None or isinstance(table_key, str) else list(table_key)
    keys = [key_added] if isinstance(key_added, str) else list(key_added)
    if not len(tables) == len(set(tables)) == len(keys) == len(set(keys)) > 0:
        raise ValueError("Name each table once in `table_key`, and give each a name of its own in `key_added`.")
    return [counts_record(sdata, name) for name in tables], keys


def _sample(source: Record, counted: Counted, genes: list[str]) -> cleaned_types.CountedSample:
    counts, summary = summarise_cells(counted.views(0), (len(counted.names), len(counted.tiles.genes)))
    release_freed()
    cells = Cells(counted.views(HALO), counts, summary, positions_in(genes, counted.tiles.genes))
    return cleaned_types.CountedSample(source, TablePart.of(source, counted, counts), cells)


def _clean_table(
    part: TablePart,
    before: sparse.csr_array,
    after: sparse.csr_array,
    by_source: sparse.csr_array,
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


def _weighed_points(counted: Counted, blocks: Sequence, model: Model) -> Any:
    row_results, shared, tiles = RowResults(counted.tiles), share(model), counted.tiles
    entries = [task(enter_own_chances, view, shared, row_results=row_results) for view in blocks]
    totals = Totals(row_results, entries, (len(counted.names), len(tiles.genes)), "Weighing molecules")
    batches = zip(counted.slide.batches(None), totals.by_batch(), tiles.batches, strict=True)
    frames = [task(_weighed, batch, held=held, checksum=read.notes["checksum"]) for batch, held, read in batches]
    return extended(counted.slide, frames, {"own_probability": np.float32})


def _weighed(batch: Batch, *, held: Any, checksum: int) -> pd.DataFrame:
    if batch.checksum() != checksum:
        raise ValueError(f"The rows of {batch.key!r} have changed since they were weighed. Run `{_STEP}` again.")
    cell, stored = (np.asarray(values) for values in unspool(held, mapped=False))
    probability = np.where(cell >= 0, stored / np.float32(SEGMENTED - 1), np.float32(np.nan))
    return with_columns(batch, {"own_probability": probability})
