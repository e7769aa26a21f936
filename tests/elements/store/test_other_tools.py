"""Our elements under spatialdata's own operations."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata as sd
from helpers import as_sdata
from objects import WINDOWS, assert_same, molecules, points, simulated
from spatialdata.transformations import Scale, set_transformation

import spotfield as sf

LAZY_POINTS = {"sparcle_transcripts": "sparcle_cell", "labelled_transcripts": "cell_type"}


@pytest.fixture(scope="module")
def sdata():
    """Points in many partitions, and no system called "global"."""
    placed = {"region": Scale([2.0, 2.0], ("x", "y"))}
    nuclei = copy.deepcopy(simulated()["nucleus_boundaries"])
    set_transformation(nuclei, dict(placed), set_all=True)
    transcripts = points(molecules(), npartitions=6, transformations=placed)
    sdata = sd.SpatialData(points={"transcripts": transcripts}, shapes={"nuclei": nuclei})
    sf.tl.ssam(sdata, **WINDOWS)
    sf.tl.sparcle(sdata)
    sf.tl.label_transcripts(sdata)
    return sdata


def test_copies_are_equal(sdata):
    assert_same(sd.deepcopy(sdata), sdata)
    # Python's own copies drop the attrs of anyone's points.
    copied = copy.deepcopy(sdata)
    assert_same(copied, sdata, [*sdata.images, *sdata.labels, *sdata.shapes, *sdata.tables])
    for key in LAZY_POINTS:
        for one in (copied[key], pickle.loads(pickle.dumps(sdata[key]))):
            pd.testing.assert_frame_equal(one.compute(), sdata[key].compute())


def test_the_whole_object_is_transformed(sdata):
    moved = sdata.transform_to_coordinate_system("region")
    for key, column in LAZY_POINTS.items():
        before, after = sdata[key].compute(), moved[key].compute()
        np.testing.assert_allclose(after[["x", "y"]], 2 * before[["x", "y"]], rtol=1e-6)
        assert after[column].astype(str).tolist() == before[column].astype(str).tolist()
    assert moved["cell_types"].shape == tuple(2 * np.array(sdata["cell_types"].shape))


@pytest.mark.parametrize("key", LAZY_POINTS)
def test_points_are_queried_and_aggregated(sdata, key):
    rows, triangle = sdata[key].compute(), shapely.Polygon([(20, 20), (200, 40), (60, 200)])
    in_box = sd.bounding_box_query(sdata[key], ("x", "y"), [40, 60], [180, 160], "region")
    assert len(in_box) == (rows["x"].between(20, 90) & rows["y"].between(30, 80)).sum()
    in_triangle = sd.polygon_query(sdata[key], triangle, "region")
    assert len(in_triangle) == shapely.contains_xy(triangle, 2 * rows["x"], 2 * rows["y"]).sum()
    inside = shapely.contains_xy(sdata["sparcle_cells"].union_all(), rows["x"], rows["y"]).sum()
    tally = sdata.aggregate(values=key, by="sparcle_cells", value_key="gene", target_coordinate_system="region")
    assert tally["table"].X.sum() == pytest.approx(inside, abs=2)


def test_images_are_aggregated_by_a_map(sdata):
    sums = sdata.aggregate(values="density", by="cell_types", target_coordinate_system="region")["table"]
    density, labels = sdata["density"].to_numpy()[0], sdata["cell_types"].to_numpy()
    # In the target system each pixel is four.
    np.testing.assert_allclose(sums.X.toarray()[:, 0] / 4, np.bincount(labels.ravel(), density.ravel())[1:], rtol=1e-4)


def test_lazy_points_name_the_files_that_they_read(tmp_path):
    sf.io.save(sdata := as_sdata(molecules(), npartitions=3), tmp_path / "slide.zarr")
    sf.tl.sparcle(sdata, cell_column="nucleus_id")
    ours, theirs = (set(sd.get_dask_backing_files(sdata[key])) for key in ("sparcle_transcripts", "transcripts"))
    assert ours == theirs != set()
