import re

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from class_maps import with_map
from matplotlib.colors import to_hex, to_rgb
from matplotlib.text import Text
from matplotlib_scalebar.scalebar import ScaleBar
from reports import BRIGHT, turned_image
from scipy.ndimage import maximum_filter, minimum_filter
from spatialdata import SpatialData
from spatialdata.models import Image2DModel, Labels2DModel, Labels3DModel, PointsModel, TableModel
from spatialdata.transformations import Scale, get_transformation

import spotfield as sf

# `$\frac$` is no valid formula, so drawing fails wherever a name is typeset as one.
ODD_NAMES = [r"$\frac$", "_x", "<b>x</b>", "$a_b$"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def sdata():
    sdata = sf.datasets.simulate(size=(220, 160), n_genes=24, n_types=4, rare_share=0.2)
    points, reference = sdata["transcripts"], sdata["truth"].varm["signatures"].T.set_axis(ODD_NAMES)
    genes = {reference.iloc[0].idxmax(): r"$\sqrt$"}
    frame = points.compute().assign(gene=lambda frame: frame["gene"].cat.rename_categories(genes))
    frame.attrs = {}
    sdata["transcripts"] = PointsModel.parse(frame, feature_key="gene")
    sf.pp.density(sdata, bandwidth=2.5)
    sf.pp.local_maxima(sdata)
    sf.pp.normalize(sdata)
    sf.tl.cluster(sdata, method="louvain")
    sf.tl.annotate(sdata, signatures=reference.rename(columns=genes))
    sf.tl.map_cell_types(sdata)
    sf.tl.domains(sdata, radius=30, n_domains=3)
    sf.tl.sparcle(sdata, labels_key="cell_types")
    return sdata


def own_map(labels, names):
    model = Labels2DModel if labels.ndim == 2 else Labels3DModel
    obs = pd.DataFrame({"label": np.arange(1, len(names) + 1), "cell_type": names, "region": "cell_types"})
    table = AnnData(obs=obs.astype({"region": "category"}).rename(index=str))
    return SpatialData(
        labels={"cell_types": model.parse(labels, dims=tuple("zyx"[-labels.ndim :]))},
        tables={"cell_types_table": TableModel.parse(table, "cell_types", "region", "label")},
    )


def legend_colors(ax):
    legend = ax.get_legend()
    entries = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text().split(": ")[0]: to_hex(np.ravel(handle.get_facecolor())) for text, handle in entries}


def stored_colors(table, column="cell_type"):
    return dict(zip(table.obs[column].cat.categories, table.uns[f"{column}_colors"], strict=True))


def rendered(ax, places):
    ax.figure.canvas.draw()
    image = np.asarray(ax.figure.canvas.buffer_rgba())
    x, y = ax.transData.transform(places).T
    return image[(len(image) - y).astype(int), x.astype(int), :3] / 255


def share_in_their_color(ax, sdata, margin=0):
    """Of the maxima, how many are drawn in the colour of the label that lies under them and `margin` around."""
    places, labels = sdata["maxima_table"].obsm["spatial"], sdata["cell_types"]
    corner = get_transformation(labels).to_affine_matrix(("x", "y"), ("x", "y"))[:2, 2]
    values, side = labels.values, 2 * margin + 1
    values = np.where(minimum_filter(values, side) == maximum_filter(values, side), values, 0)
    under = values[tuple((places - corner).astype(int).T[::-1])].astype(int)
    colors = np.array([to_rgb(color) for color in sdata["cell_types_table"].uns["cell_type_colors"]])
    return np.mean(np.abs(rendered(ax, places) - colors[under - 1])[under > 0].max(axis=1) < 0.02)


PLOTS = {
    "cell_types": {},
    "domains": {"labels_key": "cell_types"},
    "density": {"gene": r"$\sqrt$"},
    "maxima": {"color": r"$\sqrt$"},
    "markers": {"n_genes": 24},
    "embedding": {"basis": "pca"},
    "reference_correlations": {},
    "domain_composition": {},
    "type_neighborhoods": {},
    "assignments": {},
    "recovery": {},
}
PANELS = {"thresholds": {}, "diagnostics": {"cell_type": ODD_NAMES[0]}, "markers_before_after": {"n_genes": 24}}


