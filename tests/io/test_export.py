import json
import signal
import tracemalloc

import anndata
import dask.array as da
import geopandas as gpd
import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata as sd
from spatialdata.models import Image2DModel, Labels2DModel, ShapesModel, TableModel
from spatialdata.transformations import Affine, Identity, Scale

import spotfield as sf

NAMES = ["=1+1", 'L2/3, "IT"', "<b>x</b>"]
MATRIX = np.array([[0, -2, 100], [3, 0, -50], [0, 0, 1.0]])


@pytest.fixture(scope="module")
def sdata():
    def placed():
        return {"global": Identity(), "image": Affine(MATRIX, ("x", "y"), ("x", "y"))}

    def table(obs, region, column, colors):
        obs = pd.DataFrame(obs).assign(region=pd.Categorical([region] * len(obs["label"])))
        obs.index = [f"aaaa{i}-1" for i in range(len(obs))]
        adata = anndata.AnnData(np.eye(len(obs), 2), obs=obs, uns={f"{column}_colors": colors})
        return TableModel.parse(adata, region=region, region_key="region", instance_key="label")

    colors = ["#ff0000", "#00ff00", "#0000ff"]
    pixels = np.random.default_rng(0).choice(4, (12, 15), p=[0.1, 0.6, 0.2, 0.1]).astype(np.uint8)
    cells = gpd.GeoDataFrame(geometry=[shapely.box(i, 0, i + 1, 2) for i in range(5)])
    groups = pd.Categorical([*NAMES, None, NAMES[1]], NAMES)
    return sd.SpatialData(
        labels={"domains": Labels2DModel.parse(pixels, dims=("y", "x"), chunks=5, transformations=placed())},
        shapes={"cells": ShapesModel.parse(cells, transformations=placed())},
        tables={
            "domains_table": table(
                {"label": [1, 2, 3], "domain": pd.Categorical(NAMES, NAMES)}, "domains", "domain", colors
            ),
            "sparcle_table": table(
                {"label": range(5), "cell_type": groups, "found": np.arange(5) == 4, "note": ["a"] * 5},
                "cells",
                "cell_type",
                colors,
            ),
        },
    )


def features(path):
    found = json.loads(path.read_text())["features"]
    return [shapely.geometry.shape(one["geometry"]) for one in found], [one["properties"] for one in found]


@pytest.mark.parametrize("square", [3, 512])
def test_domain_outlines_hold_exactly_their_pixels(sdata, tmp_path, monkeypatch, square):
    monkeypatch.setattr("spotfield.io._geojson._SQUARE", square)
    sf.io.export_geojson(sdata, tmp_path / "d.geojson", coordinate_system="image")
    regions, properties = features(tmp_path / "d.geojson")
    pixels = sdata["domains"].to_numpy()
    row, column = np.indices(pixels.shape).reshape(2, -1) + 0.5
    x, y, _ = MATRIX @ [column, row, np.ones(pixels.size)]
    for label, region in enumerate(regions, 1):
        assert region.is_valid
        np.testing.assert_array_equal(shapely.contains_xy(region, x, y), pixels.ravel() == label)
    assert shapely.union_all(regions).area == pytest.approx(sum(shapely.area(regions)))
    assert [one["classification"]["name"] for one in properties] == NAMES
    assert properties[1]["classification"]["color"] == [0, 255, 0]


def test_cell_outlines_carry_their_types(sdata, tmp_path):
    sf.io.export_geojson(sdata, tmp_path / "c.geojson", key="cells", coordinate_system="image")
    outlines, properties = features(tmp_path / "c.geojson")
    assert outlines[1].bounds == (96, -47, 100, -44)
    assert [one.get("classification", {}).get("name") for one in properties] == [*NAMES, None, NAMES[1]]
    with pytest.raises(ValueError, match="'image'"):
        sf.io.export_geojson(sdata, tmp_path / "none.geojson", coordinate_system="pixels")
    assert [file.name for file in tmp_path.iterdir()] == ["c.geojson"]


