"""What the score knows of a molecule and a cell. No feature has a unit or names a gene."""

from typing import NamedTuple

import numpy as np

from spotfield._core.cells.candidates import Pairs
from spotfield._core.cells.scene import PIXELS, Scene
from spotfield._core.runtime.kernels import kernel

N_FEATURES = 45
_NEAR, _WIDE = 0.25, 0.6  # units: pixels of the two neighbourhoods, each three pixels across
_PRIOR_MOLECULES = 30.0  # as expected, which steady a ratio of counts
_RINGS_A_UNIT, _N_RINGS = 7, 25  # rings around the segments, about half a µm wide
_RING_SAMPLE, _RING_PRIOR = 50_000, 0.01  # molecules, and the share of all types' that steadies a rare type's rings
_SHAPE_PRIOR = 3.0  # molecules on a disc around the segment, which steady a cell's ellipse


class Estimate(NamedTuple):
    """What the last pass believed."""

    chance: np.ndarray  #: by pair
    free: np.ndarray  #: by molecule: the chance of no cell
    free_density: np.ndarray  #: a raster of those chances, blurred over about a cell
    types: np.ndarray  #: by cell
    ratios: np.ndarray  #: types by genes: cleaned frequencies over the slide's
    lineages: np.ndarray  #: by cell
    lineage_ratios: np.ndarray
    inwardness: np.ndarray  #: from `measure_inwardness`
    overall: np.ndarray  #: by gene: the slide's frequencies
    rings: np.ndarray  #: from `measure_rings`


@kernel(forceinline=True, fastmath=True, error_model="numpy")
def _versus(a: float, b: float) -> float:
    """Like half the log of a / b, but between -1 and 1."""
    return (a - b) / (a + b + 1e-9)


