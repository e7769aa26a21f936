"""What the points' own coordinates are in µm, and when they cannot be taken as µm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from spatialdata import SpatialData

from spotfield._core.molecules.scales import (
    COSMX_PIXELS,
    ENOUGH_TO_JUDGE,
    USUAL_PLANE_SPACINGS,
    USUAL_SCALES,
    Clues,
    check_scale,
)
from spotfield._elements.store.frame import matrices
from spotfield._elements.store.lookup import results
from spotfield._elements.store.notes import notes
from spotfield._elements.store.record import Record
from spotfield._settings import logger

# No CosMx has pixels this small, in µm.
_SMALLEST_PIXEL = 0.05


@dataclass(frozen=True)
class LengthUnits:
    """µm per unit on x, y and z."""

    scale: tuple[float, ...]
    stated: str  # the axes whose scale the user or the file's format gave

    @property
    def as_argument(self) -> float | list[float] | None:
        """The `microns_per_unit` that gives these units again."""
        if not self.stated:
            return None
        return list(self.scale[: len(self.stated)])

    def check(self, clues: Clues, units_per_pixel: np.ndarray) -> None:
        """Refuse a scale that is plainly wrong. `units_per_pixel` has estimates, if the points have CosMx's pixels."""
        per_pixel = np.median(units_per_pixel) if len(units_per_pixel) else np.nan
        if not self.stated and (reason := COSMX_PIXELS if 0.9 < per_pixel < 1.1 else clues.why_not_microns()):
            raise ValueError(f"The points need a scale: {reason}. Pass `microns_per_unit`. {USUAL_SCALES}")
        if per_pixel * self.scale[0] < _SMALLEST_PIXEL < per_pixel < 0.9:
            raise ValueError(
                f"x and y are µm already: they are {per_pixel:.3g} times the CosMx pixels that the points also hold. "
                "Pass `microns_per_unit=1`."
            )
        if "z" in clues.whole_axes and "z" not in self.stated and clues.n_rows >= ENOUGH_TO_JUDGE:
            x, y, _ = self.scale
            raise ValueError(
                "Every z is a whole number, so it looks like a plane index. For `ndim=3` give one scale an axis, "
                f"`microns_per_unit=({x:g}, {y:g}, spacing)`. {USUAL_PLANE_SPACINGS}"
            )


def _used_before(sdata: SpatialData, keys: list[str]) -> list[float] | None:
    uses = [one for one in results(sdata, keys[0]) if set(keys) <= set(one.points) and "microns_per_unit" in one.params]
    # A density comes first, as it also says where the points then lay.
    uses.sort(key=lambda one: not one.geometry)
    if uses and uses[0].geometry:
        _check_not_converted(sdata, keys[0], uses[0])
    return next(filter(None, (one.params["microns_per_unit"] for one in uses)), None)


def _check_not_converted(sdata: SpatialData, key: str, density: Record) -> None:
    """`spatialdata.transform` puts points in the units of a coordinate system, and the earlier scale is then wrong."""
    before = np.sqrt(np.prod((density.params["microns_per_unit"] or [1, 1])[:2]))
    frame = density.geometry["frame"]
    for system, matrix in matrices(sdata.points[key]).items():
        if system in frame and np.allclose(matrix[:2, :2], np.eye(2)):
            now = abs(np.linalg.det(np.array(frame[system])[:2, :2])) ** -0.5
            if not np.isclose(now, before):
                raise ValueError(
                    f"A unit of the points {key!r} was {before:.6g} µm, but they seem to have been transformed to "
                    f"{system!r}, where it is {now:.6g} µm. Say which is right with `microns_per_unit`."
                )


def resolve(sdata: SpatialData, keys: list[str], given: float | Sequence[float] | None, ndim: int) -> LengthUnits:
    """The units of points: as given, else as an earlier step was given, else as the reader marked them."""
    if given is None:
        given = _used_before(sdata, keys)
        if given is not None and set(given) != {1}:
            logger.info(f"Taking `microns_per_unit={given}` from an earlier step")
    if given is None:
        marked = min(("".join(notes(sdata, "microns").get(key, "")) for key in keys), key=len)
        return LengthUnits((1.0, 1.0, 1.0), marked)
    values = check_scale(given)
    x, y, z = np.resize(values, 3).tolist()
    return LengthUnits((x, y, z), "xyz" if len(values) == 3 else "xy")
