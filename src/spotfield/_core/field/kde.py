"""Gaussian kernel density estimates at the molecules' exact positions, in expected molecules a pixel."""

from functools import cache

import numpy as np

from spotfield._core.field.canvas import Canvas, gaussian_weights
from spotfield._core.geometry.grid import Grid, Window
from spotfield._core.molecules.shards import Molecules, Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.memory import blank
from spotfield._core.runtime.simd import add_eight, buffer, lanes_of, load, splat

#: The kernel is cut at this many bandwidths, where it is 0.03% of its height.
REACH = 4.0

# A wide Gaussian is a narrow one, stamped for each molecule, and a blur. Under 1.5 pixels the blur would alias.
_STAMP_SIGMA, _NARROWEST_SPLIT = 0.85, 1.5
# A slide's density keeps its floats' bits down to this one. The others are noise, and a third of it in a store.
_LAST_BIT = 2**12


def radius_of(sigma: float) -> int:
    """How many pixels a kernel of `sigma` pixels reaches beyond its molecule's."""
    return max(int(np.ceil(REACH * sigma - 0.5)), 1)


def kernel_height(bandwidth: float, grid: Grid) -> float:
    """The most that one molecule adds to a pixel."""
    return float((2 * np.pi * (bandwidth / grid.pixel_size) ** 2) ** (-grid.ndim / 2))


def paper_thresholds(bandwidth: float, grid: Grid) -> tuple[float, float]:
    """The paper's least values for one gene and for all, scaled from its kernel of 2.5 pixels to this one."""
    gene, total = (0.027, 0.04) if grid.ndim == 2 else (0.0055, 0.0035)
    height = (2.5 * grid.pixel_size / bandwidth) ** grid.ndim
    return gene * height, total * height


def kernel_size(sigma: float, ndim: int) -> float:
    """The effective number of pixels under a kernel of `sigma` pixels."""
    return float((4 * np.pi * sigma**2) ** (ndim / 2))


def count_scale(bandwidth: float, grid: Grid) -> float:
    """The kernel's effective size in pixels. A field value times this has a count's variance."""
    return kernel_size(bandwidth / grid.pixel_size, grid.ndim)


@cache
def stamps(sigma: float) -> np.ndarray:
    """The kernel at the pixel centres around a molecule, a row for each of many positions within its pixel."""
    radius, n_positions = radius_of(sigma), int(np.clip(1500 / sigma, 256, 8192))
    distance = np.arange(-radius, radius + 1) + 0.5 - (np.arange(n_positions)[:, None] + 0.5) / n_positions
    return lanes_of(np.exp(-0.5 * (distance / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi)))


@kernel(inline="always")
def _place(coordinate: float, origin: float, inverse_size: float, n_stamps: int) -> tuple[int, int]:
    position = (coordinate - origin) * inverse_size
    pixel = np.floor(position)
    return int(pixel), min(int((position - pixel) * n_stamps), n_stamps - 1)


@kernel
def locate(coords: np.ndarray, origin: np.ndarray, pixel_size: float, n_stamps: int) -> tuple[np.ndarray, np.ndarray]:
    """Each molecule's pixel on the grid and its row of `stamps`, for x, y and z."""
    pixels = np.zeros((len(coords), 3), np.int32)
    rows = np.zeros((len(coords), 3), np.int32)
    for row in range(len(coords)):
        for axis in range(coords.shape[1]):
            pixels[row, axis], rows[row, axis] = _place(coords[row, axis], origin[axis], 1 / pixel_size, n_stamps)
    return pixels, rows


@kernel
def _stamp(
    image: np.ndarray,
    window: Window,
    coords: np.ndarray,
    counts: np.ndarray,
    origin: np.ndarray,
    pixel_size: float,
    table: np.ndarray,
    radius: int,
) -> None:
    planes, height, width = image.shape
    (n_stamps, row_length), inverse, is_deep = table.shape, 1 / pixel_size, coords.shape[1] == 3
    for molecule in range(len(coords)):
        x, x_row = _place(coords[molecule, 0], origin[0], inverse, n_stamps)
        y, y_row = _place(coords[molecule, 1], origin[1], inverse, n_stamps)
        z, z_row = _place(coords[molecule, 2], origin[2], inverse, n_stamps) if is_deep else (0, 0)
        x, y = x - window.left - radius, y - window.top - radius
        if x < 0 or y < 0 or x + 2 * radius >= width or y + 2 * radius >= height:
            continue
        for plane in range(max(z - radius, 0), min(z + radius + 1, planes)):
            weight = counts[molecule] * table[z_row, plane - z + radius] if is_deep else counts[molecule]
            for lane in range(0, 2 * radius + 1, 8):
                across = load(table, x_row * row_length + lane) * splat(weight)
                at = (plane * height + y) * width + x + lane
                for line in range(np.uint64(2 * radius + 1)):
                    add_eight(image, at, splat(table[np.uint64(y_row), line]) * across)
                    at += width


