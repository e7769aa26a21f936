"""The fitted score: a perceptron with two hidden layers. `benchmarks/fit_reassignment.py` writes its weights."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, lane_sum, load, maximum, multiply_add, splat, store

WEIGHTS_FILE = Path(__file__).with_name("weights.json")
#: Of the hidden layers, in whole vectors of the processor.
WIDTHS = 2 * LANES, LANES
_ROWS_AT_ONCE = 64  # their hidden values stay in the fastest cache

#: For each layer a row of weights for each input, then a row of biases.
Network = tuple[np.ndarray, ...]


@cache
def fitted(name: str) -> Network:
    """One of the networks in the file."""
    return tuple(np.array(layer, np.float32) for layer in json.loads(WEIGHTS_FILE.read_text(encoding="utf-8"))[name])


@kernel
def log_odds(features: np.ndarray, network: Network) -> np.ndarray:
    """The score of each float32 row."""
    first, second, last = network
    scores, n_features = np.empty(len(features), np.float32), features.shape[1]
    hidden = np.empty((_ROWS_AT_ONCE, 2 * LANES), np.float32)
    for start in range(0, len(features), _ROWS_AT_ONCE):
        rows = features[start : start + _ROWS_AT_ONCE]
        for row in range(len(rows)):
            left, right = load(first, 2 * n_features * LANES), load(first, (2 * n_features + 1) * LANES)
            for k in range(n_features):
                left = multiply_add(splat(rows[row, k]), load(first, 2 * k * LANES), left)
                right = multiply_add(splat(rows[row, k]), load(first, (2 * k + 1) * LANES), right)
            store(hidden, 2 * row * LANES, maximum(left, splat(0)))
            store(hidden, (2 * row + 1) * LANES, maximum(right, splat(0)))
        for row in range(len(rows)):
            left, right = load(second, 2 * LANES * LANES), splat(0)
            for k in range(LANES):
                left = multiply_add(splat(hidden[row, k]), load(second, k * LANES), left)
                right = multiply_add(splat(hidden[row, LANES + k]), load(second, (LANES + k) * LANES), right)
            scores[start + row] = lane_sum(maximum(left + right, splat(0)) * load(last, 0)) + last[LANES, 0]
    return scores
