"""Exact medians of groups of cells, computed on the device that has the cells.

`values` is finite float32 (cells, columns), on the host or the backend's device. Results are float32
(groups, columns) on the host, and NaN for an empty group. A cell with a negative label is in no group.
"""

from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.medians import compute_median_statistics
from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.backends.protocol import Array, Backend

MAD_TO_SD = 1.4826
_MAX_SORT_KEYS = 1 << 23
"""Columns are sorted on the device in batches of this many values, which bounds the memory."""


class LevelMedians(NamedTuple):
    """The medians of a map's nodes and of its metaclusters."""

    node: np.ndarray
    metacluster: np.ndarray


def compute_level_medians(
    backend: Backend,
    values: Array,
    nodes: Array,
    metaclusters: np.ndarray,
    *,
    threads: ThreadPool | None = None,
) -> LevelMedians:
    """Return the medians by node and by metacluster. `metaclusters` gives each node's metacluster.

    Without `threads`, host arrays are processed on the calling thread, which may belong to a pool.
    """
    if isinstance(values, np.ndarray):
        return LevelMedians(*_select_on_host(backend, values, nodes, metaclusters, False, threads))
    nodes = backend.asarray(nodes)
    parents = backend.asarray(np.append(metaclusters, -1))[nodes]
    levels = [
        _sort_on_device(backend, values, nodes, len(metaclusters)),
        _sort_on_device(backend, values, parents, int(metaclusters.max()) + 1),
    ]
    return LevelMedians(*np.split(backend.to_host(backend.xp.concatenate(levels)), [len(metaclusters)]))


def compute_group_medians(backend: Backend, values: Array, labels: Array, group_count: int) -> np.ndarray:
    """Return the medians of each group, using the backend's threads."""
    if isinstance(values, np.ndarray):
        return _select_on_host(backend, values, labels, np.arange(group_count), False, backend.threads)[0]
    return backend.to_host(_sort_on_device(backend, values, backend.asarray(labels), group_count))


def compute_medians_and_mads(
    backend: Backend, values: Array, labels: Array, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `compute_group_medians` and the median absolute deviations, scaled as in R's `mad`."""
    if isinstance(values, np.ndarray):
        medians, mads = _select_on_host(
            backend, values, labels, np.arange(group_count), True, backend.threads
        )
    else:
        labels = backend.asarray(labels)
        medians = _sort_on_device(backend, values, labels, group_count)
        mads = _sort_on_device(backend, values, labels, group_count, centers=medians)
        medians, mads = backend.to_host(backend.xp.stack([medians, mads]))
    return medians, MAD_TO_SD * mads


def _select_on_host(
    backend: Backend,
    values: np.ndarray,
    labels: Array,
    parents: np.ndarray,
    with_mads: bool,
    threads: ThreadPool | None,
) -> tuple[np.ndarray, np.ndarray]:
    host_labels = labels if isinstance(labels, np.ndarray) else backend.to_host(labels)
    requirements: Any = ["C", "W", "A", "E"]  # Numba would compile again for other flags
    return compute_median_statistics(
        np.require(values, np.float32, requirements),
        np.require(host_labels, np.int32, requirements),
        parents,
        with_mads=with_mads,
        threads=threads,
    )


def _sort_on_device(
    backend: Backend, values: Array, labels: Array, group_count: int, *, centers: Array = None
) -> Array:
    """Return the medians of `values`, or of their absolute deviations from `centers`, on the device.

    One radix sort of (column, group, value) keys orders all groups, so launches do not grow with their count.
    """
    xp, (cell_count, column_count) = backend.xp, values.shape
    medians = xp.full((group_count, column_count), np.nan, np.float32)
    if not cell_count:
        return medians
    groups = xp.where(labels < 0, group_count, labels).astype(np.int64)
    offsets = xp.searchsorted(xp.sort(groups), xp.arange(group_count + 1))
    starts, stops = offsets[:-1], offsets[1:]
    middle_ranks = xp.clip(xp.stack([starts + stops - 1, starts + stops]) // 2, 0, cell_count - 1)
    batch_columns = max(1, _MAX_SORT_KEYS // cell_count)
    for first_column in range(0, column_count, batch_columns):
        columns = slice(first_column, first_column + batch_columns)
        batch = values[:, columns]
        if centers is not None:
            batch = xp.abs(batch - centers[:, columns][labels])
        keys = (xp.arange(batch.shape[1]) * (group_count + 1) + groups[:, None]) << 32
        keys += _flip_negative_bits(xp.ascontiguousarray(batch).view(np.int32))
        keys = keys.ravel()
        keys.sort()
        middle_keys = keys[middle_ranks[:, :, None] + xp.arange(batch.shape[1]) * cell_count]
        lower, upper = _flip_negative_bits(middle_keys.astype(np.int32)).view(np.float32)
        medians[:, columns] = (lower + upper) / 2
    medians += 0  # turns -0.0 into 0.0, as on the host
    return xp.where((stops > starts)[:, None], medians, np.float32(np.nan))


def _flip_negative_bits(bits: Array) -> Array:
    """Convert between the bits of float32 values and int32 keys that have the same order."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
