"""Does this segmentation belong to these molecules? Every form is judged by its segments' hulls."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from spotfield._core.geometry.alignment import Alignment, Move, box_of, within
from spotfield._core.geometry.hulls import bounds_of, centres_of, radii_of
from spotfield._core.molecules.scales import USUAL_PLANE_SPACINGS, USUAL_SCALES
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.checks import listed
from spotfield._elements.segmentation import cell_ids
from spotfield._elements.segmentation.from_elements import ElementSource
from spotfield._elements.store.fingerprints import fingerprint_of

# In pixels, segments are wide and molecules are few. Cells that are truly this wide in µm hold more than this a µm².
_WIDE_SEGMENT, _THIN_DENSITY = 25.0, 0.25
# The share of the molecules that a stack must hold in z, and of its labelled planes that they must reach.
_HELD_IN_Z, _REACHED_IN_Z = 0.7, 1 / 3
# Two outlines are twins if their middles lie within this share of a radius.
_TWIN_DISTANCE, _TWIN_SAMPLE = 0.3, 5000
# Of a real slide's own cells, at most 1% lie off the tissue.
_OFF_TISSUE = 0.1
_FEWEST_MOLECULES = 200

# The content fingerprints of the last molecules and cells that fitted. Several steps in a row read the same.
_passed: deque[str] = deque(maxlen=64)


def filled(hulls: np.ndarray) -> np.ndarray:
    """Without the hulls of empty shapes."""
    return hulls[np.isfinite(hulls[:, 0])]


def check_has_cells(hulls: np.ndarray, source: str) -> None:
    """Refuse an empty segmentation."""
    if not len(hulls):
        raise ValueError(f"There is no cell in {source}. Name another segmentation.")


def meets(hulls: np.ndarray, tiles: Tiles) -> bool:
    """Whether any segment reaches into the molecules' extent."""
    bounds = bounds_of(hulls)
    return bool(((bounds[:, :2] <= tiles.high[:2] + 1) & (bounds[:, 2:] >= tiles.low[:2])).all(axis=1).any())


def extents(hulls: np.ndarray, tiles: Tiles) -> str:
    """For a message: where the cells and the molecules lie."""
    bounds = bounds_of(hulls)
    cells, molecules = (
        f"x {low[0]:,.0f} to {high[0]:,.0f}, y {low[1]:,.0f} to {high[1]:,.0f} µm"
        for low, high in ((bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)), (tiles.low, tiles.high))
    )
    return f"The cells span {cells} and the molecules {molecules}. Check their transformations and `microns_per_unit`."


def check_not_pixels(hulls: np.ndarray, tiles: Tiles, source: str) -> None:
    """Refuse coordinates that were assumed to be µm, and whose cells say otherwise."""
    width = 2 * np.median(radii_of(hulls))
    if width > _WIDE_SEGMENT and tiles.n_molecules >= _FEWEST_MOLECULES and tiles.crowding() < _THIN_DENSITY:
        raise ValueError(
            f"The points need a scale: the cells of {source} are typically {width:,.0f} units across, so the "
            f"coordinates look like pixels, of about {6 / width:.2g} µm if these are nuclei and {12 / width:.2g} µm if "
            f"whole cells. Pass `microns_per_unit`. {USUAL_SCALES}"
        )


def check_elements(elements: Sequence[ElementSource], tiles: Tiles) -> None:
    """Refuse shapes or labels that lie on the molecules only after some move, or not at all."""
    molecules, hulls = tiles.sample["coords"], filled(np.concatenate([one.hulls for one in elements]))
    pair = fingerprint_of(molecules, hulls, [[len(one.hulls), one.plane_areas] for one in elements], tiles.fingerprint)
    if not len(hulls) or pair in _passed:
        return
    source = listed([one.key for one in elements], 3)
    alignment = Alignment(molecules, centres_of(hulls), radii_of(hulls))
    _refuse_move(alignment.better_move(), source)
    if len(elements) > 1:
        # Fields of view may each be flipped in their own place.
        own = max((filled(one.hulls) for one in elements), key=len)
        if len(near := molecules[_among(own, tiles)]) >= _FEWEST_MOLECULES:
            _refuse_move(Alignment(near, centres_of(own), radii_of(own)).better_move(), f"the largest of {source}")
    if (share := alignment.share_off_tissue()) > _OFF_TISSUE:
        raise ValueError(
            f"The cells of {source} do not belong to these molecules: {share:.0%} of those among them lie off the "
            f"tissue, and the rest follow no molecules. Are they of another sample, or rotated? {extents(hulls, tiles)}"
        )
    if alignment.ignores_plain_cells():
        raise ValueError(
            f"The cells of {source} do not belong to these molecules, which lie in cells of their own. Are they of "
            "another sample, or rotated? With several samples, check the order of their cells."
        )
    for one in elements:
        if one.plane_areas is not None and len(one.plane_areas) > 1 and len(own := filled(one.hulls)):
            _check_planes(one.plane_areas, tiles.sample["plane"][_among(own, tiles)], one.key)
    _passed.append(pair)


