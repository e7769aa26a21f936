"""Signatures learned from the molecules that each type wins."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.simd import lanes_of
from spotfield._core.signatures.training_sample import Patches

#: The share of the tissue's overall gene frequencies in every signature, for strays from other cells.
STRAY_SHARE = 0.15

# A gene's ratio has a gamma prior of this shape around 1, so a rare gene needs more than a molecule or two to count.
_PRIOR = np.float32(2.0)
# Mixed pixels alone give about this much dispersion. Beyond it labels follow the noise more and more, so what is
# measured grows only like the root of what there is.
_USUAL_DISPERSION, _UNDERCOUNT = 0.05, 70.0
CELL_AREA = 100.0  # µm²


class Signatures(NamedTuple):
    """What a likelihood map is made from."""

    ratios: np.ndarray  # types by genes: the type's share of weighted molecules in that gene, over the tissue's
    weights: np.ndarray  # what a molecule of each gene counts for

    def table(self) -> np.ndarray:
        """The evidence of one molecule, genes by types."""
        return lanes_of(log_ratios(self.ratios) * self.weights[:, None].astype(np.float32))


def log_ratios(ratios: np.ndarray) -> np.ndarray:
    """Genes by types: the log-likelihood ratio of one weighted molecule under each type, against the tissue."""
    return np.log(ratios.astype(np.float32) * np.float32(1 - STRAY_SHARE) + np.float32(STRAY_SHARE)).T


def likeliest(vectors: sparse.csr_matrix, signatures: Signatures) -> tuple[np.ndarray, np.ndarray]:
    """The type under which each vector of counts is likeliest, and that type's probability."""
    evidence = vectors @ signatures.table()[:, : len(signatures.ratios)]
    return evidence.argmax(axis=1), 1 / np.exp(evidence - evidence.max(axis=1, keepdims=True)).sum(axis=1)


class Learner:
    """Alternates between labelling the patches' molecules and counting their genes. All counts are weighted."""

    def __init__(self, patches: Patches) -> None:
        self._unweighted = patches
        crowding = patches.crowding()
        #: Molecules with few neighbours are background or cannot be told, and would dilute the signatures.
        self.in_tissue = crowding >= 0.25 * np.median(crowding[::7])
        self.crowding, self.dispersion = crowding, 0.0
        self._totals = np.bincount(patches.genes, patches.counts * self.in_tissue, patches.n_genes) + 0.5
        self.patches, self.weights = patches, np.ones(patches.n_genes, np.float32)

    @property
    def overall(self) -> np.ndarray:
        """The tissue's gene frequencies."""
        return frequencies(self._totals * self.weights).astype(np.float32)

    def weigh_genes(self, labels: np.ndarray) -> None:
        """Let abundant genes count for less if cells of one type differ beyond counting noise.

        Under a negative binomial, a gene with a mean of mu molecules a cell tells 1 / (1 + dispersion * mu) as much.
        """
        patches = self._unweighted
        self.dispersion = patches.dispersion(labels)
        dispersion = _UNDERCOUNT * max(self.dispersion - _USUAL_DISPERSION, 0) ** 2
        if dispersion <= 0:
            return
        in_a_cell = np.median(self.crowding[::7]) * patches.pixels_a_square_micron * CELL_AREA
        weights = 1 / (1 + dispersion * in_a_cell * frequencies(self._totals))
        self.weights = (weights / (weights * frequencies(self._totals)).sum()).astype(np.float32)
        self.patches = replace(patches, counts=patches.counts * self.weights[patches.genes])

    def estimate(self, counts: np.ndarray, *, less_one: bool = False) -> np.ndarray:
        """Ratios from counts by type and gene, or what each would be with one molecule of its gene less."""
        overall = self.overall
        expected = counts.sum(axis=1, keepdims=True) * overall + _PRIOR
        total = ((counts + _PRIOR) / expected * overall).sum(axis=1, keepdims=True)
        return ((np.maximum(counts - self.weights, 0) if less_one else counts) + _PRIOR) / (expected * total)

    def frequencies(self, ratios: np.ndarray) -> np.ndarray:
        """Ratios as each type's plain, unweighted gene frequencies."""
        return frequencies(ratios * self._totals)

    def label(self, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Labels under given signatures, -1 outside the tissue, and the evidence for them."""
        labels, fits = self.patches.label(lanes_of(log_ratios(ratios)), len(ratios))
        return np.where(self.in_tissue, labels, np.int32(-1)), fits

    def relabel(self, labels: np.ndarray, counts: np.ndarray, fixed: np.ndarray | None = None) -> np.ndarray:
        """Labels under the signatures of the `counts` that `labels` gave. The first types may have `fixed` ratios."""
        first = 0 if fixed is None else len(fixed)
        counts = counts[:, first:].sum(axis=0)
        learned = log_ratios(self.estimate(counts))
        corrections = np.zeros((first + len(counts), len(learned)), np.float32)
        corrections[first:] = (log_ratios(self.estimate(counts, less_one=True)) - learned).T
        table = lanes_of(learned if fixed is None else np.hstack([log_ratios(fixed), learned]))
        labels, _ = self.patches.label(table, len(corrections), (labels, corrections))
        return np.where(self.in_tissue, labels, np.int32(-1))
