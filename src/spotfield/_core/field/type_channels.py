"""Kernels on arrays whose last axis has one channel for each cell type, padded to whole SIMD vectors."""

import numpy as np

from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import (
    LANES,
    NEVER,
    exp,
    lane_max,
    lane_sum,
    lanes_of,
    load,
    maximum,
    multiply_add,
    splat,
    store,
)


def channel_offsets(n_types: int) -> np.ndarray:
    """What to add to a pixel's channels so that padding never wins."""
    return lanes_of(np.zeros((1, n_types)), NEVER)[0]


@kernel
def add_to_pixels(layer: np.ndarray, pixels: np.ndarray, weights: np.ndarray) -> None:
    """Add each molecule's weight to its pixel of a flat layer."""
    for molecule in range(len(pixels)):
        layer[np.uint64(pixels[molecule])] += weights[molecule]


@kernel
def deposit(layer: np.ndarray, pixels: np.ndarray, genes: np.ndarray, weights: np.ndarray, table: np.ndarray) -> None:
    """Add each molecule's row of a genes by types table to its row of a pixels by types layer."""
    width = table.shape[1]
    for molecule in range(len(pixels)):
        at, row, weight = pixels[molecule] * width, np.int64(genes[molecule]) * width, splat(weights[molecule])
        for lane in range(0, width, LANES):
            store(layer, at + lane, multiply_add(weight, load(table, row + lane), load(layer, at + lane)))


@kernel
def highest(layer: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The greatest channel of each row."""
    width, tops = len(offsets), np.empty(len(layer), np.float32)
    for row in range(len(layer)):
        most = splat(NEVER)
        for lane in range(0, width, LANES):
            most = maximum(most, load(layer, row * width + lane) + load(offsets, lane))
        tops[row] = lane_max(most)
    return tops


@kernel
def exponentiate(layer: np.ndarray, tops: np.ndarray, offsets: np.ndarray, power: float) -> np.ndarray:
    """Turn log-likelihoods into likelihoods to a power, over each row's highest. Returns the rows' sums."""
    width, sums = len(offsets), np.empty(len(layer), np.float32)
    for row in range(len(layer)):
        total, top = splat(0.0), splat(tops[row])
        for lane in range(0, width, LANES):
            value = exp(multiply_add(load(layer, row * width + lane) - top, splat(power), load(offsets, lane)))
            store(layer, row * width + lane, value)
            total += value
        sums[row] = lane_sum(total)
    return sums


@kernel(error_model="numpy")
def share_out(layer: np.ndarray, sums: np.ndarray, weights: np.ndarray, shared: np.ndarray) -> None:
    """Divide each row by its sum, and write it times its weight to `shared`."""
    width = layer.shape[1]
    for row in range(len(layer)):
        inverse = splat(np.float32(1) / sums[row])
        for at in range(row * width, (row + 1) * width, LANES):
            value = load(layer, at) * inverse
            store(layer, at, value)
            store(shared, at, value * splat(weights[row]))
