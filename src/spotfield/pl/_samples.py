"""What each sample is made of."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from spatialdata import SpatialData

from spotfield import get
from spotfield._core.runtime.checks import listed
from spotfield._elements.maps.class_maps import colors_for
from spotfield.get._samples import Keys
from spotfield.pl import _canvas
from spotfield.pl._composition import stacked_bars

#: Of a row's height, the part that the conditions share.
_SPREAD = 0.6


def proportions(
    sdata: SpatialData,
    *,
    of: str = "cell_type",
    conditions: Mapping[str, str] | pd.Series | None = None,
    domain: str | None = None,
    table_key: Keys = None,
    labels_key: Keys = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw the share of each cell type or domain in each sample, as stacked bars in the colours of the maps.

    Parameters
    ----------
    sdata
        An object with one sample, or with several from ``tl.ssam(samples=...)``.
    of, table_key, labels_key
        As in :func:`~spotfield.get.proportions`.
    conditions
        ``{sample: condition}``. Each type then gets a row, with a dot for each sample in its condition's colour.
    domain
        Show only this domain of each sample.
    legend
        Name the colours.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.proportions(sdata)
    >>> sf.pl.proportions(sdata, conditions={"a": "control", "b": "control", "c": "treated", "d": "treated"})
    """
    within = None if domain is None else "domain"
    shares = get.proportions(sdata, of=of, within=within, table_key=table_key, labels_key=labels_key)
    label = f"share of the {shares.attrs['unit']}"
    if domain is not None:
        if str(domain) not in (domains := shares.index.unique("domain")):
            raise ValueError(f"There is no domain {domain!r}. The choices are: {listed(list(domains), 30)}.")
        shares, label = shares.xs(str(domain), level="domain"), f"{label} in domain {domain}"
    if conditions is None:
        colors = dict(zip(shares.columns, colors_for(sdata, list(shares.columns), of), strict=True))
        return stacked_bars(shares, colors, label, legend, ax)
    by_sample = {str(sample): str(condition) for sample, condition in conditions.items()}
    if missing := [sample for sample in shares.index if sample not in by_sample]:
        raise ValueError(f"`conditions` lacks the samples {listed(missing)}.")
    return _dots(shares, [by_sample[sample] for sample in shares.index], label, legend, ax)


def _dots(shares: pd.DataFrame, conditions: list[str], label: str, legend: bool, ax: Axes | None) -> Axes:
    colors = {name: f"C{number}" for number, name in enumerate(dict.fromkeys(conditions))}
    rows = np.arange(shares.shape[1])
    with _canvas.panel(ax, (5.5, max(0.15 * len(colors) * len(rows), 1.5))) as ax:
        for row in rows[::2]:
            ax.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", linewidth=0, zorder=0)
        for number, (name, color) in enumerate(colors.items()):
            values = shares.to_numpy()[np.array(conditions) == name]
            heights = np.broadcast_to(rows + _SPREAD * ((number + 0.5) / len(colors) - 0.5), values.shape)
            ax.scatter(values, heights, s=22, color=color, alpha=0.8, linewidths=0, clip_on=False)
        _canvas.name_ticks(ax, y=shares.columns)
        ax.set(xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
        ax.set_xlabel(label, **_canvas.PLAIN)
        ax.set_ylabel(str(shares.columns.name).replace("_", " "), **_canvas.PLAIN)
        _canvas.legend(ax, colors if legend else {})
    return ax
