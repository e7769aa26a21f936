"""From units to states, their tree and types."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.draws import lottery
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.signatures import candidates
from spotfield._core.signatures.admixture import fit_admixture
from spotfield._core.signatures.branches import level
from spotfield._core.signatures.counting import depths, one_hot, scaled, totals_by_gene
from spotfield._core.signatures.efficiencies import fit_efficiencies
from spotfield._core.signatures.evidence import Signatures
from spotfield._core.signatures.labelling import ratios_of, relabel
from spotfield._core.signatures.noise import gene_weights, measure_drift, measure_scatter, weights_by_abundance
from spotfield._core.signatures.pruning import prune
from spotfield._core.signatures.rare_states import add_rare_states
from spotfield._core.signatures.splitting import halved
from spotfield._core.signatures.tree import build_tree, tree_of_profiles
from spotfield._core.signatures.units import Units
from spotfield._core.vectors.groups import label_sums, number_by_size

_MOST_GRAPH_UNITS = 16_000  # the search for look-alikes costs the square of this
_ROUNDS = 2  # of relabelling before each pruning; more lets states follow fields of view
_BLOCK = 100.0  # µm: squares with gene efficiencies of their own, about half a field of view
_DOUBT_A_DRIFT = 3.0  # the further profiles drift from place to place, the less a molecule tells on the map
_SAMPLE_VARIANCE = 0.25  # the prior's, of a gene's efficiency from sample to sample
_FIRST_EFFICIENCY = 3.0  # the most of a difference between whole samples that is put down to efficiency at first


class States(NamedTuple):
    """Plain arrays, so that a record can hold them."""

    ratios: np.ndarray  # samples by states by genes, for `Signatures`
    weights: np.ndarray  # samples by genes, for `Signatures`
    profiles: np.ndarray  # states by genes: gene frequencies, cleaned of admixture
    sizes: np.ndarray  # each state's units
    tree: np.ndarray  # a SciPy linkage

    @property
    def n_types(self) -> int:
        """At the level that the data chose."""
        return 1 + np.count_nonzero(self.tree[:, 2] >= 1)

    def signatures(self, sample: int, genes: Sequence[str]) -> Signatures:
        """For the map of one sample. States that were fitted without regard to samples serve each."""
        sample = min(sample, len(self.ratios) - 1)
        return Signatures(genes, self.ratios[sample], self.weights[sample])

    def types(self, n_types: int | None = None) -> np.ndarray:
        """Each state's type, numbered from the largest."""
        return level(self.tree, n_types or self.n_types, self.sizes)


def type_profiles(states: States, types: np.ndarray, n_types: int) -> np.ndarray:
    """The gene frequencies of each type, from those of its states."""
    return frequencies(label_sums(states.profiles * (states.sizes[:, None] + 1e-3), types, n_types))


