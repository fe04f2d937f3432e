"""Rerunning an interrupted command gives the same result without recomputing completed steps."""

import json
import os
import signal
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from conclave_gpu.consensus import clustering
from conclave_gpu.consensus.cell_classifier import CellClassifier
from conclave_gpu.consensus.stages import cluster
from conclave_gpu.flowsom import distributed_sweep, job, mapping_task
from conclave_gpu.results import checkpoints
from conclave_gpu.results.lock import lock_output_directory
from tests.streaming.commands import CHUNK_COUNT, FAST_RUN_OPTIONS, assert_same_results, run_cli_with_failure

_random_integer = np.random.default_rng(0).integers
# With a checkpoint after every step, phase 1 writes files 1-20; chunk checkpoints and results follow.
SIGKILL_FILE_NUMBERS = [
    _random_integer(2, 5),
    _random_integer(5, 21),
    _random_integer(23, 31),
    _random_integer(33, 44),
]


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def call_counts(monkeypatch, reference_run):
    """Call counts per expensive step; the key `("stop", step)` sets the call number that sends SIGTERM."""
    counts = Counter()

    def patch_with_counter(owner, name, step):
        original_function = getattr(owner, name)

        def count_and_call(*arguments, **options):
            counts[step] += 1
            if counts["stop", step] == counts[step]:
                os.kill(os.getpid(), signal.SIGTERM)
            return original_function(*arguments, **options)

        monkeypatch.setattr(owner, name, count_and_call)

    patch_with_counter(clustering, "select_subsample", "sample")
    patch_with_counter(cluster, "relabel_by_size", "method")
    patch_with_counter(CellClassifier, "label_batch", "chunk")
    patch_with_counter(job, "fit_flowsom", "training")
    patch_with_counter(mapping_task, "assign_nodes", "mapping")
    patch_with_counter(distributed_sweep, "run_som_sweep", "grid")
    return counts


def count_checkpoints(output_directory, stage):
    return len(list(output_directory.glob(f".checkpoints/{stage}-*/[!.]*.npz")))


@pytest.mark.parametrize(
    "injected_failure",
    [
        *(f"SIGKILL:{file_number}" for file_number in SIGKILL_FILE_NUMBERS),
        f"SIGTERM:{_random_integer(18, 28)}",
        "RLIMIT_FSIZE:70000",
    ],
)
def test_rerun_after_failure_resumes_from_checkpoints(
    conclave, cells_file, reference_run, output_directory, call_counts, injected_failure
):
    command = "run", cells_file, "--out", output_directory, *FAST_RUN_OPTIONS
    process = run_cli_with_failure(injected_failure, *command)
    failure_type, _ = injected_failure.split(":")
    expected_status = {"SIGKILL": -9, "SIGTERM": 143, "RLIMIT_FSIZE": 2}[failure_type]
    assert process.returncode == expected_status, process.stderr
    assert "Traceback" not in process.stderr
    assert ("Free disk space" in process.stderr) == (failure_type == "RLIMIT_FSIZE")
    temporary_files = [*output_directory.rglob(".partial-*"), *output_directory.rglob("*.part")]
    assert bool(temporary_files) == (failure_type == "SIGKILL")
    saved_stage_count = count_checkpoints(output_directory, "clustering")
    saved_chunk_count = count_checkpoints(output_directory, "labelling")
    if failure_type == "SIGTERM":  # a single checkpoint file, written on exit
        saved_stage_count, saved_chunk_count = 4, CHUNK_COUNT * saved_chunk_count
    assert saved_stage_count
    conclave(*command)
    assert_same_results(output_directory, reference_run)
    assert call_counts["sample"] == 0
    assert call_counts["method"] == 4 - saved_stage_count
    assert call_counts["chunk"] == CHUNK_COUNT - saved_chunk_count


def run_until_sigterm(conclave, call_counts, step, call_number, *command):
    call_counts["stop", step] = call_number
    assert "Stopped by SIGTERM" in conclave(*command, "--threads", 1, status=143).output
    call_counts.clear()


@pytest.mark.parametrize(
    ("step", "call_number", "expected_remaining"), [("method", 3, (1, 12)), ("chunk", 7, (0, 6))]
)
def test_sigterm_checkpoints_completed_steps(
    conclave, cells_file, reference_run, output_directory, call_counts, step, call_number, expected_remaining
):
    command = "run", cells_file, "--out", output_directory, *FAST_RUN_OPTIONS
    run_until_sigterm(conclave, call_counts, step, call_number, *command)
    conclave(*command)
    assert (call_counts["sample"], call_counts["method"], call_counts["chunk"]) == (0, *expected_remaining)
    assert_same_results(output_directory, reference_run)


