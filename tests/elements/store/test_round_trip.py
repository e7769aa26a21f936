import numpy as np
import pytest
import spatialdata as sd
from helpers import as_sdata
from objects import WINDOWS, assert_same, elements, molecules, reference, refused, with_nuclei
from spatialdata.transformations import Affine, Scale, Sequence, get_transformation, set_transformation

import spotfield as sf

pytestmark = pytest.mark.filterwarnings("ignore:The table is annotating")

STEPS = [
    lambda sdata: sf.pp.vector_field(sdata, bandwidth=2.7, pixel_size=1.5, microns_per_unit=1.1),
    sf.pp.local_maxima,
    sf.pp.normalize,
    sf.tl.cluster,
    sf.tl.map_cell_types,
    lambda sdata: sf.tl.annotate(sdata, signatures=reference()),
    lambda sdata: sf.tl.filter_map(sdata, min_density=0.5, min_area=5),
    lambda sdata: sf.tl.domains(sdata, **WINDOWS),
    lambda sdata: sf.tl.curate_domains(sdata, rename={"1": "L2/3"}),
    sf.tl.label_transcripts,
    lambda sdata: sf.pp.count_transcripts(sdata, cells_key="nuclei"),
    lambda sdata: sf.tl.sparcle(sdata, cells_key="nuclei", labels_key="cell_types"),
    lambda sdata: sf.tl.label_cells(sdata, table_key="sparcle_table"),
]


def run(sdata, steps):
    for step in steps:
        step(sdata)
    return sdata


@pytest.fixture(scope="module")
def in_memory():
    return run(with_nuclei(), STEPS)


def test_write_keeps_everything_and_each_step_runs_again_alike(in_memory, tmp_path):
    run(with_nuclei(), STEPS).write(tmp_path / "slide.zarr")
    reopened = sd.read_zarr(tmp_path / "slide.zarr")
    assert_same(reopened, in_memory)
    assert reopened.attrs == in_memory.attrs
    assert_same(run(reopened, STEPS[::-1][1:4] + STEPS), in_memory)


@pytest.mark.parametrize(("n_steps", "with_attrs"), [(1, True), (2, False), (5, False)])
def test_steps_continue_after_write_element(in_memory, tmp_path, n_steps, with_attrs):
    sdata = with_nuclei()
    sdata.write(tmp_path / "slide.zarr")
    run(sdata, STEPS[:n_steps])
    sdata.write_element([name for name in elements(sdata) if name not in ("transcripts", "nuclei")])
    if with_attrs:
        sdata.write_attrs()
    reopened = sd.read_zarr(tmp_path / "slide.zarr")
    assert_same(reopened, sdata)
    run(reopened, STEPS[n_steps:10])
    assert_same(reopened, in_memory, ["cell_types", "cell_types_filtered", "domains", "labelled_transcripts"])
    sf.tl.ssam(reopened, bandwidth=4, **WINDOWS)
    np.testing.assert_allclose(reopened["vector_field"].sum("c"), reopened["density"][0], atol=1e-3)


def test_attrs_older_than_the_elements_do_not_mislead():
    sdata, expected = as_sdata(molecules()), as_sdata(molecules())
    sf.pp.density(sdata, bandwidth=2)
    older = sdata.attrs
    for one in (sdata, expected):
        sf.pp.density(one, bandwidth=3)
    newer, sdata.attrs = sdata.attrs, older
    with refused(sdata, "Run `pp.density` again"):
        sf.pp.local_maxima(sdata)
    sdata.attrs = newer
    sf.pp.local_maxima(sdata)
    sdata.attrs = older
    assert_same(run(sdata, STEPS[1:5]), run(expected, STEPS[1:5]), ["maxima", "cell_types"])


def test_options_that_went_with_the_attrs_are_never_guessed():
    sdata = as_sdata(molecules())
    sf.pp.density(sdata, genes=reference().columns[:10])
    sdata.attrs = {}
    with refused(sdata, "Run `pp.density` again"):
        sf.pp.local_maxima(sdata)


def turned(ndim, angle=0.5, scale=3.0, shift=(-700.0, 40.0, 5.0)):
    matrix, axes = np.eye(ndim + 1), tuple("xyz"[:ndim])
    matrix[:2, :2] = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix[:ndim, ndim] = shift[:ndim]
    return Affine(matrix, axes, axes)


def into(element, system, coords):
    axes = tuple("xyz"[: coords.shape[1]])
    matrix = get_transformation(element, system).to_affine_matrix(axes, axes)
    return coords @ matrix[:-1, :-1].T + matrix[:-1, -1]


