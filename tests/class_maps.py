"""Small cell-type maps with known layouts, as a user would bring them."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial import cKDTree
from spatialdata import SpatialData
from spatialdata.models import Labels2DModel, Labels3DModel, TableModel


def scatter_cells(truth, n_types=10, share=0.7, spacing=13, seed=0):
    """Round cells whose types follow the domains in `truth`, each of which favours two types of its own."""
    rng = np.random.default_rng(seed)
    shape = np.array(truth.shape)
    sites = np.indices(np.maximum(shape // spacing, 1)).reshape(truth.ndim, -1).T
    centres = np.minimum((sites + rng.uniform(0.1, 0.9, sites.shape)) * spacing, shape - 1).astype(int)
    own = 2 * truth[tuple(centres.T)] + rng.integers(2, size=len(centres))
    types = np.where(rng.random(len(centres)) < share, own, rng.integers(n_types, size=len(centres))) % n_types
    distance, cell = cKDTree(centres).query(np.indices(shape).reshape(truth.ndim, -1).T, distance_upper_bound=5.5)
    return np.where(np.isfinite(distance), np.append(types, 0)[cell] + 1, 0).reshape(shape).astype(np.uint8)


def with_map(labels, names=None, transformation=None, key="cell_types", sdata=None):
    """An object with a class map; `names` goes from label to type."""
    names = names or {label: f"t{label}" for label in range(1, labels.max() + 1)}
    model = Labels2DModel if labels.ndim == 2 else Labels3DModel
    transformations = None if transformation is None else {"global": transformation}
    sdata = SpatialData() if sdata is None else sdata
    sdata[key] = model.parse(labels, dims=tuple("zyx"[-labels.ndim :]), transformations=transformations)
    obs = pd.DataFrame({"label": list(names), "cell_type": pd.Categorical(list(names.values()))})
    obs = obs.assign(region=pd.Categorical([key] * len(obs))).rename(index=str)
    sdata[f"{key}_table"] = TableModel.parse(AnnData(obs=obs), region=key, region_key="region", instance_key="label")
    return sdata
