"""The states of a guided map: the reference's types as this slide shows them, and those that the reference lacks."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.signatures.counting import totals_by_gene, without_gaps
from spotfield._core.signatures.discovery import Evidence, States, find_states
from spotfield._core.signatures.evidence import log_ratios
from spotfield._core.signatures.labelling import ratios_of
from spotfield._core.signatures.pruning import nearest_mixture
from spotfield._core.signatures.reference import corrected_for, least_fit, marker_fit
from spotfield._core.signatures.tree import tree_of_profiles
from spotfield._core.signatures.units import Units
from spotfield._core.vectors.groups import label_sums, number_by_size

#: The share of the usual sample that a guided map needs, as the reference brings the rare types.
SAMPLE_SHARE = 0.35
# The power of a type's share in its prior. It is above 1 because no reference is exact, so evidence is too sure.
_SHARE_POWER = 3.0
# The distance from the reference, in chi² a molecule, at which a type's own cells count for as much as the reference.
_EVEN_MISFIT = 0.1
_REFERENCE_MOLECULES = 300.0  # added to a type's cells, so that a type with few keeps the reference's profile
_SURE, _ALL = 0.4, 0.9  # shares of the best state's fit, and of the units
_MOST_PARTS = 12  # the likest types, of which a mixture is sought
# Where a reference fits closely, a state whose markers a relative shares is still unknown if its misfit is this large,
# this many times the usual state's, and more than one cell's.
_UNKNOWN_MISFIT, _UNKNOWN_FACTOR = 0.1, 10.0


class Guided(NamedTuple):
    """The first states are the reference's types, in order."""

    states: States
    types: np.ndarray  # by state; those past the reference's are unknown
    fit: np.ndarray  # by type: the lesser of `marker_fit` and purity, or NaN with no cells; if unknown, the nearest's
    efficiencies: np.ndarray  # by gene of the reference


def as_given(means: np.ndarray, positions: np.ndarray, totals: np.ndarray) -> Guided:
    """The reference as it is, on samples with these `totals` by gene. Genes that it lacks are no evidence."""
    ratios = np.ones((len(totals), len(means), totals.shape[1]), np.float32)
    ratios[..., positions] = frequencies(means) / frequencies(totals[:, positions].sum(axis=0) + 0.5)
    profiles, n = np.zeros(ratios.shape[1:], np.float32), len(means)
    profiles[:, positions] = frequencies(means)
    states = States(ratios, np.ones(totals.shape, np.float32), profiles, np.ones(n), tree_of_profiles(profiles))
    return Guided(states, np.arange(n), np.full(n, np.nan), np.ones(len(positions), np.float32))


def guide(units: Units, means: np.ndarray, positions: np.ndarray, seed: int) -> Guided:
    """Find states de novo, keep those that no type fits, and share the other units out over the reference's types."""
    rng, n_known = np.random.default_rng(seed), len(means)
    with serial_blas():
        evidence = Evidence(units, rng)
        labels = find_states(evidence, rng)
        evidence.weigh_by_abundance()
        counts = evidence.counts
        found = evidence.states(labels)
        fits = marker_fit(found.profiles, found.sizes, means, positions).max(axis=1)
        overall, by_state = frequencies(totals_by_gene(counts) + 0.5), label_sums(counts, labels)
        fits_a_type = fits >= least_fit(fits, found.sizes)
        # Only states that surely have a type set the efficiencies, which could otherwise explain a doubtful one away.
        sure = fits_a_type & (fits >= _SURE * fits.max())
        given, efficiencies = _corrected(counts[sure[labels]], evidence.weights, means, positions)
        misfits = _misfits(by_state[:, positions], given, frequencies(overall[positions]))
        usual = np.quantile(misfits, 0.4, weights=found.sizes, method="inverted_cdf")
        fits_a_type &= misfits < max(_UNKNOWN_MISFIT, _UNKNOWN_FACTOR * usual, evidence.scatter())
        unknown = np.flatnonzero(~fits_a_type)
        known, pooled, sizes = _adapted(counts[fits_a_type[labels]], overall, given, positions)
        plain = frequencies(known / evidence.weights)
        weighted = np.vstack([known, ratios_of(by_state[unknown], overall) * overall])
        profiles = np.vstack([plain, found.profiles[unknown]]).astype(np.float32)
        seen = np.vstack([pooled / evidence.weights + 1e-9, found.profiles[unknown]])
        sizes = np.append(sizes, found.sizes[unknown])
        own_fit = np.diag(marker_fit(seen, sizes, means, positions)[:n_known])
        # Where one type has won all, efficiencies may have bent it to the whole tissue, and so prove nothing.
        judged = given if frequencies(sizes).max() < _ALL else frequencies(means * evidence.weights[positions])
        own_fit = np.minimum(own_fit, _purities(pooled[:, positions], judged))
    unknown_types = number_by_size(without_gaps(found.types()[unknown]), weights=found.sizes[unknown])
    unknown_fit = np.bincount(unknown_types, (fits * found.sizes)[unknown]) / np.bincount(
        unknown_types, found.sizes[unknown]
    )
    states = States(
        evidence.sample_ratios(weighted / overall), found.weights, profiles, sizes, tree_of_profiles(profiles)
    )
    fit = np.append(np.where(sizes[:n_known] > 0, own_fit, np.nan), unknown_fit)
    return Guided(states, np.append(np.arange(n_known), n_known + unknown_types), fit, efficiencies)


