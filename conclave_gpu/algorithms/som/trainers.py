"""Online and mini-batch training of self-organizing maps, for many maps at once and any range of steps.

Schedules are uploaded before the first update, so there is no device synchronization between updates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.fixed_point import FixedPointScaling
from conclave_gpu.backends.protocol import (
    Array,
    Backend,
    BatchUpdate,
    MapBatch,
    Metric,
    OnlineSchedule,
    StepRanges,
)
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.progress import report_progress

MAX_BATCH_SIZE = 1 << 22
"""Sums of this many values below 2**30 are exact in float64."""
_DEFAULT_UPDATE_COUNT = 150
_RADIUS_DECAY_FRACTION = 0.7
"""The fraction of batch training over which the radius decays."""
_RADIUS_FLOOR, _RADIUS_FLOOR_FRACTION = 0.01, 0.92
"""The minimum radius, and the fraction of training for which it applies. The weak coupling between
neighbouring nodes prevents a node from fitting a few outliers."""
UPDATES_PER_ROUND = 5
_RESEED_START, _RESEED_STOP = 0.4, 0.97
"""Between these fractions of training, a node that stays empty for a round is reseeded at the mean of a
neighbour's cells. Otherwise up to a quarter of the nodes stay empty between well-separated populations."""
_RESEED_MIN_CELLS_PER_NODE = 50
"""With fewer cells per node in a round, a node may be empty by chance."""
_ONLINE_STEPS_PER_CALL = 1 << 22
_ALL_STEPS = range(2**63 - 1)
_PROGRESS_TASK = "Training"


class TrainingStage(NamedTuple):
    """One map's schedule for a training stage. Each step presents one cell, sampled with `rng_key`."""

    rng_key: np.uint64
    n_steps: int
    alpha: tuple[float, float]  # initial and final
    radius: tuple[float, float]  # initial and final
    node_distances: np.ndarray  # int32 (nodes, nodes)


def train_online(
    backend: Backend,
    cells: Array,
    maps: MapBatch,
    stages: Sequence[TrainingStage],
    metric: Metric,
    steps: range = _ALL_STEPS,
) -> np.ndarray:
    """Update `maps.codes` in place by Kohonen's online rule; return the number of cells presented per map.

    Training over consecutive ranges of `steps` gives the same codes as training over their union.
    """
    step_counts = np.array([stage.n_steps for stage in stages], np.int64)
    stop = min(steps.stop, int(step_counts.max()))
    call_bounds = np.array([*range(steps.start, stop, _ONLINE_STEPS_PER_CALL), stop])
    bounds = np.minimum(call_bounds[:, None], step_counts)
    schedule = OnlineSchedule(
        backend.asarray(step_counts),
        backend.asarray([stage.alpha for stage in stages], np.float64),
        backend.asarray([stage.radius for stage in stages], np.float64),
        backend.asarray(_stack_node_distances(stages, maps)),
    )
    rng_keys, device_bounds = _upload_rng_keys(backend, stages), backend.asarray(bounds, np.int64)
    for call_index in range(len(bounds) - 1):
        sampling = StepRanges(rng_keys, device_bounds[call_index], device_bounds[call_index + 1])
        backend.train_online_som(cells, maps, schedule, metric, sampling)
        report_progress(_PROGRESS_TASK, call_index + 1, len(bounds) - 1)
    return bounds[-1] - bounds[0]


def compute_batch_bounds(n_steps: int) -> np.ndarray:
    """Return the int64 boundaries that divide `n_steps` into updates.

    The quality of a map depends on the number of updates, not on the number of passes over the cells.
    """
    n_updates = min(n_steps, max(_DEFAULT_UPDATE_COUNT, ceil_div(n_steps, MAX_BATCH_SIZE)))
    batch_size, remainder = divmod(n_steps, n_updates)
    update_indices = np.arange(n_updates + 1, dtype=np.int64)
    return update_indices * batch_size + np.minimum(update_indices, remainder)


