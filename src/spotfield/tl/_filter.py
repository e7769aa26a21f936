"""Cleaning a cell-type map."""

from numbers import Real
from typing import Any

import numpy as np
from scipy import ndimage, sparse
from spatialdata import SpatialData

from spotfield._core.geometry.blobs import fill_holes, remove_blobs
from spotfield._core.geometry.grid import Window, count_labels
from spotfield._core.geometry.patches import filled_windows, islands
from spotfield._core.runtime.checks import check_positive
from spotfield._core.runtime.tasks import progress_bar
from spotfield._elements.maps.class_maps import ClassMap, class_table, read_class_map, store_class_map
from spotfield._elements.maps.class_pixels import class_names, derived_record, read_classes, spacing
from spotfield._elements.maps.fields import fields_of
from spotfield._elements.maps.masks import read_mask
from spotfield._elements.store.freshness import sources_of
from spotfield._elements.store.keys import claim, resolve
from spotfield._elements.store.rasters import computed, finest
from spotfield._settings import logger

_STEP = "tl.filter_map"
_BLOCK = 1024


def filter_map(
    sdata: SpatialData,
    *,
    labels_key: str = "cell_types",
    min_score: float | None = None,
    min_density: float | None = None,
    min_local_density: float | None = None,
    local_window: float = 150.0,
    min_area: float | None = None,
    max_hole_area: float | None = None,
    mask_key: str | None = None,
    density_key: str | None = None,
    pixel_size: float | None = None,
    key_added: str | None = None,
) -> None:
    """Make a cleaned copy of a cell-type map.

    Only the filters that you set are applied, in the order of the parameters.

    Parameters
    ----------
    sdata
        An object with a cell-type map, in 2D or 3D.
    labels_key
        The map.
    min_score
        Clear pixels whose score is lower: a probability or a correlation, as the map has it.
    min_density
        Clear pixels with fewer expected molecules a pixel.
    min_local_density
        Clear pixels whose density is under this multiple of the mean density around them.
    local_window
        The side in µm of the square or cube over which that mean is taken.
    min_area
        Clear connected pieces of one type that are smaller, in µm² (µm³ in 3D). Pixels connect through their sides.
    max_hole_area
        Fill holes of up to this size that lie within a single type.
    mask_key
        Shapes or labels. Clear pixels whose centres lie outside them.
    density_key
        The density image. By default, the one that the map was made with.
    pixel_size
        As in :func:`~spotfield.tl.domains`.
    key_added
        The name of the result, by default ``{labels_key}_filtered``.

    Returns
    -------
    Adds the labels ``cell_types_filtered``, their table and, if the map has one, their score image, which is 0 at
    every changed pixel. Pass the name as ``labels_key`` to later steps.

    Examples
    --------
    >>> sf.tl.filter_map(sdata, min_score=0.6, min_area=20, max_hole_area=20)
    >>> sf.tl.domains(sdata, labels_key="cell_types_filtered")
    """
    limits = {
        "min_score": min_score,
        "min_density": min_density,
        "min_local_density": min_local_density,
        "min_area": min_area,
        "max_hole_area": max_hole_area,
    }
    _check(limits, local_window, mask_key)
    class_map, key = read_class_map(sdata, labels_key, pixel_size=pixel_size), key_added or f"{labels_key}_filtered"
    source, grid, sizes = class_map.result, class_map.grid, np.array(spacing(class_map))
    points = source.points if source else []
    claim(sdata, [key, f"{key}_score", f"{key}_table"], _STEP, points)
    if key == labels_key or (source and key in source.inputs):
        raise ValueError("The result would replace its own input. Choose another name with `key_added`.")
    if min_score is not None and class_map.score is None:
        raise ValueError(f"{labels_key!r} has no score image, so `min_score` cannot apply. Leave it out.")
    density: Any = _density(sdata, class_map, density_key) if min_density or min_local_density else None
    inside = None if mask_key is None else read_mask(sdata, mask_key, class_map.frame)

    names = class_names(class_map)
    raster = read_classes(class_map, names)
    classes, score = raster.data, None if class_map.score is None else computed(class_map.score.data)
    blocks, n_before = filled_windows(classes, _BLOCK), np.count_nonzero(classes)
    originals = {block: classes[block.slices].copy() for block in blocks}
    with progress_bar(2 * len(blocks), "Filtering the map") as bar:
        for block in blocks:
            part = classes[block.slices]
            if min_score is not None and score is not None:
                part *= score[block.slices] >= min_score
            if min_density:
                part *= computed(density[block.slices]) >= min_density
            if min_local_density:
                part *= _locally_dense(density, block, (local_window / 2 / sizes).astype(int), min_local_density)
            bar.update()
        for island in list(islands(classes)) if min_area or max_hole_area else ():
            remove_blobs(classes[island.slices], int(np.ceil((min_area or 0) / sizes.prod() - 1e-6)))
            fill_holes(classes[island.slices], int((max_hole_area or 0) / sizes.prod() + 1e-6))
        for block in dict.fromkeys([*blocks, *filled_windows(classes, _BLOCK)]):
            part = classes[block.slices]
            if inside is not None and len(pixels := np.argwhere(part)):
                corner = (0, block.top, block.left)[-grid.ndim :]
                part[tuple(pixels[~inside(grid.centres(pixels + corner))].T)] = 0
            if score is not None:
                score[block.slices][part != originals.get(block, 0)] = 0
            bar.update(block in blocks)
    del originals
    if not classes.any():
        raise ValueError(
            f"These filters leave nothing of {labels_key!r}. Lower them, or check that the mask lies on it."
        )
    logger.info(f"{_STEP}: {np.count_nonzero(classes):,} pixels have a type, of {n_before:,} before")

    params = {"labels_key": labels_key, **limits, "local_window": local_window, "mask_key": mask_key}
    record = derived_record(sdata, _STEP, params, class_map)
    record.sources |= sources_of(sdata, [mask_key, density_key])
    record.model = {"spacing": sizes}
    table = class_map.table
    rows = [list(class_map.names.values()).index(name) for name in names]
    values = sparse.csr_array((table.n_obs, table.n_vars)) if table.X is None else table.X
    obs = {"n_pixels": count_labels(classes, len(names))[1:]}
    obs |= {name: table.obs[name].to_numpy()[rows] for name in ("markers", "in_reference") if name in table.obs}
    colors = [class_map.colors[name] for name in names]
    table = class_table(key, "cell_type", names, values[rows], list(table.var_names), colors, obs)
    store_class_map(sdata, key, record, raster, class_map.frame, table, score=score)


