"""Fit the weights of `tl.sparcle` and `tl.find_cells`, and write them into the package.

    python benchmarks/fit_reassignment.py [--without pancreas|embryo1] [--output FILE] [--score-only]

From SPOTFIELD_DATA it reads the pancreas and embryo 1 below `FITTED_BELOW`, and one field of the CosMx lung. The rest
is simulated.
"""

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
import tissues
from other_tissues import other_tissue
from reassignment_slides import (
    COSMX_FITTED,
    FITTED_BELOW,
    UNKNOWN,
    Known,
    cosmx_lung,
    from_nuclei,
    from_simulation,
    pancreas_from_cells,
)
from scipy.linalg import block_diag
from scipy.spatial import cKDTree
from spatialdata.models import PointsModel

import spotfield as sf
from spotfield._core.cells import missed, network, reassign
from spotfield._core.cells.assignment import SCORE, Assignment
from spotfield._core.cells.blocks import views
from spotfield._core.cells.features import OF_BLOCK, OF_DISTANCE
from spotfield._core.cells.slide_model import slide_model
from spotfield._core.geometry.hulls import reach_of
from spotfield._core.geometry.stars import outlines_of
from spotfield._core.runtime.tasks import run
from spotfield._elements.points.slide import Slide
from spotfield._elements.segmentation.given_types import model_for
from spotfield._elements.segmentation.segments import Segments

#: Molecules drawn from each kind of slide. This is their weight in the fit.
DRAWN = {"pancreas": 1e6, "pancreas cells": 1.6e5, "embryo1": 1.4e6, "cosmx": 3e5, "simulated": 1.1e6}
EPOCHS, BATCH, LEARNING_RATE, DECAY = 24, 1024, 0.008, 0.02
# Assumed: the odds that a molecule just outside a stained outline is that cell's, and the µm over which they fall by e.
STRAY_ODDS, STRAY_DISTANCE = 6.0, 1.5
# The last features describe a whole block. With few tissues they could serve as names of those, so they are blurred.
BLOCK_NOISE = 0.08, 0.04, 0.03, 0.1
# Some hidden units see only distances, and are fitted apart. Their share of the score steadies it on an unlike tissue.
DISTANCE_WIDTHS, DISTANCE_SHARE = (8, 4), 0.15
JUDGE_DECAY = 0.5  # there are far fewer cells than molecules


def thinned(known, share, rng):
    return replace(known, rows=known.rows[rng.random(len(known.rows)) < share])


def with_fewer_genes(known, share, rng):
    genes = known.rows["gene"].cat.categories
    return replace(known, rows=known.rows[known.rows["gene"].isin(genes[rng.random(len(genes)) < share])])


def lacking(known, share, rng):
    return known.keeping(rng.random(len(known.segments)) >= share)


def with_assumed_strays(known, rng):
    """Give some molecules outside whole cells to the nearest. No truth says whose they are: this is an assumption.

    Their odds fall with the distance, and with the square of the gene's rarity in that cell's lineage.
    """
    rows = known.rows.copy()
    lineage = tissues.cells("pancreas")["lineage"]
    frequencies = pd.crosstab(lineage.reindex(rows["true_cell"]).array, rows["gene"].array, dropna=False) + 1
    ratios = frequencies.div(frequencies.sum(axis=1), axis=0) / (frequencies.sum() / frequencies.sum(axis=None))
    outside = np.flatnonzero(rows["true_cell"] < 0)
    near, gap = tissues.measures().nearest_nucleus(rows[["x", "y"]].to_numpy()[outside], known.segments)
    cell = known.in_cell[near]
    ratio = ratios.to_numpy()[ratios.index.get_indexer(lineage.iloc[cell]), rows["gene"].cat.codes.iloc[outside]]
    odds = STRAY_ODDS * np.exp(-gap / STRAY_DISTANCE) * np.minimum(ratio, 1) ** 2
    owned = rng.random(len(odds)) < odds / (1 + odds)
    rows["stained_cell"] = rows["true_cell"]
    rows.iloc[outside[owned], rows.columns.get_loc("true_cell")] = cell[owned].astype(rows["true_cell"].dtype)
    return replace(known, rows=rows)


