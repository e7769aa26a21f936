"""Domains as a hidden Potts model: each has its own mix of cell types, and neighbouring bins tend to share one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from spotfield._core.domains.composition_bins import Bins
from spotfield._core.domains.oriented_blur import Steering, blur, steer
from spotfield._core.vectors.groups import k_means, nearest_centroid

# Standard deviations of the windows, as shares of the radius. `benchmarks/fit_domains.py` chose the votes'.
_EVIDENCE, _VOTE, _GRADIENT, _START, _DIRECTION = 0.12, 0.6, 0.3, 0.4, 1.3
# Weights of a bin's evidence, its neighbours' votes and the log of the domain's size, in its log odds.
_EVIDENCE_WEIGHT, _VOTE_WEIGHT, _SIZE_WEIGHT = 21.5, 13.0, 0.75
# The share of other domains' cells in each domain, so that a stray cell decides little.
_STRAY_SHARE = 0.2
# Evidence is a density power divergence. The log-likelihood, its limit at 0, lets a domain grow into any neighbour
# whose types it tolerates better than the neighbour tolerates its own.
_POWER = 0.4
_PACKING_WEIGHT = 1.0
# A bin votes by this power of its cells. By their number, a dense layer would outvote its sparse neighbours.
_VOTER_POWER = 0.75
# Nats that a border costs for each cell along it, and that a domain costs.
_BORDER_COST, _DOMAIN_COST = 0.5, 20.0
# Where types are mixed at random, borders still wind their way to some gain. Both costs then rise by this factor.
_DOUBT_IF_RANDOM = 3.0
# The z-score from which nearby bins count as more alike than at random.
_STRUCTURED = 2.5
# A domain must also explain this share of what all explain, unless it differs by this much for each cell.
_MIN_SHARE, _CLEAR_CONTRAST, _CLEAR_GAIN = 0.02, 0.5, 100.0
_MAX_FEATURES = 48
_SAMPLE = 3000


@dataclass(frozen=True)
class _Tissue:
    """The bins of all maps, stacked."""

    steerings: Sequence[Steering]
    radius: float
    #: Bins by types, in cells.
    cells: sparse.csr_array
    #: Cells in a bin, averaged over its surroundings.
    density: np.ndarray

    def smooth(self, values: np.ndarray, share: float) -> np.ndarray:
        parts = np.split(values, np.cumsum([len(steering.bins) for steering in self.steerings])[:-1])
        return np.vstack([s.smooth(part, share * self.radius) for s, part in zip(self.steerings, parts, strict=True)])


class _MeanField:
    """Each bin's probability of each domain."""

    def __init__(self, tissue: _Tissue, labels: np.ndarray) -> None:
        self.tissue = tissue
        self.overall = tissue.cells.sum(axis=0, dtype=float) / tissue.cells.sum(dtype=float)
        self.membership = _one_hot(np.unique(labels, return_inverse=True)[1])
        self.scores = self.membership.copy()
        self.voters = (tissue.density[:, None] + np.float32(0.01) * tissue.density.mean()) ** _VOTER_POWER
        self.turnout = tissue.smooth(self.voters, _VOTE)
        # Evidence grows with the root of the cells seen, which keeps its noise the same in dense and sparse tissue.
        # The half cell added keeps a lone cell from outvoting its surroundings.
        bins = tissue.steerings[0].bins
        unit = np.prod([tissue.radius / 5 / side for side, n in zip(bins.size, bins.shape, strict=True) if n > 1])
        self.gain = (_EVIDENCE_WEIGHT * unit / np.sqrt(tissue.density * unit + 0.5)).astype(np.float32)[:, None]
        self.border_scale = np.sqrt(tissue.density) * 1.25 * bins.size[2] / (_VOTE * tissue.radius)

    def votes(self, membership: np.ndarray) -> np.ndarray:
        return self.tissue.smooth(membership * self.voters, _VOTE) / self.turnout

    def relax(self, n_rounds: int, keep: int) -> None:
        """Refit the domains and relabel the bins, but never so far that fewer than ``keep`` domains remain."""
        for _ in range(n_rounds):
            counts = (self.tissue.cells.T @ self.membership).T
            shares = self._shares(counts)
            shares = (1 - _STRAY_SHARE) * shares + _STRAY_SHARE * shares.mean(axis=0)
            fit = shares**_POWER / _POWER - (shares ** (1 + _POWER)).sum(axis=1, keepdims=True) / (1 + _POWER)
            # Without a Poisson term for the packing, a dense layer would spread far into sparse neighbours.
            packing = (counts.sum(axis=1) + 0.01) / (self.membership.sum(axis=0) + 0.01)
            fit += _PACKING_WEIGHT * np.log(packing)[:, None]
            evidence = self.tissue.cells @ fit.T.astype(np.float32) - _PACKING_WEIGHT * packing
            scores = self.tissue.smooth(evidence, _EVIDENCE) * self.gain
            scores += _VOTE_WEIGHT * self.votes(self.membership) + _SIZE_WEIGHT * np.log1p(counts.sum(axis=1))
            labels = scores.argmax(axis=1)
            alive = np.bincount(labels, minlength=scores.shape[1]) > 0
            if alive.sum() < min(keep, len(alive)):
                return
            scores -= np.take_along_axis(scores, labels[:, None], axis=1)
            self.scores = scores if alive.all() else scores[:, alive]
            odds = np.exp(np.maximum(self.scores, -30))
            self.membership = odds / odds.sum(axis=1, keepdims=True)

    def merge_one_pair(self, doubt: float, *, only_weak: bool) -> bool:
        """Merge the two domains that gain least from being apart; with ``only_weak``, if that gain is too small."""
        hard = _one_hot(self.scores.argmax(axis=1), self.scores.shape[1])
        counts = (self.tissue.cells.T @ hard).T.astype(float)
        borders = (hard.T * self.border_scale) @ self.votes(hard)
        apart = self._log_likelihood(counts)
        gain = apart[:, None] + apart - self._log_likelihood(counts[:, None] + counts)
        gain -= doubt * _BORDER_COST * (borders + borders.T)
        np.fill_diagonal(gain, np.inf)
        if only_weak:
            sizes = counts.sum(axis=1) + 1e-6
            explained = apart.sum() - self._log_likelihood(counts.sum(axis=0))
            clear = _CLEAR_GAIN + _CLEAR_CONTRAST * sizes[:, None] * sizes / (sizes[:, None] + sizes)
            gain[gain > doubt * _DOMAIN_COST + np.minimum(_MIN_SHARE * explained, clear)] = np.inf
        if np.isinf(gain.min()):
            return False
        kept, gone = np.unravel_index(gain.argmin(), gain.shape)
        self.membership[:, kept] += self.membership[:, gone]
        self.scores[:, kept] = np.maximum(self.scores[:, kept], self.scores[:, gone])
        self.membership, self.scores = np.delete(self.membership, gone, axis=1), np.delete(self.scores, gone, axis=1)
        return True

    def _shares(self, counts: np.ndarray) -> np.ndarray:
        return (counts + self.overall) / (counts.sum(axis=-1, keepdims=True) + 1)

    def _log_likelihood(self, counts: np.ndarray) -> np.ndarray:
        return xlogy(counts, (1 - _STRAY_SHARE) * self._shares(counts) + _STRAY_SHARE * self.overall).sum(axis=-1)


