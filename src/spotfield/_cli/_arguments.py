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
"""
_LEAVES = "report.html, PNG pictures, files for other tools, and the SpatialData store spotfield.zarr"


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="spotfield", description="Cell types, tissue domains and better cell counts from located mRNA molecules."
    )
    parser.add_argument("--version", action="version", version=f"spotfield {version('spotfield')}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="analyse a transcript file",
        usage="spotfield run INPUT --out DIR [options]",
        description="Map cell types and tissue domains. Given cells, also assign the molecules that lie between them.",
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
        if args.nuclear_only and not (args.cell_column or args.cells):
            run.error("--nuclear-only needs --cell-column or --cells")
        if args.cells_microns_per_unit and not args.cells:
            run.error("--cells-microns-per-unit needs --cells")
    return args


def _add_run_options(run: argparse.ArgumentParser) -> None:
    run.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="a Xenium, MERSCOPE, CosMx, Resolve or Stereo-seq file or output folder, a table with x, y and gene "
        "(CSV, TSV or parquet), or a SpatialData store",
    )
    run.add_argument("-o", "--out", type=Path, required=True, metavar="DIR", help=f"folder for {_LEAVES}")

    add = run.add_argument_group("reading INPUT").add_argument
    add(
        "--microns-per-unit",
        type=_scale,
        metavar="SCALE",
        help="micrometres in one unit of the coordinates: one number, or three for x, y and z. Needed for pixels, "
        "CosMx (usually 0.12028) and Stereo-seq (0.5 or 0.715)",
    )
    for role in ("x", "y", "z", "gene", "count"):
        add(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is not a usual one")
    add("--points-key", nargs="+", metavar="NAME", help="the points element(s) of a store that has several")

    add = run.add_argument_group("cell types and domains").add_argument
    add(
        "--signatures",
        type=Path,
        metavar="FILE",
        help="known cell types to map: a table of types and genes (CSV, TSV), or h5ad. Without it, types are found",
    )
    add("--groupby", metavar="NAME", help="the column of cell types in an h5ad reference")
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
        metavar="FILE",
        help="outlines (GeoParquet, GeoJSON, vertex table) or a label image (TIFF, npy, npz), in the units of INPUT; "
        "for a store, the name of an element",
    )
    source.add_argument("--cell-column", metavar="NAME", help="the column of INPUT that holds cell ids")
    add = group.add_argument
    add("--nuclear-only", action="store_true", help="trust the cell ids only in nuclei, and decide the rest afresh")
    add("--cells-microns-per-unit", type=_scale, metavar="SCALE", help="the scale of --cells, if not that of INPUT")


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
    except (ValueError, ZeroDivisionError, OverflowError):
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
