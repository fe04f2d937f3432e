"""Quantiles of each column of a table on the host."""

from collections.abc import Sequence

import numpy as np

from conclave_gpu.backends.cpu.threads import ThreadPool

_MIN_ROWS_PER_TASK = 1 << 15
"""With fewer rows, NumPy's overhead per call outweighs the gain from one task per column."""
_TRANSPOSE_ROWS = 2048
_MAX_OUTLIER_FRACTION, _TRIMMED_FRACTION = 0.015, 0.001
_TAIL_STEPS = 29
_GAP_FACTOR = 1.5


def compute_quantiles(threads: ThreadPool, values: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
    """Return `np.nanquantile(values, fractions, axis=0)`."""

    def select_quantiles(columns: np.ndarray) -> np.ndarray:
        columns.sort()  # vectorized, unlike NumPy's selection, which is quick only on sorted values
        quantile = np.nanquantile if np.isnan(columns[:, -1]).any() else np.quantile
        return quantile(columns, fractions, axis=1, overwrite_input=True)

    if len(values) < _MIN_ROWS_PER_TASK:
        return select_quantiles(values.T.copy())
    parts = threads.map(select_quantiles, _transpose(threads, values)[:, None])
    # As in `np.nanquantile`, the first column sets the dtype: that of `values` if it is all NaN.
    return np.concatenate(parts, axis=1, dtype=parts[0].dtype)


def compute_inlier_bounds(threads: ThreadPool, values: np.ndarray) -> np.ndarray:
    """Return each column's 0.001 and 0.999 quantiles (2, columns), without values beyond a gap in a tail.

    Debris and saturated values are beyond such a gap. A column with one value between those quantiles gets
    its minimum and maximum.
    """
    lower_fractions = np.linspace(_MAX_OUTLIER_FRACTION, _TRIMMED_FRACTION, _TAIL_STEPS)
    quantiles = compute_quantiles(threads, values, [0, 0.5, 1, *lower_fractions, *(1 - lower_fractions)])
    (minimum, median, maximum), lower_tail, upper_tail = np.split(quantiles, [3, 3 + _TAIL_STEPS])
    lower = median - _find_extent_before_gap(median - lower_tail)
    upper = median + _find_extent_before_gap(upper_tail - median)
    return np.where(upper > lower, [lower, upper], [minimum, maximum])


def _find_extent_before_gap(extents: np.ndarray) -> np.ndarray:
    """Return each column's last distance from the median in the ascending `extents` before a gap."""
    # In a sparse column the tail starts at the median, where every step is a large factor.
    is_gap = (extents[1:] > _GAP_FACTOR * extents[:-1]) & (extents[0] > 0)
    last_indices = np.where(is_gap.any(axis=0), is_gap.argmax(axis=0), len(extents) - 1)
    return extents[last_indices, np.arange(extents.shape[1])]


def _transpose(threads: ThreadPool, values: np.ndarray) -> np.ndarray:
    columns = np.empty(values.shape[::-1], values.dtype)

    def copy_part(part: slice) -> None:
        for start in range(part.start, part.stop, _TRANSPOSE_ROWS):  # each block stays in the cache
            rows = slice(start, min(start + _TRANSPOSE_ROWS, part.stop))
            columns[:, rows] = values[rows].T

    threads.map(copy_part, threads.split(0, len(values), 16 * values.shape[1]))
    return columns