def _among(hulls: np.ndarray, tiles: Tiles) -> np.ndarray:
    return within(tiles.sample["coords"], box_of(centres_of(hulls)))


def _refuse_move(move: Move | None, source: str) -> None:
    if move is None:
        return
    swapped, flips = not move.turn[0, 0], [axis for axis, row in zip("xy", move.turn, strict=True) if row.sum() < 0]
    changes = {
        f"a scale of {move.scale:.4g}": move.scale != 1,
        "x and y swapped": swapped,
        f"{' and '.join(flips)} flipped": bool(flips),
        "a shift": move.shift.any() and not flips,
    }
    factor = "" if move.scale == 1 else f"{move.scale:.4g} "
    formulas = [
        f"{axis} = {'-' * (axis in flips)}{factor}{old}"
        + (f" {'+' if shift > 0 else '-'} {abs(shift):.0f}" if shift else "")
        for axis, old, shift in zip("xy", "yx" if swapped else "xy", move.shift, strict=True)
    ]
    remedy = "Correct the file, or the element's transformation with `set_transformation`."
    if move.scale != 1:
        remedy += " One of the two may be in pixels: give their exact size as `microns_per_unit` when you read it."
    raise ValueError(
        f"The cells of {source} do not fit the molecules. They would with "
        f"{' and '.join(words for words, needed in changes.items() if needed)}: {', '.join(formulas)}, in µm and to "
        f"within about {max(move.precision, 1):.0f}. {remedy}"
    )


def _check_planes(areas: np.ndarray, planes: np.ndarray, key: str) -> None:
    """`areas` are labelled pixels by plane of a stack, and `planes` say in which the molecules fall."""
    channels = "If the planes are channels, such as nuclei and cells, pass one of them as 2D labels."
    if len(areas) == 2 and 0 < areas.min() < 0.6 * areas.max():
        raise ValueError(
            f"The two planes of {key!r} look like channels: one labels {areas.min() / areas.max():.0%} of the area "
            f"that the other does. {channels}"
        )
    if len(planes) < _FEWEST_MOLECULES:
        return
    first, last = np.quantile(planes, (0.01, 0.99), method="nearest").tolist()
    held, reached = np.mean((planes >= 0) & (planes < len(areas))), (last - first + 1) / np.count_nonzero(areas)
    if held < _HELD_IN_Z or reached < _REACHED_IN_Z:
        raise ValueError(
            f"The stack {key!r} does not fit the molecules in z: it has planes 0 to {len(areas) - 1}, and they fall in "
            f"{first} to {last}. It would with its spacing scaled by about {(last - first + 1) / len(areas):.2g} and "
            "its first plane at their lowest z. Give `io.read_cells` three numbers as `microns_per_unit`, or correct "
            f"the transformation. {USUAL_PLANE_SPACINGS} {channels}"
        )


def check_outlines(element: ElementSource) -> None:
    """Refuse segments that are no cells, ids that name several, and cells that are there twice."""
    kept, source = np.isfinite(element.hulls[:, 0]), repr(element.key)
    hulls, names = element.hulls[kept], element.names[kept]
    cell_ids.check_sizes(bounds_of(hulls), names, source)
    if not names.is_unique:
        places = pd.DataFrame(bounds_of(hulls), columns=["x0", "y0", "x1", "y1"]).assign(id=names)
        cells, scattered = cell_ids.boxes_by(places, ["id"]), cell_ids.scattered(places, ["id"])
        # A few muscle fibres do have nuclei that far apart.
        if len(scattered) > 0.01 * len(cells):
            cell_ids.refuse_scattered(scattered, source)
        cell_ids.check_sizes(cells[["x0", "y0", "x1", "y1"]].to_numpy(), cells["id"].to_numpy(), source)
    if element.plane_areas is None and (share := _share_of_twins(hulls, names)) > 0.5:
        raise ValueError(
            f"In {source}, {share:.0%} of the outlines lie on one with another id, so cells would be counted twice. If "
            "they are of several planes, or nuclei and cells, keep one set or give those of a cell one `cell_id`."
        )


def _share_of_twins(hulls: np.ndarray, names: pd.Index) -> float:
    if len(hulls) < 20:
        return 0.0
    centres = centres_of(hulls)
    # Neighbours are sampled together, so that twins are too.
    rows = np.argpartition(np.abs(centres - centres[0]).sum(axis=1), min(_TWIN_SAMPLE, len(hulls) - 1))[:_TWIN_SAMPLE]
    distance, nearest = KDTree(centres[rows]).query(centres[rows], 2)
    ids = names[rows].to_numpy()[nearest]
    return float(np.mean((distance[:, 1] < _TWIN_DISTANCE * radii_of(hulls[rows])) & (ids[:, 0] != ids[:, 1])))
