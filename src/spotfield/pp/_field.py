"""The density and the vector field."""

from collections.abc import Sequence
from dataclasses import replace

from spatialdata import SpatialData

from spotfield._core.field import kde
from spotfield._core.field.bandwidth import choose_bandwidth
from spotfield._core.field.lazy_field import field_bytes, lazy_field
from spotfield._core.runtime.checks import check_positive
from spotfield._elements.maps.fields import Field, known_fields, record_field, recovered_field
from spotfield._elements.maps.rasters import as_image
from spotfield._elements.points.slide import Slide
from spotfield._elements.store.keys import claim
from spotfield._elements.store.results import transaction
from spotfield._elements.store.stamps import vector_field_of
from spotfield._settings import logger

_MOST_PIXELS_A_BANDWIDTH = 50


def density(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    bandwidth: float | None = None,
    pixel_size: float = 1.0,
    ndim: int = 2,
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
        The side of a pixel or voxel in µm.
    ndim
        2 ignores z; 3 uses it.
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
    slide = Slide(sdata, points_key, ndim=ndim, microns_per_unit=microns_per_unit, genes=genes)
    add_field(sdata, slide, bandwidth, pixel_size, key_added, None)


def vector_field(
    sdata: SpatialData,
    *,
    points_key: str | Sequence[str] | None = None,
    bandwidth: float | None = None,
    pixel_size: float = 1.0,
    ndim: int = 2,
    microns_per_unit: float | Sequence[float] | None = None,
    genes: Sequence[str] | None = None,
    key_added: str = "vector_field",
) -> None:
    """Add the density of every gene as a lazy image, along with :func:`~spotfield.pp.density`'s image.

    A window or a gene costs only its own chunks, but ``sdata.write`` computes all of them; the log gives the size.
    No later step needs this image. With every option left at its default, the field of an existing density is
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
    existing = None
    if bandwidth is None and microns_per_unit is None and genes is None and (pixel_size, ndim) == (1, 2):
        existing = known_fields(sdata).get(density_key) or recovered_field(sdata, density_key)
    named = [points_key] if isinstance(points_key, str) else points_key
    if existing is not None and named in (None, existing.points) and set(existing.points) <= set(sdata.points):
        slide = existing.slide(sdata)
        bandwidth, pixel_size = existing.bandwidth, existing.grid.pixel_size
    else:
        slide = Slide(sdata, points_key, ndim=ndim, microns_per_unit=microns_per_unit, genes=genes)
    add_field(sdata, slide, bandwidth, pixel_size, density_key, key_added)


def _check_kernel(bandwidth: float, pixel_size: float) -> None:
    if not 0.25 <= bandwidth / pixel_size <= _MOST_PIXELS_A_BANDWIDTH:
        raise ValueError(
            f"A bandwidth of {bandwidth:g} µm is {bandwidth / pixel_size:.3g} pixels of {pixel_size:g} µm, and must be "
            f"0.25 to {_MOST_PIXELS_A_BANDWIDTH}. Change `bandwidth` or `pixel_size`; both are in µm."
        )


def add_field(
    sdata: SpatialData, slide: Slide, bandwidth: float | None, pixel_size: float, key: str, vector_key: str | None
) -> Field:
    """Add the density `key` and, if named, the vector field. An earlier vector field is kept in step."""
    before = known_fields(sdata).get(key)
    earlier = vector_field_of(sdata, key, before.vector_field if before else None)
    vector_key = vector_key or earlier
    claim(sdata, filter(None, [key, vector_key]), "pp.density", slide.keys)
    tiles = slide.tiles()
    if bandwidth is None:
        bandwidth = max(choose_bandwidth(tiles), pixel_size / 2)
        logger.info(f"pp.density: chose a bandwidth of {bandwidth:g} µm")
    _check_kernel(bandwidth, pixel_size)
    field = Field.define(slide, bandwidth, pixel_size, key, vector_key)
    grid = field.grid
    image = as_image(kde.density(tiles, grid, bandwidth)[None], [field.stamp.channel], grid, slide.frame)
    with transaction(sdata):
        # Under another name it would stay as it was; under the same, it no longer fits the density.
        sdata.images.pop(earlier, None)
        sdata[key] = image
        record_field(sdata, field)
        logger.info(f"pp.density: added {key!r}, {' × '.join(map(str, grid.shape[::-1]))} pixels of {pixel_size:g} µm")
        return field if vector_key is None else add_vector_field(sdata, field, vector_key)


def add_vector_field(sdata: SpatialData, field: Field, key: str) -> Field:
    """Add the lazy image of a field."""
    claim(sdata, [key], "pp.density", field.points)
    slide, tiles = field.open(sdata)
    sdata[key] = as_image(lazy_field(tiles, field.grid, field.bandwidth), tiles.genes, field.grid, slide.frame)
    field = replace(field, vector_field=key)
    record_field(sdata, field)
    size = field_bytes(len(tiles.genes), field.grid) / 1e9
    logger.info(f"pp.vector_field: added {key!r}, lazily; computed whole it is {size:.3g} GB")
    return field
