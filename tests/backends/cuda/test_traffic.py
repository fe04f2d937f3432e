"""Counts of GPU operations: kernel launches, CuPy calls, transfers and synchronizations."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest

from conclave_gpu import SOM, Conclave, PhenoGraph
from conclave_gpu.algorithms import kmeans
from conclave_gpu.algorithms.fixed_point import fit_fixed_point_scaling
from conclave_gpu.algorithms.som.initialization import compute_grid_distances
from conclave_gpu.algorithms.som.trainers import TrainingStage, train_batch
from conclave_gpu.backends.protocol import MapBatch, Metric, StepRanges
from conclave_gpu.consensus import calibration
from conclave_gpu.consensus.labeling_task import PartitionLabeler
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.io import file_source
from conclave_gpu.streaming.memory_budget import MemoryBudget, Residence
from tests.backends.calls import create_maps, create_step_ranges, generate_blobs
from tests.consensus.cohorts import make_tissue_table

SMALL_RUN_OPTIONS = "--sample-size", 300, "--set", "landmarks=100", "--set", "flowsom.rlen=1"


def test_primitives_launch_kernels_without_transfers(cuda, traffic):
    cells, labels = cuda.asarray(generate_blobs(100, 4)), cuda.xp.zeros((100, 2), np.int32)
    maps = MapBatch(*map(cuda.asarray, create_maps(generate_blobs, [9, 4], 4)))
    step_ranges = StepRanges(*map(cuda.asarray, create_step_ranges((0, 50), (0, 9))))
    traffic.clear()
    cuda.compute_code_sums(cells, maps, cells[0], cells[1], Metric.EUCLIDEAN, step_ranges)
    cuda.find_nearest_codes(cells, maps.codes[0], cells[0], Metric.EUCLIDEAN)
    cuda.count_neighbor_votes(cells, cells, labels, 5)
    cuda.count_shared_neighbors(cuda.build_neighbor_graph(cells, 5)[0])
    assert traffic == {"launches": 9}


def test_emulator_counts_array_calls_and_implicit_waits_but_not_views(cuda, traffic):
    values = cuda.asarray(generate_blobs(10, 4))
    traffic.clear()
    values[2:, 1:].T[0].view(np.int32), values.reshape(-1), cuda.asarray(values)
    assert not traffic
    values += 1
    values[values > 0]
    assert traffic == {"array_calls": 3, "waits": 1}


@pytest.mark.parametrize("n_maps", [1, 3])
def test_batch_update_is_three_launches_for_any_map_count(cuda, traffic, n_maps):
    """Count over all updates, to cover every radius and the reinitialization of empty nodes."""
    cells, maps = (
        cuda.asarray(generate_blobs(60, 4)),
        MapBatch(*map(cuda.asarray, create_maps(generate_blobs, [2] * n_maps, 4))),
    )
    stages = [
        TrainingStage(np.uint64(key), 3000, (0.05, 0.01), (2, 0), compute_grid_distances((2, 1)))
        for key in range(n_maps)
    ]
    frame = fit_fixed_point_scaling(cuda, cells)
    traffic.clear()
    train_batch(cuda, cells, maps, stages, Metric.EUCLIDEAN, frame)
    del traffic["uploaded_bytes"], traffic["downloaded_bytes"]
    assert traffic == {"launches": 3 * 150, "array_calls": 2, "uploads": 4, "downloads": 1}


@pytest.mark.parametrize("seed", range(3))
def test_kmeans_synchronizes_once_in_eight_iterations(cpu, cuda, traffic, monkeypatch, seed):
    """The CPU stops while centres still move, so the results match only if the GPU freezes them."""
    monkeypatch.setattr(kmeans, "_TOLERANCE", 1e-3)
    cells = np.random.default_rng(seed).standard_normal((2000, 4), np.float32)
    for backend in cpu, cuda:
        monkeypatch.setattr(backend, "compute_code_sums", mock.Mock(wraps=backend.compute_code_sums))
    expected, _ = kmeans.fit_kmeans(cpu, cells, 8, seed)
    centers, _ = kmeans.fit_kmeans(cuda, cuda.asarray(cells), 8, seed)
    check_count = ceil_div(cpu.compute_code_sums.call_count, 8)
    assert check_count > 1 and cuda.compute_code_sums.call_count == 8 * check_count
    setup_downloads = 4  # the value range, the scaling centre twice, and the candidates for initial centres
    assert traffic["downloads"] + traffic["waits"] == setup_downloads + check_count
    np.testing.assert_array_equal(centers.get(), expected)


@pytest.mark.parametrize("n_lists", [4, 40])
def test_partitioned_search_is_one_launch_per_probe(cuda, traffic, n_lists):
    search = cuda.create_list_search(cuda.asarray(generate_blobs(120, 4)), np.arange(0, 121, 120 // n_lists))
    rows, probes = (
        cuda.asarray(np.arange(120)),
        cuda.asarray(np.arange(360).reshape(-1, 3) % n_lists, np.int32),
    )
    traffic.clear()
    search(rows, probes, 5)
    assert traffic == {"launches": 3, "array_calls": 4}


@pytest.mark.parametrize(
    "model", [SOM(grid=(2, 2), rlen=1), PhenoGraph(n_neighbors=5)], ids=["SOM", "PhenoGraph"]
)
def test_estimator_uploads_cells_once(cuda, traffic, model):
    cells = generate_blobs(400, 100)
    model.fit(cells)
    assert cells.nbytes <= traffic["uploaded_bytes"] < 1.5 * cells.nbytes


@pytest.fixture
def second_pass_traffic(traffic, monkeypatch):
    """The emulator's counts from the start of a labelling's first chunk to the end of its last."""
    counts, label = Counter(), PartitionLabeler.__call__

    def label_and_count(*arguments):
        initial_counts = traffic.copy()
        result = label(*arguments)
        counts.update(traffic - initial_counts)
        return result

    monkeypatch.setattr(PartitionLabeler, "__call__", label_and_count)
    return counts


@pytest.mark.parametrize("residence", list(Residence), ids=lambda residence: residence.value)
def test_second_pass_has_one_upload_and_one_wait_per_chunk(
    conclave, second_pass_traffic, tmp_path, monkeypatch, residence
):
    chunk_rows, chunk_count = 4000, 3
    monkeypatch.setattr(file_source, "CHUNK_ROWS", chunk_rows)
    monkeypatch.setattr(MemoryBudget, "choose_residence", lambda *_: residence)
    table, markers = make_tissue_table(chunk_rows * chunk_count, 2)
    table.to_parquet(path := tmp_path / "cells.parquet")
    conclave("cluster", path, "--out", run := tmp_path / "run", "--device", "cpu", *SMALL_RUN_OPTIONS)
    conclave("annotate", run, "--no-report")
    conclave("label", run, "--device", "cuda", "--threads", 1, "--no-report")
    counts = second_pass_traffic
    assert (counts["uploads"], counts["downloads"], counts["waits"]) == (chunk_count,) * 3
    assert counts["array_calls"] == 0
    assert counts["downloaded_bytes"] <= 20 * len(table)
    value_bytes = 0 if residence is Residence.DEVICE else 4 * len(markers)
    assert counts["uploaded_bytes"] / len(table) == pytest.approx(value_bytes + 8, abs=0.5)


@pytest.mark.parametrize("is_resident", [True, False], ids=["resident", "streamed"])
@pytest.mark.parametrize("command", ["run", "flowsom"])
def test_no_chunk_is_uploaded_twice(conclave, traffic, tmp_path, monkeypatch, command, is_resident):
    """With subsamples of a fixed size, more cells add their own bytes and a few for indices."""
    monkeypatch.setattr(file_source, "CHUNK_ROWS", 1000)
    monkeypatch.setattr(calibration, "_MIN_POOL_CELLS", 600)
    monkeypatch.setattr(calibration, "_CELLS_PER_SAMPLE", 100)
    if not is_resident:
        monkeypatch.setattr(MemoryBudget, "choose_residence", lambda *_: Residence.NONE)
    options = {
        "run": (*SMALL_RUN_OPTIONS, "--no-report"),
        "flowsom": (
            "--grid",
            "3x3",
            "--rlen",
            1,
            "--train-cells",
            300,
            "--plots",
            "none",
            "--metaclusters",
            3,
        ),
    }
    uploaded_bytes = []
    for cell_count in 1000, 9000:
        table, markers = make_tissue_table(cell_count, 2)
        table.to_parquet(path := tmp_path / f"{cell_count}.parquet")
        traffic.clear()
        conclave(command, path, "--out", tmp_path / str(cell_count), "--device", "cuda", *options[command])
        uploaded_bytes.append(traffic["uploaded_bytes"])
    assert 0.9 < (uploaded_bytes[1] - uploaded_bytes[0]) / (8000 * 4 * len(markers)) < 1.4


def test_predict_on_device_arrays_downloads_no_cells_or_labels(cuda, traffic):
    table, markers = make_tissue_table(3000, 2)
    values = table[markers].to_numpy("f4")
    model = Conclave(sample_size=300, settings={"landmarks": 100}, device="cpu").fit(values[:1000])
    expected, cells = model.predict(values), cuda.asarray(values)
    traffic.clear()
    actual = model.set_params(device="cuda").predict(cells)
    assert traffic["launches"] == 1
    assert traffic["downloaded_bytes"] < 100
    np.testing.assert_array_equal(cuda.to_host(actual), expected)
