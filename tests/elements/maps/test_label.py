import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata
from anndata import AnnData
from class_maps import with_map
from helpers import as_sdata, scattered, values_under
from spatialdata.models import Labels2DModel, Labels3DModel, ShapesModel, TableModel
from spatialdata.transformations import Affine, Scale, Translation

import spotfield as sf
from spotfield._core.geometry.polygon_pixels import pixels_in

# Left to right, in 40 µm: type a, background, type b.
STRIPES = np.tile(np.repeat([1, 0, 2], 20), (30, 1)).astype(np.uint8)
DOUBLE = Scale([2, 2], ("x", "y"))
BOXES = [(4, 4, 20, 20), (30, 30, 70, 40), (50, 4, 60, 20), (90, 44, 140, 56), (500, 500, 510, 510)]


def stripes(ndim=2, sdata=None):
    labels = STRIPES if ndim == 2 else np.stack([STRIPES] * 3)
    return with_map(labels, {1: "a", 2: "L2/3"}, DOUBLE, sdata=sdata)


def add_table(sdata, ids, **obs):
    obs = pd.DataFrame({"id": ids, "region": pd.Categorical(["cells"] * len(ids)), **obs}).rename(index=str)
    sdata["table"] = TableModel.parse(AnnData(obs=obs), region="cells", region_key="region", instance_key="id")


def add_cells(sdata, kind, **obs):
    """`BOXES` with ids 1 to 5, in a table that lists them backwards."""
    if kind == "shapes":
        shapes = geopandas.GeoDataFrame(
            geometry=[shapely.box(*np.subtract(box, 7)) for box in BOXES], index=range(1, 6)
        )
        sdata["cells"] = ShapesModel.parse(shapes, transformations={"global": Translation([7, 7], ("x", "y"))})
    else:
        size = {"fine": 0.5, "coarse": 4, "stack": 2}[kind]
        labels = np.zeros((int(60 / size), int(140 / size)), np.uint32)
        for number, box in enumerate(BOXES, 1):
            left, top, right, bottom = np.ceil(np.divide(box, size)).astype(int)
            labels[top:bottom, left:right] = number
        model, labels = (Labels3DModel, np.stack([0 * labels, labels])) if kind == "stack" else (Labels2DModel, labels)
        placed = {"global": Scale([size, size], ("x", "y"))}
        dims = tuple("zyx"[-labels.ndim :])
        sdata["cells"] = model.parse(labels, dims=dims, transformations=placed).chunk({"x": 25})
    add_table(sdata, [5, 4, 3, 2, 1], **obs)


@pytest.mark.parametrize("seed", range(3))
def test_pixels_in_polygons_match_shapely(seed):
    rng = np.random.default_rng(seed)
    discs = shapely.buffer(shapely.points(rng.uniform(-3, 33, (3, 8, 2))), rng.uniform(3, 9, (3, 8)))
    polygons = np.append(shapely.difference(shapely.union(discs[0], discs[1]), discs[2]), shapely.Polygon())
    y, x = np.indices((30, 25)) + 0.5
    found = np.zeros((9, 30, 25), int)
    np.add.at(found, pixels_in(polygons, np.copy, (30, 25)), 1)
    np.testing.assert_array_equal(found, shapely.contains_xy(polygons[:, None, None], x, y))
    assert np.ravel(pixels_in(np.array([shapely.box(3.6, 1.6, 3.9, 1.9)]), np.copy, (9, 9))).tolist() == [0, 1, 3]


@pytest.mark.parametrize("ndim", [2, 3])
def test_transcripts_take_the_pixel_under_them(ndim, tmp_path):
    frame = scattered(600, (-70, -10, 0), (10, 130, 3)).assign(cell_type="mine")
    frame.loc[5, "x"], frame.loc[6, "gene"] = np.nan, "NegControlProbe_1"
    turn = Affine([[0, 1, 0], [-1, 0, 0], [0, 0, 1]], ("x", "y"), ("x", "y"))
    sdata = stripes(ndim, as_sdata(frame, 3, transformations={"global": turn}))
    sf.tl.domains(sdata, radius=20, n_domains=2)
    sf.tl.label_transcripts(sdata)
    sdata.write(tmp_path / "s.zarr")
    found = spatialdata.read_zarr(tmp_path / "s.zarr")["labelled_transcripts"].compute()
    on_map = frame["x"].between(-60, 0)
    expected = np.select([on_map & frame["y"].between(0, 40), on_map & frame["y"].between(80, 120)], ["a", "L2/3"], "")
    assert found["cell_type"].astype(object).fillna("").tolist() == expected.tolist()
    assert found["gene"].tolist() == frame["gene"].tolist()
    assert (found["cell_type_input"] == "mine").all()
    assert found.groupby("cell_type", observed=True)["domain"].unique().map(len).tolist() == [1, 1]
    assert found["domain"].nunique() == 2


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("kind", ["shapes", "fine", "coarse", "stack"])
def test_cells_take_their_commonest_type(kind, ndim):
    sdata = stripes(ndim)
    add_cells(sdata, kind)
    sf.tl.label_cells(sdata, table_key="table")
    assert sdata["table"].obs["cell_type"].tolist() == ["unassigned", "L2/3", "unassigned", "a", "a"]
    assert "domain" not in sdata["table"].obs


