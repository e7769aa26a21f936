"""Space Ranger's folder of a Visium HD slide, as rows of a place, a gene and a count."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image
from spatialdata import SpatialData
from spatialdata.models import Image2DModel
from spatialdata.transformations import Scale, set_transformation

from spotfield.io import _pieces
from spotfield.io._files import read_as
from spotfield.io._formats import PLAIN, Columns

MATRIX = "filtered_feature_bc_matrix.h5"


def _scales(matrix: Path) -> dict[str, float]:
    file = matrix.parent / "spatial" / "scalefactors_json.json"
    with read_as(file, "the scale factors of a Visium HD slide"):
        scales = json.loads(file.read_bytes())
        return {**scales, "microns_per_pixel": float(scales["microns_per_pixel"])}


def visium_columns(matrix: Path) -> Columns:
    """Places are the middles of the bins in the slide's image, whose pixels Space Ranger's outlines have too."""
    layout = replace(PLAIN, name="Visium HD", microns=_scales(matrix)["microns_per_pixel"])
    return Columns(layout, {"x": "x", "y": "y", "gene": "gene", "count": "UMICount"})


def visium_tables(matrix: Path) -> Iterator[pa.Table]:
    """A few bins at a time."""
    with read_as(matrix.parent, "Space Ranger's folder of one size of bins"), h5py.File(matrix) as file:
        positions = pd.read_parquet(matrix.parent / "spatial" / "tissue_positions.parquet", dtype_backend="pyarrow")
        barcodes = pa.array(file["matrix/barcodes"][:]).cast(pa.string())
        rows = pa.compute.index_in(barcodes, pa.array(positions["barcode"]).cast(pa.string())).to_numpy()
        x, y = (positions[f"pxl_{axis}_in_fullres"].to_numpy(float)[rows] for axis in ("col", "row"))
        del positions, barcodes
        genes, starts = pa.array(file["matrix/features/name"].asstr()[:]), file["matrix/indptr"][:]
        for first in range(0, starts[-1], _pieces.PIECE_ROWS):
            entries = np.arange(first, min(first + _pieces.PIECE_ROWS, starts[-1]))
            codes, counts = (file["matrix"][name][first : entries[-1] + 1] for name in ("indices", "data"))
            bins, gene = np.searchsorted(starts, entries, "right") - 1, genes.take(codes)
            yield pa.table({"x": x[bins], "y": y[bins], "gene": gene, "UMICount": counts})


def lay_on_image(sdata: SpatialData, points_key: str, matrix: Path, microns: float) -> None:
    """Make "global" the pixels of the full image, as spatialdata-io does, and add Space Ranger's copy of that image."""
    set_transformation(sdata[points_key], Scale([1 / microns] * 2, ("x", "y")))
    files = [folder / "spatial" / "tissue_hires_image.png" for folder in matrix.absolute().parents[:3]]
    if (file := next(filter(Path.exists, files), None)) and (shrunk := _scales(matrix).get("tissue_hires_scalef")):
        with read_as(file, "an image"), Image.open(file) as image:
            pixels = np.asarray(image.convert("RGB")).transpose(2, 0, 1)
        placed = {"global": Scale([1 / shrunk] * 2, ("x", "y"))}
        sdata["hires_image"] = Image2DModel.parse(pixels, c_coords=list("rgb"), transformations=placed)
