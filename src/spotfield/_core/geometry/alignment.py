"""Whether cells lie on their molecules, and if not, which scale, flip, swap of axes or shift would put them there.

Molecules and cells are each drawn as a *texture*: where there are more of them than just around. Two textures that
have nothing in common agree by a standard normal score, whatever the tissue's outline or density.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import fft, ndimage
from scipy.spatial import KDTree

# Chance reaches about 3 at one placement, and about 6 at the best of the millions that are searched. The few that
# keep the origin or the middle in place need less.
_SOME, _CLEAR, _NATURAL_BONUS = 3.0, 7.0, 2.5
# On a large slide a true fit scores far more: at least this much of the root of the number of pixels.
_LEAST_SHARE = 0.045
_PLAIN_CELLS = 20.0  # the score of two halves of the molecules, past which a true segmentation cannot miss them
_RADII = 0.5, 50.0  # µm; no scale is tried that makes the usual cell smaller or larger
_USUAL_RADIUS = 4.0
_FEWEST_CELLS, _ENOUGH_PIXELS = 10, 10_000

_MOST_PIXELS = 384  # a side
_BLUR, _SURROUND, _CONTRAST = 1.0, 2.0, 4.0  # pixels
_NEIGHBOURS_AGREE = 2.0  # how far blurring widens the score's spread
_SCALES = np.exp(np.arange(-3.5, 3.5, 1 / _MOST_PIXELS))
_SCANNED_CELLS, _DRAWN_CELLS = 1000, 200_000
#: The eight ways to flip and swap two axes, the plainest first.
_TURNS = [
    np.diag(signs)[order]
    for order in ([0, 1], [1, 0])
    for signs in ((1.0, 1.0), (1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0))
]


@dataclass(frozen=True)
class Move:
    """A cell at p belongs at ``scale * turn @ p + shift``, to within `precision` µm."""

    turn: np.ndarray
    scale: float
    shift: np.ndarray
    precision: float
    score: float

    def apply(self, places: np.ndarray) -> np.ndarray:
        return self.scale * places @ self.turn.T + self.shift


@dataclass(frozen=True)
class _Texture:
    values: np.ndarray  # by x, then y
    low: np.ndarray
    pixel: float

    @classmethod
    def of(cls, places: np.ndarray, weights: np.ndarray | None, box: np.ndarray, pixel: float) -> _Texture:
        near = ndimage.gaussian_filter(_counts(places, weights, box, pixel), _BLUR)
        excess = near - ndimage.gaussian_filter(near, _SURROUND)
        # Each part of the slide has an equal say, however bright it is.
        contrast = np.sqrt(ndimage.gaussian_filter(excess**2, _CONTRAST))
        return cls(np.clip(excess / np.maximum(contrast, 1e-4 * near.max() + 1e-30), -2, 2), box[0], pixel)


def _counts(places: np.ndarray, weights: np.ndarray | None, box: np.ndarray, pixel: Any) -> np.ndarray:
    shape = (np.ptp(box, axis=0) / pixel).astype(int) + 1
    inside = within(places, box)
    index = np.ravel_multi_index(tuple(((places[inside] - box[0]) / pixel).astype(int).T), shape)
    counts = np.bincount(index, None if weights is None else weights[inside], shape.prod())
    return counts.reshape(shape).astype(np.float32)


def within(places: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Which rows of x, y lie in a box of two corners."""
    return ((places >= box[0]) & (places <= box[1])).all(axis=1)


def box_of(places: np.ndarray) -> np.ndarray:
    """The two corners of nearly all places, which a stray one does not change."""
    return np.quantile(_thinned(places, 50_000), (0.001, 0.999), axis=0)


def _pixel_for(radius: float, *boxes: np.ndarray) -> float:
    return max(radius / 3, 1.0, *(np.ptp(box, axis=0).max() / _MOST_PIXELS for box in boxes))


def _score(products: np.ndarray, squares: np.ndarray) -> np.ndarray:
    # The 10 keeps a few shared pixels, and the rounding of the transforms, from scoring.
    return products / np.sqrt(np.maximum(squares, 0) + 10) / _NEIGHBOURS_AGREE


