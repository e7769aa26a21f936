"""Peak memory and time of reading a large Xenium-like file and saving it to a store.

python benchmarks/read_and_save.py --rows 100000000 --format parquet
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import spotfield as sf

CHUNK = 500_000


def chunks(n_rows):
    rng = np.random.default_rng(0)
    genes = pa.array([f"Gene{i}" for i in range(5000)])
    cells = pa.array([f"{i:08x}-1" for i in range(500_000)])
    for start in range(0, n_rows, CHUNK):
        yield pa.table(
            {
                "transcript_id": np.arange(start, start + CHUNK, dtype=np.uint64) + 2**48,
                "cell_id": cells.take(rng.integers(0, 2500, CHUNK) + start * 497_500 // n_rows),
                "feature_name": genes.take(rng.integers(0, 5000, CHUNK)),
                **{f"{axis}_location": 7000 * rng.random(CHUNK, np.float32) for axis in "xyz"},
                "qv": np.full(CHUNK, 40, np.float32),
            }
        )


def report(step, started):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{step}: {time.perf_counter() - started:.1f} s, peak so far {peak:.2f} GB")
    return time.perf_counter()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    args = parser.parse_args()
    read, save = sf.io.read_transcripts, sf.io.save
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"transcripts.{args.format}")
        writer = pq.ParquetWriter if args.format == "parquet" else pyarrow.csv.CSVWriter
        with writer(path, next(chunks(CHUNK)).schema) as file:
            for table in chunks(args.rows):
                file.write_table(table)
        started = time.perf_counter()
        sdata = read(path)
        started = report("read_transcripts", started)
        save(sdata, Path(folder, "slide.zarr"))
        started = report("save to a new store", started)
        save(sdata)
        report("save again", started)
