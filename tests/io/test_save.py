import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anndata
import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata as sd
import zarr
from objects import WINDOWS, reference, with_nuclei
from spatialdata._io.format import SpatialDataContainerFormatV01
from spatialdata.transformations import Scale, get_transformation, set_transformation

import spotfield as sf
from spotfield._elements.store.fingerprints import content_of
from spotfield.io import _save, _swap, _writing


def files(folder):
    """Every file with its inode and bytes."""
    return {
        file.relative_to(folder): (file.stat().st_ino, file.read_bytes())
        for file in folder.rglob("*")
        if file.is_file() and file.suffix != ".lock"
    }


def names(sdata):
    return {name for _, name, _ in sdata.gen_elements()}


def tissue(seed=0):
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, 60, (3000, 2))
    genes = np.where(xy[:, 0] < 30, rng.choice(list("aab"), 3000), rng.choice(list("bcc"), 3000))
    frame = pd.DataFrame({"x": xy[:, 0], "y": xy[:, 1], "gene": pd.Categorical(genes)})
    return sd.SpatialData(points={"transcripts": sd.models.PointsModel.parse(frame, feature_key="gene", npartitions=2)})


def map_types(sdata, order):
    signatures = pd.DataFrame([[8, 4, 0.1], [0.1, 4, 8]], index=["left", "right"], columns=list("abc"))
    sf.tl.map_cell_types(sdata, signatures=signatures.loc[order])


