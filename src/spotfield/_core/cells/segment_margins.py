"""Cells that follow their segments: a margin that the segment missed, and molecules that leaked beyond it.

The rate around a segment is a sum of kernels of the distance from its outline. Their weights and the background's
level are those that make the block likeliest, which is a convex problem.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from spotfield._core.cells.ellipses import add_up
from spotfield._core.cells.posterior import Posterior
from spotfield._core.geometry.polygons import distances_to_ring
from spotfield._core.runtime.kernels import kernel

# In µm: widths of margins, and lengths over which leaks fade.
_MARGINS, _LEAKS = np.array([0.25, 0.5, 0.75, 1, 1.3, 1.6, 2, 2.5, 3, 4]), np.array([1.2, 2.4])
_STEP, _N_DISTANCES, _N_LEADS = 0.1, 160, 41
_MOST_POINTS, _N_ROUNDS = 12_000, 100
_DENSITY_MOLECULES = 8.0
# Beyond this many µm, the distance from a segment's hull is as good as that from its outline.
_EXACT_WITHIN = 4.0
# Nats that a cell's ellipse gains merely by having been fitted to the molecules that judge it.
_OVERFIT = 2.0


def _kernels() -> np.ndarray:
    """By distance from the segment and lead over the nearest other segment, flattened; and by kernel."""
    distance = (np.arange(_N_DISTANCES)[:, None, None] + 0.5) * _STEP
    lead = (np.arange(_N_LEADS)[:, None] - _N_LEADS // 2) * 2 * _STEP
    # Margins that meet share the gap about half-way. Leaks cross it.
    margins = expit((_MARGINS - distance) / (0.06 + 0.04 * _MARGINS)) * expit(lead / (0.15 + 0.06 * _MARGINS))
    leaks = np.exp(-distance / _LEAKS) * np.ones_like(lead)
    return np.concatenate([margins, leaks], axis=2).reshape(_N_DISTANCES * _N_LEADS, -1).astype(np.float32)


_KERNELS = _kernels()


class Rims(NamedTuple):
    """A second account of a fitted block's dangling molecules."""

    rate: np.ndarray  #: by pair of the segmented cells
    others: np.ndarray  #: by point: the rate of the background and the unsegmented cells
    #: Nats a molecule by which it explains them better than the ellipses do.
    advantage: float


