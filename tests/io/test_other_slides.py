"""Binned slides, Atera, atlases, and several samples on one slide or in one table."""

import json

import anndata
import geopandas as gpd
import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata as sd
import zarr
from helpers import as_sdata, to_global, values_under
from objects import refused
from reports import Page
from round_cells import names_under, round_cells
from scipy import sparse
from sklearn.metrics import adjusted_rand_score
from visium_files import in_bins, write_space_ranger

import spotfield as sf
from spotfield._cli import main

ROWS, MEANS = round_cells(spacing=28.0, side=420, depth=600)


@pytest.mark.parametrize("source", ["folder", "spatialdata-io"])
@pytest.mark.parametrize("size", [2, 8])
def test_bins_are_read_whole_and_mapped_on_their_image_without_holes(source, size, tmp_path):
    bins = in_bins(ROWS, size)
    to_image = write_space_ranger(tmp_path, {size: bins, 16: in_bins(ROWS, 16)})
    if source == "folder":
        sdata, system = sf.io.read_transcripts(tmp_path), "global"
    else:
        sdata, system = pytest.importorskip("spatialdata_io").visium_hd(tmp_path, dataset_id="slide"), "slide"
    sf.tl.ssam(sdata)
    assert sf.get.input_summary(sdata)["molecules analysed"] == len(ROWS)
    sd.transformations.set_transformation(sdata["cell_types"], sdata["cell_types"].attrs["transform"][system])
    found = values_under(sdata["cell_types"], to_image(ROWS[["x", "y"]].to_numpy()))
    assert (found == 0).mean() < 0.01
    assert adjusted_rand_score(ROWS["type"], found) > (0.9 if size == 2 else 0.7)


def test_mitochondrial_genes_make_no_type_and_no_marker():
    is_stressed = (ROWS["cell"] % 2 == 0) & (np.arange(len(ROWS)) % 2 == 0)
    rows = pd.concat([ROWS, ROWS[is_stressed].assign(gene="MT-CO1")])
    for options in {}, {"signatures": MEANS.assign(**{"MT-CO1": 500.0})}:
        sdata = as_sdata(rows[["x", "y", "gene"]])
        sf.tl.ssam(sdata, **options)
        assert adjusted_rand_score(ROWS["type"], names_under(sdata, ROWS)) > 0.95
        assert not sdata["cell_types_table"].obs["markers"].str.contains("MT-").any()


def test_atera_folder(tmp_path):
    (tmp_path / "experiment.spatial").write_text(json.dumps({}))
    with zarr.storage.ZipStore(tmp_path / "transcripts.zarr.zip", mode="w") as store:
        root = zarr.open_group(store, mode="w", zarr_format=2, attributes={"gene_names": ["A", "B", "C"]})
        for key, left in {"0,0": 0, "1,0": 2000}.items():
            tile = root.create_group(f"grid/{key}")
            tile["gene_offset"] = np.array([[0, 2], [0, 0], [2, 3]])
            tile["location"] = np.array([[1.5, 2, 3], [4, 5.5, 6], [7, 8, 9.5]], "f") + np.float32([left, 0, 0])
            tile["quality_score"], tile["overlaps_nucleus"] = np.float32([40, 10, 30]), np.uint8([1, 0, 0])
            tile["cell_id"] = np.uint32([[0x01, 1], [0xFFFFFFFF] * 2, [0xF0000000, 2]])
    rows = sf.io.read_transcripts(tmp_path)["transcripts"].compute()
    assert list(rows["gene"]) == list("AACAAC")
    assert list(rows["x"]) == [1.5, 4, 7, 2001.5, 2004, 2007]
    assert list(rows["cell_id"][:3]) == ["aaaaaaab-1", "UNASSIGNED", "paaaaaaa-2"]
    assert list(rows["qv"][:3]) == [40, 10, 30]


