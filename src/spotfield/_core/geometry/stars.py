"""Outlines as stars: how far a shape reaches from its centre along each of 32 rays. A star is always one piece."""

import numpy as np
import shapely
from scipy import ndimage
from scipy.spatial import cKDTree

from spotfield._core.geometry.hulls import DIRECTIONS, centres_of, reach_of
from spotfield._core.runtime.arrays import row_blocks
from spotfield._core.runtime.cores import on_cores
from spotfield._core.runtime.kernels import kernel

N_RAYS = 32
_STEP = 2 * np.pi / N_RAYS
_RAYS = np.column_stack([np.cos(np.arange(N_RAYS) * _STEP), np.sin(np.arange(N_RAYS) * _STEP)])
_LEAST_BAY = 5  # rays: a narrower dent is more often a chance gap between molecules than a bay
_MARGIN = 0.05  # µm; it gives an area even to one place
_GRID = 2.0**-7  # µm
_RIVALS = 10  # more than the cells that touch one
_BISECTIONS = 7


@kernel(fastmath=True)
def extents_of(coords: np.ndarray, owner: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """For each owner and ray, how far its farthest place near that ray lies. Those of parts merge by their maximum."""
    extents = np.zeros((len(centres), N_RAYS), np.float32)
    for row, star in enumerate(owner):
        if star >= 0:
            x, y = coords[row, 0] - centres[star, 0], coords[row, 1] - centres[star, 1]
            ray = int(np.arctan2(y, x) / _STEP + N_RAYS + 0.5) % N_RAYS
            extents[star, ray] = max(extents[star, ray], np.sqrt(x * x + y * y))
    return extents


def outlines_of(hulls: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """Polygons around the `hulls` that follow the `extents` from their centres, and give way to each other."""
    centres, cores, stars = centres_of(hulls), np.empty_like(extents), np.empty_like(extents)
    tree, polygons = cKDTree(centres, balanced_tree=False), np.empty(len(hulls), object)

    def draw(rows: slice) -> None:
        cores[rows] = _rays_in(hulls[rows] - reach_of(centres[rows]) + _MARGIN)
        closed = ndimage.grey_closing(np.maximum(extents[rows], cores[rows]), (1, _LEAST_BAY), mode="wrap")
        stars[rows] = np.maximum(ndimage.gaussian_filter1d(closed, 0.8, mode="wrap"), cores[rows] + _MARGIN)

    def settle(rows: slice) -> None:
        rivals = tree.query(centres[rows], np.arange(_RIVALS + 1) + 1)[1]
        lengths = _give_way(centres, cores, stars, rows.start, rivals)
        polygons[rows] = shapely.polygons(_on_grid(centres[rows], lengths))

    for step in draw, settle:
        on_cores(step, row_blocks(len(hulls), 4 * N_RAYS))
    return polygons


def _on_grid(centres: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The corners, with few binary digits, which compress well. A star with a very short ray keeps all, to stay one."""
    corners = centres[:, None] + lengths[:, :, None] * _RAYS
    is_coarse = lengths.min(axis=1) > 32 * _GRID
    corners[is_coarse] = np.rint(corners[is_coarse] / _GRID) * _GRID
    return corners


def _rays_in(hulls: np.ndarray) -> np.ndarray:
    """The length of each ray within hulls around the origin."""
    lengths = np.full((len(hulls), N_RAYS), np.inf)
    for side, cosines in zip(hulls.T, (_RAYS @ DIRECTIONS).T, strict=True):
        np.minimum(lengths, side[:, None] / np.maximum(cosines, 1e-9), out=lengths)
    return lengths


@kernel(forceinline=True, error_model="numpy")
def _remoteness(distance: float, core: float, rim: float) -> float:
    """-1 at a star's centre, 0 on its core and 1 on its rim."""
    return (distance - core) / (rim - core if distance > core else core)


@kernel(fastmath=True, error_model="numpy")
def _give_way(centres: np.ndarray, cores: np.ndarray, stars: np.ndarray, first: int, rivals: np.ndarray) -> np.ndarray:
    """Shorten each ray to where it is no more remote in its own star than in any rival."""
    lengths = stars[first : first + len(rivals)].copy()
    for row in range(len(rivals)):
        own = first + row
        for rival in rivals[row]:
            if rival == own or rival == len(centres):
                continue
            x0, y0 = centres[own, 0] - centres[rival, 0], centres[own, 1] - centres[rival, 1]
            longest = stars[rival].max()
            for ray in range(N_RAYS):
                low, high = 0.0, np.float64(lengths[row, ray])
                # A long ray may cross a small rival and come out again, so it is first tried where it passes nearest.
                passing = min(-x0 * _RAYS[ray, 0] - y0 * _RAYS[ray, 1], high)
                for step in range(_BISECTIONS + 2):
                    length = (passing, high, (low + high) / 2)[min(step, 2)]
                    x, y = x0 + length * _RAYS[ray, 0], y0 + length * _RAYS[ray, 1]
                    lost = False
                    if length > 0 and x * x + y * y < longest**2:
                        turn = np.arctan2(y, x) / _STEP + N_RAYS
                        a, b, part = int(turn) % N_RAYS, int(turn + 1) % N_RAYS, turn % 1
                        core = cores[rival, a] * (1 - part) + cores[rival, b] * part
                        rim = stars[rival, a] * (1 - part) + stars[rival, b] * part
                        ours = _remoteness(length, cores[own, ray], stars[own, ray])
                        lost = _remoteness(np.sqrt(x * x + y * y), core, rim) < ours
                    low, high = (low, length) if lost else (max(low, length), high)
                    if low == high:
                        break
                lengths[row, ray] = max(low, _MARGIN / 10)
    return lengths
