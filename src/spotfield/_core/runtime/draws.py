"""Random draws that do not depend on how the work is cut."""

import numpy as np


def draws_at(indices: np.ndarray, seed: int) -> np.ndarray:
    """A number in [0, 1) for each row of integers that depends on that row and the seed alone."""
    state = np.full(len(indices), seed, np.uint64)
    for column in (*indices.T.astype(np.uint64), 0):
        state = (state + column + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(11)) / 2**53
