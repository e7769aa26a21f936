"""Class maps: labels whose values are cell types or domains, with a table that names them."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData
from xarray import DataArray

from spotfield._core.geometry.grid import Grid, Raster
from spotfield._core.runtime.checks import check_positive, listed
from spotfield._elements.maps.colors import distinct_colors
from spotfield._elements.maps.fields import fields_of
from spotfield._elements.maps.names import keeping_readers
from spotfield._elements.store.changes import transaction
from spotfield._elements.store.frame import Frame, matrices, shared_system
from spotfield._elements.store.freshness import check_fresh, check_readable
from spotfield._elements.store.lookup import lookup, regions_of, results
from spotfield._elements.store.rasters import PYRAMID, as_image, as_labels, as_pyramid, computed, finest, needs_pyramid
from spotfield._elements.store.record import Record
from spotfield._elements.store.results import annotating, store

_MOST_SHOWN, _LEAST_SHOWN = 100, 2e-4
_STEPS = {"cell_type": "tl.map_cell_types", "domain": "tl.domains"}


def stored_colors(table: AnnData, column: str) -> dict[str, str]:
    """The colour of each category of a column, if the table has them."""
    colors = table.uns.get(f"{column}_colors", ())
    if column not in table.obs or not isinstance(table.obs[column].dtype, pd.CategoricalDtype):
        return {}
    categories = table.obs[column].cat.categories
    return dict(zip(map(str, categories), map(str, colors), strict=True)) if len(colors) == len(categories) else {}


def our_tables(sdata: SpatialData) -> list[AnnData]:
    """The tables of all results."""
    return [record.table for record in results(sdata) if record.table is not None]


def colors_for(
    sdata: SpatialData, names: Sequence[str], column: str = "cell_type", fresh: Sequence[str] | None = None
) -> list[str]:
    """A colour for each name: the one that it has in another result of ours, else its `fresh` one or a new one."""
    colors: dict[str, str] = {}
    for table in our_tables(sdata):
        for name, color in stored_colors(table, column).items():
            if name in names and name not in colors and color not in colors.values():
                colors[name] = color
    for name, color in zip(names, fresh or (), strict=False):
        if color not in colors.values():
            colors.setdefault(name, color)
    new = [name for name in names if name not in colors]
    taken = [color for color in colors.values() if color.startswith("#")]
    colors.update(zip(new, distinct_colors(len(new), taken), strict=True))
    return [colors[name] for name in names]


def captioned(name: str, markers: str, suggestion: Any) -> str:
    """A name with any markers and, while it is only a number, with its suggested name marked as a question."""
    guess = f" ({suggestion}?)" if isinstance(suggestion, str) and suggestion and name[:1].isdecimal() else ""
    return name + guess if markers in name else f"{name}{guess}: {markers}"


def label_dtype(n_classes: int) -> type:
    """The smallest type for labels 0 to `n_classes`."""
    return np.uint8 if n_classes < 256 else np.uint16


def class_table(
    key: str,
    column: str,
    names: Sequence[str],
    X: Any,
    var_names: Sequence[str],
    colors: Sequence[str],
    obs: Mapping[str, Any],
) -> AnnData:
    """The table of the labels `key`, whose value i + 1 is ``names[i]``."""
    rows = {"label": np.arange(1, len(names) + 1, dtype=np.int32), column: pd.Categorical(names, categories=names)}
    obs = pd.DataFrame({**rows, **obs}, index=rows["label"].astype(str))
    table = AnnData(X, obs=obs, var=pd.DataFrame(index=list(var_names)), uns={f"{column}_colors": np.array(colors)})
    return annotating(table, key, "label")


def store_class_map(
    sdata: SpatialData,
    key: str,
    record: Record,
    raster: Raster,
    frame: Frame,
    table: AnnData,
    *,
    score: np.ndarray | None = None,
    companions: Mapping[str, Any] | None = None,
) -> None:
    """Add labels `key`, their `class_table` and, if given, the image ``{key}_score`` and further elements."""
    record.geometry = {"grid": asdict(raster.grid), "frame": frame.to_dict()}
    elements = {key: as_labels(raster, frame)}
    if needs_pyramid(raster.grid):
        elements[key + PYRAMID] = as_pyramid(elements[key], raster.data)
        legend = AnnData(obs=table.obs.copy(), uns={name: table.uns[name] for name in table.uns if "_colors" in name})
        elements[f"{key}{PYRAMID}_table"] = annotating(legend, key + PYRAMID, "label")
    if score is not None:
        elements[f"{key}_score"] = as_image(score[None], ["score"], raster.grid, frame)
    elements |= companions or {}
    for link in (one.uns["spatialdata_attrs"] for one in elements.values() if isinstance(one, AnnData)):
        # spatialdata looks for a name `in` the region, and would offer these tables for the map `key` as well.
        link["region"] = [link["region"]]
    with transaction(sdata), keeping_readers(sdata, key, "domain" if "domain" in table.obs else "cell_type"):
        store(sdata, key, record, table, elements, content=[table.X, table.obs])


@dataclass
class ClassMap:
    """A class map in an object. Its pixels are read only when asked for."""

    key: str
    array: DataArray  # lazy, (z,) y, x
    grid: Grid  # in µm
    frame: Frame
    table: AnnData
    column: str  # that has the names
    names: dict[int, str]  # by label, in the table's order
    colors: dict[str, str]  # by name
    score: DataArray | None  # lazy, (z,) y, x
    result: Record | None  # None for a user's own map

    @property
    def captions(self) -> dict[str, str]:
        """By name, the name with its markers."""
        markers = self.table.obs.get("markers", [""] * len(self.names)) if self.result else [""] * len(self.names)
        guesses = self.table.obs.get("suggested_name", [None] * len(self.names))
        return {
            name: captioned(name, genes, guess)
            for name, genes, guess in zip(self.names.values(), markers, guesses, strict=True)
        }

    @property
    def shown_names(self) -> list[str]:
        """The names that a plot has room for. Of an atlas's many types, those are the largest on this slide."""
        sizes = pd.Series(np.asarray(self.table.obs.get("n_pixels", 1)), list(self.names.values()))
        if len(sizes) <= _MOST_SHOWN:
            return list(sizes.index.unique())
        largest = set(sizes[sizes > _LEAST_SHOWN * sizes.sum()].nlargest(_MOST_SHOWN).index)
        return [name for name in sizes.index.unique() if name in largest]

    def raster(self) -> Raster:
        return Raster(self.grid, computed(self.array.data))


