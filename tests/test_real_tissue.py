"""The README's figures, on crops of the real tissues. Each bound lies a little under what the crop gives."""

import sys
from pathlib import Path

import pandas as pd
import pytest

import spotfield as sf

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import tissues
from reassignment_slides import pancreas_from_cells


@pytest.fixture(scope="module")
def measures(data_dir):
    if not (data_dir.parent / "measures.py").exists():
        pytest.skip("needs measures.py beside the data")
    return tissues.measures()


def names_under(sdata, rows):
    names = pd.Series([None, *sdata["cell_types_table"].obs["cell_type"]], dtype=object)
    return names.to_numpy()[tissues.under(sdata["cell_types"], rows[["x", "y"]])]


def test_the_pancreas_has_its_populations_with_no_segmentation(measures):
    rows = tissues.molecules("pancreas").query("3000 < x < 5000").reset_index(drop=True)
    hidden = measures.hidden_rows(len(rows))
    sf.tl.ssam(sdata := tissues.as_sdata(rows[~hidden]))
    genes, wanted = rows["gene"][hidden].reset_index(drop=True), measures.POPULATIONS["xenium_pancreas"]
    found = measures.populations_found(names_under(sdata, rows[hidden]), genes, wanted)
    assert len(found) >= 14  # of 17


def test_a_guided_map_of_the_embryo_has_its_published_types(measures):
    rows, means = tissues.molecules("embryo1").query("y < 800"), tissues.reference("embryo1")
    sf.tl.ssam(sdata := tissues.as_sdata(rows), signatures=means)
    truth = pd.Series(tissues.true_types("embryo1", rows))
    is_known = truth.isin([*means.index, *means.columns])
    assert (names_under(sdata, rows) == truth)[is_known].mean() > 0.8


def test_the_pancreas_loses_its_leaked_markers_and_keeps_its_own(measures):
    known = pancreas_from_cells().within(left=3600, right=5400)
    sf.pp.count_transcripts(sdata := known.sdata())
    sf.tl.decontaminate(sdata)
    table = sdata["decontaminated_table"]
    lineage = pd.Categorical(tissues.cells("pancreas")["lineage"].iloc[known.in_cell[table.obs["instance_id"]]])
    table, codes = table[lineage.notna()], lineage.codes[lineage.notna()]
    removed, lost = measures.leakage(table.layers["before"].toarray(), table.X.toarray(), codes, table.obsm["spatial"])
    assert removed > 0.91
    assert lost < 0.06
    assert measures.named_by_majority(table.obs["cell_type"].to_numpy(), codes) > 0.89
