"""Regular grids in µm. Coordinates run x, y, z; array axes run z, y, x."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from spotfield._core.runtime.kernels import kernel

MAX_PIXELS = 2_000_000_000


class Window(NamedTuple):
    """A rectangle of pixels, through all z planes."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[Any, slice, slice]:
        """Selects the window from an array whose last axes are y and x."""
        return ..., slice(self.top, self.bottom), slice(self.left, self.right)

    def grown(self, margin: int) -> Window:
        return Window(self.top - margin, self.bottom + margin, self.left - margin, self.right + margin)

    def within(self, outer: Window) -> Window:
        """The same pixels, counted from the corner of `outer`."""
        return Window(self.top - outer.top, self.bottom - outer.top, self.left - outer.left, self.right - outer.left)

    def split(self, side: int) -> Iterator[Window]:
        """Squares of at most `side` pixels, row by row."""
        for top, left in itertools.product(range(self.top, self.bottom, side), range(self.left, self.right, side)):
            yield Window(top, min(top + side, self.bottom), left, min(left + side, self.right))


@dataclass(frozen=True)
class Grid:
    """Square pixels or cubic voxels. Pixel j covers ``[origin + j * pixel_size, origin + (j + 1) * pixel_size)``."""

    origin: tuple[float, ...]  # lower corner: x, y(, z)
    pixel_size: float
    shape: tuple[int, ...]  # (z,) y, x

    @classmethod
    def covering(cls, low: np.ndarray, high: np.ndarray, pixel_size: float, margin: float = 0.0) -> Grid:
        """The smallest grid with edges at multiples of `pixel_size` around a box, with a margin in x and y."""
        margins = np.array([margin, margin, 0.0])[: len(low)]
        first = np.floor((low - margins) / pixel_size)
        counts = np.floor((high + margins) / pixel_size) - first + 1
        if counts.prod() > MAX_PIXELS:
            extent = " × ".join(f"{side:,.0f}" for side in high - low)
            raise ValueError(
                f"{extent} µm in pixels of {pixel_size:g} µm is {counts.prod():.1e} pixels, past the limit of "
                f"{MAX_PIXELS:.0e}. Check `microns_per_unit`, or choose a larger `pixel_size`."
            )
        return cls(tuple((first * pixel_size).tolist()), float(pixel_size), tuple(int(n) for n in counts[::-1]))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Grid:
        return cls(tuple(stored["origin"]), stored["pixel_size"], tuple(stored["shape"]))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def planes(self) -> int:
        """The number of z planes; 1 in 2D."""
        return self.shape[0] if self.ndim == 3 else 1

    @property
    def whole(self) -> Window:
        return Window(0, self.shape[-2], 0, self.shape[-1])

    @property
    def matrix(self) -> np.ndarray:
        """The 4 × 4 affine from pixel corners (x, y, z, 1) to µm."""
        matrix = np.eye(4)
        axes = np.arange(self.ndim)
        matrix[axes, axes] = self.pixel_size
        matrix[axes, 3] = self.origin
        return matrix

    def box(self, window: Window) -> tuple[float, float, float, float]:
        """A window's edges in µm: min x, min y, max x, max y."""
        (x, y), size = self.origin[:2], self.pixel_size
        return x + window.left * size, y + window.top * size, x + window.right * size, y + window.bottom * size

    def centres(self, indices: np.ndarray) -> np.ndarray:
        """The coordinates of pixels given as rows of array indices."""
        return (indices[:, ::-1] + 0.5) * self.pixel_size + self.origin

    def indices(self, coords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which coordinates lie on the grid, and for those the rows of array indices."""
        position = np.floor((coords[:, : self.ndim] - self.origin) / self.pixel_size)[:, ::-1]
        inside = ((position >= 0) & (position < self.shape)).all(axis=1)
        return inside, position[inside].astype(np.intp)


@dataclass(frozen=True)
class Raster:
    """An array on a grid."""

    grid: Grid
    data: np.ndarray

    def at(self, coords: np.ndarray) -> np.ndarray:
        """The value under each coordinate; 0 off the grid."""
        inside, indices = self.grid.indices(coords)
        values = np.zeros(len(coords), self.data.dtype)
        values[inside] = self.data[tuple(indices.T)]
        return values


@kernel
def _count(labels: np.ndarray, counts: np.ndarray) -> None:
    for index in range(len(labels)):
        counts[index & 3, labels[index]] += 1


def count_labels(labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Pixels of each label from 0 to `n_classes`. `bincount` would copy a whole slide as int64."""
    counts = np.zeros((4, n_classes + 1), np.int64)  # runs of one label would wait on a single counter
    _count(labels.ravel(), counts)
    return counts.sum(axis=0)