def pixels_under_points(sdata, key, system, ndim):
    """The value of a raster under each molecule, going through one coordinate system."""
    axes = tuple("xyz"[:ndim])
    placed = into(sdata["transcripts"], system, sdata["transcripts"].compute()[list(axes)].to_numpy())
    matrix = np.linalg.inv(get_transformation(sdata[key], system).to_affine_matrix(axes, axes))
    indices = np.floor(placed @ matrix[:-1, :-1].T + matrix[:-1, -1]).astype(int)
    return sdata[key].to_numpy().reshape(sdata[key].shape[-ndim:])[tuple(indices.T[::-1])]


def systems(ndim):
    return {"global": turned(ndim), "image": Scale([4.7, -2.0], ("x", "y"))}


@pytest.mark.parametrize(("columns", "ndim"), [(3, 2), (3, 3)])
def test_outputs_lie_on_the_points_in_every_system(tmp_path, columns, ndim):
    frame = molecules(size=60, ndim=columns)
    plain = as_sdata(frame)
    sdata = as_sdata(frame.assign(x=frame.x * 4, y=frame.y * 4), transformations=systems(columns))
    sf.tl.ssam(plain, ndim=ndim, **WINDOWS)
    sf.tl.ssam(sdata, ndim=ndim, microns_per_unit=(0.25, 0.25, 1), **WINDOWS)
    for one in (plain, sdata):
        sf.tl.label_transcripts(one)
    if ndim == 3:
        sdata.write(tmp_path / "slide.zarr")
        sdata = sd.read_zarr(tmp_path / "slide.zarr")
    for system in systems(columns):
        for key in ("density", "cell_types", "cell_types_score", "domains"):
            expected = pixels_under_points(plain, key, "global", ndim)
            assert (pixels_under_points(sdata, key, system, ndim) == expected).mean() > 0.999
        circles = sdata["maxima"].geometry.get_coordinates().to_numpy()
        expected = into(sdata["transcripts"], system, 4 * plain["maxima_table"].obsm["spatial"][:, :2])
        np.testing.assert_allclose(into(sdata["maxima"], system, circles), expected)
    ours, theirs = (one["labelled_transcripts"].compute()["cell_type"].astype(object) for one in (sdata, plain))
    assert (ours.fillna("") == theirs.fillna("")).mean() > 0.999


def move(element, to_systems):
    before = get_transformation(element)
    set_transformation(element, {name: Sequence([before, one]) for name, one in to_systems.items()}, set_all=True)


@pytest.mark.parametrize("moved", ["points", "all"])
def test_later_outputs_follow_a_later_transformation(moved):
    sdata, plain = as_sdata(molecules()), as_sdata(molecules())
    for one in (sdata, plain):
        run(one, [sf.pp.density, *STEPS[1:5]])
    for name, element in elements(sdata).items():
        if name == "transcripts" or (moved == "all" and name not in sdata.tables):
            move(element, systems(2))
    for one in (sdata, plain):
        run(one, STEPS[6:10])
        sf.tl.map_cell_types(one, signatures=reference(), key_added="guided")
    for system in systems(2):
        for key in ("cell_types_filtered", "domains", "guided"):
            expected = pixels_under_points(plain, key, "global", 2)
            assert (pixels_under_points(sdata, key, system, 2) == expected).mean() > 0.999
    ours, theirs = (one["labelled_transcripts"].compute()["domain"].astype(object) for one in (sdata, plain))
    assert (ours.fillna("") == theirs.fillna("")).mean() > 0.999


def test_a_crop_of_a_rescaled_slide_keeps_its_microns():
    sdata = run(as_sdata(molecules()), [sf.pp.density, *STEPS[1:5]])
    for name, element in elements(sdata).items():
        if name not in sdata.tables:
            move(element, {"global": Scale([5.0, 5.0], ("x", "y"))})
    crop = sd.bounding_box_query(sdata, ("x", "y"), [100, 100], [400, 400], "global")
    sf.tl.domains(crop, **WINDOWS)
    assert crop["domains_table"].obs["area"].sum() == pytest.approx(int((crop["domains"] > 0).sum()))


def test_points_converted_to_other_units_never_inherit_the_old_scale():
    frame = molecules()
    to_microns = {"global": Scale([0.25, 0.25], ("x", "y"))}
    sdata = as_sdata(frame.assign(x=frame.x * 4, y=frame.y * 4), transformations=to_microns)
    sf.pp.density(sdata, microns_per_unit=0.25)
    before = sdata["density"]
    sdata["transcripts"] = sd.transform(sdata["transcripts"], to_coordinate_system="global")
    with refused(sdata, "where it is 1 µm"):
        sf.pp.density(sdata)
    sf.pp.density(sdata, microns_per_unit=1)
    sf.pp.density(sdata)
    np.testing.assert_allclose(sdata["density"], before, atol=1e-3)
