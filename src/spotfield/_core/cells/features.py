"""What the score knows of a molecule and a cell. No feature has a unit or names a gene."""

from typing import NamedTuple

import numpy as np

from spotfield._core.cells.candidates import Pairs
from spotfield._core.cells.scaled import PIXELS, ScaledBlock
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, load, pick, splat, store

#: In the order of the columns that `describe` writes. Lengths and ratios are squashed to lie between -1 and 1.
FEATURE_NAMES = (
    *("gap", "gap over rival's", "distance in radii", "radius", "cell spacing", "guessed chance", "guessed no cell"),
    *("second gap", "stretch", "depth in ellipse", "offset", "lean", "height", "share nearby", "density nearby"),
    *("gene in type", "gene in cell", "nearby genes in type", "nearby genes in cell", "gene in lineage", "gene inward"),
    *(f"density at probe {number}" for number in range(LANES)),
    *("cell size", "cell counts", "cell density", "cell fits type"),
    *("ring density", "outer ring density", "ring fit", "share within ring"),
    *("type's ring density", "type's ring fit", "type's share within ring", "type's segmented share"),
    *("density at edges", "segmented share", "unevenness", "usual counts"),
)
N_FEATURES = len(FEATURE_NAMES)
#: The first features are distances, and the last describe the whole block. Those between differ most between tissues.
OF_DISTANCE, RELATIVE, OF_BLOCK = slice(7), slice(7, -4), slice(-4, None)
_NEARBY = 0.45  # units: a pixel of a molecule's neighbourhood, which is three pixels across
_PRIOR_MOLECULES = 30.0  # as expected, which steady a ratio of counts
_RINGS_PER_UNIT, _N_RINGS = 7, 25  # rings around the segments, about half a µm wide
_RING_SAMPLE, _RING_PRIOR = 50_000, 0.01  # molecules, and the share of all types' that steadies a rare type's rings
_SHAPE_PRIOR = 3.0  # molecules on a disc around the segment, which steady a cell's ellipse
# Where density is probed: at a share of the way from the cell's middle to the molecule, then units outward and aside.
_PROBES = np.array(
    [
        [-1.0, 0.25, 0.5, 0.75, 1, 1.00, 1.0, 1.00, 1.0, 1.0, 1.00, 1.00, 1.00, 1.00, 1.0, 1.0],
        [+0.0, 0.00, 0.0, 0.00, 0, -0.3, 0.3, 0.60, 1.0, 1.5, -0.1, -0.1, -0.5, -0.5, 0.4, 0.4],
        [+0.0, 0.00, 0.0, 0.00, 0, 0.00, 0.0, 0.00, 0.0, 0.0, -0.5, 0.50, -0.9, 0.90, -0.5, 0.5],
    ],
    np.float32,
)


class Guess(NamedTuple):
    """What is believed of a block."""

    chance: np.ndarray  #: by pair
    free: np.ndarray  #: by molecule: the chance of no cell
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


