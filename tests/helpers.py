"""Small objects and direct formulas that several test files share."""

import numpy as np
import pandas as pd
from spatialdata import SpatialData
from spatialdata.models import PointsModel
from spatialdata.transformations import get_transformation


def as_sdata(frame, npartitions=1, **options):
    frame = frame.reset_index(drop=True).astype({"gene": "category"})
    frame.attrs = {}
    points = PointsModel.parse(frame, feature_key="gene", npartitions=npartitions, **options)
    return SpatialData(points={"transcripts": points})


def scattered(n, low, high, genes="abc", seed=0):
    rng = np.random.default_rng(seed)
    coords = rng.uniform(low, high, (n, len(low)))
    return pd.DataFrame(coords, columns=list("xyz"[: len(low)])).assign(gene=rng.choice(list(genes), n))


def to_global(element, axes):
    return get_transformation(element).to_affine_matrix(axes, axes)


def pixel_centres(element):
    """Each pixel's centre in the global system, as (..., axis) with axes x, y(, z)."""
    axes = tuple(axis for axis in "xyz" if axis in element.dims)
    shape = element.shape[-len(axes) :]
    corners = np.stack(np.indices(shape)[::-1], axis=-1)
    matrix = to_global(element, axes)
    return (corners + 0.5) @ matrix[:-1, :-1].T + matrix[:-1, -1]


def values_under(element, coords):
    """A raster's value under each point of the global system."""
    matrix = np.linalg.inv(to_global(element, tuple("xyz"[: coords.shape[1]])))
    indices = np.floor(coords @ matrix[:-1, :-1].T + matrix[:-1, -1]).astype(int)
    return element.to_numpy().reshape(element.shape[-coords.shape[1] :])[tuple(indices.T[::-1])]


def gaussian_sum(centres, coords, bandwidth, pixel_size):
    """The SSAM paper's equations 1 and 2, times the number of molecules and the size of a pixel."""
    ndim = coords.shape[1]
    total = sum(np.exp(-0.5 * ((centres - one) ** 2).sum(axis=-1) / bandwidth**2) for one in coords)
    return total * pixel_size**ndim / (2 * np.pi * bandwidth**2) ** (ndim / 2)
