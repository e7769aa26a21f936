"""Print the accuracy on whole real tissues, with defaults only, beside each target.

    python benchmarks/real_tissue.py [de_novo] [pancreas] [guided] [lacking] [stability] [domains] [reassignment]
                                     [guided_cells] [other_references] [pancreas_cells] [liver_cells] [--pictures DIR]

The data is read from SPOTFIELD_DATA. Figures are by molecule unless they say otherwise.
"""

import argparse
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import real_reassignment
import shapely
from reassignment_slides import from_nuclei, pancreas_from_cells
from scipy.spatial import KDTree
from sklearn.metrics import adjusted_rand_score
from spatialdata import SpatialData
from tissues import as_points, as_sdata, cells, measures, molecules, reference, true_types, under

import spotfield as sf

MARKERS = ["AMY2A", "CFTR", "GPRC5A", "INS", "SFRP2", "PECAM1", "MYH11", "TRAC", "CD163", "MZB1", "MS4A2"]
RARE = {"regulatory T": ["FOXP3", "CTLA4"], "Schwann": ["PMP22", "EDNRB", "SOX2"]}
LACKING = ["PECAM1", "VWF", "TRAC", "CD3E", "CD163", "MS4A6A"]
pictures = None


def report(what, found, target=""):
    print(f"{what}: {found}" + (f"  (target {target})" if target else ""), flush=True)


def analysed(name, rows, **options):
    sdata = as_sdata(rows)
    sf.tl.ssam(sdata, **options)
    for plot in (sf.pl.cell_types, sf.pl.type_tree, sf.pl.domains) if pictures and name else ():
        plot(sdata).figure.savefig(pictures / f"{name}_{plot.__name__}.png", dpi=160)
        plt.close("all")
    return sdata


@cache
def whole(name):
    return analysed(name, molecules(name))


def names_under(sdata, rows, key="cell_types", column="cell_type"):
    names = np.array(["", *sdata[f"{key}_table"].obs[column]], object)
    return names[under(sdata[key], rows[["x", "y"]])]


def halves(name):
    rows = molecules(name)
    return {"left half": rows[rows.x < rows.x.median()], "right half": rows[rows.x >= rows.x.median()]}


def de_novo():
    for name, target in {"embryo1": "0.52, 0.65", "starmap": "ARI 0.42"}.items():
        for part, rows in {"whole": molecules(name), **halves(name)}.items():
            sdata = whole(name) if part == "whole" else analysed(None, rows)
            truth = true_types(name, rows)
            ari, nmi, _ = measures().agreement(names_under(sdata, rows)[pd.notna(truth)], truth[pd.notna(truth)])
            sizes = f"{sdata['cell_types_table'].n_obs} types of {sdata['cell_types_states_table'].n_obs} states"
            report(f"{name}, {part}", f"{sizes}, ARI {ari:.3f}, NMI {nmi:.3f}", target * (part == "whole"))


def pancreas():
    sdata, rows = whole("pancreas"), molecules("pancreas")
    report("pancreas, types", sdata["cell_types_table"].n_obs, "12 to 30")
    by_type = pd.crosstab(rows.gene, names_under(sdata, rows), normalize="index").loc[MARKERS]
    report("types that hold most of a marker", by_type.idxmax(axis=1).nunique(), "11")
    report("their shares of it", by_type.max(axis=1).round(2).to_dict())
    by_state = pd.crosstab(rows.gene, names_under(sdata, rows, "cell_types_states", "state"), normalize="columns")
    for kind, genes in RARE.items():
        folds = by_state.loc[genes].div(rows.gene.value_counts(normalize=True)[genes], axis=0)
        report(f"{kind}, folds in the best state", folds[np.log1p(folds).sum().idxmax()].round(1).to_dict())


