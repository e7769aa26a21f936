"""Records of earlier formats, read as today's.

What format 1 did not record, such as the fingerprint of a segmentation, stays unchecked until its step runs again.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from spatialdata import SpatialData

from spotfield._core.molecules.shards import TICKS_PER_MICRON, Box, Neighborhood
from spotfield._core.molecules.tiles import Tiles
from spotfield._core.runtime.tasks import run, task
from spotfield._elements.store.fingerprints import fingerprint_of, schema_of
from spotfield._elements.store.record import FORMAT_VERSION

_OLD_MOLECULES = "1:"
_OLD_CHANNEL = re.compile(r"molecules per pixel \(.* µm, bandwidth .* µm, field [0-9a-f]+\)")


def is_old(stored: Mapping[str, Any]) -> bool:
    """Whether a record or the attrs are of format 1. A later format than ours is refused."""
    version = stored.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"These results are in format {version} and this spotfield reads up to {FORMAT_VERSION}. Upgrade spotfield."
        )
    return version == 1


def upgraded_record(old: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a table's record."""
    new = {name: value for name, value in old.items() if name not in ("table", "fields")}
    new |= {"table_key": old["table"], "densities": [_density(field) for field in old["fields"]]}
    return new | {"size": old["geometry"].get("grid", {}).get("shape", [])}


def upgraded_attrs(old: Mapping[str, Any]) -> dict[str, Any]:
    """``attrs["spotfield"]``, whose three sections on results become one."""
    records = {key: {"step": "tl.find_cells", "params": {}, "key": key} for key in old.get("nothing_found", ())}
    records |= {key: _density(field) for key, field in old.get("fields", {}).items()}
    for key, note in old.get("elements", {}).items():
        records[key] = {**note, "key": key, "elements": [key], "schemas": [""]}
    kept = {name: value for name, value in old.items() if name not in ("nothing_found", "fields", "elements")}
    return {**kept, "format_version": FORMAT_VERSION, "records": records}


def upgraded_columns(old: Any) -> dict[str, dict[str, Any]]:
    """The columns that `tl.label_cells` added to a table, each with the entries of a record."""
    if not isinstance(old, Mapping):
        return {str(name): {"step": "tl.label_cells", "params": {}} for name in old}
    records = {name: json.loads(str(text)) for name, text in old.items()}
    for name, record in records.items():
        # Format 2 named both maps in the record of each column.
        if {"labels_key", "domains_key"} <= record["params"].keys() and record["step"] == "tl.label_cells":
            other = record["params"].pop("labels_key" if name.endswith("domain") else "domains_key")
            for section in "inputs", "sources":
                record[section].pop(other, None)
    return records


def _density(field: Mapping[str, Any]) -> dict[str, Any]:
    grid, elements = field["grid"], [field["key"], *filter(None, [field["vector_field"]])]
    options = f"{grid['pixel_size']} µm, bandwidth {field['bandwidth']} µm, field {field['fingerprint']}"
    params = {name: field[name] for name in ("bandwidth", "microns_per_unit", "genes")}
    return {
        "step": "pp.density",
        "params": {**params, "pixel_size": grid["pixel_size"], "ndim": len(grid["shape"])},
        "points": field["points"],
        "contents": {"molecules": _OLD_MOLECULES + field["molecules"]},
        "geometry": {"grid": grid, "frame": field["frame"]},
        "key": field["key"],
        "elements": elements,
        "schemas": [fingerprint_of([f"molecules per pixel ({options})"]), ""][: len(elements)],
        "fingerprint": field["fingerprint"],
    }


def old_density_schemas(sdata: SpatialData, key: str) -> list[str]:
    """The schema of the image `key` if it is a density of format 1, which may have lost its record."""
    channels = getattr(sdata.images.get(key), "c", np.empty(0))
    is_density = channels.size == 1 and _OLD_CHANNEL.fullmatch(str(channels.item()))
    return [schema_of(sdata.images[key])] if is_density else []


def are_old_molecules(fingerprint: str, tiles: Tiles) -> bool:
    """Whether these are the molecules of a fingerprint of format 1."""
    if not fingerprint.startswith(_OLD_MOLECULES):
        return False
    checksums = tuple(run([task(_old_checksum, tiles.around(box), box=box) for box in tiles.boxes()]))
    text = repr((tiles.genes, list(tiles.bin_counts), checksums))
    return fingerprint == _OLD_MOLECULES + hashlib.sha1(text.encode() + tiles.gene_totals.tobytes()).hexdigest()[:16]


def _old_checksum(near: Neighborhood, box: Box) -> int:
    molecules = near.gather(box)
    corner = (*box[:2], 0)[: molecules.coords.shape[1]]
    ticks = np.rint((molecules.coords - corner) * TICKS_PER_MICRON).astype(np.int64)
    places = ticks[:, 0] * 8191 + ticks[:, 1] * 127 + ticks[:, -1]
    return int((places * (2 * molecules.genes.astype(np.int64) + 1)).sum())
