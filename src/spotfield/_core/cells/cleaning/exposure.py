"""How much of each other lineage lies around each molecule of a cell."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from spotfield._core.cells.blocks import CellBlock
from spotfield._core.cells.cleaning.summary import CellSummary
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.sorting import counting_order

#: The most lineages that leak into one cell.
SOURCES = 6
_NEIGHBORS, _TOUCHING = 16, 8  # of the nearest cells, those that count at all, and those that count at each molecule
_DRIFT = 2.0  # µm that a molecule strays from its cell
_SURROUNDINGS = 16.0  # µm within which cells hint at those that lie above or below, or were not segmented
#: µm of halo, in which a cell of the block is seen whole and with its surroundings.
HALO = 2 * _SURROUNDINGS


class Exposed(NamedTuple):
    """Molecules, sorted by cell. A cell's sources are the other lineages around it, from the most present."""

    lengths: np.ndarray  #: by cell: its rows
    lineage: np.ndarray  #: by cell
    sources: np.ndarray  #: by cell and source; padded with its own lineage
    far: np.ndarray  #: by cell and source: the share of its surroundings; 0 for the padding
    gene: np.ndarray
    weight: np.ndarray
    height: np.ndarray  #: z in its cell's standard deviations from its cell's middle; 0 with no z
    near: np.ndarray  #: by molecule and source: the share of the density at its place


def joined(parts: Sequence[Exposed]) -> Exposed:
    """The cells of all parts."""
    return Exposed(*map(np.concatenate, zip(*parts, strict=True)))


def expose(
    view: CellBlock, summary: CellSummary, lineages: np.ndarray, wanted: np.ndarray
) -> tuple[Exposed, np.ndarray, np.ndarray]:
    """Those of the `wanted` cells that have a molecule in the block, their numbers, and their molecules' rows."""
    cells, cell = view.cells_of(view.segment)
    molecules = view.molecules
    seen = np.flatnonzero(np.bincount(cell + 1, minlength=len(cells) + 1)[1:])
    in_core = np.bincount(cell[view.core] + 1, minlength=len(cells) + 1)[1:] > 0
    chosen = np.flatnonzero(in_core & wanted[cells])
    number = np.full(len(cells) + 1, -1, np.int32)
    number[chosen] = np.arange(len(chosen))
    rows, starts = counting_order(number[cell], len(chosen))

    seen, chosen = cells[seen], cells[chosen]
    nearest = np.zeros((0, 1), int)
    if len(chosen):
        ranks = np.arange(min(_NEIGHBORS + 1, len(seen))) + 1
        nearest = seen[cKDTree(summary.centres[seen]).query(summary.centres[chosen], ranks)[1]]
    sources, far, near = _shares(
        starts, molecules.coords[rows], chosen, nearest, lineages, lineages[seen].max(initial=0) + 1, *summary
    )
    weight = molecules.counts[rows].astype(np.float32)
    heights = _heights(starts, molecules["depth"][rows]) if "depth" in molecules.columns else np.zeros_like(weight)
    by_molecule = molecules.genes[rows], weight, heights, near
    return Exposed(np.diff(starts), lineages[chosen], sources, far, *by_molecule), chosen, rows


@kernel(fastmath=True)
def _shares(
    starts: np.ndarray,
    places: np.ndarray,
    cells: np.ndarray,
    nearest: np.ndarray,
    lineages: np.ndarray,
    n_lineages: int,
    sizes: np.ndarray,
    centres: np.ndarray,
    variances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sources, far = np.empty((len(cells), SOURCES), np.int32), np.zeros((len(cells), SOURCES), np.float32)
    near, totals = np.zeros((len(places), SOURCES), np.float32), np.full(len(places), 1e-20, np.float32)
    ndim = places.shape[1]
    present, slots = np.zeros(n_lineages), np.zeros(n_lineages, np.int64)
    for row, cell in enumerate(cells):
        present[:], slots[:], sources[row] = 0, -1, lineages[cell]
        for other in nearest[row]:
            squared = 0.0
            for axis in range(ndim):
                squared += (centres[other, axis] - centres[cell, axis]) ** 2
            present[lineages[other]] += sizes[other] * np.exp(-squared / (2 * (_SURROUNDINGS**2 + variances[other])))
        total, present[lineages[cell]] = present.sum(), 0
        for slot in range(SOURCES):
            source = present.argmax()
            if present[source] <= 1e-9 * total:
                break
            sources[row, slot], far[row, slot], slots[source] = source, present[source] / total, slot
            present[source] = 0
        for other in nearest[row, : (_TOUCHING + 1) * (far[row, 0] > 0)]:
            variance, slot = variances[other] + _DRIFT**2, slots[lineages[other]]
            peak = sizes[other] / variance ** (ndim / 2)
            for at in range(starts[row], starts[row + 1]):
                squared = 0.0
                for axis in range(ndim):
                    squared += (places[at, axis] - centres[other, axis]) ** 2
                # Nearly a Gaussian, with longer tails and no exponential.
                density = peak / (1 + squared / (8 * variance)) ** 4
                totals[at] += density
                if slot >= 0:
                    near[at, slot] += density
    for at in range(len(near)):
        for slot in range(SOURCES):
            near[at, slot] /= totals[at]
    return sources, far, near


def _heights(starts: np.ndarray, z: np.ndarray) -> np.ndarray:
    lengths = np.diff(starts)

    def means(values: np.ndarray) -> np.ndarray:
        return np.repeat(np.add.reduceat(values, starts[:-1], dtype=float) / lengths, lengths)

    offsets = z - means(z)
    return np.nan_to_num(offsets / np.sqrt(means(offsets**2) + 1e-9)).astype(np.float32)