@pytest.mark.parametrize("name", [*PLOTS, *PANELS])
def test_every_plot_fits_its_figure_and_keeps_names_as_text(sdata, name):
    figure = np.ravel(getattr(sf.pl, name)(sdata, **(PLOTS | PANELS)[name]))[0].figure
    figure.canvas.draw()
    content = figure.get_tightbbox()
    assert (content.p0 >= 0).all()
    assert (content.p1 <= figure.get_size_inches()).all()
    assert not [
        text for text in figure.findobj(Text) if re.search("a_b|frac|sqrt", text.get_text()) and text.get_parse_math()
    ]


def test_plots_draw_on_given_axes_and_leave_the_figure_alone(sdata):
    figure, axes = plt.subplots(len(PLOTS), figsize=(5, 20))
    for ax, (name, options) in zip(axes, PLOTS.items(), strict=True):
        assert getattr(sf.pl, name)(sdata, ax=ax, **options) is ax
        assert ax.has_data()
    assert len(plt.get_fignums()) == 1
    assert figure.get_size_inches().tolist() == [5, 20]


def test_map_lies_on_the_molecules_in_the_stored_colors(sdata):
    ax = sf.pl.cell_types(sdata, scale_bar=False)
    assert share_in_their_color(ax, sdata) > 0.98
    colors = stored_colors(sdata["cell_types_table"])
    assert set(colors) == set(ODD_NAMES)
    for other in ax, sf.pl.maxima(sdata), sf.pl.embedding(sdata, basis="pca"), sf.pl.domain_composition(sdata):
        assert legend_colors(other) == colors
    obs = sdata["cell_types_table"].obs
    legend = {text.get_text() for text in ax.get_legend().get_texts()}
    assert legend == set(obs["cell_type"].astype(str) + ": " + obs["markers"].astype(str))
    domains = sdata["domains_table"]
    captions = domains.obs["domain"].astype(str) + " (" + domains.obs["suggested_name"].astype(str) + "?)"
    stored = stored_colors(domains, "domain").values()
    assert legend_colors(sf.pl.domains(sdata)) == dict(zip(captions, stored, strict=True))


def test_layers_render_through_spatialdata_plot(sdata):
    pytest.importorskip("spatialdata_plot")
    sf.tl.map_cell_types(sdata, signatures=sf.get.signatures(sdata).set_axis(list("dcba")), key_added="plain")
    for key, column in ("plain", "cell_type"), ("domains", "domain"):
        table = sdata[f"{key}_table"]
        ax = sdata.pl.render_labels(key, color=column, table_name=f"{key}_table", fill_alpha=1).pl.show(return_ax=True)
        assert legend_colors(ax) == stored_colors(table, column)
        if key == "plain":
            renamed = {"maxima_table": sdata["maxima_table"], "cell_types": sdata[key], "cell_types_table": table}
            # It resamples the labels, which moves edges by up to a pixel.
            assert share_in_their_color(ax, renamed, margin=1) > 0.99


def test_zoom_groups_palette_and_scale_bar():
    sdata = own_map(np.repeat(np.arange(4, dtype=np.uint8), 10)[None].repeat(20, axis=0), ["a", "b", "c"])
    ax = sf.pl.cell_types(sdata, zoom=(5, 2, 28, 12), groups=["b", "c"], palette={"b": "red"}, background="white")
    assert (ax.get_xlim(), ax.get_ylim()) == ((5, 28), (12, 2))
    assert legend_colors(ax) == {"b": "#ff0000"}
    empty, muted, chosen = rendered(ax, [(9.9, 5), (10.1, 5), (20.1, 5)])
    assert (empty.tolist(), chosen.tolist()) == ([1, 1, 1], [1, 0, 0])
    assert muted[0] == muted[1] == muted[2] < 1
    assert len(ax.findobj(ScaleBar)) == 1


