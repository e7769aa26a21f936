"""Agreement of sctransform with R, and the CPU time of normalising and clustering simulated vectors.

SPOTFIELD_DATA=folder python benchmarks/clusters.py
"""

import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from spotfield._core.vectors.clustering import cluster_vectors
from spotfield._core.vectors.normalization import fit_normalization


def agreement(folder, kind):
    counts = pd.read_csv(folder / f"input_{kind}.csv", index_col=0).to_numpy()
    expected = pd.read_csv(folder / f"{kind}_default/residuals.csv", index_col=0)
    residuals = pd.DataFrame(fit_normalization(counts).apply(counts), expected.index, expected.columns)
    return residuals.corrwith(expected).min()


def vectors(n_rows, n_genes, n_types, depth, rng):
    profiles = rng.lognormal(0, 1, n_genes) * rng.lognormal(0, 1.2, (n_types, n_genes))
    profiles /= profiles.sum(axis=1, keepdims=True)
    types = rng.integers(n_types, size=n_rows)
    means = (profiles[some] * depth * rng.lognormal(0, 0.4, (len(some), 1)) for some in np.array_split(types, 20))
    return sparse.vstack([sparse.csr_array(rng.poisson(mean).astype(np.float32)) for mean in means]).tocsr(), types


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


if __name__ == "__main__":
    for kind in ("counts", "fractional"):
        lowest = agreement(Path(os.environ["SPOTFIELD_DATA"], "sctransform"), kind)
        print(f"{kind}: the lowest correlation of a gene's residuals with R's is {lowest:.7f}")
    rng = np.random.default_rng(0)
    cluster_vectors(rng.normal(size=(100, 60)))  # imports and compilation
    for n_rows, n_genes, n_types, depth in (6_000, 33, 15, 60), (20_000, 5_000, 30, 400):
        counts, types = vectors(n_rows, n_genes, n_types, depth, rng)
        model, fitting = timed(fit_normalization, counts)
        normalized, applying = timed(model.apply, counts)
        (labels, _), clustering = timed(cluster_vectors, normalized)
        print(
            f"{n_rows:,} × {n_genes:,}: fit {fitting:.2f} s, apply {applying:.2f} s, Louvain {clustering:.2f} s, "
            f"adjusted Rand index {adjusted_rand_score(types, labels):.3f}"
        )
