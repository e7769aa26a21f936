"""Which tables or maps are the samples to compare, and what their cells or pixels are called."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import geopandas as gpd
import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted
from spatialdata import SpatialData

from spotfield._core.geometry.polygon_pixels import pixels_in
from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.memory import blank
from spotfield._elements.maps.class_maps import ClassMap, label_dtype, read_class_map
from spotfield._elements.maps.class_pixels import class_names, domains_of, read_classes
from spotfield._elements.maps.tissue_models import UNASSIGNED, map_under, model_of_map
from spotfield._elements.segmentation.footprints import classes_under_cells, commonest_classes
from spotfield._elements.segmentation.typed_columns import counts_of
from spotfield._elements.store.cell_tables import CELL_TABLES, cell_table
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.lookup import column_records, lookup, results
from spotfield._elements.store.sample_outlines import sample_outlines

#: One element, the ending that the samples' elements share, a list, or the elements by sample.
Keys = str | Sequence[str] | Mapping[str, str] | None

MAP_COLUMNS = ("domain", "cell_type")
_STEM = re.compile(rf"_?({'|'.join(('cell_types', *CELL_TABLES))})-?")


@dataclass(frozen=True)
class Samples:
    """By sample, its table of cells or its map of types."""

    keys: dict[str, str]
    are_cells: bool

    @classmethod
    def choose(cls, sdata: SpatialData, table_key: Keys, labels_key: Keys) -> Samples:
        """Those that were named; else the clean cells, if every sample has them; else the maps."""
        if table_key is not None and labels_key is not None:
            raise ValueError("Give either `table_key`, to count cells, or `labels_key`, to read the maps.")
        if table_key is not None:
            return cls(_named(sdata, table_key, list(sdata.tables), "table_key"), True)
        if labels_key is not None:
            return cls(_named(sdata, labels_key, list(sdata.labels), "labels_key"), False)
        clean = [one.table_key for one in results(sdata) if one.step == "tl.decontaminate" and one.table is not None]
        if not _matching("cell_types", list(sdata.labels)):
            if not clean:
                raise ValueError("The object has no cell types. Run `tl.ssam` first, or name cells in `table_key`.")
            return cls(_named(sdata, clean, clean, "table_key"), True)
        maps = _named(sdata, "cell_types", list(sdata.labels), "labels_key")
        clean.sort(key=lambda key: key.endswith("decontaminated_table"))
        by_points = {_points(sdata, key): key for key in clean}
        if all(_points(sdata, key) in by_points for key in maps.values()):
            return cls({sample: by_points[_points(sdata, key)] for sample, key in maps.items()}, True)
        return cls(maps, False)

    def __str__(self) -> str:
        return f"the {'cells of' if self.are_cells else 'maps'} {listed(list(self.keys.values()), 3)}"

    def has_domains(self, sdata: SpatialData) -> bool:
        """Whether all of them do."""
        for key in self.keys.values():
            if self.are_cells and "domain" in sdata.tables[key].obs:
                continue
            labels_key = _map_under(sdata, key) if self.are_cells else key
            if labels_key is None or domains_of(sdata, labels_key, None) is None:
                return False
        return True

    def maps(self, sdata: SpatialData, columns: Sequence[str]) -> dict[str, list[ClassMap]]:
        """By sample, a map for each of `columns`, after one of the samples on its slide if it has such."""
        if unknown := [column for column in columns if column not in MAP_COLUMNS]:
            raise ValueError(f"Maps have only {listed(MAP_COLUMNS)}. For {listed(unknown)}, name cells in `table_key`.")
        maps = {sample: [_class_map(sdata, key, column) for column in columns] for sample, key in self.keys.items()}
        for alike in zip(*maps.values(), strict=True):
            _check_same_meaning(alike)
        for sample, key in self.keys.items():
            if (outlines := sample_outlines(sdata, _points(sdata, key))) is not None:
                names = outlines.index if len(self.keys) == 1 else f"{sample} " + outlines.index
                maps[sample].insert(0, _painted(outlines.set_axis(names), read_class_map(sdata, key, strict=False)))
        return maps

    def labels(self, sdata: SpatialData, columns: Sequence[str]) -> dict[str, pd.DataFrame]:
        """By sample, each cell's ``sample`` and `columns`. A single table may have a column of samples itself."""
        frames = {}
        for sample, key in self.keys.items():
            obs = cell_table(sdata, key).obs
            names = obs["sample"].array if len(self.keys) == 1 and "sample" in obs else [sample] * len(obs)
            if len(self.keys) > 1 and "sample" in obs and sample_outlines(sdata, _points(sdata, key)) is not None:
                names = obs["sample"].cat.rename_categories(f"{sample} {{}}".format).array
            values = {"sample": _as_names(names)} | {column: cell_labels(sdata, key, column) for column in columns}
            frames[sample] = pd.DataFrame(values)
        for column in columns:
            sources = [_source_map(sdata, key, column) for key in self.keys.values()]
            _check_same_meaning([one for one in sources if one is not None])
        if "cluster" in columns and sum(one["cluster"].eq("c0").any() for one in frames.values()) > 1:
            raise ValueError("Each sample's cells were clustered alone, so 'c0' differs between them. Use 'cell_type'.")
        return frames