def _convolved(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """As `scipy.signal.fftconvolve`, whose module takes longer to import than the whole check."""
    height, width = np.add(first.shape, second.shape) - 1
    shape = fft.next_fast_len(height, real=True), fft.next_fast_len(width, real=True)
    return fft.irfft2(fft.rfft2(first, shape) * fft.rfft2(second, shape), shape)[:height, :width]


class Alignment:
    """Cells, as centres and radii in µm, beside an even sample of the molecules."""

    def __init__(self, molecules: np.ndarray, centres: np.ndarray, radii: np.ndarray) -> None:
        self._molecules, self._centres, self._radii = molecules, centres, radii
        self._box, self._cells_box, self._radius = box_of(molecules), box_of(centres), float(np.median(radii))
        self._shared = np.array([np.maximum(self._box, self._cells_box)[0], np.minimum(self._box, self._cells_box)[1]])
        self._textures: dict[float, _Texture] = {}
        self._score, self._n_pixels = self._as_they_lie()

    def better_move(self) -> Move | None:
        """The move after which the cells agree clearly with the molecules, and far better than now."""
        if len(self._centres) < _FEWEST_CELLS or not self._are_clumped():
            return None
        best, needed = None, max(_CLEAR, 2 * self._score, np.sqrt(self._n_pixels) * _LEAST_SHARE)
        for scale, turn in self._candidates():
            is_cell_sized = _RADII[0] <= scale * self._radius <= _RADII[1]
            if is_cell_sized and (move := self._best_shift(scale, turn)).score > needed:
                # A later, less plain move must be plainly better.
                best, needed = move, 1.2 * move.score
        if best is None:
            return None
        best = self._polished(best)
        corners = [np.array(list(itertools.product(*box.T))) for box in (self._box, self._cells_box)]
        travel = min(np.abs(best.apply(four) - four).max() for four in corners)
        return best if travel > 2 * (best.precision + self._radius) else None

    def share_off_tissue(self) -> float:
        """Of the cells within the molecules' extent, those far from any; 0 unless the rest plainly fit nothing."""
        if not self._are_unrelated():
            return 0.0
        tree = KDTree(self._molecules[:: 1 + len(self._molecules) // _DRAWN_CELLS], balanced_tree=False)
        usual_gap = np.median(tree.query(_thinned(tree.data), 10)[0][:, -1])
        centres = _thinned(self._centres[within(self._centres, self._shared)])
        return float(np.mean(tree.query(centres)[0] > 2 * (usual_gap + self._radius)))

    def ignores_plain_cells(self) -> bool:
        """Whether the molecules plainly lie in cells, since two halves of them agree, but not in these."""
        if not self._are_unrelated():
            return False
        pixel = 2 * _pixel_for(self._radius, self._shared)
        even, odd = (_Texture.of(self._molecules[first::2], None, self._shared, pixel).values for first in (0, 1))
        return bool(_score((even * odd).sum(), ((even * odd) ** 2).sum()) > _PLAIN_CELLS)

    def _are_unrelated(self) -> bool:
        # Bins of one size are laid over a slide on purpose, and follow no molecules.
        return self._score <= _SOME and self._n_pixels >= _ENOUGH_PIXELS and np.ptp(self._radii) >= 0.01 * self._radius

    def _are_clumped(self) -> bool:
        """An even scatter of molecules says nothing of where cells are."""
        bins = np.ptp(self._box, axis=0) // (3 * _pixel_for(_USUAL_RADIUS, self._box))
        if bins.min() < 2:
            return False
        counts = _counts(self._molecules, None, self._box, np.ptp(self._box, axis=0) / bins * (1 + 1e-9))
        return bool(counts.var() > counts.mean() * (1 + _CLEAR * np.sqrt(2 / counts.size)))

    def _as_they_lie(self) -> tuple[float, int]:
        """The score where the two meet, and the number of pixels that it rests on.

        It has no sign, as some nuclei are nearly empty. At any one size of pixel a cell's rim may cancel them.
        """
        if (self._shared[0] >= self._shared[1]).any():
            return 0.0, 0
        scores = []
        for pixel in _pixel_for(self._radius, self._shared) * np.array([4, 2, 1]):
            molecules = _Texture.of(self._molecules, None, self._shared, pixel)
            products = molecules.values * _Texture.of(self._centres, self._radii, self._shared, pixel).values
            scores.append(abs(_score(products.sum(), (products**2).sum())))
        return float(max(scores)), np.count_nonzero(np.abs(products) > 0.1)

    def _texture(self, pixel: float) -> _Texture:
        """Of all the molecules. Pixels come in a few sizes, so that candidates share textures."""
        pixel = 2 ** (np.round(4 * np.log2(pixel)) / 4)
        if pixel not in self._textures:
            self._textures[pixel] = _Texture.of(self._molecules, None, self._box, pixel)
        return self._textures[pixel]

    def _candidates(self) -> Iterator[tuple[float, np.ndarray]]:
        """Each turn as it is, at the best scale about the origin, and at the scale that makes the extents equal."""
        # Even a clear score may be that of a symmetric organ or array against its mirror image.
        yield from itertools.product([1.0], _TURNS)
        if self._score < _CLEAR:
            yield from ((self._scale_about_origin(turn), turn) for turn in (_TURNS[0], _TURNS[1], _TURNS[4]))
            areas = np.ptp([self._box, self._cells_box], axis=1).clip(1e-6).prod(axis=1)
            yield from itertools.product([float(np.sqrt(areas[0] / areas[1]))], _TURNS)

    def _scale_about_origin(self, turn: np.ndarray) -> float:
        texture = self._texture(_pixel_for(_USUAL_RADIUS, self._box))
        places = _thinned(self._centres) @ turn.T / texture.pixel
        padded = np.pad(texture.values, 1)
        x, y = (
            (np.outer(_SCALES, along) - low / texture.pixel + 1).clip(0, n - 1).astype(int)
            for along, low, n in zip(places.T, texture.low, padded.shape, strict=True)
        )
        values = padded[x, y]
        # Cells that are shrunk into one blurred spot count once.
        apart = np.clip(_SCALES**2 * np.ptp(places, axis=0).prod() / len(places) / 16, 1e-9, 1)
        return float(_SCALES[np.abs(_score(values.sum(axis=1), (values**2).sum(axis=1) / apart)).argmax()])

    def _best_shift(self, scale: float, turn: np.ndarray) -> Move:
        box = np.sort(scale * self._cells_box @ turn.T, axis=0)
        molecules = self._texture(_pixel_for(scale * self._radius, self._box, box))
        places = scale * _thinned(self._centres, _DRAWN_CELLS) @ turn.T
        cells = _Texture.of(places, _thinned(self._radii, _DRAWN_CELLS), box, molecules.pixel)
        products, squares = (_convolved(molecules.values**n, cells.values[::-1, ::-1] ** n) for n in (1, 2))
        scores = np.abs(_score(products, squares))
        shifts = [
            (np.arange(n) - n_cells + 1) * cells.pixel + offset
            for n, n_cells, offset in zip(scores.shape, cells.values.shape, molecules.low - cells.low, strict=True)
        ]
        natural = [
            np.minimum(np.abs(along), np.abs(along - centred)) <= 2 * cells.pixel
            for along, centred in zip(shifts, (self._box - box).mean(axis=0), strict=True)
        ]
        # A scale near 1 is no mistake that people make.
        scores[np.ix_(*natural)] += _NATURAL_BONUS * (scale == 1 or not 0.8 < scale < 1.25)
        x, y = np.unravel_index(scores.argmax(), scores.shape)
        return Move(turn, scale, np.array([shifts[0][x], shifts[1][y]]), cells.pixel, float(scores.max()))

    def _polished(self, move: Move) -> Move:
        """With its scale refined, and no shift where a scale alone does as well."""
        if move.scale != 1:
            step = move.precision / np.ptp(self._box, axis=0).max()
            near = [self._best_shift(move.scale * (1 + step * n), move.turn) for n in (-3, -2, -1, -0.5, 0.5, 1, 2, 3)]
            move = max([move, *near], key=lambda one: one.score)
            middle = self._cells_box.mean(axis=0)
            scale = move.apply(middle) @ (move.turn @ middle) / max(middle @ middle, 1e-12)
            unshifted = replace(move, scale=scale, shift=np.zeros(2))
            if np.abs(unshifted.apply(self._cells_box) - move.apply(self._cells_box)).max() < 2 * move.precision:
                return unshifted
        return replace(move, shift=np.where(np.abs(move.shift) < 1.5 * move.precision, 0, move.shift))


def _thinned(values: np.ndarray, most: int = _SCANNED_CELLS) -> np.ndarray:
    return values[:: 1 + len(values) // most]
