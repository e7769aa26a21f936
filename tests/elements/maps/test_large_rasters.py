"""Rasters that are mostly empty, or too wide for a viewer."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from helpers import as_sdata, pixel_centres, values_under
from objects import WINDOWS, molecules, reference
from xarray import DataArray, DataTree

import spotfield as sf
from spotfield._core.geometry.blobs import fill_holes, remove_blobs
from spotfield._core.geometry.patches import Patches, islands


def specks(shape, seed):
    rng, array = np.random.default_rng(seed), np.zeros(shape, np.uint8)
    for y, x in rng.integers(0, shape[-2:], (9, 2)):
        part = array[..., y : y + 90, x : x + 70]
        part[:] = rng.choice(3, part.shape, p=[0.15, 0.8, 0.05])
    return array


@pytest.mark.parametrize("shape", [(1500, 2100), (3, 700, 1100)])
@pytest.mark.parametrize("budget", [0, 10**9])
def test_patches_give_back_their_array(shape, budget, monkeypatch):
    monkeypatch.setattr(sf.settings, "memory_budget", budget)
    array = specks(shape, 0)
    pixels = np.random.default_rng(1).integers(array.size, size=100_000)
    for patches in (Patches(array), Patches(da.from_array(array, 600))):
        np.testing.assert_array_equal(patches.lazy(), array)
        np.testing.assert_array_equal(patches.take(pixels), array.take(pixels))
        assert patches.max() == 2


@pytest.mark.parametrize("seed", range(4))
def test_blobs_and_holes_by_island_are_those_of_the_whole_map(seed):
    whole, in_parts = specks((600, 900), seed), specks((600, 900), seed)
    windows = list(islands(in_parts))
    for array in (whole, *(in_parts[one.slices] for one in windows)):
        remove_blobs(array, 3)
        fill_holes(array, 500)
    assert len(windows) > 1
    np.testing.assert_array_equal(in_parts, whole)


@pytest.fixture(scope="module")
def cores():
    """Two cores 8.5 mm apart."""
    core = molecules()
    sdata = as_sdata(pd.concat([core, core.assign(x=core["x"] + 8500, y=core["y"] + 2000)]))
    sf.pp.density(sdata)
    sf.tl.map_cell_types(sdata, signatures=reference(), fit_reference=False)
    sf.tl.domains(sdata, **WINDOWS)
    return sdata


def test_labelling_keeps_nothing_of_the_empty_area(cores):
    tracemalloc.start()
    sf.tl.label_transcripts(cores)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 0.2 * cores["cell_types"].size
    rows = cores["labelled_transcripts"].compute()
    names = np.array(["", *cores["cell_types_table"].obs["cell_type"]])
    expected = names[values_under(cores["cell_types"], rows[["x", "y"]].to_numpy())]
    assert rows["cell_type"].astype(object).fillna("").tolist() == expected.tolist()


def test_wide_rasters_stay_plain_and_get_pyramids_beside_them(cores, tmp_path):
    sf.io.save(cores, tmp_path / "cores.zarr")
    stored = sd.read_zarr(tmp_path / "cores.zarr")
    for key in ("cell_types", "domains", "density"):
        assert isinstance(stored[key], DataArray)
        assert isinstance(stored[f"{key}_pyramid"], DataTree)
        levels = [node["image"] for node in stored[f"{key}_pyramid"].values()]
        assert max(levels[-1].shape) <= 2048
        centres, top = pixel_centres(levels[-1]), levels[-1].to_numpy().squeeze()
        under = values_under(stored[key], centres[top > 0])
        assert np.mean(under > 0) > 0.8
        if key != "density":
            np.testing.assert_array_equal(levels[0], stored[key])
            np.testing.assert_array_equal(levels[1], stored[key][2::4, 2::4][: len(levels[1]), : levels[1].shape[1]])
    assert sd.get_element_annotators(stored, "cell_types") == {"cell_types_table"}
    legend = sd.match_table_to_element(stored, "cell_types_pyramid", "cell_types_pyramid_table")
    assert list(legend.obs["cell_type"]) == list(stored["cell_types_table"].obs["cell_type"])

    sf.tl.curate_domains(stored, merge=[["1", "2"]])
    np.testing.assert_array_equal(stored["domains_pyramid"]["scale0"]["image"], stored["domains"])
    sf.pp.vector_field(stored)
    assert "density_pyramid" in stored
    sf.pp.density(stored, pixel_size=2)
    assert "density_pyramid" not in stored
    assert stored["vector_field"].shape[1:] == stored["density"].shape[1:]
