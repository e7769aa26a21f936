"""Fitting the model: from units to their states."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from spotfield._core.model.admixture import clean_profiles
from spotfield._core.model.artefacts import (
    are_distorted,
    are_false_calls,
    are_free_rna,
    are_of_fields,
)
from spotfield._core.model.counting import scaled, totals_by_gene, without_gaps
from spotfield._core.model.evidence import neighbors_of, ratios_of, relabel
from spotfield._core.model.known_types import families_of, markers_to_look_for, suggest, usual_types
from spotfield._core.model.noise import fit_efficiencies, measure_dispersion, measure_drift
from spotfield._core.model.proposals import look_for, look_inside
from spotfield._core.model.pruning import prune
from spotfield._core.model.tissue import TissueModel
from spotfield._core.model.tree import build_tree
from spotfield._core.model.units import Units
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.vectors.groups import label_sums, number_by_size
from spotfield._core.vectors.neighbors import neighbor_matrix

_EM_STEPS = 2
#: A marker differs by this fold, and by more the more a state's genes drift from place to place, up to the last.
_LEAST_FOLD, _FOLD_PER_DRIFT, _MOST_FOLD = 1.25, 7.0, 3.0
_FIRST_EFFICIENCY = 3.0  # the most of a difference between whole samples that is put down to efficiency at first


class Fit:
    """Units with their samples' efficiencies divided out, and each one's state so far."""

    def __init__(self, units: Units, genes: Sequence[str], seed: int) -> None:
        self._raw, self.genes, self._seed = units.counts, genes, seed
        self.units, self.known = units, markers_to_look_for(genes)
        self.labels = np.zeros(len(units.samples), int)
        self.efficiencies = np.ones((units.samples.max() + 1, len(genes)))
        self._level(most=_FIRST_EFFICIENCY)

    def _level(self, most: float = np.inf) -> None:
        if len(self.efficiencies) > 1:
            samples = self.units.samples
            self.efficiencies = fit_efficiencies(self._raw, samples, self.labels).clip(1 / most, most)
            self.units = replace(self.units, counts=scaled(self._raw, samples, 1 / self.efficiencies))

    def _settled(self, labels: np.ndarray) -> np.ndarray:
        """After a little EM. While the main kinds are sought, a gene that comes in bursts counts for less.

        Subtypes may differ in just such a gene, as the cells of an islet do.
        """
        counts, is_placed = self.units.counts, labels >= 0
        if not self.labels.any():
            weights = 1 / measure_dispersion(counts[is_placed], labels[is_placed])
            counts = scaled(counts, np.zeros(len(labels), int), weights[None])
        return relabel(counts, labels, _EM_STEPS)

    def _keep_confirmed(self, candidates: np.ndarray, dispersion: np.ndarray) -> None:
        fold = min(_LEAST_FOLD + _FOLD_PER_DRIFT * self.drift, _MOST_FOLD)
        self.labels = self._settled(prune(self.units, candidates, dispersion, fold, self.known))
        self._level()

    def _parts(self, seed: int) -> np.ndarray:
        return self._settled(look_inside(self.units.counts, self.labels, seed))

    def run(self) -> TissueModel:
        """Cut the tissue into its main kinds, look inside each, and then look for the usual cell types."""
        candidates, units = self._parts(self._seed + 1), self.units
        self.drift = measure_drift(units.counts, candidates, units.places, units.spacing)
        self._keep_confirmed(candidates, measure_dispersion(units.counts, candidates))
        if self.labels.any():
            self._keep_confirmed(self._parts(self._seed + 2), measure_dispersion(self.units.counts, self.labels))
        if len(self.known):
            counts = self.units.counts
            candidates = self._settled(look_for(counts, self.labels, self.known))
            self._keep_confirmed(candidates, measure_dispersion(counts, self.labels))
        if np.ptp(self.units.marks[:, 2]):
            is_sound = ~are_distorted(self.units, self.labels)[self.labels]
            self.units, self.labels = self.units.subset(is_sound), without_gaps(self.labels[is_sound])
        return self._model()

    def _model(self) -> TissueModel:
        """States are numbered from the largest."""
        self.labels = labels = number_by_size(self.labels).astype(int)
        counts, sizes = self.units.counts, np.bincount(labels)
        pooled, profiles = label_sums(counts, labels), clean_profiles(counts, labels, self.units.touching)
        is_noise = are_of_fields(self.units, labels) | are_false_calls(pooled)
        is_cell = ~are_free_rna(self.units, labels) & ~(is_noise & (sizes @ is_noise < sizes.sum() / 2))
        is_cell |= not is_cell.any()
        usual_depths = pooled.sum(axis=1) / sizes
        names = [one.name for one in suggest(profiles, pooled, usual_depths, self.genes, usual_types())]
        tree = build_tree(pooled, sizes, self.drift, np.array(names), is_cell)
        ratios = self.by_sample(ratios_of(pooled, frequencies(pooled.sum(axis=0) + 0.5)))
        noise = self.drift, float(measure_dispersion(counts, labels) @ frequencies(pooled.sum(axis=0)))
        return TissueModel(ratios, profiles, sizes, usual_depths, tree, is_cell, families_of(names), *noise)

    def by_sample(self, ratios: np.ndarray) -> np.ndarray:
        """Samples by states by genes, such that each state's frequencies sum to one under the sample's efficiencies."""
        overall = frequencies(totals_by_gene(self.units.counts) * self.efficiencies + 0.5)
        return (ratios / (overall @ ratios.T)[:, :, None]).astype(np.float32)


def discover(units: Units, genes: Sequence[str], seed: int) -> TissueModel:
    """The model that all samples share. Every unit must have a molecule."""
    with serial_blas():
        return Fit(units, genes, seed).run()


def model_of_labels(counts: sparse.csr_array, places: np.ndarray, labels: np.ndarray, n_labels: int) -> TissueModel:
    """The model whose states are the user's labels of some cells. Those labelled -1 shape none."""
    model, rows = TissueModel.of_groups(counts, labels, n_labels), np.flatnonzero(labels >= 0)
    if len(rows):
        nearest = neighbors_of(places[rows])
        touching = neighbor_matrix(nearest, np.ones(nearest.shape, np.float32))
        model.profiles[model.sizes > 0] = clean_profiles(counts[rows], without_gaps(labels[rows]), touching)
    return model
