"""Points elements as one slide of molecules in µm."""

import itertools
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.base import tokenize
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from spatialdata import SpatialData

from spotfield._core.molecules.scales import BATCHES_WITH_PAIRS, Clues
from spotfield._core.molecules.shards import Columns
from spotfield._core.molecules.tiles import BatchSummary, Rows, Tiles, tile_rows
from spotfield._core.molecules.vendors import clean_name, why_no_counts
from spotfield._core.runtime.checks import check_choice, listed
from spotfield._core.runtime.tasks import active_client, task
from spotfield._elements.points import units
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.columns import JointColumns, Roles, roles_of
from spotfield._elements.store.backing import file_state, points_files
from spotfield._elements.store.frame import Frame, flattened, matrices, shared_system
from spotfield._elements.store.keys import resolve_points
from spotfield._elements.store.notes import notes
from spotfield._settings import logger, settings

# The last slide's sorted molecules, kept while its points exist so that the next step need not sort them again.
# By slide and by the columns that they carry. Only a small slide is kept in several forms.
_latest: dict[tuple[str, str], Tiles] = {}
_SMALL_ROWS = 15_000_000
_PLAIN = "plain"  # the recipe of tiles with no further columns
_MOST_COMPARED = 1000  # values of a column that may name samples
_holding: ContextVar[str | None] = ContextVar("holding", default=None)


@contextmanager
def holding_tiles() -> Iterator[None]:
    """Keep every slide's sorted molecules during the block, not only the last one's."""
    token = _holding.set(_holding.get() or uuid.uuid4().hex)
    try:
        yield
    finally:
        _holding.reset(token)
        names = [] if _holding.get() else list(_latest)
        for name in names:
            if name[0] != names[-1][0]:
                _latest.pop(name, None)


def _is_small(tiles: Tiles) -> bool:
    return sum(batch.n_rows for batch in tiles.batches) <= _SMALL_ROWS


def _forget_all_but_small(slide: str) -> None:
    for name, tiles in list(_latest.items()):
        if name[0] != slide or not _is_small(tiles):
            _latest.pop(name, None)


def _state_of(points: dd.DataFrame) -> Any:
    """What changes if the rows may have. Rows that cannot be watched are trusted only within `holding_tiles`."""
    files = points_files(points)
    state = (_holding.get() or uuid.uuid4().hex) if files is None else [file_state(file) for file in files]
    return id(points), tokenize(points), state


def partitions(points: dd.DataFrame, columns: Sequence[str] | None = None) -> list[Delayed]:
    """The partitions of a points element, the same ones whichever columns are read."""
    if gone := [file for file in points_files(points) or () if not file.exists()]:
        raise ValueError(f"The points are read from {gone[0]}, which is gone. Put it back, or read them again.")
    with dask.config.set({"optimization.tune.active": False}):
        return (points if columns is None else points[list(columns)]).to_delayed()


