"""Which types of cells lie side by side, by squidpy's permutation test."""

import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData

from spotfield._core.runtime.checks import as_seed, check_count, check_positive
from spotfield._elements.store.cell_tables import cell_table, cell_table_key
from spotfield.get._samples import cell_labels

#: The graph grows with the square of the radius.
_LARGEST_RADIUS = 200.0


def cell_neighborhoods(
    sdata: SpatialData,
    *,
    table_key: str | None = None,
    groupby: str = "cell_type",
    radius: float = 25.0,
    n_permutations: int = 200,
    rng: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Test which types of cells lie side by side, with :func:`squidpy.gr.nhood_enrichment`.

    Cells with no type are left out. For the map's pixels in place of cells, see :func:`type_neighborhoods`.

    Parameters
    ----------
    sdata
        An object with a table of cells that has their centres in µm in ``obsm["spatial"]``.
    table_key
        The table of one sample. The default is as in :func:`~spotfield.io.export_h5ad`.
    groupby
        The ``obs`` column of types. If the table has no ``cell_type``, that is read from the map.
    radius
        Cells are neighbours if their centres lie within this many µm, at most 200.
    n_permutations
        How often the types are shuffled among the cells.
    rng
        Seed or generator.

    Returns
    -------
    A DataFrame of types by types: the z-score of the number of neighbouring pairs, against shuffled types. It grows
    with the number of cells, and is missing for a pair that no shuffle changes.

    Examples
    --------
    >>> sf.get.cell_neighborhoods(sdata).loc["T cell"].nlargest(3)
    """
    check_positive(radius=radius)
    check_count(n_permutations=n_permutations)
    if radius > _LARGEST_RADIUS:
        raise ValueError(f"`radius` is in µm and may be at most {_LARGEST_RADIUS:g}.")
    key = cell_table_key(sdata, table_key)
    table, types = cell_table(sdata, key), cell_labels(sdata, key, groupby)
    if "spatial" not in table.obsm:
        raise ValueError(f"{key!r} has no obsm['spatial']. Put the cells' centres there, in µm.")
    typed = ~types.isna()
    types = types[typed].remove_unused_categories()
    if len(types.categories) < 2:
        raise ValueError(f"The cells of {key!r} have fewer than two values of {groupby!r}. Choose another `groupby`.")

    import squidpy as sq

    # squidpy would write into the user's table, and refuses missing types.
    obs = pd.DataFrame({"type": types}, index=np.arange(len(types)).astype(str))
    cells = AnnData(obs=obs, obsm={"spatial": np.asarray(table.obsm["spatial"], float)[typed]})
    sq.gr.spatial_neighbors_radius(cells, radius=float(radius))
    with np.errstate(divide="ignore", invalid="ignore"):
        options = {"n_perms": n_permutations, "rng": as_seed(rng), "show_progress_bar": False, "n_jobs": 1}
        scores = sq.gr.nhood_enrichment(cells, cluster_key="type", copy=True, **options).zscore
    scores[~np.isfinite(scores)] = np.nan
    return pd.DataFrame(scores, types.categories.rename(groupby), types.categories.rename("neighbor"))
