"""Several samples on one slide."""

from collections.abc import Sequence

import geopandas as gpd
import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData
from spatialdata.models import ShapesModel

from spotfield._core.geometry.cores import name_of, outline_cores, rows_and_columns
from spotfield._core.molecules.shards import BIN_MICRONS, BINS_PER_SIDE, SHARD_MICRONS
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.checks import listed
from spotfield._elements.points.derived import reading_bins
from spotfield._elements.points.slide import Slide
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.lookup import results
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import annotating, store
from spotfield._elements.store.sample_outlines import STEP, add_sample_column
from spotfield._settings import logger


@reading_bins
def find_samples(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    microns_per_unit: float | Sequence[float] | None = None,
    key_added: str = "samples",
) -> None:
    """Outline the cores of a microarray, or the sections of a slide, and name them by row and column.

    Samples must be about 50 µm apart. The pieces of a torn core are one sample, and specks are none. From then on,
    :func:`~spotfield.get.proportions`, :func:`~spotfield.get.pseudobulk` and the report tell them apart.

    Parameters
    ----------
    sdata
        An object with points.
    points_key, microns_per_unit
        As in :func:`~spotfield.pp.density`.
    key_added
        The name of the shapes.

    Returns
    -------
    Adds the shapes ``samples``, in µm and indexed by names such as ``"B3"``, and ``samples_table`` with their ``row``,
    ``column`` and ``area``. Our tables of cells, also later ones, get ``obs["sample"]``, which is missing between them.

    Examples
    --------
    >>> sf.tl.find_samples(sdata)
    >>> sf.get.proportions(sdata)
    """
    slide = Slide(sdata, points_key, microns_per_unit=microns_per_unit)
    tiles = slide.tiles()
    cores = outline_cores(*_molecules_by_bin(tiles), BIN_MICRONS)
    obs = pd.DataFrame(rows_and_columns(cores), columns=["row", "column"]).assign(area=[core.area for core in cores])
    obs = obs.sort_values(["row", "column", "area"], ascending=[True, True, False])
    repeats = obs.groupby(["row", "column"]).cumcount()
    places = zip(obs["row"], obs["column"], repeats, strict=True)
    names = [name_of(row, column) + f"-{repeat + 1}" * (repeat > 0) for row, column, repeat in places]
    outlines = gpd.GeoDataFrame(geometry=[cores[number] for number in obs.index], index=names)
    obs[["row", "column"]] += 1
    table = annotating(AnnData(obs=obs.assign(sample=names).set_axis(names)), key_added, "sample")
    record = Record(STEP, {"microns_per_unit": slide.units.as_argument}, slide.keys)
    shapes = ShapesModel.parse(outlines, transformations=slide.frame.transformations(2))
    with transaction(sdata):
        store(sdata, key_added, record, table, {key_added: shapes}, content=tiles.fingerprint)
        for one in results(sdata):
            add_sample_column(sdata, one)
    logger.info(f"{STEP}: found {len(names)} samples: {listed(names, 12)}")


def _molecules_by_bin(tiles: Tiles) -> tuple[np.ndarray, np.ndarray]:
    """A raster (y, x), and its corner (x, y) in µm."""
    shards = np.array(list(tiles.bin_counts))
    counts = np.zeros((np.ptp(shards, axis=0) + 1) * BINS_PER_SIDE, np.float32)
    for (top, left), bins in zip((shards - shards.min(axis=0)) * BINS_PER_SIDE, tiles.bin_counts.values(), strict=True):
        counts[top : top + BINS_PER_SIDE, left : left + BINS_PER_SIDE] = np.minimum(bins, tiles.bin_cap)
    return counts, shards.min(axis=0)[::-1] * SHARD_MICRONS
