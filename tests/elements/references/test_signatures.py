import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import spotfield as sf
from spotfield._core.vectors.normalization import fit_normalization
from spotfield._elements.references.matching import match_genes, match_reference

GENES = ["NA", "1", "HBA1/2", *(f"Gene{i}" for i in range(27))]
TYPES = ["L2/3", "$a_b$", "_x"]
MEANS = pd.DataFrame(np.random.default_rng(0).lognormal(0, 1, (3, 30)), TYPES, GENES)


@pytest.fixture
def cells():
    rng = np.random.default_rng(0)
    types = np.repeat(TYPES, [100, 60, 40])
    counts = rng.poisson(MEANS.loc[types] * rng.lognormal(0, 0.3, (200, 1))).astype(np.float32)
    obs = pd.DataFrame({"type": types}, np.arange(200).astype(str))
    return AnnData(counts, obs, pd.DataFrame(index=GENES))


@pytest.mark.parametrize(
    "variant",
    [
        MEANS.T,
        MEANS.iloc[:, ::-1].assign(Other=1.0),
        MEANS.rename(columns=str.upper),
        MEANS.rename(columns={"1": 1, "NA": " NA "}),
        MEANS.reset_index(),
        MEANS.T.reset_index(),
        MEANS.reindex([*TYPES, None]).assign(empty=np.nan),
        MEANS.astype(object),
        pd.concat([MEANS * 0.5, MEANS * 1.5]),
        pd.concat([MEANS, MEANS[["Gene3"]]], axis=1),
        pd.concat([MEANS * 0.25, MEANS * 0.75], axis=1),
        MEANS.reindex([*TYPES, "silent"], fill_value=0),
    ],
)
def test_forms_of_one_table_agree(variant):
    reference = match_reference(variant, None, GENES)
    assert (reference.names, reference.genes) == (TYPES, GENES)
    np.testing.assert_allclose(reference.means, MEANS)
    assert reference.fingerprint == match_reference(MEANS, None, GENES).fingerprint
    assert reference.fingerprint != match_reference(MEANS + 1, None, GENES).fingerprint


