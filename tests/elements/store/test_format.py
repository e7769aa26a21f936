"""A store of each released format must always open. Running this file writes the archive of today's format."""

import shutil
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import spatialdata as sd
from helpers import as_sdata
from objects import WINDOWS, dense, elements, refused

import spotfield as sf

DATA = Path(__file__).parents[2] / "data"
STEPS = {
    "maxima_table": "pp.local_maxima",
    "cell_types_table": "tl.map_cell_types",
    "guided_table": "tl.map_cell_types",
    "cell_types_filtered_table": "tl.filter_map",
    "domains_table": "tl.domains",
    "counts_table": "pp.count_transcripts",
    "found_cells_table": "tl.find_cells",
    "sparcle_table": "tl.sparcle",
}
OTHERS = {
    *("transcripts", "nuclei", "density", "vector_field", "maxima", "domains", "labelled_transcripts"),
    *(f"{key}{part}" for key in ("cell_types", "guided", "cell_types_filtered") for part in ("", "_score")),
    *("found_cells", "sparcle_cells", "sparcle_transcripts"),
}


def write_archive():
    tissue = sf.datasets.simulate(size=56, n_genes=8, n_types=3, n_layers=2, rare_share=0.3, density=0.8)
    reference = tissue["truth"].varm["signatures"].T
    frame = tissue["transcripts"].compute()
    sdata = as_sdata(frame.assign(x=(frame.x * 8).round(), y=(frame.y * 8).round())[["x", "y", "gene"]])
    sd.transformations.set_transformation(sdata["transcripts"], sd.transformations.Scale([1 / 8] * 2, ("x", "y")))
    sdata["nuclei"] = sd.models.ShapesModel.parse(tissue["nucleus_boundaries"].iloc[::2].copy())
    sf.tl.ssam(sdata, microns_per_unit=1 / 8, pixel_size=2, resolution=1)
    sf.tl.annotate(sdata, signatures=reference)
    sf.tl.map_cell_types(sdata, signatures=reference, method="correlation", key_added="guided")
    sf.tl.filter_map(sdata, min_area=12)
    sf.tl.domains(sdata, radius=15, n_domains=2)
    sf.tl.curate_domains(sdata, rename={"1": "Top"})
    sf.tl.label_transcripts(sdata)
    sf.pp.count_transcripts(sdata)
    sf.tl.find_cells(sdata)
    sf.tl.sparcle(sdata, extra_cells_key="found_cells", labels_key="cell_types")
    sf.tl.label_cells(sdata, table_key="sparcle_table")
    with tempfile.TemporaryDirectory() as folder:
        sf.io.save(sdata, Path(folder) / "slide.zarr")
        shutil.make_archive(DATA / f"format_{sdata.attrs['spotfield']['format_version']}", "gztar", folder)


@pytest.fixture(params=[1, 2])
def version(request):
    return request.param


@pytest.fixture
def store(tmp_path, version):
    shutil.unpack_archive(DATA / f"format_{version}.tar.gz", tmp_path, filter="data")
    return tmp_path / "slide.zarr"


def test_it_opens_whole(store, version):
    sdata = sd.read_zarr(store)
    states = {"cell_types_states", "cell_types_states_table"} if version > 1 else set()
    assert set(elements(sdata)) == {*STEPS, *OTHERS, *states}
    assert sdata.attrs["spotfield"]["format_version"] == version
    for name, step in STEPS.items():
        record = sdata[name].uns["spotfield"]
        assert (record["format_version"], record["step"]) == (version, step)
    assert sdata["sparcle_transcripts"].compute()["sparcle_cell"].count() == sdata["sparcle_table"].X.sum()
    assert float(sdata["density"].sum()) == pytest.approx(len(sdata["transcripts"]), rel=0.01)
    assert list(sf.get.domain_composition(sdata).index) == ["Top", "2"]
    assert sf.get.reference_correlations(sdata).shape[1] == 3
    for plot in (sf.pl.cell_types, sf.pl.domains, sf.pl.density, sf.pl.maxima, sf.pl.assignments):
        plot(sdata)
    plt.close("all")

    sdata["domains_table"].uns["spotfield"]["format_version"] = 99
    with refused(sdata, "Upgrade spotfield"):
        sf.tl.curate_domains(sdata)


def test_steps_continue_from_it(store):
    sdata = sd.read_zarr(store)
    stored = {name: dense(sdata[name].X) for name in ("maxima_table", "counts_table")}
    domains, field = sdata["domains"].to_numpy(), sdata["vector_field"].to_numpy()
    types = sdata["cell_types"].to_numpy()
    sf.pp.vector_field(sdata)
    np.testing.assert_allclose(sdata["vector_field"], field, atol=1e-4)
    sf.tl.curate_domains(sdata, merge=[["Top", "2"]])
    sf.tl.curate_domains(sdata, reset=True)
    np.testing.assert_array_equal(sdata["domains"], domains)
    sf.tl.sparcle(sdata, extra_cells_key="found_cells", labels_key="cell_types_filtered")

    sf.tl.curate_clusters(sdata, rename={sdata["cell_types_table"].obs["cell_type"].iloc[0]: "Mine"})
    np.testing.assert_array_equal(sdata["cell_types"], types)
    assert "Mine" in set(sdata["labelled_transcripts"].compute()["cell_type"])
    assert "Mine" in sdata["domains_table"].var_names
    assert "Mine" in set(sdata["sparcle_table"].obs["cluster"])

    sf.pp.local_maxima(sdata)
    sf.pp.count_transcripts(sdata)
    for name, values in stored.items():
        np.testing.assert_allclose(dense(sdata[name].X), values, atol=1e-4)


def test_it_is_saved_in_todays_format_and_still_knows_what_it_made(version, store):
    sdata = sd.read_zarr(store)
    sf.tl.domains(sdata, **WINDOWS)
    with refused(sdata, "already has 'cell_type'"):
        sf.tl.label_cells(sdata, table_key="maxima_table")
    sf.tl.label_cells(sdata, table_key="sparcle_table")
    sf.io.save(sdata)
    sdata = sd.read_zarr(store)
    states = {"cell_types_states", "cell_types_states_table"} if version > 1 else set()
    assert set(elements(sdata)) == {*STEPS, *OTHERS, *states}
    assert sdata.attrs["spotfield"]["format_version"] == 3
    assert sf.metrics.reassignment_report(sdata).loc["sparcle", "share_assigned"] > 0.5
    sf.tl.map_cell_types(sdata)

    frame = sdata["transcripts"].compute()
    moved = sd.models.PointsModel.parse(frame.assign(gene=frame.gene.array[::-1]))
    original, sdata["transcripts"] = sdata["transcripts"], moved
    with refused(sdata, "have changed"):
        sf.pp.local_maxima(sdata)
    sdata["transcripts"] = original
    sf.tl.ssam(sdata, bandwidth=3, **WINDOWS)
    sf.tl.label_transcripts(sdata)


def test_a_density_without_its_record_can_be_made_again(store):
    sdata = sd.read_zarr(store, selection=("points", "images"))
    sdata.attrs = {}
    with refused(sdata, "Run `pp.density` again"):
        sf.pp.local_maxima(sdata)
    sf.pp.vector_field(sdata, microns_per_unit=1 / 8)
    sf.pp.local_maxima(sdata)
    assert sdata["maxima_table"].n_obs > 10


if __name__ == "__main__":
    write_archive()
