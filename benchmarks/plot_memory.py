"""Memory that drawing a whole slide's map adds, each case in a new process on a reopened store (Linux only).

python benchmarks/plot_memory.py
"""

import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import spatialdata
from anndata import AnnData
from spatialdata.models import Labels2DModel, Labels3DModel, TableModel

import spotfield as sf

CASES = {"50 mm²": (7100, 7100), "2 mm × 2 mm × 10 µm": (10, 2000, 2000)}
N_TYPES = 70


def write_map(path, shape):
    labels = da.random.default_rng(0).integers(0, N_TYPES + 1, shape, np.uint8, chunks=1024)
    model = Labels2DModel if len(shape) == 2 else Labels3DModel
    obs = pd.DataFrame({"label": np.arange(1, N_TYPES + 1), "cell_type": [f"type {i}" for i in range(N_TYPES)]})
    table = AnnData(obs=obs.assign(region=pd.Categorical(["cell_types"] * N_TYPES)).rename(index=str))
    spatialdata.SpatialData(
        labels={"cell_types": model.parse(labels, dims=tuple("zyx"[-len(shape) :]))},
        tables={"cell_types_table": TableModel.parse(table, "cell_types", "region", "label")},
    ).write(path)


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(path):
    sdata = spatialdata.read_zarr(path)
    before = megabytes("VmRSS")
    sf.pl.cell_types(sdata).figure.savefig(io.BytesIO(), dpi=300)
    print(f"{megabytes('VmHWM') - before:.0f} MB more than before the call")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        for name, shape in CASES.items():
            with tempfile.TemporaryDirectory() as folder:
                write_map(f"{folder}/map.zarr", shape)
                print(name, end=": ", flush=True)
                subprocess.run([sys.executable, __file__, f"{folder}/map.zarr"], check=True)
