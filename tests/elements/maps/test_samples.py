import matplotlib.pyplot as plt
import numpy as np
import pytest
import spatialdata as sd
from helpers import values_under
from objects import WINDOWS, analysed, assert_same, molecules, points, reference, refused
from spatialdata.transformations import Translation

import spotfield as sf

SAMPLES = {"A": "a", "B": "b"}
# The paper's own resolution needs thousands of maxima.
DE_NOVO = {"refined": {}, "paper": {"resolution": 1}}
SHIFT = np.array([-300, 1000])


def options_of(flavor, signatures):
    return {"flavor": flavor, **(DE_NOVO[flavor] if signatures is None else {"signatures": signatures})}


def two_samples(genes_a=slice(None), genes_b=slice(None)):
    """One tissue twice: whole, and a part of it somewhere else."""
    frame, genes = molecules(), reference().columns
    part = frame[frame.gene.isin(genes[genes_b]) & (frame.x < 80)]
    part = part.assign(x=part.x + SHIFT[0], y=part.y + SHIFT[1])
    return sd.SpatialData(points={"a": points(frame[frame.gene.isin(genes[genes_a])]), "b": points(part)})


def agreement(sdata, key):
    frame = molecules()
    coords = frame[(frame.true_cell > 0) & (frame.x < 65)][["x", "y"]].to_numpy()
    first, second = values_under(sdata[f"A_{key}"], coords), values_under(sdata[f"B_{key}"], coords + SHIFT)
    assert len(set(first) - {0}) > 1
    return (first == second).mean()


def legend(sdata, key, column):
    table = sdata[f"{key}_table"]
    return list(zip(table.obs["label"], table.obs[column], table.uns[f"{column}_colors"], strict=True))


@pytest.mark.parametrize("flavor", ["refined", "paper"])
@pytest.mark.parametrize("signatures", [None, reference()], ids=["de novo", "guided"])
@pytest.mark.parametrize("same_panel", [True, False])
def test_samples_share_one_model(flavor, signatures, same_panel, caplog):
    sdata = two_samples() if same_panel else two_samples(slice(19), slice(4, None))
    sf.tl.ssam(sdata, samples=SAMPLES, **options_of(flavor, signatures), **WINDOWS)
    assert ("different gene panels" in caplog.text) != same_panel
    assert sdata["maxima_table"].n_vars == (24 if same_panel else 15)
    assert set(sdata["maxima_table"].obs["region"]) == {"A_maxima", "B_maxima"}
    np.testing.assert_array_equal(sdata["A_cell_types_table"].X, sdata["B_cell_types_table"].X)
    for key, column, least in (("cell_types", "cell_type", 0.98), ("domains", "domain", 0.8)):
        assert legend(sdata, f"A_{key}", column) == legend(sdata, f"B_{key}", column)
        assert agreement(sdata, key) > least


@pytest.mark.parametrize("flavor", ["refined", "paper"])
@pytest.mark.parametrize("signatures", [None, reference().assign(Aaa=1e-4)], ids=["de novo", "guided"])
def test_a_rare_gene_that_one_sample_lacks_is_kept(flavor, signatures):
    sdata = two_samples()
    frame = sdata["b"].compute().astype({"gene": object})
    frame.loc[:2, "gene"] = "Aaa"
    sdata["b"] = points(frame)
    sf.tl.ssam(sdata, samples=SAMPLES, **options_of(flavor, signatures), **WINDOWS)
    assert "Aaa" in sdata["A_cell_types_table"].var_names
    assert agreement(sdata, "cell_types") > 0.97


