"""Whether coordinates can be µm. Files and objects are judged by these same rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

USUAL_SCALES = (
    "Usual values: CosMx 0.12028 (prototypes 0.18 or 0.169), Stereo-seq 0.5 or 0.715, Resolve 0.138, G4X 0.3125; "
    "1 if the coordinates are µm already."
)

USUAL_PLANE_SPACINGS = "Usual spacings: MERSCOPE 1.5, CosMx 0.8, Resolve 0.3125."

COSMX_PIXELS = "CosMx coordinates are pixels, whose size differs between instruments"

# No assay comes near this many molecules a µm², and no slide is this many µm wide.
_MAX_DENSITY, _MAX_WIDTH = 500.0, 100_000.0
_SAMPLE_ROWS = 5000
#: A few hand-placed molecules may well sit on whole numbers.
ENOUGH_TO_JUDGE = 200

# In µm, squares of these sides lie within a cell, hold several cells, and hold a stretch of tissue.
_SIDES = (6, 32, 256)
#: Pairs of molecules are counted in this many batches, each in one window.
BATCHES_WITH_PAIRS = 4
_WINDOW, _WINDOW_ROWS, _LEAST_PAIRS = 4096, 200_000, 500
# Even a deep assay has fewer molecules than this in a square pixel.
_MAX_PIXEL_DENSITY = 0.2
# How many bits less alike pairs must get past the middle side; tissues in µm lose far more than this share before it.
_LEAST_CLUSTERING, _MOST_NEAR_SHARE = 0.2, 0.28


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
    """Evenly spaced finite values of one column."""
    sample = values[:: max(1, len(values) // _SAMPLE_ROWS)].astype(float)
    return sample[np.isfinite(sample)]


@dataclass(frozen=True)
class Clues:
    """What some rows tell of their units."""

    n_rows: int
    whole_axes: frozenset[str]
    #: Of x and of y.
    samples: tuple[np.ndarray, ...]
    #: For each of `_SIDES`: the rows counted, their pairs that share a square, and those that share the gene too.
    pairs: np.ndarray

    @classmethod
    def of(cls, axes: Sequence[np.ndarray], genes: np.ndarray | None) -> "Clues":
        """Of x, y and perhaps z. Pairs are counted if the rows' gene codes are given."""
        whole = frozenset(name for name, values in zip("xyz", axes, strict=False) if is_whole(values))
        pairs = np.zeros((3, len(_SIDES))) if genes is None else _count_pairs(axes[0], axes[1], genes)
        return cls(len(axes[0]), whole, (sample_of(axes[0]), sample_of(axes[1])), pairs)

    @classmethod
    def joined(cls, parts: Sequence["Clues"]) -> "Clues":
        return cls(
            sum(part.n_rows for part in parts),
            frozenset.intersection(*(part.whole_axes for part in parts)),
            tuple(np.concatenate([part.samples[axis] for part in parts]) for axis in range(2)),
            np.sum([part.pairs for part in parts], axis=0),
        )

    def why_not_microns(self) -> str | None:
        """Why x and y are plainly not µm."""
        if self.n_rows < ENOUGH_TO_JUDGE or not all(map(len, self.samples)):
            return None
        if {"x", "y"} <= self.whole_axes:
            return "x and y are whole numbers, so they look like pixels (if they are µm, the scale is 1)"
        # The extent of nearly all molecules, which a stray one does not change.
        width, height = (np.ptp(np.quantile(sample, (0.01, 0.99), method="nearest")) for sample in self.samples)
        if 0 < width * height < self.n_rows / _MAX_DENSITY or max(width, height) > _MAX_WIDTH:
            extent = f"{self.n_rows:,} molecules span {width:.4g} by {height:.4g} units"
            return f"{extent}, which cannot be µm (pass 1000 for mm)"
        if _cells_are_too_wide(*self.pairs):
            return f"the molecules form cells over {_SIDES[1]} units wide, so x and y look like pixels"
        return None


def _count_pairs(x: np.ndarray, y: np.ndarray, genes: np.ndarray) -> np.ndarray:
    counts = np.zeros((3, len(_SIDES)))
    if not len(x):
        return counts
    with np.errstate(invalid="ignore"):
        x, y = (values - (float(values[len(values) // 2]) - _WINDOW / 2) for values in (x, y))
    rows = np.flatnonzero((x >= 0) & (x < _WINDOW) & (y >= 0) & (y < _WINDOW) & (genes >= 0))[:_WINDOW_ROWS]
    x, y, genes = (values[rows].astype(np.int64) for values in (x, y, genes))
    for index, side in enumerate(_SIDES):
        square = x // side * _WINDOW + y // side
        counts[:, index] = len(rows), _n_pairs(square), _n_pairs(genes * _WINDOW**2 + square)
    return counts


def _n_pairs(keys: np.ndarray) -> float:
    sizes = np.unique(keys, return_counts=True)[1].astype(float)
    return float((sizes * (sizes - 1)).sum() / 2)


def _cells_are_too_wide(n_rows: np.ndarray, pairs: np.ndarray, same_gene: np.ndarray) -> bool:
    """Two molecules are likelier to be of one gene if they lie in one cell. In pixels, that ends too far out."""
    if (
        not same_gene[0]
        or same_gene[1] < _LEAST_PAIRS
        or 2 * pairs[1] / n_rows[1] / _SIDES[1] ** 2 > _MAX_PIXEL_DENSITY
    ):
        return False
    near, far = -np.diff(np.log2(same_gene / pairs))
    noise = 2 / np.log(2) / np.sqrt(same_gene[0])
    return far > _LEAST_CLUSTERING and near + noise < _MOST_NEAR_SHARE * far
