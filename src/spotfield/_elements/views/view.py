"""The part of a slide that a picture shows, read at no more than the picture's resolution."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dask.array as da
import numpy as np

from spotfield._core.geometry.grid import Grid, Window
from spotfield._elements.store.rasters import computed

Zoom = Sequence[float] | None

#: The most pixels along a side of a figure.
MAX_SIDE = 2048


@dataclass(frozen=True)
class View:
    """A rectangle of the slide, in µm."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def of(cls, whole: Sequence[float], zoom: Zoom) -> Self:
        """`zoom`, checked against the box `whole`, or that box itself."""
        if zoom is None:
            return cls(*whole)
        if np.shape(zoom) != (4,) or not (np.isfinite(zoom).all() and zoom[0] < zoom[2] and zoom[1] < zoom[3]):
            raise ValueError(f"`zoom` must be (min x, min y, max x, max y) in µm, not {zoom!r}.")
        if zoom[0] >= whole[2] or zoom[2] <= whole[0] or zoom[1] >= whole[3] or zoom[3] <= whole[1]:
            raise ValueError(
                f"`zoom` lies outside the slide, which spans x {whole[0]:g} to {whole[2]:g} and "
                f"y {whole[1]:g} to {whole[3]:g} µm."
            )
        return cls(*map(float, zoom))

    @classmethod
    def on(cls, grid: Grid, zoom: Zoom) -> Self:
        return cls.of(grid.box(grid.whole), zoom)

    @classmethod
    def around(cls, coords: np.ndarray, zoom: Zoom) -> Self:
        return cls.of([*(coords[:, :2].min(axis=0) - 10), *(coords[:, :2].max(axis=0) + 10)], zoom)

    @property
    def box(self) -> tuple[float, float, float, float]:
        return self.left, self.top, self.right, self.bottom

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def holds(self, coords: np.ndarray) -> np.ndarray:
        x, y = coords[:, 0], coords[:, 1]
        return (x >= self.left) & (x <= self.right) & (y >= self.top) & (y <= self.bottom)

    def window(self, grid: Grid) -> Window:
        """The pixels that the view touches."""
        corners = (np.array([[self.left, self.top], [self.right, self.bottom]]) - grid.origin[:2]) / grid.pixel_size
        left, top = np.floor(corners[0] + 1e-6).clip(0).astype(int).tolist()
        right, bottom = np.minimum(np.ceil(corners[1]), grid.shape[:-3:-1]).astype(int).tolist()
        return Window(top, bottom, left, right)

    def read(
        self, array: Any, grid: Grid, z: float | None, project: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, tuple[float, float, float, float]]:
        """Pixels of a lazy (z,) y, x array and their extent for `imshow`: one plane, or all of them projected."""
        window = self.window(grid)
        step = math.ceil(max(window.shape) / MAX_SIDE)
        array = da.asarray(array)
        if z is not None:
            array = array[plane_at(grid, z)]
        array = array[..., window.top : window.bottom : step, window.left : window.right : step]
        if array.ndim == 3:
            array = array.rechunk({0: -1}).map_blocks(project, drop_axis=0, meta=np.empty((0, 0), array.dtype))
        pixels = computed(array)
        left, top = grid.box(window)[:2]
        height, width = np.multiply(pixels.shape, step * grid.pixel_size)
        return pixels, (left, left + width, top + height, top)


def plane_at(grid: Grid, z: float) -> int:
    """The index of the plane at a height in µm."""
    if grid.ndim == 2:
        raise ValueError("`z` chooses a plane of a 3D result, and this one is 2D. Leave it out, or run with `ndim=3`.")
    low, high = grid.origin[2], grid.origin[2] + grid.planes * grid.pixel_size
    if not low <= z <= high:
        raise ValueError(f"`z` must lie between {low:g} and {high:g} µm, not {z!r}.")
    return min(int((z - low) / grid.pixel_size), grid.planes - 1)
