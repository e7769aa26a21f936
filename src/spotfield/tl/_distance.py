"""How far each cell lies from some types or domains."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import shapely
from spatialdata import SpatialData

from spotfield._core.geometry.distances import edge_of, signed_distances, without_specks
from spotfield._core.geometry.grid import Grid
from spotfield._core.runtime.checks import check_positive, listed
from spotfield._elements.maps.class_maps import ClassMap, read_class_map
from spotfield._elements.maps.class_pixels import class_names, derived_record, domains_of, read_classes
from spotfield._elements.maps.edits import Name, as_names
from spotfield._elements.maps.tissue_models import map_under
from spotfield._elements.store.cell_tables import cell_table_keys
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.frame import apply
from spotfield._elements.store.freshness import check_fresh
from spotfield._elements.store.lookup import column_records, lookup, note_columns, regions_of
from spotfield._elements.store.sample_outlines import sample_outlines
from spotfield._settings import logger

_STEP = "tl.distance_to"


def distance_to(
    sdata: SpatialData,
    *,
    types: Name | Sequence[Name] | None = None,
    domains: Name | Sequence[Name] | None = None,
    table_key: str | Sequence[str] | None = None,
    bands: Sequence[float] = (0, 25, 50, 100, 200),
    min_area: float = 500.0,
    labels_key: str | None = None,
    domains_key: str | None = None,
    key_added: str = "distance",
) -> None:
    """Measure how far each cell lies from the edge of some cell types or domains.

    Parameters
    ----------
    sdata
        An object with a map and a table of cells.
    types, domains
        The names of the types, or else of the domains, that together make the region.
    table_key
        The table of cells, or several. By default the clean cells of each sample, or else the best that it has.
    bands
        The distances in µm at which one band ends and the next begins.
    min_area
        Smaller patches and holes, in µm², are specks and do not count. The default is about five cells.
    labels_key, domains_key
        The map of types, or of domains. By default that of each table's own sample.
    key_added
        The name of the column.

    Returns
    -------
    Adds ``obs["distance"]``, in µm and negative inside the region, and ``obs["distance_band"]``, such as
    ``"0 to 25 µm"``. Both are missing in a sample that has no such region.

    Examples
    --------
    >>> sf.tl.distance_to(sdata, types=["tumour"], bands=[50])
    >>> sf.get.pseudobulk(sdata, groupby=["cell_type", "distance_band"])
    """
    if (types is None) == (domains is None):
        raise ValueError("Name either `types` or `domains`.")
    check_positive(min_area=min_area)
    edges, wanted = np.atleast_1d(bands).astype(float), as_names(domains if types is None else types)
    if not len(edges) or not np.isfinite(edges).all() or (np.diff(edges) <= 0).any():
        raise ValueError(f"`bands` must be distances in µm that rise, not {bands!r}.")
    columns, n_measured = [key_added, f"{key_added}_band"], 0
    with transaction(sdata):
        for key in cell_table_keys(sdata, table_key):
            table, record = sdata.tables[key], lookup(sdata, key)
            if theirs := [name for name in columns if name in table.obs and name not in column_records(table)]:
                raise ValueError(f"{key!r} already has {listed(theirs)}. Choose another name with `key_added`.")
            points = record.points if record else []
            if record:
                check_fresh(sdata, record)
            class_map = _map(sdata, labels_key or map_under(sdata, points) or "cell_types", domains_key, types is None)
            distances = _measure(sdata, key, class_map, wanted, min_area)
            table.obs = table.obs.assign(**dict(zip(columns, [distances, _bands(distances, edges)], strict=True)))
            params = {"domains_key" if types is None else "labels_key": class_map.key, "names": wanted}
            source = replace(derived_record(sdata, _STEP, params, class_map), key=key, points=[], densities=[])
            note_columns(table, dict.fromkeys(columns, source))
            n_measured += np.isfinite(distances).sum()
        if not n_measured:
            raise ValueError(f"{listed(wanted)} has no patch of {min_area:g} µm² with an edge. Lower `min_area`.")
    logger.info(f"{_STEP}: measured {n_measured:,} cells from the edge of {listed(wanted)}")


def _map(sdata: SpatialData, labels_key: str, domains_key: str | None, of_domains: bool) -> ClassMap:
    if not of_domains:
        return read_class_map(sdata, labels_key)
    return domains_of(sdata, labels_key, domains_key) or read_class_map(sdata, "domains", "domain")


def _measure(sdata: SpatialData, table_key: str, class_map: ClassMap, wanted: list[str], min_area: float) -> np.ndarray:
    names, grid, places = class_names(class_map), class_map.grid, _places(sdata, table_key, class_map)
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"{class_map.key!r} has no {listed(unknown)}. The choices are: {listed(names, 40)}.")
    mask = np.append(False, np.isin(names, wanted))[read_classes(class_map, names).data]
    if places.shape[1] < grid.ndim:  # cells with no height
        mask, grid = mask.any(axis=0), Grid(grid.origin[:2], grid.pixel_size, grid.shape[1:])
    mask, places = without_specks(mask, grid.pixel_size, min_area), places[:, : grid.ndim]
    edge = edge_of(mask, grid)
    outlines = sample_outlines(sdata, class_map.result.points) if class_map.result else None
    if outlines is None:
        return signed_distances(places, edge, mask, grid)
    # The cores of a microarray are separate tissues.
    distances = np.full(len(places), np.nan)
    for outline in outlines:
        cells, near = (shapely.contains_xy(outline, some[:, :2]) for some in (places, edge))
        distances[cells] = signed_distances(places[cells], edge[near], mask, grid)
    return distances


def _places(sdata: SpatialData, table_key: str, class_map: ClassMap) -> np.ndarray:
    """The cells' middles in µm. Only our own tables are sure to hold them so."""
    table = sdata.tables[table_key]
    if "spotfield" in table.uns and "spatial" in table.obsm:
        return np.asarray(table.obsm["spatial"], float)
    region, *others = regions_of(table) or [""]
    if others or region not in sdata.shapes:
        raise ValueError(
            f"{table_key!r} does not annotate one shapes element. Count its cells with `pp.count_transcripts`."
        )
    shapes = sdata.shapes[region]
    middles = shapely.centroid(
        shapes.geometry.loc[table.obs[table.uns["spatialdata_attrs"]["instance_key"]]].to_numpy()
    )
    return apply(class_map.frame.to_microns(shapes, region), shapely.get_coordinates(middles))


def _bands(distances: np.ndarray, edges: np.ndarray) -> pd.Categorical:
    between = [f"{low:g} to {high:g} µm" for low, high in itertools.pairwise(edges)]
    names = ["inside" if edges[0] == 0 else f"under {edges[0]:g} µm", *between, f"over {edges[-1]:g} µm"]
    return pd.cut(distances, [-np.inf, *edges, np.inf], labels=names).remove_unused_categories()
