import numpy as np
import pandas as pd
import pytest
import spatialdata
from anndata import AnnData
from scipy import sparse
from scipy.spatial import KDTree
from scipy.stats import ttest_ind
from spatialdata import SpatialData

import spotfield as sf
from spotfield._core.vectors.markers import cell_scores
from spotfield._core.vectors.normalization import fit_normalization


@pytest.fixture(scope="module")
def clustered():
    sdata = sf.datasets.simulate(size=260, n_genes=40, n_types=5, rare_share=0.05, rng=1)
    sf.pp.density(sdata, bandwidth=2.5)
    sf.pp.local_maxima(sdata)
    sf.pp.normalize(sdata)
    sf.tl.cluster(sdata, method="louvain", resolution=2)
    return sdata


@pytest.fixture
def sdata(clustered):
    elements = {name: element for _, name, element in clustered.gen_elements()}
    copies = elements | {"maxima_table": clustered["maxima_table"].copy()}
    return SpatialData.init_from_elements(copies, attrs=clustered.attrs)


@pytest.fixture(scope="module")
def reference(clustered):
    return clustered["truth"].varm["signatures"].T


@pytest.fixture(scope="module")
def true_type(clustered):
    nearest = KDTree(clustered["truth"].obsm["spatial"]).query(clustered["maxima_table"].obsm["spatial"])[1]
    return clustered["truth"].obs["cell_type"].to_numpy(str)[nearest]


def types(sdata):
    return sdata["maxima_table"].obs["cell_type"].astype(object).fillna("-").to_numpy()


def test_normalize_fits_on_the_scale_of_counts_and_another_model_discards_clusters(sdata):
    table = sdata["maxima_table"]
    sf.pp.normalize(sdata)
    counts = table.X * (4 * np.pi * 2.5**2)
    np.testing.assert_allclose(table.layers["normalized"], fit_normalization(counts).apply(counts), atol=1e-3)
    assert "cell_type" in table.obs
    sf.pp.normalize(sdata, method="log")
    assert "cell_type" not in table.obs
    with pytest.raises(ValueError, match=r"Run `tl\.cluster`"):
        sf.tl.curate_clusters(sdata, drop="0")


def test_normalize_takes_a_plain_table_of_counts():
    counts = np.array([[1, 3], [2, 6], [8, 8]])
    sdata = SpatialData(tables={"maxima_table": AnnData(counts)})
    for _ in range(2):
        sf.pp.normalize(sdata, method="log")
    np.testing.assert_allclose(sdata["maxima_table"].layers["normalized"], np.log1p([[2, 6], [2, 6], [4, 4]]), 1e-6)
    with pytest.raises(ValueError, match="local_maxima"):
        sf.pp.normalize(SpatialData())


def test_edits_add_up_repeat_harmlessly_and_reset(sdata):
    found = types(sdata)
    for _ in range(2):
        sf.tl.curate_clusters(sdata, merge=[[0, 2]], drop="3", rename={"1": "L2/3"})
    sf.tl.curate_clusters(sdata, merge={"$a_b$": ["0", "4"]})
    expected = pd.Series(found).replace({"0": "$a_b$", "2": "$a_b$", "4": "$a_b$", "3": "-", "1": "L2/3"})
    assert types(sdata).tolist() == expected.tolist()
    sf.tl.curate_clusters(sdata, reset=True, rename={"0": "1", "1": "0"})
    assert types(sdata).tolist() == pd.Series(found).replace({"0": "1", "1": "0"}).tolist()
    assert (sdata["maxima_table"].obs["cluster"].astype(object).fillna("-") == found).all()


def test_a_renamed_or_merged_type_keeps_its_color_on_the_map(sdata):
    found = sdata["maxima_table"].uns["cluster_colors"]
    sf.tl.map_cell_types(sdata)
    sf.tl.curate_clusters(sdata, merge={"b": ["0", "3"]}, rename={"1": "a"})
    table = sdata["cell_types_table"]
    colors = dict(zip(table.obs["cell_type"], table.uns["cell_type_colors"], strict=True))
    assert [colors[name] for name in "ba2"] == list(found[:3])


def test_the_map_follows_and_a_reopened_store_continues(sdata, reference, tmp_path):
    sf.tl.map_cell_types(sdata)
    before = sdata["cell_types"].values
    sf.tl.annotate(sdata, signatures=reference)
    assert set(sdata["cell_types_table"].obs["cell_type"]) == set(reference.index)
    correlations = sf.get.reference_correlations(sdata)
    sdata.write(tmp_path / "slide.zarr")
    reopened = spatialdata.read_zarr(tmp_path / "slide.zarr")
    pd.testing.assert_frame_equal(sf.get.reference_correlations(reopened), correlations, check_index_type=False)
    sf.tl.curate_clusters(reopened, drop="type_1")
    assert "type_1" not in set(reopened["cell_types_table"].obs["cell_type"])
    sf.tl.curate_clusters(reopened, reset=True)
    np.testing.assert_array_equal(reopened["cell_types"].values, before)


def test_annotation_gives_true_names_and_a_second_reference_starts_afresh(sdata, reference, true_type):
    sf.tl.curate_clusters(sdata, drop="0")
    sf.tl.annotate(sdata, signatures=reference.iloc[:2].rename(index=str.upper))
    sf.tl.annotate(sdata, signatures=reference * np.random.default_rng(0).lognormal(0, 1, 40))
    kept = (sdata["maxima_table"].obs["cluster"] != "0").to_numpy()
    assert set(types(sdata)[~kept]) == {"-"}
    assert np.mean(types(sdata)[kept] == true_type[kept]) > 0.8


