"""The threshold that separates a marker's positive cells from its background."""

from typing import NamedTuple

import numpy as np

_BIN_COUNT = 512
_BANDWIDTHS = 4, 8, 12, 18, 27, 40, 60
"""Standard deviations of the smoothing kernels, in bins."""
_COFACTOR_RATIOS = 1 / 16, 1 / 4, 1, 16
"""Multiples of the median magnitude. They give arcsinh scales from nearly logarithmic to nearly linear."""
_MAX_DENSITY_RATIO = 0.75
_MIN_Z_SCORE = 4.0
"""The density at a minimum must be below the peaks on both sides by this many standard errors."""
_MIN_BANDWIDTH_PER_IQR = 0.3
"""A minimum must survive smoothing at the scale of the cells above it. The gaps between the lowest
ion counts do not."""
_MAX_SATURATED_FRACTION = 0.02
_MIN_ZERO_FRACTION = 0.003
_FENCE_FACTOR = 2.0


class Threshold(NamedTuple):
    """A cell is positive if its value is at least `value`. `source` names the rule that gave it."""

    value: float
    source: str


class _DensityMinimum(NamedTuple):
    score: float
    value: float


def fit_threshold(values: np.ndarray) -> Threshold:
    """Return the minimum of the density between two modes of `values`, or else a robust median + SD."""
    values = np.sort(values[np.isfinite(values)]).astype(np.float64)
    if not len(values):
        return Threshold(np.inf, "robust median + SD")
    unsaturated = _drop_saturated_values(values)
    inliers = _drop_outliers(unsaturated)
    # A second mode among the outliers counts only if the other cells have none.
    threshold = _find_density_minimum(_undo_randomization(inliers))
    if threshold is None:
        threshold = _find_gap_above_background(_undo_randomization(inliers))
    if threshold is None and len(inliers) < len(unsaturated):
        threshold = _find_density_minimum(_undo_randomization(unsaturated))
    if threshold is not None:
        return Threshold(threshold, "between modes")
    median = np.median(inliers)
    above_median = np.nextafter(np.float32(median), np.float32(np.inf)) if median else np.finfo("f4").tiny
    return Threshold(max(float(median + inliers.std()), float(above_median)), "robust median + SD")


def _drop_saturated_values(values: np.ndarray) -> np.ndarray:
    """Return sorted `values` without the maximum, if few cells have it: a detector's limit is no mode."""
    stop = int(np.searchsorted(values, values[-1]))
    is_rare = len(values) - stop <= _MAX_SATURATED_FRACTION * len(values)
    return values[:stop] if is_rare and values[0] < values[stop - 1] else values


