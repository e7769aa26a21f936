"""Print how binned slides and microarrays fare, and how time and memory grow.

    python benchmarks/other_slides.py [kidney] [stripes] [microarray] [growth] [capture_area] [beside_sainsc]
                                      [--pictures DIR]

The data is read from SPOTFIELD_DATA. `capture_area` needs 15 GB of temporary disk space.
"""

import argparse
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import psutil
import shapely
import spatialdata_io
import tissues
from peer_runs import run_peer
from real_tissue import report
from scipy import ndimage, sparse
from spatialdata import SpatialData
from spatialdata.models import PointsModel

import spotfield as sf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import values_under
from visium_files import in_bins, write_bins, write_space_ranger

pictures = None


def draw(sdata, name):
    if pictures:
        ax = sf.pl.cell_types(sdata, cells_key="samples" if "samples" in sdata else None)
        ax.figure.savefig(pictures / f"{name}.png", dpi=130)


def kidney_molecules():
    rows = tissues.molecules("kidney")
    return rows.loc[rows.index.repeat(rows["count"]), ["x", "y", "gene"]].reset_index(drop=True)


def score_bins(label, rows, size):
    hidden = tissues.measures().hidden_rows(len(rows))
    with tempfile.TemporaryDirectory() as folder:
        to_image = write_space_ranger(Path(folder), {size: in_bins(rows[~hidden], size)})
        slides = {
            "folder": sf.io.read_transcripts(folder),
            "spatialdata-io": spatialdata_io.visium_hd(folder, "global"),
        }
    for source, sdata in slides.items():
        sf.tl.ssam(sdata)
        draw(sdata, f"{label} {source}")
        labels = values_under(sdata["cell_types"], to_image(rows.loc[hidden, ["x", "y"]].to_numpy(float)))
        wanted = tissues.measures().POPULATIONS["visium_hd_kidney"]
        genes = rows["gene"][hidden].reset_index(drop=True)
        found = tissues.measures().populations_found(np.where(labels > 0, labels, None), genes, wanted)
        is_typed = sdata["cell_types"].to_numpy() > 0
        # Lumens are wider than 16 µm, and no holes.
        side = round(16 * is_typed.size**0.5 / np.ptp(rows["x"]) / 1.25)
        holes = 1 - is_typed.sum() / ndimage.binary_closing(is_typed, np.ones((side, side))).sum()
        read = sf.get.input_summary(sdata)["molecules analysed"] / (~hidden).sum()
        figures = (
            f"{read:.0%} read, {holes:.2%} holes, {len(found)} populations in {sdata['cell_types_table'].n_obs} types"
        )
        report(f"{label}, {source}", f"{figures}; missed {sorted(wanted.keys() - found.keys())}", "100%, 1%, 10")


def kidney():
    rows = kidney_molecules()
    score_bins("kidney", rows.assign(x=rows.x - rows.x.min() + 4, y=rows.y - rows.y.min() + 4), 8)


