"""Make the picture of the tissue model's page: an islet of the pancreas, by type and by lineage.

python benchmarks/model_picture.py docs/tissue-model.png
"""

import sys

import geopandas as gpd
import matplotlib.pyplot as plt
from reassignment_slides import pancreas_from_cells

import spotfield as sf

LEFT, TOP, RIGHT, BOTTOM = 4300, 715, 4600, 935

if __name__ == "__main__":
    sdata = pancreas_from_cells().sdata()
    sf.tl.ssam(sdata)
    sf.tl.annotate(sdata)
    sf.pp.count_transcripts(sdata)
    sf.tl.decontaminate(sdata)
    obs = sdata["decontaminated_table"].obs
    outlines = sdata["segments"].geometry.loc[obs["instance_id"]].to_numpy()
    cells = gpd.GeoDataFrame(obs, geometry=outlines).cx[LEFT:RIGHT, TOP:BOTTOM]
    figure, axes = plt.subplots(1, 2, figsize=(11, 5.6), layout="constrained")
    for ax, (column, title) in zip(
        axes, {"cell_type": "Types", "contamination_target": "Lineages"}.items(), strict=True
    ):
        names = cells[column].astype(object)
        shown = cells.assign(name=names.where(names.map(names.value_counts()) >= 5))
        legend = {"loc": "upper left", "bbox_to_anchor": (0, 0), "fontsize": 8, "frameon": False}
        legend["ncols"] = 2 if column == "cell_type" else 1
        shown.plot("name", ax=ax, cmap="tab20", legend=True, legend_kwds=legend)
        ax.set(title=title, xlim=(LEFT, RIGHT), ylim=(BOTTOM, TOP), xticks=[], yticks=[], xlabel="", ylabel="")
    figure.savefig(sys.argv[1], dpi=100, bbox_inches="tight")
