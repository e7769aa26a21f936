"""Search the constants of the Potts model of domains, one at a time, and print them for `_core/domains/potts.py`.

    python benchmarks/fit_domains.py

The measure is the adjusted Rand index at the cells, with the number of domains given and chosen, averaged over de novo
maps of rebuilt STARmap, the osmFISH authors' map, and simulated thin layers.
"""

import numpy as np
import pandas as pd
from osmfish import DATA, MICRONS_PER_PIXEL
from sklearn.metrics import adjusted_rand_score
from tissues import as_sdata, cells, molecules

import spotfield as sf
from spotfield._core.domains import potts
from spotfield._core.domains.partition import DomainOptions, find_domains

CHOICES = {
    "_VOTE": (0.3, 0.45, 0.6),
    "_BORDER_COST": (0.5, 1.0, 1.25, 1.5),
    "_POWER": (0.15, 0.25, 0.4),
    "_START": (0.4, 0.7),
    "_SIZE_WEIGHT": (0.75, 1.5),
    "_PACKING_WEIGHT": (0.3, 0.6),
    "_STRAY_SHARE": (0.2, 0.35),
}


def case(sdata, places, truth):
    matrix = sdata["cell_types"].attrs["transform"]["global"].to_affine_matrix(("x", "y"), ("x", "y"))
    return sdata["cell_types"].to_numpy(), (np.asarray(places) - matrix[:2, 2]).astype(int), truth


def tissues():
    found = {"starmap": [], "osmfish": [], "simulated": []}
    for seed in range(6):
        sdata = as_sdata(molecules("starmap"))
        sf.tl.ssam(sdata, rng=seed)
        found["starmap"].append(case(sdata, cells("starmap")[["x", "y"]], cells("starmap")["layer"]))
    valid, labels = (
        pd.read_csv(DATA / "cells.csv").query("Valid == 1"),
        np.load(DATA / "celltype_map_1um.npz")["labels"],
    )
    places = (np.array([3308, 1624]) - MICRONS_PER_PIXEL * valid[["Y", "X"]].to_numpy()).astype(int).clip(0)
    for shift in (3, 12):
        found["osmfish"].append((np.pad(labels + 1, (shift, 0)).astype(np.uint8), places + shift, valid["Region"]))
    for seed in range(10, 14):
        sdata = sf.datasets.simulate(size=420, n_layers=6, rng=seed)
        sf.tl.ssam(sdata, signatures=sdata["truth"].varm["signatures"])
        found["simulated"].append(case(sdata, sdata["truth"].obsm["spatial"], sdata["truth"].obs["layer"]))
    return found


def agreement(classes, places, truth, n_domains):
    options = DomainOptions("refined", 100.0, 20.0, n_domains, None, None, False)
    (painted,), _ = find_domains([classes], [(1.0, 1.0)], int(classes.max()), options, 0)
    return adjusted_rand_score(truth, painted[places[:, 1], places[:, 0]])


def scores(cases):
    return {
        name: np.mean([[agreement(*one, n) for n in (one[2].nunique(), None)] for one in some], axis=0).round(3)
        for name, some in cases.items()
    }


if __name__ == "__main__":
    sf.settings.verbosity, sf.settings.progress = 0, False
    cases = tissues()
    for name, values in [*CHOICES.items()] * 2:
        tried = {}
        for value in values:
            setattr(potts, name, value)
            tried[value] = scores(cases)
        best = max(tried, key=lambda value: np.mean(list(tried[value].values())))
        setattr(potts, name, best)
        print(name, best, tried[best], flush=True)
