"""Print which populations the defaults find in real tissues, how they are named, and whether noise makes types.

    python benchmarks/populations.py [found] [without_table] [with_cells] [names] [shuffled] [thinned]

A fifth of the molecules is hidden from the method, and the populations are scored on those.
"""

import sys

import pandas as pd
import tissues
from real_tissue import names_under, report
from sklearn.metrics import adjusted_rand_score

import spotfield as sf

TISSUES = "pancreas", "prime", "kidney"
#: Model-labelled: the suggested names that are right for each population. Their parents are broader, and not wrong.
RIGHT_NAMES = {
    "acinar": "acinar cell",
    "duct": "pancreatic duct cell",
    "tumour": "epithelial cell",
    "beta": "beta cell",
    "alpha": "alpha cell",
    "delta": "delta cell",
    "fibroblast": "fibroblast",
    "endothelial": "endothelial cell",
    "lymphatic": "lymphatic endothelial cell",
    "smooth muscle": "smooth muscle cell",
    "T": "T cell",
    "regulatory T": "regulatory T cell",
    "B": "B cell",
    "plasma": "plasma cell",
    "macrophage": "macrophage",
    "mast": "mast cell",
    "dendritic": "dendritic cell",
    "proximal tubule": "proximal tubule cell",
    "thick ascending limb": "thick ascending limb cell",
    "distal tubule": "distal tubule cell",
    "principal": "principal cell",
    "intercalated": "intercalated cell",
    "podocyte": "podocyte",
}


def mapped(rows, **options):
    sdata = tissues.as_sdata(rows)
    sf.tl.ssam(sdata, microns_per_unit=1, **options)
    return sdata


def ancestry(name):
    from spotfield._core.model.known_types import usual_types

    parents = {one.name: one.parent for one in usual_types()}
    return [name, *ancestry(parents[name])] if name in parents else []


def verdict(population, name):
    if pd.isna(name):
        return "none"
    right = RIGHT_NAMES[population]
    if (right, name) == ("regulatory T cell", "CD4 T cell"):  # they are such, though the table has them side by side
        return "broader"
    return "right" if right in ancestry(name) else "broader" if name in ancestry(right) else "wrong"


def score(label, prefix="", with_cells=False):
    n_found, verdicts = 0, []
    for name in TISSUES:
        rows, wanted = tissues.molecules(name), tissues.measures().POPULATIONS[tissues.FOLDERS[name]]
        hidden = tissues.measures().hidden_rows(len(rows))
        seen = rows[~hidden].assign(gene=rows["gene"].cat.rename_categories(lambda gene: prefix + gene))
        if with_cells and "true_cell" in rows:
            sdata = tissues.as_sdata(seen)
            sdata["transcripts"] = tissues.as_points(seen.assign(cell_id=seen["true_cell"] + 1), "cell_id")
            sf.tl.ssam(sdata, cell_column="cell_id", microns_per_unit=1)
        else:
            sdata = mapped(seen)
        rows = rows[hidden]
        rows = rows.loc[rows.index.repeat(rows.get("count", 1))]
        labels = pd.Series(names_under(sdata, rows)).replace("", None).to_numpy()
        found = tissues.measures().populations_found(labels, rows["gene"].reset_index(drop=True), wanted)
        suggested = sdata["cell_types_table"].obs.set_index("cell_type")["suggested_name"]
        judged = {population: verdict(population, suggested[one]) for population, one in found.items()}
        doubts = {population: suggested[found[population]] for population in found if judged[population] != "right"}
        n_found, verdicts = n_found + len(found), [*verdicts, *judged.values()]
        missed = [population for population in wanted if population not in found]
        report(f"{label}, {name}", f"{len(found)} of {len(wanted)} in {len(suggested)} types; missed {missed}")
        if not prefix:
            report("  names that are not right", doubts)
    report(f"{label}, populations", n_found, "30 of 33")
    if not prefix:
        report("  their names", pd.Series(verdicts).value_counts().to_dict(), "80% right, 5% wrong")


def found():
    score("defaults")


def without_table():
    score("unknown gene names", prefix="x")


def with_cells():
    score("the vendor's cells as units", with_cells=True)


def names():
    slides = {name: tissues.as_sdata(tissues.molecules(name)) for name in ("embryo1", "starmap", "liver")}
    for name, sdata in {**slides, "CA1": sf.datasets.ca1()}.items():
        sf.tl.ssam(sdata)
        obs = sdata["cell_types_table"].obs
        named = obs[obs["suggested_name"].notna()]
        report(f"{name}, {len(obs)} types", "; ".join(named["suggested_name"].astype(str) + ": " + named["markers"]))


def shuffled():
    for name in (*TISSUES, "embryo1", "starmap", "liver"):
        rows = tissues.molecules(name)
        rows = rows.loc[rows.index.repeat(rows.get("count", 1)), ["x", "y", "gene"]]
        rows["gene"] = rows["gene"].sample(frac=1, random_state=0).array
        report(f"{name} with its genes shuffled, types", mapped(rows)["cell_types_table"].n_obs, "1")


def thinned():
    slides = {name: tissues.molecules(name) for name in ("pancreas", "embryo1", "starmap", "prime")}
    share = 10 * len(tissues.cells("pancreas")) / (slides["pancreas"]["true_cell"] >= 0).sum()
    slides["pancreas at 10 molecules a cell"] = slides["pancreas"].sample(frac=share, random_state=1)
    for name, rows in slides.items():
        maps = mapped(rows), mapped(rows[~tissues.measures().hidden_rows(len(rows))])
        ari = adjusted_rand_score(*(names_under(one, rows[:: len(rows) // 200_000 + 1]) for one in maps))
        sizes = " and ".join(str(one["cell_types_table"].n_obs) for one in maps)
        report(f"{name} with and without a fifth", f"ARI {ari:.2f}, {sizes} types", "0.8")


if __name__ == "__main__":
    sf.settings.verbosity, sf.settings.progress = 0, False
    parts = {part.__name__: part for part in (found, without_table, with_cells, names, shuffled, thinned)}
    for name in sys.argv[1:] or parts:
        parts[name]()
