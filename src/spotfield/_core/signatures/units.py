"""A bounded sample of a slide as units: disjoint heaps of molecules of about the size of a cell.

They stand in for cells wherever evidence is counted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from spotfield._core.molecules.shards import BIN_MICRONS, SHARD_MICRONS, Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.arrays import positions_in
from spotfield._core.runtime.draws import lottery
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.tasks import run, task
from spotfield._core.signatures.counting import count_matrix, depths

# The least distance between two units, in bandwidths: 9 µm at one molecule a µm², and 16 µm in sparse tissue.
_SPACING = 3.6
_PIXELS_A_SPACING = 5
_SMOOTHING = 0.3  # spacings; wide enough for one peak a cell
_CENTRING_ROUNDS = 3
_SQUARE = 128  # µm; small enough that a sample catches a nerve or a vessel
_TOUCHING = 1.6  # spacings: the first ring of neighbours
_FAINT = 0.2  # of a typical unit's molecules; fewer are background, or slivers of cells
_DEEPEST = 5.0  # typical units that one counts for at most, so that a speck cannot set the measures of noise
_MOST_MOLECULES, _MOST_UNITS = 4_000_000, 60_000  # a state of 1 cell in 500 then has about 100 units
_SAMPLES_APART = 1e6  # µm


@dataclass(frozen=True)
class Units:
    """Units, or segmented cells, of one or several samples."""

    counts: sparse.csr_matrix  # float32, units by genes
    places: np.ndarray  # µm; samples lie far apart
    samples: np.ndarray
    spacing: float  # µm between neighbours

    @cached_property
    def touching(self) -> sparse.csr_matrix:
        """Units by units: 1 for neighbours."""
        pairs = KDTree(self.places).query_pairs(_TOUCHING * self.spacing, output_type="ndarray")
        upper = sparse.csr_matrix((np.ones(len(pairs), np.float32), pairs.T), (len(self.places),) * 2)
        return upper + upper.T

    def near(self, places: np.ndarray, samples: np.ndarray) -> "Units":
        """Those next to any of some places, each in one of the samples."""
        shifted = places + np.outer(samples, (0, _SAMPLES_APART, 0)[: places.shape[1]])
        rows = np.flatnonzero(KDTree(shifted).query(self.places)[0] <= _TOUCHING * self.spacing)
        return Units(self.counts[rows], self.places[rows], self.samples[rows], self.spacing) if len(rows) else self


def sample_units(slides: Sequence[Tiles], genes: Sequence[str], bandwidth: float, share: float = 1.0) -> Units:
    """The units of squares all over each slide, with `genes` as columns. `share` scales the size of the sample."""
    spacing, counts, places = _SPACING * bandwidth, [], []
    for number, tiles in enumerate(slides):
        most = min(_MOST_MOLECULES, _MOST_UNITS * tiles.crowding() * spacing**2) * share / len(slides)
        squares = _choose_squares(tiles, most)
        shards = squares // SHARD_MICRONS * SHARD_MICRONS
        options = {"spacing": spacing, "recoding": positions_in(genes, tiles.genes), "n_genes": len(genes)}
        tasks = []
        for x, y in np.unique(shards, axis=0).tolist():
            near = tiles.around((x, y, x + SHARD_MICRONS, y + SHARD_MICRONS), _TOUCHING * spacing)
            tasks.append(task(_units_of_squares, near, corners=squares[(shards == (x, y)).all(axis=1)], **options))
        parts = list(run(tasks, "Sampling cells"))
        found, centres = sparse.vstack([part[0] for part in parts], "csr"), np.vstack([part[1] for part in parts])
        relative = depths(found) / _typical(depths(found))
        kept = np.flatnonzero(relative >= _FAINT)
        found = sparse.diags(_DEEPEST / np.maximum(relative, _DEEPEST), dtype=np.float32) @ found
        centres[:, 1] += number * _SAMPLES_APART
        counts.append(found[kept])
        places.append(centres[kept])
    samples = np.repeat(np.arange(len(slides)), [len(one) for one in places])
    return Units(sparse.vstack(counts, "csr"), np.vstack(places), samples, spacing)


def _typical(totals: np.ndarray) -> float:
    """Weighing by the root lets neither many units of background nor a few very deep ones set it."""
    weights = np.sqrt(np.minimum(totals, np.quantile(totals, 0.99)))
    return float(np.quantile(totals, 0.5, weights=weights, method="inverted_cdf"))


def _choose_squares(tiles: Tiles, n_molecules: float) -> np.ndarray:
    """The corners (x, y) of scattered squares with about `n_molecules` in all. They depend on the slide alone."""
    bins, per_shard = _SQUARE // BIN_MICRONS, SHARD_MICRONS // _SQUARE
    counts = np.minimum(np.array(list(tiles.bin_counts.values())), tiles.bin_cap)
    counts = counts.reshape(-1, per_shard, bins, per_shard, bins).sum(axis=(2, 4))
    shard, row, column = np.nonzero(counts)
    squares = np.array(list(tiles.bin_counts))[shard] * per_shard + np.column_stack([row, column])
    order = np.argsort(lottery(squares, 0), kind="stable")
    n_squares = np.searchsorted(np.cumsum(counts[shard, row, column][order], dtype=float), n_molecules) + 1
    return squares[np.sort(order[:n_squares]), ::-1] * _SQUARE


def _units_of_squares(
    near: Neighborhood, *, corners: np.ndarray, spacing: float, recoding: np.ndarray, n_genes: int
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Voronoi cells around the densest places. A square has those whose centres lie in it."""
    size, halo = spacing / _PIXELS_A_SPACING, _TOUCHING * spacing
    entries, places, n_units = [], [], 0
    for corner in corners:
        molecules = near.gather((*(corner - halo), *(corner + _SQUARE + halo)))
        pixels, first, image = _rasterise(molecules.coords, molecules.counts, size)
        axes = (0, 1, 2)[-molecules.coords.shape[1] :]
        density = ndimage.gaussian_filter(image, _SMOOTHING * _PIXELS_A_SPACING, mode="constant", axes=axes).ravel()
        occupied = np.flatnonzero(image)
        owner, centres = _share_out_pixels(image, occupied[np.argsort(-density[occupied], kind="stable")])
        centres = ((centres + first + 0.5) * size)[:, ::-1][:, : len(axes)]
        inside = ((centres[:, :2] >= corner) & (centres[:, :2] < corner + _SQUARE)).all(axis=1)
        inside |= len(corners) == 1 and not inside.any()
        numbers = np.append(np.where(inside, n_units + np.cumsum(inside) - 1, -1), -1).astype(np.int32)
        entries.append((numbers[owner][pixels], recoding[molecules.genes], molecules.counts))
        places.append(centres[inside])
        n_units += len(places[-1])
    unit, gene, weight = map(np.concatenate, zip(*entries, strict=True))
    return count_matrix(np.where(gene >= 0, unit, -1), gene, weight, (n_units, n_genes)), np.vstack(places)


