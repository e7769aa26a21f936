"""One partition of a points element, read as molecules."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from spotfield._core.molecules.scales import Clues, PairCounts, sample_of
from spotfield._core.molecules.vendors import LOW_QUALITY, MIN_QV, clean_name, is_control
from spotfield._core.molecules.vendors import as_text as as_text
from spotfield._elements.points.columns import Roles

_STEPS = 1000


def _numbers(column: pd.Series) -> np.ndarray:
    plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub"
    return column.to_numpy() if plain else column.to_numpy(np.float64, na_value=np.nan)


class Batch:
    """Consecutive rows of a points element. Every array has one entry for each row, used or not."""

    def __init__(
        self, frame: pd.DataFrame, *, key: str, roles: Roles, matrix: np.ndarray, ndim: int, genes: Sequence | None
    ) -> None:
        self.frame = frame
        self.key = key
        #: The whole partition, if these rows are only a part of it.
        self.partition: Batch | None = None
        self._roles, self._matrix, self._ndim, self._genes = roles, matrix, ndim, genes

    def _column(self, role: str) -> np.ndarray:
        try:
            return _numbers(self.frame[self._roles[role]])
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The column {self._roles[role]!r} of the points {self.key!r} must hold numbers ({error}). "
                "Convert it, or rename it if it means something else."
            ) from None

    @cached_property
    def _axes(self) -> list[np.ndarray]:
        return [self._column(axis) for axis in "xyz"[: self._ndim]]

    @cached_property
    def coords(self) -> np.ndarray:
        """Positions in µm: x, y(, z)."""
        coords = np.empty((len(self.frame), self._ndim))
        for axis, weights in enumerate(self._matrix[: self._ndim]):
            np.multiply(self._axes[axis], weights[axis], out=coords[:, axis], dtype=np.float64)
            for other in np.flatnonzero(weights[: self._ndim]):
                if other != axis:
                    coords[:, axis] += weights[other] * self._axes[other].astype(np.float64)
            if weights[3]:
                coords[:, axis] += weights[3]
        return coords

    @cached_property
    def _features(self) -> pd.Categorical:
        return self.frame[self._roles["gene"]].astype("category").array

    @property
    def codes(self) -> np.ndarray:
        """Positions in `names`, -1 for no gene. They differ between batches."""
        return self._features.codes

    @cached_property
    def names(self) -> list[str]:
        return [clean_name(name) for name in self._features.categories.tolist()]

    @cached_property
    def counts(self) -> np.ndarray | None:
        """How many molecules each row stands for, if the table says."""
        return self._column("count").astype(np.float32) if "count" in self._roles else None

    @cached_property
    def _screened(self) -> tuple[np.ndarray, dict[str, int]]:
        failing = {"without a coordinate": ~np.logical_and.reduce([np.isfinite(axis) for axis in self._axes])}
        by_name = {"without a gene": [not name for name in self.names]}
        if self._genes is None:
            by_name["control probes"] = [is_control(name) for name in self.names]
        else:
            wanted = set(self._genes)
            by_name["outside `genes`"] = [name not in wanted for name in self.names]
        for reason, flags in by_name.items():
            if any(flags):
                failing[reason] = np.array([*flags, False])[self.codes]
        failing["without a gene"] = (self.codes < 0) | failing.get("without a gene", False)
        if "is_gene" in self._roles and self._genes is None:
            failing["control probes"] = (self._column("is_gene") == 0) | failing.get("control probes", False)
        is_unmarked: np.ndarray | bool = True
        if LOW_QUALITY in self._roles:
            marks = self._column(LOW_QUALITY)
            failing["of low quality"], is_unmarked = marks > 0, np.isnan(marks)
        if "qv" in self._roles:
            failing[f"under qv {MIN_QV}"] = (self._column("qv") < MIN_QV) & is_unmarked
        if self.counts is not None:
            failing["without a count"] = ~(self.counts > 0)
        used = np.ones(len(self.frame), bool)
        left_out = {}
        for reason, fails in failing.items():
            if n_failing := int(np.count_nonzero(fails & used)):
                left_out[reason] = n_failing
                used &= ~fails
        return used, left_out

    @property
    def used(self) -> np.ndarray:
        """False for controls, low quality, and rows with no gene or coordinate."""
        return self._screened[0]

    @property
    def left_out(self) -> dict[str, int]:
        """How many rows are not used, by reason."""
        return self._screened[1]

    def checksum(self) -> int:
        """Of the coordinates in their order, to tell whether results that were kept by row still fit."""
        return sum(zlib.crc32(np.ascontiguousarray(axis).data) for axis in self._axes)

    def clues(self, *, with_pairs: bool) -> Clues:
        """What the points' own coordinates tell of their units."""
        clues, whole = Clues.of(self._axes, None), self.partition or self
        return (
            replace(clues, pairs=PairCounts.count(whole._axes[0], whole._axes[1], whole.codes)) if with_pairs else clues
        )

    def marks(self) -> np.ndarray:
        """For one row in 32, chosen by its place: x, y, whether it is nuclear or -1, and its field of view."""
        if not {"nuclear", "field"} & self._roles.keys():
            return np.empty((0, 4), np.float32)
        rows = np.flatnonzero(self.used & (np.nan_to_num(self.coords[:, :2] @ (977.3, 631.7)) % 1 < 1 / 32))
        marks = np.column_stack([self.coords[rows, :2], np.full((len(rows), 2), -1)]).astype(np.float32)
        for column, role in (2, "nuclear"), (3, "field"):
            if role in self._roles:
                codes, values = pd.factorize(self.frame[self._roles[role]].iloc[rows], use_na_sentinel=False)
                words = [as_text(value).lower().removesuffix(".0") for value in values]
                numbers = [
                    word in ("1", "true", "nuclear") if column == 2 else zlib.crc32(word.encode()) >> 8
                    for word in words
                ]
                marks[:, column] = np.array(numbers)[codes]
        return marks

    def places_by_sample(self) -> pd.DataFrame:
        """x, y and sample of some rows, if a column names samples and they could be laid over each other."""
        if "sample" not in self._roles or self._ndim == 3:
            return pd.DataFrame()
        rows = np.flatnonzero(self.used)[:: 1 + len(self.frame) // _STEPS]
        return pd.DataFrame(self.coords[rows], self.frame[self._roles["sample"]].iloc[rows].astype(str))

    def count_sample(self) -> np.ndarray:
        return np.empty(0) if self.counts is None else sample_of(self.counts)

    def units_per_pixel(self) -> np.ndarray:
        """For some pairs of rows, their step in x over that in CosMx's pixels, which readers keep beside x."""
        if "pixel_x" not in self._roles:
            return np.empty(0)
        with np.errstate(all="ignore"):
            return sample_of(np.abs(np.diff(self._axes[0][:_STEPS]) / np.diff(self._column("pixel_x")[:_STEPS])))