@pytest.mark.parametrize("form", ["csr.h5ad", "csc.h5ad", "dense.zarr", "csr.zarr"])
def test_a_reference_in_a_file_is_read_in_pieces(form, tmp_path, monkeypatch):
    monkeypatch.setattr("spotfield._elements.references.matching._PIECE_ROWS", 7)
    types = np.repeat(MEANS.index, 10)
    counts = np.random.default_rng(0).poisson(MEANS.loc[types])
    stored = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dense": np.asarray}[form.split(".")[0]]
    ids = [f"ENSG{number}" for number in range(counts.shape[1])]
    atlas = anndata.AnnData(stored(counts), pd.DataFrame({"kind": types}).rename(index=str), pd.DataFrame(index=ids))
    atlas.raw = atlas.copy()
    atlas.X, atlas.var["symbol"] = stored(counts - counts.mean(axis=0)), MEANS.columns
    (atlas.write_h5ad if form.endswith("h5ad") else atlas.write_zarr)(tmp_path / form)
    sdata = as_sdata(ROWS[["x", "y", "gene"]])
    sf.tl.ssam(sdata, signatures=sf.io.read_signatures(tmp_path / form), groupby="kind", fit_reference=False)
    sums = pd.DataFrame(counts, types, MEANS.columns).groupby(level=0).sum()
    found = sdata["cell_types_table"].to_df()[sums.columns]
    np.testing.assert_allclose(found, sums.div(sums.sum(axis=1), axis=0), atol=1e-6)
    if form.endswith("h5ad"):
        h5py.File(tmp_path / form, "r+").close()


def microarray():
    """Two rows of three cores, a little askew. B2 is missing, A3 is torn in two, and specks lie between."""
    core = ROWS[np.hypot(ROWS.x - 210, ROWS.y - 210) < 200]
    parts = {"A1": core, "A2": core[core["type"] != "T0"], "B1": core, "B3": core[core.y < 250]}
    parts["A3"] = core[np.abs(core.x - 210) > 50]
    moved = [
        rows.assign(x=rows.x + 520 * int(name[1]), y=rows.y + 520 * "AB".index(name[0]), core=name)
        for name, rows in parts.items()
    ]
    specks = [core[core["cell"] == 112].assign(core=None).eval(f"x = x + {x}\ny = y + 260") for x in (780, 1300)]
    rows = pd.concat(moved + specks, ignore_index=True)
    turned = (rows.x + 1j * rows.y).to_numpy() * np.exp(0.25j)
    return rows.assign(x=turned.real, y=turned.imag, cell_id=rows.groupby(["core", "cell"], dropna=False).ngroup() + 1)


def test_a_microarray_has_one_sample_a_core(tmp_path):
    rows = microarray()
    sdata = as_sdata(rows[["x", "y", "gene", "cell_id"]])
    sf.tl.ssam(sdata, signatures=MEANS)
    sf.tl.find_samples(sdata)
    assert list(sdata["samples"].index) == ["A1", "A2", "A3", "B1", "B3"]
    np.testing.assert_array_equal(to_global(sdata["samples"], ("x", "y")), np.eye(3))
    truth = pd.crosstab(rows["core"], rows["type"], normalize="index")
    np.testing.assert_allclose(sf.get.proportions(sdata)[truth.columns], truth, atol=0.03)
    molecules = sf.get.pseudobulk(sdata, groupby="cell_type").obs.groupby("sample")["psbulk_counts"].sum()
    np.testing.assert_allclose(molecules, rows["core"].value_counts().sort_index(), rtol=0.01)

    sf.io.save(sdata, tmp_path / "array.zarr")
    sdata = sd.read_zarr(tmp_path / "array.zarr")
    sf.io.export_report(sdata, tmp_path / "report.html")
    assert "B3" in (tmp_path / "report.html").read_text("utf-8")
    cells = rows.dropna().drop_duplicates("cell_id")
    sdata["transcripts"] = as_sdata(rows.dropna()[["x", "y", "gene", "cell_id"]])["transcripts"]
    sf.pp.count_transcripts(sdata, cell_column="cell_id")
    assert list(sdata["counts_table"].obs["sample"][cells["cell_id"].astype(str)]) == list(cells["core"])


def test_sections_in_one_table_are_refused_or_kept_apart(tmp_path):
    rows = round_cells(side=420)[0]
    rows = rows.assign(section=np.where(rows.x < 210, "left half", "2"), x=rows.x % 210)
    rows = rows[(rows["section"] == "2") | (rows["type"] != "T0")][["x", "y", "gene", "section"]]
    sdata = as_sdata(rows)
    with refused(sdata, "samples='section'"):
        sf.tl.ssam(sdata)
    for _ in range(2):
        sf.tl.ssam(sdata, samples="section")
    assert (sf.get.proportions(sdata) > 0.02).sum(axis=1).to_dict() == {"2": 6, "left_half": 5}
    rows.to_parquet(tmp_path / "spots.parquet")
    assert main(f"run {tmp_path}/spots.parquet --sample-column section -o {tmp_path}/out -q".split()) == 0
    assert (tmp_path / "out" / "left_half" / "cell_types.png").exists()


