"""Variance stabilisation of counts: sctransform (Hafemeister and Satija 2019) and the shifted logarithm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from scipy import sparse, special

from spotfield._core.vectors.kernel_regression import binned_outliers, kernel_regression, sheather_jones

Method = Literal["sctransform", "log"]

_MAX_ROWS = 10_000
_MAX_GENES = 2_000
# A gene's own regression counts only if this many rows hold it, and a trend needs this many such genes.
_MIN_DETECTED = 5
_MIN_GENES = 12
_MIN_ROWS = 30
_DETECTION_LIMIT = 0.01
_BANDWIDTH_FACTOR = 3.0
_THETA_RANGE = (1e-7, 1e6)
_PLAIN_THETA = 100.0
_BLOCK_VALUES = 1 << 17


@dataclass(frozen=True, eq=False)
class Normalization:
    """A fitted normalisation, which applies to any vector over the same genes.

    ``"sctransform"`` gives ``(x - mu) / sqrt(mu + mu² / theta)``, cut at ``±clip``, with
    ``mu = exp(intercept + slope * log10(total))``. ``"log"`` gives ``log1p(x / total * target)``.
    Under either, ``target`` is the median total of the fitted rows, and ``shares`` each gene's part of their sum.
    """

    method: Method
    intercept: np.ndarray
    slope: np.ndarray
    theta: np.ndarray
    clip: float
    target: float
    shares: np.ndarray

    def apply(self, counts: Any, totals: np.ndarray | None = None) -> np.ndarray:
        """Normalise sparse or dense rows to dense float32; a row whose total is zero becomes zeros."""
        counts = sparse.csr_array(counts) if sparse.issparse(counts) else np.asarray(counts)
        totals = _row_totals(counts) if totals is None else np.asarray(totals)
        normalized = np.empty(counts.shape, np.float32)
        step = max(1, _BLOCK_VALUES // max(1, counts.shape[1]))
        for start in range(0, len(normalized), step):
            rows = slice(start, start + step)
            block = normalized[rows]
            block[:] = counts[rows].toarray() if sparse.issparse(counts) else counts[rows]
            filled = totals[rows] > 0
            self._transform(block, np.where(filled, totals[rows], 1).astype(np.float32)[:, None])
            block[~filled] = 0
        return normalized

    def apply_to_profiles(self, profiles: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Normalise mean profiles, whose columns are the genes at ``positions``, as vectors of typical depth."""
        vectors = np.zeros((len(profiles), len(self.shares)))
        vectors[:, positions] = profiles / profiles.sum(axis=1, keepdims=True) * self.shares[positions].sum()
        return self.apply(vectors * self.target, np.full(len(vectors), self.target))[:, positions]

    def _transform(self, block: np.ndarray, totals: np.ndarray) -> None:
        if self.method == "log":
            np.log1p(block / totals * np.float32(self.target), out=block)
            return
        log_mu = self.intercept.astype(np.float32) + self.slope.astype(np.float32) * np.log10(totals)
        mu = np.exp(log_mu.clip(-60, 30, out=log_mu), out=log_mu)
        block -= mu
        block /= np.sqrt(mu + mu * mu / self.theta.astype(np.float32))
        block.clip(-self.clip, self.clip, out=block)

    def to_dict(self) -> dict[str, Any]:
        """The fields, as values that AnnData can store."""
        return dict(vars(self))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of :meth:`to_dict`."""
        arrays = {name: np.asarray(stored[name], float) for name in ("intercept", "slope", "theta", "shares")}
        return cls(stored["method"], clip=float(stored["clip"]), target=float(stored["target"]), **arrays)


def fit_normalization(counts: Any, method: Method = "sctransform", rng: int | np.random.Generator = 0) -> Normalization:
    """Fit a normalisation to a bounded sample of the rows of ``counts``, which need not be whole numbers."""
    if method not in ("sctransform", "log"):
        raise ValueError(f"method must be 'sctransform' or 'log', not {method!r}.")
    rng = np.random.default_rng(rng)
    counts = sparse.csr_array(counts)
    if counts.nnz and not (counts.data.min() >= 0 and np.isfinite(counts.data.max())):
        raise ValueError("Normalisation needs raw counts, but there are negative, infinite or missing values.")
    totals = _row_totals(counts)
    rows = np.flatnonzero(totals > 0)
    if not len(rows):
        raise ValueError("There is nothing to normalise: every vector is zero.")
    if len(rows) > _MAX_ROWS:
        rows = np.sort(rng.choice(rows, _MAX_ROWS, replace=False))
    counts, totals = counts[rows], totals[rows]
    trend = _regularized_model(counts, totals, rng) if method == "sctransform" else None
    sums = np.bincount(counts.indices, counts.data, counts.shape[1])
    sums = np.maximum(sums, min(1.0, sums[sums > 0].min()))
    shares = sums / sums.sum()
    # Where the data are too few to show a trend, each gene is a fixed share of the total.
    plain = np.log(shares), np.full(len(shares), np.log(10)), np.full(len(shares), _PLAIN_THETA)
    clip = max(len(rows), _MIN_ROWS) ** 0.5
    return Normalization(method, *(trend or plain), clip, float(np.median(totals)), shares)


def _row_totals(counts: Any) -> np.ndarray:
    return np.asarray(counts.sum(axis=1), float).ravel()


def _regularized_model(
    counts: sparse.csr_array, totals: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Per-gene regressions smoothed over the genes' geometric means, or None if the data hold no such trend."""
    n_rows, n_genes = counts.shape
    depth = np.log10(totals)
    geometric_mean = np.expm1(np.bincount(counts.indices, np.log1p(counts.data), n_genes) / n_rows)
    abundance = np.log10(np.maximum(geometric_mean, 1e-30))
    detected = np.bincount(counts.indices[counts.data >= _DETECTION_LIMIT], minlength=n_genes)
    genes = np.flatnonzero(detected >= _MIN_DETECTED)
    if n_rows < _MIN_ROWS or len(genes) < _MIN_GENES or depth.std() < 0.02 or abundance[genes].std() < 1e-3:
        return None
    lowest = geometric_mean[genes].min()
    if len(genes) > _MAX_GENES:
        genes = genes[_spread_sample(abundance[genes], rng)]

    intercept, slope, theta = _regress(counts[:, genes], depth)
    fitted = np.column_stack([intercept, slope, np.log10(1 + geometric_mean[genes] / theta)])
    x = abundance[genes]
    usual = ~binned_outliers(x, fitted)
    if usual.sum() > 2 and np.ptp(x[usual]) > 0:
        x, fitted = x[usual], fitted[usual]
    smooth = kernel_regression(x, fitted, abundance, _BANDWIDTH_FACTOR * sheather_jones(x))
    theta = np.maximum(geometric_mean, lowest) / np.maximum(10 ** smooth[:, 2] - 1, 1e-12)
    return smooth[:, 0].copy(), smooth[:, 1].copy(), theta.clip(*_THETA_RANGE)


