"""Spurious co-expression: gene pairs that come to share cells when cells take their neighbours' molecules."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

_MOST_CELLS, _MOST_GENES, _MOST_DEPTH = 20_000, 1000, 50
_RESAMPLED_CELLS = 20_000
# A pair counts only if this many cells hold both genes after expansion.
_FEWEST_CELLS = 3


def spurious_coexpression(
    segmented: sparse.csr_matrix,
    expanded: sparse.csr_matrix,
    judged: Sequence[sparse.csr_matrix],
    rng: np.random.Generator,
) -> tuple[list[float], int]:
    """For each matrix, the mean log2 of co-detection over that in `segmented`; and the number of pairs.

    The pairs are those whose co-detection at least doubles in `expanded`. With no such pair the scores are NaN.
    """
    totals = np.asarray(segmented.sum(axis=1)).ravel()
    depth = int(np.clip(np.median(totals[totals > 0]), 2, _MOST_DEPTH))
    cells = np.flatnonzero(totals >= depth)
    if not len(cells):
        return [np.nan] * len(judged), 0
    cells = np.sort(rng.permutation(cells)[:_MOST_CELLS])
    genes = np.sort(np.argsort(-np.asarray(expanded[cells].sum(axis=0)).ravel(), kind="stable")[:_MOST_GENES])
    n_draws = int(np.clip(_RESAMPLED_CELLS // len(cells), 1, 20))
    before, after, *others = (
        _codetection(counts[cells], genes, depth, n_draws, rng) for counts in (segmented, expanded, *judged)
    )
    # Half a cell keeps the ratio finite for a pair that the segments never show.
    spurious = (after >= _FEWEST_CELLS) & (after + 0.5 >= 2 * (before + 0.5))
    if not spurious.any():
        return [np.nan] * len(judged), 0
    scores = [float(np.log2((one[spurious] + 0.5) / (before[spurious] + 0.5)).mean()) for one in others]
    return scores, int(spurious.sum())


def _codetection(
    counts: sparse.csr_matrix, genes: np.ndarray, depth: int, n_draws: int, rng: np.random.Generator
) -> np.ndarray:
    """For each pair of `genes`, the mean number of cells with both among `depth` distinct molecules."""
    entries = counts.tocoo()
    repeats = np.ceil(entries.data).astype(int)
    cell, gene = np.repeat(entries.row, repeats), np.repeat(entries.col, repeats)
    first = np.arange(len(cell)) - np.searchsorted(cell, cell) < depth
    together = np.zeros((len(genes), len(genes)))
    for _ in range(n_draws):
        drawn = np.argsort(cell + rng.random(len(cell)) / 2)[first]
        detected = sparse.csr_matrix((np.ones(len(drawn)), (cell[drawn], gene[drawn])), counts.shape)[:, genes].sign()
        together += (detected.T @ detected).toarray()
    return together[np.triu_indices(len(genes), 1)] / n_draws
