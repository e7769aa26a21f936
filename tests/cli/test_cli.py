import html.parser
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from distributed import LocalCluster

import spotfield as sf
from spotfield._cli import _arguments, main

GENES = ["<b>x</b>", "$a_b$", "NA", "_x"]
TYPES = ["<script>a</script>", "=1+1"]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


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


def run(folder, out, *options):
    return main(
        ["run", "--microns-per-unit", "1/2", str(folder / "spots.csv"), "-q", "-o", str(out), *map(str, options)]
    )


def test_guided_run_with_cells_then_de_novo_into_the_same_folder(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("spotfield._report._page._DPI", 40)
    assert run(folder, tmp_path, "--signatures", folder / "means.tsv", "--cells", folder / "masks.npy") == 0
    assert capsys.readouterr().err == ""
    page = Page(tmp_path / "report.html")
    assert all(name in page.text for name in [*GENES, *TYPES, "Reassignment", "Neighbourhood", "4,800"])
    assert "b" not in page.tags
    assert page.tags.count("script") == 1
    assert all(link.startswith(("data:", "#")) for link in page.links)
    groups = pd.read_csv(tmp_path / "cell_groups.csv").set_index("cell_id")["group"]
    assert groups.to_dict() == {cell: TYPES[0] if cell <= 40 else "'=1+1" for cell in range(1, 81)}

    (tmp_path / "notes.txt").write_text("mine")
    sdata = sd.read_zarr(tmp_path / "spotfield.zarr")
    sf.tl.domains(sdata, n_domains=2, key_added="my_domains")
    sf.io.save(sdata)
    capsys.readouterr()
    assert run(folder, tmp_path, "--n-domains", 2) == 0
    assert capsys.readouterr().err == ""
    sdata = sd.read_zarr(tmp_path / "spotfield.zarr")
    assert (sdata["cell_types_table"].n_obs, sdata["domains_table"].n_obs) == (2, 2)
    assert "my_domains" in sdata
    assert not any(name in sdata for name in ("cells", "sparcle_table"))
    assert Page(tmp_path / "report.html").tags.count("details") == 2
    left = {file.name for file in tmp_path.iterdir()}
    assert {"notes.txt", "cell_types.png", "domains.png"} <= left
    assert not left & {"cell_groups.csv", "reassignment.png"}


def test_scheduler_does_the_work(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("spotfield._report._sections.write_report", lambda *_: None)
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
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(folder, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(folder)
    assert main(["run", *words.split(), "-q", "--out", str(tmp_path / "out")]) == 1
    assert re.fullmatch(f"spotfield: error: .*{message}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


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
