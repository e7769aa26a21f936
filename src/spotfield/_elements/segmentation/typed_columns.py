"""The columns that hold the types of a table's cells."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.cells.blocks import count_segmented
from spotfield._core.model.evidence import Typing
from spotfield._elements.maps.tissue_models import NamedModel
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.given_types import matched_cells
from spotfield._elements.segmentation.segments import Segments
from spotfield._elements.store.lookup import lookup, note_columns

SCORE, STATE = "cell_type_score", "cell_state"


def raw_counts(table: AnnData) -> sparse.csr_array | None:
    """Those of a table that has places, before any cleaning or normalisation."""
    for values in table.layers.get("before"), table.X, table.layers.get("counts"):
        if values is not None and table.n_vars and "spatial" in table.obsm:
            counts = sparse.csr_array(values)
            if counts.nnz and (counts.dtype.kind in "iu" or (counts.data.min() >= 0 and (counts.data % 1 == 0).all())):
                return counts
    return None


def counts_of(
    sdata: SpatialData, table_key: str, points: Sequence[str], genes: Sequence[str] | None
) -> tuple[sparse.csr_array, list[str], np.ndarray]:
    """A table's raw counts, their genes and the cells' places.

    If it has none, or lacks most of these `genes`, the `points` are counted in its cells.
    """
    table, record = sdata.tables[table_key], lookup(sdata, table_key)
    has_genes = (
        genes is None or 2 * table.var_names.isin(genes).sum() > len(genes) or not set(points) <= set(sdata.points)
    )
    if has_genes and (counts := raw_counts(table)) is not None:
        return counts, list(table.var_names), np.asarray(table.obsm["spatial"])
    regions = np.atleast_1d(table.uns["spatialdata_attrs"]["region"]).tolist()
    scale = record.params.get("microns_per_unit") if record else None
    segments = Segments(sdata, Slide(sdata, list(points) or None, microns_per_unit=scale), regions, None)
    totals, cells = count_segmented(segments.tiles, segments.cells), matched_cells(table, segments)
    counts = totals.counts()
    places = segments.centres(counts, totals.heights)[cells]
    return sparse.csr_array(counts[cells] * (cells >= 0)[:, None]), segments.tiles.genes, places


def add_types(
    sdata: SpatialData, table: AnnData, table_key: str, model: NamedModel, typing: Typing, columns: Sequence[str]
) -> None:
    """Set `columns` to the cells' types. A column that ends in ``cell_type`` gets the state and the score beside it."""
    values = {}
    for column in columns:
        values[column], table.uns[f"{column}_colors"] = model.labels(typing.types)
        if column.endswith("cell_type"):
            prefix, states = column.removesuffix("cell_type"), list(map(str, range(len(model.typed.types))))
            values[prefix + STATE] = pd.Categorical.from_codes(typing.states, states).remove_unused_categories()
            values[prefix + SCORE] = typing.probability
    table.obs = table.obs.assign(**values)
    note_columns(table, dict.fromkeys(values, replace(model.record(sdata, "tl.label_cells"), key=table_key)))
