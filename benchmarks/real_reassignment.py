"""Print how `tl.sparcle` and `tl.find_cells` do on the whole real tissues, each figure beside its target.

    python benchmarks/real_reassignment.py [--unseen]

Each call sees a whole tissue, and is scored only where the weights were not fitted. With --unseen, the weights are
also fitted again without each tissue, which takes some minutes.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import tissues
from reassignment_slides import SCORED_ABOVE, from_nuclei, pancreas_from_cells

import spotfield as sf
from spotfield._core.cells import network

LEAST_GAIN = {"pancreas": 0.02, "embryo1": 0.05, "embryo3": 0.05}


def show(label, value, target=""):
    """`target` is like ">= 0.6"."""
    verdict = ""
    if target:
        sign, bound = target.split()
        verdict = "met" if (value >= float(bound) if sign == ">=" else value <= float(bound)) else "MISSED"
    print(f"{label:<72}{value:8.3f}  {target:<9}{verdict}", flush=True)


def reassigned(name, known):
    """The object after `tl.sparcle`, and its dangling molecules in the scored region."""
    sdata = known.sdata()
    sf.tl.sparcle(sdata)
    result = sdata["sparcle_transcripts"][["sparcle_cell", "sparcle_probability"]].compute()
    rows = known.rows.assign(
        given=result["sparcle_cell"].fillna("-1").astype("int64[pyarrow]").to_numpy(int),
        probability=result["sparcle_probability"].to_numpy(),
    )
    rows = rows if name == "embryo3" else rows[rows["y"] > SCORED_ABOVE]
    near, gap = tissues.measures().nearest_nucleus(rows[["x", "y"]].to_numpy(float), known.segments)
    return sdata, rows.assign(near=near, gap=gap)[gap > 0].reset_index(drop=True)


def show_right(label, rows, known, least_gain):
    measures = tissues.measures()
    given, near, gap, true_cell = (rows[column].to_numpy() for column in ("given", "near", "gap", "true_cell"))
    f1, right = measures.assignment(given, true_cell, known.in_cell)
    show(f"{label}: F1", f1)
    gain = f1 - measures.best_nearest(near, gap, true_cell, known.in_cell)[0]
    show(f"{label}: F1 over the nearest nucleus", gain, f">= {least_gain}")
    error = measures.calibration_error(rows["probability"].to_numpy()[given >= 0], right[given >= 0])
    show(f"{label}: calibration error", error, "<= 0.05" if least_gain else "")


def show_clean(label, rows, known, least_yield, most_foreign):
    lineage = tissues.cells("pancreas")["lineage"].reindex(known.in_cell).reset_index(drop=True)
    given, near, gap = (rows[column].to_numpy() for column in ("given", "near", "gap"))
    show(f"{label}: yield", (given >= 0).mean(), f">= {least_yield}")
    foreign = tissues.measures().relative_foreign_share(given, near, gap, rows["gene"], lineage)
    show(f"{label}: relative foreign share", foreign, f"<= {most_foreign}")


def show_outlines(label, sdata):
    outlines = sdata["sparcle_cells"].geometry.to_numpy()
    first, second = shapely.STRtree(outlines).query(outlines, "intersects")
    first, second = first[first != second], second[first != second]
    shared = shapely.area(shapely.intersection(outlines[first], outlines[second])) / shapely.area(outlines[first])
    show(f"{label}: outlines that overlap a neighbour by over a tenth", len(set(first[shared > 0.1])) / len(outlines))


def show_found():
    known, cells = from_nuclei("pancreas"), tissues.cells("pancreas")
    hidden = np.random.default_rng(0).random(len(known.segments)) < 0.15
    sdata = known.keeping(~hidden).sdata()
    sf.tl.find_cells(sdata)
    found = sdata["found_cells_table"]
    under = np.full(found.n_obs, -1)
    finds, holders = cells.sindex.query(shapely.points(found.obsm["spatial"]), "within")
    under[finds] = holders
    without_nucleus = (under >= 0) & ~np.isin(under, known.in_cell[~hidden])
    alone = without_nucleus & ~pd.Series(under).duplicated(keep=False).to_numpy()
    wanted = np.setdiff1d(known.in_cell[hidden], np.append(known.in_cell[~hidden], -1))
    rich = known.rows["true_cell"].value_counts().reindex(wanted).to_numpy() >= 40
    wanted = wanted[rich & (cells.centroid.y.to_numpy()[wanted] > SCORED_ABOVE)]
    scored, label = found.obsm["spatial"][:, 1] > SCORED_ABOVE, "pancreas, 15% of nuclei hidden"
    show(f"{label}: hidden cells of 40 molecules found", np.isin(wanted, under).mean(), ">= 0.6")
    show(f"{label}: finds alone in a stained cell", alone[scored].mean(), ">= 0.6")
    error = tissues.measures().calibration_error(found.obs["probability"].to_numpy()[scored], alone[scored])
    show(f"{label}: calibration error of finds", error)


def show_unseen():
    packaged, script = network.WEIGHTS_FILE, Path(__file__).with_name("fit_reassignment.py")
    for left_out, names in {"pancreas": ["pancreas"], "embryo1": ["embryo1", "embryo3"]}.items():
        with tempfile.TemporaryDirectory() as folder:
            weights = Path(folder) / "weights.json"
            subprocess.run(
                [sys.executable, script, "--without", left_out, "--output", weights, "--score-only"], check=True
            )
            network.WEIGHTS_FILE = weights
            network.fitted.cache_clear()
            try:
                for name in names:
                    known = from_nuclei(name)
                    show_right(f"{name}, fitted without {left_out}", reassigned(name, known)[1], known, 0)
            finally:
                network.WEIGHTS_FILE = packaged
                network.fitted.cache_clear()


def main(unseen=False):
    for name, least_gain in LEAST_GAIN.items():
        known, label = from_nuclei(name), f"{name}, from nuclei"
        sdata, rows = reassigned(name, known)
        show_right(label, rows, known, least_gain)
        if name == "pancreas":
            show_clean(label, rows, known, 0.6, 0.5)
            show_outlines(label, sdata)
    known = pancreas_from_cells()
    show_clean("pancreas, from whole cells", reassigned("pancreas", known)[1], known, 0.55, 0.35)
    show_found()
    if unseen:
        show_unseen()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unseen", action="store_true", help="also score each tissue with weights fitted without it")
    sf.settings.verbosity, sf.settings.progress = 1, False
    main(parser.parse_args().unseen)
