"""One reading of each sample's maps and molecules, thinned to what a page can hold."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.geometry.grid import Window
from spotfield._elements.maps.class_pixels import class_names
from spotfield._elements.segmentation.from_column import FOV_COLUMNS
from spotfield._elements.views.classes import Square, squares
from spotfield._elements.views.molecules import chances_within, count_molecules, draw_molecules
from spotfield._report.samples import Sample

#: Scores are kept in this many steps from 0 to 1.
SCORE_STEPS = 20

# For all samples together. A labelled pixel takes about half a byte of the page, and a molecule two. The browser holds
# three bytes for every pixel of a square that has any label.
_MOST_LABELLED, _MOST_HELD, _MOST_MARKER_MOLECULES = 16_000_000, 80_000_000, 800_000
_MOST_PLANES = 10
_FAIR_DRAW = 400_000  # molecules of each sample, by which its fields of view are compared


@dataclass
class Plane:
    z: float | None  # None for the view from above
    types: list[Square]  # their scores are whole steps
    domains: list[Square]


@dataclass
class Survey:
    """What was read of a sample."""

    sample: Sample
    step: int  # every so many pixels of the map were taken
    tissue: list[Window]  # the squares that have a cell type
    planes: list[Plane]
    pixels: pd.Series  # of each type in view, before thinning
    scores: pd.Series  # the mean of each type, missing if the map has none
    markers: pd.DataFrame  # molecules: x, y and `gene`, a position among the page's genes
    marker_chances: np.ndarray  # the share of each gene's molecules that those are
    fair_draw: pd.DataFrame  # molecules of all genes alike, with any column that names their field of view

    @property
    def domain_pixels(self) -> pd.Series:
        names = class_names(self.sample.domains) if self.sample.domains else []
        return _summed([square.counts for square in self.planes[0].domains], names)


def survey(sdata: SpatialData, samples: list[Sample], genes: list[str]) -> list[Survey]:
    """Read the samples, and the molecules of `genes`."""
    counted = [[(one.window, one.counts, one.n_seen) for one in squares(each.types, each.view)] for each in samples]
    n_labelled = sum(n_seen for sample in counted for _, _, n_seen in sample)
    n_held = sum(math.prod(window.shape) for sample in counted for window, _, _ in sample)
    load = max(n_labelled / _MOST_LABELLED, n_held / _MOST_HELD, 1e-9)
    step = math.ceil(math.sqrt(load))
    n_planes = min(int(step**2 / load) - 1, _MOST_PLANES)
    surveys = []
    for sample, found in zip(samples, counted, strict=True):
        names, tissue = class_names(sample.types), [window for window, _, _ in found]
        planes = [_plane(sample, z, step, tissue) for z in (None, *_heights(sample, n_planes))]
        pixels = _summed([counts for _, counts, _ in found], names)
        molecules = _molecules(sdata, sample, genes, _MOST_MARKER_MOLECULES // len(samples))
        surveys.append(Survey(sample, step, tissue, planes, pixels, _mean_scores(planes[0], names), *molecules))
    return surveys


def _summed(counts: list[np.ndarray], names: list[str]) -> pd.Series:
    return pd.Series(sum(counts, np.zeros(len(names) + 1, int))[1:], names)


def _heights(sample: Sample, most: int) -> list[float]:
    """The middles of evenly spaced planes."""
    grid = sample.types.grid
    if grid.planes == 1:
        return []
    n = min(most, grid.planes)
    planes = [(2 * index + 1) * grid.planes // (2 * n) for index in range(n)]
    return [round(grid.origin[2] + (plane + 0.5) * grid.pixel_size, 3) for plane in planes]


def _plane(sample: Sample, z: float | None, step: int, tissue: list[Window]) -> Plane:
    types = []
    for square in squares(sample.types, sample.view, z, step=step, scored=True, among=tissue):
        if square.score is not None:
            square.score = np.rint(np.fmax(square.score, 0).clip(max=1) * SCORE_STEPS).astype(np.uint8)
        types.append(square)
    return Plane(z, types, list(squares(sample.domains, sample.view, z, step=step)) if sample.domains else [])


def _mean_scores(plane: Plane, names: list[str]) -> pd.Series:
    sums, counts = np.zeros((2, len(names) + 1))
    for square in plane.types:
        if square.score is not None:
            classes = square.classes[::2, ::2].ravel()
            sums += np.bincount(classes, square.score[::2, ::2].ravel(), len(sums))
            counts += np.bincount(classes, minlength=len(sums))
    return pd.Series(sums[1:], names) / counts[1:] / SCORE_STEPS


def _molecules(
    sdata: SpatialData, sample: Sample, genes: list[str], budget: int
) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame]:
    if sample.field is None:
        nothing = pd.DataFrame({"x": [], "y": [], "gene": []})
        return nothing, np.ones(len(genes)), nothing
    slide = sample.field.slide(sdata)
    totals = count_molecules(slide, sample.view)
    totals = totals.reindex(list(dict.fromkeys([*genes, *totals.index])), fill_value=0)
    chances, fair = np.zeros(len(totals)), _FAIR_DRAW / max(totals.sum(), 1)
    chances[: len(genes)] = chances_within(totals.to_numpy()[: len(genes)], budget)
    drawn = draw_molecules(slide, list(totals.index), np.maximum(chances, fair), sample.view, FOV_COLUMNS)
    markers = drawn.loc[drawn["lot"] < chances[drawn["gene"]], ["x", "y", "gene"]]
    return markers, chances[: len(genes)], drawn[drawn["lot"] < fair]
