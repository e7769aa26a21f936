"""Vendors' folders, and the rules that files and hand-built objects share."""

import gzip
import shutil

import numpy as np
import pandas as pd
import pytest
import spatialdata
from helpers import as_sdata, scattered
from objects import WINDOWS, molecules, points, refused
from spatialdata import SpatialData
from spatialdata.models import PointsModel
from vendor_files import write_gef

import spotfield as sf
from spotfield._core.molecules.scales import Clues
from spotfield.io import _pieces

SPOTS = scattered(300, (0, 0), (100, 100))


def from_file(frame, folder, **options):
    frame.to_csv(folder / "spots.csv", index=False)
    return sf.io.read_transcripts(folder / "spots.csv", **options)


@pytest.fixture(params=["file", "object"])
def summary(request, tmp_path):
    def of(frame):
        return sf.get.input_summary(from_file(frame, tmp_path) if request.param == "file" else as_sdata(frame))

    return of


def test_controls_and_marks_are_no_genes(summary):
    controls = ["FP 12", "FP7", "Duplicated", "NCP-1", "NCS-22", "gdna", "gDNA_3", "b'BLANK_0006'", "BLANK-4"]
    genes = ["FPR1", "FP236383.1", "NCS1", "GDNF", "NEGR1", "b'NEGR1'", " NEGR1 "]
    found = summary(SPOTS[:160].assign(gene=[*controls, *genes] * 10))
    assert (found["left out: control probes"], found["molecules analysed"], found["genes"]) == (90, 70, 5)


def test_quality_marks_take_the_place_of_the_cut_off(summary):
    frame = SPOTS.assign(QV=np.arange(300) / 10)
    assert summary(frame)["left out: under qv 20"] == 200
    assert summary(frame.assign(low_quality_transcript=frame["QV"] < 5))["molecules analysed"] == 250


@pytest.mark.parametrize("min_qv", [0, 25])
def test_the_cut_off_can_be_set_and_is_saved(tmp_path, monkeypatch, min_qv):
    monkeypatch.setattr(_pieces, "PIECE_ROWS", 128)
    from_file(SPOTS.assign(qv=np.arange(300) / 10), tmp_path, min_qv=min_qv).write(tmp_path / "s.zarr")
    assert sf.get.input_summary(spatialdata.read_zarr(tmp_path / "s.zarr"))["molecules analysed"] == 300 - 10 * min_qv
    with pytest.raises(ValueError, match="no column 'qv'"):
        from_file(SPOTS, tmp_path, min_qv=min_qv)


@pytest.mark.parametrize("name", ["count", "Counts", "MIDCount", "umi_count"])
def test_counts_weigh_rows(summary, name):
    assert summary(SPOTS.assign(**{name: np.arange(300) % 3 + 1}))["molecules analysed"] == 600


def test_a_count_of_something_else_is_refused(summary):
    with pytest.raises(ValueError, match="may not count molecules"):
        summary(SPOTS.assign(count=150))


@pytest.mark.parametrize(("column", "total"), [(False, 300), ("count", 1500), ("n", 600)])
def test_the_count_column_can_be_chosen(tmp_path, column, total):
    sdata = from_file(SPOTS.assign(count=5, UMICount=7, n=2), tmp_path, count_column=column)
    assert sf.get.input_summary(sdata)["molecules analysed"] == total


def round_cells():
    rng = np.random.default_rng(0)
    centres = np.stack(np.meshgrid(*[np.arange(7, 196, 14.0)] * 2), -1).reshape(-1, 2).repeat(150, axis=0)
    profiles = rng.dirichlet(np.full(40, 0.4), 4)
    genes = np.concatenate([rng.choice(40, 150, p=profiles[kind]) for kind in rng.integers(4, size=196)])
    frame = pd.DataFrame(centres + rng.uniform(-6, 6, centres.shape), columns=["x", "y"])
    return frame.assign(gene=[f"G{gene}" for gene in genes])


