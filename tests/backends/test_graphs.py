"""The contract of `detect_communities` and `optimize_layout`, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from conclave_gpu.backends.protocol import Graph
from tests.backends.calls import call_primitive

nx = pytest.importorskip("networkx")
RNG_KEYS = [np.uint64(1), np.uint64(2**63 + 5)]


def convert_to_graph(network):
    edges = np.array(list(network.to_directed().edges(data="weight", default=1.0))).reshape(-1, 3)
    return Graph(len(network), *np.ascontiguousarray(edges[:, :2].T, np.int32), edges[:, 2].copy())


def group_nodes(labels):
    return {frozenset(np.flatnonzero(labels == label).tolist()) for label in set(labels)}


@pytest.mark.parametrize("use_leiden", [False, True])
def test_planted_communities_and_isolated_nodes_are_recovered(backend, use_leiden):
    network = nx.planted_partition_graph(5, 30, 0.5, 0.01, seed=0)
    planted_groups = {*map(frozenset, network.graph["partition"]), frozenset([150]), frozenset([151])}
    network.add_nodes_from([150, 151])
    for labels in call_primitive(
        backend, "detect_communities", convert_to_graph(network), use_leiden, 1.0, RNG_KEYS
    ):
        assert labels.dtype == np.int32 and 0 <= labels.min() <= labels.max() < 152
        assert group_nodes(labels) == planted_groups


@pytest.mark.parametrize("use_leiden", [False, True])
@pytest.mark.parametrize("resolution", [0.5, 1.0, 3.0])
def test_modularity_matches_networkx(backend, use_leiden, resolution):
    network = nx.random_geometric_graph(300, 0.12, seed=1)
    weights = np.random.default_rng(0).uniform(0.1, 1, len(network.edges))
    nx.set_edge_attributes(network, dict(zip(network.edges, weights, strict=True)), "weight")
    baseline_partition = nx.community.louvain_communities(network, resolution=resolution, seed=0)
    for labels in call_primitive(
        backend, "detect_communities", convert_to_graph(network), use_leiden, resolution, RNG_KEYS
    ):
        modularity, baseline_modularity = (
            nx.community.modularity(network, partition, resolution=resolution)
            for partition in (group_nodes(labels), baseline_partition)
        )
        assert modularity > baseline_modularity - 0.01  # about the variation between networkx's seeds
        assert not use_leiden or all(
            nx.is_connected(network.subgraph(group)) for group in group_nodes(labels)
        )


def test_edgeless_graph_gives_singleton_communities(backend):
    for labels in call_primitive(
        backend, "detect_communities", convert_to_graph(nx.empty_graph(4)), False, 1.0, RNG_KEYS
    ):
        assert sorted(labels) == [0, 1, 2, 3]


@pytest.mark.parametrize("n_axes", [2, 3])
def test_layout_separates_communities_deterministically(backend, n_axes):
    graph = convert_to_graph(nx.planted_partition_graph(4, 40, 0.3, 0.002, seed=0))
    initial_points = np.random.default_rng(0).uniform(0, 10, (160, n_axes)).astype(np.float32)
    points = call_primitive(backend, "optimize_layout", graph, initial_points, 0, 200, RNG_KEYS[0])
    neighbor_indices = np.argsort(cdist(points, points), axis=1)[:, 1:6]
    assert (neighbor_indices // 40 == np.arange(160)[:, None] // 40).mean() > 0.95
    assert_array_equal(
        points, call_primitive(backend, "optimize_layout", graph, initial_points, 0, 200, RNG_KEYS[0])
    )


def test_layout_embeds_new_nodes_near_fixed_neighbors(backend):
    network = nx.Graph([(4, 0), (4, 1), (5, 2), (5, 3)])
    initial_points = np.float32([[0, 0], [0, 1], [9, 0], [9, 1], [4, 0], [5, 0]])
    points = call_primitive(
        backend, "optimize_layout", convert_to_graph(network), initial_points, 4, 200, RNG_KEYS[0]
    )
    assert_array_equal(points[:4], initial_points[:4])
    assert points[4, 0] < 2 and points[5, 0] > 7


def test_layout_applies_no_self_repulsion(backend):
    initial_points = np.random.default_rng(0).uniform(0, 10, (8, 2)).astype(np.float32)
    points = call_primitive(
        backend,
        "optimize_layout",
        convert_to_graph(nx.complete_graph(8)),
        initial_points,
        0,
        200,
        RNG_KEYS[0],
    )
    assert np.ptp(points, axis=0).max() < 10
