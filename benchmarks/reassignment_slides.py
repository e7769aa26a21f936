"""Slides on which each molecule's cell is known, for fitting and for scoring reassignment."""

from dataclasses import dataclass, replace

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
import tissues
from spatialdata.models import ShapesModel

#: µm. The weights are fitted below this y of the pancreas and of embryo 1, and scored above the next.
FITTED_BELOW, SCORED_ABOVE = 800, 850
#: µm from its left edge: the CosMx excerpt is fitted up to here, which is one of its two fields of view.
COSMX_FITTED = 120
#: A `true_cell` for molecules whose origin the truth does not tell.
UNKNOWN = -2


@dataclass(frozen=True)
class Known:
    rows: pd.DataFrame  #: x, y, (z), gene and true_cell, which is -1 for none
    segments: np.ndarray  #: polygons
    in_cell: np.ndarray  #: each segment's true cell, or -1

    def sdata(self):
        """Without the truth. The segments are named by their positions."""
        sdata = tissues.as_sdata(self.rows)
        if len(self.segments):
            sdata["segments"] = ShapesModel.parse(gpd.GeoDataFrame(geometry=self.segments))
        return sdata

    def within(self, left=-np.inf, top=-np.inf, right=np.inf, bottom=np.inf):
        x, y = shapely.get_coordinates(shapely.centroid(self.segments)).T
        rows = self.rows[self.rows["x"].between(left, right) & self.rows["y"].between(top, bottom)]
        return replace(self, rows=rows).keeping((x > left) & (x < right) & (y > top) & (y < bottom))

    def keeping(self, kept):
        return replace(self, segments=self.segments[kept], in_cell=self.in_cell[kept])

    def grown(self, distance):
        segments = shapely.buffer(self.segments, distance, quad_segs=3)
        return replace(self, segments=segments).keeping(shapely.area(segments) > 0.5)


def from_nuclei(name):
    if name == "pancreas":
        nuclei = gpd.read_parquet(tissues.DATA / "xenium_pancreas" / "nuclei.parquet")
        return Known(tissues.molecules(name), nuclei.geometry.to_numpy(), nuclei["in_cell"].to_numpy())
    cells = tissues.cells(name)
    middles = shapely.points(cells["nucleus_x"], cells["nucleus_y"])
    discs = shapely.buffer(middles, cells["nucleus_radius"].to_numpy(), quad_segs=8)
    return Known(tissues.molecules(name), discs, np.arange(len(cells)))


def pancreas_from_cells():
    outlines = tissues.cells("pancreas").geometry.to_numpy()
    return Known(tissues.molecules("pancreas"), outlines, np.arange(len(outlines)))


def cosmx_lung():
    """With the vendor's cells as the truth, and the hulls of their nuclear transcripts as segments."""
    rows = pd.read_csv(tissues.DATA / "cosmx_lung" / "Lung12_tx_file.csv")
    rows = rows[~rows["target"].str.startswith("NegPrb")]
    cell = np.where(rows["cell_ID"] > 0, rows["fov"] * 10_000 + rows["cell_ID"], -1)
    places = {axis: 0.18 * (rows[f"{axis}_global_px"] - rows[f"{axis}_global_px"].min()) for axis in "xy"}
    nuclear = (rows["CellComp"] == "Nuclear") & (cell >= 0)
    rows = pd.DataFrame({**places, "gene": rows["target"].astype("category"), "true_cell": cell})
    inside = rows[nuclear].sort_values("true_cell")
    codes, ids = pd.factorize(inside["true_cell"])
    hulls = shapely.convex_hull(shapely.multipoints(inside[["x", "y"]].to_numpy(), indices=codes))
    return Known(rows, shapely.buffer(hulls, 0.01, quad_segs=1), ids.to_numpy())


def from_simulation(sdata, whole_cells=False):
    rows = sdata["transcripts"].compute()
    rows.attrs = {}
    segments = sdata["nucleus_boundaries"].geometry.to_numpy()
    if whole_cells:
        segments = shapely.from_wkt(sdata["truth"].obs["outline"].to_numpy())
    return Known(rows.assign(true_cell=rows["true_cell"] - 1), segments, np.arange(len(segments)))
