"""Normalization of markers and samples to a common scale.

Every method reduces to `clip((x - offset) / scale, lower, upper)` per sample and marker, so that all methods
use the same model format and the same `standardize`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conclave_gpu.algorithms.labels import group_indices_by_label
from conclave_gpu.algorithms.quantiles import compute_inlier_bounds, compute_quantiles
from conclave_gpu.backends.cpu.marker_sums import compute_moments
from conclave_gpu.backends.cpu.threads import ThreadPool
from conclave_gpu.backends.labeler import Standardization
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.stages.class_profiles import ClassReference
from conclave_gpu.consensus.stages.findings import StainingFindings

OFFSET, SCALE, LOWER, UPPER = range(4)
"""Indices along the parameter axis of a normalizer's arrays."""
_MAX_MAGNITUDE = 1e6
"""Standardized values are clipped to this magnitude, so that their squares stay finite."""


@dataclass(frozen=True)
class Normalizer:
    """A fitted normalization. All arrays are on the host, and numbers are float32."""

    method: str
    parameters: np.ndarray
    """(samples, 4, markers): offset, scale, lower bound and upper bound."""
    pooled_parameters: np.ndarray
    """(4, markers): the parameters fitted to all samples together."""
    radius: float = 0.0
    """`compute_features` maps cells with a much greater norm to the unit sphere; 0 disables this."""
    anchors: np.ndarray | None = None
    """(anchors, markers): standardized profiles of broad cell classes, to which samples are aligned."""
    intensity_reference: np.ndarray | None = None
    """(2,): the reference background and signal, used to detect a sample on another intensity scale."""
    has_background: np.ndarray | None = None
    """bool (markers,): whether a marker is rarely exactly zero, used to detect a failed stain."""
    class_reference: ClassReference | None = None
    """The typical sample's profiles in the classes of `anchors`, from which staining is estimated."""
    findings: StainingFindings | None = None
    """Each sample's large differences from `class_reference`, whether or not they were corrected."""
    marker_background: np.ndarray | None = None
    """(markers,): the standardized value of a negative cell, which is the origin of the features."""
    marker_weights: np.ndarray | None = None
    """(markers,): the factors from standardized values to features. Both fields are set, or neither."""

    @property
    def is_failed_stain(self) -> np.ndarray:
        """bool (samples, markers): whether a stain is treated as missing. Its scale is NaN."""
        return np.isnan(self.parameters[:, SCALE])

    def replace_parameters(self, sample_parameters: np.ndarray) -> Self:
        """Return a copy that uses `sample_parameters` (samples, 4, markers)."""
        return replace(self, parameters=sample_parameters.astype(np.float32))

    def standardize(self, backend: Backend, values: Array, samples: np.ndarray) -> Array:
        """Return `values` on a common scale, by the parameters of each row's sample. NaN is preserved."""
        xp, parameters = backend.xp, backend.asarray(self.parameters)
        first_sample, last_sample = int(samples.min()), int(samples.max())
        parameters = parameters[first_sample : last_sample + 1]
        sample_indices = backend.asarray(samples - first_sample) if last_sample > first_sample else None

        def gather_parameter(index: int) -> Array:
            per_sample = parameters[:, index]
            return per_sample if sample_indices is None else per_sample.take(sample_indices, axis=0)

        scaled = values - gather_parameter(OFFSET)
        scaled /= gather_parameter(SCALE)
        if self.method == "aligned":
            # Zero means "nothing detected" in every sample. Shifting it would introduce a batch effect.
            zero = backend.asarray(-self.pooled_parameters[OFFSET] / self.pooled_parameters[SCALE])
            is_undetected = values == 0
            if np.isnan(self.parameters[first_sample : last_sample + 1, SCALE]).any():
                is_undetected &= ~xp.isnan(scaled)
            xp.copyto(scaled, zero, where=is_undetected)
            return xp.clip(scaled, -_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=scaled)
        scaled = xp.clip(scaled, gather_parameter(LOWER), gather_parameter(UPPER))
        return xp.log10(scaled.astype(np.float64) + 1).astype(np.float32) if self.method == "log" else scaled

    def make_standardization(self) -> Standardization:
        """Return `standardize` and `compute_features` as parameters of the fused labeller."""
        offsets, scales, lower, upper = (
            self.parameters[:, index].copy() for index in (OFFSET, SCALE, LOWER, UPPER)
        )
        zero_values = None
        if self.method == "aligned":
            lower[:], upper[:] = -_MAX_MAGNITUDE, _MAX_MAGNITUDE
            zero_values = np.clip(
                -self.pooled_parameters[OFFSET] / self.pooled_parameters[SCALE],
                -_MAX_MAGNITUDE,
                _MAX_MAGNITUDE,
            )
        factors = 1 / scales
        if self.marker_weights is not None and zero_values is not None:
            offsets += np.nan_to_num(scales) * self.marker_background
            factors *= self.marker_weights
            zero_values = (zero_values - self.marker_background) * self.marker_weights
        return Standardization(
            offsets=offsets,
            factors=factors,
            lower=lower,
            upper=upper,
            zero_values=zero_values,
            is_logarithmic=self.method == "log",
            radius=self.radius,
        )

    def apply_weights(self, backend: Backend, standardized: Array) -> Array:
        """Return `standardized` with each marker weighted. NaN is preserved."""
        if self.marker_weights is None:
            return standardized
        weighted = standardized - backend.asarray(self.marker_background)
        weighted *= backend.asarray(self.marker_weights)
        return weighted

    def compute_features(self, backend: Backend, standardized: Array) -> Array:
        """Map `standardized` to the feature space in which cells are compared.

        A cell's overall brightness depends more on its size and the section's thickness than on its type, so
        bright cells are compared by direction. The map is invertible, so distinct cells stay distinct.
        """
        weighted = self.apply_weights(backend, standardized)
        if not self.radius:
            return weighted
        squared_norms = (weighted * weighted).sum(axis=1, keepdims=True, dtype=np.float64)
        return weighted / backend.xp.sqrt(squared_norms + self.radius**2).astype(np.float32)


