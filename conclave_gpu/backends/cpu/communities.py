"""Seeded modularity optimization: Louvain (Blondel et al. 2008) and Leiden (Traag et al. 2019)."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.simd import prefetch
from conclave_gpu.backends.protocol import Graph
from conclave_gpu.core.rng import derive_rng_key, generate_permutation

_LEIDEN_ITERATIONS = 3
_PREFETCH_DISTANCE = 3
_LARGE_GRAPH_NODE_COUNT = 100_000
_LARGE_GRAPH_MAX_SWEEPS = 3.0
"""In a large graph, local moving merges communities slowly, node by node. Aggregation does it in one step."""


class CsrGraph(NamedTuple):
    """Edges sorted by source. An aggregate node has no self-loop; its strength includes internal edges."""

    offsets: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    strengths: np.ndarray


def build_csr_graph(graph: Graph) -> CsrGraph:
    """Convert `graph`, without copying its edges if they are sorted by source."""
    offsets, strengths = _compute_offsets_and_strengths(graph)
    is_sorted = (graph.sources[1:] >= graph.sources[:-1]).all()
    order = slice(None) if is_sorted else _argsort_by_group(graph.sources, offsets)
    return CsrGraph(offsets, graph.targets[order].view(np.uint32), graph.weights[order], strengths)


def detect_communities(
    graph: CsrGraph, use_leiden: bool, resolution: float, rng_key: np.uint64
) -> np.ndarray:
    """Return the community label of each node of `graph`."""
    labels = np.arange(len(graph.strengths), dtype=np.int32)
    if len(graph.targets):
        penalty = resolution / graph.strengths.sum()
        for iteration in range(_LEIDEN_ITERATIONS if use_leiden else 1):
            labels = _optimize_modularity(
                graph, labels, use_leiden, penalty, derive_rng_key(int(rng_key), iteration)
            )
    return labels


def _optimize_modularity(
    graph: CsrGraph, labels: np.ndarray, use_leiden: bool, penalty: float, rng_key: np.uint64
) -> np.ndarray:
    """Move nodes, aggregate them and recurse on the aggregate graph. Louvain then moves the nodes again."""
    order = generate_permutation(rng_key, len(labels))
    max_sweeps = _LARGE_GRAPH_MAX_SWEEPS if len(labels) > _LARGE_GRAPH_NODE_COUNT else np.inf
    _move_nodes(graph, labels, order, penalty, max_sweeps)
    labels = groups = _renumber_labels(labels)
    if use_leiden:
        subcommunities = _renumber_labels(_refine_partition(graph, labels, order, penalty))
        groups = subcommunities if subcommunities.max() + 1 < len(subcommunities) else labels
    group_sizes = np.bincount(groups)
    if len(group_sizes) == len(labels):
        return labels
    group_offsets = np.concatenate([[0], np.cumsum(group_sizes)])
    members = _argsort_by_group(groups, group_offsets)
    offsets, targets, weights = _aggregate_edges(graph, groups, group_offsets, members)
    aggregate_graph = CsrGraph(offsets, targets, weights, strengths=np.bincount(groups, graph.strengths))
    labels = _optimize_modularity(
        aggregate_graph,
        labels[members[group_offsets[:-1]]],
        use_leiden,
        penalty,
        derive_rng_key(int(rng_key)),
    )[groups]
    if not use_leiden:
        _move_nodes(graph, labels, order, penalty, np.inf)
    return labels


def _renumber_labels(labels: np.ndarray) -> np.ndarray:
    return (np.cumsum(np.bincount(labels) > 0, dtype=np.int32) - 1)[labels]


@jit_cached
def _compute_offsets_and_strengths(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's edge offset and total edge weight. `np.bincount` would copy the sources."""
    offsets, strengths = np.zeros(graph.n_nodes + 1, np.int64), np.zeros(graph.n_nodes)
    for edge, source in enumerate(graph.sources):
        offsets[source + 1] += 1
        strengths[source] += graph.weights[edge]
    for node in range(graph.n_nodes):
        offsets[node + 1] += offsets[node]
    return offsets, strengths


