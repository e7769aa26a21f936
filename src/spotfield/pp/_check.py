from collections.abc import Sequence

from spatialdata import SpatialData

from spotfield._elements.points.derived import reading_bins
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.choice import resolve_cells
from spotfield._elements.segmentation.segments import Segments


@reading_bins
def check_segmentation(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    cells_key: str | Sequence[str] | None = None,
    cell_column: str | None = None,
    nuclear_only: bool = False,
    microns_per_unit: float | Sequence[float] | None = None,
) -> None:
    """Refuse a segmentation that does not belong to the molecules, and name the scale, flip, swap or shift that fits.

    Every step that joins cells with molecules begins with this check. Call it to know before other long work starts.
    It reads the molecules once.

    Parameters
    ----------
    sdata
        The object, which is not changed.
    points_key, cells_key, cell_column, nuclear_only, microns_per_unit
        As in :func:`count_transcripts`.

    Raises
    ------
    ValueError
        If the two do not fit.

    Examples
    --------
    >>> sf.pp.check_segmentation(sdata, cells_key="nucleus_boundaries")
    """
    slide = Slide(sdata, points_key, microns_per_unit=microns_per_unit)
    Segments(sdata, slide, *resolve_cells(sdata, slide, cells_key, cell_column), nuclear_only=nuclear_only)
