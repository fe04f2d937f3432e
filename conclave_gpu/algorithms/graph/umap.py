"""UMAP (McInnes et al. 2018) on the backend's primitives, because umap-learn takes many seconds to start."""

import numpy as np

from conclave_gpu.algorithms.graph.phenograph import find_exact_neighbors
from conclave_gpu.algorithms.principal_axes import compute_principal_axes
from conclave_gpu.backends.offload_policy import select_offloads
from conclave_gpu.backends.protocol import Array, Backend, Graph
from conclave_gpu.core.rng import derive_library_seed, derive_rng_key, generate_uniform


def fit_umap(
    backend: Backend,
    cells: Array,
    seed: int,
    *,
    n_components: int = 2,
    n_neighbors: int = 15,
    n_epochs: int = 200,
) -> Array:
    """Return float32 (cells, n_components), initialized by PCA. `n_neighbors` includes the cell itself."""
    rng_key, n_neighbors = derive_rng_key(seed, "umap"), min(n_neighbors, len(cells))
    if offload := select_offloads(backend, len(cells)).compute_umap:
        return offload(cells, n_neighbors, n_components, derive_library_seed(rng_key))
    neighbors, squared_distances = map(backend.to_host, find_exact_neighbors(backend, cells, n_neighbors - 1))
    initial_embedding = _initialize_embedding(backend.to_host(cells), n_components, rng_key)
    graph = _build_fuzzy_union(neighbors, compute_membership_strengths(squared_distances))
    return backend.optimize_layout(
        _upload_graph(backend, graph), backend.asarray(initial_embedding), 0, n_epochs, rng_key
    )


def compute_membership_strengths(squared_distances: np.ndarray) -> np.ndarray:
    """Return UMAP's weights: 1 for the nearest distinct neighbour, decaying to a row sum of log2(k + 1)."""
    distances = np.sqrt(squared_distances, dtype=np.float64)
    min_distances = np.where(distances > 0, distances, distances[:, -1:]).min(axis=1, keepdims=True)
    offsets = np.maximum(distances - min_distances, 0)
    offsets /= np.maximum(offsets[:, -1:], 1e-300)
    target_sum, rate = np.log2(distances.shape[1] + 1), np.zeros((len(distances), 1))
    for _ in range(10):  # Newton's method on the log of the sum, which is convex in the decay rate
        weights = np.exp(-offsets * rate)
        total, slope = weights.sum(axis=1, keepdims=True), (weights * offsets).sum(axis=1, keepdims=True)
        rate = np.clip(rate + np.log(total / target_sum) * total / np.maximum(slope, 1e-12), 0, 500)
    return np.exp(-offsets * rate)


def _build_fuzzy_union(neighbors: np.ndarray, weights: np.ndarray) -> Graph:
    """Return the symmetric graph with weight 1 - (1 - a)(1 - b) for the directed `weights` a and b."""
    n_cells, k = neighbors.shape
    sources, targets = np.repeat(np.arange(n_cells), k), neighbors.ravel().astype(np.int64)
    edge_keys = np.concatenate([sources * n_cells + targets, targets * n_cells + sources])
    edge_keys, edge_indices = np.unique(edge_keys, return_inverse=True)
    complements = np.ones(len(edge_keys))
    np.multiply.at(complements, edge_indices, np.tile(1 - weights.ravel(), 2))
    edge_keys, complements = edge_keys[complements < 1], complements[complements < 1]
    return Graph(
        n_cells,
        (edge_keys // n_cells).astype(np.int32),
        (edge_keys % n_cells).astype(np.int32),
        1 - complements,
    )


def _upload_graph(backend: Backend, graph: Graph) -> Graph:
    return Graph(graph.n_nodes, *map(backend.asarray, (graph.sources, graph.targets, graph.weights)))


def _initialize_embedding(cells: np.ndarray, n_components: int, rng_key: np.uint64) -> np.ndarray:
    mean, axes, _ = compute_principal_axes(cells, n_components)
    scores = np.einsum("cm,am->ca", cells - mean, axes)
    jitter = generate_uniform(rng_key, scores.size).reshape(scores.shape) * 1e-3  # separates duplicate cells
    return (scores * (10 / max(np.ptp(scores), 1e-30)) + jitter).astype(np.float32, order="C")


def transform_umap(
    backend: Backend, cells: Array, reference_cells: Array, embedding: Array, seed: int, n_epochs: int = 30
) -> Array:
    """Return the coordinates of `cells` in the fixed `embedding` of `reference_cells`."""
    n_reference, k = len(reference_cells), min(14, len(reference_cells))
    neighbors, squared_distances = map(backend.to_host, backend.find_neighbors(cells, reference_cells, k))
    weights, host_embedding = compute_membership_strengths(squared_distances), backend.to_host(embedding)
    initial_coordinates = np.einsum(
        "ck,cka->ca", weights / weights.sum(axis=1, keepdims=True), host_embedding[neighbors]
    )
    sources = np.repeat(np.arange(n_reference, n_reference + len(cells), dtype=np.int32), k)
    is_sampled = weights.ravel() * n_epochs >= 1
    graph = Graph(
        n_reference + len(cells),
        sources[is_sampled],
        neighbors.ravel()[is_sampled],
        weights.ravel()[is_sampled],
    )
    points = backend.asarray(np.concatenate([host_embedding, initial_coordinates]), np.float32)
    rng_key = derive_rng_key(seed, "projection")
    return backend.optimize_layout(_upload_graph(backend, graph), points, n_reference, n_epochs, rng_key)[
        n_reference:
    ]
