"""Print how domains and cell-type maps agree with the osmFISH authors' annotation, and how thin layers fare.

    python benchmarks/osmfish.py [--offsets 10] [--only domains|layers|maps]

Public data is read from the folder SPOTFIELD_DATA. "Rebuilt" osmFISH has each valid cell's real counts scattered evenly
over a disc of its real area at its real position. With no molecules between cells, it is easier than the real slide.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.metrics import adjusted_rand_score
from spatialdata import SpatialData
from spatialdata.models import Labels2DModel, PointsModel, ShapesModel, TableModel

import spotfield as sf

DATA = Path(os.environ.get("SPOTFIELD_DATA", Path(__file__).parents[2] / "shared" / "data")) / "osmfish"
MICRONS_PER_PIXEL = 0.065
FLAVORS = ("refined", "paper")


def annotating(obs, region, instance_key):
    obs = obs.assign(region=pd.Categorical([region] * len(obs))).reset_index(drop=True).rename(index=str)
    return TableModel.parse(AnnData(obs=obs), region=region, region_key="region", instance_key=instance_key)


def domains_on_authors_map(cells, n_offsets):
    stored = np.load(DATA / "celltype_map_1um.npz")
    types = pd.DataFrame({"label": np.arange(len(stored["names"])) + 1, "cell_type": stored["names"]})
    rows = (1624 - MICRONS_PER_PIXEL * cells["X"]).astype(int).clip(0)
    columns = (3308 - MICRONS_PER_PIXEL * cells["Y"]).astype(int)
    found = []
    for top, left in np.random.default_rng(0).integers(20, size=(n_offsets, 2)):
        labels = Labels2DModel.parse(np.pad(stored["labels"] + 1, ((top, 0), (left, 0))), dims=("y", "x"))
        table = annotating(types, "cell_types", "label")
        sdata = SpatialData(labels={"cell_types": labels}, tables={"cell_types_table": table})
        for flavor in FLAVORS:
            for n_domains in (11, None):
                sf.tl.domains(sdata, flavor=flavor, n_domains=n_domains, cells_only=False)
                score = adjusted_rand_score(cells["Region"], sdata["domains"].to_numpy()[rows + top, columns + left])
                found.append((flavor, str(n_domains or "chosen"), score, sdata["domains_table"].n_obs))
    by_setting = pd.DataFrame(found, columns=["flavor", "n_domains", "ari", "found"]).groupby(["flavor", "n_domains"])
    print(f"\nDomains on the authors' map: adjusted Rand index at the valid cells, over {n_offsets} grid offsets")
    print(by_setting.agg({"ari": ["mean", "min", "max"], "found": "mean"}).round(3))


def thin_layers():
    found = []
    for seed in range(3):
        sdata = sf.datasets.simulate(size=(420, 420), n_layers=6, rng=seed)
        truth = sdata["truth"]
        sf.pp.density(sdata)
        sf.tl.map_cell_types(sdata, signatures=truth.varm["signatures"])
        for flavor in FLAVORS:
            for n_domains in (6, None):
                sf.tl.domains(sdata, flavor=flavor, n_domains=n_domains, cells_only=False)
                sf.tl.label_cells(sdata, table_key="truth", key_added="map")
                score = adjusted_rand_score(truth.obs["layer"], truth.obs["map_domain"].cat.codes)
                found.append((flavor, str(n_domains or "chosen"), score, sdata["domains_table"].n_obs))
    print("\nSix simulated layers 70 µm thick: adjusted Rand index at the cells, mean of 3 tissues")
    frame = pd.DataFrame(found, columns=["flavor", "n_domains", "ari", "found"])
    print(frame.groupby(["flavor", "n_domains"]).mean().round(3))


def rebuild(cells, counts):
    rng = np.random.default_rng(0)
    centres, radii = cells[["X", "Y"]].to_numpy() * MICRONS_PER_PIXEL, np.sqrt(cells["size_um2"].to_numpy() / np.pi)
    cell, gene = np.divmod(np.repeat(np.arange(counts.size), counts.to_numpy().ravel()), counts.shape[1])
    offsets = radii[cell] * np.sqrt(rng.random(len(cell))) * np.exp(2j * np.pi * rng.random(len(cell)))
    molecules = pd.DataFrame(centres[cell] + np.column_stack([offsets.real, offsets.imag]), columns=["x", "y"])
    molecules["gene"] = pd.Categorical.from_codes(gene, counts.columns)
    obs = pd.DataFrame({"id": np.arange(len(cells)), "kind": pd.Categorical(cells["ClusterName"])})
    return SpatialData(
        points={"transcripts": PointsModel.parse(molecules, feature_key="gene")},
        shapes={"cells": ShapesModel.parse(centres, geometry=0, radius=radii)},
        tables={"table": annotating(obs, "cells", "id")},
    )


def maps_on_rebuilt_slide(cells):
    counts = pd.read_csv(DATA / "counts.csv", index_col=0).loc[cells["CellID"]]
    reference = AnnData(counts.rename(index=str))
    reference.obs["kind"] = pd.Categorical(cells["ClusterName"])
    typed = {"table_key": "table", "groupby": "kind"}
    print("\nMean matching score on rebuilt osmFISH")
    for flavor in FLAVORS:
        sdata = rebuild(cells, counts)
        sf.tl.ssam(sdata, signatures=reference, groupby="kind", flavor=flavor)
        guided = sf.metrics.matching_score(sdata, **typed)
        print(f"{flavor}, guided: {guided.mean():.3f} over all {len(guided)} types")

        sdata = rebuild(cells, counts)
        sf.tl.ssam(sdata, flavor=flavor)
        sf.tl.annotate(sdata, signatures=reference, groupby="kind", min_correlation=-1)
        correlations = sf.get.reference_correlations(sdata)
        matched = correlations.idxmax(axis=1)[correlations.max(axis=1) >= 0.8].unique()
        de_novo = sf.metrics.matching_score(sdata, **typed)
        print(
            f"{flavor}, de novo ({len(correlations)} clusters): {de_novo[matched].mean():.3f} over the {len(matched)} "
            f"types matched with a correlation of 0.8, {de_novo.mean():.3f} over all {len(de_novo)}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--offsets", type=int, default=10)
    parser.add_argument("--only", choices=["domains", "layers", "maps"])
    arguments = parser.parse_args()
    sf.settings.verbosity, sf.settings.progress = 0, False
    cells = pd.read_csv(DATA / "cells.csv").query("Valid == 1")
    if arguments.only in (None, "domains"):
        domains_on_authors_map(cells, arguments.offsets)
    if arguments.only in (None, "layers"):
        thin_layers()
    if arguments.only in (None, "maps"):
        maps_on_rebuilt_slide(cells)


if __name__ == "__main__":
    main()