def test_corrupt_checkpoint_is_recomputed(conclave, cells_file, reference_run, output_directory, call_counts):
    command = "run", cells_file, "--out", output_directory, *FAST_RUN_OPTIONS
    run_until_sigterm(conclave, call_counts, "chunk", 7, *command)
    (path,) = output_directory.glob(".checkpoints/labelling-*/*.npz")
    content = bytearray(path.read_bytes())
    content[400] ^= 1
    path.write_bytes(content)
    conclave(*command)
    assert call_counts["chunk"] == 7
    assert_same_results(output_directory, reference_run)


@pytest.mark.parametrize("change", ["names", "settings", "input"])
def test_stale_checkpoints_are_ignored(conclave, cells_file, output_directory, call_counts, tmp_path, change):
    (table := pd.read_parquet(cells_file)).to_parquet(path := tmp_path / "cells.parquet")
    command = ["run", path, "--out", output_directory, *FAST_RUN_OPTIONS]
    run_until_sigterm(
        conclave, call_counts, *(("chunk", 7) if change == "names" else ("method", 3)), *command
    )
    if change == "names":
        for annotation_path in output_directory.glob("annotations/annotation_template_*"):
            rows = pd.read_csv(annotation_path)
            rows.assign(annotation="Type " + (rows["cluster_id"] % 3).astype(str)).to_csv(
                annotation_path, index=False
            )
    elif change == "input":
        table[::-1].to_parquet(path)
    conclave(*command, *["--seed", 1] * (change == "settings"))
    assert call_counts["chunk"] >= CHUNK_COUNT
    assert call_counts["method"] == (0 if change == "names" else 3)
    assert not (output_directory / checkpoints.CHECKPOINT_DIRECTORY_NAME).exists()


def test_short_run_writes_no_checkpoint(conclave, cells_file, output_directory, monkeypatch):
    monkeypatch.setattr(checkpoints, "FLUSH_INTERVAL_SECONDS", 1e9)
    monkeypatch.setattr(checkpoints, "write_atomically", None)
    conclave("run", cells_file, "--out", output_directory, *FAST_RUN_OPTIONS, "--no-report")
    assert json.loads((output_directory / "run.json").read_text())["state"] == "labelled"


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_flowsom_resumes_from_checkpointed_model(
    conclave, cells_file, output_directory, call_counts, tmp_path, is_corrupt
):
    command = "flowsom", cells_file, "--grid", "4x4", "--rlen", 5, "--plots", "none", "--out"
    run_until_sigterm(conclave, call_counts, "mapping", 4, *command, output_directory)
    if is_corrupt:
        next(output_directory.glob(".checkpoints/*/model.json")).write_bytes(b"")
    conclave(*command, output_directory)
    assert call_counts["training"] == is_corrupt
    conclave(*command, tmp_path / "uninterrupted")
    assert_same_results(output_directory, tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    ("changed_options", "expected_grid_count"), [((), 1), (("--seed", 1), 3), (("--scale",), 3)]
)
def test_tune_resumes_from_checkpointed_grids(
    conclave, cells_file, output_directory, call_counts, tmp_path, changed_options, expected_grid_count
):
    sweep_options = "--grid", "2x2,3x3,4x4", "--rlen", "1,2", "--repeats", 2, "--cells", 300
    command = "tune", cells_file, *sweep_options, "--plots", "none", "--out"
    run_until_sigterm(conclave, call_counts, "grid", 3, *command, output_directory)
    conclave(*command, output_directory, *changed_options)
    assert call_counts["grid"] == expected_grid_count
    conclave(*command, tmp_path / "uninterrupted", *changed_options)
    assert_same_results(output_directory, tmp_path / "uninterrupted")


def test_locked_output_directory_rejects_other_commands(
    conclave, cells_file, reference_run, output_directory
):
    with lock_output_directory(output_directory, "run.json"):
        for command in "run", "cluster", "flowsom", "tune":
            assert (
                "Another conclave command"
                in conclave(command, cells_file, "--out", output_directory, status=2).output
            )
        assert (
            "Another"
            in conclave("apply", reference_run, cells_file, "--out", output_directory, status=2).output
        )
    assert not output_directory.exists()
    with lock_output_directory(reference_run, "run.json"):
        for command in "label", "annotate", "report":
            assert "Another conclave command" in conclave(command, reference_run, status=2).output
