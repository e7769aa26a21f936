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
from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.tasks import share, task
from spotfield._elements.maps.class_maps import ClassMap, read_class_map
from spotfield._elements.maps.class_pixels import class_names, derived_record, domains_of, lazy_classes
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.extended import extended, with_columns
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.footprints import classes_under_cells, commonest_classes, linked_table
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.fingerprints import placement_of
from spotfield._elements.store.frame import apply
from spotfield._elements.store.freshness import staleness
from spotfield._elements.store.lookup import column_records, note_columns
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import store
from spotfield._settings import logger

_SCORE = "cell_type_score"


@dataclass(frozen=True)
class _Layer:
    """A copy of a map, so that a lazy result never reads a store that has changed since."""

    names: list[str]
    grid: Grid
    classes: Patches
    score: Patches | None

    @classmethod
    def of(cls, class_map: ClassMap) -> "_Layer":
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
    added = {"cell_type": "category", _SCORE: np.float32} | dict.fromkeys(maps, "category")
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
    labels_key: str = "cell_types",
    domains_key: str | None = None,
    key_added: str | None = None,
) -> None:
    """Give every cell of a table the commonest cell type and domain among its pixels.

    Parameters
    ----------
    sdata
        An object with a cell-type map.
    table_key
        A table that annotates shapes or labels, in any coordinate system that they share with the map.
    labels_key
        The cell-type map.
    domains_key
        The map of domains. By default, the one found on that map, if there is any.
    key_added
        A prefix for the new columns. It is needed if the table has columns of its own with their names.

    Returns
    -------
    Adds to the table's ``obs`` the columns ``cell_type``, ``cell_type_score`` (the mean score of the cell's pixels of
    that type) and, if there are domains, ``domain``, with the maps' colours in ``uns``. They are missing for a cell
    that lies wholly on background.

    Examples
    --------
    >>> sf.tl.label_cells(sdata, table_key="sparcle_table")
    >>> sf.tl.label_cells(sdata, table_key="table", key_added="ssam")
    """
    maps, table = _maps(sdata, labels_key, domains_key), linked_table(sdata, table_key)
    prefix = f"{key_added}_" if key_added else ""
    if not all(letter.isalnum() or letter in "_-." for letter in prefix):
        raise ValueError(f"{key_added!r} cannot begin a column's name. Use letters, digits, '_', '-' and '.'.")
    ours = column_records(table)
    wanted = {(prefix + name).lower() for name in (*maps, _SCORE)}
    if theirs := [name for name in table.obs if name.lower() in wanted and name not in ours]:
        raise ValueError(
            f"{table_key!r} already has {listed(theirs)}, which `tl.label_cells` did not add. "
            "Give the new columns a prefix with `key_added`, or drop those."
        )

    with transaction(sdata):
        columns = _add_columns(sdata, table_key, maps, prefix)
        if "domain" not in maps and prefix + "domain" in ours:
            table.obs = table.obs.drop(columns=prefix + "domain", errors="ignore")
            note_columns(table, {prefix + "domain": None})
    n_typed = table.obs[prefix + "cell_type"].notna().sum()
    logger.info(f"tl.label_cells: added {listed(columns)} to {table_key!r}; {n_typed:,} cells have a type")


def refresh_domains(sdata: SpatialData, domains_key: str) -> None:
    """Cells that have their domains from this map take them anew."""
    for table_key, table in sdata.tables.items():
        for column, record in column_records(table).items():
            if record.params.get("domains_key") == domains_key and column in table.obs and staleness(sdata, record):
                # Cells that are gone or out of date themselves keep a column that every reader refuses.
                with suppress(ValueError):
                    maps = {"domain": read_class_map(sdata, domains_key, "domain")}
                    _add_columns(sdata, table_key, maps, column.removesuffix("domain"))


def _add_columns(sdata: SpatialData, table_key: str, maps: dict[str, ClassMap], prefix: str) -> list[str]:
    table, records = sdata.tables[table_key], {}
    layers = {column: _Layer.of(one) for column, one in maps.items()}
    for column, under in _under_cells(sdata, table_key, maps, layers).items():
        best, scores = commonest_classes(*under)
        # Plots and squidpy cannot handle a category with no cell.
        table.obs[prefix + column] = named = layers[column].named(best).remove_unused_categories()
        table.uns[f"{prefix}{column}_colors"] = np.array([maps[column].colors[name] for name in named.categories], str)
        records[prefix + column] = record = _record(sdata, "tl.label_cells", {column: maps[column]})
        record.key, record.points = table_key, []
        if column == "cell_type":
            table.obs[prefix + _SCORE], records[prefix + _SCORE] = scores.astype(np.float32), record
    note_columns(table, records)
    return list(records)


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
            columns[_SCORE] = np.full(len(coords), np.nan, np.float32)
            if layer.score is not None:
                columns[_SCORE][classes > 0] = layer.score.take(pixels[classes[inside] > 0])
    return with_columns(batch, columns)