def test_planes_and_projection_of_a_3d_map():
    labels = np.random.default_rng(0).integers(0, 4, (5, 6, 7)).astype(np.uint8)
    sdata = own_map(labels, ["a", "b", "c"])
    palette = {"a": "#010000", "b": "#020000", "c": "#030000"}
    votes = np.stack([(labels == label).sum(axis=0) * (label > 0) for label in range(4)])
    for z, expected in (3.5, labels[3]), (None, votes.argmax(axis=0)):
        np.testing.assert_array_equal(
            sf.pl.cell_types(sdata, z=z, palette=palette).images[0].get_array()[..., 0], expected
        )
    with pytest.raises(ValueError, match="between 0 and 5"):
        sf.pl.cell_types(sdata, z=7)


def test_a_large_map_is_thinned_and_seventy_names_fit():
    stripes = (da.arange(9000, chunks=3000) % 71).astype(np.uint8)
    sdata = own_map(da.broadcast_to(stripes, (900, 9000)), [f"A rather long name {i}" for i in range(70)])
    ax = sf.pl.cell_types(sdata)
    assert max(ax.images[0].get_array().shape) <= 2048
    assert ax.images[0].get_extent() == [0, 9000, 900, 0]
    assert len(set(legend_colors(ax).values())) == 70
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in ax.get_legend().get_texts()]
    assert all(ax.figure.bbox.contains(*box.p0) and box.count_overlaps([*boxes, ax.bbox]) == 1 for box in boxes)


def test_one_genes_density_is_the_kernel_sum(sdata):
    image = sf.pl.density(sdata, gene="gene_02", zoom=(50, 60, 70, 70)).images[0]
    molecules = sdata["transcripts"].compute().query("gene == 'gene_02'")
    x, y = np.meshgrid(np.arange(50.5, 70), np.arange(60.5, 70))
    distance = np.hypot(x[..., None] - molecules["x"].to_numpy(), y[..., None] - molecules["y"].to_numpy())
    np.testing.assert_allclose(image.get_array(), np.exp(-(distance**2) / 12.5).sum(axis=2) / (12.5 * np.pi), atol=1e-3)


def test_lines_join_reassigned_transcripts_to_their_cells(sdata):
    lines = np.array(sf.pl.assignments(sdata, zoom=(0, 0, 80, 80)).collections[1].get_segments())
    moved = (
        sdata["sparcle_transcripts"].compute().query("sparcle_status == 'reassigned' and 0 <= x <= 80 and 0 <= y <= 80")
    )
    np.testing.assert_allclose(lines[:, 0], moved[["x", "y"]])
    np.testing.assert_allclose(lines[:, 1], sdata["sparcle_table"][moved["sparcle_cell"].tolist()].obsm["spatial"])


def test_charts_show_their_numbers(sdata):
    status = sdata["sparcle_transcripts"]["sparcle_status"].compute()
    shares = sf.pl.recovery(sdata).lines[0].get_ydata()
    assert shares[[0, -1]] == pytest.approx([(status == "segmented").mean(), (status != "unassigned").mean()])
    before, after = (ax.images[0].get_array() for ax in sf.pl.markers_before_after(sdata))
    assert (before <= after).all()
    assert before.sum() < after.sum()
    assert [ax.lines[1].get_xdata()[0] for ax in sf.pl.thresholds(sdata, total_threshold=0.2)] == [0.027, 0.2]
    heat = sf.pl.markers(sdata, n_genes=1).images[0].get_array()
    assert heat.reshape(4, 4, -1).mean(axis=2).argmax(axis=1).tolist() == [0, 1, 2, 3]
    ax = sf.pl.type_neighborhoods(sdata)
    order = [label.get_text().split(": ")[0] for label in ax.get_yticklabels()]
    np.testing.assert_allclose(ax.images[0].get_array(), sf.get.type_neighborhoods(sdata).loc[order, order])


