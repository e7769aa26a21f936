"""The states under the clusters of a table of maxima, and the type that curation has given each."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from spotfield._core.model.branches import halves, leaf_order, type_order, with_leaves
from spotfield._core.model.known_types import usual_types
from spotfield._core.model.tissue import TissueModel, Typed
from spotfield._core.runtime.checks import listed
from spotfield._core.vectors.markers import marker_texts
from spotfield._elements.maps.class_maps import captioned
from spotfield._elements.maps.clusters import RESCUED, Clusters, as_groups


def found_states(clusters: Clusters) -> tuple[TissueModel, np.ndarray]:
    """The states as found, and each row's or -1. Where a method found only clusters, those are the states."""
    obs, model = clusters.table.obs, clusters.result.model
    if "states" in model:
        return TissueModel.from_dict(model["states"]), obs["state"].astype(float).fillna(-1).to_numpy(int)
    groups = as_groups(obs["state" if "state" in obs else "cluster"])
    return TissueModel.of_groups(clusters.counts, clusters.members(groups)), groups.codes.astype(int)


def choose_level(clusters: Clusters, n_types: int | None) -> None:
    """Make the clusters one level of the tree. By default, that which `tl.cluster` took."""
    states, rows = found_states(clusters)
    n_states = np.count_nonzero(states.is_cell)
    n_types = int(n_types or clusters.result.model.get("n_types", n_states))
    if n_types > n_states:
        raise ValueError(f"The molecules support {n_states} states, so `n_types` may be at most that, not {n_types}.")
    types = np.arange(n_states) if n_types == len(states.sizes) else states.types(n_types)
    clusters.table.obs["state"] = as_groups(np.where(rows < 0, None, rows.astype(str)))
    clusters.set_clusters(
        np.append(np.where(types < 0, None, types.astype(str)), None)[rows], type_order(states.tree, types)
    )


def groups_in_tree_order(clusters: Clusters, groupby: str) -> list[str]:
    """The names of the clusters or cell types, with relatives side by side."""
    (states, rows), groups = found_states(clusters), clusters.groups(groupby)
    positions = pd.Series(np.argsort(leaf_order(states.tree))[rows]).groupby(groups, observed=True).mean()
    return list(positions.sort_values(kind="stable").index)


def split_type(clusters: Clusters, names: np.ndarray, name: str) -> None:
    """Rename the rows of one type, in place, after its two branches in the tree."""
    states, rows = found_states(clusters)
    chosen = (names == name) & (rows >= 0)
    members = np.unique(rows[chosen])
    if not (names == name).any():
        raise ValueError(
            f"There is no cell type {name!r}. The choices are: {listed(clusters.groups().categories, 100)}."
        )
    if len(members) < 2:
        raise ValueError(f"{name!r} is a single state, so the tree cannot split it. Try `rescue` with marker genes.")
    branches = halves(states.tree, members, states.sizes)[np.searchsorted(members, rows[chosen])]
    names[chosen] = [f"{name}.{branch + 1}" for branch in branches]


@dataclass
class CuratedStates:
    """The states with those that a rescue has added, and the curated type of each."""

    states: TissueModel
    names: list[str]
    types: np.ndarray  # by state: a position in `names`, or -1 if it was dropped

    @classmethod
    def of(cls, clusters: Clusters, groups: pd.Categorical | None = None) -> CuratedStates:
        """The types are the clusters' own, or these `groups` of their rows."""
        states, rows = found_states(clusters)
        groups, obs = clusters.groups() if groups is None else groups, clusters.table.obs
        rescued = obs.get(RESCUED, pd.Series(None, obs.index, object)).astype(object)
        types = _commonest(groups.codes, rows, len(states.sizes), np.where(rescued.isna(), 1, 1e-6))
        # Rows that were given another type than their state's, by a rescue or by hand, make a state of their own.
        strays = rescued.isna() & (groups.codes != np.append(types, -1)[rows]) & (groups.codes >= 0)
        extra = pd.Categorical(rescued.mask(strays, np.asarray(groups, object))).codes.astype(int)
        if (n_more := extra.max() + 1) > 0:
            more = TissueModel.of_groups(clusters.counts, extra)
            ratios = np.concatenate([states.ratios, more.ratios.repeat(len(states.ratios), axis=0)], axis=1)
            sizes = np.append(states.sizes, more.sizes * states.sizes.sum() / len(rows))
            tree = with_leaves(states.tree, n_more)
            usual, is_cell = np.append(states.depths, more.depths), np.append(states.is_cell, more.is_cell)
            profiles = np.vstack([states.profiles, more.profiles])
            families = np.append(states.families, more.families)
            states = TissueModel(
                ratios, profiles, sizes, usual, tree, is_cell, families, states.drift, states.dispersion
            )
            types = np.append(types, _commonest(groups.codes, extra, n_more, np.ones(len(rows))))
        return cls(states, list(groups.categories), types)

    @property
    def typed(self) -> Typed:
        return Typed.of(self.states, self.types)

    @property
    def profiles(self) -> np.ndarray:
        """The gene frequencies of each type."""
        return self.states.by_type(self.states.profiles, self.types, len(self.names))


def _commonest(codes: np.ndarray, rows: np.ndarray, n_states: int, weights: np.ndarray) -> np.ndarray:
    """For each state, the commonest of its rows' codes, of which -1 is one."""
    votes = np.zeros((n_states + 1, codes.max() + 2))
    np.add.at(votes, (rows, codes.astype(int) + 1), weights)
    return votes[:-1].argmax(axis=1) - 1


def describe_types(clusters: Clusters) -> str:
    """The cell types with their markers, for the log."""
    curated = CuratedStates.of(clusters)
    markers = marker_texts(curated.profiles, list(clusters.table.var_names))
    guesses = curated.typed.suggestions(list(clusters.table.var_names), usual_types())
    return "; ".join(map(captioned, curated.names, markers, (one.name for one in guesses), strict=True))
