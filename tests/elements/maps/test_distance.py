import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import shapely
from anndata import AnnData
from helpers import as_sdata
from objects import refused
from round_cells import round_cells
from spatialdata import SpatialData
from spatialdata.models import Labels2DModel, Labels3DModel, ShapesModel, TableModel

import spotfield as sf

REGION = shapely.Point(100, 100).buffer(60).difference(shapely.Point(90, 100).buffer(20)) | shapely.box(
    200, 40, 260, 180
)


def linked(obs, region, instance_key, **parts):
    table = AnnData(obs=obs.assign(region=pd.Categorical([region] * len(obs))).rename(index=str), **parts)
    return TableModel.parse(table, region=region, region_key="region", instance_key=instance_key)


def drawn(is_tumour, places):
    """A user's own map, and cells at these places."""
    model, dims = (Labels2DModel, "yx") if is_tumour.ndim == 2 else (Labels3DModel, "zyx")
    types = pd.DataFrame({"label": [1, 2], "cell_type": ["stroma", "tumour"]})
    cells = pd.DataFrame({"id": range(len(places))})
    return SpatialData(
        labels={"cell_types": model.parse(1 + is_tumour.astype(np.uint16), dims=tuple(dims))},
        shapes={"cells": ShapesModel.parse(places[:, :2], geometry=0, radius=3)},
        tables={
            "cell_types_table": linked(types, "cell_types", "label"),
            "table": linked(cells, "cells", "id", obsm={"spatial": places}),
        },
    )


def test_distances_are_shapelys_whatever_specks_there_are():
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:220, :300] + 0.5
    is_tumour = shapely.contains_xy(REGION, x, y)
    for left, top in (20, 190), (225, 100), (170, 15):
        is_tumour[top : top + 12, left : left + 12] ^= True
    places = rng.uniform(0, (300, 220), (2000, 2))
    sdata = drawn(is_tumour, places)
    sf.tl.distance_to(sdata, types="tumour", table_key="table", bands=[0, 20])
    expected = shapely.distance(REGION.boundary, shapely.points(places))
    expected *= np.where(shapely.contains_xy(REGION, places), -1, 1)
    obs = sdata["table"].obs
    np.testing.assert_allclose(obs["distance"], expected, atol=1)
    assert list(obs["distance_band"].cat.categories) == ["inside", "0 to 20 µm", "over 20 µm"]
    assert ((obs["distance_band"] == "inside") == (obs["distance"] <= 0)).all()


def test_distances_from_a_ball():
    middle, places = np.array([40, 40, 30]), np.random.default_rng(0).uniform(0, 60, (500, 3))
    sdata = drawn(np.linalg.norm(np.indices((60, 80, 80)).T + 0.5 - middle[::-1], axis=-1).T < 22, places)
    sdata["table"].uns["spotfield"] = {}
    sf.tl.distance_to(sdata, types="tumour", table_key="table")
    np.testing.assert_allclose(sdata["table"].obs["distance"], np.linalg.norm(places - middle, axis=1) - 22, atol=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either"),
        ({"types": "tumor"}, "choices.*'tumour'"),
        ({"types": "tumour", "bands": [5, 1]}, "rise"),
        ({"types": "tumour", "min_area": 1e4}, "Lower `min_area`"),
        ({"domains": "1"}, "tl.domains"),
    ],
)
def test_bad_options(options, cause):
    sdata = drawn(np.pad(np.ones((40, 40), bool), 30), np.array([[5.0, 5.0]]))
    with refused(sdata, cause):
        sf.tl.distance_to(sdata, table_key="table", **options)


def test_bands_reach_proportions_pseudobulk_and_the_plot():
    rows, means = round_cells(side=420)
    in_tumour = rows.x < 140
    rows.loc[in_tumour, "gene"] = np.random.default_rng(0).choice(rows["gene"][rows["type"] == "T0"], in_tumour.sum())
    rows = rows[in_tumour | (rows["type"] != "T0")]
    sdata = as_sdata(rows.assign(cell_id=rows["cell"] + 1)[["x", "y", "gene", "cell_id"]])
    sf.tl.ssam(sdata, signatures=means, fit_reference=False)
    sf.pp.count_transcripts(sdata, cell_column="cell_id")
    sf.tl.label_cells(sdata, table_key="counts_table")
    sf.tl.distance_to(sdata, types="T0", bands=[0, 50])
    table = sdata["counts_table"]
    expected = pd.crosstab(table.obs["distance_band"], table.obs["cell_type"])
    found = sf.get.proportions(sdata, within="distance_band", table_key="counts_table", normalize=False)
    np.testing.assert_array_equal(found[expected.columns], expected)
    assert expected.loc["inside", "T0"] > 0.9 * expected["T0"].sum()
    bulk = sf.get.pseudobulk(sdata, table_key="counts_table", groupby=["cell_type", "distance_band"])
    assert bulk.X.sum() == table.X.sum()

    gene = means.loc["T1"].idxmax()
    (line, _) = sf.pl.by_distance(sdata, genes=gene, types="T1", step=400, max_distance=400).lines
    assert line.get_ydata()[-1] == pytest.approx(
        table[table.obs.eval("cell_type == 'T1' and distance > 0"), gene].X.mean()
    )
    plt.close("all")
