"""Operations on label vectors, on the host."""

import numpy as np


def relabel_by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber `labels` from 0 by decreasing cluster size, breaking ties by first occurrence."""
    _, first_rows, inverse, sizes = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    return np.argsort(np.lexsort((first_rows, -sizes))).astype(np.int32)[inverse]


def compute_contingency_table(
    row_labels: np.ndarray, column_labels: np.ndarray, shape: tuple[int, int] | None = None
) -> np.ndarray:
    """Return the int64 count of cells for each pair of non-negative `row_labels` and `column_labels`."""
    n_rows, n_columns = shape or (int(row_labels.max()) + 1, int(column_labels.max()) + 1)
    flat_indices = row_labels.astype(np.int64) * n_columns + column_labels
    return np.bincount(flat_indices, minlength=n_rows * n_columns).reshape(n_rows, n_columns)


def group_indices_by_label(labels: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """Return the ascending row indices of each label in `range(n_groups)`."""
    sort_keys = labels.astype(np.min_scalar_type(n_groups))  # NumPy sorts short integers in linear time
    order = np.argsort(sort_keys, kind="stable")
    return np.split(order, np.cumsum(np.bincount(labels, minlength=n_groups))[:-1])


def allocate_even_quotas(sizes: np.ndarray, total: int) -> np.ndarray:
    """Divide `min(total, sum(sizes))` among groups as evenly as possible, without exceeding their `sizes`."""
    quotas, remaining = np.zeros(len(sizes), np.int64), total
    for rank, group in enumerate(np.argsort(sizes, kind="stable")):
        quotas[group] = min(sizes[group], remaining // (len(sizes) - rank))
        remaining -= quotas[group]
    return quotas
