"""The odds that a molecule leaked in from each source, and the fit of those odds to the slide.

Before its gene is seen, a molecule's odds of coming from a source rather than its own cell are
``(near rate × near share + far rate × far share) × a factor for its height``, with two rates for each pair of lineages.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.cells.cleaning.exposure import SOURCES, Exposed
from spotfield._core.model.admixture import anchored_shares, without_admixture
from spotfield._core.model.evidence import ratios_of
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.kernels import kernel
from spotfield._core.vectors.groups import label_sums

_HEIGHTS, _HEIGHT_STEP = 5, 0.45  # standard deviations
_ROUNDS = 40
_STRIDE_GROWTH, _LONGEST_STRIDE, _LONGEST_STEP = 1.5, 50.0, 0.4
_FIRST_RATE = 0.5
_MOST_FAR_OVER_NEAR = 1.5  # the most that the usual far rate may be; it is 0.2 to 0.9 in real tissue
_PRIOR_MOLECULES = 10.0  # that a pair's rates, or a gene's own share, must outweigh
_MOST_MOBILE = 1.5  # how many times more or less readily than others a gene may leak
# Remnants are judged on most of a source's molecules, once the rates have nearly settled.
_ANCHOR_SHARE, _LAST_ROUNDS = 0.85, 10
#: A lineage that always has the same neighbours could as well own their genes, and EM drifts that way. So it keeps at
#: most this share of a gene that admixture explains and that another lineage has this many times as often,
_MOST_KEPT, _FOREIGN_FOLD = 0.3, 2.5
_SURE_RATE = 0.1  # if the usual near rate shows that the slide has leaks at all. It is 0.5 to 0.9 in real tissue
# It may always keep this many times what it has far from the source, which is under this share of the surroundings.
_OWN_MARGIN, _NEGLIGIBLE_SHARE = 1.1, 0.01
_LEAST_OWN = 0.001  # of any gene's count
# A leak has all of its source's genes in proportion. A gene at this many times its part is the lineage's response.
_RESPONSE = 1.4


class Leaks(NamedTuple):
    """The fitted model. The first five are lineages by genes."""

    raw: np.ndarray  #: frequencies before cleaning
    profiles: np.ndarray  #: their own frequencies
    leaking: np.ndarray  #: those of what they lose, since some genes lie nearer a cell's edge
    responses: np.ndarray  #: what they make themselves for each molecule of that gene that leaks in
    #: How much more of a gene its own neighbours have than their lineages do, as a lineage meets some subtypes more.
    local_excess: np.ndarray
    rates: np.ndarray  #: targets by sources by (near, far)
    by_height: np.ndarray

    def of(self, genes: np.ndarray) -> Leaks:
        """For a slide that has these genes."""
        return self._replace(**{name: getattr(self, name).take(genes, axis=1) for name in self._fields[:5]})


@kernel(fastmath=True, forceinline=True)
def height_bin(height: float) -> int:
    """A position in `Leaks.by_height`."""
    return min(int(abs(height) / _HEIGHT_STEP), _HEIGHTS - 1)


@kernel(forceinline=True)
def count_sources(far: np.ndarray, cell: int) -> int:
    """Those of a cell that are no padding."""
    n_sources = 0
    while n_sources < SOURCES and far[cell, n_sources] > 0:
        n_sources += 1
    return n_sources


def _tally(exposed: Exposed, leaks: Leaks) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Molecules by target and gene: all, and those that come with neighbours. Then those by rate and by height.

    The last two are [attributed, predicted]: with and without a look at the genes.
    """
    seen, by_gene = np.zeros_like(leaks.profiles), np.zeros((2, *leaks.profiles.shape), np.float32)
    by_rate, at_height = np.zeros((2, *leaks.rates.shape)), np.zeros((2, _HEIGHTS))
    _add_to_tally(exposed, leaks, seen, by_gene, by_rate, at_height)
    return seen, by_gene, by_rate, at_height