def fit_rims(model: Posterior) -> Rims:
    """Keep the model's gene frequencies and unsegmented cells, and learn the rest anew."""
    cells, points, found = model.cells, model.points, model.block.found
    lengths = np.diff(cells.starts)
    count, area = cells.moments[:, 0], model.areas
    usual = (count.sum() + 1) / (area.sum() + 1)
    density = (count + _DENSITY_MOLECULES) / (area + _DENSITY_MOLECULES / usual) * ~found
    density = np.repeat(density.astype(np.float32), lengths) * (cells.spatial > 0)
    with_gene = density * cells.rate / np.maximum(cells.spatial, np.float32(1e-30))
    entry, gap = _entries(cells.point, _distances(model), len(points.x))
    exposure = np.float32(points.probe_area) * ((points.row < 0) & (gap > 0))

    # Cells with no segment keep their ellipses.
    kept = cells.rate * np.repeat(found, lengths)
    missed, elliptic = np.zeros((2, len(points.x)), np.float32)
    add_up(model.missed.point, model.missed.rate, missed)
    add_up(cells.point, kept, elliptic)
    elliptic += missed

    # Inside a hull that stands in for an outline, the area in which a molecule would be dangling is not known.
    seen = np.flatnonzero((points.row >= 0) & (gap > 0))
    sample = seen[:: len(seen) // _MOST_POINTS + 1]
    slot = np.full(len(points.x), -1, np.int32)
    slot[sample] = np.arange(len(sample))
    terms, exposures = _terms(cells.point, entry, density, with_gene, slot, exposure, _KERNELS, len(sample))
    # Background is debris, with the genes that the model found adrift, or misreads, which favour no gene.
    totals = model.gene_totals
    misread = (totals.sum() / np.count_nonzero(totals) / np.maximum(totals, 1e-9)).astype(np.float32)
    strays = np.column_stack([model.background / np.float32(model.level), misread[points.gene]])
    terms = np.column_stack([terms, strays[sample]])
    exposures = np.append(exposures, [exposure.sum(dtype=float)] * 2)
    counts = points.weight[sample] * np.float32(len(seen) / max(len(sample), 1))
    weights = _likeliest_weights(terms, elliptic[sample], counts, exposures + 1)
    table = np.einsum("nk,k->n", _KERNELS, weights[:-2])

    # The ellipses were fitted outside the hulls, so the two accounts are compared there.
    likelihood = np.einsum("nk,k->n", terms, weights) + elliptic[sample]
    gain = (counts * np.log(likelihood / model.total[sample]))[model.gap[sample] > 0].sum(dtype=float)
    spatial = density * table[entry]
    excess = ((spatial - cells.spatial * (density > 0)) * model.exposure[cells.point]).sum(dtype=float)
    excess += (weights[-2:].sum() - model.level) * model.exposure.sum(dtype=float)
    gain += _OVERFIT * len(cells) - excess
    rate = with_gene * table[entry] + kept
    return Rims(rate, np.einsum("nk,k->n", strays, weights[-2:]) + missed, float(gain / max(counts.sum(), 1)))


def _distances(model: Posterior) -> np.ndarray:
    """By pair. A margin is narrow, so the dents that a hull bridges matter."""
    cells, points = model.cells, model.points
    distance = cells.distance.copy()
    for shapes, rows in model.block.outlines:
        vertices, ring_starts, first_rings = shapes.rings()
        vertices = (vertices - model.corner[:2]).astype(np.float32, order="C")
        spans = ring_starts[first_rings[:-1]], ring_starts[first_rings[:-1] + 1]
        _follow_outlines((cells.starts, cells.point, distance), points.x, points.y, rows, vertices, *spans)
    return distance


@kernel
def _follow_outlines(
    pairs: tuple,
    x: np.ndarray,
    y: np.ndarray,
    rows: np.ndarray,
    vertices: np.ndarray,
    firsts: np.ndarray,
    ends: np.ndarray,
) -> None:
    starts, point, distance = pairs
    near, near_x, near_y = np.empty(len(x), np.int64), np.empty_like(x), np.empty_like(y)
    for shape, cell in enumerate(rows):
        # A circle has one vertex, and its hull is close enough.
        if ends[shape] - firsts[shape] < 4:
            continue
        n = 0
        for j in range(starts[cell], starts[cell + 1]):
            if distance[j] < _EXACT_WITHIN:
                near[n], near_x[n], near_y[n] = j, x[point[j]], y[point[j]]
                n += 1
        exact = distances_to_ring(vertices[firsts[shape] : ends[shape]], near_x[:n], near_y[:n])
        for k in range(n):
            distance[near[k]] = max(distance[near[k]], exact[k])


@kernel
def _entries(point: np.ndarray, distance: np.ndarray, n_points: int) -> tuple[np.ndarray, np.ndarray]:
    """By pair, its row of the kernels; and by point, its distance from the nearest segment."""
    first, second = np.full(n_points, 1e3, np.float32), np.full(n_points, 1e3, np.float32)
    for j in range(len(point)):
        i = point[j]
        second[i] = min(second[i], max(first[i], distance[j]))
        first[i] = min(first[i], distance[j])
    entry = np.empty(len(point), np.int32)
    for j in range(len(point)):
        i = point[j]
        lead = (second[i] if distance[j] == first[i] else first[i]) - distance[j]
        column = min(max(int(lead * (0.5 / _STEP) + _N_LEADS / 2), 0), _N_LEADS - 1)
        entry[j] = min(int(distance[j] * (1 / _STEP)), _N_DISTANCES - 1) * _N_LEADS + column
    return entry, first


@kernel
def _terms(
    point: np.ndarray,
    entry: np.ndarray,
    density: np.ndarray,
    with_gene: np.ndarray,
    slot: np.ndarray,
    exposure: np.ndarray,
    kernels: np.ndarray,
    n_slots: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Each kernel's rate at each sampled molecule, and its integral."""
    terms, integrals = np.zeros((n_slots, kernels.shape[1]), np.float32), np.zeros(kernels.shape[1])
    for j in range(len(point)):
        i = point[j]
        if slot[i] >= 0:
            for k in range(len(integrals)):
                terms[slot[i], k] += with_gene[j] * kernels[entry[j], k]
        elif exposure[i] > 0:
            for k in range(len(integrals)):
                integrals[k] += exposure[i] * density[j] * kernels[entry[j], k]
    return terms, integrals


def _likeliest_weights(terms: np.ndarray, rest: np.ndarray, counts: np.ndarray, integrals: np.ndarray) -> np.ndarray:
    """Expectation-maximisation for a Poisson process whose rate is `rest` plus a weighted sum of `terms`."""
    weights = ((counts.sum() + 1) / len(integrals) / integrals).astype(np.float32)
    columns = np.ascontiguousarray(terms.T)
    for _ in range(_N_ROUNDS):
        shares = np.einsum("kn,n->k", columns, counts / (np.einsum("kn,k->n", columns, weights) + rest))
        weights = ((weights * shares + 0.01) / integrals).astype(np.float32)
    return weights
