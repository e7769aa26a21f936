"""From the clusters of the maxima to the signatures of a de novo map."""

from collections.abc import Sequence

import numpy as np

from spotfield._core.geometry.grid import Grid
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.signatures.learning import Learner, Signatures
from spotfield._core.signatures.training_sample import choose_squares, learning_size, sample_patches
from spotfield._core.type_map.likelihood import count_genes

_ROUNDS = 3
_WINDOW = 256  # µm
_WEIGHING_MOLECULES = 300_000


def refine_signatures(
    slides: Sequence[tuple[Tiles, Grid]], genes: list[str], counts: np.ndarray, bandwidth: float, seed: int
) -> tuple[Signatures, np.ndarray]:
    """Signatures, and their plain gene frequencies, from the molecules that each type wins starting from `counts`.

    The sharpened map keeps a neighbour's molecules out of a signature far better than the maxima's kernel does.
    """
    learner = Learner(sample_patches([tiles for tiles, _ in slides], genes, bandwidth, _WEIGHING_MOLECULES, seed))
    learner.weigh_genes(learner.label(learner.estimate(counts))[0])
    first = counts * learner.weights
    signatures = Signatures(learner.estimate(first), learner.weights)
    squares = [choose_squares(tiles, _WINDOW, learning_size(len(genes)) // len(slides), seed) for tiles, _ in slides]
    for _ in range(_ROUNDS):
        won = np.zeros_like(first)
        for (tiles, grid), corners in zip(slides, squares, strict=True):
            won += count_genes(tiles, grid, bandwidth, signatures, genes, corners * _WINDOW, _WINDOW) * learner.weights
        # A rare type may have too few molecules in the sample, and then its maxima know better.
        enough = won.sum(axis=1, keepdims=True) > np.minimum(0.5 * first.sum(axis=1, keepdims=True), 10 * len(genes))
        signatures = Signatures(learner.estimate(np.where(enough, won, first)), learner.weights)
    return signatures, learner.frequencies(signatures.ratios)
