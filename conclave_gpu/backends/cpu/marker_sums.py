"""Sums per marker over the rows of a float32 table on the host.

Floating-point sums add rows in ascending order, as `np.bincount` and `np.sum(axis=0)` do. Work is split by
sample, never within a sample, so the thread count cannot change a result.
"""

from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.threads import ThreadPool

_FLOPS_PER_VALUE = 8


class ZeroCounts(NamedTuple):
    """int64 counts per sample."""

    rows: np.ndarray
    zeros: np.ndarray  # (samples, markers)
    all_zero_rows: np.ndarray
    complete_rows: np.ndarray  # without NaN


class ClassSums(NamedTuple):
    """float64 (samples, classes, markers), over the values that are not NaN."""

    counts: np.ndarray
    sums: np.ndarray


def count_zeros(
    threads: ThreadPool, values: np.ndarray, samples: np.ndarray, sample_count: int
) -> ZeroCounts:
    """Count the rows and the zeros of `values` per sample."""
    values, samples = _to_contiguous(values, np.float32), _to_contiguous(samples, np.int32)
    counts = ZeroCounts(
        rows=np.bincount(samples, minlength=sample_count),
        zeros=np.zeros((sample_count, values.shape[1]), np.int64),
        all_zero_rows=np.zeros(sample_count, np.int64),
        complete_rows=np.zeros(sample_count, np.int64),
    )
    threads.map(
        lambda sample_range: _count_zeros(values, samples, sample_range.start, sample_range.stop, counts),
        _split_samples(threads, values, sample_count),
    )
    return counts


def sum_by_class(
    threads: ThreadPool,
    values: np.ndarray,
    *,
    bounds: np.ndarray,
    samples: np.ndarray,
    sample_count: int,
    labels: np.ndarray,
    class_count: int,
) -> ClassSums:
    """Sum `values`, clipped to `bounds` (2, markers), by sample and label."""
    values, bounds = _to_contiguous(values, np.float32), _to_contiguous(bounds, np.float32)
    samples, labels = _to_contiguous(samples, np.int32), _to_contiguous(labels, np.int32)
    shape = sample_count, class_count, values.shape[1]
    totals = ClassSums(counts=np.zeros(shape), sums=np.zeros(shape))
    threads.map(
        lambda sample_range: _sum_by_class(
            values, bounds, samples, labels, sample_range.start, sample_range.stop, totals
        ),
        _split_samples(threads, values, sample_count),
    )
    return totals


def compute_moments(values: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.nanmean` and `np.nanstd` (axis 0, float64) of `np.clip(values, *bounds)`, bit for bit."""
    if values.shape[1] == 1:  # NumPy sums a single column pairwise
        clipped = np.clip(values, *bounds)
        return np.nanmean(clipped, axis=0, dtype=np.float64), np.nanstd(clipped, axis=0, dtype=np.float64)
    is_float32 = bounds.dtype == np.float32
    values, bounds = _to_contiguous(values, np.float32), _to_contiguous(bounds, np.float64)
    counts, sums, squared_deviations = np.zeros((3, values.shape[1]))
    _sum_clipped(values, bounds, counts, sums)
    with np.errstate(invalid="ignore"):  # a marker without values gives NaN
        means = sums / counts
        _sum_squared_deviations(values, bounds, means, is_float32, squared_deviations)
        return means, np.sqrt(squared_deviations / counts)


def _to_contiguous(array: np.ndarray, dtype: type) -> np.ndarray:
    # Numba would compile a second version for read-only arrays.
    return np.require(array, dtype, ["C", "W"])


def _split_samples(threads: ThreadPool, values: np.ndarray, sample_count: int) -> list[slice]:
    return threads.split(0, sample_count, _FLOPS_PER_VALUE * values.size // sample_count)


@jit_cached
def _count_zeros(values: np.ndarray, samples: np.ndarray, start: int, stop: int, counts: ZeroCounts) -> None:
    zeros, all_zero_rows, complete_rows = counts.zeros, counts.all_zero_rows, counts.complete_rows
    for row in range(len(values)):
        sample = samples[row]
        if start <= sample < stop:
            zero_count = missing_count = 0
            for marker in range(values.shape[1]):
                value = values[row, marker]
                zeros[sample, marker] += value == 0
                zero_count += value == 0
                missing_count += value != value
            all_zero_rows[sample] += zero_count == values.shape[1]
            complete_rows[sample] += missing_count == 0


@jit_cached
def _sum_by_class(
    values: np.ndarray,
    bounds: np.ndarray,
    samples: np.ndarray,
    labels: np.ndarray,
    start: int,
    stop: int,
    totals: ClassSums,
) -> None:
    counts, sums = totals
    for row in range(len(values)):
        sample, label = samples[row], labels[row]
        if start <= sample < stop:
            for marker in range(values.shape[1]):
                value = _clip(values[row, marker], bounds[0, marker], bounds[1, marker])
                counts[sample, label, marker] += 1.0 if value == value else 0.0
                sums[sample, label, marker] += value if value == value else 0.0


@jit_cached
def _sum_clipped(values: np.ndarray, bounds: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(values)):
        for marker in range(values.shape[1]):
            value = _clip(np.float64(values[row, marker]), bounds[0, marker], bounds[1, marker])
            counts[marker] += 1.0 if value == value else 0.0
            sums[marker] += value if value == value else 0.0


@jit_cached
def _sum_squared_deviations(
    values: np.ndarray,
    bounds: np.ndarray,
    means: np.ndarray,
    is_float32: bool,
    squared_deviations: np.ndarray,
) -> None:
    for row in range(len(values)):
        for marker in range(values.shape[1]):
            value = _clip(np.float64(values[row, marker]), bounds[0, marker], bounds[1, marker])
            deviation = value - means[marker]
            # `np.nanstd` rounds deviations and their squares to the dtype of its input.
            rounded = np.float32(deviation)
            square = np.float64(rounded * rounded) if is_float32 else deviation * deviation
            squared_deviations[marker] += square if value == value else 0.0


@jit_inline
def _clip(value: Any, lower: Any, upper: Any) -> Any:
    """Clip `value` to [lower, upper], preserving NaN."""
    value = lower if value < lower else value
    return upper if value > upper else value
