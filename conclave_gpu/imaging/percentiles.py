"""Exact percentiles of values that are streamed tile by tile."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from conclave_gpu.backends.protocol import Array

_SUBSAMPLE_STRIDE = 17


class StreamingPercentile:
    """Computes a high `percentile` of up to `max_count` values, buffering only those that could exceed it.

    Values at or below `exclusive_minimum` are ignored.
    """

    def __init__(self, percentile: float, max_count: int, exclusive_minimum: float = -math.inf) -> None:
        self._quantile, self._exclusive_minimum = percentile / 100, exclusive_minimum
        self._tail_size = math.ceil((1 - self._quantile) * max_count) + 2
        self._threshold = (
            exclusive_minimum  # only raised to values that `_tail_size` values are known to reach
        )
        self._buffers: list[np.ndarray] = []
        self.value_count = 0

    def add_values(self, values: Array, to_host: Callable[[Array], Any] = np.asarray) -> None:
        """Add `values` to the stream; `to_host` converts device arrays to NumPy."""
        values = values.reshape(-1)
        self.value_count += int(np.count_nonzero(values > self._exclusive_minimum))
        # The k-th largest of a subsample is a lower bound for the k-th largest of all values. Raising the
        # threshold to it avoids copying the majority.
        if len(values) // _SUBSAMPLE_STRIDE > 2 * self._tail_size:
            subsample = np.sort(to_host(values[::_SUBSAMPLE_STRIDE]))
            self._threshold = max(self._threshold, float(subsample[-self._tail_size]))
        self._buffers.append(to_host(values[values > self._threshold]))
        if sum(map(len, self._buffers)) > 2 * self._tail_size:
            candidates = np.concatenate(self._buffers)
            candidates.partition(len(candidates) - self._tail_size)
            self._buffers = [candidates[-self._tail_size :].copy()]
            self._threshold = max(self._threshold, float(self._buffers[0][0]))

    def get_percentile(self) -> float:
        """Return the linearly interpolated percentile, or NaN if there are no values."""
        if not self.value_count:
            return math.nan
        descending = np.sort(np.concatenate(self._buffers))[::-1]
        rank = (1 - self._quantile) * (self.value_count - 1)
        upper, lower = (
            max(float(descending[index]), self._threshold) if index < len(descending) else self._threshold
            for index in (math.floor(rank), math.ceil(rank))
        )
        return upper + (lower - upper) * (rank % 1)
