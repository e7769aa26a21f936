"""What real slides have and an ideal tissue lacks."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

#: The side in µm of a field of view.
FIELD_OF_VIEW = 200.0
_SECTION = 10.0  # µm
_LOBE = 0.25  # the share of the section, at its top or bottom, in which a cell reaches over its neighbour


@dataclass(frozen=True)
class Artefacts:
    """Their strengths, as in `datasets.simulate`. At 0 there is none."""

    gradient: float = 0.0
    field_effects: float = 0.0
    overlap: float = 0.0
    rings: float = 0.0
    dominant: float = 0.0


def reach_over_neighbors(
    places: np.ndarray, cell: np.ndarray, centers: np.ndarray, share: float, random: np.random.Generator
) -> np.ndarray:
    """Move a share of each cell's molecules above or below one of its neighbours. Returns each molecule's z.

    `cell` is -1 for the background.
    """
    z = _SECTION * random.beta(2, 2, len(cell))
    if len(centers) > 3:
        near = cKDTree(centers).query(centers, [2, 3, 4])[1]
        neighbor, on_top = (
            near[np.arange(len(near)), random.integers(3, size=len(near))],
            random.random(len(near)) < 0.5,
        )
        rows = np.flatnonzero((cell >= 0) & (random.random(len(cell)) < share))
        own, other = centers[cell[rows]], centers[neighbor[cell[rows]]]
        places[rows] = 0.3 * own + 0.7 * other + 0.6 * (places[rows] - own)
        depth = _LOBE * _SECTION * random.random(len(rows))
        z[rows] = np.where(on_top[cell[rows]], _SECTION - depth, depth)
    return z.astype(np.float32)


def detected(places: np.ndarray, gene: np.ndarray, artefacts: Artefacts, random: np.random.Generator) -> np.ndarray:
    """Which molecules stay, when each gene's rate changes along y and from one field of view to the next."""
    n_genes = gene.max() + 1
    along = places[:, 1] / places[:, 1].max() - 0.5
    field = np.unique((places[:, :2] // FIELD_OF_VIEW) @ (1, 2**20), return_inverse=True)[1]
    logs = artefacts.gradient * random.standard_normal(n_genes)[gene] * along
    logs += artefacts.field_effects * random.standard_normal((field.max() + 1, n_genes))[field, gene]
    return random.random(len(gene)) < np.exp(logs - np.quantile(logs, 0.95))
