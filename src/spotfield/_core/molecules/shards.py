"""Molecules sorted by place.

The plane is cut into fixed shards, and each shard into bins. Within a bin molecules lie in the order of a hash, so
any box yields them in one order however the input was ordered or partitioned, and sums over them are reproducible.
Positions are whole ticks from the shard's corner, which is exact at any offset.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.sorting import counting_order
from spotfield._core.runtime.spool import unspool

TICKS_PER_MICRON = 4096
SHARD_MICRONS, _SHARD_BITS = 512, 21
BIN_MICRONS, _BIN_BITS = 16, 16
BINS_PER_SIDE = SHARD_MICRONS // BIN_MICRONS
MAX_EXTENT, MAX_THICKNESS = 200_000.0, 2_000.0
_MIXER = np.uint64(0x9E3779B97F4A7C15)

ShardKey = tuple[int, int]  # row, column
Box = tuple[float, float, float, float]  # min x, min y, max x, max y
Columns = dict[str, np.ndarray]


def check_extent(low: np.ndarray, high: np.ndarray) -> None:
    """Refuse molecules that span more than any slide does."""
    too_thick = len(low) == 3 and (high[2] - low[2] > MAX_THICKNESS or abs(low[2]) > MAX_EXTENT)
    if too_thick or (high - low).max() > MAX_EXTENT:
        spans = ", ".join(f"{axis} {a:,.0f} to {b:,.0f}" for axis, a, b in zip("xyz", low, high, strict=False))
        raise ValueError(
            f"The molecules span {spans} µm, past the limit of {MAX_EXTENT:,.0f} µm ({MAX_THICKNESS:,.0f} in z). "
            "If the coordinates are not µm, pass `microns_per_unit`; otherwise remove the rows that lie off the slide."
        )


@kernel
def _bounds(coords: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.empty(coords.shape[1]), np.empty(coords.shape[1])
    low_x = low_y = low_z = np.inf
    high_x = high_y = high_z = -np.inf
    last = coords.shape[1] - 1
    for row in range(len(coords)):
        if used[row]:
            x, y, z = coords[row, 0], coords[row, 1], coords[row, last]
            low_x, low_y, low_z = min(low_x, x), min(low_y, y), min(low_z, z)
            high_x, high_y, high_z = max(high_x, x), max(high_y, y), max(high_z, z)
    low[0], low[1], low[last], high[0], high[1], high[last] = low_x, low_y, low_z, high_x, high_y, high_z
    return low, high


@kernel
def _quantise(
    coords: np.ndarray, used: np.ndarray, first_row: int, first_column: int, n_columns: int
) -> tuple[np.ndarray, np.ndarray]:
    ticks = np.empty(coords.shape, np.int32)
    keys = np.empty(len(coords), np.int32)
    for row in range(np.uint64(len(coords))):
        if not used[row]:
            keys[row] = -1
            continue
        x = np.int64(np.floor(coords[row, 0] * TICKS_PER_MICRON))
        y = np.int64(np.floor(coords[row, 1] * TICKS_PER_MICRON))
        keys[row] = ((y >> _SHARD_BITS) - first_row) * n_columns + (x >> _SHARD_BITS) - first_column
        ticks[row, 0] = x & ((1 << _SHARD_BITS) - 1)
        ticks[row, 1] = y & ((1 << _SHARD_BITS) - 1)
        if coords.shape[1] == 3:
            ticks[row, 2] = np.floor(coords[row, 2] * TICKS_PER_MICRON)
    return ticks, keys


def split_by_shard(coords: np.ndarray, used: np.ndarray, columns: Columns) -> tuple[dict[ShardKey, Columns], Any]:
    """The used rows of one batch, by shard, with their ticks and row numbers; and their bounds."""
    if not used.any():
        return {}, None
    low, high = _bounds(coords, used)
    check_extent(low, high)
    first_column, first_row = (int(value // SHARD_MICRONS) for value in low[:2])
    last_column, last_row = (int(value // SHARD_MICRONS) for value in high[:2])
    n_columns = last_column - first_column + 1
    ticks, keys = _quantise(coords, used, first_row, first_column, n_columns)
    order, starts = counting_order(keys, (last_row - first_row + 1) * n_columns)
    pieces = {}
    for key in np.flatnonzero(np.diff(starts)).tolist():
        rows = order[starts[key] : starts[key + 1]]
        pieces[first_row + key // n_columns, first_column + key % n_columns] = {
            name: column.take(rows, axis=0, mode="clip") for name, column in {"ticks": ticks, **columns}.items()
        }
    return pieces, (low, high)


@kernel
def _bins_and_hashes(ticks: np.ndarray, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bins, hashes = np.empty(len(ticks), np.int32), np.empty(len(ticks), np.uint64)
    for row in range(len(ticks)):
        x, y = np.int64(ticks[row, 0]), np.int64(ticks[row, 1])
        bins[row] = (y >> _BIN_BITS) * BINS_PER_SIDE + (x >> _BIN_BITS)
        state = np.uint64((np.int64(genes[row]) << _SHARD_BITS | y) << _SHARD_BITS | x)
        state = (state ^ state >> np.uint64(29)) * _MIXER + np.uint64(ticks[row, ticks.shape[1] - 1])
        state = (state ^ state >> np.uint64(32)) * _MIXER
        hashes[row] = state ^ state >> np.uint64(31)
    return bins, hashes


def _canonical_order(bins: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """By bin and then by hash. Sorting one packed number is several times as fast as `argsort`."""
    row_bits = len(bins).bit_length()
    keys = _packed_keys(bins, hashes, row_bits)
    keys.sort()
    keys &= np.uint64(2**row_bits - 1)
    return keys.view(np.int64)


@kernel
def _packed_keys(bins: np.ndarray, hashes: np.ndarray, row_bits: int) -> np.ndarray:
    keys, bin_bits = np.empty(len(bins), np.uint64), np.uint64(2 * (_SHARD_BITS - _BIN_BITS))
    for row in range(len(bins)):
        key = np.uint64(bins[row]) << (np.uint64(64) - bin_bits) | hashes[row] >> bin_bits
        keys[row] = key >> np.uint64(row_bits) << np.uint64(row_bits) | np.uint64(row)
    return keys


def _checksums(hashes: np.ndarray, columns: Columns) -> list[int]:
    """Sums that change with any molecule's place, gene or other values, and not with the order of the rows."""
    values = [column for name, column in sorted(columns.items()) if name not in ("ticks", "gene", "row", "depth")]
    return [int(hashes.sum()), *(int((hashes * one.view(f"u{one.itemsize}")).sum()) for one in values)]


