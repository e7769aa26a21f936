import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from anndata import AnnData
from spatialdata import SpatialData, read_zarr
from spatialdata.models import Labels2DModel, Labels3DModel, PointsModel, ShapesModel, TableModel
from spatialdata.transformations import Affine, Scale, Translation

import spotfield as sf

GENES = ["a", "b", "NA", "L2/3"]


@pytest.fixture
def rows():
    """An even scatter over 120 × 80 µm. `cell` numbers 6 × 4 squares of 10 µm from 1, and is 0 between them."""
    rng = np.random.default_rng(0)
    x, y, z = rng.uniform(0, [120, 80, 10], (4000, 3)).T
    cell = (1 + x // 20 + 6 * (y // 20)) * (x % 20 < 10) * (y % 20 < 10)
    return pd.DataFrame({"x": x, "y": y, "z": z, "gene": rng.choice(GENES, len(x)), "cell": cell.astype(int)})


def squares(scale=1):
    return [shapely.box(*np.array([x, y, x + 10, y + 10]) * scale) for y in range(0, 80, 20) for x in range(0, 120, 20)]


def label_image(per_micron=2):
    y, x = np.indices((80 * per_micron, 120 * per_micron)) / per_micron
    return ((1 + x // 20 + 6 * (y // 20)) * (x % 20 < 10) * (y % 20 < 10)).astype(np.uint16)


def points(rows, **options):
    return PointsModel.parse(rows.reset_index(drop=True), feature_key="gene", npartitions=3, **options)


def shapes(geometries, index=None, transformations=None, **columns):
    frame = gpd.GeoDataFrame(columns, geometry=list(geometries))
    frame.index = np.arange(1, len(frame) + 1) if index is None else index
    return ShapesModel.parse(frame, transformations=transformations)


def count(rows, options=None, **elements):
    sdata = SpatialData.init_from_elements({"transcripts": points(rows), **elements})
    sf.pp.count_transcripts(sdata, **(options or {}))
    return sdata["counts_table"].to_df()


def assert_tally(counts, rows, names, weights=1):
    """The counts are the tally of rows by `names`, which are missing where a row has no cell."""
    expected = rows.assign(name=names, n=weights).pivot_table("n", "name", "gene", "sum", fill_value=0)
    assert counts.to_numpy().sum() == expected.to_numpy().sum() > 0
    np.testing.assert_array_equal(counts.loc[expected.index, expected.columns], expected)


def own(rows, pattern="{}"):
    return rows["cell"].map(pattern.format).where(rows["cell"] > 0)


def test_every_form_of_one_segmentation_counts_alike(rows):
    half = {"global": Scale([0.5, 0.5], ("x", "y"))}
    multiscale = Labels2DModel.parse(label_image(), dims=("y", "x"), transformations=half, scale_factors=[2], chunks=64)
    assert_tally(count(rows, cells=shapes(squares())), rows, own(rows))
    assert_tally(count(rows, cells=shapes(squares(2), transformations=dict(half))), rows, own(rows))
    assert_tally(count(rows, cells=multiscale), rows, own(rows))
    assert_tally(count(rows, {"cell_column": "cell"}), rows, own(rows))


def test_rotated_points_and_whole_pixel_coordinates(rows):
    turn = Affine([[0, -1, 5], [1, 0, -7], [0, 0, 1]], ("x", "y"), ("x", "y"))
    pixels = rows.drop(columns="z").assign(x=np.floor(rows["x"] * 3), y=np.floor(rows["y"] * 3))
    labels = Labels2DModel.parse(label_image(3), dims=("y", "x"), transformations={"global": turn})
    sdata = SpatialData(points={"p": points(pixels, transformations={"global": turn})}, labels={"cells": labels})
    sf.pp.count_transcripts(sdata, microns_per_unit=1 / 3)
    assert_tally(sdata["counts_table"].to_df(), rows, own(rows))


def test_awkward_polygons_agree_with_shapely(rows):
    geometries = [
        shapely.Polygon([(0, 0), (12, 12), (12, 0), (0, 12)]),
        shapely.MultiPolygon([shapely.box(20, 0, 30, 10), shapely.box(33, 2, 38, 9)]),
        shapely.box(50, 0, 70, 20).difference(shapely.box(55, 5, 65, 15)),
        shapely.box(100, 60, 100.001, 60.001),
    ]
    names = pd.Series(None, rows.index, object)
    for name, geometry in enumerate(shapely.make_valid(geometries), 1):
        names[shapely.contains_xy(geometry, rows["x"], rows["y"])] = str(name)
    counts = count(rows, cells=shapes(geometries))
    assert_tally(counts, rows, names)
    assert counts.loc["4"].sum() == 0


def test_overlapping_circles_count_each_molecule_once(rows):
    circles = shapes(shapely.points([[30, 30], [38, 30]]), radius=[7.0, 7.0])
    first, second = np.hypot(rows["x"] - 30, rows["y"] - 30), np.hypot(rows["x"] - 38, rows["y"] - 30)
    names = pd.Series(np.where(first < second, "1", "2")).where(np.minimum(first, second) < 7)
    assert_tally(count(rows, cells=circles), rows, names)


@pytest.mark.parametrize("ndim", [2, 3])
def test_labels_in_3d_use_z(rows, ndim):
    volume = np.stack([label_image(1), np.where(label_image(1), label_image(1) + 100, 0)])
    labels = Labels3DModel.parse(volume, dims=("z", "y", "x"), transformations={"global": Scale([5.0], ("z",))})
    sdata = SpatialData(points={"p": points(rows)}, labels={"cells": labels})
    sf.tl.sparcle(sdata, ndim=ndim)
    names = (rows["cell"] + 100 * (rows["z"] >= 5)).astype(str).where(rows["cell"] > 0)
    assert_tally(sdata["sparcle_table"].to_df("segmented"), rows, names)
    assert sdata["sparcle_table"].obsm["spatial"].shape == (48, ndim)


def test_labels_take_their_ids_from_a_table_or_from_the_nuclei(rows):
    labels = Labels2DModel.parse(label_image(1), dims=("y", "x"))
    obs = pd.DataFrame({"region": pd.Categorical(["cell_labels"] * 24), "value": np.arange(1, 25)}, map(str, range(24)))
    table = AnnData(obs=obs.assign(cell_id=[f"id-{value}" for value in obs["value"]]))
    table = TableModel.parse(table, region="cell_labels", region_key="region", instance_key="value")
    assert_tally(count(rows, cell_labels=labels, table=table), rows, own(rows, "id-{}"))

    nuclei = shapes(squares(), cell_id=[f"pair-{index // 2}" for index in range(24)])
    names = ((rows["cell"] - 1) // 2).map("pair-{}".format).where(rows["cell"] > 0)
    for key in ("nucleus_labels", "nucleus_boundaries"):
        counts = count(rows, {"cells_key": key}, nucleus_labels=labels, nucleus_boundaries=nuclei)
        assert_tally(counts, rows, names)
        assert len(counts) == 12


@pytest.mark.parametrize(
    ("make_id", "marker"),
    [
        (int, -1),
        (lambda cell: cell - 1, -1),
        (lambda cell: 10**18 + cell, -1),
        (lambda cell: str(10**38 + cell), ""),
        ("aaa{}-1".format, "UNASSIGNED"),
        (lambda cell: f"aaa{cell}-1".encode(), b"UNASSIGNED"),
        ("c_1_1_{}".format, "c_1_1_0"),
        (int, None),
        ("cell {}".format, "background"),
    ],
)
@pytest.mark.parametrize("categorical", [False, True])
def test_ids_survive_and_markers_are_no_cell(rows, make_id, marker, categorical):
    ids = [make_id(cell) if cell else marker for cell in rows["cell"].tolist()]
    text = [one.decode() if isinstance(one, bytes) else str(one) for one in ids]
    table = rows.assign(cell_id=pd.Categorical(ids) if categorical else ids)
    counts = count(table, {"cell_column": "cell_id"})
    assert_tally(counts, rows, pd.Series(text).where(rows["cell"] > 0))
    assert len(counts) == 24


def test_ids_that_restart_in_each_field_of_view(rows):
    slide = pd.concat([rows.assign(fov=1), rows.assign(fov=2, x=rows["x"] + 120)], ignore_index=True)
    names = (own(slide) + "_" + slide["fov"].astype(str)).where(slide["cell"] > 0)
    assert_tally(count(slide, {"cell_column": "cell"}), slide, names)
    with pytest.raises(ValueError, match="start again in each field of view"):
        count(slide.drop(columns="fov"), {"cell_column": "cell"})
    # Fields of view that merely cut through cells do not split them.
    assert_tally(count(rows.assign(fov=rows["x"] // 65), {"cell_column": "cell"}), rows, own(rows))


def test_a_slide_in_pieces(rows):
    shifts = {"1": 0.0, "2": 120.0}
    sdata = SpatialData()
    for fov, shift in shifts.items():
        place = {"global": Translation([shift], ("x",))}
        sdata[f"{fov}_points"] = points(rows, transformations=dict(place))
        sdata[f"{fov}_labels"] = Labels2DModel.parse(label_image(1), dims=("y", "x"), transformations=dict(place))
    slide = pd.concat([rows.assign(fov=fov) for fov in shifts], ignore_index=True)
    pieces = list(sdata.points)
    sf.pp.count_transcripts(sdata, points_key=pieces, cells_key=list(sdata.labels))
    assert_tally(sdata["counts_table"].to_df(), slide, own(slide) + "_" + slide["fov"] + "_labels")
    sf.tl.sparcle(sdata, points_key=pieces, cell_column="cell")
    assert_tally(sdata["sparcle_table"].to_df("segmented"), slide, own(slide) + "_" + slide["fov"] + "_points")
    np.testing.assert_allclose(sdata["sparcle_transcripts"]["x"].compute(), [*rows["x"], *(rows["x"] + 120)])


def test_nuclear_only_weights_controls_and_quality(rows):
    rng = np.random.default_rng(1)
    table = rows.assign(
        overlaps_nucleus=(rows["x"] % 20 < 5).astype(int),
        qv=rng.uniform(10, 40, len(rows)),
        count=rng.integers(1, 5, len(rows)),
        gene=rows["gene"].mask(rng.random(len(rows)) < 0.1, "NegControlProbe_1"),
    )
    names = own(rows).where((table["overlaps_nucleus"] == 1) & (table["qv"] >= 20) & table["gene"].isin(GENES))
    assert_tally(count(table, {"cell_column": "cell", "nuclear_only": True}), rows, names, table["count"])
    assert_tally(count(table, {"nuclear_only": True}, cells=shapes(squares())), rows, names, table["count"])


def test_tables_round_trip_and_are_replaced_cleanly(rows, tmp_path):
    sdata = SpatialData(points={"p": points(rows)}, shapes={"cells": shapes(squares())})
    sf.pp.count_transcripts(sdata, cell_column="cell")
    sdata.write(tmp_path / "one.zarr")
    reopened = read_zarr(tmp_path / "one.zarr")
    assert list(reopened["counts_cells"].index) == list(reopened["counts_table"].obs_names)
    sf.pp.count_transcripts(reopened)
    assert list(reopened.shapes) == ["cells"]
    assert_tally(reopened["counts_table"].to_df(), rows, own(rows))


@pytest.mark.parametrize(
    ("elements", "options", "message"),
    [
        ({"cells": shapes([shapely.box(900, 900, 910, 910)])}, {}, r"x 900 to 910.*x 0 to 120"),
        ({"cells": shapes([*squares(), shapely.box(0, 0, 120, 80)])}, {}, "'25' spans much of the slide"),
        ({"cells": shapes(squares(20))}, {}, "typically 200 µm across"),
        ({"one": shapes(squares()), "two": shapes(squares())}, {}, "'one', 'two'"),
        ({}, {"cell_column": "nothing"}, "there is no 'nothing'"),
        ({}, {"cell_column": "cell", "nuclear_only": True}, "overlaps_nucleus"),
        ({}, {"cell_column": "long"}, "floating-point"),
    ],
)
def test_bad_segmentations_are_refused(rows, elements, options, message):
    sdata = SpatialData.init_from_elements({"p": points(rows.assign(long=rows["cell"] + 1e18)), **elements})
    with pytest.raises(ValueError, match=message):
        sf.pp.count_transcripts(sdata, **options)
    assert not sdata.tables


@pytest.mark.parametrize("first", [0, 1])
def test_a_large_number_marks_no_cell_in_separate_cores(rows, first):
    slide = pd.concat([rows, rows.assign(x=rows["x"] + 500, cell=(rows["cell"] + 24) * (rows["cell"] > 0))])
    slide = slide.reset_index(drop=True)
    ids = np.where(slide["cell"] > 0, slide["cell"] - 1 + first, 2**32 - 1)
    counts = count(slide.assign(assignment=ids), {"cell_column": "assignment"})
    assert_tally(counts, slide, pd.Series(ids).astype(str).where(slide["cell"] > 0))
    assert len(counts) == 48
