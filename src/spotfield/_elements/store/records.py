"""What each result remembers: its parameters, its inputs and its model.

A record lives in its table's ``uns["spotfield"]``. Results with no table are noted in ``sdata.attrs["spotfield"]``.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from anndata import AnnData
from spatialdata import SpatialData

FORMAT_VERSION = 1

#: Steps that add to a table of maxima. Running one again discards those after it.
STAGES = ("normalize", "cluster", "curate")

_PROVENANCE = ("key", "table", "elements", "points", "inputs", "fields", "geometry", "stages")


def _builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def to_json(value: Any) -> str:
    """JSON that accepts NumPy's numbers and arrays."""
    return json.dumps(value, default=_builtin)


def fingerprint_of(*parts: Any) -> str:
    """A short hash of arrays and of anything that JSON can hold."""
    digest = hashlib.sha1()
    for part in parts:
        numeric = isinstance(part, np.ndarray) and part.dtype.kind in "biuf"
        digest.update(np.ascontiguousarray(part).data if numeric else to_json(part).encode())
    return digest.hexdigest()[:16]


def _check_version(stored: Mapping[str, Any]) -> None:
    if stored.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError(
            f"These results are in format {stored['format_version']} and this spotfield reads up to {FORMAT_VERSION}. "
            "Upgrade spotfield."
        )


@dataclass
class Record:
    """How a result was made. Element names are those at the time; `Result.current` gives today's."""

    step: str  # the public call, such as "tl.domains"
    params: dict[str, Any]
    points: list[str] = field(default_factory=list)  # the points elements that it describes
    inputs: dict[str, str] = field(default_factory=dict)  # key of an earlier result: its fingerprint
    model: dict[str, Any] = field(default_factory=dict)  # arrays, numbers and dicts of them
    fields: list[dict[str, Any]] = field(default_factory=list)  # copies of the fields that it was read from
    geometry: dict[str, Any] = field(default_factory=dict)  # a raster's grid and frame
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Filled in when it is stored:
    key: str = ""
    table: str = ""
    elements: list[str] = field(default_factory=list)
    fingerprint: str = ""

    @property
    def latest(self) -> str:
        """The fingerprint of the result with all that was added to it."""
        return list(self.stages.values())[-1]["fingerprint"] if self.stages else self.fingerprint

    def to_uns(self) -> dict[str, Any]:
        # zarr changes or refuses lists and dicts, so they go as JSON.
        params = {}
        for name, value in json.loads(to_json(self.params)).items():
            params.update({f"{name}_json": to_json(value)} if isinstance(value, list | dict) else {name: value})
        return {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "fingerprint": self.fingerprint,
            "params": params,
            "provenance": to_json({name: getattr(self, name) for name in _PROVENANCE}),
            "model": self.model,
        }

    @classmethod
    def of(cls, table: AnnData) -> "Record | None":
        """The record of a table, if we made it."""
        stored = table.uns.get("spotfield")
        if not isinstance(stored, Mapping) or "provenance" not in stored:
            return None
        _check_version(stored)
        params = {
            name.removesuffix("_json"): json.loads(value) if name.endswith("_json") else value
            for name, value in json.loads(to_json(dict(stored["params"]))).items()
        }
        return cls(
            step=str(stored["step"]),
            params=params,
            model=dict(stored["model"]),
            fingerprint=str(stored["fingerprint"]),
            **json.loads(str(stored["provenance"])),
        )


@dataclass
class Result:
    """A table of ours in an object, with its record."""

    table_key: str
    table: AnnData
    record: Record

    def current(self, name: str) -> str:
        """Today's name of an element that the record names; `concatenate` gives all of them one suffix."""
        renamed = self.table_key.startswith(self.record.table + "-")
        return name + self.table_key.removeprefix(self.record.table) if renamed else name

    @property
    def key(self) -> str:
        return self.current(self.record.key)

    @property
    def points(self) -> list[str]:
        return [self.current(name) for name in self.record.points]

    def repeats(self, stage: str, params: Mapping[str, Any], content: Any = None) -> bool:
        """Whether `amend` would record a stage just as it stands, so that the stages after it still hold."""
        stages = self.record.stages
        earlier = [stages[name]["fingerprint"] for name in STAGES[: STAGES.index(stage)] if name in stages]
        fingerprint = fingerprint_of([self.record.fingerprint, *earlier][-1], stage, dict(params), content)
        return stage in stages and stages[stage]["fingerprint"] == fingerprint

    def amend(self, stage: str, params: Mapping[str, Any], model: Mapping[str, Any], content: Any = None) -> None:
        """Record a later step on this table, and forget the stages after it.

        `content` is whatever decides the outcome besides `params`, such as the labels that a user chose.
        """
        record = self.record
        for later in STAGES[STAGES.index(stage) :]:
            for name in record.stages.pop(later, {"model": []})["model"]:
                record.model.pop(name, None)
        fingerprint = fingerprint_of(record.latest, stage, dict(params), content)
        record.stages[stage] = {"fingerprint": fingerprint, "params": dict(params), "model": list(model)}
        record.model.update(model)
        self.table.uns["spotfield"] = record.to_uns()


def all_results(sdata: SpatialData) -> Iterator[Result]:
    """Every result of ours that has a table. A copy under another name is the user's own."""
    for name, table in sdata.tables.items():
        if (record := Record.of(table)) is not None and f"{name}-".startswith(f"{record.table}-"):
            yield Result(name, table, record)


def results(sdata: SpatialData) -> Iterator[Result]:
    """The results in force. A store may still hold ``x_table-A`` from `concatenate` beside a later ``x-A_table``."""
    found = list(all_results(sdata))
    made_here = {(one.key, one.record.step) for one in found if one.table_key == one.record.table}
    return (one for one in found if one.table_key == one.record.table or (one.key, one.record.step) not in made_here)


def notes(sdata: SpatialData, section: str) -> dict[str, Any]:
    """One section of ``sdata.attrs["spotfield"]``, by element name."""
    stored = sdata.attrs.get("spotfield", {})
    _check_version(stored)
    return stored.get(section, {})


def write_note(sdata: SpatialData, section: str, key: str, value: Any) -> None:
    """Set one entry of a section. Queries share their parent's attrs, so nothing is changed in place."""
    entries = {**notes(sdata, section), key: json.loads(to_json(value))}
    ours = {**sdata.attrs.get("spotfield", {}), "format_version": FORMAT_VERSION, section: entries}
    sdata.attrs = {**sdata.attrs, "spotfield": ours}
