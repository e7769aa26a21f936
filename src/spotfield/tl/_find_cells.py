from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.cells.blocks import count_segmented
from spotfield._core.cells.missed import find_missed
from spotfield._core.cells.slide_model import slide_model
from spotfield._core.runtime.checks import as_seed, check_positive
from spotfield._elements.maps.tissue_models import stored_model
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation import given_types
from spotfield._elements.segmentation.choice import resolve_cells
from spotfield._elements.segmentation.segments import (
    Segments,
    cell_shapes,
    new_cell_table,
)
from spotfield._elements.store.keys import claim
from spotfield._elements.store.results import annotating, store
from spotfield._settings import logger

_RADII = 2.0, 30.0


def find_cells(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    cells_key: str | Sequence[str] | None = None,
    cell_column: str | None = None,
    nuclear_only: bool = False,
    labels_key: str | None = None,
    radius: float | None = None,
    min_probability: float = 0.4,
    ndim: Literal[2, 3] = 2,
    microns_per_unit: float | Sequence[float] | None = None,
    genes: Sequence[str] | None = None,
    key_added: str = "found_cells",
    rng: int | np.random.Generator | None = 0,
) -> None:
    """Find cells that the molecules show and the segmentation lacks.

    With no segmentation at all, it finds all cells from the molecules alone. Each gets a probability, from a score
    fitted to stained and to simulated tissues. No earlier step is needed.

    Parameters
    ----------
    sdata
        The object, which is changed in place.
    points_key
        The transcripts. A list is one slide in pieces.
    cells_key
        The cells that are known: shapes or labels, or a list of them. An empty list ignores any segmentation.
    cell_column
        Instead of `cells_key`, a column of the points with each transcript's cell id.
    nuclear_only
        Take only the nuclear rows as segmented, as in :func:`sparcle`.
    labels_key
        Take the known cells' types from this map, such as ``"cell_types"``. By default from the map of these
        points, if any.
    radius
        Radius in µm of the usual cell, to start from. By default it follows the known cells, and is 6 without any.
    min_probability
        Report only the cells that have this probability.
    ndim
        With 3, distances and shapes use ``z``. The outlines are 2D either way.
    microns_per_unit
        Size in µm of a unit of the points' own coordinates: one number, or one for each axis.
    genes
        Use only these genes.
    key_added
        Name of the shapes, and stem of the table's.
    rng
        Seed or generator.

    Returns
    -------
    Nothing. Unless it finds no cell, it adds

    ``shapes["found_cells"]``
        Outlines of whole cells, which :func:`sparcle` takes as `extra_cells_key`.
    ``tables["found_cells_table"]``
        The counts of the unsegmented transcripts in each, its middle in µm in ``obsm["spatial"]``, and in
        ``obs["probability"]`` the chance that it is a cell of its own, and not a part of another or debris.

    Examples
    --------
    >>> sf.tl.find_cells(sdata, cells_key="nucleus_boundaries")
    >>> sf.tl.sparcle(sdata, cells_key="nucleus_boundaries", extra_cells_key="found_cells")
    """
    check_positive(radius=radius)
    if radius is not None and not _RADII[0] <= radius <= _RADII[1]:
        raise ValueError(f"`radius` is in µm and must be between {_RADII[0]:g} and {_RADII[1]:g}, not {radius!r}.")
    if not (isinstance(min_probability, Real) and 0 <= min_probability <= 1):
        raise ValueError(f"`min_probability` must be between 0 and 1, not {min_probability!r}.")
    seed, step = as_seed(rng), "tl.find_cells"
    slide = Slide(sdata, points_key, ndim=ndim, microns_per_unit=microns_per_unit, genes=genes)
    alone = cell_column is None and isinstance(cells_key, list | tuple) and not cells_key
    keys, column = ([], None) if alone else resolve_cells(sdata, slide, cells_key, cell_column, required=False)
    given_types.check_one_source(sdata, None, None, None, labels_key)
    claim(sdata, [key_added, f"{key_added}_table"], step, slide.keys)
    if key_added in keys:
        raise ValueError("The result would replace its own input. Choose another name with `key_added`.")

    segments = Segments(sdata, slide, keys, column, nuclear_only=nuclear_only, exact=True)
    n_known, tiles = len(segments.names), segments.tiles
    has_no_model = labels_key and n_known and not stored_model(sdata, slide.keys, labels_key)
    types = given_types.from_map(sdata, labels_key, segments) if labels_key and has_no_model else None
    typed = given_types.model_for(sdata, segments, labels_key, types, seed).on(tiles.genes)
    model = slide_model(tiles, segments.cells, typed, types and types.codes, None)
    outlines, probability = find_missed(tiles, segments.cells, model, radius=radius, min_probability=min_probability)
    segments.add_found(outlines)
    totals = count_segmented(tiles, segments.cells)
    counts = totals.counts()
    if n_known:
        segments.check_holds_molecules(counts.indptr[n_known])
    params: dict[str, Any] = {"cells_key": keys, "cell_column": column, "nuclear_only": nuclear_only}
    params |= {"labels_key": labels_key, "radius": radius, "ndim": ndim, "genes": slide.genes, "rng": seed}
    params["min_probability"] = float(min_probability)
    record = segments.record(step, {**params, "microns_per_unit": slide.units.as_argument})
    if types:
        types.enter(record)
    if not len(outlines):
        # spatialdata holds no empty shapes. The record lets `extra_cells_key` name the result all the same.
        store(sdata, key_added, record, None, {})
        logger.info(f"{step}: found no cell beside the {n_known:,} known, and added nothing")
        return
    names = "found_" + pd.RangeIndex(1, len(outlines) + 1).astype(str)
    table = new_cell_table(counts[n_known:], names, tiles.genes, segments.centres(counts, totals.heights)[n_known:])
    table.obs["probability"] = probability
    shapes = cell_shapes(outlines, table, slide.frame)
    store(
        sdata,
        key_added,
        record,
        annotating(table, key_added, "cell_id"),
        {key_added: shapes},
        content=segments.hulls[n_known:],
    )
    logger.info(f"{step}: found {len(outlines):,} cells beside the {n_known:,} known")
