"""The inner loop of neighbour searches: six rows against a block of 16 references, summed in registers."""

import math
from typing import Any

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_inline
from conclave_gpu.backends.cpu.simd import LANES, fma, load, select_if_less, splat, vector_abs
from conclave_gpu.core.arithmetic import ceil_div

TILE_ROWS = 6
"""The accumulators take twelve AVX2 registers, which leaves four for the operands."""

SUM_PRODUCTS, SUM_SQUARES, SUM_SQUARES_SKIP_NAN, SUM_ABS, MAX_ABS = range(5)
"""Operations of `accumulate_marker`. `SUM_SQUARES_SKIP_NAN` adds nothing for a NaN value."""


def pack_blocks(rows: np.ndarray, fill_value: float) -> np.ndarray:
    """Return `rows` (rows, markers) as (blocks, markers, 16), aligned and padded with `fill_value`."""
    n_rows, n_markers = rows.shape
    n_blocks = ceil_div(n_rows, LANES)
    padded = np.full((n_blocks * LANES, n_markers), fill_value, np.float32)
    padded[:n_rows] = rows
    blocks = allocate_aligned((n_blocks, n_markers, LANES))
    blocks[:] = padded.reshape(n_blocks, LANES, n_markers).transpose(0, 2, 1)
    return blocks


def allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return float32 zeros of `shape`, aligned to a cache line."""
    size = math.prod(shape)
    buffer = np.zeros(size + LANES, np.float32)
    offset = -buffer.ctypes.data // 4 % LANES
    return buffer[offset : offset + size].reshape(shape)


@jit_inline
def accumulate_marker(operation: int, score: Any, value: Any, references: Any) -> Any:
    """Return `score` after applying `operation` to one marker's `value` and `references`."""
    if operation == SUM_PRODUCTS:
        return fma(value, references, score)
    difference = value - references
    if operation == SUM_SQUARES:
        return fma(difference, difference, score)
    if operation == SUM_SQUARES_SKIP_NAN:
        return select_if_less(vector_abs(value), splat(np.inf), fma(difference, difference, score), score)
    difference = vector_abs(difference)
    return (
        score + difference if operation == SUM_ABS else select_if_less(score, difference, difference, score)
    )


@jit_inline
def compute_tile_scores(
    operation: int, tile: np.ndarray, blocks: np.ndarray, block: int, initial_score: Any
) -> Any:
    """Return the scores of the six rows of `tile` against `blocks[block]`.

    `operation` must be a constant at the call site.
    """
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = initial_score
    n_markers = np.uint64(blocks.shape[1])
    offset = block * blocks.shape[1] * LANES
    for marker in range(n_markers):
        references = load(blocks, offset)
        offset += LANES
        sum0 = accumulate_marker(operation, sum0, splat(tile[0, marker]), references)
        sum1 = accumulate_marker(operation, sum1, splat(tile[1, marker]), references)
        sum2 = accumulate_marker(operation, sum2, splat(tile[2, marker]), references)
        sum3 = accumulate_marker(operation, sum3, splat(tile[3, marker]), references)
        sum4 = accumulate_marker(operation, sum4, splat(tile[4, marker]), references)
        sum5 = accumulate_marker(operation, sum5, splat(tile[5, marker]), references)
    return sum0, sum1, sum2, sum3, sum4, sum5
