"""What the explorer knows of single cells: their types, their counts, and the fate of their molecules."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.model.counting import with_columns
from spotfield._core.runtime.arrays import positions_in
from spotfield._elements.maps.tissue_models import model_of_map
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.typed_columns import SCORE, raw_counts
from spotfield._elements.store.freshness import staleness
from spotfield._elements.store.lookup import column_records, regions_of
from spotfield._elements.store.record import Record
from spotfield._elements.views.molecules import draw_molecules
from spotfield._elements.views.view import View
from spotfield._report.packing import TICKS_PER_MICRON, packed, packed_numbers
from spotfield._report.samples import Sample

# For all samples together. A gene of a cell takes about two bytes of the page, and a molecule three.
_MOST_COUNTS, _MOST_FATES = 2_500_000, 400_000


class _Counts(NamedTuple):
    """Cells by genes."""

    total: sparse.csr_array
    added: sparse.csr_array
    removed: sparse.csr_array


def cell_layer(
    sdata: SpatialData, sample: Sample, shapes: np.ndarray, types: list[str], n_samples: int
) -> dict[str, Any] | None:
    """For each of these rows of the sample's outlines, in order. None if no table of ours counts them."""
    made = (sample.result(step) for step in ("tl.sparcle", "pp.count_transcripts"))
    record = next(
        (one for one in made if one and one.table is not None and regions_of(one.table)[0] == sample.cells_key), None
    )
    if record is None or (total := raw_counts(record.table)) is None:
        return None
    table, ids = record.table, sdata.shapes[sample.cells_key].index[shapes]
    instances = pd.Index(table.obs[table.uns["spatialdata_attrs"]["instance_key"]])
    rows = instances.get_indexer(ids) if instances.is_unique else np.full(len(ids), -1)
    cleaning = sample.result("tl.decontaminate")
    clean = (
        cleaning.table
        if cleaning and record.key in cleaning.inputs and not staleness(sdata, cleaning, read=False)
        else None
    )
    shares = np.full(table.n_obs, np.nan) if clean is None else clean.obs["contamination"].reindex(table.obs_names)
    numbers = np.column_stack([_types(sdata, sample, table, total, types), np.nan_to_num(100 * shares, nan=-1)])

    # Past the limit, only the cells in the middle keep their counts.
    places = np.asarray(table.obsm["spatial"])[rows, :2]
    nearest_first = np.argsort(np.abs(places - np.median(places, axis=0)).max(axis=1), kind="stable")
    is_counted = rows >= 0
    is_counted[nearest_first] &= np.cumsum(np.diff(total.indptr)[rows][nearest_first]) <= _MOST_COUNTS // n_samples
    counts = _Counts(*(_taken(one, np.where(is_counted, rows, -1)) for one in _counts(table, total, clean)))
    cell, gene = counts.total.nonzero()
    is_whole = sample.view.box == View.on(sample.types.grid, None).box
    return {
        "ids": packed("\n".join(np.where(rows >= 0, table.obs_names[rows].str.replace("\n", " "), "")).encode()),
        "numbers": packed_numbers(np.rint(numbers[rows]).T.ravel()),
        "sizes": packed_numbers(np.where(is_counted, np.diff(counts.total.indptr), -1)),
        "steps": packed_numbers(gene - np.where(np.diff(cell, prepend=-1) > 0, 0, np.roll(gene, 1))),
        "counts": [packed_numbers(np.rint(one[cell, gene] if len(cell) else cell)) for one in counts],
        "genes": list(table.var_names),
        "counted": float(is_counted.sum() / max((rows >= 0).sum(), 1)),
        "isClean": clean is not None,
        "fates": None if is_whole else _fates(sdata, sample, record, table.obs_names[rows], places, counts),
    }