def test_pixels_with_decimals_are_refused(summary):
    frame = round_cells()
    assert summary(frame)["width (µm)"] == 194
    with pytest.raises(ValueError, match=r"look like pixels.*`microns_per_unit`"):
        summary(frame.assign(x=frame.x / 0.12, y=frame.y / 0.12))


@pytest.mark.parametrize(
    ("name", "scale", "pixels"),
    [("iss_coronal", 1 / 3, [1 / 3]), ("xenium_pancreas", 1, [0.12, 0.2125]), ("seqfish_embryo1", 1, [0.12, 0.2125])],
)
def test_real_tissues_pass_in_microns_and_not_in_pixels(data_dir, name, scale, pixels):
    frame = pd.read_parquet(data_dir / name / "transcripts.parquet", columns=["x", "y", "gene"])[:2_000_000]
    xy, genes = frame[["x", "y"]].to_numpy(float).T * scale + 0.01, pd.factorize(frame["gene"])[0]
    assert Clues.of(xy, genes).why_not_microns() is None
    for pixel in pixels:
        assert "pixels" in Clues.of(xy / pixel, genes).why_not_microns()


def test_cosmx_objects_are_judged_by_their_pixel_column():
    in_microns = as_sdata(SPOTS.assign(x_global_px=SPOTS.x / 0.12028 + 5000))  # As sopa reads them.
    assert sf.get.input_summary(in_microns)["width (µm)"] == round(np.ptp(SPOTS.x))
    with pytest.raises(ValueError, match="µm already"):
        sf.get.input_summary(in_microns, microns_per_unit=0.12028)
    with pytest.raises(ValueError, match="CosMx coordinates are pixels"):
        sf.get.input_summary(as_sdata(SPOTS.assign(x_global_px=SPOTS.x + 5000)))


def test_sopa_names_its_points_and_marks_poor_rows():
    elements = {"centroids": points(SPOTS[:5]), "spots": points(SPOTS.assign(qv=np.arange(300) / 5))}
    sdata = SpatialData(points=elements, attrs={"transcripts_dataframe": "spots"})
    assert sf.get.input_summary(sdata)["molecules analysed"] == 200
    sdata["spots"]["low_quality_transcript"] = sdata["spots"]["qv"] < 30
    assert sf.get.input_summary(sdata)["molecules analysed"] == 150


def test_cosmx_planes_serve_as_z():
    frame = SPOTS.assign(z=np.arange(300) % 8)
    raw, plain = as_sdata(frame.rename(columns={"z": "z_raw"})), as_sdata(frame)
    with refused(raw, "plane index"):
        sf.pp.density(raw, ndim=3)
    for sdata in (raw, plain):
        sf.pp.density(sdata, ndim=3, microns_per_unit=(1, 1, 0.8))
    np.testing.assert_array_equal(raw["density"], plain["density"])


def test_pieces_with_other_column_names(tmp_path):
    frame = molecules()[["x", "y", "gene"]].sort_values("x", ignore_index=True)
    left, right = frame[frame.x < 55], frame[frame.x >= 55].reset_index(drop=True)
    right = right.rename(columns={"gene": "target"}).astype({"target": "category"}).assign(UMICount=2, id="b", fov=7)
    pieces = {"left": points(left.assign(id=2**60)), "right": PointsModel.parse(right, feature_key="target")}
    sdata = SpatialData(points=pieces)
    sf.tl.ssam(sdata, points_key=list(pieces), **WINDOWS)
    sf.tl.label_transcripts(sdata)
    sf.io.save(sdata, tmp_path / "s.zarr")
    rows = spatialdata.read_zarr(tmp_path / "s.zarr")["labelled_transcripts"].compute()
    assert rows["gene"].tolist() == frame["gene"].tolist()
    assert rows["UMICount"].tolist() == [1] * len(left) + [2] * len(right)
    assert rows["id"].tolist() == [str(2**60)] * len(left) + ["b"] * len(right)
    assert rows["fov"].fillna(0).tolist() == [0] * len(left) + [7] * len(right)