def test_a_users_column_is_never_replaced():
    sdata = stripes()
    add_cells(sdata, "shapes", cell_type=list("vwxyz"))
    with pytest.raises(ValueError, match="key_added"):
        sf.tl.label_cells(sdata, table_key="table")
    sf.tl.label_cells(sdata, table_key="table", key_added="map")
    sf.tl.domains(sdata, radius=20, n_domains=2)
    sf.tl.label_cells(sdata, table_key="table", key_added="map")
    obs = sdata["table"].obs
    assert obs["cell_type"].tolist() == list("vwxyz")
    assert obs["map_domain"].iloc[1] != obs["map_domain"].iloc[4]


def test_cells_off_the_map_are_refused():
    sdata = stripes()
    sdata["cells"] = ShapesModel.parse(np.array([[900.0, 900]]), geometry=0, radius=5)
    add_table(sdata, [0])
    with pytest.raises(ValueError, match="No cell"):
        sf.tl.label_cells(sdata, table_key="table")
    assert "cell_type" not in sdata["table"].obs


@pytest.mark.parametrize("kind", ["shapes", "fine"])
def test_matching_score_counts_cells_with_enough_overlap(kind):
    sdata = stripes()
    add_cells(sdata, kind, kind_of_cell=[None, "c", "A", "A", "A"])
    options = {"table_key": "table", "groupby": "kind_of_cell", "rename": {"a": "A"}}
    assert sf.metrics.matching_score(sdata, **options).to_dict() == {"A": 2 / 3, "c": 0}
    assert sf.metrics.matching_score(sdata, **options, min_overlap=0.3)["A"] == 1 / 3
    with pytest.raises(ValueError, match="share no name"):
        sf.metrics.matching_score(sdata, table_key="table", groupby="kind_of_cell")


@pytest.fixture(scope="module")
def mapped():
    sdata = sf.datasets.simulate(size=150, n_types=4, n_genes=40, n_layers=2)
    sf.pp.density(sdata)
    sf.tl.map_cell_types(sdata, signatures=sdata["truth"].varm["signatures"])
    return sdata


def test_a_real_map_gives_true_types_and_its_own_scores(mapped):
    sf.tl.filter_map(mapped, min_score=0.9, min_density=0.3)
    labels, score, density = (mapped[key].to_numpy() for key in ("cell_types", "cell_types_score", "density"))
    np.testing.assert_array_equal(mapped["cell_types_filtered"], labels * ((score >= 0.9) & (density >= 0.3))[0])
    sf.tl.label_transcripts(mapped, labels_key="cell_types_filtered")
    found = mapped["labelled_transcripts"].compute().dropna(subset=["cell_type", "true_type"])
    assert (found["cell_type"].astype(str) == found["true_type"].astype(str)).mean() > 0.85
    under = values_under(mapped["cell_types_score"], found[["x", "y"]].to_numpy())
    np.testing.assert_array_equal(found["cell_type_score"], under)
    sf.tl.label_cells(mapped, table_key="truth", key_added="map")
    obs = mapped["truth"].obs
    assert (obs["map_cell_type"].astype(str) == obs["cell_type"].astype(str)).mean() > 0.9
    assert 0.8 < obs["map_cell_type_score"].mean() <= 1


def test_compare_regions_sides_with_the_map_against_wrong_segments(mapped):
    obs = mapped["truth"].obs
    first, second = np.unravel_index(np.corrcoef(mapped["cell_types_table"].X).argmin(), (4, 4))
    first, second = mapped["cell_types_table"].obs["cell_type"].iloc[[first, second]]
    obs["claimed"] = obs["cell_type"].where(obs["cell_type"] != second, first)
    found = sf.metrics.compare_regions(mapped, table_key="truth", groupby="claimed").loc[first]
    assert found.loc["map_only", "correlation"] > found.loc["segment_only", "correlation"] + 0.1
    on_map = mapped["cell_types_table"].obs.set_index("cell_type").loc[first, "n_pixels"]
    assert found["area"][["overlap", "map_only"]].sum() == on_map
    nuclei = mapped["nucleus_boundaries"].area.to_numpy()[obs["claimed"] == first].sum()
    assert found["area"][["overlap", "segment_only"]].sum() == pytest.approx(nuclei, rel=0.03)
