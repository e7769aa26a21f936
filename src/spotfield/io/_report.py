"""The report as a file."""

import os
from collections.abc import Sequence
from pathlib import Path

from spatialdata import SpatialData

from spotfield._report._sections import write_report


def export_report(
    sdata: SpatialData,
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    command: str | None = None,
    warnings: Sequence[str] = (),
    figures: str | os.PathLike[str] | None = None,
) -> None:
    """Write one HTML page that says what was found and what is doubtful, with a map to explore.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.tl.ssam` has run.
    path
        The file.
    title
        The name of the sample.
    command
        The command line that made the results, to show in the page.
    warnings
        Messages to add to what is doubtful.
    figures
        A folder in which to leave the main pictures as PNG files.

    Returns
    -------
    Nothing; the object is not changed.

    Examples
    --------
    >>> sf.io.export_report(sdata, "report.html", title="Pancreas, donor 3")
    """
    folder = None if figures is None else Path(figures)
    write_report(sdata, folder, title or "spotfield", {"": command}, warnings, Path(path))
