"""The clusters in a table of maxima: as found, and as curated and named."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.runtime.checks import check_choice, listed
from spotfield._core.vectors.groups import centroids, correlations
from spotfield._elements.maps.class_maps import colors_for, our_tables, read_class_map, stored_colors
from spotfield._elements.maps.colors import distinct_colors, related_colors
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._elements.store.lookup import lookup
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import find

GroupBy = Literal["cell_type", "cluster"]

#: The groups that `tl.annotate` named, so that a second reference starts from them and not from the first one's merges.
BEFORE_ANNOTATION = "before_annotation"
#: Outliers that a rescue has put back to use.
RESCUED_OUTLIER = "rescued_outlier"
#: The name under which a row was rescued, which stays its state whatever it is called later.
RESCUED = "rescued"


def forget_clusters(table: AnnData) -> None:
    """Remove what clustering and curation added to a table of maxima."""
    for column in ("state", "cluster", "outlier", "cell_type", RESCUED, BEFORE_ANNOTATION, RESCUED_OUTLIER):
        if column in table.obs:
            del table.obs[column]
        table.uns.pop(f"{column}_colors", None)


def as_groups(names: Any) -> pd.Categorical:
    """A name or a missing value for each row, as text categories: in their order if they have one, else natural."""
    groups = pd.Categorical(names).remove_unused_categories()
    groups = groups.rename_categories([str(name) for name in groups.categories])
    if isinstance(getattr(names, "dtype", None), pd.CategoricalDtype):
        return groups
    return groups.reorder_categories(natsorted(groups.categories))


def find_maxima(sdata: SpatialData, maxima_key: str, *, strict: bool = True) -> Record:
    """The table of some maxima, also by the name of one sample's circles."""
    return find(sdata, maxima_key, "pp.local_maxima", strict=strict)


def sample_of(sdata: SpatialData, maxima_key: str) -> tuple[Record, np.ndarray]:
    """The table of some maxima, and which of its rows lie on the one sample that the key means."""
    result = find_maxima(sdata, maxima_key, strict=False)
    regions = result.table.obs["region"]
    if maxima_key in set(regions):
        return result, (regions == maxima_key).to_numpy()
    if regions.nunique() > 1:
        raise ValueError(f"These maxima lie on several samples. Name one in `maxima_key`: {listed(regions.unique())}.")
    return result, np.ones(len(regions), bool)


def map_profiles(sdata: SpatialData, maxima_key: str, labels_key: str | None) -> pd.DataFrame | None:
    """Types by genes of the map that a user named, or of the usual one if it was made without clusters."""
    if labels_key is None:
        maxima = lookup(sdata, maxima_key)
        clustered = maxima is not None and "cluster" in maxima.stages
        if clustered or maxima_key != "maxima" or "cell_types" not in sdata.labels:
            return None
    table = read_class_map(sdata, labels_key or "cell_types", strict=False).table
    if table.X is None or not table.n_vars:
        raise ValueError(f"The table of {labels_key or 'cell_types'!r} holds no expression.")
    return table.to_df().set_axis(pd.Index(table.obs["cell_type"].astype(str), name="cell_type"))


