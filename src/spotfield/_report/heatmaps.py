"""Heatmaps as shapes and text for SVG, cut into blocks that each fit a printed page at a legible size."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex

from spotfield._core.runtime.arrays import frequencies
from spotfield._report.classes import CellType

# Pixels. A page has room for about 700 by 950, and a screen for two blocks side by side.
_CELL, _LETTER, _WIDTH, _HEIGHT = 14, 6.6, 635, 900
_LONGEST_NAME = 38
_MOST_TYPES = 100
_N_SHADES = 15


@dataclass
class Block:
    left: int  # room for the rows' names
    top: int
    rows: list[tuple[str, str]]  # name and colour
    columns: list[str]
    paths: dict[str, str]  # by colour, the cells that have it, in units of a cell


@dataclass
class Heatmap:
    blocks: list[Block]
    shades: list[str]
    cell: int = _CELL


def largest(types: list[CellType]) -> list[CellType]:
    """As many of the types on the map as a heatmap can show, in their order."""
    kept = {one.name for one in sorted(types, key=lambda one: -one.share)[:_MOST_TYPES] if one.share > 0}
    return [one for one in types if one.name in kept]


def marker_heatmap(types: list[CellType], profiles: pd.DataFrame) -> Heatmap | None:
    """Each marker gene in each type, from none to the most that any type has."""
    genes = list(dict.fromkeys(gene for one in types for gene in one.genes[: 3 if len(types) <= 40 else 2]))
    if len(types) < 2 or not genes:
        return None
    values = profiles.loc[[one.name for one in types]].to_numpy()
    values = frequencies(values) if values.min() >= 0 else values.clip(0)
    values = values[:, profiles.columns.astype(str).get_indexer(genes)]
    return _heatmap(values / np.maximum(values.max(axis=0), 1e-30), types, genes, "Blues")


def neighbor_heatmap(types: list[CellType], enrichment: pd.DataFrame, limit: float) -> Heatmap | None:
    """Log enrichments from ``-limit`` to `limit`."""
    types = [one for one in types if one.name in enrichment.index]
    names = [one.name for one in types]
    values = 0.5 + enrichment.loc[names, names].to_numpy() / (2 * limit)
    return _heatmap(values, types, [one.title for one in types], "RdBu_r") if len(types) > 1 else None


def _heatmap(values: np.ndarray, types: list[CellType], columns: list[str], colormap: str) -> Heatmap:
    shades = [to_hex(color) for color in colormaps[colormap](np.linspace(0, 1, _N_SHADES))]
    levels = np.rint(np.nan_to_num(values).clip(0, 1) * (_N_SHADES - 1)).astype(int)
    rows = [(_cut(f"{one.title}: {one.hint}" if one.name.isdigit() else one.title), one.color) for one in types]
    columns = [_cut(name) for name in columns]
    left, top = (math.ceil(_LETTER * max(map(len, names))) + 24 for names in ([name for name, _ in rows], columns))
    blocks = []
    for down, across in itertools.product(_runs(len(rows), _HEIGHT - top), _runs(len(columns), _WIDTH - left)):
        part = levels[down, across]
        paths = {shades[n]: "".join(f"M{x} {y}h1v1h-1" for y, x in np.argwhere(part == n)) for n in np.unique(part)}
        blocks.append(Block(left, top - 12, rows[down], columns[across], paths))
    return Heatmap(blocks, shades)


def _cut(name: str) -> str:
    """Long names mostly differ at their ends."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _runs(n_cells: int, room: int) -> list[slice]:
    """As few runs of about equal length as fit the room."""
    length = math.ceil(n_cells / math.ceil(n_cells / (room // _CELL)))
    return [slice(start, start + length) for start in range(0, n_cells, length)]
