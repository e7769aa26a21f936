"""Tables in the files that other tools read."""

import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata
import pandas as pd
from spatialdata import SpatialData

from spotfield._core.runtime.checks import listed
from spotfield._elements.points.batches import as_text
from spotfield._elements.store.cell_tables import cell_table
from spotfield._settings import logger

GROUP_COLUMNS = ("cell_type", "cluster")
#: The file of `export_xenium_ranger` that says which cell each of Ranger's inputs is.
RANGER_NAMES = "cell_ids.csv"


def export_h5ad(sdata: SpatialData, path: str | os.PathLike[str], *, table_key: str | None = None) -> None:
    """Write a table as an h5ad file, for scanpy or Seurat.

    Parameters
    ----------
    sdata
        The object.
    path
        The file.
    table_key
        The table. By default the first of ``decontaminated_table``, ``sparcle_table``, ``counts_table`` and
        ``found_cells_table`` that exists.

    Returns
    -------
    Nothing; the object is not changed.

    Examples
    --------
    >>> sf.io.export_h5ad(sdata, "cells.h5ad")
    >>> sf.io.export_h5ad(sdata, "maxima.h5ad", table_key="maxima_table")
    """
    import h5py

    table = cell_table(sdata, table_key)
    # In memory first, since HDF5 answers a full disk with a traceback for every open part of the file.
    content = io.BytesIO()
    with h5py.File(content, "w") as root, anndata.settings.override(allow_write_nullable_strings=True):
        anndata.io.write_elem(root, "/", table)
        anndata.io.write_elem(root, "obs", _with_plain_text(table.obs))
        anndata.io.write_elem(root, "var", _with_plain_text(table.var))
        # Before version 0.12, anndata stops at an entry that is None.
        names: list[str] = []
        root.visit(names.append)
        for name in [name for name in names if root[name].attrs.get("encoding-type") == "null"]:
            del root[name]
    with _replacing(path) as file:
        file.write_bytes(content.getvalue())


def _with_plain_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Under pandas 3 all text would get a mask of missing values, which older readers do not expect."""
    whole = [name for name, column in frame.items() if column.dtype == "str" and column.notna().all()]
    return frame.astype(dict.fromkeys(whole, object)).set_axis(frame.index.astype(object))


def export_cell_groups(
    sdata: SpatialData,
    path: str | os.PathLike[str],
    *,
    table_key: str | None = None,
    column: str | None = None,
    ranger_folder: str | os.PathLike[str] | None = None,
    cell_id_map: str | os.PathLike[str] | None = None,
) -> None:
    """Write the cell-groups CSV that Xenium Explorer imports: ``cell_id`` and ``group``.

    Cells without a group are left out, as are those that the bundle lacks: in the vendor's own, the cells that
    spotfield found. A name that a spreadsheet would run as a formula gets an apostrophe in front.

    Parameters
    ----------
    sdata
        The object.
    path
        The file.
    table_key
        A table of cells; the default is as in :func:`export_h5ad`. The ids are its column ``cell_id``, else its index.
    column
        The ``obs`` column of groups. By default ``cell_type``, else ``cluster``.
    ranger_folder, cell_id_map
        For a bundle that Xenium Ranger made from :func:`export_xenium_ranger`, whose cells have new ids: the folder
        of that export, and the bundle's ``cell_id_map.csv`` or ``cell_id_map.csv.gz``.

    Returns
    -------
    Nothing; the object is not changed.

    Examples
    --------
    >>> sf.tl.label_cells(sdata, table_key="sparcle_table")
    >>> sf.io.export_cell_groups(sdata, "groups.csv")
    >>> sf.io.export_cell_groups(sdata, "groups.csv", ranger_folder="ranger", cell_id_map="outs/cell_id_map.csv.gz")
    """
    if (ranger_folder is None) != (cell_id_map is None):
        raise ValueError("Ranger's new ids need both `ranger_folder` and `cell_id_map`.")
    obs = cell_table(sdata, table_key).obs
    chosen = next((name for name in ([column] if column else GROUP_COLUMNS) if name in obs), None)
    if chosen is None:
        raise ValueError(
            f"The table has no column {column or 'cell_type'!r}. Run `tl.label_cells` on it, or choose `column` from "
            f"{listed(list(obs.columns))}."
        )
    ids = pd.Series(map(inert, obs.get("cell_id", obs.index).tolist()), obs.index)
    if ranger_folder is not None and cell_id_map is not None:
        ids = ids.map(_new_ids(Path(ranger_folder).expanduser(), Path(cell_id_map).expanduser()))
        if ids.isna().all():
            raise ValueError(f"{ranger_folder} has none of the table's cells. Name the table that it was made from.")
    elif "found" in obs:
        ids = ids.mask(obs["found"].astype(bool))
    kept = ids.notna() & obs[chosen].notna()
    groups = pd.DataFrame({"cell_id": ids[kept].tolist(), "group": map(inert, obs[chosen][kept])})
    with _replacing(path) as file:
        groups.to_csv(file, index=False)


def _new_ids(ranger_folder: Path, cell_id_map: Path) -> pd.Series:
    """By our id, the one that Ranger gave the cell."""
    if not (ranger_folder / RANGER_NAMES).is_file():
        raise FileNotFoundError(f"{ranger_folder} has no {RANGER_NAMES}. Name the folder of `io.export_xenium_ranger`.")
    ours = pd.read_csv(ranger_folder / RANGER_NAMES, index_col="cell", dtype=str, keep_default_na=False)["cell_id"]
    theirs = pd.read_csv(cell_id_map, dtype=str)
    imported = "cell-" + theirs.iloc[:, 0].str.removeprefix("cell-")
    if theirs.shape[1] < 2 or not imported.is_unique or not imported.isin(ours.index).all():
        raise ValueError(
            f"{cell_id_map} does not list the cells of {ranger_folder}. Name the cell_id_map.csv that Ranger wrote "
            "when it imported that folder."
        )
    return pd.Series(map(inert, theirs.iloc[:, 1]), ours[imported].tolist())


def inert(value: Any) -> str:
    """A value as text that a spreadsheet does not run."""
    text = as_text(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is complete."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name the file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # The hidden name would mean nothing.
    finally:
        partial.unlink(missing_ok=True)
    logger.info(f"Wrote {path}")
