"""The tree of states and types."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from spatialdata import SpatialData

from spotfield._core.model.branches import leaf_order
from spotfield._core.model.tree import tree_of_profiles
from spotfield._elements.maps.class_maps import read_class_map
from spotfield.pl import _canvas


def type_tree(sdata: SpatialData, *, labels_key: str = "cell_types", ax: Axes | None = None) -> Axes:
    """Draw the tree over a map's states, each with its markers, in the colours of their types.

    A branch further to the left joins states that differ more. :func:`~spotfield.tl.curate_clusters` takes another
    level of the tree, or splits one type at its first fork.

    Parameters
    ----------
    sdata
        An object with a likelihood map from :func:`~spotfield.tl.map_cell_types`.
    labels_key
        The map of cell types.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.type_tree(sdata)
    """
    types = read_class_map(sdata, labels_key, strict=False)
    record = types.result
    if record is None or "tree" not in record.model or record.elements[-1] not in sdata.tables:
        raise ValueError(f"{labels_key!r} has no states. Make it with `tl.map_cell_types(method='likelihood')`.")
    merges = np.asarray(record.model["tree"])
    names = [types.names.get(number + 1, "") for number in record.model["state_types"]]
    markers = sdata.tables[record.elements[-1]].obs.set_index("label")["markers"]
    states = np.flatnonzero(np.isin(names, [*types.shown_names, ""]))
    if len(states) < len(names):
        merges, names = tree_of_profiles(record.model["tissue"]["profiles"][states]), [names[one] for one in states]
    order, colors = leaf_order(merges), [types.colors.get(name, _canvas.GREY) for name in names]
    # By node, the leaves first. Heights span orders of magnitude, and their roots keep the low forks apart.
    x, y, lines, line_colors = [0.0] * len(order), np.argsort(order).astype(float).tolist(), [], []
    for first, second, height, _ in merges.tolist():
        branches = int(first), int(second)
        x.append(-(height**0.5))
        y.append(np.mean([y[node] for node in branches]))
        colors.append(colors[branches[0]] if colors[branches[0]] == colors[branches[1]] else "#555555")
        lines += [[(x[node], y[node]), (x[-1], y[node]), (x[-1], y[-1])] for node in branches]
        line_colors += [colors[node] for node in branches]

    with _canvas.panel(ax, (3.0, max(1.1 * _canvas.LABEL_PITCH * len(order), 1.0))) as ax:
        ax.add_collection(LineCollection(lines, colors=line_colors, lw=1.4))
        ax.scatter(x[: len(order)], y[: len(order)], c=colors[: len(order)], s=30, clip_on=False, zorder=3)
        ax.set(xlim=(1.03 * min(x) - 0.01, 0), ylim=(len(order) - 0.5, -0.5), xticks=[], frame_on=False)
        ax.yaxis.tick_right()
        ax.tick_params(axis="y", length=0, pad=8)
        texts = [f"{names[at] or 'no type'} · state {states[at]}: {markers.get(states[at] + 1, '')}" for at in order]
        _canvas.name_ticks(ax, y=texts)
    return ax
