"""A SOM sweep split into parts for workers and checkpoints. Maps are compared within one grid and alpha."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from conclave_gpu.algorithms.som.sweep import SomSweepResult, SweepSettings, get_rlen_schedules, run_som_sweep
from conclave_gpu.backends.protocol import Array, Backend
from conclave_gpu.backends.tasks import map_tasks
from conclave_gpu.core.progress import report_progress
from conclave_gpu.results.checkpoints import ArrayGroup, Checkpoints

_SCORE_NAMES = "ad", "amji", "pmjiot"


def run_distributed_sweep(
    backend: Backend, cells: Array, settings: SweepSettings, seed: int, checkpoints: Checkpoints
) -> SomSweepResult:
    """Run a sweep on the workers of `backend`, if it has any, skipping the parts in `checkpoints`."""
    if not (backend.workers or settings.rlens):  # the default sweep is short; unsplit, it repeats no rlen
        return run_som_sweep(backend, cells, settings, seed)
    # A single process trains a grid's maps together, to saturate its threads or its GPU.
    alpha_groups = [(alpha,) for alpha in settings.alphas] if backend.workers else [settings.alphas]
    shape = len(settings.grids), len(settings.alphas)
    for rlens in [settings.rlens] if settings.rlens else get_rlen_schedules(len(cells)):
        pairs = product(settings.grids, alpha_groups)
        parts = [replace(settings, grids=(grid,), alphas=alphas, rlens=rlens) for grid, alphas in pairs]
        part_scores = _compute_part_scores(parts, backend, cells, seed, checkpoints)
        tables = (np.concatenate([scores[name][0] for scores in part_scores]) for name in _SCORE_NAMES)
        result = SomSweepResult(
            settings.grids,
            settings.alphas,
            rlens,
            *(table.reshape(shape + table.shape[1:]) for table in tables),
        )
        if result.recommend().on_plateau:
            break
    return result


def _compute_part_scores(
    parts: list[SweepSettings], backend: Backend, cells: Array, seed: int, checkpoints: Checkpoints
) -> list[ArrayGroup]:
    scores = {part: checkpoints.load_group(repr(part)) for part in parts}
    pending_parts = [part for part in parts if not scores[part]]
    if backend.workers:
        prepare = partial(_prepare_sweep_task, backend.to_host(cells), seed)
        results = map_tasks(backend, prepare, ((part, (part,)) for part in pending_parts))
    else:  # on this thread, so that a signal interrupts it immediately
        results = ((part, run_som_sweep(backend, cells, part, seed)) for part in pending_parts)
    for completed_count, (part, result) in enumerate(results, 1):
        scores[part] = {name: getattr(result, name) for name in _SCORE_NAMES}
        checkpoints.store_group(repr(part), scores[part])
        report_progress("Sweeping", completed_count, len(pending_parts))
    return list(scores.values())


def _prepare_sweep_task(
    cells: np.ndarray, seed: int, backend: Backend
) -> Callable[[SweepSettings], SomSweepResult]:
    return partial(run_som_sweep, backend, backend.asarray(cells), seed=seed)
