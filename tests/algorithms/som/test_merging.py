from itertools import permutations

import numpy as np
import pytest

from conclave_gpu import SOM, stability
from conclave_gpu.algorithms.som.merging import merge_maps
from conclave_gpu.algorithms.som.settings import SomSettings
from conclave_gpu.algorithms.som.training import MapPlan, train_maps


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_merging_noisy_permutations_recovers_codes_in_first_map_order(scale):
    rng = np.random.default_rng(0)
    codes = rng.normal(0, 5, (12, 6))
    copies = np.array([codes, *(rng.permutation(codes) for _ in range(30))]) + rng.normal(0, 0.1, (31, 12, 6))
    copies[1:6, 0] += 50
    merged = merge_maps((copies * scale).astype(np.float32)) / scale
    assert np.abs(merged - codes).mean() < 0.4 * np.abs(copies[0] - codes).mean()


def test_merging_identical_maps_with_duplicate_codes_is_identity():
    codes = np.array([[1, 2], [1, 2], [0, 0]], np.float32)
    np.testing.assert_array_equal(merge_maps(np.array([codes] * 4)), codes)


def test_merging_increases_amji_without_increasing_average_distance():
    rng = np.random.default_rng(0)
    cells = rng.gamma(2, size=(4000, 6)) + 3 * rng.integers(2, size=(4000, 1))

    def compute_scores(**options):
        models = [SOM((5, 5), random_state=seed, device="cpu", **options).fit(cells) for seed in range(4)]
        tables = (stability.contingency(a.labels_, b.labels_, 25) for a, b in permutations(models, 2))
        return np.mean(list(map(stability.amji, tables))), np.mean(
            [model.average_distance_ for model in models]
        )

    merged_amji, merged_distance = compute_scores()
    single_amji, single_distance = compute_scores(n_maps=1, rlen=1000)
    assert merged_amji > single_amji + 0.05
    assert merged_distance < 1.005 * single_distance


@pytest.mark.parametrize("algorithm", ["batch", "online"])
def test_replicas_divide_steps_exactly_and_are_independent_of_batching(backend, blobs, algorithm):
    cells = backend.asarray(blobs(101)[0])
    plans = [
        MapPlan(SomSettings(grid, 1, algorithm, n_maps=n_maps), 0)
        for grid, n_maps in (((2, 2), 3), ((3, 2), 1), ((3, 1), 2))
    ]
    trained_maps = train_maps(backend, cells, plans)
    assert [trained_map.n_steps for trained_map in trained_maps] == [101] * 3
    np.testing.assert_array_equal(trained_maps[2].codes, train_maps(backend, cells, plans[2:])[0].codes)
