"""Medians and MADs by group, against NumPy's median of each group."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conclave_gpu.algorithms import medians
from conclave_gpu.algorithms.medians import (
    compute_group_medians,
    compute_level_medians,
    compute_medians_and_mads,
)
from conclave_gpu.backends.cpu.backend import CpuBackend

DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "ties": lambda rng, size: rng.integers(-2, 3, size),
    "two values": lambda rng, size: np.arange(size) % 2,
    "half zeros": lambda rng, size: np.maximum(rng.normal(size=size), 0),
    "zeros in the middle": lambda rng, size: rng.normal(size=size) * (rng.random(size) < 0.6),
    "constant": lambda rng, size: np.full(size, rng.normal()),
    "ascending": lambda rng, size: np.sort(rng.exponential(size=size)),
    "descending": lambda rng, size: -np.arange(size),
    "two peaks": lambda rng, size: rng.normal(size=size) + 1e6 * (np.arange(size) % 2),
    "heavy tails": lambda rng, size: rng.standard_cauchy(size),
    "all magnitudes": lambda rng, size: rng.choice([-1, 1], size) * 10 ** rng.uniform(-44, 37, size),
    "subnormal": lambda rng, size: rng.integers(-50, 50, size) * 1.4e-45,
}


def make_values(rng, cell_count, column_count):
    names = rng.choice(list(DISTRIBUTIONS), column_count)
    return np.column_stack([DISTRIBUTIONS[name](rng, cell_count) for name in names]).astype(np.float32)


def compute_expected_medians(values, labels, group_count):
    expected = np.full((group_count, values.shape[1]), np.nan, np.float32)
    for group in np.unique(labels[labels >= 0]):
        expected[group] = np.median(values[labels == group], axis=0) + np.float32(0)
    return expected


def assert_equal_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    cell_count=st.sampled_from([0, 1, 2, 3, 50, 97, 500, 3000]),
    column_count=st.sampled_from([1, 2, 15, 16, 17, 39]),
    node_count=st.sampled_from([1, 2, 7, 100]),
)
def test_medians_and_mads_equal_numpy(backend, seed, cell_count, column_count, node_count):
    rng = np.random.default_rng(seed)
    values = make_values(rng, cell_count, column_count)
    nodes = rng.choice(node_count + 1, cell_count, p=rng.dirichlet(np.full(node_count + 1, 0.4))) - 1
    metaclusters = rng.integers(0, 5, node_count)
    expected = compute_expected_medians(values, nodes, node_count)
    parents = np.where(nodes < 0, -1, metaclusters[nodes])
    deviations = np.abs(values - expected[nodes])

    device_values = backend.asarray(values.copy())
    levels = compute_level_medians(backend, device_values, backend.asarray(nodes), metaclusters)
    assert_equal_bits(levels.node, expected)
    assert_equal_bits(levels.metacluster, compute_expected_medians(values, parents, metaclusters.max() + 1))
    assert_equal_bits(compute_group_medians(backend, device_values, nodes, node_count), expected)
    actual_medians, actual_mads = compute_medians_and_mads(backend, device_values, nodes, node_count)
    assert_equal_bits(actual_medians, expected)
    np.testing.assert_array_equal(
        actual_mads, 1.4826 * compute_expected_medians(deviations, nodes, node_count)
    )
    assert_equal_bits(backend.to_host(device_values), values)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_medians_equal_numpy_for_every_small_group_size(distribution):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(260), np.arange(260))
    values = np.column_stack([DISTRIBUTIONS[distribution](rng, len(labels)) for _ in range(3)]).astype("f4")
    actual = compute_group_medians(CpuBackend(1), values, labels, 260)
    assert_equal_bits(actual, compute_expected_medians(values, labels, 260))


@pytest.mark.parametrize("cell_count", [150_000, 150_001])
def test_multithreaded_medians_of_large_groups_equal_numpy(cell_count):
    rng, backend = np.random.default_rng(1), CpuBackend(3)
    values = np.column_stack([generate(rng, cell_count) for generate in DISTRIBUTIONS.values()]).astype("f4")
    nodes, metaclusters = rng.choice(3, cell_count, p=[0.7, 0.2, 0.1]), np.array([1, 0, 1])
    levels = compute_level_medians(backend, values, nodes, metaclusters, threads=backend.threads)
    assert_equal_bits(levels.node, compute_expected_medians(values, nodes, 3))
    assert_equal_bits(levels.metacluster, compute_expected_medians(values, metaclusters[nodes], 2))


def test_median_is_exact_when_subsample_contains_only_outliers():
    values = np.random.default_rng(2).normal(size=(4800, 2)).astype(np.float32)
    values[50::100] += [1000, -1000]
    labels = np.zeros(len(values), np.int32)
    actual = compute_group_medians(CpuBackend(1), values, labels, 1)
    assert_equal_bits(actual, compute_expected_medians(values, labels, 1))


def test_device_columns_are_sorted_in_batches(cuda, monkeypatch):
    monkeypatch.setattr(medians, "_MAX_SORT_KEYS", 1000)
    rng = np.random.default_rng(3)
    values, labels = make_values(rng, 300, 8), rng.integers(0, 4, 300)
    actual = compute_medians_and_mads(cuda, cuda.asarray(values), labels, 4)
    np.testing.assert_array_equal(actual, compute_medians_and_mads(CpuBackend(1), values, labels, 4))


def test_device_arrays_need_one_download_and_few_launches(cuda, traffic):
    rng = np.random.default_rng(4)
    values, nodes = cuda.asarray(make_values(rng, 5000, 39)), cuda.asarray(rng.integers(0, 100, 5000))
    traffic.clear()
    compute_level_medians(cuda, values, nodes, np.arange(100) % 20)
    assert traffic["uploaded_bytes"] < 1000
    assert (traffic["downloads"], traffic["waits"]) == (1, 0)
    assert traffic["array_calls"] < 80
