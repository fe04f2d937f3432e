import numpy as np
import pytest

from conclave_gpu.consensus.stages.intensity_scale import (
    compute_scale_factors,
    measure_sample_intensities,
    select_intensity_reference,
)


def estimate_scale_factors(sample_values):
    samples = np.repeat(np.arange(len(sample_values)), [len(values) for values in sample_values])
    intensities = measure_sample_intensities(
        np.concatenate(sample_values).astype("f4"), samples, len(sample_values)
    )
    return compute_scale_factors(intensities, select_intensity_reference(intensities, samples))


def simulate_sample(rng, positive_fraction, n_markers=12, use_counts=False):
    means = 0.3 + 15 * (rng.random((400, n_markers)) < positive_fraction)
    return rng.poisson(means) if use_counts else means * rng.lognormal(0, 0.3, means.shape)


@pytest.mark.parametrize("use_counts", [False, True])
def test_scale_factor_detects_rescaling_but_not_composition(use_counts):
    rng = np.random.default_rng(0)
    reference, unstained, mostly_positive = (
        [simulate_sample(rng, positive_fraction, use_counts=use_counts)]
        for positive_fraction in (0.25, 0, 0.7)
    )
    edge_cases = [np.zeros((5, 12)), np.zeros((0, 12)), reference[0] * 257, reference[0] / 10]
    assert estimate_scale_factors(3 * reference + unstained + mostly_positive + edge_cases) == pytest.approx(
        [1] * 7 + [257, 0.1], rel=1e-3
    )


def test_scale_factor_is_one_with_few_markers():
    rng = np.random.default_rng(0)
    assert (
        estimate_scale_factors(
            [simulate_sample(rng, positive_fraction, n_markers=2) for positive_fraction in (0, 0, 1)]
        )
        == 1
    ).all()
