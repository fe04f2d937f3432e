"""Dask workers give the same results as a single process. Each test starts its cluster on loopback."""

import copy
import os
import shutil
import signal
import socket

import pandas as pd
import pytest

from conclave_gpu.backends import open_backend_with_workers
from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.backends.distributed import batch_sums
from conclave_gpu.backends.tasks import map_tasks
from conclave_gpu.consensus import calibration
from conclave_gpu.consensus.cell_classifier import CellClassifier
from conclave_gpu.consensus.qc.agreement_tables import AgreementTableBuilder
from conclave_gpu.flowsom import mapping_task
from conclave_gpu.io.file_source import FileSource
from tests.streaming.commands import FAST_RUN_OPTIONS, PARTITION_COUNT, assert_same_results
from tests.streaming.inputs import make_tissue_with_artifact, split_small_files, write_input

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")
SMALL_SOM_OPTIONS = "--grid", "4x4", "--rlen", 5, "--plots", "none", "--device", "cpu"


def test_run_gives_same_results_after_worker_is_killed(
    conclave, cells_file, reference_run, tmp_path, monkeypatch
):
    original_add, observed, current_process = AgreementTableBuilder.add, {}, psutil.Process()
    initial_children = set(current_process.children())

    def add_and_kill(explanation, chunk):
        if chunk.rows.start == 0:
            client = explanation._labeling.cohort.backend.workers.client
            observed["workers"] = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
            sockets = [
                connection
                for process in (current_process, *observed["workers"])
                for connection in process.net_connections()
            ]
            observed["hosts"] = {
                connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN
            }
            observed["sigint_handlers"] = set(client.run(signal.getsignal, signal.SIGINT).values())
            os.kill(observed["workers"][0].pid, signal.SIGKILL)
        return original_add(explanation, chunk)

    monkeypatch.setattr(AgreementTableBuilder, "add", add_and_kill)
    monkeypatch.setattr(CellClassifier, "label_batch", None)  # only workers may classify
    monkeypatch.setattr(FileSource, "read_partition", None)  # only workers may decode
    conclave(
        "run", cells_file, "--out", output_directory := tmp_path / "run", *FAST_RUN_OPTIONS, "--workers", 2
    )
    assert_same_results(output_directory, reference_run)
    assert len(observed["workers"]) == 2
    assert observed["hosts"] == {"127.0.0.1"}
    assert observed["sigint_handlers"] == {signal.SIG_IGN}
    assert all(
        "resource_tracker" in " ".join(child.cmdline())
        for child in set(current_process.children()) - initial_children
    )


def test_flowsom_gives_same_results_after_worker_is_killed(conclave, cells_file, tmp_path, monkeypatch):
    command = "flowsom", cells_file, *SMALL_SOM_OPTIONS, "--out"
    conclave(*command, tmp_path / "local")
    move_codes, updates = CpuBackend.update_codes, []

    def move_and_kill(backend, *arguments):
        updates.append(1)
        if len(updates) == 20:
            *_, last_pid = backend.workers.client.run(os.getpid).values()
            os.kill(last_pid, signal.SIGKILL)
        if len(updates) == 30:  # compute the remaining updates locally
            monkeypatch.setattr(batch_sums, "MIN_FLOPS_TO_DISTRIBUTE", 10**9)
            monkeypatch.setattr(CpuBackend, "compute_code_sums", code_sums)
        return move_codes(backend, *arguments)

    code_sums = CpuBackend.compute_code_sums
    monkeypatch.setattr(batch_sums, "MIN_FLOPS_TO_DISTRIBUTE", 1)
    monkeypatch.setattr(CpuBackend, "update_codes", move_and_kill)
    monkeypatch.setattr(CpuBackend, "compute_code_sums", None)  # only workers may compute sums
    monkeypatch.setattr(mapping_task, "assign_nodes", None)
    conclave(*command, tmp_path / "distributed", "--workers", 2)
    assert_same_results(tmp_path / "distributed", tmp_path / "local")


def start_in_process_cluster(tmp_path, n_threads):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    options |= {"scheduler_kwargs": {"dashboard": False}, "local_directory": str(tmp_path / "dask")}
    return distributed.LocalCluster(n_workers=1, threads_per_worker=n_threads, processes=False, **options)


@pytest.fixture
def cluster(tmp_path):
    with start_in_process_cluster(tmp_path, n_threads=2) as local_cluster:
        yield local_cluster


