"""The tissue model that a step on cells uses, with the names and colours of its types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.model.discovery import discover, model_of_labels
from spotfield._core.model.tissue import TissueModel, Typed
from spotfield._core.model.units import Part, units_of_cells
from spotfield._core.runtime.arrays import positions_in
from spotfield._elements.maps.class_maps import ClassMap, read_class_map
from spotfield._elements.maps.class_pixels import derived_record
from spotfield._elements.maps.colors import distinct_colors
from spotfield._elements.maps.names import lineage_names
from spotfield._elements.store.lookup import lookup, results_of_points
from spotfield._elements.store.record import Record

#: The type of a cell with no evidence. Missing labels would stop squidpy.
UNASSIGNED = "unassigned"
UNASSIGNED_COLOR = "#b0b0b0"
# The user's types are lineages of their own at this share of the usual distance, since no two are one type.
_GIVEN_SPREAD = 0.4


@dataclass
class NamedModel:
    """A map's model, or one that was fitted to cells."""

    typed: Typed
    genes: list[str]
    names: list[str]  #: by type
    colors: Mapping[str, str] = field(default_factory=dict)
    class_map: ClassMap | None = None

    @classmethod
    def fitted(cls, model: TissueModel, genes: Sequence[str]) -> NamedModel:
        """Its types are not plain numbers, which would be taken for those of a map."""
        typed = Typed.of(model, model.types())
        return cls(typed, list(genes), [f"c{number}" for number in range(len(typed.lineages))])

    @classmethod
    def of_cells(cls, parts: Sequence[Part], genes: Sequence[str], seed: int) -> NamedModel:
        """Found in the cells of one or several samples."""
        return cls.fitted(discover(units_of_cells(parts, genes), genes, seed), genes)

    @classmethod
    def of_labels(cls, cells: Part, labels: np.ndarray, names: Sequence[str], genes: Sequence[str]) -> NamedModel:
        """With the user's types, of which each cell has one or -1."""
        model = model_of_labels(cells.counts, cells.places, labels, len(names))
        return cls(Typed.of(model, np.arange(len(names)), _GIVEN_SPREAD), list(genes), list(names))

    @property
    def lineage_names(self) -> list[str]:
        return lineage_names(self.names, self.typed.lineages)

    def on(self, genes: Sequence[str]) -> Typed:
        """For counts that have these genes."""
        return self.typed.on(positions_in(self.genes, genes))

    def labels(self, types: np.ndarray) -> tuple[pd.Categorical, np.ndarray]:
        """Some types by name, and the colour of each category. Plots cannot handle a category with no cell."""
        names = np.array([*self.names, UNASSIGNED], object)
        labels = pd.Categorical(names[types], pd.unique(names)).remove_unused_categories()
        colors = self.colors or dict(zip(self.names, distinct_colors(len(self.names)), strict=True))
        return labels, np.array([colors.get(name, UNASSIGNED_COLOR) for name in labels.categories], str)

    def record(self, sdata: SpatialData, step: str) -> Record:
        """That of a step that read nothing else."""
        if self.class_map is None:
            return Record(step, {})
        record = derived_record(sdata, step, {"labels_key": self.class_map.key}, self.class_map)
        return replace(record, densities=[], points=[])

    def stored(self) -> dict[str, Any]:
        """For the record of the step that fitted it."""
        return {} if self.class_map else {"tissue": self.typed.model._asdict(), "genes": np.array(self.genes, object)}


def model_of_map(sdata: SpatialData, class_map: ClassMap) -> NamedModel | None:
    """None for a map that was not made from one, such as the user's own or the paper's."""
    record = class_map.result
    if record is None or "state_types" not in record.model or class_map.column == "state":
        return None
    stored, types = record.model, np.asarray(record.model["state_types"])
    labels = range(1, types.max() + 2)
    states = next((sdata.tables.get(name) for name in record.elements if "_states_table" in name), None)
    if "tissue" in stored:
        model = TissueModel.from_dict(stored["tissue"])
    elif states is not None and states.n_obs == len(types):  # format 2
        parts = {"ratios": stored["ratios"][None], "profiles": states.X, "tree": stored["tree"]}
        model = TissueModel.from_dict({**parts, "sizes": states.obs["n_pixels"]})
    else:
        return None
    # A query drops the rows of the types that its crop lacks.
    names = [class_map.names.get(label, f"type {label}") for label in labels]
    return NamedModel(Typed.of(model, types), list(record.table.var_names), names, class_map.colors, class_map)


def map_under(sdata: SpatialData, points: Sequence[str]) -> str | None:
    """The map of types that was made from these points. Of several, that with the shortest name."""
    maps = results_of_points(sdata, points, "tl.map_cell_types")
    keys = [one.key for one in maps if one.table is not None and one.key in sdata.labels]
    return min(keys, key=lambda key: (not key.endswith("cell_types"), len(key)), default=None)


def stored_model(
    sdata: SpatialData, points: Sequence[str], labels_key: str | None = None, table_key: str | None = None
) -> NamedModel | None:
    """That of the named map, or else of the map of these points, or else the one that was fitted for a table."""
    key = labels_key or map_under(sdata, points)
    if key and (model := model_of_map(sdata, read_class_map(sdata, key))):
        return model
    record = lookup(sdata, table_key) if table_key and not labels_key else None
    if record is None or "tissue" not in record.model:
        return None
    return NamedModel.fitted(TissueModel.from_dict(record.model["tissue"]), list(map(str, record.model["genes"])))
