"""What the vendors call their files and columns, and the units that each format fixes."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from spotfield._core.molecules.scales import COSMX_PIXELS
from spotfield._core.molecules.vendors import (
    COUNT_COLUMNS,
    FILTER_COLUMNS,
    GEM_COUNT_COLUMNS,
    GENE_COLUMNS,
    find_column,
    fold_name,
)
from spotfield.io._files import entries
from spotfield.io._pieces import SAVED_INDEX


@dataclass(frozen=True)
class Format:
    """One layout of a transcript table."""

    name: str
    x: tuple[str, ...]
    y: tuple[str, ...]
    z: tuple[str, ...]
    #: µm a unit in x and y, where the format fixes it.
    microns: float | None = None
    z_microns: float | None = None
    #: Columns that must be there too.
    marks: tuple[str, ...] = ()
    #: Other columns that get this spelling, whatever their letter case.
    spellings: tuple[str, ...] = ()
    #: Why the user must give the scale.
    no_scale: str | None = None


@dataclass(frozen=True)
class Columns:
    """A table's format, and the name under which each of its columns is kept."""

    format: Format
    #: x, y, gene and perhaps z and count, each with its name in the file.
    roles: dict[str, str]
    others: dict[str, str] = field(default_factory=dict)
    #: What is added to x and y, in the file's units.
    origin: dict[str, float] = field(default_factory=dict)
    #: The spots of the chip in one unit of x and y.
    bin_size: int = 1


def _usual(axis: str) -> tuple[str, ...]:
    after = ("", "um", "µm", "micron", "microns", "global", "location", "position", "pos", "coord", "coordinate")
    before = ("global", "position", "pos", "location")
    last = ("px", "pixel", "pixels", "c")
    return (*(axis + word for word in after), *(word + axis for word in before), *(axis + word for word in last))


_READ_BY_STEPS = (*FILTER_COLUMNS, "overlaps_nucleus", "CellComp", "fov")

XENIUM = Format("Xenium", ("x_location",), ("y_location",), ("z_location",), 1.0, 1.0, ("feature_name",), ("cell_id",))
MERSCOPE = Format("MERSCOPE", ("global_x",), ("global_y",), ("global_z",), 1.0, None, ("gene",), ("cell_id",))
COSMX = Format(
    "CosMx",
    ("x_global_px",),
    ("y_global_px",),
    ("z",),
    spellings=("cell_ID", "x_local_px", "y_local_px"),
    no_scale=COSMX_PIXELS,
)
G4X = Format("G4X", ("x_pixel_coordinate",), ("y_pixel_coordinate",), ("z_level",), 0.3125, None, ("gene_name",))
STEREO_SEQ = Format(
    "Stereo-seq",
    ("x",),
    ("y",),
    ("z",),
    marks=("geneID",),
    no_scale="Stereo-seq coordinates count spots, whose pitch differs between chips",
)
RESOLVE = Format("Resolve", ("x",), ("y",), ("z",), 0.138, 0.3125)
HEADERLESS = Format(
    "headerless",
    ("x",),
    ("y",),
    ("z",),
    no_scale="a table without a header does not say its units (if it is Resolve's, they are 0.138, 0.138 and 0.3125)",
)
PLAIN = Format("plain", _usual("x"), _usual("y"), _usual("z"))

# In order of preference, where one run holds several.
_FILE_NAMES = (
    r"(.*_)?transcripts\.parquet",
    r"(.*_)?transcripts(_[^.]*)?\.[ct]sv(\.gz)?",
    r".*tx_file\.csv(\.gz)?",
    r"(.*_)?transcript(_table|List|Coordinates)\.csv(\.gz)?",
    r"(?!.*cellbin).*\.gef",
    r"(?!.*cellbin).*\.gem(\.gz)?",
    r".*_results(_withFP)?\.txt(\.gz)?",
    r"(.*_)?(spots|molecules)\.([ct]sv(\.gz)?|parquet)",
)


def find_transcript_file(folder: Path) -> Path:
    """The transcript table in a vendor's output folder, or up to three folders below it."""
    if (folder / "experiment.spatial").exists():  # Xenium has a file of this name too, in another layout
        return folder / "transcripts.zarr.zip"
    for depth in range(4):
        bins = [
            file
            for file in entries(folder.absolute(), "*/" * depth + "filtered_feature_bc_matrix.h5")
            if re.match(r"square_\d+um", file.parent.name)
        ]
        if len({file.parents[1] for file in bins}) == 1:
            return bins[0]  # the finest
        # One table may be there in several file formats.
        tables: dict[str, Path] = {}
        for pattern, entry in itertools.product(_FILE_NAMES, entries(folder, "*/" * depth + "*")):
            if re.fullmatch(pattern, entry.name, re.IGNORECASE):
                tables.setdefault(re.sub(r"\.\w+(\.gz)?$", "", str(entry)), entry)
        # Stereo-seq's pipeline writes the whole chip, and the part under the tissue.
        found = sorted([path for path in tables.values() if ".tissue.ge" in path.name] or tables.values())
        if len(found) == 1:
            return found[0]
        if found:
            listed = ", ".join(str(path.relative_to(folder)) for path in found)
            raise ValueError(f"{folder} holds several transcript files; name one of them: {listed}.")
    raise ValueError(
        f"{folder} holds no transcript file with a usual name (transcripts.parquet, detected_transcripts.csv, "
        "*_tx_file.csv, transcript_table.csv.gz, *_TranscriptList.csv, *.gef, *.gem.gz, *_results.txt). "
        "Name the file itself. For Visium HD, name a folder that has one slide's binned_outputs."
    )


