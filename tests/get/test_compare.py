import copy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from helpers import values_under
from objects import WINDOWS, molecules, points, reference, refused
from scipy.spatial.distance import cdist
from spatialdata.transformations import Scale

import spotfield as sf

SAMPLES = {"A": "a", "B_2": "b"}
GROUPS = ["sample", "domain", "cell_type"]


def frames():
    frame = molecules().assign(qv=lambda rows: np.where(rows.index % 9, 40, 5))
    return {"A": frame, "B_2": frame[frame.x < 70].assign(y=lambda rows: rows.y + 500)}


@pytest.fixture(scope="module")
def sdata():
    to_pixels = {"transformations": {"global": Scale([2, 2], ("x", "y"))}}
    elements = {key: points(frames()[name], npartitions=3, **copy.deepcopy(to_pixels)) for name, key in SAMPLES.items()}
    sdata = sd.SpatialData(points=elements)
    sf.tl.ssam(sdata, samples=SAMPLES, **WINDOWS)
    for name, key in SAMPLES.items():
        sf.pp.count_transcripts(sdata, points_key=key, cell_column="cell_at", key_added=f"{name}_counts")
    return sdata


@pytest.fixture
def labelled(sdata):
    """A copy whose tables `tl.label_cells` has labelled, and all of their cells in one table."""
    import anndata

    other = sdata.subset([name for _, name, _ in sdata.gen_elements()], filter_tables=False)
    for name in SAMPLES:
        other[f"{name}_counts_table"] = sdata[f"{name}_counts_table"].copy()
        sf.tl.label_cells(other, table_key=f"{name}_counts_table", labels_key=f"{name}_cell_types")
    cells = anndata.concat({name: other[f"{name}_counts_table"] for name in SAMPLES}, label="sample", index_unique="-")
    return other, cells[cells.obs[GROUPS].notna().all(axis=1)].copy()


def names_of(sdata, key, column, labels):
    return np.array([None, *sdata[f"{key}_table"].obs[column]])[labels]


def test_from_the_map_every_molecule_counts_where_it_lies(sdata):
    parts = []
    for name, frame in frames().items():
        rows = frame[frame.qv > 20].assign(sample=name)
        for column, key in (("cell_type", f"{name}_cell_types"), ("domain", f"{name}_domains")):
            rows[column] = names_of(sdata, key, column, values_under(sdata[key], rows[["x", "y"]].to_numpy() * 2))
        parts.append(rows)
    expected = pd.concat(parts).groupby([*GROUPS, "gene"]).size().unstack(fill_value=0)
    bulk = sf.get.pseudobulk(sdata)
    assert bulk.X.dtype == np.int64
    assert list(map(tuple, bulk.obs[GROUPS].to_numpy())) == list(expected.index)
    np.testing.assert_array_equal(bulk.X, expected[bulk.var_names])
    whole = sf.get.pseudobulk(sdata, groupby="sample")
    assert whole.obs["psbulk_counts"].to_dict() == {name: (one.qv > 20).sum() for name, one in frames().items()}


def test_areas_are_the_maps_pixels(sdata):
    areas = sf.get.proportions(sdata, within="domain", normalize=False)
    for name in SAMPLES:
        keys = {"domain": f"{name}_domains", "cell_type": f"{name}_cell_types"}
        pixels = [names_of(sdata, key, column, sdata[key].to_numpy().ravel()) for column, key in keys.items()]
        expected = pd.crosstab(*pixels)
        np.testing.assert_array_equal(areas.loc[name][expected.columns], expected)
        for column, names in zip(keys, pixels, strict=True):
            shares = sf.get.proportions(sdata, of=column).loc[name]
            assert shares[shares > 0].to_dict() == pytest.approx(
                pd.Series(names).value_counts(normalize=True).to_dict()
            )


def test_cells_give_what_decoupler_gives(sdata, labelled):
    import decoupler as dc

    other, cells = labelled
    theirs = dc.pp.pseudobulk(cells, "sample", ["domain", "cell_type"])
    theirs = theirs[theirs.obs["psbulk_cells"] > 0]
    for source in (sdata, other):  # with and without `tl.label_cells`
        ours = sf.get.pseudobulk(source, table_key="counts_table")
        assert sorted(ours.obs_names) == sorted(theirs.obs_names)
        same = theirs[ours.obs_names, ours.var_names]
        np.testing.assert_array_equal(ours.X, same.X)
        np.testing.assert_allclose(ours.layers["psbulk_props"], same.layers["psbulk_props"])
        np.testing.assert_array_equal(*(one.obs[["psbulk_cells", "psbulk_counts"]] for one in (ours, same)))
    assert "cell_type" not in sdata["A_counts_table"].obs
    counts = sf.get.proportions(other, table_key="counts_table", normalize=False)
    expected = pd.crosstab(cells.obs["sample"], cells.obs["cell_type"])
    np.testing.assert_array_equal(counts, expected.loc[counts.index, counts.columns])