class Evidence:
    """Units' counts with what is no sign of a state divided out, and measures of the noise that is left."""

    def __init__(self, units: Units, rng: np.random.Generator) -> None:
        self.units, raw, samples = units, units.counts, units.samples
        #: The units of the graph, drawn by their places.
        self.rows = np.sort(np.argsort(lottery(units.places.astype(np.int64), 0))[:_MOST_GRAPH_UNITS])
        some, their_samples = raw[self.rows], samples[self.rows]
        efficiencies = fit_efficiencies(raw, samples, np.zeros_like(samples), _SAMPLE_VARIANCE)
        efficiencies = efficiencies.clip(1 / _FIRST_EFFICIENCY, _FIRST_EFFICIENCY)
        for _ in range(3 if samples.any() else 1):
            levelled = scaled(some, their_samples, 1 / efficiencies)
            self.points = candidates.directions(levelled, rng)
            rough = candidates.rough_clusters(self.points, rng)
            efficiencies = fit_efficiencies(some, their_samples, rough, _SAMPLE_VARIANCE)
        self.efficiencies, self.weights = efficiencies, gene_weights(levelled, rough)
        self.counts = scaled(raw, samples, self.weights / efficiencies)
        self.drift = measure_drift(
            self.counts, relabel(self.counts, self.on_all(rough), 1), units.places, units.spacing
        )
        self.nearest = candidates.look_alikes(self.points, units.places[self.rows], units.spacing, self.drift)

    def on_all(self, some: np.ndarray) -> np.ndarray:
        """Labels of the graph's units as labels of all, with -1 for the others."""
        labels = np.full(len(self.units.samples), -1)
        labels[self.rows] = some
        return labels

    def level_blocks(self, labels: np.ndarray) -> None:
        """Divide out what all states of a square share, as the fields of view do."""
        blocks = np.unique(self.units.places[:, :2] // _BLOCK @ (1, 2**20), return_inverse=True)[1]
        self.counts = scaled(self.counts, blocks, 1 / fit_efficiencies(self.counts, blocks, labels, self.drift))

    def scatter(self) -> float:
        """How far a unit lies from its state, beyond counting noise."""
        overall = frequencies(totals_by_gene(self.counts) + 0.5)
        return measure_scatter(self.weights, overall, depths(self.counts).mean())

    def weigh_by_abundance(self) -> None:
        """Change to the weights that suit a reference's types."""
        weights = weights_by_abundance(self.weights, totals_by_gene(self.units.counts))
        self.counts, self.weights = self.counts @ sparse.diags(weights / self.weights), weights

    def pruned(self, labels: np.ndarray, rounds: int = _ROUNDS) -> np.ndarray:
        labels = prune(self.counts, relabel(self.counts, labels, rounds), self.weights, self.units.touching, self.drift)
        return relabel(self.counts, labels, 0)

    def sample_ratios(self, ratios: np.ndarray) -> np.ndarray:
        """Samples by states by genes, such that each state's frequencies sum to one under the sample's efficiencies."""
        overall = frequencies(totals_by_gene(self.counts) * self.efficiencies + 0.5)
        return (ratios / (overall @ ratios.T)[:, :, None]).astype(np.float32)

    def states(self, labels: np.ndarray) -> States:
        """Of labels from 0 with no gaps."""
        counts, weights, units = self.counts, self.weights, self.units
        pooled, depth = label_sums(counts, labels), depths(counts)
        clean, _ = fit_admixture(counts, labels, units.touching @ sparse.diags(depth) @ one_hot(labels))
        links, overall = np.zeros((len(pooled), len(pooled))), frequencies(pooled.sum(axis=0) + 0.5)
        np.add.at(links, (labels[self.rows][:, None], labels[self.rows][self.nearest]), 1)
        tree = build_tree(pooled, clean, np.bincount(labels), links, self.drift, self.scatter())
        # The map sees admixture too, so it gets the uncleaned profiles.
        ratios = self.sample_ratios(ratios_of(pooled, overall))
        by_sample = weights / (frequencies(label_sums(units.counts, units.samples)) @ weights)[:, None]
        by_sample /= 1 + _DOUBT_A_DRIFT * self.drift
        profiles = frequencies(clean / weights)
        return States(ratios, by_sample.astype(np.float32), profiles.astype(np.float32), np.bincount(labels), tree)


def find_states(evidence: Evidence, rng: np.random.Generator) -> np.ndarray:
    """Each unit's state."""
    labels = relabel(evidence.counts, evidence.on_all(candidates.candidate_states(evidence.nearest, rng)), 0)
    evidence.level_blocks(labels)
    labels = evidence.pruned(labels)
    labels = evidence.pruned(evidence.pruned(halved(evidence.counts, labels, rng), 2 * _ROUNDS))
    return add_rare_states(evidence.counts, labels, evidence.units.touching, evidence.drift)


def discover(units: Units, seed: int) -> tuple[States, np.ndarray]:
    """The states that all samples share, and each unit's. Every unit must have a molecule."""
    rng = np.random.default_rng(seed)
    with serial_blas():
        evidence = Evidence(units, rng)
        labels = find_states(evidence, rng)
        labels = number_by_size(labels).astype(int)
        return evidence.states(labels), labels


def states_of_groups(counts: sparse.csr_matrix, labels: np.ndarray, weights: np.ndarray | None = None) -> States:
    """Groups of rows, found some other way, as the states of one sample. Rows labelled -1 are in none."""
    rows = np.flatnonzero(labels >= 0)
    weights = gene_weights(counts[rows], labels[rows]) if weights is None else weights
    pooled, totals = label_sums(counts, labels), totals_by_gene(counts)
    ratios, profiles = ratios_of(pooled * weights, frequencies(totals * weights + 0.5)), frequencies(pooled)
    weights = weights / (frequencies(totals) @ weights)
    ratios, weights, profiles = (one.astype(np.float32) for one in (ratios[None], weights[None], profiles))
    return States(ratios, weights, profiles, np.bincount(labels[rows]), tree_of_profiles(profiles))
