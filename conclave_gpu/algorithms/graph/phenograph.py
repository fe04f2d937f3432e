"""PhenoGraph (Levine et al. 2015): community detection in a graph of shared nearest neighbours."""

import math
from typing import Annotated, Literal, NamedTuple

import numpy as np

from conclave_gpu.algorithms.fixed_point import compute_value_range
from conclave_gpu.algorithms.graph.neighbor_search import (
    OrderedNeighborGraph,
    build_approximate_graph,
    build_exact_graph,
)
from conclave_gpu.algorithms.labels import relabel_by_size
from conclave_gpu.backends.offload_policy import select_offloads
from conclave_gpu.backends.protocol import MAX_NEIGHBORS, Array, Backend, Graph
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.progress import log
from conclave_gpu.core.rng import derive_rng_key
from conclave_gpu.core.settings import Bounds

MAX_EXACT_CELLS = 100_000
"""With more cells, `search="auto"` selects the approximate search."""

_EDGES_PER_CHUNK = 1 << 19


class PhenoGraphResult(NamedTuple):
    """The best partition, and the graph on which it was computed."""

    labels: np.ndarray  # int32, from 0 by decreasing size; -1 in communities that are too small
    modularity: float
    graph: Graph
    order: Array  # the cell index of each graph node
    recall: float  # of the neighbour search: measured on a subsample, or 1 if it is exact


def run_phenograph(
    backend: Backend,
    cells: Array,
    seed: int,
    *,
    n_neighbors: Annotated[int, Bounds(1, MAX_NEIGHBORS - 1)] = 30,
    algorithm: Literal["louvain", "leiden"] = "louvain",
    resolution: Annotated[float, Bounds(0, math.inf, is_exclusive=True)] = 1.0,
    min_cluster_size: int = 10,
    n_restarts: Annotated[int, Bounds(1, math.inf)] = 4,
    search: Literal["auto", "exact", "approximate"] = "auto",
) -> PhenoGraphResult:
    """Return the partition of `cells` with the highest modularity among `n_restarts` seeded runs.

    As in the original, communities of `min_cluster_size` cells or fewer are labelled -1. Each run ends with
    a refinement by single-node moves, which gains more than the original's twenty or more restarts.
    """
    neighbors, order, recall = _find_neighbors(backend, cells, n_neighbors, search=search, seed=seed)
    graph = build_jaccard_graph(backend, neighbors)
    del neighbors
    rng_keys = [derive_rng_key(seed, "phenograph", restart) for restart in range(n_restarts)]
    find_communities = select_offloads(backend, len(cells)).detect_communities or backend.detect_communities
    candidates = find_communities(graph, algorithm == "leiden", float(resolution), rng_keys)
    # Rounding makes equal partitions tie on any device.
    scores = [round(compute_modularity(backend, graph, labels, resolution), 10) for labels in candidates]
    labels = np.empty(len(cells), np.int32)
    labels[backend.to_host(order)] = backend.to_host(candidates[int(np.argmax(scores))])
    labels = relabel_by_size(labels)
    labels[np.bincount(labels)[labels] <= min_cluster_size] = -1
    return PhenoGraphResult(labels, max(scores), graph, order, recall)


def find_exact_neighbors(backend: Backend, cells: Array, k: int) -> tuple[Array, Array]:
    """Validate `cells` and `k`, then return `build_exact_graph`."""
    _validate_search_input(backend, cells, k)
    return build_exact_graph(backend, cells, k)


def _validate_search_input(backend: Backend, cells: Array, k: int) -> None:
    if not 1 <= k < MAX_NEIGHBORS:
        raise InputError(f"n_neighbors must be between 1 and {MAX_NEIGHBORS - 1}; got {k}.")
    if len(cells) <= k:
        raise InputError(
            f"n_neighbors={k} requires more than {k} cells; got n_samples={len(cells)}. "
            "Add cells or reduce n_neighbors."
        )
    compute_value_range(backend, cells)  # rejects non-finite values


