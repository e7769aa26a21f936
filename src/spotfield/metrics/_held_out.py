"""How well a map predicts molecules that it has not seen."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from spatialdata import SpatialData
from spatialdata.models import PointsModel

from spotfield._core.runtime.tasks import run, task
from spotfield._elements.maps.class_maps import read_class_map
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.slide import Slide
from spotfield.tl._ssam import ssam

_HIDDEN_SHARE = 0.3

Labeller = Callable[[pd.DataFrame, np.ndarray], np.ndarray]


def held_out_bits(
    sdata: SpatialData,
    *,
    points_key: str | list[str] | None = None,
    microns_per_unit: float | list[float] | None = None,
    labeller: Labeller | None = None,
    n_splits: int = 3,
    rng: int | np.random.Generator = 0,
) -> float:
    """Score a way of mapping cell types on a slide with no truth.

    Hides 30% of the molecules and maps the rest. Each label's gene frequencies are estimated on half of the hidden
    molecules, with as many pseudo-counts of the overall frequencies as there are genes. The score is the mean, over
    the other half, of log2(frequency given the label / overall frequency). Background is a label. The molecules are
    held in memory, so crop a whole slide first.

    Parameters
    ----------
    sdata
        An object with a points element.
    points_key, microns_per_unit
        As in :func:`~spotfield.pp.density`.
    labeller
        ``labeller(molecules, places)`` gets the visible molecules as a DataFrame of ``x``, ``y`` in µm and ``gene``,
        and returns a label for each row of `places`. By default the de novo map of :func:`~spotfield.tl.ssam`.
    n_splits
        How many random splits to average.
    rng
        The seed.

    Returns
    -------
    Bits a molecule. Higher is better, and a map that says nothing scores about 0.

    Examples
    --------
    >>> sf.metrics.held_out_bits(sdata)
    """
    slide = Slide(sdata, points_key, microns_per_unit=microns_per_unit)
    genes = pd.Index(slide.tiles().genes)
    molecules = pd.concat(run([task(_molecules, batch, genes=genes) for batch in slide.batches()]), ignore_index=True)
    generator, scores = np.random.default_rng(rng), []
    for _ in range(n_splits):
        hidden = generator.random(len(molecules)) < _HIDDEN_SHARE
        labels = (labeller or _de_novo)(
            molecules[~hidden].reset_index(drop=True), molecules[hidden][["x", "y"]].to_numpy()
        )
        codes = molecules["gene"].cat.codes.to_numpy()[hidden]
        scores.append(
            _bits(np.unique(labels, return_inverse=True)[1], codes, len(genes), generator.random(len(codes)) < 0.5)
        )
    return float(np.mean(scores))


def _molecules(batch: Batch, genes: pd.Index) -> pd.DataFrame:
    rows = np.flatnonzero(batch.used)
    if batch.counts is not None:
        rows = np.repeat(rows, np.rint(batch.counts[rows]).astype(int))
    gene = pd.Categorical.from_codes(genes.get_indexer(batch.names)[batch.codes[rows]], genes)
    return pd.DataFrame(batch.coords[rows], columns=["x", "y"]).assign(gene=gene)


def _de_novo(molecules: pd.DataFrame, places: np.ndarray) -> np.ndarray:
    visible = SpatialData(points={"molecules": PointsModel.parse(molecules, feature_key="gene")})
    ssam(visible, microns_per_unit=1)
    return read_class_map(visible, "cell_types").raster().at(places)


def _bits(labels: np.ndarray, genes: np.ndarray, n_genes: int, fitting: np.ndarray) -> float:
    counts = np.zeros((labels.max() + 1, n_genes))
    np.add.at(counts, (labels[fitting], genes[fitting]), 1)
    overall = (counts.sum(axis=0) + 1) / (counts.sum() + n_genes)
    given_label = (counts + n_genes * overall) / (counts.sum(axis=1, keepdims=True) + n_genes)
    return float(np.log2(given_label / overall)[labels[~fitting], genes[~fitting]].mean())
