"""Which elements are ours, and which one a user means."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._elements.store.records import all_results, notes
from spotfield._elements.store.stamps import stamp_of, vector_field_of

_OUR_POINT_COLUMNS = {"sparcle_status", "cell_type_score"}


class Owner(NamedTuple):
    step: str
    points: list[str]


def element_names(sdata: SpatialData) -> list[str]:
    """The names of all elements, tables included."""
    return [name for _, name, _ in sdata.gen_elements()]


def owners(sdata: SpatialData) -> dict[str, Owner]:
    """For each element that we made, the step and the points that it came from."""
    found = {}
    fields: dict[str, tuple[str | None, list[str]]] = {name: (None, []) for name in sdata.images}
    for result in all_results(sdata):
        for name in [result.table_key, *map(result.current, result.record.elements)]:
            found[name] = Owner(result.record.step, result.points)
        for field in result.record.fields:
            image = field["vector_field"] and result.current(field["vector_field"])
            fields[result.current(field["key"])] = image, [result.current(key) for key in field["points"]]
    fields |= {key: (field["vector_field"], field["points"]) for key, field in notes(sdata, "fields").items()}
    # A note outlives its element, whose name the user may have taken since.
    for key, (image, points) in fields.items():
        for name in filter(None, (stamp_of(sdata, key) and key, vector_field_of(sdata, key, image))):
            found[name] = Owner("pp.density", points)
    for name, element in sdata.points.items():
        note = notes(sdata, "elements").get(name)
        if "cell_type_score" in element.columns and name not in found and (note or "labelled_transcripts" in name):
            found[name] = Owner("tl.label_transcripts", note["points"] if note else [])
    return found


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"(?!__)[\w.-]+", name) or name in (".", ".."):
        raise ValueError(
            f"{name!r} cannot name an element. Use letters, digits, '_', '-' and '.' in `key_added` and sample names."
        )


def claim(sdata: SpatialData, names: Iterable[str], step: str, points: Sequence[str]) -> None:
    """Refuse to write over anything but the same step's result for the same points. Call it before long work."""
    ours = owners(sdata)
    present = {name.lower(): name for name in element_names(sdata)}
    for name in names:
        _check_name(name)
        if (existing := present.get(name.lower())) is None:
            continue
        owner = ours.get(existing)
        if owner is None or owner.step != step or existing != name:
            raise ValueError(
                f"The object already has an element {existing!r} that `{step}` did not make. "
                "Choose another name with `key_added`, or delete that element."
            )
        if points and set(owner.points) != set(points) and any(key in sdata.points for key in owner.points):
            raise ValueError(
                f"{existing!r} holds the result for the points {listed(owner.points)}. Give the result for "
                f"{listed(list(points))} its own name with `key_added`. For one model of several samples, use "
                "`tl.ssam(samples=..., key_added=...)`."
            )


def resolve(given: str | Sequence[str] | None, available: Sequence[str], candidates: Sequence[str], what: str) -> list:
    """The keys that an argument such as ``points_key`` names; left out, the only candidate."""
    kind = what.removesuffix("_key")
    if given is None:
        if len(candidates) == 1:
            return list(candidates)
        if not candidates:
            raise ValueError(f"The object has no {kind} element. Add one and name it in `{what}`.")
        raise ValueError(f"The object has several {kind} elements. Choose with `{what}`: {listed(candidates, 30)}.")
    keys = [given] if isinstance(given, str) else list(given)
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(f"`{what}` must name at least one element, each once.")
    if missing := [key for key in keys if key not in available]:
        raise ValueError(
            f"`{what}`: there is no {listed(missing)}. The choices are: {listed(available, 30) or 'none'}."
        )
    return keys


def resolve_points(sdata: SpatialData, points_key: str | Sequence[str] | None) -> list[str]:
    """The points elements that `points_key` means."""
    if not isinstance(sdata, SpatialData):
        raise TypeError(f"Expected a SpatialData, not {type(sdata).__name__}. `io.read_transcripts` makes one.")
    ours = owners(sdata) if points_key is None and len(sdata.points) > 1 else {}
    theirs = [name for name in sdata.points if name not in ours]
    # The attrs may be gone, but our copies of the points keep their added columns.
    plain = [name for name in theirs if _OUR_POINT_COLUMNS.isdisjoint(sdata.points[name].columns)]
    return resolve(points_key, list(sdata.points), plain or theirs, "points_key")
