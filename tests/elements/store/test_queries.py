import matplotlib.pyplot as plt
import numpy as np
import pytest
import shapely
import spatialdata as sd
from helpers import as_sdata
from objects import WINDOWS, analysed, assert_same, dense, elements, molecules, points, reference, refused

import spotfield as sf

VIEWS = [
    sf.pl.cell_types,
    sf.pl.domains,
    sf.pl.density,
    sf.pl.maxima,
    sf.get.signatures,
    sf.get.markers,
    sf.get.domain_composition,
    sf.get.type_neighborhoods,
    sf.get.input_summary,
]
CHAIN = [sf.pp.density, sf.pp.local_maxima, sf.pp.normalize, sf.tl.cluster, sf.tl.map_cell_types, sf.tl.domains]
TRIANGLE = shapely.Polygon([(10, 10), (100, 20), (30, 100)])
QUERIES = {
    "box": (
        lambda sdata: sd.bounding_box_query(sdata, ("x", "y"), [20, 30], [90, 80], "global"),
        shapely.box(20, 30, 90, 80),
    ),
    "polygon": (lambda sdata: sd.polygon_query(sdata, TRIANGLE, "global"), TRIANGLE),
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def whole():
    return analysed()


@pytest.mark.parametrize("query", QUERIES)
def test_a_crop_has_the_right_rows_and_can_be_analysed_anew(whole, query):
    cut, region = QUERIES[query]
    crop = cut(whole)
    table, before = crop["maxima_table"], whole["maxima_table"]
    assert sorted(table.obs["maximum"]) == sorted(crop["maxima"].index)
    circles = crop["maxima"].loc[table.obs["maximum"]]
    np.testing.assert_array_equal(table.obsm["spatial"], circles.geometry.get_coordinates())
    np.testing.assert_array_equal(dense(table.X), dense(before[table.obs_names].X))
    inside = shapely.contains_xy(region, before.obsm["spatial"])
    assert set(before.obs_names[inside]) <= set(table.obs_names) < set(before.obs_names)
    for key in ("cell_types", "domains"):
        assert set(crop[f"{key}_table"].obs["label"]) == set(np.unique(crop[key])) - {0}
    for view in VIEWS:
        view(crop)

    sf.tl.curate_domains(crop, merge=[["1", "2"]])
    sf.tl.filter_map(crop, min_density=0.5)
    sf.tl.label_transcripts(crop)
    ours = crop["labelled_transcripts"].compute()
    twin = whole.subset(list(elements(whole)))
    sf.tl.label_transcripts(twin)
    theirs = twin["labelled_transcripts"].compute().loc[ours.index]
    assert (ours.cell_type.astype(object).fillna("") == theirs.cell_type.astype(object).fillna("")).mean() > 0.99

    for step in (sf.pp.local_maxima, sf.tl.cluster, sf.tl.map_cell_types):
        with refused(crop, "have changed.*Run `pp.density`"):
            step(crop)
    fresh = as_sdata(crop["transcripts"].compute())
    for step in CHAIN:
        step(crop)
        step(fresh)
    assert_same(crop, fresh, ["density", "maxima", "cell_types", "domains"])
    assert_same(whole, analysed())
    assert whole.attrs == analysed().attrs


def test_a_subset_runs_or_says_what_it_lacks(whole):
    maps = whole.subset(["cell_types", "cell_types_table"])
    sf.pl.cell_types(maps)
    sf.get.markers(maps)
    sf.tl.domains(maps, **WINDOWS)
    assert_same(maps, whole, ["domains"])
    with refused(maps, "which are gone"):
        sf.pp.local_maxima(maps)

    bare = whole.subset(["transcripts"])
    with refused(bare, "Run `tl.map_cell_types`"):
        sf.tl.domains(bare)
    sf.tl.ssam(bare, **WINDOWS)
    assert_same(bare, whole)


def test_curating_a_subset_never_leaves_the_parent_silently_stale():
    parent = analysed()
    child = parent.subset(list(elements(parent)))
    sf.tl.curate_clusters(child, merge=[["0", "1"]])
    if "1" in set(parent["maxima_table"].obs["cell_type"]):
        sf.tl.domains(parent)
    else:
        with refused(parent, "Run `tl.map_cell_types`"):
            sf.tl.domains(parent)


def test_each_step_runs_again_after_concatenate():
    frame = molecules()
    first = analysed(frame.assign(x=frame.x * 4, y=frame.y * 4), microns_per_unit=0.25)
    sf.tl.label_transcripts(first)
    both = sd.concatenate({"A": first, "B": analysed(molecules(rng=1))})
    other = {name: element for name, element in elements(both).items() if name.endswith("-B")}
    n_elements = len(elements(both))
    sf.pl.cell_types(both, labels_key="cell_types-A")
    sf.pl.density(both, density_key="density-A", gene=frame.gene[0])
    assert sf.get.signatures(both, maxima_key="maxima-A").equals(sf.get.signatures(first))

    sf.tl.domains(both, labels_key="cell_types-A", radius=20, n_domains=3, key_added="domains-A")
    assert len(sf.get.domain_composition(both, domains_key="domains-A")) == 3
    sf.tl.curate_domains(both, domains_key="domains-A", rename={"1": "Top"})
    sf.tl.curate_clusters(both, maxima_key="maxima-A", rename={"0": "Pyramidal"})
    assert "Pyramidal" in sf.get.type_neighborhoods(both, labels_key="cell_types-A").index
    sf.tl.curate_domains(both, domains_key="domains-A", reset=True)
    assert "Pyramidal" in sf.get.domain_composition(both, domains_key="domains-A")

    sf.pp.density(both, points_key="transcripts-A", bandwidth=3, key_added="density-A")
    with refused(both, "Run `pp.local_maxima`"):
        sf.tl.cluster(both, maxima_key="maxima-A")
    sf.pp.local_maxima(both, density_key="density-A", key_added="maxima-A")
    sf.pp.normalize(both, maxima_key="maxima-A")
    sf.tl.cluster(both, maxima_key="maxima-A")
    sf.tl.map_cell_types(both, maxima_key="maxima-A", key_added="cell_types-A")
    sf.tl.domains(both, labels_key="cell_types-A", key_added="domains-A", **WINDOWS)
    sf.tl.label_transcripts(both, labels_key="cell_types-A", key_added="labelled_transcripts-A")
    sf.pp.vector_field(both, key_added="vector_field-A")
    expected = analysed(bandwidth=3)
    for key in ("vector_field", "cell_types", "domains"):
        np.testing.assert_array_equal(both[f"{key}-A"], expected[key])
    assert len(elements(both)) == n_elements
    assert all(both[name] is element for name, element in other.items())


def test_labelled_transcripts_stay_ours_without_the_attrs():
    sdata = analysed()
    sf.tl.label_transcripts(sdata)
    before, sdata.attrs = sdata["labelled_transcripts"], {}
    sf.tl.ssam(sdata, bandwidth=3, **WINDOWS)
    sf.tl.label_transcripts(sdata)
    assert sdata["labelled_transcripts"] is not before


def test_a_replaced_table_that_a_store_still_holds_is_ignored():
    both = sd.concatenate({"A": analysed(), "B": analysed()})
    old = both["domains_table-A"]
    sf.tl.domains(both, labels_key="cell_types-A", radius=20, n_domains=3, key_added="domains-A")
    both["domains_table-A"], both["domains-A_table"] = old, both.tables.pop("domains-A_table")
    sf.tl.curate_domains(both, domains_key="domains-A", rename={"3": "Top"})
    assert list(sf.get.domain_composition(both, domains_key="domains-A").index) == ["1", "2", "Top"]


def test_results_stay_usable_in_a_concatenated_list(whole):
    other = sd.SpatialData(points={"spots": points(molecules(rng=1))})
    sf.tl.ssam(other, key_added="b", **WINDOWS)
    both = sd.concatenate([analysed(), other])
    for view in VIEWS[:-1]:
        view(both)
    with refused(both, "'transcripts', 'spots'"):
        sf.tl.ssam(both)
    with refused(both, "holds the result for the points 'transcripts'"):
        sf.tl.ssam(both, points_key="spots")
    sf.tl.ssam(both, points_key="transcripts", **WINDOWS)
    assert_same(both, whole, list(elements(whole)))


def test_stale_results_stay_stale_without_the_attrs():
    sdata = analysed()
    sf.pp.density(sdata, bandwidth=4)
    both = sd.concatenate({"A": sdata, "B": analysed()})
    with refused(both, "out of date"):
        sf.tl.domains(both, labels_key="cell_types-A")


def replace_points(sdata):
    frame = molecules()
    sdata["transcripts"] = points(frame.assign(gene=frame.gene.to_numpy()[::-1]))
    sf.pp.density(sdata)


@pytest.mark.parametrize(
    ("change", "first_stale"),
    [
        (lambda sdata: sf.pp.density(sdata, bandwidth=3), 1),
        (lambda sdata: sf.pp.density(sdata, genes=reference().columns[:12]), 1),
        (replace_points, 1),
        (lambda sdata: sf.pp.local_maxima(sdata, size=7), 2),
        (lambda sdata: sf.pp.normalize(sdata, method="log"), 3),
        (lambda sdata: sf.tl.cluster(sdata, resolution=2), 4),
        (lambda sdata: sf.tl.curate_clusters(sdata, drop="1"), 5),
        (lambda sdata: sf.tl.map_cell_types(sdata, sharpen=False), 5),
        (lambda sdata: sf.tl.map_cell_types(sdata, signatures=reference()), 5),
    ],
)
def test_no_step_uses_a_stale_result(change, first_stale, caplog):
    sdata = analysed()
    pixels = sdata["cell_types"].to_numpy()
    change(sdata)
    sf.get.domain_composition(sdata)
    assert "out of date" in caplog.text
    for done, step in enumerate(CHAIN[first_stale:], first_stale):
        for later in [*CHAIN[done + 1 :], sf.tl.curate_domains, sf.tl.label_transcripts]:
            with refused(sdata, "Run `"):
                later(sdata)
        step(sdata)
        if done == 4 and np.array_equal(sdata["cell_types"], pixels):
            break  # and the domains, which read only those, hold again
    sf.tl.label_transcripts(sdata)


@pytest.mark.parametrize("step", CHAIN[:5])
def test_the_same_step_again_leaves_later_results_valid(whole, step):
    sdata = analysed()
    step(sdata)
    sf.tl.curate_domains(sdata)
    sf.tl.domains(sdata, **WINDOWS)
    assert_same(sdata, whole)


@pytest.mark.parametrize("flavor", ["refined", "paper"])
def test_guided_and_de_novo_runs_replace_each_other_whole(flavor):
    sdata = analysed(flavor=flavor)
    for options in ({"signatures": reference()}, {}):
        sf.tl.ssam(sdata, flavor=flavor, **options, **WINDOWS)
        fresh = analysed(flavor=flavor, **options)
        for one in (sdata, fresh):
            for table in one.tables.values():
                for name in [name for name in table.uns if name.endswith("_colors")]:
                    del table.uns[name]
        assert_same(sdata, fresh)
        assert list(sf.get.signatures(sdata).index) == list(sdata["cell_types_table"].obs["cell_type"])
