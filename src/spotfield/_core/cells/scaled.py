"""One block's molecules and cells, measured in a length that the block itself shows."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

from spotfield._core.cells.candidates import Pairs, pair_up
from spotfield._core.geometry.hulls import centres_of, radii_of, reach_of
from spotfield._core.molecules.shards import Molecules
from spotfield._core.runtime.kernels import kernel

#: Pixels of the block's rasters in one unit: fine enough to show the dip between two cells.
PIXELS = 4
# A cell reaches this many radii beyond its segment. A 60 µm neuron with a 14 µm nucleus needs 3.3.
_REACH_IN_RADII = 4.0
_LEAST_UNIT = 1.5  # µm; under any real cell's, and it bounds the rasters
_LEAST_REACH = 10.0  # µm; for segments that are little more than points
_FAR = 5.0  # units: the gap from a segment that is out of reach
# Steps by which place, gene and holder are hashed into an order that the input's rows have no part in.
_HASH_STEPS = np.sqrt([2e6, 3e6, 5e6, 7, 11, 13])


class ScaledBlock(NamedTuple):
    """Lengths are in units: the median distance of a molecule from the middle of the nearest cell."""

    unit: float  #: µm
    rows: np.ndarray  #: by molecule: its position in the block's input
    places: np.ndarray  #: by molecule: x, y, z
    gene: np.ndarray
    weight: np.ndarray
    holder: np.ndarray  #: by molecule: the cell whose segment holds it, or -1
    nearest: np.ndarray  #: by molecule: its nearest cell, or -1
    least_gaps: np.ndarray  #: by molecule: from the nearest segment, and from the next
    local_density: np.ndarray  #: by molecule: its pixel of the next
    density: np.ndarray  #: a raster of molecules a pixel, indexed by x and y
    centres: np.ndarray  #: by cell: x, y, z
    radii: np.ndarray  #: by cell: of its segment
    spacing: np.ndarray  #: by cell: the distance to the nearest other
    depth: float  #: molecules a cell
    unevenness: float  #: of the segments' radii: their outer deciles' difference over their sum


def reaches_of(radii: np.ndarray, limit: float) -> np.ndarray:
    """How far, in µm, cells whose segments have these radii may own a molecule."""
    return np.minimum(np.maximum(_REACH_IN_RADII * np.maximum(radii, np.median(radii)), _LEAST_REACH), limit)


def scale_block(
    molecules: Molecules, holder: np.ndarray, hulls: np.ndarray, reaches: np.ndarray
) -> tuple[ScaledBlock, Pairs]:
    """`holder` is by molecule, and `hulls` and `reaches` are by cell, in µm."""
    places, corner, rows = _in_fixed_order(molecules, holder)
    gene, weight, holder = molecules.genes[rows], molecules.counts[rows].astype(np.float32), holder[rows]
    hulls, held = hulls - reach_of(corner), holder >= 0
    z_ranges = _z_ranges(places[held, 2], holder[held], len(hulls), places[:, 2].max())
    pairs, nearest = pair_up(places, holder, hulls, z_ranges, reaches)
    centres, near = np.column_stack([centres_of(hulls), z_ranges.mean(axis=1)]), nearest >= 0

    some = np.flatnonzero(near)[:: 1 + len(near) // 20_000]
    distances = np.hypot(*(places[some, :2] - centres[nearest[some], :2]).T)
    unit = max(float(np.median(distances)) if len(some) else 0, _LEAST_UNIT)
    places, centres, radii = places / np.float32(unit), centres / unit, radii_of(hulls) / unit
    pairs = pairs._replace(gap=pairs.gap / np.float32(unit))
    least_gaps = _two_least(pairs.molecule, pairs.gap, np.full((len(rows), 2), _FAR, np.float32))

    column, line = ((places[:, axis] * PIXELS).astype(np.int32) for axis in (0, 1))
    shape = column.max() + 1, line.max() + 1
    pixel = column * shape[1] + line
    raster = np.bincount(pixel, weight, shape[0] * shape[1]).reshape(shape).astype(np.float32)
    density = ndimage.gaussian_filter(raster, 1, truncate=2.0)
    small, large = np.quantile(radii, [0.1, 0.9])
    scaled = ScaledBlock(
        unit=unit,
        rows=rows,
        places=places,
        gene=gene,
        weight=weight,
        holder=holder,
        nearest=nearest,
        least_gaps=least_gaps,
        local_density=density.take(pixel),
        density=density,
        centres=centres,
        radii=radii,
        spacing=cKDTree(centres).query(centres, [2])[0][:, 0].clip(max=100),
        depth=(weight[near].sum(dtype=float) + 1) / max(np.count_nonzero(np.bincount(nearest[near])), 1),
        unevenness=(large - small) / (large + small + 1e-9),
    )
    return scaled, pairs


def _in_fixed_order(molecules: Molecules, holder: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Places from the corner, the corner, and the rows in that order. Neighbours stay near in memory."""
    corner = np.array([axis.min() for axis in molecules.coords.T])
    places = np.zeros((len(molecules), 3), np.float32)
    places[:, : len(corner)] = molecules.coords - corner
    columns = *places.T, molecules.genes, molecules.counts, holder
    mixed = sum(step * column for step, column in zip(_HASH_STEPS, columns, strict=True))
    rows = np.argsort(np.floor(places[:, 0] / 8) * 1024 + np.floor(places[:, 1] / 8) + (mixed - np.floor(mixed)))
    return places.take(rows, axis=0), corner, rows


def _z_ranges(z: np.ndarray, holder: np.ndarray, n_cells: int, thickness: float) -> np.ndarray:
    """Each segment's lowest and highest molecule. An empty segment spans the section."""
    low, high = np.full(n_cells, thickness, np.float32), np.zeros(n_cells, np.float32)
    np.minimum.at(low, holder, z)
    np.maximum.at(high, holder, z)
    return np.sort(np.column_stack([low, high]))


@kernel
def _two_least(rows: np.ndarray, values: np.ndarray, least: np.ndarray) -> np.ndarray:
    for index, row in enumerate(rows):
        least[row, 1] = min(least[row, 1], max(least[row, 0], values[index]))
        least[row, 0] = min(least[row, 0], values[index])
    return least
