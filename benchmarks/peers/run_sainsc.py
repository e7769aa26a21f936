"""Time sainsc's guided map on two threads: python run_sainsc.py input.npz labels.npy

The input holds `x`, `y`, `gene`, `profiles` (types by genes) and `log`. The output is each molecule's type or -1.
"""

import json
import sys
import time

import numpy as np
import pandas as pd
import sainsc

data = np.load(sys.argv[1])
profiles, log = data["profiles"], bool(data["log"])
genes = np.arange(profiles.shape[1]).astype(str)
x, y = data["x"].astype(np.int32), data["y"].astype(np.int32)
molecules = pd.DataFrame({"gene": pd.Categorical.from_codes(data["gene"], genes), "x": x, "y": y})
signatures = pd.DataFrame(np.log1p(100 * profiles.T) if log else profiles.T, genes).rename(columns=str)

start = time.perf_counter()
field = sainsc.LazyKDE.from_dataframe(molecules, resolution=1000, n_threads=2)
field.gaussian_kernel(2.5)
field.assign_celltype(signatures.loc[field.genes], log=log)
seconds = time.perf_counter() - start

found = field.celltype_map[x - x.min(), y - y.min()]
np.save(sys.argv[2], np.where(found < 0, -1, np.array(field.celltypes).astype(int)[found]))
print(json.dumps({"seconds": seconds}))