def _spread_sample(abundance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Positions of genes that cover the range of abundance evenly."""
    bins = np.digitize(abundance, np.histogram_bin_edges(abundance, 50)[1:-1])
    weights = 1 / np.bincount(bins)[bins]
    return np.sort(rng.choice(len(abundance), _MAX_GENES, replace=False, p=weights / weights.sum()))


def _interpolation(values: np.ndarray, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value, the node below it and the weight of the node above."""
    below = (np.searchsorted(nodes, values) - 1).clip(0, len(nodes) - 2)
    return below, (values - nodes[below]) / (nodes[below + 1] - nodes[below])


def _regress(counts: sparse.csr_array, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each gene's Poisson regression on depth, and the negative binomial's theta given that mean.

    The likelihoods are sums of smooth functions of the depth or of the count alone. Both are spread over a
    fixed set of nodes once, so an iteration costs the same for any number of rows.
    """
    n_rows = len(depth)
    nodes = np.linspace(depth.min(), depth.max(), 512)
    below, above = _interpolation(depth, nodes)
    spread = sparse.csr_array(
        (np.r_[1 - above, above], (np.r_[below, below + 1], np.tile(np.arange(n_rows), 2))), (len(nodes), n_rows)
    )
    rows, sums = spread.sum(axis=1), (spread @ counts).toarray().T

    centered = nodes - depth.mean()
    slope = _poisson_slope(centered, rows, (sums * centered).sum(axis=1) / sums.sum(axis=1))
    shape = np.exp(slope[:, None] * centered)
    level = sums.sum(axis=1) / (shape * rows).sum(axis=1)
    intercept = np.log(level) - slope * depth.mean()

    gene = counts.indices
    ratio = counts.data / np.exp(intercept[gene] + slope[gene] * np.repeat(depth, np.diff(counts.indptr)))
    moment_theta = n_rows / np.maximum(n_rows + np.bincount(gene, ratio * (ratio - 2)), 1e-12)
    return intercept, slope, _theta(counts, level[:, None] * shape, rows, sums, moment_theta)


def _poisson_slope(depth: np.ndarray, rows: np.ndarray, mean_depth: np.ndarray) -> np.ndarray:
    """The slopes at which the fitted counts have the same mean depth as each gene's observed ones."""
    slope = np.full(len(mean_depth), np.log(10))
    for _ in range(25):
        weights = rows * np.exp(slope[:, None] * depth)
        weights /= weights.sum(axis=1, keepdims=True)
        mean = (weights * depth).sum(axis=1)
        variance = (weights * depth**2).sum(axis=1) - mean**2
        step = ((mean_depth - mean) / np.maximum(variance, 1e-12)).clip(-1, 1)
        slope += step
        if np.abs(step).max() < 1e-6:
            break
    return slope


def _theta(
    counts: sparse.csr_array, mu: np.ndarray, rows: np.ndarray, sums: np.ndarray, theta: np.ndarray
) -> np.ndarray:
    """Newton's method on the likelihood from a first ``theta``, stopped where R's ``theta.ml`` stops."""
    n_genes = counts.shape[1]
    levels = np.expm1(np.linspace(0, np.sqrt(np.log1p(float(counts.data.max()))), 128) ** 2)
    below, above = _interpolation(counts.data, levels)
    cell = counts.indices.astype(np.int64) * len(levels) + below
    size = n_genes * len(levels)
    histogram = np.bincount(cell, 1 - above, size) + np.bincount(cell + 1, above, size)
    occupied = np.flatnonzero(histogram)
    gene, level = np.divmod(occupied, len(levels))
    weight, count = histogram[occupied], levels[level]
    n_stored = np.bincount(gene, weight, n_genes)

    moving = np.ones(n_genes, bool)
    for _ in range(9):
        theta = np.abs(theta).clip(*_THETA_RANGE)
        t, shifted = theta[:, None], theta[gene] + count
        score = np.bincount(gene, weight * special.digamma(shifted), n_genes) - n_stored * special.digamma(theta)
        score += ((rows * mu - sums) / (mu + t) - rows * np.log1p(mu / t)).sum(axis=1)
        information = n_stored * special.zeta(2, theta) - np.bincount(gene, weight * special.zeta(2, shifted), n_genes)
        information -= ((rows * mu * mu / t + sums) / (mu + t) ** 2).sum(axis=1)
        step = np.divide(score, information, out=np.zeros(n_genes), where=moving & (information != 0))
        theta = theta + step
        moving &= np.abs(step) > np.finfo(float).eps ** 0.25
    return np.abs(theta).clip(*_THETA_RANGE)
