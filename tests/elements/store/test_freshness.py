import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from class_maps import with_map
from helpers import as_sdata
from objects import WINDOWS, analysed, molecules, points, refused, with_nuclei
from spatialdata.transformations import Scale, Translation, set_transformation

import spotfield as sf
from spotfield._elements.store.lookup import lookup

SHIFT = Translation([4.0, 0.0], ("x", "y"))
MAPS = {"domains": "domain", "cell_types": "cell_type"}


def shift_coordinates(sdata):
    sdata["nuclei"]["geometry"] = sdata["nuclei"].translate(4, 0)


def move_one(sdata):
    first = sdata["nuclei"].index[:1]
    sdata["nuclei"].loc[first, "geometry"] = sdata["nuclei"].loc[first].translate(1, 0)


@pytest.mark.parametrize("change", [shift_coordinates, move_one, lambda one: set_transformation(one["nuclei"], SHIFT)])
def test_changed_nuclei_outdate_what_was_made_from_them(change, tmp_path):
    sdata = with_nuclei()
    sf.tl.ssam(sdata, **WINDOWS)
    sf.pp.count_transcripts(sdata)
    sf.tl.sparcle(sdata)
    sdata["nuclei"]["note"] = "bears on nothing"
    sf.metrics.reassignment_report(sdata)
    change(sdata)
    for step in (sf.metrics.reassignment_report, lambda one: sf.io.export_h5ad(one, tmp_path / "cells.h5ad")):
        with refused(sdata, "'nuclei' has changed.*Run `tl.sparcle`"):
            step(sdata)
    with refused(sdata, "Run `pp.count_transcripts`"):
        sf.tl.label_cells(sdata, table_key="counts_table")
    sf.tl.sparcle(sdata)
    sf.metrics.reassignment_report(sdata)


