"""What the report says, and the pictures that are left beside it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from spatialdata import SpatialData

import spotfield as sf
from spotfield._report._page import Map, Picture, Section, Table, as_text, write_page

_MOST_DIAGNOSTICS = 60
_HOW_TO_ZOOM = "Scroll to zoom and drag to move. Point at a place to name it; click names to show only those."


def write_report(
    sdata: SpatialData,
    folder: Any,
    title: str,
    options: dict[str, Any],
    warnings: Sequence[str],
    path: Path | None = None,
) -> None:
    logging.getLogger("spotfield").info("Drawing the pictures and the report")
    n_types = int((sdata["cell_types_table"].obs["n_pixels"] > 0).sum())
    if n_types == 1:
        logging.getLogger("spotfield").warning(
            "The whole map has one cell type. If you expect more, the data may be too small or too sparse to tell "
            "them apart, or the scale may be wrong."
        )
    makers: dict[str, Callable[[SpatialData, Path], Iterator[Any]]] = {
        "Input": _input,
        "Cell types": _cell_types,
        **({"Markers": _markers} if n_types > 1 else {}),
        **({"Cluster diagnostics": _diagnostics} if _is_de_novo(sdata) else {}),
        "Domains": _domains,
        **({"Neighbourhood enrichment": _neighborhoods} if n_types > 1 else {}),
        **({"Reassignment": _reassignment} if "sparcle_table" in sdata else {}),
        "Parameters": partial(_parameters, options=options),
    }
    sections = []
    for name, make in makers.items():
        sections.append(section := Section(name, []))
        try:
            for part in make(sdata, folder):
                section.parts.append(part)
        except ValueError as error:
            # Too few maxima for an embedding, say; the other sections still stand.
            logging.getLogger("spotfield").warning(f"The report's section {name!r} is incomplete: {error}")
    counts = {"cell type": n_types, "domain": sdata["domains_table"].n_obs}
    counts |= {"cell": sdata["sparcle_table"].n_obs} if "sparcle_table" in sdata else {}
    found = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    summary = f"{found}. Made by spotfield {version('spotfield')}."
    write_page(path or folder / "report.html", title, summary, warnings, sections)


def _is_de_novo(sdata: SpatialData) -> bool:
    return "cluster" in sdata["maxima_table"].obs


def _input(sdata: SpatialData, folder: Path) -> Iterator[Any]:
    density = sdata.attrs["spotfield"]["records"]["density"]
    summary = sf.get.input_summary(sdata, points_key=density["points"])
    yield Table.of_pairs(summary.to_dict())
    yield "Control probes, poor reads and incomplete rows are left out. This is the density of the rest:"
    yield Picture.of(sf.pl.density(sdata), "Density of molecules", folder and folder / "density.png")


def _map(sdata: SpatialData, key: str, column: str, folder: Path) -> Iterator[Any]:
    draw, table = partial(getattr(sf.pl, key), sdata), sdata[f"{key}_table"]
    Picture.of(draw(), key, folder and folder / f"{key}.png")
    colors = dict(zip(table.obs[column].cat.categories, table.uns[f"{column}_colors"], strict=True))
    largest_first = table.obs.sort_values("n_pixels" if key == "cell_types" else "area", ascending=False)[column]
    colors = {name: colors[name] for name in largest_first}
    yield _HOW_TO_ZOOM + (" Each place shows the commonest label over all planes." if sdata[key].ndim == 3 else "")
    yield Map.of(partial(draw, legend=False, scale_bar=False), colors, int(np.prod(sdata[key].shape[-2:])))


def _cell_types(sdata: SpatialData, folder: Path) -> Iterator[Any]:
    yield (
        "The types were found in the data and are numbered, not named; their markers tell what they are."
        if _is_de_novo(sdata)
        else "Each place has the type of the reference that best explains the molecules around it. Cells that no "
        "type of the reference fits are called unknown, after their markers."
    )
    yield from _map(sdata, "cell_types", "cell_type", folder)


def _markers(sdata: SpatialData, folder: Path) -> Iterator[Any]:
    obs = sdata["cell_types_table"].obs
    labels_key = None if _is_de_novo(sdata) else "cell_types"
    markers = sf.get.markers(sdata, n_genes=6, labels_key=labels_key).astype({"cell_type": str})
    listed = markers.groupby("cell_type")["gene"].agg(", ".join)
    names = obs["cell_type"].astype(str)
    shares = (100 * obs["n_pixels"] / obs["n_pixels"].sum()).round(2)
    table = pd.DataFrame({"Cell type": names, "% of the labelled area": shares, "Best markers": names.map(listed)})
    yield Table.of(table.sort_values("% of the labelled area", ascending=False))
    yield Picture.of(sf.pl.markers(sdata, labels_key=labels_key), "Marker heatmap", folder and folder / "markers.png")


def _diagnostics(sdata: SpatialData, _: Path) -> Iterator[Any]:
    names = sdata["cell_types_table"].obs["cell_type"].tolist()
    yield "A real cell type has its own markers, forms its own group in the embedding, and lies in cell-sized patches."
    for name in names[:_MOST_DIAGNOSTICS]:
        yield Picture.of(sf.pl.diagnostics(sdata, cell_type=name), f"Cell type {name}", folded=True)
    if len(names) > _MOST_DIAGNOSTICS:
        yield f"sf.pl.diagnostics_pdf draws all {len(names)} types from the store."


def _domains(sdata: SpatialData, folder: Path) -> Iterator[Any]:
    yield "A domain is a part of the tissue with its own mix of cell types."
    yield from _map(sdata, "domains", "domain", folder)
    yield Picture.of(
        sf.pl.domain_composition(sdata), "Cell types in each domain", folder and folder / "domain_composition.png"
    )


def _neighborhoods(sdata: SpatialData, folder: Path) -> Iterator[Any]:
    yield "How much more, or less, of each type lies within 50 µm of each other type than if they mixed at random."
    yield Picture.of(
        sf.pl.type_neighborhoods(sdata), "Neighbourhood enrichment", folder and folder / "neighborhoods.png"
    )


def _reassignment(sdata: SpatialData, folder: Path) -> Iterator[Any]:
    quality = sf.metrics.reassignment_report(sdata)
    methods = {"segmented": "Segmentation alone", "sparcle": "spotfield", "nearest": "Nearest cell, same share"}
    yield (
        "Molecules outside the segmented cells were given to the cells that they probably came from. Wrong choices "
        "make genes of neighbouring cells appear together, so less spurious co-expression is better."
    )
    yield quality.attrs["verdict"]
    yield Table.of(
        pd.DataFrame(
            {
                "Method": quality.index.map(methods),
                "% of molecules in a cell": 100 * quality["share_assigned"],
                "Spurious co-expression (log2)": quality["spurious_coexpression"],
            }
        )
    )
    centres = sdata["sparcle_table"].obsm["spatial"][:, :2]
    x, y = centres[np.nanargmin(np.hypot(*(centres - np.nanmedian(centres, axis=0)).T))]
    yield "A close-up from the middle of the tissue:"
    close_up = sf.pl.assignments(sdata, zoom=(x - 50, y - 40, x + 50, y + 40))
    yield Picture.of(close_up, "Molecules joined to their cells", folder and folder / "reassignment.png")
    yield Picture.of(sf.pl.recovery(sdata), "Share of molecules in a cell", folder and folder / "recovery.png")


def _parameters(sdata: SpatialData, _: Path, options: dict[str, Any]) -> Iterator[Any]:
    density = sdata.attrs["spotfield"]["records"]["density"]
    steps = {
        "Command line": options,
        "pp.density": {name: density["params"][name] for name in ("bandwidth", "pixel_size")},
    }
    for name in ("maxima_table", "cell_types_table", "domains_table", "sparcle_table"):
        if name in sdata:
            record = sdata[name].uns["spotfield"]
            steps[record["step"]] = {key.removesuffix("_json"): value for key, value in record["params"].items()}
    yield "Lengths are in µm."
    yield Table.of_pairs(
        {
            step: "; ".join(f"{name} {as_text(value, digits=6)}" for name, value in params.items() if value is not None)
            for step, params in steps.items()
        }
    )
