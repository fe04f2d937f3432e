"""The exact median and SD of each column of a cohort that is read one field at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached

_RADIX_DIGITS = (21, 11), (10, 11), (0, 10)
"""Per pass of the radix selection, the shift and bit count of its digit of a float32."""


class ColumnStatistics(NamedTuple):
    """Per column; NaN if the column has no values."""

    median: np.ndarray
    std: np.ndarray
    is_variable: np.ndarray
    """Whether the column varies within any field. Clinical columns do not."""


def compute_column_statistics(
    iter_fields: Callable[[], Iterable[np.ndarray]], n_columns: int
) -> ColumnStatistics:
    """Call `iter_fields` three times; it must yield a float32 (cells, n_columns) array per field."""
    count, mean, sum_of_squares = np.zeros((3, n_columns))
    is_variable, prefixes = np.zeros(n_columns, bool), np.zeros((n_columns, 2), np.int64)
    for pass_index, (shift, bit_count) in enumerate(_RADIX_DIGITS):
        histograms = np.zeros((n_columns, 2, 1 << bit_count), np.int64)
        for values in map(np.array, iter_fields()):
            if not pass_index:
                _update_moments(values, count, mean, sum_of_squares, is_variable)
            _count_digits(values, values.view(np.uint32), prefixes, shift, bit_count, histograms)
        if not pass_index:
            ranks = np.column_stack([(count - 1) // 2, count // 2])
        is_below = histograms.cumsum(axis=2) <= ranks[..., None]
        ranks = ranks - (histograms * is_below).sum(axis=2)
        prefixes = prefixes << bit_count | np.minimum(is_below.sum(axis=2), (1 << bit_count) - 1)
    bits = np.where(prefixes >> 31, prefixes ^ 0x80000000, prefixes ^ 0xFFFFFFFF) * (count[:, None] > 0)
    median = bits.astype(np.uint32).view(np.float32).mean(axis=1, dtype=np.float64)
    count[count == 0] = np.nan
    return ColumnStatistics(median + 0 * count, np.sqrt(sum_of_squares / count), is_variable)


@jit_cached
def _update_moments(
    values: np.ndarray,
    count: np.ndarray,
    mean: np.ndarray,
    sum_of_squares: np.ndarray,
    is_variable: np.ndarray,
) -> None:
    previous = np.full(values.shape[1], np.nan)
    for cell in range(len(values)):
        for column in range(values.shape[1]):
            value = values[cell, column]
            if not np.isnan(value):
                count[column] += 1
                delta = value - mean[column]
                mean[column] += delta / count[column]
                sum_of_squares[column] += delta * (value - mean[column])
                is_variable[column] |= abs(value - previous[column]) > 0
                previous[column] = value


@jit_cached
def _count_digits(
    values: np.ndarray,
    bits: np.ndarray,
    prefixes: np.ndarray,
    shift: int,
    bit_count: int,
    histograms: np.ndarray,
) -> None:
    for cell in range(len(values)):
        for column in range(values.shape[1]):
            if not np.isnan(values[cell, column]):
                key = np.int64(bits[cell, column])
                # Map the bits to an integer with the same order as the values.
                key = (key ^ (0xFFFFFFFF if key >> 31 else 0x80000000)) >> shift
                for rank_index in range(2):
                    if key >> bit_count == prefixes[column, rank_index]:
                        histograms[column, rank_index, key & ((1 << bit_count) - 1)] += 1
