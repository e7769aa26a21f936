"""The normalised vectors in two dimensions."""

from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from spatialdata import SpatialData

from spotfield._core.runtime.checks import as_seed, check_choice
from spotfield._core.vectors.clustering import balanced_sample
from spotfield._core.vectors.neighbors import embed
from spotfield._elements.maps.clusters import Clusters, GroupBy
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield.pl import _canvas

Basis = Literal["tsne", "umap", "pca"]

_EMBEDDED_VECTORS = 1_500
_BASIS_NAMES = {"tsne": "t-SNE", "umap": "UMAP", "pca": "PC"}
# The last embedding, which each cluster's diagnostics draw again.
_latest: dict[str, np.ndarray] = {}


def embedding(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    groupby: GroupBy = "cell_type",
    basis: Basis | None = None,
    legend: bool = True,
    rng: int | np.random.Generator | None = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw a t-SNE, UMAP or PCA of the normalised vectors.

    An embedding in the table's ``obsm``, such as scanpy's ``X_umap``, is used as it is. Otherwise up to 1,500 vectors,
    drawn evenly from the clusters, are embedded, and nothing is stored.

    Parameters
    ----------
    sdata
        An object with clusters from :func:`~spotfield.tl.cluster`.
    maxima_key
        The maxima that were clustered.
    groupby
        Colour by ``"cell_type"`` or by ``"cluster"``. Vectors with none are grey.
    basis
        ``"tsne"``, ``"umap"`` or ``"pca"``. By default a stored UMAP if there is one, and otherwise t-SNE.
    legend
        Name the types.
    rng
        Seed or generator.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.embedding(sdata)
    """
    clusters = Clusters.find(sdata, maxima_key, strict=False)
    groups = clusters.groups(groupby)
    rows, coords, name = embedded(clusters, basis, as_seed(rng))
    with _canvas.panel(ax, (5, 5)) as ax:
        shown = _canvas.dots(ax, coords, groups[rows], clusters.colors(groupby))
        ax.set(xticks=[], yticks=[], xlabel=f"{name} 1", ylabel=f"{name} 2")
        _canvas.legend(ax, shown if legend else {})
    return ax


def embedded(clusters: Clusters, basis: str | None, seed: int) -> tuple[np.ndarray, np.ndarray, str]:
    """Some rows of the table, their positions in two dimensions, and the method's name."""
    stored = clusters.table.obsm
    basis = basis or ("umap" if "X_umap" in stored else "tsne")
    check_choice("basis", basis, list(_BASIS_NAMES))
    if f"X_{basis}" in stored:
        return np.arange(clusters.table.n_obs), np.asarray(stored[f"X_{basis}"])[:, :2], _BASIS_NAMES[basis]
    rng = np.random.default_rng(seed)
    rows = balanced_sample(clusters.groups("cluster").codes, _EMBEDDED_VECTORS, rng)
    if len(rows) < 10 or clusters.table.n_vars < 2:
        raise ValueError(f"An embedding needs 10 vectors and 2 genes, and the table is {clusters.table.shape}.")
    vectors = clusters.normalized[rows]
    if (key := fingerprint_of(vectors, basis, seed)) not in _latest:
        _latest.clear()
        _latest[key] = _layout(embed(vectors, metric="correlation", rng=rng), basis, seed)
    return rows, _latest[key], _BASIS_NAMES[basis]


def _layout(points: np.ndarray, basis: str, seed: int) -> np.ndarray:
    if basis == "umap":
        import scanpy as sc

        table = sc.AnnData(points)
        sc.pp.neighbors(table, min(15, len(points) - 1), use_rep="X", rng=seed)
        sc.tl.umap(table, rng=seed)
        return table.obsm["X_umap"]
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    if basis == "pca":
        return PCA(2, random_state=seed).fit_transform(points)
    return TSNE(perplexity=min(30, len(points) / 4), max_iter=450, angle=0.8, random_state=seed).fit_transform(points)
