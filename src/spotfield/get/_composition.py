"""Which cell types make up each domain, and which lie near each other."""

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.domains.composition_bins import count_bins, windows
from spotfield._core.runtime.checks import check_choice, check_positive
from spotfield._elements.maps.class_maps import read_class_map
from spotfield._elements.maps.class_pixels import class_names, read_classes, spacing
from spotfield._elements.maps.domain_maps import type_areas, types_of


def domain_composition(
    sdata: SpatialData, *, domains_key: str = "domains", normalize: str | None = "domain"
) -> pd.DataFrame:
    """The cell types that make up each domain.

    Parameters
    ----------
    sdata
        An object with domains from :func:`~spotfield.tl.domains`.
    domains_key
        The map of domains.
    normalize
        ``"domain"`` gives shares of each domain's cell area, so rows sum to 1. ``"cell_type"`` gives shares of each
        type's area, so columns do. None gives areas in µm², or volumes in µm³.

    Returns
    -------
    A DataFrame of domains by cell types.

    Examples
    --------
    >>> sf.get.domain_composition(sdata).idxmax(axis=1)
    """
    check_choice("normalize", normalize, ("domain", "cell_type", None))
    domains = read_class_map(sdata, domains_key, "domain", strict=False)
    rows = pd.Index(domains.table.obs["domain"].astype(str), name="domain")
    types = types_of(sdata, domains.result) if domains.result else domains.table.var_names
    areas = pd.DataFrame(type_areas(sdata, domains), rows, pd.Index(types, name="cell_type"))
    if normalize == "domain":
        return areas.div(areas.sum(axis=1), axis=0).fillna(0)
    return areas if normalize is None else (areas / areas.sum()).fillna(0)


def type_neighborhoods(
    sdata: SpatialData,
    *,
    labels_key: str = "cell_types",
    radius: float = 50.0,
    enrichment: bool = True,
    pixel_size: float | None = None,
) -> pd.DataFrame:
    """Which cell types lie around each type on the map.

    Every labelled pixel is the centre of a disc or ball, measured in bins of a tenth of the radius. A pixel's own
    cell lies in its window, which raises the diagonal.

    Parameters
    ----------
    sdata
        An object with a cell-type map.
    labels_key
        The map.
    radius
        The size of a neighbourhood in µm.
    enrichment
        Give log2 of each share over the type's share in all neighbourhoods, in place of the share itself.
    pixel_size
        As in :func:`~spotfield.tl.domains`.

    Returns
    -------
    A DataFrame with a row for each type on the map, and in the columns the types around it. Enrichment is 0 where
    types mix at random, and is kept finite by one added pixel in each pair.

    Examples
    --------
    >>> sf.get.type_neighborhoods(sdata, radius=30).loc["Oligo"].nlargest(3)
    """
    check_positive(radius=radius)
    class_map = read_class_map(sdata, labels_key, pixel_size=pixel_size, strict=False)
    names = class_names(class_map)
    bins = count_bins(
        read_classes(class_map, names).data, len(names), spacing(class_map), max(radius / 10, min(radius / 2, 5))
    )
    around = np.zeros((len(names), len(names)))
    for rows, counts in windows(bins, radius):
        around += bins.counts[rows].T @ (counts / counts.sum(axis=1, keepdims=True, dtype=float))
    present = np.flatnonzero(around.any(axis=1))
    around, shown = around[np.ix_(present, present)], [names[index] for index in present]
    own = around.sum(axis=1, keepdims=True)
    values = np.log2((around + 1) / (own * around.sum(axis=0) / around.sum() + 1)) if enrichment else around / own
    return pd.DataFrame(values, pd.Index(shown, name="cell_type"), pd.Index(shown, name="neighbor"))
