"""Which lineages leak into which."""

import numpy as np
from matplotlib.figure import Figure
from spatialdata import SpatialData

from spotfield import metrics
from spotfield.pl import _canvas

_MOST_NUMBERED = 14  # lineages, beyond which the squares are too small for numbers


def contamination(sdata: SpatialData, *, table_key: str = "decontaminated_table") -> Figure:
    """Draw :func:`~spotfield.metrics.contamination` as two heatmaps, before and after cleaning.

    Parameters
    ----------
    sdata
        An object on which :func:`spotfield.tl.decontaminate` has run.
    table_key
        The table that it added.

    Returns
    -------
    The figure.

    Examples
    --------
    >>> sf.pl.contamination(sdata)
    """
    pairs = metrics.contamination(sdata, table_key=table_key)
    n_lineages, most = len(pairs["target"].cat.categories), max(100 * pairs["before"].max(), 1)
    width, height = _canvas.matrix_size(n_lineages, n_lineages)
    with _canvas.new_figure((2.1 * width, height)) as figure:
        for left, when in (0, "before"), (1.1 / 2.1, "after"):
            percent = 100 * pairs.pivot(index="target", columns="source", values=when)
            ax = figure.add_axes((left, 0, 1 / 2.1, 1))
            image = ax.imshow(percent.to_numpy(), cmap="Reds", vmin=0, vmax=most, aspect="auto")
            _canvas.name_ticks(ax, x=percent.columns, y=percent.index if when == "before" else [])
            ax.set(title=f"{when.capitalize()} cleaning", xlabel="leaked from")
            for row, column in np.argwhere(percent.to_numpy() >= 0.5) if n_lineages <= _MOST_NUMBERED else ():
                value = percent.iat[row, column]
                ink = "white" if value > 0.6 * most else "black"
                ax.text(column, row, f"{value:.0f}", ha="center", va="center", size=8, color=ink)
        figure.axes[0].set_ylabel("into cells of")
        _canvas.colorbar(ax, image, "% of the cells' molecules")
    return figure
