"""A reference against a slide: which of its types fit, and how well this slide detects each of its genes."""

import numpy as np
from scipy import sparse

from spotfield._core.model.counting import depths, totals_by_gene
from spotfield._core.model.evidence import log_ratios
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.threads import serial_blas

# In a pancreas, types that a reference lacked had a `marker_fit` of at most 0.1. In parts of an embryo, some that it
# had were under 0.25. The second is the least fit where the reference is exact, and markers are shared by chance.
LEAST_FIT, _LEAST_EXACT_FIT = 0.15, 0.45
_MARKERS = 12
# A state's markers must be among the reference's genes this much as often as the best-covered state's.
_LEAST_COVERAGE = 0.4
_ROUNDS = 3
# Labelling errors alone move the log efficiencies this much, so a reference within it is left as it is.
_SAME_PLATFORM = 0.25
_MOST_EFFICIENCY = 30.0
_MOST_CELLS = 6000
_LOGARITHMS = 1.0, 15.0  # the range of the highest value in a table that may hold means of logarithms


def _marker_weights(profiles: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Rows by genes: the root of each row's best genes' terms in its divergence from the usual profile, else 0."""
    terms = profiles * np.log((profiles + 1e-9) / (usual + 1e-9)) if len(profiles) > 1 else profiles
    least = np.sort(terms, axis=1)[:, -min(_MARKERS, terms.shape[1] // 3 + 1), None]
    return np.sqrt(np.where(terms >= least, terms.clip(1e-12), 0))


def _found_in(profiles: np.ndarray, markers: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Profiles by others: the mean share of each profile's markers that the other has."""
    shares = np.empty((len(profiles), len(others)))
    for row, (profile, weights) in enumerate(zip(profiles, frequencies(markers), strict=True)):
        genes = np.flatnonzero(weights)
        shares[row] = np.minimum(others[:, genes] / (profile[genes] + 1e-12), 1) @ weights[genes]
    return shares


def marker_fit(profiles: np.ndarray, sizes: np.ndarray, means: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """States by types, from 0 to 1: how much of the state's markers the type has, or if less, the other way round.

    `profiles` have all the slide's genes, and `means` those at `positions`. No efficiency is fitted, as one could
    explain any state away.
    """
    profiles, means = frequencies(profiles), frequencies(means)
    usual = frequencies(np.sqrt(sizes)) @ profiles
    markers = frequencies(_marker_weights(profiles, usual))
    coverage = markers[:, positions].sum(axis=1)
    covered = np.minimum(coverage / max(_LEAST_COVERAGE * coverage.max(), 1e-9), 1) ** 2
    shared = frequencies(profiles[:, positions])
    forward = _found_in(shared, _marker_weights(profiles[:, positions], usual[positions]), means)
    backward = _found_in(means, _marker_weights(means, means.mean(axis=0)), shared).T
    return np.minimum(forward, backward) * covered[:, None]


def least_fit(best: np.ndarray, sizes: np.ndarray) -> float:
    """The `marker_fit` under which a state is of no type, from each state's `best`. A closer reference asks more."""
    usual = np.quantile(best, 0.75, weights=sizes, method="inverted_cdf")
    return max(LEAST_FIT, _LEAST_EXACT_FIT * float(usual) ** 4)


def _efficiencies(profiles: np.ndarray, overall: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, float]:
    """The efficiencies under which types in these shares add up to the tissue, and the spread of their logarithms."""
    weights = shares
    for _ in range(10):
        efficiencies = overall / (weights @ profiles)
        weights = shares / (profiles @ efficiencies)
    logs = np.log(efficiencies)
    logs -= (overall * logs).sum()
    spread = float(np.sqrt((overall * logs**2).sum()))
    logs *= np.float32(max(1 - (_SAME_PLATFORM / max(spread, 1e-9)) ** 4, 0))
    return np.exp(logs).clip(1 / _MOST_EFFICIENCY, _MOST_EFFICIENCY), spread


def _fit(means: np.ndarray, counts: sparse.csr_array, overall: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The mean evidence of a molecule for its cell's type, the corrected frequencies, and the efficiencies."""
    profiles, totals = frequencies(means).astype(np.float32), depths(counts)
    # A zero in a reference is only a count too low to see.
    profiles = frequencies(profiles + np.float32(0.01) * profiles.mean(axis=0) + np.float32(1e-4 / len(overall)))

    def attempt(efficiencies: np.ndarray | float) -> tuple[np.ndarray, float]:
        evidence = counts @ log_ratios(frequencies(profiles * efficiencies) / overall)
        won = np.bincount(evidence.argmax(axis=1), totals, len(means))
        return frequencies(won + 1e-3 * won.mean() + 1e-9).astype(np.float32), evidence.max(axis=1).sum() / max(
            totals.sum(), 1
        )

    as_given, fit = attempt(1.0)
    efficiencies, spread = _efficiencies(profiles, overall, as_given)
    if spread > _SAME_PLATFORM:
        # Start also from even shares, which suits a reference whose scales are so far off that one type wins all.
        outcomes = []
        for shares in as_given, np.full(len(means), 1 / len(means), np.float32):
            for _ in range(_ROUNDS):
                shares, fit = attempt(_efficiencies(profiles, overall, shares)[0])
            efficiencies, spread = _efficiencies(profiles, overall, shares)
            # Where the fit cannot decide, as in a tissue of one type, the smaller change is the likelier.
            outcomes.append((fit - 0.05 * spread, fit, efficiencies))
        _, fit, efficiencies = max(outcomes, key=lambda outcome: outcome[0])
    return fit, frequencies(profiles * efficiencies), efficiencies


def corrected_for(means: np.ndarray, counts: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A reference's gene frequencies as these cells would show them, the cells' own, and the efficiencies.

    Means that may be of logarithms are read both ways, and the cells decide.
    """
    sample = counts[:: counts.shape[0] // _MOST_CELLS + 1]
    overall = frequencies(totals_by_gene(sample) + 0.5).astype(np.float32)
    readings = [means, np.expm1(means)] if _LOGARITHMS[0] < means.max() < _LOGARITHMS[1] else [means]
    with serial_blas():
        _, profiles, efficiencies = max((_fit(one, sample, overall) for one in readings), key=lambda fitted: fitted[0])
    return profiles, overall, efficiencies


def likeliest_reference_types(counts: sparse.csr_array, means: np.ndarray) -> np.ndarray:
    """Each cell's likeliest row of `means`, which has the same genes; -1 for a cell with none of them."""
    profiles, overall, _ = corrected_for(means, counts)
    best = (counts @ log_ratios(profiles / overall)).argmax(axis=1)
    return np.where(np.diff(counts.indptr) > 0, best, -1)
