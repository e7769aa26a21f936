"""The report's map in a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field

from spatialdata import SpatialData

from spotfield._core.runtime.checks import check_count
from spotfield._elements.views.view import Zoom
from spotfield._report.page import explorer_page
from spotfield._report.samples import find_samples


@dataclass(frozen=True)
class Explorer:
    """A page that a notebook shows in a frame of its own."""

    html: str = field(repr=False)
    height: int

    def _repr_html_(self) -> str:
        style = f"width: 100%; height: {self.height}px; border: 0"
        page = html.escape(self.html)
        return f'<iframe title="Map of the tissue" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def explore(
    sdata: SpatialData,
    *,
    labels_key: str | Sequence[str] | None = None,
    image_key: str | Sequence[str] | None = None,
    channel: str | int | None = None,
    cells_key: str | Sequence[str] | None = None,
    zoom: Zoom = None,
    height: int = 620,
) -> Explorer:
    """Show a map to move around in, with types, domains, density, an image, outlines and marker genes as its layers.

    It is the map of :func:`~spotfield.io.export_report`. It needs no network, no extension and no running kernel, and
    is saved with the notebook, to which it adds some megabytes.

    Parameters
    ----------
    sdata
        An object with a cell-type map.
    labels_key
        The map, or those of several samples of one run. By default ``cell_types``, or else those of all samples.
    image_key
        An image, or one for each sample. By default one of yours that lies in the sample's coordinate system.
    channel
        The name of its channel. By default red, green and blue if it has those, else DAPI, else the first.
    cells_key
        Shapes to outline, or some for each sample. By default the cells that spotfield made, or else the vendor's.
    zoom
        The part to include, as (min x, min y, max x, max y) in µm. A large slide is thinned, and a part of it is not.
    height
        In pixels.

    Returns
    -------
    An object that a notebook displays. Its ``html`` is a whole page.

    Examples
    --------
    >>> sf.pl.explore(sdata)
    >>> sf.pl.explore(sdata, image_key="dapi", zoom=(2000, 0, 4000, 1500))
    """
    check_count(height=height)
    return Explorer(explorer_page(sdata, find_samples(sdata, labels_key, image_key, channel, cells_key, zoom)), height)
