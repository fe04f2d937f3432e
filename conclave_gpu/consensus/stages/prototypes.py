"""Prototypes: balls that cover the training cells. A cell outside all of them is flagged unlike_template."""

import numpy as np

from conclave_gpu.algorithms.labels import group_indices_by_label
from conclave_gpu.core.rng import derive_rng_key, generate_permutation

_MAX_CELLS_PER_TYPE = 1_000
_MIN_CELLS_PER_PROTOTYPE = 25
_LLOYD_ITERATIONS = 3
_RADIUS_QUANTILE = 0.99
_RADIUS_FACTOR = 1.2
_SMALL_GROUP_CORRECTION = 8


def fit_prototypes(
    features: np.ndarray, labels: np.ndarray, seed: int, *, prototype_count: int, min_squared_radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 centers and squared radii: one per label, or up to `prototype_count` if that is more."""
    groups = [rows for rows in group_indices_by_label(labels, labels.max() + 1) if len(rows)]
    cumulative_weights = np.cumsum(np.sqrt([len(rows) for rows in groups]))
    extra_counts = max(prototype_count - len(groups), 0) * cumulative_weights / cumulative_weights[-1]
    quotas = 1 + np.diff(np.rint(extra_counts), prepend=0).astype(np.int64)
    centers, squared_radii = [], []
    for index, (rows, quota) in enumerate(zip(groups, quotas, strict=True)):
        order = generate_permutation(derive_rng_key(seed, "prototypes", index), len(rows))
        cells = features[rows[order[:_MAX_CELLS_PER_TYPE]]]
        for members in _split_cells(cells, min(quota, max(len(cells) // _MIN_CELLS_PER_PROTOTYPE, 1))):
            centers.append(_compute_mean(members))
            squared_distances = _compute_squared_distances(members, centers[-1])
            # A small group's own distances underestimate those of new cells.
            factor = _RADIUS_FACTOR * (1 + _SMALL_GROUP_CORRECTION / len(members))
            squared_radii.append(factor * np.quantile(squared_distances, _RADIUS_QUANTILE))
    return np.stack(centers), np.maximum(squared_radii, min_squared_radius).astype(np.float32)


def _split_cells(cells: np.ndarray, group_count: int) -> list[np.ndarray]:
    """Return up to `group_count` non-empty groups of shuffled `cells`, by Lloyd's iterations."""
    centers = list(cells[:group_count])
    for _ in range(_LLOYD_ITERATIONS):
        assignments = np.argmin([_compute_squared_distances(cells, center) for center in centers], axis=0)
        groups = [cells[rows] for rows in group_indices_by_label(assignments, len(centers)) if len(rows)]
        centers = [_compute_mean(group) for group in groups]
    return groups


def _compute_mean(cells: np.ndarray) -> np.ndarray:
    return cells.mean(axis=0, dtype=np.float64).astype(np.float32)


def _compute_squared_distances(cells: np.ndarray, center: np.ndarray) -> np.ndarray:
    return np.square(cells - center).sum(axis=1, dtype=np.float64)
