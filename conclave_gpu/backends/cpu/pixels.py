"""The pixel primitives as compiled loops. `Backend` defines their arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_cached, jit_inline
from conclave_gpu.backends.cpu.simd import LANES, load, splat, store
from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.backends.protocol import Array

_TRUNCATION_SIGMAS = 4
_GATHER_BLOCK_PIXELS = 128
_FLOPS_PER_PIXEL = 128


def get_blur_radius(sigma: float) -> int:
    """Return the halo width, in pixels, that a Gaussian blur with `sigma` requires."""
    return int(_TRUNCATION_SIGMAS * sigma + 0.5)


def compute_gaussian_weights(sigma: float) -> np.ndarray:
    """Return the float32 weights at distances 0 to `get_blur_radius(sigma)`."""
    weights = np.exp(-0.5 * np.square(np.arange(get_blur_radius(sigma) + 1) / max(sigma, 0.01)))
    return (weights / (2 * weights.sum() - 1)).astype(np.float32)


def convolve_separable(padded_image: Array, weights: np.ndarray) -> Array:
    """Convolve the columns, then the rows, of a NumPy or CuPy `padded_image`, and drop its halo."""
    return _convolve_columns(_convolve_columns(padded_image, weights).T, weights).T


def _convolve_columns(image: Array, weights: np.ndarray) -> Array:
    radius = len(weights) - 1
    height = len(image) - 2 * radius
    total = image[radius : radius + height] * weights[0]
    for distance in range(1, radius + 1):
        above, below = image[radius - distance :][:height], image[radius + distance :][:height]
        total += (above + below) * weights[distance]
    return total


def blur_image(padded_image: np.ndarray, sigma: float) -> np.ndarray:
    """Return the Gaussian blur of a float32 `padded_image` without its halo, using the calling thread."""
    padding = 2 * get_blur_radius(sigma)
    output = np.empty((padded_image.shape[0] - padding, padded_image.shape[1] - padding), np.float32)
    _blur_into(padded_image, compute_gaussian_weights(sigma), np.float32(1), output)
    return output


def blur_channels(
    threads: ThreadPool,
    read_channel: Callable[[int], np.ndarray],
    shape: Sequence[int],
    factors: np.ndarray,
    sigma: float,
) -> np.ndarray:
    weights, factors = compute_gaussian_weights(sigma), factors.astype(np.float32)
    stack = np.empty((len(factors), *shape), np.float32)
    threads.map(
        lambda channel: _blur_into(read_channel(channel), weights, factors[channel], stack[channel]),
        range(len(factors)),
    )
    return stack


def _blur_into(padded_image: np.ndarray, weights: np.ndarray, factor: np.float32, output: np.ndarray) -> None:
    padding = 2 * (len(weights) - 1)
    expected_shape = len(output) + padding, output.shape[1] + padding
    if padded_image.shape != expected_shape:  # the compiled loop would read out of bounds
        raise ValueError(f"padded_image must have shape {expected_shape}; got {padded_image.shape}.")
    if output.shape[1] < LANES:
        output[:] = convolve_separable(padded_image, weights) * factor
    else:
        _blur_vectorized(np.require(padded_image, np.float32, ["C", "W"]), weights, factor, output)


@jit_inline
def _convolve_vector(values: np.ndarray, offset: int, stride: int, weights: np.ndarray) -> Any:
    total = load(values, offset) * splat(weights[0])
    for distance in range(1, len(weights)):
        pair_sum = load(values, offset - distance * stride) + load(values, offset + distance * stride)
        total = total + pair_sum * splat(weights[distance])
    return total


@jit_cached
def _blur_vectorized(
    padded_image: np.ndarray, weights: np.ndarray, factor: np.float32, output: np.ndarray
) -> None:
    """Blur rows of at least `LANES` pixels. The last vector of a row overlaps the previous one."""
    radius, padded_width, width = len(weights) - 1, padded_image.shape[1], output.shape[1]
    row_buffer = np.empty(padded_width, np.float32)
    for row in range(len(output)):
        for start in range(0, padded_width, LANES):
            x = min(start, padded_width - LANES)
            offset = (row + radius) * padded_width + x
            store(row_buffer, x, _convolve_vector(padded_image, offset, padded_width, weights))
        for start in range(0, width, LANES):
            x = min(start, width - LANES)
            blurred = _convolve_vector(row_buffer, x + radius, 1, weights)
            store(output, row * width + x, blurred * splat(factor))


def sum_channels(threads: ThreadPool, stack: np.ndarray) -> np.ndarray:
    totals = stack[0].copy()

    def add_channels(pixels: slice) -> None:
        for plane in stack[1:]:
            totals[pixels] += plane[pixels]

    threads.map(add_channels, threads.split(0, len(totals), _FLOPS_PER_PIXEL))
    return totals


def gather_pixels(
    threads: ThreadPool, stack: np.ndarray, indices: np.ndarray, weights: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    rows = np.empty((len(indices), len(stack)), np.float32)
    threads.map(
        lambda row_range: _gather_into(stack, indices[row_range], weights, factors, rows[row_range]),
        threads.split(0, len(indices), _FLOPS_PER_PIXEL),
    )
    return rows


@jit_cached
def _gather_into(
    stack: np.ndarray, indices: np.ndarray, weights: np.ndarray, factors: np.ndarray, rows: np.ndarray
) -> None:
    # Work in blocks, since the planes are a power of two apart and would evict each other from the cache.
    for start in range(0, len(indices), _GATHER_BLOCK_PIXELS):
        stop = start + _GATHER_BLOCK_PIXELS
        block_indices, block_rows = indices[start:stop], rows[start:stop]
        for channel in range(len(stack)):
            plane, factor = stack[channel], factors[channel]
            for row in range(len(block_indices)):
                index = np.uint64(block_indices[row])
                block_rows[row, channel] = plane[index] * weights[index] * factor


def sum_pixels_by_node(
    threads: ThreadPool, rows: np.ndarray, nodes: np.ndarray, node_count: int, scales: np.ndarray
) -> np.ndarray:
    partial_sums = threads.map(
        lambda row_range: _sum_rows(rows[row_range], nodes[row_range], node_count, scales),
        threads.split(0, len(rows), _FLOPS_PER_PIXEL),
    )
    return np.sum(partial_sums, axis=0)


@jit_cached
def _sum_rows(rows: np.ndarray, nodes: np.ndarray, node_count: int, scales: np.ndarray) -> np.ndarray:
    sums = np.zeros((node_count, len(scales) + 1), np.int64)
    for row in range(len(rows)):
        node = np.uint32(nodes[row])
        for channel in range(len(scales)):
            sums[node, channel] += np.int32(rows[row, channel] * scales[channel])
        sums[node, len(scales)] += 1
    return sums