def _painted(outlines: gpd.GeoSeries, like: ClassMap) -> ClassMap:
    """The samples as a map with the same pixels."""
    grid, names = like.grid, dict(enumerate(outlines.index, 1))
    pixels = blank(grid.shape[-2:], label_dtype(len(names)))
    for label, outline in enumerate(outlines.to_numpy()[:, None], 1):
        _, rows, columns = pixels_in(outline, lambda xy: (xy - grid.origin[:2]) / grid.pixel_size, pixels.shape)
        pixels[rows, columns] = label
    table = AnnData(obs=pd.DataFrame({"label": list(names), "sample": list(names.values())}, list(map(str, names))))
    array = like.array.copy(data=np.broadcast_to(pixels, grid.shape))
    return replace(like, array=array, table=table, column="sample", names=names)


def combinations(sample: str, maps: Sequence[ClassMap], columns: Sequence[str]) -> pd.DataFrame:
    """The labels of every combination of some maps' classes, in C order. Background comes first and is missing."""
    names, columns = [class_names(one) for one in maps], ["sample"] * (len(maps) > len(columns)) + [*columns]
    sizes = [len(some) + 1 for some in names]
    codes = np.indices(sizes).reshape(len(sizes), math.prod(sizes)) - 1
    labels = dict(zip(columns, map(pd.Categorical.from_codes, codes, names, strict=True), strict=True))
    return pd.DataFrame({"sample": pd.Categorical([sample] * math.prod(sizes)), **labels})


