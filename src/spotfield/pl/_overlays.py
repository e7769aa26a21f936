"""What any map can lie on, and what can lie on it: an image, molecules and outlines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from spatialdata import SpatialData

from spotfield._elements.maps.colors import distinct_colors
from spotfield._elements.maps.edits import as_names
from spotfield._elements.maps.fields import Field
from spotfield._elements.references.matching import gene_positions
from spotfield._elements.store.frame import Frame
from spotfield._elements.store.keys import resolve
from spotfield._elements.views.images import Backdrop, as_bytes
from spotfield._elements.views.molecules import chances_within, count_molecules, draw_molecules
from spotfield._elements.views.outlines import edges_in, outlines_in
from spotfield._elements.views.view import MAX_SIDE, View
from spotfield._settings import logger
from spotfield.pl._canvas import as_rgba
from spotfield.pl._view import is_light

_MOST_MOLECULES = 200_000
_MOST_OUTLINES = 200_000
_EDGE_PIXELS = 1000  # along a side, so that one is as wide as a line
_ON_DARK = ("#ffffff", "#ffe600", "#00f0ff", "#ff4df0", "#5cff4d", "#ff7a29")
_ON_LIGHT = ("#000000", "#d60000", "#0047e0", "#b000b8", "#007a1f", "#c26a00")


def draw_image(
    ax: Axes, sdata: SpatialData, key: str | None, channel: str | int | None, frame: Frame, view: View, background: Any
) -> None:
    """Under all else. On a light background one channel is drawn as a negative."""
    if key is None:
        if channel is not None:
            raise ValueError("`channel` chooses a channel of an image. Name that in `image_key`.")
        return
    backdrop = Backdrop.of(sdata, key, frame, channel)
    pixels = backdrop.read(view, max(backdrop.pixel_size, max(view.width, view.height) / MAX_SIDE))
    if pixels is None:
        logger.warning(f"The image {key!r} does not reach into this part of the slide.")
        return
    shades = as_bytes(pixels, backdrop.limits([pixels]))
    if shades.shape[2] == 1:
        shades = (255 - shades if is_light(background) else shades).repeat(3, axis=2)
    opacity = np.isfinite(pixels[..., 0]) * np.uint8(255)
    ax.imshow(np.dstack([shades, opacity]), extent=(view.left, view.right, view.bottom, view.top), zorder=-1)


def draw_outlines(ax: Axes, sdata: SpatialData, key: str | None, frame: Frame, view: View, background: Any) -> None:
    if key is None:
        return
    width = float(np.clip(250 / max(view.width, view.height), 0.15, 0.9))
    ink = "black" if is_light(background) else "white"
    if resolve(key, [*sdata.shapes, *sdata.labels], [], "cells_key")[0] in sdata.labels:
        edges = edges_in(sdata, key, frame, view, max(view.width, view.height) / _EDGE_PIXELS)
        shades = as_rgba(["none", (ink, width)])[edges.view(np.uint8)]
        ax.imshow(shades, extent=(view.left, view.right, view.bottom, view.top), zorder=2)
        return
    vertices, rings, _, n_in_view = outlines_in(sdata, key, frame, view, _MOST_OUTLINES)
    if n_in_view > _MOST_OUTLINES:
        logger.warning(f"Drawing the middle {_MOST_OUTLINES:,} of {n_in_view:,} outlines. Choose a part with `zoom`.")
    # One broken line draws many times as fast as a path for each cell.
    line = np.insert(vertices, np.flatnonzero(np.diff(rings)) + 1, np.nan, axis=0)
    ax.add_collection(LineCollection([line], colors=ink, linewidths=width, alpha=0.8, rasterized=n_in_view > 5_000))


def draw_genes(
    ax: Axes,
    sdata: SpatialData,
    genes: str | Sequence[str] | None,
    field: Field | None,
    view: View,
    z: float | None,
    background: Any,
) -> dict[str, Line2D]:
    """A dot for each molecule, or for a random share of an abundant gene's. Returns the entries of a legend."""
    if not (names := as_names(genes)):
        return {}
    if field is None:
        raise ValueError("`genes` needs a map that spotfield made from the object's molecules.")
    slide = field.slide(sdata)
    totals = count_molecules(slide, view)
    totals = totals.iloc[list(dict.fromkeys(gene_positions(names, list(totals.index))))]
    chances = chances_within(totals.to_numpy(), _MOST_MOLECULES)
    drawn = draw_molecules(slide, list(totals.index), chances, view)
    if z is not None:
        drawn = drawn[(drawn["z"] - z).abs() <= field.bandwidth]
    colors = list(_ON_LIGHT if is_light(background) else _ON_DARK)
    colors += distinct_colors(max(len(totals) - len(colors), 0), colors)
    size = np.clip(1_500 / max(view.width, view.height), 1.2, 12)
    style = {
        "s": size,
        "edgecolors": background if size > 4 else "none",
        "linewidths": 0.3,
        "rasterized": True,
        "zorder": 3,
    }
    for gene in np.argsort(-totals.to_numpy(), kind="stable"):
        ax.scatter(*drawn.loc[drawn["gene"] == gene, ["x", "y"]].to_numpy().T, c=colors[gene], **style)
    mark = {"marker": "o", "linestyle": "", "markersize": 5, "markeredgecolor": "black", "markeredgewidth": 0.5}
    return {
        name if chance == 1 else f"{name} (a random {100 * chance:.2g}%)": Line2D([], [], markerfacecolor=color, **mark)
        for name, chance, color in zip(totals.index, chances, colors, strict=False)
    }
