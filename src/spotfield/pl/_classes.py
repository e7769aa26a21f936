"""The pixels of a class map in a figure, with a dot wherever a rare class would be too small to see."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.class_maps import ClassMap
from spotfield._elements.maps.class_pixels import class_names
from spotfield._elements.views.classes import Square, aligned, blank, squares
from spotfield._elements.views.view import MAX_SIDE, View
from spotfield.pl._canvas import as_rgba

_MUTED = "#80808050"
_DOTS_A_SIDE = 500
_SMALLEST_DOT = 6.0  # µm; under it a cell is larger than its dot would be
# Classes get dots, from the rarest, while those cover at most this share of the tissue: of all, and of chosen ones.
_DOTTED_SHARE, _DOTTED_SHARE_CHOSEN = 0.01, 0.15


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
    """The pixels of a map that are in view, with i + 1 for ``names[i]``."""

    pixels: np.ndarray
    names: list[str]
    extent: tuple[float, float, float, float]
    places: np.ndarray  # a row for each class in each bin the size of a dot: class, x, y
    dot_size: float  # µm

    @classmethod
    def read(cls, class_map: ClassMap, view: View, z: float | None = None) -> Classes:
        grid, window = class_map.grid, view.window(class_map.grid)
        step, dot = math.ceil(max(window.shape) / MAX_SIDE), math.ceil(max(window.shape) / _DOTS_A_SIDE)
        dot = dot if dot * grid.pixel_size >= _SMALLEST_DOT else max(window.shape)
        pixels, places = blank(window, step), [np.empty((0, 3))]
        for square in squares(class_map, view, z):
            square.paste(pixels, window, step)
            places.append(_places(square, dot))
        found = np.concatenate(places)
        found[:, 1:] = found[:, 1:] * grid.pixel_size + grid.origin[:2]
        left, top = grid.box(aligned(window, step))[:2]
        height, width = np.multiply(pixels.shape, step * grid.pixel_size)
        dot_size = dot * grid.pixel_size * (dot < max(window.shape))
        return cls(pixels, class_names(class_map), (left, left + width, top + height, top), found, dot_size)

    def draw(self, ax: Axes, colors: Mapping[str, str], alpha: float = 1, *, dots: bool = True) -> dict[str, str]:
        """Paint the classes that have `colors`, and the others grey. Returns the colours of those in view."""
        lookup = as_rgba(["none", *(colors.get(name, _MUTED) for name in self.names)])
        ax.imshow(lookup[self.pixels], extent=self.extent, interpolation="nearest", alpha=alpha)
        n_bins = np.bincount(self.places[:, 0].astype(int), minlength=len(lookup))
        shown = [number for number, name in enumerate(self.names, 1) if name in colors and n_bins[number]]
        if dots and self.dot_size:
            share = _DOTTED_SHARE if len(colors) >= len(self.names) else _DOTTED_SHARE_CHOSEN
            pixel_size = (self.extent[1] - self.extent[0]) / self.pixels.shape[1]
            room = share * np.count_nonzero(self.pixels) * (pixel_size / self.dot_size) ** 2
            shown.sort(key=lambda number: n_bins[number])
            rare = np.array(shown)[np.cumsum(n_bins[shown]) <= max(room, _DOTS_A_SIDE)]
            number, x, y = self.places[np.isin(self.places[:, 0], rare)].T
            size = 3 if share == _DOTTED_SHARE else 6
            ax.scatter(x, y, c=lookup[number.astype(int)] / 255, s=size, alpha=alpha, linewidths=0, rasterized=True)
        present = {self.names[number - 1] for number in shown}
        return {name: color for name, color in colors.items() if name in present}


def _places(square: Square, side: int) -> np.ndarray:
    """For each class in each bin of `side` pixels: the class, and the column and row of one of its pixels there."""
    classes = square.classes
    # A run along a row is found by its first pixel, and most pixels begin none.
    begins = np.ones(classes.shape, bool)
    begins[:, 1:] = classes[:, 1:] != classes[:, :-1]
    begins[:, ::side] = True
    rows, columns = np.nonzero(begins & (classes > 0))
    numbers = classes[rows, columns].astype(np.int64)
    keys = (numbers * len(classes) + rows // side) * classes.shape[1] + columns // side
    first = np.unique(keys, return_index=True)[1]
    corner = square.window
    return np.column_stack([numbers[first], columns[first] + corner.left + 0.5, rows[first] + corner.top + 0.5])