def test_curation_reaches_every_sample():
    sdata = two_samples()
    sf.tl.ssam(sdata, samples=SAMPLES, **WINDOWS)
    sf.tl.annotate(sdata, signatures=reference())
    first, *others = sdata["B_cell_types_table"].obs["cell_type"]
    assert {first, *others} <= set(reference().index)
    sf.tl.curate_clusters(sdata, rename={first: "Mine"})
    sf.tl.domains(sdata, labels_key=["A_cell_types", "B_cell_types"], **WINDOWS)
    sf.tl.curate_domains(sdata, domains_key="B_domains", rename={"1": "Top"})
    assert legend(sdata, "A_cell_types", "cell_type") == legend(sdata, "B_cell_types", "cell_type")
    for name, key in SAMPLES.items():
        assert set(sdata[f"{name}_cell_types_table"].obs["cell_type"]) == {"Mine", *others}
        assert "Top" in sf.get.domain_composition(sdata, domains_key=f"{name}_domains").index
        ax = sf.pl.cell_types(sdata, labels_key=f"{name}_cell_types")
        assert "Mine" in [text.get_text().split(":")[0] for text in ax.get_legend().get_texts()]
        sf.pl.domains(sdata, domains_key=f"{name}_domains")
        sf.pl.density(sdata, density_key=f"{name}_density")
        sf.pl.maxima(sdata, maxima_key=f"{name}_maxima")
        plt.close("all")
        sf.tl.label_transcripts(sdata, labels_key=f"{name}_cell_types", key_added=f"{name}_labelled")
        assert len(sdata[f"{name}_labelled"]) == len(sdata[key])


@pytest.mark.parametrize(
    ("samples", "cause"),
    [({"A": "a", "a": "b"}, "already has"), ({"A": "a", "B 2": "b"}, "sample names"), ({"A": "c"}, "'a', 'b'")],
)
def test_bad_samples(samples, cause):
    sdata = two_samples()
    with refused(sdata, cause):
        sf.tl.ssam(sdata, samples=samples)


def test_samples_with_no_gene_in_common():
    sdata = two_samples(slice(12), slice(12, None))
    with refused(sdata, "share no gene"):
        sf.tl.ssam(sdata, samples=SAMPLES)


def test_a_loop_by_hand_never_overwrites_another_sample():
    sdata = two_samples()
    sf.tl.ssam(sdata, points_key="a", **WINDOWS)
    sf.tl.label_transcripts(sdata)
    sf.tl.ssam(sdata, points_key="b", key_added="B", **WINDOWS)
    for step, options in [
        (sf.tl.ssam, {"points_key": "b"}),
        (sf.tl.ssam, {"samples": {"C": "a", "D": "b"}}),
        (sf.pp.vector_field, {"points_key": "b"}),
        (sf.pp.local_maxima, {"density_key": "B_density"}),
        (sf.tl.map_cell_types, {"maxima_key": "B_maxima"}),
        (sf.tl.domains, {"labels_key": "B_cell_types"}),
        (sf.tl.label_transcripts, {"labels_key": "B_cell_types"}),
    ]:
        with refused(sdata, "holds the result for the points 'a'"):
            step(sdata, **options)

    del sdata["B_domains"], sdata["B_domains_table"]
    sf.tl.label_transcripts(sdata, labels_key="B_cell_types", key_added="B_labelled")
    assert "domain" not in sdata["B_labelled"].columns


def test_a_loop_over_a_users_own_maps_never_overwrites():
    source, sdata = analysed(), sd.SpatialData()
    for name in ("one", "two"):
        table = source["cell_types_table"].copy()
        table.uns = {}
        sdata[name], sdata[f"{name}_table"] = source["cell_types"].copy(), table
    sf.tl.domains(sdata, labels_key="one")
    with refused(sdata, "holds the domains of 'one'"):
        sf.tl.domains(sdata, labels_key="two")
    sf.tl.filter_map(sdata, labels_key="one", min_area=5)
    sf.tl.domains(sdata, labels_key="one_filtered")


def test_overlapping_pieces_are_refused():
    sdata = sd.SpatialData(points={"a": points(molecules()), "b": points(molecules(rng=1))})
    with refused(sdata, "largely overlap.*samples="):
        sf.tl.ssam(sdata, points_key=["a", "b"])


def test_pieces_equal_the_whole_slide():
    frame = molecules()
    left, right = frame[frame.x < 64], frame[frame.x >= 64]
    moved = points(right.assign(x=right.x - 64), transformations={"global": Translation([64, 0], ("x", "y"))})
    sdata = sd.SpatialData(points={"left": points(left), "right": moved})
    sf.tl.ssam(sdata, points_key=["left", "right"], **WINDOWS)
    assert_same(sdata, analysed(), ["density", "maxima", "cell_types", "domains"])
    sf.tl.label_transcripts(sdata)
    np.testing.assert_allclose(sdata["labelled_transcripts"].compute().x, [*left.x, *right.x])
