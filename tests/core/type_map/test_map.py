import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import as_sdata, pixel_centres, values_under
from numba import njit
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

import spotfield as sf
from spotfield._core.runtime import simd


class Tissue:
    def __init__(self, **options):
        self.simulated = sf.datasets.simulate(**options)
        self.molecules = self.simulated["transcripts"].compute()
        self.axes = [axis for axis in "xyz" if axis in self.molecules]
        truth = self.simulated["truth"]
        self.signatures = truth.varm["signatures"].T
        inside = self.molecules[self.molecules["cell_at"] > 0]
        self.places = inside[self.axes].to_numpy(float)
        self.types = truth.obs["cell_type"].to_numpy()[inside["cell_at"] - 1].astype(str)

    def fresh(self):
        return as_sdata(self.molecules[[*self.axes, "gene"]])

    def mapped(self, signatures=None, **options):
        sdata = self.fresh()
        sf.pp.density(sdata, ndim=len(self.axes))
        sf.tl.map_cell_types(sdata, signatures=self.signatures if signatures is None else signatures, **options)
        return sdata

    def found(self, sdata):
        names = np.array(["", *sdata["cell_types_table"].obs["cell_type"]])
        return names[values_under(sdata["cell_types"], self.places)]

    def accuracy(self, sdata):
        return (self.found(sdata) == self.types).mean()

    def matched_accuracy(self, sdata):
        table = pd.crosstab(self.found(sdata), self.types).drop(index="", errors="ignore").to_numpy()
        return table[linear_sum_assignment(-table)].sum() / len(self.types)


@pytest.fixture(scope="module")
def tissue():
    return Tissue(size=700, n_genes=300, n_types=10, rare_share=0.005, rng=11)


@pytest.fixture(scope="module")
def guided(tissue):
    return tissue.mapped()


@njit
def exp_and_log(values, result):
    for at in range(0, len(values), simd.LANES):
        simd.store(result[0], at, simd.exp(simd.load(values, at)))
        simd.store(result[1], at, simd.log(simd.load(result[0], at)))


def test_vector_exp_and_log_agree_with_numpy():
    values = np.random.default_rng(0).uniform(-30, 30, 4096).astype(np.float32)
    result = np.empty((2, len(values)), np.float32)
    exp_and_log(values, result)
    np.testing.assert_allclose(result[0], np.exp(values), rtol=1e-5)
    np.testing.assert_allclose(result[1], values, atol=2e-5)


@pytest.mark.parametrize(
    ("method", "ndim", "n_shared"), [("sctransform", 2, 40), ("log", 2, 40), ("sctransform", 3, 25)]
)
def test_correlation_map_is_the_dense_one(method, ndim, n_shared):
    small = Tissue(size=110, n_genes=40, n_types=6, ndim=ndim, thickness=6, rng=3)
    sdata = small.fresh()
    sf.pp.vector_field(sdata, bandwidth=2.5, ndim=ndim)
    sf.pp.local_maxima(sdata)
    sf.pp.normalize(sdata, method=method)
    sf.tl.map_cell_types(sdata, signatures=small.signatures.iloc[:, :n_shared], method="correlation")

    record = sdata["maxima_table"].uns["spotfield"]
    model, field = record["model"]["normalization"], sdata["vector_field"].to_numpy()
    foreground = field.sum(axis=0) > record["params"]["total_threshold"]
    counts = field[:, foreground].T.astype(float) * (4 * np.pi * 2.5**2) ** (ndim / 2)
    totals = counts.sum(axis=1, keepdims=True)
    mu = np.exp(model["intercept"] + model["slope"] * np.log10(totals))
    vectors = ((counts - mu) / np.sqrt(mu + mu**2 / model["theta"])).clip(-model["clip"], model["clip"])
    vectors = (np.log1p(counts / totals * model["target"]) if method == "log" else vectors)[:, :n_shared]

    def z_scores(rows):
        return (rows - rows.mean(axis=1, keepdims=True)) / rows.std(axis=1, keepdims=True)

    correlations = z_scores(vectors) @ z_scores(sdata["cell_types_table"].X).T / n_shared
    labels = sdata["cell_types"].to_numpy()
    assert (labels[foreground] == correlations.argmax(axis=1) + 1).mean() > 0.999
    assert (labels[~foreground] == 0).mean() > 0.999
    difference = sdata["cell_types_score"].to_numpy()[0][foreground] - correlations.max(axis=1)
    assert np.quantile(np.abs(difference), 0.999) < 1e-3


