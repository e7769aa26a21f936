"""Time the public calls and the command on real slides, beside the last release, with two threads a side.

    python benchmarks/real_speed.py [calls] [command] [demo] [slide] [--released FOLDER] [--turns N]

Run it in a clone, on an otherwise idle Linux machine. The release's source is unpacked into FOLDER, where its compiled
kernels stay for the next run. Every side has a process of its own, in this environment.
"""

import argparse
import compileall
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from unittest import mock

import pandas as pd

RELEASE = "baea62a"
ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("SPOTFIELD_DATA", ROOT.parent / "shared" / "data"))
THREADS = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "DASK_NUM_WORKERS"), "2")
PANCREAS = DATA / "xenium_pancreas"
SLIDES = "pancreas", "embryo3", "ca1"
turns = 2


def read(name):
    import geopandas as gpd
    from spatialdata.models import ShapesModel

    import spotfield as sf

    if name == "ca1":
        return sf.datasets.ca1(DATA)
    if name == "pancreas":
        sdata = sf.io.read_transcripts(PANCREAS / "transcripts.parquet")
        sf.io.read_cells(sdata, PANCREAS / "nuclei.parquet")
        return sdata
    sdata = sf.io.read_transcripts(DATA / f"seqfish_{name}" / "transcripts.parquet")
    cells = pd.read_parquet(DATA / f"seqfish_{name}" / "cells.parquet")
    discs = gpd.GeoSeries.from_xy(cells["nucleus_x"], cells["nucleus_y"]).buffer(cells["nucleus_radius"], 4)
    sdata["nuclei"] = ShapesModel.parse(gpd.GeoDataFrame(geometry=discs))
    return sdata


def reference(name):
    import spotfield as sf

    if name == "ca1":
        return sf.datasets.ca1_reference(DATA)
    file = PANCREAS / "reference_pancreas.csv" if name == "pancreas" else DATA / "seqfish_embryo1" / "reference.csv"
    return sf.io.read_signatures(file)


def steps(name, folder):
    """In the order of an analysis: a label, the public call, and its arguments after the object."""
    store, cells, signatures = folder / "store.zarr", {"table_key": "sparcle_table"}, {"signatures": reference(name)}
    yield "de novo", "tl.ssam", (), {}
    yield "", "tl.sparcle", (), {}
    yield "", "tl.label_cells", (), cells
    yield "a new store", "io.save", (store,), {}
    yield "no change", "io.save", (store,), {}
    yield "", "tl.domains", (), {"n_domains": 5}
    yield "after tl.domains", "io.save", (store,), {}
    yield "again", "tl.label_cells", (), cells
    for call in "tl.decontaminate", "pp.count_transcripts", "tl.label_transcripts", "metrics.reassignment_report":
        yield "", call, (), {}
    yield "", "io.export_report", (folder / "report.html",), {}
    yield "", "io.export_h5ad", (folder / "cells.h5ad",), cells
    yield "", "io.export_cell_groups", (folder / "groups.csv",), cells
    for key in "sparcle_cells", "domains":
        yield key, "io.export_geojson", (folder / f"{key}.geojson",), {"key": key}
    for call in (
        *("get.input_summary", "get.signatures", "get.markers", "get.domain_composition", "get.type_neighborhoods"),
        *("get.proportions", "get.pseudobulk", "metrics.contamination", "metrics.held_out_bits", "pl.cell_types"),
        *("pl.domains", "pl.density", "pl.maxima", "pl.markers", "pl.type_tree", "pl.domain_composition"),
        *("pl.type_neighborhoods", "pl.recovery", "pl.contamination", "pl.explore", "tl.find_cells"),
    ):
        yield "", call, (), {}
    yield "", "tl.filter_map", (), {"min_area": 20}
    yield "a merge", "tl.curate_clusters", (), {"merge": [["0", "1"]]}
    yield "", "tl.annotate", (), signatures
    yield "guided", "tl.map_cell_types", (), {**signatures, "key_added": "guided"}


def time_calls(name):
    import matplotlib.pyplot as plt

    import spotfield as sf

    seconds, start = {}, time.perf_counter()
    sdata = read(name)
    seconds["reading"] = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        for label, call, arguments, options in steps(name, Path(folder)):
            space, function = call.split(".")
            if not hasattr(getattr(sf, space), function):
                continue
            start = time.perf_counter()
            getattr(getattr(sf, space), function)(sdata, *arguments, **options)
            for number in plt.get_fignums():
                plt.figure(number).canvas.draw()
            seconds[f"{call}, {label}".rstrip(", ")] = time.perf_counter() - start
            plt.close("all")
            if label == "a new store":
                seconds["that store, in MB"] = megabytes(arguments[0])
    return seconds


