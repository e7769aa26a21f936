import numpy as np
import shapely

from spotfield._core.geometry.hulls import reach_of
from spotfield._core.geometry.stars import extents_of, outlines_of


def outlines_around(places, owner, centres, radius):
    return outlines_of(reach_of(centres) + radius, extents_of(places, owner, centres))


def test_an_outline_follows_a_bay():
    cell = shapely.box(-9, -9, 9, 9) - shapely.box(2, 2, 9, 9)
    places = np.random.default_rng(0).uniform(-9, 9, (2000, 2))
    places = places[shapely.contains_xy(cell, places)]
    (outline,) = outlines_around(places, np.zeros(len(places), int), np.zeros((1, 2)), 1.0)
    assert (outline & cell).area / (outline | cell).area > 0.85
    assert not outline.contains(shapely.Point(5, 5))


def test_outlines_of_mingled_cells_keep_their_cores_and_do_not_overlap():
    rng = np.random.default_rng(0)
    centres = np.mgrid[0:80:10, 0:80:10].reshape(2, -1).T + rng.uniform(-2, 2, (64, 2))
    owner = np.repeat(np.arange(64), 50)
    outlines = outlines_around(rng.normal(centres[owner], 3.5), owner, centres, 2.0)
    assert shapely.is_valid(outlines).all()
    assert shapely.contains(outlines, shapely.buffer(shapely.points(centres), 2.0)).all()
    assert shapely.area(outlines).sum() < 1.005 * shapely.union_all(outlines).area
    assert np.median(shapely.area(outlines)) > 70
