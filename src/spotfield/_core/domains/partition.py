"""Tissue domains from class maps: the published clustering of windows, or the Potts model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from spotfield._core.domains.composition_bins import Bins, count_bins, paint, windows
from spotfield._core.domains.potts import fit_potts
from spotfield._core.runtime.memory import blank
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.vectors.groups import group_correlations, label_sums, merge_greedily

_PAPER_FIRST_DOMAINS = 15
# Ward linkage is quadratic, so beyond this many windows it sees a sample.
_MAX_LINKED = 2000


@dataclass(frozen=True)
class DomainOptions:
    """How to find domains; lengths are in µm."""

    flavor: Literal["refined", "paper"]
    radius: float
    step: float
    n_domains: int | None
    merge_above: float | None
    merge_touching_above: float | None
    cells_only: bool


def find_domains(
    maps: Sequence[np.ndarray],
    pixel_sizes: Sequence[tuple[float, ...]],
    n_types: int,
    options: DomainOptions,
    seed: int,
) -> tuple[list[np.ndarray], np.ndarray]:
    """Learn one set of domains for some maps, in each of which at least one pixel has a type (from 1).

    Returns each map's domains, numbered from 1 by falling area of cells, and the pixels of each map, domain and
    class, with background as the first class.
    """
    binned = [count_bins(one, n_types, size, options.step) for one, size in zip(maps, pixel_sizes, strict=True)]
    if options.flavor != "paper":
        binned = [bins.without_debris(options.radius / 5, options.radius / 2) for bins in binned]
    binned = [bins.closed(options.radius / 2) for bins in binned]
    rng = np.random.default_rng(seed)
    with serial_blas():
        if options.flavor == "paper":
            scores = None
            labels, profiles = _link_windows(binned, options.radius, options.n_domains or _PAPER_FIRST_DOMAINS, rng)
        else:
            scores = fit_potts(binned, options.radius, options.n_domains, rng)
            labels = scores.argmax(axis=1)
            profiles = _cells_by_domain(binned, labels)
    groups = _merge_similar(profiles, _touching(binned, labels), options)
    labels = groups[labels]
    if scores is not None:
        scores = np.stack([scores[:, groups == group].max(axis=1) for group in range(groups.max() + 1)], axis=1)

    painted, overlaps = [], np.zeros((len(maps), labels.max() + 2, n_types + 1), np.int64)
    for index, (bins, classes, rows) in enumerate(zip(binned, maps, _row_ranges(binned), strict=True)):
        own_scores = None if scores is None else scores[rows]
        domains, overlap = paint(bins, labels[rows], own_scores, classes, cells_only=options.cells_only)
        painted.append(domains)
        overlaps[index, : len(overlap)] = overlap
    areas = overlaps[:, 1:, 1:].sum(axis=(0, 2))
    order = 1 + np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]
    numbers = np.zeros(len(areas) + 1, np.uint8 if len(order) < 256 else np.uint16)
    numbers[order] = np.arange(1, len(order) + 1)
    return [renumber(domains, numbers) for domains in painted], overlaps[:, order]


def renumber(labels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """``numbers[labels]`` in parts: indexing at once would take eight bytes a pixel and touch empty space."""
    result = blank(labels.shape, numbers.dtype)
    old, new = labels.reshape(-1), result.reshape(-1)
    for start in range(0, len(old), 2**18):
        part = old[start : start + 2**18]
        if part.any():
            numbers.take(part, out=new[start : start + 2**18])
    return result


def _row_ranges(binned: Sequence[Bins]) -> list[slice]:
    stops = np.cumsum([len(bins) for bins in binned])
    return [slice(stop - len(bins), stop) for bins, stop in zip(binned, stops, strict=True)]


def _link_windows(
    binned: Sequence[Bins], radius: float, n_clusters: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Ward linkage of the windows' proportions. Returns their clusters, and each cluster's summed proportions."""
    from scipy.cluster.hierarchy import fcluster, linkage

    ranges = _row_ranges(binned)
    linked = np.zeros(ranges[-1].stop, bool)
    linked[rng.permutation(len(linked))[:_MAX_LINKED]] = True
    sample = np.vstack(
        [
            counts / counts.sum(axis=1, keepdims=True)
            for bins, rows in zip(binned, ranges, strict=True)
            for _, counts in windows(bins, radius, np.flatnonzero(linked[rows]))
        ]
    )
    clusters = np.zeros(len(sample), int)
    if np.ptp(sample, axis=0).any():
        clusters = fcluster(linkage(sample, "ward"), n_clusters, "maxclust") - 1
    # One product then gives the nearest sampled window: p.s - |s|² / 2, since the proportions p sum to 1.
    affinity = np.ascontiguousarray((sample - 0.5 * (sample**2).sum(axis=1, keepdims=True)).T)
    labels = np.zeros(len(linked), np.int64)
    labels[linked] = clusters
    profiles = np.zeros((clusters.max() + 1, sample.shape[1]))
    for bins, rows in zip(binned, ranges, strict=True):
        for some, counts in windows(bins, radius):
            at, shares = rows.start + some, counts / counts.sum(axis=1, keepdims=True)
            nearest = np.concatenate([(shares[i : i + 128] @ affinity).argmax(axis=1) for i in range(0, len(at), 128)])
            labels[at] = np.where(linked[at], labels[at], clusters[nearest])
            profiles += np.eye(len(profiles), dtype=np.float32)[labels[at]].T @ shares
    return labels, profiles


def _cells_by_domain(binned: Sequence[Bins], labels: np.ndarray) -> np.ndarray:
    members = np.eye(labels.max() + 1, dtype=np.float32)
    return sum((b.counts.T @ members[labels[rows]]).T for b, rows in zip(binned, _row_ranges(binned), strict=True))


def _touching(binned: Sequence[Bins], labels: np.ndarray) -> np.ndarray:
    touching = np.zeros((labels.max() + 1,) * 2, bool)
    for bins, rows in zip(binned, _row_ranges(binned), strict=True):
        for axis in range(3):
            others = bins.neighbors(axis, 1)
            touching[labels[rows][others >= 0], labels[rows][others[others >= 0]]] = True
    return touching | touching.T


def _merge_similar(profiles: np.ndarray, touching: np.ndarray, options: DomainOptions) -> np.ndarray:
    """Merge the best-correlating pair again and again: first any, then those that touch. Returns new labels."""
    profiles, groups = profiles.astype(float), np.arange(len(profiles))

    def if_touching(groups: np.ndarray) -> np.ndarray:
        borders = label_sums(label_sums(touching, groups).T, groups)
        return np.where(borders > 0, group_correlations(profiles, groups), -np.inf)

    if options.merge_above is not None:
        groups = merge_greedily(groups, partial(group_correlations, profiles), options.merge_above)
    if options.merge_touching_above is not None:
        groups = merge_greedily(groups, if_touching, options.merge_touching_above)
    return groups
