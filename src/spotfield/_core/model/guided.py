"""The model of a guided map: the reference's types as this slide shows them, and those that the reference lacks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.model.admixture import clean_profiles
from spotfield._core.model.counting import depths, one_hot, totals_by_gene, without_gaps
from spotfield._core.model.discovery import Fit
from spotfield._core.model.evidence import log_ratios, ratios_of
from spotfield._core.model.pruning import nearest_mixture
from spotfield._core.model.reference import LEAST_FIT, corrected_for, marker_fit
from spotfield._core.model.tissue import TissueModel
from spotfield._core.model.tree import tree_of_profiles
from spotfield._core.model.units import Units
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.vectors.groups import label_sums, number_by_size

#: The share of the usual sample that a guided map needs, as the reference brings the rare types.
SAMPLE_SHARE = 0.35
#: The held-out gain, in nats a molecule, at which a correction is half made. Another animal's means gain far less.
_EVEN_GAIN = 0.12
_REFERENCE_MOLECULES = 300.0  # added to a type's cells, so that a type with few keeps the reference's profile
#: What a molecule's evidence for an unknown type counts for. Those were fitted to this slide and the reference's were
#: not, so they would otherwise take its doubtful cells.
_UNKNOWN_ODDS = 0.93
#: Past this many types, those that no sampled cell has are taken as absent, or chance would give each a few pixels.
_ATLAS_TYPES = 100
_PURE = 0.5  # the share of its own type in the mixture that is nearest to a type's cells
_NEARLY = 0.6  # a `marker_fit` that is this share of another is no worse than it
#: In chi² a molecule, from the nearest mixture of the reference: a nearer state is never unknown for its misfit.
_LEAST_MISFIT = 0.1


class Guided(NamedTuple):
    """The first states are the reference's types, in order."""

    model: TissueModel
    types: np.ndarray  #: by state; those past the reference's are unknown, and -1 is no cell
    fit: np.ndarray  #: by type: its `marker_fit`, or NaN with no cells; if unknown, the nearest's
    efficiencies: np.ndarray  #: by gene of the reference


def as_given(means: np.ndarray, positions: np.ndarray, totals: np.ndarray) -> Guided:
    """The reference as it is, on samples with these `totals` by gene. Genes that it lacks are no evidence."""
    n, ratios = len(means), np.ones((len(totals), len(means), totals.shape[1]), np.float32)
    ratios[..., positions] = frequencies(means) / frequencies(totals[:, positions].sum(axis=0) + 0.5)
    profiles = np.zeros(ratios.shape[1:], np.float32)
    profiles[:, positions] = frequencies(means)
    parts = {"ratios": ratios, "profiles": profiles, "sizes": np.ones(n), "tree": tree_of_profiles(profiles)}
    return Guided(TissueModel.from_dict(parts), np.arange(n), np.full(n, np.nan), np.ones(len(positions), np.float32))


def _gain(held_out: sparse.csr_array, before: np.ndarray, after: np.ndarray) -> float:
    """By how many nats a molecule some profiles explain units better than others do."""
    overall = frequencies(totals_by_gene(held_out) + 0.5)
    old, new = ((held_out @ log_ratios(one / overall)).max(axis=1).sum() for one in (before, after))
    return max(float(new - old), 0) / max(held_out.sum(), 1)


def _between(given: np.ndarray, corrected: np.ndarray, share: float) -> np.ndarray:
    return frequencies(given ** (1 - share) * corrected**share)


