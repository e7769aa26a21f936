"""On first use, another core compiles the steps on cells while this one compiles the map."""

import multiprocessing

import numpy as np
import pandas as pd
from spatialdata import SpatialData
from spatialdata.models import PointsModel

import spotfield as sf


def compile_ahead() -> None:
    """Nothing waits for it: numba's cache takes each kernel whole, and any that is missing is compiled when needed.

    It runs on later uses too, and then only loads the kernels for a tiny tissue.
    """
    multiprocessing.get_context("fork").Process(target=_analyse_a_few_cells, daemon=True).start()


def _analyse_a_few_cells() -> None:
    sf.settings.verbosity, sf.settings.progress = 0, False
    rng = np.random.default_rng(0)
    cell = rng.integers(100, size=5000)
    offsets = rng.normal(0, 3, (2, len(cell)))
    x, y = 14 * np.array(np.divmod(cell, 10)) + offsets
    nucleus = np.where(np.hypot(*offsets) < 4, cell + 1, 0)
    molecules = pd.DataFrame({"x": x, "y": y, "gene": pd.Categorical.from_codes(cell % 2, ["a", "b"]), "cell": nucleus})
    sdata = SpatialData(points={"transcripts": PointsModel.parse(molecules, feature_key="gene")})
    sf.tl.sparcle(sdata, cell_column="cell", signatures=pd.DataFrame(np.eye(2), ["A", "B"], ["a", "b"]))
    sf.tl.decontaminate(sdata)
