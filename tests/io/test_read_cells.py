"""One segmentation, saved as each segmenter saves it."""

import gzip
import json
import pickle

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from helpers import as_sdata
from objects import refused
from PIL import Image
from spatialdata.transformations import Scale
from vendor_files import write_merscope_cells, write_xenium_masks

import spotfield as sf

CORNERS = np.array([(x, y) for y in (2, 14, 26) for x in (2, 14, 26, 38)], float)
IDS = [f"c{i}" for i in range(12)]
BOXES = gpd.GeoSeries(shapely.box(*CORNERS.T, *(CORNERS + 8).T), index=IDS)
CELLS = gpd.GeoDataFrame(geometry=BOXES)
VERTICES = BOXES.get_coordinates()
INNER = BOXES.buffer(-1).get_coordinates()
# Cell i holds i + 5 molecules near its centre.
OWNERS = np.repeat(np.arange(12), np.arange(12) + 5)
SPOTS = pd.DataFrame(CORNERS[OWNERS] + np.random.default_rng(0).uniform(3, 5, (len(OWNERS), 2)), columns=["x", "y"])
SPOTS = SPOTS.assign(z=np.arange(len(OWNERS)) % 7, gene="a")
MASK = np.zeros((144, 192), np.uint16)  # In pixels of 0.25 µm.
for label, (left, top) in enumerate((4 * CORNERS).astype(int), 1):
    MASK[top : top + 32, left : left + 32] = label


@pytest.fixture
def sdata(tmp_path):
    SPOTS.to_csv(tmp_path / "spots.csv", index=False)
    return sf.io.read_transcripts(tmp_path / "spots.csv")


def totals(sdata):
    sf.pp.count_transcripts(sdata, cells_key="cells")
    return sdata["counts_table"].to_df()["a"].to_dict()


def right(ids):
    return dict(zip(map(str, ids), range(5, 17), strict=True))


def as_json(content):
    return lambda path: path.write_bytes(
        (gzip.compress if path.suffix == ".gz" else bytes)(json.dumps(content).encode())
    )


def features(**members):
    return [{"type": "Feature", "geometry": box.__geo_interface__, **members} for box in BOXES]


NAMED = [one | {"properties": {"cell": name}} for one, name in zip(features(), IDS, strict=True)]
LINE = {"properties": {"cell": "thin"}, "geometry": {"type": "Polygon", "coordinates": [[[1, 1], [2, 2]]]}}
CENTRES = pd.DataFrame(CORNERS + 4, IDS, ["x", "y"])
OUTLINE_FILES = {
    "proseg.geojson.gz": (as_json({"features": NAMED}), IDS),
    "baysor.json": (as_json({"geometries": [one["geometry"] | one["properties"] for one in [*NAMED, LINE]]}), IDS),
    "qupath.geojson": (as_json(features(id="PathCellObject", properties={"classification": {"name": "T"}})), range(12)),
    "classes.geojson": (as_json(features(properties={"name": "T"})), range(12)),
    "named_index.parquet": (CELLS.rename_axis("barcode").to_parquet, IDS),
    "index.parquet": (CELLS.to_parquet, IDS),
    "index.geojson": (lambda path: path.write_text(CELLS.reset_index().to_json(drop_id=True)), IDS),
    "wkt.csv": (CELLS.to_csv, IDS),
    "wkb.parquet": (CELLS.to_wkb().to_parquet, IDS),
    "lines.wkt": (lambda path: path.write_text("\n".join(BOXES.to_wkt())), range(12)),
    "vertex_index.parquet": (VERTICES.to_parquet, IDS),
    "vertex_index.csv": (VERTICES.to_csv, IDS),
    "planes_by_cell.csv": (pd.concat([VERTICES, INNER]).sort_index(kind="stable").loc[IDS].to_csv, IDS),
    "two_planes.csv": (pd.concat([VERTICES, INNER]).rename_axis("poly_ID").to_csv, IDS),
    "feature_data_0.hdf5": (lambda path: write_merscope_cells(path, BOXES), IDS),
    "centres.csv": (pd.concat([CENTRES, CENTRES.sum().to_frame("Total").T]).rename_axis("cell_id").to_csv, IDS),
    "centroids.parquet": (CENTRES.add_suffix("_centroid").assign(cell_area=40.0, kind="T").to_parquet, IDS),
    "circles.parquet": (gpd.GeoDataFrame({"radius": 2.0}, IDS, geometry=BOXES.centroid).to_parquet, IDS),
}


@pytest.mark.parametrize("name", OUTLINE_FILES)
def test_outline_files(sdata, tmp_path, name):
    write, ids = OUTLINE_FILES[name]
    write(tmp_path / name)
    sf.io.read_cells(sdata, tmp_path / name)
    assert totals(sdata) == right(ids)
    if "radius" in sdata["cells"]:
        radius = {"centres.csv": 3, "centroids.parquet": np.sqrt(40 / np.pi), "circles.parquet": 2}[name]
        np.testing.assert_allclose(sdata["cells"]["radius"], radius)
    else:
        assert sdata["cells"].area.tolist() == [64] * 12