def measure_inwardness(scene: Scene, lineages: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Lineages by genes: the gene's share that is segmented, over that of all the lineage's molecules."""
    keys, weight = lineages[scene.nearest] * shape[1] + scene.gene, scene.weight * (scene.nearest >= 0)
    inside, total = (
        np.bincount(keys, one, np.prod(shape)).reshape(shape) for one in (weight * (scene.holder >= 0), weight)
    )
    expected = total * inside.sum(axis=1, keepdims=True) / (total.sum(axis=1, keepdims=True) + 1)
    return (inside + _PRIOR_MOLECULES) / (expected + _PRIOR_MOLECULES)


def measure_rings(scene: Scene, types: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """For each type and then for all, by ring: its density, the share of molecules up to it, and its genes' fit.

    Ring 0 is the segments themselves.
    """
    some = np.flatnonzero(scene.nearest >= 0)[:: 1 + len(scene.nearest) // _RING_SAMPLE]
    cell, weight, shape = scene.nearest[some], scene.weight[some], (len(ratios), _N_RINGS)
    ring = np.minimum(scene.least_gaps[some, 0] * _RINGS_A_UNIT + (scene.holder[some] < 0), _N_RINGS - 1).astype(int)
    sums, occupied = np.zeros((3, *shape)), np.flatnonzero(np.bincount(cell))
    for total, values in zip(sums, (1, _versus.py_func(ratios[types[cell], scene.gene[some]], 1)), strict=False):
        total.flat = np.bincount(types[cell] * _N_RINGS + ring, weight * values, total.size)
    discs = (scene.radii[occupied, None] + np.arange(_N_RINGS) / _RINGS_A_UNIT) ** 2
    np.add.at(sums[2], types[occupied], np.diff(discs, prepend=0))
    pooled = sums.sum(axis=1, keepdims=True)
    counts, fits, areas = np.concatenate([sums + _RING_PRIOR * pooled, pooled], axis=1) + 1e-3
    density, shares = counts / areas, counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True)
    return np.stack([_versus.py_func(density, density[:, :1]), shares, fits / (counts + 10)], axis=-1)


@kernel(forceinline=True, fastmath=True)
def _at(raster: np.ndarray, x: float, y: float) -> float:
    return raster[min(max(int(x * PIXELS), 0), raster.shape[0] - 1), min(max(int(y * PIXELS), 0), raster.shape[1] - 1)]


@kernel(forceinline=True)
def _put(out: np.ndarray, row: int, column: int, group: tuple[float, ...]) -> int:
    """Write features, and return the next column. Short tuples compile to plain stores, and a long one does not."""
    for k in range(len(group)):
        out[row, column + k] = group[k]
    return column + len(group)


@kernel(fastmath=True, error_model="numpy")
def _sum_nearby(x: np.ndarray, y: np.ndarray, values: np.ndarray, side: float) -> np.ndarray:
    """For each place, the sums of the four `values` of the others, fading over two pixels of this `side`."""
    left, top, scale = x.min() - 1.001 * side, y.min() - 1.001 * side, 1 / side
    shape = int((x.max() - left) * scale) + 3, int((y.max() - top) * scale) + 3, 4
    raster, sums = np.zeros(shape, np.float32), np.empty_like(values)
    for i in range(len(x)):
        for k in range(4):
            raster[np.uint32((x[i] - left) * scale), np.uint32((y[i] - top) * scale), k] += values[i, k]
    for i in range(len(x)):
        u, v = (x[i] - left) * scale, (y[i] - top) * scale
        column, line = np.uint32(u), np.uint32(v)
        right, below = np.float32(u - column), np.float32(v - line)
        s0, s1, s2, s3 = -values[i, 0], -values[i, 1], -values[i, 2], -values[i, 3]
        for a, across in enumerate((np.float32(1) - right, np.float32(1), right)):
            for b, down in enumerate((np.float32(1) - below, np.float32(1), below)):
                c, r, share = np.uint32(column + a - 1), np.uint32(line + b - 1), across * down
                s0, s1 = s0 + share * raster[c, r, 0], s1 + share * raster[c, r, 1]
                s2, s3 = s2 + share * raster[c, r, 2], s3 + share * raster[c, r, 3]
        sums[i, 0], sums[i, 1], sums[i, 2], sums[i, 3] = s0, s1, s2, s3
    return sums


@kernel(inline="always")
def _describe_cell(
    scene: Scene, pairs: Pairs, last: Estimate, wanted: np.ndarray, cell: int, tally: np.ndarray, out: np.ndarray
) -> int:
    """Returns the number of rows written. `tally` is zeros by gene, and is left so."""
    span = slice(pairs.starts[cell], pairs.starts[cell + 1])
    members, gaps, chances = pairs.molecule[span], pairs.gap[span], last.chance[span]
    ratios, radius, density = last.ratios[last.types[cell]], scene.radii[cell], scene.density
    rings, own_rings = last.rings[-1], last.rings[last.types[cell]]
    lineage_ratios = last.lineage_ratios[last.lineages[cell]]
    x0, y0, z0 = scene.centres[cell]
    (x, y), values = np.empty((2, len(gaps)), np.float32), np.empty((len(gaps), 4), np.float32)

    # The cell as the last pass left it.
    total, level, agreement = 0.0, 0.0, 0.0
    sx = sy = sxy = 0.0
    sxx = syy = _SHAPE_PRIOR * (radius + 0.5) ** 2 / 4
    for j, i in enumerate(members):
        x[j], y[j], share = scene.places[i, 0] - x0, scene.places[i, 1] - y0, chances[j] * scene.weight[i]
        total, sx, sy = total + share, sx + share * x[j], sy + share * y[j]
        sxx, sxy, syy = sxx + share * x[j] ** 2, sxy + share * x[j] * y[j], syy + share * y[j] ** 2
        level += share * density.flat[scene.pixel[i]]
        agreement += share * _versus(ratios[scene.gene[i]], 1)
        tally[scene.gene[i]] += share
    n = total + _SHAPE_PRIOR
    mean_x, mean_y, level, agreement = sx / n, sy / n, level / (total + 1e-9), agreement / n
    xx, xy, yy = sxx / n - mean_x**2, sxy / n - mean_x * mean_y, syy / n - mean_y**2
    determinant = xx * yy - xy**2
    size = 2 * determinant**0.25
    usual_level = scene.depth / (2 * np.pi * PIXELS**2)  # of a disc that has half its area within a unit
    of_cell = (
        _versus(radius, 0.7),
        _versus(size, 1.4),
        _versus(scene.spacing[cell], 2),
        _versus(total, scene.depth),
        _versus(level, usual_level),
        _versus(_at(density, x0, y0), level),  # how empty its middle is
        agreement,  # of its molecules with its type
    )
    of_block = (
        rings[1, 0],
        rings[0, 1],
        scene.unevenness,
        _versus(scene.depth, 100),
    )

    for j, i in enumerate(members):
        gene, weight = scene.gene[i], scene.weight[i]
        others = max(tally[gene] - chances[j] * weight, 0) / last.overall[gene]
        own_ratio = (others + _PRIOR_MOLECULES * ratios[gene]) / (total - chances[j] * weight + _PRIOR_MOLECULES)
        values[j, 0], values[j, 1] = weight, weight * chances[j]
        values[j, 2], values[j, 3] = weight * _versus(ratios[gene], 1), weight * _versus(own_ratio, 1)
    near, wide = _sum_nearby(x, y, values, _NEAR), _sum_nearby(x, y, values, _WIDE)

    row = 0
    for j, i in enumerate(members):
        tally[scene.gene[i]] = 0
        if not wanted[i]:
            continue
        gap, distance = gaps[j], np.sqrt(x[j] ** 2 + y[j] ** 2) + 1e-6
        here_x, here_y, out_x, out_y = x0 + x[j], y0 + y[j], x[j] / distance, y[j] / distance
        dx, dy, here = x[j] - mean_x, y[j] - mean_y, density.flat[scene.pixel[i]]
        depth = np.sqrt(max(yy * dx**2 - 2 * xy * dx * dy + xx * dy**2, 0) / determinant) / 2
        ring = min(int(gap * _RINGS_A_UNIT) + 1, _N_RINGS - 4)
        rival_gap = scene.least_gaps[i, 1 if gap <= scene.least_gaps[i, 0] else 0]
        per_own, per_near, per_wide = 1 / (values[j, 0] + 1e-9), 1 / (near[j, 0] + 1), 1 / (wide[j, 0] + 1)
        place = (
            _versus(gap, 0.7),
            _versus(gap + 0.2, rival_gap + 0.2),
            _versus(distance, 2 * radius),
            _versus(distance - gap, radius),  # how far the segment stretches this way
            _versus(depth, 1),  # in the cell's ellipse
            _versus(np.sqrt(dx**2 + dy**2), 1),  # from the middle of its molecules
            (mean_x * out_x + mean_y * out_y) / size,  # how far the cell leans this way
            _versus(abs(scene.places[i, 2] - z0), 1),
        )
        genes = (
            values[j, 2] * per_own,  # this gene in the cell's type
            values[j, 3] * per_own,  # and in the cell itself
            _versus(lineage_ratios[scene.gene[i]], 0.3),  # and in its lineage
            near[j, 2] * per_near,  # the same for the molecules around
            near[j, 3] * per_near,
            wide[j, 2] * per_wide,
            wide[j, 3] * per_wide,
            _versus(last.inwardness[last.lineages[cell], scene.gene[i]], 1),
        )
        densities = (
            _versus(here, level),
            _versus(_at(density, here_x - out_x * gap / 3, here_y - out_y * gap / 3), level),  # on the way in
            _versus(_at(density, here_x - out_x * gap / 1.5, here_y - out_y * gap / 1.5), level),
            _versus(_at(density, here_x + out_x / 2, here_y + out_y / 2), level),  # further out
            _versus(near[j, 0], 4 * _NEAR**2 * PIXELS**2 * level),
            _versus(wide[j, 0], 4 * _WIDE**2 * PIXELS**2 * level),
        )
        of_last_pass = (
            np.float64(chances[j]),
            np.float64(last.free[i]),
            near[j, 1] * per_near,  # the cell's share of the molecules around
            wide[j, 1] * per_wide,
            _versus(last.free_density.flat[scene.pixel[i]], level / 3),  # signs of a cell with no segment
            _versus(_at(last.free_density, here_x + out_x, here_y + out_y), level / 3),
        )
        of_rings = (
            # of the cell's type and then of the block, at this gap
            own_rings[ring, 0],
            own_rings[ring, 2] - own_rings[0, 2],
            rings[ring, 0],
            rings[ring + 2, 0],
            rings[ring, 1],
            rings[ring, 2] - rings[0, 2],
        )
        at = _put(out, row, _put(out, row, _put(out, row, 0, place), of_cell), genes)
        _put(out, row, _put(out, row, _put(out, row, _put(out, row, at, densities), of_last_pass), of_rings), of_block)
        row += 1
    return row


@kernel(fastmath=True, error_model="numpy")
def describe(scene: Scene, pairs: Pairs, last: Estimate, wanted: np.ndarray, first: int, end: int) -> np.ndarray:
    """The features of each pair of a `wanted` molecule and a cell from `first` to `end`."""
    out = np.empty((pairs.starts[end] - pairs.starts[first], N_FEATURES), np.float32)
    tally, row = np.zeros(len(last.overall)), 0
    for cell in range(first, end):
        for pair in range(pairs.starts[cell], pairs.starts[cell + 1]):
            if wanted[pairs.molecule[pair]]:
                row += _describe_cell(scene, pairs, last, wanted, cell, tally, out[row:])
                break
    return out[:row]
