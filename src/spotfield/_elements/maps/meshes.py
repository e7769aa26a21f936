"""The surfaces of a 3D map in an object."""

from collections.abc import Sequence

import numpy as np
from spatialdata import SpatialData

from spotfield._core.domains.partition import renumber
from spotfield._core.geometry.grid import Window
from spotfield._core.geometry.surfaces import Surfaces, surfaces
from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.class_maps import ClassMap, read_class_map
from spotfield._elements.maps.class_pixels import class_names, read_classes, spacing
from spotfield._elements.maps.edits import as_names
from spotfield._elements.store.lookup import lookup


def read_volume(sdata: SpatialData, key: str) -> ClassMap:
    """A 3D map of cell types or domains."""
    result = lookup(sdata, key)
    column = "domain" if result is not None and result.step == "tl.domains" else "cell_type"
    class_map = read_class_map(sdata, key, column)
    if class_map.grid.ndim != 3:
        raise ValueError(f"{key!r} is a 2D map, and surfaces need a 3D one. Make it with `ndim=3`.")
    return class_map


def map_surfaces(
    class_map: ClassMap, window: Window, groups: str | Sequence[str] | None, min_voxels: int, keep: float
) -> tuple[Surfaces, list[str]]:
    """Surfaces in µm within a window, and the names of their classes, which run from 1."""
    if not 0 < keep <= 1:
        raise ValueError(f"`keep` is the share of triangles to keep, above 0 and up to 1, not {keep!r}.")
    names = class_names(class_map)
    wanted = names if groups is None else as_names(groups)
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"There is no {listed(unknown)}. The choices are: {listed(names, 100)}.")
    classes = read_classes(class_map, names).data[window.slices]
    numbers = np.array([0, *(number * (name in wanted) for number, name in enumerate(names, 1))], classes.dtype)
    sizes = np.array(spacing(class_map)[::-1])
    corner = class_map.grid.origin + sizes * (window.left, window.top, 0)
    return surfaces(renumber(classes, numbers), corner, sizes.tolist(), min_voxels=min_voxels, keep=keep), names
