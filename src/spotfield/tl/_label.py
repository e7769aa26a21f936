"""Reading the maps at transcripts and cells."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.geometry.grid import Grid
from spotfield._core.geometry.patches import Patches
from spotfield._core.model.units import Part
from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.tasks import share, task
from spotfield._elements.maps.class_maps import ClassMap, read_class_map
from spotfield._elements.maps.class_pixels import class_names, derived_record, domains_of, lazy_classes
from spotfield._elements.maps.tissue_models import (
    UNASSIGNED,
    UNASSIGNED_COLOR,
    NamedModel,
    map_under,
    model_of_map,
    stored_model,
)
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.extended import extended, with_columns
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.footprints import classes_under_cells, commonest_classes, linked_table
from spotfield._elements.segmentation.typed_columns import SCORE, STATE, add_types, counts_of, raw_counts
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.fingerprints import placement_of
from spotfield._elements.store.frame import apply
from spotfield._elements.store.freshness import staleness
from spotfield._elements.store.lookup import column_records, lookup, note_columns
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import store
from spotfield._settings import logger


@dataclass(frozen=True)
class _Layer:
    """A copy of a map, so that a lazy result never reads a store that has changed since."""

    names: list[str]
    grid: Grid
    classes: Patches
    score: Patches | None

    @classmethod
    def of(cls, class_map: ClassMap) -> _Layer:
        names = class_names(class_map)
        score = None if class_map.score is None else Patches(class_map.score.data)
        return cls(names, class_map.grid, Patches(lazy_classes(class_map, names)), score)

    def named(self, classes: np.ndarray) -> pd.Categorical:
        return pd.Categorical.from_codes(classes.astype(np.int32) - 1, self.names)


def label_transcripts(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    labels_key: str = "cell_types",
    domains_key: str | None = None,
    key_added: str = "labelled_transcripts",
) -> None:
    """Give every transcript the cell type, score and domain of the pixel that it lies in.

    Parameters
    ----------
    sdata
        An object with points and a cell-type map that share a coordinate system.
    points_key
        The points, or the pieces of one slide. By default, those that the map was made from.
    labels_key
        The cell-type map.
    domains_key
        The map of domains. By default, the one found on that map, if there is any.
    key_added
        The name of the new points.

    Returns
    -------
    Adds the lazy points ``labelled_transcripts``: every input row in order with its columns, plus ``cell_type``,
    ``cell_type_score`` and, if there are domains, ``domain``. They are missing on background. An input column with
    one of those names is kept as ``{name}_input``.

    Examples
    --------
    >>> sf.tl.label_transcripts(sdata)
    >>> sdata["labelled_transcripts"].head()
    """
    maps = _maps(sdata, labels_key, domains_key)
    source = maps["cell_type"].result
    if points_key is None and source and source.points and set(source.points) <= set(sdata.points):
        points_key = source.points
    # The maps are reached through their transformations, so the points' units do not matter.
    slide = Slide(sdata, points_key, ndim=max(one.grid.ndim for one in maps.values()), microns_per_unit=1)
    if key_added in slide.keys:
        raise ValueError("The result would replace its own input. Choose another name with `key_added`.")
    first = slide.points[slide.keys[0]]
    to_maps = {column: one.frame.to_microns(first, slide.keys[0], one.grid.ndim) for column, one in maps.items()}
    added = {"cell_type": "category", SCORE: np.float32} | dict.fromkeys(maps, "category")
    kept = {f"{name}_input": name for name in added if name in first.columns}
    if taken := [name for name in kept if name in first.columns]:
        raise ValueError(f"The points have the columns {listed([*taken, *kept.values()])}. Rename or drop some first.")
    layers = share({column: _Layer.of(one) for column, one in maps.items()})
    frames = [task(_label_batch, batch, layers, to_maps=to_maps, kept=kept) for batch in slide.batches(None)]
    points = extended(slide, frames, {**{new: first[old].dtype for new, old in kept.items()}, **added})
    record = _record(sdata, "tl.label_transcripts", maps)
    record.points = slide.keys
    store(sdata, key_added, record, None, {key_added: points})


def label_cells(
    sdata: SpatialData,
    *,
    table_key: str,
    labels_key: str | None = None,
    domains_key: str | None = None,
    key_added: str | None = None,
) -> None:
    """Give every cell of a table its type, from its own molecules, and its domain.

    The types are those of the map's tissue model. With no map, the model is fitted to the cells. A map that has no
    model, such as your own or the paper's, gives each cell the commonest type among its pixels.

    Parameters
    ----------
    sdata
        The object.
    table_key
        A table that annotates shapes or labels. If it has no raw counts, the molecules in those are counted.
    labels_key
        The cell-type map. By default ``"cell_types"``, or else the map of the table's points.
    domains_key
        The map of domains. By default, the one found on that map, if there is any.
    key_added
        A prefix for the new columns. It is needed if the table has columns of its own with their names.

    Returns
    -------
    Adds to the table's ``obs`` the columns ``cell_type``, ``cell_state``, ``cell_type_score`` (the probability of that
    type) and, if there are domains, ``domain``, with the maps' colours in ``uns``. A cell with no evidence is
    ``"unassigned"``. The columns follow later curation.

    Examples
    --------
    >>> sf.tl.label_cells(sdata, table_key="sparcle_table")
    >>> sf.tl.label_cells(sdata, table_key="table", key_added="ssam")
    """
    table, record = linked_table(sdata, table_key), lookup(sdata, table_key)
    if labels_key is None:
        labels_key = "cell_types" if "cell_types" in sdata else map_under(sdata, record.points if record else [])
    maps = _maps(sdata, labels_key, domains_key) if labels_key else {}
    if domains_key and not maps:
        maps = {"domain": read_class_map(sdata, domains_key, "domain")}
    prefix = f"{key_added}_" if key_added else ""
    if not all(letter.isalnum() or letter in "_-." for letter in prefix):
        raise ValueError(f"{key_added!r} cannot begin a column's name. Use letters, digits, '_', '-' and '.'.")
    ours = column_records(table)
    wanted = {(prefix + name).lower() for name in (*maps, "cell_type", SCORE, STATE)}
    if theirs := [name for name in table.obs if name.lower() in wanted and name not in ours]:
        raise ValueError(
            f"{table_key!r} already has {listed(theirs)}, which `tl.label_cells` did not add. "
            "Give the new columns a prefix with `key_added`, or drop those."
        )

    with transaction(sdata):
        also = ["cluster"] if "cluster" in ours and not prefix else []
        if _add_types(sdata, table_key, maps.get("cell_type"), [prefix + "cell_type", *also]):
            maps.pop("cell_type", None)
        _add_columns(sdata, table_key, maps, prefix)
        if "domain" not in maps and prefix + "domain" in ours:
            table.obs = table.obs.drop(columns=prefix + "domain", errors="ignore")
            note_columns(table, {prefix + "domain": None})
    n_typed = (table.obs[prefix + "cell_type"] != UNASSIGNED).sum()
    logger.info(f"tl.label_cells: {n_typed:,} of the {table.n_obs:,} cells in {table_key!r} have a type")


def refresh_columns(sdata: SpatialData, key: str) -> None:
    """Cells that have their types or domains from this map take them anew."""
    for table_key, table in sdata.tables.items():
        records = {name: one for name, one in column_records(table).items() if one.step != "tl.distance_to"}
        columns = [name for name in table.obs if name in records and not name.endswith((SCORE, STATE))]
        columns = [
            name for name in columns if key in records[name].inputs and staleness(sdata, records[name], read=False)
        ]
        # Cells that are gone or out of date themselves keep columns that every reader refuses.
        with suppress(ValueError):
            for name in columns:
                kind = "domain" if name.endswith("domain") else "cell_type"
                class_map = read_class_map(sdata, key, kind)
                if kind == "domain" or not _add_types(sdata, table_key, class_map, [name]):
                    _add_columns(sdata, table_key, {kind: class_map}, name.removesuffix(kind), name)


def _add_types(sdata: SpatialData, table_key: str, class_map: ClassMap | None, columns: list[str]) -> bool:
    """Type the cells by their molecules. False if the map has no model, or if the molecules are gone."""
    record = lookup(sdata, table_key)
    model = model_of_map(sdata, class_map) if class_map else stored_model(sdata, [], table_key=table_key)
    source = class_map.result if class_map else record
    points = source.points if source else []
    if class_map and (
        model is None or (raw_counts(sdata.tables[table_key]) is None and not set(points) <= set(sdata.points))
    ):
        return False
    counts, genes, places = counts_of(sdata, table_key, points, model.genes if model else None)
    model = model or NamedModel.of_cells([Part(counts, places)], genes, 0)
    add_types(sdata, sdata.tables[table_key], table_key, model, model.on(genes).type_cells(counts, places), columns)
    return True


def _add_columns(sdata: SpatialData, table_key: str, maps: dict[str, ClassMap], prefix: str, name: str = "") -> None:
    """The commonest class among each cell's pixels. A `name` replaces the column's usual one."""
    table = sdata.tables[table_key]
    records: dict[str, Record | None] = {}
    layers = {column: _Layer.of(one) for column, one in maps.items()}
    for kind, under in _under_cells(sdata, table_key, maps, layers).items():
        (best, scores), column = commonest_classes(*under), name or prefix + kind
        named = layers[kind].named(best)
        if kind == "cell_type" and UNASSIGNED not in named.categories:
            named = named.add_categories(UNASSIGNED).fillna(UNASSIGNED)
        # Plots and squidpy cannot handle a category with no cell.
        table.obs[column] = named = named.remove_unused_categories()
        table.uns[f"{column}_colors"] = np.array(
            [maps[kind].colors.get(one, UNASSIGNED_COLOR) for one in named.categories], str
        )
        records[column] = record = _record(sdata, "tl.label_cells", {kind: maps[kind]})
        record.key, record.points = table_key, []
        if column == prefix + "cell_type":
            table.obs[prefix + SCORE], records[prefix + SCORE] = scores.astype(np.float32), record
            if prefix + STATE in column_records(table):
                table.obs, records[prefix + STATE] = table.obs.drop(columns=prefix + STATE, errors="ignore"), None
    note_columns(table, records)


def _under_cells(sdata: SpatialData, table_key: str, maps: dict[str, ClassMap], layers: dict[str, _Layer]) -> dict:
    """`classes_under_cells` by column. Maps that lie alike share the search for the cells' pixels."""
    found: dict = {}
    for _, group in itertools.groupby(maps, lambda column: (maps[column].grid, placement_of(maps[column].array))):
        columns = list(group)
        pairs = [(layers[column].classes, layers[column].score) for column in columns]
        found |= zip(columns, classes_under_cells(sdata, table_key, maps[columns[0]], pairs), strict=True)
    return found


