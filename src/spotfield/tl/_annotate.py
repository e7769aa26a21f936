from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.model.known_types import KnownType, broad_names, from_lists, usual_types
from spotfield._core.model.reference import least_fit, marker_fit
from spotfield._core.runtime.checks import check_correlation, listed
from spotfield._core.vectors.normalization import Normalization
from spotfield._elements.maps.cluster_states import CuratedStates
from spotfield._elements.maps.clusters import BEFORE_ANNOTATION, Clusters, as_groups
from spotfield._elements.maps.edits import as_mapping, as_names, new_name
from spotfield._elements.references.matching import Reference, References, match_genes, match_reference
from spotfield._settings import logger
from spotfield.tl._map import curating

_WEAK_CORRELATION = 0.3


def annotate(
    sdata: SpatialData,
    *,
    signatures: References | None = None,
    groupby: str | None = None,
    markers: Mapping[str, str | Sequence[str]] | None = None,
    maxima_key: str = "maxima",
    min_correlation: float | None = None,
    merge: bool = True,
) -> None:
    """Give the clusters their suggested names, or those of your own marker lists or reference.

    With no options, each takes the ``suggested_name`` of the map's table. A cluster that nothing fits, or that two
    unrelated names fit alike, keeps its name. The log gives the evidence and the runner-up.
    Clusters are taken as curated so far. A second call in a row replaces the names of the first.

    Parameters
    ----------
    sdata
        An object with clusters from :func:`~spotfield.tl.cluster`.
    signatures
        The reference: a DataFrame of mean or scaled expression, types by genes or the other way round, or an
        AnnData of cells. A list is several references, of which the genes that all have are used.
    groupby
        The column of an AnnData's ``obs`` that holds the types.
    markers
        In place of `signatures`, the marker genes of each type. Those that the slide lacks are left out.
    maxima_key
        The maxima that were clustered.
    min_correlation
        Name the clusters whose best correlation is at least this, so -1 names all. By default a cluster is named
        if it and some type share some of their markers or, for scaled signatures, correlate at 0.3.
    merge
        Whether clusters that get the same name become one type. If not, they are named ``"type (cluster)"``.
        Those with a suggested name as broad as "epithelial cell" always stay apart.

    Returns
    -------
    Nothing. Sets ``obs["cell_type"]`` of ``{maxima_key}_table``, keeps the former names in
    ``obs["before_annotation"]`` and the reference for :func:`~spotfield.get.reference_correlations`, and makes the de
    novo maps of these maxima again.

    Examples
    --------
    >>> sf.tl.annotate(sdata)
    >>> sf.tl.annotate(sdata, signatures=scrnaseq, groupby="subclass")
    >>> sf.tl.annotate(sdata, markers={"T cell": ["CD3E", "TRAC"], "Endothelial": ["PECAM1", "VWF"]})
    >>> sf.get.reference_correlations(sdata).max(axis=1)
    """
    check_correlation(min_correlation=min_correlation)
    if markers is not None if signatures is not None else groupby or min_correlation is not None:
        raise ValueError("Give either `signatures`, with any `groupby` and `min_correlation`, or `markers`.")
    clusters = Clusters.find(sdata, maxima_key)
    history = clusters.history
    again = bool(history) and history[-1]["step"] == "tl.annotate"
    groups = as_groups(clusters.table.obs[BEFORE_ANNOTATION if again else "cell_type"])
    step: dict[str, Any] = {"step": "tl.annotate", "min_correlation": min_correlation, "merge": merge}
    stored = None
    if signatures is None and markers is None:
        names = _by_markers(clusters, groups, usual_types())
    elif signatures is None:
        step["markers"] = {new_name(name): as_names(genes) for name, genes in as_mapping("markers", markers).items()}
        names = _by_markers(clusters, groups, _on_slide(step["markers"], list(clusters.table.var_names)))
    else:
        reference = match_reference(signatures, groupby, list(clusters.table.var_names))
        step["reference"] = reference.fingerprint
        names, stored = _by_reference(clusters, groups, reference, min_correlation)
    if unnamed := [name for name in groups.categories if name not in names.index]:
        logger.info(f"tl.annotate: nothing fits {listed(unnamed, 30)}, which keep their names")
    # A tumour and a duct may both be epithelial cells, and are no one type for that.
    is_vague = names.isin(broad_names() if signatures is None and markers is None else ())
    repeated = names.duplicated(keep=False) & (is_vague | (not merge))
    names[repeated] = [f"{name} ({cluster})" for cluster, name in names[repeated].items()]
    renamed = np.array([*(names.get(name, name) for name in groups.categories), None], object)[groups.codes]

    with curating(clusters):
        clusters.table.obs[BEFORE_ANNOTATION] = groups
        clusters.set_cell_types(renamed, [*history[: len(history) - again], step], stored)
        logger.info(f"tl.annotate: gave {len(names)} clusters {names.nunique()} names in {clusters.result.table_key!r}")


def _by_reference(
    clusters: Clusters, groups: pd.Categorical, reference: Reference, min_correlation: float | None
) -> tuple[pd.Series, dict[str, Any]]:
    """The name of each group that a type fits, and the reference as it is stored."""
    model = Normalization.from_dict(clusters.result.model["normalization"])
    stored = {
        "names": np.array(reference.names, object),
        "genes": np.array(reference.genes, object),
        "profiles": reference.normalized(model, clusters.table.X),
    }
    correlations = clusters.correlations(groups, stored)
    if min_correlation is not None or reference.scaled:
        fitting = correlations >= (_WEAK_CORRELATION if min_correlation is None else min_correlation)
    else:
        means, sizes = clusters.signatures(groups, normalized=False).to_numpy(), groups.value_counts().to_numpy()
        fits = marker_fit(means, sizes, reference.profiles, reference.positions)
        fitting = fits >= least_fit(fits.max(axis=1), sizes)
    return correlations.where(fitting).dropna(how="all").idxmax(axis=1).astype(object), stored


def _on_slide(markers: dict[str, list[str]], genes: list[str]) -> list[KnownType]:
    """The lists, with the slide's names for their genes."""
    positions = {name: match_genes(listing, genes) for name, listing in markers.items()}
    if lacking := [gene for name in markers for gene, at in zip(markers[name], positions[name], strict=True) if at < 0]:
        logger.warning(f"tl.annotate: the slide has no gene {listed(lacking)}")
    lists = {name: [genes[at] for at in found if at >= 0] for name, found in positions.items() if (found >= 0).any()}
    if not lists:
        raise ValueError(f"`markers` names no gene of the slide, whose genes are {listed(genes)}.")
    return from_lists(lists)


def _by_markers(clusters: Clusters, groups: pd.Categorical, known: list[KnownType]) -> pd.Series:
    """The name of each group that shows the markers of a known type."""
    suggestions = CuratedStates.of(clusters, groups).typed.suggestions(list(clusters.table.var_names), known)
    named = {group: one for group, one in zip(groups.categories, suggestions, strict=True) if one.name}
    for group, one in named.items():
        logger.info(f"tl.annotate: {group} is {one.name}: {one.evidence}")
    return pd.Series({group: one.name for group, one in named.items()}, dtype=object)
