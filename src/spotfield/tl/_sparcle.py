import operator
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from spatialdata import SpatialData

from spotfield._core.cells import reassign
from spotfield._core.cells.blocks import SEGMENTED, count_segmented
from spotfield._core.cells.slide_model import slide_model
from spotfield._core.geometry.stars import outlines_of
from spotfield._core.paper import sparcle as sparcle_paper
from spotfield._core.paper import sparcle_slide
from spotfield._core.runtime.checks import as_seed, check_choice, check_positive
from spotfield._core.runtime.cores import on_cores
from spotfield._core.runtime.memory import release_freed
from spotfield._core.runtime.spool import unspool
from spotfield._core.runtime.tasks import share, task
from spotfield._elements.maps.class_maps import colors_for
from spotfield._elements.maps.tissue_models import UNASSIGNED, stored_model
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.derived import reading_bins
from spotfield._elements.points.extended import extended, with_columns
from spotfield._elements.points.slide import Slide
from spotfield._elements.references.matching import References, match_reference
from spotfield._elements.segmentation import given_types
from spotfield._elements.segmentation.choice import resolve_cells
from spotfield._elements.segmentation.segments import Segments, cell_shapes, new_cell_table
from spotfield._elements.segmentation.typed_columns import add_types
from spotfield._elements.store.keys import claim
from spotfield._elements.store.results import annotating, store
from spotfield._settings import logger

_STATUS = pd.CategoricalDtype(["segmented", "reassigned", "unassigned", "excluded"])
_TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
_ADDED = {"sparcle_cell": _TEXT, "sparcle_probability": np.float32, "sparcle_status": _STATUS}


