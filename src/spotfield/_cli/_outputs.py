"""The folder that the command leaves."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zarr
from spatialdata import SpatialData

import spotfield as sf
from spotfield._cli._inputs import Sample, is_store

STORE, REPORT = "spotfield.zarr", "report.html"
#: What the last run made, so that the next one removes nothing else.
_LAST_RUN = ".spotfield-run.json"
_PICTURES, _DOMAINS = ("cell_types.png", "domains.png", "domain_composition.png"), "domains.geojson"
_RANGER = "xenium_ranger"
_CELL_FILES = ("cells.geojson", "cells.h5ad", "cell_groups.csv")
_RANGER_FILES = ("transcript_assignment.csv", "polygons.geojson", "polygons_ranger3.geojson", "cell_ids.csv")
_DPI = 130


def check_folder(folder: Path) -> None:
    """Refuse a folder in which the results cannot be saved."""
    existing = next(one for one in (folder, *folder.absolute().parents) if one.exists() or one.is_symlink())
    if not existing.is_dir():
        raise ValueError(f"{existing} is not a folder. Choose another `out`.")
    if store := next(filter(is_store, (folder.resolve(), *folder.resolve().parents)), None):
        raise ValueError(f"{store} is a store, and results cannot go inside one. Choose another `out`.")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"Cannot write in {existing}: {error.strerror}. Choose another `out`.") from None
    if (folder / STORE).exists():
        # Saving nothing changes nothing, and meets whatever would stop the real save.
        verbosity, sf.settings.verbosity = sf.settings.verbosity, 1
        try:
            sf.io.save(SpatialData(), folder / STORE)
        finally:
            sf.settings.verbosity = verbosity


def check_files(folder: Path, samples: Sequence[Sample], has_cells: bool, inputs: Iterable[Path]) -> None:
    """Refuse to go on if a result could not take its place, or would take that of an input."""
    names = [*_PICTURES, _DOMAINS, *(_CELL_FILES if has_cells else ())]
    files = [folder / REPORT, folder / "markers.png", *(folder / one.name / name for one in samples for name in names)]
    read = {path.resolve() for path in inputs}
    for file in files:
        if file.resolve() in read:
            raise ValueError(f"A result would replace the input {file}. Choose another `out`.")
        if file.is_dir() or file.parent.is_file():
            raise ValueError(f"{file if file.is_dir() else file.parent} is in the way. Choose another `out`.")
    for parent in {file.parent for file in files} - {folder}:
        check_folder(parent)


def save(sdata: SpatialData, folder: Path) -> None:
    """Save in place of the last run. What that made and this one has not goes, unless someone has changed any of it."""
    store, left_over = folder / STORE, []
    if store.exists():
        made, now = _noted(folder, "elements"), _versions(zarr.open_group(store, mode="r").attrs)
        if all(now.get(name) == version for name, version in made.items() if name not in sdata):
            left_over = [name for name in made if name not in sdata]
    sf.io.save(sdata, store, remove=left_over, overwrite=True)
    _note(folder, "elements", {name: one for name, one in _versions(sdata.attrs).items() if name in sdata})


@contextmanager
def exporting(sdata: SpatialData, samples: Sequence[Sample], has_cells: bool, folder: Path) -> Iterator[None]:
    """Write the pictures and the files for other tools. Those that warn of nothing are written during the block."""
    for sample in samples:
        (folder / sample.name).mkdir(exist_ok=True)
    with ThreadPoolExecutor(1) as beside:
        jobs = [beside.submit(_export_data, sdata, one, has_cells, folder / one.name) for one in samples]
        try:
            written = _draw_markers(sdata, samples[0], folder)
            for sample in samples:
                written += _draw_maps(sdata, sample, folder / sample.name)
                written += _export_for_ranger(sdata, sample, folder / sample.name) if has_cells else []
            yield
            written += [file for job in jobs for file in job.result()]
        finally:
            beside.shutdown(cancel_futures=True)
    _replace_last_run(folder, written)


def _replace_last_run(folder: Path, written: list[Path]) -> None:
    """Remove the last run's other files, unless they were changed."""
    states = {file.relative_to(folder).as_posix(): _state(file) for file in written}
    for name, state in _noted(folder, "files").items():
        file = folder / name
        if name not in states and file.resolve().is_relative_to(folder.resolve()) and _state(file) == state:
            file.unlink()
            for parent in Path(name).parents[:-1]:
                if not any((folder / parent).iterdir()):
                    (folder / parent).rmdir()
    _note(folder, "files", states)


