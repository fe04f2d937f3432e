"""The majority vote of the clustering methods on each clustered cell."""

import numpy as np

from conclave_gpu.algorithms.labels import compute_contingency_table, group_indices_by_label
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.core.arithmetic import ceil_div

UNDECIDED = -1
_SEPARATION_NEIGHBORS = 10
_MIN_NEIGHBOR_PURITY = 0.9
"""A cluster is a separate population if at least this fraction of its cells' neighbours are in it."""
_MAX_OUTLIER_FRACTION = 1 / 3
_MAX_QUERY_CELLS = 200


def count_agreeing_methods(method_labels: np.ndarray) -> np.ndarray:
    """Count the methods that agree with each entry of `method_labels`. Negative labels abstain."""
    return (method_labels[:, :, None] == method_labels[:, None, :]).sum(axis=2) * (method_labels >= 0)


def compute_majority_labels(method_labels: np.ndarray, min_votes: int) -> np.ndarray:
    """Return each cell's label with a strict plurality and at least `min_votes` votes, or UNDECIDED."""
    agreement_counts = count_agreeing_methods(method_labels)
    max_counts = agreement_counts.max(axis=1)
    top_labels = method_labels[np.arange(len(method_labels)), agreement_counts.argmax(axis=1)]
    has_plurality = (agreement_counts == max_counts[:, None]).sum(axis=1) == max_counts
    return np.where(has_plurality & (max_counts >= min_votes), top_labels, UNDECIDED).astype(np.int32)


def restore_separated_clusters(
    backend: Backend,
    cells: Array,
    clusterings: list[np.ndarray],
    method_labels: np.ndarray,
    majority_labels: np.ndarray,
) -> np.ndarray:
    """Return a copy of `majority_labels` in which well-separated, outvoted clusters keep their label.

    A cluster's label describes most of its cells. A method that merged a small population into a large
    cluster gives no evidence about that population, and should not outvote a method that separated it.
    """
    labels, k = majority_labels.copy(), min(_SEPARATION_NEIGHBORS, len(cells) - 1)
    for method_index, clusters in enumerate(clusterings):
        overlap_tables = {
            other_index: compute_contingency_table(clusters, other_clusters)
            for other_index, other_clusters in enumerate(clusterings)
            if other_index != method_index
        }
        for cluster, rows in enumerate(group_indices_by_label(clusters, clusters.max() + 1)):
            label = method_labels[rows[0], method_index]
            if (labels[rows] == label).mean() >= 0.5:
                continue
            is_merged = True
            for other_index, overlaps in overlap_tables.items():
                enclosing_cluster = overlaps[cluster].argmax()
                has_same_label = (method_labels[rows, other_index] == label).mean() >= 0.5
                is_merged &= (
                    has_same_label
                    or 2 * overlaps[cluster, enclosing_cluster] < overlaps[:, enclosing_cluster].sum()
                )
            if is_merged:
                query_rows = rows[:: ceil_div(len(rows), _MAX_QUERY_CELLS)]
                neighbor_indices = backend.to_host(
                    backend.find_neighbors(cells[backend.asarray(query_rows)], cells, k + 1)[0]
                )
                purities = (clusters[neighbor_indices[:, 1:]] == cluster).mean(axis=1)
                # A small cluster often includes a few cells of other types. They keep the majority label.
                is_outlier = purities < 0.5
                if (
                    is_outlier.mean() <= _MAX_OUTLIER_FRACTION
                    and purities[~is_outlier].mean() >= _MIN_NEIGHBOR_PURITY
                ):
                    labels[np.setdiff1d(rows, query_rows[is_outlier])] = label
    return labels
