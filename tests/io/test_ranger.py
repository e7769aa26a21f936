import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata as sd
from objects import molecules
from spatialdata.transformations import Scale, set_transformation

import spotfield as sf

FIRST_ID = 2**63 + 1  # past what a float or a signed integer holds


def parsed(folder):
    """Read the files with the standard library, and hold them to all that Ranger is known to demand."""
    with (folder / "transcript_assignment.csv").open(newline="") as stream:
        header, *rows = csv.reader(stream, quoting=csv.QUOTE_NONE)
    assert header == ["transcript_id", "cell", "is_noise"]
    for transcript, cell, is_noise in rows:
        assert transcript.isdecimal()
        assert int(transcript) < 2**64
        assert re.fullmatch(r"(cell-\d+)?", cell)
        assert is_noise == ("false" if cell else "true")
    cells = {int(transcript): cell for transcript, cell, _ in rows}
    assert len(cells) == len(rows)

    new, old = (json.loads((folder / name).read_text()) for name in ("polygons.geojson", "polygons_ranger3.geojson"))
    assert (new["type"], old["type"]) == ("FeatureCollection", "GeometryCollection")
    rings = {}
    for feature, geometry in zip(new["features"], old["geometries"], strict=True):
        assert feature["type"] == "Feature"
        assert type(geometry["cell"]) is int
        assert feature["id"] == feature["properties"]["cell"] == f"cell-{geometry['cell']}"
        assert feature["geometry"]["type"] == geometry["type"] == "Polygon"
        assert feature["geometry"]["coordinates"] == geometry["coordinates"]
        (ring,) = geometry["coordinates"]
        assert ring[0] == ring[-1]
        assert len(ring) >= 4
        assert {len(vertex) for vertex in ring} == {2}
        rings[feature["id"]] = polygon = shapely.Polygon(ring)
        assert polygon.is_valid
        assert polygon.area > 0
    assert len(rings) == len(new["features"])
    assert set(rings) == set(cells.values()) - {""}
    return cells, rings


def check_against(folder, bundle):
    """`bundle` has the vendor's rows. Returns them with the name of their cell."""
    cells, rings = parsed(folder)
    assert list(cells) == bundle["transcript_id"].tolist()
    bundle = bundle.assign(cell=list(cells.values()))
    assigned = bundle[bundle["cell"] != ""]
    assert (assigned.groupby("cell")["qv"].max() >= 20).all()
    places = shapely.points(assigned[["x_location", "y_location"]].to_numpy(float))
    assert (shapely.distance(assigned["cell"].map(rings).to_numpy(), places) < 1).mean() > 0.9
    return bundle


@pytest.fixture(scope="module")
def bundle():
    frame = molecules()
    columns = {"x_location": frame.x + 900, "y_location": frame.y + 40, "feature_name": frame.gene}
    columns["transcript_id"] = np.arange(len(frame), dtype=np.uint64) + np.uint64(FIRST_ID)
    columns["cell_id"] = np.where(frame.nucleus_id > 0, "aaaa" + frame.nucleus_id.astype(str) + "-1", "UNASSIGNED")
    columns["qv"] = np.where(np.arange(len(frame)) % 10, 40.0, 12.0)
    return pd.DataFrame(columns)


@pytest.fixture
def sdata(bundle, tmp_path):
    bundle.to_parquet(tmp_path / "transcripts.parquet")
    sdata = sf.io.read_transcripts(tmp_path / "transcripts.parquet")
    points = sdata["transcripts"].repartition(npartitions=6)
    points.attrs.update(sdata["transcripts"].attrs)
    sdata["transcripts"] = points
    set_transformation(points, Scale([1 / 0.2125] * 2, ("x", "y")))  # as spatialdata-io leaves it
    sf.tl.sparcle(sdata, cell_column="cell_id")
    return sdata


