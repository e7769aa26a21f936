"""Print what each rule of the tissue model gains on tissues that did not set it, by switching it off.

    python benchmarks/rules.py [RULE ...]

The data is read from SPOTFIELD_DATA. Higher is better in every figure but "lost".
"""

import sys
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import real_reassignment
import tissues
from real_tissue import analysed, names_under
from reassignment_slides import from_nuclei
from spatialdata import SpatialData

import spotfield as sf
from spotfield._core.cells.cleaning import leaks, model
from spotfield._core.model import discovery, evidence, guided, tissue
from spotfield._core.type_map import likelihood


def map_agreement(name):
    rows, truth = tissues.molecules(name), tissues.true_types(name)
    found = names_under(analysed(None, rows), rows)
    return f"{name} map, NMI {tissues.measures().agreement(found[pd.notna(truth)], truth[pd.notna(truth)])[1]:.3f}"


def counted(name):
    """The true cells' table, with each cell's published type as `truth`."""
    rows = tissues.molecules(name)
    points = tissues.as_points(rows.assign(cell_id=rows["true_cell"] + 1), "cell_id")
    sdata = SpatialData(points={"transcripts": points})
    sf.pp.count_transcripts(sdata, cell_column="cell_id")
    obs = sdata["counts_table"].obs
    obs["truth"] = tissues.cells(name)["cell_type"].iloc[obs.index.astype(int) - 1].to_numpy(object)
    return sdata


def cell_agreement(name):
    sdata = counted(name)
    sf.tl.label_cells(sdata, table_key="counts_table")
    obs = sdata["counts_table"].obs.dropna(subset="truth").query("truth != 'Unknown'")
    return f"{name} cells, NMI {tissues.measures().agreement(obs['cell_type'].to_numpy(), obs['truth'])[1]:.3f}"


def cleaning(name):
    sdata = counted(name)
    sf.tl.decontaminate(sdata, groupby="truth")
    table = sdata["decontaminated_table"]
    codes = pd.factorize(table.obs["contamination_target"])[0]
    table, codes = table[codes >= 0], codes[codes >= 0]
    counts = table.layers["before"].toarray(), table.X.toarray()
    removed, lost = tissues.measures().leakage(*counts, codes, table.obsm["spatial"])
    return f"{name} cleaned, removed {removed:.3f}, lost {lost:.3f}"


def reassignment(name):
    known = from_nuclei(name)
    rows = real_reassignment.reassigned(name, known)[1]
    f1 = tissues.measures().assignment(rows["given"].to_numpy(), rows["true_cell"].to_numpy(), known.in_cell)[0]
    return f"{name} reassigned, F1 {f1:.3f}"


def guided_by_other_half(name):
    rows, truth = tissues.molecules(name), pd.Series(tissues.true_types(name))
    is_left = (rows["x"] < rows["x"].median()).to_numpy()
    means = pd.crosstab(truth[is_left].to_numpy(), rows["gene"][is_left].to_numpy(), normalize="index")
    scored = ~is_left & truth.isin(means.index).to_numpy()
    found = names_under(analysed(None, rows[~is_left], signatures=means), rows[scored])
    return f"{name} guided by its other half, right {(found == truth[scored]).mean():.3f}"


def unweighted(ratios, totals, dispersion):
    return evidence.log_ratios(ratios)


def plainly_settled(fit, labels):
    return evidence.relabel(fit.units.counts, labels, 2)


def only_cleaned(typed, groups, overall):
    return evidence.ratios_of(tissue.label_sums(typed.model.profiles * typed.model.molecules[:, None], groups), overall)


MAPS = (map_agreement, "starmap"), (map_agreement, "liver")
CELLS = (cell_agreement, "starmap"), (cell_agreement, "liver")
#: By rule: what switches it off, and where it is checked.
RULES = {
    "common genes count less": (
        [(tissue, "weighted_log_ratios", unweighted), (likelihood, "weighted_log_ratios", unweighted)],
        [*MAPS, *CELLS, (guided_by_other_half, "starmap")],
    ),
    "bursty genes count less in the main kinds": ([(discovery.Fit, "_settled", plainly_settled)], [MAPS[1], CELLS[1]]),
    "usual types are looked for": ([(discovery, "look_for", lambda counts, labels, known: labels)], MAPS),
    "neighbours are a prior": ([(evidence, "_ELSEWHERE", 1e6)], CELLS),
    "unknown types are doubted": ([(guided, "_UNKNOWN_ODDS", 1.0)], [(guided_by_other_half, "starmap")]),
    "profiles adapt to the slide": ([(guided, "_EVEN_GAIN", 1e6)], [(guided_by_other_half, "starmap")]),
    "kin keep shared genes": ([(tissue.Typed, "clean_ratios", only_cleaned)], [(reassignment, "embryo3")]),
    "remnants are removed": ([(leaks._Fit, "_remove_remnants", lambda *_: None)], [(cleaning, "embryo1")]),
    "sources are the actual neighbours": ([(model, "_PRIOR_COUNT", 1e12)], [(cleaning, "embryo1")]),
    "foreign genes have a ceiling": ([(leaks, "_SURE_RATE", np.inf)], [(cleaning, "embryo1")]),
}

if __name__ == "__main__":
    sf.settings.verbosity, sf.settings.progress = 0, False
    by_default = cache(lambda measure, name: measure(name))
    for rule in sys.argv[1:] or RULES:
        changes, checks = RULES[rule]
        for measure, name in checks:
            with_it, patches = by_default(measure, name), [mock.patch.object(*change) for change in changes]
            for patch in patches:
                patch.start()
            print(f"{rule}: {with_it}; without: {measure(name).partition(', ')[2]}", flush=True)
            mock.patch.stopall()
