// exp and log10 as the polynomials of backends/cpu/elementary.py, bit-identical. Requires common.cuh.

constexpr int MANTISSA_BITS = 23, SQRT_HALF_BITS = 0x3f3504f3;
constexpr float ROUNDING_SHIFT = 12582912.0f, MIN_EXP_ARGUMENT = -60.0f;

// exp(x) for x <= 0. NaN gives 0.
DEVICE float compute_exp(float x) {
    const float shifted = fmaf(x, 1.44269504f, ROUNDING_SHIFT);
    const float remainder = fmaf(shifted - ROUNDING_SHIFT, -0.693147181f, x);
    float series = fmaf(0.00138888889f, remainder, 0.00833333333f);
    series = fmaf(series, remainder, 0.0416666667f);
    series = fmaf(series, remainder, 0.166666667f);
    series = fmaf(series, remainder, 0.5f);
    series = fmaf(series, remainder, 1.0f);
    series = fmaf(series, remainder, 1.0f);
    const u32 bits = u32(__float_as_int(series)) + (u32(__float_as_int(shifted)) << MANTISSA_BITS);
    return MIN_EXP_ARGUMENT < x ? __int_as_float(bits) : 0.0f;
}

// log10(1 + x), or NaN unless 1 + x is positive.
DEVICE float compute_log10_1p(float x) {
    const u32 bits = __float_as_int(1.0f + x);
    const int exponent = int(bits - SQRT_HALF_BITS) >> MANTISSA_BITS;
    const float mantissa = __int_as_float(bits - (u32(exponent) << MANTISSA_BITS));
    const float ratio = (mantissa - 1.0f) / (mantissa + 1.0f), square = ratio * ratio;
    float series = fmaf(0.0965098849f, square, 0.124084138f);
    series = fmaf(series, square, 0.173717793f);
    series = fmaf(series, square, 0.289529655f);
    series = fmaf(series, square, 0.868588964f);
    const float result = fmaf(float(exponent), 0.301029996f, series * ratio);
    return 0.0f < 1.0f + x ? result : __int_as_float(0x7fc00000);
}
