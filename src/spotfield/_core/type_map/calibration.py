"""The probability that a pixel's type is right: a logistic function of a few signs.

`benchmarks/fit_score.py` fits the weights in `calibration.json`.
"""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.signatures.evidence import Signatures

#: The signs at a pixel. `lead` is its type's over the best other; `support` is the type's under the wide kernel, and
#: `surroundings` its share among the cells nearby.
PIXEL_SIGNS = {True: ("lead", "support", "surroundings"), False: ("lead",)}
#: The signs of a state. `separation` is how well a cell's molecules tell it from the nearest state of another type.
#: `doubt` is how much less a molecule counts on this slide because profiles drift.
STATE_SIGNS = ("constant", "separation", "doubt")

_CELL_AREA = 100.0  # µm²
_SOUND_FIT = 0.45  # a type that has less of its cells' markers may be the wrong name for them


@cache
def _weights() -> dict[str, dict[str, float]]:
    return json.loads(files(__package__).joinpath("calibration.json").read_text(encoding="utf-8"))


def state_signs(signatures: Signatures, types: np.ndarray, totals: np.ndarray, crowding: float) -> np.ndarray:
    """States by `STATE_SIGNS`, on a slide with these `totals` by gene."""
    roots = np.sqrt(frequencies(signatures.ratios * (totals * signatures.weights).astype(np.float32)))
    with serial_blas():
        nats = 4 * (1 - roots @ roots.T) * crowding * _CELL_AREA
    nearest = np.where(types[:, None] == types, np.inf, nats).min(axis=1)
    doubt = -np.log(frequencies(totals) @ signatures.weights)
    return np.column_stack([np.ones(len(types)), np.log(nearest.clip(1, 100)), np.full(len(types), doubt)])


def one_pass_signs(found: np.ndarray, to_nats: float) -> np.ndarray:
    """`PIXEL_SIGNS` from what `decide` found. These work in place, as each pass over a block counts."""
    lead = np.subtract(found[:1], found[1:], out=found[:1])
    np.minimum(lead, 1e6, out=lead)
    lead *= to_nats
    return np.log1p(np.maximum(lead, 0, out=lead), out=lead)


def sharpened_signs(found: np.ndarray, usual: float) -> np.ndarray:
    """The same for a sharpened map, where `usual` is molecules a pixel."""
    own, rival, support, _ = found
    least = np.float32(1e-6 * usual)
    np.divide(own + least, np.maximum(rival, 0) + least, out=rival)
    np.maximum(support / (np.float32(1.001) - support), 1, out=support)
    np.log(found[1:3], out=found[1:3])
    return found[1:]


class Calibration(NamedTuple):
    """The log odds are the pixel's signs times `weights`, plus the offset of its label."""

    weights: np.ndarray
    offsets: np.ndarray
    ceilings: np.ndarray  # by label; 0 for background

    @classmethod
    def of(cls, signs: np.ndarray, fits: np.ndarray | float, *, sharpen: bool) -> "Calibration":
        """From `state_signs`, and how well the reference type that names each state `fits` it."""
        fitted = _weights()["sharpened" if sharpen else "one pass"]
        offsets = signs @ [fitted[name] for name in STATE_SIGNS]
        weights = [fitted[name] for name in PIXEL_SIGNS[sharpen]]
        ceilings = np.minimum(np.broadcast_to(fits, len(signs)) / _SOUND_FIT, 1) ** 2
        return cls(
            np.array(weights, np.float32), *(np.append(0, one).astype(np.float32) for one in (offsets, ceilings))
        )

    def probability(self, labels: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """0 on background."""
        against = (-self.offsets).take(labels, mode="clip")
        for weight, sign in zip(self.weights, signs, strict=True):
            against -= np.multiply(sign, weight, out=sign)
        np.exp(against, out=against)
        against += 1
        return np.divide(self.ceilings.take(labels, mode="clip"), against, out=against)
