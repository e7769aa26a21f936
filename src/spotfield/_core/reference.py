"""Fitting a reference to a slide: an efficiency for each gene, and the types that the reference lacks."""

from typing import NamedTuple

import numpy as np

from spotfield._core.neighbors import serial_blas
from spotfield._core.profiles import Learner, estimate_ratios
from spotfield._core.pruning import distinctness, frequencies

_ROUNDS = 3
# A cluster is a missing type if it is this many bits a molecule from the reference, and this many times as far as
# the types that the reference has. A reference from another platform is some way from all of them.
_UNKNOWN_BITS, _UNKNOWN_FACTOR = 0.08, 5.0
_MOST_PROBES = 16


class FittedReference(NamedTuple):
    ratios: np.ndarray  # the reference's types, then those that it lacks
    efficiencies: np.ndarray


def _scaled(profiles: np.ndarray, overall: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The efficiencies under which types in these shares add up to the tissue, and the profiles under them."""
    weights = shares
    with serial_blas():
        for _ in range(10):
            efficiencies = overall / (weights @ profiles)
            weights = shares / (profiles @ efficiencies)
    return efficiencies, frequencies(profiles * efficiencies)


def fit_efficiencies(learner: Learner, means: np.ndarray) -> FittedReference:
    """The reference as this platform would have measured it."""
    overall, patches = learner.overall.astype(np.float32), learner.patches
    profiles = frequencies(means).astype(np.float32)
    # A zero in a reference is only a count too low to see.
    profiles = frequencies(profiles + np.float32(0.01) * profiles.mean(axis=0) + np.float32(1e-4 / len(overall)))

    def attempt(current: np.ndarray) -> tuple[np.ndarray, float]:
        labels, fits = learner.label(current / overall)
        shares = np.bincount(labels + 1, patches.counts, len(means) + 1)[1:]
        return frequencies(shares + 1e-3 * shares.mean()).astype(np.float32), float(fits.mean(dtype=np.float64))

    # Start from the reference as it is, and from even shares, which suits a reference whose scales are far off.
    trials = []
    for shares in attempt(profiles)[0], np.full(len(means), 1 / len(means), np.float32):
        for _ in range(_ROUNDS - 1):
            shares, fit = attempt(_scaled(profiles, overall, shares)[1])
        efficiencies, fitted = _scaled(profiles, overall, shares)
        logs = np.log(efficiencies)
        spread = float(np.sqrt((overall * (logs - (overall * logs).sum()) ** 2).sum()))
        # Where the fit cannot decide, as in a tissue of one type, the smaller change is the likelier.
        trials.append((fit - 0.05 * spread * patches.counts.sum() / len(patches.counts) / 4, fitted, efficiencies))
    _, fitted, efficiencies = max(trials, key=lambda trial: trial[0])
    return FittedReference(fitted / overall, efficiencies / np.median(efficiencies))


def find_unknown(learner: Learner, ratios: np.ndarray) -> np.ndarray:
    """Ratios of the types in the tissue that no mixture of the reference's explains."""
    patches, n = learner.patches, len(ratios)
    labels, fits = learner.label(ratios)
    # A probe starts on each of the types that fit worst, from its molecules that fit worst.
    relative = fits / np.maximum(learner.crowding, 1e-6)
    sizes = np.bincount(labels + 1, minlength=n + 1)[1:]
    mean_fit = np.bincount(labels + 1, relative, n + 1)[1:] / np.maximum(sizes, 1)
    promised = (learner.overall * ratios * np.log(ratios * 0.85 + 0.15)).sum(axis=1)
    probed = np.argsort((mean_fit - 0.7 * promised) * np.sqrt(sizes), kind="stable")[:_MOST_PROBES]
    probes = np.append(np.arange(n, dtype=np.int32), np.int32(-1))
    probes[probed] = n + np.arange(len(probed))
    labels = np.where(relative < mean_fit[labels], probes[labels], labels)
    for _ in range(_ROUNDS):
        labels = learner.relabel(labels, patches.count(labels, n + len(probed)), ratios)
    counts = patches.count(labels, n + len(probed))

    sizes = counts.sum(axis=(0, 2))
    known = (np.vstack([ratios, np.ones(len(learner.overall))]) * learner.overall * sizes.mean()).astype(np.float32)
    found = distinctness(counts, np.stack([known, known]), learner.overall, np.ones((len(sizes), n + 1), bool))
    order = np.argsort(found.bits)
    usual = found.bits[order[np.searchsorted(np.cumsum(sizes[order]), 0.4 * sizes.sum())]]
    unknown = (found.bits - 2 * found.error > max(_UNKNOWN_BITS, _UNKNOWN_FACTOR * usual)) & (sizes > 200)
    return estimate_ratios(counts.sum(axis=0)[n:][unknown[n:]], learner.overall)
