"""How well this slide detects each gene, against the platform of a reference."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.signatures.learning import log_ratios

_ROUNDS = 3
# Labelling errors alone move the log efficiencies this much, so a reference within it is left as it is.
_SAME_PLATFORM = 0.25
_MOST_CELLS = 6000

#: For types' profiles: the molecules that each wins, and the mean evidence of a molecule for its type.
Trial = Callable[[np.ndarray], tuple[np.ndarray, float]]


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


def fit_efficiencies(means: np.ndarray, overall: np.ndarray, trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """A reference's gene frequencies as this slide would have measured them, and the efficiencies."""
    profiles = frequencies(means.astype(np.float32))
    # A zero in a reference is only a count too low to see.
    profiles = frequencies(profiles + np.float32(0.01) * profiles.mean(axis=0) + np.float32(1e-4 / len(overall)))

    def attempt(efficiencies: np.ndarray | float) -> tuple[np.ndarray, float]:
        won, fit = trial(profiles * efficiencies)
        return frequencies(won + 1e-3 * won.mean()).astype(np.float32), fit

    as_given, _ = attempt(1.0)
    efficiencies, spread = _efficiencies(profiles, overall, as_given)
    if spread > _SAME_PLATFORM:
        # Start also from even shares, which suits a reference whose scales are so far off that one type wins all.
        outcomes = []
        for shares in as_given, np.full(len(means), 1 / len(means), np.float32):
            for _ in range(_ROUNDS):
                shares, fit = attempt(_efficiencies(profiles, overall, shares)[0])
            efficiencies, spread = _efficiencies(profiles, overall, shares)
            # Where the fit cannot decide, as in a tissue of one type, the smaller change is the likelier.
            outcomes.append((fit - 0.05 * spread, efficiencies))
        efficiencies = max(outcomes, key=lambda outcome: outcome[0])[1]
    return frequencies(profiles * efficiencies), efficiencies


def corrected_for(means: np.ndarray, counts: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """`fit_efficiencies` on the counts of cells or maxima. Returns the types' and the overall frequencies."""
    sample = counts[:: counts.shape[0] // _MOST_CELLS + 1]
    totals = np.asarray(sample.sum(axis=1)).ravel()
    overall = frequencies(np.asarray(sample.sum(axis=0)).ravel() + 0.5).astype(np.float32)

    def trial(profiles: np.ndarray) -> tuple[np.ndarray, float]:
        evidence = sample @ log_ratios(frequencies(profiles) / overall)
        return np.bincount(evidence.argmax(axis=1), totals, len(means)), evidence.max(axis=1).sum() / max(
            totals.sum(), 1
        )

    return fit_efficiencies(means, overall, trial)[0], overall


def likeliest_reference_types(counts: sparse.csr_matrix, means: np.ndarray) -> np.ndarray:
    """Each cell's likeliest row of `means`, which has the same genes; -1 for a cell with none of them."""
    profiles, overall = corrected_for(means, counts)
    best = (counts @ log_ratios(profiles / overall)).argmax(axis=1)
    return np.where(np.diff(counts.indptr) > 0, best, -1)
