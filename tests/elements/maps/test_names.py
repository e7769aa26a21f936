"""A new name reaches all that was made from a map, and only a change of its pixels makes anything out of date."""

import anndata
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from objects import WINDOWS, reference, refused, with_nuclei

import spotfield as sf

COLUMNS = {"sparcle_table": "cluster", "decontaminated_table": "cell_type", "cell_types_filtered_table": "cell_type"}
COLUMNS |= {"cell_types_states_table": "cell_type"}


@pytest.fixture
def sdata():
    sdata = with_nuclei()
    sf.tl.ssam(sdata, **WINDOWS)
    sf.tl.filter_map(sdata, min_area=5)
    sf.tl.sparcle(sdata, labels_key="cell_types")
    sf.tl.label_cells(sdata, table_key="sparcle_table")
    sf.tl.decontaminate(sdata)
    sf.tl.label_transcripts(sdata)
    return sdata


def names_in(sdata):
    found = {key: sdata[key].obs[column] for key, column in COLUMNS.items()}
    found["transcripts"] = sdata["labelled_transcripts"].compute()["cell_type"]
    found["domains"] = sdata["domains_table"].var_names
    return {key: list(pd.Series(names).astype(object).fillna("")) for key, names in found.items()}


def test_a_rename_carries_through_with_nothing_run_again(sdata, tmp_path, monkeypatch, caplog):
    before, renamed = names_in(sdata), {"0": "1", "1": "0", "2": "Acinar"}
    sf.io.save(sdata, tmp_path / "s.zarr")
    monkeypatch.setattr("spotfield.tl._map.add_maps", None)
    sf.tl.curate_clusters(sdata, rename=renamed)
    sf.tl.curate_domains(sdata, rename={"1": "Top"})
    sf.io.save(sdata)
    sdata = sd.read_zarr(tmp_path / "s.zarr")
    assert names_in(sdata) == {key: [renamed.get(name, name) for name in names] for key, names in before.items()}
    assert "Top" in set(sdata["labelled_transcripts"].compute()["domain"])

    sf.io.export_h5ad(sdata, tmp_path / "cells.h5ad")
    cells, types = anndata.read_h5ad(tmp_path / "cells.h5ad"), sdata["cell_types_table"]
    assert set(cells.obs["domain"]) == {"Top", "2"}
    colors = [dict(zip(one.obs["cell_type"].cat.categories, one.uns["cell_type_colors"])) for one in (cells, types)]  # noqa: B905
    assert colors[0].items() <= colors[1].items()
    sf.io.export_report(sdata, tmp_path / "report.html")
    assert "out of date" not in (tmp_path / "report.html").read_text("utf-8").lower() + caplog.text


def test_domains_outlast_a_merge_and_a_split_and_are_named_after_their_types(sdata):
    sf.tl.curate_domains(sdata, rename={"1": "Top"})
    pixels, before = sdata["domains"].to_numpy(), sf.get.domain_composition(sdata, normalize=None)
    sf.tl.curate_clusters(sdata, merge={"Both": ["0", "1"]})
    after = sf.get.domain_composition(sdata, normalize=None)
    np.testing.assert_array_equal(sdata["domains"], pixels)
    pd.testing.assert_series_equal(after["Both"], before["0"] + before["1"], check_names=False)
    main = after.idxmax(axis=1).replace(r"^(\d+)$", r"type \1", regex=True)
    assert list(sdata["domains_table"].obs["suggested_name"].str.split(" + ", regex=False).str[0]) == list(main)
    sf.tl.curate_clusters(sdata, reset=True)
    pd.testing.assert_frame_equal(sf.get.domain_composition(sdata, normalize=None), before)
    sf.tl.curate_clusters(sdata, drop="0")
    with refused(sdata, "Run `tl.domains`"):
        sf.tl.curate_domains(sdata, reset=True)


def test_after_a_merge_only_what_read_the_changed_pixels_is_refused(sdata, tmp_path):
    sf.pp.count_transcripts(sdata, cells_key="nuclei")
    sf.tl.map_cell_types(sdata, signatures=reference(), key_added="guided")
    sf.tl.curate_clusters(sdata, rename={"2": "Acinar"})
    sf.tl.curate_clusters(sdata, merge=["0", "1"])
    with refused(sdata, "Run `tl.filter_map`"):
        sf.tl.domains(sdata, labels_key="cell_types_filtered", key_added="other")
    sf.tl.label_cells(sdata, table_key="counts_table", labels_key="guided")
    assert "domain" not in sdata["counts_table"].obs
    sf.io.export_h5ad(sdata, tmp_path / "counts.h5ad", table_key="counts_table")

    sf.tl.curate_clusters(sdata, reset=True)
    sf.io.export_h5ad(sdata, tmp_path / "cells.h5ad")
    assert not any("Acinar" in names for names in names_in(sdata).values())


def test_cells_take_new_domains(sdata, tmp_path):
    sf.tl.domains(sdata, radius=15, n_domains=3)
    sf.io.export_h5ad(sdata, tmp_path / "cells.h5ad")
    sf.tl.label_cells(sdata, table_key="sparcle_table", key_added="anew")
    expected = sdata["sparcle_table"].obs["anew_domain"]
    assert expected.nunique() == 3
    assert list(anndata.read_h5ad(tmp_path / "cells.h5ad").obs["domain"]) == list(expected)


def test_names_that_were_changed_in_the_table_are_shown(sdata):
    before, obs = sf.get.domain_composition(sdata), sdata["cell_types_table"].obs
    obs["cell_type"] = obs["cell_type"].cat.rename_categories({"0": "Acinar"})
    np.testing.assert_array_equal(sf.get.domain_composition(sdata)["Acinar"], before["0"])


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (sf.tl.ssam, {"fit_reference": True}),
        (sf.tl.ssam, {"signatures": True, "resolution": 2}),
        (sf.tl.ssam, {"signatures": True, "flavor": "paper", "fit_reference": False}),
        (sf.tl.map_cell_types, {"fit_reference": False}),
        (sf.tl.map_cell_types, {"groupby": "type"}),
    ],
)
def test_an_option_that_cannot_apply_is_refused(step, options):
    sdata = with_nuclei()
    sf.tl.ssam(sdata, **WINDOWS)
    with refused(sdata, f"`{list(options)[-1]}`"):
        step(sdata, **options | ({"signatures": reference()} if "signatures" in options else {}))
