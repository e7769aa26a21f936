import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from helpers import as_sdata, scattered
from objects import molecules, reference

import spotfield as sf
from spotfield._core.field.canvas import Canvas
from spotfield._core.runtime import simd

DEPOSIT = """
import numpy as np
from spotfield._core.field.type_channels import deposit
layer, table = np.zeros((1, 16), np.float32), np.full((1, 16), 3, np.float32)
deposit(layer, np.zeros(1, np.int32), np.zeros(1, np.uint16), np.full(1, 2, np.float32), table)
print(layer[0, 0], sum(deposit.stats.cache_hits.values()))
"""


def test_an_upgrade_of_inlined_code_reaches_cached_kernels(tmp_path):
    package = tmp_path / "spotfield"
    shutil.copytree(Path(sf.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))

    def deposited():
        return subprocess.check_output([sys.executable, "-c", DEPOSIT], cwd=tmp_path, text=True).split()

    assert deposited() == ["6.0", "0"]
    assert deposited() == ["6.0", "1"]
    with (package / "_core" / "runtime" / "simd.py").open("a") as file:
        file.write("\nmultiply_add = _ternary(lambda builder, a, b, c: builder.fadd(a, b))\n")
    assert deposited() == ["5.0", "0"]


def test_lanes_pick_their_pixels_or_those_at_the_edge():
    @numba.njit
    def picked(raster, rows, columns):
        out = np.empty(simd.LANES, np.float32)
        simd.store(out, 0, simd.pick(raster, simd.load(rows, 0), simd.load(columns, 0)))
        return out

    rng = np.random.default_rng(0)
    for shape in (1, 1), (1, 9), (7, 1), (13, 5):
        raster = rng.random(shape, np.float32)
        places = rng.uniform(-4, 16, (2, simd.LANES)).astype(np.float32)
        places[:, :2] = -1e30, 1e30
        rows, columns = (np.clip(one, 0, length - 1).astype(int) for one, length in zip(places, shape, strict=True))
        np.testing.assert_array_equal(picked(raster, *places), raster[rows, columns])


GUARD = 256


@pytest.fixture
def guarded(monkeypatch):
    """Every SIMD buffer between guards. A store changes them, and a load that matters spreads their NaN."""
    raws, allocate, usual_rows = [], simd.buffer, Canvas.rows

    def buffer(size):
        length = size + simd.SPARE
        raw = allocate(length + 2 * GUARD)[: length + 2 * GUARD]
        raw[:GUARD] = raw[-GUARD:] = np.uint32(0x7FC0BEEF).view(np.float32)
        raws.append(raw)
        return raw[GUARD:-GUARD]

    def rows(canvas, name, n_rows, channels, **options):
        # A canvas leaves itself room to grow, which would hide an overrun.
        if len(canvas._buffers.get((name, channels), ())) != n_rows * channels + simd.SPARE:
            canvas._buffers[name, channels] = buffer(n_rows * channels)
        return usual_rows(canvas, name, n_rows, channels, **options)

    def start():
        monkeypatch.setattr(Canvas, "rows", rows)
        for name, module in list(sys.modules.items()):
            if name.startswith("spotfield.") and vars(module).get("buffer") is allocate:
                monkeypatch.setattr(module, "buffer", buffer)
        return raws

    return start


@pytest.mark.parametrize("seed", range(8))
def test_vector_loads_and_stores_stay_in_their_buffers(guarded, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    ndim, n_types = 2 + seed % 2, [1, 4, 16, 17][seed // 2]
    frame = molecules(size=60, ndim=ndim)
    frame = frame[(frame.x < rng.uniform(20, 60)) & (frame.y < rng.uniform(20, 60))]
    frame = frame if seed else scattered(300, (0, 0), (3, 40), reference().columns)
    signatures = reference().sample(n_types, replace=True, random_state=seed).reset_index(drop=True).rename(index=str)
    options = {"ndim": ndim, "bandwidth": rng.uniform(1.2, 5), "pixel_size": rng.choice([0.7, 1, 2])}
    monkeypatch.setattr(sf.settings, "tile_size", int(rng.integers(17, 70)))

    def rasters():
        sdata = as_sdata(frame)
        sf.pp.vector_field(sdata, **options)
        sf.tl.map_cell_types(sdata, signatures=signatures)
        sf.tl.map_cell_types(sdata, signatures=signatures, sharpen=False, key_added="plain")
        sf.tl.map_cell_types(sdata, signatures=signatures, method="correlation", key_added="paper")
        return {name: element.to_numpy() for name, element in {**sdata.images, **sdata.labels}.items()}

    expected = rasters()
    raws = guarded()
    for name, raster in rasters().items():
        assert np.isfinite(raster).all()
        np.testing.assert_array_equal(raster, expected[name])
    assert len(raws) > 10
    for raw in raws:
        assert (np.r_[raw[:GUARD], raw[-GUARD:]].view(np.uint32) == 0x7FC0BEEF).all()
