"""Colours that stay apart however many types there are."""

from collections.abc import Sequence

import numpy as np

_FIRST = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#17becf", "#e377c2", "#bcbd22", "#8c564b")


def _oklab(rgb: np.ndarray) -> np.ndarray:
    cones = (rgb / 255) ** 2.2 @ np.array([[0.412, 0.536, 0.051], [0.212, 0.681, 0.107], [0.088, 0.282, 0.630]]).T
    return np.cbrt(cones) @ np.array([[0.210, 0.794, -0.004], [1.978, -2.429, 0.451], [0.026, 0.783, -0.809]]).T


def distinct_colors(n: int, taken: Sequence[str] = ()) -> list[str]:
    """`n` hex colours, each as far as can be from those before it and from `taken`, visible on black and on white."""
    chosen = [color for color in _FIRST if color not in taken][:n]
    levels = np.arange(15, 256, 16)
    rgb = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(-1, 3)
    lab = _oklab(rgb)
    vivid = (lab[:, 0] > 0.42) & (lab[:, 0] < 0.9) & (np.hypot(lab[:, 1], lab[:, 2]) > 0.05)
    rgb, lab = rgb[vivid], lab[vivid]
    distance = np.full(len(rgb), np.inf)
    pending = [*taken, *chosen]
    while len(chosen) < n:
        for color in pending:
            used = _oklab(np.array(list(bytes.fromhex(color[1:7]))))
            distance = np.minimum(distance, ((lab - used) ** 2).sum(axis=1))
        pending = ["#" + bytes(rgb[distance.argmax()].tolist()).hex()]
        chosen += pending
    return chosen
