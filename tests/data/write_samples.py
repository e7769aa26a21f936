"""Write the archive of a store with two samples and labelled cells, in the format of the spotfield that runs this."""

import shutil
import tempfile
from pathlib import Path

import spatialdata as sd

import spotfield as sf

SAMPLES = "a", "b"
sdata = sd.SpatialData()
for name, seed in zip(SAMPLES, (0, 1), strict=True):
    tissue = sf.datasets.simulate(size=90, n_genes=16, n_types=3, n_layers=2, rare_share=0.3, density=0.7)
    frame = tissue["transcripts"].compute().sample(frac=0.9, random_state=seed).reset_index(drop=True)
    frame = frame[["x", "y", "gene"]].round(1).assign(transcript_id=frame.index, qv=40)
    frame.attrs = {}
    sdata[f"points_{name}"] = sd.models.PointsModel.parse(frame, feature_key="gene")
    sdata[f"nuclei_{name}"] = sd.models.ShapesModel.parse(tissue["nucleus_boundaries"].iloc[seed::].copy())
sf.tl.ssam(sdata, samples={name: f"points_{name}" for name in SAMPLES}, pixel_size=2, radius=25, n_domains=2)
for name in SAMPLES:
    del sdata[f"{name}_vector_field"]
    sf.tl.sparcle(sdata, points_key=f"points_{name}", cells_key=f"nuclei_{name}", key_added=f"{name}_sparcle")
    sf.tl.label_cells(sdata, table_key=f"{name}_sparcle_table", labels_key=f"{name}_cell_types")
if hasattr(sf.tl, "decontaminate"):
    tables, keys = ([f"{name}_{ending}" for name in SAMPLES] for ending in ("sparcle_table", "decontaminated"))
    sf.tl.decontaminate(sdata, table_key=tables, key_added=keys)
with tempfile.TemporaryDirectory() as folder:
    sf.io.save(sdata, Path(folder) / "slide.zarr")
    version = sdata.attrs["spotfield"]["format_version"]
    shutil.make_archive(Path(__file__).with_name(f"format_{version}_samples"), "gztar", folder, "slide.zarr")
