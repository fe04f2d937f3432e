"""Compare read times with each format's library: `python -m bench.io.reading [--megabytes 1000]`.

Each read runs in a new process, on a file in the page cache; imports are not timed. conclave_gpu's time
includes detecting the markers, building the float32 matrix and, for FCS, compensation, which FlowIO does
not do. No transform is applied.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import flowio
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.io.file_source import open_files
from conclave_gpu.io.writers.fcs import FcsWriter

MARKERS = [f"CD{number}" for number in range(1, 40)]
CSV_BYTES_PER_CELL = 400
CHUNK_ROWS = 1 << 17


class ReadCost(NamedTuple):
    n_cells: float
    seconds: float
    cpu_seconds: float
    megabytes: float


def write_inputs(directory, n_cells):
    rng = np.random.default_rng(0)
    values = rng.lognormal(3, 2, (len(MARKERS) + 2, min(n_cells, CHUNK_ROWS))).astype(np.float32)
    table = pa.table(dict(zip([*MARKERS, "x", "y"], values, strict=True)))
    table = table.append_column("sample", pa.array([f"s{row >> 13}" for row in range(len(table))]))
    repeat_count = max(1, round(n_cells / len(table)))
    spillover = np.eye(len(MARKERS)) + 0.01 * np.eye(len(MARKERS), k=1)
    keywords = {"$SPILLOVER": ",".join(map(str, [len(MARKERS), *MARKERS, *spillover.ravel()]))}
    with (
        pyarrow.csv.CSVWriter(directory / "cells.csv", table.schema) as csv_writer,
        pq.ParquetWriter(directory / "cells.parquet", table.schema) as parquet_writer,
        FcsWriter(directory / "cells.fcs", MARKERS, MARKERS, keywords) as fcs_writer,
    ):
        for _ in range(repeat_count):
            csv_writer.write(table)
            parquet_writer.write(table)
            fcs_writer.write(values[: len(MARKERS)].T)


def read_with_conclave(path):
    return sum(
        len(chunk.values) for chunk in open_files([path], InputSettings(transform="none")).iter_chunks()
    )


def read_with_baseline(path):
    if path.suffix == ".fcs":
        return len(flowio.FlowData(path).as_array())
    return len(pyarrow.csv.read_csv(path) if path.suffix == ".csv" else pq.read_table(path))


def measure_read(read, path):
    """Return the values of `ReadCost` for `read(path)`."""
    import charset_normalizer  # noqa: F401
    import pyarrow.dataset  # noqa: F401

    start, cpu_start = time.perf_counter(), time.process_time()
    n_cells = read(path)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak_kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return n_cells, seconds, cpu_seconds, int(peak_kilobytes) / 1024


def measure_min_cost(repeat_count, read, path):
    """Return the minimum of each `ReadCost` field over `repeat_count` reads, each in a new process."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        costs = [pool.submit(measure_read, read, path).result() for _ in range(repeat_count)]
    return ReadCost(*np.min(costs, axis=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="size of the CSV file")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), options.megabytes * 1_000_000 // CSV_BYTES_PER_CELL)
        print("| Format | MB | Library, s | Ours, s | Ratio (target) | Of CPU time | Peak MB, both |")
        print("|---|---|---|---|---|---|---|")
        for suffix, target_ratio in ("csv", 1.3), ("parquet", 1.5), ("fcs", 1.5):
            path = Path(directory) / f"cells.{suffix}"
            baseline_cost, cost = (
                measure_min_cost(options.repeats, read, path)
                for read in (read_with_baseline, read_with_conclave)
            )
            assert baseline_cost.n_cells == cost.n_cells
            print(
                f"| {suffix} | {path.stat().st_size / 1e6:.0f} | {baseline_cost.seconds:.2f} "
                f"| {cost.seconds:.2f} | {cost.seconds / baseline_cost.seconds:.2f} ({target_ratio}) "
                f"| {cost.cpu_seconds / baseline_cost.cpu_seconds:.2f} "
                f"| {baseline_cost.megabytes:.0f} / {cost.megabytes:.0f} |"
            )


if __name__ == "__main__":
    main()
