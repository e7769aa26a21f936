import json
import re
import subprocess
import sys

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from distributed import LocalCluster
from objects import molecules, with_nuclei
from spatialdata.models import Image2DModel

import spotfield as sf
from spotfield._cli import _arguments, main
from spotfield._cli._beside import beside, can_fork

GENES = ["<b>x</b>", "$a_b$", "NA", "_x"]
TYPES = ["<script>a</script>", "=1+1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Cells of one type on the left and of another on the right, in pixels of 0.5 µm."""
    folder, rng = tmp_path_factory.mktemp("cli"), np.random.default_rng(0)
    cell = np.repeat(np.arange(80), 60)
    centres = np.column_stack([cell // 8, cell % 8]) * 30 + 20
    x, y = np.rint(centres + rng.normal(0, 4, centres.shape)).astype(int).T
    genes = np.array(GENES)[2 * (cell >= 40) + rng.integers(0, 2, len(cell))]
    pd.DataFrame({"X": x, "Y": y, "Gene": genes}).to_csv(folder / "spots.csv", index=False)
    pd.DataFrame([[9, 9, 0, 0], [0, 0, 9, 9]], TYPES, GENES).to_csv(folder / "means.tsv", sep="\t")
    masks = np.zeros((260, 320), np.uint16)
    for label, (column, row) in enumerate(centres[::60], 1):
        masks[row - 4 : row + 5, column - 4 : column + 5] = label
    np.save(folder / "masks.npy", masks)
    return folder


@pytest.fixture(scope="module")
def obstacles(folder):
    (folder / "copy.csv").write_bytes((folder / "spots.csv").read_bytes())
    pd.DataFrame([[1, 2], [2, 1]], ["a", "b"], ["Gad1", "Sst"]).to_csv(folder / "other.csv")
    (folder / "taken/report.html").mkdir(parents=True)
    (folder / "foreign/spotfield.zarr/mine").mkdir(parents=True)
    sdata = with_nuclei()
    sdata["sparcle_cells"] = sdata["nuclei"].copy()
    sdata.write(folder / "store.zarr")
    sdata["nuclei"].scale(2, 2, origin=(0, 0)).to_file(folder / "cells.geojson")
    return folder


def run(folder, out, *options):
    return main(
        ["run", "--microns-per-unit", "1/2", str(folder / "spots.csv"), "-q", "-o", str(out), *map(str, options)]
    )


@pytest.fixture
def reports(monkeypatch):
    """Stands in for the page and the pictures, which take most of a small run's time."""
    calls = []
    monkeypatch.setattr(
        sf.io, "export_report", lambda sdata, path, **options: calls.append({"sdata": sdata, **options})
    )
    monkeypatch.setattr("spotfield._cli._outputs._draw", lambda file, *_, **__: file.touch())
    return calls


@pytest.fixture
def saved(monkeypatch):
    """Stands in for the store, and has the names of what would be in it."""
    names = set()

    def save(sdata, folder):
        folder.mkdir(exist_ok=True)
        names.update(name for _, name, _ in sdata.gen_elements())

    monkeypatch.setattr("spotfield._cli._folder.save", save)
    return names


def test_guided_run_with_cells_then_de_novo_into_the_same_folder(folder, tmp_path, capsys, request):
    assert run(folder, tmp_path, "--signatures", folder / "means.tsv", "--cells", folder / "masks.npy") == 0
    assert capsys.readouterr().err == ""
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "spotfield run spots.csv --microns-per-unit 0.5 --signatures means.tsv" in page
    assert str(folder) not in page
    assert (tmp_path / "cell_types.png").read_bytes().startswith(b"\x89PNG")
    cells, sdata = anndata.read_h5ad(tmp_path / "cells.h5ad"), sd.read_zarr(tmp_path / "spotfield.zarr")
    assert (cells.X != sdata["decontaminated_table"].X).nnz == 0
    assert (cells.layers["before"] != sdata["sparcle_table"].X).nnz == 0
    groups = pd.read_csv(tmp_path / "cell_groups.csv").set_index("cell_id")["group"]
    assert groups.to_dict() == {cell: TYPES[0] if cell <= 40 else "'=1+1" for cell in range(1, 81)}

    request.getfixturevalue("reports")
    for name in ("notes.txt", "cells.geojson"):
        (tmp_path / name).write_text("mine")
    sf.tl.domains(sdata, n_domains=2, key_added="my_domains")
    sf.io.save(sdata)
    capsys.readouterr()
    assert run(folder, tmp_path, "--n-domains", 2) == 0
    assert capsys.readouterr().err == ""
    sdata = sd.read_zarr(tmp_path / "spotfield.zarr")
    assert (sdata["cell_types_table"].n_obs, sdata["domains_table"].n_obs) == (2, 2)
    assert "my_domains" in sdata
    assert not any(name in sdata for name in ("cells", "sparcle_table", "decontaminated_table"))
    left = {file.name for file in tmp_path.iterdir()}
    assert {"notes.txt", "cells.geojson", "cell_types.png", "domains.png"} <= left
    assert not left & {"cell_groups.csv", "cells.h5ad"}


@pytest.mark.parametrize("name", ["domains.geojson", "report.html", "spotfield.zarr/tables/cell_types_table/notes"])
def test_what_no_run_wrote_is_never_replaced(folder, tmp_path, capsys, reports, name):
    if "zarr" in name:
        assert run(folder, tmp_path) == 0
    (tmp_path / name).write_text("mine")
    assert run(folder, tmp_path) == 1
    assert "is in the way" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


def test_a_run_from_its_own_store_adopts_none_of_the_users_elements(folder, tmp_path, reports):
    assert run(folder, tmp_path) == 0
    sdata = sd.read_zarr(store := tmp_path / "spotfield.zarr")
    sdata["by_hand"] = sd.models.TableModel.parse(anndata.AnnData(np.ones((3, 3))))
    sf.io.save(sdata)
    assert main(["run", str(store), "-q", "-o", str(tmp_path), "--n-domains", "1"]) == 0
    assert sd.read_zarr(store)["domains_table"].n_obs == 1
    assert run(folder, tmp_path) == 0
    assert "by_hand" in sd.read_zarr(store)


def test_a_folder_of_the_last_release_loses_its_cells_and_keeps_the_users_table(folder, tmp_path, reports):
    assert run(folder, tmp_path, "--cells", folder / "masks.npy") == 0
    sdata = sd.read_zarr(store := tmp_path / "spotfield.zarr")
    sf.tl.domains(sdata, n_domains=2, key_added="my_domains")
    sf.io.save(sdata)
    receipt = json.loads((tmp_path / ".spotfield-run.json").read_text())
    receipt["files"] = {name: state for name, state in receipt["files"].items() if "zarr" not in name}
    receipt["elements"] = {name: [None, "0"] for _, name, _ in sdata.gen_elements()}
    (tmp_path / ".spotfield-run.json").write_text(json.dumps(receipt))
    assert run(folder, tmp_path) == 0
    assert [name in sd.read_zarr(store) for name in ("my_domains", "sparcle_table", "cells")] == [True, False, False]
    assert not (tmp_path / "cells.h5ad").exists()


def test_a_failure_in_cleaning_is_an_error_and_leaves_no_counts(folder, tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise ValueError("It failed.")

    monkeypatch.setattr(sf.tl, "decontaminate", fail)
    assert run(folder, tmp_path, "--cells", folder / "masks.npy") == 1
    assert (capsys.readouterr().err, list(tmp_path.iterdir())) == ("spotfield: error: It failed.\n", [])


def test_several_xenium_folders_share_their_types(tmp_path, reports, request):
    frame, bundles = molecules(), {}
    for name, rows in {"wild type": frame, "b": frame[frame.x < 75]}.items():
        rows = rows.rename(columns={"x": "x_location", "y": "y_location", "gene": "feature_name"})
        bundles[name] = rows.assign(transcript_id=rows.index + 2**48, qv=np.where(rows.index % 2, 40, 15))
        (tmp_path / name / "outs").mkdir(parents=True)
        bundles[name].to_parquet(tmp_path / name / "outs/transcripts.parquet")
        nuclei = with_nuclei()["nuclei"].cx[: rows.x_location.max() - 5, :]
        nuclei.attrs = {}
        nuclei.assign(number=nuclei.index + 100).to_parquet(tmp_path / name / "outs/nuclei.parquet")
    inputs, out = [str(tmp_path / "wild type/outs"), f"mutant={tmp_path / 'b/outs'}"], tmp_path / "out"
    options = ["--cells", "nuclei.parquet", "--cells-id-column", "number", "--min-qv", "10", "-q", "-o", str(out)]
    assert main(["run", *inputs, *options]) == 0
    assert reports[0]["title"] == "wild_type, mutant"

    sdata = sd.read_zarr(out / "spotfield.zarr")
    totals = sf.get.pseudobulk(sdata, groupby="sample", labels_key="cell_types").obs["psbulk_counts"]
    assert totals.to_dict() == {"wild_type": len(frame), "mutant": len(bundles["b"])}
    shares = sf.get.proportions(sdata)
    assert (shares.attrs["unit"], set(shares.index)) == ("cells", {"wild_type", "mutant"})
    for name, bundle in zip(("wild_type", "mutant"), bundles.values(), strict=True):
        cells = anndata.read_h5ad(out / name / "cells.h5ad")
        assert cells.obs_names.astype(int).min() > 100
        assert cells.obsm["spatial"][:, 0].max() == pytest.approx(bundle.x_location.max(), abs=12)
        rows = pd.read_csv(out / name / "xenium_ranger/transcript_assignment.csv")
        assert rows["transcript_id"].tolist() == bundle["transcript_id"].tolist()
        assert rows["cell"][bundle["qv"].to_numpy() < 20].isna().all()

    request.getfixturevalue("saved")
    assert main(["run", inputs[0], "-q", "-o", str(out)]) == 0
    assert not (out / "mutant").exists()


@pytest.mark.parametrize("words", ["a.zarr", "a.zarr b.zarr", "ab.zarr --samples a=transcripts b=more --cells others"])
def test_stores_with_no_global_system(tmp_path, monkeypatch, reports, saved, words):
    monkeypatch.chdir(tmp_path)
    for name in words.split()[: 1 + ("b.zarr" in words.split())]:
        sdata = with_nuclei()
        sdata["dapi"] = Image2DModel.parse(np.ones((1, 110, 110), np.uint8), dims=("c", "y", "x"))
        if name == "ab.zarr":
            sdata["more"], sdata["others"] = (with_nuclei()[key] for key in ("transcripts", "nuclei"))
        sdata.rename_coordinate_systems({"global": "region"})
        sdata.write(name)
    assert main(["run", *words.split(), "--cells", "nuclei", "--no-decontaminate", "-q", "-o", "out"]) == 0
    sdata = reports[0]["sdata"]
    assert "dapi" not in saved
    assert ("dapi" in sdata) == ("b.zarr" not in words.split())
    counts = sf.get.proportions(sdata, table_key="sparcle_table", normalize=False)
    assert list(counts.index) == (["sample"] if words == "a.zarr" else ["a", "b"])
    assert (counts.sum(axis=1) == len(with_nuclei()["nuclei"])).all()
    assert len(list(tmp_path.glob("out/**/domains.geojson"))) == len(counts)


def test_cells_of_one_type_stay_as_they_are_and_a_table_of_cells_is_a_reference(folder, tmp_path, reports, saved):
    spots = pd.read_csv(folder / "spots.csv", keep_default_na=False).iloc[:2400]
    spots.assign(cell=spots.index // 60 + 1).to_csv(tmp_path / "spots.csv", index=False)
    cells = pd.DataFrame([[9, 8, 0, 0], [8, 9, 0, 0]], pd.Index(["c1", "c2"], name="cell"), GENES)
    cells.assign(cell_type="mine").to_csv(tmp_path / "cells.csv")
    reference = ["--signatures", tmp_path / "cells.csv", "--groupby", "cell_type"]
    assert run(tmp_path, tmp_path / "out", "--cell-column", "cell", *reference) == 0
    assert any("were not cleaned" in warning for warning in reports[0]["warnings"])
    cells = anndata.read_h5ad(tmp_path / "out/cells.h5ad")
    assert (cells.X.sum(), set(cells.obs["cell_type"])) == (2400, {"mine"})


def test_scheduler_does_the_work(folder, tmp_path, reports):
    options = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster:
        assert (
            run(folder, tmp_path, "--scheduler", cluster.scheduler_address, "--signatures", folder / "means.tsv") == 0
        )
        assert cluster.scheduler.n_tasks > 0
    assert sd.read_zarr(tmp_path / "spotfield.zarr")["cell_types_table"].obs["n_pixels"].min() > 1000


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.csv", "missing.csv does not exist"),
        ("spots.csv", "Pass --microns-per-unit"),
        ("means.tsv", "--gene-column"),
        ("spots.csv --microns-per-unit 0.5 --cells cell_id", "use --cell-column"),
        ("spots.csv --microns-per-unit 0.5 --cell-column cell_id", "cell_id"),
        ("spots.csv --microns-per-unit 0.5 --ndim 3", "needs a z"),
        ("spots.csv --microns-per-unit 0.5 --min-qv 10", "Leave out --min-qv"),
        ("spots.csv --microns-per-unit 0.5 --cells masks.npy --cells-microns-per-unit 0.15", "fit"),
        ("spots.csv --microns-per-unit 0.5 --cells masks.npy --cells-radius 3", "--cells-mask is for label images"),
        ("spots.csv --microns-per-unit 0.5 --cells masks.npy --signatures other.csv", "share"),
        ("spots.csv --microns-per-unit 0.5 --cells masks.npy --signatures means.tsv --groupby kind", "'kind'"),
        ("spots.csv --microns-per-unit 0.5 --out means.tsv/out", "means.tsv is not a folder"),
        ("spots.csv --microns-per-unit 0.5 --out taken", "report.html is in the way"),
        ("spots.csv --microns-per-unit 0.5 --out foreign", "spotfield.zarr"),
        ("spots.csv --microns-per-unit 0.5 --out store.zarr/out", "cannot go inside"),
        ("spots.csv --microns-per-unit 0.5 --cells cells.geojson --out .", "would replace the input"),
        ("store.zarr --cells nuclei", "'sparcle_cells' that spotfield did not make"),
        ("store.zarr --cells nuclei --min-qv 10", "--min-qv is for files"),
        ("spots.csv spots.csv", "given twice"),
        ("spots.csv store.zarr", "one form"),
        ("a=spots.csv A=copy.csv", "not distinct"),
        ("spots.csv copy.csv --microns-per-unit 0.5 --cells masks.npy", "its own cells"),
        ("spots.csv copy.csv --microns-per-unit 0.5 --cell-column cell", "Sample spots: .*'cell'"),
    ],
)
def test_an_error_is_one_line_comes_first_and_leaves_nothing(obstacles, tmp_path, monkeypatch, capsys, words, message):
    def analysis(*_, **__):
        pytest.fail("the analysis has started")

    monkeypatch.chdir(obstacles)
    monkeypatch.setattr("spotfield.tl._ssam.add_field", analysis)
    monkeypatch.setattr(sf.tl, "sparcle", analysis)
    before = set(obstacles.rglob("*"))
    assert main(["run", "-q", "--out", str(tmp_path / "out"), *words.split()]) == 1
    assert re.fullmatch(f"spotfield: error: .*{message}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()
    assert set(obstacles.rglob("*")) == before


def test_a_folder_that_cannot_be_written_is_refused_first(folder, tmp_path, monkeypatch, capsys):
    def refuse(**_):
        raise PermissionError(13, "Permission denied")  # as for anyone but root

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    monkeypatch.setattr(sf.io, "read_transcripts", None)
    assert run(folder, tmp_path / "new/out") == 1
    assert f"Cannot write in {tmp_path}: Permission denied" in capsys.readouterr().err


def test_scales_on_the_command_line(capsys):
    def scale(*words):
        return _arguments.parse(["run", "--microns-per-unit", *words, "spots.csv", "--out", "out"]).microns_per_unit

    assert scale("1/4") == 0.25
    assert scale("1", "1", "1.5") == scale("1,1,1.5") == [1, 1, 1.5]
    for wrong in ("0", "1,5", "nan"):
        with pytest.raises(SystemExit):
            scale(wrong)
        assert repr(wrong) in capsys.readouterr().err


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "spotfield", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--signatures" in done.stdout
    assert "numpy" not in done.stderr


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("fork", [False, can_fork()])
def test_a_job_beside_the_main_one_may_use_dask_and_its_error_arrives(tmp_path, fork):
    pixels = da.ones(8, chunks=2)
    assert pixels.sum().compute(scheduler="threads") == 8  # so that dask has a pool before the fork

    def job():
        (tmp_path / "sum").write_text(str(pixels.sum().compute(scheduler="threads")))
        raise OSError("The disk is full")

    with pytest.raises(OSError, match="disk is full"), beside(job, fork=fork):
        pass
    assert (tmp_path / "sum").read_text() == "8.0"
