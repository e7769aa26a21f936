"""Stereo-seq's GEF files, and where on the chip a GEF or GEM file lies."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from spotfield.io import _pieces
from spotfield.io._files import read_as
from spotfield.io._formats import Columns, recognise

_SPOTS, _GENES = "geneExp/bin1/expression", "geneExp/bin1/gene"
_KIND = "a GEF file"


def with_gem_header(columns: Columns, preamble: Sequence[str]) -> Columns:
    """The lines above a GEM file's rows say where its coordinates count from, and in bins of what size."""
    stated = {name.lower(): int(value) for name, value in re.findall(r"#(\w+)=(?:bin)?(-?\d+)", " ".join(preamble))}
    size = stated.get("binsize") or 1
    return replace(columns, origin={axis: stated.get(f"offset{axis}", 0) / size for axis in "xy"}, bin_size=size)


def gef_columns(path: Path, named: dict[str, str], *, with_counts: bool) -> Columns:
    """The columns of `gef_tables`, with the pitch and the origin that the file states."""
    with read_as(path, _KIND), h5py.File(path) as file:
        if has_spots := _SPOTS in file:
            spots = file[_SPOTS]
            nanometres = np.ravel(spots.attrs.get("resolution", file.attrs.get("resolution", 0)))[0]
            names = [*_gene_names(file[_GENES][:0]), "x", "y", "MIDCount"]
            origin = {axis: _origin(spots, axis) for axis in "xy"}
    if not has_spots:
        raise ValueError(f"{path} holds no single spots (bin 1), but cells or larger bins. Use the .tissue.gef file.")
    columns = recognise(names, named, path, with_counts=with_counts)
    layout = replace(columns.format, microns=int(nanometres) / 1000, no_scale=None) if nanometres else columns.format
    return replace(columns, format=layout, origin=origin)


def _origin(spots: h5py.Dataset, axis: str) -> float:
    """MinX is either the corner that x counts from, or just the lowest x."""
    stated = float(np.ravel(spots.attrs.get(f"min{axis.upper()}", 0))[0])
    if not stated:
        return 0.0
    lowest = min((rows[axis].min() for _, rows in _chunks(spots)), default=0)
    return 0.0 if lowest == stated else stated


def _chunks(spots: h5py.Dataset) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(spots), _pieces.PIECE_ROWS):
        yield start, spots[start : start + _pieces.PIECE_ROWS]


def _gene_names(genes: np.ndarray) -> dict[str, pa.Array]:
    """Under the column names of a GEM file. Older files have one name for each gene."""
    fields = {"geneID": "gene"} if "gene" in genes.dtype.fields else {"geneID": "geneID", "geneName": "geneName"}
    return {name: pa.array([one.decode() for one in genes[field]], pa.string()) for name, field in fields.items()}


def gef_tables(path: Path) -> Iterator[pa.Table]:
    """The rows as a GEM file has them. In a GEF file, each gene has one run of them."""
    with read_as(path, _KIND), h5py.File(path) as file:
        genes, spots = file[_GENES][:], file[_SPOTS]
        genes = np.sort(genes[genes["count"] > 0], order="offset")
        ends = np.cumsum(genes["count"], dtype=np.int64)
        if genes["count"].sum() != len(spots) or (ends - genes["count"] != genes["offset"]).any():
            raise ValueError("its genes do not add up to its rows")
        names = _gene_names(genes)
        for start, rows in _chunks(spots):
            gene = np.searchsorted(ends, np.arange(start, start + len(rows)), side="right")
            numbers = {"x": rows["x"], "y": rows["y"], "MIDCount": rows["count"].astype(np.int64)}
            yield pa.table({name: values.take(gene) for name, values in names.items()} | numbers)
