"""Fitting a reference to a slide: an efficiency for each gene, and the types that the reference lacks."""

import numpy as np

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.efficiencies import fit_efficiencies
from spotfield._core.signatures.learning import Learner, log_ratios
from spotfield._core.signatures.pruning import distinctness

_ROUNDS = 3
# A cluster is a missing type if it is this many bits a molecule from the reference; this many times as far as the
# types that the reference has, since another platform is some way from all; and further than cells of one type vary.
_UNKNOWN_BITS, _UNKNOWN_FACTOR, _BITS_A_DISPERSION = 0.04, 15.0, 1.0
_MOST_PROBES = 12


def as_ratios(learner: Learner, profiles: np.ndarray) -> np.ndarray:
    """Mean expression, types by genes, as ratios."""
    return frequencies(profiles.astype(np.float32) * learner.weights) / learner.overall


def fitted_ratios(learner: Learner, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reference's ratios as this platform would have measured them, and the efficiencies. Weighs the genes too."""

    def trial(profiles: np.ndarray) -> tuple[np.ndarray, float]:
        labels, fits = learner.label(as_ratios(learner, profiles))
        won = np.bincount(labels + 1, learner.patches.counts, len(means) + 1)[1:]
        return won, fits.sum(dtype=np.float64) / max(learner.crowding.sum(dtype=np.float64), 1e-9)

    profiles, efficiencies = fit_efficiencies(means, learner.overall, trial)
    learner.weigh_genes(learner.label(as_ratios(learner, profiles))[0])
    return as_ratios(learner, profiles), efficiencies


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
