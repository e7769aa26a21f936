import matplotlib.pyplot as plt
import numpy as np
import pytest
from class_maps import with_map
from PIL import Image
from spatialdata.transformations import Scale

import spotfield as sf

trimesh = pytest.importorskip("trimesh")


@pytest.fixture(scope="module")
def balls():
    z, y, x = np.indices((14, 40, 70)) + 0.5
    classes = np.zeros(z.shape, np.uint8)
    for label, centre, radius in ((1, (15, 20, 14), 10), (2, (45, 15, 14), 8), (2, (64, 33, 14), 3)):
        classes[np.linalg.norm(np.stack([x, y, 2 * z], axis=-1) - centre, axis=-1) < radius] = label
    sdata = with_map(classes, {1: "$a_b$", 2: "_x"}, Scale([2, 1, 1], ("z", "y", "x")))
    sdata["cell_types_table"].uns["cell_type_colors"] = ["#ff0000", "#0000ff"]
    return sdata


def test_ply_holds_a_closed_coloured_ball_for_each_large_component(balls, tmp_path):
    sf.io.export_ply(balls, tmp_path / "full.ply", keep=1, min_voxels=1)
    sf.io.export_ply(balls, tmp_path / "cells.ply")
    full, mesh = trimesh.load(tmp_path / "full.ply"), trimesh.load(tmp_path / "cells.ply")
    assert len(full.split()) == 3
    assert len(mesh.faces) < 0.06 * len(full.faces)
    parts = sorted(mesh.split(), key=lambda part: -part.volume)
    expected = [((15, 20, 14), 10, (255, 0, 0)), ((45, 15, 14), 8, (0, 0, 255))]
    for part, (centre, radius, color) in zip(parts, expected, strict=True):
        assert part.is_watertight
        assert part.volume == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.2)
        np.testing.assert_allclose(part.center_mass, centre, atol=0.3)
        assert (part.visual.vertex_colors[:, :3] == color).all()


def test_the_view_turns(balls, tmp_path):
    ax = sf.pl.rotating_view(balls, path=tmp_path / "cells.gif", n_frames=4)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$a_b$", "_x"]
    right = int(ax.bbox.x1 * 100 / ax.figure.dpi)
    plt.close(ax.figure)
    with Image.open(tmp_path / "cells.gif") as gif:
        assert gif.n_frames == 4
        red_is_left = []
        for frame in (0, 2):
            gif.seek(frame)
            red, _, blue = np.asarray(gif.convert("RGB"), int)[:, :right].T
            red_is_left.append(np.nonzero(red - blue > 80)[0].mean() < np.nonzero(blue - red > 80)[0].mean())
    assert red_is_left == [True, False]


def test_bad_input_writes_nothing(balls, tmp_path):
    with pytest.raises(ValueError, match="ndim=3"):
        sf.io.export_ply(with_map(np.ones((9, 9), np.uint8)), tmp_path / "a.ply")
    for options, message in (
        ({"groups": "z"}, "choices"),
        ({"min_voxels": 10**6}, "min_voxels"),
        ({"keep": 5}, "share"),
    ):
        with pytest.raises(ValueError, match=message):
            sf.io.export_ply(balls, tmp_path / "a.ply", **options)
    assert not list(tmp_path.iterdir())
