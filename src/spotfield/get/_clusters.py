"""What the clusters express, and how they match a reference."""

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.runtime.checks import check_positive
from spotfield._core.vectors.markers import cell_scores, profile_scores, top_markers
from spotfield._elements.maps.clusters import Clusters, GroupBy, map_profiles


def signatures(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    labels_key: str | None = None,
    groupby: GroupBy = "cell_type",
    normalized: bool = False,
) -> pd.DataFrame:
    """The mean vector of each cell type, without its outliers.

    The result can guide :func:`~spotfield.tl.map_cell_types` on another slide.

    Parameters
    ----------
    sdata
        An object with clusters from :func:`~spotfield.tl.cluster`, or with a cell-type map.
    maxima_key
        The maxima that were clustered.
    labels_key
        A map, to get the profiles in its table instead. If nothing was clustered, ``"cell_types"`` by default.
    groupby
        ``"cell_type"`` for the types as curated, ``"cluster"`` for the clusters as found.
    normalized
        Average the normalised vectors, in place of those on the scale of counts.

    Returns
    -------
    A DataFrame of types by genes.

    Examples
    --------
    >>> sf.tl.ssam(other_slide, signatures=sf.get.signatures(sdata))
    """
    if (profiles := map_profiles(sdata, maxima_key, labels_key)) is not None:
        if normalized or groupby != "cell_type":
            raise ValueError("`normalized` and `groupby` apply to clusters, and a map has none. Run `tl.cluster`.")
        return profiles
    clusters = Clusters.find(sdata, maxima_key, strict=False)
    return clusters.signatures(clusters.groups(groupby), normalized=normalized).rename_axis(groupby)


def markers(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    labels_key: str | None = None,
    groupby: GroupBy = "cell_type",
    n_genes: int = 5,
) -> pd.DataFrame:
    """The genes that best set each cell type apart from the rest.

    Parameters
    ----------
    sdata
        An object with clusters from :func:`~spotfield.tl.cluster`, or with a cell-type map.
    maxima_key, labels_key, groupby
        As in :func:`~spotfield.get.signatures`.
    n_genes
        The most genes to list for a type. Only genes that are higher in it than in the rest count.

    Returns
    -------
    A DataFrame with a row for each type and marker, best first, and the columns `groupby`, ``gene``, ``score`` and
    ``mean``, the gene's value in :func:`~spotfield.get.signatures`. For clusters the score is Welch's t of the
    normalised vectors. For a map it is the gene's term in the divergence of the type from the others, in bits.

    Examples
    --------
    >>> sf.get.markers(sdata, n_genes=3).groupby("cell_type", sort=False)["gene"].agg(", ".join)
    """
    check_positive(n_genes=n_genes)
    means = signatures(sdata, maxima_key=maxima_key, labels_key=labels_key, groupby=groupby)
    if map_profiles(sdata, maxima_key, labels_key) is not None:
        scores = profile_scores(means.to_numpy(float))
    else:
        clusters = Clusters.find(sdata, maxima_key, strict=False)
        scores = cell_scores(clusters.normalized, clusters.members(clusters.groups(groupby)), len(means))
        # A gene that a type lacks has residuals of almost no variance, which can make a tiny excess score high.
        shares = means.div(means.sum(axis=1), axis=0).to_numpy()
        scores = np.where(shares > shares.mean(axis=0), scores, 0)
    rows, genes = top_markers(scores, n_genes)
    columns = {"gene": means.columns[genes], "score": scores[rows, genes], "mean": means.to_numpy()[rows, genes]}
    return pd.DataFrame({groupby: means.index[rows], **columns})


def reference_correlations(
    sdata: SpatialData, *, maxima_key: str = "maxima", groupby: GroupBy = "cluster"
) -> pd.DataFrame:
    """Pearson's correlation of each cluster with each type of the reference that annotated it.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.tl.annotate` has run.
    maxima_key
        The maxima that were clustered.
    groupby
        ``"cluster"`` for the clusters as found, ``"cell_type"`` for the types as curated and named.

    Returns
    -------
    A DataFrame of clusters by reference types, computed on the normalised signatures over the shared genes.

    Examples
    --------
    >>> sf.get.reference_correlations(sdata).idxmax(axis=1)
    """
    clusters = Clusters.find(sdata, maxima_key, strict=False)
    if clusters.reference is None:
        raise ValueError(f"{maxima_key!r} has not been compared with a reference. Run `tl.annotate` first.")
    correlations = clusters.correlations(clusters.groups(groupby), clusters.reference)
    return correlations.rename_axis(index=groupby, columns="reference")
