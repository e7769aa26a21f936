from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import dask.dataframe as dd
import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData
from spatialdata.models import PointsModel, ShapesModel, TableModel

from spotfield._core.model.known_types import membership, usual_types
from spotfield._core.runtime.arrays import frequencies
from spotfield._core.runtime.checks import listed
from spotfield._core.simulate.artefacts import Artefacts
from spotfield._core.simulate.layout import PACKINGS
from spotfield._core.simulate.tissue import draw_tissue, draw_types

_OFF_LEVEL = 0.004  # of a marker, in the other types
_ROWS_PER_PARTITION = 2_000_000
_MOST_MOLECULES = 100_000_000
_LARGEST_VOLUME = 2e9


def simulate(
    *,
    size: float | tuple[float, float] = 500.0,
    n_genes: int = 100,
    n_types: int = 12,
    cell_types: Sequence[str] | None = None,
    density: float = 1.0,
    packing: Literal["loose", "dense"] = "loose",
    ndim: Literal[2, 3] = 2,
    thickness: float = 10.0,
    n_layers: int = 4,
    background: float = 0.08,
    leak: float = 0.1,
    rare_share: float = 0.003,
    gradient: float = 0.0,
    field_effects: float = 0.0,
    overlap: float = 0.0,
    rings: float = 0.0,
    dominant: float = 0.0,
    rng: int | np.random.Generator | None = 0,
) -> SpatialData:
    """Simulate a layered tissue in which the origin of every molecule is known.

    The tissue is meant to be hard. Types come in related families and differ in size and depth. Cells are elongated
    and touch, their nuclei are off centre, and genes differ in how near the nucleus they lie. Some molecules leak from
    their cell, some belong to none, and holes hold no cell at all.

    Parameters
    ----------
    size
        Side of the slide in µm, or its width and height.
    n_genes
        Number of genes.
    n_types
        Number of cell types. With more than two, the last one is rare and related to no other.
    cell_types
        In place of `n_types` and `n_genes`: usual cell types, such as ``["T cell", "fibroblast"]``. The genes are then
        their real markers, at made-up levels.
    density
        Molecules per µm² of slide.
    packing
        How tightly the cells lie.
    ndim
        With 3, molecules have a ``z``, and the tissue is a stack of sheets of cells, each about 10 µm thick.
    thickness
        Depth in µm of a 3D tissue.
    n_layers
        Number of layers, which are wavy bands along x with different shares of the types.
    background
        Share of the molecules that come from no cell and lie anywhere.
    leak
        Share of a cell's molecules that have drifted by a few µm.
    rare_share
        Expected share of the cells that are of the rare type.
    gradient
        Standard deviation, over the genes, of the log fold change from one end of y to the other. Try 1.
    field_effects
        Standard deviation of each gene's log efficiency between square fields of view of 200 µm. Try 0.3. Like
        `gradient`, it works by dropping molecules.
    overlap
        Share of a cell's molecules that lie above or below a neighbour, in a 2D section. They then have a ``z``.
    rings
        From 0 to 1: how far the molecules keep out of the nucleus, as in seqFISH.
    dominant
        Share of the cells' molecules that are one gene, which the last type secretes. Try 0.5 with a `rare_share` of
        0.02.
    rng
        Seed or generator.

    Returns
    -------
    A SpatialData object, in µm, with

    ``points["transcripts"]``
        ``x``, ``y``, (``z``), ``gene`` and the truth: ``true_cell`` (the cell that made the molecule), ``true_type``
        (its type, missing for background), ``cell_at`` and ``nucleus_id`` (the cell whose outline, or nucleus, holds
        the place). The id 0 means none.
    ``shapes["nucleus_boundaries"]``
        The nuclei, indexed by cell id.
    ``tables["truth"]``
        A row a cell: the true counts in ``X``; ``obs`` columns ``cell_type``, ``layer`` and ``outline`` (as WKT);
        ``obsm["spatial"]``; and the types' true gene frequencies in ``varm["signatures"]``.

    Examples
    --------
    >>> sdata = sf.datasets.simulate(size=300, n_genes=50)
    >>> sf.tl.ssam(sdata, signatures=sdata["truth"].varm["signatures"])
    """
    width, height = (float(side) for side in np.broadcast_to(size, 2))
    for holds, rule in [
        (min(width, height) >= 20, "size must be at least 20 µm"),
        (min(n_genes, n_types, n_layers) >= 1, "n_genes, n_types and n_layers must be at least 1"),
        (density * width * height >= 1 and thickness > 0, "density and thickness must be positive"),
        (packing in PACKINGS, f"packing must be one of {list(PACKINGS)}"),
        (ndim in (2, 3), "ndim must be 2 or 3"),
        (all(0 <= s < 1 for s in (background, leak, rare_share)), "background, leak and rare_share must be in [0, 1)"),
        (0 <= overlap < 1 and 0 <= dominant < 1 and 0 <= rings <= 1, "overlap, rings and dominant must be from 0 to 1"),
        (min(gradient, field_effects) >= 0, "gradient and field_effects must not be negative"),
        (ndim == 2 or not overlap, "overlap is for 2D sections"),
        (density * width * height <= _MOST_MOLECULES, "at most 100 million molecules fit: lower size or density"),
        (width * height * (thickness if ndim == 3 else 10) <= _LARGEST_VOLUME, "at most 2 mm³ fit: lower size"),
    ]:
        if not holds:
            raise ValueError(f"Cannot simulate this tissue: {rule}.")

    types_rng, tissue_rng = np.random.default_rng(rng).spawn(2)
    genes, type_names, markers = _names("gene", n_genes), _names("type", n_types), None
    if cell_types is not None:
        type_names, (genes, markers) = list(cell_types), _markers_of(cell_types)
        n_types, n_genes = markers.shape
    types = draw_types(n_genes=n_genes, n_types=n_types, n_layers=n_layers, rare_share=rare_share, rng=types_rng)
    if markers is not None:
        types = replace(types, frequencies=frequencies(np.sqrt(types.frequencies) * np.where(markers, 1, _OFF_LEVEL)))
    tissue = draw_tissue(
        types,
        size=(width, height),
        density=density,
        packing=packing,
        thickness=thickness if ndim == 3 else None,
        background=background,
        leak=leak,
        artefacts=Artefacts(gradient, field_effects, overlap, rings, dominant),
        rng=tissue_rng,
    )
    axes = list("xyz"[: tissue.coordinates.shape[1]])
    molecules = pd.DataFrame(tissue.coordinates, columns=axes).assign(
        gene=pd.Categorical.from_codes(tissue.gene, genes),
        true_cell=tissue.true_cell,
        true_type=pd.Categorical.from_codes(np.append(-1, tissue.cell_type)[tissue.true_cell], type_names),
        cell_at=tissue.cell_at,
        nucleus_id=tissue.nucleus_at,
    )
    points = PointsModel.parse(dd.from_pandas(molecules, chunksize=_ROWS_PER_PARTITION, sort=False), feature_key="gene")

    ids = np.arange(1, len(tissue.cell_type) + 1)
    nuclei = ShapesModel.parse(gpd.GeoDataFrame(geometry=shapely.polygons(tissue.nuclei), index=ids))
    made = tissue.true_cell > 0
    counts = sparse.csr_array(
        (np.ones(made.sum(), np.int32), (tissue.true_cell[made] - 1, tissue.gene[made])), shape=(len(ids), n_genes)
    )
    obs = pd.DataFrame(
        {
            "region": pd.Categorical(["nucleus_boundaries"] * len(ids)),
            "cell_id": ids,
            "cell_type": pd.Categorical.from_codes(tissue.cell_type, type_names),
            "layer": pd.Categorical.from_codes(tissue.cell_layer, _names("layer", n_layers)),
            "outline": shapely.to_wkt(shapely.polygons(tissue.outlines), rounding_precision=4),
        },
        index=ids.astype(str),
    )
    truth = AnnData(counts, obs=obs, var=pd.DataFrame(index=genes), obsm={"spatial": tissue.centers})
    truth.varm["signatures"] = pd.DataFrame(tissue.frequencies.T, index=genes, columns=type_names)
    return SpatialData(
        points={"transcripts": points},
        shapes={"nucleus_boundaries": nuclei},
        tables={
            "truth": TableModel.parse(truth, region="nucleus_boundaries", region_key="region", instance_key="cell_id")
        },
        attrs={"spotfield": {"microns": {"transcripts": axes}}},
    )


def _markers_of(names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The genes, and types by genes whether it is a marker."""
    known = {one.name: one.markers for one in usual_types()}
    if not len(names) or not set(names) <= known.keys():
        raise ValueError(f"`cell_types` must be among {listed(list(known)[::-1], len(known))}.")
    genes = sorted({gene for name in names for gene in known[name]})
    return genes, membership([known[name] for name in names], genes)


def _names(stem: str, n: int) -> list[str]:
    """Numbered names that sort in order."""
    return [f"{stem}_{number:0{len(str(n))}}" for number in range(1, n + 1)]
