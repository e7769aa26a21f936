import numpy as np
import pandas as pd
import pytest
import shapely

import spotfield as sf


@pytest.fixture(scope="module", params=["loose", "dense"])
def tissue(request):
    sdata = sf.datasets.simulate(size=(200, 150), n_genes=40, packing=request.param, rng=3)
    return sdata, sdata["transcripts"].compute(), shapely.from_wkt(sdata["truth"].obs["outline"].to_numpy())


def holder(shapes, molecules):
    row, shape = shapely.STRtree(shapes).query(shapely.points(molecules["x"], molecules["y"]), "intersects")
    assert len(set(row)) == len(row), "shapes overlap"
    return np.bincount(row, shape + 1, len(molecules))


def test_truth_columns_agree_with_the_shapes(tissue):
    sdata, molecules, outlines = tissue
    nuclei = sdata["nucleus_boundaries"].geometry.to_numpy()
    assert shapely.is_valid([*outlines, *nuclei]).all()
    assert (holder(outlines, molecules) == molecules["cell_at"]).mean() > 0.999
    assert (holder(nuclei, molecules) == molecules["nucleus_id"]).mean() > 0.999


def test_table_is_the_tally_of_true_cells(tissue):
    sdata, molecules, _ = tissue
    tally = pd.crosstab(molecules["true_cell"], molecules["gene"], dropna=False)
    truth = sdata["truth"]
    np.testing.assert_array_equal(tally.reindex(truth.obs["cell_id"], fill_value=0), truth.X.toarray())
    assert len(molecules) == 200 * 150
    assert (molecules["true_type"].isna() == (molecules["true_cell"] == 0)).all()


def test_there_are_leaks_background_and_holes(tissue):
    _, molecules, outlines = tissue
    made = molecules[molecules["true_cell"] > 0]
    assert 0.02 < (made["true_cell"] != made["cell_at"]).mean() < 0.1
    assert len(made) / len(molecules) == pytest.approx(0.92, abs=0.001)
    places = shapely.points(molecules["x"], molecules["y"])[molecules["true_cell"] == 0]
    assert (shapely.STRtree(outlines).query_nearest(places, return_distance=True)[1] > 10).sum() > 20


def test_one_type_in_three_dimensions_is_reproducible():
    first, second = (sf.datasets.simulate(size=50, n_types=1, ndim=3, thickness=20) for _ in range(2))
    molecules = first["transcripts"].compute()
    pd.testing.assert_frame_equal(molecules, second["transcripts"].compute())
    assert molecules["z"].between(0, 20).all()
    assert molecules["true_type"].nunique() == 1


@pytest.mark.parametrize("options", [{"size": 0}, {"size": 1e6}, {"packing": "tight"}, {"leak": 2}, {"n_types": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match="Cannot simulate"):
        sf.datasets.simulate(**options)


def rows_of(**options):
    return sf.datasets.simulate(size=400, n_genes=30, n_types=3, n_layers=1, **options)["transcripts"].compute()


def log_ratio_spread(rows, side):
    counts = pd.crosstab(rows.gene, side)
    return np.log(counts[True] / counts[False])[counts.min(axis=1) > 300].std()


def test_gradients_and_fields_of_view_change_the_genes_by_place():
    plain, graded, tiled = rows_of(), rows_of(gradient=1), rows_of(field_effects=0.3)
    assert log_ratio_spread(plain, plain.y > 200) < 0.1
    assert log_ratio_spread(graded, graded.y > 200) == pytest.approx(0.5, abs=0.2)
    assert log_ratio_spread(graded, graded.x > 200) < 0.12
    assert log_ratio_spread(tiled, tiled.x > 200) == pytest.approx(0.3, abs=0.1)


def test_overlap_puts_foreign_molecules_at_the_top_and_bottom_of_cells():
    rows = rows_of(overlap=0.2, packing="dense", leak=0).query("cell_at > 0 and true_cell > 0")
    foreign = rows.cell_at != rows.true_cell
    assert foreign.mean() == pytest.approx(0.18, abs=0.05)
    assert (rows.z[foreign] - 5).abs().min() >= 2.5


def test_rings_empty_the_nuclei_and_a_dominant_gene_has_its_share():
    assert (rows_of(rings=1).nucleus_id > 0).mean() < 0.3 * (rows_of().nucleus_id > 0).mean()
    rows = rows_of(dominant=0.5, rare_share=0.02).query("true_cell > 0")
    assert ((rows.gene == "gene_01") & (rows.true_type == "type_3")).mean() == pytest.approx(0.5, abs=0.02)
