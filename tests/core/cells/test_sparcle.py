import dask
import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from scipy.spatial import cKDTree
from sklearn.metrics import adjusted_rand_score
from spatialdata import SpatialData, bounding_box_query, read_zarr, transform
from spatialdata.models import Labels2DModel, PointsModel, ShapesModel, TableModel
from spatialdata.transformations import Affine, set_transformation

import spotfield as sf
from spotfield._core.cells import blocks
from spotfield._core.geometry.hulls import as_polygons, hulls_of

NUCLEI = "nucleus_boundaries"


@pytest.fixture(scope="module")
def tissue():
    return sf.datasets.simulate(size=200, n_genes=150, n_types=8, rng=1)


@pytest.fixture(scope="module")
def done(tissue):
    sdata = copy(tissue)
    sf.tl.sparcle(sdata)
    return sdata


def copy(tissue, rows=None, nuclei=None, **options):
    rows = pd.DataFrame(tissue["transcripts"].compute() if rows is None else rows).reset_index(drop=True)
    nuclei = (tissue[NUCLEI] if nuclei is None else nuclei).copy()
    rows.attrs, nuclei.attrs = {}, {}
    points = PointsModel.parse(rows, feature_key="gene", **options)
    return SpatialData(points={"transcripts": points}, shapes={NUCLEI: ShapesModel.parse(nuclei)})


def dangling(sdata):
    rows = sdata["sparcle_transcripts"].compute()
    rows = rows[rows["sparcle_status"] != "segmented"]
    return rows.assign(cell=pd.to_numeric(rows["sparcle_cell"], errors="coerce").astype(float))


def f1(rows, cell):
    return 2 * (cell == rows["true_cell"]).sum() / (pd.notna(cell).sum() + (rows["true_cell"] > 0).sum())


def nearest(rows, nuclei):
    (_, index), distance = shapely.STRtree(nuclei.geometry).query_nearest(
        shapely.points(rows["x"], rows["y"]), return_distance=True, all_matches=False
    )
    return nuclei.index.to_numpy()[index], distance


def assert_conserved(sdata, weights=1):
    rows, table = sdata["sparcle_transcripts"].compute(), sdata["sparcle_table"]
    rows = rows.assign(n=weights, gene=rows["gene"].astype(str))
    for layer, part in ((None, rows), ("segmented", rows[rows["sparcle_status"] == "segmented"])):
        tally = part.pivot_table("n", "sparcle_cell", "gene", "sum")
        np.testing.assert_array_equal(
            tally.reindex(table.obs_names, columns=table.var_names).fillna(0), table.to_df(layer)
        )
    assert table.X.dtype.kind == "i"
    assert list(sdata["sparcle_cells"].index) == list(table.obs_names)
    assert (rows["sparcle_cell"].notna() == rows["sparcle_status"].isin(["segmented", "reassigned"])).all()


def assert_hold(outlines, nuclei):
    """Outlines have a vertex on each of 32 rays, so they may shave a corner off a nucleus."""
    assert (shapely.area(outlines & nuclei) > 0.99 * shapely.area(nuclei)).all()


def test_beats_the_nearest_cell_and_is_calibrated(done):
    rows = dangling(done)
    cell, distance = nearest(rows, done[NUCLEI])
    assert f1(rows, rows["cell"]) > 0.04 + max(f1(rows, np.where(distance < cut, cell, np.nan)) for cut in range(2, 10))
    rows = rows[rows["cell"].notna()]
    excess = rows["sparcle_probability"] - (rows["cell"] == rows["true_cell"])
    assert excess.groupby((rows["sparcle_probability"] * 10).astype(int)).sum().abs().sum() < 0.05 * len(rows)


