"""The contract of `find_nearest_codes` and `compute_code_sums`, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.backends.protocol import MapBatch, Metric
from tests.backends import oracles
from tests.backends.calls import (
    call_primitive,
    create_maps,
    create_step_ranges,
    generate_blobs,
    generate_lattice,
)

EXACT_METRICS = [Metric.MANHATTAN, Metric.EUCLIDEAN, Metric.CHEBYSHEV]
SHAPES = [(1, 1, 1), (63, 2, 17), (65, 39, 100), (1700, 7, 33), (130, 39, 1024), (70, 256, 1024)]


def create_scaling(n_markers, center=1.0, scale=2.0**20):
    return np.full(n_markers, center, np.float32), np.full(n_markers, scale, np.float32)


@pytest.mark.parametrize("metric", Metric)
@pytest.mark.parametrize(("n_cells", "n_markers", "n_codes"), SHAPES)
def test_assigned_code_has_the_minimum_distance(backend, metric, n_cells, n_markers, n_codes):
    cells, codes = np.split(generate_blobs(n_cells + n_codes, n_markers), [n_cells])
    labels, distances = call_primitive(
        backend, "find_nearest_codes", cells, codes, codes.mean(axis=0), metric
    )
    expected = oracles.compute_distances(cells, codes, metric)
    assert (labels.dtype, distances.dtype) == (np.int32, np.float32)
    # float32 sums may swap codes that are equally near to four digits.
    assert_allclose(expected[np.arange(n_cells), labels], expected.min(axis=1), rtol=1e-4, atol=1e-6)
    assert_allclose(distances, expected[np.arange(n_cells), labels], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("metric", EXACT_METRICS)
def test_ties_select_the_lowest_code_index(backend, metric):
    cells, codes = generate_lattice(300, 3), generate_lattice(150, 3, seed=1)
    labels, _ = call_primitive(backend, "find_nearest_codes", cells, codes, create_scaling(3)[0], metric)
    assert_array_equal(labels, oracles.compute_distances(cells, codes, metric).argmin(axis=1))


def test_cosine_of_a_zero_vector_is_zero(backend):
    cells, codes = np.float32([[0, 0], [-1, 0], [3, 0]]), np.float32([[2, 0], [0, 0], [4, 0]])
    labels, distances = call_primitive(
        backend, "find_nearest_codes", cells, codes, create_scaling(2)[0], Metric.COSINE
    )
    assert labels.tolist() == [0, 1, 0]
    assert distances.tolist() == [1, 1, 0]


def test_centering_preserves_precision_at_a_large_offset(backend):
    cells, codes = (
        generate_lattice(100, 5) + np.float32(1e6),
        generate_lattice(20, 5, seed=1) + np.float32(1e6),
    )
    labels, _ = call_primitive(backend, "find_nearest_codes", cells, codes, codes[0], Metric.EUCLIDEAN)
    assert_array_equal(labels, oracles.compute_distances(cells, codes, Metric.EUCLIDEAN).argmin(axis=1))


def test_empty_input_gives_empty_labels_and_zero_sums(backend):
    cells, maps = generate_blobs(0, 4), create_maps(generate_blobs, [5], 4)
    labels, distances = call_primitive(
        backend, "find_nearest_codes", cells, maps.codes[0], create_scaling(4)[0], Metric.EUCLIDEAN
    )
    sums, counts = call_primitive(
        backend, "compute_code_sums", cells, maps, *create_scaling(4), Metric.EUCLIDEAN, None
    )
    assert labels.shape == distances.shape == (0,)
    assert not sums.any() and not counts.any()


@pytest.mark.parametrize("metric", EXACT_METRICS)
@pytest.mark.parametrize(("n_cells", "n_markers", "n_codes"), SHAPES)
def test_sums_of_all_cells_match_the_oracle(backend, metric, n_cells, n_markers, n_codes):
    arguments = (
        generate_lattice(n_cells, n_markers),
        create_maps(generate_lattice, [n_codes], n_markers),
        *create_scaling(n_markers),
        metric,
    )
    actual = call_primitive(backend, "compute_code_sums", *arguments, None)
    for result, expected in zip(actual, oracles.compute_code_sums(*arguments, None), strict=True):
        assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("metric", Metric)
@pytest.mark.parametrize("start", [0, 2**31 - 100, 2**32 - 100, 2**45])
def test_sums_of_sampled_cells_match_the_oracle_for_many_maps(backend, metric, start):
    maps = create_maps(generate_blobs, [40, 1, 17, 9, 33], 11)
    step_ranges = create_step_ranges(
        *(
            (start + start_offset, start + stop_offset)
            for start_offset, stop_offset in [(0, 900), (5, 6), (9, 330), (7, 7), (9, 2)]
        )
    )
    arguments = generate_blobs(500, 11), maps, *create_scaling(11, 0.3, 2.0**22), metric, step_ranges
    sums, counts = call_primitive(backend, "compute_code_sums", *arguments)
    assert counts.sum(axis=1).tolist() == [900, 1, 321, 0, 0]
    for result, expected in zip((sums, counts), oracles.compute_code_sums(*arguments), strict=True):
        assert_array_equal(result, expected)


def test_scaled_values_round_half_to_even(backend):
    cells = np.float32([[0.5, 1.5, 2.5, -0.5, -1.5]])
    maps = MapBatch(cells[None], np.int32([1]))
    sums, _ = call_primitive(
        backend, "compute_code_sums", cells, maps, *create_scaling(5, 0, 1), Metric.EUCLIDEAN, None
    )
    assert sums.ravel().tolist() == [0, 2, 2, 0, -2]


def test_sums_of_many_extreme_values_do_not_overflow(backend):
    values, n_cells = [2**30, -(2**30), 65535, -1], 300_000
    cells = np.tile(np.float32(values), (n_cells, 1))
    maps = MapBatch(cells[None, :1], np.int32([1]))
    sums, counts = call_primitive(
        backend, "compute_code_sums", cells, maps, *create_scaling(4, 0, 1), Metric.EUCLIDEAN, None
    )
    assert sums.ravel().tolist() == [value * n_cells for value in values]
    assert counts.item() == n_cells


@pytest.mark.parametrize("thread_count", [2, 7])
def test_sums_are_independent_of_the_partition_among_threads(thread_count, monkeypatch):
    monkeypatch.setattr("conclave_gpu.backends.cpu.threads._MIN_FLOPS_PER_THREAD", 1)
    maps = create_maps(generate_lattice, [9, 4, 12, 1, 6], 5)
    step_ranges = create_step_ranges((3, 3), (0, 200), (8, 2), (50, 350), (7, 207))
    arguments = generate_lattice(300, 5), maps, *create_scaling(5), Metric.EUCLIDEAN, step_ranges
    actual = CpuBackend(thread_count).compute_code_sums(*arguments)
    for result, expected in zip(actual, oracles.compute_code_sums(*arguments), strict=True):
        assert_array_equal(result, expected, strict=True)
