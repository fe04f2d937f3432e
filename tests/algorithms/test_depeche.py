import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

from conclave_gpu.algorithms.depeche import (
    PenalizedKMeans,
    center_and_scale,
    compute_adjusted_rand,
    run_depeche,
)
from conclave_gpu.backends import select_backend

CPU = select_backend("cpu")


def make_sparse_clusters(n_cells, seed=0):
    """Return cells and labels of 4 clusters, each high in one of markers 0-3; the other 8 are noise."""
    rng = np.random.default_rng(seed)
    true_labels, cells = rng.integers(4, size=n_cells), rng.normal(size=(n_cells, 12)).astype("f4")
    cells[np.arange(n_cells), true_labels] += 7
    return cells, true_labels


@pytest.mark.parametrize(
    ("n_cells", "options"), [(1500, {}), (10_000, {"n_centres": 12, "min_trials": 4, "max_trials": 4})]
)
def test_recovers_sparse_clusters_and_drops_noise_markers(n_cells, options):
    cells, true_labels = make_sparse_clusters(n_cells)
    result = run_depeche(CPU, cells, 0, **options)
    assert adjusted_rand_score(true_labels, result.labels) > 0.99
    assert result.centers.any(axis=0).tolist() == [True] * 4 + [False] * 8
    assert (result.centers.argmax(axis=1)[result.labels] == true_labels).mean() > 0.99


def test_solution_is_fixed_point_of_penalized_update():
    cells, penalty = center_and_scale(make_sparse_clusters(800)[0]), 3.0
    ((centers,),) = PenalizedKMeans(CPU, cells, 0).fit([penalty], range(1), 10, bootstrap=False)
    labels = ((cells[:, None] - centers) ** 2).sum(axis=2).argmin(axis=1)
    sums = np.stack([cells[labels == cluster].sum(axis=0) for cluster in range(len(centers))])
    shrunken_sums = np.sign(sums) * np.maximum(np.abs(sums) - penalty * 800 * np.sqrt(12) / 1450 / 2, 0)
    np.testing.assert_allclose(centers, shrunken_sums / np.bincount(labels)[:, None], atol=1e-5)


def test_result_is_independent_of_thread_count():
    cells = make_sparse_clusters(600)[0]
    expected, actual = (
        run_depeche(select_backend("cpu", n_threads), cells, 3, max_trials=4, min_trials=4)
        for n_threads in (1, 3)
    )
    np.testing.assert_array_equal(actual.centers, expected.centers)


def test_centers_are_identical_on_every_backend(backend):
    cells, options = make_sparse_clusters(120)[0], {"penalty": 8, "n_centres": 2}
    expected = run_depeche(CPU, cells, 0, **options).centers
    np.testing.assert_array_equal(
        run_depeche(backend, backend.asarray(cells), 0, **options).centers, expected
    )


@pytest.mark.parametrize("cells", [np.ones((60, 3), "f4"), make_sparse_clusters(200)[0]])
def test_penalty_that_zeroes_all_centers_gives_one_cluster(cells):
    assert not run_depeche(CPU, cells, 0, penalty=10_000).labels.any()


def test_raw_counts_are_log_transformed():
    cells = np.random.default_rng(0).lognormal(0, 2, (5000, 3))
    np.testing.assert_allclose(center_and_scale(cells), center_and_scale(np.log2(1 + cells)), atol=1e-6)


@given(st.integers(0, 2**32), st.integers(2, 9))
def test_adjusted_rand_matches_scikit_learn(seed, n_clusters):
    labels_a, labels_b = np.random.default_rng(seed).integers(n_clusters, size=(2, 80))
    labels_b[:40] = labels_a[:40]
    assert compute_adjusted_rand(labels_a, labels_b) == pytest.approx(adjusted_rand_score(labels_a, labels_b))
