"""The allocation of limited memory to computation, decoding threads and resident input.

Chunks and subsamples have the same sizes under any limit, so results do not depend on the limit.
"""

from enum import Enum
from typing import NamedTuple

from conclave_gpu.backends.distributed.batch_sums import MAX_BROADCAST_BYTES
from conclave_gpu.backends.protocol import Backend
from conclave_gpu.core.arithmetic import ceil_div
from conclave_gpu.core.errors import InputError
from conclave_gpu.core.limits import MB, MIN_DEVICE_BYTES
from conclave_gpu.core.memory import get_available_memory
from conclave_gpu.io.readers.table import BLOCK_ROWS

# Upper bounds of what bench/streaming/cohort.py measures; those for CUDA are estimates.
_LIBRARY_BYTES, _CUDA_LIBRARY_BYTES = 300 * MB, 1500 * MB
_TILE_AND_REPORT_BYTES = 350 * MB
_BYTES_PER_THREAD = 8 * MB
_CHUNK_COPIES_PER_PROCESS, _CHUNK_COPIES_PER_TASK = 8, 5
_DETAIL_BYTES_PER_CELL = 28
_RESULT_BYTES_PER_CELL = 60
_BYTES_PER_SUBSAMPLED_CELL = 50
_BYTES_PER_CLUSTERED_CELL = 5000
_MAX_MEDIAN_CELLS = 4_000_000

_DEFAULT_RESIDENT_FRACTION = 0.25
"""The fraction of available memory for resident input when there is no limit."""
_RESIDENT_FRACTION, _THREAD_FRACTION = 0.5, 0.3
"""Fractions of the unreserved memory. They sum to under 1, because freed memory is not always returned."""


class Residence(Enum):
    """Where decoded marker values are stored between passes."""

    NONE = "none"
    HOST = "host"
    DEVICE = "device"


class InputSize(NamedTuple):
    value_bytes: int
    other_bytes: int  # always on the host


class _Requirement(NamedTuple):
    host_bytes: int
    device_bytes: int


