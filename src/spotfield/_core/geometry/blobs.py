"""Small blobs and holes of a class map, found over a whole piece of tissue at once so that there are no seams."""

import numpy as np


def remove_blobs(classes: np.ndarray, min_pixels: int) -> None:
    """Clear, in place, each face-connected piece of one class that has fewer pixels than this."""
    if min_pixels > 1:
        pieces, sizes = _pieces(classes)
        classes[(sizes < min_pixels)[pieces]] = 0


def fill_holes(classes: np.ndarray, max_pixels: int) -> None:
    """Fill, in place, each piece of background of up to this many pixels that a single class encloses."""
    if max_pixels < 1:
        return
    # An axis of length 1 has no sides through which a hole could be open.
    classes = classes.squeeze()
    pieces, sizes = _pieces(classes == 0)
    small = sizes <= max_pixels
    small[0] = False
    for axis in range(classes.ndim):
        small[pieces.take([0, -1], axis)] = False
    where = np.flatnonzero(small[pieces])
    holes = pieces.ravel()[where]
    lowest, highest = np.full(len(sizes), np.iinfo(classes.dtype).max), np.zeros(len(sizes), int)
    for step in np.cumprod((1, *classes.shape[:0:-1])):
        for around in classes.flat[where - step], classes.flat[where + step]:
            np.minimum.at(lowest, holes[around > 0], around[around > 0])
            np.maximum.at(highest, holes, around)
    classes.flat[where] = np.where(lowest == highest, highest, 0)[holes]


def _pieces(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The face-connected pieces of equal values other than 0, numbered from 1, and the size of each."""
    from skimage.measure import label

    pieces = label(values, connectivity=1)
    return pieces, np.bincount(pieces.ravel())
