from collections.abc import Sequence

import numpy as np
from spatialdata import SpatialData

from spotfield._core.cells.blocks import count_segmented
from spotfield._core.geometry.hulls import as_polygons
from spotfield._elements.points.derived import reading_bins
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.choice import resolve_cells
from spotfield._elements.segmentation.segments import Segments, cell_shapes, new_cell_table
from spotfield._elements.store.keys import claim
from spotfield._elements.store.results import annotating, store


@reading_bins
def count_transcripts(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    cells_key: str | Sequence[str] | None = None,
    cell_column: str | None = None,
    nuclear_only: bool = False,
    microns_per_unit: float | Sequence[float] | None = None,
    genes: Sequence[str] | None = None,
    key_added: str = "counts",
) -> None:
    """Count each cell's transcripts, with the segmentation as it stands.

    Control probes and rows of low quality are left out. A transcript is counted once: where shapes overlap, for the
    one whose middle is nearest.

    Parameters
    ----------
    sdata
        The object, which is changed in place.
    points_key
        The transcripts. A list is one slide in pieces.
    cells_key
        Shapes or labels, or a list of them. Where they carry a vendor's ``cell_id``, they are grouped and named by it.
    cell_column
        Instead of `cells_key`, a column of the points with each transcript's cell id. Ids that start again in each
        field of view become ``{id}_{fov}``.
    nuclear_only
        Count only the rows that the column ``overlaps_nucleus``, ``CellComp`` or ``nucleus_id`` marks as nuclear.
    microns_per_unit
        Size in µm of a unit of the points' own coordinates.
    genes
        Count only these genes.
    key_added
        Stem of the names of the outputs.

    Returns
    -------
    Nothing. It adds

    ``tables["counts_table"]``
        Sparse counts in ``X``, the cell ids as ``obs_names``, and each cell's middle in µm in ``obsm["spatial"]``.
        It annotates `cells_key` if that is one element with one shape or label a cell.
    ``shapes["counts_cells"]``
        Otherwise, the cells' convex outlines for the table to annotate.

    Examples
    --------
    >>> sf.pp.count_transcripts(sdata, cells_key="nucleus_boundaries")
    >>> sdata["counts_table"].X
    """
    slide = Slide(sdata, points_key, microns_per_unit=microns_per_unit, genes=genes)
    keys, column = resolve_cells(sdata, slide, cells_key, cell_column)
    step, shapes_key = "pp.count_transcripts", f"{key_added}_cells"
    claim(sdata, [f"{key_added}_table"], step, slide.keys)
    segments = Segments(sdata, slide, keys, column, nuclear_only=nuclear_only, keep_anuclear=False)
    totals = count_segmented(segments.tiles, segments.cells)
    segments.check_holds_molecules(totals.assigned[0])
    counts = totals.counts()
    table = new_cell_table(counts, segments.names, segments.tiles.genes, segments.centres(counts, totals.heights))

    elements = {}
    first = np.unique(segments.cells.cell, return_index=True)[1]
    if len(keys) == 1 and len(first) == len(set(segments.elements[0].instances.tolist())):
        table.obs["instance_id"] = segments.elements[0].instances[first]
        table = annotating(table, keys[0], "instance_id")
    else:
        elements[shapes_key] = cell_shapes(as_polygons(segments.hulls), table, slide.frame)
        table = annotating(table, shapes_key, "cell_id")
    params = {"cells_key": keys, "cell_column": column, "nuclear_only": nuclear_only, "genes": slide.genes}
    record = segments.record(step, {**params, "microns_per_unit": slide.units.as_argument})
    store(sdata, key_added, record, table, elements)