def _draw_maps(sdata: SpatialData, sample: Sample, folder: Path) -> list[Path]:
    types, domains, composition = files = [folder / name for name in _PICTURES]
    _draw(types, sf.pl.cell_types, sdata, labels_key=sample.key("cell_types"))
    _draw(domains, sf.pl.domains, sdata, domains_key=sample.key("domains"))
    _draw(composition, sf.pl.domain_composition, sdata, domains_key=sample.key("domains"))
    return files


def _draw_markers(sdata: SpatialData, sample: Sample, folder: Path) -> list[Path]:
    if (sdata[sample.key("cell_types_table")].obs["n_pixels"] > 0).sum() < 2:
        return []
    labels_key = None if "cluster" in sdata["maxima_table"].obs else sample.key("cell_types")
    try:
        _draw(folder / "markers.png", sf.pl.markers, sdata, labels_key=labels_key)
    except ValueError as error:
        logging.getLogger("spotfield").warning(f"There is no picture of markers: {error}")
        return []
    return [folder / "markers.png"]


def _draw(file: Path, plot: Callable[..., Any], sdata: SpatialData, **options: Any) -> None:
    import matplotlib.pyplot as plt

    figure = plot(sdata, **options).figure
    figure.savefig(file, dpi=_DPI)
    plt.close(figure)


def _export_data(sdata: SpatialData, sample: Sample, has_cells: bool, folder: Path) -> list[Path]:
    sf.io.export_geojson(sdata, folder / _DOMAINS, key=sample.key("domains"))
    if not has_cells:
        return [folder / _DOMAINS]
    outlines, counts, groups = files = [folder / name for name in _CELL_FILES]
    table_key = next(key for key in map(sample.key, ("decontaminated_table", "sparcle_table")) if key in sdata)
    sf.io.export_geojson(sdata, outlines, key=sample.key("sparcle_cells"))
    sf.io.export_h5ad(sdata, counts, table_key=table_key)
    sf.io.export_cell_groups(sdata, groups, table_key=table_key)
    return [folder / _DOMAINS, *files]


def _export_for_ranger(sdata: SpatialData, sample: Sample, folder: Path) -> list[Path]:
    if not {"transcript_id", "qv"} <= set(sdata[sample.key("sparcle_transcripts")].columns):
        return []
    try:
        sf.io.export_xenium_ranger(sdata, folder / _RANGER, key=sample.key("sparcle"))
    except ValueError as error:
        logging.getLogger("spotfield").warning(f"There are no files for Xenium Ranger: {error}")
        return []
    return [folder / _RANGER / name for name in _RANGER_FILES]


def _versions(attrs: Mapping[str, Any]) -> dict[str, list]:
    return attrs.get("spotfield", {}).get("saved", {}).get("versions", {})


def _state(file: Path) -> list[int] | None:
    return [file.stat().st_size, file.stat().st_mtime_ns] if file.is_file() else None


def _notes(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / _LAST_RUN).read_text("utf-8"))
    except (FileNotFoundError, ValueError):
        return {}


def _noted(folder: Path, section: str) -> dict[str, Any]:
    return _notes(folder).get(section, {})


def _note(folder: Path, section: str, entries: Mapping[str, Any]) -> None:
    (folder / _LAST_RUN).write_text(json.dumps(_notes(folder) | {section: entries}), "utf-8")
