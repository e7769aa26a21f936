"""The command's inputs as one object with named samples."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spatialdata import SpatialData, concatenate, read_zarr

import spotfield as sf
from spotfield._cli._arguments import CELL_OPTIONS, TRANSCRIPT_OPTIONS

STORE = "spotfield.zarr"


@dataclass(frozen=True)
class InputSample:
    """Where a sample's molecules and cells are in the object."""

    name: str  # empty if it is the only one
    points_key: list[str] | None
    cells_key: str | None

    def key(self, name: str) -> str:
        """The name of one of its results."""
        return f"{self.name}_{name}" if self.name else name


@contextmanager
def naming(sample: str) -> Iterator[None]:
    """Say in an error which of several samples it is about."""
    try:
        yield
    except ValueError as error:
        if not sample:
            raise
        raise ValueError(f"Sample {sample}: {error}") from error


def is_store(path: Path) -> bool:
    return (path / "zarr.json").exists() or (path / ".zgroup").exists()


def input_paths(args: Namespace) -> dict[str, Path]:
    """By sample, its INPUT. They all exist, and are all stores or all not."""
    given = [("", word) if Path(word).exists() else _split_name(word) for word in args.input]
    paths = [Path(path).expanduser() for _, path in given]
    if missing := [path for path in paths if not path.exists()]:
        raise FileNotFoundError(f"{missing[0]} does not exist.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("An INPUT is given twice. For several samples in one store, use `samples`.")
    if len(set(map(is_store, paths))) > 1:
        raise ValueError("Some inputs are stores and some are not. Give all samples in one form.")
    names = [name or usual for (name, _), usual in zip(given, _telling_names(paths), strict=True)]
    return dict(zip(_checked(names), paths, strict=True))


def _split_name(word: str) -> tuple[str, str]:
    found = re.fullmatch(r"([^=/\\]+)=(.+)", word)
    return (found[1], found[2]) if found else ("", word)


def _telling_names(paths: Sequence[Path]) -> list[str]:
    """The files' own names or, where those are alike, as of ``a/outs`` and ``b/outs``, their folders'."""
    parts = [path.absolute().parts[::-1] for path in paths]
    for level, names in enumerate(zip(*parts, strict=False)):
        stems = [re.sub(r"(\.[A-Za-z]\w*){1,2}$", "", name) for name in names] if level == 0 else names
        plain = [re.sub(r"[^\w.-]+", "_", stem).strip("_.") for stem in stems]
        if all(plain) and len(set(plain)) == len(plain):
            return plain
    return [path.name for path in paths]


def _checked(names: list[str]) -> list[str]:
    if len(names) > 1 and len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"The samples' names are not distinct: {', '.join(names)}. Name each one, as NAME=INPUT.")
    if len(names) > 1 and (odd := [name for name in names if not re.fullmatch(r"[^\W_][\w.-]*", name)]):
        raise ValueError(f"{odd[0]!r} cannot name a sample. Use letters and digits, and after them '_', '-' or '.'.")
    return names


def cell_files(args: Namespace, paths: Sequence[Path]) -> list[Path | None]:
    """For each transcript input, its file of cells."""
    if not args.cells:
        return [None] * len(paths)
    if len(args.cells) == len(paths):
        files = [Path(name).expanduser() for name in args.cells]
    else:
        files = [(path if path.is_dir() else path.parent) / args.cells[0] for path in paths]
    if missing := [file for file in files if not file.exists()]:
        raise FileNotFoundError(f"{missing[0]} is not a file. For a column of cell ids, use `cell_column`.")
    if len({file.resolve() for file in files}) < len(files):
        raise ValueError("Each sample needs its own cells. Give `cells` once for each INPUT, in the same order.")
    return list(files)