def _with_efficiencies(counts: sparse.csr_array, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reference's frequencies as this slide detects its genes, and those efficiencies."""
    given = frequencies(means) + 1e-9
    if counts.shape[0] < 2:
        return given, np.ones(means.shape[1], np.float32)
    corrected, _, efficiencies = corrected_for(means, counts[::2])
    # Steeply, since a small gain may only be that of types in other shares than the reference's.
    odds = (_gain(counts[1::2], given, corrected) / _EVEN_GAIN) ** 4
    share = odds / (1 + odds)
    return _between(given, corrected, share), efficiencies**share


def _adapted(counts: sparse.csr_array, labels: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Each type's frequencies, moved towards those of its units."""

    def seen_in(rows: slice) -> np.ndarray:
        return frequencies(label_sums(counts[rows], labels[rows], len(given)) + _REFERENCE_MOLECULES * given)

    gain = _gain(counts[1::2], given, seen_in(np.s_[::2]))
    return _between(given, seen_in(np.s_[:]), gain / (gain + _EVEN_GAIN))


def _misfit(pooled: np.ndarray, given: np.ndarray) -> float:
    """Chi² a molecule between some counts and the nearest mixture of the reference, less counting noise."""
    own, total, usual = frequencies(pooled), pooled.sum() + 1e-9, given.mean(axis=0)
    floor = 0.1 * usual + 5 / total
    mixed = nearest_mixture(own, given, floor) @ given
    return float(((own - mixed) ** 2 - own / total) @ (1 / ((own + mixed) / 2 + floor)))


def _purities(profiles: np.ndarray, given: np.ndarray) -> np.ndarray:
    """By type: 1, or less if its cells are rather a mixture of the other types, as noise is."""
    floor = 0.1 * given.mean(axis=0) + 1e-6
    shares = [nearest_mixture(own, given, floor)[row] for row, own in enumerate(frequencies(profiles))]
    return np.minimum(np.array(shares) / _PURE, 1)


def _of_another_family(fits: np.ndarray, sizes: np.ndarray, families: np.ndarray) -> np.ndarray:
    """By state: whether the type that fits it best is mostly of another family, as myoepithelium is of no stroma."""
    nearest, votes = fits.argmax(axis=1), np.zeros((fits.shape[1], families.max() + 2))
    np.add.at(votes, (nearest, families), sizes * fits.max(axis=1) * (families >= 0))
    return (families >= 0) & (votes.argmax(axis=1)[nearest] != families)


class _Match(NamedTuple):
    """The states that were found de novo, against the reference."""

    fits: np.ndarray  #: states by types, from `marker_fit`
    is_known: np.ndarray  #: by state: whether the reference has it
    given: np.ndarray  #: the reference's frequencies, as this slide detects its genes
    efficiencies: np.ndarray


def _match(
    found: TissueModel, states: np.ndarray, shared: sparse.csr_array, means: np.ndarray, positions: np.ndarray
) -> _Match:
    """`shared` has the units' counts of the reference's genes, and `states` their states."""
    fits = marker_fit(found.profiles, found.sizes, means, positions)
    best = fits.max(axis=1)
    is_known = found.is_cell & (best >= LEAST_FIT)
    is_known &= ~_of_another_family(fits, found.sizes * is_known, found.families)
    # Only states that have a type set the efficiencies, which could otherwise explain any state away, as they could
    # a lone one.
    given, efficiencies = _with_efficiencies(shared[is_known[states] & (is_known.sum() > 1)], means)
    by_state = label_sums(shared, states)
    misfits = np.array([_misfit(one, given) for one in by_state])
    usual_misfit, usual_fit = np.quantile([misfits, best], 0.5, 1, weights=found.sizes, method="inverted_cdf")
    is_known &= (misfits < max(_LEAST_MISFIT, 2 * usual_misfit)) | (best > _NEARLY * usual_fit)
    # False calls fall on all genes alike. A state that they explain is poor cells of known types.
    with_noise = np.vstack([given, np.full(len(positions), 1 / len(positions))])
    is_noisy = np.array([_misfit(one, with_noise) for one in by_state]) < misfits / 2
    return _Match(fits, is_known | (is_noisy & found.is_cell & is_known.any()), given, efficiencies)


def _share_out(match: _Match, states: np.ndarray, shared: sparse.csr_array) -> np.ndarray:
    """Each unit's type among those that fit its state. The states that the reference lacks follow its types."""
    rows = match.is_known[states]
    evidence = shared[rows] @ log_ratios(match.given / frequencies(totals_by_gene(shared) + 0.5))
    is_candidate = match.fits >= _NEARLY * match.fits.max(axis=1, keepdims=True)
    labels = len(match.given) + np.searchsorted(np.flatnonzero(~match.is_known), states)
    labels[rows] = np.where(is_candidate[states[rows]], evidence, -np.inf).argmax(axis=1)
    return labels


def _model(fit: Fit, found: TissueModel, match: _Match, labels: np.ndarray, positions: np.ndarray) -> TissueModel:
    """That whose states are the `labels` of the units."""
    counts, n_known, rows = fit.units.counts, len(match.given), match.is_known[fit.labels]
    is_cell = np.append(np.ones(n_known, bool), found.is_cell[~match.is_known])
    sizes, overall = np.bincount(labels, minlength=len(is_cell)), frequencies(totals_by_gene(counts) + 0.5)
    # Genes that the reference lacks are learnt from the units alone.
    seen = ratios_of(label_sums(counts, labels, len(sizes)), overall) * overall
    in_shared = seen[:n_known, positions].sum(axis=1, keepdims=True)
    seen[:n_known, positions] = _adapted(counts[rows][:, positions], labels[rows], match.given) * in_shared
    ratios = fit.by_sample(seen / overall)
    ratios[:, n_known:] *= _UNKNOWN_ODDS
    if n_known > _ATLAS_TYPES:
        ratios[:, sizes == 0] *= 0.01
    profiles, has_cells = seen.astype(np.float32), sizes * depths(counts).mean() > _REFERENCE_MOLECULES
    profiles[has_cells] = clean_profiles(counts, without_gaps(labels), fit.units.touching)[has_cells[sizes > 0]]
    usual_depths = np.bincount(labels, depths(counts), len(sizes)) / sizes.clip(1)
    families = label_sums(one_hot(found.families[fit.labels] + 1), labels, len(sizes)).argmax(axis=1) - 1
    tree = tree_of_profiles(profiles)
    return TissueModel(ratios, profiles, sizes, usual_depths, tree, is_cell, families, found.drift, found.dispersion)


def guide(units: Units, genes: Sequence[str], means: np.ndarray, positions: np.ndarray, seed: int) -> Guided:
    """Find states de novo, keep those that no type fits, and share the other units out over the reference's types."""
    with serial_blas():
        fit, n_known = Fit(units, genes, seed), len(means)
        found = fit.run()
        shared = fit.units.counts[:, positions]
        match = _match(found, fit.labels, shared, means, positions)
        labels = _share_out(match, fit.labels, shared)
        model = _model(fit, found, match, labels, positions)
        purities = _purities(label_sums(shared, labels, len(model.sizes))[:n_known] + match.given, match.given)
        own_fit = np.diag(marker_fit(model.profiles, model.sizes, means, positions)) * purities
    own_fit[model.sizes[:n_known] == 0] = np.nan
    lacking = ~match.is_known
    weights = found.sizes[lacking, None]
    unknown = number_by_size(without_gaps(found.types()[lacking]), weights=weights[:, 0])
    nearest_fit = match.fits[lacking].max(axis=1, keepdims=True)
    unknown_fit = label_sums(nearest_fit * weights, unknown) / label_sums(weights, unknown)
    types = np.append(np.arange(n_known), np.where(unknown < 0, -1, n_known + unknown))
    return Guided(model, types, np.append(own_fit, unknown_fit), match.efficiencies)
