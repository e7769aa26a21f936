"""Any image of the object, resampled onto a rectangle of the analysis's µm space."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import dask.array as da
import numpy as np
from PIL import Image
from spatialdata import SpatialData
from xarray import DataArray, DataTree

from spotfield._core.runtime.checks import listed
from spotfield._elements.store.frame import Frame, apply
from spotfield._elements.store.keys import resolve
from spotfield._elements.store.rasters import computed
from spotfield._elements.views.view import View

_DARKEST, _BRIGHTEST = 1, 99.7  # percentiles


@dataclass
class Backdrop:
    """One channel of an image, or its red, green and blue. A 3D image shows its brightest plane."""

    levels: list[da.Array]  # c, (z,) y, x, from the finest
    to_microns: np.ndarray
    resampling: Image.Resampling = Image.Resampling.BILINEAR

    @classmethod
    def of(cls, sdata: SpatialData, key: str, frame: Frame, channel: str | int | None = None) -> Self:
        element = sdata.images[resolve(key, list(sdata.images), [], "image_key")[0]]
        levels = _levels(element)
        channels = _channels(levels[0], key, channel)
        return cls([da.asarray(level.data)[channels] for level in levels], frame.to_microns(element, key))

    @classmethod
    def of_labels(cls, sdata: SpatialData, key: str, frame: Frame) -> Self:
        levels = [da.asarray(level.data)[None] for level in _levels(sdata.labels[key])]
        return cls(levels, frame.to_microns(sdata.labels[key], key), Image.Resampling.NEAREST)

    @property
    def pixel_size(self) -> float:
        return float(np.sqrt(abs(np.linalg.det(self.to_microns[:2, :2]))))

    def read(self, view: View, pixel_size: float) -> np.ndarray | None:
        """The view as (y, x, channel) in pixels of about this size, NaN off the image; None if all of it is."""
        whole = np.array(self.levels[0].shape[:-3:-1])
        coarse_enough = (
            one for one in self.levels[::-1] if self.pixel_size * whole[0] / one.shape[-1] <= 1.01 * pixel_size
        )
        level = next(coarse_enough, self.levels[0])
        shrink = whole / level.shape[:-3:-1]
        to_level = np.diag([*1 / shrink, 1, 1]) @ np.linalg.inv(self.to_microns)
        corners = apply(to_level, np.array([[x, y] for x in view.box[::2] for y in view.box[1::2]]))
        step = max(int(pixel_size / self.pixel_size / shrink[0]), 1)
        low = np.floor(corners.min(axis=0) + 1e-6).clip(0).astype(int)
        high = np.minimum(np.ceil(corners.max(axis=0) - 1e-6), level.shape[:-3:-1]).astype(int)
        if (high <= low).any():
            return None
        part = level[..., low[1] : high[1] : step, low[0] : high[0] : step]
        source = computed(part.max(axis=1) if part.ndim == 4 else part).astype(np.float32)

        size = max(round(view.width / pixel_size), 1), max(round(view.height / pixel_size), 1)
        from_picture = np.diag([view.width / size[0], view.height / size[1], 1, 1])
        from_picture[:2, 3] = view.left, view.top
        matrix = (to_level @ from_picture)[:2, [0, 1, 3]]
        # A pixel that was taken stands for the square of `step` pixels around it.
        matrix[:, 2] -= low - (step - 1) / 2
        options = (size, Image.Transform.AFFINE, tuple((matrix / step).ravel()), self.resampling)
        pixels = np.dstack([Image.fromarray(one).transform(*options, fillcolor=np.nan) for one in source])
        return None if np.isnan(pixels).all() else pixels

    def limits(self, pictures: Sequence[np.ndarray]) -> tuple[float, float]:
        """The values to show as black and as white. A colour photograph keeps its own."""
        if len(self.levels[0]) == 3 and self.levels[0].dtype == np.uint8:
            return 0, 255
        values = np.concatenate([one[:: 1 + len(one) // 256, ::3].ravel() for one in pictures])
        values = values[np.isfinite(values)]
        if not len(values) or not (lit := values[values > values.min()]).size:
            return 0, max(values.max(initial=0), 1e-9)
        return float(np.percentile(values, _DARKEST)), float(np.percentile(lit, _BRIGHTEST))


def as_bytes(pixels: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """From 0 to 255 between the limits, and 0 off the image."""
    scaled = (pixels - np.float32(limits[0])) * np.float32(255 / max(limits[1] - limits[0], 1e-30))
    return np.fmin(np.fmax(scaled + 0.5, 0), 255).astype(np.uint8)


def _levels(element: DataArray | DataTree) -> list[DataArray]:
    if isinstance(element, DataArray):
        return [element]
    levels = [next(iter(node.data_vars.values())) for node in element.children.values()]
    return sorted(levels, key=lambda level: -level.shape[-1])


def _channels(image: DataArray, key: str, channel: str | int | None) -> list[int]:
    names = [str(name) for name in image.coords["c"].values]
    if channel is not None:
        if str(channel) not in names:
            raise ValueError(f"{key!r} has no channel {channel!r}. The choices are: {listed(names, 60)}.")
        return [names.index(str(channel))]
    folded = "".join(names).lower()
    if folded in ("rgb", "rgba", "redgreenblue") or (folded == "012" and image.dtype == np.uint8):
        return [0, 1, 2]
    return [next((index for index, name in enumerate(names) if "dapi" in name.lower()), 0)]
