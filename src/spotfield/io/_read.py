"""Transcript files into SpatialData."""

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from natsort import natsorted
from numpy.typing import ArrayLike
from spatialdata import SpatialData
from spatialdata.models import PointsModel
from spatialdata.transformations import Identity

from spotfield._core.molecules.scales import check_scale
from spotfield._elements.store.notes import write_note
from spotfield._settings import logger
from spotfield.io._formats import COSMX, PLAIN, RESOLVE, Columns, find_transcript_file, looks_like_header, recognise
from spotfield.io._pieces import Piece, common_type, parquet_files, parquet_names, parquet_pieces, text_pieces
from spotfield.io._survey import Survey, choose_scale, gene_codes, survey
from spotfield.io._text import TextTable, find_table, to_numbers

_AXES = ("x", "y", "z")
_COSMX_FIELD_PIXELS = 5600  # The widest field of view has 5,472.


def read_transcripts(
    path: str | os.PathLike[str],
    *,
    microns_per_unit: float | Sequence[float] | None = None,
    x_column: str | None = None,
    y_column: str | None = None,
    z_column: str | None = None,
    gene_column: str | None = None,
    count_column: str | None = None,
    key_added: str = "transcripts",
) -> SpatialData:
    """Read a table of located molecules.

    Xenium, MERSCOPE, CosMx, Resolve and Stereo-seq files are recognised, and so are plain tables with usual column
    names. No row is dropped here: the analysis leaves out control probes and poor rows itself.

    Parameters
    ----------
    path
        A parquet or delimited text file, which may be gzipped, or a vendor's output folder.
    microns_per_unit
        µm in one unit of the file's coordinates: one number, or one an axis. It is needed for CosMx, Stereo-seq, and
        plain tables whose coordinates are whole numbers or cannot be µm. One number does not scale a z of whole
        numbers, which is a plane index.
    x_column, y_column, z_column, gene_column, count_column
        Column names, where they are not the usual ones. A count says how many molecules a row stands for.
    key_added
        Name of the points element.

    Returns
    -------
    A new object with

    ``points[key_added]``
        Every row in file order: ``x``, ``y`` and ``z`` in µm, categorical ``gene``, ``count`` if the file has one, and
        the other columns under their own names (with ``_input`` appended where that name is taken).
    ``attrs["spotfield"]``
        Under ``"microns"``, the axes that are known to be µm; under ``"files"``, the format and the scale applied.

    Examples
    --------
    >>> sdata = sf.io.read_transcripts("xenium_output/")
    >>> sdata = sf.io.read_transcripts("Lung12_tx_file.csv", microns_per_unit=0.18)
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir() and not parquet_files(path):
        path = find_transcript_file(path)
    if microns_per_unit is not None:
        check_scale(microns_per_unit)
    named = {"x": x_column, "y": y_column, "z": z_column, "gene": gene_column, "count": count_column}
    columns, pieces = _open(path, {role: name for role, name in named.items() if name is not None}, microns_per_unit)
    found = survey(pieces, columns.roles, path)
    if columns.format is COSMX and x_column is None and (swapped := _if_swapped(columns, pieces, found, path)):
        columns, found = swapped
    scale = choose_scale(columns, found, microns_per_unit, path)

    points = _frame(pieces, columns, found, scale, path)
    # PointsModel.parse would read a lazy table once for each column that it copies.
    points.attrs[PointsModel.ATTRS_KEY] = {PointsModel.FEATURE_KEY: "gene"}
    points.attrs[PointsModel.TRANSFORM_KEY] = {"global": Identity()}
    extent = {axis: [found.axes[axis].low * factor, found.axes[axis].high * factor] for axis, factor in scale.items()}
    source = {
        "name": path.name,
        "format": columns.format.name,
        "microns_per_unit": list(scale.values()),
        "whole_numbers": found.axes["x"].is_whole and found.axes["y"].is_whole,
        "extent": extent,
    }
    logger.info(
        f"Read {found.n_rows:,} rows with {len(found.genes):,} gene names from {path.name} ({columns.format.name} "
        f"table) into points {key_added!r}: "
        + ", ".join(f"{axis} {low:,.1f} to {high:,.1f} µm" for axis, (low, high) in extent.items())
        + (", z as in the file" if "z" in found.axes and "z" not in scale else "")
    )
    sdata = SpatialData(points={key_added: points})
    write_note(sdata, "microns", key_added, list(scale))
    write_note(sdata, "files", key_added, source)
    return sdata


def _open(path: Path, named: dict[str, str], scale: float | Sequence[float] | None) -> tuple[Columns, list[Piece]]:
    if files := parquet_files(path):
        columns = recognise(parquet_names(files[0]), named, path)
        if odd := [file.name for file in files if parquet_names(file) != parquet_names(files[0])]:
            raise ValueError(f"{path} is not one table: {odd[0]} has other columns than {files[0].name}.")
        pieces = [piece for file in files for piece in parquet_pieces(file)]
    else:
        table, columns = _text_layout(path, named)
        if scale is None and columns.format.microns is None and columns.format is not PLAIN:
            choose_scale(columns, Survey(0, frozenset(), {}), None, path)  # Fails before a long read, not after it.
        numbers = [name for role, name in columns.roles.items() if role != "gene"]
        pieces = text_pieces(table, numbers=numbers, text=[columns.roles["gene"]])
    if not pieces:
        raise ValueError(f"{path} has no rows.")
    return columns, pieces


def _text_layout(path: Path, named: dict[str, str]) -> tuple[TextTable, Columns]:
    table = find_table(path, lambda names: looks_like_header(names, named), headless=True)
    if table.first_row is None:
        return table, recognise(table.names, named, path)
    row = table.first_row
    if table.separator == "\t" and len(row) in (4, 5) and all(field.lstrip("-").isdecimal() for field in row[:3]):
        roles = dict(zip(("x", "y", "z", "gene"), table.names, strict=False))
        return table, Columns(RESOLVE, roles, {name: name for name in table.names[4:]})
    raise ValueError(f"{path} has no header that names x and y: it starts with {row}. Add a line such as x,y,gene.")


def _if_swapped(columns: Columns, pieces: list[Piece], found: Survey, path: Path) -> tuple[Columns, Survey] | None:
    """Some AtoMx exports have the slide's coordinates in the local columns, and the other way round."""

    def fits_one_field(surveyed: Survey) -> bool:
        return all(surveyed.axes[axis].low > -100 and surveyed.axes[axis].high < _COSMX_FIELD_PIXELS for axis in "xy")

    if not {"x_local_px", "y_local_px"} <= set(columns.others) or not fits_one_field(found):
        return None
    local = {axis: columns.others[f"{axis}_local_px"] for axis in "xy"}
    other = survey(pieces, columns.roles | local, path)
    if fits_one_field(other):
        return None
    logger.warning(f"In {path.name} the local and global coordinates are swapped, so the local ones are used.")
    others = columns.others | {f"{axis}_local_px": columns.roles[axis] for axis in "xy"}
    return Columns(COSMX, columns.roles | local, others), other


