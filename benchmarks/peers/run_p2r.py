"""Run Points2Regions: python run_p2r.py input.npz labels.npy

The input holds `x`, `y`, `gene`, `places` and `settings`, rows of pixel width, smoothing and number of clusters. The
output is the cluster at each place under each setting, -1 for none.
"""

import sys

import numpy as np
from points2regions import Points2Regions
from scipy import ndimage

data = np.load(sys.argv[1])
found = []
for width, smoothing, n_clusters in data["settings"]:
    model = Points2Regions(np.column_stack([data["x"], data["y"]]), data["gene"], width, smoothing)
    image, (scale, shift) = model.fit_predict(int(n_clusters), "pixel")
    # It labels only pixels that hold a molecule, so the others take the nearest one's label.
    distance, nearest = ndimage.distance_transform_edt(image < 0, return_indices=True)
    image = np.where(distance * width <= 10, image[tuple(nearest)], -1)
    column, row = np.floor(data["places"] * scale + shift).astype(int).T
    found.append(image[row.clip(0, image.shape[0] - 1), column.clip(0, image.shape[1] - 1)])
np.save(sys.argv[2], found)
print("{}")