def time_slide(store):
    import spatialdata

    import spotfield as sf

    sdata, seconds = spatialdata.read_zarr(store), {}
    with tempfile.TemporaryDirectory() as folder:
        for call, arguments in ("tl.ssam", ()), ("tl.sparcle", ()), ("tl.decontaminate", ()), ("io.save", (folder,)):
            space, function = call.split(".")
            if hasattr(getattr(sf, space), function):
                start = time.perf_counter()
                getattr(getattr(sf, space), function)(sdata, *arguments)
                seconds[call] = time.perf_counter() - start
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return seconds | {"peak memory, in GB": int(peak) * 1024 / 1e9}


def work(name):
    """In a side's process. A first pass over the smallest slide compiles and imports."""
    import matplotlib

    import spotfield as sf

    matplotlib.use("Agg")
    sf.settings.verbosity, sf.settings.progress = 0, False
    if name in SLIDES:
        time_calls("ca1")
    print(json.dumps(time_calls(name) if name in SLIDES else time_slide(name)))


def megabytes(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()) / 1e6


def run(source, *arguments, **environment):
    """The seconds that Python takes with this source of the package, and its last line."""
    start, environment = time.perf_counter(), os.environ | THREADS | {"PYTHONPATH": str(source), **environment}
    done = subprocess.run([sys.executable, *map(str, arguments)], check=True, env=environment, stdout=subprocess.PIPE)
    return time.perf_counter() - start, done.stdout.splitlines()[-1]


def show(title, figures):
    table = pd.DataFrame(figures, index=list(figures["now"]))
    print(
        f"\n{title}\n{table.assign(ratio=table['released'] / table['now']).round(2).to_string(na_rep='')}", flush=True
    )


def best_of_turns(measure, sides):
    """Each side's least figures over some turns, as other work on a virtual machine's host only ever adds time."""
    found = [{side: pd.Series(measure(source)) for side, source in sides.items()} for _ in range(turns)]
    return {side: pd.concat([turn[side] for turn in found], axis=1).min(axis=1).to_dict() for side in sides}


def calls(sides):
    for name in SLIDES:
        found = best_of_turns(lambda source, name=name: json.loads(run(source, __file__, "--work", name)[1]), sides)
        show(f"{name}, in seconds", found)


def command(sides):
    def measure(source):
        with tempfile.TemporaryDirectory() as folder:
            inputs = PANCREAS / "transcripts.parquet", "--cells", PANCREAS / "nuclei.parquet"
            seconds = run(source, "-m", "spotfield", "run", *inputs, "--quiet", "--out", f"{folder}/out")[0]
            return {"seconds": seconds, "store, in MB": megabytes(f"{folder}/out/spotfield.zarr")}

    with tempfile.TemporaryDirectory() as folder:
        for side, source in sides.items():
            run(source, "-m", "spotfield", "demo", "--quiet", "--out", f"{folder}/{side}")  # compiles
    show("spotfield run on the pancreas", best_of_turns(measure, sides))
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # as `taskset` does
    with mock.patch.dict(THREADS, dict.fromkeys(THREADS, "1")):
        print(f"The same on one core: {best_of_turns(measure, {'now': sides['now']})['now']['seconds']:.1f} s")
    os.sched_setaffinity(0, cores)


def demo(sides):
    def measure(source):
        with tempfile.TemporaryDirectory() as folder:
            arguments, cache = ("-m", "spotfield", "demo", "--quiet", "--out"), f"{folder}/cache"
            states = "compiling", "compiled"
            return {state: run(source, *arguments, f"{folder}/{state}", NUMBA_CACHE_DIR=cache)[0] for state in states}

    show("spotfield demo, in seconds", best_of_turns(measure, sides))


def slide(sides):
    from whole_slide import write_slide

    for n_blocks in 1, 50:
        with tempfile.TemporaryDirectory() as folder:
            n_molecules = write_slide(store := f"{folder}/input.zarr", n_blocks=n_blocks, n_genes=5000, density=2)
            found = {side: json.loads(run(source, __file__, "--work", store)[1]) for side, source in sides.items()}
        if n_blocks > 1:  # the first only compiles
            show(f"{n_molecules / 1e6:.0f}M simulated molecules of 5,000 genes, in seconds", found)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, command, demo, slide)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--released", type=Path, default=Path(tempfile.gettempdir(), f"spotfield-{RELEASE}"))
    parser.add_argument("--work", help=argparse.SUPPRESS)
    parser.add_argument("--turns", type=int, default=turns)
    args = parser.parse_args()
    turns = args.turns
    if args.work:
        work(args.work)
    else:
        if not (args.released / "src").exists():
            archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, check=True, capture_output=True)
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as packed:
                packed.extractall(args.released, filter="data")
        sources = {"released": args.released / "src", "now": ROOT / "src"}
        for source in sources.values():
            compileall.compile_dir(source, quiet=1)  # as pip does
        for name in args.parts:
            parts[name](sources)
