"""Kernel regression of per-gene parameters on abundance, as sctransform regularises them."""

import numpy as np
from numpy.polynomial.hermite_e import hermeval

# A normal kernel whose quartiles lie at ± a quarter of the bandwidth has this standard deviation.
_SD_PER_BANDWIDTH = 0.25 / 0.67449
_MAD_TO_SD = 1.4826


def sheather_jones(x: np.ndarray) -> float:
    """The solve-the-equation bandwidth of Sheather and Jones (1991), for values that are not all equal."""
    n = len(x)
    quartiles = np.percentile(x, [25, 75])
    scale = min(x.std(ddof=1), (quartiles[1] - quartiles[0]) / 1.349) or x.std(ddof=1)
    histogram, edges = np.histogram(x, 1000)
    pairs = np.correlate(histogram, histogram, "full")
    gaps = np.arange(1 - len(histogram), len(histogram)) * (edges[1] - edges[0])

    def roughness(order: int, width: float) -> float:
        u = gaps / width
        derivative = hermeval(u, [0] * order + [1]) * np.exp(-u * u / 2) / np.sqrt(2 * np.pi)
        return abs((pairs * derivative).sum()) / (n * (n - 1) * width ** (order + 1))

    ratio = roughness(4, 1.24 * scale * n ** (-1 / 7)) / roughness(6, 1.23 * scale * n ** (-1 / 9))
    bandwidth = 1.144 * scale * n**-0.2
    for _ in range(30):
        pilot = 1.357 * ratio ** (1 / 7) * bandwidth ** (5 / 7)
        bandwidth = (2 * np.sqrt(np.pi) * n * roughness(4, pilot)) ** -0.2
    return float(bandwidth)


def binned_outliers(x: np.ndarray, values: np.ndarray, threshold: float = 10.0) -> np.ndarray:
    """Rows of ``values`` that lie far from those of a similar ``x`` in any column, under two staggered binnings."""
    width = np.ptp(x) * sheather_jones(x) / 2
    scores = np.zeros((2, *values.shape))
    for score, shift in zip(scores, (0.0, 0.5), strict=True):
        bins = np.floor((x - x.min()) / width + shift)
        for members in (bins == b for b in np.unique(bins)):
            deviation = np.abs(values[members] - np.median(values[members], axis=0))
            score[members] = deviation / (_MAD_TO_SD * np.median(deviation, axis=0) + np.finfo(float).eps)
    return (scores.min(axis=0) > threshold).any(axis=1)


def kernel_regression(x: np.ndarray, values: np.ndarray, at: np.ndarray, bandwidth: float) -> np.ndarray:
    """Normal-kernel averages of the rows of ``values``, held constant beyond the range of ``x``."""
    at = np.clip(at, x.min(), x.max())
    smooth = np.empty((len(at), values.shape[1]))
    for start in range(0, len(at), 256):
        exponent = -0.5 * ((at[start : start + 256, None] - x) / (_SD_PER_BANDWIDTH * bandwidth)) ** 2
        weights = np.exp(exponent - exponent.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        smooth[start : start + 256] = np.einsum("ij,kj->ik", weights, values.T.copy())
    return smooth
