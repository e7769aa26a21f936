"""Transformations as 4 × 4 matrices on (x, y, z, 1), and the µm space in which analysis happens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from spatialdata.transformations import Affine, BaseTransformation, Identity, get_transformation

from spotfield._core.runtime.checks import listed

_AXES = ("x", "y", "z")


def matrices(element: Any) -> dict[str, np.ndarray]:
    """From an element's own coordinates to each of its coordinate systems."""
    found = get_transformation(element, get_all=True)
    return {system: one.to_affine_matrix(_AXES, _AXES) for system, one in found.items()}


def shared_system(*systems: Mapping[str, Any]) -> str | None:
    """A coordinate system that all have, "global" if they can."""
    shared = set(systems[0]).intersection(*systems[1:])
    return "global" if "global" in shared else min(shared, default=None)


def flattened(matrix: np.ndarray) -> np.ndarray:
    """The x and y part of a matrix, with z passed through."""
    flat = matrix.copy()
    flat[2], flat[:, 2] = np.eye(4)[2], np.eye(4)[2]
    return flat


def apply(matrix: np.ndarray, coords: np.ndarray) -> np.ndarray:
    """Transform rows of x, y(, z). Each row's result is the same whatever rows come with it."""
    ndim = coords.shape[1]
    result = np.empty(coords.shape)
    for axis in range(ndim):
        terms = (matrix[axis, other] * coords[:, other] for other in range(ndim) if matrix[axis, other])
        result[:, axis] = sum(terms, matrix[axis, 3])
    return result


def as_transformation(matrix: np.ndarray, ndim: int) -> BaseTransformation:
    """A matrix as spatialdata's transformation of `ndim` axes."""
    kept = [*range(ndim), 3]
    small = matrix[np.ix_(kept, kept)]
    return Identity() if np.array_equal(small, np.eye(ndim + 1)) else Affine(small, _AXES[:ndim], _AXES[:ndim])


@dataclass(frozen=True)
class Frame:
    """The µm space of an analysis, as matrices from it to each coordinate system."""

    to_systems: dict[str, np.ndarray]

    def transformations(self, ndim: int, to_microns: np.ndarray | None = None) -> dict[str, BaseTransformation]:
        """For a new element whose own coordinates are µm, or become µm through `to_microns`."""
        inner = np.eye(4) if to_microns is None else to_microns
        return {system: as_transformation(matrix @ inner, ndim) for system, matrix in self.to_systems.items()}

    def to_microns(self, element: Any, key: str, ndim: int = 2) -> np.ndarray:
        """From another element's own coordinates to µm, through a coordinate system that it shares."""
        theirs = matrices(element)
        system = shared_system(self.to_systems, theirs)
        if system is None:
            raise ValueError(
                f"{key!r} is in the coordinate systems {listed(list(theirs))} and the molecules are in "
                f"{listed(list(self.to_systems))}. Give them one in common with `set_transformation`."
            )
        if ndim == 2:
            return np.linalg.inv(flattened(self.to_systems[system])) @ flattened(theirs[system])
        return np.linalg.inv(self.to_systems[system]) @ theirs[system]

    def resembles(self, other: Frame, ndim: int) -> bool:
        """Whether both lead to the same places, whatever their coordinate systems are called."""
        kept = np.ix_(range(ndim), [*range(ndim), 3])
        ours, theirs = ([one.to_systems[name][kept] for name in sorted(one.to_systems)] for one in (self, other))
        return len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=1e-9, atol=1e-6)

    @classmethod
    def of(cls, element: Any, to_microns: np.ndarray) -> Frame:
        """The frame in which `to_microns` places an element."""
        inverse = np.linalg.inv(to_microns)
        return cls({system: matrix @ inverse for system, matrix in matrices(element).items()})

    def to_dict(self) -> dict[str, list]:
        return {system: matrix.tolist() for system, matrix in self.to_systems.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, list]) -> Frame:
        return cls({system: np.array(matrix) for system, matrix in stored.items()})
