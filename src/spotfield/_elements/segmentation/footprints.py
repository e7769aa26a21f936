"""The pixels of a class map that lie under each cell of a table, whether the cells are shapes or labels."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import shapely
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.geometry.patches import Patches
from spotfield._core.geometry.polygon_pixels import pixels_in
from spotfield._core.runtime.arrays import largest_columns
from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.cores import n_cores, on_cores
from spotfield._elements.maps.class_maps import ClassMap
from spotfield._elements.maps.masks import outlines
from spotfield._elements.points.batches import as_text
from spotfield._elements.store.frame import apply
from spotfield._elements.store.freshness import check_fresh
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import lookup
from spotfield._elements.store.rasters import finest

_PIXELS_AT_ONCE = 500_000

#: Rows of the table, and for each a pixel's position in the flattened map.
Pixels = tuple[np.ndarray, np.ndarray]
#: A map's classes, and any scores.
Layer = tuple[np.ndarray | Patches, Patches | None]


def linked_table(sdata: SpatialData, table_key: str) -> AnnData:
    """A table whose rows are shapes or labels of the object."""
    resolve(table_key, list(sdata.tables), [], "table_key")
    table = sdata.tables[table_key]
    link = table.uns.get("spatialdata_attrs")
    if not link:
        raise ValueError(
            f"{table_key!r} annotates no element. Link it to its cells with `TableModel.parse(region=...)`."
        )
    regions = table.obs[link["region_key"]].unique()
    if absent := [name for name in regions if name not in sdata.shapes and name not in sdata.labels]:
        raise ValueError(f"{table_key!r} annotates {listed(absent)}, but the object has no such shapes or labels.")
    if (record := lookup(sdata, table_key)) is not None and not record.sources.keys().isdisjoint(regions):
        check_fresh(sdata, record)  # or old counts would meet new outlines
    return table


def footprints(sdata: SpatialData, table_key: str, class_map: ClassMap) -> Iterator[Pixels]:
    """Yield the cells' pixels, a bounded number at a time. A flat cell reaches through all planes of a 3D map."""
    table, grid = linked_table(sdata, table_key), class_map.grid
    link, n_found = table.uns["spatialdata_attrs"], 0
    for key, rows in table.obs.groupby(link["region_key"], observed=True).indices.items():
        element, ids = sdata[key], table.obs[link["instance_key"]].iloc[rows]
        ndim = 2 if key in sdata.shapes else min(finest(element).ndim, grid.ndim)
        to_pixels = np.linalg.solve(grid.matrix, class_map.frame.to_microns(element, key, ndim))
        shape, n_planes = grid.shape[-ndim:], grid.planes if ndim == 2 else 1
        under = _under_shapes if key in sdata.shapes else _under_labels
        for cells, pixels in under(element, ids, to_pixels, shape):
            n_found += len(cells)
            for plane in range(n_planes):
                yield rows[cells], pixels + plane * np.prod(shape)
    if not n_found:
        raise ValueError(
            f"No cell of {table_key!r} lies on {class_map.key!r}. Check the table's ids and the cells' transformation."
        )


def classes_under_cells(
    sdata: SpatialData, table_key: str, class_map: ClassMap, layers: Sequence[Layer]
) -> list[tuple[sparse.csr_array, sparse.csr_array]]:
    """For each layer on the map's grid, as cells by classes from background: the pixels, and their summed scores."""
    n_classes = [int(classes.max()) + 1 for classes, _ in layers]

    def tally(number: int, rows: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, ...]:
        classes, score = layers[number]
        index, distinct = pd.factorize(rows * n_classes[number] + classes.take(pixels))
        counts = np.bincount(index)
        return distinct, counts, counts * np.nan if score is None else np.bincount(index, score.take(pixels))

    parts = [
        on_cores(partial(tally, rows=rows, pixels=pixels), range(len(layers)))
        for rows, pixels in footprints(sdata, table_key, class_map)
    ]
    found = []
    for width, own in zip(n_classes, zip(*parts, strict=True), strict=True):
        keys, counts, sums = map(np.concatenate, zip(*own, strict=True))
        where, shape = np.divmod(keys, width), (sdata.tables[table_key].n_obs, width)
        found.append((sparse.csr_array((counts, where), shape), sparse.csr_array((sums, where), shape)))
    return found


def commonest_classes(pixels: sparse.csr_array, scores: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """From `classes_under_cells`: each cell's class from 1, or 0 if it has none; and the mean score of that class."""
    pixels.data[pixels.indices == 0] = 0
    best, cells = largest_columns(pixels), np.arange(pixels.shape[0])
    most = pixels[cells, best]
    return best * (most > 0), np.where(most > 0, scores[cells, best] / np.maximum(most, 1), np.nan)


def _under_shapes(element: Any, ids: pd.Series, to_pixels: np.ndarray, shape: tuple[int, ...]) -> Iterator[Pixels]:
    wanted, present = (pd.Index(list(map(as_text, one.tolist())), object) for one in (ids, element.index))
    cells = wanted.get_indexer(present)
    rows = np.flatnonzero(cells >= 0)
    polygons = outlines(element.iloc[rows])
    areas = np.nan_to_num(shapely.area(polygons)) * abs(np.linalg.det(to_pixels[:2, :2]))
    batch = np.cumsum(areas.clip(50, np.prod(shape))) // _PIXELS_AT_ONCE
    batches = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(batch)) + 1)

    def under(some: np.ndarray) -> Pixels:
        owners, y, x = pixels_in(polygons[some], partial(apply, to_pixels), shape)
        return cells[rows[some]][owners], y * shape[1] + x

    for start in range(0, len(batches), n_cores()):
        yield from on_cores(under, batches[start : start + n_cores()])


def _under_labels(element: Any, ids: pd.Series, to_pixels: np.ndarray, shape: tuple[int, ...]) -> Iterator[Pixels]:
    """Sample the labels about once for each pixel of the map: every few of finer pixels, several times in coarser."""
    labels, cells = da.asarray(finest(element).data), pd.Index(ids.astype(np.int64))
    ndim = len(shape)
    steps = np.ones(labels.ndim)
    steps[-ndim:] = 1 / np.linalg.norm(to_pixels[:ndim, :ndim], axis=0)[::-1]
    # A stack of planes must be seen whole, or cells could hide between them.
    steps[:-2] = steps[:-2].clip(max=1)
    places = [np.arange(min(step, n) / 2, n, step) for step, n in zip(steps, labels.shape, strict=True)]
    edges = [np.cumsum((0, *sizes)) for sizes in labels.chunks]
    for block in product(*map(range, labels.numblocks)):
        near = [at[(at >= edge[i]) & (at < edge[i + 1])] for at, edge, i in zip(places, edges, block, strict=True)]
        data = labels.blocks[block].compute(scheduler="synchronous")
        n_parts = -(-int(np.prod([len(at) for at in near])) // _PIXELS_AT_ONCE)
        for first in np.array_split(near[0], n_parts) if n_parts else ():
            axes = [first, *near[1:]]
            values = data[np.ix_(*(at.astype(int) - edge[i] for at, edge, i in zip(axes, edges, block, strict=True)))]
            where = np.nonzero(values)
            coords = np.stack([at[index] for at, index in zip(axes, where, strict=True)][::-1][:ndim], axis=1)
            pixels = np.floor(apply(to_pixels, coords))[:, ::-1].astype(np.int64)
            rows = cells.get_indexer(values[where].astype(np.int64))
            kept = (rows >= 0) & ((pixels >= 0) & (pixels < shape)).all(axis=1)
            yield rows[kept], np.ravel_multi_index(tuple(pixels[kept].T), shape)
