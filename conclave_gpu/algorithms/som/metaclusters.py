"""Metaclustering of a map's codes: FlowSOM's consensus clustering (Monti et al. 2003), or Ward linkage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import numpy as np

from conclave_gpu.algorithms.agglomerative import (
    compute_correlation_distances,
    compute_linkage,
    compute_pairwise_squared_distances,
    cut_linkage,
    get_linkage_batch_size,
)
from conclave_gpu.backends.protocol import MAX_CODES
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.rng import choose_random_indices, derive_rng_key
from conclave_gpu.core.settings import Bounds, OneOf, ValidatedSettings

METACLUSTERING_METHODS = ("consensus", "correlation", "ward")
_RESAMPLE_COUNT = 100

MetaclusterCount = Annotated[int, Bounds(1, MAX_CODES)]
MetaclusteringMethod = Annotated[str, OneOf(METACLUSTERING_METHODS)]


def get_max_metaclusters(n_nodes: int, method: str) -> int:
    """Return the maximum cluster count of `method`. For a consensus it is the size of a resample."""
    return n_nodes if method == "ward" else max(1, n_nodes * 9 // 10)


@dataclass(frozen=True)
class MetaclusterSettings(ValidatedSettings):
    """Metaclustering options. If `n_clusters` is None, the elbow rule selects up to `max_clusters`."""

    setting_path = "metaclustering"

    n_clusters: MetaclusterCount | None = 10
    method: MetaclusteringMethod = "consensus"
    max_clusters: MetaclusterCount = 50

    def validate_node_count(self, n_nodes: int) -> None:
        """Raise `InputError` if `n_clusters` exceeds the maximum for a map of `n_nodes`."""
        max_count = get_max_metaclusters(n_nodes, self.method)
        if (self.n_clusters or 1) > max_count:
            raise InputError(
                f"{self.method.capitalize()} metaclustering of {n_nodes} nodes supports up to {max_count} "
                f"metaclusters; got {self.n_clusters}. Request fewer metaclusters, or use a larger grid."
            )


def compute_metaclusters(codes: np.ndarray, settings: MetaclusterSettings, seed: int) -> np.ndarray:
    """Return each node's metacluster (int32), numbered from 0 by first occurrence. `codes` are unweighted."""
    settings.validate_node_count(len(codes))
    if settings.n_clusters is not None:
        return compute_code_partitions(codes, [settings.n_clusters], settings.method, seed)[0]
    max_count = min(settings.max_clusters, get_max_metaclusters(len(codes), settings.method))
    candidates = compute_code_partitions(codes, range(1, max_count + 1), settings.method, seed)
    inertias = np.array([_compute_inertia(codes, labels) for labels in candidates])
    return candidates[find_elbow(inertias) - 1]


def compute_code_partitions(
    codes: np.ndarray, cluster_counts: Sequence[int], method: str, seed: int
) -> list[np.ndarray]:
    """Return the nodes' metaclusters for each of `cluster_counts`, independently of the other counts."""
    if method == "ward":
        merges = compute_linkage(compute_pairwise_squared_distances(codes)[None], use_ward=True)
        return [cut_linkage(merges, count)[0] for count in cluster_counts]
    n_nodes = len(codes)
    distances = (
        compute_correlation_distances(codes)
        if method == "correlation"
        else np.sqrt(compute_pairwise_squared_distances(codes))
    )
    resample_size = get_max_metaclusters(n_nodes, method)
    rng_keys = (
        derive_rng_key(seed, "consensus", resample_index) for resample_index in range(_RESAMPLE_COUNT)
    )
    resamples = np.array([choose_random_indices(rng_key, n_nodes, resample_size) for rng_key in rng_keys])
    merges = _compute_average_linkages(
        (distances[np.ix_(nodes, nodes)] for nodes in resamples), resample_size
    )
    cosampled_counts = np.maximum(_count_cooccurrences(resamples, np.zeros_like(resamples), n_nodes), 1)
    consensus_distances = (
        1 - _count_cooccurrences(resamples, cut_linkage(merges, count), n_nodes) / cosampled_counts
        for count in cluster_counts
    )
    trees = _compute_average_linkages(consensus_distances, n_nodes)
    return [cut_linkage(tree[None], count)[0] for tree, count in zip(trees, cluster_counts, strict=True)]


def _compute_average_linkages(distance_matrices: Iterator[np.ndarray], n_points: int) -> np.ndarray:
    batches = iter(lambda: list(islice(distance_matrices, get_linkage_batch_size(n_points))), [])
    return np.concatenate([compute_linkage(np.array(batch)) for batch in batches])


def _count_cooccurrences(resamples: np.ndarray, labels: np.ndarray, n_nodes: int) -> np.ndarray:
    """Return, for each pair of different nodes, the number of `resamples` in which their `labels` match."""
    # A node that is not in a resample gets a unique negative label.
    node_labels = np.tile(-1 - np.arange(n_nodes, dtype=np.int16), (len(resamples), 1))
    np.put_along_axis(node_labels, resamples, labels, axis=1)
    counts = np.zeros((n_nodes, n_nodes), np.uint8)
    for row in node_labels:
        counts += row[:, None] == row
    return counts


def _compute_inertia(codes: np.ndarray, labels: np.ndarray) -> float:
    """Return the sum of squared distances from `codes` to the means of their metaclusters."""
    sums = np.zeros((labels.max() + 1, codes.shape[1]))
    np.add.at(sums, labels, codes)
    means = sums / np.bincount(labels)[:, None]
    return float(np.square(codes - means[labels]).sum())


def find_elbow(inertias: np.ndarray) -> int:
    """Return the 1-based cluster count at which two lines best fit the smoothed `inertias`, as in FlowSOM."""
    curve = inertias.astype(np.float64)
    if len(curve) < 3:
        return len(curve)
    for k in range(1, len(curve) - 1):
        curve[k] = 0.8 * curve[k] + 0.1 * curve[k - 1] + 0.1 * curve[k + 1]
    residuals = [_sum_residuals(curve[:k]) + _sum_residuals(curve[k:]) for k in range(1, len(curve) - 1)]
    return 2 + int(np.argmin(residuals))


def _sum_residuals(values: np.ndarray) -> float:
    """Return the sum of the absolute residuals of a least-squares line through `values`."""
    if len(values) < 3:
        return 0.0
    x, y = np.arange(len(values)) - (len(values) - 1) / 2, values - values.mean()
    return float(np.abs(y - x * (x * y).sum() / (x * x).sum()).sum())
