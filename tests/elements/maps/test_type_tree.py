"""Levels of the tree, exact curation, and names."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from objects import refused
from round_cells import analysed, names_under, round_cells

import spotfield as sf

ROWS, MEANS = round_cells(side=224)
ENRICHMENT = (shares := MEANS.div(MEANS.sum(axis=1), axis=0)) / shares.mean()


@pytest.fixture
def sdata():
    return analysed(ROWS)


def name_image(sdata):
    return np.array(["", *sdata["cell_types_table"].obs["cell_type"]], object)[sdata["cell_types"].to_numpy()]


def is_nested(fine, coarse):
    return (pd.crosstab(fine.ravel(), coarse.ravel()).astype(bool).sum(axis=1) == 1).all()


def test_each_level_is_a_union_of_the_next_and_no_state_moves(sdata):
    states, finer = sdata["cell_types_states"].to_numpy(), name_image(sdata)
    assert is_nested(states, finer)
    for n_types in 4, 2:
        sf.tl.curate_clusters(sdata, n_types=n_types)
        assert sdata["cell_types_table"].n_obs == n_types
        assert is_nested(finer, name_image(sdata))
        finer = name_image(sdata)
        np.testing.assert_array_equal(sdata["cell_types_states"], states)
    np.testing.assert_array_equal(name_image(analysed(ROWS, n_types=2)), finer)


def test_a_split_divides_one_type_and_leaves_the_others(sdata):
    sf.tl.curate_clusters(sdata, n_types=2)
    before, name = name_image(sdata), sdata["cell_types_table"].obs["cell_type"].iloc[0]
    sf.tl.curate_clusters(sdata, split=name)
    after = name_image(sdata)
    assert set(after[before == name]) == {f"{name}.1", f"{name}.2"}
    np.testing.assert_array_equal(after[before != name], before[before != name])


def test_a_merge_is_the_union_and_a_rename_changes_nothing_else(sdata):
    expected, (first, second, third, fourth, *_) = name_image(sdata), sdata["cell_types_table"].obs["cell_type"]
    sf.tl.curate_clusters(sdata, merge={"both": [first, second]}, drop=fourth)
    expected[np.isin(expected, [first, second])], expected[expected == fourth] = "both", ""
    np.testing.assert_array_equal(name_image(sdata), expected)

    scores = sdata["cell_types_score"].to_numpy()
    sf.tl.curate_clusters(sdata, rename={third: "mine"})
    np.testing.assert_array_equal(name_image(sdata), np.where(expected == third, "mine", expected))
    np.testing.assert_array_equal(sdata["cell_types_score"], scores)


def test_more_types_than_states_are_refused(sdata):
    with refused(sdata, "states"):
        sf.tl.curate_clusters(sdata, n_types=200)


def test_markers_are_enriched_in_their_true_type_and_drawn_on_the_tree(sdata):
    truth, obs = pd.crosstab(names_under(sdata, ROWS), ROWS["type"]).idxmax(axis=1), sdata["cell_types_table"].obs
    ax = sf.pl.type_tree(sdata)
    leaves = " ".join(text.get_text() for text in [*ax.get_yticklabels(), *ax.texts])
    plt.close("all")
    for name, markers in zip(obs["cell_type"], obs["markers"].str.split(", "), strict=True):
        assert ENRICHMENT.loc[truth[name], markers].min() > 1.5
        assert markers[0] in leaves


@pytest.mark.parametrize("by", ["markers", "signatures"])
def test_annotation_names_what_it_knows_and_leaves_the_rest(sdata, by):
    known, before = ["T0", "T1", "T2"], names_under(sdata, ROWS)
    lists = {name: list(ENRICHMENT.loc[name].nlargest(3).index) for name in known}
    sf.tl.annotate(sdata, **{by: lists if by == "markers" else MEANS.loc[known]})
    expected = np.where(ROWS["type"].isin(known), ROWS["type"], before)
    assert (names_under(sdata, ROWS) == expected).mean() > 0.95


def test_the_table_tells_which_types_fit():
    absent = round_cells(side=14, seed=9)[1].loc[["T0"]].rename({"T0": "absent"})
    sdata = analysed(ROWS, signatures=pd.concat([MEANS[:4], absent]))
    obs = sdata["cell_types_table"].obs.set_index("cell_type")
    assert list(obs.index[obs["in_reference"]]) == [*MEANS.index[:4], "absent"]
    assert obs["fit"][:4].min() > 0.7
    assert not (obs["fit"][4:] > 0.5).any()
    assert (np.char.startswith(names_under(sdata, ROWS), "unknown") == (ROWS["type"] > "T3")).mean() > 0.95