def by_distance_alone(known, rng):
    """Give molecules to the nearest segment as often as the truth does at their distance, but at random."""
    near, gap = tissues.measures().nearest_nucleus(known.rows[["x", "y"]].to_numpy(), known.segments)
    cell = known.in_cell[near]
    chances = pd.Series(known.rows["true_cell"].to_numpy() == cell).groupby(np.ceil(2 * gap)).transform("mean")
    return replace(known, rows=known.rows.assign(true_cell=np.where(rng.random(len(cell)) < chances, cell, -1)))


def with_rich_segments(known, share, rng):
    """Only this share of the molecules outside the segments, as where the probes favour nuclear transcripts."""
    held = holders(known)
    return replace(known, rows=known.rows[(held >= 0) | (rng.random(len(held)) < share)])


def as_hulls(known):
    """Each segment as the hull of its molecules, which is all that a column of ids shows."""
    held = holders(known)
    order = np.argsort(held, kind="stable")[(held < 0).sum() :]
    filled, codes = np.unique(held[order], return_inverse=True)
    hulls = shapely.convex_hull(shapely.multipoints(known.rows[["x", "y"]].to_numpy()[order], indices=codes))
    return replace(known.keeping(filled), segments=shapely.buffer(hulls, 0.01, quad_segs=1))


def holders(known):
    segment, row = shapely.STRtree(shapely.points(known.rows[["x", "y"]])).query(known.segments, "contains")
    held = np.full(len(known.rows), -1)
    held[row] = segment
    return held


def variants(known, rng):
    """A real slide as it is, and its quarters as other assays and segmenters would give them."""
    yield known
    yield lacking(known.within(bottom=FITTED_BELOW / 2), 0.15, rng)
    for top in np.arange(4) * FITTED_BELOW / 4:
        part = known.within(top=top, bottom=top + FITTED_BELOW / 4)
        if len(part.segments) < 100:
            continue
        part = lacking(part.grown(rng.uniform(-0.8, 1.5)), rng.choice([0, 0.15, 0.5]), rng)
        part = (thinned, with_fewer_genes)[rng.integers(2)](part, min(rng.uniform(0.2, 1.5), 1), rng)
        part = with_rich_segments(part, rng.uniform(0.3, 1.2), rng)
        yield as_hulls(part) if rng.random() < 0.4 else part


def real_slides(without, rng):
    if without != "pancreas":
        nuclei, cells = from_nuclei("pancreas"), pancreas_from_cells()
        for left in range(300, 7200, 1150):
            box = left, 0, left + 1150, FITTED_BELOW
            yield from (("pancreas", one) for one in variants(nuclei.within(*box), rng))
            for top, erosion in (0, 0), (FITTED_BELOW / 2, rng.uniform(0.5, 1.5)):
                part = cells.within(left, top, left + 1150, top + FITTED_BELOW / 2)
                part = lacking(with_assumed_strays(part, rng), rng.uniform(0, 0.1), rng)
                yield "pancreas cells", part.grown(-erosion) if erosion else part
    if without != "embryo1":
        for left in (300, 700, 1100):
            part = from_nuclei("embryo1").within(left, 0, left + 400, FITTED_BELOW)
            # Twice as it is, or the variants would outweigh it.
            yield from (("embryo1", one) for one in (part, *variants(part, rng)))
    # Small cells in a stroma that is full of molecules. Its 60 cells would be learnt by heart from their own truth.
    field, rng = cosmx_lung().within(right=COSMX_FITTED), np.random.default_rng(2)
    for _ in range(40):
        left, top = rng.uniform(-30, 30, 2) + field.rows[["x", "y"]].min()
        part = by_distance_alone(field, rng).within(left, top).grown(rng.choice([0, rng.uniform(-0.5, 1)]))
        part = lacking(part, rng.choice([0, 0.1]), rng)
        part = (thinned, with_fewer_genes)[rng.integers(2)](part, min(rng.uniform(0.4, 1.5), 1), rng)
        yield "cosmx", with_rich_segments(part, rng.uniform(0.6, 1.5), rng)