def state(path):
    """Which label the left half has, after checking that the map and its table agree."""
    sdata = sd.read_zarr(path)
    assert len(sdata["transcripts"]) == 3000
    labels = sdata["cell_types"].to_numpy()
    label = labels[len(labels) // 2, len(labels) // 4]
    assert sdata["cell_types_table"].obs.set_index("label")["cell_type"][label] == "left"
    return label


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    sdata = tissue()
    pixels = np.arange(64, dtype=np.uint16).reshape(8, 8)
    sdata["stain"] = sd.models.Image2DModel.parse(pixels[None], dims=("c", "y", "x"), scale_factors=[2])
    sdata["masks"] = sd.models.Labels2DModel.parse(pixels, dims=("y", "x"))
    sdata["spots"] = sd.models.ShapesModel.parse(np.eye(2), geometry=0, radius=1.0)
    sdata["table"] = sd.models.TableModel.parse(anndata.AnnData(np.eye(2)))
    sdata.attrs["owner"] = "Ada"
    sf.pp.density(sdata, bandwidth=3)
    map_types(sdata, ["left", "right"])
    path = tmp_path_factory.mktemp("template") / "slide.zarr"
    sdata.write(path)
    (path / "notes.txt").write_text("mine")
    return path


@pytest.fixture
def store(template, tmp_path):
    return Path(shutil.copytree(template, tmp_path / "slide.zarr"))


@pytest.mark.parametrize("can_exchange", [True, False])
def test_results_are_replaced_and_the_rest_is_untouched(store, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(_swap, "_exchange", lambda *_: False)
    before = files(store)
    sdata = sd.read_zarr(store)
    all_names = names(sdata)
    del sdata["masks"], sdata["spots"]
    map_types(sdata, ["right", "left"])
    sf.io.save(sdata)

    after = files(store)
    theirs = [file for file in before if len(file.parts) > 2 and not file.parts[1].startswith("cell_types")]
    assert all(after[file] == before[file] for file in [*theirs, Path("notes.txt")])
    assert state(store) == 2
    assert names(sd.read_zarr(store)) == all_names
    assert sd.read_zarr(store).attrs["owner"] == "Ada"
    assert zarr.open_group(store / "labels").attrs["ome"]["labels"] == ["cell_types", "cell_types_states", "masks"]
    assert sd.get_dask_backing_files(sdata["cell_types"])[0].startswith(str(store))
    assert {entry.name for entry in store.parent.iterdir()} == {"slide.zarr", ".slide.zarr.lock"}


def test_an_element_computed_from_its_stored_self(store):
    sdata = sd.read_zarr(store)
    labels = sdata["masks"].to_numpy()
    sdata["masks"] = sd.models.Labels2DModel.parse(sdata["masks"].data[::-1], dims=("y", "x"))
    sdata["transcripts"] = sdata["transcripts"][sdata["transcripts"]["gene"] != "a"]
    set_transformation(sdata["stain"], Scale([2, 2], ("x", "y")), "other")
    for _ in range(2):
        sf.io.save(sdata, store)
        for one in (sdata, sd.read_zarr(store)):
            np.testing.assert_array_equal(one["masks"], labels[::-1])
            assert set(one["transcripts"]["gene"].compute()) == {"b", "c"}
            assert "other" in get_transformation(one["stain"], get_all=True)


def test_another_object_adds_but_replaces_nothing(store):
    before = files(store)
    again = tissue()
    sf.pp.density(again, bandwidth=3)
    map_types(again, ["left", "right"])
    sf.io.save(again, store)
    assert files(store) == before

    other = tissue()
    sf.pp.density(other, bandwidth=3)
    map_types(other, ["right", "left"])
    for sdata, name in ((tissue(seed=1), "transcripts"), (other, "cell_types")):
        with pytest.raises(ValueError, match=rf"'{name}'.*overwrite=True"):
            sf.io.save(sdata, store)
    assert files(store) == before
    all_names = names(sd.read_zarr(store))
    sf.io.save(other, store, overwrite=True)
    assert state(store) == 2
    assert sd.read_zarr(store).attrs["owner"] == "Ada"

    sf.io.save(tissue(seed=1), store, overwrite=True, remove="spots")
    assert names(sd.read_zarr(store)) == all_names - {"spots"}


def test_an_overtaken_object_catches_up_and_undoes_nothing(store):
    early, late = sd.read_zarr(store), sd.read_zarr(store)
    map_types(late, ["right", "left"])
    late["table"].obs["late"] = late.attrs["late"] = "x"
    sf.io.save(late)
    with pytest.raises(ValueError, match="Read the store again"):
        sf.tl.domains(early)
    early["spots"]["early"] = early.attrs["early"] = "y"
    sf.io.save(early)
    assert state(store) == 2
    for one in (early, sd.read_zarr(store)):
        assert ("late" in one["table"].obs, "early" in one["spots"]) == (True, True)
        assert {"early", "late", "owner"} <= set(one.attrs)
        assert list(one["cell_types_table"].obs["cell_type"]) == ["right", "left"]


def test_rasters_and_tables_are_stored_as_spatialdata_would(tmp_path):
    sdata = sf.datasets.simulate(size=60, n_genes=20)
    sf.tl.ssam(sdata)
    sf.tl.sparcle(sdata)
    del sdata["vector_field"]
    sdata["uneven"] = sdata["density"].chunk({"y": (7, 30, sdata["density"].shape[1] - 37)})
    sdata["loose"] = sdata["sparcle_table"].copy()
    del sdata["loose"].uns["spatialdata_attrs"], sdata["loose"].uns["spotfield"]
    expected = {name: content_of(element) for _, name, element in sdata.gen_elements()}
    sf.io.save(sdata, tmp_path / "ours")
    ours = sd.read_zarr(tmp_path / "ours")
    assert {name: content_of(element) for _, name, element in ours.gen_elements()} == expected
    sdata.write(tmp_path / "theirs")
    for kind in "images", "labels", "tables":
        nodes = [
            {name: dict(node.attrs) for name, node in zarr.open_group(tmp_path / side / kind).members(None)}
            for side in ("ours", "theirs")
        ]
        assert nodes[0] == nodes[1]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("index", [pd.RangeIndex(3, 8), pd.Index([9, 2, 4, 1, 0]), pd.Index(list("abcde"), name="id")])
def test_shapes_are_stored_as_spatialdata_would(tmp_path, monkeypatch, index):
    monkeypatch.setattr(_writing, "_SHAPES_AT_ONCE", 2)
    geometries = shapely.buffer(shapely.points(np.arange(5) * 9, 0.1), 3)
    geometries[1] = geometries[1].difference(geometries[1].buffer(-1))
    geometries[3] = shapely.MultiPolygon([geometries[3], shapely.box(50, 50, 51, 51)])
    columns = {"kind": pd.Categorical(list("baabb"), list("bca")), "n": pd.array([1, None, 3, 4, 5], "Int16")}
    shapes = gpd.GeoDataFrame({"note": list("vwxyz"), "geometry": geometries, **columns}, index)
    sdata = sd.SpatialData(shapes={"cells": sd.models.ShapesModel.parse(shapes)})
    sdata.write(tmp_path / "theirs")
    sf.io.save(sdata, tmp_path / "ours")
    ours, theirs = (sd.read_zarr(tmp_path / side)["cells"] for side in ("ours", "theirs"))
    pd.testing.assert_frame_equal(ours.to_wkb(), theirs.to_wkb(), check_index_type=True)
    pd.testing.assert_frame_equal(ours.to_wkb(), sdata["cells"].to_wkb())
    assert ours.attrs == theirs.attrs


def test_a_table_is_never_saved_beside_another_saves_map(store):
    early, late = sd.read_zarr(store), sd.read_zarr(store)
    map_types(late, ["right", "left"])
    sf.io.save(late)
    early["cell_types_table"].obs["note"] = "mine"
    with pytest.raises(ValueError, match="Read the store again"):
        sf.io.save(early, overwrite=True)
    assert state(store) == 2


def test_what_was_left_out_in_reading_is_not_replaced(store):
    before = files(store)
    sdata = sd.read_zarr(store, selection=("points",))
    sf.pp.density(sdata, bandwidth=3)
    map_types(sdata, ["right", "left"])
    mine = sd.read_zarr(store, selection=("points",))
    mine["table"] = sd.models.TableModel.parse(anndata.AnnData(np.eye(3)))
    for one in (sdata, mine):
        with pytest.raises(ValueError, match="left out in reading"):
            sf.io.save(one)
    assert files(store) == before


def test_a_moved_store_is_not_read_as_zeros(store, tmp_path):
    maps = sd.read_zarr(store, selection=("labels", "tables"))
    moved = store.rename(tmp_path / "moved.zarr")
    before = files(tmp_path)
    for step in (sf.tl.domains, sf.io.save, lambda one: sf.io.save(one, moved, overwrite=True)):
        with pytest.raises(ValueError, match="moved or deleted"):
            step(maps)
    assert files(tmp_path) == before


@pytest.mark.parametrize("changed", [False, True])
def test_extra_files_and_attrs_of_an_element_stay(store, changed):
    groups = ["tables", "tables/table", "shapes/spots", "labels/cell_types"]
    for group in groups:
        (store / group / "notes.txt").write_text("mine")
        zarr.open_group(store / group, use_consolidated=False).attrs["curator"] = "Ada"
    sdata = sd.read_zarr(store)
    sdata.attrs["saved"] = True
    if changed:
        sdata["table"].obs["new"] = sdata["spots"]["new"] = 1
        map_types(sdata, ["right", "left"])
    sf.io.save(sdata)
    assert ("new" in sd.read_zarr(store)["table"].obs) == changed
    for group in groups:
        assert (store / group / "notes.txt").read_text() == "mine"
        assert zarr.open_group(store / group).attrs["curator"] == "Ada"


def test_a_store_that_was_just_read_has_nothing_to_save(tmp_path):
    sdata = with_nuclei()
    sf.tl.ssam(sdata, **WINDOWS)
    sf.tl.annotate(sdata, signatures=reference())
    sf.tl.domains(sdata, **WINDOWS)
    sf.tl.sparcle(sdata, cells_key="nuclei")
    sf.tl.label_cells(sdata, table_key="sparcle_table")
    sdata["sparcle_table"].raw = sdata["sparcle_table"].copy()
    sdata["sparcle_table"].uns["mine"] = {"list": [1, 2], "words": ["a"], "none": None, "flag": True, "empty": {}}
    sdata["sparcle_table"].obs["gaps"] = pd.array([None, *range(sdata["sparcle_table"].n_obs - 1)], "Int64")
    sdata.attrs["mine"] = {"pair": (1, 2.5)}
    sf.io.save(sdata, tmp_path / "s.zarr")
    before = files(tmp_path)
    for one in (sdata, sd.read_zarr(tmp_path / "s.zarr")):
        sf.io.save(one)
        assert files(tmp_path) == before


def test_only_stores_and_free_paths_are_written(store, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "thesis.tex").write_text("years of work")
    zarr.create_group(tmp_path / "image.zarr").create_array("0", shape=(2,), dtype="u1")
    before = files(tmp_path)
    for path in ("papers", "papers/thesis.tex", "image.zarr", "slide.zarr/inner.zarr"):
        with pytest.raises(ValueError, match="Choose another path"):
            sf.io.save(tissue(), tmp_path / path, overwrite=True)
    assert files(tmp_path) == before
    (tmp_path / "empty").mkdir()
    for path in ("empty", "new/deep.zarr"):
        sf.io.save(tissue(), tmp_path / path)
        assert len(sd.read_zarr(tmp_path / path)["transcripts"]) == 3000


def test_full_disk_leaves_store_and_object(store, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = files(store)
    sdata = sd.read_zarr(store)
    map_types(sdata, ["right", "left"])
    for owner, name in ((zarr.storage.LocalStore, "set"), (zarr, "consolidate_metadata"), (os, "fsync")):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(owner, name, no_space)
            sf.io.save(sdata)
        assert files(store) == before
    sf.io.save(sdata)
    assert state(store) == 2


KILLED_SAVES = """
import os, shutil, signal, sys
import spatialdata as sd, spotfield as sf
from spotfield.io import _save

template, donor, *cases = sys.argv[1:]
for case in cases:
    steps = [step.split("-") for step in os.path.basename(case).split("+")]
    awaited = [event for event, times in steps for _ in range(int(times))]
    shutil.copytree(template, case)
    if (child := os.fork()) == 0:
        def kill_at(event, _):
            if awaited and event == awaited[0] and awaited.pop(0) and not awaited:
                os.kill(os.getpid(), signal.SIGKILL)
        sdata, new = sd.read_zarr(case, selection=("points",)), sd.read_zarr(donor, selection=("labels", "tables"))
        for name in ("cell_types", "cell_types_table"):
            sdata[name] = new[name]
        sys.addaudithook(kill_at)
        sf.io.save(sdata, overwrite=True)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_kill_at_any_stage_leaves_the_old_or_the_new_state(template, store, tmp_path):
    donor = sd.read_zarr(store)
    map_types(donor, ["right", "left"])
    sf.io.save(donor)
    # While writing, while linking, just before the swap, and while the old state is being removed.
    expected = {"os.rename-8": 1, "os.link-5": 1, "ctypes.dlopen-1": 1, "ctypes.dlopen-1+os.remove-9": 2}
    cases = [tmp_path / name for name in expected]
    done = subprocess.run([sys.executable, "-c", KILLED_SAVES, template, store, *cases], capture_output=True, text=True)
    assert done.stdout.split() == [str(-signal.SIGKILL)] * len(cases), done.stderr
    assert {case.name: state(case) for case in cases} == expected
    sf.io.save(sd.read_zarr(cases[0], selection=("points",)))
    assert not (tmp_path / f".{cases[0].name}.new").exists()


def test_the_lock_outlives_every_save(tmp_path):
    """A process that opened the lock's file during one save must still shut out the next."""
    path = tmp_path / "s.zarr"
    sf.io.save(sd.SpatialData(), path)
    inode = (tmp_path / ".s.zarr.lock").stat().st_ino
    with _swap.workspace(path) as new:
        new.mkdir()
        with pytest.raises(RuntimeError, match="Another process"):
            sf.io.save(tissue(), path)
        assert new.exists()
    assert (tmp_path / ".s.zarr.lock").stat().st_ino == inode


RIVALS = """
import os, sys
from pathlib import Path
from spotfield.io._swap import swap_in, workspace

target, child = Path(sys.argv[1]), os.fork()
for _ in range(2000):
    while True:
        try:
            with workspace(target) as new:
                new.mkdir()
                (new / "count").write_text(str(int((target / "count").read_text()) + 1))
                swap_in(new, target)
            break
        except RuntimeError:
            pass
if child:
    os.waitpid(child, 0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_two_processes_that_retry_lose_no_turn(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/count").write_text("0")
    subprocess.run([sys.executable, "-c", RIVALS, tmp_path / "store"], check=True)
    assert (tmp_path / "store/count").read_text() == "4000"


@pytest.mark.skipif(sys.platform == "win32", reason="links")
@pytest.mark.parametrize("linked", ["images/stain", "images", "labels"])
def test_relative_links_stay_and_what_they_share_is_never_written(store, linked):
    shared = (store / linked).rename(store.with_name("shared"))
    (store / linked).symlink_to(os.path.relpath(shared, (store / linked).parent))
    before, sdata = files(shared), sd.read_zarr(store)
    sdata.attrs["note"] = "anything"
    sf.io.save(sdata)
    assert (store / linked).is_symlink()
    map_types(sdata, ["right", "left"])
    sf.io.save(sdata)
    assert (state(store), names(sd.read_zarr(store)), files(shared)) == (2, names(sdata), before)
    assert (store / ("labels/masks" if linked == "labels" else "images/stain")).resolve().is_relative_to(shared)

    away, before = shared.rename(shared.with_name("away")), files(store)
    other = sd.read_zarr(store, selection=("shapes",))
    other.attrs["more"] = 1
    with pytest.raises(ValueError, match="leads nowhere"):
        sf.io.save(other)
    assert files(store) == before
    assert away.exists()


def rewrite(sdata, name):
    sdata.delete_element_from_disk(name)
    sdata.write_element(name)


@pytest.mark.parametrize("is_listed", [False, True])
def test_what_another_writer_stored_is_never_undone(store, is_listed):
    if is_listed:
        sdata = sd.read_zarr(store)
        sdata.attrs["saved"] = True
        sf.io.save(sdata)
    first, second = sd.read_zarr(store), sd.read_zarr(store)
    first["table"].X[0, 0] = 7
    rewrite(first, "table")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'table'.*may have changed"):
            sf.io.save(second)
        second["table"].obs["other"] = 2
    del second["table"]
    sf.io.save(second)
    first["table"].obs["more"] = 1
    sf.io.save(first)
    table = sd.read_zarr(store)["table"]
    assert (table.X[0, 0], list(table.obs)) == (7, ["more"])


def test_any_edit_is_saved_to_a_store_that_is_older_than_the_process(store):
    for file in store.rglob("*"):
        os.utime(file, (1e9, 1e9))
    sdata = sd.read_zarr(store)
    sdata["table"].X *= 3
    sdata["masks"] = sd.models.Labels2DModel.parse(np.ones((4, 4), np.uint8), dims=("y", "x"))
    sdata.attrs["owner"] = "Grace"
    sf.io.save(sdata)
    stored = sd.read_zarr(store)
    assert (stored["table"].X.sum(), int(stored["masks"].sum()), stored.attrs["owner"]) == (6, 16, "Grace")


def test_a_step_after_write_is_saved_whatever_list_the_store_was_given(tmp_path):
    sdata = tissue()
    sf.pp.density(sdata, bandwidth=3)
    map_types(sdata, ["left", "right"])
    sf.io.save(sdata, tmp_path / "a.zarr")
    map_types(sdata, ["right", "left"])
    for number, reads in enumerate((True, False)):
        sdata.write(path := tmp_path / f"{number}.zarr")
        other = sd.read_zarr(path) if reads else sdata
        map_types(other, ["left", "right"])
        sf.io.save(other)
        assert state(path) == 1


@pytest.mark.parametrize("edit", ["missing", "fields"])
def test_edits_that_leave_the_values_texts_alike_are_saved(tmp_path, edit):
    table = anndata.AnnData(np.eye(2), uns={"ranks": np.rec.fromrecords([(1.0, 2.0)], names="a,b")})
    table.obs["note"] = pd.array(["nan", "<NA>"], "string")
    sdata = sd.SpatialData(tables={"table": table})
    with anndata.settings.override(allow_write_nullable_strings=True):
        sf.io.save(sdata, tmp_path / "s.zarr")
        if edit == "missing":
            table.obs["note"] = pd.array(["nan", None], "string")
        else:
            table.uns["ranks"] = np.rec.fromrecords([(1.0, 2.0)], names="c,d")
        sf.io.save(sdata)
    stored = sd.read_zarr(tmp_path / "s.zarr")["table"]
    assert stored.obs["note"].isna().sum() == (edit == "missing")
    assert stored.uns["ranks"].dtype.names == table.uns["ranks"].dtype.names


def test_a_swap_cut_between_two_renames_is_undone(store):
    (store.parent / ".slide.zarr.saving").mkdir()
    store.rename(store.parent / ".slide.zarr.saving" / "previous")
    sf.io.save(sd.SpatialData(), store)
    assert state(store) == 1


def test_what_a_failed_write_element_left_is_not_listed(store):
    zarr.open_group(store, use_consolidated=False)["images"].create_group("partial")
    sf.io.save(sd.read_zarr(store))
    assert "partial" not in sd.read_zarr(store)


def test_large_field_is_stored_as_its_parameters(tmp_path, monkeypatch):
    sdata, path = tissue(), tmp_path / "s.zarr"
    sf.pp.vector_field(sdata, bandwidth=4)
    sf.io.save(sdata, path)
    assert "vector_field" in sd.read_zarr(path)
    monkeypatch.setattr(_save, "_LARGE_FIELD_BYTES", 1000)
    sf.pp.vector_field(sdata, bandwidth=2, pixel_size=2)
    expected = sdata["vector_field"].to_numpy()
    sf.io.save(sdata)
    np.testing.assert_array_equal(sdata["vector_field"], expected)
    reopened = sd.read_zarr(path)
    assert "vector_field" not in reopened
    sf.pp.vector_field(reopened)
    np.testing.assert_array_equal(reopened["vector_field"], expected)
    sf.io.save(reopened, vector_field=True)
    np.testing.assert_array_equal(sd.read_zarr(path)["vector_field"], expected)


@pytest.mark.filterwarnings("ignore")
def test_a_zarr_2_store_stays_one(tmp_path):
    path = tmp_path / "old.zarr"
    tissue().write(path, sdata_formats=SpatialDataContainerFormatV01())
    sdata = sd.read_zarr(path)
    sf.pp.density(sdata, bandwidth=3)
    for order, label in ((["left", "right"], 1), (["right", "left"], 2)):
        map_types(sdata, order)
        sf.io.save(sdata)
        assert state(path) == label
    assert not list(path.rglob("zarr.json"))
