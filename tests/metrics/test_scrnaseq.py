import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

import spotfield as sf
from spotfield.metrics._scrnaseq import box_m, loewner


@pytest.fixture(scope="module")
def data():
    """Segments with few and contaminated molecules, to which reassignment adds many true ones."""
    rng = np.random.default_rng(0)
    profiles, genes = rng.dirichlet(np.full(40, 0.4), 3), pd.DataFrame(index=[f"g{i}" for i in range(40)])
    names = np.array(["L2/3", "b", "c"])
    theirs, ours = np.repeat([0, 1, 2], [60, 30, 10]), np.repeat([0, 1, 2], [50, 100, 50])
    reference = AnnData(
        rng.poisson(500 * profiles[theirs]), pd.DataFrame({"kind": names[theirs]}).rename(index=str), genes
    )
    before = rng.poisson(5 * profiles[ours] + 0.1)
    after = sparse.csr_matrix(before + rng.poisson(100 * profiles[ours]))
    obs = pd.DataFrame({"truth": names[ours]}).rename(index=str)
    table = AnnData(after, obs, genes, layers={"segmented": sparse.csr_matrix(before)})
    return SpatialData(tables={"sparcle_table": table}), {"reference": reference[:, ::-1].copy(), "groupby": "kind"}


def test_proportions_are_the_true_ones(data):
    shares = sf.metrics.compare_proportions(data[0], **data[1])
    assert shares["reference"].to_dict() == {"L2/3": 0.6, "b": 0.3, "c": 0.1}
    assert shares["after"].tolist() == [0.25, 0.5, 0.25]
    assert shares["before"].tolist() != shares["after"].tolist()


def test_covariances_follow_their_definition(data):
    sdata, options = data
    found = sf.metrics.compare_covariances(sdata, **options, type_column="truth")

    def profiles(adata, column):
        means = adata.to_df().groupby(adata.obs[column]).mean()
        return np.log1p(means.div(means.mean(axis=1), axis=0)).T

    ours, theirs = profiles(sdata["sparcle_table"], "truth"), profiles(options["reference"], "kind")
    summary = found["summary"]
    np.testing.assert_allclose(found["gramian_after"], ours.cov(), rtol=1e-5)
    assert found["cross_after"].loc["b", "c"] == pytest.approx(ours["b"].cov(theirs["c"]), rel=1e-4)
    assert summary.loc["after", "frobenius"] == pytest.approx(np.linalg.norm(ours.cov() - theirs.cov()), rel=1e-4)
    assert summary.loc["after", "p_value"] > 0.05 > summary.loc["before", "p_value"]
    assert summary.loc["after", "diagonal_excess"] > summary.loc["before", "diagonal_excess"]


def test_box_m_holds_its_level():
    samples = np.random.default_rng(0).normal(size=(600, 2, 4, 15))
    p_values = np.array([box_m(np.cov(a), np.cov(b), 15)[1] for a, b in samples])
    assert np.mean(p_values < 0.1) == pytest.approx(0.1, abs=0.03)
    assert np.isnan(box_m(np.ones((2, 2)), np.eye(2), 9)).all()


def test_blocks_gain_correlation(data):
    found = sf.metrics.compare_correlation_blocks(
        data[0], **data[1], groups={"x": ["L2/3"], "y": ["b", "c"]}, n_cells=45
    )
    summary = found["summary"]
    assert summary["n_cells"].to_dict() == {"x": 45, "y": 40}
    assert (summary["after"] > summary["before"]).all()
    assert summary.loc["x", "positive_share"] > 0.8
    assert found["after"].loc["x", "x"].to_numpy().mean() > 0.8 > found["after"].loc["x", "y"].to_numpy().mean()


def test_loewner_order():
    one = np.eye(2)
    assert [loewner(one, other)[0] for other in (one, one + 1, one / 2)] == ["equal", "after", "before"]
    assert loewner(one, np.diag([4, 0])) == ("neither", 0.75)


def test_bad_input_is_named(data):
    sdata, options = data
    for bad, message in (
        ({"table_key": "x"}, "tl.sparcle"),
        ({"groupby": "x"}, "groupby"),
        ({"type_column": "x"}, "no column"),
    ):
        with pytest.raises(ValueError, match=message):
            sf.metrics.compare_proportions(sdata, **options | bad)
