import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from spatialdata import SpatialData
from spatialdata.models import PointsModel, ShapesModel

import spotfield as sf


@pytest.fixture(scope="module")
def tissue():
    return sf.datasets.simulate(size=250, rng=5)


def reassigned(tissue, erosion, kept=1.0):
    outlines = gpd.GeoSeries.from_wkt(tissue["truth"].obs["outline"].to_numpy(), tissue["nucleus_boundaries"].index)
    outlines = outlines.buffer(-erosion).sample(frac=kept, random_state=0)
    cells = ShapesModel.parse(gpd.GeoDataFrame(geometry=outlines[~outlines.is_empty]))
    sdata = SpatialData(points={"transcripts": tissue["transcripts"]}, shapes={"cells": cells})
    sf.tl.sparcle(sdata)
    rows = sdata["sparcle_transcripts"].compute().query("sparcle_status != 'segmented'")
    (_, index), distance = shapely.STRtree(cells.geometry).query_nearest(
        shapely.points(rows["x"], rows["y"]), return_distance=True, all_matches=False
    )
    return rows.assign(
        cell=rows["sparcle_cell"].astype(float),
        nearest=cells.index[index],
        distance=distance,
        orphan=(rows["true_cell"] > 0) & ~rows["true_cell"].isin(cells.index),
    )


def f1(rows, cell):
    return 2 * (cell == rows["true_cell"]).sum() / (cell.notna().sum() + (rows["true_cell"] > 0).sum())


@pytest.mark.parametrize("erosion", [1, 2])
def test_tight_outlines_learn_their_margin(tissue, erosion):
    rows = reassigned(tissue, erosion)
    best = max(f1(rows, rows["nearest"].where(rows["distance"] < cut)) for cut in np.arange(0.5, 5, 0.25))
    assert f1(rows, rows["cell"]) > best - 0.03


def test_leaks_beyond_exact_outlines_get_honest_probabilities(tissue):
    rows = reassigned(tissue, 0).dropna(subset="cell")
    assert len(rows) > 50
    assert rows["sparcle_probability"].mean() == pytest.approx((rows["cell"] == rows["true_cell"]).mean(), abs=0.1)


def test_exact_outlines_leave_unsegmented_neighbours_alone(tissue):
    assert reassigned(tissue, 0, kept=0.8).query("orphan")["cell"].notna().mean() < 0.03


def test_well_separated_cells_settle():
    rng = np.random.default_rng(0)
    centres = np.repeat(np.mgrid[8:150:16, 8:120:16].reshape(2, -1).T, 60, axis=0)
    gene = np.arange(len(centres)) // 60 % 4
    rows = pd.DataFrame(centres + rng.normal(0, 1.7, centres.shape), columns=["x", "y"])
    points = PointsModel.parse(rows.assign(gene=pd.Categorical.from_codes(gene, list("abcd"))), feature_key="gene")
    squares = gpd.GeoDataFrame(geometry=shapely.box(*(centres[::60] - 2).T, *(centres[::60] + 2).T))
    sdata = SpatialData(points={"transcripts": points}, shapes={"cells": ShapesModel.parse(squares)})
    sf.tl.sparcle(sdata)
    assert sdata["sparcle_table"].uns["spotfield"]["model"]["share_by_iteration"][-1] > 0.98
