"""Rescaling each marker so that its negative cells lie near 0 and its positive cells near 1."""

from typing import NamedTuple

import numpy as np

_BIN_COUNT = 64
_MIN_RAW_SKEWNESS = 0.17
"""Intensities are untransformed if the positive cells of most markers exceed this quantile skewness."""
_COFACTOR_FRACTION = 0.1
_MIN_PEAK_TO_VALLEY_RATIO, _MIN_NEGATIVE_PEAK_RATIO = 2, 1.2
_MIN_EFFECT_SIZE = 0.15
"""In standard deviations of another marker, between the negative and the positive cells of this one."""
_MIN_RARE_LEVEL = 5
"""A rare population this far above the bulk's upper half shows that the latter is background."""
_MIN_TAIL_LEVEL = 2
_MIN_DEBRIS_MARKERS = 5
_MIN_LEVEL, _MAX_LEVEL = -1, 3


class MarkerLevels(NamedTuple):
    """Rescaled marker values, and what their distributions show. Masks have the shape (markers,)."""

    cell_levels: np.ndarray
    """float32 (cells, markers): the mean of a cell's own level and that of its neighborhood."""
    neighborhood_levels: np.ndarray
    is_bimodal: np.ndarray
    is_informative: np.ndarray
    """Whether the marker is bimodal or is associated with another marker, unlike noise."""
    has_negative_peak: np.ndarray
    """False if the low values are only the tail of the peak of high values."""


class _Split(NamedTuple):
    """The medians of a marker's negative and positive cells."""

    negative: float
    positive: float

    def rescale(self, values: np.ndarray) -> np.ndarray:
        return (values - self.negative) / (self.positive - self.negative)


def compute_marker_levels(standardized: np.ndarray, neighbor_indices: np.ndarray) -> MarkerLevels:
    """Return the levels of the `standardized` cells. `neighbor_indices` has the shape (cells, neighbors)."""
    is_extreme = standardized > np.quantile(standardized, 0.99, axis=0)
    is_regular = is_extreme.sum(axis=1) < max(_MIN_DEBRIS_MARKERS, standardized.shape[1] / 2)
    values = np.array(standardized.T, np.float32, order="C")
    regular_values = np.ascontiguousarray(values[:, is_regular])
    # Indicators keep the brightest cells from dominating the test of association.
    is_high = regular_values > regular_values.mean(axis=1, keepdims=True)
    covariates = (
        (is_high - is_high.mean(axis=1, keepdims=True)) / (is_high.std(axis=1, keepdims=True) + 1e-9)
    ).astype(np.float32)
    if _is_untransformed(regular_values):
        for marker_index, own in enumerate(regular_values):
            split = _select_split(own, own, np.delete(covariates, marker_index, axis=0))
            values[marker_index] = _compress_intensities(values[marker_index], split)
    results = []
    for marker_index, own in enumerate(values):
        neighborhood = own[neighbor_indices].mean(axis=1)
        smoothed = (own + neighborhood) / 2
        other_covariates = np.delete(covariates, marker_index, axis=0)
        split = _select_split(smoothed[is_regular], own[is_regular], other_covariates)
        split = _move_split_above_noise(split, smoothed[is_regular], own[is_regular], other_covariates)
        own_levels = split.rescale(own[is_regular])
        is_bimodal = _is_bimodal(own_levels)
        negative_peak, valley, _ = _measure_peaks(split.rescale(smoothed[is_regular]))
        results.append(
            (
                np.clip(split.rescale(smoothed), _MIN_LEVEL, _MAX_LEVEL),
                np.clip(split.rescale(neighborhood), _MIN_LEVEL, _MAX_LEVEL),
                is_bimodal,
                is_bimodal
                or any(
                    _is_associated(own_levels > level, other_covariates) for level in (0.5, _MIN_TAIL_LEVEL)
                ),
                negative_peak > _MIN_NEGATIVE_PEAK_RATIO * valley,
            )
        )
    return MarkerLevels(*(np.stack(field, axis=-1) for field in zip(*results, strict=True)))


def _is_untransformed(values: np.ndarray) -> bool:
    """Return whether the positive cells of most markers in `values` (markers, cells) are right-skewed."""
    skewnesses = []
    for row in values:
        if (is_positive := _find_common_split(row).rescale(row) > 0.5).any():
            low, median, high = np.quantile(row[is_positive], [0.1, 0.5, 0.9])
            skewnesses.append((high + low - 2 * median) / (high - low + 1e-9))
    return bool(skewnesses and np.quantile(skewnesses, 0.25) > _MIN_RAW_SKEWNESS)


