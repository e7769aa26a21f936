"""What each result remembers: who made it, from what, with which options, and what was fitted."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from anndata import AnnData

from spotfield._elements.store.fingerprints import fingerprint_of, to_json

FORMAT_VERSION = 3

#: Steps that add to a table of maxima. Running one again discards those after it.
STAGES = ("normalize", "cluster", "curate")


@dataclass
class Record:
    """A result. It is kept in its table's ``uns["spotfield"]`` or, if it has no table, in the object's attrs."""

    step: str  # the public call, such as "tl.domains"
    params: dict[str, Any]  # those that name elements end in "_key"
    points: list[str] = field(default_factory=list)  # the points elements that it describes
    inputs: dict[str, str] = field(default_factory=dict)  # by key, the fingerprints of the earlier results that it read
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)  # by name, the shapes and labels that it read
    contents: dict[str, str] = field(default_factory=dict)  # the fingerprints of other inputs, such as "molecules"
    legends: dict[str, dict[str, str]] = field(default_factory=dict)  # by map that it read, each label's name
    densities: list[Record] = field(default_factory=list)  # copies of their records, which outlive the attrs
    geometry: dict[str, Any] = field(default_factory=dict)  # a raster's grid and frame
    model: dict[str, Any] = field(default_factory=dict)  # arrays, numbers and dicts of them
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Filled in when it is stored:
    key: str = ""
    table_key: str = ""
    elements: list[str] = field(default_factory=list)
    schemas: list[str] = field(default_factory=list)  # with no table to vouch for them, those of the elements
    size: list[int] = field(default_factory=list)  # of its first element or its table; a query changes that
    fingerprint: str = ""
    run: int = 0  # how many results the object has had under this key before
    table: AnnData = field(default=None, compare=False, repr=False)

    @property
    def names(self) -> list[str]:
        """Its elements and its table."""
        return [*self.elements, *filter(None, [self.table_key])]

    @property
    def latest(self) -> str:
        """The fingerprint of the result with all that was added to it."""
        return list(self.stages.values())[-1]["fingerprint"] if self.stages else self.fingerprint

    def repeats(self, stage: str, params: Mapping[str, Any], content: Any = None) -> bool:
        """Whether `amend` would record a stage just as it stands, so that the stages after it still hold."""
        earlier = [self.stages[name]["fingerprint"] for name in STAGES[: STAGES.index(stage)] if name in self.stages]
        fingerprint = fingerprint_of([self.fingerprint, *earlier][-1], stage, params, content)
        return stage in self.stages and self.stages[stage]["fingerprint"] == fingerprint

    def amend(self, stage: str, params: Mapping[str, Any], model: Mapping[str, Any], content: Any = None) -> None:
        """Record a later step on this table, and forget the stages after it.

        `content` is whatever decides the outcome besides `params`, such as the labels that a user chose.
        """
        for later in STAGES[STAGES.index(stage) :]:
            for name in self.stages.pop(later, {"model": []})["model"]:
                self.model.pop(name, None)
        fingerprint = fingerprint_of(self.latest, stage, params, content)
        self.stages[stage] = {"fingerprint": fingerprint, "params": dict(params), "model": list(model)}
        self.model.update(model)
        self.table.uns["spotfield"] = self.to_uns()

    def suffixed(self, suffix: str) -> Record:
        """The record after `concatenate` has given every element's name this ending."""

        def renamed(names: Any) -> Any:
            if isinstance(names, dict):
                return {name + suffix: value for name, value in names.items()}
            return [name + suffix for name in names] if isinstance(names, list) else names and names + suffix

        named = ("points", "inputs", "sources", "legends", "key", "table_key", "elements")
        return replace(
            self,
            params={name: renamed(value) if name.endswith("_key") else value for name, value in self.params.items()},
            densities=[density.suffixed(suffix) for density in self.densities],
            **{name: renamed(getattr(self, name)) for name in named},
        )

    def to_dict(self) -> dict[str, Any]:
        """For attrs, and so only for a model that JSON can hold."""
        entries = {one.name: getattr(self, one.name) for one in fields(self) if one.name != "table"}
        entries["densities"] = [density.to_dict() for density in self.densities]
        return json.loads(to_json(entries))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Record:
        return cls(**{**stored, "densities": [cls.from_dict(one) for one in stored.get("densities", ())]})

    def to_uns(self) -> dict[str, Any]:
        # zarr changes or refuses lists and dicts, so they go as JSON.
        provenance = replace(self, model={}).to_dict()
        params = {}
        for name, value in provenance["params"].items():
            params.update({f"{name}_json": to_json(value)} if isinstance(value, list | dict) else {name: value})
        readable = {"step": self.step, "fingerprint": self.fingerprint, "params": params, "model": self.model}
        provenance = {name: value for name, value in provenance.items() if name not in readable}
        return {"format_version": FORMAT_VERSION, **readable, "provenance": to_json(provenance)}


def entries_in_uns(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What `Record.to_uns` packed, for `Record.from_dict`."""
    params = {
        name.removesuffix("_json"): json.loads(value) if name.endswith("_json") else value
        for name, value in json.loads(to_json(dict(stored["params"]))).items()
    }
    readable = {"step": str(stored["step"]), "fingerprint": str(stored["fingerprint"]), "model": dict(stored["model"])}
    return {**readable, "params": params, **json.loads(str(stored["provenance"]))}
