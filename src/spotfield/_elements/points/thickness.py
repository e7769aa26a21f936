"""Whether a tissue is too thick to be seen from above."""

import numpy as np
import pandas as pd

from spotfield._core.runtime.tasks import run, task
from spotfield._elements.points.slide import Slide, partitions

# Molecules in a column of this side are compared, since a whole section may be tilted. Both are µm.
_COLUMN, _THICKEST_SECTION = 25.0, 40.0
_SAMPLE_ROWS = 50_000


def check_flat(slide: Slide) -> None:
    """Refuse to ignore z unasked where cells lie in several layers, which would all get one type."""
    key, points = next(iter(slide.points.items()))
    if len(slide.axes[key]) < 3:
        return
    (thickness,) = run([task(_thickness, partitions(points, slide.axes[key])[0], scale=slide.units.scale)])
    if thickness > _THICKEST_SECTION:
        raise ValueError(
            f"The molecules of {key!r} lie about {thickness:,.0f} µm deep, which is several layers of cells. Pass "
            "`ndim=3`, or `ndim=2` if z is in other units or is to be ignored."
        )


def _thickness(frame: pd.DataFrame, scale: tuple[float, ...]) -> float:
    rows = np.random.default_rng(0).choice(len(frame), min(len(frame), _SAMPLE_ROWS), replace=False)
    coords = frame.iloc[rows].to_numpy(float, na_value=np.nan) * scale
    coords = coords[np.isfinite(coords).all(axis=1)]
    columns = np.floor(coords[:, :2] / _COLUMN) @ (1, 2**20)
    order = np.argsort(columns, kind="stable")
    steps = np.abs(np.diff(coords[order, 2]))[np.diff(columns[order]) == 0]
    # Two depths drawn evenly differ by a third of the range on average.
    return 3 * float(steps.mean()) if len(steps) >= 50 else 0.0
