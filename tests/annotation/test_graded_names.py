"""Automatic names of continuous markers and of weak signal."""

import numpy as np
import pytest

from conclave_gpu.annotation.naming import NO_MARKER_NAME, name_clusters_by_markers
from conclave_gpu.annotation.positivity import compute_cluster_profiles


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def name_cells_by_slice(values, cluster_count):
    """Return each cell's name when the one marker in `values` is clustered into intervals of equal width."""
    edges = np.linspace(*np.quantile(values, [0.005, 0.995]), cluster_count - 1)
    cluster_ids = np.unique(np.digitize(values, edges), return_inverse=True)[1]
    names = name_clusters_by_markers(compute_cluster_profiles(values[:, None], cluster_ids), ["pS6"])
    return np.array(names)[cluster_ids]


def name_simulated_clusters(rng, means, sizes, markers):
    cluster_ids = np.repeat(np.arange(len(sizes)), sizes)
    values = rng.normal(np.array(means, float)[cluster_ids])
    return name_clusters_by_markers(compute_cluster_profiles(values, cluster_ids), markers)


@pytest.mark.parametrize("cluster_count", [8, 25, 80])
@pytest.mark.parametrize("positive_fraction", [0.03, 0.15, 0.5, 0.85])
def test_positive_cells_do_not_depend_on_cluster_count(rng, cluster_count, positive_fraction):
    is_positive = rng.random(6000) < positive_fraction
    names = name_cells_by_slice(rng.normal(7 * is_positive), cluster_count)
    assert np.mean(np.isin(names, ["pS6+", "pS6++"]) == is_positive) > 0.98
    assert np.mean(names[~is_positive] == NO_MARKER_NAME) > 0.8


@pytest.mark.parametrize("cluster_count", [12, 25, 80])
def test_continuum_is_positive_in_its_upper_half(rng, cluster_count):
    values = rng.uniform(0, 5, 6000)
    is_positive = np.isin(name_cells_by_slice(values, cluster_count), ["pS6+", "pS6++"])
    assert is_positive[values > 3].all() and not is_positive[values < 2].any()


@pytest.mark.parametrize("cluster_count", [25, 80])
@pytest.mark.parametrize("distribution", ["uniform", "exponential", "lognormal"])
def test_levels_are_limited_and_increase_with_intensity(rng, cluster_count, distribution):
    values = np.sort(getattr(rng, distribution)(size=6000))
    level_names = [NO_MARKER_NAME, "pS6-/+", "pS6+", "pS6++"]
    levels = [level_names.index(name) for name in name_cells_by_slice(values, cluster_count)]
    assert levels == sorted(levels) and levels[0] == 0 and levels[-1] >= 2


@pytest.mark.parametrize(("weak_signal", "bright_signal"), [(3, 6), (3.5, 10), (6, 20)])
def test_weak_signal_is_not_positive(rng, weak_signal, bright_signal):
    # Otsu's method alone would group the many weak clusters with the bright one.
    means = [[0, bright_signal]] + [[8, weak_signal]] * 12 + [[8, 0]] * 12
    names = name_simulated_clusters(rng, means, [1000] + [300] * 24, ["CD3", "CD20"])
    assert names[0] == "CD20+"
    assert set(names[1:]) <= {"CD3+", "CD3+ CD20-/+"}


@pytest.mark.parametrize("signal", [4, 8])
@pytest.mark.parametrize("saturated_value", [30, 65535])
def test_saturated_cells_demote_no_positive_cluster(rng, signal, saturated_value):
    means = [[0], [0], [signal], [signal], [saturated_value]]
    names = name_simulated_clusters(rng, means, [3000, 3000, 500, 500, 100], ["CD20"])
    assert names == [NO_MARKER_NAME, NO_MARKER_NAME, "CD20+", "CD20+", "CD20++"]
