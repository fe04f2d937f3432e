"""Agglomerative clustering of up to about a thousand points, batched over trees, on the host."""

import numpy as np

_MAX_BATCH_ELEMENTS = 1 << 22


def compute_pairwise_squared_distances(points: np.ndarray) -> np.ndarray:
    """Return float64 (points, points), computed from differences so that duplicates give exactly zero."""
    points = points.astype(np.float64)
    return np.array([np.square(points - point).sum(axis=1) for point in points])


def compute_correlation_distances(points: np.ndarray) -> np.ndarray:
    """Return one minus Pearson's correlation between `points`. A constant point has correlation 0."""
    centered = points - points.mean(axis=1, keepdims=True, dtype=np.float64)
    norms = np.sqrt(np.square(centered).sum(axis=1, keepdims=True))
    unit_vectors = centered / np.where(norms > 0, norms, 1)
    return 1 - np.einsum("am,bm->ab", unit_vectors, unit_vectors)


def get_linkage_batch_size(n_points: int) -> int:
    """Return how many distance matrices of `n_points` to pass to one call of `compute_linkage`."""
    return max(1, _MAX_BATCH_ELEMENTS // n_points**2)


def compute_linkage(distances: np.ndarray, use_ward: bool = False) -> np.ndarray:
    """Return the merges (trees, points - 1, 2) for a batch of `distances`, by average or Ward linkage.

    Ward linkage takes squared distances. A cluster is identified by its lowest point index, and a merge by
    two such indices in ascending order. Ties go to the first pair, as in R's hclust.
    """
    n_trees, n_points = distances.shape[:2]
    distances = distances.astype(np.float64)  # a copy, which is updated in place
    trees, points = np.arange(n_trees), np.arange(n_points)
    distances[:, points, points] = np.inf
    sizes = np.ones((n_trees, n_points))
    nearest_clusters, min_distances = distances.argmin(axis=2), distances.min(axis=2)
    merges = np.empty((n_trees, n_points - 1, 2), np.intp)
    for merge_index in range(n_points - 1):
        closest = min_distances.argmin(axis=1)
        pair = np.sort([closest, nearest_clusters[trees, closest]], axis=0)
        merges[:, merge_index] = pair.T
        # Cluster j is merged into cluster i, with the Lance-Williams update of the distances.
        i, j = pair
        size_i, size_j = sizes[trees, i, None], sizes[trees, j, None]
        if use_ward:
            weighted_sum = (size_i + sizes) * distances[trees, i] + (size_j + sizes) * distances[trees, j]
            new_distances = (weighted_sum - sizes * distances[trees, i, j, None]) / (size_i + size_j + sizes)
        else:
            new_distances = (size_i * distances[trees, i] + size_j * distances[trees, j]) / (size_i + size_j)
        sizes[trees, i] += size_j[:, 0]
        distances[trees, i] = distances[trees, :, i] = new_distances
        distances[trees, j] = distances[trees, :, j] = min_distances[trees, j] = np.inf
        # A merged cluster is never nearer than both of its parts, so the other cached minima stay valid.
        is_stale = (nearest_clusters == i[:, None]) | (nearest_clusters == j[:, None])
        is_stale |= new_distances <= min_distances
        is_stale &= np.isfinite(min_distances)
        stale_rows = distances[is_stale]
        nearest_clusters[is_stale] = stale_rows.argmin(axis=1)
        min_distances[is_stale] = stale_rows.min(axis=1)
    return merges


def cut_linkage(merges: np.ndarray, n_clusters: int) -> np.ndarray:
    """Return the labels (trees, points) at `n_clusters` clusters, numbered from 0 by first occurrence."""
    n_trees, n_points = len(merges), merges.shape[1] + 1
    applied_merges = merges[:, : n_points - n_clusters]
    parents, children = applied_merges[..., 0], applied_merges[..., 1]
    roots = np.tile(np.arange(n_points), (n_trees, 1))
    np.put_along_axis(roots, children, parents, axis=1)
    for _ in range(n_points.bit_length()):  # pointer jumping
        roots = np.take_along_axis(roots, roots, axis=1)
    root_labels = np.cumsum(roots == np.arange(n_points), axis=1, dtype=np.int32) - 1
    return np.take_along_axis(root_labels, roots, axis=1)