def measure_inwardness(scaled: ScaledBlock, lineages: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Lineages by genes: the gene's share that is segmented, over that of all the lineage's molecules."""
    keys, weight = lineages[scaled.nearest] * shape[1] + scaled.gene, scaled.weight * (scaled.nearest >= 0)
    outside, inside = np.bincount(2 * keys + (scaled.holder >= 0), weight, 2 * np.prod(shape)).reshape(*shape, 2).T
    total = inside + outside
    expected = total * inside.sum(axis=0) / (total.sum(axis=0) + 1)
    return np.ascontiguousarray(_versus.py_func(inside + _PRIOR_MOLECULES, expected + _PRIOR_MOLECULES).T)


def measure_rings(scaled: ScaledBlock, types: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """For each type and then for all, by ring: its density and its genes' fit against ring 0's, and the share up to it.

    Ring 0 is the segments themselves.
    """
    some = np.flatnonzero(scaled.nearest >= 0)[:: 1 + len(scaled.nearest) // _RING_SAMPLE]
    cell, weight, shape = scaled.nearest[some], scaled.weight[some], (len(ratios), _N_RINGS)
    ring = np.minimum(scaled.least_gaps[some, 0] * _RINGS_PER_UNIT + (scaled.holder[some] < 0), _N_RINGS - 1).astype(
        int
    )
    sums, occupied = np.zeros((3, *shape)), np.flatnonzero(np.bincount(cell))
    for total, values in zip(sums, (1, _versus.py_func(ratios[types[cell], scaled.gene[some]], 1)), strict=False):
        total.flat = np.bincount(types[cell] * _N_RINGS + ring, weight * values, total.size)
    discs = (scaled.radii[occupied, None] + np.arange(_N_RINGS) / _RINGS_PER_UNIT) ** 2
    np.add.at(sums[2], types[occupied], np.diff(discs, prepend=0))
    pooled = sums.sum(axis=1, keepdims=True)
    counts, fits, areas = np.concatenate([sums + _RING_PRIOR * pooled, pooled], axis=1) + 1e-3
    density, fits, shares = counts / areas, fits / (counts + 10), counts.cumsum(axis=1) / counts.sum(axis=1)[:, None]
    return np.stack([_versus.py_func(density, density[:, :1]), fits - fits[:, :1], shares], axis=-1)


@kernel(forceinline=True)
def _put(out: np.ndarray, row: int, column: int, group: tuple[float, ...]) -> int:
    """Write features, and return the next column. Short tuples compile to plain stores, and a long one does not."""
    for k in range(len(group)):
        out[row, column + k] = group[k]
    return column + len(group)


@kernel(fastmath=True, error_model="numpy")
def _sum_nearby(x: np.ndarray, y: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each place, the sums of the four `values` of the others, fading over two pixels."""
    left, top, right, bottom = x[0], y[0], x[0], y[0]
    for i in range(len(x)):
        left, top, right, bottom = min(left, x[i]), min(top, y[i]), max(right, x[i]), max(bottom, y[i])
    x0, y0, scale = left - 1.001 * _NEARBY, top - 1.001 * _NEARBY, 1 / _NEARBY
    raster = np.zeros((int((right - x0) * scale) + 3, int((bottom - y0) * scale) + 3, 4), np.float32)
    sums = np.empty(values.shape, np.float32)
    for i in range(len(x)):
        for k in range(4):
            raster[np.uint32((x[i] - x0) * scale), np.uint32((y[i] - y0) * scale), k] += values[i, k]
    for i in range(len(x)):
        u, v = (x[i] - x0) * scale, (y[i] - y0) * scale
        column, line = np.uint32(u), np.uint32(v)
        beside, below = np.float32(u - column), np.float32(v - line)
        s0, s1, s2, s3 = -values[i, 0], -values[i, 1], -values[i, 2], -values[i, 3]
        for a, across in enumerate((np.float32(1) - beside, np.float32(1), beside)):
            for b, down in enumerate((np.float32(1) - below, np.float32(1), below)):
                c, r, share = np.uint32(column + a - 1), np.uint32(line + b - 1), across * down
                s0, s1 = s0 + share * raster[c, r, 0], s1 + share * raster[c, r, 1]
                s2, s3 = s2 + share * raster[c, r, 2], s3 + share * raster[c, r, 3]
        sums[i, 0], sums[i, 1], sums[i, 2], sums[i, 3] = s0, s1, s2, s3
    return sums


@kernel(fastmath=True, error_model="numpy")
def describe(scaled: ScaledBlock, pairs: Pairs, guess: Guess, wanted: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The features of each pair of a `wanted` molecule and one of these `cells`."""
    n_pairs = 0
    for cell in cells:
        n_pairs += pairs.starts[cell + 1] - pairs.starts[cell]
    out, tally, row = np.empty((n_pairs, N_FEATURES), np.float32), np.zeros(len(guess.overall)), 0
    rings, density = guess.rings[-1], scaled.density
    of_block = rings[1, 0], rings[0, 2], scaled.unevenness, _versus(scaled.depth, 100.0)
    usual_level = scaled.depth / (2 * np.pi * PIXELS**2)  # of a disc that has half its area within a unit
    way, outward, aside = load(_PROBES, 0), load(_PROBES, LANES), load(_PROBES, 2 * LANES)
    for cell in cells:
        first, end = pairs.starts[cell], pairs.starts[cell + 1]
        if first == end:
            continue
        members, gaps, chances = pairs.molecule[first:end], pairs.gap[first:end], guess.chance[first:end]
        ratios, lineage, radius = guess.ratios[guess.types[cell]], guess.lineages[cell], scaled.radii[cell]
        own_rings = guess.rings[guess.types[cell]]
        x0, y0, z0 = scaled.centres[cell, 0], scaled.centres[cell, 1], scaled.centres[cell, 2]
        x, y = np.empty(end - first, np.float32), np.empty(end - first, np.float32)

        # The cell as its molecules' chances show it.
        total = level = agreement = sx = sy = sxy = 0.0
        sxx = syy = _SHAPE_PRIOR * (radius + 0.5) ** 2 / 4
        for j, i in enumerate(members):
            x[j], y[j], share = scaled.places[i, 0] - x0, scaled.places[i, 1] - y0, chances[j] * scaled.weight[i]
            total, sx, sy = total + share, sx + share * x[j], sy + share * y[j]
            sxx, sxy, syy = sxx + share * x[j] * x[j], sxy + share * x[j] * y[j], syy + share * y[j] * y[j]
            level += share * scaled.local_density[i]
            agreement += share * _versus(ratios[scaled.gene[i]], 1.0)
            tally[scaled.gene[i]] += share
        n = total + _SHAPE_PRIOR
        mean_x, mean_y, level = sx / n, sy / n, level / (total + 1e-9)
        xx, xy, yy = sxx / n - mean_x * mean_x, sxy / n - mean_x * mean_y, syy / n - mean_y * mean_y
        determinant = xx * yy - xy * xy
        size = 2 * np.sqrt(np.sqrt(determinant))
        of_cell = _versus(size, 1.4), _versus(total, scaled.depth), _versus(level, usual_level), agreement / n

        values = np.empty((end - first, 4), np.float32)
        for j, i in enumerate(members):
            gene, weight = scaled.gene[i], scaled.weight[i]
            others = max(tally[gene] - chances[j] * weight, 0.0) / guess.overall[gene]
            expected = total - chances[j] * weight + _PRIOR_MOLECULES
            values[j, 0], values[j, 1] = weight, weight * chances[j]
            values[j, 2] = weight * _versus(ratios[gene], 1.0)
            values[j, 3] = weight * _versus(others + _PRIOR_MOLECULES * ratios[gene], expected)
        nearby = _sum_nearby(x, y, values)

        for j, i in enumerate(members):
            tally[scaled.gene[i]] = 0
            if not wanted[i]:
                continue
            gap, distance = np.float64(gaps[j]), np.sqrt(x[j] * x[j] + y[j] * y[j]) + 1e-6
            out_x, out_y, dx, dy = x[j] / distance, y[j] / distance, x[j] - mean_x, y[j] - mean_y
            depth = np.sqrt(max(yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy, 0.0) / determinant) / 2
            ring = min(int(gap * _RINGS_PER_UNIT) + 1, _N_RINGS - 4)
            rival_gap = scaled.least_gaps[i, 1 if gap <= scaled.least_gaps[i, 0] else 0]
            per_own, per_nearby = 1 / (values[j, 0] + 1e-9), 1 / (nearby[j, 0] + 1.0)
            distances = (
                _versus(gap, 0.7),
                _versus(gap + 0.2, rival_gap + 0.2),
                _versus(distance, 2 * radius),
                _versus(radius, 0.7),
                _versus(scaled.spacing[cell], 2.0),
                np.float64(chances[j]),
                np.float64(guess.free[i]),
            )
            place = (
                _versus(np.float64(scaled.least_gaps[i, 1]), 0.7),
                _versus(distance - gap, radius),  # how far the segment stretches this way
                _versus(depth, 1.0),  # in the cell's ellipse
                _versus(np.sqrt(dx * dx + dy * dy), 1.0),  # from the middle of its molecules
                (mean_x * out_x + mean_y * out_y) / size,  # how far the cell leans this way
                _versus(abs(scaled.places[i, 2] - z0), 1.0),
                nearby[j, 1] * per_nearby,  # the cell's share of the molecules around
                _versus(np.float64(nearby[j, 0]), 4 * _NEARBY**2 * PIXELS**2 * level),
            )
            genes = (
                values[j, 2] * per_own,  # this gene in the cell's type
                values[j, 3] * per_own,  # and in the cell itself
                nearby[j, 2] * per_nearby,  # the same for the molecules around
                nearby[j, 3] * per_nearby,
                _versus(guess.lineage_ratios[lineage, scaled.gene[i]], 0.3),
                guess.inwardness[lineage, scaled.gene[i]],
            )
            of_rings = rings[ring, 0], rings[ring + 2, 0], rings[ring, 1], rings[ring, 2]
            of_type = own_rings[ring, 0], own_rings[ring, 1], own_rings[ring, 2], own_rings[0, 2]
            along = way * splat(distance) + outward
            columns = (splat(x0) + along * splat(out_x) - aside * splat(out_y)) * splat(PIXELS)
            lines = (splat(y0) + along * splat(out_y) + aside * splat(out_x)) * splat(PIXELS)
            probed = pick(density, columns, lines)
            at = _put(out, row, 0, distances)
            at = _put(out, row, at, place)
            at = _put(out, row, at, genes)
            store(out, row * N_FEATURES + at, (probed - splat(level)) / (probed + splat(level + 1e-9)))
            at = _put(out, row, at + LANES, of_cell)
            at = _put(out, row, at, of_rings)
            at = _put(out, row, at, of_type)
            _put(out, row, at, of_block)
            row += 1
    return out[:row]
