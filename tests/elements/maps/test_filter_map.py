import geopandas
import numpy as np
import pytest
import shapely
from class_maps import with_map
from scipy import ndimage
from spatialdata.models import Image2DModel, Labels2DModel, ShapesModel
from spatialdata.transformations import Scale

import spotfield as sf
from spotfield.tl import _filter


def speckled(shape, seed):
    rng = np.random.default_rng(seed)
    classes = ndimage.gaussian_filter(rng.normal(size=(4, *shape)), (0, *[2] * len(shape))).argmax(axis=0)
    return np.where(rng.random(shape) < 0.12, rng.integers(-3, 4, shape).clip(0), classes).astype(np.uint8)


def filtered(sdata, **options):
    sf.tl.filter_map(sdata, **options)
    return sdata["cell_types_filtered"].to_numpy()


@pytest.mark.parametrize("shape", [(70, 90), (9, 30, 40)])
@pytest.mark.parametrize("seed", range(3))
def test_blobs_and_holes_match_scipy(shape, seed):
    classes, area = speckled(shape, seed), 3 + 9 * seed
    expected = classes.copy()
    for kind in (1, 2, 3):
        pieces = ndimage.label(classes == kind)[0]
        expected[(np.bincount(pieces.ravel())[pieces] < area) & (pieces > 0)] = 0
    np.testing.assert_array_equal(filtered(with_map(classes), min_area=area), expected)

    gaps, n_gaps = ndimage.label(np.pad(expected, 1) == 0)
    padded = np.pad(expected, 1)
    for gap in (gaps == number for number in range(2, n_gaps + 1)):
        around = np.unique(padded[ndimage.binary_dilation(gap) & ~gap])
        if gap.sum() <= area and len(around) == 1:
            padded[gap] = around[0]
    filled = padded[(slice(1, -1),) * len(shape)]
    assert (filled != expected).any()
    np.testing.assert_array_equal(filtered(with_map(classes), min_area=area, max_hole_area=area), filled)


def test_density_thresholds_have_no_seams(monkeypatch):
    monkeypatch.setattr(_filter, "_BLOCK", 32)
    classes = speckled((70, 90), 0)
    density = (np.random.default_rng(0).random(classes.shape) * np.linspace(0.1, 5, 90)).astype(np.float32)
    sdata = with_map(classes)
    sdata["image"] = Image2DModel.parse(density[None], dims=("c", "y", "x"))
    np.testing.assert_array_equal(filtered(sdata, min_density=1, density_key="image"), classes * (density >= 1))
    local = density >= 0.8 * ndimage.uniform_filter(density.astype(float), 21)
    result = filtered(sdata, min_local_density=0.8, local_window=21, density_key="image")
    np.testing.assert_array_equal(result, classes * local)


def test_masks_and_areas_are_in_microns(monkeypatch):
    monkeypatch.setattr(_filter, "_BLOCK", 16)
    classes = np.ones((40, 40), np.uint8)
    classes[5:7, 10:13] = 2
    sdata = with_map(classes, transformation=Scale([2, 2], ("x", "y")))
    assert (filtered(sdata, min_area=24) == 2).sum() == 6
    assert (filtered(sdata, min_area=25, max_hole_area=24) == 1).all()
    sdata["box"] = ShapesModel.parse(geopandas.GeoDataFrame(geometry=[shapely.box(20, 0, 60, 50)]))
    sdata["paint"] = Labels2DModel.parse(np.pad(np.ones((50, 40), np.uint8), ((0, 9), (20, 0))), dims=("y", "x"))
    expected = np.zeros_like(classes)
    expected[:25, 10:30] = classes[:25, 10:30]
    for mask in ("box", "paint"):
        np.testing.assert_array_equal(filtered(sdata, mask_key=mask), expected)
    np.testing.assert_array_equal(sdata["cell_types"], classes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No filter"),
        ({"min_area": -1}, "at least 0"),
        ({"min_score": 0.5}, "no score"),
        ({"min_density": 1}, "no density"),
        ({"min_area": 1e9}, "leave nothing"),
        ({"mask_key": "absent"}, "mask_key"),
    ],
)
def test_bad_input_changes_nothing(options, message):
    sdata = with_map(speckled((20, 20), 0))
    with pytest.raises(ValueError, match=message):
        sf.tl.filter_map(sdata, **options)
    assert list(sdata.labels) == ["cell_types"]