def test_existing_cluster_is_used_and_left_running(conclave, cells_file, reference_run, tmp_path, cluster):
    address = cluster.scheduler_address
    conclave(
        "run",
        cells_file,
        "--out",
        output_directory := tmp_path / "run",
        *FAST_RUN_OPTIONS,
        "--scheduler",
        address,
    )
    assert cluster.workers[0].state.executed_count > 2 * PARTITION_COUNT
    assert cluster.status.name == "running"
    assert_same_results(output_directory, reference_run)


@pytest.mark.parametrize("limit", ["MIN_FLOPS_TO_DISTRIBUTE", "MAX_BROADCAST_BYTES"])
def test_small_updates_and_oversized_subsamples_are_not_distributed(
    conclave, cells_file, tmp_path, cluster, monkeypatch, limit
):
    if limit == "MAX_BROADCAST_BYTES":
        monkeypatch.setattr(batch_sums, "MIN_FLOPS_TO_DISTRIBUTE", 1)
        monkeypatch.setattr(batch_sums, limit, 1000)
    conclave(
        "flowsom",
        cells_file,
        *SMALL_SOM_OPTIONS,
        "--out",
        tmp_path / "out",
        "--scheduler",
        cluster.scheduler_address,
    )
    assert cluster.workers[0].state.executed_count == 2 * (1 + PARTITION_COUNT)  # the two passes


