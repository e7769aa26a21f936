"""The chance of each pair of a block: guessed from distance, then scored."""

from collections.abc import Iterator

import numpy as np

from spotfield._core.cells.candidates import Pairs
from spotfield._core.cells.features import N_FEATURES, RELATIVE, Guess, describe, measure_inwardness, measure_rings
from spotfield._core.cells.network import fitted, log_odds
from spotfield._core.cells.scaled import ScaledBlock
from spotfield._core.cells.slide_model import SlideModel
from spotfield._core.model.counting import count_matrix
from spotfield._core.runtime.kernels import kernel

#: The network that scores pairs, by its name in the file of weights.
SCORE = "pairs"
_CELLS_AT_ONCE = 32  # their features stay in the processor's cache
_SAMPLED_CELLS = 96  # for a block's usual features
_GUESSED_ODDS = 2.5  # their log at a segment's edge; they are even at its radius and half a unit from there
_DANGLING_WEIGHT = 0.25  # what a molecule outside the segment counts towards its type: a nucleus may be empty
_LEAST_GUESSED_CHANCE = 0.08  # a pair that is guessed less chance is not scored
# A gene that is rarer in a cell's lineage than this share of the slide's frequency is in part taken as admixed.
_FOREIGN_RATIO = 0.15


class Assignment:
    """`given` are the user's types by cell, or -1."""

    def __init__(self, scaled: ScaledBlock, pairs: Pairs, model: SlideModel, given: np.ndarray) -> None:
        remoteness = pairs.gap / np.repeat(0.5 + scaled.radii.astype(np.float32), np.diff(pairs.starts))
        chance, free = _normalise(_GUESSED_ODDS * (1 - remoteness), pairs, scaled)
        kept = np.flatnonzero(chance > _LEAST_GUESSED_CHANCE)
        self.scaled, self.pairs, chance = scaled, pairs.subset(kept), chance[kept]

        sure = np.flatnonzero(chance > 0.5)
        members, shape = self.pairs.molecule[sure], (len(scaled.radii), len(model.overall))
        weights = scaled.weight[members] * np.where(scaled.holder[members] >= 0, 1, _DANGLING_WEIGHT * chance[sure])
        counts = count_matrix(self.pairs.cells()[sure], scaled.gene[members], weights, shape)
        kind = np.where(given >= 0, given, model.typed.type_cells(counts, scaled.centres).types.clip(0))
        lineage, ratios, lineage_ratios = model.typed.lineages[kind], model.type_ratios, model.lineage_ratios
        inwardness = measure_inwardness(scaled, lineage, lineage_ratios.shape)
        rings = measure_rings(scaled, kind, ratios)
        self.guess = Guess(chance, free, kind, ratios, lineage, lineage_ratios, inwardness, model.overall, rings)

    def features(self, wanted: np.ndarray, first_cell: int = 0) -> Iterator[np.ndarray]:
        """Of the pairs of the `wanted` molecules in order, a few cells at a time."""
        cells = np.arange(len(self.scaled.radii))
        for first in cells[first_cell::_CELLS_AT_ONCE]:
            yield describe(self.scaled, self.pairs, self.guess, wanted, cells[first : first + _CELLS_AT_ONCE])

    def usual_features(self) -> np.ndarray:
        """What is taken from the features before they are scored, so that one tissue's mean the same as another's."""
        cells = np.argsort(self.scaled.centres[:, 0] * 1000 % 1)[:_SAMPLED_CELLS]  # whatever the cells' order
        sample = describe(self.scaled, self.pairs, self.guess, self.scaled.holder < 0, cells)
        usual = np.zeros(N_FEATURES, np.float32)
        usual[RELATIVE] = sample.sum(axis=0)[RELATIVE] / max(len(sample), 1)
        return usual

    def score(self, needed: np.ndarray | bool = True) -> None:
        """Replace the guessed chances. Only those of the molecules that are `needed` come out right."""
        first, *rest = fitted(SCORE)
        network = np.vstack([first[:-1], first[-1] - np.einsum("i,ij->j", self.usual_features(), first[:-1])]), *rest
        wanted, scores = (self.scaled.holder < 0) & needed, np.zeros(len(self.guess.chance), np.float32)
        scores[wanted[self.pairs.molecule]] = np.concatenate([log_odds(one, network) for one in self.features(wanted)])
        chance, free = _normalise(scores, self.pairs, self.scaled)
        self.guess = self.guess._replace(chance=chance, free=free)

    def likeliest(self) -> tuple[np.ndarray, np.ndarray]:
        """By molecule of the block: its likeliest cell or -1, and the probability that it came from there."""
        own_shares = np.minimum(self.guess.lineage_ratios / _FOREIGN_RATIO, 1)
        scaled, guess = self.scaled, self.guess
        return _likeliest(scaled.gene, scaled.holder, self.pairs, guess.chance, guess.lineages, own_shares)


def _normalise(scores: np.ndarray, pairs: Pairs, scaled: ScaledBlock) -> tuple[np.ndarray, np.ndarray]:
    """The chance of each pair, and each molecule's chance of no cell, whose score is 0."""
    odds, dangling = np.exp(scores.clip(-30, 30)), (scaled.holder < 0).astype(np.float32)
    totals = dangling.copy()
    np.add.at(totals, pairs.molecule, odds)
    return odds / totals.take(pairs.molecule), dangling / totals


@kernel
def _likeliest(
    gene: np.ndarray, holder: np.ndarray, pairs: Pairs, chance: np.ndarray, types: np.ndarray, own_shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    cells, best = np.full(len(gene), -1, np.int32), np.zeros(len(gene), np.float32)
    for cell in range(len(types)):
        for j in range(pairs.starts[cell], pairs.starts[cell + 1]):
            i = pairs.molecule[j]
            # Lying within a cell's outline is not enough: the molecule must not be admixed from a neighbour.
            probability = chance[j] * own_shares[types[cell], gene[i]] if holder[i] < 0 else 1
            if probability > best[i]:
                cells[i], best[i] = cell, probability
    return cells, best
