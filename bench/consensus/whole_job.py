"""Compare `conclave run`, including its report, with the library baseline, and measure startup time."""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.metrics import adjusted_rand_score

from bench.timing import measure_command

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "conclave_gpu"
RUN_IMPORTS = "jinja2, numba, numpy, pyarrow.compute, pyarrow.parquet, typer, yaml"
OTHER_IMPORTS = (
    "charset_normalizer, clevercsv, flowio, matplotlib.figure, openpyxl, pandas, rich.progress, sklearn.base"
)


def write_simulated_cohort(path, n_cells, n_samples):
    """Write a cohort to `path` in a subprocess, since a child inherits its parent's peak memory."""
    imports = "from conclave_gpu.evaluation.tissue import *; from pyarrow.parquet import write_table"
    measure_command(
        "-c",
        f"{imports}; write_table(simulate_tissue_cohort({n_cells}, {n_samples}, seed=11), {str(path)!r})",
    )
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=200_000)
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument(
        "--no-baseline",
        action="store_true",
        help="skip the baseline, which takes minutes and needs the bench extra",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        cohort_path = write_simulated_cohort(directory / "cohort.parquet", options.cells, options.samples)

        # Copy the package without its compilation cache, as after installation.
        shutil.copytree(
            PACKAGE_DIRECTORY,
            directory / PACKAGE_DIRECTORY.name,
            ignore=shutil.ignore_patterns("__pycache__"),
        )

        def measure_run(output_name):
            arguments = (
                "-P",
                "-m",
                "conclave_gpu",
                "run",
                cohort_path,
                "--out",
                directory / output_name,
                "--device",
                "cpu",
            )
            return measure_command(
                *arguments, environment={"PYTHONPATH": directory_name, "PYTHONDONTWRITEBYTECODE": ""}
            )

        def compute_ari(output_name):
            truth, predicted = (
                pd.read_parquet(path, columns=["cell_type"])
                for path in (cohort_path, directory / output_name / "cells.parquet")
            )
            return adjusted_rand_score(truth["cell_type"], predicted["cell_type"])

        cold_cost = measure_run("first")
        warm_cost = statistics.median_low(measure_run(f"warm{repeat}") for repeat in range(3))
        help_seconds = [measure_command("-m", "conclave_gpu", "--help").seconds for _ in range(5)]
        print(
            f"--help: {statistics.median(help_seconds):.2f} s; "
            f"first run, compiling: {cold_cost.seconds:.1f} s"
        )
        print(f"conclave run: {warm_cost.seconds:.2f} s (median of 3), {warm_cost.megabytes:.0f} MB")
        for description, modules in (
            ("what a run uses", RUN_IMPORTS),
            ("every dependency", f"{RUN_IMPORTS}, {OTHER_IMPORTS}"),
        ):
            seconds = statistics.median(measure_command("-c", f"import {modules}").seconds for _ in range(3))
            print(
                f"Importing {description}: {seconds:.2f} s; the run takes {warm_cost.seconds / seconds:.2f}×"
            )
        if not options.no_baseline:
            # Warm up the baseline too: its first run compiles for minutes.
            warmup_path = write_simulated_cohort(directory / "small.parquet", 20_000, options.samples)
            measure_command("-m", "bench.consensus.library_baseline", warmup_path, directory / "baseline")
            baseline_cost = measure_command(
                "-m", "bench.consensus.library_baseline", cohort_path, directory / "baseline"
            )
            print(
                f"baseline: {baseline_cost.seconds:.0f} s, {baseline_cost.megabytes:.0f} MB, "
                f"ARI {compute_ari('baseline'):.3f}"
            )
            print(f"ratio: {baseline_cost.seconds / warm_cost.seconds:.1f}×")
        print(f"ARI of our automatic names with the true types: {compute_ari('first'):.3f}")


if __name__ == "__main__":
    main()