def test_one_pass_is_as_right_as_the_plain_likelihood(tissue):
    sdata = tissue.mapped(sharpen=False, fit_reference=False)
    x, y = tissue.molecules[["x", "y"]].to_numpy().astype(int).T
    mixed = 0.8 * tissue.signatures + 0.2 * tissue.molecules["gene"].value_counts(normalize=True)
    layers = np.zeros((701, 701, len(mixed)))
    np.add.at(layers, (y, x), np.log(mixed).T.loc[tissue.molecules["gene"]].to_numpy())
    bandwidth = sdata["cell_types_table"].uns["spotfield"]["params"]["bandwidth"]
    plain = mixed.index.to_numpy()[ndimage.gaussian_filter(layers, bandwidth, axes=(0, 1)).argmax(axis=2)]
    plain = plain[tuple(tissue.places.astype(int).T[::-1])]
    assert (plain == tissue.found(sdata)).mean() > 0.9
    assert tissue.accuracy(sdata) > (plain == tissue.types).mean() - 0.01


def test_sharpening_removes_a_third_of_the_errors(tissue, guided):
    assert 1 - tissue.accuracy(guided) < 0.67 * (1 - tissue.accuracy(tissue.mapped(sharpen=False)))
    assert tissue.accuracy(guided) > 0.9


def test_background_stays_unlabelled(tissue, guided):
    cells = shapely.union_all(shapely.from_wkt(tissue.simulated["truth"].obs["outline"])).buffer(10)
    centres = pixel_centres(guided["cell_types"])
    far = ~shapely.contains_xy(cells, centres[..., 0], centres[..., 1]) & ((centres > 0) & (centres < 700)).all(axis=-1)
    labels = guided["cell_types"].to_numpy()
    assert far.sum() > 2000
    assert (labels[far] > 0).mean() < 0.05
    assert not guided["cell_types_score"].to_numpy()[0][labels == 0].any()
    np.testing.assert_array_equal(guided["cell_types_table"].obs["n_pixels"], np.bincount(labels.ravel())[1:])


@pytest.mark.parametrize(("sharpen", "most"), [(True, 0.05), (False, 0.08)])
def test_score_is_a_probability(tissue, sharpen, most):
    sdata = tissue.mapped(sharpen=sharpen)
    score, right = values_under(sdata["cell_types_score"], tissue.places), tissue.found(sdata) == tissue.types
    assert np.abs(np.bincount((score * 9.999).astype(int), score - right)).sum() / len(score) < most


def test_gene_efficiencies_are_recovered(tissue, guided):
    distortion = np.random.default_rng(0).lognormal(0, 1, 300)
    sdata = tissue.mapped(tissue.signatures * distortion)
    efficiencies = sdata["cell_types_table"].uns["spotfield"]["model"]["efficiencies"]
    assert np.corrcoef(np.log(efficiencies), np.log(distortion))[0, 1] < -0.98
    assert tissue.accuracy(sdata) > tissue.accuracy(guided) - 0.01


def test_types_that_the_reference_lacks_get_labels_of_their_own(tissue):
    family = tissue.signatures.index[[0, 3, 6]]
    found, lacking = tissue.found(tissue.mapped(tissue.signatures.drop(family))), np.isin(tissue.types, family)
    unknown = np.char.startswith(found, "unknown (gene_")
    assert unknown[lacking].mean() > 0.85
    assert unknown[~lacking].mean() < 0.03


