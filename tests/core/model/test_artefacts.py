"""What real slides add to their cells must neither make nor hide a type."""

import numpy as np
import pandas as pd
import pytest
from helpers import as_sdata, values_under
from objects import refused
from round_cells import analysed, names_under, round_cells
from sklearn.metrics import adjusted_rand_score
from spatialdata import SpatialData

import spotfield as sf
from spotfield._core.model.artefacts import are_false_calls

ROWS, MEANS = round_cells()


def assert_types_found(sdata, rows, n_more=0):
    assert rows["type"].nunique() <= sdata["cell_types_table"].n_obs <= rows["type"].nunique() + n_more
    assert adjusted_rand_score(rows["type"], names_under(sdata, rows)) > 0.85


def test_a_bright_speck_changes_nothing_elsewhere():
    rng = np.random.default_rng(1)
    speck = pd.DataFrame(rng.uniform(130, 150, (50_000, 2)), columns=["x", "y"]).assign(
        gene=rng.choice(MEANS.columns, 50_000)
    )
    assert_types_found(analysed(pd.concat([ROWS, speck])), ROWS[np.hypot(ROWS.x - 140, ROWS.y - 140) > 40], n_more=1)


def test_a_secreted_gene_with_half_of_all_molecules_hides_no_type():
    secreting = ROWS["cell"] % 57 == 0
    secreted = ROWS[secreting].sample(len(ROWS), replace=True, random_state=0).assign(gene="Ins")
    secreted[["x", "y"]] += np.random.default_rng(0).normal(0, 0.5, (len(ROWS), 2))
    assert_types_found(analysed(pd.concat([ROWS, secreted])), ROWS[~secreting], n_more=1)


def test_a_faint_tissue_beside_a_deep_one_is_mapped():
    faint = ROWS.sample(frac=0.07, random_state=0).assign(x=lambda rows: rows.x + 1000)
    alone, beside = (
        (names_under(analysed(rows, signatures=MEANS), faint) == faint["type"]).mean()
        for rows in (faint, pd.concat([faint, ROWS]))
    )
    assert beside > alone - 0.08 > 0.6


def test_cells_that_vary_are_no_types():
    rows, _ = round_cells(n_types=4, shape=1.0)
    assert_types_found(analysed(rows), rows)


def test_large_cells_that_vary_make_at_most_one_small_type():
    rows, _ = round_cells(n_types=4, side=480, spacing=40.0, depth=1500, shape=3.0)
    assert_types_found(analysed(rows), rows, n_more=1)


def test_rows_seen_twice_are_no_types():
    doubled = ROWS[(ROWS.x % 100 < 25) | (ROWS.y % 100 < 25)]
    assert_types_found(analysed(pd.concat([ROWS, doubled.assign(x=doubled.x + 0.2)])), ROWS)


def test_fields_of_view_are_no_types():
    rng, field = np.random.default_rng(0), (ROWS.x // 140 * 2 + ROWS.y // 140).astype(int)
    kept = rng.lognormal(-0.6, 0.3, (4, MEANS.shape[1]))[field, MEANS.columns.get_indexer(ROWS.gene)]
    rows = ROWS[rng.random(len(ROWS)) < kept]
    assert_types_found(analysed(rows), rows, n_more=1)


@pytest.mark.parametrize("kept", [1, 0.2])
def test_a_field_with_a_failed_cycle_has_the_same_types(kept):
    rows, means = round_cells(side=700, depth=100)
    rows["fov"] = (rows.x // 350 * 2 + rows.y // 350).astype(int)
    is_failed = (rows["fov"] == 0) & rows["gene"].isin(means.columns[::4])
    rows = rows[~is_failed | (np.random.default_rng(0).random(len(rows)) < kept)]
    sdata = as_sdata(rows[["x", "y", "gene", "fov"]])
    sf.tl.ssam(sdata)
    assert_types_found(sdata, rows)


def test_a_square_of_false_calls_is_background():
    rng = np.random.default_rng(0)
    noise = pd.DataFrame(rng.uniform(280, 400, (12_000, 2)), columns=["x", "y"])
    sdata = analysed(pd.concat([ROWS, noise.assign(gene=rng.choice(MEANS.columns, len(noise)))]))
    assert_types_found(sdata, ROWS)
    assert (names_under(sdata, noise) == "").mean() > 0.9


def test_false_calls_are_known_again_where_they_are_mixed_with_cells():
    rng = np.random.default_rng(0)
    cells, noise = rng.dirichlet(np.full(100, 0.2), 9), rng.dirichlet(np.full(100, 8))
    pooled = 1e5 * np.vstack([cells, 0.55 * cells[0] + 0.45 * noise, noise])
    assert np.flatnonzero(are_false_calls(pooled)).tolist() == [9, 10]
    assert not are_false_calls(pooled[:-1]).any()


def test_row_order_changes_no_pixel():
    first, second = analysed(ROWS), analysed(ROWS.sample(frac=1, random_state=0))
    for key in "cell_types", "cell_types_score", "domains":
        np.testing.assert_array_equal(first[key], second[key])


def test_samples_with_other_efficiencies_share_their_types():
    rng = np.random.default_rng(0)
    kept = rng.lognormal(-0.8, 0.5, MEANS.shape[1])[MEANS.columns.get_indexer(ROWS.gene)]
    thinned = ROWS[rng.random(len(ROWS)) < kept].reset_index(drop=True)
    sdata = SpatialData(points={"one": as_sdata(ROWS)["transcripts"], "other": as_sdata(thinned)["transcripts"]})
    sf.tl.ssam(sdata, samples={"a": "one", "b": "other"})
    assert sdata["b_cell_types_table"].n_obs == len(MEANS)
    assert (names_under(sdata, thinned, "a_cell_types") == names_under(sdata, thinned, "b_cell_types")).mean() > 0.93


@pytest.mark.parametrize("case", ["noise", "another tissue"])
def test_a_label_that_nothing_supports_is_not_sure(case):
    rows, means = ROWS, round_cells(side=14, seed=9)[1]
    if case == "noise":
        rows, means = ROWS.assign(gene=np.random.default_rng(0).permutation(ROWS.gene)), MEANS
    sdata = analysed(rows, signatures=means)
    named = np.isin(names_under(sdata, rows), means.index)
    assert (values_under(sdata["cell_types_score"], rows[["x", "y"]].to_numpy()) * named).mean() < 0.5


def test_means_of_logarithms_map_as_well_as_means():
    logs = np.log1p(MEANS.div(MEANS.sum(axis=1), axis=0) * 1e4)
    plain, logged = (
        (names_under(analysed(ROWS, signatures=one), ROWS) == ROWS["type"]).mean() for one in (MEANS, logs)
    )
    assert logged > plain - 0.01


def test_layers_of_cells_are_not_flattened_unasked():
    z = ROWS["cell"] % 8 * 12.5 + np.random.default_rng(0).uniform(1, 11.5, len(ROWS))
    sdata = as_sdata(ROWS.assign(x=ROWS.x % 98, y=ROWS.y % 98, z=z)[["x", "y", "z", "gene"]])
    with refused(sdata, "ndim=3"):
        sf.tl.ssam(sdata)
