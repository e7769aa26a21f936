"""Colours that stay apart however many types there are."""

from collections.abc import Sequence

import numpy as np

_FIRST = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#17becf", "#e377c2", "#bcbd22", "#8c564b")
_LIGHTNESSES, _CHROMA = (0.66, 0.85, 0.5), 0.2


def _oklab(rgb: np.ndarray) -> np.ndarray:
    cones = (rgb / 255) ** 2.2 @ np.array([[0.412, 0.536, 0.051], [0.212, 0.681, 0.107], [0.088, 0.282, 0.630]]).T
    return np.cbrt(cones) @ np.array([[0.210, 0.794, -0.004], [1.978, -2.429, 0.451], [0.026, 0.783, -0.809]]).T


def _palette() -> tuple[np.ndarray, np.ndarray]:
    """Colours that show on black and on white, as RGB and in Oklab."""
    levels = np.arange(15, 256, 16)
    rgb = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(-1, 3)
    lab = _oklab(rgb)
    vivid = (lab[:, 0] > 0.42) & (lab[:, 0] < 0.9) & (np.hypot(lab[:, 1], lab[:, 2]) > 0.05)
    return rgb[vivid], lab[vivid]


def related_colors(order: np.ndarray) -> list[str]:
    """A hex colour for each group. Hues go round in this `order`, and neighbours in it differ in lightness."""
    rgb, lab = _palette()
    colors, free = [""] * len(order), np.zeros(len(rgb))
    for position, group in enumerate(order):
        hue = 0.5 + 2 * np.pi * position / len(order)
        wanted = _LIGHTNESSES[position % len(_LIGHTNESSES)], _CHROMA * np.cos(hue), _CHROMA * np.sin(hue)
        nearest = (((lab - wanted) ** 2) @ (2, 1, 1) + free).argmin()
        colors[group] = "#" + bytes(rgb[nearest].tolist()).hex()
        free[nearest] += 1
    return colors


def distinct_colors(n: int, taken: Sequence[str] = ()) -> list[str]:
    """`n` hex colours, each as far as can be from those before it and from `taken`, visible on black and on white."""
    chosen = [color for color in _FIRST if color not in taken][:n]
    rgb, lab = _palette()
    distance = np.full(len(rgb), np.inf)
    pending = [*taken, *chosen]
    while len(chosen) < n:
        for color in pending:
            used = _oklab(np.array(list(bytes.fromhex(color[1:7]))))
            distance = np.minimum(distance, ((lab - used) ** 2).sum(axis=1))
        pending = ["#" + bytes(rgb[distance.argmax()].tolist()).hex()]
        chosen += pending
    return chosen