CHIP = pd.DataFrame({"x": [2, 6, 0], "y": [4, 8, 1], "gene": ["Sst", "Sst", "Vip"], "count": [3, 1, 200]})


@pytest.mark.parametrize("form", ["gem", "gef", "old gef", "gef in chip coordinates"])
def test_stereo_seq_lies_on_the_chip(tmp_path, monkeypatch, form):
    monkeypatch.setattr(_pieces, "PIECE_ROWS", 2)
    if form == "gem":
        rows = CHIP.set_axis(["x", "y", "geneID", "MIDCount"], axis=1).to_csv(sep="\t", index=False)
        (tmp_path / "A1.tissue.gem").write_text(f"#FileFormat=GEMv0.1\n#OffsetX=100\n#OffsetY=1000\n{rows}")
    elif "chip" in form:
        write_gef(tmp_path / "A1.tissue.gef", CHIP.assign(x=CHIP.x + 100, y=CHIP.y + 1000), corner=(100, 1001))
    else:
        write_gef(tmp_path / "A1.tissue.gef", CHIP, corner=(100, 1000), is_old="old" in form)
    for other in ("A1.raw.gef", "A1.cellbin.gef"):
        write_gef(tmp_path / other, CHIP, level=50)
    found = sf.io.read_transcripts(tmp_path, microns_per_unit=0.5 if form == "gem" else None)["transcripts"].compute()
    assert found[list(CHIP)].to_numpy().tolist() == [[51, 502, "Sst", 3], [53, 504, "Sst", 1], [50, 500.5, "Vip", 200]]
    with pytest.raises(ValueError, match="no single spots"):
        sf.io.read_transcripts(tmp_path / "A1.cellbin.gef")


@pytest.mark.parametrize(
    ("name", "text", "first"),
    [
        (
            "rna/transcript_table.csv.gz",
            "y_pixel_coordinate,x_pixel_coordinate,z_level,gene_name\n32,16,2,Sst",
            [5, 10, 2],
        ),
        ("Roi1_TranscriptList.csv", "name,x,y,z,cell\nSst,1.5,2.5,3,1", [1.5, 2.5, 3]),
        ("slide_A1-1_results.txt", "100\t200\t16\tSst", [13.8, 27.6, 5]),
    ],
)
def test_vendors_folders_with_housekeeping_files(tmp_path, name, text, first):
    for path in (tmp_path / name, tmp_path / ".ipynb_checkpoints" / name, tmp_path / "__MACOSX" / name):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(text.encode()))
        for junk in (".DS_Store", f"._{path.name}"):
            (path.parent / junk).write_bytes(b"\0\5\x16\7")
    found = sf.io.read_transcripts(tmp_path)["transcripts"].compute()
    np.testing.assert_allclose(found[["x", "y", "z"]], [first])
    assert found["gene"].tolist() == ["Sst"]


def test_a_parquet_folder_keeps_its_index_and_says_when_it_is_gone(tmp_path):
    (folder := tmp_path / "spots.parquet").mkdir()
    frame = SPOTS.set_axis([f"m{i}" for i in range(300)])
    frame[:100].to_parquet(folder / "part.0.parquet")
    frame[100:].to_parquet(folder / "part.1.parquet")
    (folder / "._part.0.parquet").write_bytes(b"\0\5\x16\7")
    ours = sf.io.read_transcripts(folder)
    assert ours["transcripts"].compute()["index"].tolist() == list(frame.index)
    as_sdata(SPOTS).write(tmp_path / "s.zarr")
    stored = spatialdata.read_zarr(tmp_path / "s.zarr")
    for sdata, path in ((ours, folder), (stored, tmp_path / "s.zarr")):
        shutil.rmtree(path)
        with refused(sdata, "is gone"):
            sf.pp.density(sdata)
