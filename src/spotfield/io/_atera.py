"""Atera's transcripts, under the column names that Xenium has for the same things."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import zarr

from spotfield.io import _pieces
from spotfield.io._files import read_as
from spotfield.io._label_images import xenium_ids

TRANSCRIPTS = "transcripts.zarr.zip"
COLUMNS = ("x_location", "y_location", "z_location", "feature_name", "qv", "overlaps_nucleus", "cell_id")
_ARRAYS = ("location", "quality_score", "overlaps_nucleus", "cell_id")
_NO_CELL = 2**64 - 1


def atera_tables(path: Path) -> Iterator[pa.Table]:
    """A part of one tile at a time. In a tile, each gene has one run of rows."""
    with read_as(path, f"Atera's {TRANSCRIPTS}"), zarr.storage.ZipStore(path, mode="r") as store:
        root = zarr.open_group(store, mode="r")
        genes = pa.array(root.attrs["gene_names"])
        for _, tile in sorted(root["grid"].groups()):
            starts, ends = tile["gene_offset"][:].T
            present = np.argsort(starts, kind="stable")
            present = present[(ends > starts)[present]]
            for first in range(0, tile["location"].shape[0], _pieces.PIECE_ROWS):
                places, qv, nuclear, cells = (tile[name][first : first + _pieces.PIECE_ROWS] for name in _ARRAYS)
                gene = present[np.searchsorted(ends[present], first + np.arange(len(places)), "right")]
                numbers, rows = np.unique(cells[:, 0].astype(np.uint64) << 32 | cells[:, 1], return_inverse=True)
                ids = xenium_ids(np.column_stack([numbers >> 32, numbers & 2**32 - 1]))
                ids = pa.array(np.where(numbers == _NO_CELL, "UNASSIGNED", ids)).take(rows)
                yield pa.table([*places.T, genes.take(gene), qv.ravel(), nuclear.ravel(), ids], COLUMNS)
