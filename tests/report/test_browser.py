"""The explorer in headless Chromium."""

import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from class_maps import with_map
from helpers import pixel_centres, to_global, values_under
from matplotlib.colors import to_rgb
from objects import WINDOWS, analysed, molecules, points
from PIL import Image
from reports import BRIGHT, GENE, TYPES, awkward
from scipy.ndimage import maximum_filter, minimum_filter
from scipy.spatial import KDTree
from spatialdata import SpatialData

import spotfield as sf

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

FLAGS = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
YELLOW = (255, 230, 0)


class Explorer:
    """A page, with the places on its screen worked out from where the map's picture lies."""

    def __init__(self, page, labels):
        self.page, self.frame, self.labels = page, page.frames[-1], labels
        self.frame.locator("#explorer").scroll_into_view_if_needed()
        self.settle()

    def settle(self):
        self.frame.wait_for_selector("#explorer[aria-busy=false]")
        before = None
        while before != (before := self.slide()):
            self.page.wait_for_timeout(120)

    def slide(self):
        return self.frame.locator("#viewer canvas").first.bounding_box()

    def middle(self):
        box = self.frame.locator("#viewer").bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def on_screen(self, place):
        box, matrix = self.slide(), to_global(self.labels, ("x", "y"))
        shares = (np.asarray(place)[..., :2] - matrix[:2, 2]) / matrix[0, 0] / self.labels.shape[:-3:-1]
        return shares * (box["width"], box["height"]) + (box["x"], box["y"])

    def colors(self, places):
        self.settle()
        x, y = self.on_screen(places).astype(int).T
        return np.asarray(Image.open(io.BytesIO(self.page.screenshot())).convert("RGB"), int)[y, x]

    def spot(self, part):
        return self.frame.locator(f".spot-{part}").text_content()

    def place(self):
        return np.array(re.findall(r"-?[\d.]+", self.spot("place")), float)


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=[f"--{flag}" for flag in FLAGS.split()])
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a file. Afterwards no page may have asked for another, or have logged or raised anything."""
    contexts, trouble = [], []

    def visit(path, **options):
        contexts.append(browser.new_context(**{"viewport": {"width": 1100, "height": 700}, "offline": True, **options}))
        page = contexts[-1].new_page()
        page.set_default_timeout(20_000)
        page.on("request", lambda one: one.url.startswith(("data:", path.as_uri())) or trouble.append(one.url))
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.goto(path.as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not trouble


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    sf.io.export_report(awkward(), path, title="<i>slide</i>")
    return path


@pytest.fixture
def explorer(visit, path):
    return Explorer(visit(path), awkward()["cell_types"])


def written(sdata, folder):
    sf.io.export_report(sdata, folder / "report.html")
    return folder / "report.html"


def inner_places(labels, n=6):
    """Pixel centres in the middle of the slide that lie well inside a patch of one type, of each type in turn."""
    values, centres = labels.to_numpy(), pixel_centres(labels)
    inner = (minimum_filter(values, 5) == maximum_filter(values, 5)) & (values > 0)
    inner[..., :25] = inner[..., -25:] = inner[..., :25, :] = inner[..., -25:, :] = False
    rng, present = np.random.default_rng(0), np.unique(values[inner])
    return np.array([rng.choice(centres[inner & (values == present[i % len(present)])]) for i in range(n)])


def stored_name(sdata, place, key="cell_types", column="cell_type"):
    label = values_under(sdata[key], np.array([place]))[0]
    name = dict(sdata[f"{key}_table"].obs[["label", column]].to_numpy()).get(label)
    word = column.removeprefix("cell_").capitalize()
    return f"No {column.replace('_', ' ')}" if name is None else f"{word} {name}" if name.isdigit() else name


def assert_spot_is_the_stores(explorer, sdata, place):
    assert explorer.spot("type") == stored_name(sdata, place)
    assert explorer.spot("domain") == stored_name(sdata, place, "domains", "domain")
    score = values_under(sdata["cell_types_score"], np.array([place]))[0]
    assert float(explorer.spot("score").split()[1]) == pytest.approx(score, abs=0.0251)
    obs = sdata["cell_types_table"].obs.set_index("cell_type")
    assert explorer.spot("markers") == obs["markers"][explorer.spot("type").removeprefix("Type ")]
    np.testing.assert_allclose(explorer.place(), place, atol=0.5)


def test_mouse_names_spots_drags_and_zooms_to_single_cells(explorer):
    sdata, mouse = awkward(), explorer.page.mouse
    places = inner_places(sdata["cell_types"], 8)
    for place in places:
        mouse.move(*explorer.on_screen(place))
        assert_spot_is_the_stores(explorer, sdata, place)
    for _ in range(2):
        mouse.dblclick(*explorer.on_screen(places[0]))
        explorer.settle()
    assert explorer.slide()["width"] / sdata["cell_types"].shape[1] > 8  # screen pixels a µm
    start, before = np.array(explorer.middle()), explorer.on_screen(places[0])
    mouse.move(*start)
    mouse.down()
    mouse.move(*(start + np.array([30, 20])), steps=3)
    explorer.page.wait_for_timeout(150)  # no fling
    mouse.up()
    explorer.settle()
    np.testing.assert_allclose(explorer.on_screen(places[0]) - before, (30, 20), atol=2)
    mouse.click(*explorer.on_screen(places[0]))
    mouse.move(1, 1)
    assert_spot_is_the_stores(explorer, sdata, places[0])


def test_the_wheel_scrolls_the_page_until_a_click_and_then_zooms_gently(explorer):
    page, width = explorer.page, explorer.slide()["width"]

    def turn(n_notches):
        page.mouse.move(*explorer.middle())
        top = page.evaluate("scrollY")
        for _ in range(abs(n_notches)):
            page.mouse.wheel(0, 100 * np.sign(n_notches).item())
        page.wait_for_timeout(200)
        explorer.settle()
        return page.evaluate("scrollY") - top, explorer.slide()["width"] / width

    assert turn(-1) == (-100, 1)
    page.mouse.click(*explorer.middle())
    assert turn(1) == (100, 1)  # outwards from the whole slide
    page.mouse.click(*explorer.middle())
    scrolled, zoomed = turn(-10)
    assert scrolled == 0
    assert 1.1 < zoomed < 4
    page.mouse.move(1, 1)
    assert turn(-1) == (-100, zoomed)
    page.keyboard.down("Control")
    assert turn(-1) == (0, pytest.approx(1.125 * zoomed, rel=0.02))


def test_touch_names_a_spot_and_a_pinch_keeps_the_slide_in_view(visit, path):
    sdata = awkward()
    page = visit(path, viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    explorer, session = Explorer(page, sdata["cell_types"]), page.context.new_cdp_session(page)

    def pinch(centre, gaps):
        for index, gap in enumerate(gaps):
            fingers = [{"x": centre[0] + side * gap / 2, "y": centre[1], "id": side + 1} for side in (-1, 1)]
            session.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if index else "touchStart", "touchPoints": fingers}
            )
            page.wait_for_timeout(30)
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        explorer.settle()

    place, whole = inner_places(sdata["cell_types"])[0], explorer.slide()
    at = explorer.on_screen(place)
    pinch(at, np.linspace(40, 160, 5))
    assert explorer.slide()["width"] / whole["width"] == pytest.approx(4, rel=0.05)
    np.testing.assert_allclose(explorer.on_screen(place), at, atol=5)
    page.touchscreen.tap(*explorer.on_screen(place))
    assert_spot_is_the_stores(explorer, sdata, place)
    pinch(explorer.middle(), np.linspace(240, 20, 5))
    assert explorer.slide() == pytest.approx(whole, abs=2)
    assert page.evaluate("visualViewport.scale") == 1


def test_keyboard_reaches_the_map_pans_zooms_names_and_chooses(explorer):
    sdata, page = awkward(), explorer.page
    page.focus("#outlines")
    page.keyboard.press("Tab")
    width, top, places = explorer.slide()["width"], page.evaluate("scrollY"), []
    for key in "+", "+", "ArrowRight", "ArrowDown":
        page.keyboard.press(key)
        explorer.settle()
        places.append(explorer.place())
    assert explorer.slide()["width"] == pytest.approx(4 * width, rel=0.01)
    assert np.sign(np.diff(places[1:], axis=0).round()).tolist() == [[1, 0], [0, 1]]
    assert page.evaluate("scrollY") == top
    page.keyboard.press("Enter")
    np.testing.assert_allclose(explorer.on_screen(explorer.place()), explorer.middle(), atol=2)
    near = explorer.place() + 0.05 * np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])  # the place is rounded
    assert explorer.spot("type") in {stored_name(sdata, one) for one in near}
    page.focus("#find")
    page.keyboard.type("plain")
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    explorer.settle()
    assert page.locator("#types li > [aria-pressed=true] b").all_text_contents() == ["plain"]


def test_layers_lie_where_the_store_has_them_and_a_chosen_type_is_bright(explorer):
    sdata, page = awkward(), explorer.page
    page.uncheck("#outlines")
    for choice, key, column in ("domains", "domains", "domain"), ("types", "cell_types", "cell_type"):
        page.select_option("#colors", choice)
        places = inner_places(sdata[key], 20)
        stored = np.array([to_rgb(color) for color in sdata[f"{key}_table"].uns[f"{column}_colors"]])
        np.testing.assert_allclose(explorer.colors(places), 255 * stored[values_under(sdata[key], places) - 1], atol=1)
    page.locator("#types li > button", has_text=TYPES[0]).click()
    colors, is_chosen = explorer.colors(places), np.array([stored_name(sdata, one) == TYPES[0] for one in places])
    assert is_chosen.any()
    assert (colors[is_chosen] == YELLOW).all()
    assert colors[~is_chosen].max() < 70
    card = page.locator("#types .card:visible").text_content()
    assert all(words in card for words in (GENE, "Mean score", "Fit to reference", "Most like", "Lies in"))

    page.click("#clear")
    page.select_option("#colors", "")
    page.check("#image")
    left, top, right, bottom = BRIGHT
    inside, outside = ([(left + gap, top + gap), (right - gap, bottom - gap)] for gap in (1.5, -1.5))
    assert (explorer.colors(inside + outside)[:, 0] > 128).tolist() == [True, True, False, False]
    page.uncheck("#image")

    page.click("[data-list=genes]")
    page.locator("#genes button", has_text=GENE).click()
    frame = sdata["transcripts"].compute().query("30 < x < 200 and 30 < y < 130")
    lit = explorer.colors(frame[["x", "y"]].to_numpy())[:, 0] > 128
    assert lit[frame["gene"] == GENE].mean() > 0.99
    own = sdata["transcripts"].compute().query("gene == @GENE")[["x", "y"]]
    assert not lit[KDTree(own).query(frame[["x", "y"]])[0] > 1.5].any()
    assert GENE in page.text_content("#notes")

    page.click("#clear")
    page.check("#outlines")
    cells = sdata["sparcle_cells"].geometry.cx[60:180, 50:110]
    on_edges = cells.exterior.interpolate(0.3, normalized=True).get_coordinates().to_numpy()
    assert (explorer.colors(on_edges)[:, 0] > 0).mean() > 0.6
    assert (explorer.colors(cells.centroid.get_coordinates().to_numpy())[:, 0] > 0).mean() < 0.1


def test_names_stay_text_and_every_type_has_its_diagnostics(explorer):
    page = explorer.page
    assert page.text_content("h1") == "<i>slide</i>"
    assert sorted(page.locator("#types li > button b").all_text_contents()) == sorted(TYPES)
    for name in TYPES:
        page.locator("#cell-types a", has_text=name).click()
        explorer.settle()
        assert page.locator("#types .card:visible tr").count() > 2
        assert name in page.text_content("#notes")
    assert page.get_by_text("x", exact=True).count() == page.locator("img[src=x]").count() == 0


def test_the_summary_shows_with_no_javascript_and_heatmaps_fit_a_printed_page(visit, path, tmp_path):
    page = visit(path, java_script_enabled=False)
    assert all(page.locator(one).first.is_visible() for one in ("#found", "#doubts", ".still img", ".heatmap"))
    assert not page.is_visible("#explorer")

    labels = np.random.default_rng(0).integers(1, 82, (12, 12), np.uint8).repeat(10, 0).repeat(10, 1)
    names = {label: f"A rather long name of type {label}" for label in range(1, 82)}
    page = visit(written(with_map(labels, names), tmp_path), viewport={"width": 700, "height": 950})
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 700
    for heatmap in page.locator(".heatmap").all():
        box, texts = (
            heatmap.bounding_box(),
            heatmap.evaluate(
                "svg => [...svg.querySelectorAll('text')].map(text => text.getBoundingClientRect().toJSON())"
            ),
        )
        assert box["height"] < 950
        assert min(min(one["width"], one["height"]) for one in texts) > 10
        assert all(one["left"] >= box["x"] and one["top"] >= box["y"] for one in texts)
    rows = page.locator(".heatmap text[text-anchor]").all_text_contents()
    assert set(rows) == {names[label] for label in np.unique(labels)}


def test_one_rare_cell_of_300_types_shows_on_a_whole_slide_in_a_notebook(visit, tmp_path):
    labels = np.zeros((2100, 4000), np.uint16)
    labels[1000:, 1500:], labels[1501:1504, 2047:2050] = 1, 300
    sdata = with_map(labels)
    (tmp_path / "notebook.html").write_text('<meta charset="utf-8">' + sf.pl.explore(sdata)._repr_html_(), "utf-8")
    explorer = Explorer(visit(tmp_path / "notebook.html"), sdata["cell_types"])
    explorer.frame.locator("#types button", has_text="t300").click()
    assert explorer.colors([(2048.5, 1502.5), (2100, 1502)]).tolist() == [list(YELLOW), [51, 54, 59]]
    for place, name in ((3000, 1500), "t1"), ((1000, 500), "No cell type"):
        explorer.page.mouse.click(*explorer.on_screen(place))
        assert explorer.spot("type") == name


def test_a_thinned_map_tells_a_place_at_which_the_store_has_that_label(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("spotfield._report.survey._MOST_LABELLED", 1_500)
    sdata = with_map(np.random.default_rng(0).integers(1, 61, (90, 120), np.uint8))
    explorer = Explorer(visit(written(sdata, tmp_path)), sdata["cell_types"])
    assert "Thinned to pixels of 3 µm" in explorer.page.text_content("#notes")
    for place in np.random.default_rng(0).uniform(20, 80, (5, 2)):
        explorer.page.mouse.move(*explorer.on_screen(place))
        np.testing.assert_allclose(explorer.place(), place, atol=3)
        assert explorer.spot("type") == stored_name(sdata, explorer.place())
    explorer.page.locator("#types li > button").last.click()
    card, side = (explorer.page.locator(one).last.bounding_box() for one in ("#types .card", "#types"))
    assert card["y"] + card["height"] <= side["y"] + side["height"] + 1


def test_each_sample_has_its_own_map(visit, tmp_path):
    sdata = SpatialData(points={"a": points(molecules()), "b": points(molecules().eval("x = 500 - x"))})
    sf.tl.ssam(sdata, samples={"left": "a", "right": "b"}, n_types=3, **WINDOWS)
    page = visit(written(sdata, tmp_path))
    for name in "right", "left":
        page.select_option("#sample", name)
        explorer = Explorer(page, sdata[f"{name}_cell_types"])
        own = {key.removeprefix(f"{name}_"): element for _, key, element in sdata.gen_elements()}
        for place in inner_places(explorer.labels, 3):
            page.mouse.move(*explorer.on_screen(place))
            assert_spot_is_the_stores(explorer, own, place)


def test_a_plane_of_a_3d_map_is_the_stores(visit, tmp_path):
    sdata = analysed(molecules(ndim=3), ndim=3, n_types=3)
    explorer = Explorer(visit(written(sdata, tmp_path)), sdata["cell_types"])
    heights = explorer.page.locator("#plane option").all_text_contents()
    assert heights[0] == "All planes"
    for height in heights[2], heights[-2]:
        explorer.page.select_option("#plane", height)
        explorer.settle()
        for x, y, _ in inner_places(sdata["cell_types"], 3):
            explorer.page.mouse.move(*explorer.on_screen((x, y)))
            assert_spot_is_the_stores(explorer, sdata, (x, y, float(height.split()[1])))


@pytest.fixture(scope="module")
def cleaned():
    """Two samples with other mixes of types, reassigned and cleaned."""
    kinds = ["fibroblast", "T cell", "macrophage", "mast cell"]
    slides = {name: sf.datasets.simulate(size=240, cell_types=kinds, overlap=0.2, packing="dense") for name in "ab"}
    rows = slides["b"]["transcripts"].compute()
    slides["b"]["transcripts"] = points(rows[(rows["true_type"] != "T cell") | (rows["y"] < 60)][["x", "y", "gene"]])
    sdata = SpatialData(
        points={name: one["transcripts"] for name, one in slides.items()},
        shapes={f"{name}_nuclei": one["nucleus_boundaries"] for name, one in slides.items()},
    )
    sf.tl.ssam(sdata, samples={"a": "a", "b": "b"}, **WINDOWS)
    for name in "ab":
        sf.tl.sparcle(sdata, points_key=name, cells_key=f"{name}_nuclei", key_added=f"{name}_sparcle")
        sf.tl.label_cells(sdata, table_key=f"{name}_sparcle_table")
    sf.tl.decontaminate(sdata, table_key=["a_sparcle_table", "b_sparcle_table"], key_added=["a_clean", "b_clean"])
    sf.tl.curate_clusters(sdata, rename={"0": "<b>First"})
    return sdata


def assert_card_is_the_stores(explorer, sdata, name):
    """For the dirtiest cell in the middle of the slide."""
    clean, reassigned = sdata[f"{name}_clean_table"], sdata[f"{name}_sparcle_table"]
    cell = clean.obs["contamination"][(np.abs(clean.obsm["spatial"] - 120) < 35).all(axis=1)].idxmax()
    explorer.page.mouse.click(
        *explorer.on_screen(sdata[f"{name}_sparcle_cells"].geometry[cell].point_on_surface().coords[0])
    )
    playwright.expect(explorer.frame.locator(".cell-id")).to_have_text(cell)
    kind, score = reassigned.obs.loc[cell, ["cell_type", "cell_type_score"]]
    assert explorer.frame.locator(".cell-type").text_content() == f"{'Type ' * kind.isdigit()}{kind} ({score:.0%})"
    assert kind not in explorer.frame.locator(".cell-rival").text_content().partition(" (")[0]
    segmented, total, left = (
        one[cell].to_df(layer).iloc[0].pipe(lambda row: pd.Series(np.asarray(row, int), row.index))
        for one, layer in ((reassigned, "segmented"), (reassigned, None), (clean, None))
    )
    rows = explorer.frame.eval_on_selector_all(
        "#cell tr", "rows => rows.map(row => [...row.children].map(one => one.textContent))"
    )
    expected = np.column_stack([segmented, total - segmented, total - left, left])[total > 0]
    assert {gene: list(map(int, counts)) for gene, *counts in rows[2:]} == dict(
        zip(total.index[total > 0], expected.tolist(), strict=True)
    )
    assert expected[:, 1:3].sum(axis=0).all()


def test_a_cell_and_a_type_have_their_own_samples_figures_also_after_back(visit, cleaned, tmp_path):
    page = visit(path := written(cleaned, tmp_path))
    for name in "ab":
        page.select_option("#sample", name)
        explorer = Explorer(page, cleaned[f"{name}_cell_types"])
        assert_card_is_the_stores(explorer, cleaned, name)
        page.click("#close")
        page.click("#types li > button:has-text('First')")
        share = sf.get.domain_composition(cleaned, domains_key=f"{name}_domains", normalize=None)["<b>First"]
        assert f"Domain {share.idxmax()} ({share.max() / share.sum():.0%})" in page.inner_text("#types")
        page.click("#clear")
    page.goto("data:text/html,elsewhere")
    page.go_back()
    assert page.url == path.as_uri()
    name = page.input_value("#sample")
    assert_card_is_the_stores(Explorer(page, cleaned[f"{name}_cell_types"]), cleaned, name)
    cells = cleaned["b_clean_table"].obs["cell_type"].value_counts()
    assert f"{cells['<b>First']:,}" in page.inner_text("#samples tbody tr:last-child")


def test_on_a_crop_a_cells_molecules_light_up_and_any_gene_colours_the_cells(visit, cleaned, tmp_path):
    path = tmp_path / "crop.html"
    path.write_text(sf.pl.explore(cleaned, labels_key="a_cell_types", zoom=(60, 60, 180, 180)).html, "utf-8")
    explorer = Explorer(page := visit(path), cleaned["a_cell_types"])
    explorer.on_screen = lambda place: (
        (np.asarray(place) - 60) / 120 * explorer.slide()["width"] + (explorer.slide()["x"], explorer.slide()["y"])
    )
    assert_card_is_the_stores(explorer, cleaned, "a")
    rows = cleaned["a_sparcle_transcripts"].compute()
    rows = rows[rows["sparcle_cell"] == page.inner_text(".cell-id")]
    colors = explorer.colors(rows[["x", "y"]].to_numpy())
    for status, color in ("segmented", (255, 255, 255)), ("reassigned", (0, 240, 255)):
        # Dots cover each other, so some molecules lie under another's colour.
        shares = pd.Series((colors == color).all(axis=1)).groupby(rows["sparcle_status"].eq(status).to_numpy()).mean()
        assert shares[True] > max(0.15, 3 * shares[False])
    assert (colors == (255, 59, 48)).all(axis=1).any()

    page.click("#close")
    page.fill("#find", "nonsense")
    assert "no such gene" in page.inner_text("#nothing")
    table = cleaned["a_clean_table"]
    gene = next(name for name in table.var_names if name not in page.text_content("#genes"))
    page.fill("#find", gene.lower())
    page.click("#nothing button")
    inner = table[(np.abs(table.obsm["spatial"] - 120) < 50).all(axis=1)]
    places = cleaned["a_sparcle_cells"].geometry[inner.obs_names].representative_point().get_coordinates().to_numpy()
    is_grey = (explorer.colors(places) == (0x33, 0x36, 0x3B)).all(axis=1)
    assert (is_grey == (inner[:, gene].X.toarray().ravel() == 0)).mean() > 0.95


def test_on_a_phone_a_cut_table_has_a_shadow_and_the_answer_is_in_view(visit, path):
    page = visit(path, viewport={"width": 740, "height": 360})
    explorer = Explorer(page, awkward()["cell_types"])
    page.mouse.click(*explorer.middle())
    answer = page.locator("#spot").bounding_box()
    assert answer["y"] + answer["height"] <= 361
    page.set_viewport_size({"width": 240, "height": 700})
    cut = [one for one in page.locator(".wide").all() if one.evaluate("e => e.scrollWidth > e.clientWidth + 70")]
    edge = np.asarray(Image.open(io.BytesIO(cut[0].screenshot())).convert("L"))
    assert np.median(edge[:, -2]) < np.median(edge) - 20


def test_the_focus_ring_stays_while_zooming(explorer):
    explorer.page.keyboard.press("Tab")
    explorer.frame.locator("#viewer").focus()
    for _ in range(2):
        explorer.page.keyboard.press("+")
        explorer.settle()
    picture = Image.open(io.BytesIO(explorer.frame.locator("#frame").screenshot())).convert("RGB")
    assert picture.getpixel((1, picture.height // 2)) == (0x6A, 0xA5, 0xFF)
