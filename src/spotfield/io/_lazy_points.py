"""The pieces of a transcript table as the partitions of a points element."""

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
from spatialdata.models import PointsModel
from spatialdata.transformations import Identity

from spotfield._core.molecules.vendors import LOW_QUALITY
from spotfield.io._formats import (
    Columns,
)
from spotfield.io._pieces import Piece, common_type
from spotfield.io._survey import FileSummary, gene_codes
from spotfield.io._values import to_numbers

_AXES = ("x", "y", "z")


@dataclass(frozen=True)
class _Loader:
    """Turns a piece into a partition. Dask passes the columns that it needs, so that no others are read."""

    path: Path
    sources: dict[str, str]
    origin: dict[str, float]
    scale: dict[str, float]
    min_qv: float | None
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
        table = piece.read(list({self.sources[name] for name in names}))
        values = {name: self._convert(name, table[self.sources[name]], start) for name in names}
        return pd.DataFrame(values, index=pd.RangeIndex(start, start + piece.n_rows), columns=names, copy=False)

    def _convert(self, name: str, column: pa.ChunkedArray, start: int) -> ArrayLike:
        if name == "gene":
            codes, names = gene_codes(column)
            return pd.Categorical.from_codes(self.genes.categories.get_indexer(names)[codes], dtype=self.genes)
        if name == LOW_QUALITY and self.min_qv is not None:
            return to_numbers(column, "qv", self.path, start).to_numpy() < self.min_qv
        kind, has_gaps = self.types[name]
        if name in _AXES:
            values = to_numbers(column, self.sources[name], self.path, start).cast(kind).to_numpy()
            values = values + self.origin[name] if self.origin.get(name) else values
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


def lazy_points(
    pieces: list[Piece], columns: Columns, found: FileSummary, scale: dict[str, float], min_qv: float | None, path: Path
) -> dd.DataFrame:
    """A points element in µm. One piece is read at once; several are read when they are needed."""
    roles = {role: columns.roles[role] for role in (*_AXES, "gene", "count") if role in columns.roles}
    if "z" not in found.extent:
        roles.pop("z", None)
    sources, types = roles | columns.others, {}
    if min_qv is not None:
        sources[LOW_QUALITY] = sources["qv"]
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
    load = _Loader(path, sources, columns.origin, scale, min_qv, genes, types, uuid.uuid4().hex, files)
    if len(pieces) == 1:
        points = dd.from_pandas(load(pieces[0], 0), npartitions=1)
    else:
        starts = np.cumsum([0, *(piece.n_rows for piece in pieces)]).tolist()
        meta = load(Piece(pieces[0].schema.empty_table(), 0, pieces[0].schema, frozenset()), 0)
        divisions = (*starts[:-1], starts[-1] - 1)
        points = dd.from_map(load, pieces, starts[:-1], meta=meta, divisions=divisions, label="read")
    # PointsModel.parse would read a lazy table once for each column that it copies.
    points.attrs[PointsModel.ATTRS_KEY] = {PointsModel.FEATURE_KEY: "gene"}
    points.attrs[PointsModel.TRANSFORM_KEY] = {"global": Identity()}
    return points
