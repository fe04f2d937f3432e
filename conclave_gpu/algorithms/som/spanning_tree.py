"""The minimum spanning tree of a map's codes, and its 2-D layout."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.agglomerative import compute_pairwise_squared_distances

_LAYOUT_LENGTH_RANGE = 0.85, 1.5
"""Edge lengths relative to their mean. Shorter edges make node glyphs overlap; longer ones shrink them."""
_LAYOUT_ITERATIONS = 150


class SpanningTree(NamedTuple):
    """A tree rooted at node 0, with its edges in insertion order."""

    edges: np.ndarray  # (nodes - 1, 2): parent and child
    lengths: np.ndarray  # (nodes - 1,), Euclidean


def build_spanning_tree(codes: np.ndarray) -> SpanningTree:
    """Return the minimum spanning tree of `codes` by Prim's algorithm. Duplicates get zero-length edges."""
    costs = compute_pairwise_squared_distances(codes)
    is_unvisited = np.arange(len(codes)) > 0
    min_costs, parents = costs[0].copy(), np.zeros(len(codes), np.intp)
    edges = np.empty((len(codes) - 1, 2), np.intp)
    for edge in edges:
        node = np.where(is_unvisited, min_costs, np.inf).argmin()
        edge[:] = parents[node], node
        is_unvisited[node] = False
        is_closer = costs[node] < min_costs
        min_costs[is_closer], parents[is_closer] = costs[node, is_closer], node
    return SpanningTree(edges, np.sqrt(costs[edges[:, 0], edges[:, 1]]))


def _compute_path_lengths(edges: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return (nodes, nodes): the sum of `lengths` along the path between each pair of nodes."""
    path_lengths = np.zeros((len(edges) + 1,) * 2, lengths.dtype)
    for (parent, child), length in zip(edges, lengths, strict=True):
        path_lengths[child] = path_lengths[:, child] = path_lengths[parent] + length
        path_lengths[child, child] = 0
    return path_lengths


def compute_hop_counts(codes: np.ndarray) -> np.ndarray:
    """Return int32 (nodes, nodes): the number of edges between each pair in the spanning tree of `codes`."""
    return _compute_path_lengths(build_spanning_tree(codes).edges, np.ones(len(codes) - 1, np.int32))


def compute_tree_layout(tree: SpanningTree) -> np.ndarray:
    """Return coordinates (nodes, 2), in mean edge lengths, that minimize the Kamada-Kawai energy."""
    if not len(tree.edges):
        return np.zeros((1, 2))
    lengths = np.clip(tree.lengths / (tree.lengths.mean() or 1), *_LAYOUT_LENGTH_RANGE)
    path_lengths = _compute_path_lengths(tree.edges, lengths)
    reciprocals = np.divide(1, path_lengths, out=np.zeros_like(path_lengths), where=path_lengths > 0)
    # Stress majorization (Gansner et al. 2004). The constant term fixes the centroid at the origin.
    laplacian = np.diag(np.square(reciprocals).sum(axis=1)) - np.square(reciprocals)
    inverse_laplacian = np.linalg.inv(laplacian + 1 / len(path_lengths))
    points = _compute_radial_layout(tree.edges, lengths)
    for _ in range(_LAYOUT_ITERATIONS):
        offsets = points[:, None] - points
        forces = (reciprocals * offsets / np.maximum(np.abs(offsets), 1e-9)).sum(axis=1)
        points = np.einsum("ab,b->a", inverse_laplacian, forces)
    coordinates = np.column_stack([points.real, points.imag])
    _, eigenvectors = np.linalg.eigh(coordinates.T @ coordinates)
    return coordinates @ eigenvectors[:, ::-1]  # aligns the major axis with x


def _compute_radial_layout(edges: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return complex coordinates without edge crossings; each subtree's angle is proportional to its size."""
    subtree_sizes = np.ones(len(edges) + 1)
    for parent, child in edges[::-1]:
        subtree_sizes[parent] += subtree_sizes[child]
    angles = 2 * np.pi * subtree_sizes / len(subtree_sizes)
    points, next_angle = np.zeros(len(subtree_sizes), complex), np.zeros(len(subtree_sizes))
    for (parent, child), length in zip(edges, lengths, strict=True):
        next_angle[child] = next_angle[parent]
        next_angle[parent] += angles[child]
        points[child] = points[parent] + length * np.exp(1j * (next_angle[child] + angles[child] / 2))
    return points
