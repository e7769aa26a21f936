"""Maps of domains: storing them, and keeping them as found so that curation can be undone."""

import json
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np
from spatialdata import SpatialData

from spotfield._core.domains.partition import renumber
from spotfield._core.geometry.grid import Grid, Raster, count_labels
from spotfield._core.geometry.patches import filled_windows
from spotfield._elements.maps.class_maps import ClassMap, class_table, colors_for, read_class_map, store_class_map
from spotfield._elements.maps.class_pixels import class_names, read_classes, spacing
from spotfield._elements.maps.names import legend_of, renamed_since, suggest_domain_names
from spotfield._elements.store.fingerprints import to_json
from spotfield._elements.store.freshness import is_cropped
from spotfield._elements.store.lookup import lookup
from spotfield._elements.store.rasters import computed, finest
from spotfield._elements.store.record import Record


def store_domains(
    sdata: SpatialData,
    key: str,
    record: Record,
    labels: np.ndarray,
    like: ClassMap,
    *,
    names: list[str],
    types: list[str],
    pixels: np.ndarray,
) -> None:
    """Add domains on the grid of the map `like`. `pixels` is domains by classes, background first."""
    record.model["spacing"] = np.array(spacing(like))
    pixel_area, in_cells = record.model["spacing"].prod(), pixels[:, 1:].sum(axis=1)
    shares = pixels[:, 1:] / np.maximum(in_cells, 1)[:, None]
    obs = {"area": pixels.sum(axis=1) * pixel_area, "cell_area": in_cells * pixel_area}
    table = class_table(key, "domain", names, shares, types, colors_for(sdata, names, "domain"), obs)
    store_class_map(sdata, key, record, Raster(like.grid, labels), like.frame, table)
    suggest_domain_names(sdata.tables[f"{key}_table"], sdata.tables.get(f"{record.params['labels_key']}_table"))


def read_states(
    sdata: SpatialData, maps: list[ClassMap], types: list[str]
) -> tuple[list[np.ndarray], np.ndarray] | None:
    """The pixels of the states that all maps share, from 1; and the class of each, background first.

    Layers often differ in their states alone. None if the maps have no such states.
    """
    pixels, classes = [], []
    for one in maps:
        model = one.result.model if one.result else {}
        element = sdata.labels.get(f"{one.key}_states")
        if "state_types" not in model or element is None or finest(element).shape != one.array.shape:
            return None
        names = [one.names.get(label) for label in np.asarray(model["state_types"]) + 1]
        classes.append(np.array([0, *(types.index(name) + 1 if name else 0 for name in names)]))
        states = computed(finest(element).data)
        pixels.append(renumber(states, (np.arange(len(names) + 1) * (classes[-1] > 0)).astype(states.dtype)))
    return (pixels, classes[0]) if all(np.array_equal(one, classes[0]) for one in classes) else None


def count_types(
    sdata: SpatialData, domains: ClassMap, labels: np.ndarray, n_domains: int, types: list[str]
) -> np.ndarray:
    """Domains by classes, background first: the pixels of `labels` on the map that `domains` were found on."""
    key = domains.result.params["labels_key"] if domains.result else ""
    if key not in sdata.labels or finest(sdata.labels[key]).shape != labels.shape:
        raise ValueError(
            f"{domains.key!r} has been cropped, and cannot be measured without the same crop of {key!r}. "
            "Crop both, or run `tl.domains` again."
        )
    class_map = read_class_map(sdata, key, strict=False)
    names = list(dict.fromkeys([*types, *class_names(class_map)]))
    classes, counts = read_classes(class_map, names).data, np.zeros((n_domains + 1) * (len(names) + 1), np.int64)
    for window in filled_windows(labels):
        pairs = labels[window.slices].astype(np.int32) * np.int32(len(names) + 1) + classes[window.slices]
        counts += count_labels(pairs, len(counts) - 1)
    return counts.reshape(n_domains + 1, -1)[1:, : len(types) + 1]


def type_areas(sdata: SpatialData, domains: ClassMap) -> np.ndarray:
    """The rows of the domains' table by types, in µm² or µm³, of the map as it is now, also after a crop."""
    table = domains.table
    if domains.result is None or not is_cropped(sdata, domains.result):
        return table.to_df().to_numpy() * table.obs["cell_area"].to_numpy()[:, None]
    labels, rows = computed(domains.array.data), table.obs["label"].to_numpy() - 1
    pixels = count_types(
        sdata, domains, labels, max(int(labels.max()), rows.max() + 1), types_of(sdata, domains.result)
    )
    return pixels[rows, 1:] * np.prod(spacing(domains))


def types_of(sdata: SpatialData, record: Record) -> list[str]:
    """The columns of the domains' table, by the names that their map has for them now."""
    types, source = list(record.table.var_names), lookup(sdata, record.params["labels_key"])
    if not source or source.table is None or record.inputs.get(source.key) != source.fingerprint:
        return types
    names = renamed_since(record, source.key, legend_of(source.table, "cell_type"))
    return [names.get(name, name) for name in types]


def as_found(domains: ClassMap, model: dict[str, Any]) -> np.ndarray:
    """The labels before any curation, on the map's present grid. The first call packs them into `model`."""
    if "found_labels" not in model:
        labels = computed(domains.array.data)
        model["found_labels"] = np.frombuffer(zlib.compress(labels.data, 1), np.uint8)
        model["found_grid"] = to_json({**asdict(domains.grid), "dtype": labels.dtype.name})
        return labels
    stored = json.loads(str(model["found_grid"]))
    grid, now = Grid.from_dict(stored), domains.grid
    labels = np.frombuffer(zlib.decompress(model["found_labels"]), stored["dtype"]).reshape(grid.shape)
    if grid == now:
        return labels
    # A query has cropped the map since.
    starts = ((np.array(now.origin) - grid.origin) / grid.pixel_size)[::-1]
    steps = [(np.arange(n) + 0.5) * now.pixel_size / grid.pixel_size for n in now.shape]
    indices = [
        (start + step).astype(int).clip(0, n - 1) for start, step, n in zip(starts, steps, grid.shape, strict=True)
    ]
    return labels[np.ix_(*indices)]
