"""The clusters of the published Sparcle, and a Gaussian for each."""

import numpy as np

from spotfield._core.vectors.clustering import phenograph
from spotfield._core.vectors.groups import merge_greedily

MAX_RANK = 48
_FEWEST_AXES = 10
_PHENOGRAPH_NEIGHBORS = 30
_MAX_MIXTURE_COMPONENTS = 30
# On more axes the noise in each component's moments outweighs the signal, and the mixture collapses.
_MIXTURE_AXES = 20
# In standard deviations. The halves of one Gaussian lie 2.7 apart, and more if the cut was chosen among many axes.
_LEAST_SEPARATION = 3.5


def cluster_scores(scores: np.ndarray, n_genes: int, clustering: str, rng: np.random.Generator) -> np.ndarray:
    """Labels from 0, for cells on the principal axes of `n_genes` z-scored genes."""
    if len(scores) < 3 or not scores.any():
        return np.zeros(len(scores), np.int32)
    # Noise alone gives axes with variances up to the Marchenko-Pastur edge.
    n_telling = np.count_nonzero(scores.var(axis=0) > (1 + np.sqrt(n_genes / len(scores))) ** 2)
    scores = np.ascontiguousarray(scores[:, : max(n_telling, _FEWEST_AXES)])
    if clustering == "phenograph":
        labels = phenograph(scores, n_neighbors=_PHENOGRAPH_NEIGHBORS, rng=rng)
    else:
        labels = _dirichlet_process(scores[:, :_MIXTURE_AXES], rng)
    return _join_overlapping(scores, np.unique(labels, return_inverse=True)[1])


def _join_overlapping(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A mock cell would choose between the parts of one type by chance, and send its molecule past the true cell."""

    def overlap(labels: np.ndarray) -> np.ndarray:
        means, covariances = fit_gaussians(scores, labels, labels.max() + 1)
        steps = means[:, None] - means
        scaled = np.linalg.solve((covariances[:, None] + covariances) / 2, steps[..., None])[..., 0]
        return -(steps * scaled).sum(axis=-1)

    return merge_greedily(labels, overlap, -(_LEAST_SEPARATION**2))


def _dirichlet_process(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    import warnings

    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import BayesianGaussianMixture

    mixture = BayesianGaussianMixture(
        n_components=min(_MAX_MIXTURE_COMPONENTS, max(len(scores) // 10, 1)),
        covariance_type="diag",
        covariance_prior=scores.var(axis=0) + 1e-3,
        weight_concentration_prior_type="dirichlet_process",
        max_iter=60,
        random_state=int(rng.integers(2**31)),
    )
    with warnings.catch_warnings():
        # Labels settle long before the bound does, and each iteration of Sparcle clusters afresh.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return mixture.fit_predict(scores)


def fit_gaussians(scores: np.ndarray, labels: np.ndarray, n_clusters: int) -> tuple[np.ndarray, np.ndarray]:
    """Shrink each covariance to the pooled one, by as many pseudo-cells as the cluster has cells and axes.

    A mock cell is smoother than a cell, so with little shrinkage the tightest cluster would win them all.
    A cluster with no cells has a mean of NaN.
    """
    rank = scores.shape[1]
    sizes = np.bincount(labels, minlength=n_clusters)
    means, scatter = np.full((n_clusters, rank), np.nan), np.zeros((n_clusters, rank, rank))
    for cluster in np.flatnonzero(sizes):
        members = scores[labels == cluster]
        means[cluster] = members.mean(axis=0)
        scatter[cluster] = (members - means[cluster]).T @ (members - means[cluster])
    pooled = (scatter.sum(axis=0) + rank * np.eye(rank)) / (len(scores) + rank)
    pseudo_cells = (sizes + rank)[:, None, None]
    return means, (scatter + pseudo_cells * pooled) / (sizes[:, None, None] + pseudo_cells)
