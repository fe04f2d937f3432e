"""Determines the number of usable CPUs and limits the thread pools of other libraries to it."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
_CPU_LIMIT_VARIABLES = "SLURM_CPUS_PER_TASK", "NUMBA_NUM_THREADS"
_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
"""Arrow reads OMP_NUM_THREADS."""


def get_usable_cpu_count() -> int:
    """Return the minimum of the CPU affinity, the cgroup quota (rounded up) and Slurm or Numba limits."""
    # joblib.cpu_count covers the first two, but importing it would add 0.1 seconds to every run.
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    counts += [int(value) for name in _CPU_LIMIT_VARIABLES if (value := os.environ.get(name, "")).isdecimal()]
    for file_names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # another cgroup version, or the quota is "max"
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in file_names).split())
            counts.append(math.ceil(quota / period))
    return min(count for count in counts if count > 0)


@contextmanager
def limit_library_threads(thread_count: int | None) -> Iterator[None]:
    """Set the pool sizes of Arrow, BLAS and OpenMP, which read the environment when first imported.

    If `thread_count` is None, use `get_usable_cpu_count()` unless the user has set their variables.
    """
    previous_values = {name: os.environ.get(name) for name in _THREAD_COUNT_VARIABLES}
    if thread_count:
        os.environ.update(dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count)))
    else:  # the other libraries default to OMP_NUM_THREADS
        os.environ.setdefault("OMP_NUM_THREADS", str(get_usable_cpu_count()))
    try:
        yield
    finally:
        for name, value in previous_values.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
