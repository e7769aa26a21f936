import tracemalloc
from itertools import pairwise

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import as_sdata
from objects import WINDOWS, analysed, assert_same, dense, molecules, points, reference, refused, with_nuclei
from spatialdata import SpatialData
from spatialdata.models import Image2DModel, PointsModel

import spotfield as sf

MODES = {"de novo": {}, "guided": {"signatures": reference()}, "paper": {"flavor": "paper"}}
MAPS = ["cell_types", "cell_types_score", "domains"]


@pytest.fixture(scope="module")
def clean():
    return analysed()


def from_partitions(parts):
    """Points as a reader leaves them, with nothing unified between partitions."""
    frame = dd.from_map(lambda index: parts[index], range(len(parts)), meta=parts[0][:0], enforce_metadata=False)
    frame.attrs.update(points(molecules()[:5]).attrs)
    return SpatialData(points={"transcripts": frame})


def test_no_points_or_no_object():
    sdata = SpatialData()
    with refused(sdata, "no points element"):
        sf.tl.ssam(sdata)
    with pytest.raises(TypeError, match="read_transcripts"):
        sf.tl.ssam(molecules())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frame: frame[:0], "no rows"),
        (lambda frame: frame.assign(x=np.nan), "without a coordinate"),
        (lambda frame: frame.assign(gene="NegControlProbe_1"), "control probes"),
        (lambda frame: frame.assign(qv=3.0), "under qv 20"),
        (lambda frame: frame.assign(x=(frame.x * 6).round(), y=(frame.y * 6).round()), "look like pixels"),
        (lambda frame: frame.assign(x=frame.x / 1000, y=frame.y / 1000), "1000 for mm"),
    ],
)
def test_unusable_points(change, cause):
    sdata = from_partitions([change(molecules())])
    with refused(sdata, cause):
        sf.tl.ssam(sdata)


def test_no_gene_column():
    sdata = SpatialData(points={"spots": PointsModel.parse(molecules()[["x", "y"]])})
    with refused(sdata, "no gene column.*feature_key"):
        sf.tl.ssam(sdata)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bandwidth": 0}, "bandwidth"),
        ({"bandwidth": np.nan}, "bandwidth"),
        ({"bandwidth": 1e5}, "bandwidth"),
        ({"pixel_size": -1}, "pixel_size"),
        ({"microns_per_unit": 0}, "microns_per_unit"),
        ({"ndim": 3}, "z coordinate"),
        ({"flavor": "Paper"}, "'refined', 'paper'"),
        ({"points_key": "spots"}, "choices are: 'transcripts'"),
        ({"genes": ["Nope"]}, "no molecule"),
        ({"key_added": "my run"}, "cannot name an element"),
        ({"groupby": "type"}, "signatures"),
        ({"samples": ["transcripts"]}, "name: points_key"),
        # These fail midway, after earlier steps have replaced their results.
        ({"bandwidth": 3, "mask_key": "nope"}, "mask_key"),
        ({"bandwidth": 3, "signatures": reference().add_prefix("other_")}, "gene"),
        ({"bandwidth": 3, "n_domains": 2.5}, "n_domains"),
    ],
)
def test_bad_options_leave_earlier_results(clean, options, cause):
    with refused(clean, cause):
        sf.tl.ssam(clean, **options)


