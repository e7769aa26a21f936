"""The density and the vector field."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from spatialdata import SpatialData

from spotfield._core.field import kde
from spotfield._core.field.bandwidth import choose_bandwidth, choose_pixel_size
from spotfield._core.field.lazy_field import field_bytes, lazy_field
from spotfield._core.geometry.grid import Grid
from spotfield._core.runtime.checks import check_positive
from spotfield._elements.maps.fields import STEP, Field, known_fields
from spotfield._elements.points.derived import reading_bins
from spotfield._elements.points.slide import Slide
from spotfield._elements.points.thickness import check_flat
from spotfield._elements.store.changes import retire, transaction
from spotfield._elements.store.fingerprints import content_of, fingerprint_of, schema_of
from spotfield._elements.store.keys import claim
from spotfield._elements.store.lookup import made_by
from spotfield._elements.store.migration import old_density_schemas
from spotfield._elements.store.rasters import PYRAMID, as_image, as_pyramid, needs_pyramid
from spotfield._elements.store.results import put
from spotfield._settings import logger

_MOST_PIXELS_A_BANDWIDTH = 50
_CHANNELS = ["molecules per pixel"]


@reading_bins
def density(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    bandwidth: float | None = None,
    pixel_size: float | None = None,
    ndim: int | None = None,
    microns_per_unit: float | Sequence[float] | None = None,
    genes: Sequence[str] | None = None,
    key_added: str = "density",
) -> None:
    """Estimate the density of all molecules, and fix the grid and kernel of the later steps.

    Control probes, rows under qv 20 and rows with no gene or coordinate are left out and counted in the log.

    Parameters
    ----------
    sdata
        An object with a points element.
    points_key
        The points, or a list of points that are pieces of one slide. By default the only candidate.
    bandwidth
        The Gaussian kernel's standard deviation in µm. By default it is chosen from the molecules' density.
    pixel_size
        The side of a pixel or voxel in µm. By default 1, or half a bin if the molecules lie in larger bins.
    ndim
        2 ignores z; 3 uses it. Left out it is 2, unless cells lie in several layers: then you must choose.
    microns_per_unit
        The size in µm of one unit of the points' own coordinates: one number, or one an axis.
    genes
        The genes to use. By default all.
    key_added
        The name of the image.

    Returns
    -------
    Adds the image ``density``, in expected molecules a pixel.

    Examples
    --------
    >>> sf.pp.density(sdata, bandwidth=2.5)
    """
    check_positive(bandwidth=bandwidth, pixel_size=pixel_size)
    slide = _slide(sdata, points_key, ndim, microns_per_unit, genes)
    add_field(sdata, slide, bandwidth, pixel_size, key_added, None)


@reading_bins
def vector_field(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    bandwidth: float | None = None,
    pixel_size: float | None = None,
    ndim: int | None = None,
    microns_per_unit: float | Sequence[float] | None = None,
    genes: Sequence[str] | None = None,
    key_added: str = "vector_field",
) -> None:
    """Add the density of every gene as a lazy image, along with :func:`~spotfield.pp.density`'s image.

    A window or a gene costs only its own chunks, but ``sdata.write`` computes all of them; the log gives the size.
    No later step needs this image. With every option left out, the field of an existing density is
    added as that density was defined, which also brings back a field that was stored as its parameters.

    Parameters
    ----------
    sdata
        An object with a points element.
    points_key, bandwidth, pixel_size, ndim, microns_per_unit, genes
        As in :func:`~spotfield.pp.density`.
    key_added
        The name of the image. With ``"x_vector_field"`` or ``"x"`` the density is ``"x_density"``.

    Returns
    -------
    Adds the images ``density`` and ``vector_field``. The latter is a float32 dask array ``(c, [z,] y, x)`` of
    expected molecules a pixel, with the genes as channel names.

    Examples
    --------
    >>> sf.pp.vector_field(sdata)
    >>> sdata["vector_field"].sel(c="Gad1").compute()
    """
    check_positive(bandwidth=bandwidth, pixel_size=pixel_size)
    head, found, tail = key_added.rpartition("vector_field")
    density_key = f"{head}density{tail}" if found else f"{key_added}_density"
    existing = known_fields(sdata).get(density_key)
    named = [points_key] if isinstance(points_key, str) else points_key
    is_bare = all(option is None for option in (bandwidth, pixel_size, ndim, microns_per_unit, genes))
    if is_bare and existing and named in (None, existing.points) and set(existing.points) <= set(sdata.points):
        slide, bandwidth, pixel_size = existing.slide(sdata), existing.bandwidth, existing.grid.pixel_size
        is_whole = density_key in sdata.images and existing.has_its_image(sdata)
        if is_whole and existing.has_molecules(slide.tiles()):
            add_vector_field(sdata, existing, slide, key_added)
            return
    else:
        slide = _slide(sdata, points_key, ndim, microns_per_unit, genes)
    add_field(sdata, slide, bandwidth, pixel_size, density_key, key_added)


def _slide(sdata: SpatialData, points_key: Any, ndim: int | None, microns_per_unit: Any, genes: Any) -> Slide:
    slide = Slide(sdata, points_key, ndim=2 if ndim is None else ndim, microns_per_unit=microns_per_unit, genes=genes)
    if ndim is None:
        check_flat(slide)
    return slide


def _check_kernel(bandwidth: float, pixel_size: float) -> None:
    if not 0.25 <= bandwidth / pixel_size <= _MOST_PIXELS_A_BANDWIDTH:
        raise ValueError(
            f"A bandwidth of {bandwidth:g} µm is {bandwidth / pixel_size:.3g} pixels of {pixel_size:g} µm, and must be "
            f"0.25 to {_MOST_PIXELS_A_BANDWIDTH}. Change `bandwidth` or `pixel_size`; both are in µm."
        )


def claim_density(sdata: SpatialData, key: str, slide: Slide) -> None:
    """`claim` the name of a density."""
    schema = next(iter(old_density_schemas(sdata, key)), fingerprint_of(_CHANNELS))
    claim(sdata, [key], STEP, slide.keys, {key: schema})


def add_field(
    sdata: SpatialData,
    slide: Slide,
    bandwidth: float | None,
    pixel_size: float | None,
    key: str,
    vector_key: str | None,
) -> Field:
    """Add the density `key` and, if named, the vector field. An earlier vector field is kept in step."""
    claim_density(sdata, key, slide)
    if (before := known_fields(sdata).get(key)) and before.vector_field in made_by(sdata, before.record):
        vector_key = vector_key or before.vector_field
    tiles = slide.tiles()
    pixel_size = pixel_size or choose_pixel_size(tiles)
    if bandwidth is None:
        bandwidth = max(choose_bandwidth(tiles), pixel_size / 2)
        logger.info(f"pp.density: chose a bandwidth of {bandwidth:g} µm")
    _check_kernel(bandwidth, pixel_size)
    field = Field.define(slide, bandwidth, pixel_size, key)
    grid, record = field.grid, field.record
    logger.info(f"pp.density: {' × '.join(map(str, grid.shape[::-1]))} pixels of {pixel_size:g} µm")
    pixels = kde.density(tiles, grid, bandwidth)[None]
    images = {key: as_image(pixels, _CHANNELS, grid, slide.frame)}
    if needs_pyramid(grid):
        # A density is smooth and large on disk, so its pyramid begins at every second pixel.
        halved = pixels[:, ::2, ::2]
        coarse = Grid(tuple(np.subtract(grid.origin, pixel_size / 2)), 2 * pixel_size, halved.shape[1:])
        images[key + PYRAMID] = as_pyramid(as_image(halved, _CHANNELS, coarse, slide.frame), halved)
    record.elements, record.schemas = list(images), [schema_of(image) for image in images.values()]
    # Its record may be written without it, and so names it as a source.
    record.sources = {key: {"content": content_of(images[key])}}
    with transaction(sdata):
        retire(sdata, [key])
        put(sdata, record, images)
        return field if vector_key is None else add_vector_field(sdata, field, slide, vector_key)


def add_vector_field(sdata: SpatialData, field: Field, slide: Slide, key: str) -> Field:
    """Add the lazy image of a field, in place of any earlier one."""
    if key == field.key:
        raise ValueError(f"{key!r} is the density. Choose another name with `key_added`.")
    tiles, record = slide.tiles(), field.record
    image = as_image(lazy_field(tiles, field.grid, field.bandwidth), tiles.genes, field.grid, slide.frame)
    n_kept = len(record.elements) - (field.vector_field is not None)
    record = replace(
        record, elements=[*record.elements[:n_kept], key], schemas=[*record.schemas[:n_kept], schema_of(image)]
    )
    put(sdata, record, {key: image})
    size = field_bytes(len(tiles.genes), field.grid) / 1e9
    logger.info(f"pp.vector_field: {key!r} is lazy; computed whole it is {size:.3g} GB")
    return Field(record)
