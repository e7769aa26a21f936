"""Which cell types make up each domain, and which lie near each other."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from spatialdata import SpatialData

from spotfield import get
from spotfield._elements.maps.class_maps import colors_for, read_class_map
from spotfield._elements.maps.type_maps import in_tree_order
from spotfield.pl import _canvas

_MOST_BARS = 100  # of an atlas's many types


def domain_composition(
    sdata: SpatialData, *, domains_key: str = "domains", legend: bool = True, ax: Axes | None = None
) -> Axes:
    """Draw the share of each cell type in each domain, as stacked bars in the colours of the map.

    Parameters
    ----------
    sdata
        An object with domains from :func:`~spotfield.tl.domains`.
    domains_key
        The map of domains.
    legend
        Name the types.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.domain_composition(sdata)
    """
    shares = get.domain_composition(sdata, domains_key=domains_key)
    colors = _type_colors(sdata, domains_key, list(shares.columns))
    return stacked_bars(shares, colors, "share of the cell area", legend, ax)


def stacked_bars(shares: pd.DataFrame, colors: dict[str, str], label: str, legend: bool, ax: Axes | None) -> Axes:
    """A bar for each row, divided among the columns. A domain that only other samples have gets none."""
    shares = shares.loc[shares.any(axis=1), shares.any() & (shares.max().rank(ascending=False) <= _MOST_BARS)]
    starts = shares.cumsum(axis=1) - shares
    with _canvas.panel(ax, (5.5, max(0.35 * len(shares), 1.5))) as ax:
        for name in shares:
            ax.barh(np.arange(len(shares)), shares[name], left=starts[name], color=colors[name])
        _canvas.name_ticks(ax, y=shares.index)
        ax.set(xlim=(0, 1), ylim=(len(shares) - 0.5, -0.5), ylabel=shares.index.name)
        ax.set_xlabel(label, **_canvas.PLAIN)
        _canvas.legend(ax, {name: colors[name] for name in shares} if legend else {})
    return ax


def _type_colors(sdata: SpatialData, domains_key: str, names: list[str]) -> dict[str, str]:
    """The colours of the map that the domains were found on, as long as the object has it."""
    colors = dict(zip(names, colors_for(sdata, names), strict=True))
    result = read_class_map(sdata, domains_key, "domain", strict=False).result
    for key in result.inputs if result else ():
        if key in sdata.labels and key != domains_key and "cell_type" in getattr(sdata.get(f"{key}_table"), "obs", ()):
            colors |= read_class_map(sdata, key, strict=False).colors
    return colors


def type_neighborhoods(
    sdata: SpatialData, *, labels_key: str = "cell_types", radius: float = 50.0, ax: Axes | None = None
) -> Axes:
    """Draw which cell types lie around each type, as a heatmap of :func:`~spotfield.get.type_neighborhoods`.

    Parameters
    ----------
    sdata
        An object with a cell-type map.
    labels_key
        The map.
    radius
        The size of a neighbourhood in µm.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.type_neighborhoods(sdata, radius=30)
    """
    enrichment = get.type_neighborhoods(sdata, labels_key=labels_key, radius=radius)
    order = in_tree_order(read_class_map(sdata, labels_key, strict=False), enrichment.index)
    enrichment = enrichment.loc[order, order]
    limit = float(np.clip(np.abs(enrichment.to_numpy()).max(initial=0), 1, 4))
    return _neighbors(enrichment, limit, "log2 enrichment", radius, ax)


def cell_neighborhoods(
    sdata: SpatialData,
    *,
    table_key: str | None = None,
    groupby: str = "cell_type",
    radius: float = 25.0,
    rng: int | np.random.Generator | None = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw which types of cells lie side by side, as a heatmap of :func:`~spotfield.get.cell_neighborhoods`.

    Parameters
    ----------
    sdata
        An object with a table of cells.
    table_key, groupby, radius, rng
        As in :func:`~spotfield.get.cell_neighborhoods`.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.cell_neighborhoods(sdata)
    """
    scores = get.cell_neighborhoods(sdata, table_key=table_key, groupby=groupby, radius=radius, rng=rng)
    # A type's score with itself is far the largest, and would leave the other pairs white.
    others = np.abs(np.nan_to_num(scores.to_numpy()))[~np.eye(len(scores), dtype=bool)]
    return _neighbors(scores, float(others.max(initial=3)), "z-score", radius, ax)


def _neighbors(values: pd.DataFrame, limit: float, label: str, radius: float, ax: Axes | None) -> Axes:
    with _canvas.panel(ax, _canvas.matrix_size(*values.shape)) as ax:
        _canvas.colorbar(ax, _canvas.heatmap(ax, values, limit=limit), label)
        ax.set(xlabel=f"neighbour within {radius:g} µm", ylabel="cell type")
    return ax
