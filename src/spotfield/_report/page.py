"""From an object's samples to one HTML text that needs no other file."""

import json
from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from spatialdata import SpatialData

from spotfield import get
from spotfield._elements.store.notes import notes
from spotfield._report import by_sample, classes, doubts, heatmaps, layers, words
from spotfield._report.fields import compare_fields
from spotfield._report.samples import Sample
from spotfield._report.survey import SCORE_STEPS, Survey, survey
from spotfield._settings import logger

_NEIGHBOR_RADIUS, _NEIGHBOR_LOG2 = 50, 3
_STEPS = {
    "pp.density": "Density",
    "pp.local_maxima": "Sampling",
    "tl.map_cell_types": "Cell types",
    "tl.domains": "Domains",
    "tl.find_cells": "Finding cells",
    "tl.sparcle": "Reassignment",
    "tl.decontaminate": "Cleaning",
}


def explorer_page(sdata: SpatialData, samples: list[Sample]) -> str:
    """The map alone."""
    return _render("alone.html", _explored(sdata, samples))


def report_page(
    sdata: SpatialData, samples: list[Sample], title: str | None, command: str | None, warnings: Sequence[str]
) -> str:
    """The map among what was found, what is doubtful, and how it was made."""
    parts = _explored(sdata, samples)
    types, surveys = parts["types"], parts["surveys"]
    fields = [compare_fields(sdata, one) for one in surveys]
    checks = [
        *(check for sample in samples for check in doubts.check_age(sdata, sample)),
        doubts.check_types(types),
        *(doubts.check_contamination(sdata, sample) for sample in samples),
        *map(doubts.check_fields, samples, fields, strict=True),
        *(doubts.check_reassignment(sdata, sample) for sample in samples),
        *(doubts.Check("Warning", "doubt", text) for text in warnings),
    ]
    shown = heatmaps.largest(types)
    parts |= {
        "title": title or _title(sdata, samples),
        "written": datetime.now().astimezone(),
        "version": version("spotfield"),
        "command": command,
        "store": sdata.path and sdata.path.name,
        "checks": checks,
        "summary": doubts.merged(checks, len(samples)),
        "facts": [_facts(sdata, one) for one in surveys],
        "markers": heatmaps.marker_heatmap(shown, parts["profiles"]),
        "n_in_heatmaps": len(shown),
        "neighbors": [_neighbors(sdata, sample, shown) for sample in samples],
        "radius": _NEIGHBOR_RADIUS,
        "neighbor_fold": 2**_NEIGHBOR_LOG2,
        "options": _options(samples[0]),
        **by_sample.compared(sdata, samples, shown),
    }
    counted = [words.counted(len(parts["found"]), "cell type"), words.counted(len(parts["domains"]), "domain")]
    n_cells = sum(one["n_cells"] for one in parts["facts"])
    logger.info(f"Found {', '.join(counted + [words.counted(n_cells, 'cell')] * bool(n_cells))}")
    doubted = dict.fromkeys(check.topic.lower() for check in checks if check.outcome == "doubt")
    logger.info(f"Doubtful: {', '.join(doubted)}. The report says why" if doubted else "Nothing seems doubtful")
    return _render("report.html", parts)


def _explored(sdata: SpatialData, samples: list[Sample]) -> dict[str, Any]:
    profiles = classes.profiles_of(samples)
    types = classes.name_types(samples, profiles)
    genes = list(dict.fromkeys(gene for one in types for gene in one.genes))
    genes = genes if any(sample.field for sample in samples) else []
    surveys = survey(sdata, samples, genes)
    classes.measure_types(types, surveys)
    domains = classes.describe_domains(sdata, surveys, types)
    names = [one.name for one in types], [one.name for one in domains]
    data = {
        "types": [{"title": one.title, "color": one.color, "shares": one.shares, "hint": one.hint} for one in types],
        "domains": [{"title": one.title, "color": one.color, "shares": one.shares} for one in domains],
        "genes": genes,
        "panel": list(map(str, profiles.columns)),
        "scoreSteps": SCORE_STEPS,
        "samples": [layers.sample_layers(sdata, one, *names, len(samples)) for one in surveys],
    }
    result = samples[0].origin
    return {
        "samples": samples,
        "surveys": surveys,
        "profiles": profiles,
        "types": types,
        "found": sorted((one for one in types if one.share > 0), key=lambda one: -one.share),
        "domains": domains,
        "genes": genes,
        "guided": bool(result and result.params.get("guided")),
        "is_probability": classes.is_probability(samples[0]),
        "data": data,
    }


def _title(sdata: SpatialData, samples: list[Sample]) -> str:
    """The samples' names, else the file that was read, else the store."""
    if names := [sample.name for sample in samples if sample.name]:
        return words.some(names, 6)
    return _file(sdata, samples[0]) or (sdata.path.stem if sdata.path else "Unnamed sample")


def _file(sdata: SpatialData, sample: Sample) -> str:
    read = notes(sdata, "files").get(sample.field.points[0], {}) if sample.field else {}
    return read.get("name", "")


def _facts(sdata: SpatialData, one: Survey) -> dict[str, Any]:
    sample, whole = one.sample, one.planes[0]
    cells = sample.result("tl.sparcle") or sample.result("pp.count_transcripts") or sample.result("tl.find_cells")
    maps = {"Cell types": (sample.types, whole.types), "Domains": (sample.domains, whole.domains)}
    counts = get.input_summary(sdata, points_key=sample.field.points).to_dict() if sample.field else {}
    sides = sample.view.width, sample.view.height
    return {
        "name": sample.name,
        "file": _file(sdata, sample),
        "input": counts,
        "extent": words.extent(counts.get("width (µm)", sides[0]), counts.get("height (µm)", sides[1])),
        "pictured": words.extent(*sides),
        "n_cells": cells.table.n_obs if cells and cells.table is not None else 0,
        "overviews": {
            name: layers.overview(class_map, sample.view, squares, one.step)
            for name, (class_map, squares) in maps.items()
            if class_map
        },
    }


def _neighbors(sdata: SpatialData, sample: Sample, types: list[classes.CellType]) -> heatmaps.Heatmap | None:
    if len(types) < 2:
        return None
    enrichment = get.type_neighborhoods(sdata, labels_key=sample.types.key, radius=_NEIGHBOR_RADIUS)
    return heatmaps.neighbor_heatmap(types, enrichment, _NEIGHBOR_LOG2)


def _options(sample: Sample) -> dict[str, str]:
    options = {}
    for step, name in _STEPS.items():
        if record := sample.origin if step == "tl.map_cell_types" else sample.result(step):
            given = {key: value for key, value in record.params.items() if value is not None}
            given = {"seed" if key == "rng" else key: value for key, value in given.items() if not key.endswith("_key")}
            options[name] = "; ".join(f"{key.replace('_', ' ')} {words.as_text(value)}" for key, value in given.items())
    return options


def _render(template: str, parts: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("spotfield._report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_function"] = lambda data, **_: json.dumps(data, default=np.generic.item)
    environment.filters |= {"percent": words.percent, "counted": words.counted, "some": words.some}
    environment.globals["leaflet"] = _leaflet
    return environment.get_template(template).render(parts)


def _leaflet(name: str) -> str:
    """One of Leaflet's own files, without the line that sends debuggers to another."""
    text = files("xstatic.pkg.leaflet").joinpath("data", name).read_text(encoding="utf-8")
    return text.partition("//# sourceMappingURL")[0]
