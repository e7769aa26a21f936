"""A store of any size, simulated one square millimetre at a time."""

import tempfile
from pathlib import Path

import dask.dataframe as dd
import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from spatialdata import SpatialData
from spatialdata.models import PointsModel, ShapesModel

from spotfield._core.simulate.tissue import draw_tissue, draw_types


def write_slide(path, *, n_blocks, n_genes, **options):
    """Write molecules and nuclei, and return the number of molecules."""
    types, genes = draw_types(n_genes=n_genes, n_types=30, rng=7), [f"gene_{index:04}" for index in range(n_genes)]
    nuclei, n_molecules = [], 0
    with tempfile.TemporaryDirectory() as folder:
        for block in range(n_blocks):
            tissue = draw_tissue(types, size=(1000.0, 1000.0), rng=block, **options)
            corner = 1000 * np.array(divmod(block, round(n_blocks**0.5))[::-1], np.float32)
            tissue.coordinates[:, :2] += corner
            molecules = pd.DataFrame(tissue.coordinates, columns=list("xyz"[: tissue.coordinates.shape[1]]))
            molecules.index += n_molecules
            molecules.assign(gene=pd.Categorical.from_codes(tissue.gene, genes)).to_parquet(
                Path(folder, f"{block:03}.parquet")
            )
            nuclei.append(shapely.polygons(tissue.nuclei + corner))
            n_molecules += len(molecules)
        points = PointsModel.parse(dd.read_parquet(folder, split_row_groups=False), feature_key="gene")
        shapes = ShapesModel.parse(gpd.GeoDataFrame(geometry=np.concatenate(nuclei)))
        SpatialData(points={"transcripts": points}, shapes={"nucleus_boundaries": shapes}).write(path)
    return n_molecules