def test_genes_that_one_panel_lacks_are_no_difference(labelled, caplog):
    other, cells = labelled
    other["B_2_counts_table"] = other["B_2_counts_table"][:, 2:].copy()
    assert list(sf.get.pseudobulk(other, table_key="counts_table").var_names) == list(cells.var_names[2:])
    assert "different gene panels" in caplog.text


def test_one_table_may_name_its_samples(labelled):
    other, _ = labelled
    table = other["A_counts_table"]
    table.obs["sample"] = np.where(table.obsm["spatial"][:, 0] < 50, 1, 2)
    counts = sf.get.proportions(other, table_key="A_counts_table", normalize=False).sum(axis=1)
    assert counts.to_dict() == table.obs.groupby(table.obs["sample"].astype(str))["cell_type"].count().to_dict()


def test_what_cannot_be_compared_is_refused(labelled):
    other, _ = labelled
    other["A_counts_table"].X = other["A_counts_table"].X / 3
    for options, cause in [
        ({"table_key": "counts_table"}, "not whole counts"),
        ({"table_key": "counts_table", "labels_key": "cell_types"}, "either"),
        ({"table_key": "counts_table", "groupby": "leiden"}, "no column 'leiden'"),
        ({"groupby": "leiden"}, "name cells in `table_key`"),
        ({"labels_key": ["A_cell_types", "A_cell_types_states"]}, "same molecules"),
    ]:
        with refused(other, cause):
            sf.get.pseudobulk(other, **options)


def test_samples_analysed_apart_share_names_but_no_numbers():
    sdata = sd.SpatialData(points={key: points(frames()[name]) for name, key in SAMPLES.items()})
    for name, key in SAMPLES.items():
        sf.tl.ssam(sdata, points_key=key, key_added=name, **WINDOWS)
    with refused(sdata, "found separately"):
        sf.get.proportions(sdata)
    for name in SAMPLES:
        sf.tl.annotate(sdata, signatures=reference(), maxima_key=f"{name}_maxima")
    assert set(sf.get.proportions(sdata).columns) <= set(reference().index)


def test_plots_show_the_shares(sdata):
    shares = sf.get.proportions(sdata)
    ax = sf.pl.proportions(sdata)
    np.testing.assert_allclose([[bar.get_width() for bar in bars] for bars in ax.containers], shares.T)
    colors = [plt.matplotlib.colors.to_hex(bars[0].get_facecolor()) for bars in ax.containers]
    assert colors == list(sdata["A_cell_types_table"].uns["cell_type_colors"])
    ax = sf.pl.proportions(sdata, conditions={"A": "$x_$", "B_2": "treated"}, domain="1")
    in_domain = sf.get.proportions(sdata, within="domain").xs("1", level="domain")
    np.testing.assert_allclose([dots.get_offsets()[:, 0] for dots in ax.collections], in_domain)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$x_$", "treated"]
    plt.close("all")
    with refused(sdata, "lacks the samples 'B_2'"):
        sf.pl.proportions(sdata, conditions={"A": "control"})


def test_neighbourhood_scores_are_those_of_shuffled_types(labelled):
    other, _ = labelled
    table = other["A_counts_table"]
    table.obs["side"] = np.where(table.obsm["spatial"][:, 0] < 50, "left", "right")
    table.obs.loc[table.obs_names[::5], "side"] = None
    scores = sf.get.cell_neighborhoods(other, table_key="A_counts_table", groupby="side", n_permutations=1000)
    assert not table.obsp

    typed = table[table.obs["side"].notna()]
    near = cdist(typed.obsm["spatial"], typed.obsm["spatial"]) <= 25
    np.fill_diagonal(near, False)
    sides, rng = pd.get_dummies(typed.obs["side"], dtype=int).to_numpy(), np.random.default_rng(0)
    shuffled = np.array([one.T @ near @ one for one in (rng.permutation(sides) for _ in range(1000))])
    np.testing.assert_allclose(scores, (sides.T @ near @ sides - shuffled.mean(0)) / shuffled.std(0), rtol=0.15)
