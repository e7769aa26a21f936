"""Space Ranger's folder, after spatialdata-io's reader."""

import json

import h5py
import numpy as np
import pandas as pd
from PIL import Image
from scipy import sparse

MICRONS_PER_PIXEL = 0.27
TURN = np.exp(0.3j)


def in_bins(rows, size):
    """A row for each bin and gene, with its count."""
    keys = [(rows["y"] // size).astype(int).rename("row"), (rows["x"] // size).astype(int).rename("column"), "gene"]
    return rows.assign(count=rows.get("count", 1)).groupby(keys, observed=True)["count"].sum().reset_index()


def to_image(places):
    pixels = (places @ [1, 1j]) * TURN / MICRONS_PER_PIXEL + 9000 + 500j
    return np.column_stack([pixels.real, pixels.imag])


def write_matrix(file, counts, barcodes, genes):
    """`counts` are bins by genes."""
    with h5py.File(file, "w") as root:
        arrays = {"data": counts.data.astype("i4"), "indices": counts.indices, "indptr": counts.indptr}
        arrays |= {"shape": counts.shape[::-1], "barcodes": np.array(barcodes, "S")}
        features = {"name": genes, "id": genes, "feature_type": ["Gene Expression"] * len(genes)}
        features |= {"genome": ["GRCh38"] * len(genes), "_all_tag_keys": ["genome"]}
        arrays |= {f"features/{name}": np.array(values, "S") for name, values in features.items()}
        for name, values in arrays.items():
            root[f"matrix/{name}"] = values


def write_bins(folder, size, counts, rows, columns, genes):
    folder = folder / "binned_outputs" / f"square_{size:03}um"
    (folder / "spatial").mkdir(parents=True)
    barcodes = [f"s_{size:03}um_{row:05}_{column:05}-1" for row, column in zip(rows, columns, strict=True)]
    write_matrix(folder / "filtered_feature_bc_matrix.h5", counts, barcodes, genes)
    x, y = to_image((np.column_stack([columns, rows]) + 0.5) * size).T
    positions = {"barcode": barcodes, "in_tissue": 1, "array_row": rows, "array_col": columns}
    positions = pd.DataFrame({**positions, "pxl_row_in_fullres": y, "pxl_col_in_fullres": x})
    positions[::-1].to_parquet(folder / "spatial" / "tissue_positions.parquet", index=False)
    scales = {"bin_size_um": size, "microns_per_pixel": MICRONS_PER_PIXEL, "spot_diameter_fullres": size / 0.27}
    scales |= {"tissue_hires_scalef": 0.02, "tissue_lowres_scalef": 0.01, "regist_target_img_scalef": 0.02}
    (folder / "spatial" / "scalefactors_json.json").write_text(json.dumps(scales))


def write_space_ranger(folder, bins_by_size):
    """Returns the function from µm on the array to pixels of the image."""
    for size, bins in bins_by_size.items():
        (number, places), (gene, genes) = pd.factorize(bins["row"] * 2**16 + bins["column"]), bins["gene"].factorize()
        counts = sparse.csr_array((bins["count"], (number, gene)))
        write_bins(folder, size, counts, *np.divmod(places.to_numpy(), 2**16), list(genes))
    (folder / "spatial").mkdir()
    for name in "hires", "lowres":
        Image.new("RGB", (300, 200), "pink").save(folder / "spatial" / f"tissue_{name}_image.png")
    with h5py.File(folder / "feature_slice.h5", "w") as root:
        same = np.eye(3).tolist()
        matrices = {"cytassist_colrow_to_spot_colrow": same, "spot_colrow_to_cytassist_colrow": same}
        matrices |= {"microscope_colrow_to_spot_colrow": same, "spot_colrow_to_microscope_colrow": same}
        layout = {"file_format": "1.0"}
        metadata = {"transform_matrices": matrices, "hd_layout_json": json.dumps(layout)}
        root.attrs["metadata_json"] = json.dumps(metadata)
    return to_image
