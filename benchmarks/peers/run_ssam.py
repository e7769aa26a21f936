"""Time ssam's de novo chain on two cores, with its log normalisation: python run_ssam.py input.npz labels.npy"""

import json
import sys
import time

import numpy as np
import pandas as pd
import ssam

if __name__ == "__main__":
    data = np.load(sys.argv[1])
    molecules = pd.DataFrame({"x": data["x"], "y": data["y"]}, index=pd.Index(data["gene"].astype(str), name="gene"))

    start = time.perf_counter()
    dataset = ssam.SSAMDataset()
    analysis = ssam.SSAMAnalysis(dataset, ncores=2)
    analysis.run_kde(molecules, width=float(data["x"].max()), height=float(data["y"].max()), bandwidth=2.5)
    analysis.set_thresholds(expression_threshold=0.027, norm_threshold=0.04)
    analysis.find_localmax()
    analysis.normalize_vectors()
    analysis.scale_vectors()
    analysis.cluster_vectors()
    analysis.map_celltypes()
    analysis.filter_celltypemaps(min_norm=0.04)
    analysis.bin_celltypemaps(step=10, radius=100)
    analysis.find_domains(n_clusters=15)
    print(json.dumps({"seconds": time.perf_counter() - start}))
