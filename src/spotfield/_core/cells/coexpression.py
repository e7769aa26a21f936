"""Spurious co-expression: gene pairs that come to share cells when cells take their neighbours' molecules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spotfield._core.model.counting import totals_by_gene

_MOST_CELLS, _MOST_GENES, _MOST_DEPTH = 20_000, 1000, 50
_RESAMPLED_CELLS = 20_000
# A pair counts only if this many cells hold both genes after expansion.
_FEWEST_CELLS = 3
# The jackknife leaves out one of this many groups of cells at a time. Student's t for 95% and that many groups.
_GROUPS, _T = 8, 2.365


class Scores(NamedTuple):
    """By judged matrix. With no spurious pair they are NaN."""

    means: np.ndarray
    margins: np.ndarray  #: half the 95% interval of the difference from the last matrix
    n_pairs: int


def spurious_coexpression(
    segmented: sparse.csr_array,
    expanded: sparse.csr_array,
    judged: Sequence[sparse.csr_array],
    rng: np.random.Generator,
) -> Scores:
    """For each matrix, the mean log2 of co-detection over that in `segmented`.

    The pairs are those whose co-detection at least doubles in `expanded`.
    """
    nothing = Scores(np.full(len(judged), np.nan), np.full(len(judged), np.nan), 0)
    totals = np.asarray(segmented.sum(axis=1)).ravel()
    depth = int(np.clip(np.median(totals[totals > 0]), 2, _MOST_DEPTH))
    cells = np.flatnonzero(totals >= depth)
    if not len(cells):
        return nothing
    cells = np.sort(rng.permutation(cells)[:_MOST_CELLS])
    genes = np.sort(np.argsort(-totals_by_gene(expanded[cells]), kind="stable")[:_MOST_GENES])
    n_draws = int(np.clip(_RESAMPLED_CELLS // len(cells), 1, 20))

    def by_group(counts: sparse.csr_array) -> np.ndarray:
        return np.array([_codetection(counts[cells[k::_GROUPS]], genes, depth, n_draws, rng) for k in range(_GROUPS)])

    before, after = by_group(segmented), by_group(expanded).sum(axis=0)
    # Half a cell keeps the ratio finite for a pair that the segments never show.
    spurious = (after >= _FEWEST_CELLS) & (after + 0.5 >= 2 * (before.sum(axis=0) + 0.5))
    if not spurious.any():
        return nothing

    def logs(groups: np.ndarray) -> np.ndarray:
        """The mean over the pairs with all groups, and then without each."""
        total = groups[:, spurious].sum(axis=0, dtype=float)
        return np.log2(np.vstack([total, total - groups[:, spurious]]) + 0.5).mean(axis=1)

    scores = np.array([logs(by_group(counts)) for counts in judged]) - logs(before)
    margins = _T * np.sqrt(_GROUPS - 1) * (scores - scores[-1])[:, 1:].std(axis=1)
    return Scores(scores[:, 0], margins, int(spurious.sum()))


def _codetection(
    counts: sparse.csr_array, genes: np.ndarray, depth: int, n_draws: int, rng: np.random.Generator
) -> np.ndarray:
    """For each pair of `genes`, the mean number of cells with both among `depth` distinct molecules."""
    entries = counts.tocoo()
    repeats = np.ceil(entries.data).astype(int)
    cell, gene = np.repeat(entries.row, repeats), np.repeat(entries.col, repeats)
    first = np.arange(len(cell)) - np.searchsorted(cell, cell) < depth
    together = np.zeros((len(genes), len(genes)), np.float32)
    for _ in range(n_draws):
        drawn = np.argsort(cell + rng.random(len(cell)) / 2)[first]
        detected = sparse.csr_array((np.ones(len(drawn)), (cell[drawn], gene[drawn])), counts.shape)[:, genes].sign()
        together += (detected.T @ detected).toarray()
    return together[np.triu_indices(len(genes), 1)] / n_draws
