"""Fields of view that differ from the rest of their slide by more than their cell types explain."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.runtime.arrays import frequencies
from spotfield._elements.maps.class_maps import placed
from spotfield._elements.segmentation.from_column import FOV_COLUMNS
from spotfield._elements.store.rasters import finest, values_at
from spotfield._report.survey import Survey
from spotfield._report.words import percent

#: The side in µm of the squares that stand in for fields of view where the input names none.
SQUARE_SIDE = 500
_FEWEST_FIELDS, _FEWEST_MOLECULES = 6, 300
# A field stands out if it lies this many robust standard deviations from the others, and far enough to matter.
_DEVIATIONS = 4.0
_DEPTH_FOLD, _RARE_EXCESS, _SCORE_DROP, _GENES_FOLD, _GENES_LEAST = 1.6, 0.1, 0.15, 2.0, 0.4
# A type is a field's own if that holds the first share of it, and it has the second of the field's molecules.
_CONFINED, _OWN_SHARE = 0.8, 0.3


@dataclass
class OddField:
    name: str
    box: list[float]
    reasons: list[str]


@dataclass
class Fields:
    named: bool  # False for squares
    n_compared: int  # 0 if they are too few
    odd: list[OddField]


def compare_fields(sdata: SpatialData, survey: Survey) -> Fields:
    """By the density of the molecules, their genes, their scores, and types that lie nowhere else."""
    drawn, types = survey.fair_draw, survey.sample.types
    column = next((name for name in FOV_COLUMNS if name in drawn and drawn[name].nunique() > 1), None)
    keys = drawn[column] if column else (drawn[["x", "y"]] // SQUARE_SIDE) @ np.array([1, 2**20])
    field, names = pd.factorize(keys, sort=True)
    large = np.bincount(field + 1, minlength=len(names) + 1)[1:] >= _FEWEST_MOLECULES
    if large.sum() < _FEWEST_FIELDS:
        return Fields(bool(column), 0, [])
    kept = np.append(large, False)[field]
    drawn, field, names = drawn[kept], (np.cumsum(large) - 1)[field[kept]], names[large]
    coords = drawn[list("xyz"[: types.grid.ndim])].to_numpy()
    positions = (coords - types.grid.origin) / types.grid.pixel_size
    kind, labels = pd.factorize(values_at(types.array.data, positions))
    by_kind = _table(field, kind)

    reasons: list[list[str]] = [[] for _ in names]
    if (depth := _log_depths(sdata, survey, coords, field, kind)) is not None:
        for one in _outliers(depth, np.log(_DEPTH_FOLD)):
            reasons[one].append(f"{np.exp(depth[one]):.1f} times the molecules that its cell types have elsewhere")
    by_gene = _table(field, drawn["gene"].to_numpy())
    # False reads fall on all genes alike. Many of them become a type of their own, which then explains them.
    rare = _share_of_rare_genes(by_gene)
    for one in _outliers(rare, _RARE_EXCESS, sign=1):
        shares = percent(rare[one]), percent(np.median(rare))
        reasons[one].append(f"many molecules of rare genes ({shares[0]} against {shares[1]}), as noise would give")
    unexplained = _unexplained(by_gene, by_kind @ frequencies(_table(kind, drawn["gene"].to_numpy())))
    usual = np.median(unexplained)
    for one in _outliers(unexplained, max((_GENES_FOLD - 1) * usual, _GENES_LEAST - usual), sign=1):
        reasons[one].append("genes in other proportions than its cell types have elsewhere")
    if types.score is not None:
        scores = pd.Series(values_at(types.score.data, positions))
        seen, usual = (one.groupby(field).mean().to_numpy() for one in (scores, scores.groupby(kind).transform("mean")))
        for one in _outliers(seen - usual, _SCORE_DROP, sign=-1):
            reasons[one].append(f"low scores ({seen[one]:.2f}, where its cell types usually have {usual[one]:.2f})")
    is_own = (by_kind >= _CONFINED * by_kind.sum(axis=0)) & (frequencies(by_kind) >= _OWN_SHARE) & (labels > 0)
    for one, label in np.argwhere(is_own):
        reasons[one].append(f"a cell type that is hardly found elsewhere ({types.names.get(labels[label])})")

    odd = []
    fullest_first = np.argsort(-by_kind.sum(axis=1), kind="stable")
    for one in (one for one in fullest_first if reasons[one]):
        inside = coords[field == one, :2]
        box = np.quantile(inside, [0.001, 0.999], axis=0).ravel().tolist()
        x, y = (inside[0] // SQUARE_SIDE + 0.5) * SQUARE_SIDE
        odd.append(
            OddField(f"Field {names[one]}" if column else f"Around x {x:,.0f}, y {y:,.0f} µm", box, reasons[one])
        )
    return Fields(bool(column), len(names), odd)


def _table(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return sparse.coo_array((np.ones(len(rows)), (rows, columns))).toarray()


def _outliers(values: np.ndarray, least: float, sign: int = 0) -> np.ndarray:
    """Those far from the median: on either side, or only on that of `sign`."""
    offsets = values - np.median(values)
    limit = max(_DEVIATIONS * 1.4826 * np.median(np.abs(offsets)), least)
    return np.flatnonzero((sign * offsets if sign else np.abs(offsets)) > limit)


def _log_depths(
    sdata: SpatialData, survey: Survey, coords: np.ndarray, field: np.ndarray, kind: np.ndarray
) -> np.ndarray | None:
    """The log of the density at each field's molecules over that at the same types' in the median field."""
    record = survey.sample.field and survey.sample.field.record
    if not record or record.key not in sdata.images:
        return None
    image = sdata.images[record.key]
    grid = placed(image, record.key, record.geometry)[0]
    logs = pd.Series(np.log(values_at(finest(image).data[0], (coords - grid.origin) / grid.pixel_size) + 1e-6))
    depths = (logs - logs.groupby(kind).transform("median")).groupby(field).median().to_numpy()
    return depths - np.median(depths)


def _share_of_rare_genes(by_gene: np.ndarray) -> np.ndarray:
    """Of each field's molecules, those of the third of the genes that are rarest in most fields."""
    shares = frequencies(by_gene[:, by_gene.any(axis=0)])
    rarest_first = np.lexsort((shares.mean(axis=0), np.median(shares, axis=0)))
    return shares[:, rarest_first[: len(rarest_first) // 3]].sum(axis=1)


def _unexplained(seen: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """How far each field's counts of the genes lie from those that its types promise, relatively and beyond chance."""
    excess = ((seen - expected) ** 2 - seen) / (expected + 1)
    return np.sqrt(excess.sum(axis=1).clip(0) / seen.sum(axis=1))
