"""Fit the weights of the map's score, and write them to the package's `calibration.json`.

    python benchmarks/fit_score.py

The maps are guided. Real ones: the even fields of view of embryo 1 with another embryo's means, and the even cells of
rebuilt STARmap and osmFISH with the means of their odd cells. Simulated ones together weigh as much as those three.
"""

import json
from importlib.resources import files

import numpy as np
import osmfish
import pandas as pd
from other_tissues import other_tissue
from scipy.optimize import minimize
from scipy.special import expit
from tissues import DATA, as_sdata, measures, molecules, reference, true_types

import spotfield as sf
from spotfield._core.geometry.grid import Raster, Window
from spotfield._core.type_map import calibration, likelihood
from spotfield._core.type_map.block_likelihood import BlockMapper
from spotfield._elements.maps.fields import find_field

SAMPLE = 30_000
RIDGE = 1e-5  # two signs have one value a slide, and slides are few
EMBRYO_WEIGHT = 4  # it alone has real molecules' places, and a reference from elsewhere


def real_slides():
    cells = pd.read_csv(DATA / "osmfish/cells.csv").query("Valid == 1")
    counts = pd.read_csv(DATA / "osmfish/counts.csv", index_col=0).loc[cells["CellID"]]
    rebuilt = osmfish.rebuild(cells, counts)["transcripts"].compute()
    embryo = molecules("embryo1")
    even = pd.factorize(embryo["fov"], sort=True)[0] % 2 == 0
    yield (
        "embryo1",
        embryo.assign(truth=np.where(even, true_types("embryo1"), None)),
        reference("embryo1"),
        EMBRYO_WEIGHT,
    )
    slides = {"starmap": molecules("starmap").assign(truth=true_types("starmap"))}
    cell = np.repeat(np.arange(len(cells)), counts.sum(axis=1))
    slides["osmfish"] = rebuilt.assign(truth=cells["ClusterName"].to_numpy()[cell], true_cell=cell)
    for name, rows in slides.items():
        odd = pd.factorize(rows["true_cell"], sort=True)[0] % 2 == 1
        yield name, rows.assign(truth=rows.truth.mask(odd)), pd.crosstab(rows.truth[odd], rows.gene[odd]), 1


def simulated_slides():
    for seed, (n_genes, density) in enumerate({33: 0.4, 300: 1.1, 2000: 2.1}.items()):
        options = {"size": 500, "n_genes": n_genes, "n_types": 24, "rng": seed}
        tissues = {
            packing: sf.datasets.simulate(density=density, packing=packing, **options) for packing in ("loose", "dense")
        }
        for name, sdata in {**tissues, "other": other_tissue(per_cell=150 * density, **options)}.items():
            rows, truth = sdata["transcripts"].compute(), sdata["truth"]
            types = np.append(None, truth.obs["cell_type"].to_numpy())[rows.cell_at]
            yield (
                f"{n_genes} genes, {name}",
                rows.assign(truth=types),
                truth.varm["signatures"].T,
                (EMBRYO_WEIGHT + 2) / 9,
            )


def signs_and_outcomes(rows, means, sharpen):
    """At a sample of the labelled molecules whose type the reference has."""
    sdata = as_sdata(rows)
    sf.pp.density(sdata)
    sf.tl.map_cell_types(sdata, signatures=means, sharpen=sharpen)
    field, table = find_field(sdata, "density"), sdata["cell_types_table"]
    tiles, grid, model = field.open(sdata)[1], field.grid, table.uns["spotfield"]["model"]
    tissue, types = model["tissue"], model["state_types"]
    signatures = likelihood.Signatures(
        tiles.genes, tissue["ratios"][0], types, 1.0, tissue["drift"], tissue["dispersion"]
    )
    recipe, evidence = likelihood.prepare(tiles, grid, field.bandwidth, signatures, sharpen=sharpen)
    side, mapper = likelihood.block_side(grid, recipe), BlockMapper(grid, recipe, evidence)
    height, width = (-(-length // side) * side for length in grid.shape)
    found = np.zeros((1 + len(calibration.PIXEL_SIGNS[sharpen]), height, width), np.float32)
    for block in Window(0, height, 0, width).split(side):
        if (near := tiles.around(grid.box(block.grown(recipe.margin * recipe.factor)))) is not None:
            labels, signs = mapper.label_with_signs(near.compute(), block)
            found[block.slices] = np.concatenate([labels, signs[:, 0]])
    rows = rows[rows.truth.isin(table.obs["cell_type"])]
    rows = rows.sample(min(SAMPLE, len(rows)), random_state=0)
    states, *signs = (Raster(grid, layer).at(rows[["x", "y"]].to_numpy(float)) for layer in found)
    labelled, states = states > 0, states.astype(int) - 1
    of_states = calibration.state_signs(
        signatures.ratios * tiles.gene_totals, types, tiles.crowding(), *signatures[-2:]
    )
    right = table.obs["cell_type"].to_numpy()[types[states]] == rows.truth.to_numpy()
    return np.column_stack([of_states[states], *signs])[labelled], right[labelled]


def probability(weights, signs):
    n = len(calibration.STATE_SIGNS)
    return expit(signs[:, :n] @ weights[:n]) * expit(signs[:, n:] @ weights[n:-1] + weights[-1])


def fit(signs, right, importance):
    def loss(weights):
        score = probability(weights, signs).clip(1e-6, 1 - 1e-6)
        return -importance @ np.log(np.where(right, score, 1 - score)) / importance.sum() + RIDGE * weights @ weights

    # Separation can only make a state surer, and drift and dispersion less sure.
    bounds = [(None, None), (0, None), (None, 0), (None, 0)] + [(None, None)] * (signs.shape[1] - 3)
    start = np.r_[2.0, np.zeros(signs.shape[1])]
    return minimize(loss, start, method="L-BFGS-B", bounds=bounds).x


if __name__ == "__main__":
    sf.settings.verbosity, sf.settings.progress = 0, False
    slides, fitted = [*real_slides(), *simulated_slides()], {}
    for mode, sharpen in {"sharpened": True, "one pass": False}.items():
        signs, right = zip(*(signs_and_outcomes(rows, means, sharpen) for _, rows, means, _ in slides), strict=True)
        weights = np.concatenate(
            [np.full(len(one), slide[3] / len(one)) for one, slide in zip(right, slides, strict=True)]
        )
        names = [*calibration.STATE_SIGNS, *calibration.PIXEL_SIGNS[sharpen], "offset"]
        found = fit(np.vstack(signs), np.concatenate(right), weights)
        fitted[mode] = {name: round(float(weight), 3) for name, weight in zip(names, found, strict=True)}
        for (name, *_), x, y in zip(slides, signs, right, strict=True):
            error = measures().calibration_error(score := probability(found, x), y)
            print(f"{mode}, {name}: {y.mean():.3f} right, mean score {score.mean():.3f}, error {error:.3f}")
    files("spotfield._core.type_map").joinpath("calibration.json").write_text(json.dumps(fitted, indent=2) + "\n")