@reading_bins
def sparcle(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    cells_key: str | Sequence[str] | None = None,
    cell_column: str | None = None,
    nuclear_only: bool = False,
    extra_cells_key: str | Sequence[str] | None = None,
    flavor: Literal["refined", "paper"] = "refined",
    signatures: References | None = None,
    table_key: str | None = None,
    groupby: str | None = None,
    labels_key: str | None = None,
    min_probability: float | None = None,
    max_distance: float | None = None,
    clustering: Literal["phenograph", "dpmm"] | None = None,
    radius: float | None = None,
    weighted: bool | None = None,
    n_iterations: int | None = None,
    ndim: Literal[2, 3] = 2,
    microns_per_unit: float | Sequence[float] | None = None,
    genes: Sequence[str] | None = None,
    key_added: str = "sparcle",
    rng: int | np.random.Generator | None = 0,
) -> None:
    """Give transcripts that lie outside the segmentation to the cells that they came from.

    The default flavor scores each dangling transcript with the nearest cells, against "no cell", by its place, the
    density and the genes around it. The score was fitted to stained and to simulated tissues. Segmented transcripts
    stay where they are. No earlier step is needed.

    Parameters
    ----------
    sdata
        The object, which is changed in place.
    points_key
        The transcripts. A list is one slide in pieces.
    cells_key
        Shapes or labels, or a list of them. Where they carry a vendor's ``cell_id``, they are grouped and named by it.
    cell_column
        Instead of `cells_key`, a column of the points with each transcript's cell id.
    nuclear_only
        Keep only the rows that ``overlaps_nucleus``, ``CellComp`` or ``nucleus_id`` marks as nuclear, and decide the
        rest afresh. A cell with no such row keeps all its own. Use it where a vendor's expanded cells leave nothing
        dangling.
    extra_cells_key
        More cells, usually ``"found_cells"`` from :func:`find_cells`. They compete for dangling transcripts.
    flavor
        ``"paper"`` is Sparcle as published (Prabhakaran 2022), which is less accurate.
    signatures
        Take cell types from a reference: mean profiles, or cells with `groupby`. With none of `signatures`,
        `table_key` and `labels_key`, they are those of the map of these points or, with no map, are found here.
    table_key
        Take cell types from the column `groupby` of this table.
    groupby
        The ``obs`` column of cell types, in `signatures` or in `table_key`.
    labels_key
        Take cell types from this map, such as ``"cell_types"`` from :func:`ssam`.
    min_probability
        Leave a transcript unassigned below this probability. By default 0.33, and 0 in the paper flavor.
    max_distance
        The farthest, in µm, that a transcript may lie from its cell's segment. By default it follows each segment's
        size. In the paper flavor, from its cell's middle: by default 16.
    clustering
        Paper flavor only: how cells are clustered. By default ``"phenograph"``.
    radius
        Paper flavor only: radius of a mock cell in µm. By default 8.
    weighted
        Paper flavor only: weigh a mock cell's transcripts by inverse distance, which is the default.
    n_iterations
        Paper flavor only: rounds of assigning and clustering again. By default 3.
    ndim
        With 3, distances and shapes use ``z``.
    microns_per_unit
        Size in µm of a unit of the points' own coordinates: one number, or one for each axis.
    genes
        Use only these genes.
    key_added
        Stem of the names of the three outputs.
    rng
        Seed or generator.

    Returns
    -------
    Nothing. It adds

    ``shapes["sparcle_cells"]``
        The refined outlines. Each is one piece, and they do not overlap.
    ``tables["sparcle_table"]``
        A row for each of them, with the cell ids as ``obs_names``: sparse counts in ``X``, the counts before in
        ``layers["segmented"]``, ``obs["cluster"]``, ``obs["found"]``, and the middle in µm in ``obsm["spatial"]``.
        The clusters are the map's types. Those that were found here are named ``c0``, ``c1``, ….
        ``uns["spotfield"]["model"]["share_by_iteration"]`` is the share of the molecules with a cell, at the start
        and at the end. The paper flavor has one after each iteration.
    ``points["sparcle_transcripts"]``
        Every input row in input order, with ``sparcle_cell`` and ``sparcle_probability`` (both missing if it has no
        cell) and ``sparcle_status``: ``segmented``, ``reassigned``, ``unassigned`` or ``excluded``. In the paper
        flavor the probability is that of the mock cell's cluster, and is not calibrated.

    Examples
    --------
    >>> sf.tl.sparcle(sdata, cells_key="nucleus_boundaries")
    >>> sf.tl.sparcle(sdata, cell_column="cell_id", nuclear_only=True, min_probability=0.8)
    """
    paper = {"clustering": clustering, "radius": radius, "weighted": weighted, "n_iterations": n_iterations}
    options = _options(flavor, min_probability, max_distance, paper)
    options["seed"] = as_seed(rng)
    slide = Slide(sdata, points_key, ndim=ndim, microns_per_unit=microns_per_unit, genes=genes)
    keys, column = resolve_cells(sdata, slide, cells_key, cell_column)
    given_types.check_one_source(sdata, signatures, groupby, table_key, labels_key)
    step, shapes_key, transcripts_key = "tl.sparcle", f"{key_added}_cells", f"{key_added}_transcripts"
    claim(sdata, [shapes_key, transcripts_key, f"{key_added}_table"], step, slide.keys)
    if shapes_key in keys or transcripts_key in slide.keys:
        raise ValueError("The result would replace its own input. Choose another name with `key_added`.")

    segments = Segments(sdata, slide, keys, column, nuclear_only=nuclear_only, extra_key=extra_cells_key)
    tiles, cells = segments.tiles, segments.cells
    reference = None if signatures is None else match_reference(signatures, groupby, tiles.genes)
    types = None
    if table_key is not None and groupby is not None:
        types = given_types.from_table(sdata.tables[table_key], groupby, segments)
    elif labels_key is not None and (flavor == "paper" or not stored_model(sdata, slide.keys, labels_key)):
        types = given_types.from_map(sdata, labels_key, segments)
    if reference is not None or flavor == "paper":
        totals = count_segmented(tiles, cells)
        segments.check_holds_molecules(totals.assigned[0])
        counts = totals.counts()
        types = types if reference is None else given_types.from_reference(reference, counts)
    codes = None if types is None else types.codes
    if flavor == "paper":
        totals = sparcle_slide.published(
            tiles, cells, codes, counts, segments.centres(counts, totals.heights), **options
        )
    else:
        named = given_types.model_for(sdata, segments, labels_key, types, options["seed"])
        model = slide_model(tiles, cells, named.on(tiles.genes), codes, options["reach"])
        totals = reassign.refined(tiles, cells, model, min_probability=options["min_probability"])
        options["reach"] = float(model.reach)
    segments.check_holds_molecules(totals.assigned[0])
    # On a whole slide the sorted molecules and the counts should not be in memory together.
    tiles = segments.tiles = tiles.without_molecules()
    release_freed()

    names = share(pa.array(segments.names.array, pa.large_string()))
    batches = zip(slide.batches(None), totals.by_batch(), tiles.batches, strict=True)
    frames = [
        task(_annotated, batch, names, held=held, checksum=read.notes["checksum"]) for batch, held, read in batches
    ]
    counts, segmented = on_cores(operator.call, [totals.counts, totals.segmented])
    table = new_cell_table(counts, segments.names, tiles.genes, segments.centres(counts, totals.heights))
    table.layers["segmented"] = segmented
    outlines, assigned = outlines_of(segments.hulls, totals.extents), totals.assigned
    del totals
    release_freed()
    if reference is not None:
        types = given_types.from_reference(reference, counts)
    elif types is None and flavor == "paper":
        codes = sparcle_paper.fit_clusters(counts, clustering=options["clustering"], rng=options["seed"]).clusters
        # Not plain numbers, which would be taken for the types of a map.
        types = given_types.GivenTypes(codes, [f"c{number}" for number in range(codes.max() + 1)])
    if types is None:
        typing = model.typed.type_cells(counts, table.obsm["spatial"])
        add_types(sdata, table, f"{key_added}_table", named, typing, ["cluster"])
    else:
        table.obs["cluster"] = _clusters(types)
        table.uns["cluster_colors"] = np.array(colors_for(sdata, list(table.obs["cluster"].cat.categories)))
    table.obs["found"] = cells.found

    shares = assigned / tiles.gene_totals.sum()
    params: dict[str, Any] = {
        "cells_key": keys,
        "cell_column": column,
        "nuclear_only": nuclear_only,
        "extra_cells_key": extra_cells_key,
    }
    params |= {"flavor": flavor, "table_key": table_key, "groupby": groupby, "labels_key": labels_key, "ndim": ndim}
    params |= {"microns_per_unit": slide.units.as_argument, "genes": slide.genes, **options}
    params["max_distance"], params["rng"] = params.pop("reach"), params.pop("seed")
    record = segments.record(step, params)
    record.model["share_by_iteration"] = shares
    if types is None:
        record.model |= named.stored()
    else:
        types.enter(record)
    if reference is not None:
        record.contents["signatures"] = reference.fingerprint
    elements = {
        shapes_key: cell_shapes(outlines, table, slide.frame),
        transcripts_key: extended(slide, frames, _ADDED),
    }
    store(sdata, key_added, record, annotating(table, shapes_key, "cell_id"), elements, content=assigned)
    logger.info(f"{step}: {shares[-1]:.0%} of the molecules have a cell; {shares[0]:.0%} were segmented")


