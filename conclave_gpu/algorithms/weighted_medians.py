"""Medians of weighted cells, on the host."""

import numpy as np


def compute_weighted_medians(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the float32 median of each column of `values` (cells, columns) under positive `weights`.

    NaN is ignored, and a column without values gets NaN. Equal `weights` give `np.nanmedian`.
    """
    columns = np.ascontiguousarray(values.T, np.float32)
    # Sorting 64-bit keys with the value in the high half is about twice as fast as `np.argsort`.
    pairs = np.empty((*columns.shape, 2), "<i4")
    sorted_weights, sorted_keys = pairs[..., 0].view("<f4"), pairs[..., 1]
    sorted_weights[:] = weights
    sorted_weights[np.isnan(columns)] = 0
    sorted_keys[:] = _flip_negative_bits(columns.view(np.int32))
    pairs.view("<i8").sort(axis=1)
    cumulative_weights = np.cumsum(sorted_weights, axis=1, dtype=np.float64)
    half_weights, column_indices = cumulative_weights[:, -1:] / 2, np.arange(len(columns))
    lower, upper = (
        _flip_negative_bits(sorted_keys[column_indices, is_reached.argmax(axis=1)]).view(np.float32)
        for is_reached in (cumulative_weights >= half_weights, cumulative_weights > half_weights)
    )
    return (lower + upper) / 2


def _flip_negative_bits(bits: np.ndarray) -> np.ndarray:
    """Map the int32 `bits` of floats to integers in the order of those floats. This is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFF_FFFF)