def guided():
    rows, truth, means = molecules("embryo1"), true_types("embryo1"), reference("embryo1")
    for options in {}, {"fit_reference": False}:
        sdata = analysed(None if options else "embryo1_guided", rows, signatures=means, **options)
        known = pd.Series(truth).isin([*means.index, *means.columns]).to_numpy()
        right = names_under(sdata, rows[known]) == truth[known]
        scores = under(sdata["cell_types_score"], rows[known][["x", "y"]])
        error = measures().calibration_error(scores, right)
        report(
            f"embryo1, guided {options or ''}",
            f"{right.mean():.3f} right, calibration error {error:.3f}",
            "" if options else "0.80, 0.05",
        )
        odd = pd.factorize(rows["fov"], sort=True)[0][known] % 2 == 1
        error = measures().calibration_error(scores[odd], right[odd])
        report("  its odd fields of view", f"{right[odd].mean():.3f} right, calibration error {error:.3f}", "")


def guided_cells():
    sdata, truth = from_nuclei("embryo1").sdata(), cells("embryo1")["cell_type"].astype(object)
    sf.tl.ssam(sdata, signatures=(means := reference("embryo1")))
    sf.tl.sparcle(sdata)
    sf.tl.label_cells(sdata, table_key="sparcle_table")
    obs = sdata["sparcle_table"].obs.query("~found")
    truth = truth.iloc[obs.index.astype(int)].to_numpy()
    known = pd.Series(truth).isin([*means.index, *means.columns]).to_numpy() & obs["cell_type_score"].notna().to_numpy()
    found = obs["cell_type"].to_numpy(object)[known]
    right, f1 = measures().cell_typing(found, truth[known])
    error = measures().calibration_error(obs["cell_type_score"].to_numpy()[known], found == truth[known])
    figures = f"{right:.3f} right, mean F1 {f1:.3f}, calibration error {error:.3f}"
    report("embryo1, cells from nuclei", figures, "0.85, 0.75, 0.05")


def other_references():
    rows, truth, means = molecules("embryo1"), true_types("embryo1"), reference("embryo1")
    means = means if means.columns.isin(rows["gene"]).any() else means.T
    known = pd.Series(truth).isin(means.index).to_numpy()
    for spread in 0.5, 1.0:
        distorted = means * np.random.default_rng(0).lognormal(0, spread, means.shape[1])
        maps = [analysed(None, rows, signatures=distorted, fit_reference=fit) for fit in (True, False)]
        fitted, given = ((names_under(one, rows[known]) == truth[known]).mean() for one in maps)
        report(f"embryo1, efficiencies off by {spread} in logs", f"{fitted:.3f} right; as given, {given:.3f}")


def pancreas_cells():
    whole = pancreas_from_cells()
    for part, known in {"whole": whole, "left": whole.within(right=3600), "right": whole.within(left=3600)}.items():
        for source in "map", "no map":
            sdata = known.sdata()
            if source == "map":
                sf.tl.ssam(sdata, cells_key="segments")
            sf.pp.count_transcripts(sdata)
            sf.tl.decontaminate(sdata)
            table = sdata["decontaminated_table"]
            lineage = pd.Categorical(cells("pancreas")["lineage"].iloc[known.in_cell[table.obs["instance_id"]]])
            table, codes = table[lineage.notna()], lineage.codes[lineage.notna()]
            right = measures().named_by_majority(table.obs["cell_type"].to_numpy(), codes)
            counts = table.layers["before"].toarray(), table.X.toarray()
            removed, lost = measures().leakage(*counts, codes, table.obsm["spatial"])
            sizes = table.obs[["cell_type", "contamination_target"]].nunique().tolist()
            figures = f"{right:.3f} have the lineage, {removed:.3f} removed, {lost:.3f} lost; types, lineages {sizes}"
            report(f"pancreas, {part}, {source}", figures, "0.88, 0.93, 0.025")


def liver_cells():
    rows = molecules("liver")
    sdata = SpatialData(points={"transcripts": as_points(rows.assign(cell_id=rows["true_cell"] + 1), "cell_id")})
    sf.pp.count_transcripts(sdata, cell_column="cell_id")
    sf.tl.label_cells(sdata, table_key="counts_table")
    found = sdata["counts_table"].obs["cell_type"]
    truth = cells("liver")["cell_type"].iloc[found.index.astype(int) - 1].to_numpy(object)
    right = measures().named_by_majority(found.to_numpy()[truth != "Unknown"], truth[truth != "Unknown"])
    report("liver, cells with the source's type", f"{right:.3f}, in {found.nunique()} types")


