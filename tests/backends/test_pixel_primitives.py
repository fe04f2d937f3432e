"""The contract of the pixel primitives, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

from conclave_gpu.backends.cpu.backend import CpuBackend
from conclave_gpu.backends.cpu.pixels import blur_image, get_blur_radius

FACTORS = np.float32([0.3, 1, 7])
MULTITHREADED_PIXEL_COUNT = 100_001


def generate_stack(*shape):
    return np.random.default_rng(0).random((len(FACTORS), *shape), np.float32)


@pytest.fixture
def threaded_backend(backend):
    return CpuBackend(3) if backend.name == "cpu" else backend


@pytest.mark.parametrize("sigma", [0, 0.5, 2])
@pytest.mark.parametrize("shape", [(1, 1), (9, 3), (5, 16), (20, 37)])
def test_blur_matches_scipy_and_is_bitwise_equal_to_the_host_blur(backend, shape, sigma):
    images = generate_stack(*shape)
    padded_images = [np.pad(image, get_blur_radius(sigma), "symmetric") for image in images]
    stack = backend.to_host(backend.blur_channels(padded_images.__getitem__, shape, FACTORS, sigma))
    for channel, factor in enumerate(FACTORS):
        expected = gaussian_filter(images[channel].astype(np.float64), sigma) * factor
        assert_allclose(stack[channel], expected, rtol=1e-5)
        assert_array_equal(stack[channel], blur_image(padded_images[channel], sigma) * factor, strict=True)
    assert backend.implementations == {"blur": {"cpu": "numba", "cuda": "cupy"}[backend.name]}


def test_blur_rejects_an_image_without_a_halo(backend):
    with pytest.raises(ValueError, match="shape"):
        backend.blur_channels(generate_stack(20, 20).__getitem__, (20, 20), FACTORS, 1)


@pytest.mark.parametrize("pixel_count", [1, MULTITHREADED_PIXEL_COUNT])
def test_channels_are_summed_in_index_order(threaded_backend, pixel_count):
    stack = generate_stack(pixel_count)
    device_stack = threaded_backend.asarray(stack.copy())
    totals = threaded_backend.to_host(threaded_backend.sum_channels(device_stack))
    assert_array_equal(totals, stack[0] + stack[1] + stack[2], strict=True)
    assert_array_equal(threaded_backend.to_host(device_stack), stack)


@pytest.mark.parametrize("index_count", [0, 1, 129, MULTITHREADED_PIXEL_COUNT])
def test_gathered_pixels_are_multiplied_by_weights_then_factors(threaded_backend, index_count):
    rng, stack = np.random.default_rng(1), generate_stack(500)
    indices, weights = rng.integers(500, size=index_count), rng.random(500, np.float32)
    rows = threaded_backend.gather_pixels(*map(threaded_backend.asarray, (stack, indices, weights)), FACTORS)
    expected = stack.T[indices] * weights[indices, None] * FACTORS
    assert rows.flags.c_contiguous
    assert_array_equal(threaded_backend.to_host(rows), expected, strict=True)


@pytest.mark.parametrize("row_count", [1, 300, MULTITHREADED_PIXEL_COUNT])
def test_node_sums_are_exact_and_zero_for_empty_nodes(threaded_backend, row_count):
    rows, scales = generate_stack(row_count).T, FACTORS * np.float32(2**27)
    nodes = np.random.default_rng(1).choice(np.int32([0, 1, 3]), row_count)
    expected = np.zeros((5, len(scales) + 1), np.int64)
    np.add.at(expected, nodes, np.column_stack([rows * scales, np.ones(row_count)]).astype(np.int64))
    sums = threaded_backend.sum_pixels_by_node(*map(threaded_backend.asarray, (rows, nodes)), 5, scales)
    assert_array_equal(sums, expected, strict=True)


def test_array_tasks_return_results_in_order(threaded_backend):
    values = threaded_backend.asarray(np.arange(7))
    assert threaded_backend.map_array_tasks(lambda index: int(values[index]), range(7)) == list(range(7))
