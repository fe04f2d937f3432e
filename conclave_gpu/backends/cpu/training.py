"""Minibatch training of a network with one hidden layer and several softmax heads.

Every sum runs in index order with explicit fused multiply-adds, so all CPUs give the same weights.
"""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.cpu.elementary import compute_exp
from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.simd import LANES, fma, load, select_if_less, splat, store, vector_sqrt
from conclave_gpu.backends.cpu.tiles import TILE_ROWS, allocate_aligned
from conclave_gpu.core.rng import derive_rng_key, generate_uniform

BATCH_SIZE = 96
"""A multiple of both `TILE_ROWS` and `LANES`."""
_NOISE_TABLE_SIZE = 1 << 14
_FIRST_MOMENT_DECAY, _SECOND_MOMENT_DECAY = 0.9, 0.99


class NetworkWeights(NamedTuple):
    """float32 arrays, shaped as in `Network`."""

    hidden_weights: np.ndarray
    hidden_bias: np.ndarray
    output_weights: np.ndarray
    output_bias: np.ndarray


def train_weights(
    inputs: np.ndarray,
    targets: np.ndarray,
    batch_rows: np.ndarray,
    rng_key: np.uint64,
    *,
    output_count: int,
    hidden_count: int,
    learning_rate: float,
    weight_decay: float,
    noise_std: float,
) -> NetworkWeights:
    """Minimize the heads' summed cross-entropy by AdamW, with a learning rate that decays linearly to 0.

    `inputs` is (cells, markers) with a variance near 1, `targets` is (cells, heads) below `output_count`,
    `batch_rows` is (steps, BATCH_SIZE), and `hidden_count` is a multiple of `LANES`.
    """
    marker_count, head_count = inputs.shape[1], targets.shape[1]
    # The bias is the weight of one more input, fixed at 1. Rows are padded to complete tiles.
    input_rows, output_rows = (
        _round_up(marker_count + 1, TILE_ROWS),
        _round_up(head_count * output_count, TILE_ROWS),
    )
    weights = allocate_aligned((input_rows + output_rows, hidden_count))
    initial_weights = _generate_centered_uniform(
        derive_rng_key(int(rng_key), "weights"), marker_count * hidden_count
    )
    weights[:marker_count] = initial_weights.reshape(marker_count, hidden_count) / np.sqrt(marker_count)
    noise = (
        _generate_centered_uniform(derive_rng_key(int(rng_key), "noise"), _NOISE_TABLE_SIZE + marker_count)
        * noise_std
    )
    noise_offsets = (
        generate_uniform(derive_rng_key(int(rng_key), "offsets"), batch_rows.size) * _NOISE_TABLE_SIZE
    )
    _run_steps(
        np.ascontiguousarray(inputs, np.float32),
        np.ascontiguousarray(targets, np.int32),
        np.ascontiguousarray(batch_rows, np.int64),
        noise.astype(np.float32),
        noise_offsets.astype(np.int64).reshape(batch_rows.shape),
        weights,
        _TrainingWorkspace(
            inputs=allocate_aligned((BATCH_SIZE, input_rows)),
            hidden=allocate_aligned((BATCH_SIZE, hidden_count)),
            hidden_by_unit=allocate_aligned((hidden_count, BATCH_SIZE)),
            hidden_errors=allocate_aligned((BATCH_SIZE, hidden_count)),
            output_errors=allocate_aligned((output_rows, BATCH_SIZE)),
            gradients=allocate_aligned(weights.shape),
            first_moments=allocate_aligned(weights.shape),
            second_moments=allocate_aligned(weights.shape),
        ),
        output_count,
        float(learning_rate),
        float(weight_decay),
    )
    output_weights = weights[input_rows:][: head_count * output_count].reshape(head_count, output_count, -1)
    output_bias = output_weights[:, :, 0].copy()
    output_weights[:, :, 0] = weights[:input_rows, 0] = 0
    return NetworkWeights(weights[:marker_count], weights[marker_count], output_weights, output_bias)


class _TrainingWorkspace(NamedTuple):
    inputs: np.ndarray  # (batch, input rows)
    hidden: np.ndarray  # (batch, hidden units); unit 0 is fixed at 1 and its weights are the output bias
    hidden_by_unit: np.ndarray  # its transpose
    hidden_errors: np.ndarray  # (batch, hidden units)
    output_errors: np.ndarray  # (output rows, batch): the logits, then the loss's derivatives
    gradients: np.ndarray  # these three are shaped like the weights
    first_moments: np.ndarray
    second_moments: np.ndarray


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _generate_centered_uniform(rng_key: np.uint64, count: int) -> np.ndarray:
    """Return uniform values with mean 0 and variance 1."""
    return (generate_uniform(rng_key, count) - 0.5) * np.sqrt(12)