def test_outputs(done, tissue):
    assert_conserved(done)
    rows, table = done["sparcle_transcripts"].compute(), done["sparcle_table"]
    assert (
        rows["sparcle_cell"].astype(float)[rows["nucleus_id"] > 0] == rows["nucleus_id"][rows["nucleus_id"] > 0]
    ).all()
    assert adjusted_rand_score(table.obs["cluster"], tissue["truth"].obs["cell_type"]) > 0.7
    shares = table.uns["spotfield"]["model"]["share_by_iteration"]
    assert shares[[0, -1]] == pytest.approx([(rows["nucleus_id"] > 0).mean(), rows["sparcle_cell"].notna().mean()])
    true, ours = shapely.from_wkt(tissue["truth"].obs["outline"].to_numpy()), done["sparcle_cells"].geometry.to_numpy()
    assert_hold(ours, done[NUCLEI].geometry.to_numpy())
    assert shapely.area(ours).sum() < 1.005 * shapely.union_all(ours).area
    assert np.mean(shapely.area(shapely.intersection(true, ours)) / shapely.area(shapely.union(true, ours))) > 0.75


def test_rows_keep_their_order_and_columns(tissue):
    rows = tissue["transcripts"].compute().iloc[:15_000]
    rows = rows.assign(transcript_id=np.arange(len(rows)) + 2**60, qv=np.resize([40.0, 30.0, 5.0], len(rows)))
    rows = rows.assign(count=np.resize([1, 2], len(rows)), x=rows["x"].mask(rows.index == 7))
    sdata = copy(tissue, rows, npartitions=4)
    sf.tl.sparcle(sdata, min_probability=0.9)
    result = sdata["sparcle_transcripts"].compute()
    np.testing.assert_array_equal(result["transcript_id"], rows["transcript_id"])
    np.testing.assert_array_equal(result["sparcle_status"] == "excluded", (rows["qv"] < 20) | rows["x"].isna())
    assert result["sparcle_probability"].min() >= 0.9
    assert_conserved(sdata, result["count"])


@pytest.mark.parametrize("flavor", ["refined", "paper"])
def test_blocks_change_little_and_settings_nothing(tissue, done, monkeypatch, flavor):
    monkeypatch.setattr(blocks, "_SIDES", (100.0, 100.0))
    first, second = copy(tissue), copy(tissue, npartitions=5)
    sf.tl.sparcle(first, flavor=flavor)
    monkeypatch.setattr(sf.settings, "tile_size", 64)
    monkeypatch.setattr(sf.settings, "memory_budget", 0)
    monkeypatch.setattr(blocks, "OUTCOME_BYTES", 0)
    with dask.config.set(scheduler="synchronous"):
        sf.tl.sparcle(second, flavor=flavor)
    columns = ["sparcle_cell", "sparcle_probability"]
    pd.testing.assert_frame_equal(dangling(first)[columns], dangling(second)[columns], check_exact=True)
    assert_conserved(second)
    rows, whole = dangling(first), dangling(done)
    assert f1(rows, rows["cell"]) > (f1(whole, whole["cell"]) - 0.01 if flavor == "refined" else 0.5)


def test_row_order_changes_nothing(tissue, done):
    order = np.random.default_rng(0).permutation(len(tissue["transcripts"]))
    sdata, columns = copy(tissue, tissue["transcripts"].compute().iloc[order]), ["sparcle_cell", "sparcle_probability"]
    sf.tl.sparcle(sdata)
    expected = done["sparcle_transcripts"].compute()[columns].iloc[order].reset_index(drop=True)
    pd.testing.assert_frame_equal(sdata["sparcle_transcripts"].compute()[columns], expected, check_exact=True)
    assert sdata["sparcle_cells"].geom_equals_exact(done["sparcle_cells"], 0).all()