class MemoryBudget:
    """An estimate of a job's peak memory, which determines the thread count and the input's residence."""

    def __init__(self, backend: Backend, marker_count: int) -> None:
        self._backend, self._row_bytes = backend, 4 * marker_count
        self._chunk_bytes = BLOCK_ROWS * (self._row_bytes + _DETAIL_BYTES_PER_CELL)
        self._default_resident_bytes = _DEFAULT_RESIDENT_FRACTION * get_available_memory()
        self._subsample_copies, self._shared_copies = 12, 0
        self._planned_bytes = self._sum_bytes = 0
        self._subsample_size = self._partition_rows = self._max_sample_size = 0

    def plan_partitions(self, max_row_count: int) -> None:
        self._partition_rows = max_row_count

    def plan_sums(self, sum_count: int) -> None:
        """Account for `sum_count` int64 sums per task, and the temporary copies that accumulate them."""
        self._sum_bytes = 4 * 8 * sum_count

    def plan_clustering(self, cell_count: int) -> None:
        self._planned_bytes = cell_count * _BYTES_PER_CLUSTERED_CELL

    def plan_map(self, buffered_cell_count: int, max_sample_size: int) -> None:
        """Account for a SOM, which makes fewer copies than normalization but buffers cells for medians."""
        workers, self._max_sample_size = self._backend.workers, max_sample_size
        self._planned_bytes = (3 * buffered_cell_count + max_sample_size) * (self._row_bytes + 4)
        self._subsample_copies = 3
        self._shared_copies = 2 + 2 * self._backend.limits.n_workers if workers else 0

    def reserve_memory(self, cell_count: int) -> None:
        """Reserve memory for a subsample of `cell_count`; raise `InputError` if a limit is too low."""
        self._subsample_size = max(self._subsample_size, cell_count)
        limits, required = self._backend.limits, self._get_requirement()
        for option, limit, required_bytes in (
            ("--memory-limit", limits.host_bytes, required.host_bytes),
            ("--gpu-memory-limit", limits.device_bytes, required.device_bytes),
        ):
            if limit is not None and limit < required_bytes:
                raise InputError(
                    f"{option} must be at least {ceil_div(required_bytes, MB)}MB for this job; "
                    f"got {limit // MB}MB."
                )

    def exceeds_limit(self, cell_count: int) -> bool:
        """Return whether work on a subsample of `cell_count` would certainly be rejected."""
        limit = self._backend.limits.host_bytes
        return limit is not None and _LIBRARY_BYTES + 3 * cell_count * self._row_bytes > limit

    def get_thread_count(self) -> int:
        """Return how many partitions may be processed concurrently."""
        thread_count, limits = self._backend.threads.count, self._backend.limits
        required = self._get_requirement()
        for limit, required_bytes, task_bytes in (
            (limits.host_bytes, required.host_bytes, self._get_task_bytes()),
            (limits.device_bytes, required.device_bytes, _CHUNK_COPIES_PER_TASK * self._chunk_bytes),
        ):
            if limit is not None:
                extra_threads = int(_THREAD_FRACTION * max(0, limit - required_bytes)) // task_bytes
                thread_count = min(thread_count, 1 + extra_threads)
        return thread_count

    def get_median_thread_count(self) -> int:
        """Return how many samples' medians may be computed concurrently, each on a copy of the sample."""
        if self._backend.limits.host_bytes or self._backend.limits.device_bytes:
            return 1
        return max(1, min(self._backend.threads.count, _MAX_MEDIAN_CELLS // max(1, self._max_sample_size)))

    def choose_residence(self, row_count: int) -> Residence:
        """Return where an input of about `row_count` cells should be stored."""
        size = InputSize(row_count * self._row_bytes, row_count * _DETAIL_BYTES_PER_CELL)
        if not self._backend.workers:  # workers read their own partitions
            for residence in Residence.DEVICE, Residence.HOST:
                if self.has_capacity(size, residence):
                    return residence
        return Residence.NONE

    def has_capacity(self, size: InputSize, residence: Residence) -> bool:
        limits, required = self._backend.limits, self._get_requirement()
        host_bytes, device_bytes = self._default_resident_bytes, float(self._backend.max_resident_bytes)
        if limits.host_bytes is not None:
            host_bytes = _RESIDENT_FRACTION * (limits.host_bytes - required.host_bytes)
        if limits.device_bytes is not None:
            device_bytes = min(
                device_bytes, _RESIDENT_FRACTION * (limits.device_bytes - required.device_bytes)
            )
        if residence is Residence.HOST:
            return sum(size) <= host_bytes
        return size.value_bytes < device_bytes and size.other_bytes <= host_bytes

    def _get_task_bytes(self) -> int:
        """Return a task's memory: copies of one chunk, and a result that may have the partition's values."""
        result_bytes = self._partition_rows * (self._row_bytes + _RESULT_BYTES_PER_CELL)
        return _CHUNK_COPIES_PER_TASK * self._chunk_bytes + result_bytes + self._sum_bytes

    def _get_requirement(self) -> _Requirement:
        backend, cell_count = self._backend, self._subsample_size
        is_on_cpu, chunk_bytes = backend.name == "cpu", _CHUNK_COPIES_PER_PROCESS * self._chunk_bytes
        bytes_per_cell = self._subsample_copies * self._row_bytes + _BYTES_PER_SUBSAMPLED_CELL
        work_bytes = cell_count * bytes_per_cell + self._planned_bytes
        process_bytes = _LIBRARY_BYTES + chunk_bytes + (0 if is_on_cpu else _CUDA_LIBRARY_BYTES)
        worker_bytes = self._get_task_bytes() * backend.workers.capacity if backend.workers else 0
        worker_bytes += self._shared_copies * min(cell_count * self._row_bytes, MAX_BROADCAST_BYTES)
        host_bytes = (1 + backend.limits.n_workers) * process_bytes + worker_bytes
        # One partition's results are written while the next one's are computed.
        output_bytes = _TILE_AND_REPORT_BYTES + 2 * self._partition_rows * _RESULT_BYTES_PER_CELL
        host_bytes += _BYTES_PER_THREAD * backend.threads.count + max(work_bytes, output_bytes)
        return _Requirement(host_bytes, 0 if is_on_cpu else MIN_DEVICE_BYTES + chunk_bytes + work_bytes)
