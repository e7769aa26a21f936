import gzip
import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import shapely
import spatialdata
import tifffile
from spatialdata.transformations import get_transformation

import spotfield as sf
from spotfield.io import _pieces

ODD_GENES = ["NA", "nan", "1", "HBA1/2", "NEGR1", "007", "None", "a,b"]
CLEAN = "x,y,gene\n1.5,20.25,Sst\n300.5,4.75,NA\n50.5,600.5,Vip\n"


def write(tmp_path, text, name="table.csv"):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    data = text if isinstance(text, bytes) else text.encode()
    path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return path


def rows(path, **options):
    return sf.io.read_transcripts(path, **options)["transcripts"].compute()


def microns(sdata):
    return "".join(sdata.attrs["spotfield"]["microns"]["transcripts"])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\r\n") + ",,,\r\n",
        CLEAN.replace("Sst\n", " Sst \n\n   \n"),
        CLEAN.replace("x,y,gene", '"X (µm)","Y (µm)","Gene Name"'),
        CLEAN.replace("gene", "target"),
        "\ufeff" + CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("x,y", "x (µm),y (µm)").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("Sst", "b'Sst'"),
        "Run 7,,\nExported,2024,\n,,\n" + CLEAN,
        "# made by a script\n" + CLEAN,
        '"x" "y" "gene"\n"1" 1.5 20.25 "Sst"\n"2" 300.5 4.75 "NA"\n"3" 50.5 600.5 "Vip"\n',
    ],
)
def test_ways_of_saving_a_table_give_one_result(tmp_path, text):
    found = rows(write(tmp_path, text))[["x", "y", "gene"]]
    assert found.to_numpy().tolist() == [[1.5, 20.25, "Sst"], [300.5, 4.75, "NA"], [50.5, 600.5, "Vip"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("x,y,gene\n", "no rows"),
        ("x,y,what\n1.5,2.5,a\n", "no gene column.*gene_column"),
        ("x,y,gene\n1.5,2.5,\n", "has no values"),
        ("x,x,y,gene\n1.5,2,2.5,a\n", "more than one column"),
        ("1.5,2.5,a\n2.5,3.5,b\n", "no header"),
        ("x;y;gene\n1,234;2,500;a\n", "'1,234'.*two ways"),
        ("x;y;gene\n1,5;2;a\n2.5;3;b\n", "'1,5'.*decimal point"),
        (CLEAN + "#REF!x,1,a\n", "row 4 has '#REF!x'"),
        (CLEAN + "12.5,3", "cut short"),
        (b"PK\x03\x04\x14\x00\x06\x00" + CLEAN.encode(), "not a table of text"),
        (b"PAR1 and no more", "cut short"),
        ("x,y,gene\n" + "1,2,a\n30,40,b\n" * 100, "whole numbers.*microns_per_unit"),
        ("x_px,y_px,gene\n1.5,2,a\n30,40,b\n", "pixels"),
        ("x,y,gene\n" + "".join(f"{i / 500},{i % 7 / 9},a\n" for i in range(500)), "cannot be µm"),
        ("x,y,gene\n" + "".join(f"{i * 2000.5},{i % 7 * 1e5},a\n" for i in range(500)), "cannot be µm"),
        ("fov,x_global_px,y_global_px,z,target\n1,1.5,2.5,0,a\n", "CosMx.*0.12028"),
        ("geneID\tx\ty\tMIDCount\na\t1\t2\t3\n", "Stereo-seq.*0.5"),
        ("100\t200\t16\tSst\n1\t2\t3\tVip\n", "without a header.*0.138"),
    ],
    ids=range(19),
)
def test_bad_or_ambiguous_files_name_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        sf.io.read_transcripts(write(tmp_path, text))


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet", "one_group.parquet"])
def test_partitions_keep_every_row_and_id(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_pieces, "PIECE_ROWS", 100)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "global_x": 1e6 + rng.uniform(0, 500, 450),
            "global_y": rng.uniform(-500, 0, 450),
            "global_z": rng.integers(0, 7, 450),
            "x": rng.uniform(0, 2000, 450),
            "gene": np.sort(rng.choice(ODD_GENES, 450)),
            "cell_id": pd.array(2**62 + rng.integers(0, 50, 450), dtype="Int64"),
            "long_id": [str(10**38 + i) for i in range(450)],
            "padded": [f"{i:03}" for i in range(450)],
            "late_text": [*map(str, range(449)), "last"],
        }
    )
    table.loc[420, "cell_id"] = table.loc[3, "gene"] = table.loc[7, "global_x"] = None
    if "parquet" in name:
        table.to_parquet(tmp_path / name, row_group_size=50 if name == "t.parquet" else 1000)
    else:
        table.to_csv(tmp_path / name, index=False)
    sdata = sf.io.read_transcripts(tmp_path / name)
    points = sdata["transcripts"]
    assert points.npartitions == 5
    assert set(points["gene"].cat.categories) == set(ODD_GENES)
    assert microns(sdata) == "xy"
    assert points[["y"]].compute()["y"].tolist() == table["global_y"].tolist()
    sdata.write(tmp_path / "s.zarr")
    expected = table.rename(columns={"x": "x_input", "global_x": "x", "global_y": "y", "global_z": "z"})
    for found in (points.compute(), spatialdata.read_zarr(tmp_path / "s.zarr")["transcripts"].compute()):
        assert found.index.tolist() == list(range(450))
        for column in expected:
            assert found[column].isna().tolist() == expected[column].isna().tolist()
            assert found[column].dropna().tolist() == expected[column].dropna().tolist()


