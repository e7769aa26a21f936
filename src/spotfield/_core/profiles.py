"""Signatures learned from the molecules that each type wins. A `ratios` array is types' gene frequencies over the tissue's."""

import numpy as np
from scipy import sparse

from spotfield._core.patches import Patches, evidence_table
from spotfield._core.pruning import frequencies

# A gene's ratio has a gamma prior of this shape around 1, so a rare gene needs more than a molecule or two to count.
_PRIOR = np.float32(2.0)


def estimate_ratios(counts: np.ndarray, overall: np.ndarray, less: float = 0.0) -> np.ndarray:
    """Ratios from counts by type and gene, or what each would be with `less` fewer molecules of its gene."""
    overall = overall.astype(np.float32)
    expected = counts.sum(axis=1, keepdims=True) * overall + _PRIOR
    total = ((counts + _PRIOR) / expected * overall).sum(axis=1, keepdims=True)
    return (np.maximum(counts - np.float32(less), 0) + _PRIOR) / (expected * total)


class Learner:
    """Alternates between labelling the patches' molecules and counting their genes."""

    def __init__(self, patches: Patches) -> None:
        self.patches = patches
        self.crowding = crowding = patches.crowding()
        #: Molecules with few neighbours are background or cannot be told, and would dilute the signatures.
        self.in_tissue = crowding > 0.25 * np.median(crowding)
        if not self.in_tissue.any():
            self.in_tissue[:] = True
        self.overall = frequencies(np.bincount(patches.genes, patches.counts * self.in_tissue, patches.n_genes) + 0.5)

    def label(self, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Labels under given signatures, -1 outside the tissue, and the evidence for them."""
        labels, fits = self.patches.label(evidence_table(ratios), len(ratios))
        return np.where(self.in_tissue, labels, np.int32(-1)), fits

    def relabel(self, labels: np.ndarray, counts: np.ndarray, fixed: np.ndarray | None = None) -> np.ndarray:
        """Labels under the signatures of the `counts` that `labels` gave. The first types may have `fixed` ratios."""
        counts = counts.sum(axis=0)
        ratios, without_one = estimate_ratios(counts, self.overall), estimate_ratios(counts, self.overall, 1)
        if fixed is not None:
            ratios[: len(fixed)] = without_one[: len(fixed)] = fixed
        table = evidence_table(ratios)
        corrections = np.ascontiguousarray((evidence_table(without_one) - table).T)
        labels, _ = self.patches.label(table, len(ratios), (labels, corrections))
        return np.where(self.in_tissue, labels, np.int32(-1))

    def refine(self, ratios: np.ndarray, n_rounds: int) -> np.ndarray:
        """Counts by type and gene after a few rounds from first signatures."""
        labels, _ = self.label(ratios)
        for _ in range(n_rounds - 1):
            labels = self.relabel(labels, self.patches.count(labels, len(ratios)))
        return self.patches.count(labels, len(ratios)).sum(axis=0)


def likeliest(vectors: sparse.csr_matrix, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The type under which each vector of counts is likeliest, and that type's probability."""
    evidence = vectors @ evidence_table(ratios)[:, : len(ratios)]
    return evidence.argmax(axis=1), 1 / np.exp(evidence - evidence.max(axis=1, keepdims=True)).sum(axis=1)
