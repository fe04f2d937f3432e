"""Scaling and ordering the rows and columns of heatmaps."""

from typing import Any

import numpy as np

from conclave_gpu.algorithms.agglomerative import compute_linkage, compute_pairwise_squared_distances


def scale_marker_medians(medians: np.ndarray, min_range: Any = None) -> np.ndarray:
    """Min-max scale each column of the (groups, markers) `medians`, dividing by at least `min_range`.

    A marker that barely varies thus stays below 1. `min_range` defaults to a third of the median range.
    """
    lower, upper = np.fmin.reduce(medians), np.fmax.reduce(medians)
    if min_range is None:
        min_range = np.median(np.nan_to_num(upper - lower)) / 3
    return (medians - lower) / np.maximum(upper - lower, np.maximum(min_range, 1e-30))


def compute_heatmap_order(medians: np.ndarray) -> tuple[list[int], list[int]]:
    """Return the row order and the column order of `medians`, each by similarity."""
    scaled_medians = scale_marker_medians(medians)
    return order_by_similarity(scaled_medians), order_by_similarity(scaled_medians.T)


def order_by_similarity(points: np.ndarray) -> list[int]:
    """Return the leaf order of Ward's dendrogram of `points`, joining branches at their closest ends."""
    points = np.nan_to_num(points)
    # Normalize the rows, so that low- and high-intensity rows with the same pattern are adjacent.
    distances = compute_pairwise_squared_distances(
        points / np.hypot(np.linalg.norm(points, axis=1, keepdims=True), 0.2)
    )
    branches = {leaf: [leaf] for leaf in range(len(points))}
    for target_index, source_index in (
        compute_linkage(distances[None], use_ward=True)[0] if len(points) > 1 else ()
    ):
        first, second = branches[target_index], branches.pop(source_index)
        orientations = [(left, right) for left in (first, first[::-1]) for right in (second, second[::-1])]
        left, right = min(orientations, key=lambda pair: distances[pair[0][-1], pair[1][0]])
        branches[target_index] = left + right
    return branches.get(0, [])
