"""Markers and reference correlations of the clusters."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from spatialdata import SpatialData

from spotfield import get
from spotfield._elements.maps.class_maps import read_class_map
from spotfield._elements.maps.cluster_states import groups_in_tree_order
from spotfield._elements.maps.clusters import Clusters, GroupBy, map_profiles
from spotfield._elements.maps.edits import as_names
from spotfield._elements.maps.type_maps import in_tree_order
from spotfield._elements.references.matching import gene_positions
from spotfield.pl import _canvas

_COLUMNS_A_TYPE = 40


def markers(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    labels_key: str | None = None,
    groupby: GroupBy = "cell_type",
    n_genes: int = 3,
    genes: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the marker heatmap: z-scored expression of the genes, in up to 40 vectors of each type.

    Types lie in the order of their tree. For a map made without clusters, each has one column: its profile.

    Parameters
    ----------
    sdata
        An object with clusters from :func:`~spotfield.tl.cluster`, or with a cell-type map.
    maxima_key, labels_key, groupby, n_genes
        As in :func:`~spotfield.get.markers`.
    genes
        Genes to show in place of the markers.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.markers(sdata)
    """
    profiles = map_profiles(sdata, maxima_key, labels_key)
    if profiles is None:
        order = groups_in_tree_order(Clusters.find(sdata, maxima_key, strict=False), groupby)
    else:
        order = in_tree_order(
            types := read_class_map(sdata, labels_key or "cell_types", strict=False), types.shown_names
        )
    if genes is None:
        found = get.markers(sdata, maxima_key=maxima_key, labels_key=labels_key, groupby=groupby, n_genes=n_genes)
        found = found[found[groupby].isin(order)]
        genes = found.sort_values(groupby, key=pd.Index(order).get_indexer, kind="stable")["gene"].unique().tolist()
        if not genes:  # a single type has no markers
            means = get.signatures(sdata, maxima_key=maxima_key, labels_key=labels_key, groupby=groupby)
            genes = means.max().nlargest(10).index.tolist()
    if not (genes := as_names(genes)):
        raise ValueError("`genes` must name at least one gene.")
    colors = None
    if profiles is not None:
        if profiles.to_numpy().min() >= 0:
            profiles = np.sqrt(profiles.div(profiles.sum(axis=1).replace(0, 1), axis=0))
        shown = profiles.loc[order].iloc[:, gene_positions(genes, list(profiles.columns))]
        names, genes, values = shown.index, list(shown.columns), z_scores(shown.to_numpy(float))
    else:
        clusters = Clusters.find(sdata, maxima_key, strict=False)
        groups, colors = clusters.groups(groupby).reorder_categories(order), clusters.colors(groupby)
        members, columns = clusters.members(groups), gene_positions(genes, list(clusters.table.var_names))
        names, genes = groups.categories, list(clusters.table.var_names[columns])
        # Every type gets the same width, so that a rare one can be seen and named.
        rows = [np.flatnonzero(members == code) for code in range(len(names))]
        rows = [some[np.arange(_COLUMNS_A_TYPE) * len(some) // _COLUMNS_A_TYPE] for some in rows]
        values = z_scores(clusters.normalized[np.ix_(np.concatenate(rows), columns)])

    size = max(4.0, 0.22 * len(names)), max(1.5, _canvas.LABEL_PITCH * len(genes))
    with _canvas.panel(ax, size) as ax:
        span = (-0.5, len(names) - 0.5)
        style = {"aspect": "auto", "interpolation": "nearest"}
        image = ax.imshow(values.T, extent=(*span, len(genes) - 0.5, -0.5), cmap="RdBu_r", vmin=-3, vmax=3, **style)
        if colors is not None:
            ax.imshow(to_rgba_array([colors[name] for name in names])[None], extent=(*span, -0.6, -1.5), **style)
        ax.set(xlim=span, ylim=(len(genes) - 0.5, -0.5 if colors is None else -1.5))
        _canvas.name_ticks(ax, x=names, y=genes)
        _canvas.colorbar(ax, image, "z-score")
    return ax


def z_scores(values: np.ndarray) -> np.ndarray:
    """Columns with mean 0 and variance 1."""
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-12)


def reference_correlations(
    sdata: SpatialData, *, maxima_key: str = "maxima", groupby: GroupBy = "cluster", ax: Axes | None = None
) -> Axes:
    """Draw the correlation of each cluster with each reference type, with a dot on each cluster's best.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.tl.annotate` has run.
    maxima_key, groupby
        As in :func:`~spotfield.get.reference_correlations`.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.reference_correlations(sdata)
    """
    correlations = get.reference_correlations(sdata, maxima_key=maxima_key, groupby=groupby)
    best = correlations.to_numpy().argmax(axis=1)
    order = np.argsort(best, kind="stable")
    with _canvas.panel(ax, _canvas.matrix_size(*correlations.shape)) as ax:
        _canvas.colorbar(ax, _canvas.heatmap(ax, correlations.iloc[order], limit=1), "correlation")
        ax.scatter(best[order], np.arange(len(order)), s=14, c="white", edgecolors="black", linewidths=0.6)
        ax.set(xlabel="reference type", ylabel=groupby.replace("_", " "))
    return ax