@kernel(fastmath=True)
def _add_to_tally(
    exposed: Exposed, leaks: Leaks, seen: np.ndarray, by_gene: np.ndarray, by_rate: np.ndarray, at_height: np.ndarray
) -> None:
    lengths, lineages, sources, far, genes, weights, heights, near = exposed
    _, profiles, leaking, responses, local_excess, rates, by_height = leaks
    near_odds, far_odds = np.zeros(SOURCES, np.float32), np.zeros(SOURCES, np.float32)
    near_rates, sums, at = np.zeros(SOURCES, np.float32), np.zeros((SOURCES, 2, 2), np.float32), 0
    for cell, target in enumerate(lineages):
        n_sources = count_sources(far, cell)
        for slot in range(n_sources):
            near_rates[slot] = rates[target, sources[cell, slot], 0]
            far_odds[slot] = rates[target, sources[cell, slot], 1] * far[cell, slot]
        for row in range(at, at + lengths[cell]):
            gene, height = genes[row], height_bin(heights[row])
            own = profiles[target, gene] / local_excess[target, gene]
            factor, foreign, odds = by_height[height], np.float32(0), np.float32(0)
            for slot in range(n_sources):
                near_odds[slot] = near_rates[slot] * near[row, slot]
                odds += near_odds[slot] + far_odds[slot]
                foreign += (near_odds[slot] + far_odds[slot]) * leaking[sources[cell, slot], gene]
            response = foreign * responses[target, gene]
            after = weights[row] * factor / (own + factor * (foreign + response))
            before = weights[row] * factor / (np.float32(1) + factor * odds)
            seen[target, gene] += weights[row]
            by_gene[0, target, gene] += after * foreign
            by_gene[1, target, gene] += after * (foreign + response)
            at_height[0, height] += after * foreign
            at_height[1, height] += before * odds
            for slot in range(n_sources):
                given_gene = after * leaking[sources[cell, slot], gene]
                sums[slot, 0, 0] += given_gene * near_odds[slot]
                sums[slot, 0, 1] += given_gene * far_odds[slot]
                sums[slot, 1, 0] += before * near_odds[slot]
                sums[slot, 1, 1] += before * far_odds[slot]
        for slot in range(n_sources):
            for kind in range(2):
                for channel in range(2):
                    by_rate[kind, target, sources[cell, slot], channel] += sums[slot, kind, channel]
                    sums[slot, kind, channel] = 0
        at += lengths[cell]


def _shares_met(exposed: Exposed, n_lineages: int) -> np.ndarray:
    """Targets by sources: the share of the surroundings."""
    pairs = np.repeat(exposed.lineage, SOURCES), exposed.sources.ravel()
    met = sparse.coo_array(((exposed.far * exposed.lengths[:, None]).ravel(), pairs), (n_lineages,) * 2).toarray()
    rows = np.bincount(exposed.lineage, exposed.lengths, n_lineages)
    return met / np.maximum(rows, 1)[:, None]


def _far_from_source(exposed: Exposed, raw: np.ndarray) -> np.ndarray:
    """Lineages by genes: the frequency in those cells that have none of the gene's richest lineage around them."""
    is_far, source = np.ones((len(exposed.lineage), len(raw)), bool), raw.argmax(axis=0)
    cells, slots = np.nonzero(exposed.far > _NEGLIGIBLE_SHARE)
    is_far[cells, exposed.sources[cells, slots]] = False
    cell, seen = np.repeat(np.arange(len(is_far)), exposed.lengths), np.zeros_like(raw)
    np.add.at(seen, (exposed.lineage[cell], exposed.gene), exposed.weight * is_far[cell, source[exposed.gene]])
    molecules = label_sums(is_far * np.bincount(cell, exposed.weight)[:, None], exposed.lineage, len(raw))
    return seen / (molecules[:, source] + _PRIOR_MOLECULES**2)


