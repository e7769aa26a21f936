"""Which elements or column a user means by their segmentation."""

from collections.abc import Sequence

from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.from_elements import annotations
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import makers

Keys = str | Sequence[str] | None

_ID_COLUMNS = ("cell_id", "cell_ID", "CellID", "global_cell_id", "cell")
# sopa names its latest cells and its column of ids in the attrs, and keeps shapes that are no cells.
_SOPA_CELLS, _SOPA_COLUMN = "boundaries_shapes", "transcript_to_cell_assignment"
_SOPA_REGIONS = ("image_patches", "transcripts_patches", "sopa_patches", "region_of_interest")


def is_class_map(sdata: SpatialData, key: str) -> bool:
    if key not in sdata.labels:
        return False
    tables = (obs for obs, instance in annotations(sdata, key) if instance == "label")
    return key in makers(sdata) or any(
        obs[name].is_unique for obs in tables for name in ("cell_type", "domain") if name in obs
    )


def resolve_cells(
    sdata: SpatialData, slide: Slide, cells_key: Keys, cell_column: str | None, *, required: bool = True
) -> tuple[list[str], str | None]:
    """The elements or the column that hold the segmentation. With no shapes or labels, the points' own cell ids."""
    if cell_column is not None:
        if cells_key is not None:
            raise ValueError("Give either `cells_key` or `cell_column`, not both.")
        return [], cell_column
    available, ours = [*sdata.shapes, *sdata.labels], makers(sdata)
    candidates = [key for key in available if key not in (*ours, *_SOPA_REGIONS) and not is_class_map(sdata, key)]
    if sdata.attrs.get(_SOPA_CELLS) in candidates:
        candidates = [sdata.attrs[_SOPA_CELLS]]
    if cells_key is None and not candidates:
        points = slide.points[slide.keys[0]]
        declared = points.attrs.get("spatialdata_attrs", {}).get("instance_key")
        column = next(
            (
                name
                for name in (*sdata.attrs.get(_SOPA_COLUMN, ())[:1], declared, *_ID_COLUMNS)
                if name in points.columns
            ),
            None,
        )
        if column is None and required:
            raise ValueError(
                "The object has no segmentation. Name shapes or labels in `cells_key`, or a column of cell ids in "
                "`cell_column`. With no segmentation at all, `tl.find_cells` finds cells from the molecules."
            )
        return [], column
    keys = resolve(cells_key, available, candidates, "cells_key")
    if maps := [key for key in keys if is_class_map(sdata, key)]:
        raise ValueError(f"{listed(maps)} is a map of classes, not of cells. Name a segmentation in `cells_key`.")
    return keys, None
