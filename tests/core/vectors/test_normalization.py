from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from spotfield._core.vectors.kernel_regression import sheather_jones
from spotfield._core.vectors.normalization import Normalization, fit_normalization


@pytest.mark.parametrize("kind", ["counts", "fractional"])
def test_residuals_match_r(kind):
    folder = Path(__file__).parents[2] / "data" / "sctransform"
    counts = sparse.csr_array(pd.read_csv(folder / f"{kind}.csv.gz", index_col=0).to_numpy())
    expected = pd.read_csv(folder / f"{kind}_residuals.csv.gz", index_col=0)
    residuals = pd.DataFrame(fit_normalization(counts).apply(counts), expected.index, expected.columns)
    assert residuals.corrwith(expected).min() > 0.9999
    assert (residuals - expected).abs().max().max() < 0.2


def test_recovers_a_negative_binomial_and_flattens_its_variance():
    rng = np.random.default_rng(0)
    mu = rng.lognormal(0, 0.5, (1500, 1)) * rng.lognormal(0.5, 1, 300)
    counts = rng.negative_binomial(5, 5 / (5 + mu))
    model = fit_normalization(sparse.csr_array(counts))
    assert np.median(model.slope) == pytest.approx(np.log(10), rel=0.03)
    assert np.median(model.theta) == pytest.approx(5, rel=0.2)
    assert np.median(model.apply(counts).var(axis=0)) == pytest.approx(1, abs=0.1)


def test_bandwidth_is_near_the_optimum_for_a_normal_sample():
    x = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    assert sheather_jones(x) == pytest.approx(1.059 * 2000**-0.2, rel=0.08)


@pytest.mark.parametrize("seed", range(60))
def test_every_gene_gets_finite_parameters(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_genes = rng.choice([1, 3, 31, 200]), rng.choice([1, 2, 5, 10, 14, 60])
    mu = rng.lognormal(0, rng.choice([0, 2]), (n_rows, 1)) * rng.lognormal(0, rng.choice([0, 3]), n_genes)
    counts = rng.poisson(mu) * rng.choice([1, 1, 0.02, 1e4])
    counts[0, 0] += 1
    counts[:, 1:2] = 0
    model = fit_normalization(sparse.csr_array(counts), rng=seed)
    assert np.isfinite([model.intercept, model.slope, model.theta]).all()
    assert model.theta.shape == (n_genes,)
    assert (model.theta > 0).all()
    for factor in (1e-6, 1, 1e6):
        residuals = model.apply(counts * factor)
        assert residuals.dtype == np.float32
        assert np.abs(residuals).max() <= model.clip * 1.001
        assert not residuals[counts.sum(axis=1) == 0].any()


@pytest.mark.parametrize("method", ["sctransform", "log"])
def test_a_stored_model_applies_its_formula_to_new_rows(method):
    rng = np.random.default_rng(1)
    counts = rng.poisson(rng.lognormal(0, 0.5, (4000, 1)) * rng.lognormal(0, 1, 80))
    model = Normalization.from_dict(fit_normalization(sparse.csr_array(counts[:500]), method).to_dict())
    totals = counts.sum(axis=1, keepdims=True) + 7.0
    mu = np.exp(model.intercept + model.slope * np.log10(totals))
    expected = ((counts - mu) / np.sqrt(mu + mu**2 / model.theta)).clip(-(500**0.5), 500**0.5)
    if method == "log":
        expected = np.log1p(counts / totals * np.median(counts[:500].sum(axis=1)))
    np.testing.assert_allclose(model.apply(sparse.csr_array(counts), totals[:, 0]), expected, atol=1e-4)


@pytest.mark.parametrize(("value", "message"), [(-1, "raw counts"), (np.nan, "raw counts"), (0, "every vector")])
def test_refuses_what_is_not_counts(value, message):
    with pytest.raises(ValueError, match=message):
        fit_normalization(np.full((3, 3), value, float))