def _add_stamps(image: np.ndarray, window: Window, molecules: Molecules, grid: Grid, sigma: float) -> None:
    """Stamp those molecules whose whole kernel fits in `image`, which covers `window`."""
    place = np.array(grid.origin), grid.pixel_size
    _stamp(image, window, molecules.coords, molecules.counts, *place, stamps(sigma), radius_of(sigma))


def halo_of(bandwidth: float, grid: Grid) -> int:
    """Pixels around a window whose molecules can reach it."""
    return radius_of(bandwidth / grid.pixel_size) + radius_of(_STAMP_SIGMA) + 1


def density_window(near: Neighborhood, window: Window, grid: Grid, bandwidth: float) -> np.ndarray:
    """The estimate for all molecules together, as (z, y, x)."""
    sigma = bandwidth / grid.pixel_size
    stamp_sigma = _STAMP_SIGMA if sigma > _NARROWEST_SPLIT else sigma
    weights = gaussian_weights(float(np.sqrt(sigma**2 - stamp_sigma**2)), REACH)
    reach = len(weights) // 2 + radius_of(stamp_sigma)
    # Stamps that spill past the first and last plane are blurred back in.
    spare = radius_of(stamp_sigma) if grid.ndim == 3 and len(weights) > 1 else 0
    if spare:
        x, y, z = grid.origin
        grid = Grid((x, y, z - spare * grid.pixel_size), grid.pixel_size, (grid.planes + 2 * spare, *grid.shape[1:]))
    canvas = Canvas(grid)
    margin = reach + radius_of(stamp_sigma)
    canvas.move(window.grown(margin))
    image = canvas.layer("density")
    _add_stamps(image[..., 0], canvas.window, near.gather(grid.box(window.grown(reach))), grid, stamp_sigma)
    canvas.blur(image, image, weights, margin)
    return image[spare : grid.planes - spare, margin:-margin, margin:-margin, 0]


def _rounded_window(near: Neighborhood, window: Window, grid: Grid, bandwidth: float) -> np.ndarray:
    bits = density_window(near, window, grid, bandwidth).view(np.uint32)
    return ((bits + np.uint32(_LAST_BIT // 2)) & ~np.uint32(_LAST_BIT - 1)).view(np.float32)


def density(tiles: Tiles, grid: Grid, bandwidth: float) -> np.ndarray:
    """The estimate for all molecules together on a whole grid, rounded to 1 part in 4,000."""
    result = blank(grid.shape, np.float32)
    halo = halo_of(bandwidth, grid)
    tiles.fill([result], _rounded_window, grid, halo=halo, description="Density", bandwidth=bandwidth)
    return result


def genes_window(near: Neighborhood | None, window: Window, genes: range, grid: Grid, bandwidth: float) -> np.ndarray:
    """The estimate for each of some genes, as (gene, [z,] y, x)."""
    result = np.zeros((len(genes), *grid.shape[:-2], *window.shape), np.float32)
    if near is None:
        return result
    sigma = bandwidth / grid.pixel_size
    outer = window.grown(2 * radius_of(sigma))
    molecules = near.gather(grid.box(window.grown(radius_of(sigma))))
    molecules = molecules.subset((molecules.genes >= genes.start) & (molecules.genes < genes.stop))
    size = grid.planes * outer.shape[0] * outer.shape[1]
    for gene in np.unique(molecules.genes).tolist():
        image = buffer(size)[:size].reshape(grid.planes, *outer.shape)
        _add_stamps(image, outer, molecules.subset(molecules.genes == gene), grid, sigma)
        result[gene - genes.start] = image[window.within(outer).slices]
    return result
