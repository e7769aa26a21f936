"""A 3D map, turning."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from scipy.spatial.transform import Rotation
from spatialdata import SpatialData

from spotfield._core.runtime.checks import check_positive
from spotfield._core.runtime.tasks import progress_bar
from spotfield._elements.maps.meshes import map_surfaces, read_volume
from spotfield._elements.views.view import View, Zoom
from spotfield._settings import logger
from spotfield.pl import _canvas
from spotfield.pl._view import add_scale_bar

# On a wider view a cell is a few pixels.
_DEFAULT_SIDE = 300.0
_LIGHT = np.array([-0.35, 0.45, 0.82])
_SECONDS_A_TURN = 5


def rotating_view(
    sdata: SpatialData,
    *,
    path: str | os.PathLike[str],
    labels_key: str = "cell_types",
    groups: str | Sequence[str] | None = None,
    zoom: Zoom = None,
    min_voxels: int = 100,
    keep: float = 0.05,
    n_frames: int = 48,
    elevation: float = 35.0,
) -> Axes:
    """Write a GIF in which the surfaces of a 3D map turn about the z axis.

    It needs the ``mesh`` extra.

    Parameters
    ----------
    sdata
        An object with a 3D map.
    path
        The GIF file.
    labels_key, groups, min_voxels, keep
        As in :func:`~spotfield.io.export_ply`.
    zoom
        The part to show, as (min x, min y, max x, max y) in µm. By default up to 300 × 300 µm in the middle.
    n_frames
        Pictures in one turn.
    elevation
        The viewer's angle above the section, in degrees.

    Returns
    -------
    The axes, which show the first frame.

    Examples
    --------
    >>> sf.pl.rotating_view(sdata, path="cells.gif", zoom=(0, 0, 200, 200))
    """
    check_positive(n_frames=n_frames)
    if Path(path).suffix.lower() != ".gif":
        raise ValueError(f"`path` must end in .gif, not {Path(path).name!r}.")
    class_map = read_volume(sdata, labels_key)
    view = View.on(class_map.grid, zoom)
    low, high = np.array([[view.left, view.top], [view.right, view.bottom]])
    if zoom is None and (excess := (high - low - _DEFAULT_SIDE).clip(0) / 2).any():
        view = View(*(low + excess), *(high - excess))
        logger.info(f"pl.rotating_view: showing the middle {_DEFAULT_SIDE:g} µm; choose another part with `zoom`")
    mesh, names = map_surfaces(class_map, view.window(class_map.grid), groups, min_voxels, keep)
    colors = to_rgba_array([class_map.colors[name] for name in names])[mesh.classes[mesh.faces[:, 0]] - 1, :3]
    # Half a turn about x puts y downwards, as in the flat maps.
    vertices = (mesh.vertices - (mesh.vertices.min(axis=0) + mesh.vertices.max(axis=0)) / 2) * (1, -1, -1)
    width, tilt = 1.05 * np.hypot(*vertices[:, :2].T).max(), np.radians(elevation)
    height = 1.1 * (width * abs(np.sin(tilt)) + vertices[:, 2].max() * abs(np.cos(tilt)))

    with _canvas.panel(None, tuple(6.5 * np.array([width, height]) / max(width, height))) as ax:
        drawn = ax.add_collection(PolyCollection([], linewidths=0.3))
        ax.set(xlim=(-width, width), ylim=(-height, height), aspect=1, xticks=[], yticks=[], facecolor="black")
        add_scale_bar(ax)
        ax.set_xlabel(" ", labelpad=20)  # room for the scale bar
        _canvas.legend(ax, {names[i - 1]: class_map.colors[names[i - 1]] for i in np.unique(mesh.classes)})
    writer, turns = PillowWriter(fps=n_frames / _SECONDS_A_TURN), np.arange(n_frames) * 2 * np.pi / n_frames
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with writer.saving(ax.figure, path, dpi=100), progress_bar(len(turns), "Drawing frames") as bar:
        for turn in turns:
            _draw(drawn, vertices, mesh.faces, colors, turn, tilt)
            writer.grab_frame()
            bar.update()
    _draw(drawn, vertices, mesh.faces, colors, 0.0, tilt)
    return ax


def _draw(
    drawn: PolyCollection, vertices: np.ndarray, faces: np.ndarray, colors: np.ndarray, turn: float, tilt: float
) -> None:
    """Paint the triangles that face the viewer, from the farthest to the nearest."""
    corners = Rotation.from_euler("zx", [turn, tilt - np.pi / 2]).apply(vertices)[faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    shown = np.flatnonzero(normals[:, 2] > 0)
    shown = shown[np.argsort(corners[shown, :, 2].sum(axis=1))]
    light = 0.4 + 0.6 * (normals[shown] @ _LIGHT / np.linalg.norm(normals[shown], axis=1)).clip(0, 1)
    drawn.set_verts(corners[shown, :, :2])
    drawn.set_color(colors[shown] * light[:, None])
