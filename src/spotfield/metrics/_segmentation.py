"""The SSAM paper's comparisons of a cell-type map with typed, segmented cells."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.domains.partition import renumber
from spotfield._core.field.maxima import vectors_at
from spotfield._core.runtime.checks import check_positive, listed
from spotfield._core.vectors.groups import correlations
from spotfield._elements.maps.class_maps import ClassMap, label_dtype, read_class_map
from spotfield._elements.maps.class_pixels import class_names, read_classes, spacing
from spotfield._elements.maps.fields import fields_of
from spotfield._elements.segmentation.footprints import classes_under_cells, footprints, linked_table

_PARTS = ("overlap", "segment_only", "map_only")


def matching_score(
    sdata: SpatialData,
    *,
    table_key: str,
    groupby: str,
    labels_key: str = "cell_types",
    rename: Mapping[str, str] | None = None,
    min_overlap: float = 0.1,
) -> pd.Series:
    """For each type, the share of its segmented cells in which the map shows that type.

    Parameters
    ----------
    sdata
        An object with a cell-type map and typed cells.
    table_key
        A table that annotates the cells' shapes or labels.
    groupby
        Its column of cell types. Cells with none are left out.
    labels_key
        The map.
    rename
        The cells' name for each type of the map, where they differ. Several may go to one.
    min_overlap
        The share of a cell's pixels that must have its type.

    Returns
    -------
    A score from 0 to 1 for each type of cell; 0 for a type that the map lacks.

    Examples
    --------
    >>> sf.metrics.matching_score(sdata, table_key="table", groupby="cell_type").mean()
    """
    if not 0 < min_overlap <= 1:
        raise ValueError(f"`min_overlap` is a share above 0 and up to 1, not {min_overlap!r}.")
    class_map = read_class_map(sdata, labels_key)
    types, classes = _in_common(sdata, table_key, groupby, class_map, rename)
    ((pixels, _),) = classes_under_cells(sdata, table_key, class_map, [(classes, None)])
    pixels.resize((len(types), len(types.categories) + 1))
    own = pixels[np.arange(len(types)), types.codes.astype(int) + 1]
    matched = pd.Series(own / np.maximum(pixels.sum(axis=1), 1) >= min_overlap, name="matching_score")
    return matched.groupby(types, observed=True).mean().set_axis(pd.Index(types.categories, name="cell_type"))


def compare_regions(
    sdata: SpatialData,
    *,
    table_key: str,
    groupby: str,
    labels_key: str = "cell_types",
    rename: Mapping[str, str] | None = None,
    n_pixels: int = 500,
    rng: int | np.random.Generator = 0,
) -> pd.DataFrame:
    """Where the map and the segmentation disagree about a type, which of them has that type's expression.

    The pixels of each type fall into three parts: ``overlap``, ``segment_only`` and ``map_only``. The field's vectors
    in each part are correlated with the mean vector of the overlap.

    Parameters
    ----------
    sdata
        An object with typed cells, and a map from :func:`~spotfield.tl.map_cell_types` with its points.
    table_key, groupby, labels_key, rename
        As in :func:`~spotfield.metrics.matching_score`.
    n_pixels
        The most pixels to draw from each part of each type.
    rng
        Seed or generator.

    Returns
    -------
    A DataFrame indexed by ``cell_type`` and ``part``: the ``area`` in µm² (µm³ in 3D), the median Pearson
    ``correlation`` and its ``lower_quartile`` and ``upper_quartile``. Correlations are missing for an empty part, and
    for a type with no overlap.

    Examples
    --------
    >>> sf.metrics.compare_regions(sdata, table_key="table", groupby="cell_type")["correlation"].unstack()
    """
    check_positive(n_pixels=n_pixels)
    class_map = read_class_map(sdata, labels_key)
    result, grid = class_map.result, class_map.grid
    fields = [field for field in fields_of(result) if field.points == result.points] if result else []
    if not fields:
        raise ValueError(f"{labels_key!r} was not made from molecules. Use a map from `tl.map_cell_types`.")
    types, classes = _in_common(sdata, table_key, groupby, class_map, rename)
    _, tiles = fields[0].open(sdata)
    segments = np.zeros_like(classes)
    for rows, pixels in footprints(sdata, table_key, class_map):
        segments.ravel()[pixels] = types.codes[rows].astype(int) + 1

    rng, chosen, sizes = np.random.default_rng(rng), [], []
    for number in range(1, len(types.categories) + 1):
        in_segments, on_map = np.flatnonzero(segments == number), np.flatnonzero(classes == number)
        agree = classes.ravel()[in_segments] == number
        for pixels in (in_segments[agree], in_segments[~agree], on_map[segments.ravel()[on_map] != number]):
            sizes.append(len(pixels))
            chosen.append(rng.choice(pixels, min(len(pixels), int(n_pixels)), replace=False))
    indices = np.stack(np.unravel_index(np.concatenate(chosen), grid.shape), axis=1)
    vectors = vectors_at(tiles, grid, fields[0].bandwidth, indices)
    edges = np.cumsum([0, *map(len, chosen)])
    quartiles = np.full((len(chosen), 3), np.nan)
    for part in np.flatnonzero(sizes):
        overlap = part - part % len(_PARTS)
        if sizes[overlap]:
            mean = vectors[edges[overlap] : edges[overlap + 1]].mean(axis=0)[None]
            own = vectors[edges[part] : edges[part + 1]].toarray()
            quartiles[part] = np.percentile(correlations(own, mean), [50, 25, 75])
    index = pd.MultiIndex.from_product([types.categories, _PARTS], names=["cell_type", "part"])
    frame = pd.DataFrame(quartiles, index, ["correlation", "lower_quartile", "upper_quartile"])
    frame.insert(0, "area", np.array(sizes) * np.prod(spacing(class_map)))
    return frame


def _in_common(
    sdata: SpatialData, table_key: str, groupby: str, class_map: ClassMap, rename: Mapping[str, str] | None
) -> tuple[pd.Categorical, np.ndarray]:
    """The cells' types, and the map with i + 1 for the i-th of those types and 0 for all else."""
    obs = linked_table(sdata, table_key).obs
    if groupby not in obs:
        raise ValueError(f"{table_key!r} has no column {groupby!r}. Its columns are: {listed(obs.columns, 30)}.")
    types = pd.Categorical(obs[groupby]).remove_unused_categories().rename_categories(str)
    names, renamed = (
        class_names(class_map),
        {str(old): str(new) for old, new in dict({} if rename is None else rename).items()},
    )
    numbers = types.categories.get_indexer([renamed.get(name, name) for name in names]) + 1
    if not numbers.any():
        raise ValueError(
            f"The map's types ({listed(names, 4)}) and the cells' ({listed(types.categories, 4)}) share no name. "
            "Name the clusters with `tl.annotate`, or pass `rename`."
        )
    numbers = np.append(0, numbers).astype(label_dtype(len(types.categories)))
    return types, renumber(read_classes(class_map, names).data, numbers)
