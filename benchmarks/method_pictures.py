"""Draw the pictures of the manual's pages on methods, from the pancreas in SPOTFIELD_DATA.

python benchmarks/method_pictures.py docs
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from real_speed import read

import spotfield as sf

FIELD, CELLS = (4360, 740, 4600, 960), (4400, 780, 4500, 855)


def save(figure, name):
    figure.savefig(Path(sys.argv[1], f"{name}.png"), dpi=80, bbox_inches="tight")


def draw_map(sdata):
    figure, (left, right) = plt.subplots(1, 2, figsize=(14, 5.5), layout="constrained")
    sf.pl.density(sdata, zoom=FIELD, genes=["CFTR", "INS", "VCAN"], ax=left)
    sf.pl.cell_types(sdata, zoom=FIELD, ax=right)
    save(figure, "cell-types")


def draw_cleaning(sdata):
    cells = sdata["decontaminated_table"]
    others = cells[~cells.obs["cell_type"].str.contains("acinar|epithelial")]
    figure, axes = plt.subplots(2, figsize=(11, 5.6), sharex=True, layout="constrained")
    for ax, title, layer in zip(axes, ("Before", "After"), ("before", None), strict=True):
        counts = others[:, "AMY2A"].to_df(layer).to_numpy()[:, 0]
        order = np.argsort(counts)
        dots = ax.scatter(*others.obsm["spatial"][order].T, s=1.5, c=counts[order], cmap="magma_r", vmin=-0.5, vmax=6)
        ax.set(title=f"{title} cleaning", aspect="equal", ylabel="y (µm)", ylim=(1850, 0))
    axes[1].set_xlabel("x (µm)")
    figure.colorbar(dots, ax=axes, shrink=0.5, label="AMY2A in cells that are not acinar")
    save(figure, "clean-counts")


if __name__ == "__main__":
    sf.settings.verbosity, sf.settings.progress = 0, False
    slide = read("pancreas")
    sf.tl.ssam(slide)
    sf.tl.annotate(slide)
    sf.tl.sparcle(slide)
    sf.tl.decontaminate(slide)
    draw_map(slide)
    save(sf.pl.domains(slide).figure, "domains")
    save(sf.pl.assignments(slide, zoom=CELLS).figure, "reassignment")
    draw_cleaning(slide)