@kernel
def _select(
    ticks: np.ndarray, genes: np.ndarray, starts: np.ndarray, corner_x: float, corner_y: float, box: Box
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    first_column = max(int(np.floor((box[0] - corner_x) / BIN_MICRONS)), 0)
    first_row = max(int(np.floor((box[1] - corner_y) / BIN_MICRONS)), 0)
    end_column = min(int(np.ceil((box[2] - corner_x) / BIN_MICRONS)), BINS_PER_SIDE)
    end_row = min(int(np.ceil((box[3] - corner_y) / BIN_MICRONS)), BINS_PER_SIDE)
    most = 0
    for bin_row in range(first_row, end_row):
        most += starts[bin_row * BINS_PER_SIDE + end_column] - starts[bin_row * BINS_PER_SIDE + first_column]
    rows, found = np.empty(most, np.int32), np.empty(most, np.uint16)
    coords = np.empty((most, ticks.shape[1]))
    n = np.uint64(0)
    for bin_row in range(first_row, end_row):
        line = bin_row * BINS_PER_SIDE
        for row in range(np.uint64(starts[line + first_column]), np.uint64(starts[line + end_column])):
            x = corner_x + ticks[row, 0] / TICKS_PER_MICRON
            y = corner_y + ticks[row, 1] / TICKS_PER_MICRON
            rows[n], found[n], coords[n, 0], coords[n, 1] = row, genes[row], x, y
            if ticks.shape[1] == 3:
                coords[n, 2] = ticks[row, 2] / TICKS_PER_MICRON
            n += np.uint64((x >= box[0]) & (x < box[2]) & (y >= box[1]) & (y < box[3]))
    return rows[:n], found[:n], coords[:n]


class Shard:
    """The molecules of one square, sorted by bin."""

    def __init__(self, key: ShardKey, columns: Columns) -> None:
        self.corner = float(key[1] * SHARD_MICRONS), float(key[0] * SHARD_MICRONS)
        bins, hashes = _bins_and_hashes(columns["ticks"], columns["gene"])
        self.checksums = _checksums(hashes, columns)
        self.starts = np.append(0, np.cumsum(np.bincount(bins, minlength=BINS_PER_SIDE**2)))
        order = _canonical_order(bins, hashes)
        self.columns = {name: column.take(order, axis=0, mode="clip") for name, column in columns.items()}

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        ticks, starts = self.columns["ticks"], self.starts
        counts = np.diff(starts).reshape(BINS_PER_SIDE, -1)
        rows, columns = np.flatnonzero(counts.any(axis=1)), np.flatnonzero(counts.any(axis=0))

        def edge(bins: np.ndarray, axis: int) -> np.ndarray:
            return np.concatenate([ticks[starts[one] : starts[one + 1], axis] for one in bins])

        # Only the outermost bins can hold the extremes of x and y.
        along = np.arange(BINS_PER_SIDE)
        low = [edge(along * BINS_PER_SIDE + columns[0], 0).min(), edge(rows[0] * BINS_PER_SIDE + along, 1).min()]
        high = [edge(along * BINS_PER_SIDE + columns[-1], 0).max(), edge(rows[-1] * BINS_PER_SIDE + along, 1).max()]
        if ticks.shape[1] == 3:
            low.append(ticks[:, 2].min())
            high.append(ticks[:, 2].max())
        corner = np.array([*self.corner, 0.0])[: len(low)]
        return corner + np.array(low) / TICKS_PER_MICRON, corner + np.array(high) / TICKS_PER_MICRON

    def every(self, step: int) -> Columns:
        """An even sample: x and y of every few molecules, and their plane if they carry one."""
        planes = {"plane": self.columns["plane"][::step].copy()} if "plane" in self.columns else {}
        return {"coords": self.columns["ticks"][::step, :2] / TICKS_PER_MICRON + self.corner, **planes}

    def touches(self, box: Box) -> bool:
        x, y = self.corner
        return box[0] < x + SHARD_MICRONS and box[2] > x and box[1] < y + SHARD_MICRONS and box[3] > y

    def select(self, box: Box) -> Columns:
        columns = {name: np.asarray(column) for name, column in self.columns.items()}
        rows, genes, coords = _select(
            columns.pop("ticks"), columns.pop("gene"), np.asarray(self.starts), *self.corner, box
        )
        return {"coords": coords, "gene": genes} | {name: one.take(rows, mode="clip") for name, one in columns.items()}


class Molecules:
    """The molecules in a box. ``molecules[name]`` is a column that was asked for when tiling."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.coords = columns["coords"]  # float64 µm, a row a molecule: x, y(, z)
        self.genes = columns["gene"]  # uint16 positions in `Tiles.genes`
        self.counts = columns["count"] if "count" in columns else np.ones(len(self.genes), np.float32)

    def __len__(self) -> int:
        return len(self.genes)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def subset(self, rows: np.ndarray) -> Molecules:
        return Molecules({name: column[rows] for name, column in self.columns.items()})


class Neighborhood:
    """The shards that one task may read."""

    def __init__(self, shards: Sequence[Any]) -> None:
        self._shards = [unspool(shard) for shard in shards]

    def gather(self, box: Box) -> Molecules:
        """The molecules with ``min x <= x < max x`` and likewise in y."""
        box = (float(box[0]), float(box[1]), float(box[2]), float(box[3]))
        parts = [shard.select(box) for shard in self._shards if shard.touches(box)]
        if not parts:
            x, y = self._shards[0].corner
            parts = [self._shards[0].select((x, y, x, y))]
        if len(parts) == 1:
            return Molecules(parts[0])
        return Molecules({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