def _check(limits: dict[str, Any], local_window: float, mask_key: str | None) -> None:
    check_positive(local_window=local_window)
    for name, value in limits.items():
        low, high = (-1, 1) if name == "min_score" else (0, np.finfo(float).max)
        if value is not None and not (isinstance(value, Real) and low <= float(value) <= high):
            wanted = "from -1 to 1" if name == "min_score" else "of at least 0"
            raise ValueError(f"`{name}` must be a number {wanted}, not {value!r}.")
    if mask_key is None and all(value is None for value in limits.values()):
        raise ValueError(f"No filter is set. Give `mask_key` or any of {', '.join(f'`{name}`' for name in limits)}.")


def _density(sdata: SpatialData, class_map: ClassMap, density_key: str | None) -> Any:
    """The lazy (z,) y, x density under a map."""
    result = class_map.result
    own = [field.key for field in fields_of(result) if field.points == result.points] if result else []
    if density_key is None and not (own and own[0] in sdata.images):
        raise ValueError(f"{class_map.key!r} has no density image. Run `pp.density`, or name one in `density_key`.")
    (key,) = resolve(density_key, list(sdata.images), own[:1], "density_key")
    image = finest(sdata.images[key])
    if image.shape != (1, *class_map.grid.shape):
        raise ValueError(f"The image {key!r} must have one channel and the pixels of {class_map.key!r}.")
    return image.data[0]


def _locally_dense(density: Any, block: Window, reach: np.ndarray, factor: float) -> np.ndarray:
    (height, width), margin = density.shape[-2:], int(reach[-2:].max())
    top, bottom, left, right = block.grown(margin)
    outer = Window(max(top, 0), min(bottom, height), max(left, 0), min(right, width))
    values, inner = computed(density[outer.slices]), block.within(outer).slices
    mean = ndimage.uniform_filter(values, 2 * reach + 1, output=float)
    # The tolerance is for a flat density, where the running mean is off by rounding.
    return values[inner] >= factor * mean[inner] - 1e-9
