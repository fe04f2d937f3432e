"""Reference primitives in float64 and Python integers, which share no code with the package."""

import numpy as np
from scipy.spatial.distance import cdist

from conclave_gpu.backends.protocol import Metric

_SCIPY_METRIC_NAMES = {
    Metric.MANHATTAN: "cityblock",
    Metric.EUCLIDEAN: "euclidean",
    Metric.CHEBYSHEV: "chebyshev",
}


def compute_distances(cells, codes, metric):
    if metric == Metric.COSINE:
        return np.nan_to_num(cdist(cells, codes, "cosine"), nan=1.0)
    return cdist(cells, codes, _SCIPY_METRIC_NAMES[metric])


def sample_row_indices(rng_key, start, stop, n_cells):
    """Return the row that SplitMix64 selects at each step in [`start`, `stop`)."""
    rows = []
    for step in range(int(start), int(stop)):
        bits = (int(rng_key) + (step + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        rows.append(int(((bits ^ bits >> 31) >> 11) / 2**53 * n_cells))
    return np.array(rows, np.int64)


def compute_code_sums(cells, maps, center, scale, metric, step_ranges):
    sums, counts = np.zeros(maps.codes.shape, np.int64), np.zeros(maps.codes.shape[:2], np.int64)
    for map_index, size in enumerate(maps.sizes):
        sampled_cells = (
            cells[sample_row_indices(*(array[map_index] for array in step_ranges), len(cells))]
            if step_ranges
            else cells
        )
        nearest_nodes = compute_distances(sampled_cells, maps.codes[map_index, :size], metric).argmin(axis=1)
        np.add.at(sums[map_index], nearest_nodes, np.rint((sampled_cells - center) * scale).astype(np.int64))
        np.add.at(counts[map_index], nearest_nodes, 1)
    return sums, counts


def update_codes(maps, sums, counts, center, scale, update):
    updated_codes, hit_counts = maps.codes.astype(np.float64), update.hit_counts.copy()
    for map_index, size in enumerate(maps.sizes):
        (alpha, radius, reseed_mode), node_counts = update.rates[map_index], counts[map_index, :size]
        means = sums[map_index, :size] / np.maximum(node_counts, 1)[:, None] / scale + center
        hit_counts[map_index, :size] += node_counts
        for node, grid_distances in enumerate(update.node_distances[map_index, :size, :size]):
            weights = np.clip(radius + 1 - grid_distances, 0, 1) * node_counts
            if reseed_mode and not hit_counts[map_index, node] and node_counts.any():
                updated_codes[map_index, node] = means[
                    np.lexsort([-reseed_mode * node_counts, grid_distances, node_counts == 0])[0]
                ]
            elif count := weights.sum():
                step_fraction = alpha * count / (1 - alpha + alpha * count)
                updated_codes[map_index, node] += step_fraction * (
                    np.average(means, 0, weights) - updated_codes[map_index, node]
                )
    return updated_codes, hit_counts


def train_online_som(cells, maps, schedule, metric, step_ranges):
    trained_codes = maps.codes.astype(np.float64)
    for map_index, size in enumerate(maps.sizes):
        codes, (total_steps, alpha, radius, grid_distances) = (
            trained_codes[map_index, :size],
            (array[map_index] for array in schedule),
        )
        rows = sample_row_indices(*(array[map_index] for array in step_ranges), len(cells))
        for step, cell in enumerate(cells[rows], int(step_ranges.starts[map_index])):
            best_node = compute_distances([cell], codes, metric).argmin()
            is_neighbor = grid_distances[best_node, :size] <= np.interp(step, [0, total_steps], radius)
            codes[is_neighbor] += np.interp(step, [0, total_steps], alpha) * (cell - codes[is_neighbor])
    return trained_codes


def find_neighbors(queries, references, k, exclude_self=False):
    squared_distances = np.array(
        [np.nansum((references - query) ** 2, axis=1) for query in queries.astype(np.float64)]
    )
    if exclude_self:
        np.fill_diagonal(squared_distances, np.inf)
    indices = np.argsort(squared_distances, axis=1, kind="stable")[:, :k]
    return indices, np.take_along_axis(squared_distances, indices, axis=1)


def count_neighbor_votes(queries, references, labels, k):
    indices, squared_distances = find_neighbors(queries, references, k)
    counts = (labels[indices][..., None] == np.arange(labels.max() + 1)).sum(axis=1)
    majority_labels = counts.argmax(axis=2)
    agreement_counts = counts[np.arange(len(queries)), :, majority_labels[:, 0]]
    return (
        majority_labels,
        counts.max(axis=2),
        agreement_counts,
        squared_distances[:, 0],
        squared_distances[:, -1],
    )


def count_shared_neighbors(graph):
    neighbor_sets = [set(row) for row in graph.tolist()]
    shared_counts = [
        [len(neighbor_sets[cell] & neighbor_sets[neighbor]) for neighbor in row]
        for cell, row in enumerate(graph)
    ]
    return shared_counts, [
        [cell in neighbor_sets[neighbor] for neighbor in row] for cell, row in enumerate(graph)
    ]
