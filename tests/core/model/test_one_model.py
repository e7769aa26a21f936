"""One model serves the map, the cells and the cleaning; it names what it knows, and invents nothing."""

import numpy as np
import pandas as pd
import pytest
from helpers import as_sdata
from round_cells import analysed, names_under, round_cells
from scipy import sparse
from scipy.special import softmax
from sklearn.metrics import adjusted_rand_score
from spatialdata import SpatialData

import spotfield as sf
from spotfield._core.model import evidence
from spotfield._core.model.known_types import usual_types

MARKERS = {
    "T cell": ["CD3E", "CD3D", "TRAC"],
    "B cell": ["MS4A1", "CD79A", "CD19"],
    "fibroblast": ["DCN", "LUM", "PDGFRA"],
    "endothelial cell": ["PECAM1", "VWF", "CDH5"],
}


def named_tissue(seed=0):
    """Four usual types, and a fifth whose markers nobody knows."""
    rows, rng = round_cells(side=250, n_types=5, n_genes=30, seed=seed)[0], np.random.default_rng(seed)
    lists = np.array([*MARKERS.values(), ["X1", "X2", "X3"]])
    kind, is_marker = rows["type"].str[1].astype(int), rng.random(len(rows)) < 0.35
    shared = np.char.add("G", rng.integers(30, size=len(rows)).astype(str))
    genes = np.where(is_marker, lists[kind, rng.integers(3, size=len(rows))], shared)
    return rows.assign(gene=genes, type=np.array([*MARKERS, "other"])[kind], cell_id=rows["cell"] + 1)


def counted(rows, **options):
    sdata = as_sdata(rows[["x", "y", "gene", "cell_id"]])
    sf.tl.ssam(sdata, **options)
    sf.pp.count_transcripts(sdata, cell_column="cell_id")
    return sdata


def truth_of(table, rows):
    return rows.groupby("cell_id")["type"].first()[table.obs_names.astype(int)].to_numpy()


def test_a_cells_probability_follows_the_formula():
    rng = np.random.default_rng(0)
    counts, ratios, types = rng.poisson(1.0, (50, 12)), rng.gamma(4, 0.25, (4, 12)), np.array([0, 1, 1, 2])
    typing = evidence.type_cells(sparse.csr_array(counts), evidence.log_ratios(ratios), types)
    logs = counts @ np.log((1 - evidence.STRAY_SHARE) * ratios + evidence.STRAY_SHARE).T
    states = softmax(logs / (1 + counts.sum(axis=1, keepdims=True) / evidence.INDEPENDENT_MOLECULES), axis=1)
    by_type = states @ np.eye(3)[types]
    np.testing.assert_array_equal(typing.types, by_type.argmax(axis=1))
    np.testing.assert_allclose(typing.probability, by_type.max(axis=1), rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"cell_column": "cell_id"}], ids=["heaps", "cells"])
def test_suggested_names_are_adopted_by_the_map_the_cells_and_the_cleaning(options):
    sdata = counted(rows := named_tissue(), **options)
    obs = sdata["cell_types_table"].obs
    assert sorted(obs["suggested_name"].dropna()) == sorted(MARKERS) and len(obs) == 5
    assert "CD3" in obs.set_index("suggested_name").loc["T cell", "name_evidence"]
    sf.tl.label_cells(sdata, table_key="counts_table")
    sf.tl.decontaminate(sdata)
    sf.tl.annotate(sdata)

    table, obs = sdata["decontaminated_table"], sdata["cell_types_table"].obs
    truth = truth_of(table, rows)
    assert (table.obs["cell_type"] == truth)[truth != "other"].all()
    assert not table.obs["cell_type"][truth == "other"].isin(list(MARKERS)).any()
    lineages = table.obs["cell_type"].astype(str).map(obs.set_index("cell_type")["lineage"].astype(str))
    assert lineages.tolist() == table.obs["contamination_target"].tolist()


