"""The RAPIDS wrappers: on mocks that reproduce its pitfalls, or on the real libraries with --hardware."""

import os
import signal
import sys
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conclave_gpu import PhenoGraph
from conclave_gpu.algorithms.graph.neighbor_search import build_exact_graph
from conclave_gpu.algorithms.graph.umap import fit_umap
from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.backends import is_on_device, open_backend_with_workers, select_backend
from conclave_gpu.backends.offload_policy import RAPIDS_LIBRARIES
from conclave_gpu.backends.protocol import CsvLines
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.classifiers import train_predictor
from conclave_gpu.consensus.stages.reduce import reduce_cells
from conclave_gpu.core.errors import DeviceError
from tests.backends import oracles, test_graphs
from tests.backends.calls import generate_blobs
from tests.backends.cuda import mock_rapids
from tests.backends.cuda.emulator.install import emulate_gpu


@pytest.fixture
def mock_backend():
    with emulate_gpu(mock_rapids.create_mock_modules()):
        yield select_backend("cuda")


@pytest.fixture
def rapids(request, monkeypatch):
    """The CUDA backend with RAPIDS forced for problems of any size."""
    if not request.config.getoption("--hardware"):
        return request.getfixturevalue("mock_backend")
    if not all(map(find_spec, RAPIDS_LIBRARIES)):
        pytest.skip("RAPIDS is not installed")
    monkeypatch.setenv("CONCLAVE_RAPIDS", "1")
    return select_backend("cuda")


def build_graph(backend, cells, k):
    return tuple(map(backend.to_host, build_exact_graph(backend, backend.asarray(cells), k)))


def test_batched_neighbor_search_is_accurate_with_large_offset(rapids, monkeypatch):
    monkeypatch.setattr(sys.modules["conclave_gpu.backends.cuda.rapids"], "_MAX_QUERY_VALUES", 1000)
    cells = generate_blobs(300, 6) + np.float32(5000)
    indices, squared_distances = build_graph(rapids, cells, 10)
    expected = oracles.find_neighbors(cells, cells, 10, exclude_self=True)
    assert (indices.dtype, squared_distances.dtype, rapids.implementations) == (
        np.int32,
        np.float32,
        {"neighbour_graph": "cuml"},
    )
    assert (indices == expected[0]).mean() > 0.99  # the expansion into norms swaps near ties
    assert_allclose(squared_distances, expected[1], atol=1e-3)


def test_graph_has_no_self_loops_with_duplicate_cells(rapids):
    duplicate_groups = np.arange(60) % 3
    indices, _ = build_graph(rapids, generate_blobs(3, 4)[duplicate_groups], 5)
    assert (indices != np.arange(60)[:, None]).all() and (
        duplicate_groups[indices] == duplicate_groups[:, None]
    ).all()
    assert all(len(set(row)) == 5 for row in indices)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-5, 0), (1, 1e4)])
def test_kmeans_converges_at_any_scale_and_offset(rapids, unit, offset):
    cells = (generate_blobs(500, 3) * unit + offset).astype(np.float32)
    centers, labels = map(rapids.to_host, fit_kmeans(rapids, rapids.asarray(cells), 12, 0))
    means = [cells[labels == label].mean(axis=0, dtype=np.float64) for label in range(12)]
    assert_allclose(
        centers, means, rtol=0, atol=0.1 * unit
    )  # populations have a standard deviation of `unit`
    assert rapids.implementations["kmeans"] == "cuml"


def test_umap_is_finite(rapids):
    points = fit_umap(rapids, rapids.asarray(generate_blobs(200, 5)), 0, n_components=3)
    assert points.flags.c_contiguous and points.shape == (200, 3) and rapids.xp.isfinite(points).all()
    assert rapids.implementations == {"umap": "cuml"}


def test_non_finite_umap_raises_device_error(mock_backend, monkeypatch):
    monkeypatch.setattr(mock_rapids.UMAP, "failing_inits", ("spectral", "random"))
    with pytest.raises(DeviceError, match="CONCLAVE_RAPIDS=0"):
        fit_umap(mock_backend, mock_backend.asarray(generate_blobs(50, 5)), 0)


