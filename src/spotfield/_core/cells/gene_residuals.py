"""Cells are not ellipses. A cell reaches further where nearby molecules fit it better than its ellipse expects."""

import numpy as np

from spotfield._core.cells.candidates import Points
from spotfield._core.cells.ellipses import Bodies
from spotfield._core.runtime.kernels import kernel

_PIXELS_PER_RADIUS, _SIDE = 4.0, 28
_KERNEL = np.array([0.3, 0.75, 1.0, 0.75, 0.3], np.float32)
# Log odds for each unit of mean residual, and the molecules of no opinion among which that mean is taken.
_STRENGTH, _ABSTAINING = 9.0, 8.0


def votes(bodies: Bodies, points: Points, total: np.ndarray, all_spatial: np.ndarray, radius: float) -> np.ndarray:
    """By pair, a factor on the rate. The residual of a molecule is its share with its gene less its share without."""
    pairs = bodies.starts, bodies.point, bodies.spatial, bodies.rate
    places = points.x, points.y, points.weight, total, all_spatial
    residuals = _mean_residuals(pairs, places, bodies.centres, _PIXELS_PER_RADIUS / radius, _ABSTAINING)
    return np.exp((np.float32(_STRENGTH) * residuals).clip(-4, 4))


@kernel(fastmath=True, error_model="numpy")
def _mean_residuals(pairs: tuple, places: tuple, centres: np.ndarray, scale: float, abstaining: float) -> np.ndarray:
    starts, point, spatial, rate = pairs
    x, y, weight, total, all_spatial = places
    means, pixels = np.zeros(len(point), np.float32), np.empty(len(point), np.uint32)
    # Each pixel holds a sum of residuals and a sum of weights. Two pixels around the edge stay empty.
    line = 2 * _SIDE
    canvas, across = np.zeros(line * _SIDE, np.float32), np.zeros(line * _SIDE, np.float32)
    for cell in range(len(centres)):
        canvas[:] = 0
        for j in range(starts[cell], starts[cell + 1]):
            i = point[j]
            column = min(max(int((x[i] - centres[cell, 0]) * scale + _SIDE / 2), 2), _SIDE - 3)
            row = min(max(int((y[i] - centres[cell, 1]) * scale + _SIDE / 2), 2), _SIDE - 3)
            pixels[j], means[j] = (
                row * line + 2 * column,
                weight[i] * (rate[j] / total[i] - spatial[j] / all_spatial[i]),
            )
            canvas[pixels[j]] += means[j]
            canvas[pixels[j] + 1] += weight[i]
        _blur(canvas, across, 2)
        _blur(across, canvas, line)
        for j in range(starts[cell], starts[cell + 1]):
            means[j] = (canvas[pixels[j]] - means[j]) / (canvas[pixels[j] + 1] - weight[point[j]] + abstaining)
    return means


@kernel(fastmath=True)
def _blur(source: np.ndarray, target: np.ndarray, stride: int) -> None:
    inner = target[2 * stride : len(target) - 2 * stride]
    inner[:] = 0
    for tap in range(len(_KERNEL)):
        shifted = source[tap * stride :]
        for index in range(len(inner)):
            inner[index] += _KERNEL[tap] * shifted[index]
