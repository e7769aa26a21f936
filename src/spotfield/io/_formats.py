"""What the vendors call their files and columns, and the units that each format fixes."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from spotfield._core.molecules.vendors import COUNT_COLUMNS, GEM_COUNT_COLUMNS, GENE_COLUMNS, find_column, fold_name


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


@dataclass(frozen=True)
class Columns:
    """A table's format, and the name under which each of its columns is kept."""

    format: Format
    #: x, y, gene and perhaps z and count, each with its name in the file.
    roles: dict[str, str]
    others: dict[str, str] = field(default_factory=dict)


def _usual(axis: str) -> tuple[str, ...]:
    after = ("", "um", "µm", "micron", "microns", "global", "location", "position", "pos", "coord", "coordinate")
    before = ("global", "position", "pos", "location")
    last = ("px", "pixel", "pixels", "c")
    return (*(axis + word for word in after), *(word + axis for word in before), *(axis + word for word in last))


_READ_BY_STEPS = ("qv", "is_gene", "overlaps_nucleus", "CellComp", "fov")

XENIUM = Format("Xenium", ("x_location",), ("y_location",), ("z_location",), 1.0, 1.0, ("feature_name",), ("cell_id",))
MERSCOPE = Format("MERSCOPE", ("global_x",), ("global_y",), ("global_z",), 1.0, None, ("gene",), ("cell_id",))
COSMX = Format("CosMx", ("x_global_px",), ("y_global_px",), ("z",), spellings=("cell_ID", "x_local_px", "y_local_px"))
STEREO_SEQ = Format("Stereo-seq", ("x",), ("y",), ("z",), marks=("geneID",))
RESOLVE = Format("Resolve", ("x",), ("y",), ("z",), 0.138, 0.3125)
PLAIN = Format("plain", _usual("x"), _usual("y"), _usual("z"))

# In order of preference, where one run holds several.
_FILE_NAMES = (
    r"(.*_)?transcripts\.parquet",
    r"(.*_)?transcripts(_[^.]*)?\.[ct]sv(\.gz)?",
    r".*tx_file\.csv(\.gz)?",
    r".*\.gem(\.gz)?",
    r".*_results(_withFP)?\.txt(\.gz)?",
    r"(.*_)?(spots|molecules)\.([ct]sv(\.gz)?|parquet)",
)


def find_transcript_file(folder: Path) -> Path:
    """The transcript table in a vendor's output folder, or up to three folders below it."""
    for depth in range(4):
        entries = sorted(entry for entry in folder.glob("*/" * depth + "*") if not entry.name.startswith("."))
        # One table may be there in several file formats.
        tables: dict[str, Path] = {}
        for pattern, entry in itertools.product(_FILE_NAMES, entries):
            if re.fullmatch(pattern, entry.name, re.IGNORECASE):
                tables.setdefault(re.sub(r"\.\w+(\.gz)?$", "", str(entry)), entry)
        found = sorted(tables.values())
        if len(found) == 1:
            return found[0]
        if found:
            listed = ", ".join(str(path.relative_to(folder)) for path in found)
            raise ValueError(f"{folder} holds several transcript files; name one of them: {listed}.")
    raise ValueError(
        f"{folder} holds no transcript file with a usual name (transcripts.parquet, detected_transcripts.csv, "
        "*_tx_file.csv, *.gem.gz, *_results.txt). Name the file itself."
    )


def looks_like_header(names: Sequence[str], named: dict[str, str]) -> bool:
    folded = set(map(fold_name, names))
    usual = {axis: (*getattr(PLAIN, axis), *getattr(COSMX, axis)) for axis in "xy"}
    return all(folded & set(map(fold_name, [named[axis]] if axis in named else usual[axis])) for axis in "xy")


def recognise(names: Sequence[str], named: dict[str, str], path: Path) -> Columns:
    """Tell the format from the column names. `named` holds the columns that the user chose, by role."""
    roles = {}
    for role, name in named.items():
        if (found := find_column(names, [name])) is None:
            raise ValueError(f"{path} has no column {name!r}. Its columns are {list(names)}.")
        roles[role] = found

    def fits(candidate: Format) -> bool:
        axes = all(find_column([roles[axis]] if axis in roles else names, getattr(candidate, axis)) for axis in "xy")
        return axes and all(find_column(names, [mark]) for mark in candidate.marks)

    is_gem = find_column(names, GEM_COUNT_COLUMNS) is not None
    layout = next(filter(fits, (XENIUM, MERSCOPE, COSMX, *[STEREO_SEQ] * is_gem)), PLAIN)
    usual = {
        "x": layout.x,
        "y": layout.y,
        "z": layout.z,
        "gene": (*layout.marks, *GENE_COLUMNS),
        "count": COUNT_COLUMNS,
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
    taken = ("x", "y", "z", "gene", "count")
    return {f"{name}_input" if name in taken else spelled.get(name, name): name for name in names}