def looks_like_header(names: Sequence[str], named: dict[str, str]) -> bool:
    folded = set(map(fold_name, names))
    usual = {axis: [name for one in (PLAIN, COSMX, G4X) for name in getattr(one, axis)] for axis in "xy"}
    return all(folded & set(map(fold_name, [named[axis]] if axis in named else usual[axis])) for axis in "xy")


def headerless(names: Sequence[str], first_row: Sequence[str], separator: str, path: Path) -> Columns:
    """The columns of a table that has no header. Only Resolve writes one: x, y, z, gene, and mostly an empty field."""
    if separator != "\t" or len(names) not in (4, 5) or not all(one.lstrip("-").isdecimal() for one in first_row[:3]):
        raise ValueError(
            f"{path} has no header that names x and y: it starts with {first_row}. Add a line such as x,y,gene."
        )
    is_resolve = list(first_row[4:]) == [""] or re.search(r"_results|_markedDups", path.name)
    roles = dict(zip(("x", "y", "z", "gene"), names, strict=False))
    return Columns(RESOLVE if is_resolve else HEADERLESS, roles, {name: name for name in names[4:]})


def named_columns(names: Sequence[str], named: dict[str, str], path: Path) -> dict[str, str]:
    """The columns that the user chose, by role, as the file spells them."""
    roles = {}
    for role, name in named.items():
        if (found := find_column(names, [name])) is None:
            raise ValueError(f"{path} has no column {name!r}. Its columns are {list(names)}.")
        roles[role] = found
    return roles


def recognise(names: Sequence[str], named: dict[str, str], path: Path, *, with_counts: bool) -> Columns:
    """Tell the format from the column names. `named` holds the columns that the user chose, by role."""
    roles = named_columns(names, named, path)

    def fits(candidate: Format) -> bool:
        axes = all(find_column([roles[axis]] if axis in roles else names, getattr(candidate, axis)) for axis in "xy")
        return axes and all(find_column(names, [mark]) for mark in candidate.marks)

    is_gem = find_column(names, GEM_COUNT_COLUMNS) is not None
    layout = next(filter(fits, (XENIUM, MERSCOPE, COSMX, G4X, *[STEREO_SEQ] * is_gem)), PLAIN)
    usual = {
        "x": layout.x,
        "y": layout.y,
        "z": layout.z,
        "gene": (*layout.marks, *GENE_COLUMNS),
        "count": COUNT_COLUMNS if with_counts else (),
    }
    if layout is STEREO_SEQ:
        usual["gene"] = ("geneName", "geneID")
    if layout is PLAIN and (x := roles.get("x") or find_column(names, layout.x)):
        # A table can hold several sets of coordinates (x, xc); z must come from the set that x is from.
        twin = re.sub("[xX]", "z", x, count=1)
        usual["z"] = (twin,) if twin != x else ()
    for role, candidates in usual.items():
        if role not in roles and (found := find_column(set(names) - set(roles.values()), candidates)):
            roles[role] = found
    if missing := [role for role in ("x", "y", "gene") if role not in roles]:
        raise ValueError(
            f"{path} has no {' or '.join(missing)} column under a usual name. Its columns are {list(names)}; "
            f"say which to use with {', '.join(f'`{role}_column`' for role in missing)}."
        )
    if len(set(roles.values())) < len(roles):
        raise ValueError(f"One column cannot have two roles: {roles}.")
    return Columns(layout, roles, _other_names([name for name in names if name not in roles.values()], layout))


def _other_names(names: list[str], layout: Format) -> dict[str, str]:
    spelled = {find_column(names, [spelling]): spelling for spelling in (*_READ_BY_STEPS, *layout.spellings)}
    kept = {}
    for name in names:
        # Under its own name, an analysis would take a second column of counts for the one that was chosen.
        is_taken = name in ("x", "y", "z", "gene") or find_column([name], COUNT_COLUMNS)
        is_index = name == SAVED_INDEX and "index" not in names
        kept[f"{name}_input" if is_taken else "index" if is_index else spelled.get(name, name)] = name
    return kept
