"""Scoring a block's pairs several times, each time with the cells that the last scores imply."""

from collections.abc import Iterator

import numpy as np

from spotfield._core.cells.candidates import Pairs
from spotfield._core.cells.features import Estimate, describe, measure_inwardness, measure_rings
from spotfield._core.cells.network import Network, log_odds
from spotfield._core.cells.profiles import DANGLING_WEIGHT, Profiles, neighbors_of
from spotfield._core.cells.scene import Scene, blurred
from spotfield._core.runtime.kernels import kernel
from spotfield._core.signatures.counting import count_matrix

#: The networks of the passes, by their names in the file of weights.
PASSES = "first pass", "second pass"
_CELLS_AT_ONCE = 64  # their features stay in the processor's cache
_HOPELESS = 0.015  # a pair with less chance is not scored again
# A gene that is rarer in a cell's lineage than this share of the slide's frequency is in part taken as admixed.
_FOREIGN_RATIO = 0.15
_FREE_WIDTH = 0.5  # units: the blur under which a cell with no segment is one peak


class Assignment:
    """The chance of each pair of a block. It starts from distance alone."""

    def __init__(self, scene: Scene, pairs: Pairs, types: Profiles, lineages: Profiles, given: np.ndarray) -> None:
        self.scene, self.pairs, self._types, self._lineages, self._given = scene, pairs, types, lineages, given
        self._neighbors = neighbors_of(scene.centres)
        # Even odds at the segment's radius and half a unit from its edge.
        self._weigh(4 - 4 * pairs.gap / (0.5 + scene.radii.astype(np.float32))[pairs.cells()])
        self.lineage = self._classify(lineages)
        self.inwardness = measure_inwardness(scene, self.lineage, lineages.ratios.shape)

    def _weigh(self, scores: np.ndarray) -> None:
        scene = self.scene
        chance, self.free = _normalise(np.exp(scores.clip(-30, 30)), self.pairs.molecule, scene.holder)
        kept = np.flatnonzero(chance > _HOPELESS)
        self.pairs, self.chance = self.pairs.subset(kept), chance[kept]

    def _classify(self, profiles: Profiles) -> np.ndarray:
        scene = self.scene
        sure = np.flatnonzero(self.chance > 0.5)
        members = self.pairs.molecule[sure]
        shape = len(scene.radii), len(profiles.overall)
        weights = scene.weight[members] * np.where(scene.holder[members] >= 0, 1, DANGLING_WEIGHT * self.chance[sure])
        counts = count_matrix(self.pairs.cells()[sure], scene.gene[members], weights, shape)
        return np.where(self._given >= 0, self._given, profiles.likeliest(counts, self._neighbors))

    def estimate(self) -> Estimate:
        scene, types = self.scene, self._types
        free_density = blurred(scene.pixel, self.free * scene.weight, scene.density.shape, _FREE_WIDTH)
        cell_types = self._classify(types)
        rings = measure_rings(scene, cell_types, types.ratios)
        return Estimate(
            self.chance,
            self.free,
            free_density,
            cell_types,
            types.ratios,
            self.lineage,
            self._lineages.ratios,
            self.inwardness,
            types.overall,
            rings,
        )

    def features(self, wanted: np.ndarray) -> Iterator[np.ndarray]:
        """Of the pairs of the `wanted` molecules in order, a few cells at a time."""
        last, n_cells = self.estimate(), len(self.scene.radii)
        for first in range(0, n_cells, _CELLS_AT_ONCE):
            yield describe(self.scene, self.pairs, last, wanted, first, min(first + _CELLS_AT_ONCE, n_cells))

    def rescore(self, network: Network, needed: np.ndarray | bool = True) -> None:
        """One pass. Only the molecules that are `needed` come out right."""
        wanted, scores = (self.scene.holder < 0) & needed, np.zeros(len(self.chance), np.float32)
        scores[wanted[self.pairs.molecule]] = np.concatenate(
            [log_odds(some, network) for some in self.features(wanted)]
        )
        self._weigh(scores)

    def likeliest(self) -> tuple[np.ndarray, np.ndarray]:
        """By molecule of the scene: its likeliest cell or -1, and the probability that it came from there."""
        own_shares = np.minimum(self._lineages.ratios / _FOREIGN_RATIO, 1)
        return _likeliest(self.scene, self.pairs, self.chance, self.lineage, own_shares)


@kernel(error_model="numpy")
def _normalise(odds: np.ndarray, molecule: np.ndarray, holder: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The chance of each pair, and each molecule's chance of no cell, whose odds are 1."""
    totals, chance = np.ones(len(holder), np.float32), np.empty(len(odds), np.float32)
    for j, i in enumerate(molecule):
        totals[i] += odds[j]
    for j, i in enumerate(molecule):
        chance[j] = odds[j] / totals[i] if holder[i] < 0 else 1
    return chance, (holder < 0) / totals


@kernel
def _likeliest(
    scene: Scene, pairs: Pairs, chance: np.ndarray, types: np.ndarray, own_shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    cells, best = np.full(len(scene.gene), -1, np.int32), np.zeros(len(scene.gene), np.float32)
    for cell in range(len(types)):
        for j in range(pairs.starts[cell], pairs.starts[cell + 1]):
            i = pairs.molecule[j]
            # Lying within a cell's outline is not enough: the molecule must not be admixed from a neighbour.
            probability = chance[j] * own_shares[types[cell], scene.gene[i]] if scene.holder[i] < 0 else 1
            if probability > best[i]:
                cells[i], best[i] = cell, probability
    return cells, best
