"""One partition of a points element, read as molecules."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from spotfield._core.molecules.scales import is_whole, sample_of
from spotfield._core.molecules.vendors import COUNT_COLUMNS, MIN_QV, find_column, is_control

FILTER_COLUMNS = ("qv", "is_gene")


def as_text(value: Any) -> str:
    """A gene name or an id as text; older Xenium files hold bytes."""
    return value.decode() if isinstance(value, bytes) else str(value)


def _numbers(column: pd.Series) -> np.ndarray:
    plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub"
    return column.to_numpy() if plain else column.to_numpy(np.float64, na_value=np.nan)


class Batch:
    """Consecutive rows of a points element. Every array has one entry for each row, used or not."""

    def __init__(
        self, frame: pd.DataFrame, *, key: str, gene_column: str, matrix: np.ndarray, ndim: int, genes: Sequence | None
    ) -> None:
        self.frame = frame
        self.key = key
        self._gene_column, self._matrix, self._ndim, self._genes = gene_column, matrix, ndim, genes

    @cached_property
    def _axes(self) -> list[np.ndarray]:
        return [_numbers(self.frame[axis]) for axis in "xyz"[: self._ndim]]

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
        return self.frame[self._gene_column].astype("category").array

    @property
    def codes(self) -> np.ndarray:
        """Positions in `names`, -1 for no gene. They differ between batches."""
        return self._features.codes

    @cached_property
    def names(self) -> list[str]:
        return [as_text(name) for name in self._features.categories.tolist()]

    @cached_property
    def counts(self) -> np.ndarray | None:
        """How many molecules each row stands for, if the table says."""
        column = find_column(self.frame.columns, COUNT_COLUMNS)
        return None if column is None else _numbers(self.frame[column]).astype(np.float32)

    @cached_property
    def _screened(self) -> tuple[np.ndarray, dict[str, int]]:
        failing = {"without a coordinate": ~np.logical_and.reduce([np.isfinite(axis) for axis in self._axes])}
        by_name = {"without a gene": [not name.strip() for name in self.names]}
        if self._genes is None:
            by_name["control probes"] = [is_control(name) for name in self.names]
        else:
            wanted = set(self._genes)
            by_name["outside `genes`"] = [name not in wanted for name in self.names]
        for reason, flags in by_name.items():
            if any(flags):
                failing[reason] = np.array([*flags, False])[self.codes]
        failing["without a gene"] = (self.codes < 0) | failing.get("without a gene", False)
        if "is_gene" in self.frame and self._genes is None:
            failing["control probes"] = (_numbers(self.frame["is_gene"]) == 0) | failing.get("control probes", False)
        if "qv" in self.frame:
            failing[f"under qv {MIN_QV}"] = _numbers(self.frame["qv"]) < MIN_QV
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

    def whole_axes(self) -> str:
        """The axes on which every coordinate is a whole number."""
        return "".join(axis for axis, values in zip("xyz", self._axes, strict=False) if is_whole(values))

    def checksum(self) -> int:
        """Of the coordinates in their order, to tell whether results that were kept by row still fit."""
        return sum(zlib.crc32(np.ascontiguousarray(axis).data) for axis in self._axes)

    def samples(self) -> list[np.ndarray]:
        """Some values of x and of y, in µm."""
        return [sample_of(self.coords[:, axis]) for axis in range(2)]
