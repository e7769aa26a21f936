"""Places at which to sample the vector field, and its vectors there."""

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from spotfield._core.field.kde import density_window, halo_of, locate, radius_of, stamps
from spotfield._core.geometry.grid import Grid, Window
from spotfield._core.molecules.shards import Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.draws import draws_at
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.sorting import counting_order, sort_into_bins
from spotfield._core.runtime.tasks import run, task
from spotfield._settings import settings

CELL = 4  # pixels a side in the index of molecules


def _candidates(
    near: Neighborhood,
    window: Window,
    grid: Grid,
    bandwidth: float,
    threshold: float,
    size: int,
    share: float,
    seed: int,
) -> tuple[np.ndarray, int]:
    outer = window.grown(size // 2)
    total = density_window(near, outer, grid, bandwidth)
    inner = window.within(outer).slices
    chosen = total > threshold
    n_above = np.count_nonzero(chosen[inner])
    if size > 1:
        chosen &= total == ndimage.maximum_filter(total, (size if grid.ndim == 3 else 1, size, size), mode="constant")
    indices = (np.argwhere(chosen[inner]) + np.array([0, window.top, window.left]))[:, -grid.ndim :]
    return indices[draws_at(indices, seed) < share], n_above


def find_pixels(
    tiles: Tiles, grid: Grid, bandwidth: float, *, threshold: float, size: int, share: float = 1.0, seed: int = 0
) -> tuple[np.ndarray, int]:
    """A `share` of the pixels above `threshold` that are the highest of the `size` × `size` around them.

    They come as rows of array indices in raster order, with the number of all pixels above the threshold.
    """
    options: dict = {"bandwidth": bandwidth, "threshold": threshold, "size": size, "share": share, "seed": seed}
    halo = halo_of(bandwidth, grid) + size
    found = [one for _, one in tiles.map_windows(_candidates, grid, halo=halo, description="Maxima", **options)]
    indices = np.concatenate([indices for indices, _ in found])
    return indices[np.lexsort(indices.T[::-1])], sum(n_above for _, n_above in found)


@kernel
def _vectors(
    places: np.ndarray,
    pixels: np.ndarray,
    rows: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    cells_across: int,
    table: np.ndarray,
    radius: int,
    ndim: int,
    vectors: np.ndarray,
) -> None:
    for place in range(len(places)):
        x, y, z = places[place, 0], places[place, 1], places[place, 2]
        first, last = (x - radius) // CELL, (x + radius) // CELL
        for line in range((y - radius) // CELL, (y + radius) // CELL + 1):
            for at in range(starts[line * cells_across + first], starts[line * cells_across + last + 1]):
                dx, dy, dz = x - pixels[at, 0], y - pixels[at, 1], z - pixels[at, 2]
                if max(abs(dx), abs(dy), abs(dz)) <= radius:
                    weight = counts[at] * table[rows[at, 0], dx + radius] * table[rows[at, 1], dy + radius]
                    vectors[place, genes[at]] += weight * table[rows[at, 2], dz + radius] if ndim == 3 else weight


class IndexedMolecules:
    """The molecules that reach a window, by cell of a few pixels, with pixels counted from `corner`."""

    def __init__(self, near: Neighborhood, window: Window, grid: Grid, sigma: float) -> None:
        self.table, self.radius = stamps(sigma), radius_of(sigma)
        # Cells lie at the same places whatever the window, so sums run in the same order.
        outer = window.grown(self.radius + CELL)
        self.corner = np.array([outer.left // CELL * CELL, outer.top // CELL * CELL, 0], np.int32)
        molecules = near.gather(grid.box(window.grown(self.radius)))
        pixels, rows = locate(molecules.coords, np.array(grid.origin), grid.pixel_size, len(self.table))
        pixels -= self.corner
        self.cells_across, cells_down = outer.shape[1] // CELL + 3, outer.shape[0] // CELL + 3
        order, self.starts = sort_into_bins(pixels[:, 0], pixels[:, 1], CELL, (cells_down, self.cells_across))
        self.pixels, self.rows = pixels.take(order, axis=0), rows.take(order, axis=0)
        self.genes, self.counts = molecules.genes[order], molecules.counts[order]

    @property
    def arrays(self) -> tuple:
        return self.pixels, self.rows, self.genes, self.counts, self.starts, self.cells_across, self.table, self.radius


def _vectors_window(
    near: Neighborhood | None, window: Window, indices: np.ndarray, grid: Grid, bandwidth: float, n_genes: int
) -> sparse.csr_array:
    if near is None:
        return sparse.csr_array((len(indices), n_genes), dtype=np.float32)
    molecules = IndexedMolecules(near, window, grid, bandwidth / grid.pixel_size)
    places = np.zeros((len(indices), 3), np.int32)
    places[:, : grid.ndim] = indices[:, ::-1]
    places -= molecules.corner
    blocks = []
    for some in np.array_split(places, len(places) * n_genes // 2**20 + 1):
        dense = np.zeros((len(some), n_genes), np.float32)
        _vectors(some, *molecules.arrays, grid.ndim, dense)
        present = np.flatnonzero(dense != 0)
        row_starts = np.searchsorted(present, np.arange(len(some) + 1) * n_genes)
        blocks.append(sparse.csr_array((dense.ravel()[present], present % n_genes, row_starts), shape=dense.shape))
    return sparse.vstack(blocks, format="csr")


def vectors_at(tiles: Tiles, grid: Grid, bandwidth: float, indices: np.ndarray) -> sparse.csr_array:
    """The field's vector at each of some pixels, given as rows of array indices."""
    side, n_genes = settings.tile_size, len(tiles.genes)
    if not len(indices):
        return sparse.csr_array((0, n_genes), dtype=np.float32)
    windows = list(grid.whole.split(side))
    tile = indices[:, -2] // side * -(-grid.shape[-1] // side) + indices[:, -1] // side
    order, starts = counting_order(tile.astype(np.int32), len(windows))
    tasks = []
    for number in np.flatnonzero(np.diff(starts)):
        near = tiles.around(grid.box(windows[number].grown(halo_of(bandwidth, grid))))
        own = {"window": windows[number], "indices": indices[order[starts[number] : starts[number + 1]]]}
        tasks.append(task(_vectors_window, near, grid=grid, bandwidth=bandwidth, n_genes=n_genes, **own))
    return sparse.vstack(list(run(tasks, "Vectors")), format="csr")[np.argsort(order)]


def neighbor_density(coords: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Points per µm² (µm³ in 3D) in the smallest ball that holds each point's nearest neighbours."""
    k = min(n_neighbors, len(coords))
    radius = np.maximum(KDTree(coords).query(coords, [k])[0][:, 0], 1e-9)
    return k / (np.pi * radius**2 if coords.shape[1] == 2 else 4 / 3 * np.pi * radius**3)