def _rasterise(coords: np.ndarray, counts: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each molecule's flat pixel, the (z, y, x) of the first pixel, and the molecules in each."""
    pixels, first, shape = 0, np.zeros(3, int), np.ones(3, int)
    for axis in range(3 - coords.shape[1], 3):
        indices = np.floor(coords[:, 2 - axis] / size).astype(int)
        first[axis], shape[axis] = indices.min(), np.ptp(indices) + 1
        pixels = pixels * shape[axis] + (indices - first[axis])
    return pixels, first, np.bincount(pixels, counts, shape.prod()).astype(np.float32).reshape(shape)


@kernel
def _claim_balls(owner: np.ndarray, nearest: np.ndarray, centres: np.ndarray, only_if_free: bool) -> int:
    """Give each centre (z, y, x) the pixels within a spacing of it that have no nearer one. Returns their number."""
    n_units, reach = 0, _PIXELS_A_SPACING
    for index in range(len(centres)):
        z, y, x = centres[index, 0], centres[index, 1], centres[index, 2]
        if only_if_free and owner[int(z), int(y), int(x)] >= 0:
            continue
        for plane in range(max(int(z) - reach + 1, 0), min(int(z) + reach + 1, owner.shape[0])):
            for row in range(max(int(y) - reach + 1, 0), min(int(y) + reach + 1, owner.shape[1])):
                for column in range(max(int(x) - reach + 1, 0), min(int(x) + reach + 1, owner.shape[2])):
                    distance = (plane - z) * (plane - z) + (row - y) * (row - y) + (column - x) * (column - x)
                    if distance < nearest[plane, row, column]:
                        owner[plane, row, column], nearest[plane, row, column] = n_units, distance
        n_units += 1
    return n_units


def _share_out_pixels(image: np.ndarray, ranked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each flat pixel's unit or -1, and the units' centres. The `ranked` pixels seed them, a spacing apart."""
    centres = np.column_stack(np.unravel_index(ranked, image.shape)).astype(float)
    masses = image.ravel()[ranked].astype(float)
    moments = centres.T * masses
    for step in range(_CENTRING_ROUNDS):
        owner, nearest = np.full(image.shape, -1, np.int32), np.full(image.shape, _PIXELS_A_SPACING**2, np.float32)
        n_units = _claim_balls(owner, nearest, centres, step == 0)
        units = owner.ravel()[ranked] + 1
        totals, *sums = (np.bincount(units, one, n_units + 1)[1:] for one in (masses, *moments))
        centres = np.column_stack(sums) / np.maximum(totals, 1e-9)[:, None]
    return owner.ravel(), centres
