"""What the report says, read as with no JavaScript."""

import base64
import re
import tracemalloc
import zlib
from datetime import date

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from class_maps import with_map
from helpers import as_sdata, values_under
from objects import WINDOWS, analysed, molecules, points, reference, refused
from reports import GENE, TYPES, awkward, report, turned_image
from round_cells import round_cells
from spatialdata import SpatialData, bounding_box_query

import spotfield as sf
from spotfield._report.doubts import Check, merged


def test_the_top_says_what_was_found_and_what_is_doubtful(tmp_path):
    sdata = awkward()
    page = report(sdata, tmp_path, title="Donor <3>", command="spotfield run 'a<b'", warnings=["Too <u>few</u>."])
    assert page.texts["header"].startswith(f"Donor <3> Analysed on {date.today().day} {date.today():%B %Y}")
    counts = f"{sdata['sparcle_table'].n_obs} cells, from {len(sdata['transcripts']):,} molecules of 24 genes"
    assert f"4 cell types, 2 tissue domains and {counts}" in page.texts["found"]
    labels = sdata["cell_types"].to_numpy()
    for row in sdata["cell_types_table"].obs.itertuples():
        share = (labels == row.label).sum() / (labels > 0).sum()
        assert re.search(re.escape(f"{row.cell_type} {row.markers} ") + r"([\d.]+)%", page.texts["found"])[1] in (
            f"{100 * share:.0f}",
            f"{100 * share:.1f}",
        )
    quality = sf.metrics.reassignment_report(sdata)
    assert ("It beat simply" in page.texts["doubts"]) == ("gave cleaner cells" in quality.attrs["verdict"])
    assert "rose from {:.0%} to {:.0%}".format(*quality["share_assigned"]) in page.texts["doubts"]
    assert "Not tested Contamination." in page.texts["doubts"]
    assert "Warning. Too <u>few</u>." in page.texts["doubts"]
    assert "spotfield run 'a<b'" in page.texts["methods"]
    assert all(name in page.texts["cell-types"] for name in (GENE, *TYPES))
    assert (page.tags.count("script"), page.tags.count("img"), page.tags.count("u")) == (3, 2, 0)
    assert not re.search(r"\b(sf|tl|pp|pl)\.|sdata|_key", " ".join(page.texts.values()))


@pytest.mark.parametrize(("ours", "words"), [(0.2, "Fine Reassignment. It beat"), (0.45, "no better"), (0.7, "worse")])
def test_the_verdict_on_reassignment_minds_the_margin(tmp_path, monkeypatch, ours, words):
    columns = {"share_assigned": [0.3, 0.8, 0.8], "spurious_coexpression": [0, ours, 0.5], "margin_of_error": 0.1}
    quality = pd.DataFrame({**columns, "n_pairs": 9}, ["segmented", "sparcle", "nearest"])
    monkeypatch.setattr(sf.metrics, "reassignment_report", lambda *_, **__: quality)
    page = report(awkward(), tmp_path)
    assert words in page.texts["doubts"]
    assert f"spotfield 80% {2**ours:.2f}× The nearest cell 80% 1.41×" in page.texts["cells"]


def test_unknown_and_poorly_fitting_types_are_doubtful(tmp_path):
    sdata = analysed(signatures=reference())
    assert "Fine Cell types." in report(sdata, tmp_path).texts["doubts"]
    obs = sdata["cell_types_table"].obs
    obs["in_reference"], obs["fit"] = [False, True, True, True], [np.nan, 0.9, 0.3, 0.9]
    names = obs["cell_type"].tolist()
    doubts = report(sdata, tmp_path).texts["doubts"]
    assert "Check Cell types. 2 of 4" in doubts
    assert f"Not in the reference: {names[0]} " in doubts
    assert f"Fits the reference poorly: {names[2]} " in doubts


