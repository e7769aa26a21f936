from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.runtime.checks import check_count, listed
from spotfield._core.vectors.rescue import marker_rows
from spotfield._elements.maps.cluster_states import choose_level, describe_types, split_type
from spotfield._elements.maps.clusters import BEFORE_ANNOTATION, RESCUED, RESCUED_OUTLIER, Clusters, as_groups
from spotfield._elements.maps.edits import Edits, Merges, Name, as_mapping, as_names, new_name
from spotfield._elements.references.matching import gene_positions
from spotfield._settings import logger
from spotfield.tl._map import curating


def curate_clusters(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    n_types: int | None = None,
    split: Name | Sequence[Name] | None = None,
    merge: Merges | None = None,
    drop: Name | Sequence[Name] | None = None,
    rename: Mapping[Name, str] | None = None,
    rescue: Mapping[str, str | Sequence[str]] | None = None,
    reset: bool = False,
) -> None:
    """Choose another level of the tree; split, merge, drop and rename types; or rescue one from its marker genes.

    Calls add up. A name means the cell type that has it now or, if there is none, the original cluster.
    The edits of one call apply in the order of the parameters. On a likelihood map only `rescue` moves a border
    between states, so a merged type is the union of its parts.

    Parameters
    ----------
    sdata
        An object with clusters from :func:`~spotfield.tl.cluster`.
    maxima_key
        The maxima that were clustered.
    n_types
        Start again from the level of the tree that has this many types. They become the clusters.
    split
        Types to replace by their two branches in the tree, named ``"{name}.1"`` and ``"{name}.2"``.
    merge
        Lists of names to join, each under its first name, or a dict from a new name to the names that it joins.
    drop
        Names to leave out of the map. Their pixels become background; on a correlation map, other types.
    rename
        New names by old name. Types that end with the same name are one type.
    rescue
        Marker genes by the name of a new type. It takes the vectors that are high in those genes and resemble each
        other more than their own clusters, outliers and dropped vectors included.
    reset
        Start again from the original clusters, undoing all curation and annotation.

    Returns
    -------
    Nothing. Sets ``obs["cell_type"]`` of ``{maxima_key}_table``, missing where dropped, and makes the de novo maps of
    these maxima again. ``obs["state"]`` stays as found. Rescued outliers move from ``obs["outlier"]`` to
    ``obs["rescued_outlier"]`` until a reset.

    Examples
    --------
    >>> sf.tl.curate_clusters(sdata, n_types=12)
    >>> sf.tl.curate_clusters(sdata, split="3")
    >>> sf.tl.curate_clusters(sdata, merge={"Pyramidal": ["0", "2"]}, drop=["7"], rename={"1": "Oligodendrocyte"})
    >>> sf.tl.curate_clusters(sdata, rescue={"Sst Chodl": ["Chodl", "Nos1"]})
    >>> sf.tl.curate_clusters(sdata, reset=True)
    """
    clusters = Clusters.find(sdata, maxima_key)
    edits = Edits.parse(merge, drop, rename)
    markers = {new_name(name): as_names(genes) for name, genes in as_mapping("rescue", rescue).items()}
    check_count(n_types=n_types)
    splits, afresh = as_names(split), reset or n_types is not None
    history = [] if afresh else clusters.history
    if edits or markers or splits or n_types:
        step = {"step": "tl.curate_clusters", "n_types": n_types, "split": splits, **asdict(edits), "rescue": markers}
        history = [*history, step]
    with curating(clusters):
        obs = clusters.table.obs
        if afresh:
            if RESCUED in obs:
                del obs[RESCUED]
            obs["outlier"] = obs["outlier"] | (obs.pop(RESCUED_OUTLIER) if RESCUED_OUTLIER in obs else False)
            choose_level(clusters, n_types)
        before, found = clusters.groups(), clusters.groups("cluster")
        labels = np.array([*before.categories, None], object)[before.codes]
        for name in splits:
            split_type(clusters, labels, name)
        labels = edits.apply(as_groups(labels), found, "cell type or cluster")
        if BEFORE_ANNOTATION in obs and not (history and history[-1]["step"] == "tl.annotate"):
            del obs[BEFORE_ANNOTATION]
        for name, genes in markers.items():
            rows = _rescued_rows(clusters, labels, name, genes)
            labels[rows] = name
            obs[RESCUED] = pd.Categorical(np.where(rows, name, np.asarray(obs.get(RESCUED), object)))
            obs[RESCUED_OUTLIER] = obs.get(RESCUED_OUTLIER, False) | (obs["outlier"] & rows)
            obs["outlier"] = obs["outlier"] & ~rows
        if pd.isna(labels[~clusters.outlier]).all():
            raise ValueError("That would drop every cluster. Keep at least one.")
        clusters.set_cell_types(labels, history, clusters.reference)
        logger.info(f"tl.curate_clusters: {clusters.result.table_key!r} has these types: {describe_types(clusters)}")


def _rescued_rows(clusters: Clusters, labels: np.ndarray, name: str, genes: list[str]) -> np.ndarray:
    if not genes:
        raise ValueError(f"`rescue` needs at least one marker gene for {name!r}.")
    positions = gene_positions(genes, list(clusters.table.var_names))
    detected = np.asarray((clusters.table.X[:, positions] > 0).sum(axis=1)).ravel()
    rows = marker_rows(clusters.normalized, as_groups(labels).codes, positions, 2 * detected > len(positions))
    if not rows.any():
        raise ValueError(f"No vector is high in {listed(genes)} together, so {name!r} cannot be rescued from them.")
    logger.info(f"tl.curate_clusters: rescued {rows.sum():,} vectors as {name!r}")
    return rows
