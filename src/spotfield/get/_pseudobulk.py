"""Counts summed by sample, domain and cell type."""

from collections.abc import Sequence

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.geometry.grid import Raster
from spotfield._core.molecules.panels import shared_panel
from spotfield._core.runtime.tasks import run, share, task
from spotfield._elements.maps.class_maps import ClassMap, read_class_map
from spotfield._elements.maps.class_pixels import class_names, read_classes
from spotfield._elements.maps.fields import fields_of
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.slide import Slide
from spotfield._elements.store.cell_tables import whole_counts
from spotfield._elements.store.frame import apply
from spotfield._elements.store.lookup import only_reading
from spotfield._settings import logger
from spotfield.get._samples import MAP_COLUMNS, Keys, Samples, combinations, joined

#: One sample's groups: their labels, and by name a DataFrame of those groups by genes.
Sums = tuple[pd.DataFrame, dict[str, pd.DataFrame]]


def pseudobulk(
    sdata: SpatialData, *, groupby: str | Sequence[str] | None = None, table_key: Keys = None, labels_key: Keys = None
) -> AnnData:
    """Sum the counts of each sample by domain and cell type, for PyDESeq2 and decoupler.

    It sums cells if every sample has clean ones from :func:`~spotfield.tl.decontaminate`, and otherwise the molecules
    that lie on each type of the maps. Those include what leaked from neighbours. Cells and molecules with no label
    are left out. If the samples' gene panels differ, the genes that all have are used.

    Parameters
    ----------
    sdata
        An object with one sample, or with several from ``tl.ssam(samples=...)``.
    groupby
        What divides a sample: ``"cell_type"``, ``"domain"``, any column of a table of cells, or a list of those. By
        default domain, if there are domains, and cell type.
    table_key
        Sum the cells of these tables: ``{sample: key}``, a list, one key, or an ending such as ``"sparcle_table"``,
        which means every ``{sample}_sparcle_table``. One table may name its cells' samples in ``obs["sample"]``.
    labels_key
        Sum straight from these maps, named in the same ways: ``"cell_types"`` means every ``{sample}_cell_types``.

    Returns
    -------
    An AnnData with a row for each group that has a molecule, whole counts in a dense ``X``, and in ``obs`` the columns
    ``sample``, those of `groupby` and ``psbulk_counts``. From cells it also has ``obs["psbulk_cells"]``, and in
    ``layers["psbulk_props"]`` the share of the cells that have each gene, as decoupler's filters expect.

    Examples
    --------
    >>> bulk = sf.get.pseudobulk(sdata, groupby="cell_type")
    >>> bulk = sf.get.pseudobulk(sdata, labels_key="cell_types")
    """
    with only_reading(sdata):
        samples = Samples.choose(sdata, table_key, labels_key)
        if groupby is None:
            groupby = MAP_COLUMNS if samples.has_domains(sdata) else "cell_type"
        columns = [
            name for name in dict.fromkeys([groupby] if isinstance(groupby, str) else groupby) if name != "sample"
        ]
        if samples.are_cells:
            labels = samples.labels(sdata, columns)
            sums = [_sum_cells(sdata.tables[key], key, labels[sample]) for sample, key in samples.keys.items()]
        else:
            maps = samples.maps(sdata, columns)
            sums = [_sum_molecules(sdata, sample, key, columns, maps[sample]) for sample, key in samples.keys.items()]
    logger.info(f"get.pseudobulk: from {samples}")
    return _as_table(sums, ["sample", *columns])


def _sum_cells(table: AnnData, key: str, labels: pd.DataFrame) -> Sums:
    counts = whole_counts(table, key)
    groups = labels.dropna().groupby(list(labels.columns), observed=True)
    rows, obs = groups.ngroup(), groups.size().rename("psbulk_cells").reset_index()
    members = sparse.csr_array((np.ones(len(rows), np.int64), (rows, rows.index)), (len(obs), table.n_obs))
    detected = (members @ (counts > 0)).toarray() / obs[["psbulk_cells"]].to_numpy()
    parts = {"X": (members @ counts).toarray(), "psbulk_props": detected}
    return obs, {name: pd.DataFrame(values, columns=table.var_names) for name, values in parts.items()}


def _sum_molecules(sdata: SpatialData, sample: str, key: str, columns: Sequence[str], maps: Sequence[ClassMap]) -> Sums:
    source = read_class_map(sdata, key, strict=False)
    points_key = source.result.points if source.result and source.result.points else None
    genes = next((one.record.params["genes"] for one in fields_of(source.result)), None) if source.result else None
    # The maps are reached through their transformations, so the points' units do not matter.
    slide = Slide(sdata, points_key, ndim=source.grid.ndim, microns_per_unit=1, genes=genes)
    to_maps = [one.frame.to_microns(slide.points[slide.keys[0]], slide.keys[0], one.grid.ndim) for one in maps]
    names = [class_names(one) for one in maps]
    rasters = share([read_classes(one, some) for one, some in zip(maps, names, strict=True)])
    sizes = [len(some) + 1 for some in names]
    tasks = [task(_sum_batch, batch, rasters, to_maps=to_maps, sizes=sizes) for batch in slide.batches()]
    counts = pd.DataFrame()
    for part in run(tasks, "Summing molecules"):
        counts = counts.add(part, fill_value=0)
    obs = combinations(sample, maps, columns).iloc[counts.index].dropna()
    return obs, {"X": counts.loc[obs.index, natsorted(counts.columns)]}


def _sum_batch(batch: Batch, rasters: list[Raster], *, to_maps: list[np.ndarray], sizes: list[int]) -> pd.DataFrame:
    coords, group = batch.coords[batch.used], np.zeros(np.count_nonzero(batch.used), np.int64)
    for raster, matrix, size in zip(rasters, to_maps, sizes, strict=True):
        group = group * size + raster.at(apply(matrix, coords[:, : raster.grid.ndim]))
    weights = np.ones(len(group)) if batch.counts is None else batch.counts[batch.used].astype(float)
    (rows, groups), (columns, codes) = pd.factorize(group), pd.factorize(batch.codes[batch.used])
    sums = np.bincount(rows * len(codes) + columns, weights, len(groups) * len(codes))
    return pd.DataFrame(sums.reshape(len(groups), len(codes)), groups, [batch.names[code] for code in codes])


def _as_table(sums: Sequence[Sums], columns: list[str]) -> AnnData:
    obs = joined([labels for labels, _ in sums])
    if obs.empty:
        raise ValueError(f"No cell or molecule has a value for all of {columns}. Choose another `groupby`.")
    panel = shared_panel([parts["X"].sum().to_dict() for _, parts in sums], "get.pseudobulk")
    frames = {name: pd.concat([parts[name] for _, parts in sums]).fillna(0) for name in sums[0][1]}
    genes = panel or list(frames["X"].columns)
    layers = {name: frame[genes].to_numpy() for name, frame in frames.items()}
    counts = np.rint(layers.pop("X")).astype(np.int64)
    obs["psbulk_counts"] = counts.sum(axis=1)
    order = obs[obs["psbulk_counts"] > 0].sort_values(columns).index
    obs.index = anndata.utils.make_index_unique(pd.Index(map("_".join, obs[columns].to_numpy(object)), dtype=object))
    return AnnData(counts, obs=obs, var=pd.DataFrame(index=genes), layers=layers)[order.to_numpy()].copy()
