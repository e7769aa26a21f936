"""Places where molecules crowd far from any segment, which may be cells that the segmentation missed."""

import numpy as np
from scipy import ndimage, sparse

from spotfield._core.cells.candidates import BIN, Points, pair_up
from spotfield._core.cells.ellipses import Bodies
from spotfield._core.cells.shape_priors import Morphology
from spotfield._core.geometry.hulls import reach_of
from spotfield._core.runtime.kernels import kernel
from spotfield._core.signatures.counting import count_matrix

# In radii of the usual cell.
_KERNEL, _SPACING, _SPACING_ALONE, _CORE, _REACH = 0.45, 1.6, 1.45, 0.6, 2.2
# A proposal needs this share of the usual density, and this many molecules under the kernel.
_LEAST_DENSITY, _FEWEST_MOLECULES = 0.35, 2.5


def propose(
    points: Points, gap: np.ndarray, shapes: Morphology, crowding: float, n_genes: int
) -> tuple[Bodies, sparse.csr_matrix]:
    """Proposed cells, and the counts in the middle of each. `gap` is each point's distance from any segment."""
    radius, rim = shapes.radius, np.float32(shapes.rim)
    sigma = _KERNEL * radius / BIN
    remote = np.append(0, np.cumsum(points.weight * np.clip(gap / rim - 1, 0, 1), dtype=float))
    per_bin = np.diff(remote[points.starts]).reshape(points.shape)
    density = ndimage.gaussian_filter(per_bin, sigma, mode="constant", truncate=2.5).ravel() / BIN**2
    least = max(_LEAST_DENSITY * crowding, _FEWEST_MOLECULES / (2 * np.pi * (sigma * BIN) ** 2))
    ranked = np.flatnonzero(density > least)
    ranked = ranked[np.argsort(-density[ranked], kind="stable")]
    spacing = _SPACING if len(shapes.priors.spreads) else _SPACING_ALONE
    rows, columns = np.divmod(ranked[_keep_apart(ranked, *points.shape, spacing * radius / BIN)], points.shape[1])
    anchors = np.column_stack([(columns + 0.5) * BIN, (rows + 0.5) * BIN, np.full(len(rows), points.thickness / 2)])

    pairs, _ = pair_up(points, reach_of(anchors), np.tile([0, points.thickness], (len(rows), 1)), 4, _REACH * radius)
    beyond_nucleus = np.maximum(pairs.distance - np.float32(max(radius - 1.25 * rim, 0.4 * radius)), 0)
    access = np.minimum((gap[pairs.point] + 1) / (rim + 1), 1)
    nothing = sparse.csr_matrix((len(rows), n_genes), dtype=np.float32)
    missed = Bodies.of(pairs, access, shapes.first_rates(beyond_nucleus) / 2, anchors, nothing)
    core = np.flatnonzero(pairs.distance < _CORE * radius)
    core = core[points.row[pairs.point[core]] >= 0]
    point, owner = pairs.point[core], np.searchsorted(pairs.starts, core, side="right") - 1
    return missed, count_matrix(owner, points.gene[point], points.weight[point], nothing.shape)


@kernel
def _keep_apart(ranked: np.ndarray, n_rows: int, n_columns: int, distance: float) -> np.ndarray:
    taken, kept = np.zeros(n_rows * n_columns, np.bool_), np.zeros(len(ranked), np.bool_)
    span = int(distance)
    for position, index in enumerate(ranked):
        if not taken[index]:
            kept[position] = True
            row, column = index // n_columns, index % n_columns
            for r in range(max(row - span, 0), min(row + span + 1, n_rows)):
                for c in range(max(column - span, 0), min(column + span + 1, n_columns)):
                    taken[r * n_columns + c] |= (r - row) ** 2 + (c - column) ** 2 <= distance**2
    return kept
