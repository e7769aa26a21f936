"""What one molecule says for each state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spotfield._core.runtime.simd import lanes_of

#: The share of the tissue's overall gene frequencies in every signature, for strays from other cells.
STRAY_SHARE = 0.15


class Signatures(NamedTuple):
    """What a likelihood map is made from."""

    genes: Sequence[str]
    ratios: np.ndarray  # states by genes: the state's share of weighted molecules in that gene, over the tissue's
    weights: np.ndarray  # what a molecule of each gene counts for

    def table(self) -> np.ndarray:
        """The evidence of one molecule, genes by states."""
        return lanes_of(log_ratios(self.ratios) * self.weights[:, None].astype(np.float32))


def log_ratios(ratios: np.ndarray) -> np.ndarray:
    """Genes by states: the log-likelihood ratio of one weighted molecule under each state, against the tissue."""
    return np.log(ratios.astype(np.float32) * np.float32(1 - STRAY_SHARE) + np.float32(STRAY_SHARE)).T