def _drop_outliers(values: np.ndarray) -> np.ndarray:
    """Return sorted `values` without those far beyond the extreme percentiles."""
    median = values[len(values) // 2]
    varying = values[values != median]  # the percentiles of a sparse marker would all be zero
    if len(varying) < 3:
        return values
    margin = 1 + len(varying) // 100
    low, high = min(varying[margin], median), max(varying[-1 - margin], median)
    fence = _FENCE_FACTOR * (high - low)
    return values[(values >= low - fence) & (values <= high + fence)]


def _undo_randomization(values: np.ndarray) -> np.ndarray:
    """Return `values` with zeros for the negative ones, if their density drops abruptly at zero.

    Mass cytometers spread the counts of zero over (-1, 0], where they would pass for a mode.
    """
    negatives = values[values < 0]
    if not len(negatives):
        return values
    width = -np.median(negatives) / 5
    count_below, count_above = np.diff(np.searchsorted(values, [-width, 0, width]))
    is_randomized = count_below > max(len(negatives) / 20, 2 * count_above + 10)
    return np.maximum(values, 0) if is_randomized else values


def _find_gap_above_background(values: np.ndarray) -> float | None:
    """Return a threshold if the background of sorted `values` is one value, far below all the others."""
    background, signal = values[0], values[values > values[0]] - values[0]
    if not len(signal):
        return None
    steps = np.diff(np.unique(signal))
    if not len(steps):
        return float(background + signal[0] / 2)
    if background or len(signal) > (1 - _MIN_ZERO_FRACTION) * len(values):
        return None
    low = signal[len(signal) // 20]
    # Counts are at least one step above zero without forming a mode.
    is_separate = low >= np.median(signal) / 3 and low > 2 * np.median(steps)
    is_gap_empty = np.count_nonzero(signal < low / 3) <= max(
        0.1 * (len(values) - len(signal)), 0.001 * len(signal)
    )
    return float(low / 3) if is_separate and is_gap_empty else None


def _find_density_minimum(values: np.ndarray) -> float | None:
    """Return the deepest and most balanced minimum of the density of sorted `values`, or None."""
    values = values[values != 0]  # clipping and dropout put a spike at zero, whatever the distribution
    distinct_values, counts = np.unique(values, return_counts=True)
    if len(distinct_values) < 3:
        return None
    # Spreading each value over its rounding interval removes the gaps between integers.
    half_step = np.median(np.diff(distinct_values)) / 2
    midpoints = (distinct_values[1:] + distinct_values[:-1]) / 2
    starts = np.maximum(distinct_values - half_step, np.r_[-np.inf, midpoints])
    stops = np.minimum(distinct_values + half_step, np.r_[midpoints, np.inf])
    knots = np.column_stack([starts, stops]).ravel()
    cumulative_counts = np.column_stack([counts.cumsum() - counts, counts.cumsum()]).ravel().astype(float)
    # A cofactor below the width of the negative population would split it at zero.
    min_cofactor = -2 * np.median(values[values < 0]) if values[0] < 0 else 0
    median_magnitude = np.median(np.abs(values))
    minima = []
    for cofactor in {max(min_cofactor, ratio * median_magnitude) for ratio in _COFACTOR_RATIOS}:
        low, high = np.arcsinh(knots[[0, -1]] / cofactor)
        edges = cofactor * np.sinh(np.linspace(low, high, _BIN_COUNT + 1))
        histogram = np.diff(np.interp(edges, knots, cumulative_counts))
        for bandwidth in _BANDWIDTHS:
            minima += _list_significant_minima(histogram, edges, bandwidth)
    return max(minima).value if minima else None


def _list_significant_minima(
    histogram: np.ndarray, edges: np.ndarray, bandwidth: int
) -> list[_DensityMinimum]:
    # The kernel is not truncated, so that the minimum of an empty interval lies near its middle.
    kernel = np.exp(-0.5 * (np.arange(1 - _BIN_COUNT, _BIN_COUNT) / bandwidth) ** 2)
    kernel = np.maximum(kernel, 1e-150)
    density = np.convolve(histogram, kernel, "valid")
    peaks = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    standard_errors = np.sqrt((peaks + density) / np.sqrt(2))  # of sums of Poisson counts with this kernel
    is_minimum = np.r_[False, (density[1:-1] < density[:-2]) & (density[1:-1] <= density[2:]), False]
    is_minimum &= (density <= _MAX_DENSITY_RATIO * peaks) & (
        peaks - density >= _MIN_Z_SCORE * standard_errors
    )
    lower_counts = histogram.cumsum() - histogram / 2
    smaller_counts = np.minimum(lower_counts, histogram.sum() - lower_counts)
    # Such smoothing would erase a small background below a broad positive mode.
    is_above_rare_mode = (lower_counts < 0.05 * histogram.sum()) & (density < peaks / 3)
    return [
        _DensityMinimum(
            score=float(smaller_counts[index] * (1 - density[index] / peaks[index])),
            value=float(edges[index] + edges[index + 1]) / 2,
        )
        for index in np.flatnonzero(is_minimum)
        if bandwidth >= _MIN_BANDWIDTH_PER_IQR * _compute_iqr(histogram[index:]) or is_above_rare_mode[index]
    ]


def _compute_iqr(histogram: np.ndarray) -> int:
    """Return the interquartile range in bins."""
    cumulative_counts = histogram.cumsum()
    lower, upper = np.searchsorted(cumulative_counts, cumulative_counts[-1] * np.array([0.25, 0.75]))
    return int(upper - lower)
