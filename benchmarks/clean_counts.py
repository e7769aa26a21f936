"""Print how `tl.decontaminate` does on the pancreas, an embryo and simulated tissue, each figure beside its target.

python benchmarks/clean_counts.py [pancreas] [planted] [embryo] [simulated]
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import scanpy as sc
import shapely
import tissues
from anndata import AnnData
from real_reassignment import show
from reassignment_slides import pancreas_from_cells
from scipy.spatial import cKDTree
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from spatialdata import SpatialData
from spatialdata.models import PointsModel

import spotfield as sf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from leaning_cells import error_ratio, leaning_cells

MIDDLE = 3600  # µm


def counted(known):
    """The vendor's cells, with their lineage and cluster."""
    sdata = known.sdata()
    sf.pp.count_transcripts(sdata)
    obs = sdata["counts_table"].obs
    cells = tissues.cells("pancreas").iloc[known.in_cell[obs["instance_id"]]]
    obs["lineage"], obs["row"] = pd.Categorical(cells["lineage"]), cells.index
    return sdata


def cleaned(sdata, **options):
    sf.tl.decontaminate(sdata, **options)
    table = sdata["decontaminated_table"]
    return table[table.obs["lineage"].notna()] if "lineage" in table.obs else table


def around(table, lineage, k=15):
    """The share of each cell's nearest cells that are of a lineage."""
    nearest = cKDTree(table.obsm["spatial"]).query(table.obsm["spatial"], k + 1)[1][:, 1:]
    return (table.obs["lineage"].to_numpy() == lineage)[nearest].mean(axis=1)


def show_leakage(label, table):
    before, after = table.layers["before"].toarray(), table.X.toarray()
    codes = table.obs["lineage"].cat.codes.to_numpy()
    removed, lost = tissues.measures().leakage(before, after, codes, table.obsm["spatial"])
    show(f"{label}: leaked markers removed", removed, ">= 0.98")
    show(f"{label}: own markers lost", lost, "<= 0.01")
    show(f"{label}: molecules kept", after.sum() / before.sum(), ">= 0.78")


def show_t_cells(label, table):
    raw = table.layers["before"]
    is_t = (table.obs["lineage"] == "immune") & (raw[:, table.var_names.isin(["TRAC", "CD3E", "CD3D"])].sum(1).A1 > 0)
    place = np.select([around(table, "exocrine") > 0.3, around(table, "fibroblast") > 0.3], ["acini", "stroma"], "")
    means = sc.get.aggregate(table, "lineage", "sum", layer="before").to_df("sum")
    shares = means.div(means.sum(axis=1), axis=0)
    theirs = shares.loc[["exocrine", "ductal", "fibroblast"]].max() > 2 * shares.loc["immune"]
    rows = is_t.to_numpy() & (place != "")
    for when, counts in ("before", raw), ("after", table.X):
        cells = AnnData(counts[rows].astype(float), pd.DataFrame({"place": place[rows]}).rename(str), table.var)
        sc.pp.filter_cells(cells, min_counts=1)
        sc.pp.normalize_total(cells)
        sc.pp.log1p(cells)
        sc.tl.rank_genes_groups(cells, "place", groups=["acini"], method="t-test", rankby_abs=True)
        top = list(sc.get.rank_genes_groups_df(cells, "acini")["names"][:10])
        print(f"  T cells of acini against stroma, {when}: {' '.join(top)} ({theirs[top].sum()} markers)")
    show(f"{label}: neighbours' markers among those ten", theirs[top].sum(), "<= 0")


def pancreas():
    whole = pancreas_from_cells()
    for part, known in {"whole": whole, "left": whole.within(right=MIDDLE), "right": whole.within(left=MIDDLE)}.items():
        sdata = counted(known)
        for label, options in {"defaults": {}, "given lineages": {"groupby": "lineage"}}.items():
            table = cleaned(sdata, **options)
            show_leakage(f"pancreas, {part}, {label}", table)
            if part == "whole":
                show_t_cells(f"pancreas, {label}", table)
                ducts = table[(table.obs["lineage"] == "ductal") & (around(table, "exocrine") > 0.3), "CFTR"]
                share = ducts.X.sum() / ducts.layers["before"].sum()
                show(f"pancreas, {label}: CFTR kept in ducts among acini", share, ">= 0.9")
        if part == "whole":
            # How well any typing from counts could do: a classifier that has seen the lineages of half of the cells.
            source = sdata["counts_table"]
            features, known_rows = normalize(source.X.log1p()), np.flatnonzero(source.obs["lineage"].notna())[::2]
            classifier = LogisticRegression(max_iter=300).fit(
                10 * features[known_rows], source.obs["lineage"].iloc[known_rows]
            )
            source.obs["taught"] = classifier.predict(10 * features)
            show_leakage("pancreas, whole, lineages from a taught classifier", cleaned(sdata, groupby="taught"))


