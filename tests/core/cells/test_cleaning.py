import numpy as np
import pandas as pd
import pytest
from helpers import as_sdata
from leaning_cells import counts_of, error_ratio, leaning_cells
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from spatialdata import bounding_box_query, read_zarr

import spotfield as sf
from spotfield._core.cells import blocks


def counted(molecules, npartitions=1):
    sdata = as_sdata(molecules, npartitions)
    sf.pp.count_transcripts(sdata, cell_column="cell_id")
    return sdata


def cleaned(molecules, **options):
    sdata = counted(molecules)
    sf.tl.decontaminate(sdata, **options)
    return sdata["decontaminated_table"]


def kept_share(table, cells, genes, wanted):
    """Of the molecules `wanted`, the share that the clean counts of some cells and genes can still hold."""
    rows, columns = table.obs_names.isin(pd.Index(cells).astype(str)), table.var_names.isin(genes)
    wanted = counts_of(wanted, table)[np.ix_(rows, columns)]
    return np.minimum(table.X.toarray()[np.ix_(rows, columns)], wanted).sum() / wanted.sum()


def true_types(types, sdata):
    """By lineage, the true type of most of its cells."""
    lineages = sdata["decontaminated_table"].obs["contamination_target"]
    return pd.crosstab(lineages.to_numpy(), types[lineages.index.astype(int)].to_numpy()).idxmax(axis=1)


@pytest.fixture(scope="module")
def tissue():
    return leaning_cells()


@pytest.fixture(scope="module")
def result(tissue):
    sdata = counted(tissue[0])
    sf.tl.decontaminate(sdata, transcripts=True)
    return sdata


def test_the_error_is_halved_and_shared_genes_gain_too(tissue, result):
    molecules, table = tissue[0], result["decontaminated_table"]
    assert error_ratio(molecules, table) < 0.5
    assert error_ratio(molecules, table[:, table.var_names.str.startswith("shared")]) < 0.85


def test_z_is_used_if_it_is_real(tissue, result):
    molecules = tissue[0]
    flat = error_ratio(molecules, cleaned(molecules.drop(columns="z")))
    noise = molecules.assign(z=np.random.default_rng(0).integers(0, 7, len(molecules)))
    assert error_ratio(molecules, result["decontaminated_table"]) < flat - 0.05
    assert error_ratio(molecules, cleaned(noise)) == pytest.approx(flat, abs=0.02)


def test_counts_are_whole_and_the_input_stays(tissue, result):
    table, source = result["decontaminated_table"], result["counts_table"]
    np.testing.assert_array_equal(source.X.toarray(), counts_of(tissue[0], source))
    np.testing.assert_array_equal(table.layers["before"].toarray(), source.X.toarray())
    assert table.X.dtype.kind == "i" and table.X.min() == 0 and (table.X > source.X).nnz == 0
    assert not np.shares_memory(table.layers["before"].data, source.X.data)
    assert "contamination" not in source.obs and table.obs_names.equals(source.obs_names)
    np.testing.assert_allclose(table.obs["contamination"], 1 - table.X.sum(1).A1 / source.X.sum(1).A1, atol=1e-6)


def test_each_cell_and_molecule_is_judged_as_the_truth_has_it(tissue, result):
    (molecules, types), obs = tissue, result["decontaminated_table"].obs
    obs = obs.set_index(obs.index.astype(int))
    assert adjusted_rand_score(types[obs.index], obs["contamination_target"]) > 0.95
    origins = types[molecules["true_cell"]].to_numpy()
    foreign = origins != types[molecules["cell_id"]].to_numpy()
    shares = pd.Series(foreign).groupby(molecules["cell_id"].to_numpy()).mean()
    assert np.corrcoef(shares[obs.index], obs["contamination"])[0, 1] > 0.85
    main = pd.crosstab(molecules["cell_id"][foreign], origins[foreign]).idxmax(axis=1)[shares > 0.1]
    assert (obs["contamination_source"][main.index].map(true_types(types, result)) == main).mean() > 0.8

    own = result["decontaminated_transcripts"].compute()["own_probability"].to_numpy()
    assert roc_auc_score(~foreign, own) > 0.95
    assert own.mean() == pytest.approx(1 - foreign.mean(), abs=0.02)


