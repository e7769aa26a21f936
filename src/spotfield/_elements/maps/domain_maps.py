"""Maps of domains: storing them, and keeping them as found so that curation can be undone."""

import json
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np
from spatialdata import SpatialData

from spotfield._core.geometry.grid import Grid, Raster
from spotfield._elements.maps.class_maps import ClassMap, store_class_map
from spotfield._elements.maps.class_pixels import spacing
from spotfield._elements.maps.rasters import computed
from spotfield._elements.store.records import Record, to_json


def store_domains(
    sdata: SpatialData,
    key: str,
    record: Record,
    labels: np.ndarray,
    like: ClassMap,
    *,
    names: list[str],
    types: list[str],
    pixels: np.ndarray,
) -> None:
    """Add domains on the grid of the map `like`. `pixels` is domains by classes, background first."""
    record.model["spacing"] = np.array(spacing(like))
    pixel_area, in_cells = record.model["spacing"].prod(), pixels[:, 1:].sum(axis=1)
    store_class_map(
        sdata,
        key,
        record,
        Raster(like.grid, labels),
        like.frame,
        names=names,
        column="domain",
        X=pixels[:, 1:] / np.maximum(in_cells, 1)[:, None],
        var_names=types,
        obs={"area": pixels.sum(axis=1) * pixel_area, "cell_area": in_cells * pixel_area},
        content=pixels,
    )


def as_found(domains: ClassMap, model: dict[str, Any]) -> np.ndarray:
    """The labels before any curation, on the map's present grid. The first call packs them into `model`."""
    if "found_labels" not in model:
        labels = computed(domains.array.data)
        model["found_labels"] = np.frombuffer(zlib.compress(labels.data, 1), np.uint8)
        model["found_grid"] = to_json({**asdict(domains.grid), "dtype": labels.dtype.name})
        return labels
    stored = json.loads(str(model["found_grid"]))
    grid, now = Grid.from_dict(stored), domains.grid
    labels = np.frombuffer(zlib.decompress(model["found_labels"]), stored["dtype"]).reshape(grid.shape)
    if grid == now:
        return labels
    # A query has cropped the map since.
    starts = ((np.array(now.origin) - grid.origin) / grid.pixel_size)[::-1]
    steps = [(np.arange(n) + 0.5) * now.pixel_size / grid.pixel_size for n in now.shape]
    indices = [
        (start + step).astype(int).clip(0, n - 1) for start, step, n in zip(starts, steps, grid.shape, strict=True)
    ]
    return labels[np.ix_(*indices)]