@jit_cached
def _argsort_by_group(groups: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the indices that sort `groups`, by a stable counting sort with the groups' `offsets`."""
    order, counts = np.empty(len(groups), np.int64), np.zeros(len(offsets), np.int64)
    for index, group in enumerate(groups):
        order[offsets[group] + counts[group]] = index
        counts[group] += 1
    return order


@jit_inline
def _prefetch_edges(graph: CsrGraph, nodes: np.ndarray, index: int) -> None:
    """Prefetch the edges of nodes after `nodes[index]`, since `nodes` is in random order."""
    if index + 2 * _PREFETCH_DISTANCE < len(nodes):
        prefetch(graph.offsets, nodes[index + 2 * _PREFETCH_DISTANCE])
        node = nodes[index + _PREFETCH_DISTANCE]
        prefetch(graph.strengths, node)
        first_edge = graph.offsets[node]
        for edge in range(first_edge, min(graph.offsets[node + 1] + 7, first_edge + 128), 8):
            prefetch(graph.targets, edge)
            prefetch(graph.weights, edge)


@jit_inline
def _sum_edge_weights(
    graph: CsrGraph,
    node: int,
    labels: np.ndarray,
    weight_sums: np.ndarray,
    adjacent: np.ndarray,
    n_adjacent: int,
) -> int:
    """Add the edge weights of `node` to `weight_sums`, by the label of their target.

    Append new labels to `adjacent[:n_adjacent]`, and return its new length.
    """
    for edge in range(np.uint64(graph.offsets[node]), np.uint64(graph.offsets[node + 1])):
        community = np.uint32(labels[graph.targets[edge]])
        adjacent[np.uint64(n_adjacent)] = community
        n_adjacent += weight_sums[community] == 0
        weight_sums[community] += graph.weights[edge]
    return n_adjacent


@jit_cached
def _move_nodes(
    graph: CsrGraph, labels: np.ndarray, order: np.ndarray, penalty: float, max_sweeps: float
) -> None:
    """Move each node to its best community, requeuing neighbours, for up to `max_sweeps` visits per node."""
    n_nodes = len(labels)
    total_strengths, weight_sums = np.zeros(n_nodes), np.zeros(n_nodes)
    adjacent = np.empty(n_nodes + 1, np.int64)
    queue, is_queued = np.empty(n_nodes, np.int64), np.zeros(n_nodes, np.uint8)
    for node in range(n_nodes):
        total_strengths[labels[node]] += graph.strengths[node]
        queue[node], is_queued[node] = order[node], 1
    head, queue_length, n_visits = 0, n_nodes, 0
    while queue_length and n_visits < max_sweeps * n_nodes:
        n_visits += 1
        node = queue[head]
        _prefetch_edges(graph, queue, head)
        head, queue_length, is_queued[node] = (head + 1) % n_nodes, queue_length - 1, 0
        n_adjacent = _sum_edge_weights(graph, node, labels, weight_sums, adjacent, 0)
        old_label = best_label = labels[node]
        strength = graph.strengths[node]
        total_strengths[old_label] -= strength
        # The tolerance prevents rounding errors from moving a node in an infinite cycle.
        best_gain = (
            weight_sums[old_label] - penalty * strength * total_strengths[old_label] + 1e-10 * strength
        )
        for community in adjacent[:n_adjacent]:
            gain = weight_sums[community] - penalty * strength * total_strengths[community]
            weight_sums[community] = 0
            if gain > best_gain:
                best_label, best_gain = community, gain
        total_strengths[best_label] += strength
        labels[node] = best_label
        if best_label != old_label:
            for neighbor in graph.targets[graph.offsets[node] : graph.offsets[node + 1]]:
                if not is_queued[neighbor] and labels[neighbor] != best_label:
                    queue[(head + queue_length) % n_nodes], is_queued[neighbor] = neighbor, 1
                    queue_length += 1


@jit_cached
def _refine_partition(graph: CsrGraph, labels: np.ndarray, order: np.ndarray, penalty: float) -> np.ndarray:
    """Return Leiden's refinement of `labels`: each singleton joins its best connected subcommunity."""
    n_nodes = len(labels)
    total_strengths, weight_sums = np.zeros(n_nodes), np.zeros(n_nodes)
    adjacent = np.empty(n_nodes + 1, np.int64)
    subcommunities, is_merged = np.empty(n_nodes, np.int32), np.zeros(n_nodes, np.uint8)
    for node in range(n_nodes):
        subcommunities[node], total_strengths[node] = node, graph.strengths[node]
    for index, node in enumerate(order):
        _prefetch_edges(graph, order, index)
        if is_merged[node]:
            continue
        best_label, best_gain = node, 0.0
        n_adjacent = _sum_edge_weights(graph, node, subcommunities, weight_sums, adjacent, 0)
        for subcommunity in adjacent[:n_adjacent]:
            gain = weight_sums[subcommunity] - penalty * graph.strengths[node] * total_strengths[subcommunity]
            weight_sums[subcommunity] = 0
            if gain > best_gain and labels[subcommunity] == labels[node]:
                best_label, best_gain = subcommunity, gain
        if best_label != node:
            subcommunities[node], is_merged[node], is_merged[best_label] = best_label, 1, 1
            total_strengths[best_label] += graph.strengths[node]
    return subcommunities


@jit_cached
def _aggregate_edges(
    graph: CsrGraph, groups: np.ndarray, group_offsets: np.ndarray, members: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets, targets and weights of the edges between `groups`."""
    n_groups = len(group_offsets) - 1
    weight_sums, adjacent = np.zeros(n_groups), np.empty(n_groups + 1, np.int64)
    offsets = np.zeros(n_groups + 1, np.int64)
    targets, weights = np.empty(len(graph.targets), np.uint32), np.empty(len(graph.targets))
    n_edges = 0
    for group in range(n_groups):
        n_adjacent = 0
        for index in range(group_offsets[group], group_offsets[group + 1]):
            _prefetch_edges(graph, members, index)
            n_adjacent = _sum_edge_weights(graph, members[index], groups, weight_sums, adjacent, n_adjacent)
        for target in adjacent[:n_adjacent]:
            if target != group:
                targets[n_edges], weights[n_edges] = target, weight_sums[target]
                n_edges += 1
            weight_sums[target] = 0
        offsets[group + 1] = n_edges
    return offsets, targets[:n_edges], weights[:n_edges]
