"""The exact median of each of 16 columns at once, with one column per SIMD lane.

A pass counts each column's values on both sides of its pivot, without a branch or a store. The counts narrow
a bracket around the median, and the next pivot is interpolated in it.
"""

from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_inline
from conclave_gpu.backends.cpu.simd import LANES, load, select_if_less, splat, store
from conclave_gpu.backends.cpu.tiles import allocate_aligned

_SUBSAMPLE_ROWS = 48
_MAX_PASSES = 24
"""Interpolation can stall on values of many magnitudes. The rows are then sorted, which bounds the time."""
_COUNT_BATCH_ROWS = 1 << 16
"""Counts are accumulated in float32 lanes, which are exact only up to 2**24."""

_BRACKET = np.dtype(
    [
        ("low", np.float32),  # both middle values are in [low, high]
        ("high", np.float32),
        ("start", np.int64),  # the values in [low, high] have the ranks [start, stop)
        ("stop", np.int64),
        # Consecutive passes that raised `low` (positive) or lowered `high` (negative).
        ("signed_run_length", np.int64),
        ("subsample_rank", np.int64),  # of the last pivot that came from the subsample
        ("less_count", np.int64),  # of values below the current pivot
        ("greater_count", np.int64),
        ("is_resolved", np.bool_),
    ],
    align=True,
)


class MedianWorkspace(NamedTuple):
    """One thread's buffers. All but `subsample` have one element per lane."""

    subsample: np.ndarray
    brackets: np.ndarray
    pivots: np.ndarray
    predecessors: np.ndarray  # the largest value below the pivot
    successors: np.ndarray  # the smallest value above the pivot
    less_counts: np.ndarray
    greater_counts: np.ndarray
    medians: np.ndarray


def allocate_median_workspace() -> MedianWorkspace:
    return MedianWorkspace(
        allocate_aligned((_SUBSAMPLE_ROWS, LANES)), np.zeros(LANES, _BRACKET), *allocate_aligned((6, LANES))
    )


@jit_inline
def _sort_columns(rows: np.ndarray) -> None:
    """Sort each column of `rows` by Batcher's odd-even merge sort, which is data-independent."""
    row_count, run_length = len(rows), 1
    while run_length < row_count:
        stride = run_length
        while stride:
            for first_row in range(stride & (run_length - 1), row_count - stride, 2 * stride):
                if (
                    first_row ^ (first_row + stride) < 2 * run_length
                ):  # both rows are in the same pair of runs
                    for row in range(first_row, min(first_row + stride, row_count - stride)):
                        left, right = load(rows, row * LANES), load(rows, (row + stride) * LANES)
                        store(rows, row * LANES, select_if_less(right, left, right, left))
                        store(rows, (row + stride) * LANES, select_if_less(right, left, left, right))
            stride >>= 1
        run_length <<= 1


@jit_inline
def _count_around_pivots(rows: np.ndarray, workspace: MedianWorkspace) -> None:
    pivots, zero, minus_one = load(workspace.pivots, 0), splat(0), splat(-1)
    predecessors, successors = splat(-np.inf), splat(np.inf)
    for batch_start in range(0, len(rows), _COUNT_BATCH_ROWS):
        less_counts = greater_counts = splat(0)
        for row in range(batch_start, min(batch_start + _COUNT_BATCH_ROWS, len(rows))):
            values = load(rows, row * LANES)
            # Selecting against zero is a bitwise AND, which is cheaper than a blend on AVX2.
            less_counts = less_counts - select_if_less(values, pivots, minus_one, zero)
            greater_counts = greater_counts - select_if_less(pivots, values, minus_one, zero)
            maxima = select_if_less(predecessors, values, values, predecessors)
            minima = select_if_less(values, successors, values, successors)
            predecessors = select_if_less(values, pivots, maxima, predecessors)
            successors = select_if_less(pivots, values, minima, successors)
        store(workspace.less_counts, 0, less_counts)
        store(workspace.greater_counts, 0, greater_counts)
        for lane in range(LANES):
            workspace.brackets[lane].less_count += np.int64(workspace.less_counts[lane])
            workspace.brackets[lane].greater_count += np.int64(workspace.greater_counts[lane])
    store(workspace.predecessors, 0, predecessors)
    store(workspace.successors, 0, successors)