def test_a_changed_label_image_or_column_of_ids_outdates_the_reassignment():
    frame = molecules()
    grid = (np.indices((110, 110)) // 10).transpose(1, 2, 0) @ [11, 1] + 1
    grid[(np.indices((110, 110)) % 10 > 5).any(axis=0)] = 0
    sdata = as_sdata(frame.assign(tile=grid[frame.y.astype(int), frame.x.astype(int)]))
    sdata["tiles"] = sd.models.Labels2DModel.parse(grid, dims=("y", "x"))
    sf.tl.sparcle(sdata, cells_key="tiles")
    sf.tl.sparcle(sdata, cell_column="tile", key_added="by_column")
    shifted = np.roll(grid, 1, axis=0)
    sdata["tiles"] = sd.models.Labels2DModel.parse(shifted, dims=("y", "x"))
    sdata["transcripts"] = points(frame.assign(tile=shifted[frame.y.astype(int), frame.x.astype(int)]))
    for key in ("sparcle", "by_column"):
        with refused(sdata, "Run `tl.sparcle`"):
            sf.metrics.reassignment_report(sdata, key=key)


def test_a_crop_or_conversion_of_everything_outdates_nothing(tmp_path):
    sdata = with_nuclei()
    for name in ("transcripts", "nuclei"):
        set_transformation(sdata[name], Scale([2.0, 2.0], ("x", "y")))
    sf.tl.sparcle(sdata)
    cells = sdata.subset(["nuclei", "sparcle_cells", "sparcle_table"])
    crop = sd.bounding_box_query(cells, ("x", "y"), [0, 0], [100, 100], "global")
    for number, one in enumerate([crop, cells.transform_to_coordinate_system("global")]):
        sf.io.export_h5ad(one, tmp_path / f"{number}.h5ad")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_repainted_map_outdates_its_domains_and_labels(is_ours, tmp_path):
    sdata = with_nuclei()
    if is_ours:
        sf.tl.ssam(sdata, **WINDOWS)
    else:
        drawn = with_map(np.repeat([[1, 2]], 110, axis=0).repeat(55, axis=1).astype(np.uint8))
        sdata["cell_types"], sdata["cell_types_table"] = drawn["cell_types"], drawn["cell_types_table"]
        sf.tl.domains(sdata, **WINDOWS)
    sf.pp.count_transcripts(sdata, cells_key="nuclei")
    sf.tl.label_cells(sdata, table_key="counts_table")
    sdata["cell_types"].data[50:60, 50:60] = 0
    with refused(sdata, "'cell_types' has changed.*Run `tl.domains`"):
        sf.tl.label_transcripts(sdata)
    sf.tl.domains(sdata, **WINDOWS)
    with refused(sdata, "Run `tl.label_cells`"):
        sf.io.export_cell_groups(sdata, tmp_path / "groups.csv")


def swapped_within_genes(frame, column):
    return frame.assign(**{column: frame.groupby("gene")[column].transform(lambda values: values.to_numpy()[::-1])})


@pytest.mark.parametrize("column", ["count", "y"])
def test_values_rearranged_within_genes_are_other_molecules(column):
    frame = molecules().assign(count=lambda rows: 1 + rows.index % 3)
    sdata = as_sdata(frame)
    sf.pp.density(sdata)
    sdata["transcripts"] = points(frame.sample(frac=1, random_state=0), npartitions=3)
    sf.pp.local_maxima(sdata)
    sdata["transcripts"] = points(swapped_within_genes(frame, column))
    with refused(sdata, "have changed"):
        sf.pp.local_maxima(sdata)


@pytest.mark.parametrize("reader", ["dask", "delayed"])
def test_sorted_molecules_do_not_outlive_their_file(tmp_path, reader):
    frame, file = molecules()[["x", "y", "gene"]].astype({"gene": "category"}), tmp_path / "spots.parquet"
    frame.to_parquet(file)
    lazy = dd.read_parquet(file) if reader == "dask" else dd.from_delayed([dask.delayed(pd.read_parquet)(file)])
    sdata = with_nuclei()
    sdata["transcripts"] = sd.models.PointsModel.parse(lazy, feature_key="gene")
    sf.tl.sparcle(sdata)
    assert sf.get.input_summary(sdata)["width (µm)"] == 110
    frame.assign(x=frame.x / 2).to_parquet(file)
    assert sf.get.input_summary(sdata)["width (µm)"] == 55
    with pytest.raises(ValueError, match=r"Run `tl\.sparcle` again"):
        sdata["sparcle_transcripts"].compute()


def test_a_file_that_changes_after_it_was_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("spotfield.io._pieces.PIECE_ROWS", 5000)
    frame, file = molecules()[["x", "y", "gene"]], tmp_path / "spots.parquet"
    frame.to_parquet(file, row_group_size=5000)
    sdata = sf.io.read_transcripts(file)
    sf.pp.density(sdata)
    frame.assign(x=frame.x / 2).to_parquet(file, row_group_size=5000)
    with refused(sdata, "Read it again"):
        sf.pp.density(sdata)


def test_areas_and_compositions_of_a_crop_are_the_crops():
    crop = sd.bounding_box_query(analysed(), ("x", "y"), [20, 30], [90, 80], "global")

    def counted():
        named = [crop[f"{key}_table"].obs.set_index("label")[column] for key, column in MAPS.items()]
        pixels = [
            names.astype(str).reindex(crop[key].to_numpy().ravel()) for key, names in zip(MAPS, named, strict=True)
        ]
        return pd.crosstab(*(one.to_numpy() for one in pixels))

    expected = counted()
    np.testing.assert_allclose(
        sf.get.domain_composition(crop, normalize=None).loc[expected.index, expected.columns], expected
    )
    sf.tl.curate_domains(crop, rename={"1": "Top"})
    assert crop["domains_table"].obs["cell_area"].sum() == counted().to_numpy().sum()
    sf.tl.curate_domains(crop, reset=True)
    assert crop["domains_table"].obs["area"].sum() == (crop["domains"].to_numpy() > 0).sum()


def test_an_option_that_equals_the_default_is_not_ignored():
    sdata = as_sdata(molecules())
    sf.pp.density(sdata, pixel_size=2)
    coarse = sdata["density"].shape
    sf.pp.vector_field(sdata)
    assert sdata["vector_field"].shape[1:] == coarse[1:]
    sf.pp.vector_field(sdata, pixel_size=1.0)
    assert sdata["vector_field"].shape[1] > 1.9 * coarse[1]


@pytest.fixture(scope="module")
def clustered():
    return analysed()


@pytest.mark.parametrize(
    "options",
    [
        *({"eps": -5}, {"eps": 0.5}, {"merge_above": 80}, {"n_neighbors": 30}, {"min_correlation": 0.5}),
        *({"min_bits": 0.1, "method": "leiden"}, {"resolution": 2, "method": "dbscan"}, {"method": "kmeans"}),
        *({"resolution": 0}, {"n_neighbors": 1, "method": "louvain"}, {"eps": 0.5, "method": "hdbscan"}),
    ],
)
def test_clustering_refuses_options_that_are_wrong_or_unused(clustered, options):
    with refused(clustered, f"`{next(iter(options))}`"):
        sf.tl.cluster(clustered, **options)


def test_clustering_records_the_options_that_it_used():
    sdata, asked = analysed(), {"resolution": 500.0}
    sf.tl.cluster(sdata, **asked)
    found = sdata["maxima_table"].obs["cluster"].copy()
    used = lookup(sdata, "maxima").stages["cluster"]["params"]
    assert all(used[name] != value for name, value in asked.items())
    sf.tl.cluster(sdata, **used)
    assert lookup(sdata, "maxima").stages["cluster"]["params"] == used
    assert sdata["maxima_table"].obs["cluster"].nunique() == pytest.approx(found.nunique(), abs=2)


def test_a_users_element_under_a_name_that_we_once_had_is_theirs():
    sdata = as_sdata(molecules())
    sf.pp.density(sdata)
    sdata["density"] = sd.models.Image2DModel.parse(np.ones((1, 8, 8), np.float32))
    with refused(sdata, "did not make"):
        sf.pp.density(sdata)
