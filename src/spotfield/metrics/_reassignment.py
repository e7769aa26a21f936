from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.cells.baseline import Baseline, f1_score, sample_squares
from spotfield._core.cells.coexpression import spurious_coexpression
from spotfield._core.geometry.hulls import centres_of
from spotfield._core.runtime.tasks import run
from spotfield._elements.points.slide import Slide, partitions
from spotfield._elements.segmentation.segments import Segments
from spotfield._elements.store.freshness import check_same_inputs
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.results import find
from spotfield._settings import logger

_EXPANSION = 10.0


def reassignment_report(
    sdata: SpatialData,
    *,
    key: str = "sparcle",
    whole_cells_key: str | Sequence[str] | None = None,
    rng: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Say whether a reassignment beat giving each transcript to the nearest cell. It needs no truth.

    Gene pairs are *spurious* if their co-detection at least doubles when every segment is expanded by 10 µm, with
    cells resampled to one depth. A reassignment that mixes neighbouring cells raises the co-detection of those pairs.

    Parameters
    ----------
    sdata
        An object on which :func:`spotfield.tl.sparcle` has run, with the points and cells that it used.
    key
        The `key_added` of that run.
    whole_cells_key
        Shapes or labels of whole cells, to score a reassignment from nuclei against. By default ``cell_boundaries``
        for a run on ``nucleus_boundaries`` (and so for labels), or the segmentation itself after `nuclear_only`.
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
    ``margin_of_error``
        Half the 95% interval of its difference from ``nearest``, by a jackknife over cells.
    ``n_pairs``
        The number of spurious pairs.
    ``max_distance``
        The cut-off in µm.
    ``f1``
        Only with whole cells: F1 over the dangling transcripts. It takes those outside whole cells for nobody's, and
        favours ``nearest`` if the cells are expanded nuclei.

    ``attrs["verdict"]`` says the result in words, which are also logged.

    Examples
    --------
    >>> sf.tl.sparcle(sdata)
    >>> sf.metrics.reassignment_report(sdata).attrs["verdict"]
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
    whole_cells = _whole_cells(sdata, params, whole_cells_key)
    segments = Segments(
        sdata, slide, keys, params.get("cell_column"), nuclear_only=params["nuclear_only"], extra_key=extra
    )
    check_same_inputs(result, segments.record(result.step, params))
    tiles, cells = segments.tiles, segments.cells
    if table.obs["cell_id"].tolist() != segments.names.tolist() or list(table.var_names) != tiles.genes:
        raise ValueError(
            f"{result.table_key!r} no longer has the cells and genes of its input. Run `tl.sparcle` again."
        )
    counts, segmented = sparse.csr_array(table.X), sparse.csr_array(table.layers["segmented"])
    if not np.isclose(counts.sum() / tiles.gene_totals.sum(), result.model["share_by_iteration"][-1], atol=1e-4):
        raise ValueError(f"{result.table_key!r} no longer holds the counts of its points. Run `tl.sparcle` again.")

    shares = [one.sum() / tiles.gene_totals.sum() for one in (segmented, counts)]
    squares = sample_squares(tiles, centres_of(segments.hulls[np.diff(segmented.indptr) > 0]))
    baseline = Baseline(tiles, cells, squares, max(params["max_distance"], _EXPANSION))
    counts, segmented = counts[baseline.cells], segmented[baseline.cells]
    cutoff = baseline.cutoff_for(counts.sum())
    nearest, expanded = baseline.counts(cutoff), baseline.counts(_EXPANSION)
    scores = spurious_coexpression(segmented, expanded, [counts, nearest], np.random.default_rng(rng))
    report = pd.DataFrame(
        {
            "share_assigned": [*shares, shares[1] * nearest.sum() / counts.sum()],
            "spurious_coexpression": [0.0 if scores.n_pairs else np.nan, *scores.means],
            "margin_of_error": [np.nan, scores.margins[0], np.nan],
            "n_pairs": scores.n_pairs,
            "max_distance": [0.0, params["max_distance"], cutoff],
        },
        index=["segmented", "sparcle", "nearest"],
    )
    if whole_cells and (whole_cells_key is not None or result.elements[1] in sdata.points):
        nearest = baseline.by_row(cutoff)
        ours = _cells_of_rows(sdata, result.elements[1], nearest.index.to_numpy(), segments)
        del segments, tiles  # two sorted copies of a whole slide should not be in memory together
        whole = Segments(sdata, slide, *whole_cells)
        truth = (
            nearest["segmented"].to_numpy(),
            Baseline(whole.tiles, whole.cells, squares, 0).by_row(0)["cell"].to_numpy(),
        )
        report["f1"] = [0.0, f1_score(ours, *truth), f1_score(nearest["cell"].to_numpy(), *truth)]
    report.attrs["verdict"] = _verdict(report)
    logger.info(f"metrics.reassignment_report: {report.attrs['verdict']}")
    return report


def _whole_cells(
    sdata: SpatialData, params: dict, key: str | Sequence[str] | None
) -> tuple[list[str], str | None] | None:
    """The elements or the column that hold the whole cells, if the run was from nuclei and the slide has them."""
    if key is not None:
        return resolve(key, [*sdata.shapes, *sdata.labels], [], "whole_cells_key"), None
    keys = list(params["cells_key"])
    twins = [name.replace("nucleus_", "cell_") for name in keys if "nucleus_" in name]
    if twins and all(name in sdata.shapes or name in sdata.labels for name in twins):
        return twins, None
    if params["nuclear_only"] and not twins and params.get("cell_column") != "nucleus_id":
        return keys, params.get("cell_column")
    return None


def _cells_of_rows(sdata: SpatialData, key: str, rows: np.ndarray, segments: Segments) -> np.ndarray:
    """The cell that the points `key` give to each of these sorted rows, or -1."""
    first, found = 0, []
    for frame in run(partitions(sdata.points[key], ["sparcle_cell"]) if key in sdata.points else []):
        inside = rows[(rows >= first) & (rows < first + len(frame))] - first
        found.append(segments.names.get_indexer(frame["sparcle_cell"].iloc[inside]))
        first += len(frame)
    if first != sum(batch.n_rows for batch in segments.tiles.batches):
        raise ValueError(f"{key!r} no longer holds every row of its input. Run `tl.sparcle` again.")
    return np.concatenate(found)


def _verdict(report: pd.DataFrame) -> str:
    ours, nearest = report.loc["sparcle"], report.loc["nearest"]
    difference, margin = ours["spurious_coexpression"] - nearest["spurious_coexpression"], ours["margin_of_error"]
    words = "No gene pair tells neighbouring cells apart on this slide, so their purity cannot be compared."
    if ours["n_pairs"]:
        outcome = "gave cleaner cells than" if difference < 0 else "gave less clean cells than"
        words = (
            f"Reassignment {outcome if abs(difference) > margin else 'cannot be told apart from'} the nearest cell on "
            f"this slide: spurious co-expression differs by {difference:+.2f} ± {margin:.2f} (log2, 95% interval, "
            f"{ours['n_pairs']:,.0f} gene pairs)."
        )
    if "f1" in report:
        words += f" Against the whole cells its F1 is {ours['f1']:.3f}, and the nearest cell's is {nearest['f1']:.3f}."
    return words
