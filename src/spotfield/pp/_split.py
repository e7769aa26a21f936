"""Several samples in one table."""

from spatialdata import SpatialData

from spotfield._elements.points.derived import split_by_column
from spotfield._elements.store.changes import transaction


def split_samples(sdata: SpatialData, *, column: str, points_key: str | None = None) -> None:
    """Give each sample of one table its own points, as ``tl.ssam(samples=column)`` does.

    Parameters
    ----------
    sdata
        An object with points.
    column
        The column that names each row's sample.
    points_key
        The points, if there are several.

    Returns
    -------
    Adds the lazy points ``{sample}_{points_key}`` for each value of the column.

    Examples
    --------
    >>> sf.pp.split_samples(sdata, column="section")
    """
    with transaction(sdata):
        split_by_column(sdata, points_key, column)
