"""Fitting a reference to a slide: an efficiency for each gene, and the types that the reference lacks."""

import numpy as np

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.signatures.learning import Learner, log_ratios
from spotfield._core.signatures.pruning import distinctness

_ROUNDS = 3
# Labelling errors alone move the log efficiencies this much, so a reference within it is left as it is.
_SAME_PLATFORM = 0.25
# A cluster is a missing type if it is this many bits a molecule from the reference; this many times as far as the
# types that the reference has, since another platform is some way from all; and further than cells of one type vary.
_UNKNOWN_BITS, _UNKNOWN_FACTOR, _BITS_A_DISPERSION = 0.04, 15.0, 1.0
_MOST_PROBES = 12


def as_ratios(learner: Learner, profiles: np.ndarray) -> np.ndarray:
    """Mean expression, types by genes, as ratios."""
    return frequencies(profiles.astype(np.float32) * learner.weights) / learner.overall


def _efficiencies(profiles: np.ndarray, overall: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, float]:
    """The efficiencies under which types in these shares add up to the tissue, and the spread of their logarithms."""
    weights = shares
    with serial_blas():
        for _ in range(10):
            efficiencies = overall / (weights @ profiles)
            weights = shares / (profiles @ efficiencies)
    logs = np.log(efficiencies)
    logs -= (overall * logs).sum()
    spread = float(np.sqrt((overall * logs**2).sum()))
    return np.exp(logs * np.float32(max(1 - (_SAME_PLATFORM / max(spread, 1e-9)) ** 4, 0))), spread


def fit_efficiencies(learner: Learner, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reference's ratios as this platform would have measured them, and the efficiencies. Weighs the genes too."""
    overall, patches = learner.overall, learner.patches
    profiles = frequencies(means.astype(np.float32))
    # A zero in a reference is only a count too low to see.
    profiles = frequencies(profiles + np.float32(0.01) * profiles.mean(axis=0) + np.float32(1e-4 / len(overall)))

    def attempt(efficiencies: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, float]:
        labels, fits = learner.label(as_ratios(learner, profiles * efficiencies))
        shares = np.bincount(labels + 1, patches.counts, len(means) + 1)[1:]
        fit = fits.sum(dtype=np.float64) / max(learner.crowding.sum(dtype=np.float64), 1e-9)
        return labels, frequencies(shares + 1e-3 * shares.mean()).astype(np.float32), fit

    labels, as_given, _ = attempt(1.0)
    efficiencies, spread = _efficiencies(profiles, overall, as_given)
    if spread > _SAME_PLATFORM:
        # Start also from even shares, which suits a reference whose scales are so far off that one type wins all.
        trials = []
        for shares in as_given, np.full(len(means), 1 / len(means), np.float32):
            for _ in range(_ROUNDS):
                labels, shares, fit = attempt(_efficiencies(profiles, overall, shares)[0])
            efficiencies, spread = _efficiencies(profiles, overall, shares)
            # Where the fit cannot decide, as in a tissue of one type, the smaller change is the likelier.
            trials.append((fit - 0.05 * spread, labels, efficiencies))
        _, labels, efficiencies = max(trials, key=lambda trial: trial[0])
    learner.weigh_genes(labels)
    return as_ratios(learner, profiles * efficiencies), efficiencies


def find_unknown(learner: Learner, ratios: np.ndarray) -> np.ndarray:
    """Ratios of the types in the tissue that no mixture of the reference's explains."""
    patches, overall, n = learner.patches, learner.overall, len(ratios)
    labels, fits = learner.label(ratios)
    # A probe starts on each of the types that fit worst, from its molecules that fit worst.
    relative = fits / np.maximum(learner.crowding, 1e-6)
    sizes = np.bincount(labels + 1, minlength=n + 1)[1:]
    mean_fit = np.bincount(labels + 1, relative, n + 1)[1:] / np.maximum(sizes, 1)
    promised = (overall * ratios * log_ratios(ratios).T).sum(axis=1)
    probed = np.argsort((mean_fit - 0.6 * promised) * np.sqrt(sizes), kind="stable")[:_MOST_PROBES]
    probes = np.append(np.arange(n, dtype=np.int32), np.int32(-1))
    probes[probed] = n + np.arange(len(probed))
    labels = np.where(relative < mean_fit[labels], probes[labels], labels)
    for _ in range(_ROUNDS):
        labels = learner.relabel(labels, patches.count(labels, n + len(probed)), ratios)
    counts = patches.count(labels, n + len(probed))

    sizes = counts.sum(axis=(0, 2))
    known = np.vstack([ratios, np.ones(len(overall), np.float32)]) * overall * sizes.mean()
    found = distinctness(counts, np.stack([known, known]), overall, np.ones((len(sizes), n + 1), bool))
    order = np.argsort(found.bits)
    usual = found.bits[order[np.searchsorted(np.cumsum(sizes[order]), 0.4 * sizes.sum())]]
    least = max(_UNKNOWN_BITS, _UNKNOWN_FACTOR * usual, _BITS_A_DISPERSION * learner.dispersion)
    unknown = (found.bits - 2 * found.error > least) & (sizes > 200)
    return learner.estimate(counts.sum(axis=0)[n:][unknown[n:]])
