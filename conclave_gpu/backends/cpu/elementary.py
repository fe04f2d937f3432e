"""`exp` and `log10` as fixed polynomials, which kernels/elementary.cuh evaluates with the same bits."""

from typing import Any

import numpy as np

from conclave_gpu.backends.cpu.jit import jit_inline
from conclave_gpu.backends.cpu.simd import add_exponent, fma, select_if_less, splat, split_exponent

_ROUNDING_SHIFT = 12582912.0
"""1.5 * 2**23. Adding it rounds a float32 to an integer, which the low bits of the sum then contain."""
_MIN_EXP_ARGUMENT = -60.0
"""Below it `exp` is 0, which keeps slow subnormal numbers out of the products of probabilities."""


@jit_inline
def compute_exp(x: Any) -> Any:
    """Return exp(x) for x <= 0, with a relative error below 4e-7. NaN gives 0."""
    shifted = fma(x, splat(1.44269504), splat(_ROUNDING_SHIFT))
    remainder = fma(shifted - splat(_ROUNDING_SHIFT), splat(-0.693147181), x)
    series = fma(splat(0.00138888889), remainder, splat(0.00833333333))
    series = fma(series, remainder, splat(0.0416666667))
    series = fma(series, remainder, splat(0.166666667))
    series = fma(series, remainder, splat(0.5))
    series = fma(series, remainder, splat(1.0))
    series = fma(series, remainder, splat(1.0))
    return select_if_less(splat(_MIN_EXP_ARGUMENT), x, add_exponent(series, shifted), splat(0.0))


@jit_inline
def compute_log10_1p(x: Any) -> Any:
    """Return log10(1 + x) by the series of artanh, or NaN unless 1 + x is positive."""
    one = splat(1.0)
    mantissa, exponent = split_exponent(one + x)
    ratio = (mantissa - one) / (mantissa + one)
    square = ratio * ratio
    series = fma(splat(0.0965098849), square, splat(0.124084138))
    series = fma(series, square, splat(0.173717793))
    series = fma(series, square, splat(0.289529655))
    series = fma(series, square, splat(0.868588964))
    result = fma(exponent, splat(0.301029996), series * ratio)
    return select_if_less(splat(0.0), one + x, result, splat(np.nan))