def test_guided_map_in_3d():
    volume = Tissue(size=150, n_genes=100, n_types=6, ndim=3, thickness=20, density=3, rng=2)
    assert volume.accuracy(volume.mapped()) > 0.85


@pytest.mark.parametrize("pixel_size", [0.4, 3])
def test_other_pixel_sizes(tissue, pixel_size):
    sdata = tissue.fresh()
    sf.pp.density(sdata, pixel_size=pixel_size)
    sf.tl.map_cell_types(sdata, signatures=tissue.signatures)
    assert tissue.accuracy(sdata) > 0.84


def test_de_novo_finds_the_types_and_the_rare_one():
    tissue = Tissue(size=700, n_genes=300, n_types=10, rare_share=0.01, rng=11)
    sdata, guided = tissue.fresh(), tissue.mapped()
    sf.tl.ssam(sdata)
    assert 9 <= sdata["cell_types_table"].n_obs <= 11
    assert tissue.matched_accuracy(sdata) > tissue.accuracy(guided) - 0.04
    found, rare = tissue.found(sdata), tissue.types == tissue.signatures.index[-1]
    own = found == pd.Series(found[rare]).mode()[0]
    assert own[rare].mean() > 0.7
    assert rare[own].mean() > 0.4


@pytest.mark.parametrize("n_genes", [33, 300])
def test_one_type_yields_one(n_genes):
    sdata = Tissue(size=300, n_genes=n_genes, n_types=1, rng=5).fresh()
    sf.tl.ssam(sdata)
    assert sdata["cell_types_table"].n_obs == 1


def test_bursts_of_rare_genes_do_not_merge_the_types():
    sdata = Tissue(size=400, n_genes=5000, n_types=3, density=2, rare_share=0, rng=1).fresh()
    sf.tl.ssam(sdata)
    assert sdata["cell_types_table"].n_obs == 3


def test_paper_flavor_has_the_published_defaults(tissue):
    sdata = tissue.fresh()
    sf.tl.ssam(sdata, flavor="paper")
    sampled, mapped = (sdata[f"{key}_table"].uns["spotfield"]["params"] for key in ("maxima", "cell_types"))
    assert (sampled["gene_threshold"], sampled["total_threshold"]) == (0.027, 0.04)
    assert (mapped["bandwidth"], mapped["method"]) == (2.5, "correlation")
    majority = pd.crosstab(tissue.found(sdata), tissue.types).max(axis=1).sum() / len(tissue.types)
    assert majority > 0.6


def test_held_out_bits_of_a_perfect_and_a_useless_map():
    rng = np.random.default_rng(0)
    molecules = pd.DataFrame(rng.uniform(0, 100, (20_000, 2)), columns=["x", "y"])
    sdata = as_sdata(molecules.assign(gene=np.where(molecules["x"] < 50, "left", "right")))
    perfect = sf.metrics.held_out_bits(sdata, labeller=lambda _, places: places[:, 0] < 50)
    useless = sf.metrics.held_out_bits(sdata, labeller=lambda _, places: places[:, 1] < 50)
    assert (perfect, useless) == pytest.approx((1, 0), abs=0.01)


@pytest.mark.parametrize("guided", [True, False])
def test_ca1_pyramidal_layer_is_one_arc(data_dir, guided):
    sdata = sf.datasets.ca1(data_dir / "ca1_iss")
    sf.tl.ssam(sdata, signatures=sf.datasets.ca1_reference(data_dir / "ca1_iss") if guided else None)
    types, labels = sdata["cell_types_table"].obs, sdata["cell_types"].to_numpy()
    choices = (
        [types["label"][types["cell_type"].str.startswith("PC.")]] if guided else types.nlargest(3, "n_pixels")["label"]
    )
    pieces = [ndimage.label(np.isin(labels, chosen))[0] for chosen in choices]
    assert max(columns.stop - columns.start for one in pieces for _, columns in ndimage.find_objects(one)) > 1800