def test_xenium_folder_with_bytes(tmp_path):
    table = {
        "transcript_id": pa.array([2**63 + 1, 2**63 + 3], pa.uint64()),
        "cell_id": [b"aaaaficg-1", b"UNASSIGNED"],
        "feature_name": [b"NEGR1", b"BLANK_0001"],
        **{f"{axis}_location": np.float32([1, 20]) for axis in "xyz"},
        "qv": [40.0, 3.0],
    }
    (tmp_path / "outs").mkdir()
    pq.write_table(pa.table(table), tmp_path / "outs" / "transcripts.parquet")
    write(tmp_path, CLEAN, "outs/transcripts.csv.gz")
    sdata = sf.io.read_transcripts(tmp_path)
    found = sdata["transcripts"].compute()
    assert microns(sdata) == "xyz"
    assert found["gene"].tolist() == ["NEGR1", "BLANK_0001"]
    assert found["cell_id"].tolist() == ["aaaaficg-1", "UNASSIGNED"]
    assert found["transcript_id"].tolist() == [2**63 + 1, 2**63 + 3]
    write(tmp_path, CLEAN, "other/detected_transcripts.csv")
    with pytest.raises(ValueError, match="several transcript files"):
        sf.io.read_transcripts(tmp_path)


@pytest.mark.parametrize(
    ("text", "scale", "first", "marked"),
    [
        ("100\t200\t16\tSst\t\n1\t2\t3\tVip\t\n", None, [13.8, 27.6, 5.0], "xyz"),
        ("x,y,z,gene\n10,20,3,a\n1,2,4,b\n", 0.5, [5, 10, 3], "xy"),
        ("x,y,z,gene\n10,20,3.5,a\n1,2,4,b\n", 0.5, [5, 10, 1.75], "xyz"),
        ("x,y,z,gene\n10,20,3,a\n1,2,4,b\n", (0.5, 2, 1.5), [5, 40, 4.5], "xyz"),
        ("fov,x_global_px,y_global_px,x_local_px,y_local_px,z,target\n1,9000,20,10,20,3,a\n", 0.1, [900, 2, 3], "xy"),
        ("fov,x_global_px,y_global_px,x_local_px,y_local_px,z,target\n1,10,20,9000,20,3,a\n", 0.1, [900, 2, 3], "xy"),
    ],
)
def test_scales(tmp_path, text, scale, first, marked):
    sdata = sf.io.read_transcripts(write(tmp_path, text), microns_per_unit=scale)
    np.testing.assert_allclose(sdata["transcripts"].compute().loc[0, ["x", "y", "z"]].astype(float), first)
    assert microns(sdata) == marked


def test_gem_counts_and_named_columns(tmp_path):
    gem = "#FileFormat=GEMv0.2\n#OffsetX=0\ngeneID\tgeneName\tx\ty\tMIDCount\nE1\tSst\t2\t4\t3\nE2\tVip\t6\t8\t1\n"
    found = rows(write(tmp_path, gem, "a.gem.gz"), microns_per_unit=0.5)
    assert found.to_numpy().tolist() == [[1, 2, "Sst", 3, "E1"], [3, 4, "Vip", 1, "E2"]]
    found = rows(write(tmp_path, "x,u,v,w\n9,1.5,2.5,a\n"), x_column="u", y_column="v", gene_column="w")
    assert found.to_dict("records") == [{"x": 1.5, "y": 2.5, "gene": "a", "x_input": 9}]


