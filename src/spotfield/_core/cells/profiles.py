"""Segmented cells' types, and those types' gene frequencies without their neighbours' molecules."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import cKDTree

from spotfield._core.runtime.arrays import frequencies
from spotfield._core.signatures.admixture import fit_admixture
from spotfield._core.signatures.counting import depths, without_gaps
from spotfield._core.signatures.discovery import discover
from spotfield._core.signatures.labelling import ratios_of
from spotfield._core.signatures.units import Units
from spotfield._core.vectors.groups import label_sums
import os
from spotfield._core.runtime.kernels import kernel
from spotfield._core.runtime.simd import LANES, lanes_of, load, log, multiply_add, splat, store
from spotfield._core.runtime.threads import serial_blas

#: What a molecule outside the segment counts towards a cell's type. They are more often a neighbour's, but a nucleus may
#: be empty. A power of two keeps sums exact, and so the same in any order.
DANGLING_WEIGHT = 0.25
_NEIGHBORS = 10  # the cells that touch one, and those above and below it that the section cut away
_ADMIXED = 0.3  # the share of a cell's molecules that its type need not explain if its neighbours do
# Types whose Bhattacharyya coefficient is above this are kin. What they share is more likely inherited than admixed.
_KIN = 0.7
_ROUNDS = 3  # of cleaning and typing again; after that few cells move


class Profiles(NamedTuple):
    """Gene frequencies of the slide, and of its types."""

    overall: np.ndarray  #: by gene
    ratios: np.ndarray  #: types by genes: frequencies cleaned of admixture, over `overall`
    log_priors: np.ndarray  #: by type

    def likeliest(self, counts: sparse.csr_matrix, neighbors: np.ndarray) -> np.ndarray:
        """Each cell's type, given that some of its molecules are those of its `neighbors`."""
        table = lanes_of(((1 - _ADMIXED) * self.ratios * self.overall).T, 1.0)
        evidence = _log_likelihoods(counts.indptr, counts.indices, counts.data.astype(np.float32), neighbors, table)
        return (evidence[:, : len(self.ratios)] + self.log_priors).argmax(axis=1)


def neighbors_of(centres: np.ndarray) -> np.ndarray:
    """For each cell, the nearest others. Where there are too few, the cell itself fills in."""
    nearest = cKDTree(centres).query(centres, np.arange(_NEIGHBORS) + 2)[1]
    return np.where(nearest < len(centres), nearest, np.arange(len(centres))[:, None])


@kernel
def _log_likelihoods(
    starts: np.ndarray, genes: np.ndarray, counts: np.ndarray, neighbors: np.ndarray, table: np.ndarray
) -> np.ndarray:
    n_genes, width = table.shape
    evidence, around = np.zeros((len(neighbors), width), np.float32), np.zeros(n_genes, np.float32)
    for cell in range(len(neighbors)):
        around[:], total = 0, 1.0
        for other in neighbors[cell]:
            for at in range(starts[other], starts[other + 1]):
                around[genes[at]] += counts[at]
                total += counts[at]
        for at in range(starts[cell], starts[cell + 1]):
            admixed = splat(_ADMIXED * around[genes[at]] / total)
            for lane in range(0, width, LANES):
                logs, slot = log(load(table, genes[at] * width + lane) + admixed), cell * width + lane
                store(evidence, slot, multiply_add(splat(counts[at]), logs, load(evidence, slot)))
    return evidence


def _cleaned(counts: sparse.csr_matrix, labels: np.ndarray, neighbors: np.ndarray, n_types: int) -> Profiles:
    pooled, depth = label_sums(counts, labels, n_types), depths(counts)
    roots = np.sqrt(frequencies(pooled))
    sources, targets = labels[neighbors], labels[:, None]
    sources = np.where((roots @ roots.T)[targets, sources] > _KIN, targets, sources)
    cells = np.repeat(np.arange(len(labels)), _NEIGHBORS)
    exposure = sparse.csr_matrix((depth[neighbors].ravel(), (cells, sources.ravel())), (len(labels), n_types))
    overall = frequencies(pooled.sum(axis=0) + 0.5)
    ratios = ratios_of(fit_admixture(counts, labels, exposure)[0], overall)
    return Profiles(overall, ratios, 0.5 * np.log(np.bincount(labels, minlength=n_types) + 1e-9))


def fit_profiles(counts: sparse.csr_matrix, centres: np.ndarray, given: np.ndarray, n_given: int, seed: int) -> Profiles:
    """From a sample of cells. With `n_given` types, each cell has one of them or -1; with none, types are discovered."""
    used = (depths(counts) >= 1) & ((given >= 0) | (n_given == 0))
    counts, centres, labels = counts[used].astype(np.float32), centres[used], given[used]
    if len(labels) <= _NEIGHBORS:
        flat = np.ones((max(n_given, 1), counts.shape[1]))
        return Profiles(frequencies(flat[0]), flat, np.zeros(len(flat)))
    neighbors = neighbors_of(centres)
    with serial_blas():
        if not n_given:
            spacing = float(np.median(np.linalg.norm(centres - centres[neighbors[:, 1]], axis=1)))
            states, labels = discover(Units(counts, centres, np.zeros(len(centres), int), spacing), seed)
            if os.environ.get("T"): labels = states.types()[labels]
            print(len(states.sizes), states.n_types) if os.environ.get("V") else 0
            for _ in range(_ROUNDS):
                labels = without_gaps(_cleaned(counts, labels, neighbors, labels.max() + 1).likeliest(counts, neighbors))
        return _cleaned(counts, labels, neighbors, n_given or labels.max() + 1)
