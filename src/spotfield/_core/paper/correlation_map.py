"""The paper's map: each pixel takes the signature that correlates best with its normalised vector.

A Pearson residual is a part that depends on the pixel's total alone, which is tabulated, and a part that is zero
where the gene is absent. So a block of 4 × 4 pixels, one SIMD vector, visits only the genes near it.
"""

from typing import NamedTuple

import numpy as np

from spotfield._core.field.kde import count_scale, halo_of
from spotfield._core.field.maxima import CELL, IndexedMolecules
from spotfield._core.geometry.grid import Grid, Window
from spotfield._core.molecules.shards import Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.arrays import standardize
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.memory import blank
from spotfield._core.runtime.simd import (
    LANES,
    exp,
    lane_max,
    load,
    log,
    maximum,
    minimum,
    multiply_add,
    outer_product,
    splat,
    sqrt,
    store,
)
from spotfield._core.runtime.tasks import share
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.vectors.normalization import Normalization

_LOG_TOTALS = np.linspace(-3, 5, 1601)  # base 10, in counts


class _Model(NamedTuple):
    gene_terms: np.ndarray  # genes by intercept, slope and 1 / theta
    signatures: np.ndarray  # genes by types, centred and of length 1; then a column that is 1 for shared genes
    absent: np.ndarray  # totals by the sums of a vector of zeros: with each column of `signatures`, and of squares
    clip: float
    log_target: float  # 0 for sctransform


def _prepare(normalization: Normalization, shared: np.ndarray, signatures: np.ndarray, genes: np.ndarray) -> _Model:
    columns = np.zeros((len(normalization.intercept), len(signatures) + 1), np.float32)
    columns[shared] = np.column_stack([standardize(signatures.astype(float)).T, np.ones(len(shared))])
    absent = np.zeros((len(_LOG_TOTALS), columns.shape[1] + 1), np.float32)
    with serial_blas():
        for rows in np.array_split(np.arange(len(absent)), 16):
            zeros = normalization.apply(np.zeros((len(rows), len(columns)), np.float32), 10 ** _LOG_TOTALS[rows])
            absent[rows] = np.column_stack([zeros @ columns, zeros**2 @ columns[:, -1]])
    terms = np.column_stack([normalization.intercept, normalization.slope, 1 / normalization.theta]).astype(np.float32)
    log_target = normalization.target if normalization.method == "log" else 0.0
    # A gene that the model never saw, -1 in `genes`, counts only towards the total.
    columns = np.vstack([columns, np.zeros_like(columns[:1])])
    # `_project` reads past the end of a row, so empty rows follow the last.
    return _Model(
        terms[genes], columns[np.append(genes, [-1] * 8)], absent, float(normalization.clip), float(log_target)
    )


@kernel
def _project(changes: np.ndarray, genes: np.ndarray, n: int, signatures: np.ndarray, sums: np.ndarray) -> None:
    """The products of `n` genes' values with each column of the signatures, eight columns in registers at a time."""
    flat = signatures.reshape(-1)
    for first in range(0, signatures.shape[1], 8):
        a = b = c = d = e = f = g = h = splat(0.0)
        for index in range(n):
            value, at = load(changes, index * LANES), np.uint64(genes[index] * signatures.shape[1] + first)
            a = multiply_add(splat(flat[at]), value, a)
            b = multiply_add(splat(flat[at + np.uint64(1)]), value, b)
            c = multiply_add(splat(flat[at + np.uint64(2)]), value, c)
            d = multiply_add(splat(flat[at + np.uint64(3)]), value, d)
            e = multiply_add(splat(flat[at + np.uint64(4)]), value, e)
            f = multiply_add(splat(flat[at + np.uint64(5)]), value, f)
            g = multiply_add(splat(flat[at + np.uint64(6)]), value, g)
            h = multiply_add(splat(flat[at + np.uint64(7)]), value, h)
        for offset, total in enumerate((a, b, c, d, e, f, g, h)):
            store(sums, (first + offset) * LANES, total)