@pytest.mark.parametrize(
    ("name", "scale", "x", "gene"),
    [
        ("ca1_iss/spots.csv", 1 / 3, "x", "Gene"),
        ("cosmx_lung/Lung12_tx_file.csv", 0.18, "x_global_px", "target"),
        ("merscope_brain/transcripts.csv.gz", None, "global_x", "gene"),
        ("xenium_breast/transcripts.parquet", None, "x", "feature_name"),
        ("xenium_lung/transcripts.parquet", None, "x_location", "feature_name"),
        ("vendor_files/cosmx_tx_file.csv", 0.12028, "x_global_px", "target"),
        ("vendor_files/merscope_detected_transcripts.csv", None, "global_x", "gene"),
        ("vendor_files/stereoseq.gem.gz", 0.5, "x", "geneID"),
        ("vendor_files/xenium_transcripts.csv.gz", None, "x_location", "feature_name"),
        ("vendor_files/xenium_transcripts.parquet", None, "x_location", "feature_name"),
    ],
)
def test_public_files_agree_with_pandas(data_dir, name, scale, x, gene):
    path = data_dir / name
    expected = pd.read_parquet(path) if "parquet" in name else pd.read_csv(path, sep="\t" if "gem" in name else ",")
    found = rows(path, microns_per_unit=scale)
    assert found.drop(columns="index", errors="ignore").shape == expected.shape
    np.testing.assert_allclose(found["x"], expected[x] * (scale or 1))
    assert found["gene"].tolist() == expected[gene].tolist()


@pytest.mark.parametrize(
    "text",
    [
        ",NA,1\nnan,1,2.5\nL2/3,0,4\n",
        "Means\n\ntype;NA;1;Remarks\nnan;1;2.5;ok\nL2/3;0;4;ok\nTotal;1;6.5;\n",
        "NA\t1\nnan\t1\t2.5\nL2/3\t0\t4\n",
        "NA,1,type\n1,2.5,nan\n0,4,L2/3\n",
    ],
)
def test_signatures_keep_their_names(tmp_path, text):
    found = sf.io.read_signatures(write(tmp_path, text))
    assert found.to_dict() == {"NA": {"nan": 1, "L2/3": 0}, "1": {"nan": 2.5, "L2/3": 4}}


def test_signature_gaps_are_refused(tmp_path):
    with pytest.raises(ValueError, match="row 'b' has no finite number in column 'Vip'"):
        sf.io.read_signatures(write(tmp_path, ",Sst,Vip\na,1,2\nb,3,\n"))


@pytest.mark.parametrize("name", ["l.npy", "l.npz", "l.tif"])
@pytest.mark.parametrize("offset", [0, 0.9])
def test_label_pixels_land_on_their_molecules(tmp_path, name, offset):
    image = np.arange(1, 601, dtype=np.uint16).reshape(20, 30)
    savers = {".npy": np.save, ".tif": tifffile.imwrite}
    savers[".npz"] = lambda path, array: scipy.sparse.save_npz(path, scipy.sparse.coo_matrix(array))
    savers[name[1:]](tmp_path / name, image)
    y, x = np.indices(image.shape).reshape(2, -1) + offset
    pd.DataFrame({"x": x, "y": y, "gene": "a"}).to_csv(tmp_path / "t.csv")
    sdata = sf.io.read_transcripts(tmp_path / "t.csv", microns_per_unit=0.1)
    sf.io.read_cells(sdata, tmp_path / name)
    to_pixels = get_transformation(sdata["cells"]).inverse().to_affine_matrix(("x", "y"), ("x", "y"))
    column, row, _ = to_pixels @ sdata["transcripts"].compute().assign(one=1)[["x", "y", "one"]].to_numpy().T
    assert sdata["cells"].to_numpy()[row.astype(int), column.astype(int)].tolist() == list(range(1, 601))


@pytest.mark.parametrize("name", ["c.parquet", "c.geojson", "vertices.parquet", "vertices.csv", "mirrored.csv"])
def test_outlines_are_scaled_and_joined_by_id(tmp_path, name):
    ids = [2**62 + 1, 2**62 + 3, 2**62 + 1]
    boxes = [shapely.box(10, 10, 20, 20), shapely.box(30, 30, 50, 40), shapely.box(60, 10, 70, 20)]
    cells = gpd.GeoDataFrame({"cell_id": ids, "label_id": [1, 2, 3]}, geometry=boxes)
    vertices = cells.drop(columns="geometry").join(cells.get_coordinates().add_prefix("vertex_"))
    path = tmp_path / name
    if name == "c.geojson":
        path.write_text(json.dumps(cells.drop(columns="label_id").to_geo_dict()))
    elif name.endswith("parquet"):
        (cells if name == "c.parquet" else vertices).to_parquet(path)
    else:
        vertices.assign(vertex_y=vertices["vertex_y"] * (-1 if "mirrored" in name else 1)).to_csv(path, index=False)
    sdata = sf.io.read_transcripts(write(tmp_path, "x,y,gene\n5,5,a\n80,50,b\n"), microns_per_unit=0.5)
    sf.io.read_cells(sdata, path)
    assert sdata["cells"].area.to_dict() == {ids[0]: 50, ids[1]: 50}
    assert sdata["cells"].total_bounds.tolist() == [5, 5, 35, 20]
