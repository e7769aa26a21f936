"""A class map counted in step-sized bins, sums over windows of those bins, and the way back to pixels.

Values are kept only for the bins that are listed, so empty space costs next to nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy import ndimage, sparse

from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.memory import blank

_WINDOWS_AT_ONCE = 4096
# Stray molecules on glass label a few percent of it, and a lone cell in loose tissue well over this.
_DEBRIS, _ENCLOSED_DEBRIS = 0.1, 0.03


@dataclass(frozen=True)
class Bins:
    """Some of the bins of a map. A 2D map is one plane of a 3D one, so axes are always z, y, x."""

    #: Bins along each axis of the whole map.
    shape: tuple[int, ...]
    #: Pixels along each axis of a bin.
    pixels: tuple[int, ...]
    #: Side of a bin along each axis, in µm.
    size: tuple[float, ...]
    #: The flat index of each listed bin, ascending.
    keys: np.ndarray
    #: Listed bins by types: pixels of each type.
    counts: sparse.csr_array

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def positions(self) -> np.ndarray:
        """Listed bins by axes."""
        return np.stack(np.unravel_index(self.keys, self.shape), axis=1)

    @cached_property
    def rows(self) -> np.ndarray:
        """The row of every bin of the map; -1 if it is not listed."""
        rows = np.full(self.shape, -1, np.int32)
        rows.flat[self.keys] = np.arange(len(self))
        return rows

    def neighbors(self, axis: int, shift: int) -> np.ndarray:
        """The row of the bin that lies ``shift`` bins along an axis from each listed one; -1 if there is none."""
        moved = self.positions[:, axis] + shift
        inside = (moved >= 0) & (moved < self.shape[axis])
        keys = self.keys + inside * shift * int(np.prod(self.shape[axis + 1 :]))
        return np.where(inside, self.rows.ravel()[keys], -1)

    def ball(self, radius: float) -> np.ndarray:
        """A mask, centred on a bin, of the bins whose centres lie within the radius."""
        reach = [min(int(radius / side + 1e-6), n - 1) for side, n in zip(self.size, self.shape, strict=True)]
        axes = np.ix_(*(np.arange(-r, r + 1) * side for r, side in zip(reach, self.size, strict=True)))
        return axes[0] ** 2 + axes[1] ** 2 + axes[2] ** 2 <= radius**2 * (1 + 1e-6)

    def without_debris(self, width: float, gap: float) -> Bins:
        """Without the bins around which, within about `width` µm, far less is labelled than in the usual tissue.

        Those that tissue encloses need less, since they may be neuropil or stroma with few cells.
        """
        labelled, image = self.counts.sum(axis=1), np.zeros(self.shape, np.float32)
        image.flat[self.keys] = labelled
        around = ndimage.gaussian_filter(image, width / np.array(self.size)).flat[self.keys]
        usual = np.quantile(around, 0.5, weights=labelled, method="inverted_cdf")
        tissue = self._only(around >= _DEBRIS * usual).closed(gap).rows >= 0
        is_enclosed = ndimage.binary_fill_holes(tissue, axes=(1, 2)).flat[self.keys]
        return self._only(around >= np.where(is_enclosed, _ENCLOSED_DEBRIS, _DEBRIS) * usual)

    def _only(self, kept: np.ndarray) -> Bins:
        return replace(self, keys=self.keys[kept], counts=self.counts[kept])

    def closed(self, radius: float) -> Bins:
        """These bins and the gaps between them into which a disc of the radius does not fit."""
        size, listed = self.size[1:], self.rows >= 0
        radius = min(radius, max(np.multiply(self.shape[1:], size))) * (1 + 1e-6)
        margin = int(radius / min(size)) + 1
        for plane in listed:
            if plane.any():
                near = ndimage.distance_transform_edt(~np.pad(plane, margin), size) <= radius
                plane[:] = ndimage.distance_transform_edt(near, size)[margin:-margin, margin:-margin] > radius
        keys, old = np.flatnonzero(listed), self.counts
        indptr = old.indptr[np.append(np.searchsorted(self.keys, keys), len(self))]
        return replace(
            self, keys=keys, counts=sparse.csr_array((old.data, old.indices, indptr), (len(keys), old.shape[1]))
        )


def count_bins(classes: np.ndarray, n_types: int, pixel_size: tuple[float, ...], step: float) -> Bins:
    """Count a ([z,] y, x) map, whose types run from 1, in bins of the whole number of pixels nearest to the step."""
    volume = _as_volume(classes)
    spacing = np.array((step,) * (3 - classes.ndim) + tuple(pixel_size), float)
    pixels = np.maximum(np.rint(step / spacing), 1).astype(int)
    # A section is only a bin or two thick, so share its planes evenly and leave no sliver on top.
    pixels[0] = -(-len(volume) // max(round(len(volume) / pixels[0]), 1))
    shape = -(-np.array(volume.shape) // pixels)
    empty = np.empty(0, np.int64)
    keys, types, amounts = [empty], [empty], [empty]
    for z, y in product(range(shape[0]), range(shape[1])):
        band = volume[z * pixels[0] : (z + 1) * pixels[0], y * pixels[1] : (y + 1) * pixels[1]]
        if band.any():
            counts = _count_band(np.ascontiguousarray(band), pixels[2], n_types)[:, 1:]
            x, kind = np.nonzero(counts)
            keys.append((z * shape[1] + y) * shape[2] + x)
            types.append(kind)
            amounts.append(counts[x, kind])
    entries = np.concatenate(keys)
    starts = np.flatnonzero(np.diff(entries, prepend=-1))
    matrix = (np.concatenate(amounts), np.concatenate(types), np.append(starts, len(entries)))
    return Bins(
        tuple(shape.tolist()),
        tuple(pixels.tolist()),
        tuple((pixels * spacing).tolist()),
        entries[starts],
        sparse.csr_array(matrix, (len(starts), n_types)),
    )


def windows(bins: Bins, radius: float, rows: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some rows at a time, with the pixels of each type in the disc or ball around each. Rows must ascend."""
    rows = np.arange(len(bins)) if rows is None else rows
    ball, counts = bins.ball(radius), bins.counts
    z, y = np.nonzero(ball.any(axis=2))
    lines = np.stack([z - ball.shape[0] // 2, y - ball.shape[1] // 2, ball.sum(axis=2)[z, y] // 2], axis=1)
    keys, types = np.repeat(bins.keys, np.diff(counts.indptr)), counts.indices.astype(np.int64, copy=False)
    for start in range(0, len(rows), _WINDOWS_AT_ONCE):
        some = rows[start : start + _WINDOWS_AT_ONCE]
        yield some, _slide(bins.positions[some], lines, bins.shape, keys, types, counts.data, counts.shape[1])


def paint(
    bins: Bins, labels: np.ndarray, scores: np.ndarray | None, classes: np.ndarray, *, cells_only: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Spread the bins' labels (from 0) over the pixels of the class map, as labels from 1.

    With ``scores`` (bins by labels) borders are interpolated; without, they follow the bins. Also returns the pixels
    of each label (rows) on each class (columns), both with background first.
    """
    n_labels = int(labels.max()) + 1
    painted = blank(classes.shape, np.uint8 if n_labels < 256 else np.uint16)
    overlap = np.zeros((n_labels + 1, bins.counts.shape[1] + 1), np.int64)
    _paint(
        _as_volume(painted),
        overlap,
        np.ascontiguousarray(_as_volume(classes)),
        bins.rows,
        bins.positions,
        bins.pixels,
        labels.astype(np.int32),
        np.empty((0, 0), np.float32) if scores is None else np.ascontiguousarray(scores, np.float32),
        cells_only,
    )
    return painted, overlap


def _as_volume(array: np.ndarray) -> np.ndarray:
    return array[None] if array.ndim == 2 else array


@kernel
def _count_band(band: np.ndarray, width: int, n_types: int) -> np.ndarray:
    counts = np.zeros((-(-band.shape[2] // width), n_types + 1), np.int32)
    for z in range(band.shape[0]):
        for y in range(band.shape[1]):
            for column in range(len(counts)):
                for x in range(column * width, min((column + 1) * width, band.shape[2])):
                    counts[column, band[z, y, x]] += 1
    return counts


@kernel
def _slide(
    centres: np.ndarray,
    lines: np.ndarray,
    shape: tuple[int, ...],
    keys: np.ndarray,
    types: np.ndarray,
    pixels: np.ndarray,
    n_types: int,
) -> np.ndarray:
    """Each line of a window is a run of the sorted entries: add those that enter it and drop those that leave."""
    sums = np.empty((len(centres), n_types), np.float32)
    running = np.zeros(n_types, np.int64)
    starts, stops = np.zeros(len(lines), np.int64), np.zeros(len(lines), np.int64)
    for i in range(len(centres)):
        for line in range(len(lines)):
            z, y = centres[i, 0] + lines[line, 0], centres[i, 1] + lines[line, 1]
            start, stop = starts[line], stops[line]
            inside = 0 <= z < shape[0] and 0 <= y < shape[1]
            first = (z * shape[1] + y) * shape[2] + max(centres[i, 2] - lines[line, 2], 0)
            last = (z * shape[1] + y) * shape[2] + min(centres[i, 2] + lines[line, 2], shape[2] - 1)
            while start < stop and (keys[start] < first or not inside):
                running[types[start]] -= pixels[start]
                start += 1
            if inside:
                if start == stop:
                    beyond = len(keys)
                    while start < beyond:
                        middle = (start + beyond) >> 1
                        start, beyond = (middle + 1, beyond) if keys[middle] < first else (start, middle)
                    stop = start
                while stop < len(keys) and keys[stop] <= last:
                    running[types[stop]] += pixels[stop]
                    stop += 1
            starts[line], stops[line] = start, stop
        for k in range(n_types):
            sums[i, k] = running[k]
    return sums


@kernel
def _paint(
    painted: np.ndarray,
    overlap: np.ndarray,
    classes: np.ndarray,
    rows: np.ndarray,
    positions: np.ndarray,
    pixels: tuple[int, ...],
    labels: np.ndarray,
    scores: np.ndarray,
    cells_only: bool,
) -> None:
    around, rivals = np.empty((3, 3), np.int32), np.empty(9, np.int32)
    for row in range(len(positions)):
        bz, by, bx = positions[row, 0], positions[row, 1], positions[row, 2]
        n_rivals, plain = 0, True
        for j in range(3 if len(scores) else 0):
            for i in range(3):
                other = rows[bz, min(max(by + j - 1, 0), rows.shape[1] - 1), min(max(bx + i - 1, 0), rows.shape[2] - 1)]
                around[j, i] = other
                plain = plain and other >= 0 and labels[other] == labels[row]
                new = other >= 0
                for r in range(n_rivals):
                    new = new and rivals[r] != labels[other]
                if new:
                    rivals[n_rivals] = labels[other]
                    n_rivals += 1
        for y in range(by * pixels[1], min((by + 1) * pixels[1], classes.shape[1])):
            dy = (y + 0.5) / pixels[1] - by - 0.5
            for x in range(bx * pixels[2], min((bx + 1) * pixels[2], classes.shape[2])):
                label, covered = labels[row], 1.0
                if not plain:
                    dx = (x + 0.5) / pixels[2] - bx - 0.5
                    j, i = (2 if dy > 0 else 0), (2 if dx > 0 else 0)
                    corners = (around[1, 1], around[1, i], around[j, 1], around[j, i])
                    wy, wx = abs(dy), abs(dx)
                    weights = ((1 - wy) * (1 - wx), (1 - wy) * wx, wy * (1 - wx), wy * wx)
                    best = -np.inf
                    for r in range(n_rivals):
                        score, covered = 0.0, 0.0
                        for c in range(4):
                            if corners[c] >= 0:
                                score += weights[c] * scores[corners[c], rivals[r]]
                                covered += weights[c]
                        if score > best:
                            best, label = score, rivals[r]
                for z in range(bz * pixels[0], min((bz + 1) * pixels[0], classes.shape[0])):
                    if classes[z, y, x] or (covered >= 0.6 and not cells_only):
                        painted[z, y, x] = label + 1
                        overlap[label + 1, classes[z, y, x]] += 1
