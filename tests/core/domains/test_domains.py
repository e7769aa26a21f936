import numpy as np
import pandas as pd
import pytest
import spatialdata
from class_maps import scatter_cells, with_map
from scipy import ndimage
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score
from spatialdata.transformations import Affine, Scale, get_transformation

import spotfield as sf
from spotfield._core.domains.composition_bins import count_bins, windows

Y, X = np.indices((420, 400))
LAYERS = (Y + 20 * np.sin(X / 90) + 20).astype(int) // 70 % 5
BLOBS = (np.hypot(Y - 110, X - 120) < 80) + 2 * (np.hypot(Y - 300, X - 280) < 90)


@pytest.fixture(scope="module")
def layers():
    return scatter_cells(LAYERS)


def found(classes, **options):
    sdata = with_map(classes)
    sf.tl.domains(sdata, **options)
    return sdata["domains"].to_numpy()


def agreement(truth, domains, classes):
    return adjusted_rand_score(truth[classes > 0][::7], domains[classes > 0][::7])


@pytest.mark.parametrize(("shape", "pixel_size"), [((47, 61), (1, 1)), ((12, 20, 31), (2, 1, 1))])
def test_windows_are_direct_sums(shape, pixel_size):
    rng = np.random.default_rng(0)
    classes = (rng.integers(1, 4, shape) * (rng.random(shape) < 0.05)).astype(np.uint8)
    bins = count_bins(classes, 3, pixel_size, 4).closed(5)
    rows = np.flatnonzero(rng.random(len(bins)) < 0.5)
    pixels = np.argwhere(classes.reshape(-1, *shape[-2:])) // bins.pixels
    near = np.linalg.norm((bins.positions[rows, None] - pixels) * 4, axis=2) <= 9
    expected = near.astype(int) @ np.eye(4)[classes[classes > 0]][:, 1:]
    np.testing.assert_array_equal(np.vstack([counts for _, counts in windows(bins, 9, rows)]), expected)


def test_paper_flavor_is_ward_linkage_of_windows():
    classes = np.random.default_rng(0).integers(1, 4, (150, 200)).astype(np.uint8)
    classes[:60, :90] = np.minimum(classes[:60, :90], 2)
    centres = np.argwhere(np.ones((15, 20))) * 10
    counts = np.eye(4)[classes].reshape(15, 10, 20, 10, 4).sum(axis=(1, 3)).reshape(-1, 4)
    sums = (np.linalg.norm(centres[:, None] - centres, axis=2) <= 30) @ counts
    expected = fcluster(linkage(sums / sums.sum(axis=1, keepdims=True), "ward"), 5, "maxclust")
    domains = found(classes, flavor="paper", radius=30, n_domains=5)
    assert adjusted_rand_score(expected, domains[tuple(centres.T)]) == 1


def test_thin_layers_beat_the_paper(layers):
    refined = agreement(LAYERS, found(layers, n_domains=5), layers)
    assert refined > max(0.75, agreement(LAYERS, found(layers, n_domains=5, flavor="paper"), layers))
    assert found(layers).max() == 5


def test_blobs_and_uniform_tissue_get_their_number():
    classes = scatter_cells(BLOBS)
    domains = found(classes)
    assert domains.max() == 3
    assert agreement(BLOBS, domains, classes) > 0.75
    assert found(scatter_cells(0 * BLOBS, share=0)).max() == 1


def test_a_dense_layer_does_not_spread_into_sparse_tissue():
    band = np.abs(Y - 200) < 35
    classes = np.where(band, scatter_cells(band * 1, share=0.9, spacing=8), scatter_cells(band * 0, spacing=35))
    domains = found(classes.astype(np.uint8))
    assert domains.max() == 2
    assert 60 < np.mean((domains == domains[200, 200]).sum(axis=0)) < 130


@pytest.mark.parametrize("flavor", ["refined", "paper"])
def test_layers_along_z(flavor):
    truth = np.indices((60, 40, 40))[0] // 30
    classes = scatter_cells(truth, spacing=8)
    sdata = with_map(classes, transformation=Scale([4, 2, 2], ("z", "y", "x")))
    sf.tl.domains(sdata, n_domains=2, radius=50, flavor=flavor)
    assert agreement(truth, sdata["domains"].to_numpy(), classes) > 0.7
    assert sdata["domains_table"].obs["cell_area"].sum() == pytest.approx(16 * np.count_nonzero(classes))


