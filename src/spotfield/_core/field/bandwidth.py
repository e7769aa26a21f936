"""A bandwidth and a size of pixels from the data."""

import numpy as np

from spotfield._core.molecules.tiles import Tiles

_PITCH_SHARE = 0.36  # of the distance between bins. A narrower kernel leaves holes, and a wider one blurs small cells


def choose_bandwidth(tiles: Tiles) -> float:
    """Wider where molecules are sparser, in µm: 2.5 at one molecule a µm², and about 4.5 for in situ sequencing."""
    bandwidth = 2.5 * tiles.crowding() ** -0.25
    if tiles.ndim == 3:
        # A ball holds only its share of the molecules in a column through the section.
        thickness = tiles.high[2] - tiles.low[2]
        bandwidth *= max(thickness / (2 * np.sqrt(np.pi) * bandwidth), 1) ** 0.25
    return round(max(float(np.clip(bandwidth, 1.2, 8.0)), _PITCH_SHARE * tiles.pitch), 1)


def choose_pixel_size(tiles: Tiles) -> float:
    """1 µm, or half a bin, since finer pixels would show nothing more."""
    return float(max(round(tiles.pitch / 2), 1))