def test_files_obey_rangers_rules_and_hold_the_reassignment(sdata, bundle, tmp_path):
    shapes = sdata["sparcle_cells"]
    odd = shapes.index[:3]
    x, y = shapes.geometry.iloc[1].centroid.coords[0]
    with_hole = shapes.geometry.iloc[1].difference(shapely.box(x, y, x + 0.5, y + 0.5))
    shapes.loc[odd[0], "geometry"] = shapely.Polygon([(0, 0), (1, 1), (2, 2)])
    shapes.loc[odd[1], "geometry"] = shapely.MultiPolygon([shapely.box(0, 0, 1, 1), with_hole])
    points = sdata["sparcle_transcripts"]
    poor = points.assign(qv=points["qv"].mask(points["sparcle_cell"] == odd[2], 19.9))
    poor.attrs.update(points.attrs)
    sdata["sparcle_transcripts"] = poor

    sf.io.export_xenium_ranger(sdata, tmp_path / "ranger")
    rows = check_against(tmp_path / "ranger", bundle.assign(qv=poor["qv"].compute().to_numpy()))
    ids = pd.read_csv(tmp_path / "ranger/cell_ids.csv", index_col="cell")["cell_id"]
    assert set(shapes.index) - set(ids) == {odd[0], odd[2]}
    counts = pd.crosstab(rows["cell"].map(ids), rows["feature_name"])
    expected = sdata["sparcle_table"].to_df().loc[counts.index, counts.columns]
    np.testing.assert_array_equal(counts, expected)


def test_groups_follow_rangers_new_ids(sdata, tmp_path):
    sf.io.export_xenium_ranger(sdata, tmp_path / "ranger")
    cells, _ = parsed(tmp_path / "ranger")
    names = sorted(set(cells.values()) - {""})[::-1][1:]  # in another order, and without one
    new = {name: f"new{label}-1" for label, name in enumerate(names)}
    columns = ["Imported cell ID", "Xenium Ranger new cell ID", "Xenium Ranger new cell label"]
    id_map = pd.DataFrame([(*pair, label) for label, pair in enumerate(new.items(), 1)], columns=columns)
    id_map.to_csv(tmp_path / "cell_id_map.csv.gz", index=False)
    obs = sdata["sparcle_table"].obs
    obs["cell_type"], obs["found"] = "type of " + obs["cell_id"], True
    options = {"ranger_folder": tmp_path / "ranger", "cell_id_map": tmp_path / "cell_id_map.csv.gz"}
    sf.io.export_cell_groups(sdata, tmp_path / "groups.csv", **options)

    ours = sdata["sparcle_transcripts"].compute().dropna(subset="sparcle_cell")
    pairs = zip(ours["transcript_id"].tolist(), ours["sparcle_cell"], strict=True)
    expected = {new[cells[one]]: f"type of {cell}" for one, cell in pairs if cells[one] in new}
    assert pd.read_csv(tmp_path / "groups.csv", index_col="cell_id")["group"].to_dict() == expected

    id_map.replace(names[0], "cell-99999").to_csv(tmp_path / "cell_id_map.csv.gz", index=False)
    with pytest.raises(ValueError, match="does not list the cells"):
        sf.io.export_cell_groups(sdata, tmp_path / "groups.csv", **options)


def test_what_ranger_would_misread_is_refused(sdata, tmp_path):
    def refused(sdata, cause):
        with pytest.raises(ValueError, match=cause):
            sf.io.export_xenium_ranger(sdata, tmp_path / "ranger")
        assert not list(tmp_path.glob("ranger/*"))

    shapes, points = sdata["sparcle_cells"], sdata["sparcle_transcripts"]
    sdata["sparcle_cells"] = sd.transform(shapes, to_coordinate_system="global")
    refused(sdata, "no longer in the bundle's µm")
    sdata["sparcle_cells"] = shapes
    for ids in ("ENST0001", points["transcript_id"].astype("float32")):
        changed = points.assign(transcript_id=ids)
        changed.attrs.update(points.attrs)
        sdata["sparcle_transcripts"] = changed
        refused(sdata, "a number of its own")
    sdata["sparcle_transcripts"] = points.drop(columns="transcript_id")
    refused(sdata, "no column 'transcript_id'")
    del sdata["sparcle_transcripts"]
    refused(sdata, "no longer has 'sparcle_transcripts'")


def test_a_real_bundle(data_dir, tmp_path):
    file = data_dir / "xenium_lung/transcripts.parquet"
    sdata = sf.io.read_transcripts(file)
    sf.tl.sparcle(sdata, cell_column="cell_id", nuclear_only=True)
    sf.io.export_xenium_ranger(sdata, tmp_path)
    rows = check_against(tmp_path, pd.read_parquet(file))
    assert (rows["cell"] != "").sum() == sdata["sparcle_table"].X.sum()
