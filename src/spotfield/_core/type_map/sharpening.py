"""Kernels that go between pixels and coarse cells of about one bandwidth, on which the blurs are cheap.

A pixel reads the four cells around it. `corners` and `shares` give, for a row or column of pixels, the first of its
two cells and the weight of the second.
"""

from typing import Any, NamedTuple

import numpy as np

from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import (
    LANES,
    NEVER,
    lane_max,
    lane_sum,
    lanes_of,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    tag_of,
    tagged,
)


class BlockLayout(NamedTuple):
    planes: int
    height: int  # in cells
    width: int
    factor: int  # pixels along a cell's side
    corners: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, shape: tuple[int, int, int], factor: int) -> BlockLayout:
        position = (np.arange(max(shape[1:]) * factor) + 0.5) / factor - 0.5
        return cls(*shape, factor, np.floor(position).astype(np.int32), (position % 1).astype(np.float32))


@kernel(inline="always")
def _between(layer: np.ndarray, at: int, right: int, down: int, across: Any, along: Any) -> Any:
    upper, lower = load(layer, at), load(layer, at + down)
    upper = multiply_add(load(layer, at + right) - upper, across, upper)
    lower = multiply_add(load(layer, at + down + right) - lower, across, lower)
    return multiply_add(lower - upper, along, upper)


@kernel(inline="always")
def _scalar_between(layer: np.ndarray, at: int, down: int, across: float, along: float) -> float:
    upper = layer[at] + (layer[at + 1] - layer[at]) * across
    return upper + (layer[at + down] + (layer[at + down + 1] - layer[at + down]) * across - upper) * along


class Occupied(NamedTuple):
    """The pixels that hold molecules, from 1. Number 0 stands for all the empty ones."""

    numbers: np.ndarray  # of every pixel, flat
    molecules: np.ndarray
    crowding: np.ndarray
    cells: np.ndarray  # the pixel's own cell and the first of its four
    shares: np.ndarray  # across and along


def find_occupied(in_pixel: np.ndarray, crowding: np.ndarray, layout: BlockLayout) -> Occupied:
    """From the molecules in each pixel and the crowding of each cell. The outermost cells must be empty."""
    n = np.count_nonzero(in_pixel > 0) + 1
    found = Occupied(
        np.zeros(len(in_pixel), np.int32),
        *np.zeros((2, n), np.float32),
        *(np.zeros((n, 2), dtype) for dtype in (np.int32, np.float32)),
    )
    _fill_occupied(in_pixel, crowding, layout, np.empty(layout.width * layout.factor, np.int32), *found)
    return found


@kernel
def _fill_occupied(
    in_pixel: np.ndarray,
    crowding: np.ndarray,
    layout: BlockLayout,
    columns: np.ndarray,
    numbers: np.ndarray,
    molecules: np.ndarray,
    around: np.ndarray,
    cells: np.ndarray,
    shares: np.ndarray,
) -> None:
    height, width, factor = layout.height * layout.factor, layout.width * layout.factor, layout.factor
    n = 1
    for z in range(layout.planes):
        for y in range(factor, height - factor):
            line, n_columns = (z * height + y) * width, 0
            for x in range(factor, width - factor):
                columns[n_columns] = x
                n_columns += in_pixel[line + x] > 0
            own_line, first_line = z * layout.height + y // factor, z * layout.height + layout.corners[y]
            for index in range(n_columns):
                x = columns[index]
                across, along, first = layout.shares[x], layout.shares[y], first_line * layout.width + layout.corners[x]
                numbers[line + x], molecules[n] = n, in_pixel[line + x]
                around[n] = _scalar_between(crowding, first, layout.width, across, along)
                cells[n, 0], cells[n, 1] = own_line * layout.width + layout.corners[x] + (across > 0.5), first
                shares[n, 0], shares[n, 1] = across, along
                n += 1


