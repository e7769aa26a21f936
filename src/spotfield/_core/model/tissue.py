"""The fitted model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.model.branches import level
from spotfield._core.model.counting import one_hot, totals_by_gene, without_gaps
from spotfield._core.model.evidence import (
    Typing,
    neighbors_of,
    ratios_of,
    type_cells,
    weighted_log_ratios,
)
from spotfield._core.model.known_types import KnownType, Suggestion, suggest
from spotfield._core.model.tree import lineages_of, tree_of_profiles
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.vectors.groups import label_sums


class TissueModel(NamedTuple):
    """Plain arrays, so that a record can hold them."""

    #: Samples by states by genes: a state's gene frequencies as it lies in tissue, over the tissue's.
    ratios: np.ndarray
    profiles: np.ndarray  #: states by genes: gene frequencies, cleaned of what the neighbours leak
    sizes: np.ndarray  #: by state: its units
    depths: np.ndarray  #: by state: the molecules of its usual unit
    tree: np.ndarray  #: a SciPy linkage, whose branches under a height of 1 are the types
    is_cell: np.ndarray  #: by state: false for free RNA and noise
    families: np.ndarray  #: by state: that of its suggested name, from `families_of`
    drift: float = 0.0  #: from `measure_drift`
    dispersion: float = 1.0  #: from `measure_dispersion`, for the usual molecule's gene

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> TissueModel:
        """Earlier formats lack some parts."""
        n_states = len(stored["profiles"])
        parts = {"depths": np.full(n_states, 100.0), "is_cell": np.ones(n_states, bool), **cls._field_defaults}
        parts |= {"families": np.full(n_states, -1), **stored}
        return cls(**{name: np.asarray(parts[name])[()] for name in cls._fields})

    @classmethod
    def of_groups(cls, counts: sparse.csr_array, labels: np.ndarray, n_groups: int = 0) -> TissueModel:
        """With groups of rows that were found some other way as its states. Rows labelled -1 are in none."""
        pooled, sizes = (
            label_sums(counts, labels, n_groups) + 1e-6,
            np.bincount(labels[labels >= 0], minlength=n_groups),
        )
        ratios = ratios_of(pooled, frequencies(totals_by_gene(counts) + 0.5))[None].astype(np.float32)
        profiles = frequencies(pooled).astype(np.float32)
        usual = pooled.sum(axis=1) / sizes.clip(1)
        parts = {"ratios": ratios, "profiles": profiles, "sizes": sizes, "depths": usual}
        return cls.from_dict({**parts, "tree": tree_of_profiles(profiles)})

    @property
    def n_types(self) -> int:
        """At the level that the data chose."""
        return 1 + np.count_nonzero(self.tree[:, 2] >= 1) - np.count_nonzero(~self.is_cell)

    def types(self, n_types: int | None = None) -> np.ndarray:
        """Each state's type, numbered from the largest, or -1 if it is no cell."""
        branches = level(self.tree, (n_types or self.n_types) + np.count_nonzero(~self.is_cell), self.sizes)
        return without_gaps(np.where(self.is_cell, branches, -1))

    @property
    def molecules(self) -> np.ndarray:
        """By state: those of its units."""
        return self.sizes * self.depths + 1e-3

    def evidence(self, sample: int = 0) -> np.ndarray:
        """Genes by states: what one molecule of a cell tells."""
        return weighted_log_ratios(self.ratios[sample], self.molecules @ self.profiles, self.dispersion)

    def by_type(self, values: np.ndarray, types: np.ndarray, n_types: int = 0) -> np.ndarray:
        """The mean over each type's units of some values, which are states by anything."""
        weights = self.sizes[:, None] + 1e-3
        return label_sums(values * weights, types, n_types) / label_sums(weights, types, n_types).clip(1e-9)


class Typed(NamedTuple):
    """The model on one sample, with the look-up tables that naming, merging and choosing a level change."""

    model: TissueModel
    types: np.ndarray  #: by state; -1 for one that was dropped or is no cell
    lineages: np.ndarray  #: by type

    @classmethod
    def of(cls, model: TissueModel, types: np.ndarray, spread: float = 1.0) -> Typed:
        """`spread` scales how far apart lineages must be."""
        sizes = np.bincount(types + 1, model.sizes)[1:]
        families = model.by_type(one_hot(model.families + 1).toarray(), types).argmax(axis=1) - 1
        return cls(model, types, lineages_of(model.by_type(model.profiles, types), sizes, families, spread))

    @property
    def state_lineages(self) -> np.ndarray:
        return np.append(self.lineages, -1)[self.types]

    def of_sample(self, sample: int) -> Typed:
        """States that were fitted without regard to samples serve each."""
        ratios = self.model.ratios
        return self._replace(model=self.model._replace(ratios=ratios[[min(sample, len(ratios) - 1)]]))

    def on(self, positions: np.ndarray) -> Typed:
        """With the genes at these positions. A gene at -1 is new, and no evidence."""
        model, is_known = self.model, positions >= 0
        ratios = np.where(is_known, model.ratios[..., positions], np.float32(1))
        return self._replace(model=model._replace(ratios=ratios, profiles=model.profiles[:, positions] * is_known))

    def clean_ratios(self, groups: np.ndarray, overall: np.ndarray) -> np.ndarray:
        """For some groups of the states, their clean gene frequencies over the `overall` ones."""
        model, molecules = self.model, self.model.molecules[:, None]
        clean = ratios_of(label_sums(model.profiles * molecules, groups), overall)
        # What a group has nearly as often as the richest is its own, and rather shared with kin than leaked in.
        seen = label_sums(model.ratios[0] * molecules, groups) / label_sums(molecules, groups).clip(1e-9)
        return np.where(model.profiles.any(axis=0), np.maximum(clean, seen**2 / seen.max(axis=0).clip(1e-9)), 1)

    def suggestions(self, genes: Sequence[str], known: Sequence[KnownType]) -> list[Suggestion]:
        """By type."""
        model = self.model
        clean, usual = (model.by_type(one, self.types) for one in (model.profiles, model.depths[:, None]))
        seen = model.by_type(model.ratios[0], self.types) * (model.molecules @ model.profiles)
        return suggest(clean, seen, usual[:, 0], genes, known)

    def type_cells(self, counts: sparse.csr_array, places: np.ndarray) -> Typing:
        """Cells are cells, so they choose among the states that have a type."""
        kept = np.flatnonzero(self.types >= 0)
        typing = type_cells(counts, self.model.evidence()[:, kept].copy(), self.types[kept], neighbors_of(places))
        return typing._replace(states=np.append(kept, -1)[typing.states])
