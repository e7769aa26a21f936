"""Sorting by small whole keys."""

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