def test_ids_stay_text_and_a_list_scales_no_coordinate(tmp_path):
    lines = [f"640.747\t{y}.125\ta\t1,4\t{cell}" for y, cell in enumerate(["1.1", "1.10", "1.100"], 600)]
    (tmp_path / "spots.tsv").write_text("\n".join(["x\ty\tgene\trounds\tcell_id", *lines]))
    rows = sf.io.read_transcripts(tmp_path / "spots.tsv")["transcripts"].compute()
    assert rows.iloc[1].tolist() == [640.747, 601.125, "a", "1,4", "1.10"]


@pytest.mark.parametrize("ending", ["\n", "\r", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_head_of_a_long_file_is_cut_between_characters(ending, encoding, tmp_path, monkeypatch):
    (tmp_path / "spots.csv").write_bytes(ending.join(["x,y,gene", *["1.5,2.25,Fé"] * 100]).encode(encoding))
    for size in range(300, 340, 4):
        monkeypatch.setattr("spotfield.io._text._BLOCK_BYTES", size)
        assert set(sf.io.read_transcripts(tmp_path / "spots.csv")["transcripts"].compute()["gene"]) == {"Fé"}


def test_the_nuclei_of_another_sample_are_refused():
    sdata, other = (sf.datasets.simulate(size=400, rng=seed) for seed in (0, 1))
    sdata["other"] = other["nucleus_boundaries"].copy()
    with refused(sdata, "another sample"):
        sf.pp.count_transcripts(sdata, cells_key="other")


def test_nuclei_in_the_images_pixels_turn_bins_into_cells(tmp_path):
    to_image = write_space_ranger(tmp_path, {2: in_bins(ROWS, 2)})
    middles = to_image(ROWS.groupby("cell")[["x", "y"]].mean().to_numpy())
    gpd.GeoSeries(shapely.points(middles)).buffer(6 / 0.27).to_file(tmp_path / "nucleus_segmentations.geojson")
    sdata = sf.io.read_transcripts(tmp_path)
    sf.io.read_cells(sdata, tmp_path / "nucleus_segmentations.geojson")
    sf.tl.sparcle(sdata)
    found, truth = sdata["sparcle_table"].to_df(), pd.crosstab(ROWS["cell"], ROWS["gene"])
    assert np.abs(found[truth.columns].to_numpy(int) - truth.to_numpy()).sum() < 0.1 * len(ROWS)


def test_slabs_spots_and_shuffled_vertices(tmp_path):
    def square(left, side=8, **members):
        return {**shapely.geometry.mapping(shapely.box(left, 0, left + side, side)), **members}

    def read(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        sdata = as_sdata(ROWS[["x", "y", "gene"]])
        sf.io.read_cells(sdata, tmp_path / name)
        return sdata["cells"].area.to_dict()

    slabs = {"[0, 1]": [square(0, cell=1), square(20, cell=2)], "[1, 2]": [square(4, cell=1)]}
    collections = {slab: {"type": "GeometryCollection", "geometries": some} for slab, some in slabs.items()}
    assert read("baysor.json", collections) == {1: 96, 2: 64}
    kinds = {"cell": square(0), "detection": square(2, 1)}
    features = [{"geometry": one, "properties": {"objectType": kind}} for kind, one in kinds.items()]
    assert list(read("qupath.geojson", features).values()) == [64]
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 40)
    vertices = pd.DataFrame({"cell_id": np.arange(40) // 20, "vertex_x": np.cos(angles), "vertex_y": np.sin(angles)})
    with pytest.raises(ValueError, match="not in order"):
        read("vertices.csv", vertices.to_csv(index=False))


def test_the_command_finds_the_cores_and_takes_a_title(tmp_path):
    microarray().query("core in ['A1', 'A2']")[["x", "y", "gene"]].to_parquet(tmp_path / "spots.parquet")
    words = f"run {tmp_path}/spots.parquet --find-samples -o {tmp_path}/out -q --title <i>Array".split()
    assert main(words) == 0
    page = Page(tmp_path / "out" / "report.html")
    assert page.texts["header"].startswith("<i>Array")
    assert {"A1", "A2"} <= set(page.texts["samples"].split())
