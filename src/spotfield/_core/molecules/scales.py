"""Whether coordinates can be µm. Files and objects are judged by these same rules."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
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
# A sparse in situ sequencing section has twice this many a µm². With fewer, a cell would hold two molecules.
_MIN_DENSITY = 0.018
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
class PairCounts:
    """Pairs of molecules that share a square, for each of `_SIDES`, in windows of a slide."""

    any_genes: np.ndarray
    same_gene: np.ndarray
    n_rows: int = 0
    #: Summed over those rows, how many rows of the table their partners were sought among.
    n_candidates: float = 0.0

    @classmethod
    def none(cls) -> PairCounts:
        return cls(np.zeros(len(_SIDES)), np.zeros(len(_SIDES)))

    @classmethod
    def count(cls, x: np.ndarray, y: np.ndarray, genes: np.ndarray) -> PairCounts:
        """In the window around the middle row."""
        if not (n_all := len(x)):
            return cls.none()
        with np.errstate(invalid="ignore"):
            x, y = (values - (float(values[n_all // 2]) - _WINDOW / 2) for values in (x, y))
        inside = np.flatnonzero((x >= 0) & (x < _WINDOW) & (y >= 0) & (y < _WINDOW) & (genes >= 0))
        x, y, genes = (values[inside[:_WINDOW_ROWS]].astype(np.int64) for values in (x, y, genes))
        squares = [x // side * _WINDOW + y // side for side in _SIDES]
        any_genes = np.array([_n_pairs(square) for square in squares])
        same_gene = np.array([_n_pairs(genes * _WINDOW**2 + square) for square in squares])
        return cls(any_genes, same_gene, len(x), len(x) * n_all * len(x) / max(len(inside), 1))

    def __add__(self, other: PairCounts) -> PairCounts:
        return PairCounts(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def why_pixels(self, n_all: int) -> str | None:
        """Two molecules are likelier to be of one gene if they lie in one cell. In pixels, that ends too far out."""
        if not self.same_gene[0] or self.same_gene[1] < _LEAST_PAIRS:
            return None
        near, far = -np.diff(np.log2(self.same_gene / self.any_genes))
        partners = 2 * self.any_genes[1] / _SIDES[1] ** 2
        if far < _LEAST_CLUSTERING or partners / self.n_rows > _MAX_PIXEL_DENSITY:
            return None
        noise = 2 / np.log(2) / np.sqrt(self.same_gene[0])
        if near + noise < _MOST_NEAR_SHARE * far:
            return f"the molecules form cells over {_SIDES[1]} units wide"
        # At most: the rows that were not looked at may lie in the same place, or elsewhere.
        if partners * n_all / self.n_candidates < _MIN_DENSITY:
            return f"even the tissue has under {_MIN_DENSITY} molecules a square unit"
        return None


def _n_pairs(keys: np.ndarray) -> float:
    sizes = np.unique(keys, return_counts=True)[1].astype(float)
    return float((sizes * (sizes - 1)).sum() / 2)


@dataclass(frozen=True)
class Clues:
    """What some rows tell of their units."""

    n_rows: int
    whole_axes: frozenset[str]
    #: Of x and of y.
    samples: tuple[np.ndarray, ...]
    pairs: PairCounts

    @classmethod
    def of(cls, axes: Sequence[np.ndarray], genes: np.ndarray | None) -> Clues:
        """Of x, y and perhaps z. Pairs are counted if the rows' gene codes are given."""
        whole = frozenset(name for name, values in zip("xyz", axes, strict=False) if is_whole(values))
        pairs = PairCounts.none() if genes is None else PairCounts.count(axes[0], axes[1], genes)
        return cls(len(axes[0]), whole, (sample_of(axes[0]), sample_of(axes[1])), pairs)

    @classmethod
    def joined(cls, parts: Sequence[Clues]) -> Clues:
        return cls(
            sum(part.n_rows for part in parts),
            frozenset.intersection(*(part.whole_axes for part in parts)),
            tuple(np.concatenate([part.samples[axis] for part in parts]) for axis in range(2)),
            sum((part.pairs for part in parts), PairCounts.none()),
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
        reason = self.pairs.why_pixels(self.n_rows)
        return reason and f"{reason}, so x and y look like pixels"