def placed(element: Any, key: str, geometry: Mapping[str, Any], of_points: Frame | None = None) -> tuple[Grid, Frame]:
    """Where a raster of ours lies now, after any crop, new transformation or renamed coordinate system."""
    grid, made_in = Grid.from_dict(geometry["grid"]), Frame.from_dict(geometry["frame"])
    shape = finest(element).shape[-grid.ndim :]
    if shape != grid.shape:
        now = matrices(element)
        # `concatenate` adds a suffix to the names of coordinate systems.
        pairs = [
            (matrix, now[new])
            for frame in filter(None, (made_in, of_points))
            for old, matrix in frame.to_systems.items()
            for new in now
            if f"{new}-".startswith(f"{old}-")
        ]
        pairs.append((next(iter(made_in.to_systems.values())), next(iter(now.values()))))
        readings = [np.linalg.solve(*pair) for pair in pairs]
        to_microns = next((one for one in readings if _is_crop(one, shape, grid)), readings[0])
        linear = to_microns[: grid.ndim, : grid.ndim]
        if not np.allclose(linear, np.eye(grid.ndim) * linear[0, 0], atol=1e-6) or linear[0, 0] <= 0:
            raise ValueError(f"{key!r} has been resampled since it was made. Run the step that made it again.")
        grid = Grid(tuple(to_microns[: grid.ndim, 3].tolist()), float(linear[0, 0]), shape)
    return grid, Frame.of(element, grid.matrix)


