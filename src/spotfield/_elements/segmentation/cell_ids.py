"""Cell ids as users have them: as text, without the markers for "no cell", and each naming one place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from spotfield._core.runtime.checks import listed
from spotfield._elements.points.batches import as_text

_NO_CELL = r"(?i)|-1|unassigned|none|nan|na|<na>|null|c_\d+_\d+_0"

#: Ids are grouped in squares of this side in µm, to see whether the places of one id hang together.
PATCH = 64.0
_WIDEST_GAP = 50.0
_WIDEST_CELL, _WIDEST_USUAL_CELL = 1000.0, 150.0
_EXTREMES = {"x0": "min", "y0": "min", "x1": "max", "y1": "max"}


def as_ids(values: Any) -> pd.Index:
    """Distinct or few values as text. Whole floats, which is how pandas reads integers with gaps, lose their ".0"."""
    values = pd.Index(values)
    if isinstance(values, pd.CategoricalIndex):
        values = pd.Index(np.asarray(values))
    if values.dtype.kind == "f":
        numbers = values.to_numpy(na_value=np.nan)
        if np.abs(numbers[~np.isnan(numbers)]).max(initial=0) > 2 ** (np.finfo(numbers.dtype).nmant + 1):
            raise ValueError(
                "The cell ids are floating-point numbers too long to be exact, so different cells may share one. "
                "Read them again as text or integers, for example with `dtype={'cell_id': str}`."
            )
        return values.astype(str).str.removesuffix(".0").fillna("")
    if values.dtype == object:
        return pd.Index([as_text(value) for value in values], dtype=str)
    return values.astype(str).fillna("")


def means_no_cell(ids: pd.Index | pd.Series) -> np.ndarray:
    """Which ids are a vendor's marker for an unassigned molecule. Whether 0 is one takes a look at its places."""
    return np.asarray(ids.str.fullmatch(_NO_CELL), bool)


def boxes_by(places: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Merge rows of x0, y0, x1, y1 that agree in `keys`."""
    return places.groupby(list(keys), sort=False, as_index=False).agg(_EXTREMES)


def spans(boxes: pd.DataFrame) -> np.ndarray:
    """The longer side of each box."""
    return np.maximum(boxes["x1"] - boxes["x0"], boxes["y1"] - boxes["y0"]).to_numpy()


def scattered(places: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """The ids whose boxes, grouped by `keys`, have a gap between them that no cell has."""
    group = places.groupby(list(keys), sort=False).ngroup().to_numpy()
    apart = np.zeros(len(places), bool)
    for axis in "xy":
        # Each group gets a stretch of the axis to itself, so that one running maximum serves all.
        low, high = (places[axis + end].to_numpy(float) + group * 1e7 for end in "01")
        order = np.argsort(low)
        gaps = low[order][1:] - np.maximum.accumulate(high[order])[:-1]
        apart[order[1:]] |= (gaps > _WIDEST_GAP) & (np.diff(group[order]) == 0)
    return places["id"][apart].drop_duplicates()


def spanning(bounds: np.ndarray) -> np.ndarray:
    """Which rows of x0, y0, x1, y1 are far too large to be a cell among the others."""
    sides = bounds[:, 2:] - bounds[:, :2]
    if len(bounds) < 3:
        return sides.max(axis=1, initial=0) > _WIDEST_CELL
    whole = bounds[:, 2:].max(axis=0) - bounds[:, :2].min(axis=0)
    longest = sides.max(axis=1)
    widest = np.clip(25 * np.median(longest), 400, _WIDEST_CELL)
    return (longest > widest) | ((sides > 0.6 * whole).all(axis=1) & (longest > max(4 * np.median(longest), 40)))


def check_sizes(bounds: np.ndarray, ids: Sequence[str], source: str) -> None:
    """Refuse cells that cannot be cells."""
    if len(bounds) and (usual := np.median((bounds[:, 2:] - bounds[:, :2]).max(axis=1))) > _WIDEST_USUAL_CELL:
        raise ValueError(
            f"The cells of {source} are typically {usual:,.0f} µm across. Check `microns_per_unit` and the "
            "transformations, and that the ids do not start again in each field of view."
        )
    if (large := spanning(bounds)).any():
        raise ValueError(
            f"In {source}, {listed(np.asarray(ids)[large])} spans much of the slide, so it is not a cell. "
            "Remove it, or set it to the background."
        )


def refuse_scattered(ids: pd.Series, source: str) -> None:
    """Refuse ids that name several places."""
    if len(ids):
        raise ValueError(
            f"In {source}, the ids {listed(sorted(ids.astype(str)), 5)} each occur in places more than "
            f"{_WIDEST_GAP:g} µm apart. "
            "If ids start again in each field of view, make them unique or give the points a column 'fov'. "
            "If the coordinates are not µm, pass `microns_per_unit`."
        )
