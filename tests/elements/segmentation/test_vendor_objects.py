"""One small tissue, written as each vendor would, and read with spatialdata-io's readers."""

import inspect
import json
import shutil

import anndata
import geopandas as gpd
import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata_io
import tifffile
import zarr
from spatialdata.transformations import get_transformation

import spotfield as sf

PIXEL = 0.2125
PITCH, SIDE, COLUMNS, ROWS = 64, 52, 10, 6
GENES = ["NEGR1", "NANOG", "Sst", "Vip", "Gfap", "Plp1"]
SIGNATURES = pd.DataFrame([[9, 6, 3, 0.1, 0.1, 0.1], [0.1, 0.1, 0.1, 3, 6, 9]], ["upper", "lower"], GENES)
CORNERS = np.array([(x * PITCH + 6, y * PITCH + 6) for y in range(ROWS) for x in range(COLUMNS)])
CELLS = [shapely.box(*corner, *(corner + SIDE)) for corner in CORNERS]
# The first cell has two nuclei, so from there on the labels of nuclei and cells differ.
NUCLEUS_CELLS = np.array([0, *range(len(CELLS))])
NUCLEI = [shapely.box(8, 8, 16, 16), *(shapely.box(*(corner + 14), *(corner + 40)) for corner in CORNERS)]
READERS_PASS_DTYPE = "dtype" in inspect.signature(anndata.AnnData).parameters


def painted(boxes):
    image = np.zeros((ROWS * PITCH, COLUMNS * PITCH), np.uint32)
    for label, (left, top, right, bottom) in enumerate(shapely.bounds(boxes).astype(int), 1):
        image[top:bottom, left:right] = label
    return image


@pytest.fixture(scope="module")
def spots():
    """Molecules in pixels; `cell` counts from 1, and the gene "control" stands for the vendor's control probes."""
    rng = np.random.default_rng(0)
    xy = (rng.integers(0, [COLUMNS * PITCH, ROWS * PITCH], (9000, 2)) + rng.uniform(0.1, 0.9, (9000, 2))).round(3)
    upper, lower = (rng.choice(GENES, 9000, p=row / row.sum()) for row in SIGNATURES.to_numpy())
    genes = np.where(rng.random(9000) < 0.02, "control", np.where(xy[:, 1] < ROWS * PITCH / 2, upper, lower))
    pixels = tuple(xy.astype(int).T[::-1])
    frame = pd.DataFrame({"x": xy[:, 0], "y": xy[:, 1], "gene": genes, "z": rng.integers(0, 7, 9000)})
    frame = frame.assign(cell=painted(CELLS)[pixels].astype(int), nuclear=painted(NUCLEI)[pixels] > 0)
    return frame.sort_values("y", ignore_index=True)


def tally(spots, ids):
    used = spots[(spots["cell"] > 0) & (spots["gene"] != "control")]
    return pd.Series(1, [np.array(ids, str)[used["cell"] - 1], used["gene"]]).groupby(level=[0, 1]).sum().to_dict()


def counts(table, layer=None):
    stacked = table.to_df(layer).stack()
    return stacked[stacked > 0].to_dict()


def check_map(sdata, key, spots):
    """In "global", which is pixels here, each molecule of a cell lies on its half's type."""
    to_map = get_transformation(sdata[key]).inverse().to_affine_matrix(("x", "y"), ("x", "y"))
    inside = spots[spots["nuclear"]]
    column, row, _ = (to_map @ inside.assign(one=1)[["x", "y", "one"]].to_numpy().T).astype(int)
    names = sdata[f"{key}_table"].obs.set_index("label")["cell_type"].astype(str)
    found = names.reindex(sdata[key].to_numpy()[row, column]).to_numpy()
    assert (found == np.where(inside["y"] < ROWS * PITCH / 2, "upper", "lower")).mean() > 0.97
    assert set(sdata[f"{key}_table"].var_names) == set(GENES)


def xenium_ids(version):
    if version < "1.3":
        return list(range(1, len(CELLS) + 1))
    return ["".join(chr(97 + int(digit, 16)) for digit in f"{7 * i + 3:08x}") + "-1" for i in range(len(CELLS))]


