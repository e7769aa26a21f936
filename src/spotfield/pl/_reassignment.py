"""What reassignment did."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.runtime.checks import check_positive
from spotfield._core.runtime.tasks import run, task
from spotfield._core.vectors.groups import centroids
from spotfield._core.vectors.markers import profile_scores, top_markers
from spotfield._elements.maps.colors import distinct_colors
from spotfield._elements.maps.edits import as_names
from spotfield._elements.points.slide import partitions
from spotfield._elements.references.matching import gene_positions
from spotfield._elements.store.frame import Frame, apply
from spotfield._elements.store.results import find
from spotfield._elements.views.view import View, Zoom
from spotfield.pl import _canvas, _overlays, _view

_DEFAULT_SIDE = 120.0
_MOST_TRANSCRIPTS = 1_000_000
_CELL_COLORS = 20


def assignments(
    sdata: SpatialData,
    *,
    sparcle_key: str = "sparcle",
    zoom: Zoom = None,
    image_key: str | None = None,
    channel: str | int | None = None,
    legend: bool = True,
    scale_bar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw each reassigned transcript joined to its cell by a line, over the refined outlines.

    Each cell has a colour, which means nothing but tells it from its neighbours. A 3D result is seen from above.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.tl.sparcle` has run.
    sparcle_key
        Its `key_added`.
    zoom
        The part to show, as (min x, min y, max x, max y) in µm, with at most a million transcripts. By default
        the square of 120 µm whose cells hold most molecules.
    image_key, channel
        As in :func:`~spotfield.pl.cell_types`.
    legend
        Explain the marks.
    scale_bar
        Draw a scale bar.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes, in µm.

    Examples
    --------
    >>> sf.pl.assignments(sdata, zoom=(500, 400, 600, 500))
    """
    result = find(sdata, sparcle_key, "tl.sparcle", strict=False)
    shapes_key, points_key = result.elements
    if shapes_key not in sdata.shapes or points_key not in sdata.points:
        raise ValueError(f"This picture needs {shapes_key!r} and {points_key!r}. Run `tl.sparcle` again.")
    outlines, points = sdata.shapes[shapes_key], sdata.points[points_key]
    centres = np.asarray(result.table.obsm["spatial"])[:, :2]
    if zoom is None:
        zoom = _busiest_square(centres, np.ravel(result.table.X.sum(axis=1)))
    view = View.around(centres, zoom)
    frame = Frame.of(outlines, np.eye(4))
    to_microns = frame.to_microns(points, points_key)
    parts = partitions(points, ["x", "y", "sparcle_cell", "sparcle_status"])
    seen = _at_most_a_million([task(_in_view, part, matrix=to_microns, view=view) for part in parts])
    coords, cell = seen[["x", "y"]].to_numpy(), result.table.obs_names.get_indexer(seen["sparcle_cell"])
    moved = (seen["sparcle_status"] == "reassigned").to_numpy() & (cell >= 0)
    stayed = ~moved & (cell >= 0)
    palette = to_rgba_array(distinct_colors(_CELL_COLORS)) * (0.85, 0.85, 0.85, 1)
    colors = palette[cell % _CELL_COLORS]

    near = outlines.geometry.cx[view.left : view.right, view.top : view.bottom]
    rows = pd.Index(result.table.obs["cell_id"]).get_indexer(near.index)
    size = _canvas.dot_style(len(coords))["s"]
    with _canvas.panel(ax, _view.panel_size(view)) as ax:
        rings = [shapely.get_coordinates(outline) for outline in near]
        ax.add_collection(PolyCollection(rings, facecolors="none", edgecolors=palette[rows % _CELL_COLORS], lw=0.7))
        lines = np.stack([coords[moved], centres[cell[moved]]], axis=1)
        ax.add_collection(LineCollection(list(lines), colors=colors[moved], lw=0.5, alpha=0.7, rasterized=True))
        ax.scatter(*coords[cell < 0].T, c="#999999", marker="x", s=size, linewidths=0.4, rasterized=True)
        ax.scatter(*coords[stayed].T, c="black", **_canvas.dot_style(len(coords), size / 2))
        ax.scatter(*coords[moved].T, c=colors[moved], **_canvas.dot_style(len(coords), size))
        _overlays.draw_image(ax, sdata, image_key, channel, frame, view, "white")
        _view.frame(ax, view, "white", scale_bar)
        if legend:
            marks = [
                Line2D([], [], color="black", marker=".", linestyle="", label="segmented"),
                Line2D([], [], color=palette[0], marker=".", linewidth=0.6, label="reassigned"),
                Line2D([], [], color="#999999", marker="x", markersize=4, linestyle="", label="unassigned"),
            ]
            ax.legend(handles=marks, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, fontsize=8, frameon=False)
    return ax