def read_samples(args: Namespace, paths: dict[str, Path]) -> tuple[SpatialData, list[InputSample]]:
    """Read every input. Several are joined by `concatenate`, which ends each one's names with ``-{sample}``."""
    from_stores = is_store(next(iter(paths.values())))
    if args.samples and not from_stores:
        raise ValueError("`samples` is for a store. For files, give one INPUT for each sample.")
    n_samples = len(args.samples or paths)
    cells: Sequence[Any] = cell_files(args, list(paths.values())) if not from_stores else args.cells or [None]
    cells = [*cells] * (n_samples // len(cells))
    objects, samples = {}, []
    for (name, path), own_cells in zip(paths.items(), cells, strict=False):
        with naming(name if len(paths) > 1 else ""):
            objects[name] = _read_store(args, path) if from_stores else _read_files(args, path, own_cells)
        samples.append(InputSample(name, args.points_key, own_cells if from_stores else own_cells and "cells"))
    if len(objects) > 1:
        return _joined(objects, samples)
    (sdata,) = objects.values()
    if args.sample_column:
        whole = (args.points_key or [min(sdata.points, key=len)])[0]
        sf.pp.split_samples(sdata, column=args.sample_column, points_key=whole)
        names = [key.removesuffix(f"_{whole}") for key in sdata.points if key.endswith(f"_{whole}")]
        return sdata, [InputSample(name, [f"{name}_{whole}"], samples[0].cells_key) for name in _checked(names)]
    if not args.samples:
        return sdata, [replace(samples[0], name="")]
    given = [_split_name(word) for word in args.samples]
    names = _checked([name or key for name, key in given])
    return sdata, [InputSample(name, [key], own) for name, (_, key), own in zip(names, given, cells, strict=True)]


def _joined(objects: dict[str, SpatialData], samples: list[InputSample]) -> tuple[SpatialData, list[InputSample]]:
    parts, renamed = {}, []
    notes: dict[str, Any] = {}
    for sample in samples:
        sdata, suffix = objects[sample.name], f"-{sample.name}"
        points = sample.points_key or list(sdata.points)
        if not sample.points_key and len(points) > 1:
            raise ValueError(f"Sample {sample.name} has the points {', '.join(points)}. Choose with `points_key`.")
        wanted = [*points, *filter(None, [sample.cells_key])]
        if missing := [key for key in wanted if key not in sdata]:
            raise ValueError(f"Sample {sample.name} has no element {missing[0]!r}.")
        # The tables of its cells hold their ids. No other is needed, and some cannot be concatenated.
        tables = [key for key, table in sdata.tables.items() if _region(table) == [sample.cells_key]]
        parts[sample.name] = SpatialData.init_from_elements({key: sdata[key] for key in (*wanted, *tables)})
        renamed.append(
            InputSample(sample.name, [key + suffix for key in points], sample.cells_key and wanted[-1] + suffix)
        )
        ours = sdata.attrs.get("spotfield", {})
        notes |= {key: ours[key] for key in ("format_version",) if key in ours}
        for section in ours.keys() & {"microns", "files", "cell_files"}:
            notes.setdefault(section, {}).update({key + suffix: note for key, note in ours[section].items()})
    whole = concatenate(parts)
    whole.attrs = {"spotfield": notes} if notes else {}
    return whole, renamed


def _region(table: Any) -> list[str]:
    region = table.uns.get("spatialdata_attrs", {}).get("region", [])
    return [region] if isinstance(region, str) else list(region)


def _given(args: Namespace, names: Sequence[str], prefix: str = "") -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, prefix + name)) is not None}


def _read_store(args: Namespace, path: Path) -> SpatialData:
    if given := [*_given(args, TRANSCRIPT_OPTIONS), *(f"cells_{one}" for one in _given(args, CELL_OPTIONS, "cells_"))]:
        raise ValueError(f"`{given[0]}` is for files, and {path} is a store.")
    # Images are not copied to another store.
    stays = path.resolve().parent == args.out.resolve() and path.resolve().name == STORE
    sdata = read_zarr(path, selection=None if stays else ("labels", "points", "shapes", "tables"))
    if not sdata.points and not any(name.startswith("square_") for name in sdata.tables):
        raise ValueError(f"The store {path} has no points.")
    return sdata


def _read_files(args: Namespace, path: Path, cells: Path | None) -> SpatialData:
    sdata = sf.io.read_transcripts(path, microns_per_unit=args.microns_per_unit, **_given(args, TRANSCRIPT_OPTIONS))
    scale = sdata.attrs["spotfield"]["files"]["transcripts"]["microns_per_unit"]
    if args.ndim == 3 and len(scale) < 3 and "z" in sdata["transcripts"].columns:
        raise ValueError(
            f"z is a plane index, so `ndim=3` needs the spacing of the planes: `microns_per_unit=({scale[0]:g}, "
            f"{scale[1]:g}, SPACING)`. It is usually 1.5 for MERSCOPE and 0.8 for CosMx."
        )
    if cells is not None:
        try:
            sf.io.read_cells(sdata, cells, **_given(args, CELL_OPTIONS, "cells_"))
        except ValueError as error:
            # Both readers have an `x_column`, and here it means the cells'.
            raise ValueError(re.sub(f"`(?=({'|'.join(CELL_OPTIONS)})\\b)", "`cells_", str(error))) from error
    return sdata