def write_xenium(folder, spots, version):
    ids, n = xenium_ids(version), len(CELLS)
    is_old = version < "1.3"
    specs = {"pixel_size": PIXEL, "analysis_sw_version": f"xenium-{version}"}
    (folder / "experiment.xenium").write_text(json.dumps(specs))
    marker, stored_ids = (-1, ids) if is_old else (b"UNASSIGNED", [one.encode() for one in ids])
    transcripts = {
        "transcript_id": np.arange(len(spots), dtype=np.uint64) + 2**48,
        "cell_id": [[marker, *stored_ids][cell] for cell in spots["cell"]],
        "overlaps_nucleus": spots["nuclear"].astype(np.uint8),
        "feature_name": [gene.encode() for gene in spots["gene"].replace("control", "NegControlProbe_00042")],
        "x_location": np.float32(spots["x"] * PIXEL),
        "y_location": np.float32(spots["y"] * PIXEL),
        "z_location": np.float32(10.3 + spots["z"]),
        "qv": np.float32(np.where(spots.index % 10, 40, 12)),
    }
    pd.DataFrame(transcripts).to_parquet(folder / "transcripts.parquet", row_group_size=2000)

    nuclei = (NUCLEI[1:], np.arange(n)) if is_old else (NUCLEI, NUCLEUS_CELLS)
    group = zarr.create_group(folder / "cells", zarr_format=2)
    for index, (name, (boxes, cells)) in enumerate({"nucleus": nuclei, "cell": (CELLS, np.arange(n))}.items()):
        xy, owner = shapely.get_coordinates(boxes, return_index=True)
        vertices = pd.DataFrame(xy * PIXEL, columns=["vertex_x", "vertex_y"]).assign(
            cell_id=np.array(ids)[cells[owner]]
        )
        group[f"masks/{index}"] = painted(boxes)
        if not is_old:
            vertices["label_id"] = owner + 1
            group[f"polygon_sets/{index}/cell_index"] = cells
        vertices.to_parquet(folder / f"{name}_boundaries.parquet")
    group["cell_id"] = np.column_stack([7 * np.arange(n) + 3, np.ones(n)]).astype(np.uint32)
    group["cell_summary"] = np.ones((n, 1))
    group["cell_summary"].attrs["column_names"] = ["z_level"]
    shutil.make_archive(folder / "cells.zarr", "zip", folder / "cells")

    centres = pd.DataFrame((CORNERS + SIDE / 2) * PIXEL, columns=["x_centroid", "y_centroid"])
    centres.assign(cell_id=ids, cell_area=(SIDE * PIXEL) ** 2).to_parquet(folder / "cells.parquet")
    with h5py.File(folder / "cell_feature_matrix.h5", "w") as file:
        matrix = {"data": np.ones(n, np.int32), "indices": np.zeros(n, int), "indptr": np.arange(n + 1)}
        matrix |= {"shape": [len(GENES), n], "barcodes": np.array(ids).astype("S")}
        features = {"id": GENES, "name": GENES, "feature_type": ["Gene Expression"] * 6, "genome": ["mm10"] * 6}
        for name, values in (matrix | {f"features/{key}": np.array(one, "S") for key, one in features.items()}).items():
            file[f"matrix/{name}"] = values


@pytest.mark.parametrize("version", ["1.0.2", "2.0.0"])
def test_xenium(tmp_path, spots, version):
    write_xenium(tmp_path, spots, version)
    sdata = spatialdata_io.xenium(tmp_path, morphology_mip=False, morphology_focus=False, aligned_images=False)
    ids = xenium_ids(version)
    good = spots[spots.index % 10 > 0]
    for source in ({"cell_column": "cell_id"}, {"cells_key": "cell_labels"}, {"cells_key": "cell_boundaries"}):
        sf.pp.count_transcripts(sdata, **source)
        assert counts(sdata["counts_table"]) == tally(good, ids), source

    nuclear = good[good["nuclear"]]
    sf.tl.sparcle(sdata, cell_column="cell_id", nuclear_only=True)
    assert counts(sdata["sparcle_table"], "segmented") == tally(nuclear, ids)
    if version < "1.3":
        return
    for key in ("nucleus_boundaries", "nucleus_labels"):
        sf.pp.count_transcripts(sdata, cells_key=key)
        assert counts(sdata["counts_table"]) == tally(nuclear, ids), key
    sf.tl.ssam(sdata, signatures=SIGNATURES)
    check_map(sdata, "cell_types", spots)
    sf.io.save(sdata, tmp_path / "slide.zarr")
    sf.pp.count_transcripts(sdata, cell_column="cell_id")
    assert counts(sdata["counts_table"]) == tally(good, ids)
    rows = sdata["sparcle_transcripts"].compute()
    assert rows["transcript_id"].tolist() == [2**48 + i for i in range(len(spots))]
    excluded = (spots.index % 10 == 0) | (spots["gene"] == "control")
    assert (rows["sparcle_status"] == "excluded").tolist() == excluded.tolist()
    sf.io.export_cell_groups(sdata, tmp_path / "groups.csv")
    assert set(pd.read_csv(tmp_path / "groups.csv")["cell_id"]) == set(ids)


