"""A segmentation that is a column of cell ids in the points."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spotfield._core.geometry.hulls import reach_of
from spotfield._core.molecules.shards import Molecules
from spotfield._core.molecules.vendors import find_column
from spotfield._core.runtime.checks import listed
from spotfield._core.runtime.tasks import run, task
from spotfield._elements.points.batches import Batch
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation import cell_ids
from spotfield._settings import logger

FOV_COLUMNS = ("fov", "FOV", "fov_name")
_PLACE_KEYS = ("id", "fov", "patch")


def _ids_and_fovs(batch: Batch, column: str, by_element: bool) -> tuple[np.ndarray, pd.Index, pd.Index]:
    """For each row a code, and for each code the id and the field of view as text."""
    id_codes, ids = pd.factorize(batch.frame[column], use_na_sentinel=False)
    fov_codes, fovs = np.zeros(len(id_codes), int), pd.Index([batch.key if by_element else ""])
    if name := find_column(batch.frame.columns, FOV_COLUMNS):
        fov_codes, fovs = pd.factorize(batch.frame[name], use_na_sentinel=False)
    codes, pairs = pd.factorize(id_codes * len(fovs) + fov_codes)
    id_codes, fov_codes = np.divmod(pairs, max(len(fovs), 1))
    return codes, cell_ids.as_ids(ids)[id_codes], cell_ids.as_ids(fovs)[fov_codes]


def _places(batch: Batch, *, column: str, by_element: bool) -> pd.DataFrame:
    codes, ids, fovs = _ids_and_fovs(batch, column, by_element)
    x, y = batch.coords[:, 0], batch.coords[:, 1]
    placed = np.isfinite(x + y)
    codes, x, y = codes[placed], x[placed], y[placed]
    patch = (np.floor(x / cell_ids.PATCH) % 2**12 * 2**12 + np.floor(y / cell_ids.PATCH) % 2**12).astype(np.int64)
    rows = pd.DataFrame({"key": codes * 2**24 + patch, "x0": x, "y0": y, "x1": x, "y1": y})
    places = cell_ids.boxes_by(rows, ["key"])
    codes, patch = np.divmod(places.pop("key").to_numpy(), 2**24)
    return places.assign(id=ids[codes], fov=fovs[codes], patch=patch)


def _without_markers(places: pd.DataFrame, source: str) -> pd.DataFrame:
    marked = cell_ids.means_no_cell(places["id"])
    places = places[~marked]
    boxes = cell_ids.boxes_by(places, ["id"])
    marker = _unusual_marker(places, boxes[boxes["id"] != "0"])
    if marker is not None:
        logger.warning(f"In {source}, the id {marker!r} lies all over the slide and is read as no cell.")
        places, boxes = places[places["id"] != marker], boxes[boxes["id"] != marker]
    zero, spans = (boxes["id"] == "0").to_numpy(), cell_ids.spans(boxes)
    # Ids that count from 0 have a cell 0, which is as large as the others. As a marker, 0 lies everywhere.
    if zero.any() and not zero.all():
        smallest, largest = (0, 2) if marked.any() or marker is not None else (0.3, 1.5)
        if smallest * np.median(spans[~zero]) <= spans[zero][0] <= min(largest * spans[~zero].max(), 100):
            return places
    return places[places["id"] != "0"]


def _unusual_marker(places: pd.DataFrame, boxes: pd.DataFrame) -> str | None:
    """The one id that is far too wide for a cell, if it fills its extent or lies wherever the cells do."""
    large = boxes["id"][cell_ids.spanning(boxes[["x0", "y0", "x1", "y1"]].to_numpy())]
    if len(large) != 1:
        return None
    own = places[places["id"] == large.iloc[0]]
    is_everywhere = places["patch"].drop_duplicates().isin(own["patch"]).mean() > 0.5
    return large.iloc[0] if is_everywhere or cell_ids.scattered(own, ["id"]).empty else None


def _restart(places: pd.DataFrame, column: str) -> bool:
    """Whether ids start again in each field of view, rather than name cells that lie across their borders."""
    parts = cell_ids.boxes_by(places, ["id", "fov"])
    parts = parts[parts["id"].duplicated(keep=False)]
    if not len(parts):
        return False
    whole = cell_ids.boxes_by(parts, ["id"]).set_index("id")
    filled = pd.Series(cell_ids.spans(parts)).groupby(parts["id"].to_numpy()).sum()[whole.index].to_numpy()
    return column == "cell_ID" or (cell_ids.spans(whole) - filled > 20).mean() > 0.25


@dataclass(frozen=True)
class ColumnSource:
    """The cells that a column names. Each is one segment."""

    column: str
    columns: list[str]  #: those that must be read
    by_element: bool  #: whether each points element is a field of view
    by_fov: bool  #: whether a cell's name is ``{id}_{fov}``
    names: pd.Index
    hulls: np.ndarray  #: until they are measured, of the cells' bounding boxes

    @classmethod
    def read(cls, slide: Slide, column: str) -> ColumnSource:
        if missing := [points for points in slide.points.values() if column not in points.columns]:
            raise ValueError(
                f"`cell_column`: there is no {column!r}. The columns are {listed(list(missing[0].columns), 30)}."
            )
        source, by_element = f"the column {column!r}", len(slide.keys) > 1
        fovs = (find_column(points.columns, FOV_COLUMNS) for points in slide.points.values())
        columns = [column, *filter(None, fovs)]
        tasks = [task(_places, batch, column=column, by_element=by_element) for batch in slide.batches(columns)]
        parts: list[pd.DataFrame] = []
        for part in run(tasks, "Reading cell ids"):
            parts.append(part)
            if sum(map(len, parts[1:])) > max(len(parts[0]), 1_000_000):
                parts = [cell_ids.boxes_by(pd.concat(parts), _PLACE_KEYS)]
        places = _without_markers(cell_ids.boxes_by(pd.concat(parts), _PLACE_KEYS), source)
        if not len(places):
            raise ValueError(
                f"No molecule has a cell in {source}. Name another column, or shapes or labels in `cells_key`."
            )
        if by_fov := _restart(places, column):
            logger.info(f"The ids in {source} start again in each field of view, so cells are named ID_FOV.")
            places = places.assign(id=places["id"] + "_" + places["fov"])
        cell_ids.refuse_scattered(cell_ids.scattered(places, ["id"]), source)
        boxes = cell_ids.boxes_by(places, ["id"])
        boxes = boxes.assign(length=boxes["id"].str.len()).sort_values(["length", "id"])
        cell_ids.check_sizes(boxes[["x0", "y0", "x1", "y1"]].to_numpy(), boxes["id"].to_numpy(), source)
        corners = [reach_of(boxes[[f"x{i}", f"y{j}"]].to_numpy()) for i in "01" for j in "01"]
        return cls(column, columns, by_element, by_fov, pd.Index(boxes["id"].array), np.maximum.reduce(corners))

    def segments(self, batch: Batch) -> np.ndarray:
        """Each row's cell, or -1."""
        codes, ids, fovs = _ids_and_fovs(batch, self.column, self.by_element)
        names = ids + "_" + fovs if self.by_fov else ids
        found = pc.index_in(pa.array(names.array, pa.large_string()), pa.array(self.names.array, pa.large_string()))
        return found.fill_null(-1).to_numpy().astype(np.int32)[codes]


def carried_segments(molecules: Molecules) -> np.ndarray:
    """The finder of a column, whose segments travel with the molecules."""
    return molecules["segment"]
