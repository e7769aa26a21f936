"""From the clusters of the maxima to the signatures of a de novo map."""

from collections.abc import Sequence

import numpy as np

from spotfield._core.grid import Grid
from spotfield._core.likelihood import count_genes
from spotfield._core.patches import choose_squares, learning_size, sample_patches
from spotfield._core.profiles import Learner, Signatures
from spotfield._core.tiles import Tiles

_ROUNDS = 3
_WINDOW = 128  # µm


def refine_signatures(
    slides: Sequence[tuple[Tiles, Grid]],
    genes: list[str],
    counts: np.ndarray,
    bandwidth: float,
    sharpen: bool,
    seed: int,
) -> tuple[Signatures, np.ndarray]:
    """Signatures, and their plain gene frequencies, from the molecules that each type wins starting from `counts`."""
    n_molecules = learning_size(len(genes))
    patches = sample_patches(
        [tiles for tiles, _ in slides], genes, bandwidth, n_molecules // (4 if sharpen else 1), seed
    )
    learner = Learner(patches)
    labels, _ = learner.label(learner.estimate(counts))
    learner.weigh_genes(labels)
    first = counts * learner.weights

    def estimate(won: np.ndarray) -> np.ndarray:
        # A rare type may have more molecules in its maxima than in the sample.
        enough = won.sum(axis=1, keepdims=True) > 0.2 * first.sum(axis=1, keepdims=True) * share_sampled
        return learner.estimate(np.where(enough, won, first))

    share_sampled = min(n_molecules / sum(tiles.gene_totals.sum() for tiles, _ in slides) * 3, 1)
    ratios = learner.estimate(first)
    if sharpen:
        # The sharpened map keeps a neighbour's molecules out of a signature far better than one kernel does.
        squares = [choose_squares(tiles, _WINDOW, n_molecules // len(slides), seed) for tiles, _ in slides]
        for _ in range(_ROUNDS):
            signatures = Signatures(ratios, learner.weights)
            won = [
                count_genes(tiles, grid, bandwidth, signatures, genes, corners * _WINDOW, _WINDOW)
                for (tiles, grid), corners in zip(slides, squares, strict=True)
            ]
            ratios = estimate(np.sum(won, axis=0) * learner.weights)
    else:
        labels, _ = learner.label(ratios)
        for _ in range(_ROUNDS - 1):
            labels = learner.relabel(labels, learner.patches.count(labels, len(ratios)))
        ratios = estimate(learner.patches.count(labels, len(ratios)).sum(axis=0))
    return Signatures(ratios, learner.weights), learner.frequencies(ratios)