def train_batch(
    backend: Backend,
    cells: Array,
    maps: MapBatch,
    stages: Sequence[TrainingStage],
    metric: Metric,
    fixed_point: FixedPointScaling,
    steps: range = _ALL_STEPS,
) -> np.ndarray:
    """Update `maps.codes` in place by the mini-batch rule; return the number of cells assigned per map.

    A code moves towards the mean of the c cells assigned within its radius, by the fraction
    αc / (1 − α + αc): α for one cell, as in online training, and nearly 1 for many. The ring of nodes just
    beyond a fractional radius is weighted by the fractional part. Training resumes exactly if the ranges of
    `steps` meet at `compute_batch_bounds(n_steps)[::UPDATES_PER_ROUND]`.
    """
    schedule = _make_batch_schedule(stages, steps)
    rng_keys, bounds = _upload_rng_keys(backend, stages), backend.asarray(schedule.bounds)
    rates, distances = backend.asarray(schedule.rates), backend.asarray(_stack_node_distances(stages, maps))
    rounds, round_indices = np.unique(schedule.update_indices // UPDATES_PER_ROUND, return_inverse=True)
    hit_counts = backend.xp.zeros((len(rounds), *maps.codes.shape[:2]), np.int64)
    for i, round_index in enumerate(round_indices.tolist()):
        sampling = StepRanges(rng_keys, bounds[i], bounds[i + 1])
        sums, counts = backend.compute_code_sums(cells, maps, *fixed_point, metric, sampling)
        update = BatchUpdate(rates[i], distances, hit_counts[round_index])
        backend.update_codes(maps, sums, counts, *fixed_point, update)
        report_progress(_PROGRESS_TASK, i + 1, len(round_indices))
    return backend.to_host(hit_counts.sum(axis=(0, 2)))


class _BatchSchedule(NamedTuple):
    """The updates that have steps to run. A map with fewer updates is padded with empty batches."""

    update_indices: np.ndarray  # (updates,), counted from the start of training
    bounds: np.ndarray  # (updates + 1, maps)
    rates: np.ndarray  # (updates, maps, 3), in the layout of `BatchUpdate`


def _make_batch_schedule(stages: Sequence[TrainingStage], steps: range) -> _BatchSchedule:
    stage_bounds = [compute_batch_bounds(stage.n_steps) for stage in stages]
    max_length = max(map(len, stage_bounds))
    bounds = np.column_stack([np.pad(array, (0, max_length - len(array)), "edge") for array in stage_bounds])
    progress, update_indices = bounds[:-1] / bounds[-1], np.arange(max_length - 1)
    ranges = np.array([(stage.alpha, stage.radius) for stage in stages]).transpose(1, 2, 0)
    (initial_alpha, final_alpha), (initial_radius, final_radius) = ranges
    alphas = initial_alpha - (initial_alpha - final_alpha) * progress
    # The decay is quadratic, because the codes converge on populations while the radius is small.
    decay = np.square(np.maximum(1 - progress / _RADIUS_DECAY_FRACTION, 0))
    radii = final_radius + (initial_radius - final_radius) * decay
    radii = np.maximum(radii, np.minimum(initial_radius, _RADIUS_FLOOR) * (progress < _RADIUS_FLOOR_FRACTION))

    clipped_bounds = np.clip(bounds, steps.start, steps.stop)
    round_indices = update_indices // UPDATES_PER_ROUND
    cells_in_round = clipped_bounds[1:] - clipped_bounds[round_indices * UPDATES_PER_ROUND]
    node_counts = np.array([len(stage.node_distances) for stage in stages])
    has_enough_cells = cells_in_round >= _RESEED_MIN_CELLS_PER_NODE * node_counts
    is_round_end = update_indices % UPDATES_PER_ROUND == UPDATES_PER_ROUND - 1
    is_reseed_update = is_round_end[:, None] & (progress >= _RESEED_START) & (progress < _RESEED_STOP)
    # Rounds alternate between splitting the largest neighbour (+1), which reduces the error most, and the
    # smallest (-1), which may contain two rare populations.
    reseed_signs = 1 - 2 * (round_indices % 2)
    reseed_modes = (is_reseed_update & has_enough_cells & (initial_radius > 0)) * reseed_signs[:, None]

    active_updates = np.flatnonzero((clipped_bounds[1:] > clipped_bounds[:-1]).any(axis=1))
    return _BatchSchedule(
        update_indices=active_updates,
        bounds=np.concatenate([clipped_bounds[:1], clipped_bounds[active_updates + 1]]),
        rates=np.stack([alphas, radii, reseed_modes], axis=2)[active_updates],
    )


def _upload_rng_keys(backend: Backend, stages: Sequence[TrainingStage]) -> Array:
    return backend.asarray(np.array([stage.rng_key for stage in stages], np.uint64))


def _stack_node_distances(stages: Sequence[TrainingStage], maps: MapBatch) -> np.ndarray:
    """Return the node distances (maps, nodes, nodes) of `stages`, zero-padded to the largest map."""
    n_maps, n_nodes, _ = maps.codes.shape
    padded = np.zeros((n_maps, n_nodes, n_nodes), np.int32)
    for matrix, stage in zip(padded, stages, strict=True):
        matrix[: len(stage.node_distances), : len(stage.node_distances)] = stage.node_distances
    return padded
