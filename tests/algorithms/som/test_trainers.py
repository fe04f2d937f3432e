from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from scipy.spatial.distance import cdist

from conclave_gpu.algorithms.fixed_point import fit_fixed_point_scaling
from conclave_gpu.algorithms.som.initialization import (
    compute_grid_coordinates,
    compute_grid_distances,
    initialize_codes,
)
from conclave_gpu.algorithms.som.settings import ALGORITHMS, DISTANCES, SomSettings
from conclave_gpu.algorithms.som.trainers import (
    MAX_BATCH_SIZE,
    TrainingStage,
    compute_batch_bounds,
    train_batch,
    train_online,
)
from conclave_gpu.algorithms.som.training import MapPlan, get_radius_range, train_maps
from conclave_gpu.backends import select_backend
from conclave_gpu.backends.protocol import MapBatch, Metric
from conclave_gpu.core.rng import derive_rng_key

RNG_KEY = np.uint64(12345)
GRID = (3, 2)
NODE_DISTANCES = cdist(*[[(x, y) for y in range(2) for x in range(3)]] * 2, "chebyshev")


def sample_row_index(rng_key, step, n_cells):
    """Return the row sampled at `step`, by SplitMix64 in Python's arbitrary-precision integers."""
    bits = (int(rng_key) + (step + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return int(((bits ^ bits >> 31) >> 11) / 2**53 * n_cells)


def train_online_reference(cells, codes, stage, steps, distance="euclidean"):
    """Return `codes` after `steps` of the online update rule of R's FlowSOM."""
    codes, metric = codes.astype(float), distance.replace("manhattan", "cityblock")
    for step in steps:
        cell = cells[sample_row_index(stage.rng_key, step, len(cells))]
        nearest_node = cdist([cell], codes, metric).argmin()
        alpha, radius = (
            start - (start - end) * step / stage.n_steps for start, end in (stage.alpha, stage.radius)
        )
        for node in range(len(codes)):
            if stage.node_distances[node][nearest_node] <= (0.5 if radius < 1 else radius):
                codes[node] += alpha * (cell - codes[node])
    return codes


def train_batch_reference(cells, codes, stage, steps):
    """Return `codes` after `steps` of the update rule in the docstring of `train_batch`."""
    codes, bounds = codes.astype(float), compute_batch_bounds(stage.n_steps).tolist()
    for start, stop in pairwise(bounds):
        batch_steps = range(max(start, steps.start), min(stop, steps.stop))
        if not batch_steps:
            continue
        batch = cells[[sample_row_index(stage.rng_key, step, len(cells)) for step in batch_steps]]
        alpha = np.interp(start / stage.n_steps, [0, 1], stage.alpha)
        radius = stage.radius[0] * max(0, 1 - start / stage.n_steps / 0.7) ** 2
        radius = max(radius, 0.01) if start / stage.n_steps < 0.92 else 0
        nearest_nodes = cdist(batch, codes).argmin(axis=1)
        for node, weights in enumerate(np.clip(radius + 1 - stage.node_distances[:, nearest_nodes], 0, 1)):
            if count := weights.sum():
                step_fraction = alpha * count / (1 - alpha + alpha * count)
                codes[node] += step_fraction * (np.average(batch, 0, weights) - codes[node])
    return codes


REFERENCE_TRAINERS = {"online": train_online_reference, "batch": train_batch_reference}


def run_trainer(backend, algorithm, cells, codes, stage, steps):
    cells = backend.asarray(cells)
    maps = MapBatch(backend.asarray(codes[None].copy()), backend.asarray([len(codes)], np.int32))
    if algorithm == "batch":
        n_presented = train_batch(
            backend, cells, maps, [stage], Metric.EUCLIDEAN, fit_fixed_point_scaling(backend, cells), steps
        )
    else:
        n_presented = train_online(backend, cells, maps, [stage], Metric.EUCLIDEAN, steps)
    return backend.to_host(maps.codes)[0], n_presented[0]


@pytest.mark.parametrize("distance", DISTANCES)
def test_online_training_matches_r_update_rule(cpu, blobs, distance):
    cells = blobs(150)[0]
    settings = SomSettings(GRID, rlen=3, algorithm="online", distance=distance)
    trained_map = train_maps(cpu, cells, [MapPlan(settings, 7, cells[:6])])[0]
    stage = TrainingStage(
        derive_rng_key(7, "som", 0), 450, (0.05, 0.01), (np.quantile(NODE_DISTANCES, 0.67), 0), NODE_DISTANCES
    )
    # The reference computes in float64, and the trainer in float32.
    np.testing.assert_allclose(
        trained_map.codes, train_online_reference(cells, cells[:6], stage, range(450), distance), atol=1e-4
    )
    assert trained_map.n_steps == 450


def test_later_stages_use_spanning_tree_distances(cpu, blobs):
    cells = blobs(150)[0]
    settings = SomSettings(GRID, rlen=2, algorithm="online", mst=2, radius=(3, 0))
    trained_map = train_maps(cpu, cells, [MapPlan(settings, 7, cells[:6])])[0]
    first_stage = TrainingStage(derive_rng_key(7, "som", 0), 300, (0.05, 0.03), (3, 1.5), NODE_DISTANCES)
    codes = train_online_reference(cells, cells[:6], first_stage, range(300))
    hop_counts = shortest_path(minimum_spanning_tree(cdist(codes, codes)), directed=False, unweighted=True)
    second_stage = TrainingStage(derive_rng_key(7, "som", 1), 300, (0.03, 0.01), (1.5, 0), hop_counts)
    np.testing.assert_allclose(
        trained_map.codes, train_online_reference(cells, codes, second_stage, range(300)), atol=1e-4
    )
    assert trained_map.n_steps == 600


def test_batch_training_matches_documented_update_rule(cpu, blobs):
    cells, stage = blobs(150)[0], TrainingStage(RNG_KEY, 1234, (0.05, 0.01), (2, 0), NODE_DISTANCES)
    codes, n_presented = run_trainer(cpu, "batch", cells, cells[:6], stage, range(1234))
    np.testing.assert_allclose(codes, train_batch_reference(cells, cells[:6], stage, range(1234)), atol=1e-4)
    assert n_presented == 1234


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("start", [2**31 - 100, 2**32 - 100, 3 * 2**32 + 7 * MAX_BATCH_SIZE - 100])
def test_training_resumes_from_counters_beyond_32_bits(backend, blobs, algorithm, start):
    cells, steps = blobs(150)[0], range(start, start + 200)
    stage = TrainingStage(RNG_KEY, 2**34, (0.5, 0.01), (2, 0), NODE_DISTANCES)
    codes, n_presented = run_trainer(backend, algorithm, cells, cells[:6], stage, steps)
    np.testing.assert_allclose(
        codes, REFERENCE_TRAINERS[algorithm](cells, cells[:6], stage, steps), atol=1e-4
    )
    assert n_presented == 200
    if start > 2**32:  # a 32-bit overflow of the step counter would fail the comparison
        wrapped_steps = range(start % 2**32, start % 2**32 + 200)
        assert (
            np.abs(codes - REFERENCE_TRAINERS[algorithm](cells, cells[:6], stage, wrapped_steps)).max() > 0.1
        )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_resumed_training_equals_uninterrupted_training(cpu, blobs, algorithm):
    cells, stage = blobs()[0], TrainingStage(RNG_KEY, 3000, (0.05, 0.01), (2, 0), NODE_DISTANCES)
    checkpoint_codes, n_presented = run_trainer(cpu, algorithm, cells, cells[:6], stage, range(1000))
    resumed_codes, n_remaining = run_trainer(
        cpu, algorithm, cells, checkpoint_codes, stage, range(1000, 10**12)
    )
    np.testing.assert_array_equal(
        resumed_codes, run_trainer(cpu, algorithm, cells, cells[:6], stage, range(3000))[0]
    )
    assert (n_presented, n_remaining) == (1000, 2000)


@given(st.integers(1, 2**38))
def test_batches_cover_every_step_and_keep_sums_exact(n_steps):
    sizes = np.diff(compute_batch_bounds(n_steps))
    assert sizes.sum() == n_steps
    assert 1 <= sizes.min() <= sizes.max() <= MAX_BATCH_SIZE


def test_separated_populations_leave_at_most_one_empty_node(cpu, blobs):
    cells = blobs(5000, 12, n_types=12)[0]
    codes = train_maps(cpu, cells, [MapPlan(SomSettings(), 0)])[0].codes
    assert (np.bincount(cdist(cells, codes).argmin(axis=1), minlength=100) == 0).sum() <= 1


def test_reseeding_is_identical_across_backends_and_after_resume(cpu, backend, blobs):
    cells, stage = blobs(150)[0], TrainingStage(RNG_KEY, 15_000, (0.05, 0.01), (0.001, 0), NODE_DISTANCES)
    initial_codes = np.vstack([cells[:5], np.full((1, 5), 1e4, np.float32)])
    checkpoint_codes = run_trainer(cpu, "batch", cells, initial_codes, stage, range(5000, 6000))[0]
    codes = run_trainer(backend, "batch", cells, checkpoint_codes, stage, range(6000, 7000))[0]
    np.testing.assert_array_equal(
        codes, run_trainer(cpu, "batch", cells, initial_codes, stage, range(5000, 7000))[0]
    )
    assert checkpoint_codes[5].min() > 1000
    assert cdist(codes[5:], cells).min() < 5


def test_rare_population_is_assigned_separate_nodes(cpu, blobs):
    cells = blobs(50_000, 12, n_types=8)[0]
    cells[:50] = blobs(50, 12, n_types=1)[0] + 8 * (np.arange(12) > 8)
    nodes = cdist(cells, train_maps(cpu, cells, [MapPlan(SomSettings(), 0)])[0].codes).argmin(axis=1)
    assert not set(nodes[:50]) & set(nodes[50:])


def test_rlen_times_cells_cannot_overflow():
    assert SomSettings(rlen=np.int32(1000)).get_rlen(127_000_000) * 127_000_000 == 127 * 10**9


def make_varied_plans(algorithm):
    options = [((3, 2), 1, (0.05, 0.01)), ((5, 4), 3, (0.1, 0.05)), ((2, 2), 2, (1, 0.001))]
    return [
        MapPlan(SomSettings(grid, rlen, algorithm, alpha, mst=2), seed)
        for seed, (grid, rlen, alpha) in enumerate(options)
    ]


def test_reseeding_is_independent_of_other_maps_in_batch(cpu, blobs):
    cells, options = blobs(2000, 8, n_types=8)[0], [((6, 6), 50), ((7, 7), 1), ((5, 4), 40)]
    plans = [MapPlan(SomSettings(grid, rlen), 0) for grid, rlen in options]
    for plan, trained_map in zip(plans, train_maps(cpu, cells, plans), strict=True):
        np.testing.assert_array_equal(trained_map.codes, train_maps(cpu, cells, [plan])[0].codes)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_batched_maps_equal_maps_trained_separately_on_cpu(cpu, backend, blobs, algorithm):
    cells, plans = blobs(60)[0], make_varied_plans(algorithm)
    for plan, trained_map in zip(plans, train_maps(backend, backend.asarray(cells), plans), strict=True):
        np.testing.assert_array_equal(trained_map.codes, train_maps(cpu, cells, [plan])[0].codes)
        assert trained_map.n_steps == 2 * plan.settings.rlen * 60


def test_codes_are_independent_of_thread_count(blobs):
    cells, plan = blobs(3000, 30)[0], MapPlan(SomSettings(rlen=200), 0)
    single_threaded, multithreaded = (
        train_maps(select_backend("cpu", n_threads), cells, [plan])[0] for n_threads in (1, 3)
    )
    np.testing.assert_array_equal(single_threaded.codes, multithreaded.codes)


def test_transfer_count_is_independent_of_update_count(cuda, traffic, blobs):
    cells, stage = blobs(60)[0], TrainingStage(RNG_KEY, 300, (0.05, 0.01), (2, 0), NODE_DISTANCES)
    transfers = []
    for steps in range(4), range(40):
        traffic.clear()
        run_trainer(cuda, "batch", cells, cells[:6], stage, steps)
        transfers.append((traffic["uploads"], traffic["downloads"]))
    assert transfers[0] == transfers[1]


def test_grid_and_initial_radius_match_r():
    assert compute_grid_coordinates(GRID).tolist() == [[0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1]]
    np.testing.assert_array_equal(compute_grid_distances(GRID), NODE_DISTANCES)
    radii = [get_radius_range(SomSettings((side, side), algorithm="online")) for side in (10, 12, 14, 16, 20)]
    assert radii == [(6, 0), (7, 0), (8, 0), (9, 0), (11, 0)]


@pytest.mark.parametrize("n_cells", [100, 70_000])
def test_random_init_selects_distinct_cells(cpu, n_cells):
    cells = np.arange(n_cells, dtype=np.float32)[:, None]
    assert len(np.unique(initialize_codes(cpu, cells, (10, 10), "random", RNG_KEY))) == 100


def test_spread_init_is_farthest_first_traversal(backend, blobs):
    cells = blobs(80)[0]
    codes = initialize_codes(backend, backend.asarray(cells), GRID, "spread", RNG_KEY)
    for count in range(1, 6):
        np.testing.assert_array_equal(codes[count], cells[cdist(cells, codes[:count]).min(axis=1).argmax()])