def test_cells_are_typed_and_cleaned_alike_with_no_map():
    sdata = as_sdata((rows := named_tissue())[["x", "y", "gene", "cell_id"]])
    sf.pp.count_transcripts(sdata, cell_column="cell_id")
    sf.tl.decontaminate(sdata)
    sf.tl.label_cells(sdata, table_key="counts_table")
    types = sdata["counts_table"].obs["cell_type"]
    assert adjusted_rand_score(truth_of(sdata["counts_table"], rows), types) == 1
    assert types.tolist() == sdata["decontaminated_table"].obs["cell_type"].tolist()


def test_cleaning_uses_the_curated_types():
    sdata = counted(named_tissue())
    sf.tl.annotate(sdata)
    sf.tl.curate_clusters(sdata, merge={"stroma": ["fibroblast", "endothelial cell"]})
    sf.tl.decontaminate(sdata)
    obs = sdata["decontaminated_table"].obs
    assert (
        "stroma" in set(obs["cell_type"]) and obs["contamination_target"][obs["cell_type"] == "stroma"].nunique() == 1
    )


def test_unknown_is_no_type():
    sdata = counted(rows := named_tissue())
    labels, results = truth_of(sdata["counts_table"], rows).astype(object), []
    for word in None, "Unknown":
        labels[::5] = word
        sdata["counts_table"].obs["mine"] = pd.Categorical(labels)
        sf.tl.decontaminate(sdata, groupby="mine")
        results.append(sdata["decontaminated_table"].obs["contamination_target"].tolist())
    assert results[0] == results[1] and "Unknown" not in results[1]


def test_several_references_serve_as_one():
    rows, means = round_cells(side=200)
    sdata = analysed(rows, signatures=[means.iloc[:4], 100 * means.iloc[3:, 5:]])
    assert sdata["cell_types_table"].obs["cell_type"].tolist() == list(means.index)
    assert (names_under(sdata, rows) == rows["type"]).mean() > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_genes_make_one_type_whatever_they_are_called(seed):
    rows = named_tissue(seed)
    sdata = analysed(rows.assign(gene=np.random.default_rng(seed).permutation(rows["gene"])))
    assert sdata["cell_types_table"].n_obs == 1


def test_free_rna_is_no_type():
    rows, rng = named_tissue(), np.random.default_rng(0)
    centres = rows.groupby("cell")[["x", "y"]].transform("mean")
    rows["overlaps_nucleus"] = (np.hypot(rows.x - centres.x, rows.y - centres.y) < 4).astype(int)
    haze = pd.DataFrame({"x": rng.uniform(250, 500, 15_000), "y": rng.uniform(0, 250, 15_000), "overlaps_nucleus": 0})
    haze["gene"] = rng.choice(["G0", "G1", "G2", "X1"], len(haze))
    sdata = as_sdata(pd.concat([rows, haze], ignore_index=True)[list(haze)])
    sf.tl.ssam(sdata)
    assert (names_under(sdata, haze[haze.x > 280]) != "").mean() < 0.1 < (names_under(sdata, rows) != "").mean()


def test_a_gene_that_only_one_condition_has_is_kept():
    rows = round_cells(side=200)[0][["x", "y", "gene", "cell"]]
    infected = rows.assign(gene=rows["gene"].mask((rows["cell"] % 7 == 0) & (rows.index % 4 == 0), "viral"))
    sdata = SpatialData(points={"a": as_sdata(rows)["transcripts"], "b": as_sdata(infected)["transcripts"]})
    sf.tl.ssam(sdata, samples={"control": "a", "treated": "b"})
    assert "viral" in sdata["treated_cell_types_table"].var_names


def test_the_table_of_usual_types_is_sound():
    seen = {"", "organ"}
    for one in usual_types():
        assert one.name not in seen and one.parent in seen and one.organ in seen
        assert not set(one.markers) & set(one.against)
        assert not any(word in one.name for word in ("tumo", "cancer", "malignant"))
        seen.add(one.name)
