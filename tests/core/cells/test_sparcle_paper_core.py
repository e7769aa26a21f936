import numpy as np
import pytest
from scipy import sparse, special, stats
from sklearn.metrics import adjusted_rand_score

from spotfield._core.paper import sparcle as sparcle_paper
from spotfield._core.paper.sparcle import assign_molecules, fit_clusters


def tissue(ndim=2, n_genes=12, seed=0):
    rng = np.random.default_rng(seed)
    centroids = rng.uniform(0, [250, 250, 20][:ndim], (150, ndim)) - 100
    types = rng.integers(3, size=150)
    profiles = rng.dirichlet(np.full(n_genes, 0.3), 3)
    cells = np.repeat(np.arange(150), rng.integers(40, 120, 150))
    genes = (rng.random((len(cells), 1)) > profiles[types[cells]].cumsum(axis=1)).sum(axis=1).clip(0, n_genes - 1)
    # Whole numbers give coincident molecules and ties.
    coordinates = np.rint(centroids[cells] + rng.normal(0, 4, (len(cells), ndim)))
    inside = rng.random(len(cells)) < 0.7
    counts = sparse.csr_matrix((np.ones(inside.sum(), int), (cells[inside], genes[inside])), (150, n_genes))
    return coordinates, genes, ~inside, np.rint(centroids), types, counts


@pytest.mark.parametrize(("ndim", "weighted"), [(2, True), (2, False), (3, True)])
def test_agrees_with_scipy_gaussians_on_the_genes(ndim, weighted):
    coordinates, genes, dangling, centroids, types, counts = tissue(ndim)
    weights = np.random.default_rng(1).integers(1, 4, len(genes))
    decided = np.flatnonzero(dangling)[::15]
    model = fit_clusters(counts, labels=types)
    chosen, probability = assign_molecules(
        coordinates, genes, decided, centroids, types, model, weights=weights, radius=12, reach=9, weighted=weighted
    )

    shares = counts.toarray() / counts.toarray().sum(axis=1, keepdims=True)
    scaled = stats.zscore(shares)
    groups = [scaled[types == k] for k in range(3)]
    scatter = [np.cov(group.T, bias=True) * len(group) for group in groups]
    pooled = (sum(scatter) + 12 * np.eye(12)) / (150 + 12)
    gaussians = [
        stats.multivariate_normal(group.mean(axis=0), (own + (len(group) + 12) * pooled) / (2 * len(group) + 12))
        for group, own in zip(groups, scatter, strict=True)
    ]
    for molecule, cell, found in zip(decided, chosen, probability, strict=True):
        distance = np.linalg.norm(coordinates - coordinates[molecule], axis=1)
        mock = np.bincount(genes, weights * (distance <= 12) / (np.maximum(distance, 0.25) if weighted else 1))
        mock = (mock / mock.sum() - shares.mean(axis=0)) / shares.std(axis=0)
        posterior = special.softmax([gaussian.logpdf(mock) for gaussian in gaussians])
        away = np.where(types == posterior.argmax(), np.linalg.norm(centroids - coordinates[molecule], axis=1), np.inf)
        assert found == pytest.approx(posterior.max(), abs=0.01)
        assert cell == (away.argmin() if away.min() <= 9 else -1)
    assert 0.3 < np.mean(chosen >= 0) < 1


def test_a_tile_in_any_order_gives_the_whole_slide_answer():
    coordinates, genes, dangling, centroids, types, counts = tissue()
    model = fit_clusters(counts, labels=types)
    whole = assign_molecules(coordinates, genes, dangling, centroids, types, model)
    tile = np.random.default_rng(0).permutation(np.flatnonzero((coordinates > -16.5).all(axis=1)))
    cells = np.flatnonzero((centroids > -16.5).all(axis=1))
    own = dangling[tile] & (coordinates[tile] >= 0).all(axis=1)
    chosen, probability = assign_molecules(coordinates[tile], genes[tile], own, centroids[cells], types[cells], model)
    rows = np.searchsorted(np.flatnonzero(dangling), tile[own])
    np.testing.assert_array_equal(np.append(cells, -1)[chosen], whole[0][rows])
    np.testing.assert_array_equal(probability, whole[1][rows])


@pytest.mark.parametrize(("clustering", "n_genes"), [("phenograph", 12), ("dpmm", 12), ("phenograph", 600)])
def test_clustering_finds_the_types_beyond_its_sample(clustering, n_genes, monkeypatch):
    monkeypatch.setattr(sparcle_paper, "_MAX_CELLS", 100)
    *_, types, counts = tissue(n_genes=n_genes)
    model = fit_clusters(sparse.vstack([counts, sparse.csr_matrix((1, n_genes))], "csr"), clustering=clustering)
    assert model.clusters[-1] == -1
    assert adjusted_rand_score(types, model.clusters[:-1]) > 0.7
    assert model.covariances.shape[1] == min(n_genes, 48)


@pytest.mark.parametrize("n_cells", [1, 40])
def test_identical_cells_are_one_cluster(n_cells):
    model = fit_clusters(sparse.csr_matrix(np.tile([3, 1], (n_cells, 1))))
    chosen, probability = assign_molecules(np.array([[1.0, 1], [90, 9]]), [0, 1], [0, 1], np.zeros((1, 2)), [0], model)
    assert chosen.tolist() == [0, -1]
    assert probability.tolist() == [1, 1]


def test_one_noisy_type_is_not_split():
    counts = np.random.default_rng(0).multinomial(60, np.full(80, 1 / 80), 800)
    assert not fit_clusters(sparse.csr_matrix(counts)).clusters.any()
