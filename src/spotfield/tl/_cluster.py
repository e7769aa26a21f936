"""Clustering the sampled vectors."""

from typing import Any, Literal, get_args

import numpy as np
from spatialdata import SpatialData

from spotfield._core.runtime.checks import as_seed, check_choice, check_correlation, check_positive
from spotfield._core.signatures.discovery import discover_types, usual_min_bits
from spotfield._core.signatures.learning import likeliest
from spotfield._core.signatures.training_sample import Patches, learning_size, sample_patches
from spotfield._core.vectors.clustering import cluster_vectors, medoid_outliers, merge_correlated
from spotfield._core.vectors.groups import number_by_size
from spotfield._elements.maps.class_maps import colors_for
from spotfield._elements.maps.clusters import as_groups, forget_clusters
from spotfield._elements.maps.fields import fields_of
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import find
from spotfield._settings import logger

Method = Literal["mixture", "louvain", "leiden", "dbscan", "hdbscan", "optics"]


def cluster(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    method: Method | None = None,
    resolution: float | None = None,
    n_neighbors: int | None = None,
    subcluster: bool = False,
    merge_above: float | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    min_correlation: float | None = None,
    min_bits: float | None = None,
    rng: int | np.random.Generator = 0,
) -> None:
    """Find cell types among the sampled vectors.

    An option that the method does not use is refused.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.pp.normalize` has run.
    maxima_key
        The maxima.
    method
        ``"mixture"`` chooses the number of types itself and refines them on the molecules. ``"louvain"``, the paper's
        method, and ``"leiden"`` use the shared-neighbour graph of the normalised vectors; ``"dbscan"``,
        ``"hdbscan"`` and ``"optics"`` use their density. The default is ``"mixture"``, or ``"louvain"`` if
        `resolution` or `subcluster` is given.
    resolution
        For Louvain and Leiden, as in scanpy: higher gives more clusters. By default 1.
    n_neighbors
        The size of a neighbourhood in the graph, by default 20.
    subcluster
        Split each cluster with DBSCAN, to find rare types.
    merge_above
        Merge clusters whose centroids correlate above this.
    eps, min_samples
        The radius (one minus a correlation; by default from the data) and the least neighbourhood (10) of the density
        methods and of `subcluster`.
    min_correlation
        A vector that correlates less than this (0.6) with its cluster's medoid is an outlier. No cluster loses more
        than half of its vectors that way. Under ``"mixture"`` a vector is one if its type is less likely than not.
    min_bits
        For ``"mixture"``: a type stays if each of its molecules tells this many bits that no mixture of other types
        does. Higher gives fewer types. By default 0.004 for 33 genes, 0.008 for 300 and 0.019 for 5,000,
        or more where molecules are sparse or cells of one type vary.
    rng
        The seed.

    Returns
    -------
    Adds to ``maxima_table.obs`` the columns ``cluster``, numbered from the largest, ``outlier``, and ``cell_type``,
    which starts as a copy of ``cluster``.

    Examples
    --------
    >>> sf.tl.cluster(sdata)
    >>> sf.tl.cluster(sdata, method="louvain", resolution=2)
    """
    method = method or ("louvain" if resolution is not None or subcluster else "mixture")
    check_choice("method", method, get_args(Method))
    given = {"resolution": resolution, "n_neighbors": n_neighbors, "subcluster": subcluster or None, "eps": eps}
    given |= {"min_samples": min_samples, "min_correlation": min_correlation, "min_bits": min_bits}
    params = {**_options(method, given), "merge_above": merge_above}
    check_correlation(merge_above=merge_above, min_correlation=min_correlation)
    result, seed = find(sdata, maxima_key, "pp.local_maxima"), as_seed(rng)
    table = result.table
    if "normalize" not in result.stages or "normalized" not in table.layers:
        raise ValueError(f"{result.table_key!r} is not normalised. Run `pp.normalize` first.")
    normalized = np.asarray(table.layers["normalized"])
    if method == "mixture":
        labels, outliers, params["min_bits"] = _by_mixture(sdata, result, min_bits, seed)
        labels = number_by_size(labels if merge_above is None else merge_correlated(normalized, labels, merge_above))
    else:
        options = {name: value for name, value in params.items() if name != "min_correlation"}
        labels, used = cluster_vectors(normalized, method=method, rng=seed, **options)
        if labels.max() < 0:
            raise ValueError(f"{method!r} found only noise. Raise `eps`, lower `min_samples`, or use another `method`.")
        outliers = medoid_outliers(normalized, labels, params["min_correlation"])
        params |= used

    groups = as_groups(np.where(labels < 0, None, labels.astype(str)))
    colors = np.array(colors_for(sdata, list(groups.categories)))
    forget_clusters(table)
    table.obs["cluster"], table.obs["outlier"], table.obs["cell_type"] = groups, outliers, groups.copy()
    table.uns["cluster_colors"], table.uns["cell_type_colors"] = colors, colors.copy()
    result.amend("cluster", {"method": method, **params, "rng": seed}, {}, labels)
    logger.info(
        f"tl.cluster: found {len(colors)} clusters; added 'cluster', 'outlier', 'cell_type' to {result.table_key!r}"
    )


def _options(method: str, given: dict[str, Any]) -> dict[str, Any]:
    """The options that the method uses, checked and with their defaults filled in."""
    options: dict[str, Any] = {"min_bits": None}
    if method != "mixture":
        options = {"min_correlation": 0.6, "subcluster": False}
        if method in ("louvain", "leiden"):
            options |= {"resolution": 1.0, "n_neighbors": 20}
        if "resolution" not in options or given["subcluster"]:
            options["min_samples"] = 10
        if method in ("dbscan", "optics") or given["subcluster"]:
            options["eps"] = None
    given = {name: value for name, value in given.items() if value is not None}
    check_positive(**{name: given.get(name) for name in ("resolution", "eps", "min_bits")})
    if unused := [name for name in given if name not in options]:
        raise ValueError(f"`{unused[0]}` does not apply to {method!r}. Leave it out, or choose another `method`.")
    if min(given.get("n_neighbors", 2), given.get("min_samples", 2)) < 2:
        raise ValueError("`n_neighbors` and `min_samples` must be at least 2.")
    return options | given


def _by_mixture(sdata: SpatialData, result: Record, min_bits: float | None, seed: int) -> tuple:
    table, fields = result.table, fields_of(result)
    slides = [field.open(sdata)[1] for field in fields]
    min_bits = min_bits or usual_min_bits(table.n_vars, slides[0].crowding())
    regions = table.obs["region"].astype(str).to_numpy()

    def sample(rows: np.ndarray) -> Patches:
        places = table.obsm["spatial"][rows]
        wanted = [places[regions[rows] == name] for name in result.elements]
        return sample_patches(
            slides, list(table.var_names), fields[0].bandwidth, learning_size(table.n_vars), seed, wanted
        )

    counts = table.X * np.float32(result.params["count_scale"])
    signatures, min_bits = discover_types(counts, sample, min_bits, np.random.default_rng(seed))
    labels, probability = likeliest(counts, signatures)
    return labels, probability < 0.5, min_bits
