from typing import Literal

import numpy as np
from spatialdata import SpatialData

from spotfield._core.runtime.checks import as_seed
from spotfield._core.vectors.normalization import fit_normalization
from spotfield._elements.maps.clusters import forget_clusters
from spotfield._elements.store.lookup import lookup
from spotfield._elements.store.results import find
from spotfield._settings import logger


def normalize(
    sdata: SpatialData,
    *,
    maxima_key: str = "maxima",
    method: Literal["sctransform", "log"] = "sctransform",
    rng: int | np.random.Generator | None = 0,
) -> None:
    """Stabilise the variance of the vectors at the local maxima.

    The vectors are first scaled from densities to counts. The fitted model applies to any pixel, which is how the
    correlation map uses it. Clusters found before are discarded, unless the model is the same.

    Parameters
    ----------
    sdata
        An object with maxima from :func:`~spotfield.pp.local_maxima`.
    maxima_key
        The maxima. A table ``{maxima_key}_table`` that spotfield did not make is taken to hold counts.
    method
        ``"sctransform"`` gives the Pearson residuals of a regularised negative binomial regression on each vector's
        total. ``"log"`` gives ``log1p`` of the vector scaled to the median total.
    rng
        Seed for the sample of at most 10,000 vectors and 2,000 genes that the model is fitted on.

    Returns
    -------
    Nothing. Adds to the table ``{maxima_key}_table``

    ``layers["normalized"]``
        The normalised vectors, dense float32.
    ``uns["spotfield"]["model"]["normalization"]``
        The fitted model.

    Examples
    --------
    >>> sf.pp.local_maxima(sdata)
    >>> sf.pp.normalize(sdata)
    """
    table_key = f"{maxima_key}_table"
    plain = table_key in sdata.tables and lookup(sdata, table_key) is None
    result = None if plain else find(sdata, maxima_key, "pp.local_maxima")
    table = sdata.tables[table_key] if result is None else result.table
    counts = table.X if result is None else table.X * result.params["count_scale"]
    seed = as_seed(rng)
    model = fit_normalization(counts, method, seed)
    table.layers["normalized"] = model.apply(counts)
    if result is None:
        table.uns["spotfield"] = {"model": {"normalization": model.to_dict()}}
    elif not result.repeats("normalize", params := {"method": method, "rng": seed}, table.shape):
        forget_clusters(table)
        result.amend("normalize", params, {"normalization": model.to_dict()}, table.shape)
    logger.info(f"pp.normalize: added the layer 'normalized' to {result.table_key if result else table_key!r}")
