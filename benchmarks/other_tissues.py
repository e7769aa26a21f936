"""Tissues made in other ways than `datasets.simulate` makes them, so that no method is judged on one simulator."""

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from anndata import AnnData
from scipy import sparse
from scipy.spatial import cKDTree
from spatialdata import SpatialData
from spatialdata.models import PointsModel, ShapesModel, TableModel


def other_tissue(
    shape="ellipses",
    *,
    spacing=13.0,
    radius=6.0,
    size=300,
    n_genes=150,
    n_types=15,
    per_cell=170,
    background=0.04,
    leak=0.08,
    rng=0,
):
    """Cells on a jittered lattice, with round nuclei that say nothing of the cell's shape.

    `shape` is "ellipses" (contested places go to the cell that they lie deepest in), "lobes" (the same with irregular
    rims) or "clouds" (Gaussian, with no rim at all).
    """
    rng = np.random.default_rng(rng)
    column, row = np.meshgrid(np.arange(size / spacing), np.arange(size / spacing / 0.866))
    middle = np.column_stack([(column + row % 2 / 2).ravel(), 0.866 * row.ravel()]) * spacing
    middle += rng.uniform(-0.27, 0.27, middle.shape) * spacing
    middle = middle[np.hypot(*(middle - 0.6 * size).T) > 30]
    n = len(middle)

    families = rng.gamma(0.6, size=(-(-n_types // 2), n_genes)) * rng.lognormal(0, 0.8, n_genes)
    profiles = families[np.arange(n_types) // 2] * rng.lognormal(0, 0.5, (n_types, n_genes)) + 0.02
    profiles /= profiles.sum(axis=1, keepdims=True)
    shares = rng.dirichlet(np.full(n_types, 0.4), 3).cumsum(axis=1)
    cell_type = (shares[np.clip(middle[:, 0] * 3 // size, 0, 2).astype(int)] < rng.random((n, 1))).sum(axis=1)

    reach = radius * rng.lognormal(0, 0.15, n_types)[cell_type] * rng.lognormal(0, 0.12, n)
    stretch, turn = np.sqrt(rng.uniform(1, 2.5, n)), np.exp(1j * rng.uniform(0, np.pi, n))
    center = middle @ [1, 1j]
    phases = rng.uniform(0, 2 * np.pi, (3, n))

    def from_unit(cell, unit):
        return center[cell] + reach[cell] * turn[cell] * (unit.real * stretch[cell] + 1j * unit.imag / stretch[cell])

    def depth(cell, place):
        local = (place - center[cell]) / turn[cell] / reach[cell]
        unit = local.real / stretch[cell] + 1j * local.imag * stretch[cell]
        waves = sum(np.sin((k + 3) * np.angle(unit) + phases[k, cell]) for k in range(3))
        return np.abs(unit) / (1 + 0.13 * waves * (shape == "lobes"))

    def owner(place):
        near = cKDTree(middle).query(np.column_stack([place.real, place.imag]), 7)[1]
        depths = depth(near, place[:, None])
        return np.where(depths.min(axis=1) < 1, near[np.arange(len(near)), depths.argmin(axis=1)], -1)

    def normal(count):
        return rng.normal(size=(count, 2)) @ [1, 1j]

    totals = per_cell * rng.lognormal(0, 0.4, n_types)[cell_type] * rng.lognormal(0, 0.3, n)
    cell = np.repeat(np.arange(n), rng.poisson(totals * (1 if shape == "clouds" else 2)))
    if shape == "clouds":
        place = from_unit(cell, 0.5 * normal(len(cell)))
    else:
        place = from_unit(cell, 1.35 * np.sqrt(rng.random(len(cell))) * np.exp(2j * np.pi * rng.random(len(cell))))
        inside = owner(place) == cell
        cell, place = cell[inside], place[inside]
    place += (rng.random(len(cell)) < leak) * 3 * normal(len(cell))
    gene = np.concatenate(
        [
            rng.choice(n_genes, count, p=(varied := profile * rng.gamma(8, size=n_genes)) / varied.sum())
            for profile, count in zip(profiles[cell_type], np.bincount(cell, minlength=n), strict=True)
        ]
    )
    n_stray = int(background * len(cell))
    place = np.append(place, rng.uniform(0, size, (n_stray, 2)) @ [1, 1j])
    gene, cell = np.append(gene, rng.integers(n_genes, size=n_stray)), np.append(cell, np.full(n_stray, -1))

    nucleus = from_unit(np.arange(n), 0.17 * normal(n))
    nucleus = np.column_stack([nucleus.real, nucleus.imag])
    gap = cKDTree(nucleus).query(nucleus, 2)[0][:, 1]
    nuclei = shapely.buffer(shapely.points(nucleus), np.minimum(0.5 * reach, 0.48 * gap), quad_segs=5)
    # Outlines, by bisection along rays from each cell's middle.
    ray_cell = np.repeat(np.arange(n), 48)
    rays, length = np.tile(np.exp(2j * np.pi * np.arange(48) / 48), n), np.full(len(ray_cell), 0.75)
    for step in 0.75 / 2 ** np.arange(1, 9):
        length += np.where(owner(from_unit(ray_cell, length * rays)) == ray_cell, step, -step)
    corners = from_unit(ray_cell, length * rays).reshape(n, -1)
    outlines = shapely.polygons(np.stack([corners.real, corners.imag], axis=-1))
    genes, type_names = [f"g{index}" for index in range(n_genes)], [f"type {index}" for index in range(n_types)]
    truth = AnnData(
        sparse.csr_matrix((np.ones(len(cell), np.int32), (cell + 1, gene)), (n + 1, n_genes))[1:],
        obs=pd.DataFrame(
            {
                "region": pd.Categorical(["nucleus_boundaries"] * n),
                "cell_id": np.arange(1, n + 1),
                "cell_type": pd.Categorical.from_codes(cell_type, type_names),
                "outline": shapely.to_wkt(outlines),
            },
            index=np.arange(1, n + 1).astype(str),
        ),
        var=pd.DataFrame(index=genes),
        varm={"signatures": pd.DataFrame(profiles.T, index=genes, columns=type_names)},
    )
    molecules = pd.DataFrame(
        {
            "x": place.real,
            "y": place.imag,
            "gene": pd.Categorical.from_codes(gene, genes),
            "true_cell": cell + 1,
            "cell_at": owner(place) + 1,
        }
    )
    return SpatialData(
        points={
            "transcripts": PointsModel.parse(
                molecules.sample(frac=1, random_state=0, ignore_index=True), feature_key="gene"
            )
        },
        shapes={"nucleus_boundaries": ShapesModel.parse(gpd.GeoDataFrame(geometry=nuclei, index=np.arange(1, n + 1)))},
        tables={
            "truth": TableModel.parse(truth, region="nucleus_boundaries", region_key="region", instance_key="cell_id")
        },
    )
