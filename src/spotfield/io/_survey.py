"""One pass over a transcript table: its genes and extent, and from those its units."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spotfield._core.molecules.scales import BATCHES_WITH_PAIRS, USUAL_SCALES, Clues, check_scale, sample_of
from spotfield._core.molecules.vendors import clean_name
from spotfield._core.runtime.tasks import run, task
from spotfield._settings import logger
from spotfield.io._files import read_as
from spotfield.io._formats import COSMX, PLAIN, Columns
from spotfield.io._pieces import Piece
from spotfield.io._values import to_numbers, to_text


@dataclass(frozen=True)
class FileSummary:
    genes: frozenset[str]
    #: The lowest and highest value of each axis that has any.
    extent: dict[str, tuple[float, float]]
    clues: Clues
    count_sample: np.ndarray


def gene_codes(column: pa.ChunkedArray) -> tuple[np.ndarray, list[str | None]]:
    """Each row's position in a list of clean names, in which None stands for no gene."""
    encoded = pc.dictionary_encode(column.combine_chunks())
    names = to_text(encoded.dictionary).to_pylist()
    codes = encoded.indices.cast(pa.int32()).fill_null(len(names)).to_numpy()
    return codes, [*(name and clean_name(name) for name in names), None]


def survey(pieces: Sequence[Piece], roles: dict[str, str], path: Path) -> FileSummary:
    starts = np.cumsum([0, *(piece.n_rows for piece in pieces)]).tolist()
    if len(pieces) == 1:
        parts = [_survey_piece(pieces[0], roles, path, 0, True)]
    else:
        tasks = [
            task(
                _survey_piece,
                piece=piece,
                roles=roles,
                path=path,
                first_row=starts[i],
                with_pairs=i < BATCHES_WITH_PAIRS,
            )
            for i, piece in enumerate(pieces)
        ]
        parts = list(run(tasks, "Listing genes"))
    ends = {axis: [end for part in parts for end in part.extent.get(axis, ())] for axis in "xyz"}
    extent = {axis: (min(values), max(values)) for axis, values in ends.items() if values}
    genes = frozenset().union(*(part.genes for part in parts))
    for role, present in {"x": "x" in extent, "y": "y" in extent, "gene": bool(genes)}.items():
        if not present:
            raise ValueError(f"{path}: the {role} column, {roles[role]!r}, has no values.")
    clues = Clues.joined([part.clues for part in parts])
    return FileSummary(genes, extent, clues, np.concatenate([part.count_sample for part in parts]))


def _survey_piece(piece: Piece, roles: dict[str, str], path: Path, first_row: int, with_pairs: bool) -> FileSummary:
    table = piece.read(list(roles.values()))
    numeric: list[str] = [role for role in ("x", "y", "z", "count") if role in roles]
    numbers = {role: to_numbers(table[roles[role]], roles[role], path, first_row).to_numpy() for role in numeric}
    counts, extent = numbers.pop("count", np.empty(0)), {}
    for axis, values in numbers.items():
        if len(values := values[np.isfinite(values)]):
            extent[axis] = float(values.min()), float(values.max())
    with read_as(path, "a table with text for its genes"):
        codes, names = gene_codes(table[roles["gene"]])
    clues = Clues.of(list(numbers.values()), codes if with_pairs else None)
    return FileSummary(frozenset(filter(None, names)), extent, clues, sample_of(counts))


def check_names_allow_microns(columns: Columns, path: Path) -> None:
    """Refuse a file that came with no scale if its format or its column names say that it needs one."""
    if columns.format.no_scale:
        raise _scale_needed(path, columns.format.no_scale)
    if columns.format is PLAIN and any(word in columns.roles["x"].lower() for word in ("px", "pixel")):
        raise _scale_needed(path, f"the name of column {columns.roles['x']!r} says that it holds pixels")


def _scale_needed(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path}: {reason}. Pass `microns_per_unit`. {USUAL_SCALES}")


def choose_scale(
    columns: Columns, found: FileSummary, microns_per_unit: float | Sequence[float] | None, path: Path
) -> dict[str, float]:
    """µm a unit for each axis on which that is known. A z that is a plane index is left out unless it is given."""
    layout = columns.format
    if microns_per_unit is None:
        if layout.microns is None and (reason := found.clues.why_not_microns()):
            raise _scale_needed(path, reason)
        given = [layout.microns or 1.0]
    else:
        given = check_scale(microns_per_unit)
        if len(given) == 3 and "z" not in columns.roles:
            raise ValueError(f"`microns_per_unit` has three numbers, but {path} has no z column.")
        if layout.microns == 1 and set(given[:2]) != {1}:
            logger.warning(f"{layout.name} writes x and y in µm already; they are scaled all the same, as you asked.")
    scale = {"x": given[0] * columns.bin_size, "y": given[min(1, len(given) - 1)] * columns.bin_size}
    if "z" in found.extent:
        if len(given) == 3:
            scale["z"] = given[2]
        elif layout.z_microns is not None:
            scale["z"] = layout.z_microns
        elif len(given) == 1 and "z" not in found.clues.whole_axes and layout is not COSMX:
            scale["z"] = given[0]
    return scale