def _corrected(
    counts: sparse.csr_matrix, weights: np.ndarray, means: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The reference's frequencies of weighted molecules as this slide detects them, and the genes' efficiencies."""
    corrected, efficiencies = frequencies(means) + 1e-6, np.ones(len(positions), np.float32)
    if counts.shape[0]:
        corrected, _, efficiencies = corrected_for(means, counts[:, positions] @ sparse.diags(1 / weights[positions]))
    return frequencies(corrected * weights[positions]), efficiencies


def _adapted(
    counts: sparse.csr_matrix, overall: np.ndarray, given: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each type's frequencies, its units' counts and their number.

    The frequencies lie between the `given` ones and those of the type's units: the worse they fit, the nearer those.
    """
    usual = frequencies(overall[positions])
    scores, sizes = counts[:, positions] @ log_ratios(given / usual), np.zeros(len(given))
    for _ in range(5):
        labels = (scores + _SHARE_POWER * np.log1p(sizes)).argmax(axis=1)
        sizes = np.bincount(labels, minlength=len(given))
    pooled = label_sums(counts, labels, len(given))

    # Genes that the reference lacks are learnt from the units alone.
    profiles = ratios_of(pooled, overall) * overall
    in_shared = profiles[:, positions].sum(axis=1, keepdims=True)
    misfit = _misfits(pooled[:, positions], given, usual) @ frequencies(pooled.sum(axis=1))
    trust = misfit / (misfit + _EVEN_MISFIT)
    seen = frequencies(pooled[:, positions] + _REFERENCE_MOLECULES * given)
    profiles[:, positions] = frequencies(given ** (1 - trust) * seen**trust) * in_shared
    return profiles, pooled, sizes


def _likest(own: np.ndarray, given: np.ndarray) -> np.ndarray:
    return np.argsort(-np.sqrt(given) @ np.sqrt(own), kind="stable")[:_MOST_PARTS]


def _purities(pooled: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Each type's share in the mixture of the reference that is nearest to its counts. Noise is a mixture of all."""
    totals, purities = pooled.sum(axis=1), np.zeros(len(pooled))
    for row in np.flatnonzero(totals):
        own = pooled[row] / totals[row]
        parts = _likest(own, given)
        mixture, _ = nearest_mixture(own, given[parts], 0.1 * given.mean(axis=0) + 5 / totals[row])
        purities[row] = mixture[parts == row].sum() / max(mixture.sum(), 1e-9)
    return purities


def _misfits(pooled: np.ndarray, given: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Chi² a molecule between each row of counts and the nearest mixture of the reference, less counting noise."""
    totals, misfits = pooled.sum(axis=1), np.zeros(len(pooled))
    for row in np.flatnonzero(totals):
        own = pooled[row] / totals[row]
        parts = np.vstack([given[_likest(own, given)], usual])
        mixture, precision = nearest_mixture(own, parts, 0.1 * usual + 5 / totals[row])
        misfits[row] = ((own - mixture @ parts) ** 2 - own / totals[row]) @ precision
    return misfits.clip(0)
