"""Slides whose molecules lie on a lattice, as the bins of Visium HD and the spots of Stereo-seq do."""

import numpy as np
from scipy.spatial import KDTree

_MOST_PLACES = 50_000


def pitch_of(places: np.ndarray) -> float:
    """The distance in µm between neighbouring bins, or 0 if these places, in the order of the slide, are on none."""
    # As complex numbers, since rows take ten times as long to sort.
    distinct = np.unique(places[:_MOST_PLACES, 0] + 1j * places[:_MOST_PLACES, 1].astype(float))
    if len(distinct) < 100:
        return 0.0
    distinct = np.column_stack([distinct.real, distinct.imag])
    gaps = KDTree(distinct, balanced_tree=False).query(distinct[:: 1 + len(distinct) // 5000], [2])[0]
    # However thin the sample, many neighbours lie at the least distance. Off a lattice, hardly any do.
    least, usual = np.quantile(gaps, [0.005, 0.05])
    return float(usual) if usual < 1.05 * least else 0.0
