"""The contract of the neighbour primitives, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends import oracles
from tests.backends.calls import call_primitive, generate_blobs, generate_lattice

SHAPES = [(1, 1, 1, 1), (65, 33, 2, 33), (130, 500, 25, 25), (20, 300, 3, 128), (17, 150, 256, 128)]


def assert_all_equal(actual_arrays, expected_arrays):
    for actual_array, expected_array in zip(actual_arrays, expected_arrays, strict=True):
        assert_array_equal(actual_array, expected_array)


def insert_missing_values(queries):
    """Set NaN in a few final rows, so that complete and incomplete tiles occur. The last row is all NaN."""
    queries[-5::2, ::2] = queries[-1] = np.nan
    return queries


def test_neighbors_of_continuous_values_match_the_oracle(backend):
    queries, references = np.split(generate_blobs(900, 12), [200])
    indices, squared_distances = call_primitive(backend, "find_neighbors", queries, references, 15)
    assert (indices.dtype, squared_distances.dtype) == (np.int32, np.float32)
    assert_allclose(squared_distances, oracles.find_neighbors(queries, references, 15)[1], rtol=1e-5)
    assert_allclose(squared_distances, ((queries[:, None] - references[indices]) ** 2).sum(axis=2), rtol=1e-5)


@pytest.mark.parametrize(("n_queries", "n_references", "n_markers", "k"), SHAPES)
def test_neighbors_with_ties_and_missing_values_match_the_oracle(
    backend, n_queries, n_references, n_markers, k
):
    arguments = (
        insert_missing_values(generate_lattice(n_queries, n_markers)),
        generate_lattice(n_references, n_markers, seed=1),
        k,
    )
    assert_all_equal(
        call_primitive(backend, "find_neighbors", *arguments), oracles.find_neighbors(*arguments)
    )


@pytest.mark.parametrize(("n_cells", "n_markers", "k"), [(2, 1, 1), (31, 4, 30), (400, 1, 30), (200, 9, 127)])
def test_graph_excludes_self_even_among_duplicates(backend, n_cells, n_markers, k):
    cells = generate_lattice(n_cells, n_markers)
    expected = oracles.find_neighbors(cells, cells, k, exclude_self=True)
    assert_all_equal(call_primitive(backend, "build_neighbor_graph", cells, k), expected)


@pytest.mark.parametrize(("n_columns", "n_labels"), [(1, 2), (4, 5), (16, 700)])
@pytest.mark.parametrize(("n_queries", "n_references", "n_markers", "k"), SHAPES)
def test_votes_match_the_oracle(backend, n_queries, n_references, n_markers, k, n_columns, n_labels):
    labels = np.random.default_rng(2).integers(n_labels, size=(n_references, n_columns), dtype=np.int32)
    arguments = (
        insert_missing_values(generate_lattice(n_queries, n_markers)),
        generate_lattice(n_references, n_markers, seed=1),
        labels,
        k,
    )
    assert_all_equal(
        call_primitive(backend, "count_neighbor_votes", *arguments), oracles.count_neighbor_votes(*arguments)
    )


def test_empty_queries_give_empty_results(backend):
    queries, references, labels = generate_blobs(0, 3), generate_blobs(9, 3), np.zeros((9, 2), np.int32)
    assert [array.shape for array in call_primitive(backend, "find_neighbors", queries, references, 4)] == [
        (0, 4)
    ] * 2
    vote = call_primitive(backend, "count_neighbor_votes", queries, references, labels, 4)
    assert [array.shape for array in vote] == [(0, 2)] * 3 + [(0,)] * 2


@pytest.mark.parametrize(("n_cells", "k"), [(2, 1), (203, 30), (50, 32), (70, 33), (140, 128)])
def test_shared_neighbor_counts_match_the_oracle(backend, n_cells, k):
    cells = generate_blobs(n_cells, 3)
    graph = np.ascontiguousarray(oracles.find_neighbors(cells, cells, k, exclude_self=True)[0], np.int32)
    shared_counts, is_mutual = call_primitive(backend, "count_shared_neighbors", graph)
    assert (shared_counts.dtype, is_mutual.dtype) == (np.int32, bool)
    assert_all_equal((shared_counts, is_mutual), oracles.count_shared_neighbors(graph))
