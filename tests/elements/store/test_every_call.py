"""Every public call on a store of each format. `tests/data/write_samples.py` writes the archive of today's."""

import inspect
import re
import shutil
from pathlib import Path

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pytest
import spatialdata as sd

import spotfield as sf
from spotfield._elements.store.record import FORMAT_VERSION

DATA = Path(__file__).parents[2] / "data"
SPACES = "get", "metrics", "pl", "io", "pp", "tl"
CALLS = {
    f"{space}.{name}": getattr(getattr(sf, space), name) for space in SPACES for name in getattr(sf, space).__all__
}
CALLS = {name: call for name, call in CALLS.items() if "sdata" in inspect.signature(call).parameters}
#: What any call that has such an option is given.
KEYS = {"points_key": "points_a", "labels_key": "a_cell_types", "domains_key": "a_domains", "density_key": "a_density"}
KEYS |= {"table_key": "a_sparcle_table", "sparcle_key": "a_sparcle", "cells_key": "nuclei_a", "key_added": "new"}
NEEDS_3D = "io.export_ply", "pl.rotating_view"


def options_of(name, sdata, folder):
    cells = sdata["a_sparcle_table"]
    reference = {"reference": anndata.AnnData(cells.X, cells.obs[["cell_type"]], cells.var), "groupby": "cell_type"}
    clean = {"table_key": "a_decontaminated_table"}
    both = {"table_key": "sparcle_table", "labels_key": None}
    sdata["nuclei_a"].geometry.to_file(folder / "nuclei.geojson")
    return {
        **dict.fromkeys(["get.proportions", "get.pseudobulk", "pl.proportions"], both),
        **dict.fromkeys(["metrics.contamination", "pl.contamination"], clean),
        **{f"metrics.compare_{what}": reference for what in ("correlation_blocks", "covariances", "proportions")},
        **{f"metrics.{what}": {"groupby": "cell_type"} for what in ("compare_regions", "matching_score")},
        "metrics.reassignment_report": {"key": "a_sparcle"},
        "metrics.held_out_bits": {"n_splits": 1},
        "pl.maxima": {"maxima_key": "a_maxima"},
        "pl.embedding": {"basis": "pca"},
        "pl.diagnostics": {"cell_type": "0", "maxima_key": "a_maxima", "basis": "pca"},
        "pl.diagnostics_pdf": {"path": folder / "types.pdf", "maxima_key": "a_maxima", "basis": "pca"},
        "pl.rotating_view": {"path": folder / "view.gif"},
        "io.export_geojson": {"key": "a_domains"},
        "io.export_xenium_ranger": {"folder": folder / "ranger", "key": "a_sparcle"},
        "io.read_cells": {"path": folder / "nuclei.geojson"},
        "io.save": {"path": None},
        "tl.annotate": {"markers": {"Mine": list(cells.var_names[:3])}},
        "tl.curate_clusters": {"merge": ["0", "1"]},
        "tl.curate_domains": {"rename": {"1": "Top"}},
        "tl.filter_map": {"min_area": 10},
        "tl.distance_to": {"types": "0", "min_area": 20},
        "pp.split_samples": {"column": "gene"},
        "tl.sparcle": {"table_key": None},
        "tl.ssam": {"cells_key": None},
    }.get(name, {})


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def store(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("format")
    shutil.unpack_archive(DATA / f"format_{request.param}_samples.tar.gz", folder, filter="data")
    return sd.read_zarr(folder / "slide.zarr")


def copy_of(sdata):
    elements = {name: one.copy() if name in sdata.tables else one for _, name, one in sdata.gen_elements()}
    copy = sd.SpatialData.init_from_elements(elements, attrs=sdata.attrs)
    copy.path = sdata.path
    return copy


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_a_call_works_or_names_the_step_to_run(store, name, tmp_path):
    sdata, parameters = copy_of(store), inspect.signature(CALLS[name]).parameters
    options = {key: value for key, value in {**KEYS, "path": tmp_path / "file"}.items() if key in parameters}
    options |= {key: value for key, value in options_of(name, sdata, tmp_path).items() if key in parameters}
    never_run = {"reference_correlations": "tl.annotate", "by_distance": "tl.distance_to"}
    if "a_decontaminated_table" not in sdata:
        never_run |= {"contamination": "tl.decontaminate", "type_tree": "tl.map_cell_types"}
    if name in NEEDS_3D or (step := never_run.get(name.split(".")[1])):
        with pytest.raises(ValueError, match="3D" if name in NEEDS_3D else re.escape(f"`{step}")):
            CALLS[name](sdata, **options)
    else:
        CALLS[name](sdata, **options)
    plt.close("all")


def test_a_rename_moves_no_pixel_and_reaches_both_samples(store):
    sdata = copy_of(store)
    before = sf.get.proportions(sdata, table_key="sparcle_table", normalize=False)
    sf.tl.curate_clusters(sdata, rename={"0": "1", "1": "0"})
    after = sf.get.proportions(sdata, table_key="sparcle_table", normalize=False)
    np.testing.assert_array_equal(after[["1", "0"]], before[["0", "1"]])
    for sample in "ab":
        np.testing.assert_array_equal(sdata[f"{sample}_cell_types"], store[f"{sample}_cell_types"])
        assert list(sf.get.domain_composition(sdata, domains_key=f"{sample}_domains"))[:2] == ["1", "0"]
