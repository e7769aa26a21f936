import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData

from spotfield._core.runtime.checks import check_correlation, listed
from spotfield._core.vectors.normalization import Normalization
from spotfield._elements.maps.clusters import BEFORE_ANNOTATION, Clusters, as_groups
from spotfield._elements.references.matching import match_reference
from spotfield._settings import logger
from spotfield.tl._map import remap

_WEAK_CORRELATION = 0.3


def annotate(
    sdata: SpatialData,
    *,
    signatures: pd.DataFrame | AnnData,
    groupby: str | None = None,
    maxima_key: str = "maxima",
    min_correlation: float | None = None,
    merge: bool = True,
) -> None:
    """Name each cluster after the reference type that it correlates with best.

    Clusters are taken as curated so far. A second call in a row replaces the names of the first.

    Parameters
    ----------
    sdata
        An object with clusters from :func:`~spotfield.tl.cluster`.
    signatures
        The reference: a DataFrame of mean or scaled expression, types by genes or the other way round, or an
        AnnData of cells.
    groupby
        The column of an AnnData's ``obs`` that holds the types.
    maxima_key
        The maxima that were clustered.
    min_correlation
        A cluster whose best correlation is lower keeps its name. By default, all are named.
    merge
        Whether clusters that get the same name become one type. If not, they are named ``"type (cluster)"``.

    Returns
    -------
    Nothing. Sets ``obs["cell_type"]`` of ``{maxima_key}_table``, keeps the former names in
    ``obs["before_annotation"]`` and the reference for :func:`~spotfield.get.reference_correlations`, and makes the de
    novo maps of these maxima again.

    Examples
    --------
    >>> sf.tl.annotate(sdata, signatures=scrnaseq, groupby="subclass")
    >>> sf.get.reference_correlations(sdata).max(axis=1)
    """
    check_correlation(min_correlation=min_correlation)
    clusters = Clusters.find(sdata, maxima_key)
    reference = match_reference(signatures, groupby, list(clusters.table.var_names))
    model = Normalization.from_dict(clusters.result.model["normalization"])
    stored = {
        "names": np.array(reference.names, object),
        "genes": np.array(reference.genes, object),
        "profiles": reference.normalized(model, clusters.table.X),
    }
    history = clusters.history
    again = bool(history) and history[-1]["step"] == "tl.annotate"
    groups = as_groups(clusters.table.obs[BEFORE_ANNOTATION if again else "cell_type"])
    correlations = clusters.correlations(groups, stored)

    best = correlations.max(axis=1)
    names = correlations.idxmax(axis=1).astype(object)
    names = names if min_correlation is None else names[best >= min_correlation]
    if weak := [name for name in names.index if best[name] < _WEAK_CORRELATION]:
        logger.warning(
            f"The clusters {listed(weak)} correlate under {_WEAK_CORRELATION} with every reference type. "
            "Pass `min_correlation` to leave them unnamed."
        )
    if not merge:
        repeated = names.duplicated(keep=False)
        names[repeated] = [f"{name} ({cluster})" for cluster, name in names[repeated].items()]
    renamed = np.array([*(names.get(name, name) for name in groups.categories), None], object)[groups.codes]

    step = {
        "step": "tl.annotate",
        "reference": reference.fingerprint,
        "min_correlation": min_correlation,
        "merge": merge,
    }
    with clusters.curating():
        clusters.table.obs[BEFORE_ANNOTATION] = groups
        clusters.set_cell_types(renamed, [*history[: len(history) - again], step], stored)
        logger.info(f"tl.annotate: gave {len(names)} clusters {names.nunique()} names in {clusters.result.table_key!r}")
        remap(sdata, clusters.result.key)
