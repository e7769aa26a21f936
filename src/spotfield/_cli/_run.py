"""The analysis behind ``spotfield run`` and ``spotfield demo``."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
import zarr
from spatialdata import SpatialData, read_zarr

import spotfield as sf

_STORE = "spotfield.zarr"
#: Has the versions of the elements that the last run made, so that the next one removes nothing else.
_LAST_RUN = ".spotfield-run.json"
_CELL_FILES = ("cells.geojson", "cells.h5ad", "cell_groups.csv", "reassignment.png", "recovery.png")


def execute(args: Namespace) -> str:
    """Do all that the command line asks, and say where the results are."""
    if args.out.exists() and not args.out.is_dir():
        raise ValueError(f"{args.out} is a file. `out` must name a folder.")
    with _session(args) as warnings:
        if args.command == "demo":
            sdata, title = _demo(args.seed), "A simulated tissue"
        else:
            sdata, title = _analyse(args), args.input.resolve().name
        _save(sdata, args.out)
        _export(sdata, args.out)

        import matplotlib

        matplotlib.use("Agg")
        from spotfield._report._sections import write_report

        write_report(sdata, args.out, title, _chosen(args), warnings)
    return f"Open {args.out / 'report.html'}. All results are in {args.out / _STORE}."


def _save(sdata: SpatialData, folder: Path) -> None:
    """Save in place of the last run. What that made and this one has not goes, unless someone has changed any of it."""
    store, note, left_over = folder / _STORE, folder / _LAST_RUN, []
    if store.exists() and note.exists():
        made, now = json.loads(note.read_text("utf-8")), _versions(zarr.open_group(store, mode="r").attrs)
        if all(now.get(name) == version for name, version in made.items() if name not in sdata):
            left_over = [name for name in made if name not in sdata]
    sf.io.save(sdata, store, remove=left_over, overwrite=True)
    note.write_text(json.dumps({name: one for name, one in _versions(sdata.attrs).items() if name in sdata}), "utf-8")
    for name in _CELL_FILES if "sparcle_table" in left_over else ():
        (folder / name).unlink(missing_ok=True)


def _versions(attrs: Mapping[str, Any]) -> dict[str, list]:
    return attrs.get("spotfield", {}).get("saved", {}).get("versions", {})


@contextmanager
def _session(args: Namespace) -> Iterator[list[str]]:
    """Apply the options for running, and collect the warnings for the report."""
    warnings: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.getMessage() not in warnings:
            warnings.append(record.getMessage())
        return True

    with ExitStack() as stack:
        logging.getLogger("spotfield").addFilter(note)
        stack.callback(logging.getLogger("spotfield").removeFilter, note)
        for name, value in {"verbosity": 1, "progress": False}.items() if args.quiet else ():
            stack.callback(setattr, sf.settings, name, getattr(sf.settings, name))
            setattr(sf.settings, name, value)
        if args.scheduler:
            try:
                from distributed import Client
            except ImportError:
                raise RuntimeError('`scheduler` needs dask.distributed: pip install "spotfield[cluster]"') from None
            stack.enter_context(Client(args.scheduler))
            # The workers must see a large text file's temporary parts, and the output folder is one that they do.
            args.out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(dask.config.set({"temporary-directory": str(args.out.resolve())}))
        yield warnings


def _demo(seed: int) -> SpatialData:
    sdata = sf.datasets.simulate(size=(600, 450), n_types=8, rng=seed)
    sf.tl.ssam(sdata, rng=seed)
    sf.tl.sparcle(sdata, cells_key="nucleus_boundaries", rng=seed)
    sf.tl.label_cells(sdata, table_key="sparcle_table")
    return sdata


def _analyse(args: Namespace) -> SpatialData:
    signatures = sf.io.read_signatures(args.signatures) if args.signatures else None
    is_store = (args.input / "zarr.json").exists() or (args.input / ".zgroup").exists()
    sdata = _read_store(args) if is_store else _read_files(args)
    shared = {"points_key": args.points_key, "flavor": args.flavor, "rng": args.seed}
    shared["microns_per_unit"] = args.microns_per_unit if is_store else None
    has_cells = bool(args.cells or args.cell_column)
    if has_cells:
        # First, since a segmentation that does not fit is better found before the long work than after it.
        cells_key = args.cells if is_store else args.cells and "cells"
        cells = {"cells_key": cells_key, "cell_column": args.cell_column, "nuclear_only": args.nuclear_only}
        sf.tl.sparcle(sdata, ndim=args.ndim or 2, **cells, **shared)
    types = {"signatures": signatures, "groupby": args.groupby, "n_types": args.n_types}
    types["fit_reference"] = not args.no_fit_reference
    sf.tl.ssam(sdata, ndim=args.ndim, bandwidth=args.bandwidth, n_domains=args.n_domains, **types, **shared)
    if has_cells:
        sf.tl.label_cells(sdata, table_key="sparcle_table")
    return sdata


def _column_options(args: Namespace) -> dict[str, Any]:
    return {f"{role}_column": getattr(args, f"{role}_column") for role in ("x", "y", "z", "gene", "count")}


def _read_store(args: Namespace) -> SpatialData:
    if given := [name for name, value in _column_options(args).items() if value]:
        raise ValueError(f"`{given[0]}` is for transcript files, and {args.input} is a store.")
    sdata = read_zarr(args.input, selection=("labels", "points", "shapes", "tables"))  # Images are not copied.
    if not sdata.points:
        raise ValueError(f"The store {args.input} has no points.")
    return sdata


def _read_files(args: Namespace) -> SpatialData:
    if args.cells and not Path(args.cells).is_file():
        raise FileNotFoundError(f"{args.cells} is not a file. For a column of cell ids, use `cell_column`.")
    sdata = sf.io.read_transcripts(args.input, microns_per_unit=args.microns_per_unit, **_column_options(args))
    scale = sdata.attrs["spotfield"]["files"]["transcripts"]["microns_per_unit"]
    if args.ndim == 3 and len(scale) < 3 and "z" in sdata["transcripts"].columns:
        raise ValueError(
            f"z is a plane index, so `ndim=3` needs the spacing of the planes: `microns_per_unit=({scale[0]:g}, "
            f"{scale[1]:g}, SPACING)`. It is usually 1.5 for MERSCOPE and 0.8 for CosMx."
        )
    if args.cells:
        sf.io.read_cells(sdata, args.cells, microns_per_unit=args.cells_microns_per_unit)
    return sdata


def _export(sdata: SpatialData, folder: Path) -> None:
    sf.io.export_geojson(sdata, folder / "domains.geojson")
    if "sparcle_table" in sdata:
        sf.io.export_geojson(sdata, folder / "cells.geojson", key="sparcle_cells")
        sf.io.export_h5ad(sdata, folder / "cells.h5ad")
        sf.io.export_cell_groups(sdata, folder / "cell_groups.csv")


def _chosen(args: Namespace) -> dict[str, Any]:
    """The options that bear on the result. Folders are left out, as the report is for mailing."""
    skipped = ("command", "input", "out", "quiet", "debug", "scheduler")
    return {
        f"--{name.replace('_', '-')}": Path(value).name if name in ("signatures", "cells") else value
        for name, value in vars(args).items()
        if name not in skipped and value is not None and value is not False
    }