@dataclass
class Clusters:
    """A table of maxima that has been clustered."""

    sdata: SpatialData
    result: Record

    @classmethod
    def find(cls, sdata: SpatialData, maxima_key: str, *, strict: bool = True) -> Clusters:
        return cls.of(sdata, find_maxima(sdata, maxima_key, strict=strict))

    @classmethod
    def of(cls, sdata: SpatialData, result: Record) -> Clusters:
        if "cluster" not in result.stages or not {"cluster", "cell_type"} <= set(result.table.obs):
            raise ValueError(f"{result.key!r} has no clusters. Run `tl.cluster` first.")
        return cls(sdata, result)

    @property
    def table(self) -> AnnData:
        return self.result.table

    @property
    def normalized(self) -> np.ndarray:
        return np.asarray(self.table.layers["normalized"])

    @property
    def counts(self) -> sparse.csr_array:
        """The vectors on the scale of counts."""
        return sparse.csr_array(self.table.X * np.float32(self.result.params["count_scale"]))

    @property
    def outlier(self) -> np.ndarray:
        return self.table.obs["outlier"].to_numpy(bool)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The curation steps since the clusters were found."""
        return self.result.stages.get("curate", {}).get("params", {}).get("history", [])

    @property
    def reference(self) -> Mapping[str, Any] | None:
        """The names, genes and normalised profiles of the reference that `tl.annotate` last used."""
        return self.result.model.get("reference")

    def groups(self, groupby: str = "cell_type") -> pd.Categorical:
        check_choice("groupby", groupby, ("cell_type", "cluster"))
        return as_groups(self.table.obs[groupby])

    def members(self, groups: pd.Categorical) -> np.ndarray:
        """The codes of the rows that make up each group's signature: all but its outliers, if it has others."""
        typical = np.isin(groups.codes, groups.codes[~self.outlier])
        return np.where(self.outlier & typical, -1, groups.codes)

    def signatures(self, groups: pd.Categorical, *, normalized: bool) -> pd.DataFrame:
        """The mean vector of each group: normalised, or on the scale of counts."""
        means = centroids(self.normalized if normalized else self.table.X, self.members(groups), len(groups.categories))
        scale = 1 if normalized else self.result.params["count_scale"]
        return pd.DataFrame(means * scale, groups.categories, self.table.var_names)

    def colors(self, groupby: str = "cell_type") -> dict[str, str]:
        names = list(self.groups(groupby).categories)
        stored = stored_colors(self.table, groupby)
        return {name: stored.get(name, new) for name, new in zip(names, colors_for(self.sdata, names), strict=True)}

    def correlations(self, groups: pd.Categorical, reference: Mapping[str, Any]) -> pd.DataFrame:
        """Groups by the types of a reference, given as `tl.annotate` stores it."""
        shared = self.signatures(groups, normalized=True).loc[:, list(reference["genes"])]
        return pd.DataFrame(correlations(shared.to_numpy(), reference["profiles"]), shared.index, reference["names"])

    @property
    def grouping(self) -> str:
        """A fingerprint of all that a map takes from the curation, but for the names."""
        return fingerprint_of(self.groups().codes, self.outlier, self.table.obs.get(RESCUED))

    def set_clusters(self, names: np.ndarray, order: np.ndarray) -> None:
        """Store a cluster for each row, which is its cell type too. `order` has relatives side by side."""
        groups, colors = as_groups(names), np.array(related_colors(order))
        self.table.obs["cluster"], self.table.obs["cell_type"] = groups, groups.copy()
        self.table.uns["cluster_colors"], self.table.uns["cell_type_colors"] = colors, colors.copy()

    def set_cell_types(self, names: Any, history: list[dict[str, Any]], reference: Mapping[str, Any] | None) -> None:
        """Store a cell type for each row, with the steps that led to it and the reference that they used."""
        cell_types = self._in_former_order(as_groups(names))
        colors = self._inherited_colors(cell_types)
        self.table.obs["cell_type"] = cell_types
        self.table.uns["cell_type_colors"] = np.array(colors)
        content = [list(cell_types.categories), cell_types.codes, self.outlier]
        self.result.amend("curate", {"history": history}, {"reference": reference} if reference else {}, content)

    def _in_former_order(self, groups: pd.Categorical) -> pd.Categorical:
        """Each type where its first part was, so that a new name changes no label of the map."""
        before = self.groups().codes
        firsts = pd.Series(before).where(before >= 0).groupby(groups, observed=True).min()
        return groups.reorder_categories(firsts.sort_values(kind="stable").index.tolist())

    def _inherited_colors(self, cell_types: pd.Categorical) -> list[str]:
        """A name keeps the colour that it has anywhere; a new one takes that of the type that it mostly replaces."""
        known: dict[str, str] = {}
        for table in our_tables(self.sdata):
            known |= stored_colors(table, "cell_type")
        known |= stored_colors(self.table, "cluster") | stored_colors(self.table, "cell_type")
        names = list(cell_types.categories)
        overlap = pd.DataFrame({"new": cell_types, "old": self.groups()}).value_counts()
        colors: dict[str, str] = {}
        for name, source in [*zip(names, names, strict=True), *overlap.index[overlap > 0]]:
            if name not in colors and source in known and known[source] not in colors.values():
                colors[name] = known[source]
        fresh = iter(distinct_colors(len(names), [color for color in colors.values() if color.startswith("#")]))
        return [colors.get(name) or next(fresh) for name in names]