@jit_cached
def _run_steps(
    inputs: np.ndarray,
    targets: np.ndarray,
    batch_rows: np.ndarray,
    noise: np.ndarray,
    noise_offsets: np.ndarray,
    weights: np.ndarray,
    workspace: _TrainingWorkspace,
    output_count: int,
    learning_rate: float,
    weight_decay: float,
) -> None:
    batch, hidden, hidden_by_unit, hidden_errors, output_errors, gradients, _, _ = workspace
    marker_count, input_rows = np.uint64(inputs.shape[1]), batch.shape[1]
    hidden_count, step_count = hidden.shape[1], len(batch_rows)
    hidden_weights, output_weights = weights[:input_rows], weights[input_rows:]
    zero = splat(0.0)
    for step in range(step_count):
        rows = batch_rows[step]
        for cell in range(BATCH_SIZE):
            row, noise_offset = np.uint64(rows[cell]), np.uint64(noise_offsets[step, cell])
            for marker in range(marker_count):
                batch[cell, marker] = inputs[row, marker] + noise[noise_offset + marker]
            batch[cell, marker_count] = 1
        _multiply_matrices(batch, False, hidden_weights, hidden)
        for offset in range(0, hidden.size, LANES):
            activation = load(hidden, offset)
            store(hidden, offset, select_if_less(zero, activation, activation, zero))
        for cell in range(BATCH_SIZE):
            hidden[cell, 0] = 1
        for unit in range(hidden_count):
            for cell in range(BATCH_SIZE):
                hidden_by_unit[unit, cell] = hidden[cell, unit]
        _multiply_matrices(output_weights, False, hidden_by_unit, output_errors)
        for head in range(targets.shape[1]):
            _apply_softmax(output_errors, head * output_count, output_count)
            for cell in range(BATCH_SIZE):
                output_errors[head * output_count + targets[rows[cell], head], cell] -= np.float32(1)
        output_errors[targets.shape[1] * output_count :] = 0  # the padding rows
        _multiply_matrices(output_errors, True, output_weights, hidden_errors)
        for offset in range(0, hidden.size, LANES):
            store(
                hidden_errors,
                offset,
                select_if_less(zero, load(hidden, offset), load(hidden_errors, offset), zero),
            )
        _multiply_matrices(output_errors, False, hidden, gradients[input_rows:])
        _multiply_matrices(batch, True, hidden_errors, gradients[:input_rows])
        step_size = learning_rate * (step_count - step) / step_count
        _update_weights(weights, workspace, step_size, 1 - step_size * weight_decay)


@jit_cached
def _multiply_matrices(left: np.ndarray, is_transposed: bool, right: np.ndarray, product: np.ndarray) -> None:
    """Set `product` to `left @ right` or `left.T @ right`. Its shape is a multiple of (TILE_ROWS, LANES)."""
    values, width = left.reshape(-1), right.shape[1]
    row_stride = np.uint64(1 if is_transposed else left.shape[1])
    term_stride = np.uint64(left.shape[1] if is_transposed else 1)
    for row in range(0, len(product), TILE_ROWS):
        for column in range(0, width, LANES):
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat(0.0)
            index = np.uint64(row) * row_stride
            for term in range(len(right)):
                factors = load(right, term * width + column)
                sum0 = fma(splat(values[index]), factors, sum0)
                sum1 = fma(splat(values[index + row_stride]), factors, sum1)
                sum2 = fma(splat(values[index + np.uint64(2) * row_stride]), factors, sum2)
                sum3 = fma(splat(values[index + np.uint64(3) * row_stride]), factors, sum3)
                sum4 = fma(splat(values[index + np.uint64(4) * row_stride]), factors, sum4)
                sum5 = fma(splat(values[index + np.uint64(5) * row_stride]), factors, sum5)
                index += term_stride
            for tile_row, sums in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
                store(product, (row + tile_row) * width + column, sums)


@jit_inline
def _apply_softmax(logits: np.ndarray, first_row: int, row_count: int) -> None:
    """Replace `row_count` rows of logits by each column's probabilities."""
    min_exponent = splat(-20.0)  # keeps the gradients out of the slow subnormal range
    for column in range(0, BATCH_SIZE, LANES):
        offsets = range(first_row * BATCH_SIZE + column, (first_row + row_count) * BATCH_SIZE, BATCH_SIZE)
        max_logit, total = splat(-np.inf), splat(0.0)
        for offset in offsets:
            logit = load(logits, offset)
            max_logit = select_if_less(max_logit, logit, logit, max_logit)
        for offset in offsets:
            exponent = load(logits, offset) - max_logit
            exponential = compute_exp(select_if_less(exponent, min_exponent, min_exponent, exponent))
            store(logits, offset, exponential)
            total = total + exponential
        reciprocal = splat(1.0) / total
        for offset in offsets:
            store(logits, offset, load(logits, offset) * reciprocal)


@jit_inline
def _update_weights(
    weights: np.ndarray, workspace: _TrainingWorkspace, step_size: float, decay_factor: float
) -> None:
    """Take one AdamW step, without the bias correction: at these decay rates it is at most about 2."""
    # These floors keep the moments of inactive units from becoming subnormal.
    first_floor, second_floor = splat(1e-20), splat(1e-12)
    for offset in range(0, weights.size, LANES):
        gradient = load(workspace.gradients, offset)
        first_moment = fma(gradient, splat(1 - _FIRST_MOMENT_DECAY), first_floor)
        first_moment = fma(load(workspace.first_moments, offset), splat(_FIRST_MOMENT_DECAY), first_moment)
        second_moment = fma(gradient * gradient, splat(1 - _SECOND_MOMENT_DECAY), second_floor)
        second_moment = fma(
            load(workspace.second_moments, offset), splat(_SECOND_MOMENT_DECAY), second_moment
        )
        store(workspace.first_moments, offset, first_moment)
        store(workspace.second_moments, offset, second_moment)
        store(
            weights,
            offset,
            fma(
                first_moment / vector_sqrt(second_moment),
                splat(-step_size),
                load(weights, offset) * splat(decay_factor),
            ),
        )
