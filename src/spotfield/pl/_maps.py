"""Maps of cell types and domains."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from spatialdata import SpatialData

from spotfield._elements.maps.class_maps import read_class_map
from spotfield._elements.maps.type_maps import in_tree_order
from spotfield._elements.views.classes import field_of
from spotfield._elements.views.view import View, Zoom
from spotfield.pl import _canvas, _overlays, _view
from spotfield.pl._classes import Classes, chosen_colors

# A map lets this much of an image through, and fades as far behind molecules.
_SHEER = 0.5


def cell_types(
    sdata: SpatialData,
    *,
    labels_key: str = "cell_types",
    groups: str | Sequence[str] | None = None,
    zoom: Zoom = None,
    z: float | None = None,
    image_key: str | None = None,
    channel: str | int | None = None,
    genes: str | Sequence[str] | None = None,
    cells_key: str | None = None,
    alpha: float | None = None,
    palette: Mapping[str, str] | None = None,
    background: str = "black",
    legend: bool = True,
    scale_bar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw a cell-type map.

    A map wider than 2,048 pixels is thinned to that; `zoom` shows the detail. Where a cell would be too small to see,
    those of the rarest types are drawn as dots.

    Parameters
    ----------
    sdata
        An object with a map from :func:`~spotfield.tl.map_cell_types`.
    labels_key
        The map.
    groups
        Types to show in colour; the others are grey. By default, all.
    zoom
        The part to show, as (min x, min y, max x, max y) in µm.
    z
        The height in µm of one plane of a 3D map. By default each pixel shows its commonest type over all planes.
    image_key
        An image to draw on, in any coordinate system that it shares with the map.
    channel
        The name of its channel. By default red, green and blue if it has those, else DAPI, else the first.
    genes
        Genes whose molecules to draw as dots. Of more than 200,000 in view, a random share is drawn.
    cells_key
        Shapes or labels whose outlines to draw, such as ``"sparcle_cells"``.
    alpha
        The map's opacity. By default 0.5 with an image or genes, and otherwise 1.
    palette
        Colours by name, in place of those stored with the map.
    background
        The colour of unlabelled pixels.
    legend
        Name the types in view, each with its markers and relatives side by side.
    scale_bar
        Draw a scale bar.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes, in µm.

    Examples
    --------
    >>> sf.pl.cell_types(sdata)
    >>> sf.pl.cell_types(sdata, groups=["Oligo.1", "PC.CA1.1"], zoom=(500, 400, 900, 700))
    >>> sf.pl.cell_types(sdata, zoom=(500, 400, 700, 550), image_key="dapi", genes="Plp1", cells_key="sparcle_cells")
    """
    class_map = read_class_map(sdata, labels_key, strict=False)
    view = View.on(class_map.grid, zoom)
    colors = chosen_colors(class_map.colors, groups, palette)
    with _canvas.panel(ax, _view.panel_size(view)) as ax:
        shown = Classes.read(class_map, view, z).draw(ax, colors, _opacity(alpha, image_key, genes))
        _overlays.draw_image(ax, sdata, image_key, channel, class_map.frame, view, background)
        _overlays.draw_outlines(ax, sdata, cells_key, class_map.frame, view, background)
        marks = _overlays.draw_genes(ax, sdata, genes, field_of(class_map), view, z, background)
        _view.frame(ax, view, background, scale_bar)
        _view.set_title(ax, labels_key, "cell_types", class_map.grid, z)
        if legend:
            captions = class_map.captions
            _canvas.legend(ax, {captions[name]: shown[name] for name in in_tree_order(class_map, list(shown))}, marks)
    return ax


def domains(
    sdata: SpatialData,
    *,
    domains_key: str = "domains",
    labels_key: str | None = None,
    groups: str | Sequence[str] | None = None,
    zoom: Zoom = None,
    z: float | None = None,
    image_key: str | None = None,
    channel: str | int | None = None,
    genes: str | Sequence[str] | None = None,
    cells_key: str | None = None,
    alpha: float | None = None,
    palette: Mapping[str, str] | None = None,
    background: str = "black",
    legend: bool = True,
    scale_bar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw a map of tissue domains.

    Parameters
    ----------
    sdata
        An object with domains from :func:`~spotfield.tl.domains`.
    domains_key
        The map of domains.
    labels_key
        A cell-type map. If given, its cells stand out within each domain, as in the SSAM paper.
    groups
        Domains to show in colour; the others are grey. By default, all.
    zoom
        The part to show, as (min x, min y, max x, max y) in µm.
    z
        The height in µm of one plane of a 3D map. By default each pixel shows its commonest domain over all planes.
    image_key, channel, genes, cells_key, alpha
        As in :func:`~spotfield.pl.cell_types`.
    palette
        Colours by name, in place of those stored with the map.
    background
        The colour outside the domains.
    legend
        Name the domains in view.
    scale_bar
        Draw a scale bar.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes, in µm.

    Examples
    --------
    >>> sf.pl.domains(sdata)
    >>> sf.pl.domains(sdata, labels_key="cell_types")
    """
    class_map = read_class_map(sdata, domains_key, "domain", strict=False)
    cells = None if labels_key is None else read_class_map(sdata, labels_key, strict=False)
    view = View.on(class_map.grid, zoom)
    colors = chosen_colors(class_map.colors, groups, palette)
    with _canvas.panel(ax, _view.panel_size(view)) as ax:
        shown = Classes.read(class_map, view, z).draw(ax, colors, _opacity(alpha, image_key, genes), dots=False)
        if cells is not None:
            types = Classes.read(cells, view, z)
            veil = _canvas.as_rgba([(background, 0.7), "none"])
            ax.imshow(veil[(types.pixels > 0).view(np.uint8)], extent=types.extent, interpolation="nearest")
        _overlays.draw_image(ax, sdata, image_key, channel, class_map.frame, view, background)
        _overlays.draw_outlines(ax, sdata, cells_key, class_map.frame, view, background)
        marks = _overlays.draw_genes(ax, sdata, genes, field_of(class_map), view, z, background)
        _view.frame(ax, view, background, scale_bar)
        _view.set_title(ax, domains_key, "domains", class_map.grid, z)
        if legend:
            captions = class_map.captions
            _canvas.legend(ax, {captions[name]: color for name, color in shown.items()}, marks)
    return ax


def _opacity(alpha: float | None, *others: object) -> float:
    if alpha is not None and not 0 <= alpha <= 1:
        raise ValueError(f"`alpha` must lie between 0 and 1, not {alpha!r}.")
    return alpha if alpha is not None else _SHEER if any(one is not None for one in others) else 1