def lacking():
    rows, lineage = molecules("pancreas"), pd.Series(true_types("pancreas"))

    def mapped(file):
        sdata = analysed(file, rows, signatures=reference("pancreas", f"{file}.csv"))
        obs, names = sdata["cell_types_table"].obs, pd.Series(names_under(sdata, rows))
        return names, names.isin(obs["cell_type"][obs["in_reference"]])

    names, known = mapped("reference_pancreas")
    report("lacking types' markers under a reference label", f"{known[rows.gene.isin(LACKING)].mean():.3f}", "0.25")
    report("AMY2A that is acinar", f"{(names[rows.gene == 'AMY2A'] == 'acinar.cell').mean():.3f}", "0.70")
    others = names[lineage.notna() & (lineage != "endocrine")]
    report("other cells' molecules called islet", f"{others.str.contains(r'[.][ABD][.]').mean():.4f}", "0.02")
    report(
        "under an immune or stromal label",
        mapped("reference_immune_stroma")[1].groupby(lineage).mean().round(2).to_dict(),
    )


def stability():
    rng, rows = np.random.default_rng(0), molecules("embryo3")
    rates = rng.lognormal(0, 0.5, len(rows.gene.cat.categories))
    thinned = rows[rng.random(len(rows)) < (rates / np.quantile(rates, 0.95))[rows.gene.cat.codes]]
    sdata = SpatialData(points={"whole": as_points(rows), "thinned": as_points(thinned)})
    sf.tl.ssam(sdata, samples={"a": "whole", "b": "thinned"})
    same = names_under(sdata, thinned, "a_cell_types") == names_under(sdata, thinned, "b_cell_types")
    report(
        f"embryo3 and a copy with {len(thinned) / len(rows):.0%} of its molecules, same label",
        f"{same.mean():.3f}",
        "0.90",
    )
    for name in ("embryo1", "embryo3", "starmap", "pancreas"):
        rows = molecules(name)
        maps = [
            names_under(one, rows[::7]) for one in (whole(name), *(analysed(None, rows, rng=seed) for seed in (1, 2)))
        ]
        report(
            f"{name}, ARI with two other seeds",
            [round(adjusted_rand_score(maps[0], one), 3) for one in maps[1:]],
            "0.85",
        )
    shuffled = analysed(None, molecules("embryo1").sample(frac=1, random_state=0))
    report(
        "embryo1 in another row order, same pixels",
        float((shuffled["cell_types"] == whole("embryo1")["cell_types"]).mean()),
        "1",
    )


def domains():
    sdata, layers = whole("starmap"), cells("starmap")
    for n_domains, target in (4, "0.78"), (None, "0.65"):
        sf.tl.domains(sdata, n_domains=n_domains)
        ari = adjusted_rand_score(layers["layer"], under(sdata["domains"], layers[["x", "y"]]))
        report(
            f"starmap, {sdata['domains_table'].n_obs} domains {'given' if n_domains else 'chosen'}, ARI by cell",
            f"{ari:.3f}",
            target,
        )
    extent = molecules("pancreas")[["x", "y"]]
    places = np.random.default_rng(0).uniform(extent.min(), extent.max(), (200_000, 2))
    centres = shapely.get_coordinates(shapely.centroid(cells("pancreas").geometry.to_numpy()))
    glass = places[KDTree(centres).query(places, distance_upper_bound=61)[0] > 60]
    report("pancreas, glass in a domain", f"{(under(whole('pancreas')['domains'], glass) > 0).mean():.3f}", "0.10")


def reassignment():
    real_reassignment.main()


if __name__ == "__main__":
    parts = de_novo, pancreas, guided, lacking, stability, domains, reassignment
    parts = {part.__name__: part for part in (*parts, guided_cells, other_references, pancreas_cells, liver_cells)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--pictures", type=Path)
    arguments = parser.parse_args()
    sf.settings.verbosity, sf.settings.progress, pictures = 0, False, arguments.pictures
    for name in arguments.parts or parts:
        parts[name]()