def _taken(counts: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    """These rows, with an empty one for -1."""
    return sparse.vstack([counts, sparse.csr_array((1, counts.shape[1]))], "csr")[rows].sorted_indices()


def _counts(table: AnnData, total: sparse.csr_array, clean: AnnData | None) -> _Counts:
    added, removed = total - sparse.csr_array(table.layers.get("segmented", total)), 0 * total
    if clean is not None and not (sparse.csr_array(clean.X).data % 1).any():
        removed = _taken(
            sparse.csr_array(clean.layers["before"] - clean.X), clean.obs_names.get_indexer(table.obs_names)
        )
        removed = with_columns(removed, table.var_names.get_indexer(clean.var_names), table.n_vars)
    return _Counts(total, added, removed)


def _types(
    sdata: SpatialData, sample: Sample, table: AnnData, counts: sparse.csr_array, types: list[str]
) -> np.ndarray:
    """By cell: its type from 1 or 0 for none, its probability in percent or -1, and the same for the runner-up."""
    found = np.tile([0.0, -1, 0, -1], (table.n_obs, 1))
    if model := model_of_map(sdata, sample.types):
        typing = model.on(list(table.var_names)).type_cells(counts, np.asarray(table.obsm["spatial"]))
        numbers = np.append(positions_in(types, model.names) + 1, 0)
        parts = numbers[typing.types], 100 * typing.probability, numbers[typing.runner_up], 100 * typing.its_probability
        found = np.column_stack(parts)
    if "cell_type" in column_records(table) and {"cell_type", SCORE} <= set(table.obs):
        stored = pd.Index(types).get_indexer(table.obs["cell_type"].astype(str)) + 1
        found[stored != found[:, 0], 2:] = 0, -1
        found[:, 0], found[:, 1] = stored, 100 * table.obs[SCORE].to_numpy(float)
    return np.nan_to_num(found, nan=-1)


def _fates(
    sdata: SpatialData, sample: Sample, record: Record, ids: pd.Index, middles: np.ndarray, counts: _Counts
) -> dict[str, Any] | None:
    """The molecules of each cell in turn: 0 if segmented, 1 if added, and 2 if removed by cleaning."""
    if counts.total.sum() > _MOST_FATES or record.elements[-1] not in sdata.points:
        return None
    genes = list(record.table.var_names)

    def drawn(key: str, *columns: str) -> pd.DataFrame:
        slide = Slide(sdata, key, microns_per_unit=record.params["microns_per_unit"] or 1)
        return draw_molecules(slide, genes, np.ones(len(genes)), sample.view, columns)

    rows = drawn(record.elements[-1], "sparcle_cell", "sparcle_status")
    rows["cell"] = rows["sparcle_cell"].map(dict(zip(ids, range(len(ids)), strict=True))).fillna(-1).astype(int)
    # The table says how many of a gene were removed. Which they are, only the molecules' probabilities can tell.
    rows["own"], is_exact = -np.hypot(*(rows[["x", "y"]].to_numpy() - middles[rows["cell"]]).T), False
    cleaning = sample.result("tl.decontaminate")
    for key in filter(sdata.points.__contains__, cleaning.elements if cleaning else ()):
        rows["own"], is_exact = drawn(key, "own_probability")["own_probability"], True
    rows = rows[rows["cell"] >= 0].sort_values(["cell", "own"], kind="stable")
    if rows.empty:
        return None
    is_removed = rows.groupby(["cell", "gene"]).cumcount() < counts.removed[rows["cell"], rows["gene"]]
    ticks = np.rint((rows[["x", "y"]].to_numpy() - sample.view.box[:2]) * TICKS_PER_MICRON)
    return {
        "sizes": packed_numbers(np.bincount(rows["cell"], minlength=len(ids))),
        "steps": packed_numbers(np.diff(ticks, axis=0, prepend=0).ravel()),
        "kinds": packed_numbers(np.where(is_removed, 2, rows["sparcle_status"] == "reassigned")),
        "isExact": is_exact,
    }
