"""Gaussian windows over bins, either round or stretched along the tissue's layers."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from spotfield._core.domains.composition_bins import Bins
from spotfield._core.runtime.cores import on_cores, shares_of
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, lanes_of, load, multiply_add, splat, store

_ANGLES = 16
_LEVELS = 5
_MAX_STRETCH = 3.0
# Noise dilutes the coherence of gradients, so a third of its range already means a clear layer.
_FULL_COHERENCE = 1 / 3
# Squared Mahalanobis distance at which a kernel ends.
_CUTOFF = 5.0
_BINS_PER_THREAD = 4000


@dataclass(frozen=True)
class Steering:
    """The shape of each bin's window."""

    bins: Bins
    #: For each bin, its level of stretch times the number of angles, plus its angle.
    kernels: np.ndarray

    def smooth(self, values: np.ndarray, sigma: float) -> np.ndarray:
        """Weighted sums of ``values`` (bins by channels). Windows stretch within a plane and are round along z."""
        values = _blur_axis(self.bins, values, sigma, axis=0)
        return _apply(self.bins, values, self.kernels, *_kernel_bank(sigma, self.bins.size[1:]))


def blur(bins: Bins, values: np.ndarray, sigma: float) -> np.ndarray:
    """Weighted sums of ``values`` (bins by channels) over round windows."""
    for axis in range(3):
        values = _blur_axis(bins, values, sigma, axis)
    return values


def steer(bins: Bins, features: np.ndarray, weights: np.ndarray, sigma: float) -> Steering:
    """Stretch windows along the direction in which the features change least, by their structure tensor."""
    itself, gradients = np.arange(len(bins)), []
    for axis in (1, 2):
        ahead, behind = (np.where(rows < 0, itself, rows) for rows in (bins.neighbors(axis, s) for s in (1, -1)))
        gradients.append(features[ahead] - features[behind])
    products = [np.einsum("ij,ij->i", gradients[a], gradients[b]) * weights for a, b in ((0, 0), (0, 1), (1, 1))]
    yy, xy, xx = blur(bins, np.stack(products, axis=1), sigma).T
    coherence = np.hypot(yy - xx, 2 * xy) / (yy + xx + 1e-12)
    level = np.rint(np.minimum(coherence / _FULL_COHERENCE, 1) * (_LEVELS - 1))
    angle = np.rint(np.arctan2(2 * xy, yy - xx) / (2 * np.pi) * _ANGLES) % _ANGLES
    return Steering(bins, (level * _ANGLES + angle).astype(np.int32))


def _blur_axis(bins: Bins, values: np.ndarray, sigma: float, axis: int) -> np.ndarray:
    if bins.shape[axis] == 1:
        return values
    reach = int(np.ceil(2.5 * sigma / bins.size[axis]))
    offsets = np.zeros((2 * reach + 1, 3), np.int64)
    offsets[:, axis] = np.arange(-reach, reach + 1)
    weights = np.exp(-0.5 * (offsets[:, axis] * bins.size[axis] / sigma) ** 2).astype(np.float32)
    starts = np.array([0, len(weights)])
    return _apply(bins, values, np.zeros(len(bins), np.int32), starts, offsets, weights / weights.sum())


@lru_cache(maxsize=8)
def _kernel_bank(sigma: float, size: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every kernel's first entry, and the entries' offsets and weights."""
    reach = [int(np.sqrt(_CUTOFF) * _MAX_STRETCH * sigma / side) for side in size]
    offsets = np.mgrid[0:1, -reach[0] : reach[0] + 1, -reach[1] : reach[1] + 1].reshape(3, -1).T
    y, x = offsets[:, 1] * size[0] / sigma, offsets[:, 2] * size[1] / sigma
    stretch = np.repeat(np.linspace(1, _MAX_STRETCH, _LEVELS), _ANGLES)[:, None]
    angle = np.tile(np.arange(_ANGLES) * np.pi / _ANGLES, _LEVELS)[:, None]
    across, along = np.cos(angle) * y + np.sin(angle) * x, np.cos(angle) * x - np.sin(angle) * y
    distance = across**2 * np.sqrt(stretch) + (along / stretch) ** 2
    kernel, entry = np.nonzero(distance < _CUTOFF)
    weights = np.exp(-0.5 * distance[kernel, entry])
    weights /= np.bincount(kernel, weights)[kernel]
    return np.append(0, np.cumsum(np.bincount(kernel))), offsets[entry], weights.astype(np.float32)


def _apply(
    bins: Bins, values: np.ndarray, kernels: np.ndarray, starts: np.ndarray, offsets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    # With a margin of missing bins, which read a row of zeros, no look-up needs a test.
    margins = np.abs(offsets).max(axis=0)
    rows = np.pad(bins.rows + 1, margins[:, None])
    strides = np.array(rows.strides) // rows.itemsize
    places, steps = (bins.positions + margins) @ strides, offsets @ strides
    padded = lanes_of(np.vstack([np.zeros_like(values[:1]), values]))
    sums = np.empty((len(values), padded.shape[1]), np.float32)

    def add_up(part: slice) -> None:
        _gather(padded, rows.ravel(), places[part], kernels[part], starts, steps, weights, sums[part])

    on_cores(add_up, shares_of(len(values), _BINS_PER_THREAD))
    return sums[:, : values.shape[1]]


@kernel
def _gather(
    values: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    kernels: np.ndarray,
    starts: np.ndarray,
    steps: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    width = values.shape[1]
    for index, place in enumerate(places):
        first, end = np.uint64(starts[kernels[index]]), np.uint64(starts[kernels[index] + 1])
        for lane in range(0, width, LANES):
            # Two sums, or each addition would wait for the last.
            total = other = splat(0.0)
            for entry in range(first, end):
                found = load(values, rows[np.uint64(place + steps[entry])] * width + lane)
                total, other = other, multiply_add(splat(weights[entry]), found, total)
            store(sums, index * width + lane, total + other)
