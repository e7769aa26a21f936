"""A user's segmentation, in any of its forms, beside the molecules of a slide."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from geopandas import GeoDataFrame
from scipy import sparse
from spatialdata import SpatialData
from spatialdata.models import ShapesModel

from spotfield._core.cells.blocks import Finder, Segmentation, measure_hulls, sub_ticks
from spotfield._core.geometry.hulls import centres_of, empty_hulls, merge_hulls, reach_of
from spotfield._core.molecules.shards import Box, Columns
from spotfield._core.molecules.vendors import find_column
from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.tasks import share
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation import cell_ids, fit
from spotfield._elements.segmentation.choice import Keys, is_class_map
from spotfield._elements.segmentation.from_column import ColumnSource, carried_segments
from spotfield._elements.segmentation.from_elements import ElementSource, read_labels, read_shapes
from spotfield._elements.store.frame import Frame, matrices, shared_system
from spotfield._elements.store.freshness import check_fresh, check_readable, sources_of
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import makers, results
from spotfield._elements.store.rasters import finest
from spotfield._elements.store.record import Record

_NUCLEAR_COLUMNS = ("overlaps_nucleus", "CellComp", "nucleus_id", "in_nucleus")


def _carried(
    batch: Batch, column: ColumnSource | None, *, fine: bool, nuclear: str | None, planes: dict, axes: dict, depth: bool
) -> Columns:
    columns = {} if column is None else {"segment": column.segments(batch)}
    if fine:
        columns["fine"] = sub_ticks(batch.coords)
    if nuclear is not None:
        codes, values = pd.factorize(batch.frame[nuclear], use_na_sentinel=False)
        text = cell_ids.as_ids(values).str.lower()
        flags = (
            text == "nuclear"
            if find_column([nuclear], ["CellComp"])
            else ~(cell_ids.means_no_cell(text) | text.isin(["0", "false"]))
        )
        columns["nuclear"] = np.asarray(flags, bool)[codes]
    if depth:
        columns["depth"] = batch.frame[axes[batch.key][2]].to_numpy(np.float32, na_value=np.nan)
    if planes:
        weights = planes[batch.key]
        terms = (
            weight * batch.frame[axis].to_numpy(float)
            for axis, weight in zip(axes[batch.key], weights, strict=False)
            if weight
        )
        plane = sum(terms, np.full(len(batch.frame), weights[3] + 1e-6))
        columns["plane"] = np.floor(np.nan_to_num(plane, nan=-1)).clip(-(2**15), 2**15 - 1).astype(np.int16)
    return columns


def _planes(sdata: SpatialData, slide: Slide, keys: list[str]) -> dict[str, np.ndarray]:
    """For each points element, the weights of x, y, z and 1 that give the plane of the 3D labels among `keys`."""
    volumes = [key for key in keys if key in sdata.labels and finest(sdata.labels[key]).ndim == 3]
    if not volumes:
        return {}
    if finest(sdata.labels[volumes[0]]).shape[0] == 1:
        return {key: np.zeros(4) for key in slide.keys}
    if len(volumes) > 1 or any(len(axes) < 3 for axes in slide.axes.values()):
        raise ValueError(
            f"The 3D labels {listed(volumes)} must be one element, and the points must have a z coordinate. If "
            "the planes are channels, or z is not known, pass one plane as 2D labels."
        )
    theirs, planes = matrices(sdata.labels[volumes[0]]), {}
    for key, points in slide.points.items():
        system = shared_system(theirs, matrices(points)) or ""
        planes[key] = np.linalg.solve(theirs[system], matrices(points)[system])[2]
    return planes


def _unique_names(names: list[pd.Index], keys: list[str], n_own: int) -> list[pd.Index]:
    """Ids that two elements share get their element's name. The user's own win over those of extra cells."""

    def clash(some: list[pd.Index]) -> bool:
        return len(some) > 1 and not some[0].unique().append([one.unique() for one in some[1:]]).is_unique

    suffixed = [one + f"_{key}" for one, key in zip(names, keys, strict=True)]
    own = suffixed[:n_own] if clash(names[:n_own]) else names[:n_own]
    return own + (suffixed[n_own:] if clash(own + names[n_own:]) else names[n_own:])


class Segments:
    """A slide's molecules in tiles, and its cells with the user's ids."""

    def __init__(
        self,
        sdata: SpatialData,
        slide: Slide,
        keys: Sequence[str],
        column: str | None,
        *,
        nuclear_only: bool = False,
        extra_key: Keys = None,
        exact: bool = False,
        depth: bool = False,
        keep_anuclear: bool = True,
    ) -> None:
        """With `depth`, the molecules carry any z of the points, in its own units, as the column ``depth``.

        With `keep_anuclear`, a cell that has no nuclear molecule keeps its others in spite of `nuclear_only`.
        """
        self.slide = slide
        wanted = [extra_key] if isinstance(extra_key, str) else list(extra_key or ())
        found_nothing = [one.key for one in results(sdata) if one.step == "tl.find_cells" and not one.names]
        wanted = [key for key in wanted if key in sdata or key not in found_nothing]
        extra_keys = resolve(wanted, [*sdata.shapes, *sdata.labels], [], "extra_cells_key") if wanted else []
        if set(extra_keys) & set(keys) or any(is_class_map(sdata, key) for key in extra_keys):
            raise ValueError(
                "`extra_cells_key` must name cells other than those of `cells_key`, and no map of classes."
            )
        ours = [record for key, record in makers(sdata).items() if key in (*keys, *extra_keys)]
        for record in ours:
            check_fresh(sdata, record)
        self._inputs = {record.key: record.fingerprint for record in ours}
        self._sources = sources_of(sdata, [*keys, *extra_keys], slide.keys[0])
        shared = set.intersection(*(set(points.columns) for points in slide.points.values()))
        nuclear = find_column(sorted(shared), _NUCLEAR_COLUMNS) if nuclear_only else None
        if nuclear_only and nuclear is None:
            raise ValueError(
                f"`nuclear_only` needs one of the columns {listed(_NUCLEAR_COLUMNS)}. Without one, name the nuclei's "
                "shapes or labels in `cells_key`."
            )

        self.source = f"the column {column!r}" if column else listed(list(keys))
        by_column = None if column is None else ColumnSource.read(slide, column)
        self.elements = [self._read(sdata, key, len(keys) > 1) for key in [*keys, *extra_keys]]
        planes = _planes(sdata, slide, [*keys, *extra_keys])
        z_columns = [axis for axes in slide.axes.values() for axis in axes[2:]]
        depth = depth and len(z_columns) == len(slide.keys)
        read = [
            *(by_column.columns if by_column else ()),
            *filter(None, [nuclear]),
            *(z_columns if planes or depth else ()),
        ]
        carried = partial(
            _carried, fine=bool(self.elements) or exact, nuclear=nuclear, planes=planes, axes=slide.axes, depth=depth
        )
        source = share(by_column and replace(by_column, hulls=empty_hulls(0)))
        recipe = None if planes else (column, carried.keywords)
        self.tiles = slide.tiles_with(carried, source, columns=read, recipe=recipe)

        sources: list[Any] = [*filter(None, [by_column]), *self.elements]
        n_own = len(sources) - len(extra_keys)
        names = _unique_names([one.names for one in sources], [*filter(None, [column]), *keys, *extra_keys], n_own)
        cell, ids = pd.factorize(pd.Index([], dtype=str).append(names))
        self.names = pd.Index(ids, dtype=str)
        hulls = np.concatenate([empty_hulls(0), *(one.hulls for one in sources)])
        starts = np.cumsum([0, *(len(one.hulls) for one in sources)])
        n_segments = starts[n_own]

        def finders(box: Box, near: np.ndarray) -> list[Finder]:
            found: list[Finder] = []
            for one, (first, end) in zip(sources, itertools.pairwise(starts), strict=True):
                if len(own := near[(near >= first) & (near < end)] - first):
                    found.append(carried_segments if one is by_column else one.finder(box, own, first))
            return found

        extra = np.arange(len(ids)) > cell[:n_segments].max(initial=-1)
        self.cells = Segmentation(cell.astype(np.int32), hulls, extra, finders, nuclear_only & ~extra[cell])
        self._nuclear_only = nuclear_only
        self._own_hulls = fit.filled(hulls[:n_segments])
        if n_own:
            made = makers(sdata)
            theirs = [one for one in self.elements if one.key not in made]
            self._check_fit(*([one for one in theirs if one.key in some] for some in (keys, extra_keys)))
        #: By cell, the hull of its segments.
        self.hulls = merge_hulls(hulls, cell, len(ids))
        if column or nuclear_only:
            measured = measure_hulls(self.tiles, self.cells)
            has_nucleus = np.bincount(cell, np.isfinite(measured[:, 0]), len(ids)) > 0
            if nuclear_only and keep_anuclear and has_nucleus.any() and not has_nucleus.all():
                self.cells.nuclear_only &= has_nucleus[cell]
                measured = measure_hulls(self.tiles, self.cells)
            self.cells.hulls = np.concatenate([measured[:n_segments], hulls[n_segments:]])
            measured = merge_hulls(self.cells.hulls, cell, len(ids))
            self.hulls = np.where(np.isfinite(measured), measured, self.hulls)
        # An empty shape still gets a row in the tables, and so a place.
        self.hulls[~np.isfinite(self.hulls[:, 0])] = reach_of(self.tiles.low)

    def record(self, step: str, params: dict[str, Any]) -> Record:
        """The record of a step that read these molecules and cells."""
        contents = {"molecules": self.tiles.fingerprint}
        return Record(step, params, self.slide.keys, dict(self._inputs), dict(self._sources), contents)

    def _read(self, sdata: SpatialData, key: str, several: bool) -> ElementSource:
        if key in sdata.labels:
            check_readable(sdata, key)
            return read_labels(sdata, key, self.slide.frame, several=several)
        return read_shapes(sdata.shapes[key], key, self.slide.frame.to_microns(sdata.shapes[key], key))

    def _check_fit(self, own: list[ElementSource], extra: list[ElementSource]) -> None:
        fit.check_has_cells(self._own_hulls, self.source)
        for group in filter(None, [own, *([one] for one in extra)]):
            fit.check_elements(group, self.tiles)
        if not fit.meets(self._own_hulls, self.tiles):
            self.check_holds_molecules(0)
        for one in own:
            fit.check_outlines(one)
        if not self.slide.units.stated:
            fit.check_not_pixels(self._own_hulls, self.tiles, self.source)

    def check_holds_molecules(self, n_segmented: float) -> None:
        """Refuse a segmentation that holds no molecule."""
        if not n_segmented:
            raise ValueError(
                f"No {'nuclear ' * self._nuclear_only}molecule lies in a cell of {self.source}: the two do not "
                f"overlap. {fit.extents(self._own_hulls, self.tiles)}"
            )

    def add_found(self, polygons: np.ndarray) -> None:
        """Add extra cells with these outlines in µm, and no names. The molecules must have been read with `exact`."""
        cells, first = self.cells, len(self.cells.cell)
        found = read_shapes(GeoDataFrame(geometry=polygons), "", np.eye(4))
        hulls = found.hulls

        def finders(box: Box, near: np.ndarray) -> list[Finder]:
            return [*cells.finders(box, near), found.finder(box, near[near >= first] - first, first)]

        cell = np.append(cells.cell, np.arange(len(hulls), dtype=np.int32) + len(cells.found))
        is_found = np.append(cells.found, np.ones(len(hulls), bool))
        self.cells = Segmentation(
            cell, np.concatenate([cells.hulls, hulls]), is_found, finders, np.pad(cells.nuclear_only, (0, len(hulls)))
        )
        self.hulls = np.concatenate([self.hulls, hulls])

    def centres(self, counts: sparse.csr_array, heights: np.ndarray) -> np.ndarray:
        """The middle of each cell's segments in µm; in 3D, at the mean z of its molecules."""
        if self.tiles.ndim == 2:
            return centres_of(self.hulls)
        totals = np.asarray(counts.sum(axis=1)).ravel()
        middle = (self.tiles.low[2] + self.tiles.high[2]) / 2
        return np.column_stack(
            [centres_of(self.hulls), np.where(totals > 0, heights / np.maximum(totals, 1e-9), middle)]
        )


def new_cell_table(counts: sparse.csr_array, names: pd.Index, genes: Sequence[str], centres: np.ndarray) -> AnnData:
    """A table of cells, named by their ids."""
    names = names.astype(object)
    obs = pd.DataFrame({"cell_id": names.to_numpy()}, index=names)
    return AnnData(counts, obs=obs, var=pd.DataFrame(index=pd.Index(genes, dtype=object)), obsm={"spatial": centres})


def cell_shapes(polygons: np.ndarray, table: AnnData, frame: Frame) -> GeoDataFrame:
    """Outlines in µm for the rows of a `new_cell_table`."""
    shapes = GeoDataFrame(geometry=polygons, index=pd.Index(table.obs["cell_id"].array))
    return ShapesModel.parse(shapes, transformations=frame.transformations(2))
