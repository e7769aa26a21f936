"""One pass over a transcript table: its genes and extent, and from those its units."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spotfield._core.molecules.scales import (
    COSMX_PIXELS,
    USUAL_SCALES,
    check_scale,
    is_whole,
    sample_of,
    why_not_microns,
)
from spotfield._core.runtime.tasks import run, task
from spotfield._settings import logger
from spotfield.io._formats import COSMX, PLAIN, STEREO_SEQ, Columns
from spotfield.io._pieces import Piece
from spotfield.io._text import to_numbers, to_text


@dataclass(frozen=True)
class Axis:
    """The finite values of one coordinate."""

    low: float
    high: float
    is_whole: bool
    sample: np.ndarray


@dataclass(frozen=True)
class Survey:
    n_rows: int
    genes: frozenset[str]
    axes: dict[str, Axis]


def gene_codes(column: pa.ChunkedArray) -> tuple[np.ndarray, list[str | None]]:
    """Each row's position in a list of clean names, in which None stands for no gene."""
    encoded = pc.dictionary_encode(column.combine_chunks())
    names = to_text(encoded.dictionary).to_pylist()
    codes = encoded.indices.cast(pa.int32()).fill_null(len(names)).to_numpy()
    return codes, [*(name and unicodedata.normalize("NFC", name) for name in names), None]


def survey(pieces: Sequence[Piece], roles: dict[str, str], path: Path) -> Survey:
    starts = np.cumsum([0, *(piece.n_rows for piece in pieces)])
    if len(pieces) == 1:
        parts = [_survey_piece(pieces[0], roles, path, 0)]
    else:
        tasks = [
            task(_survey_piece, piece=piece, roles=roles, path=path, first_row=int(start))
            for piece, start in zip(pieces, starts, strict=False)
        ]
        parts = list(run(tasks, "Listing genes"))
    axes = {}
    for name in "xyz":
        if found := [part.axes[name] for part in parts if name in part.axes]:
            axes[name] = Axis(
                min(axis.low for axis in found),
                max(axis.high for axis in found),
                all(axis.is_whole for axis in found),
                np.concatenate([axis.sample for axis in found]),
            )
    genes = frozenset().union(*(part.genes for part in parts))
    for role, present in {"x": "x" in axes, "y": "y" in axes, "gene": bool(genes)}.items():
        if not present:
            raise ValueError(f"{path}: the {role} column, {roles[role]!r}, has no values.")
    return Survey(int(starts[-1]), genes, axes)


def _survey_piece(piece: Piece, roles: dict[str, str], path: Path, first_row: int) -> Survey:
    table = piece.read([name for role, name in roles.items() if role != "count"])
    axes = {}
    for axis in {"x", "y", "z"} & set(roles):
        values = to_numbers(table[roles[axis]], roles[axis], path, first_row).to_numpy()
        values = values[np.isfinite(values)]
        if len(values):
            axes[axis] = Axis(float(values.min()), float(values.max()), is_whole(values), sample_of(values))
    return Survey(piece.n_rows, frozenset(filter(None, gene_codes(table[roles["gene"]])[1])), axes)


def choose_scale(
    columns: Columns, found: Survey, microns_per_unit: float | Sequence[float] | None, path: Path
) -> dict[str, float]:
    """µm a unit for each axis on which that is known. A z that is a plane index is left out unless it is given."""
    layout = columns.format
    if microns_per_unit is None:
        if layout.microns is None and (reason := _why_not_microns(columns, found)):
            raise ValueError(f"{path}: {reason}. Pass `microns_per_unit`. {USUAL_SCALES}")
        given = [layout.microns or 1.0]
    else:
        given = check_scale(microns_per_unit)
        if len(given) == 3 and "z" not in columns.roles:
            raise ValueError(f"`microns_per_unit` has three numbers, but {path} has no z column.")
        if layout.microns == 1 and set(given[:2]) != {1}:
            logger.warning(f"{layout.name} writes x and y in µm already; they are scaled all the same, as you asked.")
    scale = {"x": given[0], "y": given[min(1, len(given) - 1)]}
    if "z" in found.axes:
        if len(given) == 3:
            scale["z"] = given[2]
        elif layout.z_microns is not None:
            scale["z"] = layout.z_microns
        elif len(given) == 1 and not found.axes["z"].is_whole and layout is not COSMX:
            scale["z"] = given[0]
    return scale


def _why_not_microns(columns: Columns, found: Survey) -> str | None:
    if columns.format is COSMX:
        return COSMX_PIXELS
    if columns.format is STEREO_SEQ:
        return "Stereo-seq coordinates count spots, whose pitch differs between chips"
    if columns.format is PLAIN and any(word in columns.roles["x"].lower() for word in ("px", "pixel")):
        return f"the name of column {columns.roles['x']!r} says that it holds pixels"
    x, y = found.axes["x"], found.axes["y"]
    return why_not_microns(found.n_rows, (x.sample, y.sample), whole=x.is_whole and y.is_whole)