def fit_potts(maps: Sequence[Bins], radius: float, n_domains: int | None, rng: np.random.Generator) -> np.ndarray:
    """Start from too many domains and merge them. Returns the log odds of each domain for the bins of all maps."""
    tissue, features = _describe(maps, radius)
    area = sum(len(bins) * bins.size[1] * bins.size[2] for bins in maps)
    n_start = max(int(np.clip(np.sqrt(area) / radius * 0.6, 20, 40)), 2 * (n_domains or 0))
    weights = tissue.cells.sum(axis=1, dtype=float)
    sample = features[rng.choice(len(features), _SAMPLE, p=weights / weights.sum())]
    field = _MeanField(tissue, nearest_centroid(features, k_means(sample, n_start, rng)))
    del features
    keep = n_domains or 1
    field.relax(3, keep)
    mixed = n_domains is None and max(_likeness(bins, 0.4 * radius) for bins in maps) < _STRUCTURED
    doubt = _DOUBT_IF_RANDOM if mixed else 1.0
    settled = False
    while True:
        # A domain that seemed worth keeping may dwindle as the borders settle, so look again afterwards.
        merged = field.scores.shape[1] > keep and field.merge_one_pair(doubt, only_weak=n_domains is None)
        if settled and not merged:
            return field.scores
        field.relax(1 if merged else 4, keep)
        settled = not merged