def test_missed_cells_are_spared_found_and_added(tissue):
    removed = tissue[NUCLEI].sample(frac=0.2, random_state=0).index
    sdata = copy(tissue, nuclei=tissue[NUCLEI].drop(removed))
    sf.tl.sparcle(sdata)
    rows = dangling(sdata)
    orphans = rows[rows["true_cell"].isin(removed)]
    assert orphans["cell"].notna().sum() < 0.25 * (nearest(orphans, sdata[NUCLEI])[1] < 8).sum()

    sf.tl.find_cells(sdata)
    found = sdata["found_cells_table"]
    under = rows["cell_at"].to_numpy()[cKDTree(rows[["x", "y"]]).query(found.obsm["spatial"])[1]]
    n_real = len(np.intersect1d(under, removed))
    assert n_real >= max(0.7 * len(removed), 0.8 * found.n_obs)
    assert found.obs["probability"].mean() == pytest.approx(n_real / found.n_obs, abs=0.15)

    sf.tl.sparcle(sdata, extra_cells_key="found_cells")
    assert_conserved(sdata)
    assert list(sdata["sparcle_table"].obs.query("found").index) == list(found.obs_names)
    orphans = dangling(sdata).loc[orphans.index]
    assert (
        orphans["sparcle_cell"].map(dict(zip(found.obs_names, under, strict=True))) == orphans["true_cell"]
    ).mean() > 0.7


def test_cells_from_molecules_alone_across_blocks(tissue, monkeypatch):
    monkeypatch.setattr(blocks, "_SIDES", (100.0, 100.0))
    sdata = SpatialData(points={"transcripts": tissue["transcripts"]})
    sf.tl.find_cells(sdata)
    rows, found = tissue["transcripts"].compute(), sdata["found_cells_table"]
    under = rows["cell_at"].to_numpy()[cKDTree(rows[["x", "y"]]).query(found.obsm["spatial"])[1]]
    assert len(set(under) - {0}) > 0.8 * max(found.n_obs, len(tissue[NUCLEI]))
    assert found.X.sum() == shapely.contains_xy(sdata["found_cells"].union_all(), rows["x"], rows["y"]).sum()


def test_nothing_is_found_in_noise_or_in_a_complete_segmentation(tissue):
    rows = tissue["transcripts"].compute()
    noise = copy(tissue, rows.assign(x=np.random.default_rng(0).uniform(0, 200, len(rows)), y=rows["x"]))
    sf.tl.find_cells(noise, cells_key=[])
    sdata = copy(tissue)
    sf.tl.find_cells(sdata)
    assert "found_cells" not in noise and "found_cells" not in sdata
    sf.tl.sparcle(sdata, extra_cells_key="found_cells")
    assert not sdata["sparcle_table"].obs["found"].any()


@pytest.mark.parametrize("source", ["table", "reference", "map"])
def test_types_from_elsewhere(tissue, done, source):
    sdata, truth = copy(tissue), tissue["truth"]
    if source == "table":
        sdata["truth"] = truth[::-1].copy()
        options = {"table_key": "truth", "groupby": "cell_type"}
    elif source == "reference":
        efficiency = np.random.default_rng(0).lognormal(0, 1, (truth.n_vars, 1))
        options = {"signatures": truth.varm["signatures"] * efficiency}
    else:
        nearest_cell = cKDTree(truth.obsm["spatial"]).query(np.indices((200, 200))[::-1].transpose(1, 2, 0) + 0.5)[1]
        types = truth.obs["cell_type"].cat
        sdata["map"] = Labels2DModel.parse(types.codes.to_numpy()[nearest_cell] + 1, dims=("y", "x"))
        legend = truth[: len(types.categories)].copy()
        legend.uns = {}
        legend.obs = legend.obs.assign(
            label=np.arange(legend.n_obs) + 1, cell_type=types.categories, region=pd.Categorical(["map"] * legend.n_obs)
        )
        sdata["map_table"] = TableModel.parse(legend, region="map", region_key="region", instance_key="label")
        options = {"labels_key": "map"}
    sf.tl.sparcle(sdata, **options)
    assert (sdata["sparcle_table"].obs["cluster"].astype(str) == truth.obs["cell_type"].astype(str)).mean() > 0.9
    rows, clustered = dangling(sdata), dangling(done)
    assert f1(rows, rows["cell"]) > f1(clustered, clustered["cell"]) - 0.005


