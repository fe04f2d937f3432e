"""The part of the samples' estimated staining that is treated as technical, and removed from the values."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from conclave_gpu.backends.protocol import Backend
from conclave_gpu.consensus.stages.class_profiles import ClassReference, compute_masked_median
from conclave_gpu.consensus.stages.marker_weights import fit_marker_weights
from conclave_gpu.consensus.stages.normalize import (
    LOWER,
    OFFSET,
    SCALE,
    UPPER,
    Normalizer,
    fit_normalization_parameters,
)
from conclave_gpu.consensus.stages.staining import MAX_GAIN, Staining
from conclave_gpu.io.sample_design import SampleDesign

_MAX_SAMPLE_OFFSET = 2.0
"""In standard deviations within a class. A treatment can cause the same offset as staining does."""
_MAX_BATCH_OFFSET = 10.0
"""The bound between declared batches, whose differences are technical by declaration."""
_BACKFITTING_COUNT = 50
_MIN_REMAINING_DEVIATION = 0.05
"""A marker that is constant within each sample has only rounding errors left after its correction."""


class Correction(NamedTuple):
    """(samples, markers): `observed = gain * corrected + shift`, in standardized units."""

    gains: np.ndarray
    shifts: np.ndarray


def apply_correction(normalizer: Normalizer, correction: Correction) -> Normalizer:
    """Return `normalizer` with its pooled parameters adjusted by each sample's `correction`."""
    parameters = np.repeat(normalizer.pooled_parameters[None].astype(np.float64), len(correction.gains), 0)
    parameters[:, OFFSET] += correction.shifts * parameters[:, SCALE]
    parameters[:, SCALE] *= correction.gains
    return normalizer.replace_parameters(parameters)


def restandardize(backend: Backend, normalizer: Normalizer, corrected: np.ndarray, seed: int) -> Normalizer:
    """Return `normalizer` with its pooled parameters and weights fitted to its own output, `corrected`.

    The variance between samples would otherwise remain in a marker's scale, and distort its weight.
    """
    old = normalizer.pooled_parameters
    is_corrected = (normalizer.parameters != old).any(axis=(0, 1))
    fitted = fit_normalization_parameters(backend.threads, normalizer.method, corrected)
    is_corrected &= fitted[SCALE] > _MIN_REMAINING_DEVIATION
    centers, scales = np.where(is_corrected, fitted[OFFSET], 0), np.where(is_corrected, fitted[SCALE], 1)
    parameters = np.concatenate([old[None], normalizer.parameters])
    parameters[:, OFFSET] += centers * parameters[:, SCALE]
    parameters[:, SCALE] *= scales
    parameters[:, [LOWER, UPPER]] = np.where(is_corrected, fitted, old)[[LOWER, UPPER]]
    reference = cast(ClassReference, normalizer.class_reference)
    weights = fit_marker_weights(backend, (corrected - centers) / scales, seed)
    return replace(
        normalizer,
        marker_background=weights.background,
        marker_weights=weights.weights,
        radius=weights.radius,
        pooled_parameters=parameters[0],
        parameters=parameters[1:],
        anchors=(normalizer.anchors - centers) / scales,
        class_reference=reference._replace(
            means=(reference.means - centers) / scales,
            deviations=reference.deviations / scales,
            origins=(reference.origins - centers) / scales,
        ),
    )


def get_full_correction(staining: Staining, reference: ClassReference) -> Correction:
    """Return the correction of all identifiable `staining`, which is used only to match classes."""
    gains = np.where(staining.is_identifiable, staining.gains, 1)
    return _make_correction(gains, np.where(staining.is_identifiable, staining.offsets, 0), reference)


def compute_technical_correction(
    staining: Staining, reference: ClassReference, design: SampleDesign, *, use_batch_bound: bool
) -> Correction:
    """Return one bounded correction per batch, which leaves differences between conditions in the values.

    Without `use_batch_bound`, a batch's offset has the bound of a single sample's.
    """
    batches, is_valid = design.batch_ids, staining.is_identifiable
    is_replicated = np.bincount(batches)[batches] > 1
    has_batches = is_replicated[:, None] & (use_batch_bound and batches.max() > 0)
    max_offsets = np.where(has_batches, _MAX_BATCH_OFFSET, _MAX_SAMPLE_OFFSET) * reference.noise
    offsets, log_gains = (
        _estimate_batch_effects(effects, is_valid, design)
        for effects in (staining.offsets, np.log(staining.gains))
    )
    # Beyond the bound, the correction decreases to none, so that a large effect is retained in full.
    fractions = np.clip(2 - np.abs(offsets) / max_offsets, 0, 1)
    # That can change a condition's mean correction, so the conditions' effects are removed again.
    offsets, log_gains = (
        _estimate_batch_effects(fractions * effects, is_valid, design) for effects in (offsets, log_gains)
    )
    return _make_correction(np.clip(np.exp(log_gains), 1 / MAX_GAIN, MAX_GAIN), offsets, reference)


def _make_correction(gains: np.ndarray, offsets: np.ndarray, reference: ClassReference) -> Correction:
    return Correction(gains=gains, shifts=offsets + (1 - gains) * reference.origins)


def _estimate_batch_effects(effects: np.ndarray, is_valid: np.ndarray, design: SampleDesign) -> np.ndarray:
    """Return, per sample, its batch's median of the valid `effects` without the conditions' effects."""
    if design.condition_ids.max() > 0:
        effects = effects - _estimate_condition_effects(effects, is_valid, design)
    batch_effects = np.where(is_valid, effects, 0)
    for batch_id in np.flatnonzero(np.bincount(design.batch_ids) > 1):
        rows = np.flatnonzero(design.batch_ids == batch_id)
        batch_effects[rows] = compute_masked_median(effects[rows], is_valid[rows], default=0)
    return batch_effects


def _estimate_condition_effects(
    effects: np.ndarray, is_valid: np.ndarray, design: SampleDesign
) -> np.ndarray:
    """Return, per sample, its condition's term in a least-squares fit of `effects` to condition and batch.

    Backfitting starts with the conditions, so they receive whatever is confounded with the batches.
    """
    batch_effects = np.zeros(effects.shape)
    for _ in range(_BACKFITTING_COUNT):
        condition_effects = _compute_group_means(effects - batch_effects, is_valid, design.condition_ids)
        batch_effects = _compute_group_means(effects - condition_effects, is_valid, design.batch_ids)
    # An effect that all conditions share is no difference between them.
    lowest = np.where(is_valid, condition_effects, np.inf).min(axis=0)
    highest = np.where(is_valid, condition_effects, -np.inf).max(axis=0)
    return condition_effects - np.where(is_valid.any(axis=0), np.clip(0, lowest, highest), 0)


def _compute_group_means(values: np.ndarray, is_valid: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return, per sample, the mean of the valid `values` in its group."""
    marker_count = values.shape[1]
    bins = group_ids[:, None] * marker_count + np.arange(marker_count)
    sums, counts = (np.bincount(bins.ravel(), terms.ravel()) for terms in (values * is_valid, is_valid))
    return (sums / np.maximum(counts, 1))[bins]
