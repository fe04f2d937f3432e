"""One update of the batch SOM algorithm, from per-node sums."""

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.protocol import BatchUpdate, MapBatch

_ALPHA, _RADIUS, _REINITIALIZATION = range(3)
"""Columns of the update's per-map parameters."""
_INSIDE, _RING = range(2)
"""Rows of the neighborhood sums: nodes within the radius, and nodes in the next ring."""


@jit_inline
def _find_donor_node(grid_distances: np.ndarray, counts: np.ndarray, tie_direction: int) -> int:
    """Return the nearest node with a nonzero count, or -1 if there is none.

    Ties go to the largest count if `tie_direction` is 1, and to the smallest if it is -1.
    """
    donor, min_key = -1, 0
    for node in range(len(counts)):
        sort_key = (np.int64(grid_distances[node]) << 32) - tie_direction * counts[node]
        if counts[node] and (donor < 0 or sort_key < min_key):
            donor, min_key = node, sort_key
    return donor


@jit_cached
def apply_batch_update(
    maps: MapBatch,
    sums: np.ndarray,
    counts: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    update: BatchUpdate,
    start: int,
    stop: int,
) -> None:
    """Update the codes whose flat (map, node) index is in [start, stop)."""
    codes = maps.codes
    n_nodes, n_markers = codes.shape[1:]
    neighborhood_sums, inverse_scale = np.empty((2, n_markers), np.int64), np.empty(n_markers)
    for marker in range(n_markers):
        inverse_scale[marker] = 1 / np.float64(scale[marker])
    for flat_index in range(start, stop):
        map_index, node = divmod(flat_index, n_nodes)
        if node >= maps.sizes[map_index]:
            continue
        alpha, radius = update.rates[map_index, _ALPHA], update.rates[map_index, _RADIUS]
        reinitialization = update.rates[map_index, _REINITIALIZATION]
        code, grid_distances = codes[map_index, node], update.node_distances[map_index, node]
        node_counts, node_sums = counts[map_index, : maps.sizes[map_index]], sums[map_index]
        update.hit_counts[map_index, node] += node_counts[node]
        if reinitialization != 0 and update.hit_counts[map_index, node] == 0:
            donor = _find_donor_node(grid_distances, node_counts, int(reinitialization))
            for marker in range(n_markers if donor >= 0 else 0):
                scaled_mean = node_sums[donor, marker] / node_counts[donor]
                code[marker] = scaled_mean * inverse_scale[marker] + center[marker]
            continue

        integer_radius, inside_count, ring_count = np.floor(radius), 0, 0
        ring_weight = radius - integer_radius
        max_distance = int(min(integer_radius + (ring_weight > 0), 2.0**31))
        neighborhood_sums[:] = 0
        for neighbor in range(len(node_counts)):
            if grid_distances[neighbor] <= max_distance:
                is_in_ring = int(grid_distances[neighbor] > integer_radius)
                inside_count += (1 - is_in_ring) * node_counts[neighbor]
                ring_count += is_in_ring * node_counts[neighbor]
                for marker in range(n_markers):
                    neighborhood_sums[is_in_ring, marker] += node_sums[neighbor, marker]
        weight = inside_count + ring_weight * ring_count
        if weight > 0:
            step_size = alpha / (1 - alpha + alpha * weight)
            for marker in range(n_markers):
                value = np.float64(code[marker])
                total = neighborhood_sums[_INSIDE, marker] + ring_weight * neighborhood_sums[_RING, marker]
                residual = total * inverse_scale[marker] - weight * (value - center[marker])
                code[marker] = value + residual * step_size
