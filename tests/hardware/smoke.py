"""Check every primitive and one complete `conclave run` on a GPU, against the CPU.

With cold caches, compilation takes most of the time. So each check and each run is a separate process,
and the runs load from the disk caches what the checks have compiled meanwhile.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq

from conclave_gpu.backends import select_backend
from conclave_gpu.core.cpus import get_usable_cpu_count
from conclave_gpu.evaluation.doctor.checks import iter_checks
from conclave_gpu.evaluation.tissue import simulate_tissue_cohort

TIMEOUT_SECONDS = 120
ERROR_LINE_COUNT = 25


def list_checks():
    cpu = select_backend("cpu")
    return [name for name, *_ in iter_checks(cpu, cpu)]


def run_check(name, device):
    """Run the check of `conclave doctor` called `name`; raise `AssertionError` if its result is wrong."""
    cpu = select_backend("cpu")
    backend = cpu if device == "cpu" else select_backend(device)
    checks = {check_name: check for check_name, *_, check in iter_checks(backend, cpu)}
    assert checks[name](), f"{name} gave a wrong result on {backend.description}"


def run_python(*arguments):
    """Return an empty string if the process succeeds, and otherwise the end of its output."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"CONCLAVE_RAPIDS": "0", "OMP_NUM_THREADS": "2"}
    try:
        process = subprocess.run(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        reason, output = f"timeout after {TIMEOUT_SECONDS} s", error.stdout or b""
    else:
        if process.returncode == 0:
            return ""
        reason, output = f"exit status {process.returncode}", process.stdout
    return "\n    ".join([reason, *output.decode(errors="replace").splitlines()[-ERROR_LINE_COUNT:]])


def compare_labels(expected_path, actual_path):
    """Describe the label columns that differ between two `cells.parquet` files; empty if none does."""
    expected, actual = (pq.read_table(path).to_pandas() for path in (expected_path, actual_path))
    if expected.shape != actual.shape:
        return f"expected a table of shape {expected.shape}; got {actual.shape}"
    label_columns = [name for name in expected if name.endswith("_type") or name == "flag"]
    expected, actual = (table[label_columns].astype(object).fillna("") for table in (expected, actual))
    return "; ".join(
        f"{name} differs in {count:,} of {len(expected):,} cells"
        for name, count in (expected != actual).sum().items()
        if count
    )


def compare_runs(device, cell_count):
    """Run `conclave run` on the CPU and on `device` concurrently; return errors or label differences."""
    with TemporaryDirectory(prefix="conclave-") as directory, ThreadPoolExecutor() as pool:
        input_path = Path(directory, "cohort.parquet")
        pq.write_table(simulate_tissue_cohort(cell_count).drop_columns("cell_type"), input_path)
        devices = {Path(directory, "expected"): "cpu", Path(directory, "actual"): device}

        def run_conclave(output_directory):
            options = "--out", output_directory, "--device", devices[output_directory], "--no-report"
            error = run_python("-m", "conclave_gpu", "run", input_path, *options)
            return error and f"--device {devices[output_directory]}: {error}"

        errors = "\n".join(filter(None, pool.map(run_conclave, devices)))
        return errors or compare_labels(*(path / "cells.parquet" for path in devices))


def run_concurrently(tasks, worker_count):
    """Print each task's status as it finishes, and return whether all passed. A task returns its error."""
    start_time, failure_count = time.monotonic(), 0
    with ThreadPoolExecutor(worker_count) as pool:
        names = {pool.submit(task): name for name, task in tasks.items()}
        for future in as_completed(names):
            error = repr(future.exception()) if future.exception() else future.result()
            failure_count += bool(error)
            status = f"FAILED ({error})" if error else "ok"
            print(f"{time.monotonic() - start_time:5.1f} s  {names[future]:<20}{status}", flush=True)
    print(f"{len(tasks) - failure_count} of {len(tasks)} passed.")
    return failure_count == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tests this script")
    parser.add_argument("--cells", type=int, default=40_000, help="number of cells for `conclave run`")
    parser.add_argument("--check", help="run only this check, in this process")
    options = parser.parse_args()
    if options.check:
        run_check(options.check, options.device)
        return 0
    tasks = {"conclave run": partial(compare_runs, options.device, options.cells)} | {
        name: partial(run_python, "-m", __spec__.name, "--device", options.device, "--check", name)
        for name in list_checks()
    }
    return 0 if run_concurrently(tasks, get_usable_cpu_count()) else 1


if __name__ == "__main__":
    sys.exit(main())
