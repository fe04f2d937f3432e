"""Grouping rows by three integer coordinates, as tiles are grouped by sample, column and row."""

import math
from collections.abc import Sequence

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached

_MAX_KEYS_PER_ROW = 8
"""Up to this ratio, a lookup table of all possible keys is faster than a sort."""


def group_coordinates(axes: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique(axis=0)`: return each row's group (int32), and the sorted distinct rows (int64)."""
    first_axis, second_axis, third_axis = (np.require(axis, np.int64, ["C", "W"]) for axis in axes)
    row_count, index_bits = len(first_axis), len(first_axis).bit_length()
    minima = [int(axis.min()) if row_count else 0 for axis in axes]
    spans = [int(axis.max(initial=minimum)) - minimum + 1 for axis, minimum in zip(axes, minima, strict=True)]
    key_count = math.prod(spans)
    if not row_count or key_count << index_bits >= 2**63:
        coordinates, inverse = np.unique(
            np.column_stack([first_axis, second_axis, third_axis]), axis=0, return_inverse=True
        )
        return inverse.astype(np.int32), coordinates
    keys, groups = np.empty(row_count, np.int64), np.empty(row_count, np.int32)
    _pack_keys(first_axis, second_axis, third_axis, np.array(minima), np.array(spans), keys)
    representatives = np.empty(row_count, np.int64)
    if key_count <= _MAX_KEYS_PER_ROW * row_count:
        group_count = _group_by_table(keys, np.full(key_count, -1, np.int32), groups, representatives)
    else:
        # The low bits of each key store its row index, since sorting values is much faster than an argsort.
        keys <<= index_bits
        keys |= np.arange(row_count)
        keys.sort()
        group_count = _group_sorted(keys, index_bits, groups, representatives)
    return groups, np.stack(
        [axis.take(representatives[:group_count]) for axis in (first_axis, second_axis, third_axis)]
    ).T


@jit_cached
def _pack_keys(
    first_axis: np.ndarray,
    second_axis: np.ndarray,
    third_axis: np.ndarray,
    minima: np.ndarray,
    spans: np.ndarray,
    keys: np.ndarray,
) -> None:
    for row in range(len(keys)):
        key = (first_axis[row] - minima[0]) * spans[1] + (second_axis[row] - minima[1])
        keys[row] = key * spans[2] + (third_axis[row] - minima[2])


@jit_cached
def _group_by_table(
    keys: np.ndarray, table: np.ndarray, groups: np.ndarray, representatives: np.ndarray
) -> int:
    """Return the group count. `table`, initially -1, maps each key first to a row, then to its group."""
    for row in range(len(keys)):
        table[keys[row]] = row
    group_count = 0
    for key in range(len(table)):
        if table[key] >= 0:
            representatives[group_count], table[key] = table[key], group_count
            group_count += 1
    for row in range(len(keys)):
        groups[row] = table[keys[row]]
    return group_count


@jit_cached
def _group_sorted(keys: np.ndarray, index_bits: int, groups: np.ndarray, representatives: np.ndarray) -> int:
    group, previous_key = -1, -1
    for packed_key in keys:
        key, row = packed_key >> index_bits, packed_key & ((1 << index_bits) - 1)
        group += key != previous_key
        groups[row], representatives[group], previous_key = group, row, key
    return group + 1


@jit_cached
def add_by_group(groups: np.ndarray, addends: np.ndarray, totals: np.ndarray) -> None:
    """Compute `np.add.at(totals, groups, addends)` without the GIL."""
    for row in range(len(groups)):
        totals[groups[row]] += addends[row]
