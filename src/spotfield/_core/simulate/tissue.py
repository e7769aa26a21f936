"""A simulated tissue with known truth, as plain arrays.

The cell types (`draw_types`) and the layout (`draw_tissue`) take separate seeds, so a large slide can be drawn block
by block: one set of types, another seed for each block, and the blocks' coordinates shifted side by side.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import cKDTree

from spotfield._core.geometry.polygons import ring_holds
from spotfield._core.runtime.kernels import kernel
from spotfield._core.simulate.artefacts import Artefacts, detected, reach_over_neighbors
from spotfield._core.simulate.layout import Layout, draw_layout

_SHEET_THICKNESS = 10.0
# Cells of one type differ: a cell's gene frequencies are Dirichlet around its type's, with this concentration.
_CELL_CONCENTRATION = 400.0
_LEAK_DISTANCE = 3.0
_RING_SPREAD = 4.0  # at which next to no molecule lies in the nucleus


@dataclass(frozen=True)
class CellTypes:
    """What a tissue is made of. With more than two types, the last is rare and related to no other."""

    frequencies: np.ndarray  #: types by genes; rows sum to 1
    layer_shares: np.ndarray  #: layers by types; rows sum to 1
    depth: np.ndarray  #: relative molecules per area, by type
    radius: np.ndarray  #: µm, by type
    elongation: np.ndarray  #: long axis over short axis, by type
    spread: np.ndarray  #: by gene: 1 fills the cell evenly, less keeps near the nucleus, more near the membrane


@dataclass(frozen=True)
class Tissue:
    """Molecules in random order, and cells. Cell ``i`` has the id ``i + 1``; the id 0 means none."""

    coordinates: np.ndarray  #: molecules by (x, y[, z]), µm, float32
    gene: np.ndarray
    true_cell: np.ndarray  #: the cell that made the molecule
    cell_at: np.ndarray  #: the cell whose outline holds the place
    nucleus_at: np.ndarray  #: the cell whose nucleus holds the place
    cell_type: np.ndarray
    cell_layer: np.ndarray
    centers: np.ndarray  #: cells by (x, y[, z]): the middle of the nucleus
    outlines: np.ndarray  #: cells by vertices by (x, y)
    nuclei: np.ndarray  #: cells by vertices by (x, y)
    frequencies: np.ndarray  #: types by genes


def draw_types(
    *,
    n_genes: int = 100,
    n_types: int = 12,
    n_layers: int = 4,
    rare_share: float = 0.003,
    rng: int | np.random.Generator = 0,
) -> CellTypes:
    """Draw cell types in families of about three that share most of their markers."""
    random = np.random.default_rng(rng)
    has_rare = n_types > 2 and rare_share > 0
    n_common = n_types - has_rare
    n_families = -(-n_common // 3) if n_common > 3 else n_common
    family = np.append(np.arange(n_common) % n_families, [n_families] * has_rare).astype(int)

    def effects(n: int, marker_share: float, noise: float) -> np.ndarray:
        # Every row has the same number of markers, so that no two types are alike by chance.
        is_marker = random.permuted(np.tile(np.arange(n_genes) < max(2, marker_share * n_genes), (n, 1)), axis=1)
        return is_marker * random.normal(1.2, 0.3, (n, n_genes)) + random.normal(0, noise, (n, n_genes))

    own = effects(n_types, 0.03, 0.2)
    frequencies = np.exp(random.normal(0, 1, n_genes) + effects(n_families + 1, 0.1, 0.4)[family] + own)

    # A third of the common types occur in every layer; the others mostly in one.
    home = np.arange(n_common) % n_layers == np.arange(n_layers)[:, None]
    shares = np.where(np.arange(n_common) < n_common - n_common // 3, np.where(home, 1.0, 0.03), 0.3)
    shares = shares * random.lognormal(0, 0.5, n_common)
    shares /= shares.sum(axis=1, keepdims=True)
    if has_rare:
        shares = np.column_stack([shares * (1 - rare_share), np.full(n_layers, rare_share)])
    return CellTypes(
        frequencies=frequencies / frequencies.sum(axis=1, keepdims=True),
        layer_shares=shares,
        depth=random.lognormal(0, 0.35, n_types),
        radius=random.uniform(4.5, 7.5, n_types),
        elongation=random.uniform(1.1, 2.2, n_types),
        spread=random.lognormal(-0.2, 0.35, n_genes),
    )


def draw_tissue(
    types: CellTypes,
    *,
    size: tuple[float, float] = (500.0, 500.0),
    density: float = 1.0,
    packing: str = "loose",
    thickness: float | None = None,
    background: float = 0.08,
    leak: float = 0.1,
    artefacts: Artefacts | None = None,
    rng: int | np.random.Generator = 0,
) -> Tissue:
    """Draw cells and molecules between the origin and `size`.

    With a `thickness` the tissue is 3D: a stack of sheets about 10 µm thick, each with cells of its own that reach
    from its bottom to its top. Layers and holes go through all sheets.
    """
    random, artefacts = np.random.default_rng(rng), artefacts or Artefacts()
    n_sheets = 1 if thickness is None else max(1, round(thickness / _SHEET_THICKNESS))
    layout = draw_layout(types.layer_shares, types.radius, types.elongation, size, packing, n_sheets, random)
    n_cells = len(layout.cell_type)
    n_molecules = round(density * size[0] * size[1])

    weight = _fan_areas(layout.outlines, layout.centers).sum(axis=1) * types.depth[layout.cell_type]
    weight *= random.lognormal(0, 0.3, n_cells)
    if artefacts.dominant:
        types = _with_dominant_gene(types, weight, layout.cell_type, artefacts.dominant)
    counts = (
        random.multinomial(round(n_molecules * (1 - background)), weight / weight.sum()) if n_cells else np.zeros(0)
    )
    counts = counts.astype(np.int64)
    n_made = int(counts.sum())

    places = np.empty((n_molecules, 2), np.float32)
    gene = np.empty(n_molecules, np.int32)
    _express(
        counts,
        layout.cell_type,
        np.cumsum(types.frequencies, axis=1),
        types.spread * (1 + _RING_SPREAD * artefacts.rings),
        layout.outlines,
        layout.centers,
        np.cumsum(_fan_areas(layout.outlines, layout.centers), axis=1),
        leak,
        np.array(size, float),
        random,
        places,
        gene,
    )
    # Background is debris of the whole tissue, so it has the tissue's gene frequencies.
    overall = (np.bincount(layout.cell_type, counts, len(types.depth)) + 1e-9) @ types.frequencies
    gene[n_made:] = random.choice(len(overall), n_molecules - n_made, p=overall / overall.sum())
    places[n_made:] = random.random((n_molecules - n_made, 2)) * size
    true_cell = np.zeros(n_molecules, np.int32)
    true_cell[:n_made] = np.repeat(np.arange(1, n_cells + 1, dtype=np.int32), counts)
    sheet = np.append(
        np.repeat(layout.sheet, counts), random.integers(n_sheets, size=n_molecules - n_made, dtype=np.int16)
    )
    if artefacts.overlap:
        z = reach_over_neighbors(places, true_cell - 1, layout.centers, artefacts.overlap, random)
    cell_at, nucleus_at = _look_up(layout, places, sheet, true_cell)

    centers = layout.centers
    if thickness is not None:
        height = thickness / n_sheets
        z = (sheet + random.random(n_molecules, np.float32)) * np.float32(height)
        places = np.column_stack([places, z])
        centers = np.column_stack([centers, (layout.sheet + 0.5) * height])
    elif artefacts.overlap:
        places = np.column_stack([places, z])
    order = random.permutation(n_molecules)
    if artefacts.gradient or artefacts.field_effects:
        order = order[detected(places, gene, artefacts, random)[order]]
    return Tissue(
        coordinates=places.take(order, axis=0),
        gene=gene[order],
        true_cell=true_cell[order],
        cell_at=cell_at[order],
        nucleus_at=nucleus_at[order],
        cell_type=layout.cell_type,
        cell_layer=layout.layer,
        centers=centers,
        outlines=layout.outlines,
        nuclei=layout.nuclei,
        frequencies=types.frequencies,
    )


def _with_dominant_gene(types: CellTypes, weight: np.ndarray, cell_type: np.ndarray, share: float) -> CellTypes:
    """Let the last type secrete the first gene, as a `share` of all cells' molecules. Raises its cells' `weight`."""
    secreting = cell_type == len(types.depth) - 1
    extra = share / (1 - share) * weight.sum() / max(weight[secreting].sum(), 1e-9)
    weight[secreting] *= 1 + extra
    frequencies = types.frequencies.copy()
    frequencies[-1, 0] += extra
    frequencies[-1] /= 1 + extra
    return replace(types, frequencies=frequencies)


def _fan_areas(outlines: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Areas of the triangles between each cell's centre and the edges of its outline."""
    a = outlines - centers[:, None]
    b = np.roll(a, -1, axis=1)
    return np.abs(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]) / 2


