"""The labeller's arithmetic on one block of cells. One SIMD lane corresponds to one CUDA thread."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends import labeler_inputs
from conclave_gpu.backends.cpu.dense import BLOCK_CELLS, GROUP_ROWS, apply_group, transpose_block
from conclave_gpu.backends.cpu.elementary import compute_exp, compute_log10_1p
from conclave_gpu.backends.cpu.jit import jit_inline
from conclave_gpu.backends.cpu.simd import (
    LANES,
    fma,
    load,
    load_masked,
    prefetch,
    select_if_equal,
    select_if_less,
    splat,
    store,
    vector_abs,
    vector_sqrt,
)
from conclave_gpu.backends.cpu.tiles import allocate_aligned
from conclave_gpu.backends.labeler import LabelerParameters

_OFFSET, _FACTOR, _LOWER, _UPPER = range(4)


class PackedNetwork(NamedTuple):
    """`LabelerParameters` packed for compiled code. Marker axes are padded to a multiple of `LANES`."""

    standardization: np.ndarray  # (samples, 4, padded markers): offset, factor, lower and upper
    zero_values: np.ndarray  # (padded markers,)
    replaced_value: np.float32  # the value that `zero_values` replace: 0, or NaN for none
    is_logarithmic: bool
    squared_radius: np.float32
    origin: np.ndarray
    hidden_layer: np.ndarray
    head_layers: np.ndarray  # (heads * groups, 1 + hidden units, GROUP_ROWS)
    head_count: int
    type_codes: np.ndarray
    centers: np.ndarray  # (outputs, padded markers)
    distance_weights: np.ndarray
    prototype_layer: np.ndarray
    unknown_code: int
    has_safeguards: bool


class NetworkWorkspace(NamedTuple):
    """The float32 working memory for `BLOCK_CELLS` cells. Except in `rows`, the last axis is the cell."""

    rows: np.ndarray  # (cells, padded markers), before their transposition
    inputs: np.ndarray
    centers: np.ndarray
    hidden: np.ndarray
    scores: np.ndarray  # one group of logits, or of prototypes' scores
    missing_counts: np.ndarray
    squared_norms: np.ndarray
    min_scores: np.ndarray  # over the prototypes
    winners: np.ndarray  # (heads, cells): the output with the maximum logit
    max_logits: np.ndarray  # the current head's maximum logit
    softmax_totals: np.ndarray  # the current head's softmax denominator
    consensus_logits: np.ndarray  # the current head's logit for head 0's output
    probabilities: np.ndarray  # of head 0's output
    agreement_sums: np.ndarray
    distance_weights: np.ndarray
    confidence: np.ndarray


def _pad_markers(rows: np.ndarray) -> np.ndarray:
    padded = allocate_aligned((*rows.shape[:-1], rows.shape[-1] + -rows.shape[-1] % LANES))
    padded[..., : rows.shape[-1]] = rows
    return padded


def pack_network(parameters: LabelerParameters) -> PackedNetwork:
    """Return `parameters` in the layout that the compiled loops read."""
    network, standardization = parameters.network, parameters.standardization
    zero_values, replaced_value = labeler_inputs.get_zero_replacement(parameters)
    heads = labeler_inputs.pack_heads(network, GROUP_ROWS, input_count=len(network.hidden_bias))
    return PackedNetwork(
        standardization=_pad_markers(labeler_inputs.stack_standardization(standardization, axis=1)),
        zero_values=_pad_markers(zero_values),
        replaced_value=replaced_value,
        is_logarithmic=bool(standardization.is_logarithmic),
        squared_radius=labeler_inputs.get_squared_radius(parameters),
        origin=np.array(network.origin, np.float32),
        hidden_layer=labeler_inputs.pack_hidden_layer(network, GROUP_ROWS),
        head_layers=heads.reshape(-1, *heads.shape[2:]),
        head_count=len(heads),
        type_codes=np.array(network.type_codes, np.int32),
        centers=_pad_markers(network.centers),
        distance_weights=np.array(network.misfit_weights, np.float32),
        prototype_layer=labeler_inputs.pack_prototypes(network, GROUP_ROWS),
        unknown_code=int(parameters.unknown_code),
        has_safeguards=bool(parameters.has_safeguards),
    )


def allocate_network_workspace(network: PackedNetwork) -> NetworkWorkspace:
    """Return one thread's buffers for evaluating `network`."""
    width = len(network.zero_values)
    row_counts = {
        "inputs": width,
        "centers": width,
        "hidden": len(network.hidden_layer) * GROUP_ROWS,
        "scores": GROUP_ROWS,
        "winners": network.head_count,
    }
    arrays = {name: allocate_aligned((row_count, BLOCK_CELLS)) for name, row_count in row_counts.items()}
    arrays["rows"] = allocate_aligned((BLOCK_CELLS, width))
    vector_names = [name for name in NetworkWorkspace._fields if name not in arrays]
    return NetworkWorkspace(
        **arrays, **dict(zip(vector_names, allocate_aligned((len(vector_names), BLOCK_CELLS)), strict=True))
    )


