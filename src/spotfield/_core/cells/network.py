"""The fitted score: a perceptron with two hidden layers. `benchmarks/fit_reassignment.py` writes its weights."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, load, maximum, multiply_add, splat, store

WEIGHTS_FILE = Path(__file__).with_name("weights.json")
#: Of the hidden layers, in whole vectors of the processor.
WIDTHS = 4 * LANES, LANES

#: For each layer a row of weights for each input, then a row of biases.
Network = tuple[np.ndarray, ...]


@cache
def fitted(name: str) -> Network:
    """One of the networks in the file."""
    return tuple(np.array(layer, np.float32) for layer in json.loads(WEIGHTS_FILE.read_text(encoding="utf-8"))[name])


@kernel
def _hidden(inputs: np.ndarray, layer: np.ndarray) -> np.ndarray:
    """A rectified layer. Four rows go together, as one alone would keep the processor waiting for its own sums."""
    n_rows, (n_inputs, width) = len(inputs), layer[:-1].shape
    outputs = np.empty((n_rows + 3, width), np.float32)
    for row in range(0, n_rows, 4):
        second, third, fourth = min(row + 1, n_rows - 1), min(row + 2, n_rows - 1), min(row + 3, n_rows - 1)
        for lane in range(0, width, LANES):
            a = b = c = d = load(layer, n_inputs * width + lane)
            for k in range(n_inputs):
                weights = load(layer, k * width + lane)
                a, b = (
                    multiply_add(splat(inputs[row, k]), weights, a),
                    multiply_add(splat(inputs[second, k]), weights, b),
                )
                c, d = (
                    multiply_add(splat(inputs[third, k]), weights, c),
                    multiply_add(splat(inputs[fourth, k]), weights, d),
                )
            for offset, sums in enumerate((a, b, c, d)):
                store(outputs, (row + offset) * width + lane, maximum(sums, splat(0)))
    return outputs[:n_rows]


def log_odds(features: np.ndarray, network: Network) -> np.ndarray:
    """The score of each float32 row."""
    first, second, last = network
    return np.einsum("ij,j->i", _hidden(_hidden(features, first), second), last[:-1, 0]) + last[-1, 0]
