"""The files in which segmenters save label images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
import zarr

from spotfield._elements.store.backing import file_state
from spotfield.io._files import check_unchanged, read_as

SUFFIXES = (".tif", ".tiff", ".png", ".npy", ".npz", ".zip")
CHUNK = 2048
_KIND = "a label image as TIFF, PNG, .npy or .npz (of Cellpose's files, take the masks and not _seg.npy)"
_XENIUM_MASKS = {"cells": 1, "nuclei": 0}
# Of several arrays, the first of these that is there is taken.
_USUAL_MASKS = ("cells", "nuclei", "masks")


@dataclass(frozen=True)
class LabelImage:
    """Rows are y, and planes come first."""

    pixels: np.ndarray | da.Array
    #: In x and y, if the file says.
    microns_per_pixel: list[float] | None = None
    #: By label, its cell's id, if that is not the label itself.
    cell_ids: dict[int, str] | None = None


def read_label_image(path: Path, mask: str | int | None) -> LabelImage:
    """`mask` chooses among the images of one file."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        return _read_xenium(path, _XENIUM_MASKS[_chosen(list(_XENIUM_MASKS), mask, path)])
    if suffix == ".npz":
        return LabelImage(_checked(_read_npz(path, mask), path))
    with read_as(path, _KIND):
        channels = _read_channels(path)
    return LabelImage(_checked(channels[_chosen(range(len(channels)), mask, path)], path))


def _chosen(choices: Sequence[Any], mask: str | int | None, path: Path) -> Any:
    if mask is None:
        mask = choices[0] if len(choices) == 1 else next((name for name in _USUAL_MASKS if name in choices), None)
    if mask not in choices:
        raise ValueError(f"{path} holds the images or channels {list(choices)}. Choose one with `mask`.")
    return mask


def _read_npz(path: Path, mask: str | int | None) -> np.ndarray:
    with read_as(path, _KIND), np.load(path) as arrays:
        if {"format", "shape", "data"} <= set(names := arrays.files):
            return scipy.sparse.load_npz(path).toarray()
    name = _chosen(names, mask, path)
    with read_as(path, _KIND), np.load(path) as arrays:
        return arrays[name]


def _read_channels(path: Path) -> Sequence[np.ndarray]:
    import tifffile
    from PIL.PngImagePlugin import PngImageFile

    if path.suffix.lower() == ".npy":
        return [np.load(path)]
    if path.suffix.lower() == ".png":
        # `Image.open` refuses images of a slide's size.
        with PngImageFile(path) as file:
            file.verify()
        with PngImageFile(path) as file:
            return [np.asarray(file)]
    with tifffile.TiffFile(path) as file:
        image, axes = file.asarray(), file.series[0].axes
    return list(np.moveaxis(image, axes.index("C"), 0)) if "C" in axes else [image]


def _checked(image: np.ndarray, path: Path) -> np.ndarray:
    image = image.squeeze()
    if image.ndim not in (2, 3) or not image.size or (image.ndim == 3 and image.shape[-1] in (2, 3, 4)):
        raise ValueError(f"{path} has the shape {image.shape}; a label image is (y, x) or (z, y, x), without colours.")
    is_whole = image.dtype.kind in "biu" or (image.dtype.kind == "f" and (image == np.rint(image)).all())
    if not is_whole or image.min() < 0 or (highest := float(image.max())) >= 2**63:
        raise ValueError(f"{path} is not a label image: its values must be whole numbers, with 0 for background.")
    if highest == 0:
        raise ValueError(f"{path} holds no cells: every pixel is 0.")
    if highest in (1, 255) and not ((image > 0) & (image < highest)).any():
        raise ValueError(f"{path} is a two-valued mask. Give each cell its own number, as skimage.measure.label does.")
    return image.astype(np.uint32 if highest < 2**32 else np.uint64) if image.dtype.kind == "f" else image


def xenium_ids(ids: np.ndarray) -> list[str]:
    """Before version 1.3 ids are numbers. Since then they are two, of which the first is spelled with a to p."""
    letters = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
    return [str(one) if ids.ndim == 1 else f"{one[0]:08x}".translate(letters) + f"-{one[1]}" for one in ids]


def _read_xenium(path: Path, index: int) -> LabelImage:
    """A mask of a whole slide takes tens of gigabytes, so it stays in the file."""
    with read_as(path, "Xenium's cells.zarr.zip"), zarr.storage.ZipStore(path, mode="r") as store:
        group = zarr.open_group(store, mode="r")
        mask, ids = group[f"masks/{index}"], group["cell_id"][:]
        to_pixels = np.diag(group["masks/homogeneous_transform"][:])[:2]
        names = xenium_ids(ids)
        if "polygon_sets" in group:
            names = [names[cell] for cell in group[f"polygon_sets/{index}/cell_index"][:]]
        labels = group["seg_mask_value"][:].tolist() if "seg_mask_value" in group else range(1, len(names) + 1)
        source = _ZippedArray(path.resolve(), mask.path, mask.shape, mask.dtype, file_state(path))
        chunks = tuple(side * -(-CHUNK // side) for side in mask.chunks)
        pixels = da.from_array(source, chunks, meta=np.empty((0, 0), mask.dtype))
        return LabelImage(pixels, (1 / to_pixels.astype(float)).tolist(), dict(zip(labels, names, strict=True)))


@dataclass(frozen=True)
class _ZippedArray:
    """An array in a zipped zarr store that holds no file open, and can be sent to workers."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    state: tuple | None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, window: tuple[slice, ...]) -> np.ndarray:
        check_unchanged(self.path, self.state)
        with read_as(self.path, "Xenium's cells.zarr.zip"), zarr.storage.ZipStore(self.path, mode="r") as store:
            return zarr.open_array(store, path=self.name, mode="r")[window]
