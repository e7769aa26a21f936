"""Kernels on a canvas that has one channel for each cell type. Unused channels hold `NEVER` in `offsets`."""

import numpy as np
from numba import njit

from spotfield._core.simd import (
    LANES,
    exp,
    first_equal,
    lane_max,
    lane_sum,
    lanes_of,
    load,
    log,
    maximum,
    multiply_add,
    splat,
    store,
)

NEVER = -1e30


def channel_offsets(n_types: int) -> np.ndarray:
    """What to add to a pixel's channels so that padding never wins."""
    return lanes_of(np.zeros((1, n_types)), NEVER)[0]


@njit(nogil=True, cache=True)
def tally(layer: np.ndarray, pixels: np.ndarray, weights: np.ndarray) -> None:
    """Add each molecule's weight to its pixel of a flat layer."""
    for molecule in range(len(pixels)):
        layer[pixels[molecule]] += weights[molecule]


@njit(nogil=True, cache=True)
def deposit(layer: np.ndarray, pixels: np.ndarray, genes: np.ndarray, weights: np.ndarray, table: np.ndarray) -> None:
    """Add each molecule's row of a genes by types table to its pixel."""
    width = table.shape[1]
    for molecule in range(len(pixels)):
        at, row, weight = pixels[molecule] * width, np.int64(genes[molecule]) * width, splat(weights[molecule])
        for lane in range(0, width, LANES):
            store(layer, at + lane, multiply_add(weight, load(table, row + lane), load(layer, at + lane)))


@njit(nogil=True, cache=True, inline="always")
def best_channel(values: np.ndarray, top: float) -> int:
    """The first channel that holds `top`."""
    best = 0
    for lane in range(len(values) - LANES, -1, -LANES):
        found = first_equal(load(values, lane), splat(top))
        best = lane + found if found < LANES else best
    return best


@njit(nogil=True, cache=True, error_model="numpy")
def winners(
    layer: np.ndarray, pixels: np.ndarray, offsets: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pixel its best channel, that channel's value, and the others' summed odds against it.

    The values are log-likelihoods over `scale`; with a `scale` of 0 they are the likelihoods themselves.
    """
    width = len(offsets)
    labels, tops = np.empty(len(pixels), np.int32), np.empty(len(pixels), np.float32)
    odds, values = np.empty(len(pixels), np.float32), np.empty(width, np.float32)
    for index in range(len(pixels)):
        at, most = pixels[index] * width, splat(NEVER)
        for lane in range(0, width, LANES):
            value = load(layer, at + lane) + load(offsets, lane)
            store(values, lane, value)
            most = maximum(most, value)
        top, total = lane_max(most), splat(0.0)
        for lane in range(0, width, LANES):
            value = load(values, lane)
            total += exp((value - splat(top)) * splat(scale)) if scale else maximum(value, splat(0.0))
        labels[index], tops[index] = best_channel(values, top), top
        odds[index] = lane_sum(total) / (np.float32(1) if scale else max(top, np.float32(1e-30))) - np.float32(1)
    return labels, tops, odds


@njit(nogil=True, cache=True, error_model="numpy")
def believe(
    beliefs: np.ndarray,
    evidence: np.ndarray,
    around: np.ndarray,
    pixels: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    evidence_power: float,
    around_power: float,
    own_share: float,
) -> None:
    """Set the pixels' `beliefs` to their `weights`, shared out over the types.

    A type's share goes with its likelihood and with the blurred beliefs `around` the pixel, each to a power. The
    pixel's earlier belief is `own_share` of the latter, and is taken out so that it cannot confirm itself.
    """
    width = len(offsets)
    for index in range(len(pixels)):
        first = pixels[index] * width
        most, floor = splat(NEVER), splat(0.0)
        if around_power:
            for at in range(first, first + width, LANES):
                floor += load(around, at) - load(beliefs, at) * splat(own_share)
            floor = splat(abs(lane_sum(floor)) * np.float32(1e-3) + np.float32(1e-12))
        for at in range(first, first + width, LANES):
            value = multiply_add(load(evidence, at), splat(evidence_power), load(offsets, at - first))
            if around_power:
                others = maximum(load(around, at) - load(beliefs, at) * splat(own_share), splat(0.0))
                value = multiply_add(log(others + floor), splat(around_power), value)
            store(beliefs, at, value)
            most = maximum(most, value)
        top, total = splat(lane_max(most)), splat(0.0)
        for at in range(first, first + width, LANES):
            value = exp(load(beliefs, at) - top)
            store(beliefs, at, value)
            total += value
        scale = splat(weights[index] / lane_sum(total))
        for at in range(first, first + width, LANES):
            store(beliefs, at, load(beliefs, at) * scale)
