import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import as_sdata
from spatialdata.models import ShapesModel

import spotfield as sf
from spotfield._core.cells import network
from spotfield._core.cells.candidates import pair_up
from spotfield._core.geometry.hulls import reach_of


def round_cells(centres, radii, kinds, n_molecules, rng):
    """Discs in which each kind has ten genes of its own."""
    cell = np.repeat(np.arange(len(centres)), n_molecules)
    offsets = radii[cell] * np.sqrt(rng.random(len(cell))) * np.exp(2j * np.pi * rng.random(len(cell)))
    rows = pd.DataFrame(centres[cell] + np.column_stack([offsets.real, offsets.imag]), columns=["x", "y"])
    return rows.assign(gene=(10 * kinds[cell] + rng.integers(10, size=len(cell))).astype(str), made_by=cell)


def reassigned(rows, centres, nucleus_radii, **options):
    sdata = as_sdata(rows)
    sdata["nuclei"] = ShapesModel.parse(
        gpd.GeoDataFrame(geometry=shapely.buffer(shapely.points(centres), nucleus_radii))
    )
    sf.tl.sparcle(sdata, **options)
    rows = sdata["sparcle_transcripts"].compute().query("sparcle_status != 'segmented'")
    return rows.assign(cell=rows["sparcle_cell"].astype(float))


@pytest.mark.parametrize("name", ["pairs", "found cells"])
def test_the_network_is_its_matrix_products(name):
    first, second, last = layers = network.fitted(name)
    features = np.random.default_rng(0).uniform(-1, 1, (150, len(first) - 1)).astype(np.float32)
    hidden = np.maximum(np.maximum(features @ first[:-1] + first[-1], 0) @ second[:-1] + second[-1], 0)
    np.testing.assert_allclose(network.log_odds(features, layers), hidden @ last[:-1, 0] + last[-1], atol=1e-3)


def test_pairs_hold_the_nearest_disc_and_its_distance():
    rng = np.random.default_rng(0)
    centres, radii = rng.uniform(0, 100, (40, 2)), rng.uniform(1, 3, 40)
    places = (rng.random((2000, 3)) * [100, 100, 0]).astype(np.float32)
    hulls = reach_of(centres) + radii[:, None]
    pairs, nearest = pair_up(places, np.full(2000, -1, np.int32), hulls, np.zeros((40, 2)), np.full(40, 50))
    gaps = np.maximum(np.linalg.norm(places[:, None, :2] - centres, axis=2) - radii, 0)
    np.testing.assert_allclose(pairs.gap, gaps[pairs.molecule, pairs.cells()], rtol=0.02, atol=0.06)
    assert (nearest == gaps.argmin(axis=1)).mean() > 0.98


def test_lymphocytes_beside_large_neurons():
    rng = np.random.default_rng(0)
    neurons = np.mgrid[0:300:64, 0:300:64].reshape(2, -1).T.astype(float)
    centres, small = np.vstack([neurons, neurons + 32]), np.repeat([False, True], len(neurons))
    rows = round_cells(centres, np.where(small, 4.5, 30), small.astype(int), np.where(small, 60, 1500), rng)
    rows = reassigned(rows, centres, np.where(small, 3, 7))
    assert (rows["cell"] == rows["made_by"]).groupby(small[rows["made_by"]]).mean().min() > 0.85


def test_a_cell_among_another_lineage_is_not_given_the_genes_that_cover_it():
    rng = np.random.default_rng(0)
    centres = np.mgrid[0:240:12, 0:240:12].reshape(2, -1).T + rng.normal(0, 0.5, (400, 2))
    kinds = (rng.random(400) < 0.2).astype(int)
    rows = round_cells(centres, np.full(400, 6), kinds, 100, rng)
    covered = (kinds[rows["made_by"]] == 1) & (rng.random(len(rows)) < 0.15)
    rows.loc[covered, "gene"] = rng.integers(10, size=covered.sum()).astype(str)
    rows = reassigned(rows.assign(covered=covered), centres, 3)
    rows = rows[kinds[rows["made_by"]] == 1]
    kept = (rows["cell"] == rows["made_by"]).groupby(rows["covered"]).mean()
    assert kept[False] > 0.9 and kept[True] < 0.5


def test_max_distance_bounds_the_reach():
    centres = np.mgrid[0:100:20, 0:100:20].reshape(2, -1).T.astype(float)
    rows = round_cells(centres, np.full(25, 9), np.zeros(25, int), 200, np.random.default_rng(0))
    rows = reassigned(rows, centres, 4, max_distance=2).dropna(subset="cell")
    assert np.hypot(*(rows[["x", "y"]] - centres[rows["cell"].astype(int)]).T.to_numpy()).max() == pytest.approx(
        6, 0.03
    )
