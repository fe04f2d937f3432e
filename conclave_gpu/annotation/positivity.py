"""Marker statistics of clusters, and the split of the clusters into negative and positive for each marker."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.labels import group_indices_by_label

CLEAR_EXCESS = 3.25
"""In units of `noise_std`. Clusters in the tail of a skewed marker without signal score up to about 3.1."""
_MIN_EXCESS = 1.5
MINOR_CELL_FRACTION = 0.05
"""Clusters that together have less than this fraction of the cells may be artifacts."""
_MAX_DEBRIS_CELL_FRACTION = 0.15
"""Balanced sampling over-represents debris several times."""
_MIN_DEBRIS_MARKER_FRACTION = 0.75
_MIN_DEBRIS_MARKERS = 4
_RESIDUAL_QUANTILE = 0.98
_MAX_QUANTILE_ROWS = 4096
_MIN_BIMODAL_VARIANCE_FRACTION = 0.75
"""The best threshold explains 0.64 of the variance of a normal distribution, and 0.75 of a uniform one."""
_LOWER_SIGMA_QUANTILE = 0.16
"""The quantile that is one standard deviation below the median of a normal distribution."""
_MIN_POSITIVE_RATIO = 1 / 3
"""The fraction of a marker's bright signal below which a cluster's signal is weak."""
_MIN_OVERLAPPING_POSITIVE_RATIO = 0.6
"""The same for a cluster that overlaps the negative cells. An arcsinh transform compresses ratios."""
_MAX_OVERLAPPING_SIGNAL = 5.0
"""In units of `noise_std`: a cluster with less signal overlaps the negative cells."""


class ClusterProfiles(NamedTuple):
    """Marker statistics of the clusters of one method."""

    medians: np.ndarray  # (clusters, markers), standardized
    sizes: np.ndarray
    noise_std: np.ndarray  # (markers,): the standard deviation within clusters or among negative cells
    is_bimodal: np.ndarray | None = None  # (markers,): whether the cells' values have two modes


class MarkerSplit(NamedTuple):
    """A split of one marker's cluster medians, in units of `noise_std`."""

    negative_mean: float
    max_negative: float


class _CellSplit(NamedTuple):
    """Per marker, the result of Otsu's method on the cells. It does not depend on the clusters."""

    is_bimodal: np.ndarray
    negative_std: np.ndarray


def compute_cluster_profiles(standardized: np.ndarray, cluster_ids: np.ndarray) -> ClusterProfiles:
    """Return the profiles of the clusters in `cluster_ids`, from the cells' `standardized` values."""
    groups = group_indices_by_label(cluster_ids, cluster_ids.max() + 1)
    # Sorting first is faster than `np.median` alone.
    sorted_groups = (np.sort(standardized[row_indices].T.copy()) for row_indices in groups)
    medians = np.array([np.median(values, axis=1) for values in sorted_groups], np.float64)
    residuals = standardized - medians[cluster_ids]
    profiles = ClusterProfiles(medians, np.bincount(cluster_ids), estimate_noise_std(residuals))
    is_extreme = find_extreme_clusters(profiles)[cluster_ids]
    if is_extreme.any():
        profiles = profiles._replace(noise_std=estimate_noise_std(residuals[~is_extreme]))
        standardized = standardized[~is_extreme]
    cell_split = _split_cells(standardized)
    # With few markers, clusters are thin slices of a distribution, and their variance underestimates noise.
    noise_std = np.maximum(profiles.noise_std, cell_split.negative_std)
    return profiles._replace(noise_std=noise_std, is_bimodal=cell_split.is_bimodal)


