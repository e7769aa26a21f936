"""The probability that a pixel's type is right.

It is the product of two logistic functions: that the pixel has the type of its cell, from signs at the pixel; and that
such a cell has the right type, from signs of its state. `benchmarks/fit_score.py` fits the weights, which are in
`calibration.json`.
"""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.threads import serial_blas

#: `lead` is that of the pixel's type over the best other, and `support` the type's under the wide kernel.
PIXEL_SIGNS = {True: ("lead", "support"), False: ("lead",)}
#: `separation` is how well a cell's molecules tell a state from the nearest state of another type. `drift` is how
#: far the slide's states differ from place to place, and `dispersion` how far from cell to cell.
STATE_SIGNS = ("constant", "separation", "drift", "dispersion")

_EIGHT_BITS = np.uint32(0xFFFF8000)  # of a float's digits. The others are noise, and would triple a stored score
_CELL_AREA = 100.0  # µm²
_MOST_FITTED, _MOST_DISPERSED = (
    0.3,
    4.0,
)  # the largest drift and dispersion of a slide in the fit, past which nothing is known
SOUND_FIT = 0.45  # a type that has less of its cells' markers may be the wrong name for them


@cache
def _weights() -> dict[str, dict[str, float]]:
    return json.loads(files(__package__).joinpath("calibration.json").read_text(encoding="utf-8"))


def state_signs(
    profiles: np.ndarray, types: np.ndarray, crowding: float, drift: float, dispersion: float
) -> np.ndarray:
    """States by `STATE_SIGNS`, from their gene counts on any scale."""
    roots = np.sqrt(frequencies(profiles.astype(np.float32)))
    with serial_blas():
        nats = 4 * (1 - roots @ roots.T) * crowding * _CELL_AREA
    separation = np.log(np.where(types[:, None] == types, np.inf, nats).min(axis=1).clip(0.3, 100))
    return np.column_stack(
        np.broadcast_arrays(1.0, separation, min(drift, _MOST_FITTED), np.log(min(dispersion, _MOST_DISPERSED)))
    )


def one_pass_signs(found: np.ndarray, to_nats: float) -> np.ndarray:
    """`PIXEL_SIGNS` from what `decide` found. These work in place, as each pass over a block counts."""
    lead = np.subtract(found[:1], found[1:], out=found[:1])
    np.minimum(lead, 1e6, out=lead)
    lead *= to_nats
    return np.log1p(np.maximum(lead, 0, out=lead), out=lead)


def sharpened_signs(found: np.ndarray, usual: float) -> np.ndarray:
    """The same for a sharpened map, where `usual` is molecules a pixel."""
    own, rival, support = found
    least = np.float32(1e-6 * usual)
    np.divide(own + least, np.maximum(rival, 0) + least, out=rival)
    np.maximum(support / (np.float32(1.001) - support), 1, out=support)
    return np.log(found[1:], out=found[1:])


class Calibration(NamedTuple):
    """The weights of the pixel's signs with an offset, and by label the most that the probability can be."""

    weights: np.ndarray
    offset: float
    ceilings: np.ndarray

    @classmethod
    def of(cls, signs: np.ndarray, fits: np.ndarray | float, *, sharpen: bool) -> Calibration:
        """From `state_signs`, and how well the reference type that names each state `fits` it."""
        fitted = _weights()["sharpened" if sharpen else "one pass"]
        ceilings = expit(signs @ [fitted[name] for name in STATE_SIGNS]) * np.minimum(fits / SOUND_FIT, 1) ** 2
        weights = np.array([fitted[name] for name in PIXEL_SIGNS[sharpen]], np.float32)
        return cls(weights, fitted["offset"], np.append(0, ceilings).astype(np.float32))

    def probability(self, labels: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """0 on background."""
        against = np.full(labels.shape, -self.offset, np.float32)
        for weight, sign in zip(self.weights, signs, strict=True):
            against -= np.multiply(sign, weight, out=sign)
        np.exp(against, out=against)
        against += 1
        np.divide(self.ceilings.take(labels, mode="clip"), against, out=against)
        against.view(np.uint32)[:] &= _EIGHT_BITS
        return against