@jit_inline
def _narrow_bracket(workspace: MedianWorkspace, lane: int, row_count: int) -> None:
    bracket, pivot = workspace.brackets[lane], workspace.pivots[lane]
    lower_rank, upper_rank = (row_count - 1) >> 1, row_count >> 1
    pivot_start, pivot_stop = bracket.less_count, row_count - bracket.greater_count
    if upper_rank < pivot_start:
        bracket.high, bracket.stop = workspace.predecessors[lane], pivot_start
        bracket.signed_run_length = min(bracket.signed_run_length, 0) - 1
        lower = upper = bracket.high
        bracket.is_resolved = lower_rank == pivot_start - 1
    elif lower_rank >= pivot_stop:
        bracket.low, bracket.start = workspace.successors[lane], pivot_stop
        bracket.signed_run_length = max(bracket.signed_run_length, 0) + 1
        lower = upper = bracket.low
        bracket.is_resolved = upper_rank == pivot_stop
    else:
        lower = workspace.predecessors[lane] if lower_rank < pivot_start else pivot
        upper = workspace.successors[lane] if upper_rank >= pivot_stop else pivot
        bracket.is_resolved = True
    workspace.medians[lane] = (lower + upper) / np.float32(2)


@jit_inline
def _choose_pivot(workspace: MedianWorkspace, lane: int, row_count: int) -> Any:
    """Return the next pivot. Its step grows while the same bound moves, to make the other bound move."""
    bracket = workspace.brackets[lane]
    is_from_low = bracket.signed_run_length > 0
    rank_distance = row_count / 2 - bracket.start if is_from_low else bracket.stop - row_count / 2
    if bracket.start > 0 and bracket.stop < row_count:
        fraction = (
            rank_distance / (bracket.stop - bracket.start) * (1 << max(abs(bracket.signed_run_length) - 2, 0))
        )
        step = fraction * (np.float64(bracket.high) - bracket.low)
        pivot = np.float32(bracket.low + step if is_from_low else bracket.high - step)
    else:  # one bound is still infinite
        rank_step = int(rank_distance / row_count * _SUBSAMPLE_ROWS) + (1 << abs(bracket.signed_run_length))
        bracket.subsample_rank += rank_step if is_from_low else -rank_step
        if 0 <= bracket.subsample_rank < _SUBSAMPLE_ROWS:
            pivot = workspace.subsample[bracket.subsample_rank, lane]
        else:
            pivot = bracket.high if is_from_low else bracket.low
    return min(max(pivot, bracket.low), bracket.high)


@jit_inline
def _search_medians(rows: np.ndarray, lane_count: int, workspace: MedianWorkspace) -> bool:
    """Return whether every median was found within `_MAX_PASSES`. The subsample must be sorted."""
    for lane in range(lane_count):
        bracket = workspace.brackets[lane]
        bracket.low, bracket.high, bracket.start, bracket.stop = -np.inf, np.inf, 0, len(rows)
        bracket.signed_run_length, bracket.subsample_rank, bracket.is_resolved = (
            0,
            _SUBSAMPLE_ROWS // 2,
            False,
        )
        bracket.less_count = bracket.greater_count = 0
        workspace.pivots[lane] = workspace.subsample[bracket.subsample_rank, lane]
    for _ in range(_MAX_PASSES):
        _count_around_pivots(rows, workspace)
        is_finished = True
        for lane in range(lane_count):
            bracket = workspace.brackets[lane]
            if not bracket.is_resolved:
                _narrow_bracket(workspace, lane, len(rows))
            if not bracket.is_resolved:
                workspace.pivots[lane] = _choose_pivot(workspace, lane, len(rows))
                is_finished = False
            bracket.less_count = bracket.greater_count = 0
        if is_finished:
            return True
    return False


@jit_inline
def select_medians(rows: np.ndarray, lane_count: int, workspace: MedianWorkspace) -> None:
    """Set `workspace.medians` for the first `lane_count` columns of `rows`, float32 (1 or more, 16).

    The values must not be NaN. Each column may be permuted.
    """
    row_count = len(rows)
    if row_count > 2 * _SUBSAMPLE_ROWS:
        for index in range(_SUBSAMPLE_ROWS):
            row = (2 * index + 1) * row_count // (2 * _SUBSAMPLE_ROWS)
            store(workspace.subsample, index * LANES, load(rows, row * LANES))
        _sort_columns(workspace.subsample)
        if _search_medians(rows, lane_count, workspace):
            return
    _sort_columns(rows)
    lower, upper = load(rows, ((row_count - 1) >> 1) * LANES), load(rows, (row_count >> 1) * LANES)
    store(workspace.medians, 0, (lower + upper) / splat(2))
