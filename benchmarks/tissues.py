"""The whole real tissues in SPOTFIELD_DATA, with their truth and the measures that score them."""

import importlib.util
import os
from functools import cache
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
from spatialdata import SpatialData
from spatialdata.models import PointsModel

DATA = Path(os.environ.get("SPOTFIELD_DATA", Path(__file__).parents[2] / "shared" / "data"))
FOLDERS = {
    "pancreas": "xenium_pancreas",
    "embryo1": "seqfish_embryo1",
    "embryo3": "seqfish_embryo3",
    "starmap": "starmap_mpfc_BZ5",
    "prime": "xenium_prime",
    "kidney": "visium_hd_kidney",
    "liver": "merscope_liver_cancer",
}


@cache
def measures():
    """The module `measures.py`, which lies beside the folder of data."""
    spec = importlib.util.spec_from_file_location("measures", DATA.parent / "measures.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def molecules(name):
    return pd.read_parquet(DATA / FOLDERS[name] / "transcripts.parquet").astype({"gene": "category"})


@cache
def cells(name):
    return (gpd if name == "pancreas" else pd).read_parquet(DATA / FOLDERS[name] / "cells.parquet")


def reference(name, file="reference.csv"):
    return pd.read_csv(DATA / FOLDERS[name] / file, index_col=0)


def true_types(name, rows=None):
    """Each molecule's published type; missing outside typed cells."""
    rows = molecules(name) if rows is None else rows
    column = cells(name)["lineage" if name == "pancreas" else "cell_type"]
    return column.astype(object).reindex(rows["true_cell"]).to_numpy()


def as_points(rows, *columns):
    """Without the truth."""
    frame = rows[["x", "y", "gene", *columns, *rows.columns.intersection(["count"])]].reset_index(drop=True)
    return PointsModel.parse(frame, feature_key="gene", npartitions=1 + len(frame) // 2_000_000)


def as_sdata(rows):
    return SpatialData(points={"transcripts": as_points(rows)})


def under(element, places):
    """A raster's value at each place, in a tissue whose coordinates are µm."""
    matrix = element.attrs["transform"]["global"].to_affine_matrix(("x", "y"), ("x", "y"))
    column, row = np.floor((np.asarray(places) - matrix[:2, 2]) / matrix[0, 0]).astype(int).T
    image = element.to_numpy().reshape(element.shape[-2:])
    return image[row.clip(0, image.shape[0] - 1), column.clip(0, image.shape[1] - 1)]