def test_an_interrupt_leaves_the_object(clean, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("spotfield.tl._domains.find_domains", interrupt)
    with refused(clean, None, KeyboardInterrupt):
        sf.tl.ssam(clean, bandwidth=3)


def test_steps_run_too_early_name_the_missing_one():
    sdata = as_sdata(molecules())
    waiting = {
        sf.pp.density: [sf.pp.local_maxima, sf.pl.density],
        sf.pp.local_maxima: [sf.pp.normalize, sf.tl.cluster, sf.pl.maxima],
        sf.pp.normalize: [sf.tl.cluster],
        sf.tl.cluster: [sf.tl.map_cell_types, sf.tl.curate_clusters, sf.get.markers],
        sf.tl.map_cell_types: [sf.tl.domains, sf.tl.label_transcripts, sf.pl.cell_types],
        sf.tl.domains: [sf.tl.curate_domains, sf.get.domain_composition, sf.pl.domains],
    }
    for step, later in waiting.items():
        for call in later:
            with refused(sdata, rf"Run `\w+\.{step.__name__}`"):
                call(sdata)
        step(sdata)


def test_wrong_keys_list_the_right_ones(clean):
    for call, key in [
        (sf.pp.local_maxima, "density"),
        (sf.tl.cluster, "maxima"),
        (sf.tl.curate_domains, "domains"),
    ]:
        with refused(clean, f"one of '{key}'"):
            call(clean, **{f"{key}_key": "transcripts"})
    with refused(clean, "one of 'cell_types'"):
        sf.tl.domains(clean, labels_key="domains")


@pytest.mark.parametrize("name", ["density", "Density", "vector_field", "MAXIMA", "maxima_table", "cell_types_score"])
def test_a_users_element_is_never_replaced(name):
    sdata = as_sdata(molecules())
    sdata[name] = Image2DModel.parse(np.ones((1, 4, 4), np.float32), dims=tuple("cyx"))
    with refused(sdata, f"already has an element '{name}'"):
        sf.tl.ssam(sdata)


@pytest.mark.parametrize("name", ["density", "vector_field"])
def test_a_name_that_was_ours_can_become_the_users(name):
    sdata = as_sdata(molecules())
    sf.pp.vector_field(sdata)
    sdata[name] = Image2DModel.parse(np.ones((1, 4, 4), np.float32), dims=tuple("cyx"))
    with refused(sdata, f"already has an element '{name}'"):
        sf.pp.vector_field(sdata, bandwidth=3)


def test_a_copy_of_our_table_is_the_users():
    sdata = analysed()
    sdata["backup"] = backup = sdata["maxima_table"].copy()
    sf.tl.ssam(sdata, bandwidth=3, **WINDOWS)
    assert sdata["backup"] is backup
    np.testing.assert_array_equal(dense(backup.X), dense(analysed()["maxima_table"].X))
    assert sdata["maxima_table"].n_obs != backup.n_obs


def test_no_result_replaces_its_own_input():
    sdata = with_nuclei()
    sf.tl.ssam(sdata, **WINDOWS)
    sf.tl.filter_map(sdata, min_area=5)
    sf.tl.label_transcripts(sdata)
    with refused(sdata, "its own input"):
        sf.tl.filter_map(sdata, labels_key="cell_types_filtered", min_area=9, key_added="cell_types_filtered")
    with refused(sdata, "key_added"):
        sf.tl.label_transcripts(sdata, points_key="labelled_transcripts")


def test_a_stated_scale_gives_the_map_in_microns(clean):
    frame = molecules()
    sdata = analysed(frame.assign(x=frame.x / 1024, y=frame.y / 1024), microns_per_unit=1024)
    np.testing.assert_array_equal(sdata["cell_types"], clean["cell_types"])


def test_plane_index_needs_its_spacing():
    frame = molecules(size=60, ndim=3)
    sdata = as_sdata(frame.assign(z=frame.z // 1.5))
    for scale in (None, 1):
        with refused(sdata, "plane index"):
            sf.pp.density(sdata, ndim=3, microns_per_unit=scale)
    sf.pp.density(sdata, ndim=3, microns_per_unit=(1, 1, 1.5))
    assert sdata["density"].sizes["z"] == np.ptp(frame.z // 1.5) * 1.5 + 1


@pytest.mark.parametrize("factor", [900.5, 1e5, 1e30])
def test_a_huge_extent_is_refused_in_little_memory(clean, factor):
    frame = molecules()[::100]
    sdata = as_sdata(frame.assign(x=frame.x * factor, y=frame.y * factor))
    tracemalloc.start()
    # Other threads would outlive the error, and Python crashes if one allocates while tracing stops.
    with dask.config.set(scheduler="synchronous"), refused(sdata, "past the limit.*microns_per_unit"):
        sf.tl.ssam(sdata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


def test_unusable_rows_are_counted_and_change_nothing(clean, caplog):
    frame = molecules().assign(qv=40.0)
    extras = [
        frame[:1].assign(x=30_000.5, y=-20_000.5),
        frame[:2].assign(x=[np.nan, np.inf]),
        frame[:3].assign(gene=[None, "", np.nan]),
        frame[:4].assign(gene=["NegControlProbe_00042", "Blank-3", "NegPrb7", "BLANK_0001"]),
        frame[:5].assign(qv=19.9),
    ]
    sdata = analysed(pd.concat([frame, *extras]))
    reasons = ["far from the tissue", "without a coordinate", "without a gene", "control probes", "under qv 20"]
    summary = sf.get.input_summary(sdata)
    for count, reason in enumerate(reasons, 1):
        assert f"{count} {reason}" in caplog.text
        assert summary[f"left out: {reason}"] == count
    assert summary["molecules analysed"] == len(frame)
    assert_same(sdata, clean, [name for name in MAPS if name != "cell_types_score"])
    # The far molecule is among the slide's totals by gene, which the score reads.
    np.testing.assert_allclose(sdata["cell_types_score"], clean["cell_types_score"], atol=0.005)
    sf.tl.label_transcripts(sdata)
    labelled = sdata["labelled_transcripts"].compute()
    assert len(labelled) == summary["rows"] == len(frame) + 15
    assert labelled["cell_type"][len(frame) : len(frame) + 3].isna().all()


@pytest.mark.parametrize("names", [["NA", "nan", "1", "HBA1/2", "NEGR1", "None"], [b"Gad1", b"Sst"], list(range(24))])
def test_odd_gene_names_stay_genes(names, tmp_path):
    frame, signatures = molecules()[["x", "y", "gene"]], reference()
    new = dict(zip(signatures.columns, names, strict=False))
    kept = frame[frame.gene.isin(new)]
    sdata = from_partitions([kept.assign(gene=pd.Categorical(kept.gene.map(new)))])
    sf.tl.ssam(sdata, signatures=signatures[list(new)].rename(columns=new), **WINDOWS)
    text = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
    assert set(sdata["cell_types_table"].var_names) == set(text)
    totals = sdata["vector_field"].sel(c=text).sum(("y", "x"))
    np.testing.assert_allclose(totals, kept.gene.value_counts()[list(new)], rtol=0.01)


def test_ragged_partitions_equal_one_clean_table(clean):
    frame = molecules()[["x", "y", "gene"]]
    cuts = [0, 0, 30, 5000, 5000, len(frame), len(frame)]
    parts = [frame[start:end].reset_index(drop=True) for start, end in pairwise(cuts)]
    sdata = from_partitions([part.assign(gene=pd.Categorical(part.gene, part.gene.unique())) for part in parts])
    sf.tl.ssam(sdata, **WINDOWS)
    assert_same(sdata, clean, [*MAPS, "maxima_table"])
    whole = analysed()
    for one in (sdata, whole):
        sf.tl.label_transcripts(one)
    ours, theirs = (one["labelled_transcripts"].compute() for one in (sdata, whole))
    for column in ("x", "gene", "cell_type", "domain"):
        assert list(map(str, ours[column])) == list(map(str, theirs[column]))


@pytest.mark.parametrize("mode", MODES)
def test_counted_rows_equal_repeated_rows(mode):
    frame = molecules()[::2]
    counts = np.random.default_rng(0).integers(0, 4, len(frame))
    counted = analysed(frame.assign(count=counts), **MODES[mode])
    repeated = analysed(frame.loc[frame.index.repeat(counts)], **MODES[mode])
    np.testing.assert_allclose(counted["vector_field"], repeated["vector_field"], atol=1e-5)
    np.testing.assert_allclose(dense(counted["maxima_table"].X), dense(repeated["maxima_table"].X), atol=1e-5)
    assert (counted["cell_types"] == repeated["cell_types"]).mean() > 0.995


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("n", [1, 5, 50])
@pytest.mark.parametrize("packed", [True, False])
def test_very_few_molecules_give_a_map_or_a_reason(mode, n, packed):
    frame = molecules()
    frame = frame[frame.true_cell == frame.true_cell.max()][:n] if packed else frame.sample(n, random_state=0)
    sdata = as_sdata(frame)
    try:
        sf.tl.ssam(sdata, **MODES[mode])
    except ValueError:
        with refused(sdata, "too sparse|[Tt]oo few"):
            sf.tl.ssam(sdata, **MODES[mode])
    else:
        assert sdata["cell_types"].any()
        assert np.isfinite(sdata["cell_types_score"]).all()
        assert np.isfinite(sdata["cell_types_table"].X).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("n_genes", [1, 2])
def test_one_or_two_genes_give_a_map_or_a_reason(mode, n_genes):
    frame, names = molecules(), reference().columns[:n_genes]
    sdata = as_sdata(frame.assign(gene=names[(frame.x > 55).to_numpy() * (n_genes - 1)]))
    try:
        sf.tl.ssam(sdata, **MODES[mode])
    except ValueError:
        with refused(sdata, "gene"):
            sf.tl.ssam(sdata, **MODES[mode])
    else:
        assert sdata["cell_types"].any()
        assert np.isfinite(sdata["cell_types_score"]).all()
        if mode == "de novo":
            assert sdata["cell_types_table"].n_obs == n_genes


@pytest.mark.parametrize("flavor", ["refined", "paper"])
def test_a_reference_with_one_type(flavor):
    frame = molecules()
    name = frame.true_type.value_counts().index[0]
    sdata = analysed(signatures=reference().loc[[name]], flavor=flavor)
    sf.tl.label_transcripts(sdata)
    labelled = sdata["labelled_transcripts"].compute()
    assert list(sdata["cell_types_table"].obs["cell_type"]) == [name]
    assert (labelled.cell_type[labelled.true_type == name] == name).mean() > 0.7
