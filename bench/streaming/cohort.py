"""`conclave run` and `conclave flowsom` on a simulated cohort: time, I/O floor, peak memory and accuracy.

The I/O floor is the time that a library takes to read every input file, plus `pyarrow.parquet.write_table`
of the result. The cohort of Tao et al. is `--cells 126873075 --markers 39 --files 779` (21 GB on disk).
Other options, such as `--workers 2` or `--device cuda`, are passed to both commands. Two runs with the same
digest wrote the same bytes to cells.parquet.
"""

import argparse
import hashlib
import json
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq

from bench.streaming.cohort_data import FCS_COFACTOR, TYPE_COUNT, CohortShape, compute_accuracy, create_cohort
from bench.timing import measure_best_time, measure_command
from conclave_gpu.core.cpus import get_usable_cpu_count

READERS = {"parquet": pq.read_table, "csv": pyarrow.csv.read_csv, "fcs": np.fromfile}
MAX_GROUPS_IN_MEMORY = 200


def measure_io_floor(input_directory, file_format, cells_path):
    """Return the seconds to read the input and to write the result. A large result is written in chunks."""
    paths = sorted(input_directory.iterdir())
    READERS[file_format](paths[0])  # the first call also imports and starts threads
    start = time.perf_counter()
    for path in paths:
        READERS[file_format](path)
    read_seconds, write_seconds = time.perf_counter() - start, 0
    result, copy_path = pq.ParquetFile(cells_path), cells_path.with_name("copy.parquet")
    for first_group in range(0, result.num_row_groups, MAX_GROUPS_IN_MEMORY):
        table = result.read_row_groups(
            range(first_group, min(first_group + MAX_GROUPS_IN_MEMORY, result.num_row_groups))
        )
        write_seconds += measure_best_time(2, lambda table=table: pq.write_table(table, copy_path))[0]
        copy_path.unlink()
    return read_seconds, write_seconds


def compute_digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--markers", type=int, default=25)
    parser.add_argument("--files", type=int, default=1)
    parser.add_argument("--format", choices=READERS, default="parquet")
    parser.add_argument("--row-group", type=int, default=1 << 20, help="rows; the default is Arrow's")
    parser.add_argument("--no-positions", action="store_true", help="as in cytometry")
    parser.add_argument("--keep", type=Path, help="cache directory for the simulated input")
    parser.add_argument("--commands", default="run,flowsom")
    parser.add_argument("--time-only", action="store_true", help="skip the floor and the accuracy")
    return parser.parse_known_args()


def main():
    options, command_options = parse_arguments()
    shape = CohortShape(
        options.cells, options.markers, options.files, options.row_group, not options.no_positions
    )
    command_options += ["--cofactor", FCS_COFACTOR] if options.format == "fcs" else ["--transform", "none"]
    # Arrays are handled in other processes, since a child's peak memory includes its parent's.
    with tempfile.TemporaryDirectory() as temporary_directory:
        parent_directory = options.keep or Path(temporary_directory)
        with ProcessPoolExecutor(get_usable_cpu_count()) as pool:
            input_directory = create_cohort(parent_directory, shape, options.format, pool)
        print(
            f"{options.cells:,} cells × {options.markers} markers, {options.format} files: {options.files}",
            flush=True,
        )
        for command in filter(None, options.commands.split(",")):
            output_directory = Path(temporary_directory, command)
            arguments = [command, input_directory, "--out", output_directory, *command_options]
            arguments += ["--metaclusters", TYPE_COUNT] if command == "flowsom" else []
            cost = measure_command("-m", "conclave_gpu", *arguments)
            print(f"{command}: {cost.seconds:.1f} s, {cost.megabytes:.0f} MB", flush=True)
            if command == "run":
                stages = json.loads((output_directory / "run.json").read_text())["stages"]
                print("  " + ", ".join(f"{name} {stage['seconds']:.1f}" for name, stage in stages.items()))
            cells_path = output_directory / "cells.parquet"
            print(f"  digest {compute_digest(cells_path)}", flush=True)
            if not options.time_only:
                column = "metacluster" if command == "flowsom" else "cell_type"
                with ProcessPoolExecutor(1) as pool:
                    io_seconds = pool.submit(
                        measure_io_floor, input_directory, options.format, cells_path
                    ).result()
                    accuracy = pool.submit(
                        compute_accuracy, parent_directory / shape.name, cells_path, column
                    ).result()
                print(
                    f"  {cost.seconds / sum(io_seconds):.1f}× the floor",
                    "(read {:.1f} s, write {:.1f} s)".format(*io_seconds),
                )
                print("  purity {:.4f}, ARI {:.4f}".format(*accuracy), flush=True)
            shutil.rmtree(output_directory)


if __name__ == "__main__":
    main()
