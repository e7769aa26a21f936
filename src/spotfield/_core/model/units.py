"""A bounded sample of a slide as units: its cells or, where it has none, heaps of molecules of about a cell's size."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from spotfield._core.model.counting import count_matrix, depths, with_columns
from spotfield._core.molecules.shards import BIN_MICRONS, SHARD_MICRONS, Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.molecules.vendors import are_mitochondrial
from spotfield._core.runtime.arrays import positions_in
from spotfield._core.runtime.draws import draws_at
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.tasks import run, task

#: The least distance between two heaps, in bandwidths: 9 µm at one molecule a µm², and 16 µm in sparse tissue.
SPACING = 3.6
#: µm. A slide is sampled by squares, so that each unit has its neighbours. They are small enough to catch a nerve.
SQUARE = 128
_PIXELS_PER_SPACING = 5
_SMOOTHING = 0.3  # spacings; wide enough for one peak a cell
_CENTRING_ROUNDS = 3
_TOUCHING = 1.6  # spacings: the first ring of neighbours
_FAINT = 0.2  # of a typical unit's molecules; fewer are background, or slivers of cells
_DEEPEST = 5.0  # typical units that one counts for at most, so that a speck cannot set the measures of noise
_MOST_MOLECULES, _MOST_UNITS = 4_000_000, 60_000  # a state of 1 cell in 500 then has about 100 units
_SAMPLES_APART = 1e6  # µm


class Part(NamedTuple):
    """The units of one sample, as in `Units`."""

    counts: sparse.csr_array
    places: np.ndarray
    marks: np.ndarray | None = None


@dataclass(frozen=True)
class Units:
    """Those of one or several samples."""

    counts: sparse.csr_array  #: float32, units by genes
    places: np.ndarray  #: µm; samples lie far apart
    samples: np.ndarray
    spacing: float  #: µm between neighbours
    #: By unit: of some of its molecules, how many have a nuclear flag and how many are nuclear; and its field of view.
    marks: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[Part], spacing: float, genes: Sequence[str]) -> Units:
        """From each sample's. Mitochondrial genes and faint units are left out, and very deep units scaled down."""
        counts, places, marks = [], [], []
        columns = np.where(are_mitochondrial(genes), -1, np.arange(len(genes)))
        for number, part in enumerate(parts):
            if (others := with_columns(part.counts, columns, len(genes))).nnz:
                part = part._replace(counts=others)
            relative = depths(part.counts) / _typical(depths(part.counts))
            kept = np.flatnonzero(relative >= _FAINT)
            kept = kept[np.lexsort(part.places[kept].T)]  # whatever order they came in
            counts.append(sparse.diags_array(_DEEPEST / np.maximum(relative[kept], _DEEPEST)) @ part.counts[kept])
            places.append(set_apart(part.places[kept], number))
            marks.append(np.zeros((len(kept), 3)) if part.marks is None else part.marks[kept])
        samples = np.repeat(np.arange(len(parts)), [len(one) for one in places])
        return cls(sparse.vstack(counts, "csr", np.float32), np.vstack(places), samples, spacing, np.vstack(marks))

    @cached_property
    def touching(self) -> sparse.csr_array:
        """Units by units: 1 for neighbours."""
        pairs = KDTree(self.places).query_pairs(_TOUCHING * self.spacing, output_type="ndarray")
        upper = sparse.csr_array((np.ones(len(pairs), np.float32), pairs.T), (len(self.places),) * 2)
        return upper + upper.T

    def subset(self, rows: np.ndarray) -> Units:
        return Units(self.counts[rows], self.places[rows], self.samples[rows], self.spacing, self.marks[rows])

    def near(self, places: np.ndarray, samples: np.ndarray) -> Units:
        """Those next to any of some places, each in one of the samples."""
        is_near = KDTree(set_apart(places, samples)).query(self.places)[0] <= _TOUCHING * self.spacing
        return self.subset(is_near) if is_near.any() else self


def set_apart(places: np.ndarray, samples: np.ndarray | int) -> np.ndarray:
    """Places moved so that no two samples touch."""
    return places + np.outer(samples, (0, _SAMPLES_APART, 0)[: places.shape[1]])


