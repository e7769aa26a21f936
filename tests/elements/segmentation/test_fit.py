"""Whether a segmentation belongs to the molecules."""

import re

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from helpers import as_sdata
from objects import refused
from scipy import sparse
from spatialdata.models import Labels2DModel, Labels3DModel, ShapesModel
from spatialdata.transformations import Affine, Scale, Translation, set_transformation

import spotfield as sf

SIDE = 160
RNG = np.random.default_rng(0)
PLACES = RNG.uniform(5, SIDE - 5, (400, 2))
# Of two places within 9 µm, the later one goes.
CENTRES = PLACES[~np.triu(np.linalg.norm(PLACES[:, None] - PLACES, axis=2) < 9, 1).any(axis=0)]
CELL = np.repeat(np.arange(len(CENTRES)), 80)
OFFSETS = RNG.normal(0, 2.5, (len(CELL), 2))
ROWS = pd.DataFrame(CENTRES[CELL] + OFFSETS, columns=["x", "y"]).assign(
    z=RNG.integers(7, size=len(CELL)) + 0.5, gene=RNG.choice(list("abc"), len(CELL))
)
NUCLEI = shapely.buffer(shapely.points(CENTRES), 3, quad_segs=4)


def shapes(geometries, **options):
    return ShapesModel.parse(gpd.GeoDataFrame(geometry=list(geometries), **options))


def circles(centres, radius):
    return ShapesModel.parse(np.asarray(centres, float), geometry=0, radius=radius)


def mask(radius=3):
    distance = np.linalg.norm(np.indices((SIDE, SIDE)).T[:, :, None] + 0.5 - CENTRES, axis=-1)
    return np.where(distance.min(axis=2) < radius, distance.argmin(axis=2) + 1, 0).astype(np.uint16)


def beside(cells, rows=ROWS):
    sdata = as_sdata(rows)
    sdata["cells"] = cells
    return sdata


def place(sdata, matrix):
    set_transformation(sdata["cells"], Affine([*matrix, [0, 0, 1]], ("x", "y"), ("x", "y")))


