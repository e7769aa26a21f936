import numpy as np
import pandas as pd
from spatialdata import SpatialData

from spotfield._elements.store.results import find


def contamination(sdata: SpatialData, *, table_key: str = "decontaminated_table") -> pd.DataFrame:
    """Say for each pair of lineages how much of one's molecules came from the other, before and after cleaning.

    Parameters
    ----------
    sdata
        An object on which :func:`spotfield.tl.decontaminate` has run.
    table_key
        The table that it added. The figures describe the whole slide, also after a crop.

    Returns
    -------
    A row for each pair, from the most contaminated, with the columns

    ``target``, ``source``
        The lineages, as in ``obs["contamination_target"]``.
    ``before``
        The share of the target's molecules that the model puts down to the source.
    ``after``
        The part of that which is left. It is judged on the counts alone, by how much the source's genes still rise
        with its share of a cell's ten nearest neighbours, and is 0 where they no longer rise.

    Examples
    --------
    >>> sf.tl.decontaminate(sdata)
    >>> sf.metrics.contamination(sdata).head()
    """
    model = find(sdata, table_key, "tl.decontaminate", strict=False).model
    names = [str(name) for name in model["lineages"]]
    pairs = np.nonzero(~np.eye(len(names), dtype=bool))
    sides = {
        side: pd.Categorical.from_codes(codes, names) for side, codes in zip(("target", "source"), pairs, strict=True)
    }
    frame = pd.DataFrame(sides | {when: np.asarray(model[when])[pairs] for when in ("before", "after")})
    return frame.sort_values("before", ascending=False, kind="stable", ignore_index=True)