def test_diagnostics_name_the_best_reference_type_and_fill_a_pdf(sdata, tmp_path):
    places, pixels, profile, _ = sf.pl.diagnostics(sdata, cell_type="_x", basis="pca")
    assert f"{(sdata['maxima_table'].obs['cell_type'] == '_x').sum()} vectors" in places.get_title()
    assert len(pixels.images) == 1
    assert "dots: _x (r = " in profile.get_title()
    path = sf.pl.diagnostics_pdf(sdata, path=tmp_path / "clusters.pdf", basis="pca")
    assert len(re.findall(rb"/Type /Page\b", path.read_bytes())) == 4
    assert len(plt.get_fignums()) == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cell_types", {"zoom": (900, 0, 1000, 50)}, "outside the slide"),
        ("cell_types", {"zoom": (0, 50)}, "min x"),
        ("cell_types", {"z": 1}, "is 2D"),
        ("cell_types", {"groups": "nope"}, "choices are"),
        ("cell_types", {"image_key": "nope"}, "choices are"),
        ("cell_types", {"channel": "DAPI"}, "image_key"),
        ("cell_types", {"genes": "nope"}, "no gene 'nope'"),
        ("cell_types", {"cells_key": "nope"}, "sparcle_cells"),
        ("cell_types", {"alpha": 50}, "between 0 and 1"),
        ("domains", {"domains_key": "nope"}, "tl.domains"),
        ("maxima", {"color": "nope"}, "no gene 'nope'"),
        ("embedding", {"basis": "nope"}, "tsne"),
        ("diagnostics", {"cell_type": "nope", "basis": "pca"}, "choices are"),
        ("recovery", {"sparcle_key": "nope"}, "tl.sparcle"),
    ],
)
def test_bad_options_leave_no_figure(sdata, name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(sf.pl, name)(sdata, **options)
    assert not plt.get_fignums()


def test_titles_are_words_and_the_scale_bar_keeps_off_the_tissue(sdata):
    titles = {
        "Cell types": sf.pl.cell_types(sdata),
        "Tissue domains": sf.pl.domains(sdata),
        "Density of molecules": sf.pl.density(sdata),
        "Density of gene_02": sf.pl.density(sdata, gene="gene_02", zoom=(0, 0, 60, 150)),
        "Local maxima by cell type": sf.pl.maxima(sdata),
        "Cell types: day 3": sf.pl.cell_types(
            with_map(np.ones((9, 90), np.uint8), key="day_3_cell_types"), labels_key="day_3_cell_types"
        ),
    }
    for title, ax in titles.items():
        assert ax.get_title() == title
        ax.figure.canvas.draw()
        with_bar = np.array(ax.figure.canvas.buffer_rgba())
        ax.findobj(ScaleBar)[0].remove()
        ax.figure.canvas.draw()
        rows = np.flatnonzero((with_bar != np.asarray(ax.figure.canvas.buffer_rgba())).any(axis=(1, 2)))
        assert len(with_bar) - ax.bbox.y0 < rows.min() < rows.max() < len(with_bar) - 1


@pytest.mark.parametrize("groups", [None, "rare"])
def test_a_rare_type_shows_on_a_whole_slide(groups):
    labels, places = np.ones((1500, 9000), np.uint8), np.array([(1001, 301), (4097, 1022), (8501, 706)])
    for x, y in places:
        labels[y : y + 3, x : x + 3] = 2
    ax = sf.pl.cell_types(own_map(labels, ["common", "rare"]), groups=groups, palette={"common": "blue", "rare": "red"})
    assert legend_colors(ax)["rare"] == "#ff0000"
    assert (rendered(ax, places)[:, 0] > 0.6).all()
    assert (rendered(ax, places + 40)[:, 0] < 0.2).all()


@pytest.mark.parametrize("zoom", [(0, 0, 220, 160), (50, 30, 110, 70)])
@pytest.mark.parametrize("name", ["cell_types", "domains", "density", "maxima", "assignments"])
def test_an_image_lies_where_its_transformation_puts_it(sdata, monkeypatch, name, zoom):
    monkeypatch.setitem(sdata.images, "stain", turned_image())
    ax = getattr(sf.pl, name)(sdata, image_key="stain", zoom=zoom)
    image = min(ax.images, key=lambda one: one.zorder)
    pixels, (left, right, bottom, top) = image.get_array()[..., 0], image.get_extent()
    rows, columns = np.nonzero(pixels < 128 if name in ("maxima", "assignments") else pixels > 128)
    corners = np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]])
    np.testing.assert_allclose(
        (corners * (right - left, bottom - top) / pixels.shape[::-1] + (left, top)).ravel(), BRIGHT
    )


