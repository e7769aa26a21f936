"""What goes into an analysis."""

from collections.abc import Sequence

import pandas as pd
from spatialdata import SpatialData

from spotfield._elements.maps.fields import known_fields
from spotfield._elements.points.slide import Slide, left_out
from spotfield._elements.store.keys import resolve_points


def input_summary(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    microns_per_unit: float | Sequence[float] | None = None,
) -> pd.Series:
    """Count the molecules that are analysed and the rows that are left out.

    Parameters
    ----------
    sdata
        An object with a points element.
    points_key, microns_per_unit
        As in :func:`~spotfield.pp.density`. If that has run on these points, its choice of genes and axes applies.

    Returns
    -------
    Whole numbers: rows, molecules, genes, the extent in µm, and the rows left out for each reason that occurs.

    Examples
    --------
    >>> sf.get.input_summary(sdata)
    """
    keys = resolve_points(sdata, points_key)
    field = next((one for one in known_fields(sdata).values() if one.points == keys), None)
    if field is None or microns_per_unit is not None:
        tiles = Slide(sdata, keys, microns_per_unit=microns_per_unit).tiles()
    else:
        tiles = field.slide(sdata).tiles()
    summary = {
        "rows": sum(batch.n_rows for batch in tiles.batches),
        "molecules analysed": tiles.n_molecules,
        "genes": len(tiles.genes),
        **dict(zip(("width (µm)", "height (µm)", "depth (µm)"), tiles.high - tiles.low, strict=False)),
        **{f"left out: {reason}": count for reason, count in left_out(tiles).items()},
    }
    return pd.Series(summary, name="input").round().astype(int)