def test_stacked_cells_of_one_type_in_3d():
    sdata = sf.datasets.simulate(size=90, n_types=1, ndim=3, thickness=20, density=2)
    sf.tl.sparcle(sdata, cell_column="nucleus_id", ndim=3)
    rows = dangling(sdata)
    assert f1(rows, rows["cell"]) > 0.8
    assert sdata["sparcle_table"].obs["cluster"].nunique() == 1


@pytest.mark.parametrize("flavor", ["refined", "paper"])
@pytest.mark.parametrize("keep", ["nucleus_id == 9", "true_cell == 9", "gene == 'gene_001'", "nucleus_id > 0", "x < 9"])
def test_scraps_of_a_slide(tissue, keep, flavor):
    sdata = copy(tissue, tissue["transcripts"].compute().query(keep))
    sf.tl.sparcle(sdata, flavor=flavor)
    assert_conserved(sdata)
    assert sdata["sparcle_cells"].is_valid.all() and sdata["sparcle_table"].obs["cluster"].notna().all()


def test_outputs_follow_the_points_and_survive_a_store(tissue, done, tmp_path):
    sdata = copy(tissue)
    for element in (sdata["transcripts"], sdata[NUCLEI]):
        set_transformation(element, Affine([[1.2, -1.6, 50], [1.6, 1.2, -9], [0, 0, 1]], ("x", "y"), ("x", "y")))
    sf.tl.sparcle(sdata)
    sdata.write(tmp_path / "slide.zarr")
    reopened = read_zarr(tmp_path / "slide.zarr")
    assert_conserved(reopened)
    assert (dangling(reopened)["cell"].fillna(0) == dangling(done)["cell"].fillna(0)).mean() > 0.999
    outlines, nuclei = (transform(reopened[key], to_coordinate_system="global") for key in ("sparcle_cells", NUCLEI))
    assert_hold(outlines.geometry.to_numpy(), nuclei.geometry.to_numpy())
    part = bounding_box_query(reopened, ("x", "y"), [0, 100], [100, 200], "global")
    assert set(part["sparcle_table"].obs_names) == set(part["sparcle_cells"].index)
    with pytest.raises(ValueError, match="again"):
        sf.metrics.reassignment_report(part)
    sf.tl.sparcle(reopened, min_probability=0.8)
    assert reopened["sparcle_table"].X.sum() < done["sparcle_table"].X.sum()


def test_report_baseline_is_the_nearest_outline_at_the_same_share(done):
    report = sf.metrics.reassignment_report(done)
    rows = done["sparcle_transcripts"].compute()
    share = rows["sparcle_cell"].notna().mean()
    assert report.loc[["sparcle", "nearest"], "share_assigned"].tolist() == pytest.approx([share, share], abs=0.001)
    cutoff = np.quantile(nearest(rows, done[NUCLEI])[1], share)
    assert report.loc["nearest", "max_distance"] == pytest.approx(cutoff, rel=0.03)


def test_report_scores_against_whole_cells_and_says_so(tissue):
    sdata = copy(tissue)
    outlines = gpd.GeoSeries.from_wkt(tissue["truth"].obs["outline"].to_numpy(), tissue[NUCLEI].index)
    sdata["cell_boundaries"] = ShapesModel.parse(gpd.GeoDataFrame(geometry=outlines))
    sf.tl.sparcle(sdata, cells_key=NUCLEI)
    report, rows = sf.metrics.reassignment_report(sdata), dangling(sdata)
    rows["true_cell"] = rows["cell_at"]
    cell, distance = nearest(rows, sdata[NUCLEI])
    expected = (
        f1(rows, rows["cell"]),
        f1(rows, np.where(distance < report.loc["nearest", "max_distance"], cell, np.nan)),
    )
    assert report["f1"].iloc[1:].tolist() == pytest.approx(expected, abs=0.005)
    assert f"F1 is {report.loc['sparcle', 'f1']:.3f}" in report.attrs["verdict"]
    with pytest.raises(ValueError, match="whole_cells_key"):
        sf.metrics.reassignment_report(sdata, whole_cells_key="membranes")


