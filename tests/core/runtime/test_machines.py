"""The limits and habits of Macs and containers."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numba
import numpy as np
import pytest
import spatialdata as sd
from helpers import as_sdata, scattered
from objects import WINDOWS, analysed, assert_same

import spotfield as sf
from spotfield._core.runtime import kernels, threads
from spotfield._core.runtime.spool import Spool, unspool
from spotfield._core.runtime.tasks import run, task


@pytest.fixture
def few_files():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_spilled_values_hold_no_file_open(few_files):
    spool, arrays = Spool(0), [np.arange(number, dtype=np.uint8) for number in range(300)]
    mapped = [unspool(spool.put({"odd": one, "wide": one * 0.5}, 1)) for one in arrays]
    np.testing.assert_equal(mapped, [{"odd": one, "wide": one * 0.5} for one in arrays])


def test_sixteen_threads_on_spilled_molecules(few_files, monkeypatch):
    rows = scattered(60_000, (0, 0), (4000, 4000))
    sf.pp.density(plain := as_sdata(rows), bandwidth=8, pixel_size=4, microns_per_unit=1)
    monkeypatch.setattr(sf.settings, "memory_budget", 0)
    monkeypatch.setattr(sf.settings, "tile_size", 128)
    with ThreadPoolExecutor(16) as pool, dask.config.set(pool=pool):
        sf.pp.density(spilled := as_sdata(rows, npartitions=4), bandwidth=8, pixel_size=4, microns_per_unit=1)
    assert_same(spilled, plain, ["density"])


def test_kernels_compile_where_no_folder_can_hold_their_cache(tmp_path, monkeypatch):
    # Plain files stand where numba would make its folders, which stops root too.
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    for name in ("HOME", "XDG_CACHE_HOME", "USERPROFILE"):
        monkeypatch.setenv(name, os.fspath(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (source := tmp_path / "module.py").write_text("def twice(x): return 2 * x")
    exec(compile(source.read_text(), source, "exec"), scope := {"__name__": __name__})
    assert kernels.kernel(scope["twice"])(21) == 42


def test_accelerate_is_serial_in_every_thread_and_left_as_it_was(monkeypatch):
    class Accelerate(threading.local):
        mode = 0

        def BLASGetThreading(self):
            return self.mode

        def BLASSetThreading(self, mode):
            self.mode = mode

    library = Accelerate()
    monkeypatch.setattr(threads, "_accelerate", lambda: library)
    with threads.serial_blas():
        assert [library.mode, *run([task(library.BLASGetThreading) for _ in range(4)])] == [1] * 5
    assert library.mode == 0


def test_finder_s_files_change_nothing_in_a_store(tmp_path):
    def litter(folder):
        for entry in [folder, *folder.rglob("*")]:
            if not entry.name.startswith((".", "part.")):
                (entry.parent / f"._{entry.name}").write_bytes(b"\0\5\26\7")
            if entry.is_dir():
                (entry / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")

    (path := tmp_path / "slide.zarr").mkdir()
    litter(path)
    sf.io.save(sdata := analysed(), path)
    litter(path)
    sf.tl.domains(sdata, **{**WINDOWS, "n_domains": 3})
    sf.io.save(sdata)
    litter(path)
    reopened = sd.read_zarr(path)
    sf.tl.domains(reopened, **WINDOWS)
    sf.io.save(reopened)
    assert_same(sd.read_zarr(path), analysed())