def estimate_noise_std(residuals: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each column of `residuals`, with saturated values and debris clipped.

    The bound is 4.7 standard deviations of a normal distribution. A median absolute deviation would be 0 for
    sparse counts.
    """
    magnitudes = np.abs(residuals[:: 1 + len(residuals) // _MAX_QUANTILE_ROWS])
    bounds = 2 * np.quantile(magnitudes, _RESIDUAL_QUANTILE, axis=0)
    bounds = np.where(bounds > 0, bounds, np.inf)
    return np.maximum(np.clip(residuals, -bounds, bounds).std(axis=0), 1e-6)


def _split_cells(standardized: np.ndarray) -> _CellSplit:
    """Split each column of `standardized` at the threshold that explains the most variance."""
    values = np.sort(standardized[:: 1 + len(standardized) // _MAX_QUANTILE_ROWS].astype(np.float64), axis=0)
    trimmed_count = int((1 - _RESIDUAL_QUANTILE) * len(values))
    values = values[trimmed_count : len(values) - trimmed_count]
    values = values - values.mean(axis=0)
    lower_counts = np.arange(1, len(values))[:, None]
    between_variances = np.cumsum(values, axis=0)[:-1] ** 2 / (lower_counts * (len(values) - lower_counts))
    is_bimodal = between_variances.max(axis=0, initial=0) > _MIN_BIMODAL_VARIANCE_FRACTION * values.var(
        axis=0
    )
    negative_counts = 1 + between_variances.argmax(axis=0) if len(values) > 1 else np.ones(len(values.T), int)
    # The lower class may consist of far negative outliers, so the estimate from all cells is an upper bound.
    stds = [
        min(_estimate_lower_std(column[:count]), _estimate_lower_std(column))
        for column, count in zip(values.T, negative_counts, strict=True)
    ]
    return _CellSplit(is_bimodal, np.array(stds))


def _estimate_lower_std(sorted_values: np.ndarray) -> float:
    """Return the standard deviation of `sorted_values` from their lower half, which has no dim population."""
    count = len(sorted_values)
    return sorted_values[count // 2] - sorted_values[int(_LOWER_SIGMA_QUANTILE * count)]


def compute_positivity(profiles: ClusterProfiles) -> np.ndarray:
    """Return each (cluster, marker) median's excess over the negative clusters, in units of `noise_std`.

    Otsu's method splits the clusters into negative and positive for each marker. Negative entries are 0.
    Weak signal is negative. Debris and small extreme clusters are scored, but do not move the split.
    """
    intensities = profiles.medians / profiles.noise_std
    positivity = np.zeros_like(intensities)
    if len(intensities) < 2:
        return positivity
    is_reference = ~find_extreme_clusters(profiles)
    cell_fractions = profiles.sizes[is_reference] / profiles.sizes[is_reference].sum()
    for marker_index, column in enumerate(intensities.T):
        split = _split_robustly(column[is_reference], cell_fractions)
        excess = column - split.negative_mean
        is_positive = (column > split.max_negative) & (excess >= _MIN_EXCESS)
        is_positive &= excess >= _compute_weak_signal_limit(excess[is_reference], cell_fractions)
        positivity[is_positive, marker_index] = excess[is_positive]
    return positivity


def _compute_weak_signal_limit(signals: np.ndarray, cell_fractions: np.ndarray) -> float:
    """Return the signal below which a cluster is far dimmer than the marker's bright clusters.

    At least `MINOR_CELL_FRACTION` of the cells reach the bright signal, so saturated cells do not set it.
    """
    order = np.argsort(-signals, kind="stable")
    signals = signals[order]
    bright_signal = signals[np.searchsorted(np.cumsum(cell_fractions[order]), MINOR_CELL_FRACTION)]
    is_overlapping = signals < min(_MIN_OVERLAPPING_POSITIVE_RATIO * bright_signal, _MAX_OVERLAPPING_SIGNAL)
    # Without a gap below the brighter clusters, the signal is a continuum and Otsu's threshold applies.
    is_gap = is_overlapping[1:] & (signals[:-1] - signals[1:] >= _MIN_EXCESS)
    gap_centers = (signals[:-1] + signals[1:])[is_gap] / 2
    return gap_centers.max(initial=_MIN_POSITIVE_RATIO * bright_signal)


def find_extreme_clusters(profiles: ClusterProfiles) -> np.ndarray:
    """Return whether each cluster is clearly brighter than most cells in most markers, like debris."""
    intensities = profiles.medians / profiles.noise_std
    order = np.argsort(intensities, axis=0, kind="stable")
    cumulative_fractions = np.cumsum(profiles.sizes[order], axis=0) / profiles.sizes.sum()
    ranks = (cumulative_fractions < 1 - _MAX_DEBRIS_CELL_FRACTION).sum(axis=0, keepdims=True)
    upper_levels = np.take_along_axis(intensities, np.take_along_axis(order, ranks, axis=0), axis=0)
    extreme_counts = (intensities - upper_levels >= _MIN_EXCESS).sum(axis=1)
    is_extreme = extreme_counts >= _MIN_DEBRIS_MARKER_FRACTION * intensities.shape[1]
    return is_extreme & (extreme_counts >= _MIN_DEBRIS_MARKERS)


def split_by_otsu(intensities: np.ndarray) -> MarkerSplit:
    """Return the split of `intensities` with the greatest between-class variance. Each value counts once."""
    values, count = np.sort(intensities), len(intensities)
    if count < 2:
        return MarkerSplit(values[0], values[0])
    lower_counts = np.arange(1, count)
    lower_means = np.cumsum(values)[:-1] / lower_counts
    upper_means = (values.sum() - lower_means * lower_counts) / (count - lower_counts)
    index = np.argmax(lower_counts * (count - lower_counts) * (upper_means - lower_means) ** 2)
    return MarkerSplit(lower_means[index], values[index])


def _split_robustly(intensities: np.ndarray, cell_fractions: np.ndarray) -> MarkerSplit:
    """Return Otsu's split, unless it only isolates a few cells and the other clusters split clearly too.

    A few saturated or far negative cells then hide no population, and a rare type keeps its own marker.
    """
    best_split = split = split_by_otsu(intensities)
    remaining_budget = MINOR_CELL_FRACTION
    while True:
        is_upper = intensities > split.max_negative
        is_minor = is_upper if cell_fractions[is_upper].sum() < cell_fractions[~is_upper].sum() else ~is_upper
        remaining_budget -= cell_fractions[is_minor].sum()
        if remaining_budget <= 0 or not is_minor.any() or is_minor.all():
            return best_split
        intensities, cell_fractions = intensities[~is_minor], cell_fractions[~is_minor]
        split = split_by_otsu(intensities)
        if _compute_separation(intensities, cell_fractions, split) >= CLEAR_EXCESS:
            best_split = split


def _compute_separation(intensities: np.ndarray, cell_fractions: np.ndarray, split: MarkerSplit) -> float:
    """Return the difference between the mean intensities of the cells above and below `split`."""
    is_upper = intensities > split.max_negative
    if not (cell_fractions[is_upper].any() and cell_fractions[~is_upper].any()):
        return 0.0
    upper_mean = np.average(intensities[is_upper], weights=cell_fractions[is_upper])
    return upper_mean - np.average(intensities[~is_upper], weights=cell_fractions[~is_upper])
