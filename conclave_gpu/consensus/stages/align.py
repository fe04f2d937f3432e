"""Measurement of each sample's staining on broad cell classes that the samples share.

Scaling a sample by its own mean and standard deviation confounds composition with staining: a pure tumour
core then resembles a mixed one. Instead, a line is fitted, per sample and marker, from the classes' typical
means to the sample's. corrections.py decides how much of that line is removed from the values.
"""

from dataclasses import replace

import numpy as np

from conclave_gpu.algorithms.kmeans import fit_kmeans
from conclave_gpu.algorithms.labels import group_indices_by_label
from conclave_gpu.algorithms.row_blocks import map_row_blocks
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.consensus.stages.class_profiles import (
    ClassProfiles,
    ClassReference,
    assign_leave_one_out,
    compute_class_reference,
    compute_masked_median,
    measure_class_profiles,
)
from conclave_gpu.consensus.stages.corrections import Correction, apply_correction, get_full_correction
from conclave_gpu.consensus.stages.findings import measure_spreads
from conclave_gpu.consensus.stages.normalize import LOWER, OFFSET, SCALE, UPPER, Normalizer
from conclave_gpu.consensus.stages.staining import Staining, estimate_staining
from conclave_gpu.core.arithmetic import ceil_div

_CLASS_COUNT = 12
_ITERATION_COUNT = 3
MAX_CELLS_PER_SAMPLE = 3_000
"""The precision of a class mean is limited by biological variation, so more cells add nothing."""


class Aligner:
    """Estimates the staining of `sample_count` samples from up to `max_cells_per_sample` cells of each."""

    def __init__(
        self,
        backend: Backend,
        normalizer: Normalizer,
        values: Array,
        samples: np.ndarray,
        *,
        sample_count: int,
        max_cells_per_sample: int = MAX_CELLS_PER_SAMPLE,
    ) -> None:
        groups = group_indices_by_label(samples, sample_count)
        rows = np.concatenate([_select_evenly(group, max_cells_per_sample) for group in groups])
        self._backend, self._sample_count = backend, sample_count
        self._values, self._samples = values.take(backend.asarray(rows), axis=0), samples[rows]
        pooled_parameters = normalizer.pooled_parameters
        self._normalizer = normalizer.replace_parameters(np.repeat(pooled_parameters[None], sample_count, 0))
        self._zero_values = -pooled_parameters[OFFSET] / pooled_parameters[SCALE]
        lower, upper = pooled_parameters[[LOWER, UPPER]]
        # The margin limits the influence of debris, yet retains a shift beyond the fitted cohort's range.
        self._bounds = lower - (upper - lower), upper + (upper - lower)
        self._observed = np.clip(self._standardize(self._normalizer), *self._bounds)

    def fit(self, seed: int) -> tuple[Normalizer, Staining]:
        """Return the uncorrected normalizer with fitted anchors and reference, and the samples' staining."""
        shape = self._sample_count, self._observed.shape[1]
        correction, standardized = Correction(gains=np.ones(shape), shifts=np.zeros(shape)), self._observed
        for iteration in range(_ITERATION_COUNT):
            if iteration:
                standardized = self._standardize(apply_correction(self._normalizer, correction))
            features = self._compute_features(standardized)
            anchors = self._fit_anchors(standardized, features, seed)
            profiles = self._measure_profiles(features, anchors)
            reference = compute_class_reference(_correct_profiles(profiles, correction), self._zero_values)
            reference = _center_reference(reference, estimate_staining(profiles, reference))
            staining = estimate_staining(profiles, reference)
            correction = get_full_correction(staining, reference)
        return replace(
            self._normalizer, anchors=anchors, class_reference=measure_spreads(staining, reference)
        ), staining

    def estimate(self, anchors: np.ndarray, reference: ClassReference) -> Staining:
        """Return the staining of new samples, each estimated independently against the stored `reference`."""
        standardized = self._observed
        is_identifiable = np.ones((self._sample_count, standardized.shape[1]), np.bool_)
        for _ in range(_ITERATION_COUNT):
            profiles = self._measure_profiles(self._compute_features(standardized), anchors)
            staining = estimate_staining(profiles, reference)
            # A correction must not create the classes that would justify it.
            is_identifiable = is_identifiable & staining.is_identifiable
            staining = staining._replace(is_identifiable=is_identifiable)
            correction = get_full_correction(staining, reference)
            standardized = self._standardize(apply_correction(self._normalizer, correction))
        return staining

    def _standardize(self, normalizer: Normalizer) -> np.ndarray:
        def standardize_block(values: Array, samples: np.ndarray) -> Array:
            return normalizer.standardize(self._backend, values, samples)

        return self._backend.to_host(
            map_row_blocks(self._backend, standardize_block, self._values, self._samples)
        )

    def _compute_features(self, standardized: np.ndarray) -> np.ndarray:
        """Return the features of `standardized` on the host, with NaN only where a value is missing."""
        backend, is_missing = self._backend, np.isnan(standardized)
        filled = backend.asarray(np.where(is_missing, np.float32(0), np.clip(standardized, *self._bounds)))
        features = backend.to_host(self._normalizer.compute_features(backend, filled))
        return np.where(is_missing, np.float32(np.nan), features)

    def _fit_anchors(self, standardized: np.ndarray, features: np.ndarray, seed: int) -> np.ndarray:
        """Return the standardized means of k-means clusters of the complete cells."""
        is_complete = ~np.isnan(features).any(axis=1)
        rows = np.flatnonzero(is_complete) if is_complete.any() else np.arange(len(features))
        points = self._backend.asarray(np.nan_to_num(features[rows], copy=False))
        _, clusters = fit_kmeans(
            self._backend, points, min(_CLASS_COUNT, len(rows)), seed, prefer_seeded=True
        )
        groups = group_indices_by_label(self._backend.to_host(clusters), _CLASS_COUNT)
        values = np.nan_to_num(np.clip(standardized[rows], *self._bounds), copy=False)
        return np.array(
            [values[group].mean(axis=0, dtype=np.float64) for group in groups if len(group)], "f4"
        )

    def _measure_profiles(self, features: np.ndarray, anchors: np.ndarray) -> ClassProfiles:
        labels = assign_leave_one_out(features, self._compute_features(anchors))
        return measure_class_profiles(
            self._observed, labels, self._samples, sample_count=self._sample_count, class_count=len(anchors)
        )


def _select_evenly(rows: np.ndarray, max_count: int) -> np.ndarray:
    return rows[:: max(1, ceil_div(len(rows), max_count))]


def _correct_profiles(profiles: ClassProfiles, correction: Correction) -> ClassProfiles:
    gains, shifts = correction.gains[:, None], correction.shifts[:, None]
    return profiles._replace(means=(profiles.means - shifts) / gains, variances=profiles.variances / gains**2)


def _center_reference(reference: ClassReference, staining: Staining) -> ClassReference:
    """Return `reference` with the lower median of the samples' gains and shifts.

    If half of the samples are shifted, an ordinary median would report half of the shift in each sample.
    """
    is_valid, background = staining.is_identifiable, reference.background
    gains = compute_masked_median(staining.gains, is_valid, default=1, use_lower=True)
    shifts = reference.noise * compute_masked_median(staining.shifts, is_valid, default=0, use_lower=True)
    return reference._replace(means=background + gains * (reference.means - background) + shifts)
