"""Which candidate states the cells support. Distances between profiles are chi² a molecule."""

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.counting import without_gaps
from spotfield._core.signatures.labelling import blind_counts
from spotfield._core.vectors.groups import label_sums

#: A state differs from every mixture of the others by at least this share of the drift within states.
LEAST_DRIFTS = 0.2
# The part of that difference which other genes confirm is at least this many standard deviations of one unit,
_LEAST_CONFIRMED = 0.4
# after this many times its sampling noise is taken off. It is above 1 because units chose their states.
_NOISE_MARGIN = 1.5
_BEYOND_DOUBT = 4.0  # standard deviations that no choice of units reaches by chance; one marker alone may show these
LEAST_CELLS = 5
_FEW_MOLECULES = 5  # genes with fewer than this in a state are mostly noise, and weigh less
_MOST_PARTS = 30  # the likest states, of which a mixture is sought
_TWIN = 0.7  # a state that is this much one other state joins it; any other mixture is shared out


def nearest_mixture(own: np.ndarray, profiles: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The non-negative mixture of `profiles` nearest to `own` by symmetric chi², and each gene's precision in it."""
    precision = 1 / (own + floor)
    for _ in range(2):
        scaled = profiles * precision
        root = np.linalg.cholesky(scaled @ profiles.T + 1e-7 * np.eye(len(profiles)))
        mixture = nnls(root.T, solve_triangular(root, scaled @ own, lower=True, check_finite=False))[0]
        precision = 1 / ((own + mixture @ profiles) / 2 + floor)
    return mixture, precision


def cells_in(labels: np.ndarray, touching: sparse.csr_matrix) -> np.ndarray:
    """At least how many cells each state has: units of one state that touch may be one cell."""
    rows, columns = touching.nonzero()
    return np.bincount(labels, 1 / (1 + np.bincount(rows, labels[rows] == labels[columns], len(labels))))


def prune(
    counts: sparse.csr_matrix, labels: np.ndarray, weights: np.ndarray, touching: sparse.csr_matrix, drift: float
) -> np.ndarray:
    """Labels without the states that the others explain, weakest first. Units of a mixed state get -1.

    A difference is confirmed on *blind* counts, in which each gene of a unit goes to the state that the unit's other
    genes choose. Noise that is independent from gene to gene, however large, leaves no difference there.
    """
    plain, blind = label_sums(counts, labels) + 1e-6, blind_counts(counts, labels) + 1e-6
    units, cells, overall = np.bincount(labels), cells_in(labels, touching), frequencies(plain.sum(axis=0))
    profiles, sizes, n = frequencies(plain), plain.sum(axis=1), len(units)
    likeness = np.sqrt(profiles) @ np.sqrt(profiles).T
    alive = cells >= min(LEAST_CELLS, cells.max())

    def judge(state: int) -> tuple[float, np.ndarray]:
        others, mixture = np.flatnonzero(alive & (np.arange(n) != state)), np.zeros(n)
        others = others[np.argsort(-likeness[state, others], kind="stable")[:_MOST_PARTS]]
        mixture[others], precision = nearest_mixture(
            profiles[state], profiles[others], 0.1 * overall + _FEW_MOLECULES / sizes[state]
        )
        parts = np.append(np.flatnonzero(mixture), state)
        contrast = np.append(-mixture[parts[:-1]], 1)
        excess, confirmed = contrast @ profiles[parts], contrast @ frequencies(blind[parts])
        # Counting noise averages out over molecules, and the rest of a gene's variance only over cells.
        inflation = weights + (1 - weights) * (units / cells)[parts, None]
        noise = contrast**2 / sizes[parts] @ (profiles[parts] * inflation) @ precision
        length, deviation = np.sqrt(excess**2 @ precision) + 1e-12, np.sqrt(units[state] / sizes[state])
        seen, confirmed = length - np.sqrt(noise), (confirmed * excess @ precision - _NOISE_MARGIN * noise) / length
        real = max(confirmed / _LEAST_CONFIRMED, seen / _BEYOND_DOUBT) / deviation
        return min(real, seen / np.sqrt(LEAST_DRIFTS * drift + 1e-9)), mixture

    fate, stale, strength, mixtures = np.where(alive, np.arange(n), -1), alive, np.full(n, np.inf), np.zeros((n, n))
    while alive.sum() > 1:
        for state in np.flatnonzero(stale & alive):
            strength[state], mixtures[state] = judge(state)
        if strength[weakest := strength.argmin()] >= 1:
            break
        alive[weakest], strength[weakest], twin = False, np.inf, mixtures[weakest].argmax()
        stale = mixtures[:, weakest] > 0.02
        joins = alive[twin] and mixtures[weakest, twin] > _TWIN
        fate[fate == weakest] = twin if joins else -1
        if joins:
            for one in plain, blind, units, cells, sizes:
                one[twin] += one[weakest]
            profiles[twin], stale[twin] = frequencies(plain[twin]), True
    return without_gaps(fate[labels])
