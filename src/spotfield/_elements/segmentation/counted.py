"""The molecules behind a table of counts, each with its cell."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from anndata import AnnData
from dask.delayed import Delayed
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.cells.blocks import carried_views, views
from spotfield._core.model.counting import depths
from spotfield._core.molecules.shards import Columns
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.tasks import share
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.segments import Segments
from spotfield._elements.store.freshness import check_fresh, check_same_inputs
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import OUR_COLUMNS, results
from spotfield._elements.store.record import Record

_STEPS = "tl.sparcle", "pp.count_transcripts"


@dataclass
class Counted:
    """The molecules carry any z as the column ``depth``."""

    slide: Slide
    tiles: Tiles
    names: pd.Index  #: of all cells, also those that the user has taken out of the table
    views: Callable[[float], list[Delayed]]  #: the blocks, with a halo of so many µm


def counts_record(sdata: SpatialData, table_key: str | None) -> Record:
    """The up-to-date result with this table of counts. By default that of reassignment, or else of counting."""
    if not isinstance(sdata, SpatialData):
        raise TypeError(f"Expected a SpatialData with the molecules, not {type(sdata).__name__}.")
    ours = {one.table_key: one for one in results(sdata) if one.step in _STEPS and one.table is not None}
    if table_key is not None:
        resolve(table_key, list(sdata.tables), [], "table_key")
    if not ours or (table_key is not None and table_key not in ours):
        subject = "The object has no table that is" if table_key is None else f"{table_key!r} is not"
        raise ValueError(
            f"{subject} linked to its molecules. Run `pp.count_transcripts` or `tl.sparcle` on the segmentation, and "
            "use the table that it adds."
        )
    reassigned = [name for name, one in ours.items() if one.step == _STEPS[0]]
    (name,) = resolve(table_key, list(ours), reassigned or list(ours), "table_key")
    record = ours[name]
    needed = record.elements[1:] if record.step == _STEPS[0] else [*record.points, *record.sources]
    if absent := [one for one in needed if one not in sdata]:
        raise ValueError(
            f"The molecules and cells of {name!r} are needed, but the object has no {listed(absent)}. Put that back, "
            f"or run `{record.step}` again."
        )
    check_fresh(sdata, record)
    return record


def read_counted(sdata: SpatialData, record: Record) -> Counted:
    """For a `counts_record`."""
    params = record.params
    if record.step == _STEPS[0]:
        return _reassigned(sdata, record)
    slide = Slide(sdata, record.points, microns_per_unit=params["microns_per_unit"], genes=params["genes"])
    keys, column = params["cells_key"], params["cell_column"]
    segments = Segments(
        sdata, slide, keys, column, nuclear_only=params["nuclear_only"], depth=True, keep_anuclear=False
    )
    check_same_inputs(record, segments.record(record.step, params))
    return Counted(slide, segments.tiles, segments.names, partial(views, segments.tiles, segments.cells))


def _reassigned(sdata: SpatialData, record: Record) -> Counted:
    params, (shapes_key, points_key) = record.params, record.elements
    scale = params["microns_per_unit"] or (1, 1, 1)
    slide = Slide(sdata, points_key, ndim=params["ndim"], microns_per_unit=scale, genes=params["genes"])
    ids = sdata[shapes_key].index if shapes_key in sdata.shapes else record.table.obs["cell_id"]
    names, z = pd.Index(ids, dtype=str), slide.axes[points_key][2:]
    tiles = slide.tiles_with(partial(_carried, z=z), share(pa.array(names, pa.string())), columns=["sparcle_cell", *z])
    return Counted(slide, tiles, names, partial(carried_views, tiles))


def _carried(batch: Batch, names: pa.Array, *, z: list[str]) -> Columns:
    cells = pc.index_in(pa.array(batch.frame["sparcle_cell"]).cast(pa.string()), names).fill_null(-1)
    depth = {"depth": batch.frame[z[0]].to_numpy(np.float32, na_value=np.nan)} if z else {}
    return {"cell": np.asarray(cells, np.int32), **depth}


@dataclass
class TablePart:
    """Where a table's cells and genes are among all that were counted. The user may have filtered it."""

    table: AnnData
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, record: Record, counted: Counted, counts: sparse.csr_array) -> TablePart:
        """`counts` are those of the molecules, which the table must have been made from."""
        table = record.table
        rows = counted.names.get_indexer(table.obs.get("cell_id", table.obs_names).astype(str))
        part = cls(table, rows, pd.Index(counted.tiles.genes).get_indexer(table.var_names))
        fits = (part.rows >= 0).all() and (part.columns >= 0).all() and counts.nnz
        if fits and table.X is not None and table.X.dtype.kind in "iu":
            fits = np.array_equal(depths(table.X), depths(part.taken(counts)))
        if not fits:
            raise ValueError(
                f"{record.table_key!r} has cells, genes or counts that its molecules do not, as after a crop or a "
                f"change of names. Run `{record.step}` again."
            )
        return part

    def taken_rows(self, counts: sparse.csr_array) -> sparse.csr_array:
        """Not a copy, if it is the whole."""
        return counts if np.array_equal(self.rows, np.arange(counts.shape[0])) else counts[self.rows]

    def taken(self, counts: sparse.csr_array) -> sparse.csr_array:
        """Its rows and columns."""
        counts = self.taken_rows(counts)
        return counts if np.array_equal(self.columns, np.arange(counts.shape[1])) else counts[:, self.columns]

    def table_of(self, counts: sparse.csr_array) -> AnnData:
        """With the table's labels, places and link to its cells, but nothing that was computed from its matrix."""
        table = self.table
        uns = {name: one for name, one in table.uns.items() if name.endswith("_colors")}
        uns |= {name: table.uns[name] for name in ("spatialdata_attrs", OUR_COLUMNS) if name in table.uns}
        obsm = {"spatial": np.array(table.obsm["spatial"])} if "spatial" in table.obsm else {}
        return AnnData(self.taken(counts), obs=table.obs.copy(), var=table.var[[]].copy(), uns=deepcopy(uns), obsm=obsm)
