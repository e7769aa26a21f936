"""The pictures, and the files for other tools."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spatialdata import SpatialData

import spotfield as sf
from spotfield._cli._beside import beside
from spotfield._cli._folder import REPORT
from spotfield._cli._inputs import InputSample

_MAP_FILES = ("cell_types.png", "domains.png", "domain_composition.png", "domains.geojson")
_CELL_FILES = ("cells.geojson", "cells.h5ad", "cell_groups.csv")
_MAP_ELEMENTS = ("density", "maxima", "maxima_table", "cell_types", "cell_types_table", "domains", "domains_table")
_CELL_ELEMENTS = ("sparcle_cells", "sparcle_table", "sparcle_transcripts", "decontaminated_table")
_DPI = 130


def expected(samples: Sequence[InputSample], has_cells: bool) -> tuple[list[Path], list[str]]:
    """The main files and elements that a run will write."""
    files = [Path(one.name, name) for one in samples for name in _MAP_FILES + _CELL_FILES * has_cells]
    elements = [one.key(name) for one in samples for name in _MAP_ELEMENTS + _CELL_ELEMENTS * has_cells]
    return [Path(REPORT), Path("markers.png"), *files], elements


def as_it_is(sdata: SpatialData) -> SpatialData:
    """A shallow copy. Saving exchanges an object's elements for stored ones, which would have to be read again."""
    return sdata.subset([name for _, name, _ in sdata.gen_elements()], filter_tables=False)


@contextmanager
def exporting(
    sdata: SpatialData, samples: Sequence[InputSample], has_cells: bool, folder: Path, *, fork: bool
) -> Iterator[None]:
    """Write the pictures and the files of results during the block, which may save the object."""
    results = as_it_is(sdata)
    for sample in samples:
        (folder / sample.name).mkdir(exist_ok=True)

    def write_all() -> None:
        _draw_markers(results, samples[0], folder)
        for sample in samples:
            _draw_maps(results, sample, folder / sample.name)
            _export_data(results, sample, has_cells, folder / sample.name)

    with beside(write_all, fork=fork):
        yield


def _draw_maps(sdata: SpatialData, sample: InputSample, folder: Path) -> None:
    types, domains, composition, _ = (folder / name for name in _MAP_FILES)
    _draw(types, sf.pl.cell_types, sdata, labels_key=sample.key("cell_types"))
    _draw(domains, sf.pl.domains, sdata, domains_key=sample.key("domains"))
    _draw(composition, sf.pl.domain_composition, sdata, domains_key=sample.key("domains"))


def _draw_markers(sdata: SpatialData, sample: InputSample, folder: Path) -> None:
    if (sdata[sample.key("cell_types_table")].obs["n_pixels"] > 0).sum() < 2:
        return
    labels_key = None if "cluster" in sdata["maxima_table"].obs else sample.key("cell_types")
    try:
        _draw(folder / "markers.png", sf.pl.markers, sdata, labels_key=labels_key)
    except ValueError as error:
        logging.getLogger("spotfield").warning(f"There is no picture of markers: {error}")


def _draw(file: Path, plot: Callable[..., Any], sdata: SpatialData, **options: Any) -> None:
    import matplotlib.pyplot as plt

    figure = plot(sdata, **options).figure
    figure.savefig(file, dpi=_DPI)
    plt.close(figure)


def _export_data(sdata: SpatialData, sample: InputSample, has_cells: bool, folder: Path) -> None:
    sf.io.export_geojson(sdata, folder / _MAP_FILES[-1], key=sample.key("domains"))
    if has_cells:
        outlines, counts, groups = (folder / name for name in _CELL_FILES)
        table_key = next(key for key in map(sample.key, ("decontaminated_table", "sparcle_table")) if key in sdata)
        sf.io.export_geojson(sdata, outlines, key=sample.key("sparcle_cells"))
        sf.io.export_h5ad(sdata, counts, table_key=table_key)
        sf.io.export_cell_groups(sdata, groups, table_key=table_key)


def export_for_ranger(sdata: SpatialData, sample: InputSample, folder: Path) -> None:
    """If the molecules are Xenium's."""
    if {"transcript_id", "qv"} <= set(sdata[sample.key("sparcle_transcripts")].columns):
        try:
            sf.io.export_xenium_ranger(sdata, folder / "xenium_ranger", key=sample.key("sparcle"))
        except ValueError as error:
            logging.getLogger("spotfield").warning(f"There are no files for Xenium Ranger: {error}")
