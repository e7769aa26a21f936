"""Clustering the sampled vectors."""

from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.model.discovery import discover
from spotfield._core.model.evidence import type_cells
from spotfield._core.model.tissue import TissueModel
from spotfield._core.model.tree import types_apart
from spotfield._core.model.units import Units
from spotfield._core.runtime.checks import as_seed, check_choice, check_correlation, check_count, check_positive
from spotfield._core.vectors.clustering import cluster_vectors, medoid_outliers, merge_correlated
from spotfield._elements.maps.cluster_states import choose_level, describe_types
from spotfield._elements.maps.clusters import Clusters, as_groups, forget_clusters
from spotfield._elements.maps.fields import fields_of
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import find
from spotfield._settings import logger
from spotfield.tl._units import CellOptions, sample_units

_UNSURE = 0.2  # the probability of its type under which a maximum is an outlier

Method = Literal["mixture", "louvain", "leiden", "dbscan", "hdbscan", "optics"]


def cluster(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    method: Method | None = None,
    n_types: int | None = None,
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
        ``"mixture"`` finds the states that the molecules support, and a tree over them. ``"louvain"``, the paper's
        method, and ``"leiden"`` use the shared-neighbour graph of the normalised vectors; ``"dbscan"``,
        ``"hdbscan"`` and ``"optics"`` use their density. The default is ``"mixture"``, or ``"louvain"`` if
        `resolution` or `subcluster` is given.
    n_types
        Take the level of the tree that has this many types. By default the data choose it.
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
        than half of its vectors that way. Under ``"mixture"`` a vector is one if no type is likely.
    min_bits
        For ``"mixture"``, in place of `n_types`: take the finest level at which any two types are this many bits a
        molecule apart.
    rng
        The seed.

    Returns
    -------
    Adds to ``maxima_table.obs`` the columns ``state``, ``cluster`` (the types, numbered from the largest),
    ``outlier``, and ``cell_type``, which starts as a copy of ``cluster``.

    Examples
    --------
    >>> sf.tl.cluster(sdata)
    >>> sf.tl.cluster(sdata, n_types=12)
    >>> sf.tl.cluster(sdata, method="louvain", resolution=2)
    """
    method = method or ("louvain" if resolution is not None or subcluster else "mixture")
    check_choice("method", method, get_args(Method))
    given = {"resolution": resolution, "n_neighbors": n_neighbors, "subcluster": subcluster or None, "eps": eps}
    given |= {"min_samples": min_samples, "min_correlation": min_correlation, "min_bits": min_bits}
    params = {**_options(method, given), "merge_above": merge_above}
    check_count(n_types=n_types)
    if sum(option is not None for option in (n_types, min_bits, merge_above)) > 1:
        raise ValueError("`n_types`, `min_bits` and `merge_above` each set the number of types. Give only one.")
    check_correlation(merge_above=merge_above, min_correlation=min_correlation)
    add_clusters(sdata, maxima_key, method, params, n_types, as_seed(rng))


def add_clusters(
    sdata: SpatialData,
    maxima_key: str,
    method: Method,
    params: dict[str, Any],
    n_types: int | None,
    seed: int,
    cells: CellOptions | None = None,
) -> None:
    """`cluster` with checked options."""
    result = find(sdata, maxima_key, "pp.local_maxima")
    table = result.table
    if "normalize" not in result.stages or "normalized" not in table.layers:
        raise ValueError(f"{result.table_key!r} is not normalised. Run `pp.normalize` first.")
    normalized = np.asarray(table.layers["normalized"])
    model: dict[str, Any] = {}
    if method == "mixture":
        states, labels, counts = _by_mixture(sdata, result, seed, cells)
        n_types = n_types or _level(states, normalized, labels, params["min_bits"], params["merge_above"])
        types = states.types(min(n_types, states.is_cell.sum()))
        outliers = type_cells(counts, states.evidence(), types).probability < _UNSURE
        model["states"] = states._asdict()
    else:
        options = {name: value for name, value in params.items() if name != "min_correlation"}
        labels, used = cluster_vectors(normalized, method=method, rng=seed, **options)
        if labels.max() < 0:
            raise ValueError(f"{method!r} found only noise. Raise `eps`, lower `min_samples`, or use another `method`.")
        outliers = medoid_outliers(normalized, labels, params["min_correlation"])
        params |= used
    n_states = int(states.is_cell.sum() if method == "mixture" else labels.max() + 1)
    if n_types and n_types > n_states:
        logger.warning(f"tl.cluster: the molecules support only {n_states} states, and so no {n_types} types")
    model["n_types"] = params["n_types"] = min(n_types or n_states, n_states)

    clusters = Clusters(sdata, result)
    with transaction(sdata):
        forget_clusters(table)
        table.obs["outlier"], table.obs["state"] = outliers, as_groups(np.where(labels < 0, None, labels.astype(str)))
        result.amend("cluster", {"method": method, **params, "rng": seed}, model, labels)
        choose_level(clusters, None)
    logger.info(f"tl.cluster: {n_states} states in {result.table_key!r} make these types: {describe_types(clusters)}")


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


def _by_mixture(
    sdata: SpatialData, result: Record, seed: int, cells: CellOptions | None
) -> tuple[TissueModel, np.ndarray, sparse.csr_array]:
    """The model, each maximum's state, and the maxima's counts."""
    table, genes = result.table, list(result.table.var_names)
    units = sample_units(sdata, fields_of(result), genes, cells)
    samples = pd.Index(result.elements).get_indexer(table.obs["region"].astype(str))
    model = discover(_where_sampled(units, table.obsm["spatial"], samples, result.params), genes, seed)
    counts, states = Clusters(sdata, result).counts, np.arange(len(model.sizes))
    if len(states) > table.n_obs:
        raise ValueError(f"{table.n_obs} maxima cannot show {len(states)} states. Sample more with `pp.local_maxima`.")
    labels = np.zeros(table.n_obs, int)
    for sample in range(len(model.ratios)):
        labels[samples == sample] = type_cells(counts[samples == sample], model.evidence(sample), states).states.clip(0)
    # Curation reaches a state through its maxima, so each must have one.
    for state in np.setdiff1d(states, labels):
        evidence = counts @ model.evidence()[:, state]
        labels[np.where(np.bincount(labels)[labels] > 1, evidence, -np.inf).argmax()] = state
    return model, labels, counts


def _where_sampled(units: Units, maxima: np.ndarray, samples: np.ndarray, params: dict[str, Any]) -> Units:
    """Without the units in places from which a mask or the filter of sparse maxima has kept the maxima."""
    if params["mask_key"] is None and params["min_neighbor_density"] is None:
        return units
    return units.near(maxima, samples)


def _level(
    states: TissueModel, normalized: np.ndarray, labels: np.ndarray, min_bits: float | None, merge_above: float | None
) -> int:
    """The number of types that the options, or else the data, choose."""
    if min_bits is not None:
        return types_apart(states.tree, states.profiles, states.sizes, min_bits)
    if merge_above is not None:
        return len(np.unique(merge_correlated(normalized, states.types()[labels].clip(0), merge_above)))
    return states.n_types