@jit_inline
def standardize_cell(
    network: PackedNetwork,
    workspace: NetworkWorkspace,
    cell: int,
    values: np.ndarray,
    row: int,
    sample_id: int,
) -> None:
    """Fill `workspace.rows[cell]` from `values[row]`. Lanes are markers, since samples differ by cell."""
    parameters, width, column_count = network.standardization, workspace.rows.shape[1], values.shape[1]
    for marker in range(0, width, LANES):
        prefetch(values, (row + BLOCK_CELLS) * column_count + marker)
        value = load_masked(values, row * column_count + marker, len(network.origin) - marker)
        offset = sample_id * parameters.shape[1] * width + marker
        factor = load(parameters, offset + _FACTOR * width)
        lower, upper = load(parameters, offset + _LOWER * width), load(parameters, offset + _UPPER * width)
        result = (value - load(parameters, offset + _OFFSET * width)) * factor
        result = select_if_less(result, lower, lower, result)
        result = select_if_less(upper, result, upper, result)
        replacement = select_if_equal(factor, factor, load(network.zero_values, marker), factor)
        result = select_if_equal(value, splat(network.replaced_value), replacement, result)
        result = compute_log10_1p(result) if network.is_logarithmic else result
        store(workspace.rows, cell * width + marker, result)


@jit_inline
def compute_hidden(network: PackedNetwork, workspace: NetworkWorkspace) -> None:
    """Fill the inputs, missing counts, squared norms and hidden units from `workspace.rows`."""
    inputs, zero, one = workspace.inputs, splat(0.0), splat(1.0)
    transpose_block(workspace.rows, inputs)
    for cell in range(0, BLOCK_CELLS, LANES):
        missing_count = squared_norm = zero
        for marker in range(len(network.origin)):
            value = load(inputs, marker * BLOCK_CELLS + cell)
            missing_count = select_if_equal(value, value, missing_count, missing_count + one)
            squared_norm = fma(value, value, squared_norm)
        store(workspace.missing_counts, cell, missing_count)
        scale = (
            one / vector_sqrt(squared_norm + splat(network.squared_radius)) if network.squared_radius else one
        )
        squared_norm = zero
        for marker in range(len(network.origin)):
            value = load(inputs, marker * BLOCK_CELLS + cell) * scale - splat(network.origin[marker])
            store(inputs, marker * BLOCK_CELLS + cell, value)
            squared_norm = fma(value, value, squared_norm)
        store(workspace.squared_norms, cell, squared_norm)
    for group in range(len(network.hidden_layer)):
        apply_group(network.hidden_layer, group, inputs, workspace.hidden, group * GROUP_ROWS)
        for offset in range(group * GROUP_ROWS * BLOCK_CELLS, (group + 1) * GROUP_ROWS * BLOCK_CELLS, LANES):
            activation = load(workspace.hidden, offset)
            store(workspace.hidden, offset, select_if_less(zero, activation, activation, zero))


@jit_inline
def score_prototypes(network: PackedNetwork, workspace: NetworkWorkspace) -> None:
    """Fill `workspace.min_scores`, which `is_novel` reads."""
    for cell in range(0, BLOCK_CELLS, LANES):
        store(workspace.min_scores, cell, splat(np.inf))
    for group in range(len(network.prototype_layer) if network.has_safeguards else 0):
        apply_group(network.prototype_layer, group, workspace.inputs, workspace.scores, 0)
        for cell in range(0, BLOCK_CELLS, LANES):
            min_score = load(workspace.min_scores, cell)
            for row in range(GROUP_ROWS):
                score = load(workspace.scores, row * BLOCK_CELLS + cell)
                min_score = select_if_less(score, min_score, score, min_score)
            store(workspace.min_scores, cell, min_score)


