"""Types that the user gives for the segmented cells: a table's column, a reference or a cell-type map."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.cells.slide_model import sample_cells
from spotfield._core.field.bandwidth import choose_bandwidth
from spotfield._core.geometry.hulls import DIRECTIONS, centres_of, reach_of
from spotfield._core.model.reference import likeliest_reference_types
from spotfield._core.model.units import SPACING, Part, sample_heaps
from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.class_maps import read_class_map
from spotfield._elements.maps.class_pixels import derived_record
from spotfield._elements.maps.tissue_models import NamedModel, stored_model
from spotfield._elements.references.matching import Reference
from spotfield._elements.segmentation.cell_ids import as_ids
from spotfield._elements.segmentation.segments import Segments
from spotfield._elements.store.fingerprints import fingerprint_of
from spotfield._elements.store.frame import apply
from spotfield._elements.store.rasters import values_at
from spotfield._elements.store.record import Record

_SAMPLE_SHARE = 0.5  # of the map's sample
# What annotation tools write where they have no label.
_NO_TYPE = {
    "unknown",
    "unassigned",
    "reject",
    "unlabelled",
    "unlabeled",
    "unclassified",
    "undetermined",
    "none",
    "nan",
    "na",
    "",
}


@dataclass
class GivenTypes:
    """A type for each cell."""

    codes: np.ndarray  #: positions in `names`; -1 where unknown
    names: list[str]
    origin: Record | None = None  #: that of a step that read only the map that they come from

    def enter(self, record: Record) -> None:
        """Add where they come from to a record."""
        for name in ("inputs", "sources", "legends") if self.origin else ():
            getattr(record, name).update(getattr(self.origin, name))
        record.contents["types"] = fingerprint_of(self.codes, self.names)


def check_one_source(
    sdata: SpatialData, signatures: object, groupby: str | None, table_key: str | None, labels_key: str | None
) -> None:
    """Refuse options that contradict each other or name nothing, before any long work."""
    if sum(source is not None for source in (signatures, table_key, labels_key)) > 1:
        raise ValueError("Cell types come from one of `signatures`, `table_key` and `labels_key`. Give only one.")
    if groupby is not None and signatures is None and table_key is None:
        raise ValueError("`groupby` names a column of `signatures` or of the table `table_key`. Give one of them too.")
    if table_key is not None:
        if table_key not in sdata.tables:
            raise ValueError(
                f"`table_key`: there is no {table_key!r}. The choices are: {listed(list(sdata.tables)) or 'none'}."
            )
        if groupby not in (obs := sdata.tables[table_key].obs):
            raise ValueError(f"Name the column of cell types in `groupby`. {table_key!r} has {listed(list(obs), 30)}.")
    if labels_key is not None:
        read_class_map(sdata, labels_key)


def matched_cells(table: AnnData, segments: Segments) -> np.ndarray:
    """Each row's cell or -1, by whichever of the table's ids names most of them."""
    obs = table.obs
    columns = [name for name in (table.uns.get("spatialdata_attrs", {}).get("instance_key"), "cell_id") if name in obs]
    matches = [segments.names.get_indexer(as_ids(ids)) for ids in (*(obs[name] for name in columns), obs.index)]
    return max(matches, key=lambda found: len(np.unique(found[found >= 0])))


def as_types(labels: pd.Series) -> pd.Categorical:
    """A user's labels, missing where they say that the type is not known."""
    types = pd.Categorical(labels)
    return types.remove_categories([name for name in types.categories if str(name).strip().casefold() in _NO_TYPE])


def from_table(table: AnnData, groupby: str, segments: Segments) -> GivenTypes:
    """The types in a column."""
    obs, cells, types = table.obs, matched_cells(table, segments), as_types(table.obs[groupby])
    codes = np.full(len(segments.names), -1)
    codes[cells[cells >= 0]] = types.codes[cells >= 0]
    if (codes < 0).all():
        raise ValueError(
            f"No cell has a type in the table. Its ids begin {listed(list(obs.index[:3]))} and the cells' begin "
            f"{listed(list(segments.names[:3]))}. Name the table that belongs to this segmentation."
        )
    return GivenTypes(codes, list(as_ids(types.categories)))


def from_map(sdata: SpatialData, labels_key: str, segments: Segments) -> GivenTypes:
    """The commonest type among five places of each cell, through the planes of a 3D map."""
    class_map = read_class_map(sdata, labels_key)
    to_pixels = np.linalg.inv(segments.slide.frame.to_microns(sdata.labels[labels_key], labels_key))
    centres = centres_of(segments.hulls)
    radii = segments.hulls - reach_of(centres)
    places = apply(
        to_pixels, np.concatenate([centres, *(centres + radii[:, [k]] * DIRECTIONS[:, k] / 2 for k in (0, 4, 8, 12))])
    )
    if class_map.array.ndim == 3:
        planes = (np.arange(4) + 0.5) / 4 * class_map.array.shape[0]
        places = np.column_stack([np.tile(places, (len(planes), 1)), np.repeat(planes, len(places))])
    names = list(dict.fromkeys(class_map.names.values()))
    of_label = np.array([*(names.index(name) for name in class_map.names.values()), -1])
    seen = of_label[pd.Index(list(class_map.names)).get_indexer(values_at(class_map.array.data, places))]
    cell = np.resize(np.arange(len(centres)), len(seen))[seen >= 0]
    if not len(cell):
        raise ValueError(f"No cell lies on a labelled pixel of {labels_key!r}. Name the map of these points.")
    votes = sparse.csr_array((np.ones(len(cell)), (cell, seen[seen >= 0])), (len(centres), len(names)))
    codes = np.where(np.diff(votes.indptr) > 0, np.asarray(votes.argmax(axis=1)).ravel(), -1)
    return GivenTypes(codes, names, derived_record(sdata, "", {}, class_map))


def from_reference(reference: Reference, counts: sparse.csr_array) -> GivenTypes:
    """Each cell's likeliest type. Scaled signatures are read as log fold changes."""
    means = np.exp(reference.profiles) if reference.scaled else reference.profiles
    return GivenTypes(likeliest_reference_types(counts[:, reference.positions], means), list(reference.names))


def model_for(
    sdata: SpatialData, segments: Segments, labels_key: str | None, given: GivenTypes | None, seed: int
) -> NamedModel:
    """The model of the `given` types; or else the stored one; or else one that is fitted to these cells."""
    if given is None and (stored := stored_model(sdata, segments.slide.keys, labels_key)):
        return stored
    tiles, spacing = segments.tiles, SPACING * choose_bandwidth(segments.tiles)
    cells, counts, places = sample_cells(tiles, segments.cells, tiles.genes, spacing, _SAMPLE_SHARE)
    if given is not None:
        return NamedModel.of_labels(Part(counts, places), given.codes[cells], given.names, tiles.genes)
    part = Part(counts, places) if counts.nnz else sample_heaps(tiles, tiles.genes, spacing, _SAMPLE_SHARE)
    return NamedModel.of_cells([part], tiles.genes, seed)
