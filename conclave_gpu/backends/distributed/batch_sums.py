"""A SOM's batch sums on workers. Each worker has all cells, and sums one range of an update's steps."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from conclave_gpu.backends.protocol import Array, Backend, MapBatch, Metric, StepRanges, WorkerPool
from conclave_gpu.core.progress import log

MIN_FLOPS_TO_DISTRIBUTE = 10**9
"""Multiply-adds per update. A smaller update takes less time locally than a scheduler round trip."""
MAX_BROADCAST_BYTES = 2 * 10**9
"""The size limit of the training cells, since the scheduler and every worker keep a copy."""


def distribute_code_sums(backend: Backend) -> Backend:
    """Return `backend`, wrapped in a `DistributedSumsBackend` if it has workers."""
    if not backend.workers:
        return backend
    return cast(Backend, DistributedSumsBackend(backend, backend.workers))


class DistributedSumsBackend:
    """Runs large calls of `compute_code_sums` on `workers`, and delegates all else to `local_backend`.

    The sums are integers, so the partition of the steps cannot change them.
    """

    def __init__(self, local_backend: Backend, workers: WorkerPool) -> None:
        self._local_backend, self._workers = local_backend, workers
        self._broadcast_cells: Array = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local_backend, name)

    def compute_code_sums(
        self,
        cells: Array,
        maps: MapBatch,
        center: Array,
        scale: Array,
        metric: Metric,
        step_ranges: StepRanges | None,
    ) -> tuple[Array, Array]:
        backend = self._local_backend
        rng_keys, starts, stops = (
            map(backend.to_host, step_ranges) if step_ranges else np.zeros((3, 0), np.int64)
        )
        step_counts = stops - starts
        flop_count = int(step_counts.sum()) * maps.codes[0].size
        if flop_count < MIN_FLOPS_TO_DISTRIBUTE or cells.nbytes > MAX_BROADCAST_BYTES:
            return backend.compute_code_sums(cells, maps, center, scale, metric, step_ranges)
        if cells is not self._broadcast_cells:
            log.info("Sending the training cells to the workers.")
            self._broadcast_cells = cells
            create_task = partial(_create_sum_task, backend.to_host(cells))
            self._submit_task = self._workers.create_submitter(backend, create_task)
        task_count = self._workers.capacity // 2  # one per worker thread, as the next update needs them all
        bounds = [starts + step_counts * index // task_count for index in range(task_count + 1)]
        result_getters = [
            self._submit_task(metric, *maps, center, scale, rng_keys, task_starts, task_stops)
            for task_starts, task_stops in pairwise(bounds)
        ]
        sums, counts = map(sum, zip(*(get_result() for get_result in result_getters), strict=True))
        return backend.asarray(sums), backend.asarray(counts)


def _create_sum_task(cells: np.ndarray, backend: Backend) -> Callable[..., Any]:
    device_cells = backend.asarray(cells)

    def sum_steps(metric: Metric, *arrays: np.ndarray) -> list[np.ndarray]:
        codes, sizes, center, scale, *step_arrays = map(backend.asarray, arrays)
        maps, step_ranges = MapBatch(codes, sizes), StepRanges(*step_arrays)
        totals = backend.compute_code_sums(device_cells, maps, center, scale, metric, step_ranges)
        return list(map(backend.to_host, totals))

    return sum_steps
