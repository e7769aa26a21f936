"""Slides whose molecules lie on a lattice, as the bins of Visium HD and the spots of Stereo-seq do."""

import numpy as np
from scipy.spatial import KDTree

_MOST_PLACES = 50_000


def pitch_of(places: np.ndarray) -> float:
    """The distance in µm between neighbouring bins, or 0 if these places, in the order of the slide, are on none."""
    distinct = np.unique(places[:_MOST_PLACES, :2], axis=0)
    if len(distinct) < 100:
        return 0.0
    gaps = KDTree(distinct).query(distinct, [2])[0]
    # However thin the sample, many neighbours lie at the least distance. Off a lattice, hardly any do.
    least, usual = np.quantile(gaps, [0.005, 0.05])
    return float(usual) if usual < 1.05 * least else 0.0
