"""A density image names its field in its channel, the only metadata that an image keeps wherever it goes."""

import re
from typing import NamedTuple

import numpy as np
from spatialdata import SpatialData
from xarray import DataArray

_CHANNEL = re.compile(r"molecules per pixel \(([\d.e+-]+) µm, bandwidth ([\d.e+-]+) µm, field ([0-9a-f]+)\)")


class Stamp(NamedTuple):
    pixel_size: float
    bandwidth: float
    fingerprint: str

    @property
    def channel(self) -> str:
        return f"molecules per pixel ({self.pixel_size} µm, bandwidth {self.bandwidth} µm, field {self.fingerprint})"


def stamp_of(sdata: SpatialData, key: str) -> Stamp | None:
    """The stamp of an image, if it is a density of ours."""
    image = sdata.images.get(key)
    if not isinstance(image, DataArray) or image.sizes["c"] != 1:
        return None
    match = _CHANNEL.fullmatch(str(image.coords["c"].item()))
    return Stamp(float(match[1]), float(match[2]), match[3]) if match else None


def vector_field_of(sdata: SpatialData, density_key: str, recorded: str | None) -> str | None:
    """The image of all genes that goes with a density: the recorded one or its namesake, if it has the same pixels."""
    density = sdata.images[density_key] if stamp_of(sdata, density_key) else None
    namesake = None if density is None else "vector_field".join(density_key.rsplit("density", 1))
    for name in (recorded, namesake):
        image = sdata.images.get(name)
        plausible = name != density_key and isinstance(image, DataArray) and image.dtype == np.float32
        if plausible and (density is None or image.shape[1:] == density.shape[1:]):
            return name
    return None