def joined(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The samples' rows together. Labels stay categorical, in the order of the sample that has most of them."""
    whole = pd.concat(frames, ignore_index=True)
    for column in frames[0].select_dtypes("category"):
        orders = [one[column].cat.categories for one in frames]
        longest_first = orders if column == "sample" else sorted(orders, key=len, reverse=True)
        whole[column] = pd.Categorical(whole[column], list(dict.fromkeys(itertools.chain(*longest_first))))
    return whole


def _matching(name: str, available: Sequence[str]) -> list[str]:
    """The element of this name, or else those that `tl.ssam` or `concatenate` named after it and a sample."""
    if name in available:
        return [name]
    return [key for key in available if key.endswith(f"_{name}") or key.startswith(f"{name}-")]


def _named(sdata: SpatialData, given: Keys, available: Sequence[str], what: str) -> dict[str, str]:
    if isinstance(given, Mapping):
        return dict(zip(map(str, given), resolve(list(given.values()), available, [], what), strict=True))
    if isinstance(given, str) and (found := _matching(given, available)) and found != [given]:
        # A store lists its elements in no fixed order.
        named = {key.removesuffix(f"_{given}").removeprefix(f"{given}-"): key for key in natsorted(found)}
    else:
        keys = resolve(given, available, [], what)
        named = {_STEM.sub("", key) or "sample": key for key in keys}
        named = named if len(named) == len(keys) else dict(zip(keys, keys, strict=True))
    points = [one for key in named.values() if (one := _points(sdata, key))]
    if len(set(points)) < len(points):
        raise ValueError(
            f"Some of {listed(list(named.values()))} describe the same molecules, so they are not separate samples. "
            f"Choose with `{what}={{sample: key, ...}}`."
        )
    return named


def _points(sdata: SpatialData, key: str) -> tuple[str, ...]:
    record = lookup(sdata, key)
    return tuple(sorted(record.points)) if record else ()


def _class_map(sdata: SpatialData, labels_key: str, column: str) -> ClassMap:
    if column == "cell_type":
        return read_class_map(sdata, labels_key)
    if (domains := domains_of(sdata, labels_key, None)) is None:
        raise ValueError(f"{labels_key!r} has no domains. Run `tl.domains` first.")
    return domains


def _map_under(sdata: SpatialData, table_key: str) -> str | None:
    """The map of types that was made from the same molecules as a table."""
    return map_under(sdata, points) if (points := _points(sdata, table_key)) else None


def _source_map(sdata: SpatialData, table_key: str, column: str) -> ClassMap | None:
    """The map from which a column of a table was read or, if the table lacks it, can be."""
    table = sdata.tables[table_key]
    if column not in table.obs:
        labels_key = _map_under(sdata, table_key) if column in MAP_COLUMNS else None
        return None if labels_key is None else _class_map(sdata, labels_key, column)
    if (record := column_records(table).get(column)) is None:
        return None
    kind = "domain" if column.endswith("domain") else "cell_type"
    key = record.params.get("domains_key" if kind == "domain" else "labels_key", "")
    return read_class_map(sdata, key, kind, strict=False) if key in sdata.labels else None


def cell_labels(sdata: SpatialData, table_key: str, column: str) -> pd.Categorical:
    """A column of a table of cells, as names. Types and domains that it lacks come from its sample's maps."""
    obs = sdata.tables[table_key].obs
    if column in obs:
        names = _as_names(obs[column].array)
        return names.remove_categories(names.categories.intersection([UNASSIGNED]))
    if (class_map := _source_map(sdata, table_key, column)) is None:
        raise ValueError(
            f"{table_key!r} has no column {column!r}. Run `tl.label_cells` on it, or choose from "
            f"{listed(list(obs.columns))}."
        )
    if column == "cell_type" and (model := model_of_map(sdata, class_map)):
        counts, genes, places = counts_of(sdata, table_key, _points(sdata, table_key), model.genes)
        return pd.Categorical.from_codes(model.on(genes).type_cells(counts, places).types, model.names)
    return _commonest(sdata, table_key, class_map)


def _commonest(sdata: SpatialData, table_key: str, class_map: ClassMap) -> pd.Categorical:
    names = class_names(class_map)
    (under,) = classes_under_cells(sdata, table_key, class_map, [(read_classes(class_map, names).data, None)])
    return pd.Categorical.from_codes(commonest_classes(*under)[0] - 1, names)


def _as_names(values: Sequence) -> pd.Categorical:
    return pd.Categorical(values).rename_categories(str)


def _check_same_meaning(maps: Sequence[ClassMap]) -> None:
    """Numbers name the same types or domains only in maps that were found together."""
    numbered = {_origin(one): one for one in maps if one.result and any(map(str.isdecimal, one.names.values()))}
    if len(numbered) > 1:
        raise ValueError(
            f"{listed([one.key for one in numbered.values()], 2)} were found separately, so a number means something "
            "else in each. Analyse the samples together with `tl.ssam(samples=...)`, or give every one a name."
        )


def _origin(class_map: ClassMap) -> str:
    assert class_map.result is not None
    model, contents = class_map.result.model, class_map.result.contents
    return str(model.get("found_in") or contents.get("signatures") or fingerprint_of(np.asarray(class_map.table.X)))
