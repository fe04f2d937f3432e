"""Filters, z-scores and group means of a (features, fields) matrix, fitted on any subset of fields."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.spatial.catalog import FULL_FIELD, Feature, add_compartment_suffix
from conclave_gpu.spatial.field import divide_or_nan
from conclave_gpu.spatial.settings import FeatureSettings

EXCLUSION_REASONS = (
    "",
    "no field has a value",
    "the marker is rarely positive in this type",
    "correlated with a single marker, or with the target's density",
    "the same in every field",
    "rarely present in this compartment",
    "correlated with the whole field",
)
# Indices in `EXCLUSION_REASONS`.
RETAINED, _NO_VALUES, _RARELY_POSITIVE, _REDUNDANT, _CONSTANT, _RARELY_PRESENT, _FIELD_CORRELATED = range(7)
FIRST_FILTER_REASON = _CONSTANT
"""Features with this reason or a later one are in `combined_feature_data`, but not in the filtered table."""
_MIN_RELATIVE_STD = 1e-12
_SORT_BLOCK_ROWS = 256


class FilterResult(NamedTuple):
    """Per feature: an index in `EXCLUSION_REASONS` (0 if retained), the mean and the sample SD."""

    reason_codes: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    def compute_z_scores(
        self, values: np.ndarray, feature_indices: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Standardize `values`, which has one row for each of `feature_indices`."""
        return divide_or_nan(values - self.mean[feature_indices, None], self.std[feature_indices, None])


class FeaturePreprocessor:
    """Fits filters and z-scores on `values`: float64 (features, fields), NaN where missing.

    Each feature is sorted once, and all fits reuse that order.
    """

    def __init__(self, features: Sequence[Feature], values: np.ndarray, settings: FeatureSettings) -> None:
        self.values, self.settings = values, settings
        self._sort_order = np.empty(values.shape, np.int32)
        for start in range(0, len(values), _SORT_BLOCK_ROWS):
            rows = slice(start, start + _SORT_BLOCK_ROWS)
            self._sort_order[rows] = np.argsort(values[rows], axis=1)
        index_by_name = {feature.feature_name_unique: index for index, feature in enumerate(features)}
        self._full_field_indices = np.array([index_by_name[feature.feature_name] for feature in features])
        self._needs_expression = np.array([feature.needs_expression for feature in features])
        self._is_regional = np.array([feature.compartment != FULL_FIELD for feature in features])
        redundancy_pairs = [
            (index, index_by_name.get(add_compartment_suffix(name, feature.compartment), index_by_name[name]))
            for index, feature in enumerate(features)
            for name in feature.redundant_with
        ]
        self._redundancy_pairs = np.array(redundancy_pairs, np.int64).reshape(-1, 2)
        self._is_distance = np.array([feature.feature_type == "linear_distance" for feature in features])

    def compute_correlations(self, pairs: np.ndarray, field_mask: np.ndarray) -> np.ndarray:
        """Return Spearman's coefficient for `pairs` of feature indices, over the fields in `field_mask`.

        It is NaN if fewer than three of those fields have both values.
        """
        coefficients = np.empty(len(pairs))
        _compute_spearman(
            self.values, self._sort_order, np.ascontiguousarray(pairs), field_mask, coefficients
        )
        return coefficients

    def fit(self, field_mask: np.ndarray | None = None) -> FilterResult:
        """Apply every filter, using only the fields in `field_mask` (by default all)."""
        field_mask = np.ones(self.values.shape[1], bool) if field_mask is None else field_mask
        settings, full_field_indices = self.settings, self._full_field_indices
        value_counts, nonzero_counts, mean, std = np.empty((4, len(full_field_indices)))
        has_any_region = np.zeros(self.values.shape, bool)
        _compute_moments(
            self.values,
            field_mask,
            full_field_indices,
            value_counts,
            nonzero_counts,
            mean,
            std,
            has_any_region,
        )
        std[~(std > _MIN_RELATIVE_STD * np.abs(mean))] = np.nan
        reason_codes = np.zeros(len(full_field_indices), np.int8)

        def exclude_features(reason_code: int, selection: np.ndarray) -> None:
            reason_codes[selection] = np.where(reason_codes[selection], reason_codes[selection], reason_code)

        exclude_features(_NO_VALUES, value_counts == 0)
        is_expressed = mean[full_field_indices] > settings.min_positive
        exclude_features(_RARELY_POSITIVE, self._needs_expression & ~is_expressed)

        pairs = self._redundancy_pairs[reason_codes[self._redundancy_pairs[:, 0]] == RETAINED]
        candidates = pairs[:, 0]
        coefficients, limit = self.compute_correlations(pairs, field_mask), settings.max_rival_correlation
        is_redundant = np.where(
            self._is_distance[candidates], np.abs(coefficients) >= limit, coefficients > limit
        )
        exclude_features(_REDUNDANT, candidates[is_redundant])

        exclude_features(_CONSTANT, np.isnan(std))
        min_counts = settings.min_present * has_any_region.sum(axis=1)[full_field_indices]
        exclude_features(_RARELY_PRESENT, self._is_regional & (nonzero_counts < min_counts))

        candidates = np.flatnonzero(self._is_regional & (reason_codes == RETAINED))
        pairs = np.column_stack([candidates, full_field_indices[candidates]])
        is_correlated = self.compute_correlations(pairs, field_mask) > settings.max_correlation
        exclude_features(_FIELD_CORRELATED, candidates[is_correlated])
        return FilterResult(reason_codes, mean, std)


