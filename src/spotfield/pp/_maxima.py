"""Sampling the vector field."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData
from spatialdata.models import ShapesModel

from spotfield._core.field import kde
from spotfield._core.field.maxima import find_pixels, neighbor_density, vectors_at
from spotfield._core.runtime.checks import as_seed, check_choice, check_positive
from spotfield._core.runtime.draws import draws_at
from spotfield._elements.maps.fields import Field, find_field
from spotfield._elements.maps.masks import read_mask
from spotfield._elements.store.freshness import sources_of
from spotfield._elements.store.keys import claim
from spotfield._elements.store.lookup import lookup
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import annotating, store
from spotfield._settings import logger

# The normalised vectors are dense, and must fit in memory.
_MOST_VALUES, _MOST_VECTORS = 60_000_000, 200_000
_FEW_VALUES, _FEW_VECTORS = 4_000_000, 12_000


def local_maxima(
    sdata: SpatialData,
    *,
    density_key: str = "density",
    gene_threshold: float | None = None,
    total_threshold: float | None = None,
    size: int = 3,
    sampling: Literal["maxima", "random"] = "maxima",
    n_vectors: int | None = None,
    mask_key: str | None = None,
    min_neighbor_density: float | None = None,
    n_neighbors: int = 100,
    key_added: str = "maxima",
    rng: int | np.random.Generator = 0,
) -> None:
    """Sample the vector field at the local maxima of the density, which stand in for cells.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.pp.density` has run.
    density_key
        The density image.
    gene_threshold, total_threshold
        What a vector's highest gene and its total must exceed, in molecules a pixel. By default the paper's (0.027
        and 0.04 in 2D, 0.0055 and 0.0035 in 3D), scaled with the height of the kernel.
    size
        A maximum is the highest pixel of a square or cube of this odd side.
    sampling
        ``"random"`` draws pixels above the thresholds instead, by default as many as there are maxima.
    n_vectors
        Keep at most this many, drawn at random. By default 200,000, or 60 million over the number of genes if less.
    mask_key
        Shapes or labels outside which nothing is sampled.
    min_neighbor_density, n_neighbors
        Drop maxima whose `n_neighbors` nearest maxima are sparser than this many per µm² (µm³ in 3D), as they are
        outside the tissue. The paper uses 0.002 for osmFISH.
    key_added
        The name of the circles.
    rng
        The seed.

    Returns
    -------
    Adds the circles ``maxima`` and the table ``maxima_table``, with the vectors in a sparse ``X``, their sums in
    ``obs["total"]`` and their positions in µm in ``obsm["spatial"]``.

    Examples
    --------
    >>> sf.pp.local_maxima(sdata, gene_threshold=0.027, total_threshold=0.04)
    """
    before = lookup(sdata, key_added)
    after = add_maxima(
        sdata,
        {key_added: find_field(sdata, density_key)},
        key_added,
        gene_threshold=gene_threshold,
        total_threshold=total_threshold,
        size=size,
        sampling=sampling,
        n_vectors=n_vectors,
        mask_key=mask_key,
        min_neighbor_density=min_neighbor_density,
        n_neighbors=n_neighbors,
        rng=rng,
    )
    # The very same maxima keep their normalisation and clusters, and so the maps made from them stay valid.
    if before is not None and before.table_key == after.table_key and before.stages:
        same = before.fingerprint == after.fingerprint and before.table.shape == after.table.shape
        if same:
            sdata[after.table_key] = before.table


def add_maxima(
    sdata: SpatialData,
    fields: Mapping[str, Field],
    key: str,
    *,
    gene_threshold: float | None = None,
    total_threshold: float | None = None,
    size: int = 3,
    sampling: str = "maxima",
    n_vectors: int | None = None,
    mask_key: str | None = None,
    min_neighbor_density: float | None = None,
    n_neighbors: int = 100,
    few: bool = False,
    rng: int | np.random.Generator = 0,
) -> Record:
    """Add circles for each of several fields with one kernel, under their keys in `fields`, and one table for all.

    `few` serve where nothing is learnt from them, and they only show the states.
    """
    check_choice("sampling", sampling, ("maxima", "random"))
    check_positive(n_vectors=n_vectors, min_neighbor_density=min_neighbor_density, n_neighbors=n_neighbors)
    if size < 3 or size % 2 != 1:
        raise ValueError(f"`size` must be an odd number of at least 3, not {size!r}.")
    for name, value in (("gene_threshold", gene_threshold), ("total_threshold", total_threshold)):
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) < np.inf):
            raise ValueError(f"`{name}` must be a number of at least 0, not {value!r}.")
    first = next(iter(fields.values()))
    points = [name for field in fields.values() for name in field.points]
    claim(sdata, [*fields, f"{key}_table"], "pp.local_maxima", points)
    defaults = kde.paper_thresholds(first.bandwidth, first.grid)
    params = {
        "gene_threshold": float(defaults[0] if gene_threshold is None else gene_threshold),
        "total_threshold": float(defaults[1] if total_threshold is None else total_threshold),
        "size": int(size),
        "sampling": sampling,
        "n_vectors": n_vectors,
        "mask_key": mask_key,
        "min_neighbor_density": min_neighbor_density,
        "n_neighbors": n_neighbors,
        "rng": as_seed(rng),
        "count_scale": kde.count_scale(first.bandwidth, first.grid),
    }
    circles, samples = {}, []
    for name, field in fields.items():
        circles[name], vectors, coords, genes = _sample(sdata, field, params, len(fields), few)
        samples.append((vectors, coords, genes))
    all_genes = pd.Index(list(dict.fromkeys(gene for _, _, genes in samples for gene in genes)))
    widened = [
        sparse.csr_array((X.data, all_genes.get_indexer(genes)[X.indices], X.indptr), (X.shape[0], len(all_genes)))
        for X, _, genes in samples
    ]
    X = sparse.vstack(widened, format="csr")
    X.sort_indices()
    obs = pd.DataFrame({"maximum": np.concatenate([one.index for one in circles.values()]), "total": X.sum(axis=1)})
    table = AnnData(
        X,
        obs=obs.set_axis(obs.index.astype(str)),
        var=pd.DataFrame(index=all_genes),
        obsm={"spatial": np.concatenate([coords for _, coords, _ in samples])},
    )
    regions = np.repeat(list(circles), [len(one) for one in circles.values()]).tolist()
    record = Record(
        "pp.local_maxima",
        params,
        points=points,
        inputs={field.key: field.record.fingerprint for field in fields.values()},
        sources=sources_of(sdata, [mask_key], points[0]),
        densities=[field.record for field in fields.values()],
    )
    return store(sdata, key, record, annotating(table, regions, "maximum"), circles, content=table.obsm["spatial"])


def _sample(sdata: SpatialData, field: Field, params: dict[str, Any], n_samples: int, few: bool) -> tuple:
    slide, tiles = field.open(sdata)
    grid, seed = field.grid, params["rng"]
    inside = None if params["mask_key"] is None else read_mask(sdata, params["mask_key"], slide.frame)
    most = min(_MOST_VECTORS, _MOST_VALUES // len(tiles.genes))
    most = min(most, max(_FEW_VECTORS, _FEW_VALUES // len(tiles.genes))) if few else most
    most = int(params["n_vectors"] or most // n_samples)

    def pixels(size: int, share: float = 1.0) -> tuple[np.ndarray, int]:
        options = {"threshold": params["total_threshold"], "size": size, "share": share, "seed": seed}
        found, n_above = find_pixels(tiles, grid, field.bandwidth, **options)
        return (found if inside is None else found[inside(grid.centres(found))]), n_above

    def passing(candidates: np.ndarray, most: int) -> tuple[np.ndarray, sparse.csr_array, float]:
        """Up to `most` candidates above the gene threshold, their vectors, and the share of candidates drawn."""
        queue, n_seen = np.argsort(draws_at(candidates, seed + 1), kind="stable"), 0
        kept, parts = [queue[:0]], [vectors_at(tiles, grid, field.bandwidth, candidates[:0])]
        while n_seen < len(queue) and (room := most - sum(map(len, kept))) > 0:
            drawn = queue[n_seen : n_seen + most]
            vectors = vectors_at(tiles, grid, field.bandwidth, candidates[drawn])
            good = np.flatnonzero(vectors.max(axis=1).toarray().ravel() > params["gene_threshold"])[:room]
            n_seen += good[-1] + 1 if len(good) == room else len(drawn)
            kept.append(drawn[good])
            parts.append(vectors[good])
        rows = np.concatenate(kept)
        order = np.argsort(rows)
        return candidates[rows[order]], sparse.vstack(parts, format="csr")[order], n_seen / max(len(queue), 1)

    candidates, n_above = pixels(params["size"])
    indices, vectors, share = passing(candidates, most)
    if params["sampling"] == "random":
        n_wanted = int(params["n_vectors"] or len(indices))
        indices, vectors, _ = passing(pixels(1, 50 * max(n_wanted, len(candidates)) / max(n_above, 1))[0], n_wanted)
    elif share < 1:
        logger.info(f"pp.local_maxima: kept {len(indices):,} maxima, a random {share:.0%}; see `n_vectors`")
    coords = grid.centres(indices)
    if params["min_neighbor_density"] is not None and len(coords):
        dense = neighbor_density(coords, params["n_neighbors"]) / share >= params["min_neighbor_density"]
        coords, vectors = coords[dense], vectors[dense]
    if not len(coords):
        raise ValueError(
            f"No maximum of {field.key!r} passes the thresholds and filters: the molecules are too sparse for a "
            f"bandwidth of {field.bandwidth:g} µm. Check `microns_per_unit` and any mask, widen `bandwidth`, or lower "
            "`gene_threshold`, `total_threshold` or `min_neighbor_density`."
        )
    transformations = slide.frame.transformations(2)
    circles = ShapesModel.parse(coords[:, :2], geometry=0, radius=field.bandwidth, transformations=transformations)
    return circles, vectors, coords, tiles.genes
