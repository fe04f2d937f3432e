"""Compare the CPU time of the study's 480 template pipelines on dummy25 with running them separately.

    python -m bench.evaluation.study [--cells 50000] [--sample-size 20000] [--alone 20]

A sample of the pipelines is run separately in two ways: as `conclave run` commands, and by the study's code
without shared stages, which excludes startup, reading, writing and the quality scores.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from conclave_gpu.backends import select_backend
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.core.input_settings import InputSettings
from conclave_gpu.evaluation.datasets import open_study_dataset
from conclave_gpu.evaluation.grid import PipelineGrid, PipelineScorer
from conclave_gpu.evaluation.simulation import write_simulated_table


def time_pipelines(backend, n_cells, grid, pipelines):
    labeled_cells = open_study_dataset(backend, ["dummy25"], InputSettings(), n_cells=n_cells).get_cells(
        0.1, 0
    )
    start = time.process_time()
    scores = dict(PipelineScorer(labeled_cells, grid, 0, n_cells).score_pipelines(pipelines))
    return time.process_time() - start, scores


def time_command(pipeline, n_cells, sample_size):
    options = pipeline._asdict()
    options |= {"methods": options.pop("voters").replace("+", ","), "sample-size": sample_size, "threads": 1}
    with tempfile.TemporaryDirectory() as directory:
        write_simulated_table(cells_path := Path(directory, "cells.parquet"), "dummy25", n_cells, 0.1, 0, 0)
        command = [
            sys.executable,
            "-m",
            "conclave_gpu",
            "run",
            cells_path,
            "--device=cpu",
            "--out",
            f"{directory}/run",
        ]
        start = os.times()
        subprocess.run(
            [*command, *(f"--{name}={value}" for name, value in options.items())],
            check=True,
            capture_output=True,
        )
        end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def sample_pipelines(pipelines, count):
    """Return about `count` random `pipelines`, stratified by voters and classifier, which set the cost."""
    rng, groups = np.random.default_rng(0), {}
    for pipeline in pipelines:
        groups.setdefault((pipeline.voters, pipeline.classify), []).append(pipeline)
    count_per_group = max(1, count // len(groups))
    return [
        group[index]
        for group in groups.values()
        for index in rng.choice(len(group), count_per_group, replace=False)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=50_000)
    parser.add_argument("--sample-size", type=int, default=20_000)
    parser.add_argument("--alone", type=int, default=20, help="pipelines to run separately; a multiple of 20")
    options = parser.parse_args()
    backend = select_backend("cpu", threads=1)
    choices = {"classify": ["neighbours", "forest", "svm", "lda"]}
    grid = PipelineGrid.build(
        Settings.build({"sample_size": options.sample_size}), choices, use_full_grid=True
    )
    sampled_pipelines = sample_pipelines(grid.pipelines, options.alone)
    time_pipelines(backend, 400, grid, grid.pipelines[-20:])  # imports and compilation
    shared_seconds, scores = time_pipelines(backend, options.cells, grid, grid.pipelines)
    separate_runs = [
        time_pipelines(backend, options.cells, grid, [pipeline]) for pipeline in sampled_pipelines
    ]
    assert all(separate_scores.items() <= scores.items() for _, separate_scores in separate_runs), (
        "scores differ between shared and separate runs"
    )
    command_seconds = [
        time_command(pipeline, options.cells, options.sample_size) for pipeline in sampled_pipelines
    ]
    print(f"{len(grid.pipelines)} pipelines, {options.cells:,} cells, {options.sample_size:,} clustered")
    print(
        f"together: {shared_seconds:.0f} s. "
        f"One by one, from {len(sampled_pipelines)} of them (target: ratio under 0.33):"
    )
    for description, durations in {
        "as commands": command_seconds,
        "by the study's code": [seconds for seconds, _ in separate_runs],
    }.items():
        estimated_seconds = np.mean(durations) * len(grid.pipelines)
        print(f"  {description}: {estimated_seconds:.0f} s, ratio {shared_seconds / estimated_seconds:.2f}")


if __name__ == "__main__":
    main()
