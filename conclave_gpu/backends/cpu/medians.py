"""Exact medians of groups of rows, and of unions of those groups, from one copy of the rows."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.selection import MedianWorkspace, allocate_median_workspace, select_medians
from conclave_gpu.backends.cpu.simd import LANES, load, prefetch, store, vector_abs
from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.backends.cpu.tiles import allocate_aligned

_PREFETCH_ROWS = 24
_MIN_VALUES_PER_THREAD = 200_000


class _Grouping(NamedTuple):
    """Row indices sorted by parent, then by group. A parent is a union of groups."""

    row_indices: np.ndarray
    groups: np.ndarray  # sorted by parent
    group_offsets: np.ndarray  # into `row_indices`, for each element of `groups` and the end
    parent_offsets: np.ndarray  # into `groups`, for each parent and the end


def compute_median_statistics(
    values: np.ndarray,
    labels: np.ndarray,
    parents: np.ndarray,
    *,
    with_mads: bool,
    threads: ThreadPool | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's medians, and each parent's medians or, `with_mads`, its unscaled MADs.

    `values` is float32 (rows, columns) and `labels` is int32 (rows,); a label outside `parents` is skipped.
    MADs are deviations from the group medians. Results are float32, and NaN where there are no rows.
    """
    groups = np.argsort(parents, kind="stable")
    parent_offsets = np.append(0, np.bincount(parents).cumsum())
    row_indices, group_offsets = np.empty(len(labels), np.int64), np.zeros(len(groups) + 1, np.int64)
    grouping = _Grouping(row_indices, groups, group_offsets, parent_offsets)
    _sort_row_indices(labels, np.argsort(groups), np.empty(len(groups), np.int64), grouping)
    parent_sizes = np.diff(group_offsets[parent_offsets])
    group_results = np.full((len(groups), values.shape[1]), np.nan, np.float32)
    parent_results = np.full((len(parent_sizes), values.shape[1]), np.nan, np.float32)

    def reduce_parents(indices: np.ndarray) -> None:
        buffer, workspace = (
            allocate_aligned((parent_sizes[indices].max(), LANES)),
            allocate_median_workspace(),
        )
        _reduce_parents(
            values, grouping, indices, with_mads, buffer, workspace, group_results, parent_results
        )

    if threads and values.size >= 2 * _MIN_VALUES_PER_THREAD:
        threads.map(reduce_parents, np.argsort(-parent_sizes)[:, None])
    else:
        reduce_parents(np.arange(len(parent_sizes)))
    return group_results, parent_results


@jit_cached
def _sort_row_indices(
    labels: np.ndarray, ranks: np.ndarray, cursors: np.ndarray, grouping: _Grouping
) -> None:
    """Fill `row_indices` and `group_offsets` of `grouping` by a counting sort on `ranks[label]`."""
    offsets = grouping.group_offsets
    for label in labels:
        if 0 <= label < len(ranks):
            offsets[ranks[label] + 1] += 1
    for rank in range(len(ranks)):
        cursors[grouping.groups[rank]] = offsets[rank]
        offsets[rank + 1] += offsets[rank]
    for row in range(len(labels)):
        label = labels[row]
        if 0 <= label < len(ranks):
            grouping.row_indices[cursors[label]] = row
            cursors[label] += 1


@jit_inline
def _gather_block(values: np.ndarray, row_indices: np.ndarray, first_column: int, buffer: np.ndarray) -> None:
    """Copy 16 columns. Lanes past the last column get values of the next row, and are ignored."""
    column_count = values.shape[1]
    for index in range(len(row_indices)):
        prefetch_offset = row_indices[min(index + _PREFETCH_ROWS, len(row_indices) - 1)] * column_count
        prefetch(values, prefetch_offset + first_column)
        prefetch(values, prefetch_offset + first_column + LANES - 1)
        offset = row_indices[index] * column_count + first_column
        if offset + LANES <= values.size:
            store(buffer, index * LANES, load(values, offset))
        else:
            for lane in range(min(LANES, column_count - first_column)):
                buffer[index, lane] = values[row_indices[index], first_column + lane]


@jit_cached
def _reduce_parents(
    values: np.ndarray,
    grouping: _Grouping,
    parents: np.ndarray,
    with_mads: bool,
    buffer: np.ndarray,
    workspace: MedianWorkspace,
    group_results: np.ndarray,
    parent_results: np.ndarray,
) -> None:
    offsets = grouping.group_offsets
    for parent in parents:
        first_rank, stop_rank = grouping.parent_offsets[parent], grouping.parent_offsets[parent + 1]
        start, row_count = offsets[first_rank], offsets[stop_rank] - offsets[first_rank]
        for first_column in range(0, values.shape[1] if row_count else 0, LANES):
            lane_count = min(LANES, values.shape[1] - first_column)
            _gather_block(values, grouping.row_indices[start : start + row_count], first_column, buffer)
            selected_count = 0
            # The parent is the last iteration, so that `select_medians` is inlined only once.
            for rank in range(first_rank, stop_rank + 1):
                is_parent = rank == stop_rank
                rows = buffer[0 if is_parent else offsets[rank] - start :]
                rows = rows[: row_count if is_parent else offsets[rank + 1] - offsets[rank]]
                if not len(rows):
                    continue
                if with_mads or selected_count < row_count:  # otherwise the parent equals its only group
                    select_medians(rows, lane_count, workspace)
                    selected_count = len(rows)
                result = parent_results[parent] if is_parent else group_results[grouping.groups[rank]]
                for lane in range(lane_count):
                    # Adding zero turns -0.0 into 0.0, since either may be selected from a tie.
                    result[first_column + lane] = workspace.medians[lane] + np.float32(0)
                if with_mads and not is_parent:
                    medians = load(workspace.medians, 0)
                    for offset in range(0, rows.size, LANES):
                        store(rows, offset, vector_abs(load(rows, offset) - medians))
