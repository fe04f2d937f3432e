"""Variance-stabilizing transforms for cytometry. They use float64, so that CPU and GPU results agree."""

import math
from functools import cache
from typing import Any

import numpy as np

from conclave_gpu.backends.protocol import Array
from conclave_gpu.core.input_settings import InputSettings

MASS_COFACTOR = 5.0
DEFAULT_FULL_SCALE = 262_144.0
MAX_TRANSFORMED_VALUE = 16.0
"""An upper bound on the arcsinh, logicle or logarithm of any instrument value."""
LOGICLE_DECADES, LOGICLE_WIDTH = 4.5, 0.5

_STEPS_PER_UNIT = 1024
_MAX_ARCSINH = 128
_HOST_TILE_ELEMENTS = 1 << 15


def get_fluorescence_cofactor(full_scale: float) -> float:
    """Return the conventional 150 for 18-bit detectors, scaled by `full_scale` for others."""
    return float(f"{min(6000, max(5, 150 * full_scale / DEFAULT_FULL_SCALE)):.2g}")


def apply_transform(values: Array, settings: InputSettings, xp: Any = np) -> None:
    """Apply the transform in `settings` to float32 `values` of shape (cells, markers), in place."""
    if settings.transform == "none":
        return
    tile_rows = max(1, _HOST_TILE_ELEMENTS // values.shape[1]) if xp is np else 1 << 20
    for start in range(0, len(values), tile_rows):
        tile = values[start : start + tile_rows].astype(xp.float64)
        if settings.logicle_top:
            tile = _compute_logicle(tile / settings.logicle_top, xp)
        else:
            tile = xp.arcsinh(tile / settings.cofactor)
        values[start : start + tile_rows] = tile.astype(xp.float32)


def _compute_logicle(fraction_of_top: Array, xp: Any) -> Array:
    """Return the logicle (Moore and Parks, 2012) of `fraction_of_top`, in decades.

    It is nearly linear in arcsinh, so interpolating in a lookup table is sufficient.
    """
    table = xp.asarray(_build_logicle_table())
    fractional_index = xp.arcsinh(xp.abs(fraction_of_top) * 10**LOGICLE_DECADES) * _STEPS_PER_UNIT
    lower_index = xp.minimum(
        xp.where(xp.isnan(fractional_index), 0, fractional_index), len(table) - 2
    ).astype(xp.int64)
    decades_above_zero = table[lower_index] + (fractional_index - lower_index) * (
        table[lower_index + 1] - table[lower_index]
    )
    return LOGICLE_WIDTH + xp.sign(fraction_of_top) * decades_above_zero


@cache
def _build_logicle_table() -> np.ndarray:
    """Return the logicle, in decades above the position of zero, at equal steps of arcsinh."""
    low, high = 1.0, 100.0
    for _ in range(60):  # solve for p by bisection: W = 2 p log10(p) / (p + 1)
        p = (low + high) / 2
        low, high = (p, high) if 2 * p * math.log10(p) / (p + 1) < LOGICLE_WIDTH else (low, p)

    def compute_biexponential(decades: Any) -> Any:
        return 10.0**decades - p * p * 10.0 ** (-decades / p) + p * p - 1

    decades = np.linspace(0, 60, 1 << 18)
    fraction_of_top = compute_biexponential(decades) / compute_biexponential(LOGICLE_DECADES - LOGICLE_WIDTH)
    steps = np.arange(_MAX_ARCSINH * _STEPS_PER_UNIT) / _STEPS_PER_UNIT
    return np.interp(steps, np.arcsinh(fraction_of_top * 10**LOGICLE_DECADES), decades)
