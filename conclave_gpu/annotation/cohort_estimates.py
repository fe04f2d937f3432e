"""Cluster sizes and medians in the whole cohort, estimated from a weighted subsample."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.labels import group_indices_by_label
from conclave_gpu.algorithms.weighted_medians import compute_weighted_medians

PERCENTAGE_COLUMN = "estimated_pct"


class CohortEstimates(NamedTuple):
    """Estimates for the clusters of one method."""

    sizes: np.ndarray  # float64 (clusters,): the number of the cohort's cells
    medians: np.ndarray  # (clusters, markers), standardized


def compute_cohort_estimates(
    standardized: np.ndarray, cluster_ids: np.ndarray, weights: np.ndarray
) -> CohortEstimates:
    """Return the estimates from cells that each represent `weights` cells of the cohort."""
    groups = group_indices_by_label(cluster_ids, cluster_ids.max() + 1)
    medians = [compute_weighted_medians(standardized[rows], weights[rows]) for rows in groups]
    return CohortEstimates(np.bincount(cluster_ids, weights), np.array(medians, np.float64))


def compute_percentages(sizes: np.ndarray) -> np.ndarray:
    """Return `sizes` as percentages of their sum, rounded to one cell in a million."""
    return (100 * sizes / sizes.sum()).round(4)


def has_unequal_weights(weights: np.ndarray | None) -> bool:
    """Return whether `weights` over-represent any cells. A cohort that is clustered in full has only ones."""
    return weights is not None and bool(weights.min() < weights.max())
