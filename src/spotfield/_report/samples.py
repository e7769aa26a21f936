"""Which maps a page shows, and the other results, images and outlines that belong to each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.class_maps import ClassMap, read_class_map
from spotfield._elements.maps.fields import Field
from spotfield._elements.store.frame import matrices
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import made_by, results
from spotfield._elements.store.record import Record
from spotfield._elements.views.classes import field_of
from spotfield._elements.views.view import View, Zoom

Keys = str | Sequence[str] | None

_CELL_STEPS = ("tl.sparcle", "tl.find_cells", "pp.count_transcripts")
_USUAL_SHAPES = ("cell_boundaries", "cells", "nucleus_boundaries", "nuclei")


@dataclass
class Sample:
    """A map of cell types with all that was made from the same molecules."""

    name: str  # what its key has besides "cell_types"
    types: ClassMap
    origin: Record | None  # of the map before any filter; None for a user's own
    domains: ClassMap | None
    field: Field | None  # None if the object lacks the molecules
    records: list[Record]
    view: View
    image_key: str | None = None
    channel: str | int | None = None
    cells_key: str | None = None

    def result(self, step: str) -> Record | None:
        return next((one for one in self.records if one.step == step), None)


def find_samples(
    sdata: SpatialData, labels_key: Keys, image_key: Keys, channel: str | int | None, cells_key: Keys, zoom: Zoom = None
) -> list[Sample]:
    """The samples that the options mean. What they leave out is looked for."""
    if not isinstance(sdata, SpatialData):
        raise TypeError(f"Expected a SpatialData, not {type(sdata).__name__}.")
    found = results(sdata)
    keys = _usual_maps(sdata, found) if labels_key is None else np.atleast_1d(labels_key).tolist()
    maps = [read_class_map(sdata, key, strict=False) for key in keys]
    if states := [one.key for one in maps if one.column == "state"]:
        raise ValueError(f"A page shows types, and {states[0]!r} holds states. `pl.cell_types` draws those.")
    if not maps or not all(_same_types(maps[0], other) for other in maps[1:]):
        raise ValueError(
            f"A page shows one map, or the samples of one run. Choose with `labels_key` among {listed(keys, 30)}."
        )
    samples = [_sample(sdata, one, found, zoom) for one in maps]
    _tell_domains_apart(samples)
    theirs = [name for name in sdata.images if not any(name in made_by(sdata, one) for one in found)]
    images = _for_each(sdata, samples, image_key, list(sdata.images), sorted(theirs, key=_is_no_stain), "image_key")
    usual = [name for ending in _USUAL_SHAPES for name in sdata.shapes if name.endswith(ending)]
    usual = [name for name in usual if not any(name in one.names for one in found)]
    shapes = _for_each(sdata, samples, cells_key, list(sdata.shapes), usual, "cells_key")
    for sample, image, outlines in zip(samples, images, shapes, strict=True):
        made = [one.elements[0] for one in map(sample.result, _CELL_STEPS) if one and one.elements]
        made = [name for name in made if name in sdata.shapes and cells_key is None]
        sample.image_key, sample.channel, sample.cells_key = image, channel, next(iter(made), outlines)
    return samples


def _usual_maps(sdata: SpatialData, found: list[Record]) -> list[str]:
    keys = [one.key for one in found if one.step == "tl.map_cell_types" and one.key in sdata.labels]
    return ["cell_types"] if "cell_types" in sdata.labels or not keys else sorted(keys)


def _same_types(first: ClassMap, second: ClassMap) -> bool:
    """Two runs may both number their types from 0, and mean other cells by them."""
    if not (first.result and second.result) or first.result.points == second.result.points:
        return False
    profiles = [one.table.to_df().set_axis(list(one.names.values())) for one in (first, second)]
    shared = profiles[0].index.intersection(profiles[1].index)
    return len(shared) > 0 and profiles[0].loc[shared].equals(profiles[1].loc[shared])


def _sample(sdata: SpatialData, types: ClassMap, found: list[Record], zoom: Zoom) -> Sample:
    points = types.result.points if types.result else []
    records = sorted((one for one in found if points and one.points == points), key=lambda one: len(one.key))
    origin = types.result
    while origin and origin.step == "tl.filter_map":
        origin = next((one for one in records if one.key in origin.inputs and one is not origin), None)
    # Domains found on this very map come first, then those on the map that it came from or on a cleaned one.
    cleaned = [one.key for one in records if one.step == "tl.filter_map" and types.key in one.inputs]
    on_it = [
        one.key
        for source in (types.key, origin and origin.key, *cleaned)
        for one in sorted(found, key=lambda one: len(one.key))
        if one.step == "tl.domains" and one.params["labels_key"] == source and one.key in sdata.labels
    ]
    domains = read_class_map(sdata, on_it[0], "domain", strict=False) if on_it else None
    field = field_of(types) if all(key in sdata.points for key in points) else None
    name = (origin or types).key.replace("cell_types", "").strip("_-")
    return Sample(name, types, origin, domains, field, records, View.on(types.grid, zoom))


def _tell_domains_apart(samples: list[Sample]) -> None:
    """Domains that were found in each sample on its own share their numbers and nothing else."""
    runs = {str(one.domains.result.model.get("found_in")) for one in samples if one.domains and one.domains.result}
    for sample in samples if len(runs) > 1 else ():
        if own := sample.domains:
            names = {label: f"{sample.name} {name}" for label, name in own.names.items()}
            colors = {f"{sample.name} {name}": color for name, color in own.colors.items()}
            sample.domains = replace(own, names=names, colors=colors)


def _is_no_stain(key: str) -> bool:
    return not any(word in key.lower() for word in ("dapi", "morphology"))


def _for_each(
    sdata: SpatialData, samples: list[Sample], given: Keys, available: list[str], usual: list[str], option: str
) -> list[str | None]:
    """An element for each sample: as `given`, or else the first `usual` one that can be no other sample's."""
    if given is not None:
        keys = resolve(given, available, [], option)
        if len(keys) != len(samples):
            names = listed([sample.types.key for sample in samples], 30)
            raise ValueError(f"`{option}` must name one element for each of {names}, in that order.")
        return keys
    slides = {tuple(one.points): one for one in results(sdata) if one.step == "tl.map_cell_types"}

    def belongs(key: str, sample: Sample) -> bool:
        systems = set(matrices(sdata[key]))
        if not systems & set(sample.types.frame.to_systems):
            return False
        sharing = [one for one in slides.values() if one.key in sdata and systems & set(matrices(sdata[one.key]))]
        prefix, _, suffix = sample.types.key.partition("cell_types")
        return len(sharing) <= 1 or (bool(prefix or suffix) and key.startswith(prefix) and key.endswith(suffix))

    return [next((key for key in usual if belongs(key, sample)), None) for sample in samples]
