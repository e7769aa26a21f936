"""Maps of cell types, with the states that they are made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.domains.partition import renumber
from spotfield._core.geometry.grid import Raster, count_labels
from spotfield._core.geometry.patches import filled_windows
from spotfield._core.model.branches import type_order
from spotfield._core.model.known_types import usual_types
from spotfield._core.model.tissue import Typed
from spotfield._core.vectors.markers import marker_texts
from spotfield._elements.maps.class_maps import ClassMap, class_table, colors_for, label_dtype, store_class_map
from spotfield._elements.maps.colors import related_colors
from spotfield._elements.maps.names import lineage_names
from spotfield._elements.store.frame import Frame
from spotfield._elements.store.rasters import as_labels
from spotfield._elements.store.record import Record


@dataclass
class Legend:
    """What the labels of a map mean."""

    names: list[str]
    genes: list[str]
    profiles: np.ndarray  # gene frequencies, or normalised values
    colors: Mapping[str, str] = field(default_factory=dict)  # those that are settled
    obs: dict[str, Any] = field(default_factory=dict)


def output_names(key: str) -> list[str]:
    """All that a map may add."""
    return [key + part for part in ("", "_score", "_table", "_states", "_states_table")]


def store_type_map(
    sdata: SpatialData,
    key: str,
    record: Record,
    raster: Raster,
    score: np.ndarray,
    frame: Frame,
    legend: Legend,
    states: Typed | None,
) -> None:
    """Add a map whose `raster` holds types or, if there are `states`, those."""
    n_types, companions, described, fresh = len(legend.names), {}, {}, None
    pixels = count_labels(raster.data, n_types if states is None else len(states.types))[1:]
    if states is not None:
        record.model |= {"tissue": states.model._asdict(), "tree": states.model.tree, "state_types": states.types}
        companions = _state_elements(f"{key}_states", raster, frame, legend, states, pixels)
        raster = Raster(raster.grid, renumber(raster.data, np.append(0, states.types + 1).astype(label_dtype(n_types))))
        pixels = np.bincount(states.types + 1, pixels, n_types + 1)[1:].astype(np.int64)
        for window in filled_windows(score) if states.types.min() < 0 else ():
            score[window.slices] *= raster.data[window.slices] > 0
        fresh = related_colors(type_order(states.model.tree, states.types))
        described = _lineages_and_names(legend, states)
    colors = colors_for(sdata, legend.names, fresh=fresh)
    colors = [legend.colors.get(name, color) for name, color in zip(legend.names, colors, strict=True)]
    obs = {"n_pixels": pixels, "markers": marker_texts(legend.profiles, legend.genes), **described, **legend.obs}
    table = class_table(key, "cell_type", legend.names, legend.profiles.astype(np.float32), legend.genes, colors, obs)
    store_class_map(sdata, key, record, raster, frame, table, score=score, companions=companions)


def _lineages_and_names(legend: Legend, states: Typed) -> dict[str, Any]:
    names, evidence = zip(*states.suggestions(legend.genes, usual_types()), strict=True)
    return {
        "lineage": pd.Categorical.from_codes(states.lineages, lineage_names(legend.names, states.lineages)),
        "suggested_name": pd.Categorical([name or None for name in names], sorted(set(names) - {""})),
        "name_evidence": list(evidence),
    }


def _state_elements(
    key: str, raster: Raster, frame: Frame, legend: Legend, states: Typed, pixels: np.ndarray
) -> dict[str, Any]:
    names = [str(number) for number in range(len(states.types))]
    obs = {"cell_type": pd.Categorical.from_codes(states.types, legend.names), "n_pixels": pixels}
    obs["markers"] = marker_texts(states.model.profiles, legend.genes)
    colors = related_colors(type_order(states.model.tree, np.arange(len(names))))
    table = class_table(key, "state", names, states.model.profiles.astype(np.float32), legend.genes, colors, obs)
    return {key: as_labels(raster, frame), f"{key}_table": table}


def in_tree_order(class_map: ClassMap, names: Sequence[str]) -> list[str]:
    """Some of a map's names, with relatives side by side if it has a tree."""
    model = class_map.result.model if class_map.result else {}
    if "tree" not in model:
        return list(names)
    types = np.arange(len(model["tree"]) + 1) if class_map.column == "state" else model["state_types"]
    ordered = [class_map.names.get(number + 1) for number in type_order(model["tree"], types)]
    return sorted(names, key=lambda name: ordered.index(name) if name in ordered else len(ordered))
