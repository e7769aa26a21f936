"""A class map's pixels, numbered by name whatever labels its table uses."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from spatialdata import SpatialData

from spotfield._core.geometry.grid import Raster
from spotfield._elements.maps.class_maps import ClassMap, label_dtype, read_class_map
from spotfield._elements.maps.names import legend_of
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._elements.store.frame import shared_system
from spotfield._elements.store.freshness import sources_of
from spotfield._elements.store.lookup import results
from spotfield._elements.store.rasters import computed
from spotfield._elements.store.record import Record

_LONGEST_LOOKUP = 2**22
# Converting takes eight bytes a pixel, and a user's map may be one chunk.
_LARGEST_CHUNK = 2**22


def _named_labels(class_map: ClassMap) -> dict[int, str]:
    obs = class_map.table.obs
    unnamed = set(obs["label"][obs[class_map.column].isna()].astype(int))
    return {label: name for label, name in class_map.names.items() if label > 0 and label not in unnamed}


def class_names(*class_maps: ClassMap) -> list[str]:
    """The distinct names of some maps, in the order of their tables."""
    return list(dict.fromkeys(name for one in class_maps for name in _named_labels(one).values()))


def read_classes(class_map: ClassMap, names: Sequence[str]) -> Raster:
    """`lazy_classes` in memory, which only the filled parts take."""
    return Raster(class_map.grid, computed(lazy_classes(class_map, names)))


def lazy_classes(class_map: ClassMap, names: Sequence[str]) -> da.Array:
    """The map with i + 1 for ``names[i]``, and 0 for background and for labels that have no name."""
    number_of = {name: number for number, name in enumerate(names, 1)}
    named = sorted(_named_labels(class_map).items())
    labels = np.array([0, *(label for label, _ in named)])
    numbers = np.array([0, *(number_of[name] for _, name in named)], label_dtype(len(names)))
    if labels[-1] < _LONGEST_LOOKUP:
        by_label = np.zeros(labels[-1] + 2, numbers.dtype)
        by_label[labels] = numbers

    def convert(block: np.ndarray) -> np.ndarray:
        if not block.any():
            return np.zeros(block.shape, numbers.dtype)
        if labels[-1] < _LONGEST_LOOKUP:
            return by_label.take(block.astype(np.intp), mode="clip")
        nearest = np.searchsorted(labels, block).clip(max=len(labels) - 1)
        return numbers[nearest] * (labels[nearest] == block)

    lazy = da.asarray(class_map.array.data)
    if np.prod(lazy.chunksize) > _LARGEST_CHUNK:
        lazy = lazy.rechunk("auto", block_size_limit=_LARGEST_CHUNK * lazy.itemsize)
    meta = np.empty((0,) * lazy.ndim, numbers.dtype)
    return lazy.map_blocks(convert, meta=meta, name=f"classes-{fingerprint_of(lazy.name, labels, numbers)}")


def spacing(class_map: ClassMap) -> tuple[float, ...]:
    """µm from one pixel to the next along (z,) y, x. A user's map may have planes farther apart than its pixels."""
    grid, to_systems = class_map.grid, class_map.frame.to_systems
    if class_map.result is not None:
        return tuple(class_map.result.model.get("spacing", (grid.pixel_size,) * grid.ndim))
    matrix = to_systems[shared_system(to_systems) or ""]
    stretch = np.linalg.norm(matrix[:3, : grid.ndim], axis=0) / np.sqrt(abs(np.linalg.det(matrix[:2, :2])))
    return tuple((grid.pixel_size * stretch[::-1]).tolist())


def provenance(*class_maps: ClassMap) -> dict[str, str]:
    """The `inputs` of a record that was made from these maps."""
    return {one.key: one.result.fingerprint for one in class_maps if one.result is not None}


def derived_record(sdata: SpatialData, step: str, params: dict[str, Any], *class_maps: ClassMap) -> Record:
    """The record of a step that read these maps and whose result lies on the first."""
    first = class_maps[0].result
    record = Record(step, params, first.points if first else [], provenance(*class_maps))
    record.sources = sources_of(sdata, [one.key for one in class_maps])
    record.legends = {one.key: legend_of(one.table, one.column) for one in class_maps}
    record.densities = first.densities if first else []
    return record


def domains_of(sdata: SpatialData, labels_key: str, domains_key: str | None) -> ClassMap | None:
    """The domains that a user named; else those found on this map or on a filtered copy of it; else none."""
    if domains_key is None:
        found = [one for one in results(sdata) if one.step == "tl.domains" and one.key in sdata.labels]
        kin = {one.key: one.params["labels_key"] for one in results(sdata) if one.step == "tl.filter_map"}
        found = [
            one for one in found if kin.get(key := one.params["labels_key"], key) == kin.get(labels_key, labels_key)
        ]
        found.sort(key=lambda one: (one.params["labels_key"] != labels_key, one.key != "domains"))
        domains_key = found[0].key if found else None
    return None if domains_key is None else read_class_map(sdata, domains_key, "domain")
