"""Arrays as text for the page. `templates/layers.js` unpacks them."""

import base64
import zlib

import numpy as np

TICKS_PER_MICRON = 4  # of molecules and outlines


def packed(data: bytes) -> str:
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return base64.b64encode(packer.compress(data) + packer.flush()).decode()


def packed_rows(pixels: np.ndarray) -> str:
    """Each row as its difference from the one above, which is mostly 0.

    Not as a PNG, since browsers that guard privacy change the pixels that a script reads from one.
    """
    steps = np.diff(pixels, axis=0, prepend=np.zeros_like(pixels[:1]))
    return packed(steps.astype(steps.dtype.newbyteorder("<")).tobytes())


def packed_numbers(numbers: np.ndarray) -> str:
    """Signed 32-bit numbers with the sign in the lowest bit: all first bytes, then all second ones, and so on."""
    numbers = numbers.astype(np.int64)
    folded = ((numbers << 1) ^ (numbers >> 63)).astype("<u4")
    return packed(folded.view(np.uint8).reshape(-1, 4).T.tobytes())
