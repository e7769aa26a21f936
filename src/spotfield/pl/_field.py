"""The density, its local maxima and their thresholds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.ticker import LogLocator, NullFormatter
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.field import kde
from spotfield._core.field.lazy_field import lazy_field
from spotfield._core.field.maxima import find_pixels, neighbor_density, vectors_at
from spotfield._core.runtime.checks import as_seed, check_positive
from spotfield._elements.maps.class_maps import placed
from spotfield._elements.maps.clusters import Clusters, sample_of
from spotfield._elements.maps.fields import Field, find_field
from spotfield._elements.references.matching import gene_positions
from spotfield._elements.store.frame import Frame
from spotfield._elements.store.lookup import made_by, results
from spotfield._elements.store.rasters import finest
from spotfield._elements.store.record import Record
from spotfield._elements.views.view import View, Zoom
from spotfield.pl import _canvas, _overlays, _view

_HISTOGRAM_VECTORS = 20_000
_COLORED_BY = {"cell_type": "cell type", "total": "total density", "neighbor_density": "density of their neighbours"}


def density(
    sdata: SpatialData,
    *,
    density_key: str = "density",
    gene: str | None = None,
    zoom: Zoom = None,
    z: float | None = None,
    image_key: str | None = None,
    channel: str | int | None = None,
    genes: str | Sequence[str] | None = None,
    cells_key: str | None = None,
    vmax: float | None = None,
    cmap: str = "magma",
    scale_bar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw the density of all molecules, or of one gene.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.pp.density` has run. A gene needs no ``vector_field`` image.
    density_key
        The density image.
    gene
        One gene to show. By default, the sum of all.
    zoom
        The part to show, as (min x, min y, max x, max y) in µm.
    z
        The height in µm of one plane of a 3D field. By default the planes are summed.
    image_key, channel, genes, cells_key
        As in :func:`~spotfield.pl.cell_types`. An image shows through where the density is low.
    vmax
        The top of the colour scale. By default the 99.5th percentile of the pixels above zero.
    cmap
        The name of a matplotlib colour map.
    scale_bar
        Draw a scale bar.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes, in µm.

    Examples
    --------
    >>> sf.pl.density(sdata)
    >>> sf.pl.density(sdata, gene="Plp1", zoom=(500, 400, 900, 700))
    """
    check_positive(vmax=vmax)
    field = find_field(sdata, density_key, strict=False)
    array, grid, frame = _layer(sdata, field, gene)
    view = View.on(grid, zoom)
    pixels, extent = view.read(array, grid, z, lambda planes: planes.sum(axis=0))
    if vmax is None:
        vmax = float(np.percentile(pixels[pixels > 0], 99.5)) if pixels.any() else 1.0
    with _canvas.panel(ax, _view.panel_size(view)) as ax:
        image = ax.imshow(pixels, extent=extent, cmap=cmap, vmin=0, vmax=vmax)
        background = image.cmap(0)
        if image_key is not None:
            image.set_alpha(0.85 * np.sqrt((pixels / vmax).clip(0, 1)))
        _overlays.draw_image(ax, sdata, image_key, channel, frame, view, background)
        _overlays.draw_outlines(ax, sdata, cells_key, frame, view, background)
        marks = _overlays.draw_genes(ax, sdata, genes, field, view, z, background)
        _view.frame(ax, view, background, scale_bar)
        _view.set_title(ax, density_key, "density", grid, z, words=None if gene is None else f"Density of {gene}")
        _canvas.colorbar(ax, ScalarMappable(image.norm, image.cmap), "molecules per pixel")
        _canvas.legend(ax, {}, marks, below=True)
    return ax


def _layer(sdata: SpatialData, field: Field, gene: str | None) -> tuple[Any, Any, Frame]:
    """A lazy array of the total or of one gene, with its grid and frame."""
    key = field.key if gene is None else field.vector_field
    if key is not None and key in made_by(sdata, field.record):
        image = finest(sdata.images[key])
        channel = 0 if gene is None else gene_positions([gene], image.coords["c"].values.tolist())[0]
        return image.data[channel], *placed(sdata.images[key], key, field.record.geometry)
    if gene is None:
        raise ValueError(f"The image {key!r} is gone. Run `pp.density` again.")
    slide, tiles = field.open(sdata)
    layer = lazy_field(tiles, field.grid, field.bandwidth)[gene_positions([gene], tiles.genes)[0]]
    return layer, field.grid, slide.frame