def test_dim_and_noisy_fields_of_view_stand_out_and_no_others(tmp_path):
    size, rng = (320, 240), np.random.default_rng(0)
    frame = molecules(size=size)[["x", "y", "gene"]].query("0 <= x < 320 and 0 <= y < 240")
    frame["fov"] = (frame["y"] // 80 * 4 + frame["x"] // 80).astype(int)

    def odd_fields(frame):
        page = report(analysed(frame, signatures=reference(size=size), fit_reference=False), tmp_path)
        return page.texts["doubts"], page.texts.get("fields", "")

    assert "None of 12 fields of view stands out" in odd_fields(frame)[0]
    noisy = (frame["fov"] == 9) & (rng.random(len(frame)) < 0.8)
    frame.loc[noisy, "gene"] = rng.choice(frame["gene"].unique(), noisy.sum())
    summary, listed = odd_fields(frame[(frame["fov"] != 2) | (rng.random(len(frame)) < 0.35)])
    assert "2 of 12 fields of view stand out" in summary
    assert re.search(r"Field 2 0\.[34] times the molecules", listed)
    assert "Field 9 many molecules of rare genes" in listed


def test_a_field_of_a_type_that_always_scores_low_is_no_alarm(tmp_path):
    rows, means = round_cells(side=320, n_types=3)
    rows["fov"] = (rows["y"] // 80 * 4 + rows["x"] // 80).astype(int)
    # Two names for one profile halve its scores. Field 5 has nothing else.
    rows = rows[(rows["fov"] != 5) | (rows["type"] == "T0")]
    means.loc["twin"] = means.loc["T0"] * np.linspace(0.99, 1.01, means.shape[1])
    sdata = analysed(rows[["x", "y", "gene", "fov"]], signatures=means, fit_reference=False)
    scores = pd.Series(values_under(sdata["cell_types_score"], rows[["x", "y"]].to_numpy()))
    by_field = scores.groupby(rows["fov"].to_numpy()).mean()
    assert by_field[5] < by_field.median() - 0.15
    assert "low scores" not in report(sdata, tmp_path).texts.get("fields", "")


def test_samples_share_a_page_and_no_image_goes_under_the_wrong_one(tmp_path):
    sdata = SpatialData(points={"a": points(molecules()), "b": points(molecules().query("y < 70"))})
    sf.tl.ssam(sdata, samples={"a": "a", "b": "b"}, n_types=3, **WINDOWS)
    sdata["stain"], sdata["b_stain"] = turned_image(), turned_image()
    page = report(sdata, tmp_path)
    assert page.texts["header"].startswith("a, b Written on")
    assert [bool(sample["image"]) for sample in page.data["samples"]] == [False, True]
    pixels = np.array([sdata[f"{name}_cell_types_table"].obs["n_pixels"] for name in "ab"])
    assert (
        "{:.0%} {:.0%} {:.0%}".format(pixels[:, 0].sum() / pixels.sum(), *pixels[:, 0] / pixels.sum(axis=1))
        in page.texts["cell-types"]
    )
    assert len(report(sdata, tmp_path, labels_key="b_cell_types").data["samples"]) == 1
    with refused(sdata, "one element for each"):
        report(sdata, tmp_path, image_key="stain")
    assert [one["title"] for one in page.data["domains"]] == ["Domain 1", "Domain 2"]
    sf.tl.domains(sdata, labels_key="b_cell_types", key_added="b_domains", **WINDOWS)
    assert [one["title"] for one in report(sdata, tmp_path).data["domains"]] == ["a 1", "a 2", "b 1", "b 2"]

    sf.tl.ssam(sdata, points_key="b", key_added="alone", n_types=3, **WINDOWS)
    with refused(sdata, "the samples of one run"):
        report(sdata, tmp_path, labels_key=["a_cell_types", "alone_cell_types"])


def test_a_crop_a_map_with_no_molecules_and_the_papers_method_have_reports(tmp_path):
    sdata = awkward()
    crop = bounding_box_query(sdata, ("x", "y"), [20, 20], [120, 100], "global")
    page = report(crop, tmp_path)
    assert "100 × 80 µm" in page.texts["found"]
    assert "Not tested Reassignment." in page.texts["doubts"]
    page = report(sdata.subset(["cell_types", "cell_types_table"]), tmp_path)
    assert "The molecules were not at hand" in page.texts["doubts"]
    assert not page.data["genes"]
    assert "correlate" in report(analysed(signatures=reference(), flavor="paper"), tmp_path).texts["cell-types"]


def test_a_failure_leaves_the_last_report(tmp_path):
    sdata = awkward()
    (tmp_path / "report.html").write_text("last")
    for options, message in (
        ({"image_key": "no"}, "'stain'"),
        ({"channel": "no"}, "'DAPI'"),
        ({"cells_key": "no"}, "'nuclei'"),
    ):
        with refused(sdata, f"choices are.*{message}"):
            report(sdata, tmp_path, **options)
    with pytest.raises(ValueError, match="map_cell_types"):
        report(as_sdata(molecules()), tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["last"]


def test_a_large_map_is_thinned_to_the_stores_pixels_unless_zoomed(tmp_path, monkeypatch):
    monkeypatch.setattr("spotfield._report.survey._MOST_LABELLED", 300_000)
    labels = np.random.default_rng(0).integers(1, 5, (1300, 1100), np.uint8)
    sdata = with_map(labels)
    layer = report(sdata, tmp_path).data["samples"][0]["planes"][0]["types"]
    assert layer["size"] == 3
    unpacked = np.zeros_like(labels[::3, ::3])
    for patch in layer["patches"]:
        steps = np.frombuffer(zlib.decompress(base64.b64decode(patch["classes"])), np.uint8).reshape(
            patch["height"], -1
        )
        unpacked[patch["top"] :, patch["left"] :][: patch["height"], : patch["width"]] = steps.cumsum(axis=0)
    np.testing.assert_array_equal(unpacked, labels[::3, ::3])
    assert '"step": 1,' in sf.pl.explore(sdata, zoom=(900, 900, 1100, 1300)).html


def test_empty_area_takes_no_room_in_the_page_or_in_memory():
    core = np.random.default_rng(0).integers(1, 5, (30, 30), np.uint8).repeat(10, 0).repeat(10, 1)
    labels = da.zeros((10_000, 10_000), dtype=np.uint8, chunks=1024)
    labels[100:400, 100:400] = labels[9000:9300, 9000:9300] = core
    alone = len(sf.pl.explore(with_map(core)).html)
    sdata = with_map(labels, {label: f"t{label}" for label in range(1, 5)})
    tracemalloc.start()
    page = sf.pl.explore(sdata).html
    sf.pl.cell_types(sdata).figure.clear()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(page) < alone + 10_000
    assert peak < labels.nbytes


def test_contamination_is_told_with_its_worst_pair(tmp_path):
    sdata = awkward().subset([name for _, name, _ in awkward().gen_elements()])
    sf.pp.count_transcripts(sdata, cell_column="cell_at")
    sf.tl.decontaminate(sdata, table_key="counts_table")
    page, table = report(sdata, tmp_path), sdata["decontaminated_table"]
    removed = 1 - np.ravel(table.X.sum(axis=1)) / np.ravel(table.layers["before"].sum(axis=1)).clip(1)
    told = float(re.search(r"Cleaning removed ([\d.]+)%", page.texts["doubts"])[1])
    assert told == pytest.approx(100 * removed[removed < 1].mean(), abs=0.6)
    worst = sf.metrics.contamination(sdata).iloc[0]
    assert f"After {worst['target']} {worst['source']} " in page.texts["cells"]
    assert page.texts["map"].count("of a cell's molecules") == table.obs["cell_type"].nunique()


def test_domains_of_an_earlier_map_are_out_of_date(tmp_path):
    sdata = analysed(n_types=3)
    assert "Out of date" not in report(sdata, tmp_path).texts["doubts"]
    sf.tl.curate_clusters(sdata, drop="2")
    assert "Check Out of date. What the domains" in report(sdata, tmp_path).texts["doubts"]


def test_a_filtered_map_keeps_its_domains_and_the_meaning_of_its_score(tmp_path):
    sdata = analysed(signatures=reference())
    sf.tl.filter_map(sdata, min_score=0.6)
    page = report(sdata, tmp_path, labels_key="cell_types_filtered")
    assert "2 tissue domains" in page.texts["found"]
    assert "probability" in page.texts["cell-types"]
    assert "Not tested Cell types." in report(with_map(np.eye(9, dtype=np.uint8) + 1), tmp_path).texts["doubts"]
    with pytest.raises(ValueError, match="holds states"):
        report(sdata, tmp_path, labels_key="cell_types_states")


def test_our_own_pyramids_are_not_taken_for_the_users_image(tmp_path, monkeypatch):
    monkeypatch.setattr("spotfield._elements.store.rasters._WIDEST_PLAIN", 64)
    monkeypatch.setattr("spotfield._elements.store.rasters._WIDEST_TOP", 32)
    sdata = analysed(signatures=reference())
    assert "density_pyramid" in sdata.images
    assert not report(sdata, tmp_path).data["samples"][0]["image"]


def test_many_samples_share_the_lines_on_which_there_is_nothing_to_say():
    checks = [Check("Fields", "doubt" if name == "c" else "fine", f"Of {name}.", name) for name in "abcd"]
    checks += [Check("Cells", "unchecked", "None.", name) for name in "abcd"]
    lines = [(one.about, one.text) for one in merged(checks, 4)]
    assert lines == [("a, b, d", "Nothing stands out."), ("c", "Of c."), ("", "None.")]
