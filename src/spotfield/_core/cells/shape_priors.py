"""What the cells of a block have in common: their sizes, and how their density falls off towards the rim."""

import numpy as np
from scipy.optimize import isotonic_regression

from spotfield._core.cells.ellipses import (
    AREA,
    N_STEPS,
    RAW_XX,
    RAW_YY,
    STEPS_PER_RADIUS,
    TOTAL,
    TYPE,
    ZZ,
    Bodies,
    Priors,
)
from spotfield._core.geometry.hulls import spreads_of

_RADII = np.arange(N_STEPS) / STEPS_PER_RADIUS
_FIRST_PROFILE = 1 / (1 + np.exp((_RADII - 1) / 0.12)) + 0.02 * np.exp(-2 * np.maximum(_RADII - 1, 0))
_FIRST_RADIUS = 6.0
_NARROWEST_RIM, _ABRUPT = 0.7, (0.19, 0.26)
# Strengths of the priors, in molecules.
_FIRST_SPREAD_STRENGTH, _SEGMENT_PULL, _PROPOSAL_PULL = 15.0, 6.0, 0.5


class Morphology:
    """Priors for the cells' ellipses, and the density at each multiple of a cell's radius."""

    def __init__(
        self, hulls: np.ndarray, gaps: np.ndarray, radius: float | None, thickness: float, density: float, edge: float
    ) -> None:
        """`edge` is the density just outside the segments over that inside them."""
        #: From 0 to 1, how surely the cells end where their segments do.
        self.abrupt = float(np.interp(edge, _ABRUPT, (1, 0)))
        #: How far from the nearest segment a cell's median dangling molecule lies.
        self.rim = float(np.clip(np.median(gaps[:: len(gaps) // 5000 + 1]), _NARROWEST_RIM, 4)) if len(gaps) else 2.0
        # Around whole cells, what dangles further out belongs to unsegmented cells or to none.
        self.rim += self.abrupt * (_NARROWEST_RIM - self.rim)
        spreads = spreads_of(hulls + 1.25 * self.rim)
        radii = np.sqrt(2 * (spreads[:, 0] + spreads[:, 2]))
        #: Of the usual cell.
        self.radius = radius or (float(np.median(radii)) if len(radii) else _FIRST_RADIUS)
        self.profile = _FIRST_PROFILE
        #: The variance of the cells' log areas that their segments and types leave unexplained.
        self.misfit = 0.0
        #: The share of the usual cell's area that its segment covers.
        self.covered = 0.0
        self._height = min(thickness, 2 * self.radius) ** 2 / 12
        self._segment_spreads = spreads_of(hulls + 0.5)
        xx, xy, yy = spreads_of(hulls).T
        self._segment_radii = 2 * np.maximum(xx * yy - xy**2, 0) ** 0.25
        spreads = np.column_stack([spreads, np.full(len(hulls), self._height)])
        self.priors = Priors(spreads, _FIRST_SPREAD_STRENGTH, _SEGMENT_PULL, density)

    def first_rates(self, distance: np.ndarray) -> np.ndarray:
        """Weights to start from, by distance from a segment."""
        return np.exp(distance * np.float32(-1 / (0.75 * self.rim)))

    def usual(self, n: int) -> Priors:
        """The priors of `n` cells that have no segment."""
        spreads = np.tile([self.radius**2 / 4, 0, self.radius**2 / 4, self._height], (n, 1))
        return Priors(spreads, _FIRST_SPREAD_STRENGTH, _PROPOSAL_PULL, self.priors.density)

    @property
    def sharpness(self) -> float:
        """The density at 0.75 radii over that at 1.25: about 7 for a Gaussian, and more for cells with a rim."""
        return float(self.profile[7:9].mean() / self.profile[12:14].mean())

    def learn_sizes(self, cells: Bodies, missed: Bodies) -> None:
        """Regress the cells' sizes and elongations on their segments'. What that leaves sets the prior's strength."""
        segmented = len(cells) > len(missed) / 10
        state = cells.state if segmented else missed.state[missed.alive]
        weight = state[:, TOTAL] / (state[:, TOTAL] + 30)
        if weight.sum() < 3:
            return

        def mean(values: np.ndarray) -> float:
            return float((weight * values).sum() / weight.sum())

        xx, xy, yy = state[:, RAW_XX : RAW_YY + 1].T
        trace = np.maximum(xx + yy, 0.5)
        size = np.log(trace)
        self.radius, self._height = np.sqrt(2 * np.exp(mean(size))), mean(state[:, ZZ])
        self.priors = self.priors._replace(density=state[:, TOTAL].sum() / state[:, AREA].sum())
        if not segmented:
            return
        own_xx, own_xy, own_yy = self._segment_spreads.T
        hint = np.log(own_xx + own_yy)
        hint -= mean(hint)
        predicted = mean(size) + hint * np.clip(mean(hint * size) / (mean(hint**2) + 1e-9), 0, 1)
        kind = state[:, TYPE].astype(int)
        predicted += (np.bincount(kind, weight * (size - predicted)) / (np.bincount(kind, weight) + 3))[kind]

        self.misfit = mean((size - predicted) ** 2)

        # As a complex number, elongation has a length from 0 to 1 and twice the angle of the long axis.
        elongation, hint = (xx - yy + 2j * xy) / trace, (own_xx - own_yy + 2j * own_xy) / (own_xx + own_yy)
        expected = hint * np.clip(mean((elongation * hint.conj()).real) / (mean(np.abs(hint) ** 2) + 1e-4), 0, 2)
        # Molecules shared with neighbours make the fitted ellipses rounder than the cells.
        expected *= 1.08
        expected /= np.maximum(1, np.abs(expected) / 0.8)
        strength = float(np.clip(3 / (mean(np.abs(elongation - expected) ** 2) + 1e-9), 8, 110))
        spreads = (
            np.exp(predicted)[:, None] / 2 * np.column_stack([1 + expected.real, expected.imag, 1 - expected.real])
        )
        spreads = np.column_stack([spreads, np.full(len(spreads), self._height)])
        self.priors = self.priors._replace(spreads=spreads, spread_strength=strength)
        self.covered = mean(np.minimum(np.pi * self._segment_radii**2 / state[:, AREA], 1))

    def learn_profile(self, histogram: np.ndarray) -> None:
        """From the molecules seen and expected at each step, as `Bodies.refit` gives them. It never rises outward."""
        seen, expected = histogram[:, :N_STEPS].copy()
        # Segments hide much of a cell's middle, so that is taken to be flat.
        middle = _RADII <= 0.55
        seen[middle], expected[middle] = seen[middle].sum(), expected[middle].sum()
        ratios = (seen + 2 * _FIRST_PROFILE) / (expected + 2)
        self.profile = isotonic_regression(ratios, weights=expected + 2, increasing=False).x