def _is_crop(to_microns: np.ndarray, shape: tuple[int, ...], whole: Grid) -> bool:
    to_whole, ndim = np.linalg.solve(whole.matrix, to_microns), whole.ndim
    corner = to_whole[:ndim, 3][::-1]
    # A query may misplace its crop by one pixel.
    inside = (corner > -1.5).all() and (corner + shape < np.add(whole.shape, 1.5)).all()
    return bool(inside) and np.allclose(to_whole[:ndim, :ndim], np.eye(ndim), atol=1e-6)


def _on_its_points(sdata: SpatialData, key: str, result: Record, *, follow: bool) -> tuple[Grid, Frame]:
    """A map's place. With `follow`, points that have had new transformations since take an untouched map along."""
    field = next((one for one in fields_of(result) if one.points == result.points), None)
    of_points = field.frame_now(sdata) if field else None
    grid, frame = placed(sdata.labels[key], key, result.geometry, of_points)
    untouched = frame.resembles(Frame.from_dict(result.geometry["frame"]), grid.ndim)
    if follow and field and of_points and untouched and not frame.resembles(of_points, grid.ndim):
        # New coordinates, as `spatialdata.transform` gives, leave the molecules where they were.
        with suppress(ValueError):
            frame = field.open(sdata)[0].frame
    return grid, frame


def _foreign_grid(element: Any, pixel_size: float | None) -> Grid:
    """A user's map, taken to be in µm in its coordinate system unless `pixel_size` says otherwise."""
    to_systems, shape = matrices(element), finest(element).shape
    matrix = to_systems[shared_system(to_systems) or ""]
    own_size = float(np.sqrt(abs(np.linalg.det(matrix[:2, :2]))))
    size = pixel_size or own_size
    return Grid(tuple((matrix[: len(shape), 3] * size / own_size).tolist()), size, shape)


def _table_of(sdata: SpatialData, key: str, column: str) -> AnnData | None:
    own = f"{key}_table" if (result := lookup(sdata, key)) is None else result.table_key
    for name in filter(sdata.tables.__contains__, itertools.chain([own], sdata.tables)):
        table = sdata.tables[name]
        if (key in regions_of(table) or name == f"{key}_table") and {"label", column} <= set(table.obs):
            return table
    return None


def read_class_map(
    sdata: SpatialData, key: str, column: str = "cell_type", *, pixel_size: float | None = None, strict: bool = True
) -> ClassMap:
    """The map `key`, ours or a user's, whose table has the `obs` columns ``label`` and `column`."""
    check_positive(pixel_size=pixel_size)
    table = _table_of(sdata, key, column) if key in sdata.labels else None
    if table is None:
        others = [name for name in sdata.labels if _table_of(sdata, name, column) is not None]
        raise ValueError(
            f"The object has no labels {key!r} with a table that has the columns 'label' and {column!r}. "
            f"Run `{_STEPS[column]}` first" + (f", or name one of {listed(others)}." if others else ".")
        )
    check_readable(sdata, key)
    element, result, score = sdata.labels[key], lookup(sdata, key), None
    if result is None or key not in result.elements:
        result, grid = None, _foreign_grid(element, pixel_size)
        frame = Frame.of(element, grid.matrix)
    else:
        check_fresh(sdata, result, strict=strict)
        grid, frame = _on_its_points(sdata, key, result, follow=strict)
        if pixel_size not in (None, grid.pixel_size):
            raise ValueError(
                f"`pixel_size` is for your own maps; a pixel of {key!r} is {grid.pixel_size:g} µm. Leave it out."
            )
        score = next((finest(sdata.images[name])[0] for name in result.elements if name in sdata.images), None)
    column = "state" if result and key != result.key and "state" in table.obs else column
    names = dict(zip(table.obs["label"].astype(int).tolist(), map(str, table.obs[column]), strict=True))
    distinct = list(dict.fromkeys(names.values()))
    colors = stored_colors(table, column) or dict(zip(distinct, colors_for(sdata, distinct, column), strict=True))
    return ClassMap(key, finest(element), grid, frame, table, column, names, colors, score, result)
