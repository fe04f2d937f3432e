"""Kohonen's online algorithm for one map, vectorized across its nodes."""

from typing import Any, NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.codes import (
    CHEBYSHEV,
    COSINE,
    MANHATTAN,
    prefetch_row,
    sample_row_index,
)
from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.simd import (
    LANES,
    count_trailing_zeros,
    fma,
    load,
    mask_less_equal,
    reduce_min,
    select_if_less,
    splat,
    store,
    vector_sqrt,
)
from conclave_gpu.backends.cpu.tiles import MAX_ABS, SUM_ABS, SUM_SQUARES, accumulate_marker

UNROLLED_BLOCKS = 4
"""Blocks scored per iteration, which hides the latency of each accumulator."""
_PREFETCH_STEPS = 4


class OnlineStepRange(NamedTuple):
    """Steps [start, stop) of a schedule whose alpha and radius decay linearly over `total_steps`."""

    rng_key: np.uint64
    start: int
    stop: int
    total_steps: int
    alpha_range: tuple[float, float]  # initial and final
    radius_range: tuple[float, float]


@jit_inline
def _find_first_minimum(scores: np.ndarray, start: int, stop: int) -> int:
    """Return the index of the first minimum of `scores[start:stop]`."""
    min_score = load(scores, start)
    for offset in range(start + LANES, stop, LANES):
        lanes = load(scores, offset)
        min_score = select_if_less(lanes, min_score, lanes, min_score)
    minimum = splat(reduce_min(min_score))
    winner = 0
    # A reverse, branchless scan, since the block of the minimum is unpredictable.
    for offset in range(stop - LANES, start - 1, -LANES):
        lane_mask = mask_less_equal(load(scores, offset), minimum)
        candidate = offset - start + count_trailing_zeros(lane_mask)
        winner = candidate if lane_mask else winner
    return winner


@jit_inline
def _score_nodes(
    operation: int, cells: np.ndarray, row: int, blocks: np.ndarray, bias: np.ndarray, scores: np.ndarray
) -> None:
    stride = blocks.shape[1] * LANES
    for block in range(0, len(blocks), UNROLLED_BLOCKS):
        lane, offset = block * LANES, block * stride
        sum0, sum1 = load(bias, lane), load(bias, lane + LANES)
        sum2, sum3 = load(bias, lane + 2 * LANES), load(bias, lane + 3 * LANES)
        for marker in range(np.uint64(blocks.shape[1])):
            value = splat(cells[row, marker])
            sum0 = accumulate_marker(operation, sum0, value, load(blocks, offset))
            sum1 = accumulate_marker(operation, sum1, value, load(blocks, offset + stride))
            sum2 = accumulate_marker(operation, sum2, value, load(blocks, offset + 2 * stride))
            sum3 = accumulate_marker(operation, sum3, value, load(blocks, offset + 3 * stride))
            offset += LANES
        store(scores, lane, sum0)
        store(scores, lane + LANES, sum1)
        store(scores, lane + 2 * LANES, sum2)
        store(scores, lane + 3 * LANES, sum3)


@jit_inline
def _score_cosine(
    cells: np.ndarray, row: int, blocks: np.ndarray, bias: np.ndarray, scores: np.ndarray
) -> None:
    zero = splat(0)
    for block in range(len(blocks)):
        dot_products = squared_norms = zero
        for marker in range(blocks.shape[1]):
            weights = load(blocks, (block * blocks.shape[1] + marker) * LANES)
            dot_products = fma(splat(cells[row, marker]), weights, dot_products)
            squared_norms = fma(weights, weights, squared_norms)
        cosines = select_if_less(zero, squared_norms, dot_products / vector_sqrt(squared_norms), zero)
        store(scores, block * LANES, load(bias, block * LANES) - cosines)


@jit_inline
def _update_block(
    cells: np.ndarray, row: int, code_blocks: np.ndarray, block_index: int, learning_rates: Any
) -> None:
    offset = block_index * code_blocks.shape[1] * LANES
    for marker in range(np.uint64(code_blocks.shape[1])):
        weights = load(code_blocks, offset)
        store(code_blocks, offset, fma(learning_rates, splat(cells[row, marker]) - weights, weights))
        offset += LANES


@jit_cached
def run_online_steps(
    cells: np.ndarray,
    blocks: np.ndarray,
    bias: np.ndarray,
    grid_distances: np.ndarray,
    metric: int,
    steps: OnlineStepRange,
) -> None:
    """Update the codes in `blocks`. `bias` and `compute_grid_distances` are infinite for padding nodes."""
    rng_key, start, stop, total_steps, (initial_alpha, final_alpha), (initial_radius, final_radius) = steps
    scores = np.empty(len(bias), np.float32)
    for step in range(start, stop):
        prefetch_row(cells, sample_row_index(rng_key, step + _PREFETCH_STEPS, len(cells)))
        row = sample_row_index(rng_key, step, len(cells))
        if metric == MANHATTAN:
            _score_nodes(SUM_ABS, cells, row, blocks, bias, scores)
        elif metric == CHEBYSHEV:
            _score_nodes(MAX_ABS, cells, row, blocks, bias, scores)
        elif metric == COSINE:
            _score_cosine(cells, row, blocks, bias, scores)
        else:
            _score_nodes(SUM_SQUARES, cells, row, blocks, bias, scores)
        winner = _find_first_minimum(scores, 0, len(scores))
        progress = step / total_steps
        learning_rate = splat(initial_alpha - (initial_alpha - final_alpha) * progress)
        radius = splat(np.floor(initial_radius - (initial_radius - final_radius) * progress))
        for block in range(len(blocks)):
            distances = load(grid_distances, winner * len(bias) + block * LANES)
            if mask_less_equal(distances, radius):
                _update_block(
                    cells, row, blocks, block, select_if_less(radius, distances, splat(0), learning_rate)
                )