@kernel
def _express(
    counts: np.ndarray,
    cell_type: np.ndarray,
    cumulative: np.ndarray,
    spread: np.ndarray,
    outlines: np.ndarray,
    centers: np.ndarray,
    fans: np.ndarray,
    leak: float,
    size: np.ndarray,
    random: np.random.Generator,
    places: np.ndarray,
    gene: np.ndarray,
) -> None:
    row = 0
    for cell in range(len(counts)):
        frequencies = cumulative[cell_type[cell]]
        for drawn in range(counts[cell]):
            # A Pólya urn: repeat one of the cell's earlier molecules, or draw from the type.
            earlier = int(random.random() * (drawn + _CELL_CONCENTRATION))
            if earlier < drawn:
                gene[row] = gene[row - drawn + earlier]
            else:
                gene[row] = _draw(frequencies, random.random())
            edge = _draw(fans[cell], random.random())
            along = random.random()
            outward = random.random() ** (0.5 / spread[gene[row]])
            drift = _LEAK_DISTANCE * np.sqrt(random.standard_exponential()) if random.random() < leak else 0.0
            for axis in range(2):
                rim = (1 - along) * outlines[cell, edge, axis]
                rim += along * outlines[cell, (edge + 1) % outlines.shape[1], axis]
                place = centers[cell, axis] + outward * (rim - centers[cell, axis])
                if drift > 0:
                    place += drift * random.standard_normal()
                places[row, axis] = size[axis] - abs(size[axis] - abs(place))  # reflected at the border
            row += 1