@pytest.mark.parametrize("flavor", ["refined", "paper"])
@pytest.mark.parametrize("shape", [(1, 1), (9, 100), (100, 100), (3, 30, 30)])
@pytest.mark.parametrize("n_domains", [None, 3])
def test_tiny_tissue_of_one_type_is_one_domain(shape, flavor, n_domains):
    assert (found(np.ones(shape, np.uint8), flavor=flavor, n_domains=n_domains) == 1).all()


@pytest.mark.parametrize("n_domains", [1, 2, 9])
def test_the_number_asked_for_is_given(layers, n_domains):
    assert set(np.unique(found(layers[:150, :150], n_domains=n_domains))) - {0} == set(range(1, n_domains + 1))


def test_tissue_between_cells_is_labelled_and_empty_space_is_not(layers):
    classes = np.pad(layers, 150)
    classes[280:440, 280:440] = 0
    domains, distance = found(classes), ndimage.distance_transform_edt(classes == 0)
    assert domains[classes > 0].all()
    assert domains[170:260, 170:530].all()
    assert not domains[distance > 40].any()
    np.testing.assert_array_equal(found(classes, flavor="paper") > 0, classes > 0)


def test_merging_all_or_only_touching_domains():
    classes = scatter_cells(0 * Y[:, :200], share=0.9)
    other = np.where(classes == 3, 1, np.where(classes > 0, np.minimum(classes, 3), 0)).astype(np.uint8)
    other[(classes == 2) & (Y[:, :200] % 3 == 0)] = 1
    apart = np.hstack([classes, np.zeros((420, 300), np.uint8), other])
    options = {"flavor": "paper", "n_domains": 2}
    assert found(apart, **options, merge_touching_above=0.5).max() == 2
    assert found(apart, **options, merge_above=0.5).max() == 1
    assert found(np.hstack([classes, other]), **options, merge_touching_above=0.5).max() == 1


def test_table_is_the_tally_of_the_two_maps(layers):
    sdata = with_map(layers)
    sf.tl.domains(sdata)
    tally = pd.crosstab(sdata["domains"].to_numpy()[layers > 0], layers[layers > 0])
    np.testing.assert_allclose(sf.get.domain_composition(sdata, normalize=None), tally)
    np.testing.assert_allclose(sdata["domains_table"].X, tally.div(tally.sum(axis=1), axis=0))
    np.testing.assert_allclose(sf.get.domain_composition(sdata, normalize="cell_type"), tally / tally.sum())


def test_a_users_labels_scale_and_rotation_change_nothing(layers):
    expected = found(layers)
    odd = np.append(-1, np.arange(1, 11) * 10**7)[layers].repeat(2, axis=0).repeat(2, axis=1)
    turn = Affine([[0.3, -0.4, 7], [0.4, 0.3, -9], [0, 0, 1]], ("x", "y"), ("x", "y"))
    sdata = with_map(odd, {label * 10**7: f"t{label}" for label in range(1, 11)}, turn)
    sf.tl.domains(sdata)
    assert agreement(expected, sdata["domains"].to_numpy()[::2, ::2], layers) > 0.95
    matrix = get_transformation(sdata["domains"]).to_affine_matrix(("x", "y"), ("x", "y"))
    np.testing.assert_allclose(matrix, turn.matrix, atol=1e-9)
    in_pixels = with_map(layers.repeat(2, axis=0).repeat(2, axis=1))
    sf.tl.domains(in_pixels, pixel_size=0.5)
    np.testing.assert_array_equal(in_pixels["domains"], sdata["domains"])


def test_samples_share_domains_and_their_curation(layers):
    sdata = with_map(layers, key="a_cell_types")
    with_map(
        11 - layers[::-1] - 11 * (layers[::-1] == 0),
        {11 - i: f"t{i}" for i in range(1, 11)},
        key="b_cell_types",
        sdata=sdata,
    )
    sf.tl.domains(sdata, labels_key=["a_cell_types", "b_cell_types"], n_domains=5)
    assert np.mean(sdata["a_domains"].to_numpy() == sdata["b_domains"].to_numpy()[::-1]) > 0.95
    sf.tl.curate_domains(sdata, domains_key="a_domains", rename={1: "L2/3"})
    a, b = sdata["a_domains_table"], sdata["b_domains_table"]
    assert list(b.obs["domain"]) == ["L2/3", "2", "3", "4", "5"]
    assert list(a.uns["domain_colors"]) == list(b.uns["domain_colors"])


