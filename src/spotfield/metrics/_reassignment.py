import numpy as np
import pandas as pd
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.cells.coexpression import spurious_coexpression
from spotfield._core.cells.nearest import cutoff_for, expanded_counts
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.segments import Segments
from spotfield._elements.store.freshness import check_same_inputs
from spotfield._elements.store.results import find

_EXPANSION = 10.0


def reassignment_report(
    sdata: SpatialData, *, key: str = "sparcle", rng: int | np.random.Generator | None = 0
) -> pd.DataFrame:
    """Judge a reassignment without any truth, beside giving each transcript to the nearest cell.

    Gene pairs are *spurious* if their co-detection at least doubles when every segment is expanded by 10 µm, with
    cells resampled to one depth. A reassignment that mixes neighbouring cells raises the co-detection of those pairs.

    Parameters
    ----------
    sdata
        An object on which :func:`spotfield.tl.sparcle` has run, with the points and cells that it used.
    key
        The `key_added` of that run.
    rng
        Seed or generator for the resampling.

    Returns
    -------
    The rows ``segmented``, ``sparcle`` and ``nearest`` (the nearest outline in x and y, cut off where it assigns as
    many molecules as ``sparcle``), with the columns

    ``share_assigned``
        Share of the molecules that have a cell.
    ``spurious_coexpression``
        Mean over the spurious pairs of log2(co-detection / that in the segments). Lower is better. It is missing if no
        pair is spurious, as in a tissue of one type.
    ``n_pairs``
        The number of spurious pairs.
    ``max_distance``
        The cut-off in µm.

    Examples
    --------
    >>> sf.tl.sparcle(sdata)
    >>> sf.metrics.reassignment_report(sdata)
    """
    result = find(sdata, key, "tl.sparcle")
    params, table = result.params, result.table
    keys = params["cells_key"]
    extra = params.get("extra_cells_key")
    slide = Slide(
        sdata,
        result.points,
        ndim=params["ndim"],
        microns_per_unit=params.get("microns_per_unit"),
        genes=params.get("genes"),
    )
    segments = Segments(
        sdata, slide, keys, params.get("cell_column"), nuclear_only=params["nuclear_only"], extra_key=extra
    )
    check_same_inputs(result, segments.record(result.step, params))
    tiles, cells = segments.tiles, segments.cells
    if list(table.obs["cell_id"]) != list(segments.names) or list(table.var_names) != tiles.genes:
        raise ValueError(
            f"{result.table_key!r} no longer has the cells and genes of its input. Run `tl.sparcle` again."
        )
    counts, segmented = sparse.csr_matrix(table.X), sparse.csr_matrix(table.layers["segmented"])
    if not np.isclose(counts.sum() / tiles.gene_totals.sum(), result.model["share_by_iteration"][-1], atol=1e-4):
        raise ValueError(f"{result.table_key!r} no longer holds the counts of its points. Run `tl.sparcle` again.")

    cutoff = max(cutoff_for(tiles, cells, counts.sum(), 2 * params["max_distance"]), 0.0)
    nearest = expanded_counts(tiles, cells, cutoff)
    expanded = expanded_counts(tiles, cells, _EXPANSION)
    scores, n_pairs = spurious_coexpression(segmented, expanded, [counts, nearest], np.random.default_rng(rng))
    return pd.DataFrame(
        {
            "share_assigned": [one.sum() / tiles.gene_totals.sum() for one in (segmented, counts, nearest)],
            "spurious_coexpression": [0.0 if n_pairs else np.nan, *scores],
            "n_pairs": n_pairs,
            "max_distance": [0.0, params["max_distance"], cutoff],
        },
        index=["segmented", "sparcle", "nearest"],
    )
