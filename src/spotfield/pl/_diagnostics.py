"""The SSAM paper's four panels for judging a cluster."""

import os
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from spatialdata import SpatialData

from spotfield._core.runtime.checks import as_seed, listed
from spotfield._elements.maps.class_maps import ClassMap, read_class_map
from spotfield._elements.maps.clusters import Clusters, sample_of
from spotfield._elements.store.lookup import results
from spotfield._elements.views.view import View, Zoom
from spotfield.pl import _canvas, _view
from spotfield.pl._classes import Classes, chosen_colors
from spotfield.pl._embedding import Basis, embedded

_MOST_GENES = 50


def diagnostics(
    sdata: SpatialData,
    *,
    cell_type: str | int,
    maxima_key: str = "maxima",
    labels_key: str | None = None,
    basis: Basis | None = None,
    zoom: Zoom = None,
    rng: int | np.random.Generator | None = 0,
) -> np.ndarray:
    """Draw the four panels by which to decide whether a cluster is kept, merged or dropped.

    They show where its vectors lie, which pixels it won on the map, its mean expression beside the best type of the
    reference (after :func:`~spotfield.tl.annotate`), and its place in an embedding.

    Parameters
    ----------
    sdata
        An object with clusters from :func:`~spotfield.tl.cluster`.
    cell_type
        The cluster, by its present name.
    maxima_key
        The maxima that were clustered; with several samples, the circles of one.
    labels_key
        The map. By default the de novo map made from these maxima, if there is one.
    basis, rng
        As in :func:`~spotfield.pl.embedding`.
    zoom
        The part of the slide to show, as (min x, min y, max x, max y) in µm.

    Returns
    -------
    The four axes.

    Examples
    --------
    >>> sf.pl.diagnostics(sdata, cell_type="3")
    """
    return _Pages.read(sdata, maxima_key, labels_key, basis, zoom, as_seed(rng)).draw(str(cell_type))


def diagnostics_pdf(
    sdata: SpatialData,
    *,
    path: str | os.PathLike[str],
    maxima_key: str = "maxima",
    labels_key: str | None = None,
    basis: Basis | None = None,
    zoom: Zoom = None,
    rng: int | np.random.Generator | None = 0,
) -> Path:
    """Write :func:`~spotfield.pl.diagnostics` of every cluster to one PDF, a page each.

    Parameters
    ----------
    sdata
        An object with clusters from :func:`~spotfield.tl.cluster`.
    path
        The file to write.
    maxima_key, labels_key, basis, zoom, rng
        As in :func:`~spotfield.pl.diagnostics`.

    Returns
    -------
    The path.

    Examples
    --------
    >>> sf.pl.diagnostics_pdf(sdata, path="clusters.pdf")
    """
    path = Path(path).expanduser()
    pages = _Pages.read(sdata, maxima_key, labels_key, basis, zoom, as_seed(rng))
    with PdfPages(path) as pdf:
        for name in pages.groups.categories:
            figure = pages.draw(name)[0].figure
            plt.close(figure)
            pdf.savefig(figure, dpi=150)
    return path


@dataclass
class _Pages:
    """What the pages of all clusters share."""

    groups: pd.Categorical
    colors: dict[str, str]
    on_slide: np.ndarray  # the rows in view
    coords: np.ndarray
    view: View
    classes: Classes | None
    signatures: pd.DataFrame
    reference: pd.DataFrame | None
    correlations: pd.DataFrame | None
    embedding: tuple[np.ndarray, np.ndarray, str]

    @classmethod
    def read(
        cls, sdata: SpatialData, maxima_key: str, labels_key: str | None, basis: str | None, zoom: Zoom, seed: int
    ) -> _Pages:
        result, rows = sample_of(sdata, maxima_key)
        clusters = Clusters.of(sdata, result)
        groups, coords = clusters.groups(), np.asarray(result.table.obsm["spatial"])
        view = View.around(coords[rows], zoom)
        class_map = read_class_map(sdata, labels_key, strict=False) if labels_key else _own_map(clusters, rows)
        stored = clusters.reference
        return cls(
            groups,
            clusters.colors(),
            rows & view.holds(coords),
            coords,
            view,
            None if class_map is None else Classes.read(class_map, view),
            clusters.signatures(groups, normalized=True),
            stored and pd.DataFrame(stored["profiles"], stored["names"], stored["genes"]),
            stored and clusters.correlations(groups, stored),
            embedded(clusters, basis, seed),
        )

    def draw(self, name: str) -> np.ndarray:
        if name not in self.colors:
            raise ValueError(f"There is no cell type {name!r}. The choices are: {listed(list(self.colors), 100)}.")
        color = chosen_colors(self.colors, name)
        with _canvas.new_figure((13, 10)) as figure:
            grid = figure.add_gridspec(2, 6, height_ratios=(3, 2), hspace=0.25, wspace=0.7)
            axes = np.array([figure.add_subplot(at) for at in (grid[0, :3], grid[0, 3:], grid[1, :4], grid[1, 4:])])
            places, pixels, profile, layout = axes
            _canvas.dots(places, self.coords[self.on_slide], self.groups[self.on_slide], color)
            places.set_title(f"Type {name}: {(self.groups == name).sum():,} vectors", **_canvas.PLAIN)
            if self.classes is None:
                pixels.text(0.5, 0.5, "No map yet: run tl.map_cell_types", ha="center", transform=pixels.transAxes)
            else:
                self.classes.draw(pixels, color)
            pixels.set_title("Its pixels on the map")
            for ax in (places, pixels):
                _view.frame(ax, self.view, "white")
            self._draw_profile(profile, name)
            rows, coords, method = self.embedding
            _canvas.dots(layout, coords, self.groups[rows], color)
            layout.set(xticks=[], yticks=[], title=method)
        return axes

    def _draw_profile(self, ax: Axes, name: str) -> None:
        profile, title = self.signatures.loc[name], "Mean expression"
        if len(profile) > _MOST_GENES:
            profile, title = profile.nlargest(_MOST_GENES), f"The {_MOST_GENES} highest genes"
        positions = np.arange(len(profile))
        ax.bar(positions, profile, color=self.colors[name])
        if self.reference is not None and self.correlations is not None:
            best = self.correlations.loc[name].idxmax()
            theirs = self.reference.loc[best]
            ours = self.signatures.loc[name, theirs.index]
            # A correlation ignores offset and scale, so the reference is drawn on the cluster's.
            theirs = (theirs - theirs.mean()) * ours.std() / (theirs.std() or 1) + ours.mean()
            ax.plot(positions, theirs.reindex(profile.index), "o", color="black", markersize=3)
            title += f"; dots: {best} (r = {self.correlations.loc[name, best]:.2f})"
        ax.set(xlim=(-1, len(profile)), ylabel="normalised expression")
        ax.set_title(title, **_canvas.PLAIN)
        _canvas.name_ticks(ax, x=profile.index)


def _own_map(clusters: Clusters, rows: np.ndarray) -> ClassMap | None:
    """The de novo map of the sample on which the rows lie."""
    maxima, sdata = clusters.result, clusters.sdata
    circles = maxima.elements
    density = maxima.densities[circles.index(clusters.table.obs["region"][rows].iloc[0])]
    for record in results(sdata):
        from_these = maxima.key in record.inputs and record.points == density.points
        if record.step == "tl.map_cell_types" and from_these and record.key in sdata.labels:
            return read_class_map(sdata, record.key, strict=False)
    return None
