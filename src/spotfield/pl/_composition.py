"""Which cell types make up each domain, and which lie near each other."""

import numpy as np
from matplotlib.axes import Axes
from spatialdata import SpatialData

from spotfield import get
from spotfield._elements.maps.class_maps import colors_for, read_class_map
from spotfield._elements.maps.type_maps import in_tree_order
from spotfield.pl import _canvas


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
    shares = shares.loc[:, shares.any()]
    starts = shares.cumsum(axis=1) - shares
    with _canvas.panel(ax, (5.5, max(0.35 * len(shares), 1.5))) as ax:
        for name in shares:
            ax.barh(np.arange(len(shares)), shares[name], left=starts[name], color=colors[name])
        _canvas.name_ticks(ax, y=shares.index)
        ax.set(xlim=(0, 1), ylim=(len(shares) - 0.5, -0.5), xlabel="share of the cell area", ylabel="domain")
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
    with _canvas.panel(ax, _canvas.matrix_size(*enrichment.shape)) as ax:
        _canvas.colorbar(ax, _canvas.heatmap(ax, enrichment, limit=limit), "log2 enrichment")
        ax.set(xlabel=f"neighbour within {radius:g} µm", ylabel="cell type")
    return ax