def test_pca_is_accurate_with_large_offset(rapids, cpu):
    cells = generate_blobs(300, 6) + np.float32(5000)
    settings = Settings.build({"reduce": "pca", "parameters": {"pca": {"n_components": 3}}})
    scores = reduce_cells(rapids, rapids.asarray(cells), settings)
    assert scores.flags.c_contiguous and rapids.implementations == {"pca": "cuml"}
    assert_allclose(abs(rapids.to_host(scores)), abs(reduce_cells(cpu, cells, settings)), atol=0.01)


def run_tsne(backend, n_components):
    parameters = {"tsne": {"n_components": n_components, "max_iter": 250}}
    settings = Settings.build({"reduce": "tsne", "parameters": parameters})
    return reduce_cells(backend, backend.asarray(generate_blobs(60, 5)), settings)


@pytest.mark.parametrize(("n_components", "library"), [(2, "cuml"), (3, "sklearn")])
def test_tsne_uses_cuml_only_for_two_components(rapids, n_components, library):
    points = run_tsne(rapids, n_components)
    assert is_on_device(points) and points.flags.c_contiguous and points.shape == (60, n_components)
    assert rapids.implementations == {"tsne": library}


def test_non_finite_tsne_raises_device_error(mock_backend, monkeypatch):
    monkeypatch.setattr(mock_rapids.TSNE, "output_scale", np.nan)
    with pytest.raises(DeviceError, match="CONCLAVE_RAPIDS=0"):
        run_tsne(mock_backend, 2)


@pytest.mark.parametrize("name", ["forest", "svm"])
def test_classifiers_accept_non_consecutive_labels_and_large_offset(rapids, name):
    labels = np.resize(np.int32([7, 2, 4]), (300, 1))
    cells = np.random.default_rng(0).normal(1e5 + 5 * labels, 1, (300, 4)).astype(np.float32)
    predict = train_predictor(rapids, rapids.asarray(cells[:200]), labels[:200], Settings(classify=name))
    assert_array_equal(predict(rapids.asarray(cells[200:])), labels[200:])
    assert rapids.implementations == {name: "cuml"}


@pytest.mark.parametrize("leiden", [False, True])
def test_cugraph_communities_pass_contract_tests(rapids, leiden, monkeypatch):
    monkeypatch.setattr(rapids, "detect_communities", rapids.offloads.detect_communities)
    test_graphs.test_planted_communities_and_isolated_nodes_are_recovered(rapids, leiden)
    test_graphs.test_edgeless_graph_gives_singleton_communities(rapids)
    assert rapids.implementations == {"communities": "cugraph"}


def test_estimator_accepts_cudf_dataframe(rapids):
    import cudf

    cells = generate_blobs(240, 10)
    labels = PhenoGraph(20).fit_predict(
        cudf.DataFrame({f"m{index}": rapids.asarray(cells[:, index]) for index in range(10)})
    )
    assert is_on_device(labels)
    assert_array_equal(rapids.to_host(labels), PhenoGraph(20, device="cpu").fit_predict(cells))


def test_read_parquet_selects_columns_and_row_groups(rapids, tmp_path):
    path = str(tmp_path / "cells.parquet")
    pq.write_table(pa.table({"a": [1, 2, None, 4], "id": list("wxyz"), "b": [0.1, 0.2, 0.3, None]}), path, 1)
    values = rapids.offloads.read_parquet(path, ["b", "a"], [1, 2, 3])
    assert values.flags.c_contiguous and rapids.implementations == {"read_parquet": "cudf"}
    assert_array_equal(values.get(), np.float32([[0.2, 2], [0.3, np.nan], [np.nan, 4]]), strict=True)


@pytest.mark.parametrize("name", ["run[1].parquet", "run?.parquet", "run*", os.fsdecode(b"caf\xe9.parquet")])
def test_parquet_path_is_literal(rapids, tmp_path, name):
    for file_name, value in ("run1.parquet", 1.0), (name, 2.0), ("run2.parquet", 3.0):
        with (tmp_path / file_name).open("wb") as file:
            pq.write_table(pa.table({"a": [value]}), file)
    assert rapids.offloads.read_parquet(str(tmp_path / name), ["a"], [0]).tolist() == [[2.0]]


@pytest.mark.parametrize("index_columns", [["a"], ["a", "b"]])
def test_parquet_column_stored_as_pandas_index(rapids, tmp_path, index_columns):
    path = str(tmp_path / "cells.parquet")
    pd.DataFrame({"a": [0.5, 2.5], "b": [3.0, 4.0], "c": [5.0, 6.0]}).set_index(index_columns).to_parquet(
        path
    )
    assert rapids.offloads.read_parquet(path, ["a", "b", "c"], [0]).tolist() == [[0.5, 3, 5], [2.5, 4, 6]]


