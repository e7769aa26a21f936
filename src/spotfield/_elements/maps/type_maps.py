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
from spotfield._core.signatures.branches import type_order
from spotfield._core.vectors.markers import marker_texts
from spotfield._elements.maps.class_maps import ClassMap, class_table, colors_for, label_dtype, store_class_map
from spotfield._elements.maps.colors import related_colors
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


@dataclass
class StateLegend:
    """The states under the types."""

    types: np.ndarray  # positions in `Legend.names`; -1 for a state that was dropped
    profiles: np.ndarray
    merges: np.ndarray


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
    states: StateLegend | None,
) -> None:
    """Add a map whose `raster` holds types or, if there are `states`, those."""
    n_types, companions, fresh = len(legend.names), {}, None
    pixels = count_labels(raster.data, n_types if states is None else len(states.types))[1:]
    if states is not None:
        record.model |= {"tree": states.merges, "state_types": states.types}
        companions = _state_elements(f"{key}_states", raster, frame, legend, states, pixels)
        raster = Raster(raster.grid, renumber(raster.data, np.append(0, states.types + 1).astype(label_dtype(n_types))))
        pixels = np.bincount(states.types + 1, pixels, n_types + 1)[1:].astype(np.int64)
        for window in filled_windows(score) if states.types.min() < 0 else ():
            score[window.slices] *= raster.data[window.slices] > 0
        fresh = related_colors(type_order(states.merges, states.types))
    colors = colors_for(sdata, legend.names, fresh=fresh)
    colors = [legend.colors.get(name, color) for name, color in zip(legend.names, colors, strict=True)]
    obs = {"n_pixels": pixels, "markers": marker_texts(legend.profiles, legend.genes), **legend.obs}
    table = class_table(key, "cell_type", legend.names, legend.profiles.astype(np.float32), legend.genes, colors, obs)
    store_class_map(sdata, key, record, raster, frame, table, score=score, companions=companions)


def _state_elements(
    key: str, raster: Raster, frame: Frame, legend: Legend, states: StateLegend, pixels: np.ndarray
) -> dict[str, Any]:
    names = [str(number) for number in range(len(states.types))]
    obs = {"cell_type": pd.Categorical.from_codes(states.types, legend.names), "n_pixels": pixels}
    obs["markers"] = marker_texts(states.profiles, legend.genes)
    colors = related_colors(type_order(states.merges, np.arange(len(names))))
    table = class_table(key, "state", names, states.profiles.astype(np.float32), legend.genes, colors, obs)
    return {key: as_labels(raster, frame), f"{key}_table": table}


def in_tree_order(class_map: ClassMap, names: Sequence[str]) -> list[str]:
    """Some of a map's names, with relatives side by side if it has a tree."""
    model = class_map.result.model if class_map.result else {}
    if "tree" not in model:
        return list(names)
    types = np.arange(len(model["tree"]) + 1) if class_map.column == "state" else model["state_types"]
    ordered = [class_map.names.get(number + 1) for number in type_order(model["tree"], types)]
    return sorted(names, key=lambda name: ordered.index(name) if name in ordered else len(ordered))