def _busiest_square(centres: np.ndarray, totals: np.ndarray) -> list[float]:
    corners = np.floor(centres / _DEFAULT_SIDE) * _DEFAULT_SIDE
    x, y = pd.Series(totals).groupby(list(corners.T)).sum().idxmax()
    return [x, y, x + _DEFAULT_SIDE, y + _DEFAULT_SIDE]


def _in_view(frame: pd.DataFrame, matrix: np.ndarray, view: View) -> pd.DataFrame:
    coords = apply(matrix, frame[["x", "y"]].to_numpy(float))
    keep = view.holds(coords) & (frame["sparcle_status"] != "excluded").to_numpy()
    return pd.DataFrame(
        {"x": coords[keep, 0], "y": coords[keep, 1]}
        | {column: frame[column].array[keep] for column in ("sparcle_cell", "sparcle_status")}
    )


def _at_most_a_million(tasks: list) -> pd.DataFrame:
    frames = []
    for frame in run(tasks, "Transcripts"):
        frames.append(frame)
        if sum(map(len, frames)) > _MOST_TRANSCRIPTS:
            raise ValueError(f"More than {_MOST_TRANSCRIPTS:,} transcripts lie in view. Choose a smaller `zoom`.")
    return pd.concat(frames, ignore_index=True)


def recovery(sdata: SpatialData, *, sparcle_key: str = "sparcle", ax: Axes | None = None) -> Axes:
    """Draw the share of the molecules that have a cell, from the segmentation through each iteration.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.tl.sparcle` has run.
    sparcle_key
        Its `key_added`.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.recovery(sdata)
    """
    shares = np.asarray(find(sdata, sparcle_key, "tl.sparcle", strict=False).model["share_by_iteration"])
    with _canvas.panel(ax, (4, 3)) as ax:
        ax.plot(shares, "o-", clip_on=False)
        for iteration in (0, len(shares) - 1):
            place = (iteration, shares[iteration])
            ax.annotate(f"{shares[iteration]:.0%}", place, (0, 7), textcoords="offset points", ha="center")
        ax.set(ylim=(0, 1), xlabel="iteration (0 is the segmentation)", ylabel="molecules with a cell")
        ax.margins(x=0.08)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax


def markers_before_after(
    sdata: SpatialData, *, sparcle_key: str = "sparcle", n_genes: int = 2, genes: Sequence[str] | None = None
) -> np.ndarray:
    """Draw each cluster's mean counts of the marker genes, in the segments and after reassignment.

    Each gene has one scale in both panels. Good reassignment darkens the markers in their own clusters and leaves the
    rest pale. The markers are chosen from the segmented counts alone.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.tl.sparcle` has run.
    sparcle_key
        Its `key_added`.
    n_genes
        Markers for each cluster.
    genes
        Genes to show in place of the markers.

    Returns
    -------
    The two axes.

    Examples
    --------
    >>> sf.pl.markers_before_after(sdata)
    """
    check_positive(n_genes=n_genes)
    table = find(sdata, sparcle_key, "tl.sparcle", strict=False).table
    groups = pd.Categorical(table.obs["cluster"]).remove_unused_categories()
    before, after = (
        centroids(sparse.csr_array(counts), groups.codes) for counts in (table.layers["segmented"], table.X)
    )
    if genes is None:
        columns = pd.unique(top_markers(profile_scores(before), n_genes)[1])
    else:
        columns = gene_positions(as_names(genes), list(table.var_names))
    if not len(columns):
        raise ValueError("There is no marker to show, as no gene sets a cluster apart. Name some in `genes`.")
    highest = np.maximum(after[:, columns].max(axis=0), 1e-12)
    width, height = _canvas.matrix_size(len(columns), len(groups.categories))
    with _canvas.new_figure((2 * width + 0.3, height)) as figure:
        axes = figure.subplots(1, 2, gridspec_kw={"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.3 / width})
        for ax, means, title in zip(axes, (before, after), ("before", "after"), strict=True):
            image = ax.imshow((means[:, columns] / highest).T, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            _canvas.name_ticks(ax, x=groups.categories, y=table.var_names[columns] if ax is axes[0] else [])
            ax.set(title=title, xlabel="cluster")
        _canvas.colorbar(axes[1], image, "mean count / gene's highest")
    return axes
