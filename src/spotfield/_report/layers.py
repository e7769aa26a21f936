"""The layers of the explorer's map, packed as text. `templates/layers.js` unpacks them."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image
from spatialdata import SpatialData

from spotfield._core.runtime.arrays import positions_in
from spotfield._elements.maps.class_maps import ClassMap, label_dtype
from spotfield._elements.maps.class_pixels import class_names
from spotfield._elements.views.classes import Square, blank
from spotfield._elements.views.images import Backdrop, as_bytes
from spotfield._elements.views.outlines import outlines_in
from spotfield._elements.views.view import View
from spotfield._report.cells import cell_layer
from spotfield._report.packing import TICKS_PER_MICRON, packed_numbers, packed_rows
from spotfield._report.survey import Survey

# For all samples together.
_MOST_IMAGE_PIXELS, _MOST_DENSITY_PIXELS, _MOST_OUTLINES = 24_000_000, 4_000_000, 200_000
_OUTLINE_SPACING = 2.5  # µm between the vertices that are kept
_JPEG_QUALITY, _LONGEST_JPEG = 65, 2048
_OVERVIEW_SIDE = 1600


def sample_layers(
    sdata: SpatialData, survey: Survey, types: list[str], domains: list[str], n_samples: int
) -> dict[str, Any]:
    """All that the map shows of one of `n_samples`. Classes are numbered from 1 in the order of the page's names."""
    sample = survey.sample
    planes = [
        {
            "z": plane.z,
            "types": _class_layer(sample.types, plane.types, survey.step, types),
            "domains": sample.domains and _class_layer(sample.domains, plane.domains, survey.step, domains),
        }
        for plane in survey.planes
    ]
    density_key = sample.field.key if sample.field and sample.field.key in sdata.images else None
    return {
        "name": sample.name,
        "box": sample.view.box,
        "step": survey.step,
        "ticks": TICKS_PER_MICRON,
        "planes": planes,
        "image": _picture(sdata, survey, sample.image_key, sample.channel, _MOST_IMAGE_PIXELS // n_samples),
        "density": _picture(sdata, survey, density_key, None, _MOST_DENSITY_PIXELS // n_samples),
        **_cells(sdata, survey, types, n_samples),
        "genes": _genes(survey),
    }


def _class_layer(class_map: ClassMap, squares: list[Square], step: int, names: list[str]) -> dict[str, Any]:
    numbers = np.append(0, positions_in(names, class_names(class_map)) + 1).astype(label_dtype(len(names)))
    patches = []
    for square in squares:
        rows, columns = (np.flatnonzero(square.classes.any(axis=axis)) for axis in (1, 0))
        if len(rows):
            used = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            classes = numbers.take(square.classes[used])
            patch = {"top": square.window.top // step + rows[0], "left": square.window.left // step + columns[0]}
            patch |= {"height": classes.shape[0], "width": classes.shape[1], "classes": packed_rows(classes)}
            patches.append(patch | {"score": None if square.score is None else packed_rows(square.score[used])})
    grid = class_map.grid
    return {"origin": grid.origin[:2], "size": grid.pixel_size * step, "bytes": numbers.itemsize, "patches": patches}


def _picture(
    sdata: SpatialData, survey: Survey, key: str | None, channel: str | int | None, most_pixels: int
) -> list[dict[str, Any]]:
    """An image where there is tissue, as JPEG pieces."""
    if key is None:
        return []
    types = survey.sample.types
    backdrop = Backdrop.of(sdata, key, types.frame, channel)
    area = sum(math.prod(window.shape) for window in survey.tissue) * types.grid.pixel_size**2
    pixel_size = max(backdrop.pixel_size, math.sqrt(area * len(backdrop.levels[0]) ** 0.5 / most_pixels))
    side = max(int(_LONGEST_JPEG * pixel_size / types.grid.pixel_size), 1)
    boxes = [types.grid.box(part) for window in survey.tissue for part in window.split(side)]
    pieces = {box: pixels for box in boxes if (pixels := backdrop.read(View(*box), pixel_size)) is not None}
    limits = backdrop.limits(list(pieces.values())) if pieces else (0, 1)
    shades = {box: as_bytes(pixels, limits) for box, pixels in pieces.items()}
    images = {box: Image.fromarray(one[..., 0] if one.shape[2] == 1 else one) for box, one in shades.items()}
    return [{"box": box, "source": _data_url(image, "jpeg", quality=_JPEG_QUALITY)} for box, image in images.items()]


def _data_url(image: Image.Image, file_format: str, **options: int) -> str:
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return f"data:image/{file_format};base64," + base64.b64encode(stream.getvalue()).decode()


def _ticks(coords: np.ndarray, view: View) -> np.ndarray:
    return np.rint((coords - view.box[:2]) * TICKS_PER_MICRON).astype(np.int64)


def _cells(sdata: SpatialData, survey: Survey, types: list[str], n_samples: int) -> dict[str, Any]:
    sample, most = survey.sample, _MOST_OUTLINES // n_samples
    found = sample.cells_key and outlines_in(sdata, sample.cells_key, sample.types.frame, sample.view, most)
    if not found or not len(found.vertices):
        return {"outlines": None, "cells": None}
    vertices, rings, shapes, n_in_view = found
    shapes, cell_of_ring = np.unique(shapes, return_inverse=True)
    walked = np.cumsum(np.hypot(*np.diff(vertices, axis=0, prepend=vertices[:1]).T)) // _OUTLINE_SPACING
    is_first = np.diff(rings, prepend=-1) > 0
    kept = (is_first | (np.diff(walked, prepend=-1) > 0)) & ~np.roll(is_first, -1)
    steps = np.diff(_ticks(vertices[kept], sample.view), axis=0, prepend=0)
    arrays = {"sizes": np.bincount(rings[kept]), "steps": steps.ravel(), "cells": np.diff(cell_of_ring, prepend=0)}
    outlines = {name: packed_numbers(one) for name, one in arrays.items()} | {"shown": min(most / n_in_view, 1)}
    return {"outlines": outlines, "cells": cell_layer(sdata, sample, shapes, types, n_samples)}


def _genes(survey: Survey) -> list[dict[str, Any]]:
    """Each gene's molecules row by row, as steps in y and as x."""
    x, y = _ticks(survey.markers[["x", "y"]].to_numpy(float), survey.sample.view).T
    genes = survey.markers["gene"].to_numpy(int)
    order = np.lexsort((y, genes))
    each = np.split(order, np.cumsum(np.bincount(genes, minlength=len(survey.marker_chances))))[:-1]
    return [
        {"x": packed_numbers(x[rows]), "y": packed_numbers(np.diff(y[rows], prepend=0)), "shown": chance}
        for rows, chance in zip(each, survey.marker_chances.tolist(), strict=True)
    ]


def overview(class_map: ClassMap, view: View, squares: Sequence[Square], step: int) -> str:
    """A small picture of a whole map, for print and for a reader with no JavaScript."""
    window = view.window(class_map.grid)
    step *= math.ceil(max(window.shape) / step / _OVERVIEW_SIDE)
    pixels = blank(window, step)
    for square in squares:
        square.paste(pixels, window, step)
    colors = [(0, 0, 0), *(to_rgb(class_map.colors[name]) for name in class_names(class_map))]
    palette = np.rint(np.array(colors) * 255).astype(np.uint8)
    if len(palette) > 256:
        return _data_url(Image.fromarray(palette[pixels]), "png")
    image = Image.fromarray(pixels.astype(np.uint8))
    image.putpalette(palette.tobytes())
    return _data_url(image, "png")
