"""A plain tissue of round cells, on which one artefact at a time can be planted."""

import numpy as np
import pandas as pd
from helpers import as_sdata, values_under

import spotfield as sf


def round_cells(side=280, n_types=6, n_genes=120, depth=150, spacing=14.0, shape=None, seed=0):
    """Molecules with their `cell` and `type`, and the types' means. With `shape`, cells vary as a gamma of it."""
    rng, axis = np.random.default_rng(seed), np.arange(spacing / 2, side, spacing)
    centres = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    types = rng.integers(n_types, size=len(centres))
    means = rng.lognormal(0, 1, n_genes) * np.where(rng.random((n_types, n_genes)) < 0.12, 10, 1)
    rates = means[types] * (rng.gamma(shape, 1, (len(types), n_genes)) if shape else 1)
    counts = rng.multinomial(depth, rates / rates.sum(axis=1, keepdims=True))
    cell, gene = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), n_genes)
    offsets = 0.47 * spacing * np.sqrt(rng.random(len(cell))) * np.exp(2j * np.pi * rng.random(len(cell)))
    x, y = (centres[cell] + np.column_stack([offsets.real, offsets.imag])).T
    genes, names = (np.array([f"{letter}{i}" for i in range(n)]) for letter, n in (("G", n_genes), ("T", n_types)))
    rows = pd.DataFrame({"x": x, "y": y, "gene": genes[gene], "cell": cell, "type": names[types[cell]]})
    return rows, pd.DataFrame(means, names, genes)


def analysed(rows, **options):
    sdata = as_sdata(rows.filter(["x", "y", "z", "gene"]).reset_index(drop=True))
    sf.tl.ssam(sdata, **options)
    return sdata


def names_under(sdata, rows, key="cell_types"):
    """The type of the map at each row; "" on background."""
    names = np.array(["", *sdata[f"{key}_table"].obs["cell_type"]])
    return names[values_under(sdata[key], rows[["x", "y"]].to_numpy(float))]
