"""Detection of clusters that contain two populations, such as CD4+ and CD8+ T cells in one node."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.labels import group_indices_by_label
from conclave_gpu.core.arithmetic import ceil_div

_MIN_CLUSTER_CELLS = 50
_MAX_TESTED_CELLS = 2000
_MAX_PLOTTED_CELLS = 20_000
_MIN_MINORITY_FRACTION = 0.05


class Mixture(NamedTuple):
    """A cluster's best split into a low and a high group on one marker."""

    cluster: int
    marker: int
    contrast_marker: int  # the other marker on which the two groups differ most
    threshold: float
    minority_fraction: float  # the smaller group's fraction of the cluster
    score: float  # the between-group variance, as a fraction of the marker's variance over all cells
    is_bimodal: bool


class MixtureCells(NamedTuple):
    """A cluster's split, with a subsample of its cells."""

    mixture: Mixture
    cells: np.ndarray
    fraction: float  # the cluster's fraction of all cells


class MixtureSubsamples(NamedTuple):
    """The cells that plots of mixtures need, so that the others can be freed."""

    background: np.ndarray  # a subsample of all cells
    clusters: list[MixtureCells]


def subsample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return a view of up to `max_count` evenly spaced rows."""
    return rows[:: ceil_div(len(rows), max_count)]


def subsample_mixtures(cells: np.ndarray, labels: np.ndarray, mixtures: list[Mixture]) -> MixtureSubsamples:
    """Copy a subsample of all `cells`, and a subsample of the cluster of each of `mixtures`."""
    clusters = []
    for mixture in mixtures:
        rows = np.flatnonzero(labels == mixture.cluster)
        subsample = cells[subsample_rows(rows, _MAX_PLOTTED_CELLS)]
        clusters.append(MixtureCells(mixture, subsample, fraction=len(rows) / len(labels)))
    return MixtureSubsamples(subsample_rows(cells, _MAX_PLOTTED_CELLS).copy(), clusters)


def find_mixtures(cells: np.ndarray, labels: np.ndarray, n_clusters: int) -> list[Mixture]:
    """Return the best split of each cluster with enough cells: bimodal first, then by decreasing score."""
    variances = cells[:: max(1, len(cells) // 100_000)].var(axis=0, dtype=np.float64)
    variances[variances == 0] = np.inf
    splits = [
        _find_best_split(cluster, cells[subsample_rows(rows, _MAX_TESTED_CELLS)], variances)
        for cluster, rows in enumerate(group_indices_by_label(labels, n_clusters))
        if len(rows) >= _MIN_CLUSTER_CELLS
    ]
    mixtures = [split for split in splits if split.score]
    return sorted(mixtures, key=lambda mixture: (not mixture.is_bimodal, -mixture.score))


def _find_best_split(cluster: int, cells: np.ndarray, variances: np.ndarray) -> Mixture:
    """Apply Otsu's method to every marker of `cells`, and return the best split."""
    n_cells = len(cells)
    # Each marker is a contiguous row, which is several times faster to sort and accumulate.
    sorted_values = np.sort(np.ascontiguousarray(cells.T), axis=1).astype(np.float64)
    cells = cells.astype(np.float64)
    split_indices = np.arange(1, n_cells)
    between_variances = np.cumsum(sorted_values[:, :-1] - cells.mean(axis=0)[:, None], axis=1)
    between_variances *= between_variances
    between_variances /= split_indices * (n_cells - split_indices)
    has_enough_cells = np.minimum(split_indices, n_cells - split_indices) >= _MIN_MINORITY_FRACTION * n_cells
    between_variances *= has_enough_cells & (sorted_values[:, 1:] > sorted_values[:, :-1])
    low_counts = between_variances.argmax(axis=1) + 1
    scores = between_variances.max(axis=1) / variances
    is_bimodal = _is_bimodal(sorted_values, low_counts, min_separation=np.sqrt(variances)) & (scores > 0)
    marker = int(np.lexsort((scores, is_bimodal))[-1])
    n_low = int(low_counts[marker])
    low_cells, high_cells = np.split(cells[np.argsort(cells[:, marker])], [n_low])
    contrasts = np.square(low_cells.mean(axis=0) - high_cells.mean(axis=0)) / variances
    contrasts[marker] = -1
    return Mixture(
        cluster=cluster,
        marker=marker,
        contrast_marker=int(contrasts.argmax()),
        threshold=float(sorted_values[marker, n_low - 1 : n_low + 1].mean()),
        minority_fraction=min(n_low, n_cells - n_low) / n_cells,
        score=float(scores[marker]),
        is_bimodal=bool(is_bimodal[marker]),
    )


def _is_bimodal(sorted_values: np.ndarray, low_counts: np.ndarray, min_separation: np.ndarray) -> np.ndarray:
    """Return, per marker, whether the groups' medians are `min_separation` apart with low density between.

    The density test keeps the tail of a peak at zero, common in mass cytometry, from counting as a mode.
    """
    median_ranks = [low_counts // 2, (low_counts + sorted_values.shape[1]) // 2]
    low_median, high_median = sorted_values[np.arange(len(sorted_values)), median_ranks]
    separation = high_median - low_median
    low_density, middle_density, high_density = (
        np.count_nonzero(np.abs(sorted_values - window_center[:, None]) <= separation[:, None] / 6, axis=1)
        for window_center in (low_median, (low_median + high_median) / 2, high_median)
    )
    peak_density = np.minimum(low_density, high_density)
    is_significant = peak_density - middle_density > 3 * np.sqrt(peak_density + middle_density)
    return (separation >= min_separation) & (2 * middle_density < peak_density) & is_significant