def test_cell_groups_hold_the_vendors_cells_and_no_formula(sdata, tmp_path):
    sf.io.export_cell_groups(sdata, tmp_path / "g.csv")
    assert pd.read_csv(tmp_path / "g.csv").to_dict("list") == {
        "cell_id": ["aaaa0-1", "aaaa1-1", "aaaa2-1"],
        "group": ["'=1+1", *NAMES[1:]],
    }
    with pytest.raises(ValueError, match="label_cells"):
        sf.io.export_cell_groups(sdata, tmp_path / "g.csv", table_key="domains_table")


def test_h5ad_is_the_table(sdata, tmp_path):
    before = sdata["sparcle_table"].obs.copy()
    sf.io.export_h5ad(sdata, tmp_path / "t.h5ad")
    written = anndata.read_h5ad(tmp_path / "t.h5ad")
    np.testing.assert_array_equal(written.X, np.eye(5, 2))
    pd.testing.assert_frame_equal(written.obs, before)
    pd.testing.assert_frame_equal(sdata["sparcle_table"].obs, before)
    with h5py.File(tmp_path / "t.h5ad") as file:  # as the recipe for Seurat reads it
        assert list(file["obs/_index"].asstr()) == list(before.index)


def test_a_full_disk_is_one_error(sdata, tmp_path, capfd):
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"[/\\]t\.h5ad"):
            sf.io.export_h5ad(sdata, tmp_path / "t.h5ad")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert capfd.readouterr().err == ""
    assert not list(tmp_path.iterdir())


def test_invalid_outlines_are_mended_in_their_only_system(tmp_path):
    bow_tie, flat = shapely.Polygon([(0, 0), (2, 2), (2, 0), (0, 2)]), shapely.Polygon([(0, 0), (1, 1), (2, 2)])
    sliver = shapely.box(0, 0, 1, 1e-8)  # flat once it is rounded
    cells = gpd.GeoDataFrame(geometry=[flat, bow_tie, sliver, shapely.box(5, 5, 6, 6)])
    sdata = sd.SpatialData(shapes={"cells": ShapesModel.parse(cells, transformations={"slide": Identity()})})
    sf.io.export_geojson(sdata, tmp_path / "c.geojson", key="cells")
    outlines, properties = features(tmp_path / "c.geojson")
    assert shapely.is_valid(outlines).all()
    assert {one["name"]: outline.area for one, outline in zip(properties, outlines, strict=True)} == {"1": 2, "3": 1}


def test_empty_area_takes_no_memory(sdata, tmp_path):
    pixels = da.zeros((20_000, 2000), dtype=np.uint8, chunks=(500, 2000))
    pixels[:100, 1500:1600] = 1
    sparse = sd.SpatialData.init_from_elements(
        {"domains": Labels2DModel.parse(pixels, dims=("y", "x")), "domains_table": sdata["domains_table"]}
    )
    sf.io.export_geojson(sdata, tmp_path / "d.geojson")  # for the imports
    tracemalloc.start()
    sf.io.export_geojson(sparse, tmp_path / "d.geojson")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert features(tmp_path / "d.geojson")[0][0].bounds == (1500, 0, 1600, 100)
    assert peak < 0.5 * pixels.size


def test_geojson_is_in_the_images_pixels_where_the_system_is_a_region_in_microns(tmp_path):
    image = Image2DModel.parse(np.zeros((1, 9, 9)), transformations={"Roi1": Scale([0.1, 0.1], ("x", "y"))})
    cells = gpd.GeoDataFrame(geometry=[shapely.box(1, 2, 3, 4)])
    shapes = {"cells": ShapesModel.parse(cells, transformations={"Roi1": Identity()})}
    for system, bounds in (None, [10, 20, 30, 40]), ("Roi1", [1, 2, 3, 4]):
        path = tmp_path / "cells.geojson"
        slide = sd.SpatialData(images={"dapi": image}, shapes=shapes)
        sf.io.export_geojson(slide, path, key="cells", coordinate_system=system)
        np.testing.assert_allclose(shapely.from_geojson(path.read_text()).bounds, bounds)