def test_a_large_colour_image_is_thinned_in_place_and_keeps_its_colours():
    pixels = np.zeros((3, 900, 9000), np.uint8)
    pixels[:, :, 6000:] = np.array([200, 90, 160])[:, None, None]
    sdata = own_map(np.zeros((90, 1000), np.uint8), ["a"])
    placement = {"global": Scale([0.1, 0.1], ("x", "y"))}
    sdata["slide"] = Image2DModel.parse(pixels, c_coords=list("rgb"), transformations=placement)
    ax = sf.pl.cell_types(sdata, image_key="slide", background="white")
    assert max(max(image.get_array().shape) for image in ax.images) <= 2048
    shown = rendered(ax, [(597, 40), (603, 40), (950, 40)])
    np.testing.assert_allclose(255 * shown, [(0, 0, 0), (200, 90, 160), (255, 255, 255)], atol=2)


@pytest.mark.parametrize("name", ["cell_types", "domains", "density"])
def test_genes_and_outlines_are_those_in_view(sdata, name):
    genes = [r"$\sqrt$", "gene_02"]
    ax = getattr(sf.pl, name)(sdata, zoom=(50, 40, 120, 100), genes=genes, cells_key="sparcle_cells")
    outlines, *dots = ax.collections
    seen = sdata["transcripts"].compute().query("50 <= x <= 120 and 40 <= y <= 100")
    expected = sorted((seen.loc[seen["gene"] == gene, ["x", "y"]].to_numpy() for gene in genes), key=len, reverse=True)
    for drawn, places in zip(dots, expected, strict=True):
        np.testing.assert_allclose(drawn.get_offsets(), places)
    assert [text.get_text() for text in ax.get_legend().get_texts()][-2:] == genes
    vertices = {tuple(one) for one in outlines.get_paths()[0].vertices}
    assert {tuple(one) for one in sdata["sparcle_cells"].cx[50:120, 40:100].get_coordinates().to_numpy()} <= vertices
    assert len(vertices) < len(sdata["sparcle_cells"].get_coordinates()) / 2
    ax.figure.canvas.draw()


def test_an_abundant_gene_is_thinned_and_says_so(sdata, monkeypatch):
    counts = sdata["transcripts"]["gene"].compute().value_counts()
    monkeypatch.setattr("spotfield.pl._overlays._MOST_MOLECULES", counts.iloc[-1] + counts.iloc[0] / 2)
    ax = sf.pl.cell_types(sdata, genes=list(counts.index[[0, -1]]))
    common, rare = (len(one.get_offsets()) for one in ax.collections)
    assert (common, rare) == (pytest.approx(counts.iloc[0] / 2, rel=0.1), counts.iloc[-1])
    assert ax.get_legend().get_texts()[-2].get_text() == f"{counts.index[0]} (a random 50%)"


def test_a_label_image_gives_outlines():
    sdata, cells = own_map(np.zeros((40, 60), np.uint8), ["a"]), np.zeros((80, 120), np.int32)
    cells[20:40, 20:50], cells[20:40, 50:70] = 70_001, 70_002
    sdata["cells"] = Labels2DModel.parse(cells, transformations={"global": Scale([0.5, 0.5], ("x", "y"))})
    ax = sf.pl.cell_types(sdata, cells_key="cells")
    x = np.arange(2, 58, 0.05)
    lit = x[rendered(ax, np.column_stack([x, np.full(len(x), 15)]))[:, 0] > 0.1]
    assert set(np.round(2 * lit) / 2) == {10, 25, 35}


def test_single_molecules_show_in_a_wide_view(sdata):
    ax = sf.pl.cell_types(sdata, zoom=(-3000, -2000, 3000, 2000), genes="gene_02", alpha=0)
    places = sdata["transcripts"].compute().query("gene == 'gene_02'")[["x", "y"]].to_numpy()
    assert np.median(rendered(ax, places)) > 0.8