@pytest.mark.parametrize("method", ["aligned", "zscore"])
def test_statistics_of_new_samples_are_distributed(
    conclave, cells_file, tmp_path, cluster, monkeypatch, method
):
    options = *FAST_RUN_OPTIONS, "--set", f"normalize={method}", "--no-report"
    conclave("run", cells_file, "--out", run := tmp_path / "run", *options)
    table = pd.read_parquet(cells_file)
    table = table.assign(sample=(table.index // 100).astype(str))  # two of them have no values
    table.to_parquet(new_file := tmp_path / "new.parquet")
    command = "apply", run, new_file, "--device", "cpu", "--no-report", "--out"
    conclave(*command, tmp_path / "local")
    backends = []
    monkeypatch.setattr(
        calibration, "map_tasks", lambda *arguments: backends.append(arguments[0]) or map_tasks(*arguments)
    )
    conclave(*command, tmp_path / "distributed", "--scheduler", cluster.scheduler_address)
    assert [bool(backend.workers) for backend in backends] == [True]
    assert_same_results(tmp_path / "distributed", tmp_path / "local")


@pytest.mark.parametrize("rlen_options", [("--rlen", "1,3"), ()], ids=["explicit rlen", "automatic rlen"])
def test_distributed_sweep_equals_local_sweep(conclave, cells_file, tmp_path, cluster, rlen_options):
    sweep_options = (
        "--grid",
        "3x3,4x4",
        "--alpha",
        "0.05,0.01",
        "--alpha",
        "0.1,0.05",
        "--repeats",
        2,
        *rlen_options,
    )
    command = (
        "tune",
        cells_file,
        *sweep_options,
        "--cells",
        500,
        "--plots",
        "none",
        "--device",
        "cpu",
        "--out",
    )
    conclave(*command, tmp_path / "local")
    conclave(*command, tmp_path / "distributed", "--scheduler", cluster.scheduler_address)
    assert cluster.workers[0].state.executed_count > 4
    assert_same_results(tmp_path / "distributed", tmp_path / "local")


@pytest.mark.parametrize("layout", ["row groups", "one row group", "csv", "csv.gz", "csv files", "fcs"])
def test_workers_give_same_results_for_every_layout(conclave, tmp_path, cluster, monkeypatch, layout):
    split_small_files(monkeypatch, layout)
    input_directory = write_input(make_tissue_with_artifact(), tmp_path / "input", layout)
    conclave("run", input_directory, "--out", local_run := tmp_path / "local" / "run", *FAST_RUN_OPTIONS)
    conclave(
        "run",
        input_directory,
        "--out",
        output_directory := tmp_path / "run",
        *FAST_RUN_OPTIONS,
        "--scheduler",
        cluster.scheduler_address,
    )
    assert_same_results(output_directory, local_run)


def test_subclustering_on_workers_gives_same_results(conclave, reference_run, tmp_path, cluster):
    cell_type = pd.read_parquet(reference_run / "cells.parquet")["cell_type"].mode()[0]
    for name, options in ("local", ()), ("distributed", ("--scheduler", cluster.scheduler_address)):
        shutil.copytree(reference_run, run := tmp_path / name / "run")
        conclave("subcluster", run, "--type", cell_type, "--device", "cpu", *options)
    assert_same_results(tmp_path / "distributed" / "run", tmp_path / "local" / "run")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize(
    ("is_present", "expected_cause"), [(False, "No such file"), (True, "it has 3 bytes there")]
)
def test_worker_reports_unreadable_input_file(
    conclave, cells_file, tmp_path, cluster, monkeypatch, suffix, is_present, expected_cause
):
    getattr(pd.read_parquet(cells_file), f"to_{suffix}")(path := tmp_path / f"cells.{suffix}", index=False)
    (worker_path := tmp_path / "mount" / path.name).parent.mkdir()
    if is_present:
        worker_path.write_bytes(b"old")

    def restore_on_other_machine(source, state):
        vars(source).update(copy.deepcopy(state))
        source.plans[0].table.path = worker_path

    monkeypatch.setattr(FileSource, "__setstate__", restore_on_other_machine, raising=False)
    command = (
        "run",
        path,
        "--out",
        tmp_path / "run",
        *FAST_RUN_OPTIONS,
        "--scheduler",
        cluster.scheduler_address,
    )
    output = conclave(*command, status=2).output
    assert f"cannot read {worker_path}: {expected_cause}" in output
    assert "every worker mounts" in output


def test_workers_added_later_receive_tasks(cluster, monkeypatch):
    monkeypatch.setattr("conclave_gpu.backends.distributed.dask.CAPACITY_REFRESH_SECONDS", 0)
    submitted_indices, pending_counts = [], []
    with open_backend_with_workers("cpu", scheduler=cluster.scheduler_address) as backend:
        jobs = ((submitted_indices.append(index), (-index,)) for index in range(30))
        for index, (_, result) in enumerate(map_tasks(backend, lambda _: abs, jobs)):
            assert result == index
            pending_counts.append(len(submitted_indices) - index - 1)
            if not index:
                cluster.scale(2)
                cluster.wait_for_workers(2, timeout=60)
    assert (pending_counts[0], max(pending_counts)) == (4, 8)


def test_scheduler_disconnection_is_reported(conclave, cells_file, tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(AgreementTableBuilder, "add", lambda *_: cluster.close())
    command = (
        "run",
        cells_file,
        "--out",
        tmp_path / "run",
        *FAST_RUN_OPTIONS,
        "--scheduler",
        cluster.scheduler_address,
    )
    assert "The scheduler disconnected" in conclave(*command, status=2).output


def test_unreachable_scheduler_is_reported(conclave, cells_file, tmp_path):
    import dask

    with socket.socket() as bound_socket, dask.config.set({"distributed.comm.timeouts.connect": "300ms"}):
        bound_socket.bind(("127.0.0.1", 0))
        address = "tcp://{}:{}".format(*bound_socket.getsockname())
        command = "run", cells_file, "--out", tmp_path / "run", "--scheduler", address
        assert "Check the address" in conclave(*command, status=2).output
        assert "not both" in conclave(*command, "--workers", 2, status=2).output


def test_missing_dask_error_names_the_extra(conclave, cells_file, tmp_path, monkeypatch):
    monkeypatch.setattr("conclave_gpu.core.extras.find_spec", lambda name: None)
    result = conclave("run", cells_file, "--out", tmp_path / "run", "--workers", 2, status=2)
    assert "the extra dask" in result.output


def test_gpu_workers_give_same_flowsom_results(conclave, cuda, cells_file, tmp_path, monkeypatch):
    command = "flowsom", cells_file, "--grid", "4x4", "--rlen", 1, "--train-cells", 100, "--plots", "none"
    conclave(*command, "--device", "cpu", "--out", tmp_path / "local")
    monkeypatch.setattr(batch_sums, "MIN_FLOPS_TO_DISTRIBUTE", 1)
    with start_in_process_cluster(tmp_path, n_threads=1) as cluster:
        options = "--device", "cuda", "--scheduler", cluster.scheduler_address
        conclave(*command, *options, "--out", tmp_path / "distributed")
        assert cluster.workers[0].state.executed_count > 50
    assert_same_results(tmp_path / "distributed", tmp_path / "local")
