"""What all pictures share: figures that fit their labels, legends, colour bars and users' text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_rgba, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

#: Keeps a name such as ``$a_b$`` from being typeset as a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
GREY = "#cccccc"
#: Inches that a row or column needs for its label.
LABEL_PITCH = 0.15

_LABEL_SIZE = 8
_LEGEND_ROWS = 30
_WIDE_INCHES, _LETTER_INCHES = 8.0, 0.065


@contextmanager
def panel(ax: Axes | None, size: tuple[float, float]) -> Iterator[Axes]:
    """The user's axes, or new ones of `size` inches in a figure that grows to hold their labels and legend."""
    if ax is not None:
        yield ax
        return
    with new_figure(size) as figure:
        yield figure.add_axes((0, 0, 1, 1))


@contextmanager
def new_figure(size: tuple[float, float]) -> Iterator[Figure]:
    """A figure that is fitted around its content afterwards, or closed if drawing fails."""
    figure = plt.figure(figsize=size, layout="none")
    try:
        yield figure
        _fit(figure)
    except BaseException:
        plt.close(figure)
        raise


def _fit(figure: Figure) -> None:
    # Layout engines shrink the axes to make room, which leaves nothing of a map beside 70 names.
    content = figure.get_tightbbox().padded(0.12)
    old_size = figure.get_size_inches()
    for ax in figure.axes:
        box = ax.get_position()
        corner, size = (box.p0 * old_size - content.p0) / content.size, box.size * old_size / content.size
        ax.set_position((*corner, *size))
    figure.set_size_inches(*content.size)


def legend(
    ax: Axes, colors: Mapping[str, str], marks: Mapping[str, Artist] | None = None, *, below: bool = False
) -> None:
    """Name each colour and any other `marks`, in columns to the right of the axes, or under wide ones."""
    names = [*colors, *(marks or ())]
    if not names:
        return
    width, height = ax.bbox.size / ax.figure.dpi
    anchor, n_columns = (1.02, 1.0), math.ceil(len(names) / _LEGEND_ROWS)
    if below or (width > _WIDE_INCHES and LABEL_PITCH * len(names) > height):
        anchor, n_columns = (0, -0.6 / height), max(int(width / (0.5 + _LETTER_INCHES * max(map(len, names)))), 1)
    drawn = ax.legend(
        [*(Patch(facecolor=color) for color in colors.values()), *(marks or {}).values()],
        names,
        loc="upper left",
        bbox_to_anchor=anchor,
        ncols=n_columns,
        fontsize=_LABEL_SIZE,
        frameon=False,
        borderaxespad=0,
        handlelength=1,
        handleheight=1,
        handletextpad=0.5,
        labelspacing=0.35,
        columnspacing=1,
    )
    plt.setp(drawn.get_texts(), **PLAIN)


def as_rgba(colors: Sequence[Any]) -> np.ndarray:
    """A row of four bytes for each colour."""
    return np.rint(np.array([to_rgba(color) for color in colors]) * 255).astype(np.uint8)


def dot_style(n_dots: int, size: float | None = None) -> dict[str, Any]:
    """Arguments of `scatter` under which a panel's dots neither vanish nor cover each other."""
    return {"s": size or float(np.clip(25_000 / max(n_dots, 1), 0.6, 20)), "linewidths": 0, "rasterized": True}


def dots(
    ax: Axes, coords: np.ndarray, groups: pd.Categorical, colors: Mapping[str, str], size: float | None = None
) -> dict[str, str]:
    """Points in their groups' `colors`, over grey ones for the rest. Returns the colours that were used."""
    rows = pd.Index(list(colors)).get_indexer(np.asarray(groups, object))
    palette = to_rgba_array([*colors.values(), GREY])
    others, chosen = rows < 0, rows >= 0
    ax.scatter(*coords[others, :2].T, c=GREY, **dot_style(len(rows), size))
    # Sized by their own number, so that a rare group shows among many others.
    ax.scatter(*coords[chosen, :2].T, c=palette[rows[chosen]], **dot_style(np.count_nonzero(chosen), size))
    used = set(rows.tolist())
    return {name: color for row, (name, color) in enumerate(colors.items()) if row in used}


def colorbar(ax: Axes, image: ScalarMappable, label: str) -> None:
    """A slim colour bar to the right of the axes."""
    width, height = ax.bbox.size / ax.figure.dpi
    length = min(1.0, 2.0 / height)
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1 + 0.1 / width, 1 - length, 0.12 / width, length)))
    bar.set_label(label, size=_LABEL_SIZE + 1, **PLAIN)
    bar.ax.tick_params(labelsize=_LABEL_SIZE)


def name_ticks(ax: Axes, *, x: Sequence[Any] | None = None, y: Sequence[Any] | None = None) -> None:
    """Label the positions 0, 1, ... of either axis."""
    if x is not None:
        ax.set_xticks(np.arange(len(x)), list(map(str, x)), rotation=90, size=_LABEL_SIZE, **PLAIN)
    if y is not None:
        ax.set_yticks(np.arange(len(y)), list(map(str, y)), size=_LABEL_SIZE, **PLAIN)


def matrix_size(n_rows: int, n_columns: int) -> tuple[float, float]:
    """Inches in which every row and column can be labelled."""
    pitch = float(np.clip(4 / max(n_rows, n_columns, 1), LABEL_PITCH, 0.4))
    return max(pitch * n_columns, 1.0), max(pitch * n_rows, 1.0)


def heatmap(ax: Axes, frame: pd.DataFrame, *, limit: float, cmap: str = "RdBu_r") -> ScalarMappable:
    """A DataFrame as a labelled matrix, on a scale from ``-limit`` to ``limit``."""
    image = ax.imshow(frame.to_numpy(float), cmap=cmap, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    name_ticks(ax, x=frame.columns, y=frame.index)
    return image