def test_annotation_can_keep_clusters_apart_or_unnamed(sdata, reference):
    found = types(sdata)
    sf.tl.annotate(sdata, signatures=reference, merge=False)
    assert len(set(types(sdata))) == len(set(found)) > len(reference)
    sf.tl.annotate(sdata, signatures=reference, min_correlation=1)
    assert (types(sdata) == found).all()


def test_correlations_are_pearsons_on_the_shared_genes(sdata):
    scaled = pd.DataFrame(np.random.default_rng(0).normal(size=(3, 20)), columns=sdata["maxima_table"].var_names[::2])
    sf.tl.annotate(sdata, signatures=scaled)
    table = sdata["maxima_table"][~sdata["maxima_table"].obs["outlier"]]
    means = table.to_df("normalized").groupby(table.obs["cluster"], observed=True).mean()[scaled.columns]
    np.testing.assert_allclose(sf.get.reference_correlations(sdata), np.corrcoef(means, scaled)[:-3, -3:], atol=1e-5)


def test_rescue_brings_back_a_type_that_was_merged_away(sdata, reference, true_type):
    obs = sdata["maxima_table"].obs
    outliers = obs["outlier"].copy()
    excess = reference.loc["type_5"] / reference.drop("type_5").max()
    genes = excess[reference.loc["type_5"] > 0.02].nlargest(2).index
    sf.tl.curate_clusters(sdata, merge={"all": obs["cluster"].cat.categories}, rescue={"rare": genes})
    rescued, rare = types(sdata) == "rare", true_type == "type_5"
    assert min(rescued[rare].mean(), rare[rescued].mean()) > 0.7
    assert not obs["outlier"][rescued].any()
    sf.tl.curate_clusters(sdata, reset=True)
    pd.testing.assert_series_equal(sdata["maxima_table"].obs["outlier"], outliers)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"drop": "nope"}, "no cell type or cluster 'nope'"),
        ({"merge": ["0", "1"], "drop": "1"}, "both"),
        ({"rename": {"0": None}}, "must be text"),
        ({"rescue": {"a": "gene_01", "b": ["gene_1"]}}, "no gene 'gene_1'. Did you mean"),
        ({"rescue": {"a": []}}, "at least one"),
        ({"drop": "everything"}, "every cluster"),
    ],
)
def test_bad_edits_change_nothing(sdata, edits, message):
    obs, record = sdata["maxima_table"].obs.copy(), sdata["maxima_table"].uns["spotfield"]["provenance"]
    with pytest.raises(ValueError, match=message):
        sf.tl.curate_clusters(sdata, **({"drop": obs["cluster"].cat.categories} if "every" in message else edits))
    pd.testing.assert_frame_equal(sdata["maxima_table"].obs, obs)
    assert sdata["maxima_table"].uns["spotfield"]["provenance"] == record


def test_signatures_and_markers_recover_the_truth(sdata, reference):
    with pytest.raises(ValueError, match=r"tl\.annotate"):
        sf.get.reference_correlations(sdata)
    sf.tl.annotate(sdata, signatures=reference)
    table = sdata["maxima_table"][~sdata["maxima_table"].obs["outlier"]]
    means = table.to_df().groupby(table.obs["cell_type"], observed=True).mean() * (4 * np.pi * 2.5**2)
    np.testing.assert_allclose(sf.get.signatures(sdata), means, rtol=1e-4)
    assert np.corrcoef(means.loc[reference.index], reference)[:5, 5:].argmax(axis=1).tolist() == [0, 1, 2, 3, 4]
    sf.tl.map_cell_types(sdata, signatures=reference)
    for markers in sf.get.markers(sdata, n_genes=2), sf.get.markers(sdata, n_genes=2, labels_key="cell_types"):
        assert markers["cell_type"].value_counts().tolist() == [2] * 5
        for row in markers.itertuples():
            assert reference.loc[row.cell_type, row.gene] > 1.3 * reference.drop(row.cell_type)[row.gene].mean()


def test_marker_scores_are_welchs_t():
    rng = np.random.default_rng(0)
    vectors, labels = rng.normal(size=(50, 4)), rng.integers(-1, 3, 50)
    expected = ttest_ind(vectors[labels == 1], vectors[np.isin(labels, [0, 2])], equal_var=False).statistic
    np.testing.assert_allclose(cell_scores(vectors, labels, 3)[1], expected)


def test_doublet_rate_counts_planted_mixtures(sdata):
    table, rng = sdata["maxima_table"], np.random.default_rng(0)
    profiles = rng.lognormal(0, 1.5, (8, 40))
    first = rng.integers(8, size=table.n_obs)
    rates = []
    for share in (0, 0.15):
        second = np.where(rng.random(table.n_obs) < share, (first + rng.integers(1, 8, len(first))) % 8, first)
        table.X = sparse.csr_matrix(rng.poisson(profiles[first] + profiles[second]) / 78.5)
        rates.append(sf.metrics.doublet_rate(sdata, expected_rate=0.1))
    assert rates[0] < 0.02
    assert rates[1] == pytest.approx(np.mean(first != second), abs=0.05)
