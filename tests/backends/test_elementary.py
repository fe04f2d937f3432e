"""The accuracy of the labeller's polynomials."""

import numba
import numpy as np

from conclave_gpu.backends.cpu.elementary import compute_exp, compute_log10_1p
from conclave_gpu.backends.cpu.simd import LANES, load, store


def apply_to_lanes(function, values):
    @numba.njit
    def apply_in_place(array):
        for offset in range(0, len(array), LANES):
            store(array, offset, function(load(array, offset)))

    padded = np.pad(values, (0, -len(values) % LANES))
    apply_in_place(padded)
    return padded[: len(values)]


def test_exp_is_accurate_and_zero_below_its_range():
    values = np.float32([*np.linspace(0, -59.99, 200_000), -60, -1e30, -np.inf, np.nan])
    results = apply_to_lanes(compute_exp, values)
    np.testing.assert_allclose(results[:-4], np.exp(values[:-4].astype(np.float64)), rtol=4e-7)
    assert results[0] == 1 and not results[-4:].any()


def test_log10_1p_is_accurate_and_nan_outside_its_domain():
    values = np.float32([0, *np.linspace(-0.999, 3, 100_000), *np.logspace(-9, 38, 100_000), -1, -2, np.nan])
    results = apply_to_lanes(compute_log10_1p, values)
    # The absolute tolerance is the rounding of 1 + x to float32.
    np.testing.assert_allclose(
        results[:-3], np.log10(1 + values[:-3].astype(np.float64)), rtol=3e-7, atol=3e-8
    )
    assert results[0] == 0 and np.isnan(results[-3:]).all()
