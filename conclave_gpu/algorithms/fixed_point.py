"""The origin for distance computations, and the fixed-point scaling for exact integer sums of cells."""

from typing import NamedTuple

import numpy as np

from conclave_gpu.backends.protocol import MAX_MARKERS, Array, Backend, Metric
from conclave_gpu.core.errors import InputError

MAX_ABS_VALUE = 1e17
"""Above this magnitude, a squared distance could overflow float32."""
_ROWS_PER_BLOCK = 64


class FixedPointScaling(NamedTuple):
    """The origin and scale of each marker, as passed to `Backend.compute_code_sums`."""

    center: Array
    scale: Array


def _compute_origin(backend: Backend, points: Array) -> Array:
    """Return the median of `points`: an origin near the data that is robust to outliers."""
    return backend.asarray(backend.xp.sort(points, axis=0)[len(points) // 2])


def compute_value_range(backend: Backend, cells: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return each marker's minimum and maximum; raise `InputError` if the primitives cannot take `cells`."""
    n_markers = cells.shape[1]
    if not 1 <= n_markers <= MAX_MARKERS:
        raise InputError(f"The number of markers must be between 1 and {MAX_MARKERS}; got {n_markers}.")
    # NumPy reduces long rows several times faster, so each block of rows is reshaped into one row.
    n_blocked = len(cells) // _ROWS_PER_BLOCK * _ROWS_PER_BLOCK
    parts = cells[:n_blocked].reshape(-1, _ROWS_PER_BLOCK * n_markers), cells[n_blocked:]
    partial_extremes = [
        extreme.reshape(-1, n_markers)
        for part in parts
        if len(part)
        for extreme in (part.min(axis=0), part.max(axis=0))
    ]
    extremes = backend.to_host(backend.xp.concatenate(partial_extremes))
    is_valid = (np.abs(extremes) <= MAX_ABS_VALUE).all(axis=0)
    if not is_valid.all():
        raise InputError(
            f"Marker number {is_valid.argmin() + 1} contains NaN, inf or a magnitude above "
            f"{MAX_ABS_VALUE:g}. Remove or replace those values."
        )
    return extremes.min(axis=0), extremes.max(axis=0)


def fit_fixed_point_scaling(backend: Backend, cells: Array) -> FixedPointScaling:
    """Return a scaling that maps `cells` to at most 2**30 in magnitude. Powers of two keep it exact."""
    minimum, maximum = compute_value_range(backend, cells)
    center = _compute_origin(backend, cells[:: max(1, len(cells) // 256)])
    max_offset = np.maximum(maximum - backend.to_host(center), backend.to_host(center) - minimum)
    _, exponent = np.frexp(max_offset)
    scale = np.ldexp(1.0, np.minimum(30 - exponent, 100))
    return FixedPointScaling(center, backend.asarray(scale, np.float32))


def find_nearest_codes(
    backend: Backend, cells: Array, codes: Array, metric: Metric = Metric.EUCLIDEAN
) -> tuple[Array, Array]:
    """Return the index of each cell's nearest code and its distance, independently of the other `cells`."""
    return backend.find_nearest_codes(cells, codes, _compute_origin(backend, codes), metric)
