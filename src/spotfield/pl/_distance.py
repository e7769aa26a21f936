"""What changes with the distance from a region."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import sparse
from spatialdata import SpatialData

from spotfield._core.runtime.checks import check_positive, listed
from spotfield._elements.maps.class_maps import colors_for
from spotfield._elements.maps.edits import Name, as_names
from spotfield._elements.references.matching import gene_positions
from spotfield._elements.store.cell_tables import cell_table, cell_table_keys
from spotfield.get._samples import cell_labels
from spotfield.pl import _canvas

_FEWEST_CELLS, _MOST_TYPES = 10, 10


def by_distance(
    sdata: SpatialData,
    *,
    types: Name | Sequence[Name] | None = None,
    genes: str | Sequence[str] | None = None,
    table_key: str | Sequence[str] | None = None,
    key: str = "distance",
    step: float = 10.0,
    max_distance: float = 200.0,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw the shares of cell types, or the counts of genes, along the distance from a region.

    Parameters
    ----------
    sdata
        An object on which :func:`~spotfield.tl.distance_to` has run. The cells of all samples are taken together.
    types
        The types to draw; by default the ten commonest. With `genes`, those whose cells are counted; by default all.
    genes
        Draw the mean count of these genes in a cell, in place of the shares.
    table_key, key
        The tables and the column, as in :func:`~spotfield.tl.distance_to`.
    step, max_distance
        The width of a step and the furthest distance, in µm. A step with fewer than ten cells is left out.
    legend
        Name the colours.
    ax
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> sf.pl.by_distance(sdata, types=["T cell", "fibroblast"])
    >>> sf.pl.by_distance(sdata, types="fibroblast", genes=["THBS2", "C7"])
    """
    check_positive(step=step, max_distance=max_distance)
    cells = pd.concat([_cells(sdata, name, key, genes) for name in cell_table_keys(sdata, table_key)])
    cells = cells[np.abs(cells.index.get_level_values(key)) < max_distance]
    kinds, chosen = cells.index.get_level_values("cell_type"), None if types is None else as_names(types)
    if unknown := [name for name in chosen or () if name not in kinds]:
        raise ValueError(
            f"No cell near the region is {listed(unknown)}. They are: {listed(kinds.dropna().unique(), 30)}."
        )
    if genes is None:
        chosen = chosen or list(kinds.value_counts().index[:_MOST_TYPES])
        values = pd.DataFrame({name: kinds == name for name in chosen}, cells.index)
        colors, label = colors_for(sdata, chosen), "share of the cells"
    else:
        values = cells[kinds.isin(chosen)] if chosen else cells
        colors = [f"C{number}" for number in range(values.shape[1])]
        label = f"mean count in {listed(chosen, 2) if chosen else 'a cell'}"
    steps = values.groupby((values.index.get_level_values(key) // step + 0.5) * step)
    means = steps.mean()[steps.size() >= _FEWEST_CELLS]
    with _canvas.panel(ax, (5.0, 3.0)) as ax:
        for (_, line), color in zip(means.items(), colors, strict=True):
            ax.plot(line.index, line, color=color, marker="o", markersize=3)
        ax.axvline(0, color=_canvas.GREY, linewidth=1, zorder=0)
        ax.set(xlabel="distance from the edge (µm; negative inside)", ylim=(0, None))
        ax.set_ylabel(label, **_canvas.PLAIN)
        _canvas.legend(ax, dict(zip(means.columns, colors, strict=True)) if legend else {})
    return ax


def _cells(sdata: SpatialData, table_key: str, key: str, genes: str | Sequence[str] | None) -> pd.DataFrame:
    """The counts of any genes, by each cell's distance and type."""
    table = cell_table(sdata, table_key)
    if key not in table.obs:
        raise ValueError(f"{table_key!r} has no column {key!r}. Run `tl.distance_to` first.")
    labels = [table.obs[key], np.asarray(cell_labels(sdata, table_key, "cell_type"), object)]
    index = pd.MultiIndex.from_arrays(labels, names=[key, "cell_type"])
    if genes is None:
        return pd.DataFrame(index=index)
    columns = gene_positions(as_names(genes), list(table.var_names))
    return pd.DataFrame(sparse.csr_array(table.X[:, columns]).toarray(), index, table.var_names[columns])