def unequal_cells(rng, size=260):
    """Large and small round cells that do not touch, as discs or as clouds, with little or no background."""
    large, small = rng.uniform(6, 32), rng.uniform(3.5, 7)
    wanted = np.repeat([large, small], [300, rng.integers(20, 300)])
    centres, radii, kinds = np.zeros((0, 2)), np.zeros(0), []
    for radius in wanted * rng.lognormal(0, 0.1, len(wanted)):
        place = rng.uniform(0, size, 2)
        if (np.hypot(*(centres - place).T) > radii + radius).all():
            centres, radii = np.vstack([centres, place]), np.append(radii, radius)
            kinds.append(2 * (radius**2 > large * small) + rng.integers(2))
    cell = np.repeat(
        np.arange(len(radii)), rng.poisson(rng.uniform(0.6, 4) * radii**2 * rng.lognormal(0, 0.3, 4)[kinds])
    )
    lengths = np.sqrt(rng.random(len(cell))) if rng.random() < 0.7 else rng.rayleigh(0.35, len(cell))
    places = centres[cell] @ [1, 1j] + radii[cell] * lengths * np.exp(2j * np.pi * rng.random(len(cell)))
    cumulative = rng.dirichlet(np.full(50, rng.uniform(0.1, 2)), 4).cumsum(axis=1)
    gene = (cumulative[kinds][cell] < rng.random((len(cell), 1))).sum(axis=1)
    rows = pd.DataFrame(
        {"x": places.real, "y": places.imag, "gene": pd.Categorical(gene.astype(str)), "true_cell": cell}
    )
    stray = rng.random(len(rows)) < rng.choice([0, 0.03])
    rows.loc[stray, ["x", "y"]], rows.loc[stray, "true_cell"] = rng.uniform(0, size, (stray.sum(), 2)), -1
    # A nucleus grows more slowly than its cell.
    nucleus_radii = rng.uniform(1.0, 1.5) * np.sqrt(radii)
    middles = centres + rng.normal(0, 0.1, centres.shape) * (radii - nucleus_radii)[:, None]
    return Known(rows, shapely.buffer(shapely.points(middles), nucleus_radii, quad_segs=5), np.arange(len(radii)))


