"""Which elements are ours, and which one a user means."""

import re
from collections.abc import Iterable, Mapping, Sequence

from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._elements.store.fingerprints import schema_of
from spotfield._elements.store.lookup import made_by, makers, results

_OUR_POINT_COLUMNS = {"sparcle_status", "cell_type_score"}
_SOPA_POINTS = "transcripts_dataframe"  # in the attrs


def element_names(sdata: SpatialData) -> list[str]:
    """The names of all elements, tables included."""
    return [name for _, name, _ in sdata.gen_elements()]


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"(?!__)[\w.-]+", name) or name in (".", ".."):
        raise ValueError(
            f"{name!r} cannot name an element. Use letters, digits, '_', '-' and '.' in `key_added` and sample names."
        )


def claim(
    sdata: SpatialData, names: Iterable[str], step: str, points: Sequence[str], schemas: Mapping[str, str] | None = None
) -> None:
    """Refuse to write over anything but the same step's result for the same points. Call it before long work.

    An element whose record went with the attrs is the step's if it has the schema, by name, of what will replace it.
    """
    present = {name.lower(): name for name in element_names(sdata)}
    for name in names:
        _check_name(name)
        if (existing := present.get(name.lower())) is None:
            continue
        owner = next(
            (one for one in results(sdata, existing) if existing in one.names and existing in made_by(sdata, one)), None
        )
        if owner is None and existing == name and schema_of(sdata[name]) == (schemas or {}).get(name):
            continue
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
    if points_key is None and (hinted := sdata.attrs.get(_SOPA_POINTS)) in list(sdata.points):
        return [hinted]
    ours = makers(sdata) if points_key is None and len(sdata.points) > 1 else {}
    theirs = [name for name in sdata.points if name not in ours]
    # The attrs may be gone, but our copies of the points keep their added columns.
    plain = [name for name in theirs if _OUR_POINT_COLUMNS.isdisjoint(sdata.points[name].columns)]
    return resolve(points_key, list(sdata.points), plain or theirs, "points_key")
