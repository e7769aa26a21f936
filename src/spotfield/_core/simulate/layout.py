"""The cells of a simulated tissue: ellipses in wavy layers, flattened where they press on each other."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from spotfield._core.runtime.kernels import kernel

# Cells tried per µm², and how near two ellipses may come as a share of the distance at which they would touch.
PACKINGS = {"loose": (0.03, 0.72), "dense": (0.1, 0.66)}
_N_VERTICES = 24
_AREA_PER_HOLE = 250.0**2


@dataclass(frozen=True)
class Layout:
    """Cells that never overlap within a sheet."""

    cell_type: np.ndarray
    layer: np.ndarray
    sheet: np.ndarray
    centers: np.ndarray  #: of the nuclei
    outlines: np.ndarray
    nuclei: np.ndarray


def draw_layout(
    layer_shares: np.ndarray,
    radius: np.ndarray,
    elongation: np.ndarray,
    size: tuple[float, float],
    packing: str,
    n_sheets: int,
    rng: np.random.Generator,
) -> Layout:
    """Throw cells at the slide, keep those that fit, and give each an outline and an off-centre nucleus."""
    rate, nearness = PACKINGS[packing]
    area = size[0] * size[1]
    n_tried = round(rate * area * n_sheets)
    middle = rng.random((n_tried, 2)) * size
    sheet = rng.integers(n_sheets, size=n_tried, dtype=np.int16)
    n_layers = len(layer_shares)
    wave = min(25.0, 0.2 * size[1] / n_layers) * np.sin(middle[:, 0] / 90 + rng.uniform(0, 2 * np.pi))
    layer = np.clip((middle[:, 1] + wave) / size[1] * n_layers, 0, n_layers - 1).astype(np.int32)
    cell_type = np.empty(n_tried, np.int32)
    for index, shares in enumerate(layer_shares):
        cell_type[layer == index] = rng.choice(len(shares), np.count_nonzero(layer == index), p=shares)

    reach = radius[cell_type] * np.exp(rng.normal(0, 0.12, n_tried).clip(-0.3, 0.3))
    stretch = np.sqrt(1 + (elongation[cell_type] - 1) * rng.uniform(0.5, 1.5, n_tried))
    angle = rng.uniform(0, np.pi, n_tried)
    turn = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], axis=1).reshape(-1, 2, 2)
    axes = turn * np.column_stack([reach * stretch, reach / stretch])[:, None, :]

    free = np.ones(n_tried, bool)
    if n_holes := int(area / _AREA_PER_HOLE + (min(size) >= 100) * 0.9):
        holes = rng.uniform(0.1, 0.9, (n_holes, 2)) * size
        distance, hole = cKDTree(holes).query(middle)
        free = distance > np.minimum(rng.uniform(28, 40, n_holes), 0.22 * min(size))[hole]
    # Sheets are laid side by side, out of each other's reach, so that one pass packs them all.
    spaced = middle + np.column_stack([sheet * (size[0] + 100.0), np.zeros(n_tried)])
    spreads = axes @ axes.transpose(0, 2, 1)
    span = 2 * float((reach * stretch).max(initial=1.0))
    kept = np.flatnonzero(_pack(spaced, spreads, free, nearness, span))

    phase = np.linspace(0, 2 * np.pi, _N_VERTICES, endpoint=False)
    circle = np.column_stack([np.cos(phase), np.sin(phase)])
    lobes = 1 + 0.07 * np.sin(3 * phase + rng.uniform(0, 2 * np.pi, (len(kept), 1)))
    spokes = np.einsum("cij,vj->cvi", axes[kept], circle) * lobes[..., None]
    pairs = cKDTree(spaced[kept]).query_pairs(1.07 * span, output_type="ndarray")
    _flatten(spokes, spaced[kept], spreads[kept], pairs)
    to_border = np.where(spokes > 0, size - middle[kept, None], middle[kept, None])
    spokes /= np.maximum(1, (np.abs(spokes) / to_border).max(axis=2, keepdims=True))
    outlines = middle[kept, None] + spokes

    # The nucleus is a rounder, smaller copy of the outline, shrunk towards a point away from the middle.
    length = np.linalg.norm(spokes, axis=2, keepdims=True)
    rounder = spokes * np.minimum(1, np.median(length, axis=1, keepdims=True) / np.maximum(length, 1e-9)) ** 0.7
    scale = rng.uniform(0.45, 0.62, (len(kept), 1))
    towards = spokes[np.arange(len(kept)), rng.integers(_N_VERTICES, size=len(kept))]
    centers = middle[kept] + towards * (1 - scale) * rng.uniform(0.1, 0.8, (len(kept), 1))
    nuclei = centers[:, None] + rounder * scale[..., None]
    return Layout(cell_type[kept], layer[kept], sheet[kept], centers, outlines, nuclei)


@kernel
def _divide(middle: np.ndarray, spreads: np.ndarray, a: int, b: int) -> tuple[float, float, float, float, float]:
    """The direction that best separates two ellipses; and along it their distance and the half-width of each."""
    dx, dy = middle[b, 0] - middle[a, 0], middle[b, 1] - middle[a, 1]
    xx, xy = spreads[a, 0, 0] + spreads[b, 0, 0], spreads[a, 0, 1] + spreads[b, 0, 1]
    yy = spreads[a, 1, 1] + spreads[b, 1, 1]
    nx, ny = yy * dx - xy * dy, xx * dy - xy * dx
    width_a = spreads[a, 0, 0] * nx * nx + 2 * spreads[a, 0, 1] * nx * ny + spreads[a, 1, 1] * ny * ny
    width_b = xx * nx * nx + 2 * xy * nx * ny + yy * ny * ny - width_a
    return nx, ny, nx * dx + ny * dy, np.sqrt(width_a), np.sqrt(width_b)


@kernel
def _pack(middle: np.ndarray, spreads: np.ndarray, free: np.ndarray, nearness: float, span: float) -> np.ndarray:
    n_columns = n_rows = 3
    for cell in range(len(middle)):
        n_columns = max(n_columns, int(middle[cell, 0] / span) + 3)
        n_rows = max(n_rows, int(middle[cell, 1] / span) + 3)
    last = np.full((n_rows, n_columns), -1)
    previous = np.full(len(middle), -1)
    kept = free.copy()
    for cell in range(len(middle)):
        row, column = int(middle[cell, 1] / span) + 1, int(middle[cell, 0] / span) + 1
        for near in range(9):
            other = last[row + near // 3 - 1, column + near % 3 - 1]
            while other >= 0 and kept[cell]:
                _, _, distance, own, others = _divide(middle, spreads, cell, other)
                kept[cell] = distance > nearness * (own + others)
                other = previous[other]
        if kept[cell]:
            previous[cell] = last[row, column]
            last[row, column] = cell
    return kept


@kernel
def _flatten(spokes: np.ndarray, middle: np.ndarray, spreads: np.ndarray, pairs: np.ndarray) -> None:
    for pair in range(len(pairs)):
        for side in range(2):
            cell = pairs[pair, side]
            nx, ny, distance, own, others = _divide(middle, spreads, cell, pairs[pair, 1 - side])
            room = 0.999 * distance * own / (own + others)
            for vertex in range(spokes.shape[1]):
                length = spokes[cell, vertex, 0] * nx + spokes[cell, vertex, 1] * ny
                if length > room:
                    spokes[cell, vertex, 0] *= room / length
                    spokes[cell, vertex, 1] *= room / length