@jit_inline
def is_novel(network: PackedNetwork, workspace: NetworkWorkspace, cell: int) -> bool:
    """Return whether `cell` is outside every prototype's radius. Always False without safeguards."""
    return network.has_safeguards and not workspace.min_scores[cell] <= -workspace.squared_norms[cell]


@jit_inline
def evaluate_head(network: PackedNetwork, workspace: NetworkWorkspace, head: int, has_softmax: bool) -> None:
    """Fill `workspace.winners[head]`. With `has_softmax`, also its probabilities or agreement sums."""
    zero, one, group_count = splat(0.0), splat(1.0), len(network.head_layers) // network.head_count
    for cell in range(0, BLOCK_CELLS, LANES):
        store(workspace.winners, head * BLOCK_CELLS + cell, zero)
        store(workspace.max_logits, cell, splat(-np.inf))
        store(workspace.softmax_totals, cell, zero)
    for group in range(group_count):
        apply_group(network.head_layers, head * group_count + group, workspace.hidden, workspace.scores, 0)
        for cell in range(0, BLOCK_CELLS, LANES):
            winner, consensus = (
                load(workspace.winners, head * BLOCK_CELLS + cell),
                load(workspace.winners, cell),
            )
            max_logit, total = load(workspace.max_logits, cell), load(workspace.softmax_totals, cell)
            consensus_logit = load(workspace.consensus_logits, cell)
            for row in range(GROUP_ROWS):
                logit, output = (
                    load(workspace.scores, row * BLOCK_CELLS + cell),
                    splat(group * GROUP_ROWS + row),
                )
                if has_softmax:
                    term = compute_exp(zero - vector_abs(logit - max_logit))
                    total = select_if_less(max_logit, logit, fma(total, term, one), total + term)
                    consensus_logit = select_if_equal(output, consensus, logit, consensus_logit)
                winner = select_if_less(max_logit, logit, output, winner)
                max_logit = select_if_less(max_logit, logit, logit, max_logit)
            store(workspace.winners, head * BLOCK_CELLS + cell, winner)
            store(workspace.max_logits, cell, max_logit)
            store(workspace.softmax_totals, cell, total)
            store(workspace.consensus_logits, cell, consensus_logit)
    for cell in range(0, BLOCK_CELLS if has_softmax else 0, LANES):
        total = load(workspace.softmax_totals, cell)
        if head == 0:
            store(workspace.probabilities, cell, one / total)
            store(workspace.agreement_sums, cell, zero)
        else:
            term = compute_exp(load(workspace.consensus_logits, cell) - load(workspace.max_logits, cell))
            store(workspace.agreement_sums, cell, load(workspace.agreement_sums, cell) + term / total)


@jit_inline
def compute_confidence(network: PackedNetwork, workspace: NetworkWorkspace) -> None:
    """Fill `workspace.confidence` after all heads, with safeguards. This overwrites `workspace.rows`."""
    width = workspace.rows.shape[1]
    for cell in range(BLOCK_CELLS):
        output = np.intp(workspace.winners[0, cell])
        workspace.distance_weights[cell] = network.distance_weights[output]
        for marker in range(0, width, LANES):
            store(workspace.rows, cell * width + marker, load(network.centers, output * width + marker))
    transpose_block(workspace.rows, workspace.centers)
    for cell in range(0, BLOCK_CELLS, LANES):
        squared_distance = splat(0.0)
        for offset in range(cell, len(network.origin) * BLOCK_CELLS, BLOCK_CELLS):
            difference = load(workspace.inputs, offset) - load(workspace.centers, offset)
            squared_distance = fma(difference, difference, squared_distance)
        agreement = load(workspace.agreement_sums, cell) / splat(network.head_count - 1)
        divisor = fma(load(workspace.distance_weights, cell), squared_distance, splat(1.0))
        store(
            workspace.confidence, cell, vector_sqrt(load(workspace.probabilities, cell) * agreement) / divisor
        )