def compute_group_moments(
    values: np.ndarray, groups: np.ndarray, n_groups: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and sample SD (features, n_groups) of the columns in each group, ignoring group -1."""
    means, stds = np.full((2, len(values), n_groups), np.nan)
    order = np.argsort(groups, kind="stable")
    bounds = np.searchsorted(groups[order], np.arange(n_groups + 1))
    for group in range(n_groups):
        group_values = values[:, order[bounds[group] : bounds[group + 1]]]
        value_counts = (~np.isnan(group_values)).sum(axis=1)
        means[:, group] = divide_or_nan(np.nansum(group_values, axis=1), value_counts)
        sum_of_squares = np.nansum((group_values - means[:, group, None]) ** 2, axis=1)
        stds[:, group] = np.sqrt(divide_or_nan(sum_of_squares, value_counts - 1))
    return means, stds


@jit_cached
def _compute_moments(
    values: np.ndarray,
    field_mask: np.ndarray,
    full_field_indices: np.ndarray,
    value_counts: np.ndarray,
    nonzero_counts: np.ndarray,
    mean: np.ndarray,
    std: np.ndarray,
    has_any_region: np.ndarray,
) -> None:
    """Fill the last five arrays. `has_any_region` marks the fields where any region has the feature."""
    for feature in range(len(values)):
        count, nonzero_count, total, sum_of_squares = 0, 0, 0.0, 0.0
        for field in range(len(field_mask)):
            value = values[feature, field]
            if field_mask[field] and not np.isnan(value):
                count, nonzero_count, total = count + 1, nonzero_count + (value != 0), total + value
                has_any_region[full_field_indices[feature], field] = True
        for field in range(len(field_mask)):
            value = values[feature, field]
            if field_mask[field] and not np.isnan(value):
                sum_of_squares += (value - total / count) ** 2
        value_counts[feature], nonzero_counts[feature], mean[feature] = count, nonzero_count, total / count
        std[feature] = np.sqrt(sum_of_squares / (count - 1)) if count > 1 else np.nan


@jit_inline
def _compute_ranks(
    values: np.ndarray, order: np.ndarray, is_valid: np.ndarray, valid_indices: np.ndarray, ranks: np.ndarray
) -> int:
    """Fill `ranks` with the centred ranks of the valid `values`, ties averaged. Return their count."""
    count = 0
    for field in order:
        valid_indices[count] = field
        count += is_valid[field]
    start = 0
    while start < count:
        stop = start + 1
        while stop < count and values[valid_indices[stop]] == values[valid_indices[start]]:
            stop += 1
        for i in range(start, stop):
            ranks[valid_indices[i]] = (start + stop - count) / 2
        start = stop
    return count


@jit_cached
def _compute_spearman(
    values: np.ndarray, order: np.ndarray, pairs: np.ndarray, field_mask: np.ndarray, coefficients: np.ndarray
) -> None:
    is_valid = field_mask.copy()
    valid_indices, ranks = np.empty(len(field_mask), np.int64), np.empty((2, len(field_mask)))
    for pair in range(len(pairs)):
        first, second = pairs[pair, 0], pairs[pair, 1]
        for field in range(len(field_mask)):
            is_valid[field] = field_mask[field] and not np.isnan(values[first, field] + values[second, field])
        _compute_ranks(values[first], order[first], is_valid, valid_indices, ranks[0])
        count = _compute_ranks(values[second], order[second], is_valid, valid_indices, ranks[1])
        product, first_squares, second_squares = 0.0, 0.0, 0.0
        for field in valid_indices[:count]:
            product += ranks[0, field] * ranks[1, field]
            first_squares += ranks[0, field] ** 2
            second_squares += ranks[1, field] ** 2
        coefficients[pair] = product / np.sqrt(first_squares * second_squares) if count >= 3 else np.nan