LONG = MEANS.rename_axis(index="cell_type", columns="gene").stack().reset_index(name="mean")
IDS = [f"ENSG{i}" for i in range(30)]
CELLS = pd.concat([MEANS * factor for factor in (0.5, 1.5, 0.25, 1.75)])
BARCODES = [f"AAC-{i}" for i in range(12)]
LAYOUTS = {
    "ids and symbols": (MEANS.T.reset_index(names="symbol").set_axis(IDS), None),
    "symbols and ids": (MEANS.T.assign(id=IDS), None),
    "long": (LONG, None),
    "long with ids": (LONG.assign(id=IDS * 3, pct=0.5).rename(columns={"cell_type": "what"}), None),
    "long with groupby": (LONG.rename(columns={"cell_type": "what"}).assign(tissue="gut"), "what"),
    "R's names": (MEANS.rename(columns={"1": "X1", "HBA1/2": "HBA1.2"}), None),
    "cells by genes": (CELLS.reset_index(names="lineage").set_axis(BARCODES), "lineage"),
    "genes by cells": (CELLS.T, None),
    "genes by numbered cells": (CELLS.set_axis([a + b for b in ("", ".1", ".2", ".3") for a in TYPES]).T, None),
    "genes by cells with a row of types": (CELLS.reset_index(names="lineage").set_axis(BARCODES).T, "lineage"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_file", [False, True])
def test_layouts_agree(tmp_path, layout, is_file):
    table, groupby = LAYOUTS[layout]
    if is_file:
        table.to_csv(tmp_path / "reference.csv")
        table = sf.io.read_signatures(tmp_path / "reference.csv")
    reference = match_reference(table, groupby, GENES)
    assert (reference.names, reference.genes) == (TYPES, GENES)
    np.testing.assert_allclose(reference.means, MEANS)


def test_long_form_with_numbered_types_and_no_zeros():
    table = LONG.assign(cell_type=np.repeat([7, 3, 5], 30)).drop(index=4)
    reference = match_reference(table, None, GENES)
    assert reference.names == ["7", "3", "5"]
    np.testing.assert_allclose(reference.means.ravel(), np.where(np.arange(90) == 4, 0, LONG["mean"]))


def test_case_is_ignored_only_where_unambiguous():
    assert match_genes(["ACT", "act", "CAT", "dl", "DL"], ["Act", "Cat", "Dl", "dl"]).tolist() == [-1, -1, 1, 3, -1]


@pytest.mark.parametrize("form", ["dense", "sparse", "layer", "raw", "symbols", "frame"])
def test_cells_are_averaged_from_their_counts(cells, form):
    expected = cells.to_df().groupby(cells.obs["type"]).mean().loc[TYPES]
    if form == "sparse":
        cells.X = sparse.csc_matrix(cells.X)
    elif form == "layer":
        cells.layers["counts"], cells.X = cells.X.copy(), np.sqrt(cells.X)
    elif form == "raw":
        cells.raw, cells.X = cells.copy(), cells.X - cells.X.mean(axis=0)
    elif form == "symbols":
        cells.var = pd.DataFrame({"symbol": GENES}, [f"ENSG{i}" for i in range(30)])
    elif form == "frame":
        cells = cells.to_df().assign(type=cells.obs["type"])
    np.testing.assert_allclose(match_reference(cells, "type", GENES).means, expected)


@pytest.mark.parametrize("base", [None, np.e, 2])
@pytest.mark.parametrize("n_genes", [30, 20])
def test_logarithms_are_undone_even_after_subsetting_genes(cells, base, n_genes):
    linear = cells.X / cells.X.sum(axis=1, keepdims=True) * 20
    cells.X = np.log1p(linear) / np.log(base) if base else linear
    expected = pd.DataFrame(linear[:, :n_genes]).groupby(cells.obs["type"].to_numpy()).mean().loc[TYPES]
    np.testing.assert_allclose(match_reference(cells[:, :n_genes], "type", GENES).means, expected, rtol=1e-4)


@pytest.mark.parametrize("method", ["sctransform", "log"])
@pytest.mark.parametrize("kind", ["means", "cells"])
def test_normalized_profiles_match_their_own_cells(cells, method, kind, caplog):
    model = fit_normalization(cells.X, method)
    source = (MEANS.iloc[:, 5:] * 1000, None) if kind == "means" else (cells[:, 5:], "type")
    reference = match_reference(*source, GENES)
    assert "5 of 30 genes are not in the signatures: 'NA'" in caplog.text
    observed = pd.DataFrame(model.apply(cells.X)[:, 5:]).groupby(cells.obs["type"].to_numpy()).mean().loc[TYPES]
    assert np.diag(np.corrcoef(reference.normalized(model, cells.X), observed), 3).min() > 0.93


def test_scaled_signatures_are_used_as_they_are(data_dir):
    scaled = pd.read_csv(data_dir / "osmfish/scaled_signatures.csv", index_col=0)
    reference = match_reference(scaled, None, scaled.columns[::-1])
    assert reference.means is None
    np.testing.assert_allclose(
        reference.normalized(fit_normalization(np.eye(33)), np.eye(33)), scaled.iloc[:, ::-1], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("signatures", "groupby", "message"),
    [
        (MEANS.add_prefix("ENS"), None, "share no genes.*ENSNA"),
        (MEANS[["NA"]], None, "only the gene"),
        (MEANS.assign(Gene2=[1, np.nan, 2]), None, "missing.*'Gene2'"),
        (MEANS.assign(Gene2="1,5"), None, "only numbers"),
        (LONG.rename(columns={"mean": "avg_log2FC"}).assign(p_val=0.1), None, "Keep only the column of mean"),
        (pd.concat([LONG, LONG]), None, "several rows"),
        (MEANS * 0, None, "zero for every gene"),
        (MEANS.iloc[:0], None, "empty"),
        (MEANS, "type", "no column 'type'"),
        (AnnData(MEANS), None, "groupby must name"),
        ("means.csv", None, "read_csv"),
    ],
)
def test_bad_references_name_their_cause(signatures, groupby, message):
    with pytest.raises(ValueError, match=message):
        match_reference(signatures, groupby, GENES)


def test_gene_efficiencies_of_another_platform_cancel():
    rng = np.random.default_rng(0)
    means = rng.lognormal(0, 1, (70, 30))
    types = np.repeat(np.arange(70), 30)
    counts = rng.poisson(means[types] * rng.lognormal(0, 0.3, (len(types), 1)))
    model = fit_normalization(counts)
    reference = match_reference(pd.DataFrame(means * rng.lognormal(0, 1, 30), columns=GENES), None, GENES)
    observed = pd.DataFrame(model.apply(counts)).groupby(types).mean()
    assert np.diag(np.corrcoef(reference.normalized(model, counts), observed), 70).mean() > 0.9
