"""Time pciSeq on one input, and print the result as one line of JSON. Run it with pciSeq's own Python:

    python run_pciseq.py input.npz [assignments.npy]

The input holds `x` and `y` in the pixels of `labels` (rows are y, 0 is no cell), `gene` (positions among the genes)
and `profiles` (types by genes, true frequencies). The assignments are each molecule's label, 0 for none.
"""

import json
import logging
import sys
import time

import numpy as np
import pandas as pd
import pciSeq.app
from scipy import sparse


def main(source, target=None):
    data = np.load(source)
    labels, profiles = data["labels"], data["profiles"]
    genes = np.array([f"g{index:05}" for index in range(profiles.shape[1])])
    spots = pd.DataFrame({"Gene": genes[data["gene"]], "x": data["x"], "y": data["y"]})
    # pciSeq expects scRNA-seq means, of which it takes a fifth to be detected.
    depth = len(spots) / len(np.unique(labels[labels > 0])) / 0.2
    means = pd.DataFrame(profiles.T * depth, index=genes, columns=[f"t{index}" for index in range(len(profiles))])
    segmentation = sparse.coo_matrix(labels)

    logging.disable(logging.INFO)
    # It looks for a Redis server whatever its options say.
    pciSeq.app.check_redis_server = lambda: False
    options = {"launch_diagnostics": False, "launch_viewer": False, "save_data": False}
    start = time.perf_counter()
    _, assigned = pciSeq.app.fit(spots=spots, coo=segmentation, scRNAseq=means, opts=options)
    seconds = time.perf_counter() - start
    if target:
        np.save(target, assigned["neighbour"].to_numpy())
    print(json.dumps({"seconds": seconds, "molecules": len(assigned)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
