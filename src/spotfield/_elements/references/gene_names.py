"""Gene names of two sources, matched."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from spotfield._core.molecules.vendors import clean_name
from spotfield._core.runtime.checks import listed


def match_genes(names: Iterable[Any], genes: Sequence[str]) -> np.ndarray:
    """The position in ``genes`` of each name, or -1.

    Letter case, and then what R changes in a name, are ignored where that leaves one candidate a side.
    """
    names = names.tolist() if isinstance(names, pd.Index) else list(names)
    exact = dict(zip(map(str.strip, genes), range(len(genes)), strict=True))
    if all(map(exact.__contains__, names)):
        return np.fromiter(map(exact.__getitem__, names), np.int64, len(names))
    cleaned = list(map(clean_name, names))
    spellings = set(cleaned)
    found = _alike(spellings, exact, _as_in_r) | _alike(spellings, exact, str.casefold) | exact
    return np.array([found.get(name, -1) for name in cleaned], np.int64)


def _alike(names: set[str], positions: dict[str, int], fold: Callable[[str], str]) -> dict[str, int]:
    ours, theirs = {name: fold(name) for name in names}, list(map(fold, positions))
    n_ours, n_theirs = Counter(ours.values()), Counter(theirs)
    by_fold = dict(zip(theirs, positions.values(), strict=True))
    return {name: by_fold[folded] for name, folded in ours.items() if n_ours[folded] == n_theirs[folded] == 1}


def _as_in_r(name: str) -> str:
    """R's `make.names` turns HLA-DRA into HLA.DRA, and 1700001C19Rik into X1700001C19Rik."""
    return re.sub(r"\W", ".", f"x{name}" if name[:1].isdigit() else name).casefold()


def n_shared(names: Iterable[Any], genes: Sequence[str]) -> int:
    """How many of ``genes`` are among the names."""
    return int(np.count_nonzero(np.bincount(match_genes(names, genes) + 1)[1:]))


def no_shared_genes(described: str, genes: Sequence[str]) -> ValueError:
    """The error for signatures that have the `described` names."""
    return ValueError(
        f"The signatures share no genes with the slide. They have {described}; the slide has {listed(genes, 4)}. "
        "Use the same kind of gene name in both."
    )