def draw_squares(places: np.ndarray, sizes: np.ndarray, most: float) -> np.ndarray:
    """Which of some places lie in the squares that are sampled: scattered ones, with about the `most` of their sizes.

    A square's turn depends on nothing but where it lies.
    """
    turns, squares = np.unique(draws_at((places[:, :2] // SQUARE).astype(np.int64), 0), return_inverse=True)
    totals = np.bincount(squares, sizes, len(turns))
    return (np.cumsum(totals) - totals < most)[squares]


def choose_squares(tiles: Tiles, spacing: float, share: float) -> np.ndarray:
    """The corners (x, y) of the sampled squares of a slide whose units lie at this `spacing`."""
    bins = SQUARE // BIN_MICRONS
    counts = np.minimum(np.array(list(tiles.bin_counts.values())), tiles.bin_cap)
    counts = counts.reshape(len(counts), -1, bins, SHARD_MICRONS // SQUARE, bins).sum(axis=(2, 4))
    shard, row, column = np.nonzero(counts)
    corners = np.array(list(tiles.bin_counts))[shard, ::-1] * SHARD_MICRONS + np.column_stack([column, row]) * SQUARE
    most = min(_MOST_MOLECULES, _MOST_UNITS * tiles.crowding() * spacing**2) * share
    return corners[draw_squares(corners, counts[shard, row, column], most)]


def sample_heaps(tiles: Tiles, genes: Sequence[str], spacing: float, share: float) -> Part:
    """The heaps in the sampled squares, with `genes` as columns."""
    squares = choose_squares(tiles, spacing, share)
    shards = squares // SHARD_MICRONS * SHARD_MICRONS
    options = {"spacing": spacing, "recoding": positions_in(genes, tiles.genes), "n_genes": len(genes)}
    tasks = []
    for x, y in np.unique(shards, axis=0).tolist():
        near = tiles.around((x, y, x + SHARD_MICRONS, y + SHARD_MICRONS), _TOUCHING * spacing)
        tasks.append(task(_units_of_squares, near, corners=squares[(shards == (x, y)).all(axis=1)], **options))
    counts, places = zip(*run(tasks, "Sampling cells"), strict=True)
    return Part(sparse.vstack(counts, "csr"), np.vstack(places), _marks_at(np.vstack(places), tiles, spacing))


def _marks_at(places: np.ndarray, tiles: Tiles, spacing: float) -> np.ndarray:
    """`Units.marks`, from the marked molecules nearest to each place."""
    marks, marked = np.zeros((len(places), 3)), np.vstack([batch.notes["marks"] for batch in tiles.batches])
    if len(marked):
        marked = marked[np.lexsort(marked.T)]
        owner = KDTree(places[:, :2]).query(marked[:, :2], distance_upper_bound=spacing)[1]
        for column, values in enumerate([marked[:, 2] >= 0, marked[:, 2] > 0]):
            marks[:, column] = np.bincount(owner, values, len(places) + 1)[:-1]
        marks[:, 2] = marked[KDTree(marked[:, :2]).query(places[:, :2])[1], 3]
    return marks


def cells_among(heaps: Part, counts: sparse.csr_array, places: np.ndarray, spacing: float) -> Part:
    """Cells in the place of heaps. Those far from any cell stay, as free RNA or cells that nobody segmented."""
    is_far = KDTree(places).query(heaps.places[:, :2])[0] > _TOUCHING * spacing
    nearest = KDTree(heaps.places[:, :2]).query(places)[1]
    rows = np.append(nearest, np.flatnonzero(is_far))
    assert heaps.marks is not None
    marks = np.column_stack([np.ones(len(rows)), np.arange(len(rows)) < len(places), heaps.marks[rows, 2]])
    both = heaps.places[rows]  # in 3D a cell takes the z of the nearest heap
    both[: len(places), :2] = places
    return Part(sparse.vstack([counts, heaps.counts[is_far]], "csr"), both, marks)


def units_of_cells(parts: Sequence[Part], genes: Sequence[str]) -> Units:
    """A sample of each slide's cells, of which some must have a molecule."""
    drawn = []
    for counts, places, _ in parts:
        rows = np.flatnonzero(depths(counts) > 0)
        sizes = np.maximum(depths(counts)[rows] / _MOST_MOLECULES, 1 / _MOST_UNITS)
        rows = rows[draw_squares(places[rows], sizes, 1 / len(parts))]
        drawn.append(Part(counts[rows].astype(np.float32), places[rows]))
    gaps = KDTree(drawn[0].places).query(drawn[0].places, [2])[0]
    return Units.of(drawn, float(np.median(gaps).clip(1e-3, SQUARE)), genes)


def _typical(totals: np.ndarray) -> float:
    """Weighing by the root lets neither many units of background nor a few very deep ones set it."""
    weights = np.sqrt(np.minimum(totals, np.quantile(totals, 0.99)))
    return float(np.quantile(totals, 0.5, weights=weights, method="inverted_cdf"))


def _units_of_squares(
    near: Neighborhood, *, corners: np.ndarray, spacing: float, recoding: np.ndarray, n_genes: int
) -> tuple[sparse.csr_array, np.ndarray]:
    """Voronoi cells around the densest places. A square has those whose centres lie in it."""
    size, halo = spacing / _PIXELS_PER_SPACING, _TOUCHING * spacing
    entries, places, n_units = [], [], 0
    for corner in corners:
        molecules = near.gather((*(corner - halo), *(corner + SQUARE + halo)))
        pixels, first, image = _rasterise(molecules.coords, molecules.counts, size)
        axes = (0, 1, 2)[-molecules.coords.shape[1] :]
        density = ndimage.gaussian_filter(image, _SMOOTHING * _PIXELS_PER_SPACING, mode="constant", axes=axes).ravel()
        occupied = np.flatnonzero(image)
        owner, centres = _share_out_pixels(image, occupied[np.argsort(-density[occupied], kind="stable")])
        centres = ((centres + first + 0.5) * size)[:, ::-1][:, : len(axes)]
        inside = ((centres[:, :2] >= corner) & (centres[:, :2] < corner + SQUARE)).all(axis=1)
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
    n_units, reach = 0, _PIXELS_PER_SPACING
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
        owner, nearest = np.full(image.shape, -1, np.int32), np.full(image.shape, _PIXELS_PER_SPACING**2, np.float32)
        n_units = _claim_balls(owner, nearest, centres, step == 0)
        units = owner.ravel()[ranked] + 1
        totals, *sums = (np.bincount(units, one, n_units + 1)[1:] for one in (masses, *moments))
        centres = np.column_stack(sums) / np.maximum(totals, 1e-9)[:, None]
    return owner.ravel(), centres
