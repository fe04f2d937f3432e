"""The code paths for large inputs, tested on small inputs with lowered size thresholds."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from conclave_gpu import InputError, PhenoGraph
from conclave_gpu.algorithms import kmeans
from conclave_gpu.algorithms.graph import neighbor_search, phenograph
from conclave_gpu.algorithms.graph.neighbor_search import build_approximate_graph
from conclave_gpu.backends import select_backend
from conclave_gpu.backends.cpu import communities
from tests.backends.cuda import mock_rapids
from tests.backends.cuda.emulator.install import emulate_gpu


def make_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def make_cells(n_cells, n_markers=20, cluster_std=1.0):
    cells, types = make_blobs(n_cells, n_markers, centers=8, cluster_std=cluster_std, random_state=0)
    return cells.astype("f4"), types


def measure_recall(backend, cells, graph, n_queries=600):
    """Return the recall of `graph` against SciPy; assert that it has no self-loops or duplicate edges."""
    order, neighbors = backend.to_host(graph.order), backend.to_host(graph.neighbors)
    assert_array_equal(np.sort(order), np.arange(len(cells)))
    assert neighbors.min() >= 0 and (neighbors != np.arange(len(cells))[:, None]).all()
    assert (np.diff(np.sort(neighbors)) > 0).all()
    rows = np.random.default_rng(1).permutation(len(cells))[:n_queries]
    distances = cdist(cells[order[rows]], cells[order])
    kth_distances = np.partition(distances, neighbors.shape[1])[:, neighbors.shape[1], None]
    return (np.take_along_axis(distances, neighbors[rows], axis=1) <= kth_distances * (1 + 1e-6)).mean()


DATASET_FACTORIES = {
    "separated": lambda: make_cells(12_000)[0],
    "gaussian noise": lambda: make_noise(12_000, 50),
    "half zeros": lambda: make_noise(12_000, 10) * (make_noise(12_000, 1) > 0),
    "few distinct": lambda: np.tile(make_noise(300, 10), (40, 1)),
    "all equal": lambda: np.ones((5_000, 4), np.float32),
    "counts": lambda: np.random.default_rng(0).poisson(0.3, (12_000, 12)).astype("f4"),
    "outliers": lambda: make_noise(12_000, 8) / np.float32(1e-3 + np.abs(make_noise(12_000, 1))),
    "large offset": lambda: make_cells(12_000)[0] + np.float32(1e5),
}


@pytest.mark.parametrize("dataset", DATASET_FACTORIES)
def test_recall_meets_minimum_and_matches_reported_value(cpu, dataset):
    cells = DATASET_FACTORIES[dataset]()
    graph = build_approximate_graph(cpu, cells, 30, 0)
    measured_recall = measure_recall(cpu, cells, graph)
    assert measured_recall >= 0.95
    # Each of the two subsamples has a standard error of about 0.003.
    assert graph.recall == pytest.approx(measured_recall, abs=0.015)


@pytest.mark.parametrize("name", ["mem_pbmc_cytof", "upmc_hnscc_codex", "flowsom_mouse_flow"])
def test_recall_meets_minimum_on_public_datasets(cpu, public_data, name):
    markers = json.loads((public_data / "labelled/datasets.json").read_text())[name]["markers"]
    cells = cpu.asarray(pq.read_table(public_data / f"labelled/{name}.parquet", columns=markers), np.float32)
    assert measure_recall(cpu, cells, build_approximate_graph(cpu, cells, 30, 0)) >= 0.95


def test_list_count_is_reduced_when_max_probe_count_is_insufficient(cpu, monkeypatch):
    monkeypatch.setattr(neighbor_search, "_PROBE_COUNTS", [2, 4, 8])
    cells = make_noise(4_000, 30)
    assert measure_recall(cpu, cells, build_approximate_graph(cpu, cells, 15, 0)) >= 0.95


@given(st.integers(1, 127), st.integers(1, 200), st.integers(1, 40))
def test_small_inputs_give_k_neighbors_per_cell(k, n_extra_cells, n_markers):
    cpu, cells = select_backend("cpu"), make_noise(k + n_extra_cells, n_markers).round()
    assert measure_recall(cpu, cells, build_approximate_graph(cpu, cells, k, 0)) >= 0.95


def test_list_search_is_exact_within_probed_lists(backend):
    cells, list_offsets, k = make_noise(150, 5).round(), np.array([0, 3, 3, 40, 41, 120]), 9
    rows = np.random.default_rng(0).permutation(150)[:100]
    probes = make_noise(100, 5).argsort()[:, :2].astype(np.int32)
    search = backend.create_list_search(backend.asarray(cells), list_offsets)
    neighbors = backend.to_host(search(backend.asarray(rows), backend.asarray(probes), k))
    for row, row_probes, row_neighbors in zip(rows, probes, neighbors, strict=True):
        candidates = [
            cell for probe in row_probes for cell in range(*list_offsets[probe : probe + 2]) if cell != row
        ]
        candidates.sort(key=lambda cell: (((cells[cell] - cells[row]) ** 2).sum(), cell))
        assert row_neighbors.tolist() == (candidates + [-1] * k)[:k]


def test_result_is_independent_of_thread_count_and_chunk_size(monkeypatch):
    cells = make_cells(15_000, cluster_std=4)[0]
    single_threaded = PhenoGraph(search="approximate", device="cpu", n_jobs=1).fit(cells)
    monkeypatch.setitem(neighbor_search._QUERIES_PER_BATCH, "cpu", 7_001)
    monkeypatch.setattr(phenograph, "_EDGES_PER_CHUNK", 10_000)
    multithreaded = PhenoGraph(search="approximate", device="cpu", n_jobs=3).fit(cells)
    assert_array_equal(single_threaded.labels_, multithreaded.labels_)
    assert (single_threaded.recall_, single_threaded.modularity_) == (
        multithreaded.recall_,
        multithreaded.modularity_,
    )


def test_cuda_kernels_match_cpu_result(cuda, cpu):
    cells = np.concatenate([make_cells(250, 4)[0], np.zeros((30, 4), np.float32)])
    actual, expected = (
        phenograph.run_phenograph(backend, backend.asarray(cells), 0, n_neighbors=8, search="approximate")
        for backend in (cuda, cpu)
    )
    assert_array_equal(actual.labels, expected.labels)
    assert_array_equal(cuda.to_host(actual.graph.targets), expected.graph.targets)


def test_cuml_probe_count_is_doubled_until_recall_meets_minimum():
    cells = np.concatenate([make_noise(300, 6), 50 * make_noise(6, 6)])
    mock_rapids.recorded_calls.clear()
    with emulate_gpu(mock_rapids.create_mock_modules()):
        cuda = select_backend("cuda")
        assert measure_recall(cuda, cells, build_approximate_graph(cuda, cuda.asarray(cells), 10, 0)) >= 0.95
    probes = [
        options["algo_params"]["nprobe"]
        for *_, options in mock_rapids.recorded_calls
        if "algo_params" in options
    ]
    assert cuda.implementations["probed_graph"] == "cuml" and probes[1:] == [2 * probes[0]]


def test_auto_search_depends_on_cell_count_and_can_be_overridden(monkeypatch):
    cells, types = make_cells(6_000)
    assert PhenoGraph(device="cpu").fit(cells).recall_ == 1
    monkeypatch.setattr(phenograph, "MAX_EXACT_CELLS", 5_999)
    auto, exact = (PhenoGraph(search=search, device="cpu").fit(cells) for search in ("auto", "exact"))
    assert 0.95 <= auto.recall_ < exact.recall_ == 1
    assert adjusted_rand_score(types, auto.labels_) == 1
    with pytest.raises(InputError, match="search must be one of"):
        PhenoGraph(search="fast", device="cpu").fit(cells)


@pytest.mark.parametrize("algorithm", ["louvain", "leiden"])
def test_early_aggregation_does_not_reduce_modularity(cpu, monkeypatch, algorithm):
    cells = make_cells(6_000, 6, cluster_std=4)[0]
    baseline_modularity = phenograph.run_phenograph(cpu, cells, 0, algorithm=algorithm).modularity
    monkeypatch.setattr(communities, "_LARGE_GRAPH_NODE_COUNT", 1_000)
    early_modularity = phenograph.run_phenograph(cpu, cells, 0, algorithm=algorithm).modularity
    assert early_modularity >= baseline_modularity - 0.002  # the variation between seeds


def test_kmeans_warm_start_on_subsample_does_not_increase_inertia(cpu, monkeypatch):
    cells = make_cells(30_000, cluster_std=5)[0]

    def compute_inertia(seed):
        centers, labels = kmeans.fit_kmeans(cpu, cells, 20, seed)
        return ((cells - centers[labels]) ** 2).sum()

    direct_inertia = np.mean([compute_inertia(seed) for seed in range(3)])
    monkeypatch.setattr(kmeans, "_MAX_DIRECT_CELLS", 5_000)
    # The inertia varies by about 1% between seeds.
    assert np.mean([compute_inertia(seed) for seed in range(3)]) <= 1.01 * direct_inertia