@kernel(error_model="numpy")
def _correlate(
    blocks: np.ndarray,
    pixels: np.ndarray,
    rows: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    cells_across: int,
    table: np.ndarray,
    radius: int,
    ndim: int,
    model: _Model,
    scale: float,
    threshold: float,
    labels: np.ndarray,
    scores: np.ndarray,
) -> None:
    n_genes, n_columns = model.signatures.shape
    n_shared, pad = model.signatures[:, -1].sum(), CELL - 1
    vectors = np.zeros((n_genes, LANES), np.float32)
    present, seen = np.empty(n_genes + 1, np.int32), np.zeros(n_genes, np.bool_)
    changes, sums = np.empty((n_genes, LANES), np.float32), np.empty((n_columns + 8, LANES), np.float32)
    totals, levels = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    for block in range(len(blocks)):
        x, y, z = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        total, n_present = splat(0.0), 0
        for line in range((y - radius) // CELL, (y + pad + radius) // CELL + 1):
            first, last = (x - radius) // CELL, (x + pad + radius) // CELL
            for at in range(starts[line * cells_across + first], starts[line * cells_across + last + 1]):
                dx, dy, dz = x - pixels[at, 0], y - pixels[at, 1], z - pixels[at, 2]
                if max(dx, dy, abs(dz)) > radius or min(dx, dy) < -radius - pad:
                    continue
                weight = counts[at] * np.float32(scale)
                if ndim == 3:
                    weight *= table[rows[at, 2], dz + radius + pad]
                across, down = rows[at, 0] * table.shape[1] + dx, rows[at, 1] * table.shape[1] + dy
                added = outer_product(load(table, down + radius + pad), load(table, across + radius + pad)) * splat(
                    weight
                )
                gene = np.int64(genes[at])
                store(vectors, gene * LANES, load(vectors, gene * LANES) + added)
                total += added
                present[n_present] = gene
                n_present += not seen[gene]
                seen[gene] = True

        total = maximum(total, splat(1e-3))
        log_total = log(total) * splat(1 / np.log(10))
        squares, clip, is_background = splat(0.0), splat(model.clip), lane_max(total) <= threshold
        for index in range(n_present):
            gene = present[index]
            value = load(vectors, gene * LANES)
            store(vectors, gene * LANES, splat(0.0))
            seen[gene] = False
            if is_background:
                continue
            if model.log_target:
                value, if_absent = log(value / total * splat(model.log_target) + splat(1.0)), splat(0.0)
            else:
                mean = exp(
                    minimum(
                        multiply_add(splat(model.gene_terms[gene, 1]), log_total, splat(model.gene_terms[gene, 0])),
                        splat(30.0),
                    )
                )
                precision = splat(1.0) / sqrt(multiply_add(mean * mean, splat(model.gene_terms[gene, 2]), mean))
                value = maximum(minimum((value - mean) * precision, clip), splat(0.0) - clip)
                if_absent = splat(0.0) - minimum(mean * precision, clip)
            change = value - if_absent
            squares = multiply_add(change * (value + if_absent), splat(model.signatures[gene, n_columns - 1]), squares)
            store(changes, index * LANES, change)
        if is_background:
            continue
        _project(changes, present, n_present, model.signatures, sums)
        store(sums, n_columns * LANES, squares)
        store(totals, 0, total)
        store(levels, 0, (log_total - splat(_LOG_TOTALS[0])) * splat(1 / (_LOG_TOTALS[1] - _LOG_TOTALS[0])))

        for lane in range(LANES):
            if totals[lane] <= threshold:
                continue
            below = min(max(int(levels[lane]), 0), len(model.absent) - 2)
            above = levels[lane] - np.float32(below)
            for column in range(n_columns + 1):
                low, high = model.absent[below, column], model.absent[below + 1, column]
                sums[column, lane] += low + above * (high - low)
            best = 0
            for column in range(1, n_columns - 1):
                best = column if sums[column, lane] > sums[best, lane] else best
            variance = sums[n_columns, lane] - sums[n_columns - 1, lane] ** 2 / n_shared
            if variance > 1e-12:
                labels[block, lane], scores[block, lane] = best + 1, sums[best, lane] / np.sqrt(variance)


def _label_window(
    near: Neighborhood, model: _Model, window: Window, grid: Grid, bandwidth: float, threshold: float, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    # Blocks lie at the same places whatever the tile size.
    top, left = window.top // CELL, window.left // CELL
    shape = grid.planes, -(-window.bottom // CELL) - top, -(-window.right // CELL) - left
    outer = Window(top * CELL, (top + shape[1]) * CELL, left * CELL, (left + shape[2]) * CELL)
    molecules = IndexedMolecules(near, outer, grid, bandwidth / grid.pixel_size)
    # Zeros on both sides let a block that overhangs a kernel read it whole.
    molecules.table = np.pad(molecules.table, ((0, 1), (CELL - 1, CELL - 1)))
    blocks = (np.indices(shape).reshape(3, -1).T[:, ::-1] + np.array([left, top, 0])) * (CELL, CELL, 1)
    blocks = np.ascontiguousarray(blocks - molecules.corner, np.int32)
    labels, scores = np.zeros((len(blocks), LANES), np.int32), np.zeros((len(blocks), LANES), np.float32)
    scale = count_scale(bandwidth, grid)
    _correlate(blocks, *molecules.arrays, grid.ndim, model, scale, max(threshold * scale, 2e-3), labels, scores)

    def as_pixels(by_block: np.ndarray) -> np.ndarray:
        image = by_block.reshape(*shape, CELL, CELL).swapaxes(2, 3).reshape(grid.planes, *outer.shape)
        return image[window.within(outer).slices]

    return as_pixels(labels).astype(dtype), as_pixels(scores).clip(-1, 1)


def correlation_map(
    tiles: Tiles,
    grid: Grid,
    bandwidth: float,
    normalization: Normalization,
    signatures: np.ndarray,
    *,
    shared: np.ndarray,
    genes: np.ndarray,
    threshold: float,
    dtype: type,
) -> tuple[np.ndarray, np.ndarray]:
    """Labels from 1 where the density is above `threshold`, and each label's correlation.

    `shared` and `genes` say where the signatures' columns and the tiles' genes stand among the normalisation's.
    """
    model = share(_prepare(normalization, shared, signatures, genes))
    labels, scores = blank(grid.shape, dtype), blank(grid.shape, np.float32)
    options: dict = {"description": "Cell-type map", "bandwidth": bandwidth, "threshold": threshold, "dtype": dtype}
    tiles.fill([labels, scores], _label_window, grid, model, halo=halo_of(bandwidth, grid) + CELL, **options)
    return labels, scores