class _Fit:
    """The state of EM."""

    def __init__(self, exposed: Exposed, raw: np.ndarray, local_excess: np.ndarray) -> None:
        self.local_excess = local_excess
        # As clean as they can be. From the raw ones, EM takes far longer to empty a leaked marker.
        self.raw, self.profiles = raw, without_admixture(raw, _shares_met(exposed, len(raw)))
        self.responses = np.zeros_like(raw)
        is_foreign = (self.profiles < _MOST_KEPT * raw) & (raw.max(axis=0) > _FOREIGN_FOLD * raw)
        self.ceilings = np.where(
            is_foreign, np.maximum(_MOST_KEPT * raw, _OWN_MARGIN * _far_from_source(exposed, raw)), 1
        )
        self.mobility, self.by_height = np.ones(raw.shape[1]), np.ones(_HEIGHTS)
        self.rates, self.usual = np.full((len(raw), len(raw), 2), _FIRST_RATE), np.full(2, _FIRST_RATE)
        self._strides, self._steps = np.ones_like(self.rates), np.zeros_like(self.rates)

    def leaks(self) -> Leaks:
        leaking = frequencies(self.profiles * self.mobility)
        parts = self.raw, self.profiles, leaking, self.responses, self.local_excess, self.rates, self.by_height
        return Leaks(*(one.astype(np.float32) for one in parts))

    def improve(self, exposed: Exposed, *, remnants: bool) -> None:
        leaks = self.leaks()
        seen, (moved, with_neighbors), (attributed, predicted), at_height = _tally(exposed, leaks)
        shares = attributed.sum(axis=2) / (seen.sum(axis=1, keepdims=True) + 1e-9)
        # Where the sample has few molecules of a gene, its leak follows from the shares of the sources.
        expected = np.minimum(shares @ leaks.leaking * self.local_excess / self.raw, 1)
        foreign = (moved + _PRIOR_MOLECULES * expected) / (seen + _PRIOR_MOLECULES)
        self.profiles = frequencies(self.raw * np.maximum(1 - foreign, _LEAST_OWN))
        if remnants:
            self._remove_remnants(leaks.leaking, shares)
        if remnants and self.usual[0] > _SURE_RATE:
            self.profiles = frequencies(np.minimum(self.profiles, self.ceilings))
        leaked = predicted.sum(axis=2) @ leaks.leaking * self.local_excess
        self.responses = _responses(with_neighbors, leaked)
        mobility = _reshaped(self.mobility, moved.sum(axis=0), leaked.sum(axis=0))
        self.mobility = mobility.clip(1 / _MOST_MOBILE, _MOST_MOBILE)
        self.by_height = _reshaped(self.by_height, *at_height)
        self._move_rates(attributed, predicted)

    def _remove_remnants(self, leaking: np.ndarray, shares: np.ndarray) -> None:
        """Take out what profiles still hold of their main sources in proportion, unless that dwarfs the leak.

        A lineage that always lies among the same neighbours shows the likelihood only a part of their leak.
        """
        for source in np.argsort(-shares, axis=1, kind="stable")[:, :2].T:
            arriving = leaking[source] * self.local_excess
            remnants = anchored_shares(self.profiles, arriving, _ANCHOR_SHARE)
            remnants *= remnants < 2 * shares[np.arange(len(shares)), source]
            self.profiles = np.maximum(self.profiles - remnants[:, None] * arriving, _LEAST_OWN * self.raw)
        self.profiles = frequencies(self.profiles)

    def _move_rates(self, attributed: np.ndarray, predicted: np.ndarray) -> None:
        self.usual = (attributed.sum(axis=(0, 1)) + 1e-3) / ((predicted / self.rates).sum(axis=(0, 1)) + 1e-3)
        steps = _steps(self.rates / self.usual, attributed, predicted)
        # EM creeps where genes tell little, so a rate strides out for as long as it keeps its direction.
        longer = np.minimum(self._strides * _STRIDE_GROWTH, _LONGEST_STRIDE)
        self._strides, self._steps = np.where(steps * self._steps > 0, longer, 1 + self._strides / 4), steps
        self.rates = self.rates * np.exp((self._strides * steps).clip(-_LONGEST_STEP, _LONGEST_STEP))


def fit_leaks(exposed: Exposed, pooled: np.ndarray, local_excess: np.ndarray) -> Leaks:
    """By EM on a sample of cells. `pooled` has all cells' counts by lineage, which pin down the rarer genes."""
    overall = frequencies(pooled.sum(axis=0) + 0.5)
    fit = _Fit(exposed, ratios_of(pooled, overall) * overall, local_excess)
    for done in range(_ROUNDS):
        fit.improve(exposed, remnants=done >= _ROUNDS - _LAST_ROUNDS)
    # Cells also resemble their surroundings without any leak. Only a rise towards their edges proves one.
    fit.rates[..., 1] *= min(_MOST_FAR_OVER_NEAR * fit.usual[0] / fit.usual[1], 1)
    return fit.leaks()


def _steps(factors: np.ndarray, attributed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """EM's steps in the logarithms of some factors, under a prior around 1."""
    return np.log((attributed + _PRIOR_MOLECULES) / (predicted + _PRIOR_MOLECULES * factors))


def _reshaped(factors: np.ndarray, attributed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Factors after one step that leaves their common level to the rates."""
    return factors * np.exp(_steps(factors, attributed, predicted * attributed.sum() / (predicted.sum() + 1e-9)))


def _responses(with_neighbors: np.ndarray, leaked: np.ndarray) -> np.ndarray:
    """`Leaks.responses`, where they are no chance."""
    is_response = with_neighbors > _RESPONSE * leaked + 4 * np.sqrt(leaked + 1)
    return is_response * (with_neighbors / (leaked + 1e-6) - 1)