def test_merscope(tmp_path, spots):
    folder, shift = tmp_path / "slide" / "region_0", np.array([-300.0, 4000.0])
    (folder / "images").mkdir(parents=True)
    to_pixels = np.linalg.inv([[PIXEL, 0, shift[0]], [0, PIXEL, shift[1]], [0, 0, 1]])
    np.savetxt(folder / "images" / "micron_to_mosaic_pixel_transform.csv", to_pixels)
    ids = [1234567890123400001 + i for i in range(len(CELLS))]
    table = pd.DataFrame(spots[["x", "y"]].to_numpy() * PIXEL + shift, columns=["global_x", "global_y"]).assign(
        global_z=spots["z"] * 1.0,
        x=spots["x"],
        y=spots["y"],
        fov=(spots["x"] // 200).astype(int),
        gene=spots["gene"].replace("control", "Blank-7"),
        cell_id=np.array([-1, *ids])[spots["cell"]],
    )
    table.to_csv(folder / "detected_transcripts.csv")
    outlines = [shapely.MultiPolygon([shapely.transform(cell, lambda xy: xy * PIXEL + shift)]) for cell in CELLS]
    planes = {"EntityID": ids * 2, "ZIndex": np.repeat([0, 1], len(ids)), "Geometry": outlines * 2}
    gpd.GeoDataFrame(planes, geometry="Geometry").to_parquet(folder / "cell_boundaries.parquet")

    theirs = spatialdata_io.merscope(folder, mosaic_images=False, cells_table=False)
    ours = sf.io.read_transcripts(folder.parent)
    sf.io.read_cells(ours, folder / "cell_boundaries.parquet")
    for sdata, key in ((ours, "cells"), (theirs, "slide_region_0_polygons")):
        for source in ({"cell_column": "cell_id"}, {"cells_key": key}):
            sf.pp.count_transcripts(sdata, **source)
            assert counts(sdata["counts_table"]) == tally(spots, ids), source
        with pytest.raises(ValueError, match="plane index"):
            sf.pp.density(sdata, ndim=3)
    sf.tl.ssam(theirs, signatures=SIGNATURES)
    check_map(theirs, "cell_types", spots)
    sf.tl.sparcle(theirs)
    assert counts(theirs["sparcle_table"], "segmented") == tally(spots, ids)


def write_cosmx(folder, spots):
    """Two fields of view side by side, in each of which the cell ids start at 1."""
    width = COLUMNS * PITCH // 2
    fovs = 1 + CORNERS[:, 0] // width
    local_ids = pd.Series(fovs).groupby(fovs).cumcount().to_numpy() + 1
    x, y = (CORNERS + SIDE / 2).T
    cells = pd.DataFrame({"fov": fovs, "cell_ID": local_ids})
    cells.assign(**dict.fromkeys(GENES, 1)).to_csv(folder / "run_exprMat_file.csv", index=False)
    centres = {"CenterX_local_px": x % width, "CenterY_local_px": y, "CenterX_global_px": x, "CenterY_global_px": y}
    cells.assign(**centres).to_csv(folder / "run_metadata_file.csv", index=False)
    (folder / "run_fov_positions_file.csv").write_text(f"fov,x_global_px,y_global_px\n1,0,0\n2,{width},0\n")
    table = {
        "fov": 1 + (spots["x"] // width).astype(int),
        "cell_ID": np.array([0, *local_ids])[spots["cell"]],
        "x_global_px": spots["x"],
        "y_global_px": spots["y"],
        "x_local_px": spots["x"] % width,
        "y_local_px": spots["y"],
        "z": spots["z"],
        "target": spots["gene"].replace("control", "NegPrb3"),
        "CellComp": np.select([spots["nuclear"], spots["cell"] > 0], ["Nuclear", "Cytoplasm"], "0"),
    }
    pd.DataFrame(table).to_csv(folder / "run_tx_file.csv", index=False)
    (folder / "CellComposite").mkdir()
    (folder / "CellLabels").mkdir()
    for fov, image in enumerate(np.hsplit(np.uint16([0, *local_ids])[painted(CELLS)], 2), 1):
        tifffile.imwrite(folder / "CellLabels" / f"CellLabels_F00{fov}.tif", image[::-1])


@pytest.mark.parametrize("reader", ["spatialdata-io", "spotfield"])
def test_cosmx(tmp_path, spots, reader):
    write_cosmx(tmp_path, spots)
    if reader == "spotfield":
        sdata, options = sf.io.read_transcripts(tmp_path, microns_per_unit=PIXEL), {}
    elif not READERS_PASS_DTYPE:
        pytest.skip("spatialdata-io's cosmx() fails with this anndata")
    else:
        sdata, options = spatialdata_io.cosmx(tmp_path), {"points_key": ["1_points", "2_points"]}
        with pytest.raises(ValueError, match="microns_per_unit"):
            sf.tl.ssam(sdata, signatures=SIGNATURES, **options)
        options["microns_per_unit"] = PIXEL
        sf.tl.ssam(sdata, signatures=SIGNATURES, **options)
        check_map(sdata, "cell_types", spots)

    def profiles(found):
        return sorted(map(tuple, pd.Series(found).unstack(fill_value=0)[GENES].to_numpy().tolist()))

    sf.pp.count_transcripts(sdata, cell_column="cell_ID", **options)
    assert profiles(counts(sdata["counts_table"])) == profiles(tally(spots, range(len(CELLS))))
    sf.tl.sparcle(sdata, cell_column="cell_ID", nuclear_only=True, **options)
    nuclear = tally(spots[spots["nuclear"]], range(len(CELLS)))
    assert profiles(counts(sdata["sparcle_table"], "segmented")) == profiles(nuclear)
    assert len(sdata["sparcle_transcripts"]) == len(spots)