def _describe(maps: Sequence[Bins], radius: float) -> tuple[_Tissue, np.ndarray]:
    """The tissue, and the root of each bin's surrounding composition, whose distances are Hellinger's."""
    n_types = maps[0].counts.shape[1]
    rank = np.argsort(np.argsort(-sum(bins.counts.sum(axis=0) for bins in maps), kind="stable"))
    # With very many types, rare ones share a feature with a common one. The model itself keeps them all apart.
    folding = np.eye(min(n_types, _MAX_FEATURES), dtype=np.float32)[rank % _MAX_FEATURES]
    steerings, cells, densities, features = [], [], [], []
    for bins in maps:
        cells.append((bins.counts / _pixels_in_a_cell(bins)).astype(np.float32))
        folded = cells[-1] @ folding
        nearby = blur(bins, folded, _GRADIENT * radius)
        densities.append(nearby.sum(axis=1))
        steerings.append(steer(bins, _root_shares(nearby), densities[-1], _DIRECTION * radius))
        features.append(_root_shares(steerings[-1].smooth(folded, _START * radius)))
    return _Tissue(steerings, radius, sparse.vstack(cells, "csr"), np.concatenate(densities)), np.vstack(features)


def _pixels_in_a_cell(bins: Bins) -> float:
    """How many pixels make one independent observation, from how much more alike they are nearby than two bins off."""
    counts = bins.counts.astype(float)
    totals = counts.sum(axis=1)
    estimates = []
    for axis in (1, 2):
        alike, pairs = np.zeros(3), np.zeros(3)
        for lag in range(3):
            others = bins.neighbors(axis, lag)
            here = np.flatnonzero(others >= 0)
            alike[lag], pairs[lag] = (
                counts[here].multiply(counts[others[here]]).sum(),
                totals[here] @ totals[others[here]],
            )
        chance = alike[2] / pairs[2] if pairs[2] else 0.0
        excess = alike - chance * pairs
        if chance < 1 and excess[0] > 0:
            spill = (1 + 2 * max(excess[1] / excess[0], 0)) ** 2
            estimates.append(0.75 * spill * excess[0] / ((1 - chance) * totals.sum()))
    # Across a layer, the layer itself looks like one large cell.
    return float(np.clip(min(estimates, default=totals.mean()), 1, np.prod(bins.pixels) * 2))


def _likeness(bins: Bins, distance: float) -> float:
    """The z-score of how alike bins this far apart are, along the axis or diagonal on which they are most so."""
    counts, totals = bins.counts.astype(float), bins.counts.sum(axis=1)
    overall = np.maximum(counts.sum(axis=0) / totals.sum(), 1e-12)
    scaled = counts @ sparse.diags_array(1 / overall)
    z, y, x = (max(round(distance / side), 1) for side in bins.size)
    below = bins.neighbors(1, y)
    diagonals = [np.where(below < 0, -1, bins.neighbors(2, shift)[below]) for shift in (x, -x)]
    scores = []
    for others in (bins.neighbors(0, z), below, bins.neighbors(2, x), *diagonals):
        here = np.flatnonzero(others >= 0)
        # The product of two bins' Pearson residuals, which has a mean of 0 if they are independent.
        products = scaled[here].multiply(counts[others[here]]).sum(axis=1) - totals[here] * totals[others[here]]
        scores.append(products.sum() / (np.linalg.norm(products) + 1e-9))
    return max(scores)


def _root_shares(counts: np.ndarray) -> np.ndarray:
    return np.sqrt(counts / (counts.sum(axis=1, keepdims=True) + np.float32(1e-12)))


def _one_hot(labels: np.ndarray, n_labels: int | None = None) -> np.ndarray:
    return np.eye(n_labels or labels.max() + 1, dtype=np.float32)[labels]
