"""Print the accuracy of `tl.sparcle` and `tl.find_cells`, with defaults only, beside the nearest cell's.

    python benchmarks/reassignment_accuracy.py [--seeds 3] [--size 400]

Public data is read from the folder SPOTFIELD_DATA, and skipped if that is absent.
"""

import argparse
import os
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from other_tissues import other_tissue
from reassignment_slides import COSMX_FITTED
from scipy import sparse
from scipy.spatial import cKDTree
from spatialdata import SpatialData
from spatialdata.models import Labels2DModel, PointsModel, ShapesModel

import spotfield as sf

DATA = Path(os.environ.get("SPOTFIELD_DATA", Path(__file__).parents[2] / "shared" / "data"))
NUCLEI = "nucleus_boundaries"

TISSUES = {
    "simulate, loose": lambda **common: sf.datasets.simulate(**common),
    "simulate, dense": lambda **common: sf.datasets.simulate(packing="dense", **common),
    "simulate, dense, 33 genes": lambda **common: sf.datasets.simulate(
        packing="dense", n_genes=33, n_types=20, density=0.4, **common
    ),
    "simulate, 5,000 genes": lambda **common: sf.datasets.simulate(n_genes=5000, n_types=30, density=2.1, **common),
    "simulate, one type": lambda **common: sf.datasets.simulate(n_types=1, **common),
    "other, loose ellipses": lambda **common: other_tissue(spacing=16, **common),
    "other, dense ellipses": lambda **common: other_tissue(spacing=11.5, **common),
    "other, lobes": lambda **common: other_tissue("lobes", **common),
    "other, clouds": lambda **common: other_tissue("clouds", **common),
}
OUTLINED = ("simulate, loose", "simulate, dense", "other, loose ellipses", "other, lobes")


def dangling_rows(sdata, outlines, ids):
    """The transcripts that no segment holds, with the nearest outline's id and distance."""
    rows = sdata["sparcle_transcripts"].compute()
    rows = rows[rows["sparcle_status"].isin(["reassigned", "unassigned"])]
    (_, nearest), distance = shapely.STRtree(outlines).query_nearest(
        shapely.points(rows["x"], rows["y"]), return_distance=True, all_matches=False
    )
    return rows.assign(nearest=np.asarray(ids)[nearest], distance=distance, cell=rows["sparcle_cell"].astype(float))


def f1(rows, assigned, cell):
    return 2 * (assigned & (cell == rows["true_cell"])).sum() / (assigned.sum() + (rows["true_cell"] > 0).sum())


def calibration_error(rows):
    rows = rows[rows["cell"].notna()]
    excess = rows["sparcle_probability"] - (rows["cell"] == rows["true_cell"])
    return excess.groupby((rows["sparcle_probability"] * 10).astype(int).clip(upper=9)).sum().abs().sum() / len(rows)


def reassigned(sdata, cells_key=NUCLEI, **options):
    sf.tl.sparcle(sdata, cells_key=cells_key, **options)
    return dangling_rows(sdata, sdata[cells_key].geometry.to_numpy(), sdata[cells_key].index)


def against_nearest(rows):
    nearest = max(f1(rows, rows["distance"] <= cutoff, rows["nearest"]) for cutoff in np.arange(0.25, 15, 0.25))
    ours = f1(rows, rows["cell"].notna(), rows["cell"])
    return {"F1": ours, "nearest": nearest, "gain": ours - nearest, "ECE": calibration_error(rows)}


def with_whole_cells(sdata, erosion):
    """The same tissue with its true outlines, drawn `erosion` µm too tight, as segments."""
    outlines = gpd.GeoSeries.from_wkt(sdata["truth"].obs["outline"].to_numpy(), index=sdata[NUCLEI].index)
    outlines = outlines.buffer(-erosion)
    cells = ShapesModel.parse(gpd.GeoDataFrame(geometry=outlines[~outlines.is_empty]))
    return SpatialData(points={"transcripts": sdata["transcripts"]}, shapes={"cells": cells})


def complete(sdata):
    paper = reassigned(sdata, flavor="paper")
    rows = reassigned(sdata)
    everything = sdata["sparcle_transcripts"].compute()
    tally = pd.crosstab(everything["sparcle_cell"], everything["gene"].astype(str))
    counts = sdata["sparcle_table"].to_df()
    return {
        **against_nearest(rows),
        "paper": f1(paper, paper["cell"].notna(), paper["cell"]),
        "outlines": f1(rows, rows["cell_at"] > 0, rows["cell_at"]),
        "conserved": float((tally.reindex_like(counts).fillna(0) == counts).all(axis=None)),
    }


def finds(sdata, wanted, **options):
    """A find is real if its middle lies in a wanted cell that no other find has."""
    sf.tl.find_cells(sdata, **options)
    if "found_cells" not in sdata:
        return 0.0, np.nan
    rows = sdata["transcripts"].compute()
    middles = shapely.get_coordinates(sdata["found_cells"].centroid)
    under = rows["cell_at"].to_numpy()[cKDTree(rows[["x", "y"]]).query(middles)[1]]
    n_real = len(np.intersect1d(under, wanted))
    return n_real / len(wanted), n_real / len(middles)