def stripes():
    rows, rng = kidney_molecules(), np.random.default_rng(0)
    places = rows[["x", "y"]].to_numpy() - rows[["x", "y"]].min().to_numpy() + rng.uniform(0, 8, (len(rows), 2))
    efficiencies = rng.uniform(0.5, 1, (2, 1000))
    column, row = (places // 2).astype(int).T
    rows[["x", "y"]] = places
    kept = rng.random(len(rows)) < efficiencies[0, column] * efficiencies[1, row]
    score_bins("2 µm with stripes", rows[kept].reset_index(drop=True), 2)


def microarray():
    rng, parts = np.random.default_rng(0), []
    sources = [("pancreas", x, 950) for x in (1500, 2500, 3700, 5000, 6000, 6700)] + [("embryo1", 900, 800)] * 2
    for number, (name, x, y) in enumerate(sources):
        rows, (row, column) = tissues.molecules(name), divmod(number + (number > 4), 3)
        rows = rows[(np.hypot(rows.x - x, rows.y - y) < 450) & ((number != 3) | (np.abs(rows.y - y) > 60))]
        moved = rows.assign(x=rows.x - x + 1150 * column, y=rows.y - y + 1150 * row)
        parts.append(moved.assign(core=f"{'ABC'[row]}{column + 1}", gene=rows["gene"].astype(str)))
    speck = parts[4][np.hypot(parts[4].x - 1150, parts[4].y - 1150) < 25].assign(core=None)
    parts += [speck.assign(x=speck.x + x, y=speck.y + y) for x, y in rng.choice([-575, 575], (3, 2))]
    rows = pd.concat(parts, ignore_index=True).astype({"gene": "category"})
    sdata = tissues.as_sdata(rows)
    sf.tl.ssam(sdata)
    sf.tl.find_samples(sdata)
    draw(sdata, "microarray")
    inside = sdata["samples"].sindex.query(shapely.points(rows[["x", "y"]].to_numpy(float)[::50]), "intersects")
    right = (sdata["samples"].index[inside[1]] == rows["core"][::50].iloc[inside[0]]).sum() / rows["core"][::50].count()
    report("microarray", f"{list(sdata['samples'].index)}; {right:.3f} of the cores' molecules lie in their own")
    print(sf.get.proportions(sdata).round(2).iloc[:, :8])


def seconds(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return round(time.perf_counter() - start, 1)


def growth():
    slide = sf.datasets.simulate(size=600)
    rows = slide["transcripts"].compute()[["x", "y", "gene"]].reset_index(drop=True)
    rows.attrs = {}
    sf.tl.sparcle(slide, cells_key="nucleus_boundaries")
    for n in 100, 1000:
        points = PointsModel.parse(rows, feature_key="gene", npartitions=n)
        sdata = SpatialData(points={"transcripts": points}, shapes={"nuclei": slide["nucleus_boundaries"]})
        report(
            f"{n} partitions, tl.ssam and tl.sparcle", [seconds(step, sdata) for step in (sf.tl.ssam, sf.tl.sparcle)]
        )
    for n in 6, 60:
        squares = rows.groupby((rows.x // 75 * 8 + rows.y // 75).clip(0, 59))
        sdata = SpatialData(points={f"s{i}": tissues.as_points(squares.get_group(i)) for i in range(n)})
        times = (
            seconds(sf.tl.ssam, sdata, samples={key: key for key in sdata.points}),
            seconds(sf.get.proportions, sdata),
        )
        report(f"{n} samples, tl.ssam and get.proportions", times)
    rng, means = np.random.default_rng(0), slide["truth"].varm["signatures"].T
    profiles = np.vstack([means, rng.dirichlet(np.full(means.shape[1], 0.3), 2000 - len(means))])
    for n in 100_000, 1_000_000:
        types = np.arange(n) % 2000
        pieces = [
            sparse.csr_matrix(rng.poisson(100 * profiles[some]).astype("f")) for some in np.split(types, n // 10_000)
        ]
        obs = pd.DataFrame({"kind": pd.Categorical(types.astype(str))}).rename(index=str)
        with tempfile.TemporaryDirectory() as folder:
            anndata.AnnData(sparse.vstack(pieces), obs, slide["truth"].var[[]]).write(f"{folder}/atlas.h5ad")
            rows.to_parquet(f"{folder}/spots.parquet")
            options = f"{folder}/spots.parquet --signatures {folder}/atlas.h5ad --groupby kind -o {folder}/out"
            report(f"a reference of {n:,} cells and 2,000 types", run_command(options))


def run_command(options):
    """Its time, and the most memory that it held."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "spotfield", "run", *options.split()])
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.1)
    return f"{time.perf_counter() - start:.0f} s, {peak / 1e9:.1f} GB, status {process.returncode}"


def write_capture_area(folder, side=3250, n_counts=300e6):
    """The kidney's 8 µm bins as the rates of 2 µm bins, repeated over the area."""
    bins, rng = in_bins(tissues.molecules("kidney"), 8), np.random.default_rng(0)
    place = ((bins["row"] - bins["row"].min()) * 200 + bins["column"] - bins["column"].min()).clip(0, 39_999)
    pool = np.repeat(bins["gene"].cat.codes.to_numpy(), bins["count"])
    sizes = np.bincount(place, bins["count"]).astype(int)
    rows, columns = np.divmod(np.arange(side**2), side)
    source = rows // 4 % 200 * 200 + columns // 4 % 200
    depths = rng.poisson(sizes[source] * n_counts / sizes[source].sum())
    genes = np.empty(depths.sum(), np.int32)
    starts = np.append(0, np.cumsum(depths))
    for first in range(0, side**2, 100_000):
        own = np.repeat(source[first : first + 100_000], depths[first : first + 100_000])
        drawn = (np.cumsum(sizes) - sizes)[own] + rng.integers(sizes[own])
        # A tenth come from anywhere, or all 16 copies would share their noise.
        drawn = np.where(rng.random(len(own)) < 0.1, rng.integers(len(pool), size=len(own)), drawn)
        genes[starts[first] : starts[first] + len(own)] = pool[drawn]
    counts = sparse.csr_array((np.ones(len(genes), np.int32), genes, starts))
    counts.sum_duplicates()
    write_bins(folder, 2, counts, rows, columns, list(bins["gene"].cat.categories[: counts.shape[1]]))


def capture_area():
    with tempfile.TemporaryDirectory() as folder:
        write_capture_area(Path(folder))
        report("a whole capture area, folder to report", run_command(f"{folder} -o {folder}/out"), "8 GB")


def beside_sainsc():
    """A guided map of a square of the kidney, with its counts spread over 2 µm bins. Both start from memory."""
    rows, rng = kidney_molecules(), np.random.default_rng(0)
    rows = rows.assign(x=rows.x - rows.x.min(), y=rows.y - rows.y.min()).query("x < 600 and y < 600")
    rows[["x", "y"]] += 2 * rng.integers(4, size=(len(rows), 2))
    sf.tl.ssam(sdata := SpatialData(points={"bins": tissues.as_points(rows)}), microns_per_unit=1)
    means = sdata["cell_types_table"].to_df().set_axis(sdata["cell_types_table"].obs["cell_type"].astype(str))
    for _ in range(2):
        sdata, start = SpatialData(points={"bins": tissues.as_points(rows)}), time.perf_counter()
        sf.pp.density(sdata, microns_per_unit=1)
        sf.tl.map_cell_types(sdata, signatures=means)
        ours = time.perf_counter() - start
    genes = means.columns.get_indexer(rows["gene"])
    theirs = run_peer("sainsc", log=False, x=rows.x, y=rows.y, gene=genes, profiles=means)[0]["seconds"]
    report(f"{len(rows):,} counts of {means.shape[1]:,} genes", f"{ours:.1f} s; sainsc {theirs:.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kidney, stripes, microarray, growth, capture_area, beside_sainsc)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--pictures", type=Path)
    arguments = parser.parse_args()
    sf.settings.verbosity, sf.settings.progress, pictures = 0, False, arguments.pictures
    for name in arguments.parts or parts:
        parts[name]()
