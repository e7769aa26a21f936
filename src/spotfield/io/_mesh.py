"""A 3D map as a mesh file."""

import os
from collections.abc import Sequence

import numpy as np
from spatialdata import SpatialData

from spotfield._core.geometry.surfaces import mesh_library
from spotfield._elements.maps.meshes import map_surfaces, read_volume
from spotfield.io._export import _replacing


def export_ply(
    sdata: SpatialData,
    path: str | os.PathLike[str],
    *,
    labels_key: str = "cell_types",
    groups: str | Sequence[str] | None = None,
    min_voxels: int = 100,
    keep: float = 0.05,
) -> None:
    """Write the surfaces of a 3D map's connected components as one coloured PLY file, for MeshLab or Blender.

    It needs the ``mesh`` extra.

    Parameters
    ----------
    sdata
        An object with a 3D map.
    path
        The file. Its coordinates are µm, and each vertex has the colour of its type.
    labels_key
        A map of cell types or of domains.
    groups
        The types to write. By default, all.
    min_voxels
        Leave out smaller components.
    keep
        The share of each surface's triangles that decimation keeps; each keeps about 40 or more.

    Returns
    -------
    Nothing; the object is not changed.

    Examples
    --------
    >>> sf.io.export_ply(sdata, "cells.ply")
    """
    from matplotlib.colors import to_rgba_array

    trimesh = mesh_library("trimesh")
    class_map = read_volume(sdata, labels_key)
    mesh, names = map_surfaces(class_map, class_map.grid.whole, groups, min_voxels, keep)
    colors = np.rint(to_rgba_array([class_map.colors[name] for name in names]) * 255).astype(np.uint8)
    model = trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_colors=colors[mesh.classes - 1], process=False)
    with _replacing(path) as file:
        model.export(file, file_type="ply")