def _compress_intensities(values: np.ndarray, split: _Split) -> np.ndarray:
    """Return the arcsinh of one marker's `values`. On a linear scale, dim positive cells look negative."""
    floor = np.quantile(values, 0.05)
    # The cofactor spans the background, so that its noise is not stretched.
    cofactor = _COFACTOR_FRACTION * (split.positive - split.negative) + 2 * max(split.negative - floor, 0)
    return np.arcsinh(np.maximum(values - floor, 0) / cofactor)


def _select_split(smoothed: np.ndarray, own: np.ndarray, covariates: np.ndarray) -> _Split:
    """Split the bulk of the cells, unless that is background and a rare population lies apart from it."""
    split = _find_common_split(smoothed)
    if _is_bimodal(split.rescale(own)):
        return split
    # Square roots of the counts give a rare population enough weight.
    rare_split = _find_split(smoothed, max_quantile=0.9995, count_exponent=0.5)
    is_rare = rare_split.rescale(own) > 0.5
    # Saturated values also lie apart, but they occur in cells of any type.
    if not _is_associated(is_rare, covariates):
        return split
    is_distant = rare_split.positive - split.negative > _MIN_RARE_LEVEL * (split.positive - split.negative)
    is_bulk_noise = not _is_associated(split.rescale(own[~is_rare]) > 0.5, covariates[:, ~is_rare])
    return rare_split if is_distant or (is_bulk_noise and _is_bimodal(rare_split.rescale(own))) else split


def _move_split_above_noise(
    split: _Split, smoothed: np.ndarray, own: np.ndarray, covariates: np.ndarray
) -> _Split:
    """Return `split`, or a split between the bulk and the upper tail if only the tail has a signal.

    A tail of artifacts or rare cells makes a marker informative. A `split` within its noise would then make
    half of all cells positive.
    """
    levels = split.rescale(own)
    is_tail = levels > _MIN_TAIL_LEVEL
    if (
        _is_bimodal(levels)
        or not _is_associated(is_tail, covariates)
        or _is_associated(levels[~is_tail] > 0.5, covariates[:, ~is_tail])
    ):
        return split
    return _Split(float(np.median(smoothed[~is_tail])), float(np.median(own[is_tail])))


def _find_common_split(values: np.ndarray) -> _Split:
    return _find_split(values, max_quantile=0.99, count_exponent=1)


def _find_split(values: np.ndarray, *, max_quantile: float, count_exponent: float) -> _Split:
    """Split `values`, clipped at `max_quantile`, by Otsu's method on counts raised to `count_exponent`."""
    lower, upper = map(float, np.quantile(values, [0.005, max_quantile]))
    if upper - lower < 1e-6 * max(1, abs(upper)):
        upper = float(values.max())
    if upper - lower < 1e-6 * max(1, abs(upper)):
        return _Split(lower, lower + max(1, abs(upper)))
    bins = np.clip((values - lower) * (_BIN_COUNT / (upper - lower)), 0, _BIN_COUNT - 1).astype(np.intp)
    weights = np.bincount(bins, minlength=_BIN_COUNT) ** float(count_exponent)
    masses, moments = np.cumsum(weights), np.cumsum(weights * np.arange(_BIN_COUNT))
    between_variances = (moments[-1] * masses[:-1] - masses[-1] * moments[:-1]) ** 2 / (
        masses[:-1] * (masses[-1] - masses[:-1])
    )
    is_positive = bins > between_variances.argmax()
    return _Split(float(np.median(values[~is_positive])), float(np.median(values[is_positive])))


def _measure_peaks(levels: np.ndarray) -> tuple[int, int, int]:
    """Return the histogram's highest count near level 0, its lowest near 0.5 and its highest near 1."""
    counts = np.histogram(levels, 12, (-0.25, 1.25))[0].tolist()
    return max(counts[:4]), min(counts[4:8]), max(counts[8:])


def _is_bimodal(levels: np.ndarray) -> bool:
    negative_peak, valley, positive_peak = _measure_peaks(levels)
    # The square root allows for counting noise.
    return bool(
        min(negative_peak, positive_peak) > _MIN_PEAK_TO_VALLEY_RATIO * (valley + np.sqrt(valley) + 1)
    )


def _is_associated(is_positive: np.ndarray, covariates: np.ndarray) -> bool:
    """Return whether a row of `covariates` (z-scores) differs between the positive and the other cells."""
    minority = is_positive if is_positive.mean() < 0.5 else ~is_positive
    if not minority.any():
        return False
    differences = np.abs(covariates[:, minority].mean(axis=1)) / (1 - minority.mean())
    standard_error = 1 / np.sqrt(minority.sum() * (1 - minority.mean()))
    return bool(differences.max(initial=0) > max(_MIN_EFFECT_SIZE, 3.5 * standard_error))
