"""A prior for each place from the states of the few dozen cells around it.

Where a tissue is made of patches, they settle what one cell's molecules leave open. Where types are mixed, it is flat.
"""

import numpy as np

from spotfield._core.field.canvas import gaussian_weights
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, buffer, lane_sum, load, multiply_add, splat, store

# The side of a patch, in the coarse cells of `sharpening`.
_PATCH = 3


def state_shares(pooled: np.ndarray, sigma: float) -> np.ndarray:
    """Patches (y, x) by states: each state's share around the patch, from the (z, y, x) cells' `pooled` beliefs."""
    _, height, width, n_lanes = pooled.shape
    shape = -(-height // _PATCH), -(-width // _PATCH), n_lanes
    sums = buffer(np.prod(shape))[: np.prod(shape)].reshape(shape)
    _sum_patches(pooled, sums)
    across = buffer(sums.size)[: sums.size].reshape(shape)
    weights = gaussian_weights(sigma / _PATCH, 2.5)
    _blur_along(sums, across, weights, shape[1], n_lanes)
    _blur_along(across, sums, weights, shape[0], shape[1] * n_lanes)
    sums /= sums.sum(axis=2, keepdims=True) + np.float32(1e-20)
    return sums


@kernel
def _blur_along(source: np.ndarray, target: np.ndarray, weights: np.ndarray, length: int, stride: int) -> None:
    """Along the axis that has this length and flat stride, with zeros beyond its ends."""
    reach = len(weights) // 2
    for start in range(0, source.size, stride):
        position = start // stride % length
        for at in range(start, start + stride, LANES):
            total = splat(0.0)
            for step in range(max(-reach, -position), min(reach + 1, length - position)):
                total = multiply_add(splat(weights[reach + step]), load(source, at + step * stride), total)
            store(target, at, total)


@kernel
def _sum_patches(pooled: np.ndarray, sums: np.ndarray) -> None:
    planes, height, width, n_lanes = pooled.shape
    for line in range(planes * height):
        for x in range(width):
            cell, patch = (
                (line * width + x) * n_lanes,
                (line % height // _PATCH * sums.shape[1] + x // _PATCH) * n_lanes,
            )
            for lane in range(0, n_lanes, LANES):
                store(sums, patch + lane, load(sums, patch + lane) + load(pooled, cell + lane))


@kernel(error_model="numpy")
def apply_prior(beliefs: np.ndarray, prior: np.ndarray, weights: np.ndarray, pooled: np.ndarray) -> None:
    """Multiply the cells' beliefs by their patch's prior, and write them, times the cells' weights, to `pooled` too."""
    planes, height, width, n_lanes = pooled.shape
    for line in range(planes * height):
        for x in range(width):
            cell, patch = (
                (line * width + x) * n_lanes,
                (line % height // _PATCH * prior.shape[1] + x // _PATCH) * n_lanes,
            )
            total = splat(0.0)
            for lane in range(0, n_lanes, LANES):
                total += load(beliefs, cell + lane) * load(prior, patch + lane)
            inverse = splat(np.float32(1) / lane_sum(total))
            for lane in range(0, n_lanes, LANES):
                value = load(beliefs, cell + lane) * load(prior, patch + lane) * inverse
                store(beliefs, cell + lane, value)
                store(pooled, cell + lane, value * splat(weights[line * width + x]))