def incomplete(sdata, rng):
    nuclei = sdata[NUCLEI]
    removed = nuclei.sample(frac=0.2, random_state=rng).index
    sdata = SpatialData(points={"transcripts": sdata["transcripts"]}, shapes={NUCLEI: nuclei.drop(removed)})
    rows = reassigned(sdata)
    rows = rows[rows["true_cell"].isin(removed)]
    figures = {"misplaced / nearest's": rows["cell"].notna().sum() / (rows["distance"] <= 8).sum()}
    figures["recovered"], figures["real"] = finds(sdata, removed)
    figures["no nuclei: recovered"], figures["no nuclei: real"] = finds(sdata, nuclei.index, cells_key=[])
    return figures


def cosmx_lung():
    rows = pd.read_csv(DATA / "cosmx_lung" / "Lung12_tx_file.csv")
    rows["x"], rows["y"] = rows.pop("x_global_px") * 0.18, rows.pop("y_global_px") * 0.18
    rows["true_cell"] = (rows["fov"] * 10_000 + rows["cell_ID"]) * (rows["cell_ID"] > 0)
    sdata = SpatialData(points={"transcripts": PointsModel.parse(rows.drop(columns="z"), feature_key="target")})
    sf.tl.sparcle(sdata, cell_column="true_cell", nuclear_only=True)
    nuclear = rows[(rows["CellComp"] == "Nuclear") & (rows["true_cell"] > 0)].sort_values("true_cell")
    codes, ids = pd.factorize(nuclear["true_cell"])
    spots = shapely.multipoints(nuclear[["x", "y"]].to_numpy(), indices=codes)
    figures = {}
    for name, outlines in {"outline": shapely.convex_hull(spots), "nuclear transcript": spots}.items():
        dangling = dangling_rows(sdata, outlines, ids)
        dangling = dangling[dangling["x"] > rows["x"].min() + COSMX_FITTED]
        figures[f"F1, nearest {name}"] = against_nearest(dangling)["nearest"]
        figures["F1"] = f1(dangling, dangling["cell"].notna(), dangling["cell"])
        ours = dangling[dangling["cell"].notna()]
        theirs = dangling.nsmallest(len(ours), "distance")
        figures["dangling assigned"], figures["ECE"] = len(ours) / len(dangling), calibration_error(dangling)
        figures["precision"] = (ours["cell"] == ours["true_cell"]).mean()
        figures[f"nearest {name}"] = (theirs["nearest"] == theirs["true_cell"]).mean()
    return figures


def merscope_brain():
    rows = pd.read_csv(DATA / "merscope_brain" / "transcripts.csv.gz")
    vertices = pd.read_csv(DATA / "merscope_brain" / "z0_polygons.csv.gz", dtype={"poly_ID": str})
    cells = {name: shapely.Polygon(one[["x", "y"]] * [1, -1]) for name, one in vertices.groupby("poly_ID")}
    points = PointsModel.parse(rows, coordinates={"x": "global_x", "y": "global_y"}, feature_key="gene")
    sdata = SpatialData(
        points={"transcripts": points},
        shapes={"cells": ShapesModel.parse(gpd.GeoDataFrame(geometry=gpd.GeoSeries(cells)))},
    )
    sf.tl.sparcle(sdata)
    return sdata


def ca1_iss():
    points = PointsModel.parse(pd.read_csv(DATA / "ca1_iss" / "spots.csv"), feature_key="Gene")
    labels = Labels2DModel.parse(sparse.load_npz(DATA / "ca1_iss" / "label_image.coo.npz").toarray(), dims=("y", "x"))
    sdata = SpatialData(points={"transcripts": points}, labels={"cells": labels})
    sf.tl.sparcle(sdata, microns_per_unit=1 / 3)
    return sdata


def show(title, table):
    print(f"\n{title}\n{table.round(3).to_string()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="tissues of each kind; figures are their means")
    parser.add_argument("--size", type=int, default=400, help="side of a tissue in µm")
    arguments = parser.parse_args()
    sf.settings.verbosity, sf.settings.progress = 1, False
    whole, lacking, outlined = {}, {}, {}
    for name, make in TISSUES.items():
        for seed in range(1000, 1000 + arguments.seeds):
            sdata = make(size=arguments.size, rng=seed)
            whole[name, seed], lacking[name, seed] = complete(sdata), incomplete(sdata, seed)
            for erosion in (0, 1, 2) if name in OUTLINED else ():
                rows = reassigned(with_whole_cells(sdata, erosion), "cells")
                outlined[f"{name}, less {erosion} µm", seed] = against_nearest(rows)
    for title, figures in {
        "Simulated, nuclei as segments": whole,
        "Simulated, 20% of the nuclei removed": lacking,
        "Simulated, true outlines as segments": outlined,
    }.items():
        if figures:
            show(title, pd.DataFrame(figures).T.groupby(level=0, sort=False).mean())
    if DATA.is_dir():
        show("cosmx_lung: nuclear transcripts as segments, the vendor's cells as truth", pd.Series(cosmx_lung()))
        for read in (merscope_brain, ca1_iss):
            show(read.__name__, sf.metrics.reassignment_report(read()))


if __name__ == "__main__":
    main()
