"""How much of each type each sample has, and where they differ most."""

from contextlib import suppress
from typing import Any

import pandas as pd
from spatialdata import SpatialData

from spotfield import get
from spotfield._elements.store.sample_outlines import sample_outlines
from spotfield._report.classes import CellType
from spotfield._report.samples import Sample

_N_DIFFERENCES = 3
_LEAST_DIFFERENCE, _LEAST_FOLD = 0.02, 1.5  # between the shares of a type, to be named


def _amounts(sdata: SpatialData, samples: list[Sample], or_area: bool) -> pd.DataFrame:
    """Samples by types: cells if all samples have them and they are up to date, and else area."""
    cells = [one.result("tl.decontaminate") or one.result("tl.sparcle") for one in samples]
    names = [one.name or "all" for one in samples]
    with suppress(ValueError):
        if all(cells) and all(one.origin and one.origin.key == one.types.key for one in samples):
            tables = {name: one.table_key for name, one in zip(names, cells, strict=True) if one}
            return get.proportions(sdata, table_key=tables, normalize=False)
    maps = {name: one.types.key for name, one in zip(names, samples, strict=True)}
    return get.proportions(sdata, labels_key=maps, normalize=False) if or_area else pd.DataFrame()


def compared(sdata: SpatialData, samples: list[Sample], types: list[CellType]) -> dict[str, Any]:
    """For the template. Samples are the page's, or those of `tl.find_samples`."""
    outlines = sample_outlines(sdata, samples[0].origin.points) if samples[0].origin else None
    amounts, is_several = pd.DataFrame(), len(samples) > 1 or outlines is not None
    with suppress(ValueError):  # the page says elsewhere what is out of date
        amounts = _amounts(sdata, samples, is_several)
    cells = amounts.sum().to_dict() if amounts.attrs.get("unit") == "cells" else {}
    if amounts.empty or not is_several:
        return {"cells_by_type": cells, "by_part": None, "differences": []}
    types = sorted((one for one in types if one.name in amounts), key=lambda one: -amounts[one.name].sum())
    shares = amounts.div(amounts.sum(axis=1), axis=0)
    spans = (shares.max() - shares.min())[shares.max() > _LEAST_FOLD * shares.min()]
    differing = sorted(
        (one for one in types if spans.get(one.name, 0) > _LEAST_DIFFERENCE), key=lambda one: -spans[one.name]
    )
    ends = [(one, *shares[one.name].sort_values().iloc[[0, -1]].items()) for one in differing[:_N_DIFFERENCES]]
    return {
        "cells_by_type": cells,
        "by_part": amounts,
        "part_types": types,
        "part_boxes": {}
        if outlines is None
        else dict(zip(outlines.index, outlines.bounds.to_numpy().tolist(), strict=True)),
        "differences": ends,
    }
