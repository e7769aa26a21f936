"""Which candidate states the genes confirm.

A state stays if it has markers: genes that it has several times as often, or as rarely, as the nearest mixture of the
other states. Units chose their states by their genes, so noise alone would give each state markers. They are therefore
confirmed on *blind* counts, in which a gene counts for the state that the unit's other genes choose.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from spotfield._core.model.counting import depths, without_gaps
from spotfield._core.model.evidence import Labelled, by_blocks
from spotfield._core.model.units import Units
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.kernels import kernel

_FOLDS = 5  # of the genes, each of which is judged by the others
_LEAST_CELLS = 4
_CONFIRMED = 4.0  # standard deviations, which no gene of a large panel reaches by chance
_EXPECTED = 3.5  # the same for the summed markers of a known type, of which there are only a hundred
_WELL_SUPPORTED = 50  # units
#: Markers hold this share of a state's molecules or, in deep units, this many of them.
_MARKER_SHARE, _MARKER_MOLECULES = 0.02, 2.0
#: No other gene can confirm a lone marker, such as insulin. It must be this share of the state, and this many times
#: as frequent as elsewhere.
_LONE_SHARE, _LONE_FOLD = 0.1, 15.0
_MOST_PARTS = 20  # the likest states, of which a mixture is sought


def nearest_mixture(own: np.ndarray, profiles: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """The non-negative weights with which `profiles` come nearest to `own`, by symmetric chi²."""
    fitted, weights = own, np.zeros(len(profiles))
    likest = np.argsort(-np.sqrt(profiles) @ np.sqrt(own), kind="stable")[:_MOST_PARTS]
    profiles = profiles[likest]
    for _ in range(2):
        scaled = profiles / ((own + fitted) / 2 + floor)
        root = np.linalg.cholesky(scaled @ profiles.T + 1e-7 * np.eye(len(profiles)))
        weights[likest] = nnls(root.T, solve_triangular(root, scaled @ own, lower=True, check_finite=False))[0]
        fitted = weights[likest] @ profiles
    return weights


def _blind_counts(states: Labelled) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The blind counts by state and gene; by state and fold, all molecules of their units; and each gene's fold."""
    counts, profiles = states.counts, np.exp(states.table.T) * states.overall
    marking = profiles * states.table.T
    # In turn, so that the best markers of a state lie in different folds.
    folds = (np.argsort(np.lexsort([marking.max(axis=0), marking.argmax(axis=0)])) % _FOLDS).astype(np.uint8)
    in_fold = np.eye(folds.max() + 1, dtype=np.float32)[folds]
    totals = depths(counts)
    # Without a fold, a unit's other molecules are shared out over the other genes alone.
    others, log_shares = totals[:, None] - counts @ in_fold, np.log1p(-(profiles @ in_fold).clip(max=0.999)).T

    def choose(rows: slice) -> np.ndarray:
        evidence = states.evidence(rows, folds)
        whole = evidence.sum(axis=1, keepdims=True) + states.priors
        evidence += others[rows, :, None] * log_shares.astype(np.float32)
        return np.subtract(whole, evidence, out=evidence).argmax(axis=2)

    chosen = by_blocks(choose, len(totals), _FOLDS * len(profiles))
    blind = np.zeros(profiles.shape)
    _add_blind(counts.indptr, counts.indices, counts.data, folds, chosen, blind)
    return blind, np.column_stack([np.bincount(one, totals, len(profiles)) for one in chosen.T]), folds


@kernel
def _add_blind(
    starts: np.ndarray, genes: np.ndarray, counts: np.ndarray, folds: np.ndarray, chosen: np.ndarray, blind: np.ndarray
) -> None:
    for unit in range(len(chosen)):
        for at in range(starts[unit], starts[unit + 1]):
            blind[chosen[unit, folds[genes[at]]], genes[at]] += counts[at]


