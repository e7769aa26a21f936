"""The report as a file."""

import os
from collections.abc import Sequence

from spatialdata import SpatialData

from spotfield._elements.store.lookup import only_reading
from spotfield._report.page import report_page
from spotfield._report.samples import find_samples
from spotfield.io._export import _replacing


def export_report(
    sdata: SpatialData,
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    labels_key: str | Sequence[str] | None = None,
    image_key: str | Sequence[str] | None = None,
    channel: str | int | None = None,
    cells_key: str | Sequence[str] | None = None,
    command: str | None = None,
    warnings: str | Sequence[str] = (),
) -> None:
    """Write one HTML page that says what was found and what is doubtful, with a map to explore.

    The page needs no network and no other file, and is written for a reader who knows no Python. See :doc:`/report`.

    Parameters
    ----------
    sdata
        An object with a cell-type map.
    path
        The file.
    title
        The name of the sample. By default the samples' names, the file that was read, or the store's name.
    labels_key, image_key, channel, cells_key
        As in :func:`~spotfield.pl.explore`.
    command
        The command line that has just made the results, to show in the page.
    warnings
        Messages to add to what is doubtful.

    Returns
    -------
    Nothing; the object is not changed.

    Examples
    --------
    >>> sf.io.export_report(sdata, "report.html", title="Pancreas, donor 3")
    """
    with only_reading(sdata), _replacing(path) as file:
        samples = find_samples(sdata, labels_key, image_key, channel, cells_key)
        messages = [warnings] if isinstance(warnings, str) else warnings
        file.write_text(report_page(sdata, samples, title, command, messages), "utf-8")
