"""Triangle surfaces around the connected components of a 3D class map."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import numpy as np
from scipy import ndimage

from spotfield._core.runtime.tasks import progress_bar

# In voxels: enough to round off the steps, too little to erase a thin process.
_SMOOTHING = 0.7
_MARGIN = 2
_FEWEST_FACES = 40


@dataclass(frozen=True)
class Surfaces:
    """Closed surfaces as one mesh."""

    #: Vertices by x, y, z.
    vertices: np.ndarray
    #: Triangles by three rows of `vertices`, anticlockwise seen from outside.
    faces: np.ndarray
    #: The class that each vertex belongs to.
    classes: np.ndarray


def mesh_library(name: str) -> ModuleType:
    """A module of the optional `mesh` extra."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"Surfaces need {name}. Install it with `pip install 'spotfield[mesh]'`.") from error


def surfaces(
    classes: np.ndarray, corner: Sequence[float], spacing: Sequence[float], *, min_voxels: int, keep: float
) -> Surfaces:
    """Surfaces of the components of at least `min_voxels`, reduced to a share `keep` of their triangles.

    `classes` is z, y, x; `corner` and `spacing` are x, y, z. Voxels connect through faces, edges and corners.
    """
    from skimage import measure

    simplify = mesh_library("fast_simplification").simplify
    components = measure.label(classes)
    boxes = ndimage.find_objects(components)
    vertices, faces, kinds, n_vertices = [], [], [], 0
    with progress_bar(len(boxes), "Making surfaces") as bar:
        for number, box in enumerate(boxes, 1):
            bar.update()
            inside = components[box] == number
            if np.count_nonzero(inside) < min_voxels:
                continue
            smooth = ndimage.gaussian_filter(np.pad(inside, _MARGIN).astype(np.float32), _SMOOTHING)
            points, triangles, *_ = measure.marching_cubes(smooth, smooth.max() / 2, allow_degenerate=False)
            points = (points + [side.start - _MARGIN + 0.5 for side in box])[:, ::-1] * spacing
            if (target := max(round(keep * len(triangles)), _FEWEST_FACES)) < len(triangles):
                points, triangles = simplify(points, triangles, target_count=target)
            vertices.append(points + corner)
            faces.append(triangles + n_vertices)
            kinds.append(np.full(len(points), classes[box][inside][0]))
            n_vertices += len(points)
    if not vertices:
        raise ValueError(
            f"No connected component has {min_voxels} voxels. Lower `min_voxels`, or choose other `groups`."
        )
    return Surfaces(np.vstack(vertices), np.vstack(faces), np.concatenate(kinds))
