"""The command's options."""

import argparse
import re
from collections.abc import Sequence
from fractions import Fraction
from importlib.metadata import version
from pathlib import Path

_EXAMPLES = """examples:
  spotfield run xenium_output/ --out results --cell-column cell_id --nuclear-only
  spotfield run Lung_tx_file.csv --out results --microns-per-unit 0.12028
  spotfield run spots.csv --out results --microns-per-unit 1/3 --signatures means.csv --cells masks.tif
  spotfield run detected_transcripts.csv --out results --ndim 3 --microns-per-unit 1 1 1.5
  spotfield run control=run1/ treated=run2/ --out results --cells nucleus_boundaries.parquet
"""
#: Parameters of `io.read_transcripts` that are options, and those of `io.read_cells`, whose options begin with "cells".
TRANSCRIPT_OPTIONS = ("x_column", "y_column", "z_column", "gene_column", "count_column", "min_qv")
CELL_OPTIONS = ("microns_per_unit", "id_column", "x_column", "y_column", "geometry_column", "radius", "mask")
_LEAVES = "report.html, PNG pictures, files for other tools, and the SpatialData store spotfield.zarr"


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="spotfield", description="Cell types, tissue domains and better cell counts from located mRNA molecules."
    )
    parser.add_argument("--version", action="version", version=f"spotfield {version('spotfield')}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="analyse one sample or several",
        usage="spotfield run INPUT [INPUT ...] --out DIR [options]",
        description="Map cell types and tissue domains. Given cells, also assign the molecules that lie between them, "
        "and remove those that leaked in.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    _add_run_options(run)
    demo = commands.add_parser("demo", help="analyse a simulated tissue", description="Analyse a simulated tissue.")
    demo.add_argument(
        "--out", type=Path, default=Path("spotfield_demo"), metavar="DIR", help=f"folder for {_LEAVES} (%(default)s)"
    )
    for command in (run, demo):
        add = command.add_argument_group("running").add_argument
        add("--seed", type=_seed, default=0, metavar="N", help="seed of all randomness (%(default)s)")
        add("--scheduler", metavar="ADDRESS", help="a dask scheduler whose workers see INPUT and DIR (this machine)")
        add("-q", "--quiet", action="store_true", help="show only warnings and errors")
        add("--debug", action="store_true", help="show the traceback of an error")

    args = parser.parse_args(_join_scales(argv))
    if args.command == "run":
        if args.groupby and not args.signatures:
            run.error("--groupby needs --signatures")
        if args.no_fit_reference and not args.signatures:
            run.error("--no-fit-reference needs --signatures")
        if args.n_types and args.signatures:
            run.error("--n-types is for finding types, so it cannot go with --signatures")
        for name in ("nuclear_only", "no_decontaminate"):
            if getattr(args, name) and not (args.cell_column or args.cells):
                run.error(f"--{name.replace('_', '-')} needs --cell-column or --cells")
        for name in CELL_OPTIONS:
            if getattr(args, f"cells_{name}") is not None and not args.cells:
                run.error(f"--cells-{name.replace('_', '-')} needs --cells")
        if args.samples and (len(args.input) > 1 or args.points_key):
            run.error("--samples is for one store, and cannot go with --points-key")
        if (args.sample_column or args.find_samples) and len(args.samples or args.input) > 1:
            run.error("--sample-column and --find-samples are for one INPUT, and cannot go with --samples")
        if args.sample_column and args.find_samples:
            run.error("give either --sample-column or --find-samples")
        if args.cells and len(args.cells) not in (len(args.samples or args.input), 0 if args.samples else 1):
            run.error("give --cells once for each sample")
    return args


def _add_run_options(run: argparse.ArgumentParser) -> None:
    run.add_argument(
        "input",
        nargs="+",
        metavar="INPUT",
        help="a vendor's transcript file or output folder, a table with x, y and gene (CSV, TSV or parquet), or a "
        "SpatialData store. Several are samples that share their types and domains; NAME=INPUT names one",
    )
    run.add_argument("-o", "--out", type=Path, required=True, metavar="DIR", help=f"folder for {_LEAVES}")

    run.add_argument("--title", metavar="TEXT", help="the report's title (the name of INPUT)")

    add = run.add_argument_group("reading INPUT").add_argument
    add(
        "--microns-per-unit",
        type=_scale,
        metavar="SCALE",
        help="micrometres in one unit of the coordinates: one number, or three for x, y and z. Needed for pixels, "
        "CosMx (usually 0.12028) and Stereo-seq (0.5 or 0.715)",
    )
    for role in ("x", "y", "z", "gene"):
        add(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is not a usual one")
    add("--count-column", type=_column_or_false, metavar="NAME", help="the column of counts, or False if none is")
    add("--min-qv", type=float, metavar="QV", help="the lowest quality of a Xenium transcript to use (20)")
    add("--points-key", nargs="+", metavar="NAME", help="the points element of a store, or the pieces of one slide")
    add("--samples", nargs="+", metavar="NAME", help="the points elements of a store that are separate samples")
    add("--sample-column", metavar="NAME", help="the column of INPUT that tells its samples apart")
    add("--find-samples", action="store_true", help="take the cores or sections of one slide as samples")

    add = run.add_argument_group("cell types and domains").add_argument
    add(
        "--signatures",
        type=Path,
        metavar="FILE",
        help="known cell types to map: a table of types and genes (CSV, TSV), or h5ad. Without it, types are found",
    )
    add("--groupby", metavar="NAME", help="the column of cell types in a reference of single cells")
    add("--no-fit-reference", action="store_true", help="take the known types as they are, and look for no others")
    add("--n-types", type=_count, metavar="N", help="number of cell types to find (chosen from the data)")
    add("--n-domains", type=_count, metavar="N", help="number of tissue domains (chosen from the data)")
    add("--bandwidth", type=_positive, metavar="UM", help="smoothing, in micrometres (chosen from the data)")
    add("--ndim", type=int, choices=(2, 3), help="analyse in 2D or 3D (2, unless cells lie in several layers)")
    add(
        "--flavor",
        choices=("refined", "paper"),
        default="refined",
        help="the most accurate methods, or those published (%(default)s)",
    )

    group = run.add_argument_group("assigning molecules to cells")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--cells",
        action="append",
        metavar="FILE",
        help="outlines, centres or a label image, in the units of INPUT; for a store, the name of an element. With "
        "several samples give it for each, or once as a name that every INPUT's folder or store has",
    )
    source.add_argument("--cell-column", metavar="NAME", help="the column of INPUT that holds cell ids")
    add = group.add_argument
    add("--nuclear-only", action="store_true", help="trust the cell ids only in nuclei, and decide the rest afresh")
    add("--cells-microns-per-unit", type=_scale, metavar="SCALE", help="the scale of --cells, if not that of INPUT")
    for role in ("id", "x", "y", "geometry"):
        add(f"--cells-{role}-column", metavar="NAME", help=f"the {role} column of --cells, if not a usual one")
    add("--cells-radius", type=_positive, metavar="UM", help="the radius of every cell, if --cells has only centres")
    add("--cells-mask", type=_name_or_number, metavar="NAME", help="which label image of --cells, as cells or nuclei")
    add("--no-decontaminate", action="store_true", help="keep the molecules that leaked in from neighbouring cells")


def _column_or_false(text: str) -> str | bool:
    return False if text == "False" else text


def _name_or_number(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _join_scales(argv: Sequence[str]) -> list[str]:
    """Make one argument of the numbers after a scale option, so that INPUT may follow them."""
    joined: list[str] = []
    for word in argv:
        follows_scale = len(joined) > 1 and re.fullmatch(r"--(cells-)?microns-per-unit", joined[-2])
        if follows_scale and re.fullmatch(r"[\d.]+(/[\d.]+)?", word):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _positive(text: str) -> float:
    try:
        if (value := float(Fraction(text))) > 0:
            return value
    except ValueError, ZeroDivisionError, OverflowError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _scale(text: str) -> float | list[float]:
    values = [_positive(word) for word in text.replace(",", " ").split()]
    if len(values) == 2 and "," in text and "." not in text:
        raise argparse.ArgumentTypeError(f"{text!r} has a decimal comma; write it with a point")
    if not 1 <= len(values) <= 3:
        raise argparse.ArgumentTypeError("give one number, or one for each axis")
    return values[0] if len(values) == 1 else values


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _count(text: str) -> int:
    _positive(text)
    return _seed(text)


def in_option_names(message: str, args: argparse.Namespace) -> str:
    """A message of the Python functions with their parameters spelled as this command's options."""

    def as_option(match: re.Match[str]) -> str:
        name = {"cells_key": "cells"}.get(match[1], match[1])
        if name not in vars(args):
            return match[0]
        value = re.sub(r"[(),\"']|True", "", match[2] or "")
        return f"--{name.replace('_', '-')} {value}".strip()

    return re.sub(r"`(\w+)(?:=([^`]*))?`", as_option, message)
