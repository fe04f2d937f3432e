"""Row blocks, threads and compiled sums leave a fitted normalization bit-identical."""

from dataclasses import asdict

import numpy as np
import pytest

from conclave_gpu.algorithms import quantiles, row_blocks
from conclave_gpu.backends import select_backend
from conclave_gpu.backends.cpu import threads
from conclave_gpu.backends.cpu.marker_sums import compute_moments, count_zeros, sum_by_class
from conclave_gpu.consensus.calibration import fit_normalizer
from conclave_gpu.consensus.settings import Settings
from conclave_gpu.consensus.stages.normalize import NORMALIZATIONS
from conclave_gpu.streaming.subsampling import Subsample

SAMPLE_COUNT = 7


def make_cells(marker_count=9):
    """Cells with zeros and NaN. Sample 1 has a failed stain, 2 another scale, and 6 no cells."""
    rng = np.random.default_rng(0)
    samples = rng.integers(0, SAMPLE_COUNT - 1, 1500, np.int32)
    profiles = 0.3 + 15 * (rng.random((5, marker_count)) < 0.3)
    values = profiles[rng.integers(0, 5, len(samples))]
    values *= rng.lognormal(0, 0.4, values.shape)
    values[rng.random(values.shape) < 0.01] = 0
    values[rng.random(values.shape) < 0.01] = np.nan
    values[samples == 1, -1] = 0
    values[samples == 2] *= 257
    return values.astype(np.float32), samples


def fit_test_normalizer(backend, **settings):
    values, samples = make_cells()
    subsample = Subsample(np.arange(len(values)), samples, backend.asarray(values))
    return fit_normalizer(backend, subsample, SAMPLE_COUNT, Settings.build(settings))


def force_small_tasks(monkeypatch):
    monkeypatch.setattr(row_blocks, "_BLOCK_VALUES", 1000)
    monkeypatch.setattr(quantiles, "_MIN_ROWS_PER_TASK", 100)
    monkeypatch.setattr(quantiles, "_TRANSPOSE_ROWS", 70)
    monkeypatch.setattr(threads, "_MIN_FLOPS_PER_THREAD", 1)


@pytest.mark.parametrize("per_sample", [True, False])
@pytest.mark.parametrize("method", NORMALIZATIONS)
def test_blocks_and_threads_do_not_change_the_normalizer(monkeypatch, method, per_sample):
    expected = fit_test_normalizer(select_backend("cpu", threads=1), normalize=method, per_sample=per_sample)
    force_small_tasks(monkeypatch)
    actual = fit_test_normalizer(select_backend("cpu", threads=3), normalize=method, per_sample=per_sample)
    np.testing.assert_equal(asdict(actual), asdict(expected))


def test_cuda_fits_the_same_normalizer(monkeypatch, cpu, cuda):
    expected = fit_test_normalizer(cpu)
    assert np.argwhere(expected.is_failed_stain).tolist() == [[1, 8]]
    force_small_tasks(monkeypatch)
    np.testing.assert_equal(asdict(fit_test_normalizer(cuda)), asdict(expected))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("missing_marker", [0, 3])
def test_quantiles_equal_numpy(monkeypatch, cpu, missing_marker):
    values, _ = make_cells()
    values[:, missing_marker] = np.nan
    fractions = [0, 0.001, 0.5, 0.99]
    force_small_tasks(monkeypatch)
    actual = quantiles.compute_quantiles(cpu.threads, values, fractions)
    np.testing.assert_array_equal(actual, np.nanquantile(values, fractions, axis=0), strict=True)


@pytest.mark.parametrize("marker_count", [1, 2, 39])
@pytest.mark.parametrize("bounds_dtype", [np.float32, np.float64])
def test_moments_equal_numpy(marker_count, bounds_dtype):
    values, _ = make_cells(marker_count)
    bounds = np.nanquantile(values, [0.1, 0.9], axis=0).astype(bounds_dtype)
    clipped = np.clip(values, *bounds)
    means, deviations = compute_moments(values, bounds)
    np.testing.assert_array_equal(means, np.nanmean(clipped, axis=0, dtype=np.float64))
    np.testing.assert_array_equal(deviations, np.nanstd(clipped, axis=0, dtype=np.float64))


def test_class_sums_equal_numpy(cpu):
    values, samples = make_cells()
    labels = np.arange(len(samples)) % 4
    bounds = np.nanquantile(values, [0.1, 0.9], axis=0).astype(np.float32)
    counts, sums = np.zeros((2, SAMPLE_COUNT, 4, values.shape[1]))
    np.add.at(counts, (samples, labels), ~np.isnan(values))
    np.add.at(sums, (samples, labels), np.nan_to_num(np.clip(values, *bounds)))
    actual = sum_by_class(
        cpu.threads,
        values,
        bounds=bounds,
        samples=samples,
        sample_count=SAMPLE_COUNT,
        labels=labels,
        class_count=4,
    )
    np.testing.assert_array_equal(actual.counts, counts)
    np.testing.assert_array_equal(actual.sums, sums)


def test_zero_counts_are_per_sample(cpu):
    values = np.array([[0, 0], [0, np.nan], [1, -0.0], [2, 3]], np.float32)
    counts = count_zeros(cpu.threads, values, np.array([0, 2, 0, 2]), 3)
    assert counts.rows.tolist() == [2, 0, 2]
    assert counts.zeros.tolist() == [[1, 2], [0, 0], [1, 0]]
    assert counts.all_zero_rows.tolist() == [1, 0, 0]
    assert counts.complete_rows.tolist() == [2, 0, 1]
