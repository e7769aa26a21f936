"""Small files laid out as instruments write them."""

import h5py
import numpy as np
import shapely
import zarr


def write_gef(path, spots, *, corner=(0, 0), is_old=False, level=1):
    """Of x, y, gene and count. Each gene has one run of rows."""
    spots = spots.sort_values("gene", kind="stable")
    sizes = spots.groupby("gene").size()
    rows = np.rec.fromarrays([spots["x"], spots["y"], spots["count"]], [("x", "u4"), ("y", "u4"), ("count", "u1")])
    names = {"gene": sizes.index} if is_old else {"geneID": "ENS" + sizes.index, "geneName": sizes.index}
    fields = [*((name, "S64") for name in names), ("offset", "u4"), ("count", "u4")]
    with h5py.File(path, "w") as file:
        group = file.create_group(f"geneExp/bin{level}")
        group["gene"] = np.rec.fromarrays([*map(list, names.values()), sizes.cumsum() - sizes, sizes], fields)
        group["expression"] = rows
        group["expression"].attrs.update(minX=[corner[0]], minY=[corner[1]], resolution=[500])


def write_merscope_cells(path, outlines):
    """Each cell in two planes, the second of which is empty for the first cell."""
    with h5py.File(path, "w") as file:
        for row, (name, outline) in enumerate(outlines.items()):
            cell = file.create_group(f"featuredata/{name}")
            cell["z_coordinates"] = [0.0, 1.5]
            cell.create_group("zIndex_1")
            for plane in range(1 + bool(row)):
                cell[f"zIndex_{plane}/p_0/coordinates"] = shapely.get_coordinates(outline)[None]


def write_xenium_masks(path, cells, nuclei, nucleus_cells, pixel=0.25):
    """As since version 2.0. Cell i has the id 16 i + 1."""
    with zarr.storage.ZipStore(path, mode="w") as store:
        group, n = zarr.create_group(store, zarr_format=2), int(cells.max())
        arrays = {
            "masks/0": nuclei,
            "masks/1": cells,
            "masks/homogeneous_transform": np.diag(np.float32([1 / pixel, 1 / pixel, 1, 1])),
            "cell_id": np.column_stack([16 * np.arange(n) + 1, np.ones(n)]).astype(np.uint32),
            "polygon_sets/0/cell_index": nucleus_cells,
            "polygon_sets/1/cell_index": np.arange(n),
        }
        for name, values in arrays.items():
            group.create_array(name, data=values)