@kernel
def _draw(cumulative: np.ndarray, uniform: float) -> int:
    low, high = 0, len(cumulative) - 1
    target = uniform * cumulative[high]
    while low < high:
        middle = (low + high) // 2
        if cumulative[middle] > target:
            high = middle
        else:
            low = middle + 1
    return low


def _look_up(
    layout: Layout, places: np.ndarray, sheet: np.ndarray, true_cell: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The cell and the nucleus at each place. Most molecules lie in their own cell, which saves the search."""
    cell_at, nucleus_at = _first_holder(places, true_cell[:, None] - np.int32(1), layout.outlines, layout.nuclei)
    for index in np.unique(layout.sheet):
        cells = np.flatnonzero(layout.sheet == index).astype(np.int32)
        rows = np.flatnonzero((cell_at == 0) & (sheet == index))
        nearest = cKDTree(layout.centers[cells]).query(places[rows], k=np.arange(min(10, len(cells))) + 1)[1]
        cell_at[rows], nucleus_at[rows] = _first_holder(places[rows], cells[nearest], layout.outlines, layout.nuclei)
    return cell_at, nucleus_at


@kernel
def _first_holder(
    places: np.ndarray, candidates: np.ndarray, outlines: np.ndarray, nuclei: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    cell_at = np.zeros(len(places), np.int32)
    nucleus_at = np.zeros(len(places), np.int32)
    for row in range(len(places)):
        for cell in candidates[row]:
            if cell >= 0 and ring_holds(outlines[cell], places[row, 0], places[row, 1]):
                cell_at[row] = cell + 1
                if ring_holds(nuclei[cell], places[row, 0], places[row, 1]):
                    nucleus_at[row] = cell + 1
                break
    return cell_at, nucleus_at
