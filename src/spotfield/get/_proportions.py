"""How much of each sample is of each cell type or domain."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.runtime.arrays import row_blocks
from spotfield._elements.maps.class_maps import ClassMap
from spotfield._elements.maps.class_pixels import class_names, read_classes, spacing
from spotfield._elements.store.lookup import only_reading
from spotfield._settings import logger
from spotfield.get._samples import Keys, Samples, combinations, joined


def proportions(
    sdata: SpatialData,
    *,
    of: str = "cell_type",
    within: str | None = None,
    table_key: Keys = None,
    labels_key: Keys = None,
    normalize: bool = True,
) -> pd.DataFrame:
    """The share of each cell type, or of each domain, in each sample.

    It counts cells if every sample has clean ones from :func:`~spotfield.tl.decontaminate`, and otherwise measures
    area on the maps. Cells and pixels with no label are left out.

    Parameters
    ----------
    sdata
        An object with one sample, or with several from ``tl.ssam(samples=...)``.
    of
        ``"cell_type"``, ``"domain"``, or any column of a table of cells.
    within
        Another of those, by which each sample is divided first.
    table_key, labels_key
        As in :func:`pseudobulk`: count the cells of these tables, or measure these maps.
    normalize
        With False, numbers of cells, or areas in µm² (volumes in µm³).

    Returns
    -------
    A DataFrame with a row for each sample, or for each sample and `within`. Rows sum to 1. ``attrs["unit"]`` is
    ``"cells"`` or ``"area"``.

    Examples
    --------
    >>> sf.get.proportions(sdata)
    >>> sf.get.proportions(sdata, of="domain", labels_key="cell_types")
    >>> sf.get.proportions(sdata, within="domain", normalize=False)
    """
    if of == within or "sample" in (of, within):
        raise ValueError("`of` and `within` must differ from each other and from 'sample', which the rows always are.")
    with only_reading(sdata):
        samples, columns = Samples.choose(sdata, table_key, labels_key), [*filter(None, [within]), of]
        if samples.are_cells:
            parts = [labels.assign(_amount=1) for labels in samples.labels(sdata, columns).values()]
        else:
            parts = [_areas(sample, columns, maps) for sample, maps in samples.maps(sdata, columns).items()]
    amounts = joined(parts).groupby(["sample", *columns], observed=True)["_amount"].sum()
    table = amounts.unstack(fill_value=0).sort_index().sort_index(axis=1)
    table = table.div(table.sum(axis=1), axis=0) if normalize else table
    table.columns = table.columns.astype(str)
    if within is None:
        table.index = table.index.astype(str)
    table.attrs["unit"] = "cells" if samples.are_cells else "area"
    logger.info(f"get.proportions: from {samples}")
    return table


def _areas(sample: str, columns: Sequence[str], maps: Sequence[ClassMap]) -> pd.DataFrame:
    """The area of each combination of the maps' classes."""
    if len({one.grid for one in maps}) > 1:
        raise ValueError(f"{maps[0].key!r} and {maps[1].key!r} have different pixels. Run `tl.domains` again.")
    names = [class_names(one) for one in maps]
    shape = tuple(len(some) + 1 for some in names)
    rasters = [read_classes(one, some).data for one, some in zip(maps, names, strict=True)]
    rasters = [one.reshape(-1, one.shape[-1]) for one in rasters]
    pixels = np.zeros(np.prod(shape), np.int64)
    for rows in row_blocks(*rasters[0].shape):
        labelled = rasters[-1][rows] > 0
        combined = np.ravel_multi_index([one[rows][labelled] for one in rasters], shape)
        pixels += np.bincount(combined, minlength=len(pixels))
    areas = combinations(sample, maps, columns).assign(_amount=pixels * np.prod(spacing(maps[0])))
    return areas[pixels > 0]
