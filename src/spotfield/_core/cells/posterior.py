"""The model of one block of a slide: a mixture of segmented cells, unsegmented cells and background.

What it knows of the tissue (types, sizes, how density falls off, background) is learnt from the block itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from spotfield._core.cells.candidates import Points, pair_up
from spotfield._core.cells.cell_mixture import Mixture, fit_mixture, summed_by_type
from spotfield._core.cells.ellipses import TYPE, Bodies, add_up
from spotfield._core.cells.gene_residuals import votes
from spotfield._core.cells.proposals import propose
from spotfield._core.cells.shape_priors import Morphology
from spotfield._core.geometry.hulls import areas_of, centres_of, reach_of
from spotfield._core.geometry.polygons import Outlined
from spotfield._core.runtime.kernels import kernel
from spotfield._core.signatures.counting import count_matrix

N_ITERATIONS = 8
_RETYPE_AFTER = (2, 4)
# After these iterations, proposed cells that are less likely than this are dropped.
_WEED_AFTER = {1: 0.25, 3: 0.55, 5: 0.7}
_VOTE_AFTER = (4, 7)
_NEAREST_CELLS = 5  # for each 10 µm of thickness
_FIRST_BACKGROUND, _STRAY_MOLECULES = 0.01, 50.0
# In µm: what counts as just outside a segment, and how far out faint leaks matter where little else dangles.
_EDGE, _LEAK_REACH = 0.8, 7.0


@dataclass(frozen=True)
class Block:
    """Molecules and the segments among them, in µm."""

    coords: np.ndarray
    genes: np.ndarray
    weights: np.ndarray
    n_genes: int
    segment: np.ndarray  #: by molecule: a row of `hulls`, or -1
    hulls: np.ndarray
    cell: np.ndarray  #: by segment; several may be parts of one cell
    types: np.ndarray  #: by segment: a given type from 0, or -1
    found: np.ndarray  #: by segment: a whole cell's outline, which holds no molecule for certain
    #: Of the segments that are shapes, each set with its rows of `hulls`.
    outlines: Sequence[tuple[Outlined, np.ndarray]] = ()


class Posterior:
    """The rate at which each cell, and the background, emits each dangling molecule of a block."""

    def __init__(self, block: Block, *, reach: float, radius: float | None, crowding: float, seed: int) -> None:
        self.block = block
        self.corner = np.zeros(3)
        coords = np.zeros((3, len(block.coords)), np.float32)
        for axis, values in enumerate(block.coords.T):
            self.corner[axis] = values.min()
            coords[axis] = values - self.corner[axis]
        #: By molecule, the segment that has it for certain.
        self.fixed = np.where(np.append(block.found, True)[block.segment], np.int32(-1), block.segment)
        self.points = points = Points.of(coords, block.genes, block.weights, np.flatnonzero(self.fixed < 0))
        self.gene_totals = np.bincount(block.genes, block.weights, block.n_genes)

        hulls = block.hulls - reach_of(self.corner)
        z_ranges = _z_ranges(coords[2], block.segment, len(hulls), points.thickness)
        anchors = np.column_stack([centres_of(hulls), z_ranges.mean(axis=1)])
        # Half of a found cell's outline stands in for its nucleus.
        hulls[block.found] = (hulls[block.found] + reach_of(anchors[block.found])) / 2
        n_nearest = _NEAREST_CELLS * int(np.clip(round(points.thickness / 10), 1, 4))
        pairs, self.gap = pair_up(points, hulls, z_ranges, n_nearest, reach)
        # Probes measure the area in which a molecule would be dangling.
        self.exposure = np.float32(points.probe_area) * (points.row < 0)
        inside = np.flatnonzero(pairs.distance == 0)
        self.exposure[pairs.point[inside[~block.found[np.searchsorted(pairs.starts, inside, side="right") - 1]]]] = 0
        near = self.gap[(points.row >= 0) & (self.gap < reach)]
        #: By segment, its area times the share of the section's thickness that it spans.
        self.areas = areas_of(hulls) * ~block.found
        if points.thickness:
            self.areas *= np.maximum(np.ptp(z_ranges, axis=1) / points.thickness, 0.1)
        self.shapes = Morphology(hulls, near, radius, points.thickness, crowding, self._edge_ratio())

        # A cell is less likely to reach a place the nearer another cell's segment is to it.
        within = pairs.distance <= reach
        access = np.sqrt(np.sqrt((self.gap[pairs.point] + 1) / (pairs.distance + 1))) * within
        counts = count_matrix(self.fixed, block.genes, block.weights, (len(hulls), block.n_genes))
        self.cells = Bodies.of(pairs, access, self.shapes.first_rates(pairs.distance) * within, anchors, counts)
        self.cells.moments = _moments(coords, block.weights, self.fixed, anchors)
        self.missed, cores = propose(points, self.gap, self.shapes, crowding, block.n_genes)
        self._start_types(cores, np.random.default_rng(seed))
        self.level = _FIRST_BACKGROUND
        self.background = np.full(len(points.x), self.level, np.float32)
        self._add_up()
        #: By point, a bit for each iteration after which a segmented cell had most of it.
        self.claimed = np.zeros(len(points.x), np.uint8)

    def _edge_ratio(self) -> float:
        """The density just outside the segments over that inside them."""
        edge = (self.gap > 0) & (self.gap < _EDGE)
        inside = (self.block.weights.sum(dtype=float) - self.points.weight.sum(dtype=float)) / (self.areas.sum() + 1)
        expected = inside * self.exposure[edge].sum(dtype=float)
        return float((self.points.weight[edge].sum(dtype=float) + 10) / (max(expected, 0) + 10))

    def _start_types(self, cores: sparse.csr_matrix, rng: np.random.Generator) -> None:
        block = self.block
        outlined = self.cells.counts
        if block.found.any():
            outlined = count_matrix(block.segment, block.genes, block.weights, outlined.shape)
        self.given = np.full(len(self.cells), -1)
        if (known := block.types >= 0).any():
            self.given[known] = np.unique(block.types[known], return_inverse=True)[1]
            sizes = np.bincount(self.given[known])
            self._set_mixture(summed_by_type(outlined, self.given, len(sizes)), sizes)
            return
        counts = sparse.vstack([outlined, cores], format="csr")
        scores = fit_mixture(counts, n_rounds=1, distinct=0.75, rng=rng)
        labels, n_types = scores.argmax(axis=1), scores.shape[1]
        self._set_mixture(summed_by_type(counts, labels, n_types), np.bincount(labels, minlength=n_types))
        self.cells.type_scores[~block.found] = scores[: len(self.cells)][~block.found]

    def _set_mixture(self, counts: np.ndarray, sizes: np.ndarray) -> None:
        self.mixture = Mixture.of(counts, sizes)
        for group in (self.cells, self.missed):
            group.type_scores = self.mixture.scores(group.counts)
        known = np.flatnonzero(self.given >= 0)
        self.cells.type_scores[known, self.given[known]] += 1e4

    def _add_up(self) -> None:
        self.total = self.background.copy()
        for group in (self.cells, self.missed):
            add_up(group.point, group.rate, self.total)

    def fit(self, weed: Callable[..., None]) -> "Posterior":
        """Alternate between the cells, one at a time, and all that they share."""
        cells, missed, shapes = self.cells, self.missed, self.shapes
        for iteration in range(N_ITERATIONS):
            shared = self.points, self.total, self.exposure, self.mixture, shapes.profile
            histogram = cells.refit(*shared, shapes.priors) + missed.refit(*shared, shapes.usual(len(missed)))
            shapes.learn_sizes(cells, missed)
            if iteration:
                shapes.learn_profile(histogram)
                self._learn_background(self.background / np.maximum(self.total, self.background))
            else:
                # The rates have just changed their unit, so the first background is judged by distance alone.
                remote = _FIRST_BACKGROUND / (_FIRST_BACKGROUND + shapes.first_rates(self.gap))
                self._learn_background(np.clip(remote, 0.02, 1 if len(cells) > len(missed) else 0.1))
            self._add_up()
            if iteration in _RETYPE_AFTER:
                self._learn_types()
            if iteration in _WEED_AFTER:
                weed(self, _WEED_AFTER[iteration], last=iteration == max(_WEED_AFTER))
                cells.drop_faint(self.total, 0.001 * iteration, _LEAK_REACH if shapes.covered > 0.5 else shapes.rim)
                missed.drop_faint(self.total, 0.001 * iteration, 0.0)
                self._add_up()
            if iteration in _VOTE_AFTER:
                self._vote()
            _mark(cells.point, cells.rate, self.total, 1 << iteration, self.claimed)
        return self

    def spatial_total(self) -> np.ndarray:
        """By point, the sum of all rates whatever the gene."""
        total = np.full(len(self.total), self.level, np.float32)
        for group in (self.cells, self.missed):
            add_up(group.point, group.spatial, total)
        return total

    def _vote(self) -> None:
        spatial = self.spatial_total()
        for group in (self.cells, self.missed):
            factor = votes(group, self.points, self.total, spatial, self.shapes.radius)
            for values in (group.access, group.spatial, group.rate):
                values *= factor
        self._add_up()

    def _learn_background(self, share: np.ndarray) -> None:
        stray = np.bincount(self.points.gene, self.points.weight * share, len(self.gene_totals))
        self.level = (stray.sum() + 0.5) / max(float(self.exposure.sum(dtype=float)), 1.0)
        by_gene = _adrift(stray, self.gene_totals)
        self.background = (self.level * by_gene).astype(np.float32).take(self.points.gene)

    def _learn_types(self) -> None:
        n_types, points = len(self.mixture.log_shares), self.points
        kinds = [group.state[:, TYPE].astype(np.int64) for group in (self.cells, self.missed)]
        counts = np.ascontiguousarray(summed_by_type(self.cells.counts, kinds[0], n_types), float)
        for group, kind in zip((self.cells, self.missed), kinds, strict=True):
            _count(group.starts, group.point, group.rate, kind, points.gene, points.weight, self.total, counts)
        self._set_mixture(counts, np.bincount(np.append(kinds[0], kinds[1][self.missed.alive]), minlength=n_types))


def _adrift(stray: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """By gene, its frequency in the background over that in cells.

    It is shrunk to a blend of debris, which has the cells' genes, and misreads, which favour no gene.
    """
    debris = np.maximum(totals - stray, 0) + 0.5
    debris /= debris.sum()
    misreads, share = 1 / max(np.count_nonzero(totals), 1), 0.3
    for _ in range(10):
        share *= (stray * misreads / (share * misreads + (1 - share) * debris)).sum() / (stray.sum() + 1)
    expected = share * misreads / debris + 1 - share
    return (stray + _STRAY_MOLECULES) / (debris * stray.sum() + _STRAY_MOLECULES / expected)


def _z_ranges(z: np.ndarray, segment: np.ndarray, n: int, thickness: float) -> np.ndarray:
    """From the lowest to the highest molecule of each segment; the whole section if it has none."""
    low, high = np.full(n + 1, np.inf, np.float32), np.full(n + 1, -np.inf, np.float32)
    if thickness:
        np.minimum.at(low, segment, z)
        np.maximum.at(high, segment, z)
    return np.where((low <= high)[:n, None], np.column_stack([low, high])[:n], [0, thickness])


@kernel
def _moments(coords: np.ndarray, weights: np.ndarray, segment: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    moments = np.zeros((len(anchors), 8))
    for row in range(len(segment)):
        cell = segment[row]
        if cell >= 0:
            x, y, z = (
                coords[0, row] - anchors[cell, 0],
                coords[1, row] - anchors[cell, 1],
                coords[2, row] - anchors[cell, 2],
            )
            terms = (1.0, x, y, z, x * x, x * y, y * y, z * z)
            for index in range(8):
                moments[cell, index] += weights[row] * terms[index]
    return moments


@kernel
def _mark(point: np.ndarray, rate: np.ndarray, total: np.ndarray, bit: int, marks: np.ndarray) -> None:
    for j in range(len(point)):
        marks[point[j]] |= bit * (rate[j] + rate[j] >= total[point[j]])


@kernel(error_model="numpy")
def _count(
    starts: np.ndarray,
    point: np.ndarray,
    rate: np.ndarray,
    kind: np.ndarray,
    gene: np.ndarray,
    weight: np.ndarray,
    total: np.ndarray,
    counts: np.ndarray,
) -> None:
    for cell in range(len(kind)):
        for j in range(starts[cell], starts[cell + 1]):
            counts[gene[point[j]], kind[cell]] += weight[point[j]] * rate[j] / total[point[j]]