FORMS = {
    "polygons": lambda: shapes(NUCLEI),
    "circles": lambda: circles(CENTRES, 3.0),
    "labels": lambda: Labels2DModel.parse(mask(), dims=("y", "x")),
    "stack": lambda: Labels3DModel.parse(np.stack([mask()] * 7), dims=("z", "y", "x")),
}
MISPLACED = {
    r"a scale of 0\.2(4[89]|5[:01])": [[4, 0, 0], [0, 4, 0]],
    r"with y flipped: x = x, y = -y \+ 1(59|60|61),": [[1, 0, 0], [0, -1, SIDE]],
    "with x and y swapped: x = y, y = x,": [[0, 1, 0], [1, 0, 0]],
    r"with a shift: x = x \+ (39|40|41), y = y,": [[1, 0, -40], [0, 1, 0]],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_misplaced_segmentation_is_refused_with_the_move_that_fits(form):
    sdata = beside(FORMS[form]())
    sf.pp.check_segmentation(sdata)
    for message, matrix in MISPLACED.items():
        place(sdata, matrix)
        with refused(sdata, message):
            sf.pp.count_transcripts(sdata)


@pytest.mark.parametrize("step", [sf.tl.sparcle, sf.tl.find_cells, sf.pp.check_segmentation])
def test_every_step_makes_the_check(step):
    sdata = beside(Labels2DModel.parse(mask()[::-1], dims=("y", "x")))
    with refused(sdata, "y flipped"):
        step(sdata)


def test_fields_of_view_that_are_each_flipped_in_their_place():
    sdata = as_sdata(pd.concat([ROWS, ROWS.assign(x=ROWS["x"] + SIDE), ROWS.assign(y=ROWS["y"] + SIDE)]))
    for key, shift in {"a": [0, 0], "b": [SIDE, 0], "c": [0, SIDE]}.items():
        placed = {"global": Translation(shift, ("x", "y"))}
        sdata[key] = Labels2DModel.parse(mask()[::-1], dims=("y", "x"), transformations=placed)
    with refused(sdata, "y flipped"):
        sf.pp.check_segmentation(sdata, cells_key=list("abc"))


def test_part_of_the_cells_or_of_the_molecules_fits():
    for sdata in (
        beside(shapes(NUCLEI[(CENTRES < SIDE / 2).all(axis=1)])),
        beside(shapes(NUCLEI), ROWS[(ROWS["x"] < SIDE / 2) & (ROWS["y"] < SIDE / 2)]),
    ):
        sf.pp.count_transcripts(sdata)
        rows = sdata["transcripts"].compute()
        inside = shapely.contains_xy(sdata["cells"].union_all(), rows["x"], rows["y"])
        assert sdata["counts_table"].X.sum() == inside.sum() > 500


@pytest.mark.parametrize(
    ("stack", "spacing", "message"),
    [
        ([mask()] * 7, 0.25, "planes 0 to 6, and they fall in 2 to 26"),
        ([mask()] * 7, 5.0, "planes 0 to 6, and they fall in 0 to 1"),
        ([mask(3), mask(5)], 3.5, "look like channels"),
    ],
)
def test_a_stack_must_fit_in_z(stack, spacing, message):
    scale = {"global": Scale([spacing], ("z",))}
    sdata = beside(
        Labels3DModel.parse(np.stack(stack), dims=("z", "y", "x"), transformations=scale, chunks=(2, 99, 99))
    )
    with refused(sdata, message):
        sf.pp.count_transcripts(sdata)


def test_outlines_of_two_planes_are_one_cell_or_refused():
    both = [*NUCLEI, *shapely.transform(NUCLEI, lambda xy: xy + 0.3)]
    with refused(sdata := beside(shapes(both)), "counted twice"):
        sf.pp.count_transcripts(sdata)
    sdata = beside(shapes(both, data={"cell_id": [*range(len(NUCLEI))] * 2}))
    sf.pp.count_transcripts(sdata)
    assert sdata["counts_table"].n_obs == len(NUCLEI)


def test_distant_outlines_with_one_id_are_refused():
    ordered = NUCLEI[np.argsort(CENTRES[:, 0])]
    for index, message in (np.arange(len(NUCLEI)) % (len(NUCLEI) // 2), "µm apart"), ([7] * len(NUCLEI), "µm across"):
        with refused(sdata := beside(shapes(ordered, index=index)), message):
            sf.pp.count_transcripts(sdata)


def test_pixels_with_decimals_are_told_by_the_size_of_the_segments():
    nuclear = np.linalg.norm(OFFSETS, axis=1) < 3
    sdata = as_sdata(ROWS.assign(x=ROWS["x"] / 0.12, y=ROWS["y"] / 0.12, cell_id=np.where(nuclear, CELL, -1)))
    with refused(sdata, r"look like pixels, of about 0\.1[123] µm"):
        sf.pp.count_transcripts(sdata)
    for scale in (0.12, 1):
        sf.pp.count_transcripts(sdata, microns_per_unit=scale)
        assert sdata["counts_table"].X.sum() == nuclear.sum()


def test_sopas_stores_need_no_keys():
    sdata = as_sdata(ROWS.assign(global_cell_id=np.where(np.linalg.norm(OFFSETS, axis=1) < 2, CELL + 1, 0)))
    sdata["image_patches"] = shapes([shapely.box(0, 0, SIDE, SIDE)])
    sdata.attrs["transcript_to_cell_assignment"] = ["global_cell_id", 0]
    sf.pp.count_transcripts(sdata)
    assert sdata["counts_table"].X.sum() == (np.linalg.norm(OFFSETS, axis=1) < 2).sum()
    sdata["cellpose_boundaries"], sdata["baysor_boundaries"] = shapes(NUCLEI), shapes(NUCLEI[:30])
    sdata.attrs["boundaries_shapes"] = "baysor_boundaries"
    sf.pp.count_transcripts(sdata)
    assert sdata["counts_table"].n_obs == 30


def _discs(x, y, labels):
    pixels = pd.DataFrame({"x": x, "y": y}).groupby(labels)
    return pixels.mean().to_numpy() + 0.5, np.sqrt(pixels.size().to_numpy() / np.pi)


def _rings(table, key, axes):
    return [shapely.Polygon(ring[axes].to_numpy()) for _, ring in table.groupby(key)]


def real_slide(folder, name):
    """Molecules in µm, and the slide's own cells."""
    if name == "ca1_iss":
        image = sparse.load_npz(folder / "label_image.coo.npz")
        centres, radii = _discs(image.col, image.row, image.data)
        return pd.read_csv(folder / "spots.csv")[["x", "y"]] / 3, circles(centres / 3, radii / 3)
    if name == "cosmx_lung":
        image = tifffile.imread(folder / "CellLabels_F003.tif")[::-1]
        centres, radii = _discs(*np.nonzero(image)[::-1], image[image > 0])
        rows = pd.read_csv(folder / "Lung12_tx_file.csv").query("fov == 3")[["x_local_px", "y_local_px"]]
        return (rows - [0, 3000]) * 0.18, circles(centres * 0.18, radii * 0.18)
    if name == "merscope_brain":
        vertices = pd.read_csv(folder / "z0_polygons.csv.gz", dtype={"poly_ID": str})
        rows = pd.read_csv(folder / "transcripts.csv.gz")[["global_x", "global_y"]]
        return rows, shapes(_rings(vertices.assign(y=-vertices["y"]), "poly_ID", ["x", "y"]))
    if name == "xenium_lung":
        outlines = _rings(pd.read_parquet(folder / "nucleus_boundaries.parquet"), "cell_id", ["vertex_x", "vertex_y"])
        return pd.read_parquet(folder / "transcripts.parquet", columns=["x_location", "y_location"]), shapes(outlines)
    rows = pd.read_parquet(folder / "transcripts.parquet", columns=["x", "y"])
    rows = rows.sample(min(len(rows), 400_000), random_state=0)
    if name == "seqfish_embryo1":
        cells = pd.read_parquet(folder / "cells.parquet")
        return rows, circles(cells[["nucleus_x", "nucleus_y"]], cells["nucleus_radius"].to_numpy())
    if name == "xenium_pancreas":
        outlines = gpd.read_parquet(folder / "nuclei.parquet").geometry[::4]
    else:
        outlines = gpd.read_parquet(folder / "cell_boundaries.parquet").geometry
    return rows, shapes(outlines)


@pytest.mark.parametrize(
    "name",
    ["ca1_iss", "cosmx_lung", "merscope_brain", "seqfish_embryo1", "xenium_breast", "xenium_lung", "xenium_pancreas"],
)
def test_real_slides_fit_their_own_cells_and_no_moved_ones(data_dir, name):
    rows, cells = real_slide(data_dir / name, name)
    rows = rows.set_axis(["x", "y"], axis=1).assign(gene="a")
    crop = rows[(rows["x"] < rows["x"].quantile(0.4)) & (rows["y"] < rows["y"].median())]
    sf.pp.check_segmentation(beside(cells, crop), microns_per_unit=1)
    sdata = beside(cells, rows)
    sf.pp.check_segmentation(sdata)
    for message, matrix in {
        "with y flipped": [[1, 0, 0], [0, -1, rows["y"].min() + rows["y"].max()]],
        "with x and y swapped": [[0, 1, 0], [1, 0, 0]],
        "with a scale": [[1 / 0.2125, 0, 0], [0, 1 / 0.2125, 0]],
    }.items():
        place(sdata, matrix)
        with pytest.raises(ValueError, match=message) as error:
            sf.pp.check_segmentation(sdata)
    assert float(re.search(r"scale of ([\d.]+)", str(error.value))[1]) == pytest.approx(0.2125, rel=0.01)


def test_the_cells_of_another_sample_are_refused(data_dir):
    rows, _ = real_slide(data_dir / "seqfish_embryo1", "seqfish_embryo1")
    _, cells = real_slide(data_dir / "seqfish_embryo3", "seqfish_embryo1")
    with pytest.raises(ValueError, match="another sample"):
        sf.pp.check_segmentation(beside(cells, rows.assign(gene="a")))
