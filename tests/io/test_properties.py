"""Seeded: a table in any dialect reads back equal, and damaged bytes give one clear error."""

import bz2
import csv
import gzip
import io
import time
import tracemalloc

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import shapely
import tifffile
from anndata import AnnData
from helpers import as_sdata, scattered
from PIL import Image
from vendor_files import write_gef, write_merscope_cells, write_xenium_masks

import spotfield as sf

NAMES = ["NA", "1", "007", "HBA1/2", "a,b", "L2;3", "Müller", "naïve T", "µ", 'x"y', "T–cell"]
WIDE_NAMES = ["γδ T", "肝细胞"]
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress}


def saved(table, folder, rng):
    """In a dialect drawn at random. Numbers are written here, and not by the library that reads them."""
    decimal, between = [(".", ""), (".", ""), (",", ""), (",", "."), (".", ","), (",", "\xa0")][rng.integers(6)]

    def spelled(value):
        is_number = not isinstance(value, str)
        return f"{value:_.2f}".replace(".", decimal).replace("_", between) if is_number else value

    text = io.StringIO(newline="")
    style = {"delimiter": rng.choice(list(",;\t|")), "lineterminator": rng.choice(["\n", "\r\n", "\r"])}
    writer = csv.writer(text, quoting=[csv.QUOTE_MINIMAL, csv.QUOTE_ALL][rng.integers(2)], **style)
    if rng.random() < 0.3:
        writer.writerows([["Run 7"], []])
    writer.writerow(table.columns)
    for row in table.itertuples(index=False):
        writer.writerow(map(spelled, row))
        if rng.random() < 0.02:
            writer.writerow([""] * len(row))
    is_wide = any(name in text.getvalue() for name in WIDE_NAMES)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", *["cp1252"] * (not is_wide)])
    suffix = rng.choice(list(PACKERS))
    path = folder / f"table.txt{suffix}"
    path.write_bytes(PACKERS[suffix](text.getvalue().encode(encoding)))
    return path


def some_names(rng):
    return [*NAMES, *WIDE_NAMES[: rng.integers(2) * 2]]


