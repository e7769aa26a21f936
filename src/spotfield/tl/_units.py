"""The units that the tissue model is fitted to: the user's cells where they are named, and else heaps of molecules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spatialdata import SpatialData

from spotfield._core.cells.slide_model import sample_cells
from spotfield._core.model.units import SPACING, Units, cells_among, sample_heaps
from spotfield._elements.maps.fields import Field
from spotfield._elements.segmentation.choice import resolve_cells
from spotfield._elements.segmentation.segments import Segments


@dataclass(frozen=True)
class CellOptions:
    """Those of `tl.ssam`."""

    cells_keys: Mapping[str, Any]  #: by the key of a sample's density
    cell_column: str | None


def sample_units(
    sdata: SpatialData, fields: Sequence[Field], genes: Sequence[str], cells: CellOptions | None, share: float = 1.0
) -> Units:
    """From all over each sample, with `genes` as columns. `share` scales the size of the sample."""
    spacing, parts = SPACING * fields[0].bandwidth, []
    for field in fields:
        slide, tiles = field.open(sdata)
        part = sample_heaps(tiles, genes, spacing, share / len(fields))
        if cells is not None:
            segments = Segments(
                sdata, slide, *resolve_cells(sdata, slide, cells.cells_keys[field.key], cells.cell_column)
            )
            _, counts, places = sample_cells(segments.tiles, segments.cells, genes, spacing, share / len(fields))
            segments.check_holds_molecules(counts.nnz)
            part = cells_among(part, counts, places, spacing)
        parts.append(part)
    return Units.of(parts, spacing, genes)
