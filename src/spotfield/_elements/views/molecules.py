"""Random draws of the molecules in a view, however many the slide has."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from spotfield._core.runtime.arrays import positions_in
from spotfield._core.runtime.tasks import run, task
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.slide import Slide
from spotfield._elements.views.view import View


def count_molecules(slide: Slide, view: View) -> pd.Series:
    """The rows in view, by gene. Genes that lie elsewhere have 0."""
    counts: Counter = Counter()
    for part in run([task(_counted, batch, view=view) for batch in slide.batches()], "Counting molecules"):
        counts.update(part)
    return pd.Series(counts, dtype=np.int64).sort_index()


def _counted(batch: Batch, view: View) -> dict[str, int]:
    codes = batch.codes[batch.used]
    anywhere = np.bincount(codes, minlength=len(batch.names))
    in_view = np.bincount(codes[view.holds(batch.coords)[batch.used]], minlength=len(batch.names))
    return {batch.names[code]: int(in_view[code]) for code in np.flatnonzero(anywhere)}


def draw_molecules(
    slide: Slide, genes: Sequence[str], chances: np.ndarray, view: View, columns: Sequence[str] = ()
) -> pd.DataFrame:
    """Each molecule in view with the chance of its gene: x, y(, z), `gene`, `lot` and those of `columns` that exist.

    `gene` is a position in `genes`. `lot` is the uniform number that fell under the chance, so that the molecules under
    a smaller one are a fair draw too.
    """
    options = {"genes": list(genes), "chances": np.append(chances, 0), "view": view, "columns": columns}
    tasks = [task(_drawn, batch, seed=seed, **options) for seed, batch in enumerate(slide.batches(columns))]
    return pd.concat(run(tasks, "Drawing molecules"), ignore_index=True)


def _drawn(batch: Batch, seed: int, genes: list[str], chances: np.ndarray, view: View, columns: Any) -> pd.DataFrame:
    gene = np.append(positions_in(genes, batch.names), -1)[batch.codes]
    lots = np.random.default_rng(seed).random(len(gene), np.float32)
    rows = np.flatnonzero((lots < chances[gene]) & batch.used & view.holds(batch.coords))
    drawn = dict(zip("xyz", batch.coords[rows].T, strict=False)) | {"gene": gene[rows], "lot": lots[rows]}
    return pd.DataFrame(drawn | {name: batch.frame[name].array[rows] for name in columns if name in batch.frame})


def chances_within(totals: np.ndarray, budget: int) -> np.ndarray:
    """The chance for each gene's molecules that keeps about `budget` in all. Rare genes stay whole."""
    ordered = np.sort(totals)
    fair_shares = (budget - (np.cumsum(ordered) - ordered)) / np.arange(len(ordered), 0, -1)
    cap = next(iter(fair_shares[ordered > fair_shares]), np.inf)
    return np.minimum(cap / np.maximum(totals, 1), 1)