def test_the_audit_gives_the_true_shares_by_pair(tissue, result):
    molecules, types = tissue
    hosts, origins = (types[molecules[column]].to_numpy() for column in ("cell_id", "true_cell"))
    truth = pd.crosstab(hosts, origins, normalize="index").to_numpy()
    audit = sf.metrics.contamination(result)
    pairs = tuple(audit[side].map(true_types(types, result)).astype(int) for side in ("target", "source"))
    sizes = result["decontaminated_table"].obs["contamination_target"].value_counts()
    large = audit[["target", "source"]].isin(sizes.index[sizes > 50].tolist()).all(axis=1)
    assert large.sum() == 20
    np.testing.assert_allclose(audit["before"][large], truth[pairs][large], atol=0.015)
    assert audit["after"].sum() < 0.15 * audit["before"].sum()
    before, after = (ax.images[0].get_array() for ax in sf.pl.contamination(result).axes)
    assert [before.sum(), after.sum()] == pytest.approx(100 * audit[["before", "after"]].sum().to_numpy())


def test_next_to_nothing_goes_without_a_leak():
    assert cleaned(leaning_cells(20, lean=0)[0]).obs["contamination"].mean() < 0.005
    # Here related types lie in layers, so cells resemble their neighbours.
    sdata = sf.datasets.simulate(size=400, packing="dense", leak=0, background=0)
    sf.pp.count_transcripts(sdata, cell_column="cell_at")
    sf.tl.decontaminate(sdata)
    assert sdata["decontaminated_table"].obs["contamination"].mean() < 0.02


def test_a_cell_among_its_own_type_loses_nothing(tissue):
    molecules, types = tissue
    # The first type's molecules take the places of all others in a band.
    band = molecules["x"] < 120
    pure = molecules["gene"][types[molecules["true_cell"]].to_numpy() == 0].sample(
        band.sum(), replace=True, random_state=0
    )
    molecules = molecules.copy()
    molecules.loc[band, "gene"] = pure.to_numpy()
    table = cleaned(molecules)
    x = table.obsm["spatial"][:, 0]
    assert table.obs["contamination"][x < 85].mean() < 0.002 < 0.1 < table.obs["contamination"][x > 150].mean()


@pytest.mark.parametrize("gene", ["induced", "t1_3"])
def test_a_response_to_the_neighbours_stays_even_in_their_own_gene(tissue, gene):
    molecules, types = tissue
    origins = types[molecules["true_cell"]].to_numpy()
    touching = np.intersect1d(molecules["cell_id"][origins == 1], types.index[types == 0])
    planted = molecules[molecules["cell_id"].isin(touching)].groupby("cell_id").sample(6, random_state=0)
    planted = planted.assign(gene=gene, x=planted["x"] + 0.01)
    table = cleaned(pd.concat([molecules.astype({"gene": str}), planted]))
    assert kept_share(table, touching, [gene], planted) > 0.9
    others = table[touching.astype(str), table.var_names.str.startswith("t1_") & (table.var_names != gene)]
    assert others.X.sum() < 0.15 * others.layers["before"].sum()


def test_a_rare_type_and_a_double_positive_state_survive():
    molecules, types = leaning_cells(36, doubles=0.04, rare=0.004)
    table, own = cleaned(molecules), molecules[molecules["cell_id"] == molecules["true_cell"]]
    for kind, prefix in (5, "t0_"), (5, "t1_"), (6, "t5_"):
        genes = table.var_names[table.var_names.str.startswith(prefix)]
        assert kept_share(table, types.index[types == kind], genes, own) > 0.85


def test_groups_name_the_lineages_and_relatives_are_left_alone(tissue):
    (molecules, types), sdata = tissue, counted(tissue[0])
    obs = sdata["counts_table"].obs
    kinds = types[obs.index.astype(int)].to_numpy()
    names = np.array(["$a$", "b", "c", "d", "e"], object)[kinds]
    names[(kinds == 1) & (np.arange(len(kinds)) % 3 == 0)], names[::40] = "b2", None
    obs["type"] = names
    sf.tl.decontaminate(sdata, groupby="type")
    table = sdata["decontaminated_table"]
    assert set(table.obs["contamination_target"]) == {"$a$", "b + b2", "c", "d", "e"}
    assert error_ratio(molecules, table) < 0.5