def _maps(sdata: SpatialData, labels_key: str, domains_key: str | None) -> dict[str, ClassMap]:
    types, domains = read_class_map(sdata, labels_key), domains_of(sdata, labels_key, domains_key)
    return {"cell_type": types} if domains is None else {"cell_type": types, "domain": domains}


def _record(sdata: SpatialData, step: str, maps: dict[str, ClassMap]) -> Record:
    params = {"domains_key" if column == "domain" else "labels_key": one.key for column, one in maps.items()}
    return replace(derived_record(sdata, step, params, *maps.values()), densities=[])


def _label_batch(
    batch: Batch, layers: dict[str, _Layer], *, to_maps: dict[str, np.ndarray], kept: dict[str, str]
) -> pd.DataFrame:
    columns = {new: batch.frame[old].array for new, old in kept.items()}
    for column, layer in layers.items():
        grid = layer.grid
        with np.errstate(invalid="ignore"):
            coords = apply(to_maps[column], batch.coords[:, : grid.ndim])
        inside, indices = grid.indices(coords)
        pixels, classes = np.ravel_multi_index(tuple(indices.T), grid.shape), np.zeros(len(coords), layer.classes.dtype)
        classes[inside] = layer.classes.take(pixels)
        columns[column] = layer.named(classes)
        if column == "cell_type":
            columns[SCORE] = np.full(len(coords), np.nan, np.float32)
            if layer.score is not None:
                columns[SCORE][classes > 0] = layer.score.take(pixels[classes[inside] > 0])
    return with_columns(batch, columns)