def _find_neighbors(
    backend: Backend, cells: Array, k: int, *, search: str, seed: int
) -> OrderedNeighborGraph:
    _validate_search_input(backend, cells, k)
    if search == "exact" or (search == "auto" and len(cells) <= MAX_EXACT_CELLS):
        return OrderedNeighborGraph(
            build_exact_graph(backend, cells, k)[0], backend.xp.arange(len(cells)), recall=1.0
        )
    graph = build_approximate_graph(backend, cells, k, seed)
    log.info("PhenoGraph's neighbours are approximate; their recall on a subsample is %.3f.", graph.recall)
    return graph


def build_jaccard_graph(backend: Backend, neighbors: Array) -> Graph:
    """Return the symmetric graph of `neighbors`, weighted by the Jaccard index of the neighbour sets.

    The weight is halved unless the cells are mutual neighbours. Edges are sorted by source. They are written
    in chunks, because they take most of a run's memory.
    """
    xp, (n_cells, k) = backend.xp, neighbors.shape
    # An entry is an index into `flat_neighbors`.
    shared_counts, is_mutual = (array.ravel() for array in backend.count_shared_neighbors(neighbors))
    shared_counts, flat_neighbors = shared_counts.astype(np.uint8), neighbors.ravel()
    n_entries = flat_neighbors.size
    # A non-mutual entry also adds the reverse edge, whose sort key is `source * n_entries + entry`.
    reverse_keys = xp.flatnonzero((shared_counts > 0) & ~is_mutual)
    reverse_keys += flat_neighbors[reverse_keys].astype(np.int64) * n_entries
    reverse_keys.sort()
    n_edges = int(xp.count_nonzero(shared_counts)) + len(reverse_keys)
    graph = Graph(n_cells, *(xp.empty(n_edges, dtype) for dtype in (np.int32, np.int32, np.float64)))
    n_written, cells_per_chunk = 0, _EDGES_PER_CHUNK // k
    for start in range(0, n_cells, cells_per_chunk):
        stop = start + cells_per_chunk
        forward_entries = start * k + xp.flatnonzero(shared_counts[start * k : stop * k])
        key_bounds = xp.searchsorted(reverse_keys, backend.asarray([start * n_entries, stop * n_entries]))
        reverse_entries = reverse_keys[slice(*key_bounds.tolist())] % n_entries
        sources = xp.concatenate([forward_entries // k, flat_neighbors[reverse_entries]])
        entries = xp.concatenate([forward_entries, reverse_entries])
        order, chunk = xp.argsort(sources, kind="stable"), slice(n_written, n_written + len(sources))
        counts = shared_counts[entries].astype(np.float64)
        graph.sources[chunk] = sources[order]
        graph.targets[chunk] = xp.concatenate([flat_neighbors[forward_entries], reverse_entries // k])[order]
        graph.weights[chunk] = (counts / (2 * k - counts) / (2.0 - is_mutual[entries]))[order]
        n_written = chunk.stop
    return graph


def compute_modularity(
    backend: Backend,
    graph: Graph,
    labels: Array,
    resolution: Annotated[float, Bounds(0, math.inf, is_exclusive=True)] = 1.0,
) -> float:
    """Return Newman's modularity of the partition `labels`, or 0 if `graph` has no edges."""
    if not len(graph.weights):
        return 0.0
    xp = backend.xp
    internal_weight, strengths = 0.0, xp.zeros(int(labels.max()) + 1)
    for start in range(0, len(graph.weights), _EDGES_PER_CHUNK):
        chunk = slice(start, start + _EDGES_PER_CHUNK)
        source_labels, weights = labels.take(graph.sources[chunk]), graph.weights[chunk]
        internal_weight += (weights * (source_labels == labels.take(graph.targets[chunk]))).sum()
        strengths += xp.bincount(source_labels, weights=weights, minlength=len(strengths))
    total_weight = strengths.sum()
    return float(internal_weight / total_weight - resolution * ((strengths / total_weight) ** 2).sum())