def test_samples_share_their_lineages_though_one_lacks_a_type_and_its_genes(tissue):
    molecules, types = tissue
    left, right = molecules[molecules["cell_id"] <= 450], molecules[molecules["cell_id"] > 450]
    right = right[(types[right["cell_id"]].to_numpy() != 0) & (types[right["true_cell"]].to_numpy() != 0)]
    sdata = as_sdata(left)
    sdata["other"] = as_sdata(right)["transcripts"]
    for points in ("transcripts", "other"):
        sf.pp.count_transcripts(sdata, points_key=points, cell_column="cell_id", key_added=f"{points}_counts")
    tables = ["other_counts_table", "transcripts_counts_table"]
    with pytest.raises(ValueError, match="a name of its own"):
        sf.tl.decontaminate(sdata, table_key=tables)
    sf.tl.decontaminate(sdata, table_key=tables, key_added=["right", "left"])
    assert sdata["right_table"].n_vars < sdata["left_table"].n_vars
    assert max(error_ratio(left, sdata["left_table"]), error_ratio(right, sdata["right_table"])) < 0.55
    found = pd.concat([sdata[name].obs["contamination_target"].astype(str) for name in ("left_table", "right_table")])
    assert adjusted_rand_score(types[found.index.astype(int)], found) > 0.95


def test_the_order_and_the_blocks_do_not_matter(tissue, result, monkeypatch):
    expected = result["decontaminated_table"]
    sdata = counted(tissue[0].sample(frac=1, random_state=0), npartitions=3)
    sf.tl.decontaminate(sdata)
    assert (sdata["decontaminated_table"][expected.obs_names].X != expected.X).nnz == 0
    monkeypatch.setattr(blocks, "_SIDES", (100.0, 100.0))
    assert abs(cleaned(tissue[0])[expected.obs_names].X - expected.X).sum() < 0.002 * expected.X.sum()


def test_a_filtered_normalised_and_stored_table_gives_the_same_counts(tissue, result, tmp_path):
    sdata = counted(tissue[0])
    table = sdata["counts_table"][::2, 3:].copy()
    table.X = table.X.log1p()
    sdata["counts_table"] = table
    sf.io.save(sdata, tmp_path / "a.zarr")
    sdata = read_zarr(tmp_path / "a.zarr")
    sf.tl.decontaminate(sdata)
    sf.io.save(sdata)
    stored = read_zarr(tmp_path / "a.zarr")
    assert (result["decontaminated_table"].X[::2, 3:] != stored["decontaminated_table"].X).nnz == 0
    pd.testing.assert_frame_equal(sf.metrics.contamination(stored), sf.metrics.contamination(result))


def test_reassigned_cells_are_cleaned_by_default_and_go_stale_with_them():
    sdata = sf.datasets.simulate(size=250, n_types=4, packing="dense", overlap=0.2)
    # A cell may be called 0.
    sdata["nuclei"] = sdata["nucleus_boundaries"].reset_index(drop=True)
    sf.pp.count_transcripts(sdata, cells_key="nuclei")
    sf.tl.sparcle(sdata, cells_key="nuclei")
    sf.tl.decontaminate(sdata)
    table = sdata["decontaminated_table"]
    assert (table.layers["before"] != sdata["sparcle_table"].X).nnz == 0
    rows = sdata["sparcle_transcripts"].compute().dropna(subset="sparcle_cell")
    rows = rows.assign(cell_id=rows["sparcle_cell"].astype(int), true_cell=rows["true_cell"] - 1)
    assert error_ratio(rows, table, power=2) < 0.9

    cropped = bounding_box_query(sdata, ("x", "y"), [0, 0], [150, 150], "global")
    with pytest.raises(ValueError, match=r"Run `tl\.sparcle`.* again"):
        sf.tl.decontaminate(cropped)
    sf.tl.sparcle(sdata, cells_key="nuclei", min_probability=0.8)
    with pytest.raises(ValueError, match="out of date"):
        sf.get.pseudobulk(sdata, table_key="decontaminated_table")


def test_what_cannot_be_cleaned_is_refused_and_nothing_changes(tissue):
    molecules = tissue[0]
    one_type = counted(molecules.assign(gene=molecules["gene"].sample(frac=1, random_state=0).array))
    few, gone, plain = counted(molecules[molecules["cell_id"] < 4]), counted(molecules), counted(molecules)
    del gone["transcripts"]
    plain["theirs"] = plain["counts_table"].copy()
    for sdata, options, message in [
        (one_type, {}, "no two types"),
        (few, {}, "no two types"),
        (gone, {}, "has no 'transcripts'"),
        (as_sdata(molecules), {}, r"Run `pp\.count_transcripts`"),
        (plain, {"table_key": "theirs"}, "not linked to its molecules"),
        (plain, {"groupby": "absent"}, "has no 'absent'"),
        (plain, {"groupby": "cell_id"}, "holds no types"),
    ]:
        tables = list(sdata.tables)
        with pytest.raises(ValueError, match=message):
            sf.tl.decontaminate(sdata, **options)
        assert list(sdata.tables) == tables
