import doctest

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from conclave_gpu import InputError, stability
from conclave_gpu.algorithms.som import sweep as sweep_module
from conclave_gpu.algorithms.som.mixtures import find_mixtures
from conclave_gpu.algorithms.som.sweep import SomSweepResult


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1), st.sampled_from([0.5, 0.7]))
def test_measures_match_set_definitions(pairs, threshold):
    first, second = zip(*pairs, strict=True)
    first_sets, second_sets = (
        [{i for i, cell_node in enumerate(nodes) if cell_node == node} for node in range(6)]
        for nodes in (first, second)
    )
    max_jaccards = [
        max(len(first_set & second_set) / (len(first_set | second_set) or 1) for second_set in second_sets)
        for first_set in first_sets
    ]
    table = stability.contingency(first, second, n_nodes=6)
    assert stability.amji(table) == pytest.approx(np.mean(max_jaccards))
    assert stability.pmjiot(table, threshold) == pytest.approx(
        100 * sum(jaccard > threshold for jaccard in max_jaccards) / 6
    )


def test_amji_supports_counts_beyond_32_bits():
    assert stability.amji([[3 * 2**32, 2**32], [0, 0]]) == 0.375


def test_module_doctest_passes():
    assert doctest.testmod(stability) == (0, 2)


def test_average_distance_is_unsquared(blobs):
    cells = blobs()[0]
    expected = cdist(cells, cells[:9]).min(axis=1).mean()
    assert stability.average_distance(cells, cells[:9]) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("labels", [[0, -1], [0.5, 1], [0, 1, 2], [0, 10**9]])
def test_invalid_node_labels_raise_input_error(labels):
    with pytest.raises(InputError):
        stability.contingency([0, 1], labels)


def make_sweep(ad, amji):
    ad, amji = np.array(ad, float), np.array(amji, float)
    grids, alphas = ((10, 10), (12, 12), (14, 14)), ((0.05, 0.01), (0.1, 0.05))
    pairwise_amji = np.minimum(amji[..., None], amji[..., None, :])
    return SomSweepResult(
        grids[: len(ad)], alphas[: ad.shape[1]], (1, 5, 20, 100), ad, pairwise_amji, np.zeros((*ad.shape, 2))
    )


def test_plateau_requires_converged_ad_and_amji():
    assert make_sweep([[[2, 1.2, 1, 1]]], [[[0.5, 0.5, 0.5, 0.5]]]).recommend().rlen == 20
    assert make_sweep([[[1, 1, 1, 1]]], [[[0.3, 0.49, 0.5, 0.5]]]).recommend().rlen == 5
    recommendation = make_sweep([[[1, 1, 1, 1]]], [[[0.2, 0.3, 0.4, 0.5]]]).recommend()
    assert (recommendation.rlen, recommendation.on_plateau) == (100, False)


def test_agreement_among_short_runs_only_is_not_plateau():
    result = make_sweep([[[1, 1, 1, 1]]], [[[0.3, 0.5, 0.5, 0.5]]])
    result.amji[0, 0, 0, 0] = 0.9
    assert result.recommend().rlen == 5


def test_recommend_selects_largest_stable_grid_and_converged_alpha():
    ad = np.ones((3, 2, 4)) * [[1.5], [1]]
    amji = np.ones((3, 2, 4)) * [[[0.9], [0.6]], [[0.9], [0.59]], [[0.9], [0.4]]]
    assert make_sweep(ad, amji).recommend()[:2] == ((12, 12), (0.1, 0.05))


def test_deterministic_initialization_does_not_inflate_stability(monkeypatch):
    noise = np.random.default_rng(0).normal(size=(1500, 8))
    calls, train = [], sweep_module.train_maps
    monkeypatch.setattr(sweep_module, "train_maps", lambda *args: calls.append(args) or train(*args))
    result = stability.tune(noise, grids=[(4, 4), (3, 3)], alphas=[(0.05, 0.01)], rlens=[20, 1], repeats=2)
    assert result.amji.max() < 0.6
    assert (result.ad[..., 1] < result.ad[..., 0]).all()
    (_, cells, plans), (_, other_cells, other_plans) = calls[::2]  # of the first grid
    assert len(plans) == 2
    assert plans[0].seed != other_plans[0].seed
    assert not np.array_equal(cells, other_cells)


def test_separated_populations_are_stable(backend, blobs):
    options = {"grids": [(2, 2)], "alphas": [(0.3, 0.1)], "rlens": [1], "repeats": 2, "init": "spread"}
    result = stability.tune(blobs(140)[0], radius=(0, 0), device=backend.name, **options)
    assert result.amji.item() == 1
    assert (result.pmjiot == 100).all()


def test_find_mixtures_flags_only_bimodal_nodes():
    rng = np.random.default_rng(0)
    cells, nodes = rng.normal(size=(3000, 4)), np.repeat([0, 1, 2], 1000)
    cells[:1000, 0] = rng.exponential(3, 1000) * (rng.random(1000) < 0.3)
    cells[1000:1160] += [0, 0, 9, -4]
    mixture, *other_mixtures = find_mixtures(cells, nodes, 4)
    assert (
        mixture.cluster,
        mixture.marker,
        mixture.contrast_marker,
        mixture.minority_fraction,
        mixture.is_bimodal,
    ) == (
        1,
        2,
        3,
        0.16,
        True,
    )
    assert [other.is_bimodal for other in other_mixtures] == [False, False]


@pytest.mark.parametrize("tolerance, expected_max_rlen", [(1, 10), (-1, 50)])
def test_default_rlen_schedule_extends_only_until_plateau(tolerance, expected_max_rlen, blobs, monkeypatch):
    cells, options = blobs(140)[0], {"grids": [(2, 2), (3, 2)], "alphas": [(0.05, 0.01)], "repeats": 2}
    constants = {"_INITIAL_STEPS": 10 * len(cells), "_MAX_STEPS": 50 * len(cells)}
    for name, value in (constants | {"AMJI_TOLERANCE": tolerance, "AD_TOLERANCE": 1}).items():
        monkeypatch.setattr(f"conclave_gpu.algorithms.som.sweep.{name}", value)
    monkeypatch.setattr("conclave_gpu.algorithms.som.sweep._filter_most_stable", list)
    result = stability.tune(cells, **options)
    assert result.rlens[-1] == expected_max_rlen
    np.testing.assert_array_equal(result.amji, stability.tune(cells, rlens=result.rlens, **options).amji)
