"""Transcript files into SpatialData."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Literal

import numpy as np
from spatialdata import SpatialData

from spotfield._core.molecules.scales import check_scale
from spotfield._core.molecules.vendors import why_no_counts
from spotfield._elements.store.notes import write_note
from spotfield._settings import logger
from spotfield.io import _atera, _visium
from spotfield.io._files import existing
from spotfield.io._formats import (
    COSMX,
    STEREO_SEQ,
    Columns,
    find_transcript_file,
    headerless,
    looks_like_header,
    recognise,
)
from spotfield.io._lazy_points import lazy_points
from spotfield.io._pieces import (
    Piece,
    parquet_files,
    parquet_names,
    parquet_pieces,
    pieces_of,
    text_pieces,
)
from spotfield.io._stereoseq import gef_columns, gef_tables, with_gem_header
from spotfield.io._survey import FileSummary, check_names_allow_microns, choose_scale, survey
from spotfield.io._text import find_table

_COSMX_FIELD_PIXELS = 5600  # The widest field of view has 5,472.


def read_transcripts(
    path: str | os.PathLike[str],
    *,
    microns_per_unit: float | Sequence[float] | None = None,
    x_column: str | None = None,
    y_column: str | None = None,
    z_column: str | None = None,
    gene_column: str | None = None,
    count_column: str | Literal[False] | None = None,
    min_qv: float | None = None,
    key_added: str = "transcripts",
) -> SpatialData:
    """Read a table of located molecules.

    Xenium, Atera, MERSCOPE, CosMx, G4X, seqFISH, Resolve, Stereo-seq and Visium HD are recognised, and so are plain
    tables with usual column names. No row is dropped here: the analysis leaves out control probes and poor rows itself.

    Parameters
    ----------
    path
        A parquet or delimited text file, which may be gzipped, a GEF file, or a vendor's output folder. Of Space
        Ranger's, the finest bins are read; for others, name their folder, such as ``square_008um``.
    microns_per_unit
        µm in one unit of the file's coordinates: one number, or one an axis. It is needed for CosMx, GEM files, and
        plain tables whose coordinates are not µm or are whole numbers. One number does not scale a z of whole
        numbers, which is a plane index.
    x_column, y_column, z_column, gene_column, count_column
        Column names, where they are not the usual ones. A count says how many molecules a row stands for; with
        ``count_column=False`` each row is one, whatever its columns.
    min_qv
        The lowest ``qv`` that the analysis uses, in place of Xenium's own 20.
    key_added
        Name of the points element.

    Returns
    -------
    A new object with

    ``points[key_added]``
        Every row in file order: ``x``, ``y`` and ``z`` in µm, categorical ``gene``, ``count`` if the file has one, and
        the other columns under their own names (with ``_input`` appended where that name is taken). With `min_qv`,
        also ``low_quality_transcript``.
    ``attrs["spotfield"]``
        Under ``"microns"``, the axes that are known to be µm; under ``"files"``, the format and the scale applied.

    Examples
    --------
    >>> sdata = sf.io.read_transcripts("xenium_output/")
    >>> sdata = sf.io.read_transcripts("Lung12_tx_file.csv", microns_per_unit=0.18)
    """
    path = existing(path)
    if path.is_dir() and not parquet_files(path):
        path = find_transcript_file(path)
    if microns_per_unit is not None:
        check_scale(microns_per_unit)
    if min_qv is not None and not (isinstance(min_qv, Real) and np.isfinite(min_qv)):
        raise ValueError(f"`min_qv` must be a number, not {min_qv!r}.")
    given = {"x": x_column, "y": y_column, "z": z_column, "gene": gene_column, "count": count_column}
    named = {role: name for role, name in given.items() if isinstance(name, str)}
    columns, read_pieces = _open(path, named, with_counts=count_column is not False)
    # These fail before a long read, not after it.
    if microns_per_unit is None:
        check_names_allow_microns(columns, path)
    if min_qv is not None and "qv" not in columns.others:
        raise ValueError(f"{path} has no column 'qv'. Leave out `min_qv`.")
    if not (pieces := read_pieces()):
        raise ValueError(f"{path} has no rows.")
    found = survey(pieces, columns.roles, path)
    if columns.format is COSMX and x_column is None and (swapped := _if_swapped(columns, pieces, found, path)):
        columns, found = swapped
    counts = columns.roles.get("count")
    if counts and count_column is None and (reason := why_no_counts(counts, found.count_sample)):
        raise ValueError(f"{path}: {reason}. If it does, pass `count_column={counts!r}`; if not, `count_column=False`.")
    scale = choose_scale(columns, found, microns_per_unit, path)

    points = lazy_points(pieces, columns, found, scale, min_qv, path)
    extent = {axis: [(end + columns.origin.get(axis, 0)) * scale[axis] for end in found.extent[axis]] for axis in scale}
    source = {
        "name": path.name,
        "format": columns.format.name,
        "microns_per_unit": list(scale.values()),
        "whole_numbers": {"x", "y"} <= found.clues.whole_axes,
        "z_is_plane": "z" in found.clues.whole_axes,
        "extent": extent,
        "origin": [columns.origin.get(axis, 0) * scale[axis] for axis in "xy"],
    }
    logger.info(
        f"Read {found.clues.n_rows:,} rows with {len(found.genes):,} gene names from {path.name} "
        f"({columns.format.name} table) into points {key_added!r}: "
        + ", ".join(f"{axis} {low:,.1f} to {high:,.1f} µm" for axis, (low, high) in extent.items())
        + (", z as in the file" if "z" in found.extent and "z" not in scale else "")
    )
    sdata = SpatialData(points={key_added: points})
    if path.name == _visium.MATRIX:
        _visium.lay_on_image(sdata, key_added, path, scale["x"])
    is_assumed = microns_per_unit is None and columns.format.microns is None
    write_note(sdata, "microns", key_added, [] if is_assumed else list(scale))
    write_note(sdata, "files", key_added, source)
    return sdata


def _open(path: Path, named: dict[str, str], *, with_counts: bool) -> tuple[Columns, Callable[[], list[Piece]]]:
    """A file's columns, and the call that reads its rows."""
    if files := parquet_files(path):
        names = parquet_names(files[0])
        if odd := [file.name for file in files if parquet_names(file) != names]:
            raise ValueError(f"{path} is not one table: {odd[0]} has other columns than {files[0].name}.")
        columns = recognise(names, named, path, with_counts=with_counts)
        return columns, lambda: [piece for file in files for piece in parquet_pieces(file)]
    if path.name == _visium.MATRIX:
        return _visium.visium_columns(path), lambda: pieces_of(_visium.visium_tables(path))
    if path.name == _atera.TRANSCRIPTS:
        columns = recognise(_atera.COLUMNS, named, path, with_counts=with_counts)
        columns = replace(columns, format=replace(columns.format, name="Atera"))
        return columns, lambda: pieces_of(_atera.atera_tables(path))
    if path.suffix.lower() == ".gef":
        return gef_columns(path, named, with_counts=with_counts), lambda: pieces_of(gef_tables(path))
    table = find_table(path, lambda names: looks_like_header(names, named), headless=True)
    if table.first_row is None:
        columns = recognise(table.names, named, path, with_counts=with_counts)
    else:
        columns = headerless(table.names, table.first_row, table.separator, path)
    if columns.format is STEREO_SEQ:
        columns = with_gem_header(columns, table.preamble)
    numbers = [name for role, name in (columns.others | columns.roles).items() if role in (*"xyz", "count", "qv")]
    return columns, lambda: text_pieces(table, numbers=numbers, text=[columns.roles["gene"]])


def _if_swapped(
    columns: Columns, pieces: list[Piece], found: FileSummary, path: Path
) -> tuple[Columns, FileSummary] | None:
    """Some AtoMx exports have the slide's coordinates in the local columns, and the other way round."""

    def fits_one_field(surveyed: FileSummary) -> bool:
        return all(-100 < end < _COSMX_FIELD_PIXELS for axis in "xy" for end in surveyed.extent[axis])

    if not {"x_local_px", "y_local_px"} <= set(columns.others) or not fits_one_field(found):
        return None
    local = {axis: columns.others[f"{axis}_local_px"] for axis in "xy"}
    other = survey(pieces, columns.roles | local, path)
    if fits_one_field(other):
        return None
    logger.warning(f"In {path.name} the local and global coordinates are swapped, so the local ones are used.")
    others = columns.others | {f"{axis}_local_px": columns.roles[axis] for axis in "xy"}
    return Columns(COSMX, columns.roles | local, others), other
