"""A section whose cells lean over each other, so that flat outlines hold their neighbours' molecules."""

import numpy as np
import pandas as pd
from scipy.spatial import cKDTree

_SPACING, _THICKNESS = 11.0, 10.0
_MARKERS, _SHARED = 8, 40


def leaning_cells(side=30, *, n_types=5, lean=1.0, depth=120, marker_share=0.5, doubles=0.0, rare=0.0, seed=0):
    """The molecules, and each cell's type. `cell_id` is a molecule's segment and `true_cell` its origin, both from 1.

    Cells are Voronoi regions of centres at random heights. Type t has the markers ``t{t}_0`` and on. Type `n_types`
    is the mean of types 0 and 1, and the next one is rare, with markers of its own.
    """
    rng = np.random.default_rng(seed)
    centres = (np.indices((side, side)).reshape(2, -1).T + rng.uniform(0.2, 0.8, (side**2, 2))) * _SPACING
    heights = _THICKNESS / 2 + lean * rng.uniform(-6, 6, side**2)
    genes = [f"t{kind}_{number}" for kind in range(n_types + 1) for number in range(_MARKERS)]
    markers = np.kron(np.eye(n_types + 1), np.ones(_MARKERS)) * rng.gamma(2, size=len(genes))
    shared = rng.lognormal(0, 1, _SHARED) * rng.lognormal(0, 0.3, (n_types + 1, _SHARED))
    parts = (marker_share, markers), (1 - marker_share, shared)
    profiles = np.hstack([share * part / part.sum(axis=1, keepdims=True) for share, part in parts])
    profiles = np.insert(profiles, n_types, profiles[:2].mean(axis=0), axis=0)
    types = rng.choice(n_types + 2, side**2, p=[*[(1 - doubles - rare) / n_types] * n_types, doubles, rare])

    places = rng.random((side**2 * depth, 3)) * (side * _SPACING, side * _SPACING, _THICKNESS)
    origin = cKDTree(np.column_stack([centres, heights])).query(places)[1]
    detected = rng.random(len(origin)) < rng.uniform(0.4, 1, n_types + 2)[types[origin]]
    places, origin = places[detected], origin[detected]
    own_profiles = np.cumsum([rng.dirichlet(300 * profiles[kind] + 1e-9) for kind in types], axis=1)
    gene = (own_profiles[origin, :-1] < rng.random((len(origin), 1))).sum(axis=1)
    molecules = pd.DataFrame(places, columns=list("xyz")).assign(
        gene=pd.Categorical.from_codes(gene, [*genes, *(f"shared_{number}" for number in range(_SHARED))]),
        cell_id=cKDTree(centres).query(places[:, :2])[1] + 1,
        true_cell=origin + 1,
    )
    return molecules, pd.Series(types, np.arange(side**2) + 1)


def counts_of(molecules, table):
    """Dense counts by `cell_id`, with the table's rows and columns."""
    counts = pd.crosstab(molecules["cell_id"].astype(str), molecules["gene"].astype(str))
    return counts.reindex(index=table.obs_names, columns=table.var_names, fill_value=0).to_numpy()


def error_ratio(molecules, table, power=1):
    """The error of the clean counts over that of the raw ones, against each segment's own molecules."""
    own = counts_of(molecules[molecules["cell_id"] == molecules["true_cell"]], table)
    after, before = ((np.abs(one.toarray() - own) ** power).sum() for one in (table.X, table.layers["before"]))
    return after / before
