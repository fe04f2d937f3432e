"""Measure the CPU time and peak memory of `conclave features`.

    python -m bench.spatial.features [--cells 100000 1000000 10000000]

Each field has 2,000 cells of 22 types in 8 broad types, with 18 markers, cell areas and 4 compartments.
Each run is a new process with compiled code cached. It includes starting Python, reading Parquet and
writing every table.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from conclave_gpu.spatial.cohort import TUMOR_COMPARTMENTS

SUBTYPE_COUNTS = (3, 4, 5, 4, 2, 2, 1, 1)
BROAD_TYPE_INDICES = np.repeat(np.arange(len(SUBTYPE_COUNTS)), SUBTYPE_COUNTS)
N_MARKERS = 18
CELL_SPACING = 23


def simulate_field(field_index, n_cells):
    rng = np.random.default_rng(field_index)
    side_length = CELL_SPACING * n_cells**0.5
    x, y = rng.uniform(0, side_length, (2, n_cells))
    regions = np.digitize(np.hypot(x, y) / side_length, [0.5, 0.7, 0.9])
    cumulative_fractions = rng.dirichlet(np.ones(len(BROAD_TYPE_INDICES)), len(TUMOR_COMPARTMENTS)).cumsum(
        axis=1
    )
    types = (cumulative_fractions[regions, :-1] < rng.random((n_cells, 1))).sum(axis=1)
    markers = rng.gamma(1, rng.uniform(0.7, 1.4, (N_MARKERS, 1)), (N_MARKERS, n_cells)).astype(np.float32)
    return pa.table(
        {f"CD{index + 1}": values for index, values in enumerate(markers)}
        | {
            "fov": np.full(n_cells, f"fov{field_index}"),
            "x": x,
            "y": y,
            "area": rng.uniform(100, 500, n_cells),
        }
        | {"cell_cluster": np.char.add("type", types.astype(str))}
        | {"cell_cluster_broad": np.char.add("broad", BROAD_TYPE_INDICES[types].astype(str))}
        | {"compartment": np.array(TUMOR_COMPARTMENTS)[regions]}
    )


def write_cohort(path, n_cells, field_size):
    with pq.ParquetWriter(path, simulate_field(0, 10).schema) as writer:
        for field_index in range(n_cells // field_size):
            writer.write_table(simulate_field(field_index, field_size))


def measure_cpu_cost(*arguments):
    """Return the CPU seconds and peak MB of `conclave ARGUMENTS`."""
    command = [sys.executable, "-m", "conclave_gpu", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    stderr = process.stderr.read()
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(stderr.decode()[-3000:])
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--field-size", type=int, default=2000)
    parser.add_argument("--presets", nargs="+", default=["protocol"], choices=["protocol", "spacecat"])
    options = parser.parse_args()
    print(
        "| Cells | Fields | Preset | Features | CPU s | µs a cell | Peak MB |\n|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as directory:
        cells_path, output_directory = Path(directory) / "cells.parquet", Path(directory) / "features"
        write_cohort(cells_path, 4000, 2000)
        measure_cpu_cost("features", cells_path, "--out", output_directory)  # triggers compilation
        for n_cells in options.cells:
            write_cohort(cells_path, n_cells, options.field_size)
            for preset in options.presets:
                seconds, megabytes = measure_cpu_cost(
                    "features", cells_path, "--out", output_directory, "--preset", preset
                )
                n_features = len(np.load(output_directory / "raw_values.npz")["values"])
                print(
                    f"| {n_cells:,} | {n_cells // options.field_size:,} | {preset} | {n_features:,} "
                    f"| {seconds:.1f} | {1e6 * seconds / n_cells:.0f} | {megabytes:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
