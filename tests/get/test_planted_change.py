import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import spotfield as sf

TUTORIAL = Path(__file__).parents[2] / "tutorials/7-compare-samples.ipynb"


@pytest.mark.filterwarnings("ignore:The dispersion trend curve")
def test_the_tutorial_finds_what_it_planted_and_no_neighbours_gene(monkeypatch):
    monkeypatch.setattr(sf.settings, "verbosity", sf.settings.verbosity)
    found = {}
    cells = [one for one in json.loads(TUTORIAL.read_text("utf-8"))["cells"] if one["cell_type"] == "code"]
    for cell in cells[:-1]:  # Neighbourhoods have a test of their own.
        exec("".join(cell["source"]), found)
    plt.close("all")

    truth = found["tissue"]["truth"]
    treated, types = truth.obsm["spatial"][:, 0] >= 600, truth.obs["cell_type"].astype(str)
    types[treated & (types != "type_1") & (truth.obs["cell_id"] % 2 == 0)] = "type_5"
    expected = pd.crosstab(treated, types, normalize="index")
    assert np.diff(expected["type_5"]) > 0.2
    np.testing.assert_allclose(np.diff(found["shares"], axis=0), np.diff(expected, axis=0), atol=0.04)
    # Types 1 and 3 correlate at 0.94, and the map gives a quarter of the first to the second in both groups.
    families = {"type_3": "type_1"}
    together = (one.rename(columns=families).T.groupby(level=0).sum() for one in (found["shares"], expected))
    np.testing.assert_allclose(*together, atol=0.04)

    assert found["raw"]["type_5_over_type_1"].max() > 10
    assert list(found["clean"].index) == ["gene_45"]
    # What leaks from near relatives stays in the cells, and dilutes the change.
    planted = np.log2(1 + 0.02 / 0.98 / found["signatures"].loc["gene_45", "type_1"])
    assert 2 / 3 * planted < found["clean"]["log2FoldChange"].item() < planted