def maxima(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    color: str | None = None,
    zoom: Zoom = None,
    image_key: str | None = None,
    channel: str | int | None = None,
    cells_key: str | None = None,
    size: float | None = None,
    legend: bool = True,
    scale_bar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw where the local maxima lie.

    Parameters
    ----------
    sdata
        An object with maxima from :func:`~spotfield.pp.local_maxima`.
    maxima_key
        The maxima; with several samples, the circles of one.
    color
        ``"cell_type"``, ``"cluster"``, ``"total"``, ``"neighbor_density"`` or a gene. By default the cell type if
        there are clusters, and otherwise the total. Maxima with no type are grey.
    zoom
        The part to show, as (min x, min y, max x, max y) in µm.
    image_key, channel, cells_key
        As in :func:`~spotfield.pl.cell_types`.
    size
        The area of a dot in points². By default it follows their number.
    legend
        Draw the legend or colour bar.
    scale_bar
        Draw a scale bar.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes, in µm.

    Examples
    --------
    >>> sf.pl.maxima(sdata)
    >>> sf.pl.maxima(sdata, color="neighbor_density")
    """
    result, rows = sample_of(sdata, maxima_key)
    color = color or ("cell_type" if "cell_type" in result.table.obs else "total")
    coords = np.asarray(result.table.obsm["spatial"])[rows]
    view = View.around(coords, zoom)
    seen = view.holds(coords)
    with _canvas.panel(ax, _view.panel_size(view)) as ax:
        if color in ("cell_type", "cluster"):
            clusters = Clusters.of(sdata, result)
            shown = _canvas.dots(ax, coords[seen], clusters.groups(color)[rows][seen], clusters.colors(color), size)
            _canvas.legend(ax, shown if legend else {})
        else:
            values, unit = _values(result, rows, color)
            order = np.flatnonzero(seen)[np.argsort(values[seen])]
            style = _canvas.dot_style(len(order), size)
            dots = ax.scatter(*coords[order, :2].T, c=values[order], vmin=0, cmap="viridis", **style)
            if legend:
                _canvas.colorbar(ax, dots, unit)
        if image_key or channel or cells_key:
            frame = Frame.of(sdata[result.table.obs["region"][rows].iloc[0]], np.eye(4))
            _overlays.draw_image(ax, sdata, image_key, channel, frame, view, "white")
            _overlays.draw_outlines(ax, sdata, cells_key, frame, view, "white")
        _view.frame(ax, view, "white", scale_bar)
        _view.set_title(ax, maxima_key, "maxima", words=f"Local maxima by {_COLORED_BY.get(color, color)}")
    return ax


def _values(result: Record, rows: np.ndarray, color: str) -> tuple[np.ndarray, str]:
    table = result.table
    if color == "neighbor_density":
        coords = np.asarray(table.obsm["spatial"])[rows]
        unit = "maxima per µm" + "²³"[coords.shape[1] - 2]
        return neighbor_density(coords, result.params["n_neighbors"]), unit
    if color == "total":
        return table.obs["total"].to_numpy()[rows], "molecules per pixel"
    column = sparse.csr_array(table.X[:, gene_positions([color], list(table.var_names))])
    return column.toarray()[rows, 0], "molecules per pixel"


def thresholds(
    sdata: SpatialData,
    *,
    density_key: str = "density",
    gene_threshold: float | None = None,
    total_threshold: float | None = None,
    rng: int | np.random.Generator | None = 0,
) -> np.ndarray:
    """Draw histograms from which to choose the thresholds of :func:`~spotfield.pp.local_maxima`.

    They count the maxima of the density before any threshold, by their highest gene and by their total. Lone molecules
    pile up at the height of one kernel, and a good threshold lies just above it.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.pp.density` has run.
    density_key
        The density image.
    gene_threshold, total_threshold
        Thresholds to mark. By default those of the maxima found on this density, if there are any.
    rng
        Seed for the sample of at most 20,000 maxima.

    Returns
    -------
    The two axes.

    Examples
    --------
    >>> sf.pp.density(sdata)
    >>> sf.pl.thresholds(sdata, gene_threshold=0.027, total_threshold=0.04)
    """
    field = find_field(sdata, density_key)
    tiles, height = field.open(sdata)[1], kde.kernel_height(field.bandwidth, field.grid)
    pixels = find_pixels(tiles, field.grid, field.bandwidth, threshold=height / 10, size=3)[0]
    if not len(pixels):
        raise ValueError(f"{density_key!r} has no local maximum.")
    pixels = np.random.default_rng(as_seed(rng)).permutation(pixels)[:_HISTOGRAM_VECTORS]
    vectors = vectors_at(tiles, field.grid, field.bandwidth, pixels)
    used = next(
        (
            result.params
            for result in results(sdata)
            if result.step == "pp.local_maxima" and field.record.fingerprint in result.inputs.values()
        ),
        {},
    )
    panels = [
        ("highest gene", vectors.max(axis=1).toarray(), gene_threshold, used.get("gene_threshold")),
        ("total", vectors.sum(axis=1), total_threshold, used.get("total_threshold")),
    ]
    with _canvas.new_figure((10, 3.6)) as figure:
        axes = figure.subplots(1, 2)
        for ax, (name, values, given, stored) in zip(axes, panels, strict=True):
            _histogram(ax, pd.Series(np.ravel(values)), height, stored if given is None else given)
            ax.set(xlabel=f"{name} (molecules per pixel)", ylabel="local maxima")
    return axes


def _histogram(ax: Axes, values: pd.Series, height: float, threshold: float | None) -> None:
    low, high = max(min(values.min(), height), height / 10) / 1.2, max(values.max(), height) * 1.2
    ax.hist(values.clip(low), np.geomspace(low, high, 80), color="#4c72b0")
    ax.axvline(height, color="black", linestyle=":", label="one molecule")
    if threshold is not None:
        ax.axvline(
            threshold, color="#d62728", label=f"threshold {threshold:.3g}: {(values > threshold).mean():.0%} pass"
        )
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.legend(fontsize=8, frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
