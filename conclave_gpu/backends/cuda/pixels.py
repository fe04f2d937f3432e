"""The pixel primitives as CuPy expressions. `Backend` defines their arithmetic."""

from collections.abc import Callable, Sequence

import cupy
import numpy as np

from conclave_gpu.backends.cpu.pixels import compute_gaussian_weights, convolve_separable
from conclave_gpu.backends.protocol import Array, Backend


def blur_channels(
    backend: Backend,
    read_channel: Callable[[int], np.ndarray],
    shape: Sequence[int],
    factors: np.ndarray,
    sigma: float,
) -> Array:
    weights, factors = compute_gaussian_weights(sigma), factors.astype(np.float32)
    stack = cupy.empty((len(factors), *shape), np.float32)
    for channel, padded_image in enumerate(backend.threads.map(read_channel, range(len(factors)))):
        stack[channel] = convolve_separable(backend.asarray(padded_image), weights) * factors[channel]
    return stack


def sum_channels(stack: Array) -> Array:
    totals = stack[0].copy()
    for plane in stack[1:]:
        totals += plane
    return totals


def gather_pixels(
    backend: Backend, stack: Array, indices: Array, weights: Array, factors: np.ndarray
) -> Array:
    return backend.asarray((stack[:, indices] * weights[indices]).T * backend.asarray(factors))


def sum_pixels_by_node(
    backend: Backend, rows: Array, nodes: Array, node_count: int, scales: np.ndarray
) -> np.ndarray:
    scaled_rows = cupy.floor(rows * backend.asarray(scales)).astype(np.float64)
    columns = [
        cupy.bincount(nodes, weights=column, minlength=node_count) for column in (*scaled_rows.T, None)
    ]
    return backend.to_host(cupy.stack([column.astype(np.int64) for column in columns], axis=1))