def test_a_folder_of_merscope_files(sdata, tmp_path):
    (folder := tmp_path / "cell_boundaries").mkdir()
    write_merscope_cells(folder / "feature_data_0.hdf5", BOXES[:5])
    write_merscope_cells(folder / "feature_data_1.hdf5", BOXES[5:])
    (folder / "._feature_data_0.hdf5").write_bytes(b"\0\5\x16\7")
    sf.io.read_cells(sdata, folder)
    assert totals(sdata) == right(IDS)


def test_columns_can_be_named(sdata, tmp_path):
    path = tmp_path / "odd.csv"
    VERTICES.set_axis(["u", "v"], axis=1).rename_axis("nucleus").to_csv(path)
    with refused(sdata, "`x_column` and `y_column`"):
        sf.io.read_cells(sdata, path)
    with refused(sdata, "`id_column`.*`radius`"):
        sf.io.read_cells(sdata, path, x_column="u", y_column="v")
    sf.io.read_cells(sdata, path, x_column="u", y_column="v", id_column="nucleus")
    assert totals(sdata) == right(IDS)
    pd.DataFrame({"shape": BOXES.to_wkt()}).to_csv(path)
    sf.io.read_cells(sdata, path, geometry_column="shape", key_added="named")
    assert sdata["named"].geometry.geom_equals(BOXES).all()
    (CENTRES * 2).assign(kind="T").to_csv(path, index=False)
    sf.io.read_cells(sdata, path, radius=2.5, microns_per_unit=0.5, key_added="discs")
    assert sdata["discs"].get_coordinates().assign(r=sdata["discs"]["radius"]).to_numpy().tolist() == [
        [x + 4, y + 4, 2.5] for x, y in CORNERS
    ]


def two_channels(path):
    tifffile.imwrite(path, np.stack([MASK[::-1], MASK]), imagej=True, metadata={"axes": "CYX"})


@pytest.mark.parametrize(
    ("name", "write", "mask"),
    [
        ("cp_masks.png", Image.fromarray(MASK).save, None),
        ("dense.npz", lambda path: np.savez(path, MASK), None),
        ("g4x.npz", lambda path: np.savez(path, nuclei_exp=MASK[::-1], nuclei=MASK), None),
        ("g4x.npz", lambda path: np.savez(path, nuclei_exp=MASK, nuclei=MASK[::-1]), "nuclei_exp"),
        ("channels.tif", two_channels, 1),
        ("planes.npy", lambda path: np.save(path, np.stack([MASK] * 7)), None),
    ],
)
def test_label_images(sdata, tmp_path, name, write, mask):
    write(tmp_path / name)
    sf.io.read_cells(sdata, tmp_path / name, microns_per_unit=0.25, mask=mask)
    assert totals(sdata) == right(range(1, 13))


def test_channels_are_not_taken_for_planes(sdata, tmp_path):
    two_channels(tmp_path / "c.tif")
    with refused(sdata, r"channels \[0, 1\].*`mask`"):
        sf.io.read_cells(sdata, tmp_path / "c.tif", microns_per_unit=0.25)


@pytest.mark.parametrize("mask", ["cells", "nuclei"])
def test_xenium_masks_have_their_scale_and_ids(sdata, tmp_path, mask):
    path = tmp_path / "cells.zarr.zip"
    write_xenium_masks(path, MASK, np.where(MASK, 13 - MASK, 0), np.arange(12)[::-1].copy())
    sf.io.read_cells(sdata, path, mask=mask)
    assert totals(sdata) == right(f"aaaaaa{letter}b-1" for letter in "abcdefghijkl")
    lazy = pickle.loads(pickle.dumps(sdata["cells"].data))
    sf.io.save(sdata, tmp_path / "s.zarr")
    path.unlink()
    assert sdata["cells"].max() == 12
    with pytest.raises(ValueError, match="is gone"):
        lazy.compute()


@pytest.mark.parametrize("name", ["c.parquet", "c.npy"])
def test_cells_in_pixels_are_refused(sdata, tmp_path, name):
    gpd.GeoDataFrame(geometry=BOXES.scale(8, 8, origin=(0, 0))).to_parquet(tmp_path / "c.parquet")
    np.save(tmp_path / "c.npy", MASK.repeat(2, 0).repeat(2, 1))
    with refused(sdata, "72 µm across.*`microns_per_unit`"):
        sf.io.read_cells(sdata, tmp_path / name)
    sf.io.read_cells(sdata, tmp_path / name, microns_per_unit=1 / 8)
    assert list(totals(sdata).values()) == list(range(5, 17))


def test_cells_follow_points_that_came_from_no_file(tmp_path):
    sdata = as_sdata(SPOTS, transformations={"region": Scale([4, 4], ("x", "y"))})
    np.save(tmp_path / "c.npy", MASK)
    sf.io.read_cells(sdata, tmp_path / "c.npy", microns_per_unit=0.25)
    assert sdata.coordinate_systems == ["region"]
    assert totals(sdata) == right(range(1, 13))