def test_curation_adds_up_and_is_undone_after_reopening_and_cropping(layers, tmp_path):
    sdata = with_map(layers)
    sf.tl.domains(sdata, n_domains=5)
    original, areas = sdata["domains"].to_numpy(), sf.get.domain_composition(sdata, normalize=None)
    sf.tl.curate_domains(sdata, merge=[[1, 3]], drop=2)
    sf.tl.curate_domains(sdata, rename={"1": "$a_b$"})
    np.testing.assert_array_equal(sdata["domains"], np.array([0, 1, 0, 1, 2, 3])[original])
    merged = sf.get.domain_composition(sdata, normalize=None)
    assert list(merged.index) == ["$a_b$", "4", "5"]
    np.testing.assert_allclose(merged.iloc[0], areas.loc["1"] + areas.loc["3"])
    for bad, message in (({"drop": "9"}, "no domain '9'"), ({"drop": ["$a_b$", 4, 5]}, "every domain")):
        with pytest.raises(ValueError, match=message):
            sf.tl.curate_domains(sdata, **bad)

    sdata.write(tmp_path / "s.zarr")
    reopened = spatialdata.read_zarr(tmp_path / "s.zarr")
    crop = spatialdata.bounding_box_query(reopened, ("x", "y"), [30, 100], [200, 190], "global")
    for one, expected in ((reopened, original), (crop, original[100:190, 30:200])):
        sf.tl.curate_domains(one, reset=True)
        np.testing.assert_array_equal(one["domains"], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": 0}, "radius"),
        ({"step": 500}, "gaps"),
        ({"n_domains": 2.5}, "whole number"),
        ({"flavor": "best"}, "flavor"),
        ({"merge_above": 80}, "correlation"),
        ({"labels_key": "absent"}, "map_cell_types"),
        ({"key_added": "cell_types"}, "did not make"),
        ({"key_added": ["a", "b"]}, "one distinct name"),
        ({}, "No pixel"),
    ],
)
def test_bad_input_changes_nothing(options, message):
    sdata = with_map(np.zeros((20, 20), np.uint8), {1: "a"})
    with pytest.raises(ValueError, match=message):
        sf.tl.domains(sdata, **options)
    assert list(sdata.labels) == ["cell_types"]


def test_neighborhoods_match_direct_discs(layers):
    classes = layers[::2, :200:2]
    shares = sf.get.type_neighborhoods(with_map(classes), radius=25, enrichment=False)
    centres = np.argwhere(classes == 1)
    pixels, types = np.argwhere(classes), np.eye(10)[classes[classes > 0] - 1]
    counts = (cdist(centres, pixels) <= 25) @ types
    np.testing.assert_allclose(shares.loc["t1"], (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0), atol=0.01)
    enrichment = sf.get.type_neighborhoods(with_map(classes), radius=25)
    assert enrichment.loc["t1", "t2"] > 0.5 > 0 > enrichment.loc["t1", "t7"]


def test_osmfish_regions(data_dir):
    stored = np.load(data_dir / "osmfish" / "celltype_map_1um.npz")
    cells = pd.read_csv(data_dir / "osmfish" / "cells.csv").query("Valid == 1")
    at = (1624 - 0.065 * cells["X"]).astype(int).clip(0), (3308 - 0.065 * cells["Y"]).astype(int)
    assert adjusted_rand_score(cells["Region"], found(stored["labels"] + 1, n_domains=11)[at]) > 0.74
    assert adjusted_rand_score(cells["Region"], found(stored["labels"] + 1)[at]) > 0.68


def test_domains_stay_off_glass_with_debris_and_out_of_a_cavity():
    rng = np.random.default_rng(0)
    y, x = np.indices((500, 900))
    tissue = (x < 500) & (np.hypot(x - 250, y - 250) > 110)
    specks = np.kron(rng.random((125, 225)) < 0.02, np.ones((4, 4), bool))
    specks &= (x > 500) | np.kron(rng.random((125, 225)) < 0.5, np.ones((4, 4), bool))
    classes = np.kron(rng.integers(1, 4, (50, 90)), np.ones((10, 10), int)) * (tissue | specks)
    sdata = with_map(classes.astype(np.uint8))
    sf.tl.domains(sdata)
    inside = sdata["domains"].to_numpy() > 0
    assert inside[tissue].mean() > 0.999
    assert not inside[(x > 560) | (np.hypot(x - 250, y - 250) < 50)].any()