def _options(flavor: str, min_probability: float | None, max_distance: float | None, paper: dict) -> dict[str, Any]:
    """The flavor's options, checked and with its defaults filled in."""
    check_choice("flavor", flavor, ("refined", "paper"))
    check_positive(max_distance=max_distance, radius=paper["radius"])
    if max(max_distance or 0, paper["radius"] or 0) > reassign.LONGEST_REACH:
        raise ValueError(f"`max_distance` and `radius` are in µm and may be at most {reassign.LONGEST_REACH:g}.")
    if min_probability is not None and not (isinstance(min_probability, Real) and 0 <= min_probability <= 1):
        raise ValueError(f"`min_probability` must be between 0 and 1, not {min_probability!r}.")
    given = {name: value for name, value in paper.items() if value is not None}
    options: dict[str, Any] = {"min_probability": reassign.MIN_PROBABILITY, "reach": None}
    if flavor == "paper":
        options = {"min_probability": 0.0, "reach": sparcle_paper.REACH, "radius": sparcle_paper.RADIUS}
        options |= {"clustering": "phenograph", "weighted": True, "n_iterations": 3, **given}
        check_choice("clustering", options["clustering"], ("phenograph", "dpmm"))
        if not isinstance(options["n_iterations"], Integral) or options["n_iterations"] < 1:
            raise ValueError(f"`n_iterations` must be a whole number from 1, not {options['n_iterations']!r}.")
    elif given:
        raise ValueError(f"`{next(iter(given))}` is an option of `flavor='paper'` only. Leave it out, or choose that.")
    chosen = {"min_probability": min_probability, "reach": max_distance}
    return options | {name: float(value) for name, value in chosen.items() if value is not None}


def _clusters(types: given_types.GivenTypes) -> pd.Categorical:
    """Cells with no type get a category too, since squidpy refuses missing labels."""
    names = np.array([*types.names, UNASSIGNED], object)
    return pd.Categorical(names[types.codes], categories=pd.unique(names)).remove_unused_categories()


def _annotated(batch: Batch, names: pa.Array, *, held: Any, checksum: int) -> pd.DataFrame:
    if batch.checksum() != checksum:
        raise ValueError(f"The rows of {batch.key!r} have changed since they were reassigned. Run `tl.sparcle` again.")
    cell, stored = (np.asarray(values) for values in unspool(held, mapped=False))
    status = np.where(cell >= 0, stored != SEGMENTED, np.where(batch.used, np.int8(2), np.int8(3)))
    probability = np.minimum(stored / np.float32(SEGMENTED - 1), 1)
    columns = {
        "sparcle_cell": pd.array(names.take(pa.array(cell, mask=cell < 0)), dtype=_TEXT),
        "sparcle_probability": np.where(cell >= 0, probability, np.float32(np.nan)),
        "sparcle_status": pd.Categorical.from_codes(status, dtype=_STATUS),
    }
    return with_columns(batch, columns)
