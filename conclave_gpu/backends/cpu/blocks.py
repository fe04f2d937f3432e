"""Memory-bound loops over a block of input, each a single call that releases the GIL."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray
from numba.core import types

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.simd import LANES, intrinsic, load, store, transpose
from conclave_gpu.core import rng

_generate_uniform = jit_inline(rng.generate_uniform_for_step)
_MAGNITUDE_BITS = 0x7FFFFFFF


def interleave_columns(columns: Sequence[np.ndarray], output: np.ndarray) -> None:
    """Write contiguous float32 vectors as the columns of the C-ordered float32 `output`."""
    if len(columns) != output.shape[1] or any(column.nbytes != 4 * len(output) for column in columns):
        raise ValueError(
            f"columns must be {output.shape[1]} float32 vectors of length {len(output)}; "
            f"got vectors of {[column.nbytes for column in columns]} bytes."
        )
    _interleave_columns(np.array([column.ctypes.data for column in columns], np.uintp), output)


@intrinsic
def _to_float_pointer(typing_context: Any, address: Any) -> Any:
    pointer_type = ir.FloatType().as_pointer()
    signature = types.CPointer(types.float32)(types.uintp)
    return signature, lambda _, builder, __, args: builder.inttoptr(args[0], pointer_type)


@jit_cached
def _interleave_columns(addresses: np.ndarray, output: np.ndarray) -> None:
    row_count, column_count = output.shape
    tile = np.zeros((LANES, LANES), np.float32)
    # Tile stores overrun into later rows, which are then overwritten. The last rows need scalar copies.
    tiled_row_count = max(0, row_count - LANES) // LANES * LANES
    for row in range(0, tiled_row_count, LANES):
        for first_column in range((column_count - 1) // LANES * LANES, -1, -LANES):
            for lane in range(min(LANES, column_count - first_column)):
                column = carray(_to_float_pointer(addresses[first_column + lane]), row_count)
                store(tile, lane * LANES, load(column, row))
            transpose(tile, 0, output, row * column_count + first_column)
    for index in range(column_count):
        column = carray(_to_float_pointer(addresses[index]), row_count)
        for row in range(tiled_row_count, row_count):
            output[row, index] = column[row]


def scan_values(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each column's maximum absolute value (NaN if it has one), and the sum of the values' bits."""
    bits = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.int32)
    bits.flags.writeable = False  # so that one compiled version serves all arrays
    # `LANES` rows fill complete vectors. Absolute values have the same order as their bit patterns.
    max_bits = np.zeros(LANES * values.shape[1], np.int32)
    checksum = _scan_bits(bits, max_bits)
    return max_bits.reshape(LANES, -1).max(axis=0).view(np.float32), checksum


@jit_cached
def _scan_bits(bits: np.ndarray, max_bits: np.ndarray) -> int:
    checksum = 0
    for start in range(0, len(bits), len(max_bits)):
        segment = bits[start : start + len(max_bits)]
        for index in range(len(segment)):
            checksum += segment[index]
            max_bits[index] = max(max_bits[index], np.int32(segment[index] & _MAGNITUDE_BITS))
    return checksum


def sample_rows(
    rng_key: np.uint64, start: int, group_indices: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Return each i whose `seeds.uniform(rng_key, start + i)` is below its group's probability."""
    indices = np.empty(len(group_indices), np.int64)
    group_indices = np.require(group_indices, np.int32, ["C", "W"])
    count = _sample_rows(
        np.uint64(rng_key), start, group_indices, np.array(probabilities, np.float64), indices
    )
    return indices[:count].copy()


@jit_cached
def _sample_rows(
    rng_key: np.uint64, start: int, group_indices: np.ndarray, probabilities: np.ndarray, indices: np.ndarray
) -> int:
    count = 0
    for index in range(len(group_indices)):
        indices[count] = index
        count += _generate_uniform(rng_key, np.uint64(start + index)) < probabilities[group_indices[index]]
    return count
