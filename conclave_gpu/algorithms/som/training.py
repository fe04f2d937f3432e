"""Self-organizing maps (Kohonen) with the options and schedules of R's FlowSOM."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from conclave_gpu.algorithms.fixed_point import MAX_ABS_VALUE, fit_fixed_point_scaling
from conclave_gpu.algorithms.som.initialization import compute_grid_distances, initialize_codes
from conclave_gpu.algorithms.som.merging import merge_maps
from conclave_gpu.algorithms.som.settings import MAX_STAGES, SomSettings
from conclave_gpu.algorithms.som.spanning_tree import compute_hop_counts
from conclave_gpu.algorithms.som.trainers import TrainingStage, train_batch, train_online
from conclave_gpu.backends.protocol import Array, Backend, MapBatch
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.rng import derive_rng_key


class MapPlan(NamedTuple):
    """The specification of one map to train. `codes`, if set, are its initial codes."""

    settings: SomSettings
    seed: int
    codes: np.ndarray | None = None


class TrainedMap(NamedTuple):
    """A map's codes, and the number of cells presented in training."""

    codes: np.ndarray  # float32 (nodes, markers) on the host, x varying fastest
    n_steps: int


def train_maps(backend: Backend, cells: Array, plans: Sequence[MapPlan]) -> list[TrainedMap]:
    """Train all `plans` as a batch, one primitive call per update. Batching does not change any result."""
    batch_options = {(plan.settings.algorithm, plan.settings.metric, plan.settings.mst) for plan in plans}
    if len(batch_options) != 1:
        raise InputError(
            f"plans must have the same algorithm, distance and mst; got {len(batch_options)} combinations."
        )
    algorithm, metric, n_stages = batch_options.pop()
    # Each plan trains one or more replicas, which divide its steps and are merged at the end.
    replicas = [(plan, index) for plan in plans for index in range(plan.settings.get_map_count(len(cells)))]
    node_counts = [plan.settings.n_nodes for plan, _ in replicas]
    max_nodes = max(plan.settings.n_nodes for plan in plans)
    if len(cells) < max_nodes:
        raise InputError(
            f"A map of {max_nodes} nodes needs at least as many cells; got n_samples={len(cells)}. "
            "Use a smaller grid."
        )
    fixed_point = fit_fixed_point_scaling(backend, cells)
    codes = _stack_initial_codes(backend, cells, [plan for plan, _ in replicas])
    maps = MapBatch(backend.asarray(codes), backend.asarray(node_counts, np.int32))
    n_steps = np.zeros(len(replicas), np.int64)
    for stage_index in range(n_stages):
        stages = [
            _make_stage(plan, map_codes, replica_index=index, stage_index=stage_index, n_cells=len(cells))
            for (plan, index), map_codes in zip(replicas, codes, strict=True)
        ]
        if algorithm == "batch":
            n_steps += train_batch(backend, cells, maps, stages, metric, fixed_point)
        else:
            n_steps += train_online(backend, cells, maps, stages, metric)
        codes = backend.to_host(maps.codes)
    plan_offsets = [offset for offset, (_, replica_index) in enumerate(replicas) if replica_index == 0]
    return [
        TrainedMap(merge_maps(codes[start:stop, : node_counts[start]]), int(n_steps[start:stop].sum()))
        for start, stop in pairwise([*plan_offsets, len(replicas)])
    ]


def get_radius_range(settings: SomSettings) -> tuple[float, float]:
    """Return the initial and final neighbourhood radius.

    The online default is R's. Batch training starts from an ordered map, so it uses BL-FlowSOM's smaller one.
    """
    quantile = 0.33 if settings.algorithm == "batch" else 0.67
    return settings.radius or (float(np.quantile(compute_grid_distances(settings.grid), quantile)), 0.0)


def _stack_initial_codes(backend: Backend, cells: Array, plans: Sequence[MapPlan]) -> np.ndarray:
    """Return the initial codes (plans, nodes, markers), zero-padded to the largest map."""

    @cache
    def get_initial_codes(grid: tuple[int, int], init: str, seed: int) -> np.ndarray:
        return initialize_codes(backend, cells, grid, init, derive_rng_key(seed, "som start"))

    padded = np.zeros((len(plans), max(plan.settings.n_nodes for plan in plans), cells.shape[1]), np.float32)
    for padded_codes, (settings, seed, codes) in zip(padded, plans, strict=True):
        expected_shape = settings.n_nodes, cells.shape[1]
        if codes is None:
            default_init = "pca" if settings.algorithm == "batch" else "random"
            codes = get_initial_codes(settings.grid, settings.init or default_init, seed)
        elif codes.shape != expected_shape or not (np.abs(codes) <= MAX_ABS_VALUE).all():
            raise InputError(
                f"codes must be finite, with the shape (nodes, markers) {expected_shape}; got {codes.shape}."
            )
        padded_codes[: len(codes)] = codes
    return padded


def _make_stage(
    plan: MapPlan, codes: np.ndarray, *, replica_index: int, stage_index: int, n_cells: int
) -> TrainingStage:
    """Return the schedule of one stage. The stages divide the ranges of alpha and radius evenly.

    After the first stage, node distances are measured on the spanning tree of `codes` instead of the grid.
    """
    settings = plan.settings
    alphas = np.linspace(*settings.alpha, settings.mst + 1).tolist()
    radii = np.linspace(*get_radius_range(settings), settings.mst + 1).tolist()
    return TrainingStage(
        rng_key=derive_rng_key(plan.seed, "som", stage_index + replica_index * MAX_STAGES),
        n_steps=(settings.get_rlen(n_cells) * n_cells + replica_index) // settings.get_map_count(n_cells),
        alpha=(alphas[stage_index], alphas[stage_index + 1]),
        radius=(radii[stage_index], radii[stage_index + 1]),
        node_distances=(
            compute_hop_counts(codes[: settings.n_nodes])
            if stage_index
            else compute_grid_distances(settings.grid)
        ),
    )
