"""Detector sensitivity, estimated from the median pulse height (MPH) of each mass in each field."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial import Polynomial

from conclave_gpu.core.errors import InputError
from conclave_gpu.imaging.mibi.toffy import read_json, read_values_by_mass

SENSITIVITY_LIMITS = 0.1, 1.1
EXPECTED_SENSITIVITY_RANGE = 0.4, 1.1
MAX_CHANNEL_COUNT = 3_000_000
_MIN_SWEEP_SETTINGS = 4
_MIN_FIELDS_TO_FIT = 11
_MAX_RELATIVE_RESIDUAL = 0.1
_WEIGHT_COUNTS = {"exp": 4, "log": 2, "poly_2": 3, "poly_3": 4, "poly_4": 5, "poly_5": 6}


class TuningCurve(NamedTuple):
    """toffy's tuning curve: a polynomial in MPH, or in ln(MPH) if `name` is "exp" or "log".

    `weights` has the coefficients of ascending powers, then the constant. The field names are the keys of
    norm_func.json.
    """

    name: str = "exp"
    weights: Sequence[float] = (89.11213813, -9.530756091, 0.3403483028, -277.2129747)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read and validate the norm_func.json at `path`."""
        content = read_json(path)
        try:
            weights = [float(weight) for weight in content["weights"]]
            if len(weights) == _WEIGHT_COUNTS[content["name"]] and np.isfinite(weights).all():
                return cls(content["name"], weights)
        except (KeyError, TypeError, ValueError):
            pass
        raise InputError(
            f"{path} is not a tuning curve. It must have a 'name' ({', '.join(_WEIGHT_COUNTS)}) and the "
            "matching number of finite 'weights'."
        )

    def __call__(self, heights: np.ndarray | float) -> np.ndarray:
        x = heights if self.name.startswith("poly") else np.log(heights)
        return Polynomial([self.weights[-1], *self.weights[:-1]])(x)


class DetectorSweep(NamedTuple):
    """The pulse height and relative sensitivity of each mass at each valid detector setting."""

    heights: np.ndarray
    sensitivities: np.ndarray
    excluded_settings: list[str]

    def fit_curve(self) -> TuningCurve:
        """Fit a cubic in ln(MPH) to the sensitivities."""
        polynomial = Polynomial.fit(np.log(self.heights), self.sensitivities, 3).convert()
        constant, *coefficients = map(float, polynomial)
        return TuningCurve("exp", [*coefficients, constant])


def read_detector_sweep(sweep_directory: Path) -> DetectorSweep:
    """Read a subdirectory per voltage and replicate. Counts are divided by the maximum of their mass."""
    rows: list[tuple[float, float, float]] = []
    excluded_settings, n_valid_settings = [], 0
    directories = sorted(path for path in sweep_directory.iterdir() if path.is_dir() and path.name[0] != ".")
    for directory in directories:
        heights, counts = (
            read_values_by_mass(directory, "pulse_height"),
            read_values_by_mass(directory, "channel_count"),
        )
        height_masses = {fov: values.keys() for fov, values in heights.items()}
        count_masses = {fov: values.keys() for fov, values in counts.items()}
        if height_masses != count_masses:
            raise InputError(
                f"{directory} has pulse heights and counts of different masses. Extract both again."
            )
        setting_rows = [
            (mass, height, counts[fov][mass]) for fov in heights for mass, height in heights[fov].items()
        ]
        if setting_rows and all(
            height > 0 and 0 < count < MAX_CHANNEL_COUNT for _, height, count in setting_rows
        ):
            rows += setting_rows
            n_valid_settings += 1
        else:
            excluded_settings.append(directory.name)
    if n_valid_settings < _MIN_SWEEP_SETTINGS or len({height for _, height, _ in rows}) < _MIN_SWEEP_SETTINGS:
        raise InputError(
            f"{sweep_directory} has {n_valid_settings} settings with counts between 0 and "
            f"{MAX_CHANNEL_COUNT:,}; a tuning curve requires {_MIN_SWEEP_SETTINGS} with distinct pulse "
            "heights. Sweep more voltages."
        )
    masses, all_heights, all_counts = np.array(rows).T
    max_counts = np.array([all_counts[masses == mass].max() for mass in masses])
    return DetectorSweep(all_heights, all_counts / max_counts, excluded_settings)


def fit_pulse_heights(heights: np.ndarray, autogain: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return the fitted MPH and an outlier mask for the `heights` of one mass, in field order.

    A height of 0 means that no pulse was detected, and is excluded. If all are 0, the fit is NaN.
    """
    x = np.flatnonzero(heights > 0)
    y, outlier_mask = heights[x].astype(np.float64), heights <= 0
    if autogain or len(x) < _MIN_FIELDS_TO_FIT:
        return np.full(len(heights), np.median(y) if len(x) else np.nan), outlier_mask
    expected = Polynomial.fit(x, y, 2)(x)
    outlier_mask[x] = is_outlier = np.abs(y - expected) > _MAX_RELATIVE_RESIDUAL * expected
    inlier_indices = np.flatnonzero(~is_outlier)
    # Replace each outlier by the mean of the two preceding values and the next two inliers.
    for index in np.flatnonzero(is_outlier):
        if neighbors := [*y[max(0, index - 2) : index], *y[inlier_indices[inlier_indices > index][:2]]]:
            y[index] = np.mean(neighbors)
    return np.maximum(Polynomial.fit(x, y, 2)(np.arange(len(heights))), 1), outlier_mask


def compute_divisors(fitted_heights: np.ndarray, curve: TuningCurve) -> np.ndarray:
    """Return the normalization divisors for `fitted_heights`; 1 for a mass without pulses (NaN)."""
    return np.where(np.isnan(fitted_heights), 1, np.clip(curve(fitted_heights), *SENSITIVITY_LIMITS))