def planted():
    known, cells = pancreas_from_cells(), tissues.cells("pancreas")
    centres, lineage = shapely.get_coordinates(cells.centroid), cells["lineage"].to_numpy()

    def distance_to(kind):
        return cKDTree(centres[lineage == kind]).query(centres)[0]

    touching = (lineage == "immune") & (distance_to("exocrine") < 12)
    plants = {
        "a new gene in immune cells that touch acini": ("INDUCED", touching),
        "an acinar gene in them": ("ANPEP", touching),
        "an islet gene in fibroblasts far from islets": (
            "GCG",
            (lineage == "fibroblast") & (distance_to("endocrine") > 200),
        ),
    }
    rows = known.rows.astype({"gene": str})
    added = {}
    for label, (gene, hosts) in plants.items():
        inside = rows[rows["true_cell"].isin(np.flatnonzero(hosts))]
        added[label] = inside.groupby("true_cell").sample(2, replace=True, random_state=0).assign(gene=gene)
    table = cleaned(counted(replace(known, rows=pd.concat([rows, *added.values()]).astype({"gene": "category"}))))
    for label, (gene, _) in plants.items():
        wanted = added[label]["true_cell"].value_counts().reindex(table.obs["row"], fill_value=0).to_numpy()
        show(
            f"planted, {label}: kept",
            np.minimum(table[:, gene].X.toarray()[:, 0], wanted).sum() / wanted.sum(),
            ">= 0.9",
        )


def from_column(rows):
    points = PointsModel.parse(rows.reset_index(drop=True), feature_key="gene")
    sdata = SpatialData(points={"transcripts": points})
    sf.pp.count_transcripts(sdata, cell_column="cell_id")
    return cleaned(sdata)


def embryo():
    rows = tissues.molecules("embryo1")
    table = from_column(rows[["x", "y", "gene"]].assign(cell_id=rows["true_cell"] + 1))
    truth = tissues.cells("embryo1")["cell_type"].iloc[table.obs_names.astype(int) - 1].to_numpy(object)
    for when, counts in ("before", table.layers["before"]), ("after", table.X):
        cells = AnnData(counts.astype(np.float32))
        sc.pp.normalize_total(cells)
        sc.pp.log1p(cells)
        sc.pp.pca(cells, 30)
        sc.pp.neighbors(cells, transformer="sklearn")
        scores = []
        for seed in range(5):
            sc.tl.leiden(cells, flavor="igraph", n_iterations=2, random_state=seed)
            found = cells.obs["leiden"].to_numpy()
            scores.append(tissues.measures().agreement(found[pd.notna(truth)], truth[pd.notna(truth)])[:2])
        for name, score in zip(("ARI", "NMI"), np.mean(scores, axis=0), strict=True):
            show(f"embryo 1, {when}: Leiden's {name}, mean of 5 seeds", score)
    show("embryo 1: molecules kept", table.X.sum() / table.layers["before"].sum())


def simulated():
    def layered(**options):
        rows = sf.datasets.simulate(size=800, packing="dense", rng=1, **options)["transcripts"].compute()
        rows.attrs = {}
        return rows.rename(columns={"cell_at": "cell_id"}).drop(columns="nucleus_id")

    for label, rows in {
        "leaning cells, half of the molecules markers": leaning_cells(60, seed=1)[0],
        "leaning cells, a quarter markers": leaning_cells(60, marker_share=0.25, seed=1)[0],
        "datasets.simulate(overlap=0.2), no exclusive marker": layered(overlap=0.2),
    }.items():
        table = from_column(rows)
        show(f"{label}: absolute error left", error_ratio(rows, table), "<= 0.5")
        show(f"{label}: squared error left", error_ratio(rows, table, power=2))
    for label, rows in {
        "upright cells": leaning_cells(60, lean=0, seed=1)[0],
        "datasets.simulate with no leak": layered(leak=0, background=0),
    }.items():
        table = from_column(rows)
        show(f"{label}: removed", 1 - table.X.sum() / table.layers["before"].sum(), "<= 0.02")


if __name__ == "__main__":
    sf.settings.verbosity, sf.settings.progress = 1, False
    parts = {part.__name__: part for part in (pancreas, planted, embryo, simulated)}
    for name in sys.argv[1:] or parts:
        parts[name]()
