"""Print the accuracy of the cell-type map, with defaults only, beside sainsc's and Points2Regions'.

    python benchmarks/map_accuracy.py [simulated] [real]

An error is a molecule inside a cell whose pixel lacks that cell's type. Public data is read from SPOTFIELD_DATA.
"""

import itertools
import sys

import numpy as np
import pandas as pd
from other_tissues import other_tissue
from peer_runs import run_peer
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from tissues import DATA, under

import spotfield as sf

SIZE, SEED = 1000, 90_000
PANELS = {33: 0.4, 300: 1.1, 5000: 2.1}  # genes: molecules per µm²


def matched_errors(labels, types):
    table = pd.crosstab(labels[labels >= 0], types[labels >= 0]).to_numpy()
    return 1 - table[linear_sum_assignment(-table)].sum() / len(types)


def judge(sdata):
    molecules, truth = sdata["transcripts"].compute(), sdata["truth"]
    signatures, inside = truth.varm["signatures"].T, (molecules["cell_at"] > 0).to_numpy()
    places = molecules[["x", "y"]].to_numpy(float)[inside]
    types = signatures.index.get_indexer(truth.obs["cell_type"])[molecules["cell_at"][inside] - 1]
    genes = signatures.columns.get_indexer(molecules["gene"])
    arrays = {"x": molecules["x"].clip(0), "y": molecules["y"].clip(0), "gene": genes}

    def mapped(reference, **options):
        sf.tl.map_cell_types(sdata, signatures=reference, **options)
        numbers = np.append(-1, signatures.index.get_indexer(sdata["cell_types_table"].obs["cell_type"]))
        return numbers[under(sdata["cell_types"], places).astype(int)]

    found = {}
    for log in False, True:
        labels = run_peer("sainsc", profiles=signatures, log=log, **arrays)[1]
        found["sainsc, log" if log else "sainsc"] = (labels[inside] != types).mean()
    sf.pp.density(sdata)
    found["one pass"] = (mapped(signatures, sharpen=False) != types).mean()
    distortion = np.random.default_rng(SEED).lognormal(0, 1, signatures.shape[1])
    found["distorted"] = (mapped(signatures * distortion) != types).mean()
    right = mapped(signatures) == types
    found["guided"], found["over sainsc"] = 1 - right.mean(), (1 - right.mean()) / found["sainsc"]
    score = under(sdata["cell_types_score"], places)
    found["ECE"] = np.abs(np.bincount((score * 9.999).astype(int), score - right)).sum() / len(score)
    anywhere = np.random.default_rng(0).uniform(0, SIZE, (200_000, 2))
    far = anywhere[KDTree(places).query(anywhere, distance_upper_bound=11)[0] > 10]
    found["far labelled"] = (under(sdata["cell_types"], far) > 0).mean()

    sf.tl.ssam(sdata)
    labels = under(sdata["cell_types"], places).astype(int) - 1
    found["de novo"], found["types"] = matched_errors(labels, types), sdata["cell_types_table"].n_obs
    rarest = types == np.argsort(np.where((sizes := np.bincount(types)) > 0.002 * len(types), sizes, np.inf))[0]
    own = labels == pd.Series(labels[rarest]).mode()[0]
    found["rarest share"], found["its F1"] = rarest.mean(), 2 * (own & rarest).sum() / (own.sum() + rarest.sum())
    settings = [(width, smoothing, len(set(types))) for width, smoothing in ((1, 6), (2, 4))]
    peers = run_peer("p2r", places=places, settings=settings, **arrays)[1]
    found["Points2Regions"] = min(matched_errors(one, types) for one in peers)
    return found


def simulated():
    rows = {}
    for n_genes, density in PANELS.items():
        options = {"size": SIZE, "n_genes": n_genes, "n_types": 30, "rng": SEED + n_genes}
        for name, make in {
            "loose": lambda options=options, density=density: sf.datasets.simulate(density=density, **options),
            "dense": lambda options=options, density=density: sf.datasets.simulate(
                density=density, packing="dense", **options
            ),
            "other": lambda options=options, density=density: other_tissue(per_cell=150 * density, **options),
        }.items():
            rows[n_genes, name] = judge(make())
            print(
                n_genes, name, {key: round(float(value), 3) for key, value in rows[n_genes, name].items()}, flush=True
            )
    print(pd.DataFrame(rows).T.round(3).to_string())


def real():
    slides = {
        "ca1_iss": (sf.datasets.ca1(DATA / "ca1_iss"), itertools.product((2,), (5, 7, 9), (15, 20, 30))),
        "merscope_brain": (
            sf.io.read_transcripts(DATA / "merscope_brain" / "transcripts.csv.gz"),
            itertools.product((1,), (5, 7, 10), (10, 15, 20)),
        ),
    }
    for name, (sdata, settings) in slides.items():

        def peer(setting, **options):
            def labeller(molecules, places):
                arrays = {"x": molecules["x"], "y": molecules["y"], "gene": molecules["gene"].cat.codes}
                return run_peer("p2r", places=places, settings=[setting], **arrays)[1][0]

            return sf.metrics.held_out_bits(sdata, labeller=labeller, **options)  # noqa: B023

        # The peer's setting is chosen on a split that is not scored.
        best = max(settings, key=lambda setting: peer(setting, n_splits=1, rng=0))
        ours, theirs = sf.metrics.held_out_bits(sdata, n_splits=4, rng=SEED), peer(best, n_splits=4, rng=SEED)
        print(
            f"{name}: {ours:.3f} held-out bits; Points2Regions {best}: {theirs:.3f}; {ours / theirs - 1:+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    sf.settings.verbosity, sf.settings.progress = 0, False
    for part in sys.argv[1:] or ["simulated", "real"]:
        {"simulated": simulated, "real": real}[part]()