def _batch(
    frame: pd.DataFrame, part: int, n_parts: int, roles: Roles, joint: JointColumns | None, **options: Any
) -> Batch:
    if joint is not None:
        frame, roles = joint.conformed(frame, roles), joint.roles
    rows = frame.iloc[len(frame) * part // n_parts : len(frame) * (part + 1) // n_parts]
    batch = Batch(rows, roles=roles, **options)
    if n_parts > 1:
        batch.partition = Batch(frame, roles=roles, **options)
    return batch


def _rows(batch: Batch, *inputs: Any, extra: Callable[..., Columns] | None, weighted: bool, with_pairs: bool) -> Rows:
    columns = {} if extra is None else extra(batch, *inputs)
    if weighted:
        columns["count"] = np.ones(len(batch.frame), np.float32) if batch.counts is None else batch.counts
    noted: dict[str, Any] = {
        "key": batch.key,
        "left_out": batch.left_out,
        "clues": batch.clues(with_pairs=with_pairs),
        "units_per_pixel": batch.units_per_pixel(),
        "counts": batch.count_sample(),
        "marks": batch.marks(),
        "samples": batch.places_by_sample(),
    }
    if extra is not None:
        columns["row"] = np.arange(len(batch.frame), dtype=np.uint32)
        noted["checksum"] = batch.checksum()
    return Rows(batch.coords, batch.codes, batch.names, batch.used, columns, noted)


class Slide:
    """One points element, or several that are pieces of one slide. Making one reads no molecule."""

    def __init__(
        self,
        sdata: SpatialData,
        points_key: str | Sequence[str] | None = None,
        *,
        ndim: int = 2,
        microns_per_unit: float | Sequence[float] | None = None,
        genes: Sequence[str] | None = None,
    ) -> None:
        check_choice("ndim", ndim, (2, 3))
        self.keys = resolve_points(sdata, points_key)
        self.points: dict[str, dd.DataFrame] = {key: sdata.points[key] for key in self.keys}
        self.roles = {key: roles_of(points, key) for key, points in self.points.items()}
        self.gene_columns = {key: roles["gene"] for key, roles in self.roles.items()}
        #: For each element, its columns for x, y and, if it has one, z.
        self.axes = {key: [roles[axis] for axis in "xyz" if axis in roles] for key, roles in self.roles.items()}
        self._from_files = set(notes(sdata, "files"))
        self.ndim = ndim
        self.genes = None if genes is None else list(dict.fromkeys(map(clean_name, np.atleast_1d(genes).tolist())))
        if ndim == 3 and (flat := [key for key, axes in self.axes.items() if len(axes) < 3]):
            raise ValueError(f"`ndim=3` needs a z coordinate, and the points {listed(flat)} have none. Use `ndim=2`.")
        self.units = units.resolve(sdata, self.keys, microns_per_unit, ndim)
        #: For each element, the matrix from its own coordinates to µm.
        self.placements = self._place()
        systems = set.intersection(*(set(matrices(points)) for points in self.points.values()))
        first = Frame.of(self.points[self.keys[0]], self.placements[self.keys[0]])
        self.frame = Frame({system: matrix for system, matrix in first.to_systems.items() if system in systems})

    def _place(self) -> dict[str, np.ndarray]:
        scale = np.diag([*self.units.scale, 1.0])
        to_systems = {key: matrices(points) for key, points in self.points.items()}
        if (system := shared_system(*to_systems.values())) is None:
            raise ValueError(
                f"The points {listed(self.keys)} share no coordinate system, so they cannot be placed on one slide. "
                "If they are separate samples, use `tl.ssam(samples=...)`."
            )
        placed = {key: one[system] if self.ndim == 3 else flattened(one[system]) for key, one in to_systems.items()}
        first, *others = self.keys
        return {first: scale} | {key: scale @ np.linalg.solve(placed[first], placed[key]) for key in others}

    @cached_property
    def _joint(self) -> JointColumns:
        return JointColumns.of(self.points, self.roles)

    @property
    def empty_frame(self) -> pd.DataFrame:
        """The columns and dtypes of ``batches(None)``."""
        first = self.keys[0]
        return self._joint.conformed(dd.utils.make_meta(self.points[first]), self.roles[first])

    def batches(self, columns: Sequence[str] | None = (), n_parts: int = 1) -> list[Delayed]:
        """A task for each partition, in input order, that gives its `Batch`.

        The batch's frame also has those of `columns` that exist, or with None every column of every piece.
        """
        tasks = []
        joint = self._joint if columns is None and len(self.keys) > 1 else None
        for key, points in self.points.items():
            roles = self.roles[key]
            wanted = {*(name for role, name in roles.items() if role != "z" or self.ndim == 3), *(columns or ())}
            read = None if columns is None else [column for column in points.columns if column in wanted]
            options = {"roles": roles, "joint": joint, "matrix": self.placements[key], "genes": self.genes}
            for frame, part in itertools.product(partitions(points, read), range(n_parts)):
                tasks.append(task(_batch, frame, part=part, n_parts=n_parts, key=key, ndim=self.ndim, **options))
        return tasks

    def tiles(self) -> Tiles:
        """The used molecules, sorted by place."""
        return self._sorted

    @cached_property
    def _sorted(self) -> Tiles:
        return self._once(_PLAIN, lambda: self._tile(self.batches(n_parts=self._parts_for_all_cores())))

    def tiles_with(
        self, extra: Callable[..., Columns], *inputs: Any, columns: Sequence[str] = (), recipe: Any = None
    ) -> Tiles:
        """The used molecules with more columns: those of ``extra(batch, *inputs)``, and `row`.

        `row` numbers all input rows from 0. `Tiles.batches` has one entry for each partition. Given a `recipe` that
        tells these columns from any others, later steps can use the same tiles.
        """
        return self._once(recipe, lambda: self._tile(self.batches(columns), extra, inputs))

    def _once(self, recipe: Any, sort: Callable[[], Tiles]) -> Tiles:
        """Tiles with no `recipe` are never kept."""
        rows = [(_state_of(one), self.roles[key], self.placements[key].tolist()) for key, one in self.points.items()]
        client = getattr(active_client(), "id", None)
        name = repr((rows, self.units, self.ndim, self.genes, client, settings.memory_budget)), repr(recipe)
        if (tiles := _latest.get(name)) is not None:
            return tiles
        if not _holding.get():
            _forget_all_but_small(name[0])
        tiles = sort()
        if recipe == _PLAIN or (recipe is not None and _is_small(tiles)):
            _latest[name] = tiles
            for points in self.points.values():
                weakref.finalize(points, _latest.pop, name, None)
        return tiles

    def _parts_for_all_cores(self) -> int:
        n_partitions = sum(points.npartitions for points in self.points.values())
        return 1 if active_client() else -(-CPU_COUNT // n_partitions)

    def _tile(self, batches: list[Delayed], extra: Callable[..., Columns] | None = None, inputs: tuple = ()) -> Tiles:
        weighted = any("count" in roles for roles in self.roles.values())
        # Pairs are counted in whole partitions, so that the number of cores has no say in a refusal.
        n_parts = len(batches) // sum(points.npartitions for points in self.points.values())
        with_pairs = () if self.units.stated else range(0, BATCHES_WITH_PAIRS * n_parts, n_parts)
        rows = [
            task(_rows, batch, *inputs, extra=extra, weighted=weighted, with_pairs=index in with_pairs)
            for index, batch in enumerate(batches)
        ]
        tiles = tile_rows(rows, self.genes, self._check)
        if absent := [gene for gene, total in zip(tiles.genes, tiles.gene_totals, strict=True) if not total]:
            raise ValueError(f"The points have no molecule of {listed(absent)}. Take those names out of `genes`.")
        extent = " × ".join(f"{side:,.0f}" for side in tiles.high - tiles.low)
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in left_out(tiles).items())
        logger.info(
            f"{listed(self.keys, 3)}: {tiles.n_molecules:,} molecules of {len(tiles.genes):,} genes on "
            f"{extent} µm" + (f"; left out {dropped}" if dropped else "")
        )
        return tiles

    def _check(self, summaries: list[BatchSummary]) -> None:
        filled = [summary for summary in summaries if summary.bounds is not None]
        if not filled:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in _left_out(summaries).items())
            raise ValueError(
                f"The points {listed(self.keys)} have no molecule to analyse ({reasons or 'no rows'}). "
                "Check the gene column and any `genes` that you passed."
            )
        boxes: dict[str, np.ndarray] = {}
        for summary in filled:
            low, high = boxes.get(summary.notes["key"], summary.bounds)
            boxes[summary.notes["key"]] = np.array(
                [np.minimum(low, summary.bounds[0]), np.maximum(high, summary.bounds[1])]
            )
        corners = np.array(list(boxes.values()))[:, :, :2]
        self.units.check(
            Clues.joined([summary.notes["clues"] for summary in filled]),
            np.concatenate([summary.notes["units_per_pixel"] for summary in filled]),
        )
        for key in boxes.keys() - self._from_files:
            counts = np.concatenate([summary.notes["counts"] for summary in filled if summary.notes["key"] == key])
            if len(counts) and (reason := why_no_counts(self.roles[key]["count"], counts)):
                raise ValueError(
                    f"In the points {key!r}, {reason}. If it does, rename it 'UMICount'; if not, drop it or give it "
                    "another name."
                )
        if pair := _overlapping(list(boxes), corners[:, 0], corners[:, 1]):
            raise ValueError(
                f"The points {listed(pair)} largely overlap, so they are not pieces of one slide. If they are "
                "separate samples, use `tl.ssam(samples={name: points_key, ...})`."
            )
        places = pd.concat([summary.notes["samples"] for summary in filled]).groupby(level=0)
        if 1 < len(places) <= _MOST_COMPARED and (
            pair := _overlapping(list(places.groups), places.min().to_numpy(), places.max().to_numpy())
        ):
            column = next(roles["sample"] for roles in self.roles.values() if "sample" in roles)
            raise ValueError(
                f"The column {column!r} names samples that lie over each other, such as {listed(pair)}. Keep them "
                f"apart with `tl.ssam(samples={column!r})`, or for the command `sample_column`. If they are one "
                "tissue, rename that column."
            )


def _left_out(summaries: Sequence[BatchSummary]) -> Counter:
    return sum((Counter(summary.notes["left_out"]) for summary in summaries), Counter())


def left_out(tiles: Tiles) -> dict[str, int]:
    """How many rows the analysis leaves out, by reason."""
    return dict(_left_out(tiles.batches) + Counter({"far from the tissue": tiles.n_strays}))


def _overlapping(names: list[str], low: np.ndarray, high: np.ndarray) -> list[str]:
    """Two of some boxes that largely overlap, or none."""
    shared = np.clip(np.minimum(high[:, None], high) - np.maximum(low[:, None], low), 0, None).prod(axis=2)
    areas = (high - low).prod(axis=1)
    pairs = np.argwhere(np.triu(shared > 0.5 * np.sqrt(areas[:, None] * areas), 1))
    return [names[index] for index in pairs[:1].ravel()]