@dataclass(frozen=True)
class _Loader:
    """Turns a piece into a partition. Dask passes the columns that it needs, so that no others are read."""

    path: Path
    sources: dict[str, str]
    scale: dict[str, float]
    genes: pd.CategoricalDtype
    #: The type of each column but the gene, and whether it may hold nulls.
    types: dict[str, tuple[pa.DataType, bool]]
    token: str
    #: What it reads, for `points_files`.
    files: frozenset[str]

    def __dask_tokenize__(self) -> str:
        return self.token

    def __call__(self, piece: Piece, start: int, columns: Sequence[str] | None = None) -> pd.DataFrame:
        names = list(self.sources if columns is None else columns)
        table = piece.read([self.sources[name] for name in names])
        values = {name: self._convert(name, table[self.sources[name]], start) for name in names}
        return pd.DataFrame(values, index=pd.RangeIndex(start, start + piece.n_rows), columns=names, copy=False)

    def _convert(self, name: str, column: pa.ChunkedArray, start: int) -> ArrayLike:
        if name == "gene":
            codes, names = gene_codes(column)
            return pd.Categorical.from_codes(self.genes.categories.get_indexer(names)[codes], dtype=self.genes)
        kind, has_gaps = self.types[name]
        if name in _AXES:
            values = to_numbers(column, self.sources[name], self.path, start).cast(kind).to_numpy()
            return values * self.scale.get(name, 1)
        if name == "count" and pa.types.is_floating(kind):
            column = to_numbers(column, self.sources[name], self.path, start)
        column = column.cast(kind)
        if pa.types.is_string(kind):
            return pd.array(column, dtype="string[pyarrow]")
        if has_gaps and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            # NumPy would turn long ids into floats.
            return pd.array(np.empty(0, kind.to_pandas_dtype())).dtype.__from_arrow__(column)
        return column.to_pandas().array


def _frame(pieces: list[Piece], columns: Columns, found: Survey, scale: dict[str, float], path: Path) -> dd.DataFrame:
    roles = {role: columns.roles[role] for role in (*_AXES, "gene", "count") if role in columns.roles}
    if "z" not in found.axes:
        roles.pop("z", None)
    sources, types = roles | columns.others, {}
    for name, source in list(sources.items()):
        kind, has_gaps = common_type(pieces, source), any(source in piece.gaps for piece in pieces)
        is_as_in_file = kind == pa.float32() and scale.get(name, 1) == 1
        if (name in _AXES and not is_as_in_file) or (name == "count" and not pa.types.is_integer(kind)):
            kind = pa.float64()
        if pa.types.is_null(kind) and name.startswith("Unnamed: "):
            del sources[name]
        types[name] = (pa.string() if pa.types.is_null(kind) else kind, has_gaps)
    genes = pd.CategoricalDtype(natsorted(sorted(found.genes)))
    files = frozenset(piece.source for piece in pieces if isinstance(piece.source, str))
    load = _Loader(path, sources, scale, genes, types, uuid.uuid4().hex, files)
    if len(pieces) == 1:
        return dd.from_pandas(load(pieces[0], 0), npartitions=1)
    starts = np.cumsum([0, *(piece.n_rows for piece in pieces)]).tolist()
    meta = load(Piece(pieces[0].schema.empty_table(), 0, pieces[0].schema, frozenset()), 0)
    return dd.from_map(load, pieces, starts[:-1], meta=meta, divisions=(*starts[:-1], starts[-1] - 1), label="read")
