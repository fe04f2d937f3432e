"""Fitting the normalization to a cohort, and transferring it to new samples."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from conclave_gpu.algorithms.labels import allocate_even_quotas, group_indices_by_label
from conclave_gpu.algorithms.row_blocks import find_incomplete_rows, map_row_blocks
from conclave_gpu.algorithms.stratified_sampling import sample_from_groups
from conclave_gpu.backends.cpu.marker_sums import count_zeros
from conclave_gpu.backends.protocol import Array, Backend, TaskFactory
from conclave_gpu.backends.tasks import Task, map_tasks
from conclave_gpu.consensus.qc.flags import describe_staining_flags
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.align import MAX_CELLS_PER_SAMPLE, Aligner
from conclave_gpu.consensus.stages.anchor_align import AnchorAligner, prepare_calibration_cells
from conclave_gpu.consensus.stages.class_profiles import ClassReference
from conclave_gpu.consensus.stages.corrections import (
    apply_correction,
    compute_technical_correction,
    restandardize,
)
from conclave_gpu.consensus.stages.findings import (
    StainingFindings,
    find_background_stains,
    summarize_findings,
)
from conclave_gpu.consensus.stages.intensity_scale import (
    compute_scale_factors,
    measure_sample_intensities,
    select_intensity_reference,
)
from conclave_gpu.consensus.stages.marker_weights import fit_marker_weights
from conclave_gpu.consensus.stages.normalize import (
    LOWER,
    OFFSET,
    SCALE,
    UPPER,
    Normalizer,
    fit_normalization_parameters,
    fit_sample_parameters,
)
from conclave_gpu.consensus.stages.staining import Staining
from conclave_gpu.consensus.stages.stains import find_background_markers, find_failed_stains
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.progress import log
from conclave_gpu.core.rng import derive_rng_key
from conclave_gpu.io.sample_design import SampleDesign
from conclave_gpu.streaming.cohort import Cohort
from conclave_gpu.streaming.identity import get_sample_fingerprints
from conclave_gpu.streaming.subsampling import ALL_CELLS, Subsample, SubsamplePlan

_MIN_POOL_CELLS = 250_000
_CELLS_PER_SAMPLE = 1_000
_CALIBRATION_CELLS = 60_000
_ALIGNMENT_CELLS, _MIN_ALIGNMENT_CELLS_PER_SAMPLE = 12_000, 600


def plan_pool_subsample(settings: Settings) -> SubsamplePlan:
    """Plan the pool: the cells that give the statistics and the subsample. A small cohort is used in full."""
    size = ALL_CELLS if settings.sampling == "none" else max(_MIN_POOL_CELLS, 2 * settings.sample_size)
    return SubsamplePlan(derive_rng_key(settings.seed, "pool"), size, min_per_sample=_CELLS_PER_SAMPLE)


def plan_transfer_subsamples(settings: Settings) -> list[SubsamplePlan]:
    """Return the subsamples that `transfer_normalizer` may need."""
    return [plan_pool_subsample(replace(settings, sampling="random"))] if settings.per_sample else []


def fit_normalizer(
    backend: Backend, pool: Subsample, n_samples: int, settings: Settings, design: SampleDesign | None = None
) -> Normalizer:
    """Fit the normalization `settings.normalize` to `pool`, whose sample ids are below `n_samples`."""
    if settings.normalize == "aligned":
        pool = _downsample_pool(backend, pool, n_samples, settings.seed)
        return _fit_aligned_normalizer(
            backend, pool, n_samples, settings, design or SampleDesign.create_default(n_samples)
        )
    values = backend.to_host(pool.values)
    normalizer = _fit_pooled_normalizer(backend, settings.normalize, values, n_samples)
    if settings.per_sample and n_samples > 1:
        return normalizer.replace_parameters(_fit_sample_parameters(backend, normalizer, pool, n_samples))
    return normalizer


def transfer_normalizer(
    normalizer: Normalizer, fitted_sample_keys: np.ndarray, cohort: Cohort, settings: Settings
) -> Normalizer:
    """Return `normalizer` adapted to `cohort`. Samples in `fitted_sample_keys` keep their parameters."""
    backend = cohort.backend
    keys = list(map(tuple, get_sample_fingerprints(cohort).tolist()))
    fitted_ids = {tuple(key): sample_id for sample_id, key in enumerate(fitted_sample_keys.tolist())}
    source_ids = np.array([fitted_ids.get(key, -1) for key in keys])
    parameters = np.repeat(normalizer.pooled_parameters[None], len(keys), axis=0)
    findings = StainingFindings.create_empty(len(keys), parameters.shape[2])
    if settings.per_sample and (source_ids < 0).any():
        pool = cohort.subsample_cells(*plan_transfer_subsamples(settings))
        if normalizer.method == "aligned":
            parameters, findings = _align_new_samples(backend, normalizer, pool, cohort.design)
        else:
            parameters = _fit_sample_parameters(backend, normalizer, pool, len(keys))
    is_fitted = source_ids >= 0
    parameters[is_fitted] = normalizer.parameters[source_ids[is_fitted]]
    for array, fitted_array in zip(findings, normalizer.findings or (), strict=False):
        array[is_fitted] = fitted_array[source_ids[is_fitted]]
    transferred = replace(normalizer.replace_parameters(parameters), findings=findings)
    _log_new_findings(transferred, cohort, ~is_fitted)
    return transferred


def _log_new_findings(normalizer: Normalizer, cohort: Cohort, is_new: np.ndarray) -> None:
    """Warn about the staining of new samples, because `predict` returns no quality table."""
    reasons = describe_staining_flags(normalizer.findings, normalizer.is_failed_stain, cohort.source.markers)
    if sample_ids := [sample_id for sample_id in np.flatnonzero(is_new) if reasons[sample_id]]:
        log.warning(
            "%d new sample(s) are stained unlike the model's samples, such as %r: %s.",
            len(sample_ids),
            cohort.sample_names[sample_ids[0]],
            "; ".join(reasons[sample_ids[0]]),
        )


def _fit_pooled_normalizer(backend: Backend, method: str, values: np.ndarray, n_samples: int) -> Normalizer:
    pooled_parameters = fit_normalization_parameters(backend.threads, method, values)
    return Normalizer(method, np.repeat(pooled_parameters[None], n_samples, axis=0), pooled_parameters)


def _fit_aligned_normalizer(
    backend: Backend, pool: Subsample, n_samples: int, settings: Settings, design: SampleDesign
) -> Normalizer:
    host_values = backend.to_host(pool.values)
    intensities = measure_sample_intensities(host_values, pool.samples, n_samples)
    intensity_reference = (
        select_intensity_reference(intensities, pool.samples) if settings.per_sample else None
    )
    zero_counts = count_zeros(backend.threads, host_values, pool.samples, n_samples)
    background = find_background_markers(zero_counts) if settings.per_sample else None
    is_failed = find_failed_stains(zero_counts, background)
    values, scale_factors = _rescale_to_reference(
        backend, _mask_failed_stains(backend, pool, is_failed), intensities, intensity_reference
    )
    if values is not pool.values:
        host_values = backend.to_host(values)
    normalizer = _fit_pooled_normalizer(backend, "aligned", host_values, n_samples)
    del host_values  # a copy under CUDA
    cells = prepare_calibration_cells(backend, normalizer, values, pool.samples, n_samples)
    marker_weights = fit_marker_weights(backend, cells.observed, settings.seed)
    normalizer = replace(
        normalizer,
        marker_background=marker_weights.background,
        marker_weights=marker_weights.weights,
        radius=marker_weights.radius,
        intensity_reference=intensity_reference,
        has_background=background,
    )
    if not settings.per_sample:
        return normalizer
    pool = pool._replace(values=values)
    max_cells = min(max(_ALIGNMENT_CELLS // n_samples, _MIN_ALIGNMENT_CELLS_PER_SAMPLE), MAX_CELLS_PER_SAMPLE)

    def fit_staining(cells: Subsample) -> tuple[Normalizer, Staining]:
        return Aligner(
            backend,
            normalizer,
            cells.values,
            cells.samples,
            sample_count=n_samples,
            max_cells_per_sample=max_cells,
        ).fit(settings.seed)

    aligned, staining = fit_staining(pool)
    if n_samples == 1:
        return aligned
    reference = cast(ClassReference, aligned.class_reference)
    condition_ids = design.condition_ids if design.condition_ids.max() > 0 else None
    is_background = find_background_stains(staining, reference, condition_ids)
    # Only cells with every marker are clustered, so most samples must remain complete.
    if (is_failed | is_background).any(axis=1).mean() > 0.5:
        is_background[:] = False
    if is_background.any():
        pool = _mask_failed_stains(backend, pool, is_background)
        aligned, staining = fit_staining(pool)
    parameters, findings = _correct_staining(
        aligned, staining, design, is_background, scale_factors, use_batch_bound=True
    )
    aligned = aligned.replace_parameters(parameters)
    if (parameters != aligned.pooled_parameters).any():
        corrected = map_row_blocks(backend, partial(aligned.standardize, backend), pool.values, pool.samples)
        aligned = restandardize(backend, aligned, backend.to_host(corrected), settings.seed)
    parameters = _convert_to_input_scale(aligned.parameters, scale_factors, is_failed | is_background)
    return replace(aligned.replace_parameters(parameters), findings=findings)


def _correct_staining(
    normalizer: Normalizer,
    staining: Staining,
    design: SampleDesign,
    is_background: np.ndarray,
    scale_factors: np.ndarray,
    *,
    use_batch_bound: bool,
) -> tuple[np.ndarray, StainingFindings]:
    """Return the parameters that remove the technical part of `staining`, and the findings to report."""
    reference = cast(ClassReference, normalizer.class_reference)
    correction = compute_technical_correction(staining, reference, design, use_batch_bound=use_batch_bound)
    findings = summarize_findings(
        staining,
        reference,
        bounds=normalizer.pooled_parameters[[LOWER, UPPER]],
        is_background=is_background,
        scale_factors=scale_factors,
    )
    return apply_correction(normalizer, correction).parameters, findings


def _align_new_samples(
    backend: Backend, normalizer: Normalizer, pool: Subsample, design: SampleDesign
) -> tuple[np.ndarray, StainingFindings]:
    """Return the parameters that align each sample in `pool` to the fitted `normalizer`, and the findings."""
    n_samples = len(design.batch_ids)
    host_values = backend.to_host(pool.values)
    intensities = measure_sample_intensities(host_values, pool.samples, n_samples)
    zero_counts = count_zeros(backend.threads, host_values, pool.samples, n_samples)
    is_failed = find_failed_stains(zero_counts, normalizer.has_background)
    pool = _mask_failed_stains(backend, pool, is_failed)
    values, scale_factors = _rescale_to_reference(backend, pool, intensities, normalizer.intensity_reference)
    pool = pool._replace(values=values)
    if normalizer.class_reference is None:
        parameters = _fit_sample_parameters(backend, normalizer, pool, n_samples)
        findings = StainingFindings.create_empty(*is_failed.shape)
        return _convert_to_input_scale(parameters, scale_factors, is_failed), findings
    staining = _estimate_new_staining(backend, normalizer, pool, n_samples)
    # The model stores no conditions, so any declared condition may differ from those of the fitted samples.
    condition_ids = design.condition_ids if design.has_conditions else None
    is_background = find_background_stains(staining, normalizer.class_reference, condition_ids)
    if is_background.any():
        pool = _mask_failed_stains(backend, pool, is_background)
        staining = _estimate_new_staining(backend, normalizer, pool, n_samples)
    parameters, findings = _correct_staining(
        normalizer, staining, design, is_background, scale_factors, use_batch_bound=not design.has_conditions
    )
    return _convert_to_input_scale(parameters, scale_factors, is_failed | is_background), findings


def _estimate_new_staining(
    backend: Backend, normalizer: Normalizer, pool: Subsample, n_samples: int
) -> Staining:
    parts = _map_sample_ranges(backend, partial(_make_staining_estimator, normalizer), pool, n_samples)
    return Staining._make(map(np.concatenate, zip(*parts, strict=True)))


def _make_staining_estimator(
    normalizer: Normalizer, backend: Backend
) -> Callable[[Array, np.ndarray, int], Staining]:
    def estimate_range(values: Array, sample_ids: np.ndarray, n_samples: int) -> Staining:
        aligner = Aligner(backend, normalizer, backend.asarray(values), sample_ids, sample_count=n_samples)
        return aligner.estimate(
            np.asarray(normalizer.anchors), cast(ClassReference, normalizer.class_reference)
        )

    return estimate_range


def _mask_failed_stains(backend: Backend, pool: Subsample, is_failed: np.ndarray) -> Subsample:
    """Return `pool` with NaN for each sample and marker that `is_failed` selects."""
    if not is_failed.any():
        return pool
    addends = backend.asarray(np.where(is_failed, np.float32(np.nan), np.float32(0)))

    def mask_block(values: Array, sample_ids: Array) -> Array:
        return values + addends.take(sample_ids, axis=0)

    return pool._replace(
        values=map_row_blocks(backend, mask_block, pool.values, backend.asarray(pool.samples))
    )


def _fit_sample_parameters(
    backend: Backend, normalizer: Normalizer, pool: Subsample, n_samples: int
) -> np.ndarray:
    return np.concatenate(
        _map_sample_ranges(backend, partial(_make_parameter_fitter, normalizer), pool, n_samples)
    )


def _map_sample_ranges(backend: Backend, prepare: TaskFactory, pool: Subsample, n_samples: int) -> list[Any]:
    """Return `prepare(backend)(values, sample_ids, n_samples)` for consecutive ranges of samples."""
    if not backend.workers:
        return [prepare(backend)(pool.values, pool.samples, n_samples)]
    present_ids = np.unique(pool.samples)
    samples_per_task = ceil_div(len(present_ids), backend.workers.capacity)
    boundary_ids = [0, *present_ids[samples_per_task::samples_per_task].tolist(), n_samples]

    def generate_tasks() -> Iterator[Task[None]]:
        for start_id, stop_id in pairwise(boundary_ids):
            rows = np.flatnonzero((pool.samples >= start_id) & (pool.samples < stop_id))
            yield (
                None,
                (pool.values[backend.asarray(rows)], pool.samples[rows] - start_id, stop_id - start_id),
            )

    return [result for _, result in map_tasks(backend, prepare, generate_tasks())]


def _make_parameter_fitter(
    normalizer: Normalizer, backend: Backend
) -> Callable[[Array, np.ndarray, int], np.ndarray]:
    def fit_parameters(values: Array, sample_ids: np.ndarray, n_samples: int) -> np.ndarray:
        if normalizer.method == "aligned":
            cells = prepare_calibration_cells(
                backend, normalizer, backend.asarray(values), sample_ids, n_samples
            )
            return AnchorAligner(backend, normalizer, cells).fit_parameters()
        return fit_sample_parameters(
            backend.threads, normalizer, backend.to_host(values), sample_ids, n_samples
        )

    return fit_parameters


def _rescale_to_reference(
    backend: Backend, pool: Subsample, intensities: np.ndarray, intensity_reference: np.ndarray | None
) -> tuple[Array, np.ndarray]:
    """Return the values of `pool` on the scale of `intensity_reference`, and each sample's divisor."""
    scale_factors = compute_scale_factors(intensities, intensity_reference)
    if not len(applied_factors := scale_factors[scale_factors != 1]):
        return pool.values, scale_factors
    log.warning(
        "Rescaled %d sample(s) whose values are %.3g to %.3g times the reference intensity.",
        len(applied_factors),
        min(applied_factors),
        max(applied_factors),
    )
    divisors = backend.asarray(scale_factors[pool.samples, None])
    return map_row_blocks(backend, backend.xp.divide, pool.values, divisors), scale_factors


def _convert_to_input_scale(
    parameters: np.ndarray, scale_factors: np.ndarray, is_failed: np.ndarray
) -> np.ndarray:
    """Return `parameters` for values not divided by `scale_factors`, with a NaN scale where `is_failed`."""
    parameters = parameters.copy()
    parameters[:, [OFFSET, SCALE]] *= scale_factors[:, None, None]
    parameters[:, SCALE][is_failed] = np.nan
    return parameters


def _downsample_pool(backend: Backend, pool: Subsample, n_samples: int, seed: int) -> Subsample:
    """Return enough cells of `pool` for a linear fit per sample, stratified by sample and completeness."""
    max_cells = max(_CALIBRATION_CELLS, _CELLS_PER_SAMPLE * n_samples)
    if len(pool.rows) <= max_cells:
        return pool
    strata = group_indices_by_label(
        2 * pool.samples + find_incomplete_rows(backend, pool.values), 2 * n_samples
    )
    quotas = allocate_even_quotas(np.array([len(stratum) for stratum in strata]), max_cells)
    return pool.take(backend, sample_from_groups(strata, quotas, derive_rng_key(seed, "align")))
