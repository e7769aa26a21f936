"""The analysis behind ``spotfield run`` and ``spotfield demo``. Every input is checked before any of it starts."""

import logging
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from spatialdata import SpatialData, read_zarr

import spotfield as sf
from spotfield._cli import _folder, _outputs
from spotfield._cli._beside import can_fork
from spotfield._cli._first_use import compile_ahead
from spotfield._cli._inputs import InputSample, cell_files, input_paths, is_store, naming, read_samples

_DEMO_TYPES = ("epithelial cell", "fibroblast", "T cell", "macrophage", "endothelial cell", "B cell", "mast cell")
_USUAL_NAMES = re.compile(r"(detected_)?transcripts|spots|molecules|outs?|binned_outputs|square_\d+um|spotfield")
#: Lines of the log that suit a notebook, where they say which elements and files there now are.
_DETAILS = re.compile(
    r"^Wrote |^Saved to |: added |^(pp|get|metrics)\.|^tl\.(ssam|label_cells): |^tl\.annotate: \S+ is "
    r"|^'\w*sparcle_transcripts'"
)


def execute(args: Namespace, *, own_process: bool) -> str:
    """Do all that the command line asks, and say where the results are."""
    import matplotlib

    matplotlib.use("Agg")
    paths = input_paths(args) if args.command == "run" else {}
    _folder.check_folder(args.out)
    fork = own_process and can_fork() and not args.scheduler
    if fork and (args.command == "demo" or args.cells or args.cell_column):
        compile_ahead()
    with _session(args) as warnings:
        if args.command == "demo":
            sdata, title, images = _demo(args), "A simulated tissue", {}
            samples, has_cells = [InputSample("", None, "nucleus_boundaries")], True
        else:
            images, has_cells = _images(list(paths.values())), bool(args.cells or args.cell_column)
            sdata, samples = _run(args, paths, has_cells)
            title = args.title or ", ".join(one.name for one in samples) or _title(*next(iter(paths.items())))
        command = _command_line(args, list(paths.values()))
        with (
            _folder.replacing_files(args.out) as folder,
            _outputs.exporting(sdata, samples, has_cells, folder, fork=fork),
        ):
            shown = _outputs.as_it_is(sdata)
            _folder.save(sdata, args.out)
            for sample in samples if has_cells else ():
                _outputs.export_for_ranger(sdata, sample, folder / sample.name)
            # For the report to draw on. They are not copied into the store.
            shown.images.update({name: image for name, image in images.items() if name not in shown})
            shown.path = sdata.path
            sf.io.export_report(shown, folder / _folder.REPORT, title=title, command=command, warnings=warnings)
    return f"Open {args.out / _folder.REPORT}. All results are in {args.out / _folder.STORE}."


def _title(name: str, path: Path) -> str:
    """The input's name or, where every slide's is the same, that of a folder above it."""
    names = [name, *path.resolve().parts[-2:0:-1]]
    return next((one for one in names if not _USUAL_NAMES.fullmatch(one)), name)


