"""Time spotfield beside its peers on simulated tissue, with two threads a side.

    python benchmarks/speed.py [maps] [chain] [reassignment] [volume] [interfaces]

With no argument it runs all of them, which takes about a quarter of an hour. Run it on an idle Linux machine. The
peers' environments are made with `uv`. Our times are the best of two with compiled kernels, each on a new object.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2", DASK_NUM_WORKERS="2")

import numpy as np
import spatialdata
from peer_runs import run_peer
from skimage.draw import polygon
from spatialdata.models import PointsModel
from whole_slide import write_slide

import spotfield as sf

sf.settings.verbosity, sf.settings.progress = 0, False


def fresh(tissue, molecules):
    """A new object, which shares no sorted molecules with an earlier one."""
    points = PointsModel.parse(molecules, feature_key="gene")
    return spatialdata.SpatialData(points={"transcripts": points}, shapes=dict(tissue.shapes))


def best_time(work, tissue, molecules, repeats=2):
    times = []
    for _ in range(repeats + 1):
        sdata = fresh(tissue, molecules)
        start = time.perf_counter()
        work(sdata)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def simulated(**options):
    tissue = sf.datasets.simulate(n_types=30, rng=7, **options)
    molecules = tissue["transcripts"][["x", "y", "gene"]].compute()
    molecules.attrs = {}
    signatures = tissue["truth"].varm["signatures"].T
    arrays = {"x": molecules["x"], "y": molecules["y"], "gene": molecules["gene"].cat.codes, "profiles": signatures}
    return tissue, molecules, signatures, arrays


def report(what, ours, peer, theirs):
    print(f"{what}: {ours:.2f} s; {peer} {theirs:.2f} s; {theirs / ours:.1f}x", flush=True)


def maps():
    for size, n_genes in (2000, 300), (2000, 5000), (300, 33):
        tissue, molecules, signatures, arrays = simulated(size=size, n_genes=n_genes)
        theirs = run_peer("sainsc", log=False, **arrays)[0]["seconds"]
        for name, options in (
            ("default", {}),
            ("one pass", {"sharpen": False}),
            ("reference as it is", {"fit_reference": False}),
            ("that in one pass", {"fit_reference": False, "sharpen": False}),
        ):

            def work(sdata, signatures=signatures, options=options):
                sf.pp.vector_field(sdata)
                sf.tl.map_cell_types(sdata, signatures=signatures, **options)
                sdata["cell_types"].to_numpy()

            what = f"guided map, {name}, {size**2 / 1e6:g} mm², {n_genes} genes"
            report(what, best_time(work, tissue, molecules), "sainsc", theirs)


def chain():
    tissue, molecules, _, arrays = simulated(size=1000, n_genes=33, density=0.4)
    theirs = run_peer("ssam", **arrays)[0]["seconds"]
    for flavor in "refined", "paper":
        ours = best_time(lambda sdata, flavor=flavor: sf.tl.ssam(sdata, flavor=flavor), tissue, molecules)
        report(f"de novo tl.ssam, {flavor}, 1 mm², 33 genes", ours, "ssam", theirs)


def reassignment():
    tissue, molecules, _, arrays = simulated(size=414, n_genes=100)
    labels = np.zeros((3 * 414 + 1,) * 2, np.uint32)
    for label, nucleus in tissue["nucleus_boundaries"].geometry.items():
        x, y = 3 * np.array(nucleus.exterior.xy)
        labels[polygon(y, x, labels.shape)] = label
    theirs = run_peer("pciseq", labels=labels, **arrays | {"x": 3 * arrays["x"], "y": 3 * arrays["y"]})[0]["seconds"]
    for flavor in "refined", "paper":

        def work(sdata, flavor=flavor):
            sf.tl.sparcle(sdata, flavor=flavor)
            sdata["sparcle_transcripts"].compute()

        report(
            f"tl.sparcle, {flavor}, {len(molecules):,} molecules", best_time(work, tissue, molecules), "pciSeq", theirs
        )


def in_new_process(source, target, ndim, writer):
    command = [sys.executable, __file__, "--store", source, target, str(ndim), writer]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def store_to_store(source, target, ndim, writer):
    seconds, sdata = {}, spatialdata.read_zarr(source)
    for name, step in {
        "ssam": lambda: sf.tl.ssam(sdata, ndim=int(ndim)),
        "sparcle": lambda: sf.tl.sparcle(sdata, ndim=int(ndim)),
        writer: lambda: sf.io.save(sdata, target) if writer == "io.save" else sdata.write(target),
    }.items():
        start = time.perf_counter()
        step()
        seconds[name] = round(time.perf_counter() - start, 1)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    print(json.dumps({"seconds": seconds, "peak GB": round(peak, 2), "types": sdata["cell_types_table"].n_obs}))


def from_store(what, ndim, writers, **options):
    with tempfile.TemporaryDirectory() as folder:
        n_molecules = write_slide(f"{folder}/input.zarr", **options)
        for number, writer in enumerate(writers):
            found = in_new_process(f"{folder}/input.zarr", f"{folder}/{number}.zarr", ndim, writer)
            each = sum(found["seconds"].values()) / n_molecules * 1e6
            print(f"{what}, {n_molecules / 1e6:.0f}M molecules: {found}; {each:.2f} µs a molecule", flush=True)


def volume():
    from_store("2 mm × 2 mm × 10 µm, 135 genes", 3, ["io.save"], n_blocks=4, n_genes=135, density=2, thickness=10)


def interfaces():
    def seconds(*arguments, **environment):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=os.environ | environment)
        return time.perf_counter() - start

    base = "from spatialdata import SpatialData"
    print(f"import spatialdata: {min(seconds('-c', base) for _ in range(3)):.2f} s")
    print(f"and spotfield: {min(seconds('-c', f'{base}; import spotfield') for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        _, molecules, signatures, _ = simulated(size=1000, n_genes=300)
        molecules.to_parquet(f"{folder}/molecules.parquet")
        signatures.to_csv(f"{folder}/signatures.csv")
        script = (
            f"import spotfield as sf; sdata = sf.io.read_transcripts('{folder}/molecules.parquet'); "
            "sf.pp.density(sdata); "
            f"sf.tl.map_cell_types(sdata, signatures=sf.io.read_signatures('{folder}/signatures.csv'))"
        )
        for state in "compiling", "compiled":
            print(
                f"guided map of 1 mm² in a new process, {state}: {seconds('-c', script, NUMBA_CACHE_DIR=folder):.1f} s"
            )
        command = ("-m", "spotfield", "run", f"{folder}/molecules.parquet", "--out", f"{folder}/out")
        print(f"spotfield run, de novo, 1 mm², with store and report: {min(seconds(*command) for _ in range(2)):.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (maps, chain, reassignment, volume, interfaces)}
    if sys.argv[1:2] == ["--store"]:
        store_to_store(*sys.argv[2:])
    else:
        for name in sys.argv[1:] or parts:
            parts[name]()
