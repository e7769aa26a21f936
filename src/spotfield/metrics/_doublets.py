import numpy as np
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.runtime.checks import as_seed
from spotfield._elements.store.results import find

_MOST_VECTORS = 5_000
_MOST_GENES = 1_000
_FEWEST_VECTORS = 50


def doublet_rate(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    threshold: float | None = None,
    expected_rate: float = 0.05,
    rng: int | np.random.Generator | None = 0,
) -> float:
    """Estimate the share of the local maxima that mix two cell types, with Scrublet.

    The vectors are scaled to counts and passed to :func:`scanpy.pp.scrublet`. Of more than 5,000, a random sample is.

    Parameters
    ----------
    sdata
        An object with maxima from :func:`~spotfield.pp.local_maxima`.
    maxima_key
        The maxima.
    threshold
        The doublet score, from 0 to 1, above which a vector is called. By default, the dip between the two
        modes of the simulated doublets' scores.
    expected_rate
        Scrublet's prior for the rate.
    rng
        Seed or generator.

    Returns
    -------
    The share of the vectors that are called doublets.

    Examples
    --------
    >>> sf.metrics.doublet_rate(sdata)
    """
    result = find(sdata, maxima_key, "pp.local_maxima")
    if not 0 < expected_rate < 1 or not (threshold is None or 0 <= threshold <= 1):
        raise ValueError(
            f"`expected_rate` and `threshold` must lie between 0 and 1, not {expected_rate} and {threshold}."
        )
    seed, n_vectors = as_seed(rng), result.table.n_obs
    rows = np.sort(np.random.default_rng(seed).choice(n_vectors, min(n_vectors, _MOST_VECTORS), replace=False))
    counts = sparse.csr_array(result.table.X[rows] * result.params["count_scale"])
    counts = counts[:, _variable_genes(counts)]
    counts = counts[counts.count_nonzero(axis=1) > 0]
    if counts.shape[0] < _FEWEST_VECTORS or counts.shape[1] < 3:
        raise ValueError(
            f"Scrublet needs at least {_FEWEST_VECTORS} maxima and 3 genes; {result.key!r} has {counts.shape[0]} and "
            f"{counts.shape[1]}."
        )
    import scanpy as sc

    # Left to itself, scanpy keeps only a handful of a small panel's genes and then fails.
    observed = AnnData(counts)
    simulated = sc.pp.scrublet_simulate_doublets(observed, rng=seed)
    for vectors in (observed, simulated):
        sc.pp.normalize_total(vectors, target_sum=1e6)
    sc.pp.scrublet(
        observed,
        simulated,
        expected_doublet_rate=expected_rate,
        n_prin_comps=min(30, counts.shape[1] - 1),
        use_approx_neighbors=False,
        threshold=threshold,
        rng=seed,
        verbose=False,
    )
    if observed.uns["scrublet"].get("threshold") is None:
        raise ValueError("Scrublet found no dip in its simulated doublets' scores. Pass a `threshold`, such as 0.25.")
    return float(observed.obs["predicted_doublet"].mean())


def _variable_genes(counts: sparse.csr_array) -> np.ndarray:
    """The genes with the highest variance over mean, of those in at least three vectors."""
    mean, square = (values.mean(axis=0) for values in (counts, counts.power(2)))
    genes = np.flatnonzero((counts.count_nonzero(axis=0) >= 3) & (square > mean**2))
    return np.sort(genes[np.argsort(mean[genes] - square[genes] / mean[genes], kind="stable")[:_MOST_GENES]])
