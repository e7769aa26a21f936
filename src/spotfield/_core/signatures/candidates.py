"""Candidate states: communities of units that look alike, preferably in different places."""

import numpy as np
from scipy import sparse

from spotfield._core.runtime.arrays import unit_rows
from spotfield._core.runtime.cores import on_cores
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, lane_max, load
from spotfield._core.signatures.counting import depths, without_gaps
from spotfield._core.vectors.groups import k_means, nearest_centroid
from spotfield._core.vectors.neighbors import communities, neighbor_matrix, principal_axes

_DIMENSIONS = 40
_NEIGHBORS = 15
_RESOLUTION = 10.0  # of modularity: several times finer than types, since pruning only ever removes
#: Units this near (µm) may share a field of view, and so look alike for no reason of their own.
FIELD = 250.0
# What is taken off the cosine of two units in one place, for each unit of drift. It falls to nothing at `FIELD`.
_PENALTY_A_DRIFT = 1.5
_SAME_CELL = 2.0  # spacings within which two units may be parts of one cell, and are never joined
_BLOCK = 128
# Rough clusters by the number of units. Even a small slide needs several, or its types would be taken for noise.
_ROUGH_CLUSTERS = {10: 1, 80: 8, 640: 8, 2560: 32}


def directions(counts: sparse.csr_matrix, rng: np.random.Generator) -> np.ndarray:
    """Principal components of log counts at the median depth, scaled to length one."""
    totals = depths(counts)
    logs = (sparse.diags((np.median(totals) / totals).astype(np.float32)) @ counts).log1p()
    mean = np.asarray(logs.mean(axis=0), np.float32).ravel()
    axes = principal_axes(logs, _DIMENSIONS, rng, mean)
    return unit_rows(logs @ axes - mean @ axes).astype(np.float32)


def rough_clusters(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """They only serve to measure noise, drift and efficiencies before there are states."""
    k = int(np.interp(len(points), list(_ROUGH_CLUSTERS), list(_ROUGH_CLUSTERS.values())))
    return without_gaps(nearest_centroid(points, k_means(points, k, rng, spread=0)))


@kernel
def _keep_best(
    cosines: np.ndarray, first: int, places: np.ndarray, least: float, field: float, penalty: float, nearest: np.ndarray
) -> None:
    for row in range(len(cosines)):
        unit, best = first + row, np.full(nearest.shape[1], -9.0, np.float32)
        worst, line = best[-1], cosines[row]
        nearest[unit] = unit
        for start in range(0, len(line), LANES):
            if start + LANES <= len(line) and lane_max(load(line, start)) <= worst:
                continue
            for other in range(start, min(start + LANES, len(line))):
                if line[other] <= worst:
                    continue
                squared = (places[unit, 0] - places[other, 0]) ** 2 + (places[unit, 1] - places[other, 1]) ** 2
                value, at = line[other] - penalty * max(1 - squared / (field * field), 0.0), len(best) - 1
                if squared > least * least and value > worst:
                    while at > 0 and best[at - 1] < value:
                        best[at], nearest[unit, at] = best[at - 1], nearest[unit, at - 1]
                        at -= 1
                    best[at], nearest[unit, at] = value, other
                    worst = best[-1]


def look_alikes(points: np.ndarray, places: np.ndarray, spacing: float, drift: float) -> np.ndarray:
    """Each unit's most similar units by angle. Those nearby have to be more similar than those elsewhere."""
    nearest = np.empty((len(points), _NEIGHBORS), np.int32)
    columns = points.T.copy()

    def search(first: int) -> None:
        cosines = points[first : first + _BLOCK] @ columns
        _keep_best(cosines, first, places, _SAME_CELL * spacing, FIELD, _PENALTY_A_DRIFT * drift, nearest)

    on_cores(search, range(0, len(points), _BLOCK))
    return nearest


def candidate_states(nearest: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The communities of the graph of `look_alikes`."""
    graph = neighbor_matrix(nearest, np.ones(nearest.shape, np.float32))
    return communities(sparse.triu(graph + graph.T, 1), method="leiden", resolution=_RESOLUTION, rng=rng)
