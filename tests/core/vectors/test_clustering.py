import random

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from spotfield._core.vectors.clustering import cluster_vectors, diverse_sample, medoid_outliers, merge_correlated
from spotfield._core.vectors.neighbors import embed, shared_neighbor_graph


def labels_of(vectors, **options):
    return cluster_vectors(vectors, **options)[0]


def blobs(sizes, n_genes=20, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return rng.normal(size=(len(sizes), n_genes))[truth] + rng.normal(0, noise, (len(truth), n_genes)), truth


@pytest.mark.parametrize("metric", ["correlation", "euclidean"])
def test_graph_is_the_pruned_jaccard_similarity_of_neighbourhoods(metric):
    vectors, _ = blobs([60, 40], noise=1)
    sets = [set(row) for row in cdist(vectors, vectors, metric).argsort(axis=1)[:, :15]]
    expected = np.triu([[len(a & b) / len(a | b) for b in sets] for a in sets], 1)
    graph = shared_neighbor_graph(embed(vectors, metric=metric, rng=np.random.default_rng(0)), 15)
    np.testing.assert_allclose(graph.toarray(), np.where(expected < 1 / 15, 0, expected), rtol=1e-6)


@pytest.mark.parametrize("method", ["louvain", "leiden", "dbscan", "hdbscan"])
@pytest.mark.parametrize("n_genes", [20, 200])
def test_finds_types_and_numbers_them_by_size(method, n_genes):
    vectors, truth = blobs([120, 80, 50, 30], n_genes)
    assert np.mean(labels_of(vectors, method=method, resolution=0.5) == truth) > 0.98


def test_optics_and_dbscan_with_a_given_radius():
    vectors, truth = blobs([60, 40, 30])
    assert np.mean(labels_of(vectors, method="optics") == truth) > 0.9
    assert np.mean(labels_of(vectors, method="dbscan", eps=0.2) == truth) > 0.98
    assert (labels_of(vectors, method="dbscan", eps=1e-4) == -1).all()


def test_subclustering_finds_a_type_that_louvain_hides():
    vectors, truth = blobs([300, 12])
    options = {"resolution": 0.05, "n_neighbors": 40}
    assert labels_of(vectors, **options).max() == 0
    np.testing.assert_array_equal(labels_of(vectors, subcluster=True, **options), truth)


def test_merging_undoes_overclustering():
    vectors, truth = blobs([200, 150, 100])
    assert labels_of(vectors, resolution=4).max() > 5
    assert adjusted_rand_score(labels_of(vectors, resolution=4, merge_above=0.8), truth) > 0.97
    assert merge_correlated(vectors, np.where(truth == 2, -1, truth), -1).tolist() == (-1 * (truth == 2)).tolist()


def test_a_bounded_sample_keeps_a_rare_type():
    vectors, truth = blobs([6000, 4000, 30])
    sample = diverse_sample(vectors, 1000, np.random.default_rng(0))
    assert len(set(sample)) == 1000
    assert (truth[sample] == 2).sum() >= 8  # a uniform sample would hold three
    labels = labels_of(vectors, max_vectors=2000, resolution=0.3, n_neighbors=10)
    np.testing.assert_array_equal(labels, truth)


def test_same_labels_for_any_thread_count_and_igraph_is_left_as_found():
    import igraph

    vectors, _ = blobs([200, 200], 120, noise=4)
    with threadpool_limits(1):
        serial = labels_of(vectors, rng=3)
    with threadpool_limits(2):
        np.testing.assert_array_equal(labels_of(vectors, rng=3), serial)
    graphs = []
    for _ in range(2):
        random.seed(0)
        graphs.append(igraph.Graph.Erdos_Renyi(20, 0.3).get_edgelist())
    assert graphs[0] == graphs[1]


def test_outliers_are_far_from_the_medoid():
    vectors, truth = blobs([50, 40], noise=1)
    truth[:3] = -1
    expected = truth < 0
    for label in (0, 1):
        correlation = np.corrcoef(vectors[truth == label])
        expected[truth == label] = correlation[correlation.sum(axis=1).argmax()] < 0.4
    assert 3 < expected.sum() < 80
    np.testing.assert_array_equal(medoid_outliers(vectors, truth, 0.4), expected)
    assert medoid_outliers(vectors, truth.clip(0), 0.999).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("method", ["louvain", "leiden", "dbscan", "hdbscan", "optics"])
@pytest.mark.parametrize("shape", [(0, 5), (1, 5), (2, 60), (40, 1), (40, 2)])
def test_tiny_and_repetitive_input(method, shape):
    vectors = np.random.default_rng(0).integers(0, 2, shape).astype(float)
    labels = labels_of(vectors, method=method, subcluster=True, merge_above=0.9)
    assert labels.shape == shape[:1]
    assert (np.diff(np.bincount(labels[labels >= 0])) <= 0).all()
