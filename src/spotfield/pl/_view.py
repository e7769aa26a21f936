"""The panel that shows a part of the slide: its size, axes, scale bar and title."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.transforms import ScaledTranslation
from matplotlib_scalebar.scalebar import ScaleBar

from spotfield._core.geometry.grid import Grid
from spotfield._elements.views.view import View
from spotfield.pl import _canvas

_SQUARE_INCHES, _LONGEST_INCHES = 36.0, 11.0
_WORDS = {
    "cell_types_states": "Cell states",
    "cell_types_filtered": "Filtered cell types",
    "cell_types": "Cell types",
    "domains": "Tissue domains",
    "density": "Density of molecules",
    "maxima": "Local maxima",
}


def panel_size(view: View) -> tuple[float, float]:
    """Width and height in inches of a panel with the view's proportions."""
    scale = min(np.sqrt(_SQUARE_INCHES / (view.width * view.height)), _LONGEST_INCHES / max(view.width, view.height))
    return scale * view.width, scale * view.height


def is_light(color: Any) -> bool:
    return bool(np.mean(to_rgb(color)) > 0.5)


def frame(ax: Axes, view: View, background: Any, scale_bar: bool = True) -> None:
    """Show the view with y running down, as in an image."""
    ax.set(xlim=(view.left, view.right), ylim=(view.bottom, view.top), aspect="equal", facecolor=background)
    ax.set_xlabel("x (µm)", loc="left" if scale_bar else "center")
    ax.set_ylabel("y (µm)")
    ax.tick_params(labelsize=8)
    ax.grid(False)
    if scale_bar:
        add_scale_bar(ax)


def add_scale_bar(ax: Axes) -> None:
    """Under the panel's right end, on the line of the axis label, where it hides no tissue."""
    below = ax.transAxes + ScaledTranslation(0, -19 / 72, ax.figure.dpi_scale_trans)
    place = {"location": "upper right", "bbox_to_anchor": (1, 0), "bbox_transform": below, "border_pad": 0, "pad": 0}
    ax.apply_aspect()
    thickness = 3 / 72 * ax.figure.dpi / ax.bbox.height
    style = {"frameon": False, "scale_loc": "left", "width_fraction": thickness, "font_properties": {"size": 9}}
    ax.add_artist(ScaleBar(1, "um", color=ax.xaxis.label.get_color(), **place, **style))


def set_title(
    ax: Axes, key: str, kind: str, grid: Grid | None = None, z: float | None = None, *, words: str | None = None
) -> None:
    """Say what an element of some `kind` is, with whatever else its key tells, such as the sample, and the plane."""
    kind = next((one for one in _WORDS if one.startswith(kind) and one in key), kind)
    rest = key.replace(kind, " ").replace("_", " ").strip(" -")
    title = (words or _WORDS[kind]) + (f": {rest}" if rest else "")
    if grid is not None and grid.ndim == 3:
        title += ", all planes" if z is None else f", z = {z:g} µm"
    ax.set_title(title, **_canvas.PLAIN)
