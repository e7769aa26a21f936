"""Whether samples were measured with the same genes."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from spotfield._core.runtime.checks import listed
from spotfield._settings import logger

# A gene is off a sample's panel if it has no molecule there and the other samples promise this many.
_SURELY_SEEN = 20
# Panels differ by more than this share of their genes. Fewer are viral genes or transgenes, which a control lacks.
_FEW_GENES = 0.05


def shared_panel(samples: Sequence[Mapping[str, float]], step: str) -> list[str] | None:
    """From each sample's molecules by gene, the genes of all, if the panels differ. The rest are no true zeros."""
    totals = pd.DataFrame(list(samples))
    depths = totals.sum(axis=1)
    expected = np.outer(depths, totals.div(depths, axis=0).min())
    if not (totals.isna().to_numpy() & (expected >= _SURELY_SEEN)).any():
        return None
    shared = totals.notna().all()
    if (~shared).mean() <= _FEW_GENES:
        logger.warning(
            f"{step}: some samples have no molecule of {listed(list(totals.columns[~shared]))}, which counts as no "
            "expression. If those genes were not on their panel, leave them out with `genes`."
        )
        return None
    if not shared.any():
        raise ValueError("The samples share no gene. Spell the genes alike, or analyse each with its own `key_added`.")
    logger.warning(
        f"{step}: the samples have different gene panels. Using the {shared.sum():,} genes that all have, "
        f"and leaving out {listed(list(totals.columns[~shared]))}"
    )
    return list(totals.columns[shared])
