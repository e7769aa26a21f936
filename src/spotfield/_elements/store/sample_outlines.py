"""The outlines of the samples on one slide, and the cells in them."""

from collections.abc import Sequence

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from natsort import natsorted
from spatialdata import SpatialData

from spotfield._elements.store.cell_tables import CELL_STEPS
from spotfield._elements.store.lookup import results_of_points
from spotfield._elements.store.record import Record

STEP = "tl.find_samples"


def sample_outlines(sdata: SpatialData, points: Sequence[str]) -> gpd.GeoSeries | None:
    """Those of these points, in µm and by name."""
    found = results_of_points(sdata, points, STEP)
    return next((sdata.shapes[one.key].geometry for one in found if one.key in sdata.shapes), None)


def add_sample_column(sdata: SpatialData, record: Record) -> None:
    """If this is a result with a table of cells, and its slide has samples, give each cell its own."""
    if record.step not in CELL_STEPS or record.table is None or "spatial" not in record.table.obsm:
        return
    if (outlines := sample_outlines(sdata, record.points)) is not None:
        cells, samples = outlines.sindex.query(shapely.points(record.table.obsm["spatial"][:, :2]), "intersects")
        names = np.full(record.table.n_obs, None)
        names[cells] = outlines.index[samples]
        record.table.obs["sample"] = pd.Categorical(names, natsorted(set(names) - {None}))