@contextmanager
def _session(args: Namespace) -> Iterator[list[str]]:
    """Apply the options for running, and collect the warnings for the report."""
    warnings: list[str] = []
    said: set[str] = set()

    def note(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new, is_warning = message not in said, record.levelno >= logging.WARNING
        said.add(message)
        if is_warning and is_new:
            warnings.append(message)
        return args.debug or (is_new and (is_warning or not _DETAILS.search(message)))

    with ExitStack() as stack:
        logging.getLogger("spotfield").addFilter(note)
        stack.callback(logging.getLogger("spotfield").removeFilter, note)
        # It warns of every labels element that it reads, for no fault.
        stack.callback(logging.getLogger("ome_zarr.reader").setLevel, logging.getLogger("ome_zarr.reader").level)
        logging.getLogger("ome_zarr.reader").setLevel(logging.ERROR)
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


def _demo(args: Namespace) -> SpatialData:
    sample = InputSample("", None, "nucleus_boundaries")
    _folder.check_free(args.out, *_outputs.expected([sample], True))
    sdata = sf.datasets.simulate(size=(600, 450), packing="dense", overlap=0.2, cell_types=_DEMO_TYPES, rng=args.seed)
    sf.tl.ssam(sdata, cells_key=sample.cells_key, rng=args.seed)
    sf.tl.annotate(sdata)
    _make_cells(sdata, [sample], decontaminate=True, rng=args.seed)
    return sdata


def _images(paths: Sequence[Path]) -> dict[str, Any]:
    """The images of a single store, unread."""
    if len(paths) > 1 or not is_store(paths[0]):
        return {}
    sdata = read_zarr(paths[0], selection=("images",), on_bad_files="warn")
    return dict(sdata.images)


def _run(args: Namespace, paths: dict[str, Path], has_cells: bool) -> tuple[SpatialData, list[InputSample]]:
    from_stores = is_store(next(iter(paths.values())))
    signatures = sf.io.read_signatures(args.signatures) if args.signatures else None
    sdata, samples = read_samples(args, paths)
    inputs = [*paths.values(), args.signatures, *(() if from_stores else cell_files(args, list(paths.values())))]
    files, elements = _outputs.expected(samples, has_cells)
    if read := {path.resolve() for path in inputs if path} & {(args.out / file).resolve() for file in files}:
        raise ValueError(f"A result would replace the input {read.pop()}. Choose another `out`.")
    _folder.check_free(args.out, files, elements)
    scale: dict[str, Any] = {"microns_per_unit": args.microns_per_unit if from_stores else None}
    cells = {"cell_column": args.cell_column, "nuclear_only": args.nuclear_only, **scale}
    for sample in samples if has_cells else ():
        with naming(sample.name):
            _check_names_are_free(sdata, sample)
            sf.pp.check_segmentation(sdata, points_key=sample.points_key, cells_key=sample.cells_key, **cells)

    # The maps come first, since `ssam` begins with the checks of all other inputs.
    shared = {"flavor": args.flavor, "rng": args.seed}
    types = {
        "signatures": signatures,
        "groupby": args.groupby,
        "fit_reference": False if args.no_fit_reference else None,
    }
    sizes = {"ndim": args.ndim, "bandwidth": args.bandwidth, "n_types": args.n_types, "n_domains": args.n_domains}
    several = {one.name: one.points_key for one in samples if one.name}
    points: dict[str, Any] = {"samples": several} if several else {"points_key": samples[0].points_key}
    if has_cells and args.flavor != "paper" and not args.no_fit_reference:
        keys = {one.name: one.cells_key for one in samples} if several else samples[0].cells_key
        points |= {"cell_column": args.cell_column} if args.cell_column else {"cells_key": keys}
    sf.tl.ssam(sdata, **points, **types, **sizes, **scale, **shared)
    if args.find_samples:
        sf.tl.find_samples(sdata, points_key=samples[0].points_key)
    if has_cells:
        _make_cells(sdata, samples, decontaminate=not args.no_decontaminate, ndim=args.ndim or 2, **cells, **shared)
    return sdata, samples


def _check_names_are_free(sdata: SpatialData, sample: InputSample) -> None:
    """The steps on cells refuse to replace a user's elements, but they run last."""
    for table, others in {
        "sparcle_table": ("sparcle_cells", "sparcle_transcripts"),
        "decontaminated_table": (),
    }.items():
        is_ours = "spotfield" in getattr(sdata.get(sample.key(table)), "uns", ())
        if not is_ours and (taken := [key for key in map(sample.key, (table, *others)) if key in sdata]):
            raise ValueError(f"The store has an element {taken[0]!r} that spotfield did not make. Rename or remove it.")


def _make_cells(sdata: SpatialData, samples: Sequence[InputSample], *, decontaminate: bool, **options: Any) -> None:
    for one in samples:
        with naming(one.name):
            keys: dict[str, Any] = {
                "points_key": one.points_key,
                "cells_key": one.cells_key,
                "key_added": one.key("sparcle"),
            }
            sf.tl.sparcle(sdata, **(keys | options))
            sf.tl.label_cells(sdata, table_key=one.key("sparcle_table"), labels_key=one.key("cell_types"))
        sdata.tables.pop(one.key("decontaminated_table"), None)  # An input store's would describe other cells.
    if decontaminate:
        tables, added = ([one.key(name) for one in samples] for name in ("sparcle_table", "decontaminated"))
        try:
            sf.tl.decontaminate(sdata, table_key=tables, key_added=added, rng=options["rng"])
        except sf.NothingToCleanError as error:
            logging.getLogger("spotfield").warning(f"The cells' counts were not cleaned. {error}")


def _command_line(args: Namespace, inputs: Sequence[Path]) -> str:
    """The options that bear on the result. Folders are left out, as the report is for mailing."""
    words = ["spotfield", args.command, *(path.resolve().name for path in inputs)]
    for name, value in vars(args).items():
        if name in ("command", "input", "out", "quiet", "debug", "scheduler", "title") or value is None:
            continue
        option, values = f"--{name.replace('_', '-')}", value if isinstance(value, list) else [value]
        if name in ("cells", "signatures"):
            words += [word for file in values for word in (option, Path(file).name)]
        elif isinstance(value, bool) and name != "count_column":
            words += [option] * value
        else:
            words += [option, *(f"{one:g}" if isinstance(one, float) else str(one) for one in values)]
    return shlex.join(words)
