"""Tiny tissues, and comparisons of whole objects."""

import copy
from contextlib import contextmanager
from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
from helpers import as_sdata
from scipy import sparse
from spatialdata import SpatialData
from spatialdata.transformations import get_transformation

import spotfield as sf

WINDOWS = {"radius": 25, "n_domains": 2}


@cache
def simulated(size=110, ndim=2, rng=0):
    return sf.datasets.simulate(size=size, n_genes=24, n_types=4, n_layers=2, rare_share=0.15, ndim=ndim, rng=rng)


def molecules(**options):
    frame = simulated(**options)["transcripts"].compute().reset_index(drop=True)
    frame.attrs = {}
    return frame.astype({"gene": object, **{axis: float for axis in "xyz" if axis in frame}})


def reference(**options):
    return simulated(**options)["truth"].varm["signatures"].T.copy()


def points(frame, **options):
    return as_sdata(frame, **options)["transcripts"]


def with_nuclei():
    nuclei = copy.deepcopy(simulated()["nucleus_boundaries"])
    return SpatialData(points={"transcripts": points(molecules(), npartitions=2)}, shapes={"nuclei": nuclei})


def analysed(frame=None, **options):
    sdata = as_sdata(molecules() if frame is None else frame)
    sf.tl.ssam(sdata, **{**WINDOWS, **options})
    return sdata


def elements(sdata):
    return {name: element for _, name, element in sdata.gen_elements()}


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def _plain(value):
    if hasattr(value, "items"):
        return {name: _plain(inner) for name, inner in value.items()}
    return np.asarray(value).tolist() if not sparse.issparse(value) else dense(value).tolist()


def _table_content(table):
    layers = {name: layer for name, layer in table.layers.items() if name is not None}
    obs = {name: [str(value) for value in column] for name, column in table.obs.items()}
    parts = {"X": table.X, "layers": layers, "obsm": table.obsm, "uns": table.uns}
    return {**_plain(parts), "obs": obs, "names": [list(table.obs_names), list(table.var_names)]}


def assert_same_element(first, second):
    if isinstance(first, anndata.AnnData):
        np.testing.assert_equal(_table_content(first), _table_content(second))
        return
    systems = [get_transformation(one, get_all=True) for one in (first, second)]
    assert systems[0].keys() == systems[1].keys()
    for name in systems[0]:
        np.testing.assert_allclose(*(one[name].to_affine_matrix(tuple("xyz"), tuple("xyz")) for one in systems))
    if hasattr(first, "dims"):
        np.testing.assert_array_equal(first, second)
        assert "c" not in first.dims or first["c"].values.tolist() == second["c"].values.tolist()
    elif hasattr(first, "geometry"):
        assert list(first.index) == list(second.index)
        assert list(first.geometry) == list(second.geometry)
    else:
        frames = [one.compute().astype(object) for one in (first, second)]
        pd.testing.assert_frame_equal(*(one.where(one.notna(), None) for one in frames), check_like=True)


def assert_same(first, second, names=None):
    if names is None:
        assert elements(first).keys() == elements(second).keys()
    for name in names or elements(first):
        assert_same_element(first[name], second[name])


@contextmanager
def refused(sdata, match, error=ValueError):
    """The block must raise, and leave the object exactly as it was."""
    before, attrs = elements(sdata), copy.deepcopy(sdata.attrs)
    tables = {name: _table_content(table) for name, table in sdata.tables.items()}
    with pytest.raises(error, match=match):
        yield
    assert {name: id(one) for name, one in elements(sdata).items()} == {name: id(one) for name, one in before.items()}
    assert sdata.attrs == attrs
    np.testing.assert_equal({name: _table_content(table) for name, table in sdata.tables.items()}, tables)
