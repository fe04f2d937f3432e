"""Subsampling that over-represents rare populations, so that they have enough cells to form clusters."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.fixed_point import find_nearest_codes
from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.algorithms.labels import group_indices_by_label
from conclave_gpu.algorithms.stratified_sampling import sample_from_groups
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key

_MAX_TRAINING_CELLS = 8_000
_MAX_GROUPS, _MIN_CELLS_PER_GROUP = 64, 25
_MIN_QUOTA = 60
"""Enough cells for a rare population to form a community in the neighbour graph."""
_DISTANT_FRACTION = 0.025
"""This fraction of the subsample is reserved for the cells that are farthest from every group."""


class WeightedRows(NamedTuple):
    rows: np.ndarray  # ascending
    weights: np.ndarray  # float64: the number of cells that each row represents


def select_balanced_rows(backend: Backend, cells: Array, size: int, seed: int) -> WeightedRows:
    """Select `size` of `cells`, from each k-means group in proportion to the square root of its size.

    A population too rare to form a group is far from every centre, so the farthest cells are all selected.
    """
    if size >= len(cells):
        return WeightedRows(np.arange(len(cells)), np.ones(len(cells)))
    training_rows = choose_random_indices(derive_rng_key(seed, "groups"), len(cells), _MAX_TRAINING_CELLS)
    group_count = min(_MAX_GROUPS, size // _MIN_CELLS_PER_GROUP)
    centers, _ = fit_kmeans(
        backend, cells[backend.asarray(training_rows)], group_count, seed, prefer_seeded=True
    )
    groups, distances = map(backend.to_host, find_nearest_codes(backend, cells, centers))
    distant_count = int(_DISTANT_FRACTION * size)
    groups[distances > np.partition(distances, -distant_count - 1)[-distant_count - 1]] = group_count
    group_sizes = np.bincount(groups, minlength=group_count + 1)
    quotas = group_sizes.copy()
    quotas[:-1] = _allocate_root_quotas(group_sizes[:-1], size - group_sizes[-1])
    rows = sample_from_groups(
        group_indices_by_label(groups, len(quotas)), quotas, derive_rng_key(seed, "sample")
    )
    return WeightedRows(rows, group_sizes[groups[rows]] / quotas[groups[rows]])


def _allocate_root_quotas(group_sizes: np.ndarray, total: int) -> np.ndarray:
    """Divide `total` in proportion to the square roots of `group_sizes`, without exceeding any size."""
    quotas = np.zeros_like(group_sizes)
    roots = np.sqrt(group_sizes)
    remaining_root_sum = roots.sum()
    min_quota = min(_MIN_QUOTA, total // (2 * len(group_sizes)))
    # Small groups come first, so that the larger ones share what these cannot fill.
    for group in np.argsort(group_sizes, kind="stable"):
        quota = max(min_quota, round(total * roots[group] / remaining_root_sum))
        quotas[group] = min(quota, group_sizes[group])
        total -= quotas[group]
        remaining_root_sum -= roots[group]
    return quotas