@kernel(error_model="numpy")
def believe(
    beliefs: np.ndarray,
    likelihoods: np.ndarray,
    weights: np.ndarray,
    occupied: Occupied,
    around: np.ndarray,
    cells_across: int,
    own_share: float,
    floor: float,
    cubed: bool,
    pooled: np.ndarray,
) -> None:
    """Share out each occupied pixel's weight over the types as its `beliefs`, and add them to its cell of `pooled`.

    A type's share goes with the pixel's likelihood and with the square or cube of the blurred beliefs `around` it.
    The pixel's last belief is `own_share` of those, and is taken out so that it cannot confirm itself.
    """
    width = beliefs.shape[1]
    cells, shares = occupied.cells, occupied.shares
    scales = np.empty(64, np.float32)
    # In two passes over short runs, since a sum across lanes takes long to arrive.
    for start in range(1, len(beliefs), len(scales)):
        stop = min(start + len(scales), len(beliefs))
        for pixel in range(start, stop):
            across, along, total = splat(shares[pixel, 0]), splat(shares[pixel, 1]), splat(0.0)
            for lane in range(0, width, LANES):
                at = pixel * width + lane
                others = _between(around, cells[pixel, 1] * width + lane, width, cells_across * width, across, along)
                others = maximum(others - load(beliefs, at) * splat(own_share), splat(0.0)) + splat(floor)
                value = others * others * load(likelihoods, at)
                if cubed:
                    value = value * others
                store(beliefs, at, value)
                total += value
            scales[pixel - start] = weights[pixel] / lane_sum(total)
        for pixel in range(start, stop):
            for lane in range(0, width, LANES):
                value = load(beliefs, pixel * width + lane) * splat(scales[pixel - start])
                store(beliefs, pixel * width + lane, value)
                at = cells[pixel, 0] * width + lane
                store(pooled, at, load(pooled, at) + value)


class Kin(NamedTuple):
    """For each state, the states of its type."""

    starts: np.ndarray
    members: np.ndarray
    hidden: np.ndarray  # states by lanes: what to add to a pixel's channels so that only other types can win

    @classmethod
    def of(cls, types: np.ndarray) -> Kin:
        same = types[:, None] == types
        starts = np.append(0, np.cumsum(same.sum(axis=1)))
        return cls(starts, np.nonzero(same)[1].astype(np.uint32), lanes_of(same * NEVER))


@kernel
def decide(
    layer: np.ndarray,
    tissue: np.ndarray,
    layout: BlockLayout,
    margin: int,
    offsets: np.ndarray,
    kin: Kin,
    beliefs: np.ndarray,
    numbers: np.ndarray,
    stencil: np.ndarray,
    support: np.ndarray,
    labels: np.ndarray,
    found: np.ndarray,
) -> None:
    """Label, from 1, each pixel inside the `margin` where `tissue` is above 1, with the best channel of `layer`.

    `found` gets that channel's value and the best of any other type. With a `stencil` of weights for the centre, sides
    and corners, the `beliefs` of the nine pixels there are added, and `found` has sums over the label's type instead:
    of the values, then the other type's, then of the cell's `support`.
    """
    width, line_length = len(offsets), layout.width * layout.factor
    values = np.empty(width, np.float32)
    for z in range(labels.shape[0]):
        for row in range(labels.shape[1]):
            y = row + margin
            line = (z * layout.height * layout.factor + y) * line_length + margin
            first_line, along = (z * layout.height + layout.corners[y]) * layout.width, layout.shares[y]
            for column in range(labels.shape[2]):
                first, across = first_line + layout.corners[column + margin], layout.shares[column + margin]
                if _scalar_between(tissue, first, layout.width, across, along) <= 1:
                    continue
                best = rival = splat(NEVER)
                for lane in range(0, width, LANES):
                    at = first * width + lane
                    value = _between(layer, at, width, layout.width * width, splat(across), splat(along))
                    if len(stencil):
                        centre = line + column
                        above, below = centre - line_length, centre + line_length
                        sides = corners = splat(0.0)
                        for pixel in (centre - 1, centre + 1, above, below):
                            sides += load(beliefs, numbers[np.uint64(pixel)] * width + lane)
                        for pixel in (above - 1, above + 1, below - 1, below + 1):
                            corners += load(beliefs, numbers[np.uint64(pixel)] * width + lane)
                        value = multiply_add(load(beliefs, numbers[centre] * width + lane), splat(stencil[0]), value)
                        value = multiply_add(sides, splat(stencil[1]), multiply_add(corners, splat(stencil[2]), value))
                    value += load(offsets, lane)
                    store(values, lane, value)
                    best = maximum(best, tagged(value, lane))
                state = tag_of(lane_max(best))
                for lane in range(0, width, LANES):
                    rival = maximum(rival, load(values, lane) + load(kin.hidden, state * width + lane))
                labels[z, row, column] = state + 1
                found[0, z, row, column], found[1, z, row, column] = values[state], lane_max(rival)
                if len(stencil):
                    cell = first + (across > 0.5) + (along > 0.5) * layout.width
                    own = supported = np.float32(0)
                    for index in range(kin.starts[state], kin.starts[state + 1]):
                        own += values[kin.members[index]]
                        supported += support[cell, kin.members[index]]
                    found[0, z, row, column], found[2, z, row, column] = own, supported
