"""Determines the memory available to this process."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_PROC, _CGROUP = Path("/proc"), Path("/sys/fs/cgroup")
_FALLBACK_BYTES = 4 << 30


def get_available_memory() -> int:
    """Return the minimum, in bytes, of the available memory and the cgroup, Slurm and ulimit limits."""
    limits = _read_cgroup_limits()
    try:
        limits.append(1024 * int(re.findall(r"MemAvailable:\s*(\d+)", (_PROC / "meminfo").read_text())[0]))
    except (OSError, IndexError):  # not Linux
        limits.append(_FALLBACK_BYTES)
    # Slurm may enforce its limit by polling, without a cgroup.
    cpu_count = _get_integer_variable("SLURM_CPUS_PER_TASK") or 1
    limits.append(_get_integer_variable("SLURM_MEM_PER_NODE") << 20)
    limits.append(_get_integer_variable("SLURM_MEM_PER_CPU") * cpu_count << 20)
    if sys.platform != "win32":
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def _get_integer_variable(name: str) -> int:
    return int(value) if (value := os.environ.get(name, "")).isdecimal() else 0


def _read_cgroup_limits() -> list[int]:
    """Return the limits of this process's control groups and their ancestors, in version 2 or 1."""
    groups, limits = [Path()], []
    with suppress(OSError):
        groups += map(Path, re.findall(r"^\d+:(?:memory)?:/(.*)", (_PROC / "self/cgroup").read_text(), re.M))
    for directory in {ancestor for group in groups for ancestor in (group, *group.parents)}:
        for path in (
            _CGROUP / directory / "memory.max",
            _CGROUP / "memory" / directory / "memory.limit_in_bytes",
        ):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(path.read_text()))
    return limits
