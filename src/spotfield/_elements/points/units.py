"""What the points' own coordinates are in µm, and when they cannot be taken as µm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from spatialdata import SpatialData

from spotfield._core.molecules.scales import (
    COSMX_PIXELS,
    USUAL_PLANE_SPACINGS,
    USUAL_SCALES,
    check_scale,
    why_not_microns,
)
from spotfield._elements.store.frame import matrices
from spotfield._elements.store.lookup import results
from spotfield._elements.store.notes import notes
from spotfield._elements.store.record import Record
from spotfield._settings import logger

# A few hand-placed molecules may well sit on whole numbers.
_ENOUGH_TO_JUDGE = 200


@dataclass(frozen=True)
class Units:
    """µm per unit on x, y and z."""

    scale: tuple[float, ...]
    stated: str  # the axes whose scale the user or the file's format gave

    @property
    def as_argument(self) -> float | list[float] | None:
        """The `microns_per_unit` that gives these units again."""
        if not self.stated:
            return None
        return list(self.scale[: len(self.stated)])

    def check(self, whole_axes: set[str], n_rows: int, samples: Sequence[np.ndarray]) -> None:
        """Refuse coordinates that were assumed to be µm and plainly are not. `samples` are of x and y."""
        if n_rows < _ENOUGH_TO_JUDGE:
            return
        if not self.stated and (reason := why_not_microns(n_rows, samples, whole={"x", "y"} <= whole_axes)):
            raise _scale_needed(reason)
        if "z" in whole_axes and "z" not in self.stated:
            x, y, _ = self.scale
            raise ValueError(
                "Every z is a whole number, so it looks like a plane index. For `ndim=3` give one scale an axis, "
                f"`microns_per_unit=({x:g}, {y:g}, spacing)`. {USUAL_PLANE_SPACINGS}"
            )


def _scale_needed(reason: str) -> ValueError:
    return ValueError(f"The points need a scale: {reason}. Pass `microns_per_unit`. {USUAL_SCALES}")


def _used_before(sdata: SpatialData, keys: list[str]) -> list[float] | None:
    uses = [one for one in results(sdata) if set(keys) <= set(one.points) and "microns_per_unit" in one.params]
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


def resolve(sdata: SpatialData, keys: list[str], given: float | Sequence[float] | None, ndim: int) -> Units:
    """The units of points: as given, else as an earlier step was given, else as the reader marked them."""
    if given is None:
        given = _used_before(sdata, keys)
        if given is not None and set(given) != {1}:
            logger.info(f"Taking `microns_per_unit={given}` from an earlier step")
    if given is None:
        marked = min(("".join(notes(sdata, "microns").get(key, "")) for key in keys), key=len)
        if not marked and "x_global_px" in sdata.points[keys[0]].columns:
            raise _scale_needed(COSMX_PIXELS)
        return Units((1.0, 1.0, 1.0), marked)
    values = check_scale(given)
    x, y, z = np.resize(values, 3).tolist()
    return Units((x, y, z), "xyz" if len(values) == 3 else "xy")
