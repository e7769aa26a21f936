"""Small blobs and holes of a class map, found over the whole map at once so that there are no seams."""

import numba
import numpy as np

_QUEUED, _KEPT = 1, 2


def remove_blobs(classes: np.ndarray, min_pixels: int) -> None:
    """Clear, in place, each face-connected piece of one class that has fewer pixels than this."""
    _sweep(classes, min_pixels - 1, holes=False)


def fill_holes(classes: np.ndarray, max_pixels: int) -> None:
    """Fill, in place, each piece of background of up to this many pixels that a single class encloses."""
    _sweep(classes, max_pixels, holes=True)


def _sweep(classes: np.ndarray, largest: int, *, holes: bool) -> None:
    if largest > 0:
        # An axis of length 1 has no sides through which a hole could be open.
        lengths = np.array([length for length in classes.shape[::-1] if length > 1], np.int64)
        pixels = classes.reshape(-1, copy=False)
        _flood(pixels, np.zeros(len(pixels), np.uint8), lengths, min(largest, len(pixels)), holes)


@numba.njit(nogil=True, cache=True)
def _flood(pixels: np.ndarray, state: np.ndarray, lengths: np.ndarray, largest: int, holes: bool) -> None:
    """A flood stops once its piece is known to stay, and marks what it saw; later floods stop on reaching that."""
    queue = np.empty(largest + 2 * len(lengths) + 1, np.int64)
    for seed in range(len(pixels)):
        value = pixels[seed]
        if state[seed] or (value == 0) != holes:
            continue
        if seed and pixels[seed - 1] == value and state[seed - 1] == _KEPT and seed % lengths[0]:
            state[seed] = _KEPT
            continue
        queue[0], state[seed] = seed, _QUEUED
        head, tail, stays, around = 0, 1, False, 0
        while head < tail and not stays:
            at, stride = queue[head], 1
            head += 1
            for length in lengths:
                position = at // stride % length
                for shift in (-1, 1):
                    other = at + shift * stride
                    if not 0 <= position + shift < length:
                        stays |= holes
                    elif pixels[other] != value:
                        if holes:
                            stays |= around != 0 and around != pixels[other]
                            around = pixels[other]
                    elif state[other] == _KEPT:
                        stays = True
                    elif not state[other]:
                        queue[tail], state[other] = other, _QUEUED
                        tail += 1
                stride *= length
            stays |= tail > largest
        for at in queue[:tail]:
            state[at] = _KEPT
            if not stays:
                pixels[at] = around