def test_less_spurious_coexpression_than_the_nearest_cell_on_merscope(data_dir):
    folder = data_dir / "merscope_brain"
    vertices = pd.read_csv(folder / "z0_polygons.csv.gz", dtype={"poly_ID": str})
    cells = gpd.GeoSeries(
        {name: shapely.Polygon(zip(one["x"], -one["y"], strict=True)) for name, one in vertices.groupby("poly_ID")}
    )
    points = PointsModel.parse(
        pd.read_csv(folder / "transcripts.csv.gz"), coordinates={"x": "global_x", "y": "global_y"}, feature_key="gene"
    )
    sdata = SpatialData(points={"p": points}, shapes={"cells": ShapesModel.parse(gpd.GeoDataFrame(geometry=cells))})
    sf.tl.sparcle(sdata)
    assert list(sdata["sparcle_table"].obs_names) == list(cells.index)
    report = sf.metrics.reassignment_report(sdata)
    assert "gave cleaner cells" in report.attrs["verdict"]
    spurious = report["spurious_coexpression"]
    assert 0 < spurious["sparcle"] < spurious["nearest"]


def test_hulls_enclose_their_points_tightly():
    rng = np.random.default_rng(0)
    coords, owner = rng.normal(1e4, [5, 3], (2000, 2)), np.repeat(np.arange(50), 40)
    exact = shapely.convex_hull(shapely.multipoints(coords, indices=owner))
    ours = as_polygons(hulls_of(coords, owner, 50))
    assert shapely.contains(ours, exact).all()
    assert (shapely.area(ours) < 1.25 * shapely.area(exact)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flavor": "best"}, "flavor"),
        ({"min_probability": 50}, "between 0 and 1"),
        ({"max_distance": 1e6}, "at most"),
        ({"radius": 5}, "flavor='paper'"),
        ({"flavor": "paper", "n_iterations": 0}, "n_iterations"),
        ({"groupby": "cell_type"}, "table_key"),
        ({"labels_key": "cell_types"}, "map_cell_types"),
        ({"extra_cells_key": "found_cells"}, "there is no 'found_cells'"),
        ({"cells_key": NUCLEI, "cell_column": "nucleus_id"}, "not both"),
    ],
)
def test_bad_options_change_nothing(tissue, options, message):
    sdata = copy(tissue)
    with pytest.raises(ValueError, match=message):
        sf.tl.sparcle(sdata, **options)
    assert len(list(sdata.gen_elements())) == 2


def test_separate_clouds_on_whole_pixels_settle():
    rng = np.random.default_rng(0)
    middles = np.indices((8, 8)).reshape(2, -1).T * 30 + 15
    cell = np.repeat(np.arange(len(middles)), 60)
    rows = pd.DataFrame(np.rint(rng.normal(middles[cell], 3)), columns=["x", "y"]).assign(gene=(cell % 4).astype(str))
    labels = np.kron(np.arange(64).reshape(8, 8).T + 1, np.pad(np.ones((7, 7), int), (12, 11)))
    sdata = SpatialData(
        points={"p": PointsModel.parse(rows, feature_key="gene")},
        labels={"cells": Labels2DModel.parse(labels, dims=("y", "x"))},
    )
    sf.tl.sparcle(sdata, microns_per_unit=0.5)
    assert (sdata["sparcle_transcripts"].compute()["sparcle_cell"].astype(float) == cell + 1).mean() > 0.98
