"""A block of pixels with channels last, and its Gaussian blur."""

import math
from functools import cache

import numpy as np

from spotfield._core.geometry.grid import Grid, Window
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, SPARE, buffer, load, multiply_add, splat, store

_STRIP = 16 * LANES


@cache
def gaussian_weights(sigma: float, reach: float) -> np.ndarray:
    """Weights that sum to 1, out to `reach` standard deviations."""
    radius = max(int(np.ceil(reach * sigma - 0.5)), 0)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(sigma, 1e-3)) ** 2)
    return (weights / weights.sum()).astype(np.float32)


@kernel
def _convolve(
    source: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    first_tap: int,
    tap_step: int,
    start: int,
    length: int,
    n_lines: int,
    line_step: int,
) -> None:
    # In strips, so that the lines which a vertical pass reads again are still in the first-level cache.
    strip = _STRIP if tap_step >= line_step else length
    for strip_start in range(0, length, strip):
        for line in range(n_lines):
            line_start = start + line * line_step
            for at in range(line_start + strip_start, line_start + min(strip_start + strip, length), 4 * LANES):
                a = b = c = d = splat(0.0)
                tap = at + first_tap * tap_step
                for index in range(len(weights)):
                    weight = splat(weights[index])
                    a = multiply_add(weight, load(source, tap), a)
                    b = multiply_add(weight, load(source, tap + LANES), b)
                    c = multiply_add(weight, load(source, tap + 2 * LANES), c)
                    d = multiply_add(weight, load(source, tap + 3 * LANES), d)
                    tap += tap_step
                store(target, at, a)
                store(target, at + LANES, b)
                store(target, at + 2 * LANES, c)
                store(target, at + 3 * LANES, d)


@kernel
def _pixels(
    coords: np.ndarray, origin: np.ndarray, pixel_size: float, factor: int, window: Window, planes: int
) -> np.ndarray:
    top, left, height, width = window.top, window.left, window.bottom - window.top, window.right - window.left
    pixels = np.empty(len(coords), np.int32)
    inverse = 1 / (pixel_size * factor)
    for row in range(len(coords)):
        x = min(max(int(np.floor((coords[row, 0] - origin[0]) * inverse)) - left, 0), width - 1)
        y = min(max(int(np.floor((coords[row, 1] - origin[1]) * inverse)) - top, 0), height - 1)
        z = min(max(int((coords[row, 2] - origin[2]) / pixel_size), 0), planes - 1) if coords.shape[1] == 3 else 0
        pixels[row] = (z * height + y) * width + x
    return pixels


class Canvas:
    """Lays a window's pixels out in flat buffers, and hands the same buffers out for one window after another.

    Its pixels are `factor` of the grid's wide, and as deep as the grid's.
    """

    def __init__(self, grid: Grid, factor: int = 1) -> None:
        self.grid, self.factor = grid, factor
        self._buffers: dict[tuple[str, int], np.ndarray] = {}
        self.move(Window(0, 0, 0, 0))

    def move(self, window: Window) -> None:
        self.window = window
        self.shape = (self.grid.planes, *window.shape)

    def rows(self, name: str, n_rows: int, channels: int, *, clear: bool = True) -> np.ndarray:
        """A (row, channel) array."""
        size, flat = n_rows * channels, self._buffers.get((name, channels))
        if flat is None or len(flat) < size + SPARE:
            flat = self._buffers[name, channels] = buffer(size + size // 4)
        elif clear:
            flat[:size].view(np.uint8).fill(0)
        return flat[:size].reshape(n_rows, channels)

    def layer(self, name: str, channels: int = 1, *, clear: bool = False) -> np.ndarray:
        """A (z, y, x, channel) array. It holds whatever it last held unless cleared."""
        return self.rows(name, math.prod(self.shape), channels, clear=clear).reshape(*self.shape, channels)

    def pixels(self, coords: np.ndarray) -> np.ndarray:
        """The flat pixel of each molecule in the window."""
        grid = self.grid
        return _pixels(coords, np.array(grid.origin), grid.pixel_size, self.factor, self.window, grid.planes)

    def blur(
        self, source: np.ndarray, target: np.ndarray, weights: np.ndarray, margin: int, deep: np.ndarray | None = None
    ) -> None:
        """Blur into `target`, which may be `source`. Only pixels at least `margin` from the x and y edges are right.

        `margin` is at least the kernel's radius. Along z the weights are `deep`, if given, and beyond the first and
        last plane there are no molecules.
        """
        planes, height, width, channels = source.shape
        radius, line = len(weights) // 2, width * channels
        plane, inner = height * line, (width - 2 * margin) * channels
        scratch = self.layer("scratch", channels)

        def along(
            source: np.ndarray, target: np.ndarray, taps: np.ndarray, first: int, step: int, z: int, top: int
        ) -> None:
            start = z * plane + top * line + margin * channels
            _convolve(source.ravel(), target.ravel(), taps, first, step, start, inner, height - 2 * top, line)

        flat = target if self.grid.ndim == 2 else self.layer("planes", channels)
        for z in range(planes):
            along(source, scratch, weights, -radius, channels, z, margin - radius)
            along(scratch, flat, weights, -radius, line, z, margin)
        deep = weights if deep is None else deep
        for z in range(planes if self.grid.ndim == 3 else 0):
            centre = len(deep) // 2
            below, above = min(centre, z), min(centre, planes - 1 - z)
            along(flat, target, deep[centre - below : centre + above + 1], -below, plane, z, margin)
