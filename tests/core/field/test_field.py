import geopandas
import numpy as np
import pandas as pd
import pytest
from helpers import as_sdata, gaussian_sum, pixel_centres, scattered, to_global
from scipy import ndimage
from shapely import box
from spatialdata.models import ShapesModel
from spatialdata.transformations import Affine

import spotfield as sf
from spotfield._core.field import lazy_field


@pytest.mark.parametrize(
    ("low", "high", "bandwidth", "pixel_size"),
    [
        ((-30, -20), (20, 25), 2.5, 1),
        ((1e6, 490), (1e6 + 40, 530), 1.51, 1),
        ((0, 0), (30, 30), 0.8, 1),
        ((0, 0), (20, 20), 3, 0.3),
        ((-10, -10, -3), (10, 15, 6), 2.5, 1),
        ((0, 0, 0.2), (20, 20, 0.7), 1.2, 1),
        ((0, 0, 0.2), (20, 20, 0.7), 2, 1),
    ],
)
@pytest.mark.parametrize("n", [3, 150])
def test_field_is_the_papers_formula(low, high, bandwidth, pixel_size, n):
    frame = scattered(n, low, high)
    sdata = as_sdata(frame, npartitions=2)
    sf.pp.vector_field(sdata, bandwidth=bandwidth, pixel_size=pixel_size, ndim=len(low))
    centres = pixel_centres(sdata["density"])
    for gene, rows in [*frame.groupby("gene"), (None, frame)]:
        expected = gaussian_sum(centres, rows.drop(columns="gene").to_numpy(), bandwidth, pixel_size)
        found = sdata["density"][0] if gene is None else sdata["vector_field"].sel(c=gene)
        assert found.dtype == np.float32
        assert np.abs(found.to_numpy() - expected).max() < 1e-3 * expected.max()


def test_a_window_of_a_gene_computes_one_chunk(monkeypatch):
    calls, original = [], lazy_field.genes_window
    monkeypatch.setattr(lazy_field, "genes_window", lambda *a, **k: calls.append(k) or original(*a, **k))
    sdata = as_sdata(scattered(5000, (0, 0), (1200, 1200), genes=[f"g{i}" for i in range(100)]))
    sf.pp.vector_field(sdata, bandwidth=2.5)
    assert not calls
    assert sdata["vector_field"].sel(c="g7")[100:400, 100:400].to_numpy().sum() > 0
    assert len(calls) == 1


@pytest.mark.parametrize("seed", range(4))
def test_outputs_lie_on_the_points_under_any_transformation(seed):
    rng = np.random.default_rng(seed)
    angle, scale, unit = rng.uniform(0, 6.3), rng.uniform(0.2, 5, 2), rng.uniform(0.2, 2)
    matrix = np.eye(3)
    matrix[:2, :2] = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * scale
    matrix[:2, 2] = rng.uniform(-500, 500, 2)
    spot = rng.uniform(-100, 100, 2)
    frame = scattered(10, spot, spot + 1e-6)
    sdata = as_sdata(frame, transformations={"global": Affine(matrix, ("x", "y"), ("x", "y"))})
    sf.pp.density(sdata, bandwidth=2.5, microns_per_unit=unit)
    sf.pp.local_maxima(sdata)
    weights = sdata["density"].to_numpy()[0, ..., None]
    centre = (pixel_centres(sdata["density"]) * weights).sum(axis=(0, 1)) / weights.sum()
    np.testing.assert_allclose(np.linalg.solve(matrix, [*centre, 1])[:2], spot, atol=0.01 / unit)
    circle = to_global(sdata["maxima"], ("x", "y")) @ [*sdata["maxima"].geometry.iloc[0].coords[0], 1]
    np.testing.assert_allclose(np.linalg.solve(matrix, circle)[:2], spot, atol=0.501 / unit)


@pytest.mark.parametrize(("high", "thresholds"), [((600, 60), (0.027, 0.04)), ((90, 60, 8), (0.0055, 0.0035))])
def test_maxima_are_those_of_the_dense_field(high, thresholds):
    sdata = as_sdata(scattered(1500, np.zeros(len(high)), high))
    sf.pp.vector_field(sdata, bandwidth=2.5, ndim=len(high))
    sf.pp.local_maxima(sdata)
    field, total = sdata["vector_field"].to_numpy(), sdata["density"].to_numpy()[0]
    tops = (total == ndimage.maximum_filter(total, 3)) & (field.max(axis=0) > thresholds[0]) & (total > thresholds[1])
    table, centres = sdata["maxima_table"], pixel_centres(sdata["density"])
    chosen = np.isclose(centres[tops][:, None], table.obsm["spatial"]).all(axis=2).any(axis=1)
    # The density is rounded, so two pixels of one peak may be level.
    peaks, n_peaks = ndimage.label(tops, np.ones((3,) * tops.ndim))
    assert sorted(peaks[tops][chosen]) == list(range(1, n_peaks + 1))
    chosen = tuple(np.argwhere(tops)[chosen].T)
    np.testing.assert_allclose(table.obsm["spatial"], centres[chosen])
    np.testing.assert_allclose(table.X.toarray(), field[:, *chosen].T, atol=1e-6)


@pytest.fixture
def tissue_and_dust():
    dust = scattered(30, (300, 0), (900, 200), seed=1)
    sdata = as_sdata(pd.concat([scattered(8000, (0, 0), (200, 200)), dust, dust]))
    sf.pp.density(sdata, bandwidth=2.5)
    return sdata


def test_neighbor_density_drops_maxima_outside_the_tissue(tissue_and_dust):
    sf.pp.local_maxima(tissue_and_dust)
    x = tissue_and_dust["maxima_table"].obsm["spatial"][:, 0]
    sf.pp.local_maxima(tissue_and_dust, min_neighbor_density=0.0015, n_neighbors=20)
    assert (x > 250).sum() > 20
    np.testing.assert_array_equal(tissue_and_dust["maxima_table"].obsm["spatial"][:, 0], x[x < 250])


@pytest.mark.parametrize("sampling", ["maxima", "random"])
def test_sampling_stays_in_the_mask_and_under_the_limit(tissue_and_dust, sampling):
    tissue_and_dust["roi"] = ShapesModel.parse(geopandas.GeoDataFrame(geometry=[box(20, 30, 150, 160)]))
    sf.pp.local_maxima(tissue_and_dust, mask_key="roi", sampling=sampling, n_vectors=50)
    table = tissue_and_dust["maxima_table"]
    assert table.n_obs == 50
    assert ((table.obsm["spatial"] >= (20, 30)) & (table.obsm["spatial"] <= (150, 160))).all()
    assert table.X.max(axis=1).toarray().min() > 0.027