class _Candidates:
    """Their counts, which are added up as they are joined."""

    def __init__(
        self, units: Units, labels: np.ndarray, dispersion: np.ndarray, fold: float, known: np.ndarray
    ) -> None:
        states = Labelled(units.counts, labels)
        self.dispersion, self.fold, self.overall = dispersion, fold, states.overall
        self.known = sparse.csr_array(known.astype(float))
        self.pooled, self.n_units = states.pooled + 1e-6, np.bincount(labels)
        self.blind, self.blind_totals, self.folds = _blind_counts(states)
        # Units of one state that touch may be parts of one cell.
        rows, columns = units.touching.nonzero()
        self.n_cells = np.bincount(labels, 1 / (1 + np.bincount(rows, labels[rows] == labels[columns], len(labels))))
        self.profiles = frequencies(self.pooled)
        self.likeness = np.sqrt(self.profiles) @ np.sqrt(self.profiles).T

    def join(self, state: int, twin: int) -> None:
        for sums in self.pooled, self.n_units, self.n_cells, self.blind, self.blind_totals:
            sums[twin] += sums[state]
        self.profiles[twin] = frequencies(self.pooled[twin])

    def judge(self, state: int, others: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Its strength, which is 1 or more if it has enough markers; and its nearest mixture's states and shares."""
        own, size = self.profiles[state], self.pooled[state].sum()
        others = others[np.argsort(-self.likeness[state, others], kind="stable")[:_MOST_PARTS]]
        shares = nearest_mixture(own, self.profiles[others], 0.1 * self.overall + 5 / size)
        others, shares = others[shares > 0], frequencies(shares[shares > 0])
        mixed = shares @ self.profiles[others]
        # Where one gene abounds, all others are rarer for that reason alone.
        shift = np.exp(np.average(np.log(own / mixed), weights=np.sqrt(np.minimum(own, mixed))))

        totals, their_totals = self.blind_totals[state], self.blind_totals[others] + 1
        seen = self.blind[state]
        expected = (shares[:, None] * totals / their_totals).take(self.folds, axis=1)
        expected = (expected * self.blind[others]).sum(axis=0)
        # Counting noise averages out over molecules, and the rest of a gene's variance only over cells.
        variance = 1 + (self.dispersion - 1) * self.n_units[state] / self.n_cells[state]
        variance *= (1 + totals * (shares**2 @ (1 / their_totals)))[self.folds]
        is_marker = self._are_confirmed(own, mixed, seen, expected, variance, _CONFIRMED)
        is_marker &= self._are_confirmed(own, mixed * shift, seen, expected * shift, variance, _CONFIRMED)
        # The markers of a known type are also tried together, since in a large panel each is too rare alone.
        sums = [self.known @ one for one in (own, mixed, seen, expected, variance * own)]
        is_shown = self._are_confirmed(sums[0], sums[1], sums[2], sums[3], sums[4] / sums[0], _EXPECTED)
        is_shown &= sums[0] > sums[1]
        depth, higher, lower = size / self.n_units[state], np.maximum(own, mixed), np.minimum(own, mixed)
        is_lone = (higher > max(_LONE_SHARE, _CONFIRMED / depth)) & (higher > self.fold * lower)
        is_marker |= is_lone & (higher > _LONE_FOLD * np.minimum(lower, self.overall))
        excess = max((higher - lower) @ is_marker, 4 * ((sums[0] - sums[1]) @ np.diag(is_shown)).max(initial=0))
        strength = excess / min(_MARKER_SHARE, _MARKER_MOLECULES / depth)
        # Of those with too few, the nearest to the others goes first, so that a mixed state goes before its parts.
        distance = (((own - mixed) ** 2 - own * self.dispersion / size) / (own + mixed)).sum()
        # But before those go the states that hardly a unit chooses blind, since no other can be confirmed against them.
        support = totals.mean() / (totals.mean() + _WELL_SUPPORTED * depth)
        return strength if strength >= 1 else 0.1 * (max(distance, 0) + 0.01) * support**2, others, shares

    def _are_confirmed(
        self,
        own: np.ndarray,
        mixed: np.ndarray,
        seen: np.ndarray,
        expected: np.ndarray,
        variance: np.ndarray,
        least: float,
    ) -> np.ndarray:
        deviations = 2 * (np.sqrt(seen + 3 / 8) - np.sqrt(expected + 3 / 8)) / np.sqrt(variance)
        is_higher = (own > self.fold * mixed) & (deviations > least)
        return is_higher | ((mixed > self.fold * own) & (deviations < -least))


def prune(units: Units, labels: np.ndarray, dispersion: np.ndarray, fold: float, known: np.ndarray) -> np.ndarray:
    """Labels without the states that the others explain, weakest first. Each joins the nearest; a few units get -1.

    A marker differs by `fold`. `known` is known types by genes, true for their markers.
    """
    candidates = _Candidates(units, labels, dispersion, fold, known)
    n_states = len(candidates.n_units)
    alive = candidates.n_cells >= min(_LEAST_CELLS, candidates.n_cells.max())
    fate, to_judge = np.where(alive, np.arange(n_states), -1), alive.copy()
    strengths, mixtures = np.full(n_states, np.inf), np.zeros((n_states, n_states))
    while alive.sum() > 1:
        for state in np.flatnonzero(to_judge & alive):
            strengths[state], others, shares = candidates.judge(
                state, np.flatnonzero(alive & (np.arange(n_states) != state))
            )
            mixtures[state] = np.bincount(others, shares, n_states)
        weakest = int(strengths.argmin())
        if strengths[weakest] >= 1:
            break
        alive[weakest], strengths[weakest] = False, np.inf
        twin = int(np.where(alive, mixtures[weakest], -1).argmax())
        to_judge = mixtures[:, weakest] > 0
        fate[fate == weakest], to_judge[twin] = twin, True
        candidates.join(weakest, twin)
    return without_gaps(fate[labels])
