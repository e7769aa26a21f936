"""Maps of cell types and domains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.class_maps import ClassMap, read_class_map
from spotfield._elements.maps.type_maps import in_tree_order
from spotfield.pl import _canvas
from spotfield.pl._view import View, Zoom, commonest_label, titled

_MUTED = "#80808050"


def cell_types(
    sdata: SpatialData,
    *,
    labels_key: str = "cell_types",
    groups: str | Sequence[str] | None = None,
    zoom: Zoom = None,
    z: float | None = None,
    palette: Mapping[str, str] | None = None,
    background: str = "black",
    legend: bool = True,
    scale_bar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw a cell-type map.

    A map wider than 2,048 pixels is thinned to that; `zoom` shows the detail.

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
    """
    class_map = read_class_map(sdata, labels_key, strict=False)
    view = View.on(class_map.grid, zoom)
    colors = chosen_colors(class_map.colors, groups, palette)
    with _canvas.panel(ax, view.size) as ax:
        shown = Classes.read(class_map, view, z).draw(ax, colors)
        view.frame(ax, background, scale_bar)
        names = in_tree_order(class_map, list(shown)) if legend else []
        _canvas.legend(ax, {class_map.captions[name]: shown[name] for name in names})
    return ax


def domains(
    sdata: SpatialData,
    *,
    domains_key: str = "domains",
    labels_key: str | None = None,
    groups: str | Sequence[str] | None = None,
    zoom: Zoom = None,
    z: float | None = None,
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
    with _canvas.panel(ax, view.size) as ax:
        shown = Classes.read(class_map, view, z).draw(ax, colors)
        if cells is not None:
            labels, extent = view.read(cells.array.data, cells.grid, z, commonest_label)
            veil = _as_bytes([(background, 0.7), "none"])
            ax.imshow(veil[(labels > 0).view(np.uint8)], extent=extent, interpolation="nearest")
        view.frame(ax, background, scale_bar)
        _canvas.legend(ax, shown if legend else {})
    return ax


def chosen_colors(
    colors: Mapping[str, str], groups: str | Sequence[str] | None, palette: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The colours of the names that a user chose to see."""
    wanted = list(colors) if groups is None else [str(name) for name in np.atleast_1d(groups)]
    if unknown := [name for name in wanted if name not in colors]:
        raise ValueError(f"There is no {listed(unknown)}. The choices are: {listed(list(colors), 100)}.")
    own = {str(name): color for name, color in (palette or {}).items()}
    return {name: own.get(name, colors[name]) for name in wanted}


@dataclass
class Classes:
    """The pixels of a map that are in view, as positions in `names`; -1 is background."""

    rows: np.ndarray
    names: list[str]
    extent: tuple[float, float, float, float]
    title: str

    @classmethod
    def read(cls, class_map: ClassMap, view: View, z: float | None = None) -> "Classes":
        labels, extent = view.read(class_map.array.data, class_map.grid, z, commonest_label)
        rows = pd.Index(list(class_map.names)).get_indexer(labels.ravel().astype(np.int64)).reshape(labels.shape)
        return cls(rows, list(class_map.names.values()), extent, titled(class_map.key, class_map.grid, z))

    def draw(self, ax: Axes, colors: Mapping[str, str]) -> dict[str, str]:
        """Paint the classes that have `colors`, and the others grey. Returns the colours of those in view."""
        lookup = _as_bytes([*(colors.get(name, _MUTED) for name in self.names), "none"])
        ax.imshow(lookup[self.rows], extent=self.extent, interpolation="nearest")
        ax.set_title(self.title, **_canvas.PLAIN)
        present = {self.names[row] for row in pd.unique(self.rows.ravel()) if row >= 0}
        return {name: color for name, color in colors.items() if name in present}


def _as_bytes(colors: list) -> np.ndarray:
    return np.rint(np.array([to_rgba(color) for color in colors]) * 255).astype(np.uint8)
