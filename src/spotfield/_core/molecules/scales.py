"""Whether coordinates can be µm. Files and objects are judged by these same rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

USUAL_SCALES = (
    "Usual values: CosMx 0.12028 (prototypes 0.18 or 0.169), Stereo-seq 0.5 or 0.715, Resolve 0.138; "
    "1 if the coordinates are µm already."
)

USUAL_PLANE_SPACINGS = "Usual spacings: MERSCOPE 1.5, CosMx 0.8, Resolve 0.3125."

COSMX_PIXELS = "CosMx coordinates are pixels, whose size differs between instruments"

# No assay comes near this many molecules a µm², and no slide is this many µm wide.
_MAX_DENSITY, _MAX_WIDTH = 500.0, 100_000.0
_SAMPLE_ROWS = 5000


def check_scale(microns_per_unit: Any) -> list[float]:
    """The argument as one to three numbers."""
    values = np.atleast_1d(microns_per_unit)
    numeric = values.dtype.kind in "iuf" and values.shape in ((1,), (2,), (3,))
    if not (numeric and 0 < values.min() <= values.max() < np.inf):
        raise ValueError(
            f"`microns_per_unit` must be a number above 0, or one for each of x, y and z, not {microns_per_unit!r}."
        )
    return values.astype(float).tolist()


def is_whole(values: np.ndarray) -> bool:
    """Whether every finite value is a whole number."""
    return not any((np.abs(some - np.rint(some)) > 0).any() for some in (values[:99], values))


def sample_of(values: np.ndarray) -> np.ndarray:
    """Enough of one coordinate's finite values for `why_not_microns`."""
    sample = values[:: max(1, len(values) // _SAMPLE_ROWS)].astype(float)
    return sample[np.isfinite(sample)]


def why_not_microns(n_rows: int, samples: Sequence[np.ndarray], *, whole: bool) -> str | None:
    """Why x and y, of which there are `samples` and which may be `whole` numbers, are plainly not µm."""
    if whole:
        return "x and y are whole numbers, so they look like pixels (if they are µm, the scale is 1)"
    # The extent of nearly all molecules, which a stray one does not change.
    width, height = (np.ptp(np.quantile(sample, (0.01, 0.99), method="nearest")) for sample in samples)
    crowded = n_rows > 100 and 0 < width * height < n_rows / _MAX_DENSITY
    if crowded or max(width, height) > _MAX_WIDTH:
        return f"{n_rows:,} molecules span {width:.4g} by {height:.4g} units, which cannot be µm (pass 1000 for mm)"
    return None
