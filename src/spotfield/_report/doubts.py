"""The checks at the top of the page, each with its outcome in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import pandas as pd
from spatialdata import SpatialData

from spotfield import metrics
from spotfield._elements.store.freshness import staleness
from spotfield._report.classes import CellType
from spotfield._report.fields import SQUARE_SIDE, Fields, OddField
from spotfield._report.samples import Sample
from spotfield._report.words import percent, some

Outcome = Literal["doubt", "fine", "unchecked"]

# Shares of molecules from which contamination may mislead: of all cells', and of one type's from one source.
_MUCH_OVERALL, _MUCH_OF_PAIR = 0.1, 0.1
_N_PAIRS, _N_PAIRS_NAMED = 8, 2
_FEW_SAMPLES = 3


@dataclass
class Check:
    topic: str
    outcome: Outcome
    text: str
    sample: str = ""
    about: str = ""  # the samples to name in the summary
    types: dict[str, list[CellType]] = field(default_factory=dict)  # by what is wrong with them
    lines: list[str] = field(default_factory=list)
    fields: list[OddField] = field(default_factory=list)
    table: pd.DataFrame | None = None  # the figures behind it, for the section on cells


def check_types(types: list[CellType]) -> Check:
    found = [one for one in types if one.share > 0]
    if len(found) < 2:
        text = "If you expect more, the data may be too small or too sparse to tell them apart, or the scale is wrong."
        return Check("Cell types", "doubt", f"The whole map has {'one' if found else 'no'} cell type. {text}")
    doubted = sorted((one for one in found if one.doubts), key=lambda one: -one.share)
    if not doubted and not all(one.markers and one.score >= 0 for one in found):
        return Check("Cell types", "unchecked", "The map has no markers or no scores to judge them by.")
    if not doubted:
        fits = " fits the reference," if any(one.fit >= 0 for one in found) else ""
        return Check("Cell types", "fine", f"Every type{fits} has a marker of its own, and scores well.")
    by_doubt: dict[str, list[CellType]] = {}
    for one in doubted:
        by_doubt.setdefault(one.doubts[0], []).append(one)
    share = percent(sum(one.share for one in doubted))
    text = f"{len(doubted)} of {len(found)}, on {share} of the map, call for a look at their markers."
    return Check("Cell types", "doubt", text, types=by_doubt)


def check_fields(sample: Sample, fields: Fields) -> Check:
    topic, what = "Fields of view", "fields of view" if fields.named else f"squares of {SQUARE_SIDE} µm"
    stand_in = "" if fields.named else " Squares stand in because the input names no fields."
    if sample.field is None:
        return Check(topic, "unchecked", "The molecules were not at hand.", sample.name)
    if not fields.n_compared:
        return Check(topic, "unchecked", f"There are too few {what} to compare.", sample.name)
    if not fields.odd:
        return Check(topic, "fine", f"None of {fields.n_compared} {what} stands out.{stand_in}", sample.name)
    verb = "stands" if len(fields.odd) == 1 else "stand"
    text = f"{len(fields.odd)} of {fields.n_compared} {what} {verb} out. That may be the tissue or the imaging."
    return Check(topic, "doubt", text + stand_in, sample.name, fields=fields.odd)


def check_contamination(sdata: SpatialData, sample: Sample) -> Check:
    topic, record = "Contamination", sample.result("tl.decontaminate")
    if record is None:
        has_cells = sample.result("tl.sparcle") or sample.result("pp.count_transcripts")
        text = "The cells were not cleaned of their neighbours' molecules." if has_cells else "No cells were counted."
        return Check(topic, "unchecked", text, sample.name)
    share = record.table.obs["contamination"].mean()
    pairs = metrics.contamination(sdata, table_key=record.table_key).query("before > 0").nlargest(_N_PAIRS, "before")
    worst = [
        f"“{one.target}” cells had {percent(one.before)} of their molecules from “{one.source}” cells."
        for one in pairs.head(_N_PAIRS_NAMED).itertuples()
        if one.before >= _MUCH_OF_PAIR
    ]
    is_much = bool(worst or share >= _MUCH_OVERALL)
    text = f"Cleaning removed {percent(share)} of the average cell's molecules as its neighbours'."
    text += " Use the clean counts, and be wary of a neighbour's marker in a cell." * is_much
    return Check(topic, "doubt" if is_much else "fine", text, sample.name, lines=worst, table=pairs)


def check_reassignment(sdata: SpatialData, sample: Sample) -> Check:
    topic, record = "Reassignment", sample.result("tl.sparcle")
    if record is None:
        return Check(topic, "unchecked", "No molecules were reassigned to cells.", sample.name)
    try:
        report = metrics.reassignment_report(sdata, key=record.key)
    except ValueError as error:
        return Check(topic, "unchecked", f"It could not be compared with the nearest cell. {error}", sample.name)
    before, ours, nearest = (report.loc[name] for name in ("segmented", "sparcle", "nearest"))
    lead, margin = nearest["spurious_coexpression"] - ours["spurious_coexpression"], ours["margin_of_error"]
    outcome: Outcome = "unchecked" if not ours["n_pairs"] else "fine" if lead > margin else "doubt"
    verdict = {
        "unchecked": "No genes tell neighbours apart here, so it cannot be compared with choosing the nearest cell.",
        "fine": "It beat simply choosing the nearest cell: neighbours' genes are mixed less.",
        "doubt": f"It did {'worse' if -lead > margin else 'no better'} than simply choosing the nearest cell.",
    }[outcome]
    shares = percent(before["share_assigned"]), percent(ours["share_assigned"])
    text = f"{verdict} The molecules that have a cell rose from {shares[0]} to {shares[1]}."
    return Check(topic, outcome, text, sample.name, table=report)


def check_age(sdata: SpatialData, sample: Sample) -> Iterator[Check]:
    """A warning for each result on the page whose input has changed since it was made."""
    records = {
        "cell types": sample.types.result,
        "domains": sample.domains and sample.domains.result,
        "clean counts": sample.result("tl.decontaminate"),
    }
    for name, record in records.items():
        if record and staleness(sdata, record):
            text = f"What the {name} were made from has changed since, so they should be made again."
            yield Check("Out of date", "doubt", text, sample.name)


def merged(checks: list[Check], n_samples: int) -> list[Check]:
    """One line for the samples in which a check was not made or, if they are many, in which it found nothing."""
    groups: dict[tuple, list[Check]] = {}
    for index, one in enumerate(checks):
        keys = {"doubt": index, "unchecked": one.text, "fine": None if n_samples > _FEW_SAMPLES else index}
        groups.setdefault((one.topic, one.outcome, keys[one.outcome]), []).append(one)
    lines = []
    for first, *others in groups.values():
        names = [one.sample for one in (first, *others)]
        text = "Nothing stands out." if others and first.outcome == "fine" else first.text
        lines.append(replace(first, text=text, about="" if len(names) == n_samples else some(names, 6)))
    return lines
