"""The differences in staining that are large enough to flag a sample."""

from typing import NamedTuple, Self

import numpy as np

from conclave_gpu.consensus.stages.class_profiles import ClassReference, compute_masked_median
from conclave_gpu.consensus.stages.staining import MAX_SIGNAL_ERROR, Staining

_MIN_LARGE_SHIFT, _ALWAYS_LARGE_SHIFT = 3.0, 4.5
"""In standard deviations within a class. Between these, a shift must also be an outlier in the cohort."""
_MIN_LARGE_GAIN = 2.0
_MAX_FAILED_SIGNAL = 0.15
_MIN_DEVIATIONS = 3.5
_MAX_BACKGROUND_ERROR = 0.125
_MAX_CONSTANT_DEVIATION = 0.02
_MAD_TO_STD = 1.4826


class StainingFindings(NamedTuple):
    """Arrays (samples, markers), except for `scale_factors`."""

    large_shifts: np.ndarray
    """In standard deviations within a class; 0 unless large."""
    large_gains: np.ndarray
    """1 unless large."""
    has_no_signal: np.ndarray
    """Whether cells that are positive in the reference are at the background."""
    scale_factors: np.ndarray
    """(samples,): the factor by which all of a sample's values were divided."""

    @classmethod
    def create_empty(cls, sample_count: int, marker_count: int) -> Self:
        shape = sample_count, marker_count
        return cls(
            large_shifts=np.zeros(shape, np.float32),
            large_gains=np.ones(shape, np.float32),
            has_no_signal=np.zeros(shape, np.bool_),
            scale_factors=np.ones(sample_count, np.float32),
        )


def measure_spreads(staining: Staining, reference: ClassReference) -> ClassReference:
    """Return `reference` with the spreads of `staining`, which tolerate outliers in half of the samples."""
    gain_spreads, shift_spreads = (
        _MAD_TO_STD
        * compute_masked_median(np.abs(deviations), staining.is_identifiable, default=0, use_lower=True)
        for deviations in (_compute_relative_differences(staining), staining.shifts)
    )
    return reference._replace(gain_spreads=gain_spreads, shift_spreads=shift_spreads)


def find_background_stains(
    staining: Staining, reference: ClassReference, condition_ids: np.ndarray | None
) -> np.ndarray:
    """Return a mask (samples, markers) of the stains that failed so clearly that they count as missing.

    A signal that all samples of a condition lack is a difference between conditions, and is not masked.
    `condition_ids` is None if there are no conditions to compare.
    """
    is_background = _find_absent_signals(staining, reference)
    is_background &= staining.signal_errors < _MAX_BACKGROUND_ERROR
    if condition_ids is not None:
        has_signal = staining.is_failure_detectable & (staining.signal_ratios > 1 / _MIN_LARGE_GAIN)
        condition_has_signal = np.zeros((condition_ids.max() + 1, has_signal.shape[1]), np.bool_)
        np.logical_or.at(condition_has_signal, condition_ids, has_signal)
        is_background &= condition_has_signal[condition_ids]
    return is_background


def summarize_findings(
    staining: Staining,
    reference: ClassReference,
    *,
    bounds: np.ndarray,
    is_background: np.ndarray,
    scale_factors: np.ndarray,
) -> StainingFindings:
    """Return the large differences in `staining`. `is_background` marks the stains that were masked in it.

    `bounds` (2, markers) is the range of the fitted cohort's standardized values.
    """
    has_no_signal = is_background | _find_absent_signals(staining, reference)
    min_shifts = np.clip(_MIN_DEVIATIONS * reference.shift_spreads, _MIN_LARGE_SHIFT, _ALWAYS_LARGE_SHIFT)
    # A pure population differs from its broad class by composition, unless no fitted cell has such values.
    is_out_of_range = (staining.means < bounds[0]) | (staining.means > bounds[1])
    is_large_shift = (np.abs(staining.shifts) > min_shifts) & (staining.is_identifiable | is_out_of_range)
    ratios = staining.signal_ratios
    is_large_gain = (
        staining.is_identifiable
        & _find_outlying_signals(staining, reference)
        & (staining.signal_errors < MAX_SIGNAL_ERROR)
        & ((ratios > _MIN_LARGE_GAIN) | (ratios < 1 / _MIN_LARGE_GAIN))
    )
    return StainingFindings(
        large_shifts=np.where(is_large_shift & ~has_no_signal, staining.shifts, 0).astype(np.float32),
        large_gains=np.where(is_large_gain & ~has_no_signal, np.maximum(ratios, 0), 1).astype(np.float32),
        has_no_signal=has_no_signal,
        scale_factors=scale_factors,
    )


def _find_outlying_signals(staining: Staining, reference: ClassReference) -> np.ndarray:
    """Return where a signal ratio is far from 1, relative to its error and to the cohort's spread."""
    return (np.abs(staining.signal_ratios - 1) > _MIN_DEVIATIONS * staining.signal_errors) & (
        _compute_relative_differences(staining) > _MIN_DEVIATIONS * reference.gain_spreads
    )


def _compute_relative_differences(staining: Staining) -> np.ndarray:
    """Return the difference between each sample's signal and the reference's, relative to the larger one."""
    return np.abs(staining.signal_ratios - 1) / np.maximum(staining.signal_ratios, 1)


def _find_absent_signals(staining: Staining, reference: ClassReference) -> np.ndarray:
    # Sparse counts vary widely between samples, but a working stain gives some cells a signal.
    is_constant = (staining.deviations < _MAX_CONSTANT_DEVIATION) & (
        _MIN_DEVIATIONS * staining.signal_errors < 1
    )
    is_outlier = _find_outlying_signals(staining, reference)
    return (
        staining.is_failure_detectable
        & (staining.signal_ratios < _MAX_FAILED_SIGNAL)
        & (is_outlier | is_constant)
    )