def parse_csv(backend, text, delimiter=",", decimal="."):
    return backend.offloads.read_csv(CsvLines(text.encode(), 4, delimiter, decimal, ("", "NA")), [3, 1], [0])


@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), (";", ","), ("\t", ".")])
@pytest.mark.parametrize(("newline", "final_newline"), [("\n", "\n"), ("\r\n", "")])
def test_read_csv_parses_numbers_and_strings(rapids, delimiter, decimal, newline, final_newline):
    lines = ["007|1~23457|x|-4E2", '"é|""b"""|NA|"|"|', 'NA|"5"|| +~5']
    text = newline.join(lines).replace("|", delimiter).replace("~", decimal) + final_newline
    numbers, string_columns = parse_csv(rapids, text, delimiter, decimal)
    assert_array_equal(numbers.get(), np.float32([[-400, 1.23457], [np.nan] * 2, [0.5, 5]]), strict=True)
    assert string_columns.schema.types == [pa.string()]
    assert string_columns.column(0).to_pylist() == ["007", f'é{delimiter}"b"', "NA"]


@pytest.mark.parametrize(
    "lines",
    [
        *(f"a;1;x;{field}" for field in ("2x", "True", "-", "1e", "1,2,3", "1.234")),
        "a;1;x",
        "a;1;x;2;3",
        "a;1;x\nb;1;x;2;3",
        "",
    ],
)
def test_malformed_csv_falls_back_to_the_host(rapids, lines):
    assert parse_csv(rapids, f"a;1;x;2\n{lines}\n", ";", ",") is None
    assert not rapids.implementations


def test_memory_pool_is_created_once_per_process(mock_backend):
    select_backend("cuda")
    default_resource, *added_resources = sys.modules["rmm"].mr.resources
    assert added_resources == [("pool", default_resource)]


def test_custom_memory_resource_is_not_replaced():
    libraries = mock_rapids.create_mock_modules()
    libraries["rmm"].mr.resources[:] = ["managed"]
    with emulate_gpu(libraries):
        select_backend("cuda")
    assert libraries["rmm"].mr.resources == ["managed"]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError("std::bad_alloc: out_of_memory"),
        RuntimeError("cuBLAS error encountered: CUBLAS_STATUS_ALLOC_FAILED"),
        RuntimeError("cuSOLVER error encountered: CUSOLVER_STATUS_ALLOC_FAILED"),
        RuntimeError("cudaErrorMemoryAllocation: out of memory"),
        RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"),
    ],
    ids=str,
)
def test_library_out_of_memory_raises_device_error(mock_backend, monkeypatch, error):
    monkeypatch.setattr(mock_rapids.KMeans, "fit", mock.Mock(side_effect=error))
    with pytest.raises(DeviceError, match=r"^Out of memory on the GPU path, in fit_kmeans"):
        fit_kmeans(mock_backend, mock_backend.asarray(generate_blobs(50, 2)), 3, 0)


def test_other_library_errors_are_unchanged(mock_backend, monkeypatch):
    error = RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")
    monkeypatch.setattr(mock_rapids.KMeans, "fit", mock.Mock(side_effect=error))
    with pytest.raises(RuntimeError) as raised:
        fit_kmeans(mock_backend, mock_backend.asarray(generate_blobs(50, 2)), 3, 0)
    assert raised.value is error


def test_cugraph_out_of_memory_raises_device_error():
    # Each column of the edge list fits in this memory, but the whole list does not.
    with emulate_gpu(mock_rapids.create_mock_modules(), memory=200_000), pytest.raises(DeviceError) as raised:
        PhenoGraph(device="cuda").fit(generate_blobs(400, 3))
    assert raised.match(r"^Out of memory on the GPU path, in detect_communities .*CUGRAPH_UNKNOWN_ERROR")


def test_gpu_workers_ignore_sigint():
    pytest.importorskip("distributed")
    pytest.importorskip("cryptography")
    with (
        emulate_gpu(mock_rapids.create_mock_modules()),
        open_backend_with_workers("cuda", workers=1) as backend,
    ):
        handlers = backend.workers.client.run(signal.getsignal, signal.SIGINT)
    assert list(handlers.values()) == [signal.SIG_IGN]