@pytest.mark.parametrize("seed", range(40))
def test_transcripts_read_back_equal(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = scattered(rng.integers(2, 300), (-500, 0), (9000, 3000), some_names(rng), seed).round(2)
    table = table.assign(cell_id=[f"c{i}" for i in table.index // 3])
    found = sf.io.read_transcripts(saved(table[rng.permutation(table.columns)], tmp_path, rng))["transcripts"].compute()
    assert found[list(table.columns)].to_numpy().tolist() == table.to_numpy().tolist()


@pytest.mark.parametrize("seed", range(20))
def test_signatures_read_back_equal(tmp_path, seed):
    rng = np.random.default_rng(seed)
    types, genes = rng.permutation(some_names(rng)).tolist(), [f"Gene{i}" for i in range(6)]
    means = pd.DataFrame(rng.lognormal(4, 3, (len(types), 6)).round(2), types, genes)
    means = means.T if seed % 2 else means
    found = sf.io.read_signatures(saved(means.reset_index(names="name"), tmp_path, rng))
    assert found.to_dict() == means.to_dict()


@pytest.mark.parametrize("seed", range(20))
def test_outlines_read_back_equal(tmp_path, seed):
    rng = np.random.default_rng(seed)
    discs = shapely.buffer(shapely.points(rng.uniform(0, 3000, (len(NAMES), 2))), 5, quad_segs=2)
    xy, owner = shapely.get_coordinates(discs, return_index=True)
    table = pd.DataFrame({"cell_id": np.array(NAMES)[owner], "vertex_x": xy[:, 0], "vertex_y": xy[:, 1]}).round(2)
    sdata = as_sdata(scattered(5, (0, 0), (3000, 3000)))
    sf.io.read_cells(sdata, saved(table, tmp_path, rng))
    assert list(sdata["cells"].index) == NAMES
    np.testing.assert_array_equal(shapely.get_coordinates(sdata["cells"].geometry), table[["vertex_x", "vertex_y"]])


def test_a_long_file_is_cut_within_a_character(tmp_path, monkeypatch):
    path = tmp_path / "t.csv"
    path.write_text("x,y,gene\n" + "1.5,2.5,肝细胞\n" * 50, "utf-8")
    for size in range(100, 120):
        monkeypatch.setattr("spotfield.io._text._BLOCK_BYTES", size)
        assert sf.io.read_transcripts(path)["transcripts"].compute()["gene"].tolist() == ["肝细胞"] * 50


SPOTS = scattered(150, (0, 0), (60, 60))
MASK = np.kron(np.arange(36, dtype=np.uint16).reshape(6, 6), np.ones((8, 8), np.uint16))
BOXES = gpd.GeoDataFrame({"cell_id": range(5)}, geometry=[shapely.box(10 * i, 0, 10 * i + 8, 8) for i in range(5)])
MEANS = pd.DataFrame(np.arange(12.0).reshape(3, 4), list("ABC"), list("abcd"))


def transcripts(path):
    sf.io.read_transcripts(path, microns_per_unit=1)["transcripts"].compute()


def cells(path):
    sf.io.read_cells(sdata := as_sdata(SPOTS), path)
    np.asarray(sdata["cells"])


FILES = {
    "t.csv": (transcripts, SPOTS.to_csv),
    "t.csv.gz": (transcripts, SPOTS.to_csv),
    "utf16.csv": (transcripts, lambda path: SPOTS.to_csv(path, encoding="utf-16")),
    "t.parquet": (transcripts, SPOTS.to_parquet),
    "t.gef": (transcripts, lambda path: write_gef(path, SPOTS.assign(count=1))),
    "c.geojson": (cells, lambda path: path.write_text(BOXES.to_json())),
    "c.parquet": (cells, BOXES.to_parquet),
    "wkt.csv": (cells, BOXES.to_csv),
    "vertices.csv": (cells, BOXES.set_index("cell_id").get_coordinates().to_csv),
    "c.hdf5": (cells, lambda path: write_merscope_cells(path, BOXES.geometry)),
    "c.tif": (cells, lambda path: tifffile.imwrite(path, MASK, compression="zlib")),
    "c.png": (cells, Image.fromarray(MASK).save),
    "c.npy": (cells, lambda path: np.save(path, MASK)),
    "c.npz": (cells, lambda path: np.savez_compressed(path, MASK)),
    "cells.zarr.zip": (cells, lambda path: write_xenium_masks(path, MASK, MASK, np.arange(35))),
    "means.csv": (sf.io.read_signatures, MEANS.to_csv),
    "means.h5ad": (sf.io.read_signatures, AnnData(MEANS).write_h5ad),
}


def damaged(data, rng):
    """The bytes, and whether they are surely past reading."""
    yield b"", True
    yield rng.bytes(len(data)), True
    yield bytes(len(data)), True
    for _ in range(3):
        at = rng.integers(len(data))
        yield data[:at], False
        yield data[:at] + rng.bytes(8) + data[at + 8 :], False


@pytest.mark.parametrize("name", FILES)
def test_damaged_bytes_give_one_clear_error(tmp_path, name, seed=0):
    """Damage that leaves a valid file cannot be seen."""
    (read, write), path = FILES[name], tmp_path / name
    write(path)
    read(path)
    for data, is_lost in damaged(path.read_bytes(), np.random.default_rng(seed)):
        path.write_bytes(data)
        start, message = time.process_time(), None
        tracemalloc.start()
        try:
            read(path)
        except ValueError as error:
            assert type(error) is ValueError
            message = str(error)
        finally:
            peak = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes()
            tracemalloc.stop()
        assert time.process_time() - start < 5
        assert peak < 200e6
        assert message is not None or not is_lost
        assert message is None or (name in message and "\n" not in message and len(message) < 1500)
