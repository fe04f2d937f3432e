"""Estimation of each sample's staining gain and offset from its class profiles.

Per marker, `sample mean - origin = gain * (reference mean - origin) + offset` for every class.
Staining affects all classes, so a class that deviates from the others' line is treated as biology.
"""

from typing import NamedTuple

import numpy as np

from conclave_gpu.consensus.stages.class_profiles import (
    ClassProfiles,
    ClassReference,
    compute_total_moments,
    count_distinct_classes,
)

MAX_GAIN = 3.0
_MIN_DISTINCT_CLASSES = 3
"""A line fits any two classes, so only a third can show that a difference is common to all cells."""
_BIOLOGICAL_DEVIATION = 0.3
"""How much a class's mean varies between equally stained samples, in standard deviations of its cells."""
_GAIN_PRIOR_DEVIATION = 0.4
_OFFSET_PRIOR_DEVIATION = 2.0
"""In units of `ClassReference.noise`."""
_OUTLIER_STANDARD_ERRORS = 3.0
_REWEIGHTING_COUNT = 5
MAX_SIGNAL_ERROR = 0.25
"""A marker whose signal ratio has a larger standard error is not predicted by the other markers."""
_MAX_LOST_SIGNAL = 0.4
_MIN_LOST_MARKERS, _MIN_LOST_FRACTION = 3, 0.25
_MAX_DEVIATION_RATIO = 1.5


class Staining(NamedTuple):
    """Estimates (samples, markers) relative to a `ClassReference`."""

    gains: np.ndarray
    offsets: np.ndarray
    """In standardized units, at the reference's origin."""
    is_identifiable: np.ndarray
    """Whether the sample has the marker, and enough distinct classes to separate staining from biology."""
    is_failure_detectable: np.ndarray
    """Whether the sample's classes are reliable enough to show that the marker has no signal."""
    signal_ratios: np.ndarray
    """The least-squares gain, which is neither bounded, robust nor shrunk toward 1."""
    signal_errors: np.ndarray
    """The standard errors of `signal_ratios`."""
    shifts: np.ndarray
    """The line's deviation from the reference at the background, in units of `ClassReference.noise`."""
    means: np.ndarray
    """The standardized mean of all the sample's cells."""
    deviations: np.ndarray
    """The standardized standard deviation of all the sample's cells."""


class _Lines(NamedTuple):
    """Arrays (samples, 1, markers)."""

    slopes: np.ndarray
    intercepts: np.ndarray
    slope_errors: np.ndarray


def estimate_staining(profiles: ClassProfiles, reference: ClassReference) -> Staining:
    """Fit a line per sample and marker from `reference` to `profiles`. Samples are independent."""
    is_merged, is_diluted = _find_mixed_classes(profiles, reference)
    counts = np.where(is_merged, 0, profiles.cell_counts)
    signals = reference.means - reference.origins
    differences = profiles.means - reference.means
    effective_counts = counts / (1 + counts * _BIOLOGICAL_DEVIATION**2)
    precisions = np.where(is_diluted, 0, effective_counts) / reference.deviations**2
    intercept_prior = (_OFFSET_PRIOR_DEVIATION * reference.noise) ** -2
    total_precisions = _sum_classes(precisions)
    # Cauchy weights, starting from no correction: unchanged classes outweigh those that changed.
    residuals = differences
    for _ in range(_REWEIGHTING_COUNT):
        weights = precisions / (1 + precisions * (residuals / _OUTLIER_STANDARD_ERRORS) ** 2)
        weights *= total_precisions / np.maximum(_sum_classes(weights), 1e-30)
        lines = _fit_lines(signals, differences, weights, _GAIN_PRIOR_DEVIATION**-2, intercept_prior)
        residuals = differences - lines.slopes * signals - lines.intercepts
    # The worse a line fits, the less it shows a common cause, and the more it is shrunk toward no correction.
    misfits = _sum_classes(precisions * residuals**2) / np.maximum(_sum_classes(counts > 0), 1)
    weights /= np.maximum(misfits, 1)
    lines = _fit_lines(signals, differences, weights, _GAIN_PRIOR_DEVIATION**-2, intercept_prior)
    # A class with a subpopulation that the reference lacks has a larger variance, and is weaker evidence.
    own_precisions = effective_counts / np.maximum(reference.deviations**2, profiles.variances)
    plain_lines = _fit_lines(reference.means - reference.background, differences, own_precisions, 1e-2, 1e-2)
    class_counts = count_distinct_classes(profiles)
    intact_counts, lost_counts = _count_predicted_markers(plain_lines)
    # One heterogeneous population between several anchors has spurious classes, which many markers ignore.
    max_lost_counts = np.maximum(_MIN_LOST_MARKERS, _MIN_LOST_FRACTION * (intact_counts + lost_counts))
    has_classes = (class_counts >= _MIN_DISTINCT_CLASSES) & (lost_counts < max_lost_counts)
    # A failed stain can itself merge two classes. The other markers then still follow the classes.
    has_one_lost_marker = (class_counts >= 2) & (intact_counts >= 2) & (lost_counts == 1)
    background_shifts = lines.intercepts + lines.slopes * (reference.background - reference.origins)
    means, deviations = compute_total_moments(profiles)
    return Staining(
        gains=np.clip(1 + lines.slopes[:, 0], 1 / MAX_GAIN, MAX_GAIN),
        offsets=lines.intercepts[:, 0],
        is_identifiable=has_classes[:, None] & (total_precisions[:, 0] > 0),
        is_failure_detectable=(has_classes | has_one_lost_marker)[:, None] & (total_precisions[:, 0] > 0),
        signal_ratios=1 + plain_lines.slopes[:, 0],
        signal_errors=plain_lines.slope_errors[:, 0],
        shifts=background_shifts[:, 0] / reference.noise,
        means=means,
        deviations=deviations,
    )


def _find_mixed_classes(profiles: ClassProfiles, reference: ClassReference) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the profiles that a missing marker has merged, and that negative cells have diluted."""
    totals = _sum_classes(profiles.cell_counts)
    is_incomplete = 2 * totals.min(axis=2, keepdims=True) < totals.max(axis=2, keepdims=True)
    is_dispersed = profiles.variances > (_MAX_DEVIATION_RATIO * reference.deviations) ** 2
    # A gain cannot both lower a mean and raise a variance.
    return is_dispersed & is_incomplete, is_dispersed & (profiles.means < reference.means)


def _count_predicted_markers(lines: _Lines) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's numbers of predictable markers that follow the classes, and that do not."""
    is_predicted, is_lost = (
        lines.slope_errors[:, 0] < MAX_SIGNAL_ERROR,
        1 + lines.slopes[:, 0] < _MAX_LOST_SIGNAL,
    )
    return (is_predicted & ~is_lost).sum(axis=1), (is_predicted & is_lost).sum(axis=1)


def _sum_classes(table: np.ndarray) -> np.ndarray:
    return table.sum(axis=1, keepdims=True)


def _fit_lines(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, slope_prior: float, intercept_prior: np.ndarray | float
) -> _Lines:
    """Return the weighted ridge regression of `y` on `x`. The priors are precisions around 0."""
    sum_weights = _sum_classes(weights) + intercept_prior
    sum_x, sum_y = _sum_classes(weights * x), _sum_classes(weights * y)
    slope_precisions = _sum_classes(weights * x**2) + slope_prior - sum_x**2 / sum_weights
    slopes = (_sum_classes(weights * x * y) - sum_x * sum_y / sum_weights) / slope_precisions
    return _Lines(slopes, (sum_y - sum_x * slopes) / sum_weights, slope_precisions**-0.5)
