"""Segmented cells' types, and those types' gene frequencies without their neighbours' molecules."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import cKDTree

from spotfield._core.runtime.arrays import frequencies, row_blocks
from spotfield._core.runtime.cores import n_cores, on_cores
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, lanes_of, load, log, multiply_add, splat, store
from spotfield._core.runtime.threads import serial_blas
from spotfield._core.signatures.admixture import fit_admixture
from spotfield._core.signatures.counting import depths, without_gaps
from spotfield._core.signatures.discovery import Evidence
from spotfield._core.signatures.labelling import ratios_of
from spotfield._core.signatures.units import Units
from spotfield._core.vectors.groups import k_means, label_sums, nearest_centroid, number_by_size

#: What a molecule outside the segment counts towards a cell's type: little, but a nucleus may be empty.
DANGLING_WEIGHT = 0.25
_NEIGHBORS = 10  # the cells that touch one, and those above and below it that the section cut away
_ADMIXED = 0.3  # the share of a cell's molecules that its type need not explain if its neighbours do
# A type is cleaned of another only if this share of its molecules are of genes that it has this many times as often.
# Otherwise the two are kin, and what they share is more likely inherited than admixed.
_MARKER_SHARE, _MARKER_FOLD = 0.15, 8.0
# The tree's main branches. Finer states include a lineage among certain neighbours, which cleaning cannot undo.
_LINEAGES = 8
# Candidate types are k-means clusters. A graph's communities cost more, and are too small to last on a small slide.
_CELLS_A_CANDIDATE, _MOST_CANDIDATES = 15, 40
_ROUNDS = 2  # of cleaning and typing again; after that few cells move


class Profiles(NamedTuple):
    """Gene frequencies of the slide, and of its types."""

    overall: np.ndarray  #: by gene
    ratios: np.ndarray  #: types by genes: frequencies cleaned of admixture, over `overall`
    log_priors: np.ndarray  #: by type

    def likeliest(self, counts: sparse.csr_matrix, neighbors: np.ndarray, first: int = 0) -> np.ndarray:
        """The types of the cells from `first` on, given that some of their molecules are those of their `neighbors`."""
        table = lanes_of(((1 - _ADMIXED) * self.ratios * self.overall).T, 1.0)
        evidence = _log_likelihoods(counts.indptr, counts.indices, counts.data, first, neighbors, table)
        return (evidence[:, : len(self.ratios)] + self.log_priors).argmax(axis=1)


def neighbors_of(centres: np.ndarray, n_threads: int = 1) -> np.ndarray:
    """For each cell, the nearest others. Where there are too few, the cell itself fills in."""
    nearest = cKDTree(centres).query(centres, np.arange(_NEIGHBORS) + 2, workers=n_threads)[1]
    return np.where(nearest < len(centres), nearest, np.arange(len(centres))[:, None])


@kernel
def _log_likelihoods(
    starts: np.ndarray, genes: np.ndarray, counts: np.ndarray, first: int, neighbors: np.ndarray, table: np.ndarray
) -> np.ndarray:
    n_genes, width = table.shape
    evidence, around = np.zeros((len(neighbors), width), np.float32), np.zeros(n_genes, np.float32)
    for cell in range(len(neighbors)):
        around[:], total = 0, 1.0
        for other in neighbors[cell]:
            for at in range(starts[other], starts[other + 1]):
                around[genes[at]] += counts[at]
                total += counts[at]
        for at in range(starts[first + cell], starts[first + cell + 1]):
            admixed = splat(_ADMIXED * around[genes[at]] / total)
            for lane in range(0, width, LANES):
                logs, slot = log(load(table, genes[at] * width + lane) + admixed), cell * width + lane
                store(evidence, slot, multiply_add(splat(counts[at]), logs, load(evidence, slot)))
    return evidence


def _cleaned(counts: sparse.csr_matrix, labels: np.ndarray, neighbors: np.ndarray, n_types: int = 0) -> Profiles:
    n_types = n_types or labels.max() + 1
    pooled, depth = label_sums(counts, labels, n_types), depths(counts)
    seen = frequencies(pooled + 0.5)
    kin = np.array([(one > _MARKER_FOLD * seen) @ one for one in seen]) < _MARKER_SHARE
    sources, targets = labels[neighbors], labels[:, None]
    sources = np.where(kin[targets, sources], targets, sources)
    cells = np.repeat(np.arange(len(labels)), _NEIGHBORS)
    exposure = sparse.csr_matrix((depth[neighbors].ravel(), (cells, sources.ravel())), (len(labels), n_types))
    overall = frequencies(pooled.sum(axis=0) + 0.5)
    ratios = ratios_of(fit_admixture(counts, labels, exposure)[0], overall)
    return Profiles(overall, ratios, 0.5 * np.log(np.bincount(labels, minlength=n_types) + 1e-9))


def _settled(counts: sparse.csr_matrix, labels: np.ndarray, neighbors: np.ndarray) -> Profiles:
    for _ in range(_ROUNDS):
        labels = without_gaps(_cleaned(counts, labels, neighbors).likeliest(counts, neighbors))
    return _cleaned(counts, labels, neighbors)


def _discovered(counts: sparse.csr_matrix, centres: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's type and lineage."""
    rng = np.random.default_rng(seed)
    # Units that touch are taken for parts of one cell. At half their true spacing, cells do not.
    spacing = np.median(cKDTree(centres).query(centres, [2])[0]) / 2
    evidence = Evidence(Units(counts, centres, np.zeros(len(centres), int), spacing), rng)
    n_candidates = min(1 + len(centres) // _CELLS_A_CANDIDATE, _MOST_CANDIDATES)
    candidates = without_gaps(nearest_centroid(evidence.points, k_means(evidence.points, n_candidates, rng)))
    labels = evidence.pruned(evidence.pruned(evidence.on_all(candidates)))
    states = evidence.states(labels)
    return states.types()[labels], states.types(min(_LINEAGES, states.n_types))[labels]


def fit_profiles(
    segmented: sparse.csr_matrix,
    rims: sparse.csr_matrix,
    centres: np.ndarray,
    given: np.ndarray,
    n_given: int,
    seed: int,
) -> tuple[Profiles, Profiles]:
    """Those of the types and of their lineages, from the counts in and around a sample of segments.

    The `n_given` types, of which each cell has one or -1, serve as both.
    """
    both = segmented + rims
    used = (depths(both) > 0) & ((given >= 0) | (n_given == 0))
    segmented, rims, centres = segmented[used], rims[used], centres[used]
    if len(centres) <= _NEIGHBORS:
        flat = np.ones((max(n_given, 1), rims.shape[1]))
        return (Profiles(frequencies(flat[0]), flat, np.zeros(len(flat))),) * 2
    counts, neighbors = segmented + DANGLING_WEIGHT * rims, neighbors_of(centres)
    with serial_blas():
        if n_given:
            return (_cleaned(counts, given[used], neighbors, n_given),) * 2
        types, lineages = _discovered(both[used], centres, seed)
        return _settled(counts, types, neighbors), _settled(counts, lineages, neighbors)


def cluster_cells(profiles: Profiles, counts: sparse.csr_matrix, centres: np.ndarray) -> np.ndarray:
    """Each cell's type, numbered from the commonest; -1 for a cell with no molecule."""
    neighbors, filled = neighbors_of(centres, n_cores()), np.diff(counts.indptr) > 0
    parts = row_blocks(len(centres), 4 * len(profiles.ratios))
    labels = np.concatenate(on_cores(lambda rows: profiles.likeliest(counts, neighbors[rows], rows.start), parts))
    return number_by_size(np.where(filled, labels, -1))