def _make_parameters(
    offset: np.ndarray, scale: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Return parameters that clip raw values to [`lower`, `upper`]. A constant marker gets a scale of 1."""
    scale = np.where(scale.astype(np.float32) > 1e-30, scale, 1)
    bounds = np.clip((np.stack([lower, upper]) - offset) / scale, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    return np.stack([offset, scale, *bounds])


def _compute_tukey_fences(values: np.ndarray, threads: ThreadPool) -> tuple[np.ndarray, np.ndarray]:
    """Return Tukey's fences, or the full range of a marker whose interquartile range is 0."""
    minimum, q1, q3, maximum = compute_quantiles(threads, values, [0, 0.25, 0.75, 1])
    margin = np.where(q3 > q1, 1.5 * (q3 - q1), np.inf)
    return np.maximum(q1 - margin, minimum), np.minimum(q3 + margin, maximum)


def _fit_identity(values: np.ndarray, threads: ThreadPool) -> np.ndarray:
    return np.repeat([[0], [1], [-1e17], [1e17]], values.shape[1], axis=1)


def _fit_zscore(values: np.ndarray, threads: ThreadPool) -> np.ndarray:
    unbounded = np.full((2, values.shape[1]), [[-np.inf], [np.inf]], np.float32)
    return _make_parameters(
        *compute_moments(values, unbounded), *compute_quantiles(threads, values, [0.01, 0.99])
    )


def _fit_minmax(values: np.ndarray, threads: ThreadPool) -> np.ndarray:
    lower, upper = compute_quantiles(threads, values, [0.01, 0.99])
    return _make_parameters(lower, upper - lower, lower, upper)


def _fit_log(values: np.ndarray, threads: ThreadPool) -> np.ndarray:
    """Return the parameters of log10(1 + 100 x / p99), with negative values clipped to zero."""
    zero, (p99,) = np.zeros(values.shape[1]), compute_quantiles(threads, values, [0.99])
    return _make_parameters(zero, p99 / 100, zero, zero + np.inf)


def _fit_iqr_zscore(values: np.ndarray, threads: ThreadPool) -> np.ndarray:
    lower, upper = _compute_tukey_fences(values, threads)
    return _make_parameters(*compute_moments(values, np.stack([lower, upper])), lower, upper)


def _fit_iqr_minmax(values: np.ndarray, threads: ThreadPool) -> np.ndarray:
    lower, upper = _compute_tukey_fences(values, threads)
    return _make_parameters(lower, upper - lower, lower, upper)


def _fit_robust_zscore(values: np.ndarray, threads: ThreadPool) -> np.ndarray:
    """Use the median and the standard deviation, with outliers such as debris clipped at each end."""
    (median,) = compute_quantiles(threads, values, [0.5])
    lower, upper = compute_inlier_bounds(threads, values)
    _, std = compute_moments(values, np.stack([lower, upper]))
    return _make_parameters(median, std, lower, upper)


NORMALIZATIONS: dict[str, Callable[[np.ndarray, ThreadPool], np.ndarray]] = {
    "aligned": _fit_robust_zscore,
    "none": _fit_identity,
    "zscore": _fit_zscore,
    "minmax": _fit_minmax,
    "log": _fit_log,
    "iqr_zscore": _fit_iqr_zscore,
    "iqr_minmax": _fit_iqr_minmax,
}


def fit_normalization_parameters(threads: ThreadPool, method: str, values: np.ndarray) -> np.ndarray:
    """Return the float32 parameters (4, markers) of `method` for `values`; NaN for an all-NaN marker."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # from all-NaN markers
        return NORMALIZATIONS[method](values, threads).astype(np.float32)


def fit_sample_parameters(
    threads: ThreadPool, normalizer: Normalizer, values: np.ndarray, samples: np.ndarray, sample_count: int
) -> np.ndarray:
    """Fit each sample's parameters to its own cells; use the pooled parameters where it has no values."""
    fit_method, single_thread = NORMALIZATIONS[normalizer.method], ThreadPool(1)

    def fit_sample(rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return normalizer.pooled_parameters
        return fit_method(values.take(rows, axis=0), single_thread).astype(np.float32)

    # `catch_warnings` is not thread-safe, so it encloses all tasks.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        parameters = np.stack(threads.map(fit_sample, group_indices_by_label(samples, sample_count)))
    return np.where(np.isnan(parameters).any(axis=1, keepdims=True), normalizer.pooled_parameters, parameters)
