"""Recognize raw cytometry from marker values, and choose its arcsinh cofactor.

Raw values have a background at zero and a long upper tail. Transformed values lack the tail, and
fluorescence images and display scales have their background above zero.
"""

from typing import NamedTuple

import numpy as np

from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.io.transforms import MASS_COFACTOR

DETECTION_ROWS = 1 << 14
"""The number of cells from which the cofactor is inferred."""

_FLUORESCENCE_COFACTORS = np.array([50.0, 150.0, 500.0, 1500.0, 5000.0])
"""Conventional values, so far apart that another subsample of the cells rarely changes the choice."""
_COFACTOR_PER_NOISE_WIDTH = 5.0
"""The negative population, about three noise widths to each side, then lies in arcsinh's linear range."""
_MAX_COUNT_NOISE_WIDTH = 3.0
"""Randomization and background subtraction take ion counts no further below zero than this."""
_MIN_COUNT_TAIL = 50.0
_MAX_DISPLAY_VALUE = 4096.0
_MIN_TAIL_PER_NOISE_WIDTH = 20.0
_MIN_SKEWNESS = 2.0
_MIN_NONPOSITIVE_FRACTION = 0.05
_MIN_LOW_COUNT_FRACTION = 0.2
_MIN_BRIGHT_MARKERS = 3


class _MarkerRange(NamedTuple):
    minimum: float
    low: float
    median: float
    tail: float

    @property
    def is_right_skewed(self) -> bool:
        return self.tail - self.median >= _MIN_SKEWNESS * (self.median - self.low)


def infer_cofactor(values: np.ndarray) -> float | None:
    """Return the cofactor for `values` (cells, markers), or None if they are not raw cytometry.

    The order of the rows has no effect, nor do saturated values in under 1% of them.
    """
    columns = [column[np.isfinite(column)] for column in np.sort(np.ascontiguousarray(values.T), axis=1)]
    ranges = [_compute_range(column) for column in columns if len(column)]
    if not ranges:
        return None
    pooled = np.concatenate(columns)
    negatives = pooled[pooled < 0]
    noise_width = -float(np.median(negatives)) if len(negatives) else 0.0
    has_zero_background = np.mean(pooled <= 0) >= _MIN_NONPOSITIVE_FRACTION
    if noise_width <= _MAX_COUNT_NOISE_WIDTH:
        # Images that were clipped at zero also have zeros, but few values of the size of single ions.
        low_count = np.count_nonzero((pooled != 0) & (pooled <= MASS_COFACTOR))
        if not has_zero_background or low_count < _MIN_LOW_COUNT_FRACTION * np.count_nonzero(pooled):
            return None
        cofactor, min_tail = MASS_COFACTOR, _MIN_COUNT_TAIL
    else:
        distances = np.abs(np.log(_FLUORESCENCE_COFACTORS / (_COFACTOR_PER_NOISE_WIDTH * noise_width)))
        cofactor = float(_FLUORESCENCE_COFACTORS[distances.argmin()])
        # With few negative values, only a tail beyond every display scale shows that the scale is linear.
        min_tail = max(
            _MIN_TAIL_PER_NOISE_WIDTH * noise_width, 0 if has_zero_background else _MAX_DISPLAY_VALUE
        )
    bright_count = sum(
        marker.minimum <= 0 and marker.tail > min_tail and marker.is_right_skewed for marker in ranges
    )
    return cofactor if bright_count >= min(_MIN_BRIGHT_MARKERS, ceil_div(len(ranges), 4)) else None


def _compute_range(sorted_values: np.ndarray) -> _MarkerRange:
    """Return the minimum and the 1st, 50th and 99th percentiles."""
    count = len(sorted_values)
    margin = min(ceil_div(count, 100), count // 2)
    return _MarkerRange(*sorted_values[[0, margin, count // 2, count - 1 - margin]].tolist())


def choose_spaced_indices(population_size: int, count: int) -> np.ndarray:
    """Return up to `count` ascending indices, one per equal interval, at offsets that follow no period."""
    if population_size <= count:
        return np.arange(population_size)
    bounds = np.arange(count + 1) * population_size // count
    offsets = np.arange(count) * (5**0.5 - 1) / 2 % 1
    return bounds[:-1] + (offsets * np.diff(bounds)).astype(np.int64)
