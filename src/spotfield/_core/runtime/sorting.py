"""Sorting by small whole keys, and by place."""

import numpy as np

from spotfield._core.runtime.kernels import kernel


@kernel
def counting_order(keys: np.ndarray, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """The stable order of int32 keys below `n_keys`, and where each key starts. Negative keys are left out."""
    starts = np.zeros(n_keys + 1, np.int64)
    for key in keys:
        if key >= 0:
            starts[key + 1] += 1
    for key in range(n_keys):
        starts[key + 1] += starts[key]
    free = starts.copy()
    order = np.empty(starts[n_keys], np.int64)
    for row in range(len(keys)):
        key = keys[row]
        if key >= 0:
            order[np.uint64(free[key])] = row
            free[key] += 1
    return order, starts


def bins_of(x: np.ndarray, y: np.ndarray, side: float, shape: tuple[int, int]) -> np.ndarray:
    """The square that holds each place, counted row by row in a grid of `shape` that starts at 0."""
    row = np.minimum((y / side).astype(np.int32), shape[0] - 1)
    column = np.minimum((x / side).astype(np.int32), shape[1] - 1)
    return row * np.int32(shape[1]) + column


def sort_into_bins(x: np.ndarray, y: np.ndarray, side: float, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The order of places by their square of `bins_of`, and where each square starts."""
    return counting_order(bins_of(x, y, side, shape), shape[0] * shape[1])