def simulated_slides(rng, n=200):
    for _ in range(n // 8):
        yield "simulated", lacking(unequal_cells(rng), rng.choice([0, 0.1]), rng)
    for index in range(n):
        n_genes = int(rng.choice([30, 100, 300, 1000, 3000], p=[0.3, 0.3, 0.25, 0.1, 0.05]))
        common = {"size": 200, "n_genes": n_genes, "n_types": int(rng.choice([1, 4, 12, 20])), "rng": index}
        common |= {"background": rng.uniform(0.005, 0.12), "leak": rng.uniform(0, 0.15)}
        depth = np.exp(rng.uniform(np.log(0.12), np.log(3)))
        if index % 8 == 7:
            common |= {"size": 130, "ndim": 3, "thickness": rng.choice([10, 20, 30])}
            sdata = sf.datasets.simulate(density=2 * depth, **common)
        elif index % 2:
            rings = rng.choice([0, 0, 0, 0.6])
            sdata = sf.datasets.simulate(density=depth, packing=rng.choice(["loose", "dense"]), rings=rings, **common)
        else:
            shape = rng.choice(["ellipses", "lobes", "clouds"])
            sdata = other_tissue(shape, spacing=rng.uniform(11, 20), per_cell=140 * depth, **common)
        whole_cells = index % 5 < 2 and index % 8 != 7 and index % 3 > 0
        known = from_simulation(sdata, whole_cells)
        known = known.grown(rng.choice([0, 0, -1, -2]) if whole_cells else rng.choice([0, 0, 0, -0.8, -1.4]))
        if not whole_cells and rng.random() < 0.3:
            known = with_rich_segments(known, rng.uniform(0.3, 0.8), rng)
        yield "simulated", lacking(known, rng.choice([0, 0, 0.1, 0.2, 0.4]), rng)


class Block(NamedTuple):
    kind: str
    assignment: Assignment
    true_cell: np.ndarray  #: by molecule of the block; UNKNOWN in the halo and in the segments
    in_cell: np.ndarray  #: by cell of the block


def read(known):
    """The slide and model of `tl.sparcle`. In 3D a segment is its molecules, as a polygon has no depth."""
    sdata, keys, column = known.sdata(), ["segments"] if len(known.segments) else [], None
    if "z" in known.rows:
        rows = known.rows[["x", "y", "z", "gene"]].reset_index(drop=True)
        rows["segment"] = known.rows["nucleus_id"].where(np.isin(known.rows["nucleus_id"] - 1, known.in_cell), 0).array
        sdata["transcripts"], keys, column = PointsModel.parse(rows, feature_key="gene"), [], "segment"
    segments = Segments(
        sdata, Slide(sdata, None, ndim=2 + ("z" in known.rows), microns_per_unit=1), keys, column, exact=True
    )
    ids = segments.names.astype(int).to_numpy()
    typed = model_for(sdata, segments, None, None, 0).on(segments.tiles.genes)
    model = slide_model(segments.tiles, segments.cells, typed, None, None)
    return segments, model, ids - 1 if column else known.in_cell[ids]


def blocks_of(kind, known):
    segments, model, in_cell = read(known)
    for view in run(views(segments.tiles, segments.cells, model.reach + reassign.MARGIN)):
        if len(view.cell) and view.core.any():
            assignment = reassign.start(view, model)
            truth = known.rows["true_cell"].to_numpy()[view.molecules["row"]]
            truth = np.where(view.core & (view.segment < 0), truth, UNKNOWN).astype(np.int32)
            yield Block(kind, assignment, truth[assignment.scaled.rows], in_cell[np.unique(view.cell)])


def examples(block, share, rng):
    """For a sample of molecules: the features of their pairs, each pair's molecule, and whether it is the true one."""
    pairs = block.assignment.pairs
    wanted = (rng.random(len(block.true_cell)) < share) & (block.true_cell != UNKNOWN)
    drawn = wanted[pairs.molecule]
    features = np.concatenate(list(block.assignment.features(wanted))) - block.assignment.usual_features()
    features[:, OF_BLOCK] += rng.normal(0, BLOCK_NOISE, (len(wanted), len(BLOCK_NOISE)))[pairs.molecule[drawn]]
    truth = block.true_cell[pairs.molecule[drawn]]
    return features, pairs.molecule[drawn], (truth >= 0) & (truth == block.in_cell[pairs.cells()[drawn]])


def forward(layers, features):
    values = [features]
    for layer in layers:
        values.append(values[-1] @ layer[:-1] + layer[-1])
        if layer is not layers[-1]:
            np.maximum(values[-1], 0, out=values[-1])
    return values


def gradients(layers, features, group, right):
    """Of the mean log loss of a softmax over each group's rows and "none"; and that loss."""
    values = forward(layers, features)
    odds = np.exp(values[-1][:, 0].clip(-30, 30))
    total, good = np.bincount(group, odds) + 1, np.bincount(group, odds * right)
    good[good == 0] = 1
    slope = (odds * (1 / total[group] - right / good[group]) / len(total)).astype(np.float32)[:, None]
    found = []
    for layer, inputs in zip(layers[::-1], values[-2::-1], strict=True):
        found.append(np.vstack([inputs.T @ slope, slope.sum(axis=0)]))
        slope = slope @ layer[:-1].T * (inputs > 0) if inputs is not features else None
    return found[::-1], np.log(total / good).mean()


def train(features, group, right, rng, widths=network.WIDTHS, epochs=EPOCHS, decay=DECAY):
    """Adam with weight decay, on standardised features. The standardisation is then folded into the first layer."""
    names, group = np.unique(group, return_inverse=True)
    group = rng.permutation(len(names))[group]
    order = np.argsort(group, kind="stable")
    mean, spread = features.mean(axis=0, dtype=float), features.std(axis=0, dtype=float) + 0.05
    features = (features[order] - mean.astype(np.float32)) / spread.astype(np.float32)
    group, right = group[order], right[order]
    batch = min(BATCH, len(names) // 100)
    batches = list(itertools.pairwise(np.searchsorted(group, np.arange(0, len(names), batch))))
    sizes = itertools.pairwise([features.shape[1], *widths, 1])
    layers = [rng.normal(0, n**-0.5, (n + 1, m)).astype(np.float32) for n, m in sizes]
    speeds, squares = ([np.zeros_like(layer) for layer in layers] for _ in range(2))
    schedule, losses = np.concatenate([rng.permutation(len(batches)) for _ in range(epochs)]), []
    for step, index in enumerate(schedule):
        rows = slice(*batches[index])
        slopes, loss = gradients(layers, features[rows], group[rows] - group[rows][0], right[rows])
        losses.append(loss)
        rate = LEARNING_RATE * min(step / 300, 1 - step / len(schedule))
        for layer, slope, speed, square in zip(layers, slopes, speeds, squares, strict=True):
            speed += 0.1 * (slope - speed)
            square += 0.01 * (slope**2 - square) + 1e-20
            layer -= rate * (speed / (np.sqrt(square) + 1e-8) + decay * layer)
            layer[np.abs(layer) < 1e-12] = speed[np.abs(speed) < 1e-20] = 0  # subnormal numbers are slow
    print(f"{len(names):,} examples, log loss {np.mean(losses[-len(batches) :]):.4f}", flush=True)
    layers[0][:-1] /= spread[:, None]
    layers[0][-1] -= mean @ layers[0][:-1]
    return tuple(layer.round(4) for layer in layers)


def side_by_side(main, aside):
    """One network that gives the weighted mean of the two. The second sees only distances."""
    first = np.zeros((len(main[0]), aside[0].shape[1]))
    first[OF_DISTANCE], first[-1] = aside[0][:-1], aside[0][-1]
    second = np.vstack([block_diag(main[1][:-1], aside[1][:-1]), np.append(main[1][-1], aside[1][-1])])
    ours, theirs = (1 - DISTANCE_SHARE) * main[2], DISTANCE_SHARE * aside[2]
    return np.hstack([main[0], first]), second, np.vstack([ours[:-1], theirs[:-1], ours[-1] + theirs[-1]])


def fit_score(blocks, rng):
    known = {kind: sum((one.true_cell != UNKNOWN).sum() for one in blocks if one.kind == kind) for kind in DRAWN}
    n_simulated = sum(block.kind == "simulated" for block in blocks)
    parts = []
    for index, block in enumerate(blocks):
        share = DRAWN[block.kind] / known[block.kind]
        if block.kind == "simulated":  # or the deepest would drown the sparse ones
            share = DRAWN[block.kind] / n_simulated / (block.true_cell != UNKNOWN).sum()
        features, molecule, right = examples(block, share, rng)
        parts.append((features, molecule.astype(np.int64) + (index << 32), right))
    features, molecule, right = (np.concatenate(one) for one in zip(*parts, strict=True))
    main = train(features, molecule, right, rng, np.subtract(network.WIDTHS, DISTANCE_WIDTHS))
    return side_by_side(main, train(features[:, OF_DISTANCE], molecule, right, rng, DISTANCE_WIDTHS, epochs=3))


def seeds_of(known):
    """The features of the seeds of `tl.find_cells`, and whether each is the first in a cell that has no segment."""
    segments, model, in_cell = read(known)
    tiles, rows = segments.tiles, known.rows
    model = model if len(in_cell) else model._replace(reach=12.0)
    middles = rows.groupby("true_cell")[["x", "y"]].mean()
    for view in run(views(tiles, segments.cells, model.reach + reassign.MARGIN)):
        if (seeds := missed.propose(view, model, radius=None, crowding=tiles.crowding())) is None:
            continue
        # In a simulation, a molecule may have strayed from its cell.
        at = (rows["cell_at"] - 1 if "cell_at" in rows else rows["true_cell"]).to_numpy()[view.molecules["row"]]
        outlines = outlines_of(reach_of(seeds.centres) + seeds.radius / 2, seeds.extents)
        places = shapely.get_coordinates(shapely.centroid(outlines))
        under = at[cKDTree(view.molecules.coords[:, :2]).query(places)[1]]
        order = np.argsort(np.hypot(*(places - middles.reindex(under).to_numpy()).T))
        first = np.isin(np.arange(len(under)), order[np.unique(under[order], return_index=True)[1]])
        inside = view.holds(seeds.centres)
        yield seeds.features[inside], (first & (under >= 0) & ~np.isin(under, in_cell))[inside]


def fit_judge(slides, rng):
    searched = []
    for index, (kind, known) in enumerate(slides):
        if kind == "pancreas cells":
            known = replace(known, rows=known.rows.assign(true_cell=known.rows["stained_cell"]))
        if kind == "cosmx":
            continue
        searched.append(known)
        if kind == "pancreas" and np.ptp(known.rows["y"]) > 0.9 * FITTED_BELOW:
            searched += [lacking(known, share, rng) for share in (0.1, 0.15, 0.2, 0.25)]
        if index % 3 == 0 and "z" not in known.rows:
            searched.append(
                lacking(known if kind == "simulated" else known.within(bottom=known.rows["y"].min() + 150), 1, rng)
            )
        if index % 15 == 0 and kind == "simulated" and "z" not in known.rows:
            noise = known.rows.assign(x=rng.uniform(0, 200, len(known.rows)), y=rng.uniform(0, 200, len(known.rows)))
            searched.append(lacking(replace(known, rows=noise.assign(true_cell=-1, cell_at=0)), 1, rng))
    parts = [part for known in searched for part in seeds_of(known)]
    features, right = (np.concatenate(one) for one in zip(*parts, strict=True))
    return train(features, np.arange(len(right)), right, rng, decay=JUDGE_DECAY)


def write(networks, path):
    lists = {name: [layer.astype(float).round(4).tolist() for layer in layers] for name, layers in networks.items()}
    path.write_text(json.dumps(lists, separators=(",", ":")).replace("],", "],\n") + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", choices=["pancreas", "embryo1"], help="a real tissue to leave out")
    parser.add_argument("--output", type=Path, default=network.WEIGHTS_FILE)
    parser.add_argument("--score-only", action="store_true", help="leave out the weights of `tl.find_cells`")
    arguments = parser.parse_args()
    sf.settings.verbosity, sf.settings.progress = 1, False
    rng = np.random.default_rng(0)
    slides = [*real_slides(arguments.without, rng), *simulated_slides(np.random.default_rng(1))]
    blocks = [block for kind, known in slides for block in blocks_of(kind, known)]
    networks = {SCORE: fit_score(blocks, rng)}
    write(networks, arguments.output)
    if arguments.score_only:
        return
    del blocks
    network.WEIGHTS_FILE = arguments.output  # seeds are judged by what this score makes of them
    write(networks | {missed.JUDGE: fit_judge(slides, rng)}, arguments.output)


if __name__ == "__main__":
    main()
