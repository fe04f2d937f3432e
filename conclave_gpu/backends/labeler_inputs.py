"""Input validation and layer packing, which both labellers run on the host."""

from typing import Any

import numpy as np

from conclave_gpu.backends.labeler import (
    MAX_BATCH_CELLS,
    MAX_HEADS,
    MAX_HIDDEN_UNITS,
    SKIPPED,
    CellBatch,
    LabelerParameters,
    Network,
    Standardization,
)
from conclave_gpu.backends.protocol import MAX_MARKERS

_MAX_UNKNOWN_CODE = np.iinfo(np.uint16).max - 1


def require_shape(name: str, array: Any, expected: tuple[int, ...]) -> None:
    """Raise `ValueError` unless `array` is None or has the `expected` shape."""
    if array is not None and array.shape != expected:
        raise ValueError(f"{name} must have shape {expected}; got {array.shape}.")


def require_range(name: str, values: Any, minimum: int, maximum: int) -> None:
    """Raise `ValueError` unless all `values`, an integer or a host array, are in [minimum, maximum]."""
    for value in (np.min(values), np.max(values)) if np.size(values) else ():
        if not minimum <= value <= maximum:
            raise ValueError(f"{name} must be between {minimum} and {maximum}; got {value}.")


def validate_parameters(parameters: LabelerParameters) -> None:
    """Raise `ValueError` for a shape or a code that would make a kernel read out of bounds."""
    network, standardization = parameters.network, parameters.standardization
    head_count, output_count, hidden_count = network.output_weights.shape
    sample_count, marker_count = standardization.offsets.shape
    prototype_count = len(network.prototypes)
    require_range("The sample count", sample_count, 1, np.iinfo(np.int32).max)
    require_range("The marker count", marker_count, 1, MAX_MARKERS)
    require_range("The hidden unit count", hidden_count, 1, MAX_HIDDEN_UNITS)
    require_range("The head count", head_count, 2, MAX_HEADS)
    require_range("The output count", output_count, 1, _MAX_UNKNOWN_CODE)
    require_range("unknown_code", parameters.unknown_code, 0, _MAX_UNKNOWN_CODE)
    require_range("type_codes", network.type_codes, 0, parameters.unknown_code)
    arrays = network._asdict() | standardization._asdict()
    for name, expected in {
        **dict.fromkeys(("factors", "lower", "upper"), (sample_count, marker_count)),
        **dict.fromkeys(("zero_values", "origin"), (marker_count,)),
        **dict.fromkeys(("type_codes", "misfit_weights"), (output_count,)),
        "hidden_weights": (marker_count, hidden_count),
        "hidden_bias": (hidden_count,),
        "output_bias": (head_count, output_count),
        "centers": (output_count, marker_count),
        "prototypes": (prototype_count, marker_count),
        "max_squared_distances": (prototype_count,),
    }.items():
        require_shape(name, arrays[name], expected)


def validate_values(values: Any, sample_ids: Any, marker_count: int) -> None:
    """Raise `ValueError` unless each cell has the network's markers and, if any are given, a sample."""
    if values.ndim != 2 or values.shape[1] < marker_count:
        raise ValueError(f"values must have shape (cells, {marker_count} or more); got {values.shape}.")
    require_shape("The per-cell sample array", sample_ids, (len(values),))


def validate_batch(batch: CellBatch, parameters: LabelerParameters | None = None) -> None:
    """Raise `ValueError` for a shape or an index that would make a kernel write out of bounds."""
    validate_values(batch.values, batch.sample_indices, len(parameters.network.origin) if parameters else 0)
    cell_count, column_count = batch.values.shape
    require_shape("tile_indices", batch.tile_indices, (cell_count,))
    require_shape("value_scales", batch.value_scales, (column_count,))
    require_range("sample_indices", batch.sample_indices, SKIPPED, len(batch.sample_ids) - 1)
    if batch.tile_indices is not None:
        require_range("tile_indices", batch.tile_indices, SKIPPED, batch.tile_count - 1)
    if parameters:
        require_range("The cell count of a batch", cell_count, 1, MAX_BATCH_CELLS)
        require_range("sample_ids", batch.sample_ids, 0, len(parameters.standardization.offsets) - 1)


def pack_layer(weights: np.ndarray, bias: np.ndarray, *, group_size: int, padding_bias: float) -> np.ndarray:
    """Return a layer as float32 (groups, 1 + inputs, group_size): each group's biases, then its weights.

    `weights` is (rows, inputs). The rows that fill the last group have zero weights and `padding_bias`.
    """
    row_count, input_count = weights.shape
    rows = np.zeros((row_count + -row_count % group_size, 1 + input_count), np.float32)
    rows[:row_count, 0], rows[row_count:, 0], rows[:row_count, 1:] = bias, padding_bias, weights
    return rows.reshape(-1, group_size, 1 + input_count).transpose(0, 2, 1).copy()


def pack_hidden_layer(network: Network, group_size: int) -> np.ndarray:
    """Return the hidden layer. A padding unit is always 0."""
    return pack_layer(network.hidden_weights.T, network.hidden_bias, group_size=group_size, padding_bias=0)


def pack_heads(network: Network, group_size: int, *, input_count: int) -> np.ndarray:
    """Return a layer of `input_count` inputs per head. A padding output has no probability."""
    weights = np.pad(network.output_weights, ((0, 0), (0, 0), (0, input_count - len(network.hidden_bias))))
    heads = zip(weights, network.output_bias, strict=True)
    return np.stack([pack_layer(*head, group_size=group_size, padding_bias=-np.inf) for head in heads])


def pack_prototypes(network: Network, group_size: int) -> np.ndarray:
    """Return the layer whose output is at most `-|x|**2` for each prototype that contains x."""
    prototypes = network.prototypes.astype(np.float64)
    bias = (prototypes * prototypes).sum(axis=1) - network.max_squared_distances
    with np.errstate(over="ignore"):
        return pack_layer(-2 * prototypes, bias, group_size=group_size, padding_bias=np.inf)


def get_squared_radius(parameters: LabelerParameters) -> np.float32:
    """Return the square of `radius`, rounded once. If it is 0, cells are not rescaled."""
    return np.float32(float(parameters.standardization.radius) ** 2)


def stack_standardization(standardization: Standardization, *, axis: int) -> np.ndarray:
    """Return the offsets, factors, lower bounds and upper bounds, stacked along `axis`."""
    arrays = standardization.offsets, standardization.factors, standardization.lower, standardization.upper
    return np.stack(arrays, axis=axis)


def get_zero_replacement(parameters: LabelerParameters) -> tuple[np.ndarray, np.float32]:
    """Return `zero_values` and the value that they replace: 0, or without them NaN, which equals nothing."""
    zero_values = parameters.standardization.zero_values
    if zero_values is None:
        return np.zeros_like(parameters.network.origin), np.float32(np.nan)
    return zero_values, np.float32(0)
