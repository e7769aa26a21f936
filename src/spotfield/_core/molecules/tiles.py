"""From batches of rows to shards that stay where dask computed them, and tasks over those shards."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from dask.delayed import Delayed

from spotfield._core.geometry.grid import Grid, Window
from spotfield._core.molecules.lattice import pitch_of
from spotfield._core.molecules.shards import (
    BIN_MICRONS,
    BINS_PER_SIDE,
    SHARD_MICRONS,
    Box,
    Columns,
    Neighborhood,
    Shard,
    ShardKey,
    check_extent,
    split_by_shard,
)
from spotfield._core.runtime.arrays import positions_in
from spotfield._core.runtime.memory import release_freed, write_filled
from spotfield._core.runtime.spool import Spool, unspool
from spotfield._core.runtime.tasks import active_client, keep_and_report, run, task
from spotfield._settings import settings

MAX_GENES = 65_535
MAX_ROWS = 2**32 - 1
MAX_SHARDS = 8_000  # more than a glass slide
_MANY_ROWS, _SAMPLE_ROWS = 5_000_000, 500_000
_LEAST_ROW_BYTES = 10  # of a sorted molecule
# A bin counts for at most this many times the median molecule's. That median is sought from a usual density per µm²,
# and at first without the fullest few bins.
_CAP, _CAP_ROUNDS, _USUAL_DENSITY, _SPECK_BINS = 4.0, 4, 1.0, 16


class Rows:
    """One batch of input rows as arrays."""

    def __init__(
        self, coords: np.ndarray, codes: np.ndarray, names: list[str], used: np.ndarray, columns: Columns, notes: Any
    ) -> None:
        self.coords = coords  # float64 µm: x, y(, z)
        self.codes = codes  # positions in `names`
        self.names = names
        self.used = used
        self.columns = columns  # carried along; `count` weighs a row, and `row` numbers it from 0
        self.notes = notes  # handed back in `Tiles.batches`


@dataclass
class BatchSummary:
    n_rows: int
    names: list[str]
    totals: np.ndarray
    shard_sizes: dict[ShardKey, int]
    bounds: Any
    notes: Any


def _split(rows: Rows, spool: Spool) -> tuple[dict[ShardKey, Any], BatchSummary]:
    pieces, bounds = split_by_shard(rows.coords, rows.used, {"gene": rows.codes, **rows.columns})
    totals = np.zeros(len(rows.names))
    for piece in pieces.values():
        totals += np.bincount(piece["gene"], piece.get("count"), len(totals))
    sizes = {key: len(piece["gene"]) for key, piece in pieces.items()}
    held = {key: spool.put(piece, _nbytes(piece)) for key, piece in pieces.items()}
    return held, BatchSummary(len(rows.used), rows.names, totals, sizes, bounds, rows.notes)


def _nbytes(columns: Columns) -> int:
    return sum(column.nbytes for column in columns.values())


def _piece(split: tuple, key: ShardKey) -> Any:
    return split[0][key]


def _merge(
    *pieces: Any, key: ShardKey, recodings: list, offsets: list[int], step: int, spool: Spool
) -> tuple[Any, tuple]:
    parts = [dict(unspool(piece, mapped=False)) for piece in pieces]
    for part, recoding, offset in zip(parts, recodings, offsets, strict=True):
        part["gene"] = recoding.take(part["gene"], mode="clip")
        if "row" in part:
            part["row"] = part["row"] + np.uint32(offset)
    shard = Shard(key, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
    rows_per_bin = np.diff(shard.starts)
    per_bin = rows_per_bin
    if "count" in shard.columns:
        per_bin = np.bincount(np.repeat(np.arange(len(per_bin)), per_bin), shard.columns["count"], len(per_bin))
    summary = shard.bounds(), shard.checksums, per_bin.reshape(BINS_PER_SIDE, -1).astype(np.float32), shard.every(step)
    return spool.put(shard, _nbytes(shard.columns)), summary


def _neighborhood(*merged: tuple) -> Neighborhood:
    return Neighborhood([shard for shard, _ in merged])


def _squares(box: Box, side: float, halo: float = 0.0) -> tuple[range, ...]:
    """The rows and the columns of the squares that a box and its halo touch."""
    return tuple(range(int((box[axis] - halo) // side), -int(-(box[axis + 2] + halo) // side)) for axis in (1, 0))


def _strays(sizes: Counter) -> set[ShardKey]:
    """Shards with a handful of molecules, millimetres from the tissue. A grid over them would be mostly empty."""
    few = {key for key, size in sizes.items() if size <= 20}
    if not few or len(few) == len(sizes):
        return set()
    tissue = np.array([key for key in sizes if key not in few])
    low, high = tissue.min(axis=0) - 4, tissue.max(axis=0) + 4
    far = {key for key in few if (key < low).any() or (key > high).any()}
    return far if sum(sizes[key] for key in far) <= 0.01 * sizes.total() else set()


@dataclass
class Tiles:
    """All molecules of a slide, ready for tasks that each read one neighbourhood."""

    genes: list[str]
    gene_totals: np.ndarray
    low: np.ndarray  # bounds in µm
    high: np.ndarray
    bin_counts: dict[ShardKey, np.ndarray]  # molecules in each bin of each shard
    sample: Columns  # of `Shard.every`, at most half a million molecules
    n_strays: int
    batches: list[BatchSummary]
    fingerprint: str  # of the molecules and the columns that they carry
    _shards: dict[ShardKey, Delayed] = field(repr=False)
    _lasting: dict[ShardKey, Delayed] = field(repr=False)

    @property
    def ndim(self) -> int:
        return len(self.low)

    @property
    def n_molecules(self) -> int:
        """Without the strays."""
        return round(sum(bins.sum(dtype=np.float64) for bins in self.bin_counts.values()))

    def without_molecules(self) -> Tiles:
        """The summaries alone, so that the molecules' memory can be freed."""
        return replace(self, _shards={}, _lasting={})

    @cached_property
    def bin_cap(self) -> float:
        """The most molecules that a bin counts for in any average, so that no speck or secreting cell sets one."""
        counts = np.concatenate([bins[bins > 0] for bins in self.bin_counts.values()]).astype(np.float64)
        counts.sort()
        cap = min(_CAP * _USUAL_DENSITY * BIN_MICRONS**2, counts[-1 - min(_SPECK_BINS, len(counts) // 10)])
        for _ in range(_CAP_ROUNDS):
            running = np.cumsum(np.minimum(counts, cap))
            cap = _CAP * counts[np.searchsorted(running, running[-1] / 2)]
        return float(cap)

    @cached_property
    def pitch(self) -> float:
        """The distance in µm between the bins of a binned slide, and else 0."""
        return pitch_of(self.sample["coords"])

    def crowding(self) -> float:
        """Molecules per µm² around the average molecule, which empty space does not dilute."""
        counts = np.minimum(np.array(list(self.bin_counts.values()), np.float64), self.bin_cap)
        return float((counts**2).sum() / counts.sum() / BIN_MICRONS**2)

    def boxes(self) -> list[Box]:
        """Squares that hold each molecule exactly once. They depend on the molecules alone."""
        side = SHARD_MICRONS
        return [(x * side, y * side, (x + 1) * side, (y + 1) * side) for y, x in self._shards]

    def around(self, box: Box, halo: float = 0.0, *, lasting: bool = False) -> Delayed | None:
        """A task that gives the `Neighborhood` of a box, or None if no molecule can be near.

        A `lasting` task still works once the cluster that sorted the molecules has closed.
        """
        shards = self._lasting if lasting else self._shards
        near = [shards[key] for key in itertools.product(*_squares(box, SHARD_MICRONS, halo)) if key in shards]
        return task(_neighborhood, *near) if near else None

    def _reach(self, box: Box) -> bool:
        """Whether any bin that the box touches has a molecule."""
        for key in self.bin_counts.keys() & itertools.product(*_squares(box, SHARD_MICRONS)):
            bins = zip(_squares(box, BIN_MICRONS), np.multiply(key, BINS_PER_SIDE), strict=True)
            if self.bin_counts[key][tuple(slice(max(one.start - at, 0), one.stop - at) for one, at in bins)].any():
                return True
        return False

    def map_windows(
        self,
        function: Callable[..., Any],
        grid: Grid,
        *inputs: Any,
        halo: int,
        description: str | None,
        windows: Sequence[Window] | None = None,
        **constants: Any,
    ) -> Iterator[tuple[Window, Any]]:
        """Yield ``function(neighborhood, *inputs, window, grid, **constants)`` for each tile near molecules."""
        tasks = {}
        for window in grid.whole.split(settings.tile_size) if windows is None else windows:
            if self._reach(box := grid.box(window.grown(halo))):
                tasks[window] = task(function, self.around(box), *inputs, window=window, grid=grid, **constants)
        return zip(tasks, run(list(tasks.values()), description), strict=True)

    def fill(
        self, rasters: Sequence[np.ndarray], function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> None:
        """Like `map_windows`, for a function that returns a window of each of the `rasters`."""
        target = _Rasters(rasters)
        for window, parts in self.map_windows(_filled, *arguments, compute=function, target=target, **options):
            if parts is not None:
                target.write(window, parts)


class _Rasters:
    """Threads write their windows straight in. A copy in another process has no arrays, and hands them back."""

    def __init__(self, arrays: Sequence[np.ndarray] | None) -> None:
        self.arrays = arrays

    def __reduce__(self) -> tuple:
        return _Rasters, (None,)

    def write(self, window: Window, parts: Sequence[np.ndarray]) -> Sequence[np.ndarray] | None:
        if self.arrays is None:
            return parts
        for array, part in zip(self.arrays, parts, strict=True):
            write_filled(array, window.slices, part)
        return None


def _filled(*inputs: Any, compute: Callable[..., Any], target: _Rasters, window: Window, **constants: Any) -> Any:
    parts = compute(*inputs, window=window, **constants)
    return target.write(window, parts if isinstance(parts, tuple) else (parts,))


def tile_rows(
    batches: Sequence[Delayed], genes: Sequence[str] | None, check: Callable[[list[BatchSummary]], None]
) -> Tiles:
    """Sort batches of `Rows` into shards.

    `check` sees the batches' summaries before the costly half starts, and must refuse an input with no used row.
    """
    release_freed()
    pieces_spool = Spool()
    splitting = [task(_split, batch, spool=pieces_spool) for batch in batches]
    splits, summaries = keep_and_report(splitting, "Reading molecules")
    check(summaries)
    bounds = np.array([summary.bounds for summary in summaries if summary.bounds is not None])
    check_extent(bounds[:, 0].min(axis=0), bounds[:, 1].max(axis=0))

    if genes is None:
        genes = sorted({name for one in summaries for name in itertools.compress(one.names, one.totals)})
    offsets = np.cumsum([0] + [summary.n_rows for summary in summaries]).tolist()
    if len(genes) > MAX_GENES or offsets[-1] > MAX_ROWS:
        raise ValueError(
            f"{len(genes):,} genes in {offsets[-1]:,} rows is past the limit of {MAX_GENES:,} genes and {MAX_ROWS:,} "
            "rows. Check that the gene column holds gene names, or analyse the slide in parts."
        )
    recodings = [positions_in(genes, one.names).clip(0).astype(np.uint16) for one in summaries]
    gene_totals = np.zeros(len(genes))
    sizes: Counter = Counter()
    for summary, recoding in zip(summaries, recodings, strict=True):
        gene_totals += np.bincount(recoding, summary.totals, len(genes))
        sizes.update(summary.shard_sizes)

    strays = _strays(sizes)
    keys = sorted(sizes.keys() - strays)
    if len(keys) > MAX_SHARDS:
        raise ValueError(
            f"The molecules are spread over {len(keys) * SHARD_MICRONS**2 / 1e6:,.0f} mm², past the limit of "
            f"{MAX_SHARDS * SHARD_MICRONS**2 / 1e6:,.0f} mm². If the coordinates are not µm, pass `microns_per_unit`."
        )

    step, shards_spool = 1 + sizes.total() // _SAMPLE_ROWS, Spool(total=_LEAST_ROW_BYTES * sizes.total())

    def merged(key: ShardKey, splits: list[Delayed]) -> Delayed:
        sources = [index for index, summary in enumerate(summaries) if key in summary.shard_sizes]
        pieces = [task(_piece, splits[index], key=key) for index in sources]
        own = {"recodings": [recodings[index] for index in sources], "offsets": [offsets[index] for index in sources]}
        return task(_merge, *pieces, key=key, step=step, spool=shards_spool, **own)

    shards, reports = keep_and_report([merged(key, splits) for key in keys], "Sorting molecules")
    lasting = [merged(key, splitting) for key in keys] if active_client() else shards
    shard_bounds, checksums, bin_counts, samples = zip(*reports, strict=True)
    del splits
    if offsets[-1] > _MANY_ROWS:
        release_freed()
    return Tiles(
        genes=list(genes),
        gene_totals=gene_totals,
        low=np.min([low for low, _ in shard_bounds], axis=0),
        high=np.max([high for _, high in shard_bounds], axis=0),
        bin_counts=dict(zip(keys, bin_counts, strict=True)),
        sample={name: np.concatenate([one[name] for one in samples]) for name in samples[0]},
        n_strays=sum(sizes[key] for key in strays),
        batches=summaries,
        fingerprint=hashlib.sha1(repr((list(genes), keys, checksums)).encode()).hexdigest()[:16],
        _shards=dict(zip(keys, shards, strict=True)),
        _lasting=dict(zip(keys, lasting, strict=True)),
    )
