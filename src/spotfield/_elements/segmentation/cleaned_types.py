"""The types that the cells of some tables are cleaned as."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.cells.cleaning.model import Cells
from spotfield._core.model.counting import with_columns
from spotfield._core.model.evidence import Typing
from spotfield._core.model.units import Part, set_apart
from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.tissue_models import NamedModel, stored_model
from spotfield._elements.segmentation.counted import TablePart
from spotfield._elements.segmentation.given_types import as_types
from spotfield._elements.store.lookup import column_records
from spotfield._elements.store.record import Record

_MOST_GROUPS = 1000


class CountedSample(NamedTuple):
    """One table, and all the cells of its slide."""

    source: Record
    part: TablePart
    cells: Cells


def given_groups(sources: Sequence[Record], groupby: str) -> pd.Categorical:
    """The user's types, for the rows of all tables."""
    for source in sources:
        if groupby not in (obs := source.table.obs):
            raise ValueError(f"`groupby`: {source.table_key!r} has no {groupby!r}. It has {listed(list(obs), 30)}.")
    groups = as_types(pd.concat([source.table.obs[groupby].astype("string") for source in sources]))
    if not 1 < len(groups.categories) <= min(_MOST_GROUPS, len(groups) / 2):
        raise ValueError(
            f"{groupby!r} has {len(groups.categories):,} values for {len(groups):,} cells, so it holds no types to "
            "tell apart. Name a column of cell types, or leave `groupby` out."
        )
    return groups


def stored_models(sdata: SpatialData, sources: Sequence[Record]) -> list[NamedModel]:
    """Each table's, if they all have the same types."""
    found = [stored_model(sdata, source.points, table_key=source.table_key) for source in sources]
    models = [model for model in found if model is not None]
    shared = {(tuple(model.names), model.typed.model.sizes.tobytes()) for model in models}
    return models if len(models) == len(sources) and len(shared) == 1 else []


def is_our_typing(sources: Sequence[Record], models: Sequence[NamedModel], column: str) -> bool:
    """Whether a column of each table holds the types that its model gave."""
    for source, model in zip(sources, models, strict=False):
        if column not in source.table.obs or column not in column_records(source.table):
            return False
        if not set(as_types(source.table.obs[column]).categories) <= set(model.names):
            return False
    return bool(models)


def fitted_models(
    samples: Sequence[CountedSample], genes: list[str], given: pd.Categorical | None, seed: int
) -> list[NamedModel]:
    """One model for all samples: that of the `given` types, or else of those that their cells show."""
    parts = [
        Part(with_columns(cells.counts, cells.genes, len(genes)), cells.summary.centres) for _, _, cells in samples
    ]
    if given is None:
        named = NamedModel.of_cells(parts, genes, seed)
    else:
        listed_rows = [(part, sample.part.rows) for part, sample in zip(parts, samples, strict=True)]
        counts = sparse.vstack([part.counts[rows] for part, rows in listed_rows], "csr")
        places = np.vstack([set_apart(part.places[rows, :2], at) for at, (part, rows) in enumerate(listed_rows)])
        named = NamedModel.of_labels(Part(counts, places), given.codes.astype(int), given.categories, genes)
    return [NamedModel(named.typed.of_sample(at), genes, named.names) for at in range(len(samples))]


def type_sample(
    sample: CountedSample, model: NamedModel, genes: list[str], column: str | None
) -> tuple[Typing, np.ndarray]:
    """The types of the table's rows, where `column` overrules the molecules; and the lineages of all cells."""
    (_, part, cells), typed = sample, model.on(genes)
    types, others = np.zeros(len(cells.summary.sizes), int), np.setdiff1d(np.arange(cells.counts.shape[0]), part.rows)
    places = part.table.obsm.get("spatial", cells.summary.centres[part.rows])
    typing = typed.type_cells(part.taken_rows(cells.counts), np.asarray(places))
    if column is not None:
        labels = pd.Index(model.names).get_indexer(part.table.obs[column].astype("string"))
        typing = typing._replace(types=np.where(labels >= 0, labels, typing.types))
    types[part.rows] = typing.types
    if len(others):
        types[others] = typed.type_cells(cells.counts[others], cells.summary.centres[others]).types
    return typing, typed.lineages[types.clip(0)]
