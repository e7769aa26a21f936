"""A class map in squares, of which only those with tissue are kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from spotfield._core.geometry.grid import Window, count_labels
from spotfield._core.geometry.patches import CHUNK_PIXELS
from spotfield._elements.maps.class_maps import ClassMap, label_dtype
from spotfield._elements.maps.class_pixels import class_names
from spotfield._elements.maps.fields import Field, fields_of
from spotfield._elements.views.view import View, plane_at

_MOST_VOXELS = 2**25


@dataclass
class Square:
    """Every `step`th pixel of a window, as seen from above or in one plane."""

    window: Window
    step: int
    classes: np.ndarray  # i + 1 for the map's ``class_names()[i]``, and 0 for background
    score: np.ndarray | None
    counts: np.ndarray  # of each class's pixels in all planes that were read, background first

    @property
    def n_seen(self) -> int:
        return np.count_nonzero(self.classes)

    def paste(self, picture: np.ndarray, window: Window, step: int) -> None:
        """Put it into the `blank` of a window, whose `step` is a multiple of its own."""
        own, outer = aligned(self.window, step), aligned(window, step)
        skipped, stride = own.within(self.window), step // self.step
        pixels = self.classes[skipped.top // self.step :: stride, skipped.left // self.step :: stride]
        top, left = (own.top - outer.top) // step, (own.left - outer.left) // step
        picture[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels


def aligned(window: Window, step: int) -> Window:
    """The window from its first row and column that are multiples of `step`."""
    return window._replace(top=-(-window.top // step) * step, left=-(-window.left // step) * step)


def blank(window: Window, step: int) -> np.ndarray:
    """Background for every `step`th pixel of a window."""
    return np.zeros([max(-(-side // step), 1) for side in aligned(window, step).shape], np.uint16)


def squares(
    class_map: ClassMap,
    view: View,
    z: float | None = None,
    *,
    step: int = 1,
    scored: bool = False,
    among: Sequence[Window] | None = None,
) -> Iterator[Square]:
    """The squares in view that have a label. Without `z`, a 3D map gives each pixel's commonest class.

    The pixels taken are those whose row and column on the whole map are multiples of `step`.
    """
    grid, names = class_map.grid, class_names(class_map)
    planes = slice(None) if z is None else slice(plane_at(grid, z), plane_at(grid, z) + 1)
    numbers = [names.index(name) + 1 if name in names else 0 for name in class_map.names.values()]
    labels, numbers = pd.Index(list(class_map.names)), np.array([*numbers, 0], label_dtype(len(names)))
    for window in windows(class_map, view) if among is None else among:
        window = aligned(window, step)
        stack = _read(class_map.array.data, window, planes, step)
        if not stack.any():
            continue
        if stack.dtype in (np.uint8, np.uint16):
            stack = numbers[labels.get_indexer(np.arange(int(stack.max()) + 1))].take(stack)
        else:
            stack = numbers[labels.get_indexer(stack.ravel().astype(np.int64))].reshape(stack.shape)
        classes, score = stack[0] if len(stack) == 1 else commonest_label(stack), None
        if scored and class_map.score is not None:
            score = _read(class_map.score.data, window, planes, step)
            score = score[0] if len(stack) == 1 else score.mean(axis=0, where=stack == classes)
        yield Square(window, step, classes, score, count_labels(stack, len(names)))


def field_of(class_map: ClassMap) -> Field | None:
    """The field of the molecules that a map of ours describes."""
    result = class_map.result
    return next((one for one in fields_of(result) if one.points == result.points), None) if result else None


def windows(class_map: ClassMap, view: View) -> list[Window]:
    """The view cut along the map's chunks, so that each is read once."""
    seen, side = view.window(class_map.grid), CHUNK_PIXELS
    while side**2 * class_map.grid.planes > _MOST_VOXELS:
        side //= 2
    outer = seen._replace(top=seen.top // side * side, left=seen.left // side * side)
    return [one._replace(top=max(one.top, seen.top), left=max(one.left, seen.left)) for one in outer.split(side)]


def _read(array: Any, window: Window, planes: slice, step: int) -> np.ndarray:
    array = da.asarray(array)[window.slices]
    return (array[None] if array.ndim == 2 else array[planes]).compute(scheduler="synchronous")[:, ::step, ::step]


def commonest_label(stack: np.ndarray) -> np.ndarray:
    """The label other than 0 that fills most planes at each pixel."""
    best, previous = np.zeros((2, *stack.shape[1:]), stack.dtype)
    longest, run = np.zeros((2, *stack.shape[1:]), np.int32)
    for plane in np.sort(stack, axis=0):
        run = np.where(plane == previous, run + 1, 1) * (plane != 0)
        best = np.where(run > longest, plane, best)
        longest, previous = np.maximum(run, longest), plane
    return best
